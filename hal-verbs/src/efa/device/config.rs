//! What can be chosen about an EFA endpoint.

use cambric_hal::{Error, Incarnation};
use siphasher::sip::SipHasher13;

/// The settings of an [`Efa`](crate::efa::Efa).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EfaConfig {
    /// The card's name or PCI address. By default, the first of [`cards`](crate::efa::cards).
    pub card: Option<String>,
    /// This start of the endpoint. Its top bit must be clear.
    pub incarnation: Incarnation,
    /// The job's key. Stock libfabric peers need it to be all zeros.
    pub key: [u8; 16],
    /// Whether stock libfabric peers may use the device's keys. Unless this or a job's key
    /// rules them out, a late access under a revoked key can reach the next region on its pages.
    pub stock_peers: bool,
    /// Slots are below this.
    pub max_peers: u32,
    /// How many sends, reads and writes may be unfinished. Locked memory grows to one packet
    /// for each that ever was at once.
    pub send_depth: u32,
    /// How many receives are kept posted. Each takes one packet of locked memory.
    pub receive_depth: u32,
    /// Whether to ask for the low-latency traffic class. A card without it uses the default one.
    pub low_latency: bool,
    /// Whether to drive the rings directly where rdma-core allows, rather than make verbs calls.
    pub rings: bool,
    /// Whether messages land straight in the posted buffers, on a second queue pair. They must
    /// then be untagged and fit one packet, and they keep no order.
    ///
    /// Each of these is refused by name:
    /// - On opening: another transport than `efa`, an interface, an IP address or a port, several
    ///   rails, or an endpoint of another kind than reliable.
    /// - On posting a receive: a tag, a chosen sender, a deadline, a trigger, a list, an empty
    ///   buffer, memory that cannot be registered, a multi-receive, `await_message`, or more
    ///   than `receive_depth` receives at once.
    /// - In a send's completion: a tag, more than one packet, a list, immediate data of more than
    ///   32 bits, or a sender on rails.
    ///
    /// Each buffer is registered through the cache, so reuse them. A libfabric sender must be 1.22
    /// or later, and opened without tags, atomics, directed receives or send-after-send order,
    /// with a `max_msg_size` of one packet. Any other sends headers, so its message is dropped and
    /// it is reported down.
    pub zero_copy: bool,
    /// Whether the card reads and writes peers' memory where it can. Otherwise packets do.
    pub device_rdma: bool,
    /// Whether an immediate uses up no receive, on a card that offers that. A peer's card sends
    /// immediates only if it has the same setting. Nothing then holds a writer back, so no more
    /// than [`MAX_UNSOLICITED`](Self::MAX_UNSOLICITED) may come between two polls.
    pub unsolicited: bool,
    /// Whether send entries have 128 bytes, on a card that offers that. A packet of up to 80 bytes
    /// then travels in its entry, where otherwise only one of 32 does.
    pub wide_entries: bool,
    /// Whether opening fails unless the card writes each aligned 128 bytes of a remote write in
    /// order, so that a program may poll their last word.
    pub in_order_writes: bool,
    /// The same for a message. It needs `zero_copy`, since otherwise the processor copies it.
    pub in_order_messages: bool,
}

impl EfaConfig {
    /// The most that either depth may be. The card's own limits lower it further.
    pub const MAX_DEPTH: u32 = 16384;

    /// The room in the completion queue for unsolicited immediates.
    pub const MAX_UNSOLICITED: u32 = 16384;

    /// The defaults.
    pub fn new(incarnation: Incarnation) -> Self {
        Self {
            card: None,
            incarnation,
            key: [0; 16],
            stock_peers: true,
            max_peers: 16384,
            send_depth: 512,
            receive_depth: 1024,
            low_latency: false,
            rings: true,
            zero_copy: false,
            device_rdma: true,
            unsolicited: false,
            wide_entries: false,
            in_order_writes: false,
            in_order_messages: false,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let is_depth = |depth| (1..=Self::MAX_DEPTH).contains(depth);
        if !is_depth(&self.send_depth) || !is_depth(&self.receive_depth) {
            return Err(Error::Invalid("an EFA queue's depth is from 1 to 16384"));
        }
        self.qkeys().of(self.incarnation).map(drop)
    }

    pub(super) fn qkeys(&self) -> Qkeys {
        let mask = || SipHasher13::new_with_key(&self.key).hash(b"EFA Q_Key") as u32 >> 1;
        Qkeys { mask: if self.key == [0; 16] { 0 } else { mask() } }
    }
}

/// Makes Q_Keys from incarnations. With a job key they differ, so the card itself turns away the
/// packets of other jobs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Qkeys {
    mask: u32,
}

impl Qkeys {
    pub(super) fn of(self, incarnation: Incarnation) -> Result<u32, Error> {
        match incarnation.get() {
            number @ ..0x8000_0000 => Ok(number ^ self.mask),
            _ => Err(Error::Invalid("on EFA, an incarnation's top bit must be clear")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_qkey_is_the_incarnation_unless_there_is_a_job_key() {
        let mut config = EfaConfig::new(Incarnation::new(0x1234).unwrap());
        assert_eq!(config.qkeys().of(config.incarnation), Ok(0x1234));
        // Peers must agree on this, so it may never change.
        config.key = [7; 16];
        assert_eq!(config.qkeys().of(config.incarnation), Ok(1_428_306_336));
        assert!(config.qkeys().of(Incarnation::new(1 << 31).unwrap()).is_err());
    }
}
