//! Pairs what arrives with what is posted: plain receives, multi-receive buffers and tallies.
//!
//! A message in a multi-receive buffer, and a peer's immediate, are completions that no post asked
//! for. They share one pool of *pieces*. When that is empty they wait as arrivals, under credit.

use core::hint::cold_path;
use core::mem;

use cambric_hal::{Error, View};

use super::Context;
use super::bytes::fill;
use crate::address::ContactFlags;
use crate::features::{BULK, FAST_PATHS, RDMA};
use crate::handles::{ArrivalId, ContactId, OpId, Peer};
use crate::hint::likely;
use crate::matching::{Class, Content, Filter, Standing};
use crate::memory::{Buffer, Cursor};
use crate::operation::{
    Contributors, Count, Counted, Detail, Op, OpFlags, OperationKind, Payload, Quota,
};
use crate::protocol::endpoint::EndpointState;
use crate::protocol::pools::Pools;
use crate::storage::Link;
use crate::wire::{Envelope, Label, Protocol, Receipt};

/// What a wait or a multi-receive needs to know of a message.
#[derive(Clone, Copy)]
struct Offer {
    source: ContactId,
    tag: u64,
    len: u64,
    protocol: Protocol,
    receipt: Receipt,
}

/// The connection that whole messages come by.
pub(in crate::protocol) trait Source {
    fn process(&self) -> ContactId;
    fn peer(&self) -> &Peer;
    /// Whether it has ample credit for a message of `len` bytes.
    fn may_send(&self, len: usize) -> bool;
    fn note_delivered(&mut self, len: usize);
}

/// Copies a message into a buffer if that is flat and long enough, and says whether it did.
#[inline]
fn copy_directly(payload: View<'_>, buffer: &mut Buffer) -> bool {
    FAST_PATHS && buffer.room_for(payload.len()).map(|room| payload.copy_into(room)).is_some()
}

impl Context<'_> {
    #[inline]
    pub(in crate::protocol) fn find_unexpected(
        &mut self,
        class: Class,
        wanted: Filter,
    ) -> Option<ArrivalId> {
        let Pools { arrivals, index, .. } = self.pools;
        self.endpoint.matcher.find_unexpected(&mut arrivals.records, index, class, wanted)
    }

    #[inline]
    pub(in crate::protocol) fn unpost(&mut self, class: Class, op: OpId) {
        self.endpoint.matcher.unpost(&mut self.pools.ops.records, &mut self.pools.index, class, op);
    }

    #[inline]
    pub(in crate::protocol) fn keep(&mut self, arrival: ArrivalId, standing: Standing) {
        self.endpoint.matcher.keep(&mut self.pools.arrivals.records, arrival, standing);
    }

    #[inline]
    pub(in crate::protocol) fn unlist(&mut self, arrival: ArrivalId) {
        self.endpoint.matcher.unlist(
            &mut self.pools.arrivals.records,
            &mut self.pools.index,
            arrival,
        );
    }

    /// Completes the oldest receives with a run of whole messages of one class, for as long as each
    /// receive is plain and wants the `next`, which is asked after each. It says whether it did any.
    ///
    /// The receives are linked in that order already, so they join their queue in one step.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn deliver_run<P: Payload>(
        &mut self,
        source: &mut impl Source,
        (mut label, mut payload): (Label, P),
        mut next: impl FnMut() -> Option<(Label, P)>,
    ) -> bool {
        let (EndpointState { matcher, stats, reporting, .. }, Pools { ops, book, agenda, .. }) =
            (&mut *self.endpoint, &mut *self.pools);
        let class = Class::of_message(label.tag());
        let first = matcher.first_posted(class);
        let (mut op, mut last, mut count, mut is_sealed) = (first, first, 0, false);
        while FAST_PATHS
            && likely(source.may_send(payload.len()))
            && let Some(record) = ops.records.at_mut(op.0)
            && likely(Filter::of(record).accepts(label.tag, source.process()))
        {
            if record.has(OpFlags::NOT_PLAIN) {
                cold_path();
                if !matcher.has_unexpected(class) {
                    record.become_receive(payload.len() as u64);
                }
                let is_plain = !record.has(OpFlags::NOT_PLAIN - OpFlags::HOLDS_SOURCE);
                if !(is_plain && record.buffer.can_hold(payload.len())) {
                    break;
                } else if record.has(OpFlags::HOLDS_SOURCE) {
                    book.let_go_of_connected(source.process());
                }
            }
            let accepted = |link: Link| {
                source.note_delivered(payload.len());
                stats.bytes_received += payload.len() as u64;
                last = mem::replace(&mut op, OpId(link.next_or_none()));
                matcher.pass_to(class, op);
                count += 1;
                *source.peer()
            };
            if !likely(record.try_complete(label, payload, accepted)) {
                break;
            }
            match next() {
                Some(message) if Class::of_message(message.0.tag()) == class => {
                    (label, payload) = message
                }
                _ => {
                    record.mark_finished();
                    is_sealed = true;
                    break;
                }
            }
        }
        if !likely(count > 0) {
            return false;
        }
        if !is_sealed {
            ops[last].mark_finished();
        }
        stats.packets_received += u64::from(count);
        ops.queue_run(first, last, reporting.receives);
        if ops.count(Counted::RECEIVES, Count::of(count, true), reporting) {
            agenda.hurry();
        }
        true
    }

    /// Takes the receive, or the piece of a multi-receive, that a message goes into.
    #[inline]
    pub(in crate::protocol) fn take_receive(
        &mut self,
        source: ContactId,
        envelope: &Envelope,
    ) -> Option<OpId> {
        let Envelope { label, len, protocol, receipt, .. } = *envelope;
        let (class, tag) = (Class::of_message(label.tag()), label.tag);
        self.endpoint.matcher.first_posted(class).some()?;
        let op = self.reborrow().match_posted(class, tag, source)?;
        match likely(self.pools.ops[op].kind == OperationKind::Receive) {
            true => Some(op),
            false => self.reborrow().offer(op, Offer { source, tag, len, protocol, receipt }),
        }
    }

    /// The oldest posted operation that accepts a message. If that is a receive, it is taken out.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn match_posted(mut self, class: Class, tag: u64, source: ContactId) -> Option<OpId> {
        let (EndpointState { matcher, stats, .. }, Pools { ops, index, .. }) =
            (&mut *self.endpoint, &mut *self.pools);
        let op = matcher.find_posted(
            &mut ops.records,
            index,
            class,
            tag,
            source,
            stats.packets_received,
        )?;
        if likely(ops[op].kind == OperationKind::Receive) {
            self.unpost(class, op);
        }
        Some(op)
    }

    /// Offers a message to a wait or a multi-receive and, unless that takes it, to those after it.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn offer(mut self, mut op: OpId, message: Offer) -> Option<OpId> {
        let (class, Offer { source, tag, len, .. }) = (Class::of(&self.pools.ops[op]), message);
        // A multi-receive that is out of pieces is passed over. If the message waited instead, a
        // later one could overtake it into a receive that accepts both.
        let mut has_passed_over = false;
        loop {
            let (kind, next) = (self.pools.ops[op].kind, self.pools.ops[op].link.next());
            match kind {
                _ if has_passed_over && !Filter::of(&self.pools.ops[op]).accepts(tag, source) => {}
                OperationKind::Receive => {
                    if has_passed_over {
                        self.unpost(class, op);
                    }
                    return Some(op);
                }
                OperationKind::Peek if self.offer_to_wait(op, class, message) => {
                    return Some(op);
                }
                OperationKind::Peek => {}
                _ if !BULK || has_passed_over || !self.has_room_for(op, len) => {}
                _ => match self.cut_piece(op, len) {
                    Some(piece) => return Some(piece),
                    None => has_passed_over = true,
                },
            }
            op = match has_passed_over {
                true => OpId(next?),
                false => self.reborrow().match_posted(class, tag, source)?,
            };
        }
    }

    /// The longest message that a peer may send before its receive is posted.
    pub(in crate::protocol) fn eager_bytes(&self) -> u32 {
        let own = self.endpoint.options.eager_bytes.filter(|_| FAST_PATHS);
        own.unwrap_or(self.pools.limits.eager_bytes)
    }

    /// Makes a wait the receive of a message, if it may take that, and otherwise ends it.
    fn offer_to_wait(&mut self, wait: OpId, class: Class, message: Offer) -> bool {
        // A sender that awaits delivery is to hear of a receive, and whoever waits may not want it.
        let may_take = FAST_PATHS
            && message.receipt != Receipt::OnDelivery
            && !self.endpoint.matcher.has_unexpected(class);
        if may_take {
            let limit = self.eager_bytes();
            self.pools.ops[wait].buffer.lengthen(message.len.max(1), limit);
        }
        let takes_it = may_take
            && (message.protocol == Protocol::Eager || self.announce_start(wait, message))
            && self.pools.ops[wait].become_receive(message.len);
        if takes_it {
            self.unpost(class, wait);
        } else {
            self.finish(wait, Ok(()));
        }
        takes_it
    }

    /// Reports that a message begins to arrive in a wait's buffer, if it fits and there is a piece.
    fn announce_start(&mut self, wait: OpId, Offer { source, tag, len, .. }: Offer) -> bool {
        let Op { flags, context, peer, ref buffer, .. } = self.pools.ops[wait];
        if !(FAST_PATHS && BULK && len.max(1) <= buffer.len() as u64) {
            return false;
        }
        let kind = OperationKind::Arriving;
        let Some(piece) = self.take_piece(kind, flags & OpFlags::TAGGED) else { return false };
        let parent = self.pools.ops.handle(wait);
        let record = &mut self.pools.ops[piece];
        record.context = context;
        record.peer = peer.some().unwrap_or_else(|| self.pools.book.sender(source));
        record.tag = tag;
        record.len = len;
        record.set_detail(Detail::Child { parent, start: 0, room: 0 });
        record.mark_finished();
        self.pools.ops.queue(piece, kind, &self.endpoint.reporting);
        true
    }

    /// Gives a receive that is on no list a message, all of which is `payload`, and completes it.
    /// It says whether the copy worked, which only that into opaque memory may not.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn deliver(
        &mut self,
        op: OpId,
        sender: Peer,
        label: Label,
        payload: View<'_>,
    ) -> bool {
        let record = &mut self.pools.ops[op];
        record.label(sender, label, payload.len() as u64);
        let is_copied =
            copy_directly(payload, &mut record.buffer) || self.reborrow().fill_from(op, payload);
        self.complete(op, OperationKind::Receive, |_| ());
        is_copied || !RDMA
    }

    /// Copies what fits of a whole message into a labelled receive with any kind of buffer.
    #[cold]
    fn fill_from(mut self, op: OpId, payload: View<'_>) -> bool {
        let Pools { ops, bounce, .. } = self.pools;
        let filled = fill(ops, bounce, op, 0, payload, &Cursor::default());
        filled.unwrap_or_else(|error| ops[op].fail(error));
        self.note_truncation(op);
        filled.is_ok()
    }

    /// As [`deliver`](Self::deliver), for a message that has been stored.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn deliver_stored(
        &mut self,
        op: OpId,
        sender: Peer,
        envelope: &Envelope,
        arrival: ArrivalId,
    ) -> bool {
        let Pools { ops, payloads, arrivals, .. } = self.pools;
        let (record, len) = (&mut ops[op], envelope.len as usize);
        record.label(sender, envelope.label, envelope.len);
        let stored = payloads.contiguous(&arrivals[arrival].stored, len).filter(|_| FAST_PATHS);
        let is_copied = stored.is_some_and(|it| copy_directly(it.into(), &mut record.buffer))
            || self.reborrow().fill_from_store(op, arrival, 0, len).is_ok();
        self.complete(op, OperationKind::Receive, |_| ());
        is_copied || !RDMA
    }

    /// Copies a stored message's eager bytes, which start at `prefix`, into a labelled receive.
    #[cold]
    pub(in crate::protocol) fn fill_from_store(
        mut self,
        op: OpId,
        arrival: ArrivalId,
        prefix: usize,
        len: usize,
    ) -> Result<(), Error> {
        let Pools { ops, payloads, arrivals, bounce, .. } = self.pools;
        let (cursor, mut offset) = (Cursor::default(), 0);
        for view in payloads.views(&arrivals[arrival].stored, prefix) {
            let view = view.take(len - offset);
            fill(ops, bounce, op, offset as u64, view, &cursor)
                .inspect_err(|&it| ops[op].fail(it))?;
            offset += view.len();
        }
        self.note_truncation(op);
        Ok(())
    }

    /// Fails a labelled receive whose message is longer than its buffer.
    pub(in crate::protocol) fn note_truncation(&mut self, op: OpId) {
        let record = &mut self.pools.ops[op];
        let (message_len, buffer_len) = (record.len, record.span(op).2 as u64);
        if message_len > buffer_len {
            record.len = buffer_len;
            record.fail(Error::Truncated { message_len, buffer_len });
        }
    }

    fn take_piece(&mut self, kind: OperationKind, flags: OpFlags) -> Option<OpId> {
        let Pools { ops, agenda, now, .. } = self.pools;
        let piece =
            if agenda.wants_pieces { None } else { ops.acquire(Quota::Pieces, kind, flags) };
        let Some((operation, record)) = piece else {
            agenda.wants_pieces = true;
            agenda.hurry();
            return None;
        };
        record.endpoint = self.endpoint.id();
        record.context = 0;
        record.posted_at = *now;
        Some(operation.id())
    }

    /// Whether a message may go into a posted multi-receive. If not, the buffer is released: only
    /// a message too long for all of it is ever truncated.
    pub(in crate::protocol) fn has_room_for(&mut self, multi: OpId, len: u64) -> bool {
        let record = &self.pools.ops[multi];
        let fits = record.len == 0 || len <= record.buffer.len() as u64 - record.len;
        if !fits {
            self.finish(multi, Ok(()));
        }
        fits
    }

    /// Makes a receive for the next `len` bytes of a multi-receive buffer.
    pub(in crate::protocol) fn cut_piece(&mut self, multi: OpId, len: u64) -> Option<OpId> {
        let flags = self.pools.ops[multi].flags & OpFlags::TAGGED;
        let piece = self.take_piece(OperationKind::Receive, flags)?;
        let parent = self.pools.ops.handle(multi);
        let record = &mut self.pools.ops[multi];
        let (context, source, peer, start) =
            (record.context, record.source, record.peer, record.len as usize);
        let free = record.buffer.len() - start;
        let room = len.min(free as u64) as usize;
        record.len += room as u64;
        let Detail::MultiReceive { children, min_free } = &mut record.detail else { return None };
        *children += 1;
        let is_used_up = free - room < (*min_free).max(1);
        let record = &mut self.pools.ops[piece];
        record.context = context;
        record.source = source;
        record.peer = peer;
        record.set_detail(Detail::Child { parent, start, room });
        if is_used_up {
            self.finish(multi, Ok(()));
        }
        Some(piece)
    }

    /// Reports a write's immediate data, if there is a piece for it.
    pub(in crate::protocol) fn complete_immediate(
        &mut self,
        sender: Peer,
        data: u64,
        len: u64,
    ) -> bool {
        let Some(op) = self.take_piece(OperationKind::Immediate, OpFlags::DATA) else {
            return false;
        };
        self.complete(op, OperationKind::Immediate, |record| {
            record.peer = sender;
            record.data = data;
            record.len = len;
        });
        true
    }

    /// Counts an immediate in a tally, or in a record of earlier ones. False if there is neither.
    pub(in crate::protocol) fn tally(&mut self, source: ContactId, data: u64, len: u64) -> bool {
        self.pools.book[source].flags.insert(ContactFlags::TALLIED);
        if let Some(op) = self.reborrow().match_posted(Class::Immediates, data, source) {
            if self.add_to_tally(op, source, 1, len) == 0 {
                self.finish(op, Ok(()));
            }
            return true;
        }
        let filter = Filter { tag: data, ignore: 0, source };
        let oldest = self.find_unexpected(Class::Immediates, filter);
        let newest = self.endpoint.matcher.newest_unexpected(Class::Immediates);
        oldest.into_iter().chain(newest).any(|arrival| {
            let arrival = &mut self.pools.arrivals[arrival];
            let is_wanted = filter.accepts(arrival.tag(), arrival.source);
            match &mut arrival.content {
                Content::Immediates { count, each, .. }
                    if is_wanted && *each == len && *count < u32::MAX =>
                {
                    *count += 1;
                    true
                }
                _ => false,
            }
        })
    }

    /// Adds `count` writes of `each` bytes, and returns how many the tally still lacks.
    pub(in crate::protocol) fn add_to_tally(
        &mut self,
        op: OpId,
        source: ContactId,
        count: u32,
        each: u64,
    ) -> u32 {
        let record = &mut self.pools.ops[op];
        record.len = record.len.saturating_add(each.saturating_mul(count.into()));
        let Detail::Tally { lacking, contributors } = &mut record.detail else { return 0 };
        *lacking -= count;
        *contributors = match *contributors {
            Contributors::Nobody => Contributors::One(source),
            Contributors::One(only) if only == source => Contributors::One(source),
            _ => Contributors::Many,
        };
        self.pools.agenda.wants_tick = true;
        *lacking
    }

    /// Fails the posted operations for which `doomed` holds, and says whether there were any.
    pub(in crate::protocol) fn fail_posted(
        &mut self,
        cause: Error,
        doomed: impl Fn(&Op) -> bool,
    ) -> bool {
        let (mut next, mut any) =
            (self.endpoint.matcher.next_posted(&self.pools.ops.records, None), false);
        while let Some(op) = next {
            next = self.endpoint.matcher.next_posted(&self.pools.ops.records, next);
            if doomed(&self.pools.ops[op]) {
                self.finish(op, Err(cause));
                any = true;
            }
        }
        any
    }

    /// As [`fail_posted`](Self::fail_posted) for those directed at `source`, without a scan.
    pub(in crate::protocol) fn fail_directed(
        &mut self,
        source: ContactId,
        cause: Error,
        doomed: impl Fn(&Op) -> bool,
    ) -> bool {
        let mut any = false;
        while let Some(op) = self.endpoint.matcher.find_directed(
            &mut self.pools.ops.records,
            &mut self.pools.index,
            source,
            &doomed,
        ) {
            self.finish(op, Err(cause));
            any = true;
        }
        any
    }
}
