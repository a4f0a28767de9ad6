//! The shortcuts for a message that fits one packet. Each either does the whole job or changes
//! nothing and leaves it to the general path.
//!
//! A *tiny* message takes no chunk credit, and on shared memory it is written and read in place.
//! These paths look each record up once, through `Slab::records`, and call nothing.

use core::hint::cold_path;

use cambric_hal::{Device, Full, PeerSlot, View};

use super::ordering::MESSAGES;
use super::session::{Epoch, Session};
use super::{Engine, RECEIVE_QUEUE, SEND_QUEUE};
use crate::events::{Counted, Op, OpFlags, OperationKind, Options, Place, Quota};
use crate::features::FAST_PATHS;
use crate::handles::{Endpoint, Operation, Peer};
use crate::matching::{Class, FREE_BYTES, Match, chunks_for};
use crate::memory::Buffer;
use crate::storage::Nodes;
use crate::wire::{Brief, Eager};

/// The options that need an operation's record before its message leaves.
pub(super) const NEEDS_RECORD: OpFlags =
    OpFlags::LEVELS.union(OpFlags::FENCE).union(OpFlags::DEFERRED);

/// Past this, a device does better to copy a payload in its own way.
const IN_PLACE_BYTES: usize = 512;

/// Which messages a shortcut sends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Tiny ones that can be written in place. It is short enough to inline into the caller.
    Tiny,
    /// Any that fit one packet.
    Packet,
}

impl Eager {
    #[inline(always)]
    fn send_in_place<D: Device>(self, device: &mut D, slot: PeerSlot, payload: View<'_>) -> bool {
        device.send_in_place(
            slot,
            self.len() + payload.len(),
            #[inline(always)]
            move |room| _ = self.write(room).copy_from(payload),
        )
    }
}

impl Epoch {
    /// The chunks that a message takes, if it may go straight to the device.
    #[inline(always)]
    pub(super) fn direct_chunks(&self, len: usize) -> Option<u32> {
        let is_clear = len < self.direct_len && self.credits > 0;
        is_clear.then(|| chunks_for(len as u64)).filter(|&chunks| chunks <= self.chunk_credits)
    }

    /// Hands a message to the device and takes its credit, if nothing is ahead of it.
    #[inline(always)]
    fn send_whole<D: Device>(
        &mut self,
        (device, slot): (&mut D, PeerSlot),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
        reach: Reach,
    ) -> Option<()> {
        let chunks = self.direct_chunks(payload.len())?;
        let (id, data) = (self.next_id[MESSAGES], options.immediate());
        let header = Eager { stamp: self.outbound, id, tag, data };
        let suits_place =
            reach == Reach::Tiny || (FREE_BYTES + 1..=IN_PLACE_BYTES).contains(&payload.len());
        if !(suits_place && header.send_in_place(device, slot, payload)) {
            if reach == Reach::Tiny {
                return None;
            }
            let more = options.flags.has(OpFlags::MORE);
            device.send(slot, header.emit().as_bytes(), payload, more).ok()?;
        }
        self.count_message();
        self.chunk_credits -= chunks;
        Some(())
    }

    #[inline(always)]
    fn count_message(&mut self) {
        (self.next_id[MESSAGES], self.credits) =
            (self.next_id[MESSAGES].wrapping_add(1), self.credits - 1);
    }
}

impl Engine {
    /// Sends a message by its peer's first session. The endpoint must be one that
    /// [takes shortcuts](super::EndpointState::takes_shortcuts), and the caller counts the message.
    #[inline(always)]
    pub(crate) fn send_at_once<D: Device>(
        &mut self,
        device: &mut D,
        (endpoint, peer): (u32, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
        reach: Reach,
    ) -> Option<()> {
        if options.flags.has(NEEDS_RECORD) || (reach == Reach::Tiny && payload.len() > FREE_BYTES) {
            return None;
        }
        // Stale records do no harm: a session says whose it is, and shuts its shortcuts as it ends.
        let session = self.book.contacts.records().any(peer.0.index())?.session_or_none();
        let state = self.sessions.records().into_any(session)?;
        if !(state.peer == peer && state.endpoint == endpoint) {
            return None;
        }
        state.epoch.send_whole((device, PeerSlot(session)), tag, payload, options, reach)?;
        self.tick_wanted |= reach == Reach::Packet;
        Some(())
    }

    /// As [`send_at_once`](Self::send_at_once), for any endpoint and session.
    #[inline(always)]
    pub(super) fn send_directly<D: Device>(
        &mut self,
        device: &mut D,
        (endpoint, peer): (u32, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
    ) -> Option<()> {
        if options.flags.has(NEEDS_RECORD) {
            return None;
        }
        let session = self.find_session(endpoint, peer)?;
        let to = (device, PeerSlot(session));
        self.sessions[session].epoch.send_whole(to, tag, payload, options, Reach::Packet)?;
        self.tick_wanted = true;
        self.count_sent(endpoint, payload.len());
        self.count(endpoint, Counted::SENDS, true);
        Some(())
    }

    /// Sends a tiny message that had to wait its turn, and says whether it was one.
    #[inline(always)]
    pub(super) fn send_overdue<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<bool, Full> {
        let (record, epoch) = (&self.ops[op], &self.sessions[session].epoch);
        let is_tiny = record.flags & (OpFlags::INLINE | OpFlags::LEVELS | OpFlags::STARTED)
            == OpFlags::INLINE
            && record.len <= epoch.terms.eager_bytes.into();
        if !is_tiny || epoch.credits == 0 {
            return Ok(false);
        }
        const { assert!(Op::INLINE <= FREE_BYTES) };
        let header = Eager {
            stamp: epoch.outbound,
            id: epoch.next_id[MESSAGES],
            tag: record.tag(),
            data: record.data(),
        };
        let payload = View::from(&record.inline[..]).take(record.len as usize);
        device.send(PeerSlot(session), header.emit().as_bytes(), payload, true)?;
        self.count_sent(record.endpoint, payload.len());
        self.sessions[session].epoch.count_message();
        self.finish(op, Ok(()));
        Ok(true)
    }

    /// Whether a send that leaves at once could have its completion.
    #[inline(always)]
    pub(crate) fn can_complete_send(&self, buffer: &Buffer, options: &Options) -> bool {
        buffer.is_flat() && !options.flags.has(OpFlags::QUIET) && self.ops.has_room(Quota::Sends)
    }

    /// Queues the completion of a send that has left.
    #[inline(always)]
    pub(crate) fn complete_send(
        &mut self,
        (endpoint, peer): (u32, Peer),
        tag: Option<u64>,
        buffer: Buffer,
        options: &Options,
    ) -> Operation {
        let flags = OpFlags::of_tag(tag) | (options.flags & OpFlags::DATA);
        let queue = self.endpoints[endpoint].queues[SEND_QUEUE];
        let (operation, record) =
            self.ops.acquire(Quota::Sends, OperationKind::Send, flags).expect("there was room");
        (record.peer, record.context, record.data) = (peer, options.context, options.data);
        (record.tag, record.len) = (tag.unwrap_or(0), buffer.len() as u64);
        record.buffer.fill(buffer);
        self.queue_completion(operation.0.index(), queue);
        operation
    }

    /// Posts a plain receive that no message is waiting for, or hands the buffer back.
    #[inline(always)]
    pub(crate) fn post_plain_receive(
        &mut self,
        endpoint: Endpoint,
        wanted: &Match,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Buffer> {
        let is_plain = buffer.is_flat_and_writable() && !options.flags.has(OpFlags::OF_RECEIVES);
        let Some(state) = self.endpoints.records().into_any(endpoint.0.index()) else {
            return Err(buffer);
        };
        if !(FAST_PATHS && is_plain) || state.shortcut_key != endpoint {
            return Err(buffer);
        }
        if let Some(source) = wanted.source() {
            if self.book.get(source).ok().map(|contact| contact.vector) != state.vector {
                return Err(buffer);
            }
            self.tick_wanted = true;
        }
        if !state.unexpected[wanted.class as usize].list.is_empty() {
            return Err(buffer);
        }
        let Some((operation, mut ops)) = self.ops.reuse(Quota::Receives) else {
            return Err(buffer);
        };
        let record = ops.node(operation.0.index());
        (record.place, record.kind, record.quota) =
            (Place::Posted, OperationKind::Receive, Quota::Receives);
        (record.flags, record.endpoint) = (wanted.flags(), endpoint.0.index());
        (record.peer, record.context) = (wanted.source, options.context);
        (record.tag, record.ignore) = (wanted.tag, wanted.ignore);
        record.buffer.fill(buffer);
        state.posted[wanted.class as usize].list.push_back(&mut ops, operation.0.index());
        Ok(operation)
    }

    /// Tries every shortcut on a packet, for a domain's only endpoint.
    #[inline(never)]
    pub(crate) fn receive_in_place(&mut self, from: PeerSlot, packet: View<'_>) -> bool {
        match Eager::parse_tagged(packet, FREE_BYTES) {
            Some(message) => self.deliver(0, from, message, Search::Oldest).is_some(),
            None => self.receive_directly(0, from, packet),
        }
    }

    /// Tries every shortcut on a packet, and says whether one took it.
    #[inline(always)]
    pub(super) fn receive_directly(
        &mut self,
        endpoint: u32,
        from: PeerSlot,
        packet: View<'_>,
    ) -> bool {
        match Brief::is_either(packet) {
            true => self.receive_briefly(endpoint, from, packet),
            false => self.receive_whole(endpoint, from, packet),
        }
    }

    #[inline(never)]
    fn receive_whole(&mut self, endpoint: u32, from: PeerSlot, packet: View<'_>) -> bool {
        match Eager::parse_tagged(packet, isize::MAX as usize) {
            Some(message) => self.deliver(endpoint, from, message, Search::All).is_some(),
            None => self.receive_other_shapes(endpoint, from, packet),
        }
    }

    #[inline(never)]
    fn receive_other_shapes(&mut self, endpoint: u32, from: PeerSlot, packet: View<'_>) -> bool {
        let Some(message) = Eager::parse(packet) else { return false };
        self.deliver(endpoint, from, message, Search::All).is_some()
    }

    /// Puts a message straight into a plain receive, if it is the message's turn and it fits.
    #[inline(always)]
    fn deliver(
        &mut self,
        endpoint: u32,
        from: PeerSlot,
        (header, payload): (Eager, View<'_>),
        search: Search,
    ) -> Option<()> {
        let Session { epoch, peer, .. } = self.sessions.records().into_any(from.0)?;
        let chunks = chunks_for(payload.len() as u64);
        if header.stamp != epoch.direct_inbound
            || header.id != epoch.expected_id[MESSAGES]
            || !epoch.messages.can_spare(1)
            || (chunks > 0 && !epoch.chunks.can_spare(chunks))
        {
            return None;
        }
        let state = self.endpoints.records().into_any(endpoint)?;
        let queue = self.queues.records().into_any(state.queues[RECEIVE_QUEUE])?;
        let posted = &mut state.posted[Class::of_message(header.tag) as usize];
        let (mut op, tag) = (posted.list.front_or_none(), header.tag.unwrap_or(0));
        let mut ops = self.ops.slab.records();
        let oldest = ops.any(op)?;
        let is_oldest = !oldest.has(OpFlags::INTRICATE | OpFlags::INDEXED | OpFlags::UNINDEXABLE)
            && Match::of(oldest).accepts(tag, *peer);
        if !is_oldest {
            cold_path();
            let (slab, index) = (&mut self.ops.slab, &mut self.posted_index);
            let comparisons = &mut state.stats.comparisons;
            op = match search {
                Search::Oldest => return None,
                Search::All => posted.find(slab, index, (tag, *peer), comparisons)?,
            };
            ops = slab.records();
        }
        let record = ops.any(op).filter(|it| is_oldest || !it.has(OpFlags::INTRICATE))?;
        let mut room = record.buffer.room_for(payload.len())?;
        (record.peer, record.tag, record.len) = (*peer, tag, payload.len() as u64);
        record.place = Place::Finished;
        epoch.expected_id[MESSAGES] = epoch.expected_id[MESSAGES].wrapping_add(1);
        epoch.messages.left -= 1;
        epoch.chunks.left -= chunks;
        state.stats.packets_received += 1;
        state.stats.bytes_received += payload.len() as u64;
        room.copy_from(payload);
        record.set_data(header.data);
        if is_oldest {
            posted.list.unlink_front(&mut ops, op);
        } else {
            cold_path();
            posted.remove(&mut self.ops.slab, &mut self.posted_index, op);
            ops = self.ops.slab.records();
        }
        queue.finished.push_back(&mut ops, op);
        Some(())
    }
}

/// Which receives a shortcut looks at.
enum Search {
    Oldest,
    All,
}
