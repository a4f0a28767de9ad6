//! Takes messages in the order they were sent, and keeps those that are early or unexpected.

use cambric_hal::{Error, PeerFault, Verdict, View};

use super::names::OWN_NAME;
use super::transmit::Word;
use super::{EndpointKind, Engine, Life};
use crate::events::OpFlags;
use crate::features::RDMA;
use crate::matching::{Arrival, Content, Standing, chunks_for};
use crate::wire::{Control, Envelope, Protocol, Receipt, Refusal};

/// The two runs of ids. With a foreign peer, atomics share the messages'.
pub(super) const MESSAGES: usize = 0;
pub(super) const ATOMICS: usize = 1;

pub(super) fn sequence(run: usize, id: u32) -> u64 {
    (run as u64) << 32 | u64::from(id)
}

impl Engine {
    /// How many ids come before this one, unless its turn has passed.
    pub(super) fn ahead(&self, session: u32, run: usize, id: u32) -> Option<u32> {
        Some(id.wrapping_sub(self.sessions[session].epoch.expected_id[run]))
            .filter(|&ahead| ahead < 1 << 31)
    }

    pub(super) fn on_message(
        &mut self,
        session: u32,
        envelope: &Envelope,
        offset: u64,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let ahead = self.ahead(session, MESSAGES, envelope.id);
        let is_known = self.sessions[session]
            .open_arrivals
            .front()
            .and_then(|_| self.arrivals.find(session, sequence(MESSAGES, envelope.id)));
        match (is_known, ahead) {
            (Some(arrival), _) => self.store_piece(arrival, envelope, offset, payload),
            (None, None) => self.on_later_piece(session, envelope, offset, payload),
            (None, Some(_)) if envelope.protocol == Protocol::Resumed => self.drop_packet(session),
            (None, Some(ahead)) => {
                return self.on_first_piece(
                    session,
                    envelope,
                    ahead == 0,
                    offset,
                    sources,
                    payload,
                );
            }
        }
        Verdict::Taken
    }

    fn on_first_piece(
        &mut self,
        session: u32,
        envelope: &Envelope,
        is_next: bool,
        offset: u64,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let stored_len = envelope.unasked.saturating_add(sources.len() as u64);
        let chunks = chunks_for(stored_len);
        if !self.is_in_credit(session, chunks) {
            return Verdict::Taken;
        }
        let (endpoint, peer) = (self.sessions[session].endpoint, self.sessions[session].peer);
        if is_next && let Some(op) = self.take_receive(endpoint, peer, envelope) {
            self.charge(session, chunks, false);
            self.begin_receive(op, Some(session), peer, envelope);
            self.ask_for_rest(op, envelope.protocol, sources);
            self.deposit(op, offset, payload);
            self.pass_turn(session, MESSAGES);
            return Verdict::Taken;
        }
        let Some(arrival) = self.store(session, Content::Message(*envelope), chunks) else {
            return self.no_room(session);
        };
        let record = &mut self.arrivals[arrival];
        (record.stored, record.prefix) =
            (self.payloads.take(stored_len).expect("credit covers it"), sources.len() as u8);
        self.payloads.write(&mut record.stored, 0, sources);
        let is_whole = payload.len() as u64 == envelope.len
            && matches!(envelope.protocol, Protocol::Eager | Protocol::Medium);
        if !(is_next && is_whole) {
            self.open_arrival(arrival, MESSAGES, envelope.id, !is_next);
        }
        self.store_piece(arrival, envelope, offset, payload);
        if is_next {
            self.keep_unexpected(arrival);
            self.pass_turn(session, MESSAGES);
        }
        Verdict::Taken
    }

    /// Takes a record, under credit, for something that has arrived.
    pub(super) fn store(&mut self, session: u32, content: Content, chunks: u32) -> Option<u32> {
        let arrival =
            self.can_store(session, chunks).then(|| self.new_arrival(session, content))??;
        self.charge(session, chunks, true);
        Some(arrival)
    }

    pub(super) fn new_arrival(&mut self, session: u32, content: Content) -> Option<u32> {
        let state = &self.sessions[session];
        let arrival =
            Arrival::new(state.endpoint, (session, state.epoch.token), state.peer, content);
        let handle = self.arrivals.slab.insert(arrival).ok()?;
        self.arrivals.in_use += 1;
        self.book.hold(state.peer);
        Some(handle.index())
    }

    /// A foreign peer is held back. Any other cannot have kept its limits.
    pub(super) fn no_room(&mut self, session: u32) -> Verdict {
        if self.sessions[session].is_foreign() {
            self.report_foreign_stall(session);
            return Verdict::Later;
        }
        self.fail_session(session, PeerFault::Misbehaved.into());
        Verdict::Taken
    }

    pub(super) fn open_arrival(&mut self, arrival: u32, run: usize, id: u32, is_early: bool) {
        self.arrivals.open(arrival, sequence(run, id));
        let state = &mut self.sessions[self.arrivals[arrival].session];
        state.open_arrivals.push_back(&mut self.arrivals.slab, arrival);
        state.epoch.early[run] += u32::from(is_early);
        state.update_shortcuts();
    }

    fn close_arrival(&mut self, arrival: u32) {
        if self.arrivals[arrival].is_open {
            self.arrivals.close(arrival);
            self.sessions[self.arrivals[arrival].session]
                .open_arrivals
                .unlink(&mut self.arrivals.slab, arrival);
        }
    }

    fn store_piece(&mut self, arrival: u32, envelope: &Envelope, offset: u64, payload: View<'_>) {
        let record = &mut self.arrivals[arrival];
        let (session, received) = (record.session, record.received + payload.len() as u64);
        let Content::Message(first) = record.content else { return };
        if (first.len, first.unasked, first.protocol)
            != (envelope.len, envelope.unasked, envelope.protocol)
            || received > first.unasked
        {
            return self.drop_packet(session);
        }
        self.payloads.write(
            &mut record.stored,
            usize::from(record.prefix) + offset as usize,
            payload,
        );
        record.received = received;
        let is_early = record.standing == Standing::Early
            && self.sessions[session].epoch.expected_id[MESSAGES] != first.id;
        if !is_early {
            self.secure_if_whole(arrival);
        }
    }

    /// A stored message that is whole and has had its turn outlasts its session. Only then has it
    /// arrived, for a sender that asked to be told.
    fn secure_if_whole(&mut self, arrival: u32) {
        let Arrival { session, received, ref mut content, .. } = self.arrivals[arrival];
        let Content::Message(envelope) = content else { return };
        if received != envelope.len
            || !matches!(envelope.protocol, Protocol::Eager | Protocol::Medium)
        {
            return;
        }
        if envelope.receipt == Receipt::OnArrival {
            envelope.receipt = Receipt::Never;
            let receipt = Control::Receipt { send_id: envelope.send_id, message_id: envelope.id };
            self.note(session, Word::Control(receipt));
        }
        self.close_arrival(arrival);
    }

    /// A packet of a message that has been matched, or given up.
    fn on_later_piece(
        &mut self,
        session: u32,
        envelope: &Envelope,
        offset: u64,
        payload: View<'_>,
    ) {
        let Some(op) = self.named(session, envelope.id & !OWN_NAME) else {
            // A receive that ended after it had declined to read had no name to say so by.
            return match envelope.protocol {
                Protocol::Resumed => self.disown(session, envelope.send_id),
                _ => self.drop_packet(session),
            };
        };
        let record = &self.ops[op];
        let is_same = record.len == envelope.len && record.exchange.unasked == envelope.unasked;
        match envelope.protocol {
            Protocol::Resumed if RDMA => self.on_resumed(op, envelope),
            Protocol::Medium | Protocol::Read
                if is_same && payload.len() as u64 <= record.len - record.exchange.received =>
            {
                self.deposit(op, offset, payload);
            }
            _ => self.drop_packet(session),
        }
    }

    /// The id whose turn it was has been dealt with. So, now, can those that came early.
    pub(super) fn pass_turn(&mut self, session: u32, run: usize) {
        loop {
            let epoch = &mut self.sessions[session].epoch;
            epoch.expected_id[run] = epoch.expected_id[run].wrapping_add(1);
            if epoch.early[run] == 0 {
                return;
            }
            let Some(arrival) = self.arrivals.find(session, sequence(run, epoch.expected_id[run]))
            else {
                return;
            };
            epoch.early[run] -= 1;
            self.sessions[session].update_shortcuts();
            match self.arrivals[arrival].content {
                Content::Message(envelope) => self.match_stored(arrival, &envelope),
                Content::Atomic { .. } => self.serve_stored_atomic(arrival),
                _ => self.release_arrival(arrival),
            }
        }
    }

    fn match_stored(&mut self, arrival: u32, envelope: &Envelope) {
        let Arrival { endpoint, peer, .. } = self.arrivals[arrival];
        if let Some(op) = self.take_receive(endpoint, peer, envelope) {
            return self.adopt(op, arrival);
        }
        self.secure_if_whole(arrival);
        self.keep_unexpected(arrival);
    }

    pub(super) fn keep_unexpected(&mut self, arrival: u32) {
        let record = &mut self.arrivals[arrival];
        let state = &mut self.endpoints[record.endpoint];
        if state.kind == EndpointKind::Datagram || state.life != Life::Enabled {
            state.stats.dropped += 1;
            return self.turn_away(arrival);
        }
        record.standing = Standing::Unexpected;
        state.unexpected[record.class() as usize].list.push_back(&mut self.arrivals.slab, arrival);
    }

    /// Drops a message that will never be received, and tells a sender that waits to hear of it.
    fn turn_away(&mut self, arrival: u32) {
        let session =
            self.session_of(arrival).filter(|&session| !self.sessions[session].is_foreign());
        if let (Some(session), Content::Message(envelope)) =
            (session, self.arrivals[arrival].content)
            && (envelope.receipt != Receipt::Never || envelope.unasked < envelope.len)
        {
            self.note(
                session,
                Word::Control(Control::Refused {
                    id: envelope.send_id,
                    refusal: Refusal::Abandoned,
                }),
            );
        }
        self.release_arrival(arrival);
    }

    /// Drops all that waits for an endpoint's receives.
    pub(super) fn drop_arrivals_of(&mut self, endpoint: u32) {
        loop {
            let state = &self.endpoints[endpoint];
            let unexpected = state.unexpected.iter().find_map(|queue| queue.list.front());
            let Some(arrival) = unexpected.or(state.claimed.front()) else { break };
            self.turn_away(arrival);
        }
        self.drop_backlog_of(endpoint);
    }

    pub(super) fn drop_backlog_of(&mut self, endpoint: u32) {
        let mut next = self.backlog.front();
        while let Some(arrival) = next {
            next = self.arrivals[arrival].link.next();
            if self.arrivals[arrival].endpoint == endpoint {
                self.release_arrival(arrival);
            }
        }
    }

    /// The sender has given up a message. The news may come before any of it, or after all of it.
    pub(super) fn on_tombstone(&mut self, session: u32, id: u32, chunks: u32) {
        let known = self.arrivals.find(session, sequence(MESSAGES, id));
        match (known, self.ahead(session, MESSAGES, id)) {
            (Some(arrival), Some(_)) => self.arrivals[arrival].content = Content::Tombstone,
            (Some(arrival), None) => self.void_arrival(arrival),
            (None, None) => {
                if let Some(op) = self
                    .named(session, id & !OWN_NAME)
                    .filter(|&op| self.ops[op].has(OpFlags::STARTED))
                {
                    self.finish(op, Err(Error::Abandoned));
                }
            }
            (None, Some(_)) if !self.is_in_credit(session, chunks) => {}
            (None, Some(0)) => {
                self.charge(session, chunks, false);
                self.pass_turn(session, MESSAGES);
            }
            (None, Some(_)) => match self.new_arrival(session, Content::Tombstone) {
                Some(arrival) => {
                    self.charge_tombstone(session, chunks);
                    self.open_arrival(arrival, MESSAGES, id, true);
                }
                None => drop(self.no_room(session)),
            },
        }
    }

    /// An open arrival will never be whole. One that is claimed stays, to fail its receive.
    pub(super) fn void_arrival(&mut self, arrival: u32) {
        self.close_arrival(arrival);
        match self.arrivals[arrival].standing {
            Standing::Claimed => self.arrivals[arrival].content = Content::Tombstone,
            _ => self.release_arrival(arrival),
        }
    }

    /// The session that an arrival came by, unless that has ended.
    pub(super) fn session_of(&self, arrival: u32) -> Option<u32> {
        let Arrival { session, token, .. } = self.arrivals[arrival];
        self.sessions
            .handle(session)
            .filter(|_| self.sessions[session].epoch.token == token)
            .map(|_| session)
    }

    pub(super) fn unlist_arrival(&mut self, arrival: u32) {
        let record = &mut self.arrivals[arrival];
        let (standing, endpoint, class) =
            (core::mem::take(&mut record.standing), record.endpoint, record.class());
        let arrivals = &mut self.arrivals.slab;
        match standing {
            Standing::Early => {}
            Standing::Unexpected => self.endpoints[endpoint].unexpected[class as usize].remove(
                arrivals,
                &mut self.unexpected_index,
                arrival,
            ),
            Standing::Claimed => self.endpoints[endpoint].claimed.unlink(arrivals, arrival),
            Standing::Backlogged => self.backlog.unlink(arrivals, arrival),
        }
    }

    pub(super) fn release_arrival(&mut self, arrival: u32) {
        self.unlist_arrival(arrival);
        self.close_arrival(arrival);
        let session = self.session_of(arrival);
        self.arrivals.in_use -= 1;
        let record = self.arrivals.slab.release(arrival);
        self.book.let_go(record.peer);
        if matches!(record.content, Content::Atomic { .. } | Content::RefusedAtomic) {
            self.scratch.release(&mut record.stored);
        } else {
            let chunks = self.payloads.release(&mut record.stored);
            self.discharge(session, chunks);
        }
    }
}
