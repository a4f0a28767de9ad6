//! The user's buffers on the second queue pair, for zero-copy receive.
#![allow(unsafe_code)]

use core::num::NonZeroU64;

use cambric_hal::{Error, Landed, LandingQueue, Sink, Token};

use super::queues::Queues;
use crate::efa::Status;
use crate::efa::ring::{Destination, Span};

/// Request ids from this one on are the second queue pair's, which shares the completion queue.
const FIRST_ID: u16 = 1 << 15;

/// A queue pair's number and Q_Key, as protocol v4's handshake has them.
fn name(qpn: u16, qkey: u32) -> Option<LandingQueue> {
    NonZeroU64::new(u64::from(qkey) << 32 | u64::from(qpn)).map(LandingQueue)
}

/// The way to a peer's queue, given the way to the peer.
pub(super) fn destination(queue: LandingQueue, peer: Destination) -> Destination {
    Destination::new(peer.handle(), queue.0.get() as u16, (queue.0.get() >> 32) as u32)
}

pub(super) struct Landing {
    pub(super) queue: Option<LandingQueue>,
    tokens: Box<[Token]>,
    free: Vec<u16>,
}

impl Landing {
    /// It has no room unless the queues have a second pair.
    pub(super) fn new(queues: &Queues, qkey: u32) -> Self {
        let queue = queues.landing_qpn().and_then(|qpn| name(qpn, qkey));
        let depth = queue.map_or(0, |_| queues.shape().receives as u16);
        Self { queue, tokens: vec![Token(0); depth.into()].into(), free: (0..depth).collect() }
    }

    /// # Safety
    /// The buffer is the card's until `token` is reported or the queues are dropped.
    pub(super) unsafe fn post(
        &mut self,
        queues: &mut Queues,
        buffer: Span,
        token: Token,
    ) -> Result<(), Error> {
        let index = self.free.pop().ok_or(Error::Busy("zero-copy receives"))?;
        self.tokens[usize::from(index)] = token;
        // SAFETY: there are as many ids as the depth, and the caller promises the rest.
        unsafe { queues.post_landing(FIRST_ID + index, buffer) }
            .inspect_err(|_| self.free.push(index))
    }

    pub(super) fn complete(
        &mut self,
        id: u16,
        status: Status,
        landed: Landed,
        sink: &mut impl Sink,
    ) {
        let index = id.wrapping_sub(FIRST_ID);
        let Some(&token) = self.tokens.get(usize::from(index)) else { return };
        self.free.push(index);
        let outcome = match status {
            Status::OK => Ok(landed),
            Status::TOO_LONG => {
                let what = "the message was longer than its zero-copy buffer, and is lost";
                Err(Error::Device { what, code: status.0.into() })
            }
            _ => Err(status.error(true)),
        };
        sink.landed(token, outcome);
    }
}
