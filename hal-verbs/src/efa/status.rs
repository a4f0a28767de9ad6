//! How the card says that work ended.

use cambric_hal::{AccessFault, Error, PeerFault};

/// The vendor status in a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    /// The work was done.
    pub const OK: Self = Self(0);
    /// The queue pair has stopped, and the work was not started.
    pub const FLUSHED: Self = Self(1);
    /// The message did not fit: the card, or at the receiver its buffer.
    pub const TOO_LONG: Self = Self(6);
    /// The peer had no receive posted. The packet may be sent again.
    pub const NOT_READY: Self = Self(10);

    /// The error that names this status's cause. `has_answered` says whether the peer was ever
    /// heard from, which tells one that died from one that never was.
    pub fn error(self, has_answered: bool) -> Error {
        let what = match self.0 {
            7 => return AccessFault::Key.into(),
            8 | 14 => return PeerFault::Reset.into(),
            9 if has_answered => return PeerFault::Dead.into(),
            // The card says 13 if any process here has had an answer from that host.
            13 if has_answered => return PeerFault::Silent.into(),
            9 | 13 | 15 => return PeerFault::Unreachable.into(),
            10 => return PeerFault::NotReady.into(),
            1 => "the EFA queue pair stopped, and flushed its work",
            2 => "the EFA queue pair had an internal fault",
            3 => "the EFA card does not support the operation",
            4 => "the EFA card does not know the address handle",
            5 => "the local buffer is not registered with the EFA card",
            6 => "the message is too long for the EFA card",
            11 => "the peer's EFA receive buffer is too small",
            12 => "the peer's EFA card gave an unexpected answer",
            18 => {
                "only one of the two EFA queue pairs takes immediates unsolicited: give both the \
                 same efa-unsolicited, or FI_EFA_USE_UNSOLICITED_WRITE_RECV"
            }
            _ => "the EFA card reported an unknown status",
        };
        Error::Device { what, code: self.0.into() }
    }

    /// Whether a read, a write or a zero-copy message that ends so leaves the peer usable. After
    /// 14 the peer has no address handle for us, and only a new handshake makes it one.
    pub fn spares_peer(self) -> bool {
        matches!(self.0, 3 | 5 | 6 | 7 | 11 | 18)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_of_the_card_names_its_cause() {
        let is_unknown = |status| match Status(status).error(true) {
            Error::Device { what, code } => what.contains("unknown") && code == status.into(),
            _ => false,
        };
        assert!(!(1..=15).chain([18]).any(is_unknown));
        assert!(is_unknown(16) && is_unknown(255));
    }

    #[test]
    fn a_missing_queue_pair_is_a_death_only_if_it_was_there() {
        assert_eq!(Status(9).error(true), PeerFault::Dead.into());
        assert_eq!(Status(9).error(false), PeerFault::Unreachable.into());
    }

    #[test]
    fn a_peer_that_never_answered_is_unreachable_so_that_another_path_is_tried() {
        assert_eq!(Status(13).error(true), PeerFault::Silent.into());
        assert_eq!(Status(13).error(false), PeerFault::Unreachable.into());
    }
}
