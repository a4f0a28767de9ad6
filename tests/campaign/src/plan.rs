//! What a seed picks before anything runs.

use std::time::Duration;

use cambric_core::Limits;
use cambric_hal::Capabilities;
use cambric_hal_sim::{Conditions, Naming, Profile};
use fastrand::Rng;

/// Random choices beyond those of `Rng`.
pub(crate) trait Dice {
    fn one_in(&mut self, count: u32) -> bool;
    fn pick<T: Copy>(&mut self, options: &[T]) -> T;
    /// Up to `most`, with every order of magnitude about as likely.
    fn size(&mut self, most: usize) -> usize;
}

impl Dice for Rng {
    fn one_in(&mut self, count: u32) -> bool {
        self.u32(..count) == 0
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.usize(..options.len())]
    }

    fn size(&mut self, most: usize) -> usize {
        let shift = self.u32(..=most.max(1).ilog2());
        self.usize(..=most >> shift)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    /// A reliable device of the plan's profile.
    Reliable,
    /// The reliable link on a lossy device.
    Link,
    /// Both, behind one address.
    NearFar,
    /// EFA, with the extensions hidden, so that each end takes the other for stock libfabric.
    Stock,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) fabric: Fabric,
    /// Whether the reliable link is on the Ethernet link.
    pub(crate) has_frames: bool,
    /// How many rails the stations have, in turn. One with none has a plain device.
    pub(crate) rails: [usize; 3],
    pub(crate) profile: Profile,
    pub(crate) conditions: Conditions,
    /// Whether it runs listeners and connections, rather than the general workload.
    pub(crate) has_connections: bool,
    /// The host of each station.
    pub(crate) stations: Vec<usize>,
    pub(crate) limits: Vec<Limits>,
    /// Whether some hosts have fewer slots than peers.
    pub(crate) is_crowded: bool,
    pub(crate) longest: usize,
    /// How many distinct tags are used.
    pub(crate) tags: u64,
    /// One operation in this many has each option.
    pub(crate) option_odds: u32,
}

/// Room for every station to dial every other, and for connections that are ending.
pub(crate) const ROOM_FOR_ALL: u32 = 48;

impl Plan {
    pub(crate) fn new(rng: &mut Rng) -> Self {
        use Fabric::{Link, NearFar, Reliable, Stock};
        let fabric =
            rng.pick(&[Reliable, Reliable, Reliable, Reliable, Link, Link, NearFar, Stock]);
        let hosts = rng.pick(&[2, 2, 3, 3, 4, 5]);
        let mut stations: Vec<usize> = (0..hosts).collect();
        stations.extend(rng.one_in(3).then_some(0));
        let is_crowded = fabric != Stock && rng.one_in(4);
        let has_frames = matches!(fabric, Link | NearFar) && rng.one_in(4);
        let has_rails = matches!(fabric, Reliable | Link) && !has_frames && rng.one_in(4);
        Self {
            fabric,
            has_frames,
            rails: [(); 3]
                .map(|()| if has_rails { rng.pick(&[0, 1, 2, 2, 2, 3, 3, 3]) } else { 0 }),
            profile: profile(rng, fabric),
            conditions: conditions(rng, has_frames),
            has_connections: fabric != Stock && rng.one_in(12),
            stations,
            limits: (0..hosts).map(|_| limits(rng, fabric, is_crowded)).collect(),
            is_crowded,
            longest: rng.pick(&[64, 600, 3000, 3000, 20_000]),
            tags: rng.pick(&[1, 3, 3, 8, 64]),
            option_odds: rng.pick(&[4, 10, 10, 1000]),
        }
    }

    pub(crate) fn has_rails(&self) -> bool {
        self.rails != [0; 3]
    }

    /// Whether all packets between two stations arrive in the order sent.
    pub(crate) fn is_ordered(&self) -> bool {
        self.fabric == Fabric::Reliable
            && !self.has_rails()
            && self.profile.capabilities.contains(Capabilities::ORDERED)
    }

    /// The most devices that a station has.
    pub(crate) fn devices(&self) -> usize {
        self.rails.into_iter().fold(1 + usize::from(self.fabric == Fabric::NearFar), usize::max)
    }
}

fn profile(rng: &mut Rng, fabric: Fabric) -> Profile {
    let transfers = Capabilities::READ | Capabilities::WRITE | Capabilities::WRITE_IMMEDIATE;
    let connected = |capabilities| Profile { capabilities, ..Profile::ORDERED };
    let rdma = connected(Capabilities::ORDERED | transfers);
    let efa = Profile { naming: Naming::Efa, ..Profile::EFA };
    let shape = match fabric {
        Fabric::Stock => efa,
        Fabric::NearFar => Profile { naming: Naming::Shm, ..rdma },
        _ => rng.pick(&[
            Profile::ORDERED,
            connected(Capabilities::ORDERED | Capabilities::MAPPED),
            connected(Capabilities::empty()),
            rdma,
            Profile::EFA,
            efa,
            efa,
            Profile { capabilities: efa.capabilities - transfers, ..efa },
        ]),
    };
    let max_packet = rng.pick(&[512, 1000, 1000, 8192]);
    Profile {
        max_packet,
        max_bulk: max_packet * rng.pick(&[1, 8]),
        max_transfer: rng.pick(&[4096, 1 << 20]),
        send_depth: rng.pick(&[1, 4, 64, 256]),
        receive_depth: if fabric == Fabric::Stock { 256 } else { rng.pick(&[2, 16, 256]) },
        ..shape
    }
}

fn conditions(rng: &mut Rng, has_frames: bool) -> Conditions {
    let latency = Duration::from_micros(rng.pick(&[200, 1000, 5000]));
    let mut chance = |most: f64| rng.pick(&[0.0, most / 10.0, most]);
    let [reorder, full, not_ready] = [0.3, 0.2, 0.1].map(&mut chance);
    let [loss, duplicate, corrupt] = [0.1, 0.1, 0.03].map(chance);
    Conditions {
        latency,
        jitter: latency * rng.pick(&[0, 1, 3]),
        reorder,
        reorder_delay: latency * 10,
        // A simulated card loses the frames that its cable refuses, and a real one those whose
        // CRC is wrong.
        full: if has_frames { 0.0 } else { full },
        not_ready,
        loss,
        duplicate,
        corrupt: if has_frames { 0.0 } else { corrupt },
        path_mtu: rng.pick(&[700, usize::MAX, usize::MAX]),
        reports_errors: !rng.one_in(3),
    }
}

/// Each capacity is generous or, now and then, at or near the smallest that is legal.
fn limits(rng: &mut Rng, fabric: Fabric, is_crowded: bool) -> Limits {
    let (mut limits, odds) = (Limits::SMALL, rng.pick(&[2, 4, 1000]));
    (limits.endpoints, limits.queues, limits.addresses, limits.regions) = (8, 8, 256, 8);
    limits.peers = if is_crowded { rng.pick(&[2, 2, 3, ROOM_FOR_ALL]) } else { ROOM_FOR_ALL };
    (limits.cached_registrations, limits.cached_bytes) = (rng.pick(&[0, 2]), 1 << 20);
    limits.bounce_bytes = rng.pick(&[0, 0, 4096, 1 << 16]);
    let mut capacity =
        |small: &[u32], generous| if rng.one_in(odds) { rng.pick(small) } else { generous };
    [limits.sends, limits.receives, limits.pieces] = [(); 3].map(|()| capacity(&[1, 2, 8], 100));
    [limits.responses, limits.injects] = [(); 2].map(|()| capacity(&[1, 2], 32));
    limits.accesses_per_peer = capacity(&[1, 2], 8);
    limits.events = capacity(&[0, 1], 32);
    limits.inject_bytes = capacity(&[1, 40], 1024);
    limits.eager_bytes = capacity(&[0, 32, 600], 8192);
    // A stock peer has no credit, and cannot be told that its atomic found no room.
    let is_stock = fabric == Fabric::Stock;
    let mut storage = |small: &[u32]| Some(capacity(small, 0)).filter(|&it| it > 0 && !is_stock);
    limits.unexpected_messages = storage(&[1, 2, 5]).map_or(400, |count| count - 1);
    limits.unexpected_bytes = storage(&[1, 512, 4096]).unwrap_or(4 << 20) as usize;
    limits.scratch_bytes = storage(&[1, 512]).unwrap_or(1 << 16) as usize;
    limits
}
