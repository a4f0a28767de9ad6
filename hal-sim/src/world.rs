//! The clock, the events that wait on it, and the ways between nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use cambric_hal::{Error, Incarnation, Instant, PeerFault};

use crate::Conditions;
use crate::charge::{Charge, Meter};
use crate::lossy::Frame;
use crate::port::{Port, PortId};
use crate::trace::{Fate, Trace, Way};
use crate::work::{Connection, End, Work, WorkId};

/// Something on its way from one node to another.
pub(crate) enum Cargo {
    Frame(Frame),
    Work(WorkId),
    Answer(WorkId, Result<(), Error>),
    HangUp(End, PeerFault),
}

pub(crate) enum Event {
    Arrival(Way, Cargo),
    /// A datagram has passed the receiver's switch port.
    Switched(Way, Frame),
    /// A datagram has left a cable that has a speed.
    Departure(PortId, Way, Vec<u8>),
    Resend(WorkId),
    Silence(WorkId),
}

#[derive(Default)]
pub(crate) struct Hold {
    pub(crate) still_to_catch: usize,
    pub(crate) caught: Vec<Cargo>,
}

/// What a test has done to a node. It outlasts restarts.
#[derive(Default)]
pub(crate) struct Host {
    pub(crate) port: Option<PortId>,
    pub(crate) powered_off: bool,
    pub(crate) jammed: bool,
    pub(crate) max_registrations: Option<usize>,
    pub(crate) meters: BTreeMap<Charge, Meter>,
}

pub(crate) struct World {
    pub(crate) now: Instant,
    pub(crate) rng: fastrand::Rng,
    pub(crate) trace: Trace,
    serial: u64,
    events: BTreeMap<(Instant, u64), Event>,
    pub(crate) conditions: Conditions,
    pub(crate) ways: BTreeMap<Way, Conditions>,
    pub(crate) cut: BTreeSet<Way>,
    pub(crate) holds: BTreeMap<Way, Hold>,
    /// Reliable cargo that waits for a partition to heal or a host to return.
    stuck: Vec<(Way, Cargo)>,
    pub(crate) hosts: BTreeMap<u64, Host>,
    pub(crate) ports: Vec<Option<Box<Port>>>,
    pub(crate) connections: Vec<Connection>,
    pub(crate) works: BTreeMap<WorkId, Work>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            now: Instant::ZERO,
            rng: fastrand::Rng::with_seed(seed),
            trace: Trace::new(),
            serial: 0,
            events: BTreeMap::new(),
            conditions: Conditions::CLEAN,
            ways: BTreeMap::new(),
            cut: BTreeSet::new(),
            holds: BTreeMap::new(),
            stuck: Vec::new(),
            hosts: BTreeMap::new(),
            ports: Vec::new(),
            connections: Vec::new(),
            works: BTreeMap::new(),
        }
    }

    /// A number larger than any before it.
    pub(crate) fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn chance(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    pub(crate) fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=most.as_nanos() as u64))
    }

    pub(crate) fn note(&mut self, way: Way, fate: Fate, bytes: &[u8]) {
        self.trace.note(self.now, way, fate, bytes, bytes.len());
    }

    pub(crate) fn port(&mut self, id: PortId) -> &mut Port {
        self.ports[id].as_mut().expect("a port lasts as long as its device")
    }

    pub(crate) fn living(&mut self, id: PortId) -> Option<&mut Port> {
        self.ports[id].as_deref_mut().filter(|port| port.alive)
    }

    pub(crate) fn host(&mut self, node: u64) -> &mut Host {
        self.hosts.entry(node).or_default()
    }

    /// The device that runs on a node now.
    pub(crate) fn port_at(&self, node: u64) -> Option<PortId> {
        self.hosts.get(&node)?.port
    }

    pub(crate) fn conditions(&self, way: Way) -> &Conditions {
        self.ways.get(&way).unwrap_or(&self.conditions)
    }

    /// Whether a send finds no room because the test wants it so.
    pub(crate) fn refuses_send(&mut self, id: PortId, way: Way) -> bool {
        let by_chance = self.chance(self.conditions(way).full);
        self.port(id).owes_retry |= by_chance;
        by_chance || self.host(way.from).jammed
    }

    pub(crate) fn schedule(&mut self, at: Instant, event: Event) {
        let serial = self.serial();
        self.events.insert((at, serial), event);
    }

    pub(crate) fn next_event(&self) -> Option<Instant> {
        self.events.first_key_value().map(|(&(at, _), _)| at)
    }

    pub(crate) fn advance_to(&mut self, until: Instant) {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= until) {
            let ((at, _), event) = entry.remove_entry();
            self.now = at;
            match event {
                Event::Arrival(way, cargo) => self.arrive(way, cargo),
                Event::Switched(way, frame) => self.receive_frame(way, frame),
                Event::Departure(port, way, bytes) => self.depart(port, way, bytes),
                Event::Resend(work) => self.launch(work),
                Event::Silence(work) => self.finish(work, Err(PeerFault::Silent.into())),
            }
        }
        self.now = self.now.max(until);
    }

    /// Puts cargo on its way, unless the test is holding such packets back.
    pub(crate) fn carry(&mut self, way: Way, cargo: Cargo) {
        let is_packet = match &cargo {
            Cargo::Frame(frame) => matches!(frame, Frame::Datagram(_)),
            Cargo::Work(work) => !self.works[work].is_probe(),
            Cargo::Answer(..) | Cargo::HangUp(..) => false,
        };
        if is_packet && self.holds.get(&way).is_some_and(|hold| hold.still_to_catch > 0) {
            self.start_silence(&cargo);
            let hold = self.holds.entry(way).or_default();
            hold.still_to_catch -= 1;
            return hold.caught.push(cargo);
        }
        let Conditions { latency, jitter, reorder, reorder_delay, .. } = *self.conditions(way);
        let mut delay = latency + self.up_to(jitter);
        if self.chance(reorder) {
            delay += self.up_to(reorder_delay);
        }
        self.schedule(self.now + delay, Event::Arrival(way, cargo));
    }

    pub(crate) fn arrive(&mut self, way: Way, cargo: Cargo) {
        let blocked =
            self.cut.contains(&way) || self.hosts.get(&way.to).is_some_and(|host| host.powered_off);
        match cargo {
            Cargo::Frame(frame) if blocked => self.lose_frame(way, &frame),
            Cargo::Frame(frame) => self.switch(way, frame),
            _ if blocked => {
                self.start_silence(&cargo);
                self.stuck.push((way, cargo));
            }
            Cargo::Work(work) => self.receive_work(work),
            Cargo::Answer(work, result) => self.answered(work, result),
            Cargo::HangUp(end, fault) => self.hung_up(end, fault),
        }
    }

    /// Only work that has met an obstacle has a timer, so a healthy network runs out of events.
    fn start_silence(&mut self, cargo: &Cargo) {
        let (Cargo::Work(id) | Cargo::Answer(id, _)) = *cargo else { return };
        let Some(work) = self.works.get_mut(&id) else { return };
        let (port, timed) = (work.port, mem::replace(&mut work.timed, true));
        let timeout = self.living(port).and_then(|port| port.policy.silence_timeout);
        if let Some(timeout) = timeout.filter(|_| !timed) {
            self.schedule(self.now + timeout, Event::Silence(id));
        }
    }

    /// Sends stuck cargo again, now that an obstacle has gone.
    pub(crate) fn retransmit(&mut self) {
        for (way, cargo) in mem::take(&mut self.stuck) {
            let delay = self.up_to(self.conditions(way).jitter);
            self.schedule(self.now + delay, Event::Arrival(way, cargo));
        }
    }

    /// Starts a device on a node, after killing the one that ran there.
    pub(crate) fn start(&mut self, node: u64, make: impl FnOnce(Incarnation) -> Port) -> PortId {
        if let Some(old) = self.port_at(node) {
            self.stop(old, Some(PeerFault::Dead));
        }
        let id = self.ports.len();
        let incarnation = Incarnation::from_seed(self.rng.u64(..));
        self.ports.push(Some(Box::new(make(incarnation))));
        let host = self.host(node);
        host.port = Some(id);
        if mem::take(&mut host.powered_off) {
            self.retransmit();
        }
        id
    }

    /// Ends a device's life. Its connections hear `farewell`, if there is one.
    pub(crate) fn stop(&mut self, id: PortId, farewell: Option<PeerFault>) {
        let Some(port) = self.living(id) else { return };
        let node = port.node;
        self.abandon_work(id, farewell);
        self.port(id).alive = false;
        self.host(node).port = None;
    }

    pub(crate) fn remove(&mut self, id: PortId) {
        self.stop(id, Some(PeerFault::Closed));
        self.ports[id] = None;
    }
}
