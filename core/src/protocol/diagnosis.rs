//! Says what each unfinished operation is waiting for.

use core::fmt;

use super::Engine;
use crate::events::{Lane, Op, OpFlags, OperationKind, Place, Quota, Step};
use crate::handles::{Operation, Peer};
use crate::storage::Handle;
use crate::wire::Protocol;

/// An operation that has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// The handle that its post returned. For a part of a paged write or scatter, the whole's.
    pub operation: Operation,
    /// What it is.
    pub kind: OperationKind,
    /// The context that it was posted with.
    pub context: u64,
    /// Its peer, if it has one yet.
    pub peer: Option<Peer>,
    /// Its tag.
    pub tag: Option<u64>,
    /// What must happen before it can go on.
    pub waits_for: Awaited,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// Its counter to reach this threshold.
    Threshold(u64),
    /// The next poll.
    Poll,
    /// A message that matches.
    Message,
    /// This many more immediates.
    Immediates(u32),
    /// Earlier operations, because of a fence.
    Fence,
    /// The peer to answer a greeting.
    Handshake,
    /// The peer to take some of its unexpected messages.
    Credit,
    /// The peer to finish earlier writes, reads or atomics.
    AccessWindow,
    /// The device to have room, which it has once the peer polls.
    Room,
    /// The peer to post a matching receive.
    Receive,
    /// The peer to poll and answer.
    Answer,
    /// This many more bytes from the peer.
    Bytes(u64),
    /// The device to finish with the buffer.
    Device,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Threshold(count) => return write!(f, "its counter to reach {count}"),
            Self::Immediates(count) => return write!(f, "{count} more immediates"),
            Self::Bytes(count) => return write!(f, "{count} more bytes from the peer"),
            Self::Poll => "the next poll",
            Self::Message => "a matching message",
            Self::Fence => "the operations before its fence",
            Self::Handshake => "the peer to answer a greeting",
            Self::Credit => "the peer to receive some of its unexpected messages",
            Self::AccessWindow => "the peer to finish earlier accesses",
            Self::Room => "room in the device",
            Self::Receive => "the peer to post a matching receive",
            Self::Answer => "the peer's answer",
            Self::Device => "the device to finish with its buffer",
        })
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (context {}", self.kind, self.context)?;
        if let Some(tag) = self.tag {
            write!(f, ", tag {tag:#x}")?;
        }
        if let Some(peer) = self.peer {
            write!(f, ", peer {}", peer.0.index())?;
        }
        write!(f, ") waits for {}", self.waits_for)
    }
}

impl Engine {
    pub(crate) fn pending(&self, endpoint: u32) -> impl Iterator<Item = Pending> + '_ {
        let posted_here = self.ops.slab.iter().filter(move |(_, record)| {
            record.endpoint == endpoint && record.quota != Quota::Responses
        });
        posted_here.filter_map(|(op, record)| {
            let is_child = record.has(OpFlags::PIECE | OpFlags::PART);
            Some(Pending {
                operation: if is_child { record.parent } else { Operation(self.op_handle(op)) },
                kind: record.kind,
                context: record.context,
                peer: Some(record.peer).filter(|peer| peer.0 != Handle::NONE),
                tag: record.tag(),
                waits_for: self.awaited(record)?,
            })
        })
    }

    fn awaited(&self, record: &Op) -> Option<Awaited> {
        Some(match record.place {
            Place::Deferred => Awaited::Threshold(record.order),
            Place::Due | Place::Releasing => Awaited::Poll,
            Place::Posted if record.kind == OperationKind::Tally => {
                Awaited::Immediates(record.room as u32)
            }
            Place::Posted => Awaited::Message,
            Place::Lane(lane) => self.awaited_in(lane, record),
            Place::Held if record.has(OpFlags::ATTACHED) => Awaited::Device,
            // A batch or multi-receive that is held waits for parts, which speak for themselves.
            Place::Held | Place::Nowhere | Place::Finished => return None,
        })
    }

    fn awaited_in(&self, lane: Lane, record: &Op) -> Awaited {
        let (exchange, state) = (&record.exchange, &self.sessions[record.exchange.session]);
        let epoch = &state.epoch;
        let is_unmatched = matches!(exchange.protocol, Protocol::Long | Protocol::Read)
            && exchange.peer_name.is_none();
        match (lane, record.kind) {
            (Lane::Fenced, _) => Awaited::Fence,
            (Lane::Messages | Lane::Accesses, _) if !state.is_ready() => Awaited::Handshake,
            (Lane::Accesses, _) if epoch.has_full_window() => Awaited::AccessWindow,
            (Lane::Messages | Lane::Accesses, _) if epoch.credits == 0 => Awaited::Credit,
            (Lane::Messages | Lane::Accesses | Lane::Bulk, _) => Awaited::Room,
            _ if exchange.holds > 0 || exchange.step == Step::Transfer => Awaited::Device,
            (_, OperationKind::Send) if is_unmatched || record.has(OpFlags::DELIVERY) => {
                Awaited::Receive
            }
            (_, OperationKind::Receive | OperationKind::Read) => {
                Awaited::Bytes(record.len - exchange.received)
            }
            _ => Awaited::Answer,
        }
    }
}
