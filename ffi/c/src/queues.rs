//! Completions and events.

use core::mem::{self, offset_of};

use cambric_core::{Completion, Error, Event, OperationKind};

use self::cambric_event_kind::*;
use self::cambric_kind::*;
use crate::faults::cambric_fault::{self, CAMBRIC_FAULT_NONE};
use crate::peers::cambric_peer;
use crate::pointers::{Growable, Out};
use crate::post::{CAMBRIC_WITH_DATA, cambric_operation};
use crate::registry::{State, cambric_domain, with};
use crate::status::cambric_status::{self, CAMBRIC_OK};

/// What finished. Later versions may add kinds, for calls that they add.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_kind {
    /// A send.
    CAMBRIC_KIND_SEND = 1,
    /// A receive, or one message of `cambric_receive_many`.
    CAMBRIC_KIND_RECEIVE,
    /// A write to a peer.
    CAMBRIC_KIND_WRITE,
    /// A read from a peer.
    CAMBRIC_KIND_READ,
    /// An atomic.
    CAMBRIC_KIND_ATOMIC,
    /// A peer's write that carried data. It has no context.
    CAMBRIC_KIND_IMMEDIATE,
    /// The message of `cambric_await_message` has come, and is still to be received.
    CAMBRIC_KIND_AWAITED,
    /// The room of `cambric_receive_many` is the caller's again.
    CAMBRIC_KIND_ROOM_RELEASED,
    /// The writes of `cambric_expect_immediates` have landed.
    CAMBRIC_KIND_TALLY,
}

impl From<OperationKind> for cambric_kind {
    #[inline]
    fn from(kind: OperationKind) -> Self {
        match kind {
            OperationKind::Send => CAMBRIC_KIND_SEND,
            OperationKind::Receive => CAMBRIC_KIND_RECEIVE,
            OperationKind::Write => CAMBRIC_KIND_WRITE,
            OperationKind::Read => CAMBRIC_KIND_READ,
            OperationKind::Atomic | OperationKind::Fetch => CAMBRIC_KIND_ATOMIC,
            OperationKind::Peek | OperationKind::Arriving => CAMBRIC_KIND_AWAITED,
            OperationKind::MultiReceive => CAMBRIC_KIND_ROOM_RELEASED,
            OperationKind::Tally => CAMBRIC_KIND_TALLY,
            _ => CAMBRIC_KIND_IMMEDIATE,
        }
    }
}

/// The end of an operation.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_completion {
    /// The size of this structure.
    pub size: u32,
    /// Whether the operation worked.
    pub status: cambric_status,
    /// What it was.
    pub kind: cambric_kind,
    /// `CAMBRIC_WITH_DATA`, or 0.
    pub flags: u32,
    /// The context that it was posted with.
    pub context: u64,
    /// The peer, or zero. A sender that was never inserted has a handle too, and can be answered.
    pub peer: cambric_peer,
    /// The bytes sent, stored or accessed.
    pub len: u64,
    /// The message's tag.
    pub tag: u64,
    /// The peer's immediate data. After an atomic that fetches, the first 8 bytes fetched.
    pub data: u64,
    /// The handle that its post gave, which is stale once its last completion is taken.
    pub operation: cambric_operation,
    /// Where a message of `cambric_receive_many` starts in its room.
    pub offset: u64,
    /// The cause, after `CAMBRIC_PEER_FAILED` or `CAMBRIC_ACCESS_REFUSED`.
    pub fault: cambric_fault,
    /// Always 0.
    pub reserved: u32,
}

impl cambric_completion {
    #[inline]
    fn new(done: &Completion, status: cambric_status, fault: cambric_fault) -> Self {
        Self {
            size: 0,
            status,
            kind: done.kind.into(),
            flags: done.data.map_or(0, |_| CAMBRIC_WITH_DATA),
            context: done.context,
            peer: cambric_peer::new(done.peer),
            len: done.len as u64,
            tag: done.tag.unwrap_or(0),
            data: done.data.unwrap_or(0),
            operation: cambric_operation { bits: done.operation.to_bits() },
            offset: done.offset.unwrap_or(0) as u64,
            fault,
            reserved: 0,
        }
    }
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_completion {
    const FIRST_SIZE: usize = offset_of!(Self, operation);
}

/// What happened to a peer. Later versions may add kinds.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_event_kind {
    /// It died, closed or became unreachable, and its operations have failed.
    CAMBRIC_EVENT_PEER_DOWN = 1,
    /// It was inserted by a bare name, which a new process has taken, and its handle now names that.
    CAMBRIC_EVENT_PEER_RESTARTED,
    /// Messages to or from it are held up until some are received.
    CAMBRIC_EVENT_PEER_STALLED,
}

/// News that belongs to no operation.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_event {
    /// The size of this structure.
    pub size: u32,
    /// What happened.
    pub kind: cambric_event_kind,
    /// To whom.
    pub peer: cambric_peer,
    /// What the operations of a peer that is down failed with. Otherwise `CAMBRIC_OK`.
    pub status: cambric_status,
    /// Why it is down or stalled.
    pub fault: cambric_fault,
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_event {
    const FIRST_SIZE: usize = offset_of!(Self, status);
}

/// Takes the oldest completion, or is `CAMBRIC_NOT_YET`. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_next_completion(
    domain: cambric_domain,
    completion: *mut cambric_completion,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| Ok(take(state, Out::growable(completion)?, 1)? > 0)) }
}

/// As `cambric_next_completion`, for up to `most` at far less cost for each, and sets `count` to how
/// many it took. A failure comes alone, and others may be left until it is `CAMBRIC_NOT_YET`. Only
/// the first of `list` needs its `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_next_completions(
    domain: cambric_domain,
    list: *mut cambric_completion,
    most: usize,
    count: *mut usize,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, so `list` has `most` structures.
    unsafe {
        with(domain, |state| {
            let count = Out::new(count)?;
            let taken = if most == 0 { 0 } else { take(state, Out::growable(list)?, most)? };
            count.set(taken);
            Ok(taken > 0)
        })
    }
}

/// Takes from 1 to `most` completions if there are any, and returns how many.
///
/// # Safety
/// `first` starts an array of `most`.
#[inline(always)]
unsafe fn take(
    state: &mut State,
    first: Out<cambric_completion>,
    most: usize,
) -> Result<usize, Error> {
    let mut count = 0;
    if first.is_current()
        && let Ok(simple) = state.backend.simple_completions(state.own.completions)
    {
        for done in simple.take(most) {
            // SAFETY: `count` is below `most`.
            let out = unsafe { first.nth(count) };
            out.fill(cambric_completion::new(&done, CAMBRIC_OK, CAMBRIC_FAULT_NONE));
            // It has nothing to free.
            mem::forget(done);
            count += 1;
        }
    }
    match count == 0 && state.backend.has_completion(state.own.completions) != Ok(false) {
        true => take_any(state, first).map(|()| 1),
        false => Ok(count),
    }
}

/// Takes a completion that may be a failure, or part of an operation.
#[inline(never)]
fn take_any(state: &mut State, out: Out<cambric_completion>) -> Result<(), Error> {
    if let Some(done) = state.backend.next_completion(state.own.completions)? {
        let status = done.result.map_or_else(|error| state.fail(error), |()| CAMBRIC_OK);
        out.fill(cambric_completion::new(&done, status, cambric_fault::of(done.result.err())));
    }
    Ok(())
}

/// Takes the oldest event, or is `CAMBRIC_NOT_YET`. It does not poll. Events that found no room are
/// reported once, as `CAMBRIC_LIMIT_REACHED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_next_event(
    domain: cambric_domain,
    event: *mut cambric_event,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (out, queue) = (Out::growable(event)?, state.own.events);
            let (kind, peer, status, fault) = loop {
                match state.backend.next_event(queue)? {
                    Some(Event::PeerDown { peer, cause, .. }) => {
                        let fault = cambric_fault::of(Some(cause));
                        break (CAMBRIC_EVENT_PEER_DOWN, peer, state.fail(cause), fault);
                    }
                    Some(Event::PeerRestarted { peer, .. }) => {
                        break (CAMBRIC_EVENT_PEER_RESTARTED, peer, CAMBRIC_OK, CAMBRIC_FAULT_NONE);
                    }
                    Some(Event::Stalled { peer, stall, .. }) => {
                        break (CAMBRIC_EVENT_PEER_STALLED, peer, CAMBRIC_OK, stall.into());
                    }
                    Some(_) => {}
                    None => {
                        let failure = state.backend.next_event_error(queue)?;
                        return failure.map_or(Ok(false), |failure| Err(failure.error));
                    }
                }
            };
            let peer = cambric_peer::new(Some(peer));
            out.fill(cambric_event { size: 0, kind, peer, status, fault });
            Ok(true)
        })
    }
}
