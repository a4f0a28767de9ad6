//! What a reliable device does while nobody polls it: the work of a NIC or a kernel.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use cambric_hal::{
    Access, Capabilities, Direction, Error, Incarnation, Incident, PeerFault, PeerSlot, Token,
};

use crate::Charge;
use crate::pinned::Reach;
use crate::port::{Item, Opening, Origin, Peer, PortId};
use crate::trace::{Fate, Way};
use crate::world::{Cargo, Event, World};

const FIRST_BACK_OFF: Duration = Duration::from_micros(40);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(50);

pub(crate) type WorkId = u64;

/// One end of a connection: an index into the world's list, where ends come in pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct End(pub(crate) usize);

impl End {
    pub(crate) fn other(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// The state of one end of a connection.
#[derive(Default)]
pub(crate) struct Connection {
    pub(crate) node: u64,
    /// On the side that was dialled, unknown until something arrives.
    pub(crate) port: Option<PortId>,
    /// On the side that was dialled, unknown until it is accepted.
    pub(crate) slot: Option<PeerSlot>,
    /// What the other end hears if it sends more.
    pub(crate) closed: Option<PeerFault>,
    /// Packets that have arrived here and wait for a poll.
    pub(crate) unread: usize,
    /// News that the other end has closed has come, though no poll may have reported it.
    pub(crate) has_heard_hang_up: bool,
    sent: u64,
    expected: u64,
    early: BTreeMap<u64, WorkId>,
}

#[derive(Clone, Copy)]
pub(crate) enum Job {
    Send,
    Lend { header_len: usize },
    Transfer { direction: Direction, key: u64, address: u64 },
    Probe,
}

/// A packet, transfer or probe, from its posting until it is answered.
pub(crate) struct Work {
    pub(crate) port: PortId,
    opening: Opening,
    way: Way,
    incarnation: Option<Incarnation>,
    /// The receiving end, on a connection.
    end: Option<End>,
    sequence: Option<u64>,
    job: Job,
    bytes: Vec<u8>,
    held: Option<(Token, Reach)>,
    pub(crate) timed: bool,
    back_off: Duration,
}

impl Work {
    pub(crate) fn is_probe(&self) -> bool {
        matches!(self.job, Job::Probe)
    }

    fn needs_receive_buffer(&self) -> bool {
        match self.job {
            Job::Send | Job::Lend { .. } => true,
            Job::Transfer { direction: Direction::Write { immediate }, .. } => immediate.is_some(),
            Job::Transfer { .. } | Job::Probe => false,
        }
    }
}

impl World {
    pub(crate) fn connection(&mut self, end: End) -> &mut Connection {
        &mut self.connections[end.0]
    }

    /// Makes a connection, and returns the end that dials.
    pub(crate) fn dial(&mut self, way: Way, port: Option<PortId>) -> End {
        let end = End(self.connections.len());
        self.connections.push(Connection { node: way.from, port, ..Connection::default() });
        self.connections.push(Connection { node: way.to, ..Connection::default() });
        end
    }

    pub(crate) fn bind(&mut self, id: PortId, slot: PeerSlot, node: u64, end: Option<End>) {
        let serial = self.serial();
        match end {
            Some(end) => self.connection(end).slot = Some(slot),
            None => self.port(id).slots_of.entry(node).or_default().push(slot),
        }
        let (peers, index) = (&mut self.port(id).peers, slot.0 as usize);
        peers.resize_with(peers.len().max(index + 1), || None);
        assert!(peers[index].is_none(), "accepted into {slot:?}, which is open");
        peers[index] = Some(Peer {
            serial,
            node,
            incarnation: None,
            end,
            unsettled: 0,
            probing: false,
            answered: false,
            failure: None,
            awaited: false,
        });
    }

    /// Closes a slot. A connection drops its work; a NIC cannot withdraw what was posted.
    pub(crate) fn unbind(&mut self, id: PortId, slot: PeerSlot, farewell: PeerFault) {
        let port = self.port(id);
        let Some(peer) = port.peers.get_mut(slot.0 as usize).and_then(Option::take) else { return };
        let Some(end) = peer.end else {
            return port.slots_of.entry(peer.node).or_default().retain(|&open| open != slot);
        };
        self.hang_up(end, Some(farewell));
        let cause = peer.failure.unwrap_or(Error::Cancelled);
        for work in self.find_work(|work| work.end == Some(end.other()) && work.held.is_some()) {
            self.finish(work, Err(cause));
        }
    }

    fn find_work(&self, wanted: impl Fn(&Work) -> bool) -> Vec<WorkId> {
        self.works.iter().filter(|(_, work)| wanted(work)).map(|(&id, _)| id).collect()
    }

    /// Closes one end. The news may overtake packets that are not settled.
    pub(crate) fn hang_up(&mut self, end: End, farewell: Option<PeerFault>) {
        let to = self.connection(end.other()).node;
        let connection = self.connection(end);
        connection.slot = None;
        if connection.closed.is_some() {
            return;
        }
        connection.closed = Some(farewell.unwrap_or(PeerFault::Dead));
        let (way, early) = (Way { from: connection.node, to }, mem::take(&mut connection.early));
        if let Some(fault) = farewell {
            self.carry(way, Cargo::HangUp(end.other(), fault));
        }
        early.into_values().for_each(|work| self.receive_work(work));
    }

    pub(crate) fn hung_up(&mut self, end: End, fault: PeerFault) {
        self.connection(end).has_heard_hang_up = true;
        match self.connection(end).port.and_then(|port| self.living(port)) {
            Some(port) => port.report(Item::HangUp(end, fault.into())),
            None => self.hang_up(end, None),
        }
    }

    /// Queues work for the next flush.
    pub(crate) fn post(
        &mut self,
        id: PortId,
        slot: PeerSlot,
        job: Job,
        bytes: Vec<u8>,
        held: Option<(Token, Reach)>,
    ) {
        let serial = self.serial();
        let port = self.port(id);
        if let Some((_, reach)) = held {
            port.pins.hold(reach, matches!(job, Job::Transfer { direction: Direction::Read, .. }));
        }
        port.batch.push(serial);
        let (from, ordered) =
            (port.node, port.profile.capabilities.contains(Capabilities::ORDERED));
        let peer = port.open_peer(slot);
        match job {
            Job::Probe => peer.probing = true,
            _ => peer.unsettled += 1,
        }
        let (opening, way) = (Opening { slot, serial: peer.serial }, Way { from, to: peer.node });
        let (incarnation, end) = (peer.incarnation, peer.end.map(End::other));
        let sequence = end.filter(|_| ordered && matches!(job, Job::Send)).map(|end| {
            let connection = self.connection(end);
            connection.sent += 1;
            connection.sent - 1
        });
        if matches!(job, Job::Send | Job::Lend { .. }) {
            let len = bytes.len() + held.map_or(0, |(_, reach)| reach.span.len);
            self.trace.note(self.now, way, Fate::Sent, &bytes, len);
        }
        let (port, timed, back_off) = (id, false, FIRST_BACK_OFF);
        let work = Work {
            port,
            opening,
            way,
            incarnation,
            end,
            sequence,
            job,
            bytes,
            held,
            timed,
            back_off,
        };
        self.works.insert(serial, work);
    }

    pub(crate) fn flush(&mut self, id: PortId) {
        let mut batch = mem::take(&mut self.port(id).batch);
        let node = self.port(id).node;
        if batch.is_empty() || self.pay(node, Charge::Doorbells, 1) {
            batch.drain(..).for_each(|work| self.launch(work));
        } else {
            batch.drain(..).for_each(|work| self.finish(work, Err(PeerFault::Reset.into())));
        }
        self.port(id).batch = batch;
    }

    pub(crate) fn launch(&mut self, id: WorkId) {
        if let Some(work) = self.works.get(&id) {
            self.carry(work.way, Cargo::Work(id));
        }
    }

    /// The device that work has reached, or the fault that its sender hears of.
    fn receiver(&mut self, id: WorkId) -> Result<PortId, PeerFault> {
        let Work { way, incarnation, end, .. } = self.works[&id];
        if let Some(end) = end {
            let Connection { closed, port, .. } = *self.connection(end);
            if let Some(fault) = closed {
                return Err(fault);
            } else if let Some(port) = port {
                return self.living(port).map(|_| port).ok_or(PeerFault::Dead);
            }
        }
        let port = self.port_at(way.to).ok_or(PeerFault::Unreachable)?;
        let target = self.port(port);
        if target.cable.is_some() || target.profile.connections != end.is_some() {
            return Err(PeerFault::Unreachable);
        }
        match end {
            Some(end) => self.connection(end).port = Some(port),
            None if incarnation.is_some_and(|wanted| wanted != target.incarnation) => {
                return Err(PeerFault::Restarted);
            }
            None => {}
        }
        Ok(port)
    }

    pub(crate) fn receive_work(&mut self, id: WorkId) {
        let Some(&Work { way, end, sequence, .. }) = self.works.get(&id) else { return };
        let port = match self.receiver(id) {
            Ok(port) => port,
            Err(fault) => {
                self.note_work(id, Fate::Lost);
                return self.carry(way.back(), Cargo::Answer(id, Err(fault.into())));
            }
        };
        let Some((end, sequence)) = end.zip(sequence) else { return self.serve(id, port) };
        self.connection(end).early.insert(sequence, id);
        loop {
            let connection = self.connection(end);
            let Some(next) = connection.early.remove(&connection.expected) else { return };
            if !self.works.contains_key(&next) {
                return;
            }
            self.connection(end).expected += 1;
            self.serve(next, port);
        }
    }

    fn note_work(&mut self, id: WorkId, fate: Fate) {
        let work = &self.works[&id];
        if !work.is_probe() {
            self.trace.note(self.now, work.way, fate, &work.bytes, work.bytes.len());
        }
    }

    fn is_not_ready(&mut self, id: WorkId, target: PortId) -> bool {
        let work = &self.works[&id];
        if work.end.is_some() || !work.needs_receive_buffer() {
            return false;
        }
        let (sender, chance) = (work.port, self.conditions(work.way).not_ready);
        let retries = self.living(sender).is_some_and(|port| port.policy.retry_not_ready);
        let target = self.port(target);
        target.received >= target.profile.receive_depth || retries && self.chance(chance)
    }

    /// Carries work out at its receiver, and answers.
    fn serve(&mut self, id: WorkId, target: PortId) {
        let Work { way, job, .. } = self.works[&id];
        let result = match job {
            _ if self.is_not_ready(id, target) => {
                self.note_work(id, Fate::NotReady);
                Err(PeerFault::NotReady.into())
            }
            Job::Probe => Ok(()),
            Job::Send => self.serve_packet(id, target, None),
            Job::Lend { header_len } => self.serve_packet(id, target, Some(header_len)),
            Job::Transfer { direction, key, address } => {
                self.serve_transfer(id, target, direction, key, address)
            }
        };
        self.carry(way.back(), Cargo::Answer(id, result));
    }

    /// Takes the bytes of a piece of work, reading what was lent only now.
    fn take_bytes(&mut self, id: WorkId) -> (Origin, Vec<u8>) {
        let work = self.works.get_mut(&id).expect("the work is under way");
        let (mut bytes, port, held) = (mem::take(&mut work.bytes), work.port, work.held);
        let origin = work.end.map_or(Origin::Node(work.way.from), Origin::Connection);
        if let Some((_, reach)) = held {
            self.port(port).pins.read(reach, &mut bytes);
        }
        (origin, bytes)
    }

    fn serve_packet(
        &mut self,
        id: WorkId,
        target: PortId,
        lent_header: Option<usize>,
    ) -> Result<(), Error> {
        let (from, bytes) = self.take_bytes(id);
        self.note(self.works[&id].way, Fate::Arrived, &bytes);
        self.enqueue(target, from, Item::Packet { from, bytes, lent_header });
        Ok(())
    }

    /// Queues an item that takes a receive buffer.
    pub(crate) fn enqueue(&mut self, target: PortId, from: Origin, item: Item) {
        if let Origin::Connection(end) = from {
            self.connection(end).unread += 1;
        }
        self.port(target).received += 1;
        self.port(target).report(item);
    }

    fn serve_transfer(
        &mut self,
        id: WorkId,
        target: PortId,
        direction: Direction,
        key: u64,
        address: u64,
    ) -> Result<(), Error> {
        let Work { way, held, .. } = self.works[&id];
        let len = held.map_or(0, |(_, local)| local.span.len);
        let Direction::Write { immediate } = direction else {
            let (pins, mut bytes) = (&mut self.port(target).pins, Vec::new());
            pins.read(pins.admit(key, address, len, Access::READ)?, &mut bytes);
            self.note(way, Fate::Read, &bytes);
            self.works.entry(id).and_modify(|work| work.bytes = bytes);
            return Ok(());
        };
        let remote = self.port(target).pins.admit(key, address, len, Access::WRITE)?;
        let (from, bytes) = self.take_bytes(id);
        self.note(way, Fate::Written, &bytes);
        self.port(target).pins.write(remote, &bytes);
        if let Some(data) = immediate {
            self.enqueue(target, from, Item::Immediate { from, data, len });
        }
        Ok(())
    }

    pub(crate) fn answered(&mut self, id: WorkId, result: Result<(), Error>) {
        let Some(&Work { port, back_off, .. }) = self.works.get(&id) else { return };
        if result == Err(PeerFault::NotReady.into())
            && let Some(port) = self.living(port)
        {
            port.report(Item::Count(Incident::NotReady));
            if port.policy.retry_not_ready {
                let longer = LONGEST_BACK_OFF.min(back_off * 2);
                let (fresh, delay) = (self.serial(), back_off + self.up_to(back_off));
                // An answer is not silence: a new id leaves any timer behind.
                let work = self.works.remove(&id).expect("found above");
                self.works.insert(fresh, Work { back_off: longer, timed: false, ..work });
                return self.schedule(self.now + delay, Event::Resend(fresh));
            }
        }
        self.finish(id, result);
    }

    /// Ends work, and tells its sender.
    pub(crate) fn finish(&mut self, id: WorkId, mut result: Result<(), Error>) {
        let Some(work) = self.works.remove(&id) else { return };
        let Some(port) = self.living(work.port) else { return };
        // As on a NIC, a peer that has never answered was never reached.
        let is_dial = matches!(work.job, Job::Send | Job::Probe);
        if let Some(peer) = port.still_open(work.opening) {
            match work.job {
                Job::Probe => peer.probing = false,
                _ => peer.unsettled -= 1,
            }
            if peer.answered && result == Err(PeerFault::Unreachable.into()) {
                result = Err(PeerFault::Dead.into());
            } else if is_dial && !peer.answered && result == Err(PeerFault::Silent.into()) {
                result = Err(PeerFault::Unreachable.into());
            }
            match result {
                Err(cause @ Error::Peer(_)) if peer.failure.is_none() => {
                    peer.failure = Some(cause);
                    port.report(Item::Down(work.opening, cause));
                }
                _ => peer.answered = true,
            }
            port.wake_for(work.opening.slot);
        }
        if let Some((token, reach)) = work.held {
            if result.is_ok()
                && matches!(work.job, Job::Transfer { direction: Direction::Read, .. })
            {
                port.pins.write(reach, &work.bytes);
            }
            port.pins.let_go(reach);
            port.report(Item::Done(token, result));
        }
    }

    /// Copies a lent payload, so that its memory is no longer needed.
    fn copy_lent(&mut self, id: WorkId) {
        let (_, bytes) = self.take_bytes(id);
        let work = self.works.get_mut(&id).expect("the work is under way");
        let (port, held) = (work.port, work.held.take());
        work.bytes = bytes;
        if let Some((token, reach)) = held {
            self.port(port).pins.let_go(reach);
            self.port(port).report(Item::Done(token, Ok(())));
        }
    }

    pub(crate) fn recall(&mut self, id: PortId, token: Token) {
        let lent = self.find_work(|work| {
            let named = work.port == id && work.held.is_some_and(|(held, _)| held == token);
            named && work.end.is_some() && matches!(work.job, Job::Lend { .. })
        });
        lent.into_iter().for_each(|work| self.copy_lent(work));
    }

    /// Lets go of a dying device's memory. Packets that have left it travel on.
    pub(crate) fn abandon_work(&mut self, id: PortId, farewell: Option<PeerFault>) {
        for work in mem::take(&mut self.port(id).batch) {
            self.finish(work, Err(Error::Cancelled));
        }
        for work in self.find_work(|work| work.port == id && work.held.is_some()) {
            match self.works[&work].job {
                Job::Lend { .. } => self.copy_lent(work),
                _ => self.finish(work, Err(Error::Cancelled)),
            }
        }
        let port = self.port(id);
        let waiting = port.inbox.iter().filter_map(|item| match *item {
            Item::Packet { from: Origin::Connection(end), .. } => Some(end),
            _ => None,
        });
        let open = port.peers.iter().flatten().filter_map(|peer| peer.end);
        for end in open.chain(waiting).collect::<Vec<_>>() {
            self.hang_up(end, farewell);
        }
    }
}
