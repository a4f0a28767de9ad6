//! The lossy device, its cable and the switch port before it.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use cambric_hal::{
    Datagram, DatagramLimits, DatagramSink, Full, Incarnation, Instant, Path, View, Wait,
};

use crate::port::PortId;
use crate::trace::{Fate, Way};
use crate::world::{Cargo, Event, World};
use crate::{Interface, Network};

/// How many bytes of an unread datagram the sink can see.
const PEEKED: usize = 64;
/// The chance that an unread datagram cannot be read in place after all.
const READ_FAILS: f64 = 0.1;

/// What travels between lossy devices.
pub(crate) enum Frame {
    Datagram(Vec<u8>),
    Damaged(Vec<u8>),
    /// Precedes a datagram that the switch has marked, with its front.
    Mark(Vec<u8>),
    Unreachable,
    TooBig(usize),
}

/// The queues of a lossy device.
pub(crate) struct Cable {
    interface: Interface,
    batch: Vec<(Way, Vec<u8>)>,
    /// Datagrams that are batched, or waiting their turn on the cable.
    leaving: usize,
    awaited: bool,
    sending_until: Instant,
    receiving_until: Instant,
    inbox: VecDeque<(u64, Frame)>,
}

impl Cable {
    pub(crate) fn new(interface: Interface) -> Self {
        Self {
            interface,
            batch: Vec::new(),
            leaving: 0,
            awaited: false,
            sending_until: Instant::ZERO,
            receiving_until: Instant::ZERO,
            inbox: VecDeque::new(),
        }
    }

    /// Moves to the end of `run` the datagrams from `node` that can go on with it: those of the
    /// same length, and then one that is shorter.
    fn extend_run(&mut self, node: u64, run: &mut Vec<u8>) {
        let len = run.len();
        while let Some((from, Frame::Datagram(next) | Frame::Damaged(next))) = self.inbox.front()
            && *from == node
            && (1..=len).contains(&next.len())
            && run.len().is_multiple_of(len)
        {
            run.extend(next);
            self.inbox.pop_front();
        }
    }

    /// How long `bytes` take to pass, if the cable has a speed.
    fn time_for(&self, bytes: usize) -> Option<Duration> {
        let nanos = |speed| (bytes as u64).saturating_mul(8_000_000_000).div_ceil(speed);
        self.interface.bits_per_second.map(|speed| Duration::from_nanos(nanos(speed)))
    }
}

impl World {
    fn cable(&mut self, id: PortId) -> Option<&mut Cable> {
        self.living(id)?.cable.as_mut()
    }

    fn cable_at(&mut self, node: u64) -> Option<&mut Cable> {
        self.cable(self.port_at(node)?)
    }

    fn flush_cable(&mut self, id: PortId) {
        let now = self.now;
        for (way, bytes) in
            self.cable(id).map(|cable| mem::take(&mut cable.batch)).into_iter().flatten()
        {
            let Some(cable) = self.cable(id) else { return };
            match cable.time_for(bytes.len()) {
                None => self.depart(id, way, bytes),
                Some(time) => {
                    let gone = cable.sending_until.max(now) + time;
                    cable.sending_until = gone;
                    self.schedule(gone, Event::Departure(id, way, bytes));
                }
            }
        }
    }

    /// A datagram has left its device, and meets the conditions of its way.
    pub(crate) fn depart(&mut self, id: PortId, way: Way, mut bytes: Vec<u8>) {
        if let Some(cable) = self.cable(id) {
            cable.leaving -= 1;
            let awaited = mem::take(&mut cable.awaited);
            self.port(id).signalled |= awaited;
        }
        let conditions = *self.conditions(way);
        if bytes.len() > conditions.path_mtu {
            return self.bounce(way, &bytes, Frame::TooBig(conditions.path_mtu));
        } else if self.chance(conditions.loss) {
            return self.note(way, Fate::Lost, &bytes);
        }
        if self.chance(conditions.duplicate) {
            self.carry(way, Cargo::Frame(Frame::Datagram(bytes.clone())));
        }
        if !bytes.is_empty() && self.chance(conditions.corrupt) {
            let bit = self.rng.usize(..bytes.len() * 8);
            bytes[bit / 8] ^= 1 << (bit % 8);
            return self.carry(way, Cargo::Frame(Frame::Damaged(bytes)));
        }
        self.carry(way, Cargo::Frame(Frame::Datagram(bytes)));
    }

    fn bounce(&mut self, way: Way, bytes: &[u8], error: Frame) {
        self.note(way, Fate::Lost, bytes);
        if self.conditions(way).reports_errors {
            self.carry(way.back(), Cargo::Frame(error));
        }
    }

    pub(crate) fn lose_frame(&mut self, way: Way, frame: &Frame) {
        if let Frame::Datagram(bytes) | Frame::Damaged(bytes) = frame {
            self.note(way, Fate::Lost, bytes);
        }
    }

    /// Queues a datagram at its receiver's switch port.
    pub(crate) fn switch(&mut self, way: Way, frame: Frame) {
        let now = self.now;
        if let Frame::Datagram(bytes) | Frame::Damaged(bytes) = &frame
            && let Some(cable) = self.cable_at(way.to)
            && let Some(time) = cable.time_for(bytes.len())
        {
            let through = cable.receiving_until.max(now) + time;
            if Some(through.since(now)) > cable.time_for(cable.interface.switch_buffer) {
                return self.note(way, Fate::Overflowed, bytes);
            }
            cable.receiving_until = through;
            if Some(through.since(now)) > cable.time_for(cable.interface.marks_above) {
                let mark = Frame::Mark(bytes.iter().take(PEEKED).copied().collect());
                self.schedule(through, Event::Switched(way, mark));
            }
            return self.schedule(through, Event::Switched(way, frame));
        }
        self.receive_frame(way, frame);
    }

    pub(crate) fn receive_frame(&mut self, way: Way, frame: Frame) {
        if let Frame::Datagram(bytes) | Frame::Damaged(bytes) = &frame {
            let Some(Cable { interface, inbox, .. }) = self.cable_at(way.to) else {
                return self.bounce(way, bytes, Frame::Unreachable);
            };
            let rejected = interface.checksummed && matches!(frame, Frame::Damaged(_));
            if rejected || bytes.len() > interface.max_datagram {
                return self.note(way, Fate::Lost, bytes);
            } else if inbox.len() >= interface.receive_depth {
                return self.note(way, Fate::Overran, bytes);
            }
            self.note(way, Fate::Arrived, bytes);
        }
        let Some(port) = self.port_at(way.to).and_then(|id| self.living(id)) else { return };
        if let Some(cable) = &mut port.cable {
            cable.inbox.push_back((way.from, frame));
            port.signalled = true;
        }
    }
}

/// A simulated [`Datagram`] device, made by [`Network::lossy`].
///
/// Once its node has been killed it takes every call and does nothing.
#[derive(Debug)]
pub struct Lossy {
    pub(crate) network: Network,
    pub(crate) id: PortId,
    pub(crate) node: u64,
    pub(crate) interface: Interface,
}

impl Lossy {
    /// An incarnation for the link above this device. It differs on every start.
    pub fn incarnation(&self) -> Incarnation {
        self.network.world().port(self.id).incarnation
    }

    fn chance(&self, chance: f64) -> bool {
        self.network.world().chance(chance)
    }

    /// Sends to all of `nodes` or to none, as a switch makes the copies of a broadcast.
    pub(crate) fn send_to_each(
        &mut self,
        nodes: impl IntoIterator<Item = u64>,
        bytes: &[u8],
    ) -> Result<(), Full> {
        let mut world = self.network.world();
        for (index, to) in nodes.into_iter().enumerate() {
            let way = Way { from: self.node, to };
            let refused = index == 0 && world.refuses_send(self.id, way);
            let Some(cable) = world.cable(self.id) else { break };
            if refused || index == 0 && cable.leaving >= self.interface.send_depth {
                cable.awaited = true;
                return Err(Full);
            }
            cable.leaving += 1;
            cable.batch.push((way, bytes.to_vec()));
            world.note(way, Fate::Sent, bytes);
        }
        Ok(())
    }

    fn report(&self, node: u64, mut bytes: Vec<u8>, sink: &mut impl DatagramSink) {
        let (from, len) = (Path::Node(node), bytes.len());
        if self.chance(self.interface.runs) {
            if let Some(cable) = self.network.world().cable(self.id) {
                cable.extend_run(node, &mut bytes);
            }
            return sink.datagrams(&from, &bytes, len);
        }
        let is_offered = len > PEEKED && self.chance(self.interface.unread);
        if !(is_offered && self.offer_unread(&from, &bytes, sink)) {
            sink.datagram(&from, &bytes);
        }
    }

    /// Returns whether the sink has read it.
    fn offer_unread(&self, from: &Path, bytes: &[u8], sink: &mut impl DatagramSink) -> bool {
        // Every byte that the sink must not look at is wrong.
        let mut peeked = bytes.to_vec();
        peeked[PEEKED..].iter_mut().for_each(|byte| *byte = !*byte);
        let mut is_read = false;
        sink.unread(from, &peeked, |skipped, mut room| {
            assert!(skipped <= PEEKED, "`unread` skipped bytes that it had not seen");
            assert_eq!(skipped + room.len(), bytes.len(), "`unread` gave bad room");
            is_read = !self.chance(READ_FAILS);
            if is_read {
                room.copy_from(bytes[skipped..].into());
            }
            is_read
        });
        is_read
    }
}

impl Datagram for Lossy {
    fn path(&self) -> Path {
        Path::Node(self.node)
    }

    fn limits(&self) -> DatagramLimits {
        let Interface { max_datagram, receive_depth, checksummed, .. } = self.interface;
        let mut limits = DatagramLimits::new("sim-lossy", max_datagram, receive_depth);
        limits.checksummed = checksummed;
        limits.is_prompt = true;
        limits
    }

    fn reaches(&self, path: &Path) -> bool {
        matches!(path, Path::Node(_))
    }

    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        let Path::Node(to) = *to else { panic!("sent to {to:?}, which is not a node") };
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(len <= self.interface.max_datagram, "sent a datagram of {len} bytes");
        let mut bytes = vec![0; len];
        parts.iter().fold(0, |at, part| at + part.copy_to(&mut bytes[at..]));
        self.send_to_each([to], &bytes)
    }

    fn flush(&mut self) {
        self.network.world().flush_cable(self.id);
    }

    fn poll(&mut self, _: Instant, budget: usize, sink: &mut impl DatagramSink) {
        self.flush();
        self.network.world().port(self.id).begin_poll();
        let next = || self.network.world().cable(self.id)?.inbox.pop_front();
        for (node, frame) in std::iter::from_fn(next).take(budget) {
            let path = Path::Node(node);
            match frame {
                Frame::Datagram(bytes) | Frame::Damaged(bytes) => self.report(node, bytes, sink),
                Frame::Mark(front) => sink.marked(&front),
                Frame::Unreachable => sink.unreachable(&path),
                Frame::TooBig(max_datagram) => sink.too_big(&path, max_datagram),
            }
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        let mut world = self.network.world();
        world.flush_cable(self.id);
        let pending = world.cable(self.id).is_some_and(|cable| !cable.inbox.is_empty());
        world.port(self.id).arm(pending, Instant::NEVER)
    }
}

impl Drop for Lossy {
    fn drop(&mut self) {
        self.network.world().remove(self.id);
    }
}
