//! What devices and links are like.

use std::time::Duration;

use cambric_hal::{Capabilities, Path};

/// The kind of path that a [`Reliable`](crate::Reliable) device gives its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Naming {
    /// `Path::Node`.
    Node,
    /// `Path::Shm`, so that the device can be the near one of two.
    Shm,
    /// `Path::Efa`, so that the engine greets peers as it does on EFA. Nodes are below 65,536.
    Efa,
}

impl Naming {
    pub(crate) fn path(self, node: u64) -> Path {
        match self {
            Self::Node => Path::Node(node),
            Self::Shm => Path::Shm { host: 1, name: node },
            Self::Efa => Path::Efa { gid: [0xfe; 16], qpn: node as u16 },
        }
    }

    pub(crate) fn node(self, path: Path) -> Option<u64> {
        let node = match path {
            Path::Node(node) | Path::Shm { name: node, .. } => node,
            Path::Efa { qpn, .. } => qpn.into(),
            _ => return None,
        };
        (self.path(node) == path).then_some(node)
    }
}

/// The shape of a [`Reliable`](crate::Reliable) device. Nodes that talk must agree on
/// `connections`.
///
/// It may gain fields, so start from a preset: `Profile { send_depth: 4, ..Profile::EFA }`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    /// The route's name.
    pub name: &'static str,
    /// The kind of its paths.
    pub naming: Naming,
    /// What the route offers. `ORDERED` needs `connections`, and `MAPPED` is not simulated.
    pub capabilities: Capabilities,
    /// With connections, strangers come through `Sink::accept` and a death is signalled. Without,
    /// they come through `Sink::unidentified`, and a death shows only when something is sent.
    pub connections: bool,
    /// The most bytes in a packet that is sent.
    pub max_packet: usize,
    /// The most bytes in a packet that is lent.
    pub max_bulk: usize,
    /// The most bytes in a remote read or write.
    pub max_transfer: usize,
    /// How many packets and transfers can be under way to one peer.
    pub send_depth: usize,
    /// Without connections, how many packets can wait for a poll before the receiver is not ready.
    pub receive_depth: usize,
    /// The chance that a lent packet arrives in pieces, through `Sink::place`.
    pub pieces: f64,
}

impl Profile {
    /// Like TCP: ordered connections, and no registration.
    pub const ORDERED: Self = Self {
        name: "sim-ordered",
        naming: Naming::Node,
        capabilities: Capabilities::ORDERED,
        connections: true,
        max_packet: 8192,
        max_bulk: 64 << 10,
        max_transfer: 0,
        send_depth: 64,
        receive_depth: usize::MAX,
        pieces: 0.5,
    };

    /// Like EFA: unordered, without connections, with receiver-not-ready and remote access.
    pub const EFA: Self = Self {
        name: "sim-efa",
        naming: Naming::Node,
        capabilities: Capabilities::LENDS_REGISTERED
            .union(Capabilities::READ)
            .union(Capabilities::WRITE)
            .union(Capabilities::WRITE_IMMEDIATE)
            .union(Capabilities::FOREIGN_PEERS),
        connections: false,
        max_packet: 8928,
        max_bulk: 8928,
        max_transfer: 256 << 10,
        send_depth: 64,
        receive_depth: 256,
        pieces: 0.25,
    };

    pub(crate) fn registers(&self) -> bool {
        use Capabilities as Can;
        self.capabilities.intersects(Can::LENDS_REGISTERED | Can::READ | Can::WRITE)
    }
}

/// The shape of a [`Lossy`](crate::Lossy) device.
///
/// It may gain fields, so start from a preset: `Interface { runs: 0.5, ..Interface::ETHERNET }`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    /// The largest datagram.
    pub max_datagram: usize,
    /// How many datagrams can wait to leave before sending answers `Full`.
    pub send_depth: usize,
    /// How many can wait for a poll before one is dropped.
    pub receive_depth: usize,
    /// Whether damaged datagrams are dropped rather than delivered.
    pub checksummed: bool,
    /// The speed of its cable in bits a second, each way. With `None`, sending takes no time.
    pub bits_per_second: Option<u64>,
    /// How many bytes the switch port before it can queue. It matters only with a speed.
    pub switch_buffer: usize,
    /// The port marks a datagram for congestion (ECN) if more bytes than this are queued.
    pub marks_above: usize,
    /// The chance that a datagram is reported in one run with those of its size and sender that
    /// wait behind it, through `DatagramSink::datagrams`.
    pub runs: f64,
    /// The chance that one of more than 64 bytes is first offered through `DatagramSink::unread`.
    pub unread: f64,
}

impl Interface {
    /// UDP over 1,500-byte frames, with no checksum and no speed limit.
    pub const ETHERNET: Self = Self {
        max_datagram: 1472,
        send_depth: 256,
        receive_depth: 1024,
        checksummed: false,
        bits_per_second: None,
        switch_buffer: 256 << 10,
        marks_above: usize::MAX,
        runs: 0.0,
        unread: 0.0,
    };
}

/// What the way from one node to another does to packets. A chance runs from 0 to 1.
///
/// It may gain fields, so start from a preset: `Conditions { loss: 0.1, ..Conditions::CLEAN }`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conditions {
    /// The least time that a packet takes.
    pub latency: Duration,
    /// Each packet takes up to this much longer, which reorders those that are close together.
    pub jitter: Duration,
    /// The chance that a packet straggles.
    pub reorder: f64,
    /// A straggler takes up to this much longer.
    pub reorder_delay: Duration,
    /// The chance that a send finds the queue full, although it is not.
    pub full: f64,
    /// Reliable, without connections: the chance of receiver-not-ready, if the sender retries.
    pub not_ready: f64,
    /// Lossy: the chance that a datagram is lost.
    pub loss: f64,
    /// Lossy: the chance that it arrives twice.
    pub duplicate: f64,
    /// Lossy: the chance that one of its bits is flipped.
    pub corrupt: f64,
    /// Lossy: longer datagrams are dropped.
    pub path_mtu: usize,
    /// Lossy: whether the sender hears of a datagram that was too big, or that found no device.
    pub reports_errors: bool,
}

impl Conditions {
    /// Five microseconds each way, and no faults.
    pub const CLEAN: Self = Self {
        latency: Duration::from_micros(5),
        jitter: Duration::ZERO,
        reorder: 0.0,
        reorder_delay: Duration::from_micros(100),
        full: 0.0,
        not_ready: 0.0,
        loss: 0.0,
        duplicate: 0.0,
        corrupt: 0.0,
        path_mtu: usize::MAX,
        reports_errors: true,
    };

    /// Some of every fault.
    pub const ROUGH: Self = Self {
        jitter: Duration::from_micros(10),
        reorder: 0.05,
        full: 0.02,
        not_ready: 0.02,
        loss: 0.02,
        duplicate: 0.02,
        corrupt: 0.01,
        ..Self::CLEAN
    };
}
