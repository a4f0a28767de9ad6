//! The way out: short packets in the peer's ring, long ones in chunks of the pool.

use cambric_core::storage::bell::Duty;
use cambric_core::storage::record_ring::{LINE, MARKED_LEN};
use cambric_hal::{Copier, Full, View};

use super::Shm;
use super::channel::Channel;
use super::layout::{CHUNKS, LONG_PACKET, MAX_PACKET, Pointer};
use super::message::Message;

/// Longer packets would soon fill the ring, so they use it only when the pool is exhausted.
pub(super) const RING_PACKET: usize = 1084;
/// Streaming stores are timed over this many bytes, which go round the pool twice.
const LAP: usize = 4 << 20;
/// With these peers' mailboxes, the whole pool stays under 8 MiB.
pub(super) const WIDE_POOL_PEERS: u32 = 128;

struct Packet<'a> {
    header: &'a [u8],
    parts: &'a [View<'a>],
    /// Of all that.
    len: usize,
}

impl Shm {
    /// Puts a short packet in the ring, if the slot is open here and is known to have room.
    #[inline(always)]
    pub(crate) fn try_write(&mut self, slot: u32, header: &[u8], payload: View<'_>) -> bool {
        let Some(channel) = self.channels.get_mut(slot) else { return false };
        // A sum might overflow, for all that the optimiser knows, and it would check every copy.
        if payload.len() > RING_PACKET.saturating_sub(header.len())
            || !channel.may_fill(header.len() + payload.len())
            || !channel.write(header, payload)
        {
            return false;
        }
        !channel.owes_ring() || self.announce(slot)
    }

    pub(super) fn send_packet(
        &mut self,
        slot: u32,
        header: &[u8],
        parts: &[View<'_>],
    ) -> Result<(), Full> {
        let packet = Packet { header, parts, len: header.len() + View::len_of(parts) };
        assert!(packet.len <= LONG_PACKET, "a packet is longer than its route allows");
        let sent = self.try_send(slot, &packet) || {
            self.find_room(slot);
            self.try_send(slot, &packet) || self.fall_back(slot, &packet)
        };
        let owes_ring = sent && self.channels.get_mut(slot).is_some_and(Channel::owes_ring);
        if sent && (!owes_ring || self.announce(slot)) { Ok(()) } else { Err(Full) }
    }

    /// Rings for the record just written, unless the peer has hung up without reading it.
    #[cold]
    fn announce(&mut self, slot: u32) -> bool {
        if self.channels.get_mut(slot).is_some_and(Channel::was_abandoned) {
            return false;
        }
        self.ring(slot);
        true
    }

    #[inline]
    fn try_send(&mut self, slot: u32, &Packet { header, parts, len }: &Packet<'_>) -> bool {
        let Some(channel) = self.channels.get_mut(slot) else { return false };
        if len <= RING_PACKET && !channel.may_fill(len) {
            channel.refresh();
        }
        if len <= RING_PACKET && channel.may_fill(len) {
            return channel.write_parts(header, parts, len);
        }
        let Some(room) = channel.writer.reserve(&channel.outbox.post, MARKED_LEN) else {
            return false;
        };
        let record = channel.writer.position();
        // The payload starts on a line, whatever the header's length.
        let padding = header.len().wrapping_neg() % LINE;
        let span = (padding + len).next_multiple_of(LINE);
        let Some(start) = self.chunks.take(slot, record, span, &mut channel.held) else {
            return false;
        };
        let offset = start + padding;
        let mut packet = self.segment.pool().skip(offset);
        // A payload in parts is pages, which no cache holds.
        let copier = Copier::new(parts.len() > 1, channel.streaming.takes_other);
        packet.reborrow().skip(header.len()).gather(parts, copier);
        // The header was just stored, so loading it can wait for the last packet's stores to drain.
        packet.copy_from(header.into());
        if channel.streaming.count(len) >= LAP {
            channel.streaming.end_lap();
        }
        channel.outbox.body(room.offset, Pointer::LEN).write(Pointer { offset, len }.to_bytes());
        channel.publish(room, true);
        true
    }

    /// Learns what the peer has read and, if that frees no chunk, what the others have.
    fn find_room(&mut self, slot: u32) {
        self.reclaim(slot);
        if self.chunks.is_exhausted() {
            self.reclaim_all();
        }
    }

    pub(super) fn reclaim_all(&mut self) {
        let mut last = None;
        for chunk in 0..CHUNKS {
            let holder = self.chunks.holder(chunk);
            if last.replace(holder) != Some(holder) {
                self.reclaim(holder);
            }
        }
    }

    /// Trades half of the pool for mailboxes, for good, once there are many of those.
    pub(super) fn fit_pool(&mut self) {
        if !self.is_pool_narrow && self.segment.mailboxes_in_use() > WIDE_POOL_PEERS {
            self.reclaim_all();
            self.is_pool_narrow = self.chunks.narrow();
            if self.is_pool_narrow {
                self.segment.narrow_pool();
            }
        }
    }

    fn reclaim(&mut self, slot: u32) {
        if let Some(channel) = self.channels.get_mut(slot) {
            channel.refresh();
            let unread = channel.read_up_to()..channel.writer.position();
            self.chunks.reclaim(&mut channel.held, unread);
        }
    }

    /// A peer that holds no chunk can always use its own ring, so no other peer can starve it.
    /// Any other refusal ends when this peer reads.
    fn fall_back(&mut self, slot: u32, &Packet { header, parts, len }: &Packet<'_>) -> bool {
        let Some(channel) = self.channels.get_mut(slot) else { return false };
        if len <= MAX_PACKET && channel.held.is_empty() && channel.write_parts(header, parts, len) {
            return true;
        }
        if channel.refused_at.replace(channel.read_up_to()).is_none() {
            // Any request that the peer has does not mention room.
            self.watch(slot);
        }
        false
    }

    /// Answers the peer's request: rings its bell, and wakes it if it sleeps.
    #[cold]
    pub(super) fn ring(&mut self, slot: u32) {
        let Some(channel) = self.channels.get_mut(slot) else { return };
        let connection = channel.connection;
        match channel.inbox.bell() {
            Some((bell, number)) if bell.ring(number) => {
                self.connections[connection].socket.tell(Message::Wake)
            }
            Some(_) => {}
            // The peer may have answered our dial, and since gone to sleep.
            None => {
                channel.duty = Duty::OWED;
                self.listen_to(connection);
            }
        }
    }
}
