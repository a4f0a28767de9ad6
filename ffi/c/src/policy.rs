//! A domain's timeouts, and the other choices that can change while it is open.

use core::time::Duration;

use cambric_core::{EndpointOptions, Error, PeerToPeer};

use self::cambric_peer_to_peer::*;
use crate::pointers::{Growable, Out, read};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// In a policy: peers' immediates of up to 32 bits are counted for `cambric_expect_immediates`,
/// and not completed one by one.
pub const CAMBRIC_TALLY_IMMEDIATES: u32 = 1;
/// In a policy: a dial fails at once if nothing listens, and does not wait for a late starter.
pub const CAMBRIC_FAIL_FAST: u32 = 2;
/// In a policy: a receive from one peer stays posted when that peer fails.
pub const CAMBRIC_KEEP_RECEIVES: u32 = 4;

/// Whether an RDMA card reaches a `cambric_memory_kind` by itself, through its dmabuf.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_peer_to_peer {
    /// Where it can. Elsewhere the copy hooks move the bytes.
    CAMBRIC_P2P_PREFERRED,
    /// It must, or the operation fails. Bytes that have already come in packets are still copied.
    CAMBRIC_P2P_REQUIRED,
    /// Never.
    CAMBRIC_P2P_DISABLED,
}

/// A domain's policy. Zero stands for each default, and a time of `UINT64_MAX` for never.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_policy {
    /// The size of this structure.
    pub size: u32,
    /// Any of `CAMBRIC_TALLY_IMMEDIATES`, `CAMBRIC_FAIL_FAST` and `CAMBRIC_KEEP_RECEIVES`.
    pub flags: u32,
    /// A `cambric_peer_to_peer`.
    pub peer_to_peer: u32,
    /// Always 0.
    pub reserved: u32,
    /// How long a peer may leave packets or probes unanswered before it is down.
    pub silence_timeout_ns: u64,
    /// How long to keep dialling a peer that has not started or has no room.
    pub connect_timeout_ns: u64,
    /// How long posts to a peer that has failed are refused, before one dials it again.
    pub retry_after_ns: u64,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers.
unsafe impl Growable for cambric_policy {}

const PEER_TO_PEER: [(cambric_peer_to_peer, PeerToPeer); 3] = [
    (CAMBRIC_P2P_PREFERRED, PeerToPeer::Preferred),
    (CAMBRIC_P2P_REQUIRED, PeerToPeer::Required),
    (CAMBRIC_P2P_DISABLED, PeerToPeer::Disabled),
];

impl cambric_policy {
    fn convert(&self) -> Result<EndpointOptions, Error> {
        let known = CAMBRIC_TALLY_IMMEDIATES | CAMBRIC_FAIL_FAST | CAMBRIC_KEEP_RECEIVES;
        if self.flags & !known != 0 || self.reserved != 0 {
            return Err(Error::Unsupported("one of the policy's flags"));
        }
        let choice = PEER_TO_PEER.iter().find(|(code, _)| *code as u32 == self.peer_to_peer);
        let given = |nanos| (nanos != 0).then(|| Duration::from_nanos(nanos));
        let mut options = EndpointOptions::DEFAULT;
        options.tally_immediates = self.flags & CAMBRIC_TALLY_IMMEDIATES != 0;
        options.await_listener = self.flags & CAMBRIC_FAIL_FAST == 0;
        options.fail_directed_receives = self.flags & CAMBRIC_KEEP_RECEIVES == 0;
        options.peer_to_peer =
            choice.ok_or(Error::Invalid("no peer-to-peer choice has this number"))?.1;
        options.policy.silence_timeout = match self.silence_timeout_ns {
            u64::MAX => None,
            nanos => given(nanos).or(options.policy.silence_timeout),
        };
        options.connect_timeout = given(self.connect_timeout_ns).unwrap_or(options.connect_timeout);
        options.retry_after = given(self.retry_after_ns).unwrap_or(options.retry_after);
        Ok(options)
    }
}

impl From<EndpointOptions> for cambric_policy {
    fn from(options: EndpointOptions) -> Self {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let nanos = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        let choice = PEER_TO_PEER.iter().find(|(_, choice)| *choice == options.peer_to_peer);
        Self {
            size: 0,
            flags: flag(CAMBRIC_TALLY_IMMEDIATES, options.tally_immediates)
                | flag(CAMBRIC_FAIL_FAST, !options.await_listener)
                | flag(CAMBRIC_KEEP_RECEIVES, !options.fail_directed_receives),
            peer_to_peer: choice.map_or(0, |(code, _)| *code as u32),
            reserved: 0,
            silence_timeout_ns: options.policy.silence_timeout.map_or(u64::MAX, nanos),
            connect_timeout_ns: nanos(options.connect_timeout),
            retry_after_ns: nanos(options.retry_after),
        }
    }
}

/// Gives a domain's policy, with the defaults spelt out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_get_policy(
    domain: cambric_domain,
    policy: *mut cambric_policy,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            Out::growable(policy)?.fill(state.backend.options(state.own.endpoint)?.into());
            Ok(())
        })
    }
}

/// Replaces a domain's whole policy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_set_policy(
    domain: cambric_domain,
    policy: *const cambric_policy,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            state.backend.set_options(state.own.endpoint, read(policy)?.convert()?)
        })
    }
}
