//! Ends a connection without losing anything: by consent when it is idle, or when its endpoint
//! shuts down. A disconnect is sent only once everything before it has arrived.

use cambric_hal::{Device, Error, Full, PeerFault, View};

use super::numbering::{Numbering, Run};
use super::{Actions, Connection, Liveness, Remote, State};
use crate::handles::ArrivalId;
use crate::protocol::context::Context;
use crate::protocol::handshake::Handshake;
use crate::protocol::pools::Pools;
use crate::protocol::transfer::Stage;
use crate::wire::{Control, Disconnect, Receipt};

impl Connection {
    /// Starts afresh, with this handshake. Transfers that have not started stay.
    pub(in crate::protocol) fn restart(&mut self, cx: &mut Context<'_>, handshake: Handshake) {
        self.end(cx);
        self.drop_control(cx);
        self.remote = Remote::default();
        self.numbering = Numbering::new(false);
        self.handshake = handshake;
        self.for_each_transfer(cx, &mut |connection, cx, transfer| {
            cx.pools.transfers[transfer].origin = connection.origin();
        });
        self.slot.actions.remove(Actions::FAIL);
        self.slot.doom = None;
        self.set_state(State::Connecting);
        cx.pools.agenda.wants_tick = true;
    }

    /// The peer turns out to speak plain v4.
    pub(in crate::protocol) fn open_as_foreign(&mut self, cx: &mut Context<'_>) {
        self.remote.is_foreign = true;
        self.numbering = Numbering::new(true);
        self.set_state(State::Open);
        self.grant_first_credit(cx);
    }

    /// Gives back all that belongs to the present handshake.
    fn end(&mut self, cx: &mut Context<'_>) {
        self.fail_transfers(cx, PeerFault::Reset.into(), false);
        while let Some(arrival) = self.open_arrivals.front() {
            self.void_arrival(cx, ArrivalId(arrival));
        }
        self.bequeath_failure(cx);
        // From here on, what it has stored is nobody's.
        self.handshake = Handshake::default();
        self.end_credit(cx);
        self.path.forget_peer();
        self.liveness = Liveness::default();
    }

    /// Ends a connection that has no transfers. If it `lingers`, what was sent still arrives.
    pub(in crate::protocol) fn close(&mut self, cx: &mut Context<'_>, lingers: bool) {
        self.end(cx);
        // Any loss has been reported, and the peer's hang-up must not look like another.
        self.liveness.settled = self.messages_sent();
        self.drop_control(cx);
        self.slot.actions.remove(if lingers {
            Actions::FAIL
        } else {
            Actions::FAIL | Actions::OPEN
        });
        self.set_state(State::Closed { lingers, owes_disconnect: false });
        self.schedule(cx);
    }

    /// As [`close`](Self::close), telling the peer once all else has arrived.
    pub(in crate::protocol) fn take_leave(&mut self, cx: &mut Context<'_>) {
        if !self.state.is_established() {
            return self.close(cx, false);
        }
        let settled = self.liveness.settled;
        self.end(cx);
        self.liveness.settled = settled;
        self.set_state(State::Closed { lingers: true, owes_disconnect: !self.is_foreign() });
        self.schedule(cx);
    }

    /// Whether it has been asked to end, and only the peer's silence keeps it.
    pub(in crate::protocol) fn awaits_consent(&self) -> bool {
        self.state == State::Draining { has_consented: true, peer_consents: false }
            && self.path.is_stream
            && !self.has_transfers()
            && self.open_arrivals.is_empty()
    }

    /// The payload of a disconnect.
    pub(in crate::protocol) fn next_expected(&self) -> [u8; 4] {
        self.numbering.expected(Run::Messages).to_le_bytes()
    }

    /// Whether a peer whose disconnect has this payload had taken every message by then.
    pub(in crate::protocol) fn was_caught_up(&self, mut payload: View<'_>) -> bool {
        payload.read() == Some(self.next_number(Run::Messages).to_le_bytes())
    }

    /// Whether some message that was sent is not known to have arrived.
    pub(in crate::protocol) fn is_unsettled(&self) -> bool {
        self.liveness.settled != self.messages_sent()
    }

    /// Asks the device whether all has arrived.
    pub(in crate::protocol) fn settle(&mut self, link: &mut impl Device) -> Result<(), Full> {
        link.is_settled(self.peer_slot())
            .then(|| self.liveness.settled = self.messages_sent())
            .ok_or(Full)
    }

    /// Whether nothing is under way, either way.
    pub(in crate::protocol) fn is_quiet(&self) -> bool {
        self.is_open()
            && !self.has_transfers()
            && self.open_arrivals.is_empty()
            && !self.is_foreign()
    }

    /// Starts to end by consent.
    pub(in crate::protocol) fn drain(&mut self, cx: &mut Context<'_>, peer_consents: bool) {
        self.set_state(State::Draining { has_consented: false, peer_consents });
        self.liveness.unanswered = 0;
        cx.pools.agenda.wants_tick = true;
        self.schedule(cx);
    }

    /// A peer may close as soon as it has our last bytes, and its disconnect may overtake our
    /// device's report of them. That must not fail what waits for nothing but this report.
    pub(in crate::protocol) fn on_peer_closing(&mut self, cx: &mut Context<'_>) {
        self.liveness.settled = self.messages_sent();
        self.for_each_transfer(cx, &mut |connection, cx, transfer| {
            let record = &cx.pools.transfers[transfer];
            if matches!(record.stage, Stage::AwaitingEcho) {
                connection.finish(cx, transfer, Ok(()));
            } else if !record.is_outgoing() || record.sent != record.len || record.loan.holds == 0 {
            } else if matches!(record.stage, Stage::Rdma(_) | Stage::Landing) {
                // Only the device knows how this ended.
                connection.finish(cx, transfer, Err(Error::Peer(PeerFault::Closed)));
                cx.pools.transfers[transfer].stage = Stage::Over { is_undecided: true };
            } else if record.receipt == Receipt::Never {
                // It would have succeeded already, had the device copied its bytes.
                connection.finish(cx, transfer, Ok(()));
            }
        });
    }

    /// Takes a draining or closed connection as far as it can go. True once it has consent.
    pub(super) fn send_disconnect(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
    ) -> Result<bool, Full> {
        let owed = match self.state {
            State::Draining { has_consented: false, peer_consents } => {
                Some((Disconnect::Idle, State::Draining { has_consented: true, peer_consents }))
            }
            State::Closed { owes_disconnect: true, lingers } => {
                Some((Disconnect::Closing, State::Closed { lingers, owes_disconnect: false }))
            }
            _ => None,
        };
        if let Some((reason, next)) = owed {
            self.settle(link)?;
            self.send_control(
                &mut cx.endpoint.stats,
                link,
                Control::Disconnect(reason),
                self.next_expected()[..].into(),
            )?;
            link.flush();
            self.set_state(next);
        }
        if self.state.is_closed() {
            self.settle(link)?;
            self.set_state(State::CLOSED);
        } else if self.state.has_consent() {
            self.settle(link)?;
        }
        Ok(self.state.has_consent())
    }

    /// Panics if its parts disagree.
    pub(in crate::protocol) fn check(&self, pools: &Pools) {
        self.check_lanes(pools);
        let is_bound = self.contact.some().is_some();
        match self.state {
            State::Closed { .. } => {
                assert!(!is_bound && !self.has_transfers() && self.slot.is_scheduled)
            }
            State::Backoff { .. } => assert!(is_bound && self.slot.is_scheduled),
            State::Connecting => assert!(self.open_arrivals.is_empty() && !self.has_credit()),
            _ => assert!(is_bound && self.sender == pools.book.sender(self.contact), "{self:?}"),
        }
        assert!(self.slot.is_scheduled || (self.slot.actions.is_empty() && !self.has_control()));
    }
}
