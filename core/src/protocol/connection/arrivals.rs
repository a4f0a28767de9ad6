//! What a connection has stored, from its arrival until it is received or dropped.

use cambric_hal::View;

use super::lanes::OWN_ID;
use super::numbering::Run;
use super::{Connection, Handled, Reject};
use crate::handles::ArrivalId;
use crate::hint::likely;
use crate::matching::{ByConnection, Content, Standing, chunks_for};
use crate::protocol::context::Context;
use crate::storage::List;
use crate::wire::{Control, Envelope, Receipt, Refusal};

/// Arrivals that are early, or whose sender has more to do with them.
pub(super) type OpenArrivals = List<ByConnection>;

impl Connection {
    /// Takes a record with room for `len` bytes. An atomic's are scratch; all else is under credit,
    /// which has been [charged](Self::charge).
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn new_arrival(
        &mut self,
        cx: &mut Context<'_>,
        content: Content,
        len: u64,
    ) -> Result<ArrivalId, Reject> {
        let (pools, is_atomic) = (&mut *cx.pools, content.is_atomic());
        let (handle, record) = pools.arrivals.records.acquire().ok_or(Reject::NoMemory)?;
        let store = if is_atomic { &mut pools.scratch } else { &mut pools.payloads };
        if store.take(&mut record.stored, len).is_none() {
            pools.arrivals.records.release(handle.index());
            return Err(Reject::NoMemory);
        }
        record.endpoint = self.endpoint;
        record.origin = self.origin();
        record.source = self.contact;
        record.class = content.class();
        record.content = content;
        pools.arrivals.in_use += 1;
        pools.book.hold(self.contact);
        if !is_atomic {
            self.charge_stored(cx, chunks_for(len));
        }
        Ok(ArrivalId(handle.index()))
    }

    /// Lets later packets find an arrival. If that cannot be done, it is released.
    pub(super) fn open_arrival(
        &mut self,
        cx: &mut Context<'_>,
        arrival: ArrivalId,
        sequence: u64,
    ) -> Handled {
        if cx.pools.arrivals.open(arrival, sequence).is_none() {
            release_arrival(Some(self), cx, arrival);
            return Err(Reject::NoMemory);
        }
        self.open_arrivals.push_back(&mut cx.pools.arrivals.records, arrival.0);
        Ok(())
    }

    #[inline]
    pub(super) fn close_arrival(&mut self, cx: &mut Context<'_>, arrival: ArrivalId) {
        if cx.pools.arrivals[arrival].is_open() {
            cx.pools.arrivals.close(arrival);
            self.open_arrivals.unlink(&mut cx.pools.arrivals.records, arrival.0);
        }
    }

    /// The stored message whose bytes come in data packets with this id, which is its number's low
    /// bits.
    pub(super) fn stored_message(&self, cx: &Context<'_>, recv_id: u32) -> Option<ArrivalId> {
        let find = |number| cx.pools.arrivals.find(self.id, Run::Messages.sequence(number));
        (recv_id & OWN_ID == 0).then(|| find(recv_id).or_else(|| find(recv_id | OWN_ID)))?
    }

    /// Adds bytes to a stored message.
    pub(super) fn store_bytes(
        &mut self,
        cx: &mut Context<'_>,
        arrival: ArrivalId,
        offset: u64,
        bytes: View<'_>,
    ) -> Handled {
        let record = &mut cx.pools.arrivals[arrival];
        if let Content::Message { .. } = record.content {
            let start = record.content.place_of(offset, bytes.len()).ok_or(Reject::Drop)?;
            cx.pools.payloads.write(&mut record.stored, start, bytes);
            self.on_bytes_stored(cx, arrival, bytes.len());
        }
        Ok(())
    }

    pub(super) fn on_bytes_stored(&mut self, cx: &mut Context<'_>, arrival: ArrivalId, len: usize) {
        let record = &mut cx.pools.arrivals[arrival];
        if let Content::Message { received, .. } = &mut record.content {
            *received += len as u64;
        }
        if record.standing != Standing::Unlisted {
            self.secure_if_whole(cx, arrival);
        }
    }

    /// A stored message that is whole and has had its turn outlasts its connection. Only then has
    /// it arrived, for a sender that asked to be told.
    pub(super) fn secure_if_whole(&mut self, cx: &mut Context<'_>, arrival: ArrivalId) {
        let Content::Message { envelope, received, .. } = &mut cx.pools.arrivals[arrival].content
        else {
            return;
        };
        if *received != envelope.len || !envelope.is_pushed() {
            return;
        }
        if envelope.receipt == Receipt::OnArrival {
            let owed = *envelope;
            envelope.receipt = Receipt::Never;
            self.answer(cx, &owed, true);
        }
        self.close_arrival(cx, arrival);
    }

    /// Answers a whole message that has been taken in, if its sender waits for that.
    #[inline]
    pub(super) fn answer(&mut self, cx: &mut Context<'_>, envelope: &Envelope, is_copied: bool) {
        if !likely(envelope.receipt == Receipt::Never) {
            self.queue_answer(cx.reborrow(), envelope.send_id, envelope.id, is_copied);
        }
    }

    #[inline(never)]
    fn queue_answer(
        &mut self,
        mut cx: Context<'_>,
        send_id: u32,
        message_id: u32,
        is_copied: bool,
    ) {
        match is_copied {
            true => self.queue_control(&mut cx, Control::Receipt { send_id, message_id }),
            false => self.queue_refusal(&mut cx, send_id, Refusal::Abandoned),
        }
    }

    /// An open arrival will never be whole. One that is claimed stays, to fail its receive.
    pub(super) fn void_arrival(&mut self, cx: &mut Context<'_>, arrival: ArrivalId) {
        self.close_arrival(cx, arrival);
        match cx.pools.arrivals[arrival].standing {
            Standing::Claimed => cx.pools.arrivals[arrival].content = Content::Tombstone,
            _ => release_arrival(Some(self), cx, arrival),
        }
    }
}

/// Frees an arrival. `connection` is the one that it came by, unless that has ended.
#[cfg_attr(feature = "fast-paths", inline(always))]
pub(in crate::protocol) fn release_arrival(
    mut connection: Option<&mut Connection>,
    cx: &mut Context<'_>,
    arrival: ArrivalId,
) {
    cx.unlist(arrival);
    if let Some(connection) = &mut connection {
        connection.close_arrival(cx, arrival);
    }
    let pools = &mut *cx.pools;
    pools.arrivals.in_use -= 1;
    let (_, record) = pools.arrivals.records.release_taken(arrival.0);
    pools.book.let_go(record.source);
    if record.content.is_atomic() {
        pools.scratch.release(&mut record.stored);
        return;
    }
    let chunks = pools.payloads.release(&mut record.stored);
    pools.budgets.messages.release(1);
    pools.budgets.chunks.release(chunks);
    if !pools.starved.is_empty() {
        pools.agenda.hurry();
    }
    if let Some(connection) = connection {
        connection.discharge(cx, chunks);
    }
}

/// Drops what will never be received, and tells a sender that waits to hear of it.
pub(in crate::protocol) fn turn_away(
    mut connection: Option<&mut Connection>,
    cx: &mut Context<'_>,
    arrival: ArrivalId,
) {
    if let (Some(connection), Content::Message { envelope, .. }) =
        (&mut connection, cx.pools.arrivals[arrival].content)
        && envelope.is_answered()
    {
        connection.queue_refusal(cx, envelope.send_id, Refusal::Abandoned);
    }
    release_arrival(connection, cx, arrival);
}
