//! What each unfinished operation waits for.

use core::ffi::c_char;
use core::mem::MaybeUninit;

use cambric_core::{Awaited, Pending};

use self::cambric_awaited::*;
use crate::peers::cambric_peer;
use crate::pointers::{Growable, Out, print};
use crate::post::cambric_operation;
use crate::queues::cambric_kind;
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// What an operation waits for. Later versions may add more.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_awaited {
    /// Something that only the text names.
    CAMBRIC_AWAITS_OTHER = 0,
    /// Its counter to reach `amount`.
    CAMBRIC_AWAITS_THRESHOLD,
    /// The next poll.
    CAMBRIC_AWAITS_POLL,
    /// A message that matches.
    CAMBRIC_AWAITS_MESSAGE,
    /// `amount` more immediates.
    CAMBRIC_AWAITS_IMMEDIATES,
    /// Earlier operations, because of a fence.
    CAMBRIC_AWAITS_FENCE,
    /// The handshake with the peer.
    CAMBRIC_AWAITS_HANDSHAKE,
    /// The peer to receive some of the messages that it holds.
    CAMBRIC_AWAITS_CREDIT,
    /// The peer to finish earlier writes, reads or atomics.
    CAMBRIC_AWAITS_ACCESSES,
    /// Room in the device, which there is once the peer polls.
    CAMBRIC_AWAITS_ROOM,
    /// The peer to post a matching receive.
    CAMBRIC_AWAITS_RECEIVE,
    /// The peer to poll and answer.
    CAMBRIC_AWAITS_ANSWER,
    /// `amount` more bytes from the peer.
    CAMBRIC_AWAITS_BYTES,
    /// The device to finish with the buffer.
    CAMBRIC_AWAITS_DEVICE,
}

/// An operation that has not finished.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_pending {
    /// The size of this structure.
    pub size: u32,
    /// What it will complete as.
    pub kind: cambric_kind,
    /// What it waits for.
    pub awaits: cambric_awaited,
    /// Always 0.
    pub reserved: u32,
    /// The number that `awaits` speaks of, or 0.
    pub amount: u64,
    /// The handle that its post gave.
    pub operation: cambric_operation,
    /// The context that it was posted with.
    pub context: u64,
    /// Its peer, or zero.
    pub peer: cambric_peer,
    /// Its tag.
    pub tag: u64,
    /// All of this, as a line for a log.
    pub text: [MaybeUninit<c_char>; 200],
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_pending {}

impl From<Pending> for cambric_pending {
    fn from(pending: Pending) -> Self {
        let (awaits, amount) = match pending.waits_for {
            Awaited::Threshold(count) => (CAMBRIC_AWAITS_THRESHOLD, count),
            Awaited::Poll => (CAMBRIC_AWAITS_POLL, 0),
            Awaited::Message => (CAMBRIC_AWAITS_MESSAGE, 0),
            Awaited::Immediates(count) => (CAMBRIC_AWAITS_IMMEDIATES, count.into()),
            Awaited::Fence => (CAMBRIC_AWAITS_FENCE, 0),
            Awaited::Handshake => (CAMBRIC_AWAITS_HANDSHAKE, 0),
            Awaited::Credit => (CAMBRIC_AWAITS_CREDIT, 0),
            Awaited::AccessWindow => (CAMBRIC_AWAITS_ACCESSES, 0),
            Awaited::Room => (CAMBRIC_AWAITS_ROOM, 0),
            Awaited::Receive => (CAMBRIC_AWAITS_RECEIVE, 0),
            Awaited::Answer => (CAMBRIC_AWAITS_ANSWER, 0),
            Awaited::Bytes(count) => (CAMBRIC_AWAITS_BYTES, count),
            Awaited::Device => (CAMBRIC_AWAITS_DEVICE, 0),
            _ => (CAMBRIC_AWAITS_OTHER, 0),
        };
        let mut text = [MaybeUninit::zeroed(); _];
        print(&mut text, &pending);
        Self {
            size: 0,
            kind: pending.kind.into(),
            awaits,
            reserved: 0,
            amount,
            operation: cambric_operation { bits: pending.operation.to_bits() },
            context: pending.context,
            peer: cambric_peer::new(pending.peer),
            tag: pending.tag.unwrap_or(0),
            text,
        }
    }
}

/// Describes up to `most` unfinished operations, and sets `count` to how many there are, which may
/// be more. Only the first of `list` needs its `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_list_pending(
    domain: cambric_domain,
    list: *mut cambric_pending,
    most: usize,
    count: *mut usize,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, so `list` has `most` structures.
    unsafe {
        with(domain, |state| {
            let count_out = Out::new(count)?;
            let first = (most > 0).then(|| Out::growable(list)).transpose()?;
            let mut count = 0;
            for pending in state.backend.pending(state.own.endpoint)? {
                if let Some(first) = first.as_ref().filter(|_| count < most) {
                    first.nth(count).fill(pending.into());
                }
                count += 1;
            }
            count_out.set(count);
            Ok(())
        })
    }
}
