//! What happens when a connection breaks: who is told, and whether it is dialled again.

use core::time::Duration;

use cambric_hal::{Error, Instant, PeerFault};

use super::Engine;
use crate::address::{Contact, ContactFlags};
use crate::event::Event;
use crate::features::{BULK, EVICTION, HOSTED, RDMA};
use crate::handles::{ConnectionId, ContactId, EndpointId, OpId, Peer};
use crate::operation::{Contributors, Detail, Op, Place};
use crate::protocol::connection::{Actions, Connection, Dial, State};
use crate::protocol::endpoint::Life;
use crate::trace::log;
use crate::wire::Control;

/// The waits between dials double from the first to the longest.
const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_millis(100);

impl Engine {
    /// Ends a connection that cannot go on. If nothing was lost and there is hope, it dials again.
    pub(super) fn fail(&mut self, id: ConnectionId, cause: Error) {
        let (connection, cx) = self.connection(id);
        log!(trace, "connection {} fails: {:?}", id.0, cause);
        if let Some(host_id) = connection.contact.some().and_then(|it| cx.pools.book[it].host_id())
            && cause != PeerFault::Closed.into()
        {
            log!(warn, "a connection to instance i-0{:016x} fails: {}", host_id, cause);
        }
        let has_left =
            matches!(cause, Error::Peer(PeerFault::Closed | PeerFault::Dead | PeerFault::Reset));
        let has_waited = |dial: Dial| dial.waited >= cx.endpoint.options.connect_timeout;
        let is_turned_away = matches!(cause, Error::Peer(PeerFault::Closed | PeerFault::Reset))
            && connection.dial.is_some_and(|dial| !dial.waited.is_zero() && has_waited(dial));
        match connection.state() {
            State::Closed { .. } => {
                if connection.is_unsettled() {
                    cx.endpoint.drain.note_loss(ContactId::NONE, cause);
                }
                connection.set_state(State::CLOSED);
            }
            state if state.has_consent() && has_left => self.conclude(id),
            _ if HOSTED && cause == PeerFault::Uninvited.into() && self.aim_at_process(id) => {
                self.back_off(id)
            }
            state if state.is_opening() && self.is_worth_redialling(id, cause) => self.back_off(id),
            state if RDMA && state.is_opening() && self.concerns_another(id, cause) => {
                self.back_off(id)
            }
            // A crowded peer hangs up on a caller too, and must not be taken for gone.
            state if state.is_opening() && is_turned_away => {
                self.give_up(id, PeerFault::Full.into())
            }
            // From a device that means "dial again", which is now over.
            _ if matches!(cause, Error::Busy(_)) => self.give_up(id, PeerFault::Unreachable.into()),
            _ => self.give_up(id, cause),
        }
    }

    pub(super) fn give_up(&mut self, id: ConnectionId, cause: Error) {
        log!(info, "connection {} is given up: {}", id.0, cause);
        self.report_failure(id, cause);
        self.dismiss(id, false);
    }

    /// Both sides have consented. Operations posted meanwhile, or a watch, get a new connection.
    pub(super) fn conclude(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        connection.fail_transfers(&mut cx, PeerFault::Reset.into(), false);
        let is_watched =
            EVICTION && cx.endpoint.is_open() && cx.pools.book.is_watched(connection.contact);
        let (first, sender) = (connection.first_peer(&cx), connection.sender);
        let wanted = first.or((is_watched && self.is_sole(id)).then_some(sender));
        let Some(peer) = wanted else { return self.dismiss(id, false) };
        self.aim(id, peer);
        self.dial(id);
    }

    /// Has a connection that dials a name dial its process's full address instead, if that is known.
    fn aim_at_process(&mut self, id: ConnectionId) -> bool {
        let (connection, book) = (&self.connections[id], &self.pools.book);
        let is_invited =
            |it: &Contact| it.address.secret().is_some() && !it.has(ContactFlags::GONE);
        let process = connection.contact.some().filter(|&it| {
            connection.dial.is_some_and(|dial| dial.contact != it) && is_invited(&book[it])
        });
        process.map(|it| book.handle(it)).inspect(|&it| self.aim(id, it)).is_some()
    }

    fn is_worth_redialling(&self, id: ConnectionId, cause: Error) -> bool {
        let (connection, book) = (&self.connections[id], &self.pools.book);
        let Some(contact) = connection.contact.some().map(|it| &book[it]) else { return false };
        let endpoint = &self.endpoints[connection.endpoint];
        let options = &endpoint.options;
        let is_passing = match cause {
            Error::Busy(_)
            | Error::Peer(PeerFault::Full | PeerFault::Reset | PeerFault::Closed) => true,
            // Nobody has been seen there yet.
            Error::Peer(PeerFault::Unreachable | PeerFault::Dead) => {
                options.await_listener && contact.is_name() && contact.fault.is_none()
            }
            _ => false,
        };
        is_passing
            && connection.is_wanted()
            && (endpoint.life != Life::Draining || connection.has_transfers())
            && !connection.liveness.is_superseded
            && connection.dial.map_or(Duration::ZERO, |dial| dial.waited) < options.connect_timeout
    }

    /// Whether a dial's failure says nothing of its peer. A device without connections has one slot
    /// for a place, which other processes and other dials may have taken.
    fn concerns_another(&self, id: ConnectionId, cause: Error) -> bool {
        let connection = &self.connections[id];
        let address = connection.path.address;
        match cause {
            // The slot was turned to answer an offer, whose sender has died since.
            Error::Peer(_) => connection.contact.some().is_some_and(|it| {
                let both = self.pools.book[it].address.incarnation().zip(address.incarnation());
                both.is_some_and(|(wanted, answered)| wanted != answered)
            }),
            // Another dial has the slot, and the peer has yet to poll.
            Error::Busy(_) if connection.is_wanted() => {
                self.connections.iter().any(|(_, other)| {
                    other.id != id
                        && other.endpoint == connection.endpoint
                        && other.state() == State::Connecting
                        && other.slot.is_open
                        && other.path.address.identity() == address.identity()
                })
            }
            _ => false,
        }
    }

    fn back_off(&mut self, id: ConnectionId) {
        if let (connection @ Connection { dial: None, .. }, cx) = self.connection(id)
            && let Some(peer) = connection.first_peer(&cx)
        {
            self.aim(id, peer);
        }
        self.restart(id);
        let (connection, mut cx) = self.connection(id);
        let mut pause = FIRST_BACKOFF;
        if let Some(dial) = &mut connection.dial {
            pause = dial.waited.clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            dial.waited += pause;
        }
        connection.set_state(State::Backoff { until: cx.pools.now + pause });
        connection.slot.actions = Actions::empty();
        connection.request(&mut cx, Actions::CLOSE);
    }

    /// Ends a backoff. If the peer has come to us meanwhile, that connection takes over.
    pub(super) fn redial(&mut self, id: ConnectionId) {
        let Some(heir) = self.find_sibling(id, Connection::is_open) else { return self.dial(id) };
        self.hand_over(id, heir);
        self.dismiss(id, false);
        self.send_pending_step(heir);
    }

    /// Fails a connection's operations and, if it was the last hope of its peer, all that waits on that.
    pub(super) fn report_failure(&mut self, id: ConnectionId, cause: Error) {
        let (connection, mut cx) = self.connection(id);
        let (endpoint, is_foreign, had_posts) =
            (connection.endpoint, connection.is_foreign(), connection.posted() > 0);
        let was_open = !connection.state().is_opening();
        let mattered = was_open || connection.is_wanted();
        let is_unsettled = connection.is_unsettled();
        let has_sent = connection.messages_sent() > 0 && !connection.liveness.has_reported_loss;
        let has_announced = connection.liveness.has_announced_loss;
        connection.fail_transfers(&mut cx, cause, true);
        let Some(process) = connection.contact.some() else { return };
        let is_gone = matches!(cause, Error::Peer(fault) if Contact::is_departure(fault));
        if cx.endpoint.life == Life::Draining && (had_posts || is_unsettled)
            || (is_unsettled && !is_gone)
        {
            cx.endpoint.drain.note_loss(process, cause);
        }
        // Even what the peer's device has acknowledged may have been dropped with the connection.
        if has_sent {
            cx.pools.book[process].note_loss(cx.endpoint.seat);
        } else if has_announced {
            cx.pools.book[process].unannounced.insert(cx.endpoint.seat);
        }
        // Only a connection that was dialled or agreed says that the peer is still there.
        match self.find_sibling(id, |other| other.state().is_established() || other.dial.is_some())
        {
            Some(other) if (has_sent || has_announced) && !is_gone => self.announce_loss(other),
            None if mattered && self.endpoints[endpoint].is_open() => {
                // It is news here, whatever the vector's other endpoints have found.
                self.pools.book[process].fault.take_if(|_| was_open);
                self.report_peer_down(endpoint, process, cause);
                let contact = &mut self.pools.book[process];
                contact.flags.set(ContactFlags::TOLD, had_posts || contact.has(ContactFlags::TOLD));
                // It would go on counting from where we have forgotten.
                if is_foreign {
                    contact.down_until = Contact::FOR_EVER;
                }
            }
            _ => {}
        }
    }

    /// Tells a peer, ahead of any further message, that earlier ones may be lost.
    pub(super) fn announce_loss(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        if connection.is_open()
            && cx.pools.book[connection.contact].unannounced.take(cx.endpoint.seat)
        {
            connection.liveness.has_announced_loss = true;
            connection.queue_control(&mut cx, Control::Loss);
        }
    }

    /// The peer says that some of its messages may be lost. A receive might wait for one for ever.
    pub(super) fn on_loss(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        let (endpoint, process, lost) =
            (connection.endpoint, connection.contact, PeerFault::Lost.into());
        if cx.endpoint.options.fail_directed_receives && !connection.liveness.follows_failure {
            cx.fail_directed(process, lost, |_| true);
        }
        self.announce_down(endpoint, process, lost);
    }

    /// Records that a process cannot be reached, and fails and tells what waits on it.
    pub(super) fn report_peer_down(
        &mut self,
        endpoint: EndpointId,
        process: ContactId,
        cause: Error,
    ) {
        let fault = if let Error::Peer(fault) = cause { fault } else { PeerFault::Unreachable };
        let (options, contact) = (self.endpoints[endpoint].options, &mut self.pools.book[process]);
        let is_news = contact.note_fault(fault);
        contact.down_until = match fault {
            _ if contact.down_until == Contact::FOR_EVER => Contact::FOR_EVER,
            PeerFault::Restarted if !contact.is_name() => Contact::FOR_EVER,
            PeerFault::Reset | PeerFault::Restarted => Instant::ZERO,
            _ => self.timers.refuse_until(self.pools.now + options.retry_after),
        };
        self.pools.agenda.wants_tick = true;
        if options.fail_directed_receives
            && self.context(endpoint).fail_directed(process, cause, |_| true)
        {
            self.pools.book[process].flags.insert(ContactFlags::TOLD);
        }
        if fault != PeerFault::Closed {
            self.fail_tallies(endpoint, process, cause);
        }
        if self.endpoints[endpoint].kind.has_connections() {
            self.on_partner_lost(endpoint, process, cause);
        } else if is_news {
            self.announce_down(endpoint, process, cause);
        }
    }

    /// Queues an event for each handle by which the user knows a process.
    pub(super) fn announce_down(&mut self, endpoint: EndpointId, process: ContactId, cause: Error) {
        let mut cx = self.context(endpoint);
        let mut next = Some(cx.pools.book.sender(process).id());
        while let Some(contact) = next {
            let peer = cx.pools.book.handle(contact);
            cx.announce(|endpoint| Event::PeerDown { endpoint, peer, cause });
            next = cx.pools.book.next_name(contact);
        }
    }

    /// Fails the tallies from anyone that may have counted a dead process's immediates, lest its
    /// successor's make up the number.
    pub(super) fn fail_tallies(&mut self, endpoint: EndpointId, process: ContactId, cause: Error) {
        if BULK && self.pools.book[process].has(ContactFlags::TALLIED) {
            self.context(endpoint).fail_posted(cause, |op| match op.detail {
                Detail::Tally { contributors, .. } if op.source == ContactId::NONE => {
                    [Contributors::One(process), Contributors::Many].contains(&contributors)
                }
                _ => false,
            });
        }
    }

    /// Fails those operations, among all that are yet to be triggered or started, that are `doomed`.
    pub(super) fn fail_deferred(&mut self, cause: Error, doomed: impl Fn(&Op) -> bool) {
        let mut from = 0;
        while self.pools.ops.counters.has_waiting()
            && let Some(index) = self.pools.ops.records.next_taken(&mut from)
        {
            let op = &self.pools.ops.records[index];
            if matches!(op.place, Place::Deferred | Place::Due)
                && op.endpoint != EndpointId::NONE
                && doomed(op)
            {
                let endpoint = op.endpoint;
                self.context(endpoint).finish(OpId(index), Err(cause));
            }
        }
    }

    /// Forgets a handle, and fails what was posted with it. Injects have been reported sent, so they
    /// still go, and the connection stays for whatever the peer sends.
    pub(crate) fn remove_peer(&mut self, peer: Peer) -> Result<(), Error> {
        let (process, removed) = (self.pools.book.get(peer)?.process, PeerFault::Removed.into());
        let mut next = self.pools.book[process].connection.some();
        while let Some(id) = next {
            let (connection, mut cx) = self.connection(id);
            connection.abandon_where(&mut cx, removed, |op| op.peer == peer && !op.is_inject());
            next = connection.sibling.some();
            // Nobody has answered, so there is nobody to hang up on.
            if cx.pools.book[process].is_name() && !connection.has_transfers() {
                self.dismiss(id, false);
            }
        }
        self.for_each_endpoint(|engine, endpoint| {
            engine.context(endpoint).fail_directed(process, removed, |op| op.peer == peer);
        });
        if self.pools.book[peer.id()].has(ContactFlags::DEFERRED) {
            self.fail_deferred(removed, |op| op.peer == peer);
        }
        self.pools.book.hold(process);
        self.pools.book.remove(peer.id());
        self.refresh_sender(process);
        self.pools.book.let_go(process);
        Ok(())
    }
}
