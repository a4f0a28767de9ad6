//! The test's handle on the network.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cambric_hal::{Address, Capabilities, Incarnation, Instant, PeerFault, Route};

use crate::lossy::Frame;
use crate::port::{Item, Origin, Port};
use crate::trace::Way;
use crate::work::End;
use crate::world::World;
use crate::{Charge, Conditions, Fate, Interface, Lossy, Price, Profile, Record, Reliable, Totals};

/// A network of numbered nodes, with one device on each. Clones are handles on the same network.
#[derive(Clone)]
pub struct Network {
    seed: u64,
    world: Arc<Mutex<World>>,
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Network(seed {})", self.seed)
    }
}

/// Devices and time.
impl Network {
    /// An empty network under [`Conditions::CLEAN`]. The seed decides every chance.
    pub fn new(seed: u64) -> Self {
        Self { seed, world: Arc::new(Mutex::new(World::new(seed))) }
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        // After a failed check, devices must still be able to drop.
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a reliable device on a node, with a new incarnation. A device that runs there
    /// is [killed](Self::kill) first, so this is also how a node restarts.
    ///
    /// # Panics
    /// If the profile describes no legal device.
    pub fn reliable(&self, node: u64, profile: Profile) -> Reliable {
        self.reliable_as(node, profile, None)
    }

    /// As [`reliable`](Self::reliable), with a given incarnation, for one of an endpoint's several
    /// devices.
    pub fn reliable_as(&self, node: u64, profile: Profile, given: Option<Incarnation>) -> Reliable {
        let ordered = profile.capabilities.contains(Capabilities::ORDERED);
        assert!(profile.connections || !ordered, "an ordered profile needs connections");
        assert!(profile.max_packet.min(profile.max_bulk) >= Route::MIN_PACKET, "packets too small");
        assert!(profile.send_depth.min(profile.receive_depth) > 0, "a queue has no room");
        let mut world = self.world();
        let id = world.start(node, |new| Port::reliable(node, given.unwrap_or(new), profile));
        let address =
            Address::new(profile.naming.path(node)).with_incarnation(world.port(id).incarnation);
        Reliable { network: self.clone(), id, address, profile }
    }

    /// Starts or restarts a lossy device at `Path::Node(node)`.
    pub fn lossy(&self, node: u64, interface: Interface) -> Lossy {
        let id = self.world().start(node, |incarnation| Port::lossy(node, incarnation, interface));
        Lossy { network: self.clone(), id, node, interface }
    }

    /// The seed that it was made with.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The virtual time. It starts at zero.
    pub fn now(&self) -> Instant {
        self.world().now
    }

    /// When something next happens by itself, if it does.
    pub fn next_event(&self) -> Option<Instant> {
        self.world().next_event()
    }

    /// Lets `time` pass.
    pub fn advance(&self, time: Duration) {
        self.advance_to(self.now() + time);
    }

    /// Lets time pass until `until`, unless it is later than that already.
    pub fn advance_to(&self, until: Instant) {
        self.world().advance_to(until);
    }

    /// Lets time pass until the next event or `deadline`, whichever is first. Returns `false`,
    /// and does nothing, if there is no event and the deadline is [`Instant::NEVER`].
    pub fn step(&self, deadline: Instant) -> bool {
        let mut world = self.world();
        let until = world.next_event().unwrap_or(Instant::NEVER).min(deadline);
        if until != Instant::NEVER {
            world.advance_to(until);
        }
        until != Instant::NEVER
    }

    /// Whether the signal of a node's device has fired since it last polled or prepared to wait.
    /// A test that polls only such nodes, and those whose time has come, finds lost wake-ups.
    pub fn is_signalled(&self, node: u64) -> bool {
        let mut world = self.world();
        world.port_at(node).is_some_and(|id| world.port(id).signalled)
    }
}

/// Faults.
impl Network {
    /// Sets the conditions of every way that has none of its own.
    pub fn set_conditions(&self, conditions: Conditions) {
        self.world().conditions = conditions;
    }

    /// Sets the conditions from one node to another.
    pub fn set_way(&self, from: u64, to: u64, conditions: Conditions) {
        self.world().ways.insert(Way { from, to }, conditions);
    }

    /// Holds back the next `count` packets and transfers from one node to another. Those held
    /// already stay held, so a count of zero lets later ones overtake them.
    pub fn hold(&self, from: u64, to: u64, count: usize) {
        self.world().holds.entry(Way { from, to }).or_default().still_to_catch = count;
    }

    /// Delivers what was held back, at once, and stops holding. Returns how many there were.
    pub fn release(&self, from: u64, to: u64) -> usize {
        let (mut world, way) = (self.world(), Way { from, to });
        let caught = world.holds.remove(&way).unwrap_or_default().caught;
        caught.into_iter().map(|cargo| world.arrive(way, cargo)).count()
    }

    /// Cuts the way from one node to another. Datagrams are lost; reliable packets wait.
    pub fn cut(&self, from: u64, to: u64) {
        self.world().cut.insert(Way { from, to });
    }

    /// Cuts both ways between two nodes.
    pub fn partition(&self, a: u64, b: u64) {
        self.cut(a, b);
        self.cut(b, a);
    }

    /// Mends both ways between two nodes.
    pub fn heal(&self, a: u64, b: u64) {
        let mut world = self.world();
        world.cut.retain(|way| ![(a, b), (b, a)].contains(&(way.from, way.to)));
        world.retransmit();
    }

    /// Kills a node's process. Its host lives on, closes its connections and turns packets away.
    /// Packets that have left it still arrive.
    pub fn kill(&self, node: u64) {
        let mut world = self.world();
        if let Some(id) = world.port_at(node) {
            world.stop(id, Some(PeerFault::Dead));
        }
    }

    /// Switches a node's host off: it says nothing until a device starts there again.
    pub fn power_off(&self, node: u64) {
        let mut world = self.world();
        world.host(node).powered_off = true;
        if let Some(id) = world.port_at(node) {
            world.stop(id, None);
        }
    }

    /// Makes every send of a node find its queue full, or ends that.
    pub fn jam(&self, node: u64, jammed: bool) {
        let mut world = self.world();
        world.host(node).jammed = jammed;
        if let Some(id) = world.port_at(node) {
            world.port(id).signalled |= !jammed;
        }
    }

    /// Refuses a node's registrations while it has `most` of them. `None` lifts the limit.
    pub fn limit_registrations(&self, node: u64, most: Option<usize>) {
        self.world().host(node).max_registrations = most;
    }

    /// Makes something slow or scarce on a node. It is [free](Price::FREE) until then.
    pub fn set_price(&self, node: u64, charge: Charge, price: Price) {
        self.world().meter(node, charge).price = price;
    }

    /// Says that the pages holding `len` bytes from the address `start` are about to be unmapped
    /// or replaced. As on a NIC, registrations made so far keep the old pages.
    pub fn unmap(&self, start: usize, len: usize) {
        let mut world = self.world();
        let living = world.ports.iter_mut().flatten().filter(|port| port.alive);
        living.for_each(|port| port.pins.orphan(start..start + len));
    }

    /// Puts a packet in the queue of node `to`, as if `from` had sent it. Where there are
    /// connections it comes on the newest that is open between them, or else on a new one.
    pub fn inject(&self, from: u64, to: u64, packet: &[u8]) {
        let (mut world, way, bytes) = (self.world(), Way { from, to }, packet.to_vec());
        let Some(id) = world.port_at(to).filter(|&id| world.port(id).cable.is_none()) else {
            return world.receive_frame(way, Frame::Datagram(bytes));
        };
        let origin = match world.port(id).profile.connections {
            true => Origin::Connection(connection_for(&mut world, way, id)),
            false => Origin::Node(from),
        };
        world.note(way, Fate::Arrived, packet);
        world.enqueue(id, origin, Item::Packet { from: origin, bytes, lent_header: None });
    }
}

/// The receiving end of a connection for an injected packet.
fn connection_for(world: &mut World, way: Way, receiver: usize) -> End {
    let ends = &world.connections;
    let open = (0..ends.len()).map(End).rfind(|&end| {
        let (near, far) = (&ends[end.0], &ends[end.other().0]);
        near.port == Some(receiver) && near.closed.is_none() && far.node == way.from
    });
    open.unwrap_or_else(|| {
        let nobody = world.dial(way, None);
        world.connection(nobody).closed = Some(PeerFault::Dead);
        world.connection(nobody.other()).port = Some(receiver);
        nobody.other()
    })
}

/// Looking on.
impl Network {
    /// How many registrations the device on a node has.
    pub fn registrations(&self, node: u64) -> usize {
        let mut world = self.world();
        world.port_at(node).map_or(0, |id| world.port(id).pins.count())
    }

    /// What a node has been charged, over all the devices that it has had.
    pub fn charged(&self, node: u64, charge: Charge) -> u64 {
        self.world().meter(node, charge).count
    }

    /// Sets how many records the trace keeps. It starts at 256.
    pub fn keep_trace(&self, records: usize) {
        self.world().trace.capacity = records;
    }

    /// The latest records, oldest first. Each prints as a line.
    pub fn trace(&self) -> Vec<Record> {
        self.world().trace.records.iter().copied().collect()
    }

    /// How many packets have met each fate.
    pub fn totals(&self) -> Totals {
        self.world().trace.totals
    }
}
