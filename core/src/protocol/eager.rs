//! The shortcuts for a message that fits one packet. Each either does the whole job or changes
//! nothing and leaves it to the general path.

use cambric_hal::{Device, PeerSlot, View};

use super::{Engine, RECEIVE_QUEUE};
use crate::events::{Counted, Kind, OpFlags, Options};
use crate::handles::Peer;
use crate::matching::{Class, Match, chunks_for};
use crate::wire::Eager;

impl Engine {
    /// Hands a message straight to the device, if nothing is ahead of it.
    #[inline(always)]
    pub(super) fn send_directly<D: Device>(
        &mut self,
        device: &mut D,
        (endpoint, peer): (u32, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
    ) -> bool {
        if options.flags.intersects(OpFlags::LEVELS | OpFlags::FENCE | OpFlags::DEFERRED) {
            return false;
        }
        let Some(session) = self.find_session(endpoint, peer) else { return false };
        let epoch = &mut self.sessions[session].epoch;
        if payload.len() >= epoch.direct_len || epoch.credits == 0 {
            return false;
        }
        let Some(chunk_credits) = epoch.chunk_credits.checked_sub(chunks_for(payload.len() as u64))
        else {
            return false;
        };
        let header =
            Eager { stamp: epoch.outbound, id: epoch.next_id[0], tag, data: options.immediate() }
                .emit();
        if device
            .send(
                PeerSlot(session),
                header.as_bytes(),
                payload,
                options.flags.contains(OpFlags::MORE),
            )
            .is_err()
        {
            return false;
        }
        epoch.next_id[0] = epoch.next_id[0].wrapping_add(1);
        (epoch.credits, epoch.chunk_credits) = (epoch.credits - 1, chunk_credits);
        self.tick_wanted = true;
        self.count_sent(endpoint, payload.len());
        self.count(endpoint, Counted::SENDS, true);
        true
    }

    /// Puts a message straight into the oldest receive, if it is that one's turn and it fits.
    #[inline(always)]
    pub(super) fn receive_directly(
        &mut self,
        endpoint: u32,
        session: u32,
        packet: View<'_>,
    ) -> bool {
        match Eager::parse::<true, false>(packet) {
            Some((header, payload)) => self.deliver(endpoint, session, header, payload).is_some(),
            None => self.receive_other_shapes(endpoint, session, packet),
        }
    }

    #[inline(never)]
    fn receive_other_shapes(&mut self, endpoint: u32, session: u32, packet: View<'_>) -> bool {
        let parsed = Eager::parse::<true, true>(packet)
            .or_else(|| Eager::parse::<false, false>(packet))
            .or_else(|| Eager::parse::<false, true>(packet));
        parsed.is_some_and(|(header, payload)| {
            self.deliver(endpoint, session, header, payload).is_some()
        })
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        endpoint: u32,
        session: u32,
        header: Eager,
        payload: View<'_>,
    ) -> Option<()> {
        self.sessions.handle(session)?;
        let state = &mut self.sessions[session];
        let (epoch, chunks) = (&mut state.epoch, chunks_for(payload.len() as u64));
        let keeps_credit = epoch.messages.left > epoch.messages.low + 1
            && (chunks == 0 || epoch.chunks.left > epoch.chunks.low.saturating_add(chunks));
        if header.stamp != epoch.direct_inbound
            || header.id != epoch.expected_id[0]
            || !keeps_credit
        {
            return None;
        }
        let endpoint = &mut self.endpoints[endpoint];
        let posted = &mut endpoint.posted[Class::of_message(header.tag) as usize].list;
        let (op, tag, queue) =
            (posted.front()?, header.tag.unwrap_or(0), endpoint.queues[RECEIVE_QUEUE]?);
        let record = &mut self.ops[op];
        let is_plain = !record.has(OpFlags::INTRICATE | OpFlags::INDEXED | OpFlags::UNINDEXABLE);
        if !is_plain
            || !Match::of(record).accepts(tag, state.peer)
            || payload.len() > record.buffer.len()
        {
            return None;
        }
        debug_assert_eq!(record.kind, Kind::Receive);
        record.buffer.view_mut(0).copy_from(payload);
        (record.peer, record.tag, record.len) = (state.peer, tag, payload.len() as u64);
        record.set_data(header.data);
        epoch.expected_id[0] = header.id.wrapping_add(1);
        epoch.messages.left -= 1;
        epoch.chunks.left -= chunks;
        endpoint.stats.packets_received += 1;
        endpoint.stats.bytes_received += payload.len() as u64;
        posted.pop_front(&mut self.ops.slab);
        self.queue_completion(op, queue);
        Some(())
    }
}
