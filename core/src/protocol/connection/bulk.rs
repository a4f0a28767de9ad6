//! Bytes that go in data packets once their receiver is clear for them: long messages, long writes,
//! and the answers to reads. And what the last byte of any transfer brings about.

use cambric_hal::{Access, Capabilities, Device, Error, Full, Route, View, ViewMut, WithRdma};

use super::{Connection, Handled, Reject};
use crate::features::{ACCESSES, BULK, COUNTERS, FAST_PATHS, LISTS};
use crate::handles::TransferId;
use crate::hint::likely;
use crate::matching::{Arrival, Content, Standing};
use crate::operation::{Count, Counted};
use crate::protocol::context::Context;
use crate::protocol::control::MAX_PAYLOAD;
use crate::protocol::transfer::{Bytes, Lane, Role, Stage, Transfer};
use crate::wire::{Control, Envelope, Iov, Receipt, Refusal};

/// A transfer goes to the back of its lane after this many bytes, so a huge one shares the link.
const BYTES_PER_TURN: u64 = 4 << 20;
/// A read request's window has 32 bits, so a longer read is granted in steps.
pub(super) const READ_WINDOW: u64 = 1 << 30;
/// A shorter piece would cost more as a packet than it gains by leaving early.
pub(super) const MIN_PIECE: usize = 32 << 10;
/// Below this, a device that needs registered memory does better to copy.
const MIN_LEND_REGISTERED: u64 = 32 << 10;

/// How much of a long payload goes in a packet of this size. Whole cache lines, or whole pages
/// where little is lost by that, keep every piece as aligned as the buffer is.
#[inline]
fn whole_lines(packet: usize) -> usize {
    let room = packet - Envelope::MAX_LEN;
    if room > 4096 && room % 4096 < 256 { room & !4095 } else { room & !63 }
}

/// How much of a transfer goes in each packet of this size. One that travels alone is cut up, so
/// that its receiver copies one piece while its sender copies the next.
#[inline]
pub(super) fn piece_len(transfer: &Transfer, packet: usize) -> usize {
    let is_alone = FAST_PATHS && transfer.link.next().is_none() && !transfer.is_in_stream;
    let eighth = (transfer.len / 8).min(packet as u64) as usize & !4095;
    whole_lines(packet).min(if is_alone { eighth.max(MIN_PIECE) } else { packet })
}

/// The side that has the bytes.
impl Connection {
    pub(super) fn on_cts(
        &mut self,
        cx: &mut Context<'_>,
        send_id: u32,
        recv_id: u32,
        window: u64,
    ) -> Handled {
        let Some(transfer) = cx.pools.transfers.find(self.id, send_id) else {
            return self.disown(cx, recv_id);
        };
        let record = &mut cx.pools.transfers[transfer];
        let is_offered = self.offers(Capabilities::FETCH) && record.stage == Stage::Exposed;
        if !(is_offered
            || matches!(record.stage, Stage::AwaitingCts | Stage::Sending { responds: false, .. }))
        {
            return Err(Reject::Drop);
        }
        if window == 0 && matches!(record.role, Role::Send { .. }) && !self.is_foreign() {
            self.finish(cx, transfer, Ok(()));
            return Ok(());
        }
        let granted = record.sent.saturating_add(window).min(record.len);
        record.peer_id = Some(recv_id);
        record.stage = Stage::Sending { granted, responds: false };
        let lane = if granted > record.sent { Lane::Bulk } else { Lane::Waiting };
        self.move_to(cx, transfer, lane);
        self.schedule(cx);
        Ok(())
    }

    /// Tells the peer that its transfer has lost its other half here.
    pub(super) fn disown(&mut self, cx: &mut Context<'_>, id: u32) -> Handled {
        self.queue_refusal(cx, id, Refusal::Abandoned);
        Err(Reject::Drop)
    }

    /// Sends a transfer's next data packet.
    pub(super) fn send_data(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
        granted: u64,
        responds: bool,
    ) -> Result<(), Full> {
        // A read copies straight from its region, which may be revoked at any time.
        let record = &cx.pools.transfers[transfer];
        let is_there = match &record.bytes {
            Bytes::Ranges(ranges) if let Some(range) = ranges.at(record.sent) => {
                let regions = &cx.pools.regions;
                regions
                    .check(range, Access::READ)
                    .and(regions.check_unchanged(ranges.as_slice(), record.regions_added))
            }
            _ => Ok(()),
        };
        if let Err(error) = is_there.map_err(Error::from).and_then(|()| cx.load_source(transfer)) {
            self.abandon(cx, transfer, error);
            return Ok(());
        }
        let record = &cx.pools.transfers[transfer];
        let (sent, total, can_lend) = (record.sent, record.len, record.can_lend());
        let wants_key =
            can_lend && total >= MIN_LEND_REGISTERED && self.offers(Capabilities::LENDS_REGISTERED);
        let key = link.rdma().filter(|_| wants_key).and_then(|rdma| cx.pin(rdma, transfer, false));
        let (route, packet) = (&self.path.route, self.path.max_packet);
        let record = &cx.pools.transfers[transfer];
        let piece = match can_lend {
            true if route.max_bulk > route.max_packet => whole_lines(route.max_bulk),
            true => piece_len(record, route.max_bulk.min(packet)),
            // A short read's answer must be one packet.
            false if total <= (packet - Control::MAX_LEN) as u64 => packet,
            false => piece_len(record, packet),
        };
        let gathers = LISTS && self.offers(Capabilities::GATHERS);
        // Such a device takes more at a time, even of bytes that it must copy.
        let room = match gathers && !responds && route.max_bulk > route.max_packet {
            true => piece.max(whole_lines(route.max_bulk).min(Route::MAX_COPIED_BULK)),
            false => piece,
        };
        let room = (room as u64).min(granted - sent) as usize;
        let recv_id = record.peer_id.unwrap_or(0);
        let send_id = record.id().unwrap_or(0);
        let header = |len: usize| {
            let control = match responds {
                true => Control::ReadResponse { recv_id, send_id, len: len as u64 },
                false => Control::Data { recv_id, len: len as u64, offset: sent },
            };
            control.emit(self.remote.outbound)
        };
        if record.is_cold() {
            // The processor cannot foresee the page that follows this packet.
            cx.pools.source(transfer, sent + room as u64).take(4096).prefetch();
        }
        let mut len = cx.pools.source(transfer, sent).len().min(piece).min(room);
        if gathers
            && len < room
            && let Some(gathered) = cx.lend_parts(link, transfer, header, room)
        {
            len = gathered?;
        } else {
            cx.lend(link, transfer, header(len).as_bytes(), len, key)?;
        }
        cx.endpoint.stats.count_sent(len);
        let len = len as u64;

        let record = &mut cx.pools.transfers[transfer];
        record.sent += len;
        record.stage = Stage::Sending { granted, responds: false };
        if sent + len == granted {
            if granted == total && record.is_served() {
                self.count_served(cx, transfer, Counted::REMOTE_READS);
            }
            self.move_to(cx, transfer, Lane::Waiting);
            self.finish_if_sent(cx, transfer);
        } else if sent / BYTES_PER_TURN != (sent + len) / BYTES_PER_TURN {
            self.move_to(cx, transfer, Lane::Bulk);
        }
        Ok(())
    }

    /// Finishes a transfer whose bytes have all gone, unless it awaits the peer or the device.
    #[inline]
    pub(super) fn finish_if_sent(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &cx.pools.transfers[transfer];
        if record.sent == record.len && record.loan.holds == 0 && record.receipt == Receipt::Never {
            self.finish(cx, transfer, Ok(()));
        }
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    pub(super) fn on_receipt(&mut self, cx: &mut Context<'_>, send_id: u32) -> Handled {
        let transfer = cx.pools.transfers.find(self.id, send_id).ok_or(Reject::Drop)?;
        let record = &mut cx.pools.transfers[transfer];
        if !record.is_outgoing() || core::mem::take(&mut record.receipt) == Receipt::Never {
            return Err(Reject::Drop);
        }
        self.finish_if_sent(cx, transfer);
        Ok(())
    }
}

/// The side that takes the bytes.
impl Connection {
    /// Clears the peer to send all that is still to come. It goes straight into its buffer, and
    /// the device has its own flow control, so there is no reason to hold any back.
    pub(super) fn clear_to_send(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &mut cx.pools.transfers[transfer];
        record.stage = Stage::Receiving { granted: record.len };
        if let (Some(send_id), Some(recv_id), window @ 1..) =
            (record.peer_id, record.id(), record.len - record.eager_len)
        {
            self.queue_control(cx, Control::Cts { send_id, recv_id, window, for_read: false });
        }
    }

    /// Ends a message that is thrown away. An empty window tells its sender to keep the bytes.
    #[cold]
    pub(super) fn decline_bytes(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &mut cx.pools.transfers[transfer];
        if let (Some(send_id), Some(recv_id)) = (record.peer_id.take(), record.id()) {
            self.queue_control(cx, Control::Cts { send_id, recv_id, window: 0, for_read: false });
        }
        self.finish(cx, transfer, Ok(()));
    }

    /// The transfer that a data packet's bytes belong to, if they lie within it.
    #[inline]
    pub(super) fn data_target(
        &self,
        cx: &Context<'_>,
        recv_id: u32,
        offset: u64,
        len: usize,
    ) -> Option<TransferId> {
        let transfer = cx.pools.transfers.find(self.id, recv_id)?;
        let (record, len) = (&cx.pools.transfers[transfer], len as u64);
        let fits = offset.checked_add(len)? <= record.len && len <= record.len - record.received;
        (fits && matches!(record.stage, Stage::Receiving { .. } | Stage::Gathering))
            .then_some(transfer)
    }

    /// Stores bytes that lie within a transfer.
    #[inline]
    pub(super) fn deposit(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
        offset: u64,
        bytes: View<'_>,
    ) {
        match cx.pools.deposit(transfer, offset, bytes) {
            Ok(()) => self.on_bytes_in(cx, transfer, bytes.len() as u64),
            Err(error) => self.abandon(cx, transfer, error),
        }
    }

    /// Takes a data packet, whose message may still be waiting for its receive.
    pub(super) fn on_data(
        &mut self,
        cx: &mut Context<'_>,
        recv_id: u32,
        offset: u64,
        bytes: View<'_>,
    ) -> Handled {
        let Some(transfer) = self.data_target(cx, recv_id, offset, bytes.len()) else {
            let arrival = self.stored_message(cx, recv_id).ok_or(Reject::Drop)?;
            return self.store_bytes(cx, arrival, offset, bytes);
        };
        self.deposit(cx, transfer, offset, bytes);
        Ok(())
    }

    /// Lets the device put up to `len` bytes where they belong, and returns how many it did.
    #[inline]
    pub(in crate::protocol) fn place(
        &mut self,
        cx: &mut Context<'_>,
        recv_id: u32,
        offset: u64,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) -> usize {
        if let Some(transfer) = self.data_target(cx, recv_id, offset, len)
            && let Ok(room) = cx.pools.room(transfer, offset)
            && likely(!room.is_empty())
        {
            let filled = fill_up_to(len, room, fill);
            cx.pools.transfers.note_stored_up_to(transfer, offset + filled as u64);
            self.on_bytes_in(cx, transfer, filled as u64);
            return filled;
        }
        self.place_in_store(&mut cx.reborrow(), recv_id, offset, len, fill)
    }

    /// As [`place`](Self::place), for bytes that no buffer of a user's can take straight away.
    #[cold]
    fn place_in_store(
        &mut self,
        cx: &mut Context<'_>,
        recv_id: u32,
        offset: u64,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) -> usize {
        if FAST_PATHS
            && let Some(arrival) = self.stored_message(cx, recv_id)
            && let Arrival { content, stored, .. } = &cx.pools.arrivals[arrival]
            && let Some(start) = content.place_of(offset, len)
            && let Some(room) = cx.pools.payloads.room(stored, start)
        {
            let filled = fill_up_to(len, room, fill);
            self.on_bytes_stored(cx, arrival, filled);
            return filled;
        }
        through_stack(len, fill, |bytes| _ = self.on_data(cx, recv_id, offset, bytes))
    }

    #[inline]
    pub(super) fn on_bytes_in(&mut self, cx: &mut Context<'_>, transfer: TransferId, count: u64) {
        let record = &mut cx.pools.transfers[transfer];
        record.received += count;
        self.fetchable.note_progress();
        let due =
            if let Stage::Receiving { granted } = record.stage { granted } else { record.len };
        if record.received >= due {
            self.on_window_in(&mut cx.reborrow(), transfer);
        }
    }

    /// All that was asked for has come.
    #[inline(never)]
    fn on_window_in(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &mut cx.pools.transfers[transfer];
        match (&record.stage, record.peer_id, record.id()) {
            (Stage::Rdma(_) | Stage::Fetching | Stage::Declined, ..) => {}
            _ if record.received == record.len => self.finish_incoming(cx, transfer),
            (Stage::Receiving { .. }, Some(send_id), Some(recv_id)) => {
                let window = READ_WINDOW.min(record.len - record.received);
                record.stage = Stage::Receiving { granted: record.received + window };
                self.queue_control(cx, Control::Cts { send_id, recv_id, window, for_read: true });
            }
            _ => {}
        }
    }

    pub(super) fn finish_incoming(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &cx.pools.transfers[transfer];
        let (role, op, len) = (record.role, record.op, record.len);
        if let Some(send_id) = record.peer_id.filter(|_| record.receipt != Receipt::Never) {
            let message_id = if let Role::Receive { id, .. } = role { id } else { 0 };
            self.queue_control(cx, Control::Receipt { send_id, message_id });
        }
        match (role, &cx.pools.transfers[transfer].bytes) {
            (Role::Receive { .. }, _) => cx.note_truncation(op),
            (_, Bytes::Ranges(_)) => self.count_served(cx, transfer, Counted::REMOTE_WRITES),
            (_, &Bytes::Region { region, .. }) => {
                let state = &cx.pools.regions.slab[region];
                count_remote(
                    cx,
                    Counted::REMOTE_WRITES,
                    [Iov { address: state.address, len: 0, key: state.key }],
                );
            }
            _ => {}
        }
        self.finish(cx, transfer, Ok(()));
        if ACCESSES
            && let Role::ServeWrite { data: Some(data) } = role
            && self.on_immediate(cx, data, len).is_err()
        {
            self.doom(cx, Error::Limit("immediates whose completions are not taken"));
        }
    }

    /// Counts an access that has been served. A Cambric peer's ranges are parts of a batch, each of
    /// which counts.
    fn count_served(&self, cx: &mut Context<'_>, transfer: TransferId, kind: Counted) {
        let Bytes::Ranges(ranges) = &cx.pools.transfers[transfer].bytes else { return };
        if COUNTERS
            && (cx.endpoint.reporting.counted.contains(kind) || cx.pools.regions.counted > 0)
        {
            let (ranges, each) = (ranges.clone(), if self.is_foreign() { usize::MAX } else { 1 });
            for ranges in ranges.as_slice().chunks(each) {
                count_remote(
                    cx,
                    kind,
                    ranges.iter().copied().filter(|_| kind == Counted::REMOTE_WRITES),
                );
            }
        }
    }

    /// Reports a write's immediate data, which has cost its sender one credit.
    pub(in crate::protocol) fn on_immediate(
        &mut self,
        cx: &mut Context<'_>,
        data: u64,
        len: u64,
    ) -> Handled {
        self.charge(cx, 0)?;
        let is_tallied =
            BULK && cx.endpoint.options.tally_immediates && u32::try_from(data).is_ok();
        let is_done = match is_tallied {
            _ if !cx.endpoint.is_open() => true,
            true => cx.tally(self.contact, data, len),
            false => cx.complete_immediate(self.sender, data, len),
        };
        if !is_done {
            self.check_room(cx, 0)?;
            let arrival =
                self.new_arrival(cx, Content::Immediates { data, count: 1, each: len }, 0)?;
            cx.keep(arrival, if is_tallied { Standing::Unexpected } else { Standing::Backlogged });
        }
        Ok(())
    }
}

/// Has a device write up to `len` bytes, and believes no count beyond the room that it had.
#[inline]
fn fill_up_to(len: usize, room: ViewMut<'_>, fill: impl FnOnce(ViewMut<'_>) -> usize) -> usize {
    let room = room.take(len);
    room.len().min(fill(room))
}

/// Has `fill` write up to `len` bytes to the stack, and passes them on.
#[inline(never)]
pub(in crate::protocol) fn through_stack(
    len: usize,
    fill: impl FnOnce(ViewMut<'_>) -> usize,
    take: impl FnOnce(View<'_>),
) -> usize {
    let mut bytes = [0; MAX_PAYLOAD];
    let filled = fill_up_to(len, ViewMut::from(&mut bytes[..]), fill);
    if filled > 0 {
        take(bytes[..filled].into());
    }
    filled
}

/// Counts a peer's access that has been served. A region's counter counts only changes.
#[inline]
pub(super) fn count_remote(
    cx: &mut Context<'_>,
    kind: Counted,
    changed: impl IntoIterator<Item = Iov>,
) {
    cx.count(kind, true);
    let pools = &mut *cx.pools;
    if COUNTERS && pools.regions.counted > 0 {
        for range in changed {
            if let Ok((region, _)) = pools.regions.check(range, Access::empty())
                && let Some(counter) = pools.regions.slab[region].counter
                && pools.ops.counters.add(
                    &mut pools.ops.records,
                    counter.0.index(),
                    Count::of(1, true),
                )
            {
                pools.agenda.hurry();
            }
        }
    }
}
