//! What all of a run's devices have in common, and the making of one.

use cambric_core::link::{self, NearFar, NearFarConfig, Rails, RailsConfig, ReliableConfig};
use cambric_hal::{Capabilities, Device, Incarnation, Path};
use cambric_hal_sim::{Heap, Network, Switch};
use fastrand::Rng;

use crate::medium::{FIRST_IP, Medium};
use crate::nic::{Card, Mappings, Nic};
use crate::plan::{Dice, Fabric, Plan, ROOM_FOR_ALL};

/// How far apart the nodes of one station's devices are.
const STRIDE: u64 = 100;

pub(crate) struct Site {
    pub(crate) heap: &'static Heap,
    network: Network,
    switch: Switch,
    mappings: Mappings,
}

/// The node of one of a station's devices. Those after the first are rails, or the near device.
pub(crate) fn node(station: usize, device: usize) -> u64 {
    station as u64 + STRIDE * device as u64
}

/// The station at a path.
pub(crate) fn station_at(path: Path) -> usize {
    match path {
        Path::Node(node) | Path::Shm { name: node, .. } => (node % STRIDE) as usize,
        Path::Efa { qpn, .. } => (u64::from(qpn) % STRIDE) as usize,
        Path::Ip(std::net::SocketAddr::V4(at)) => (at.ip().to_bits() - FIRST_IP.to_bits()) as usize,
        path => panic!("a peer is at {path}"),
    }
}

fn link_config(incarnation: Incarnation, rng: &mut Rng) -> ReliableConfig {
    let mut config = ReliableConfig::small(incarnation, rng.u64(..).into());
    (config.max_peers, config.max_packet) = (ROOM_FOR_ALL, rng.pick(&[512, 2000]));
    config.admit_anyone = true;
    config.secret = Some(cambric_hal::Secret::new(u64::from(incarnation.get()).to_le_bytes()));
    config.window = rng.pick(&[1024, 8192, 1 << 16, 1 << 18]);
    (config.send_buffers, config.receive_buffers) = (rng.pick(&[0, 4, 64]), rng.pick(&[0, 4, 64]));
    config
}

impl Site {
    pub(crate) fn new(network: &Network) -> Self {
        let (switch, network) = (Switch::new(network), network.clone());
        Self { heap: Heap::leak(), network, switch, mappings: Mappings::default() }
    }

    pub(crate) fn nic(&self, station: usize, plan: &Plan, rng: &mut Rng) -> Nic {
        let rails = plan.rails[station % plan.rails.len()];
        let card = match plan.fabric {
            _ if rails > 0 => self.railed_card(station, rails, plan, rng),
            Fabric::Reliable | Fabric::Stock => {
                Card::Plain(self.network.reliable(node(station, 0), plan.profile))
            }
            Fabric::Link | Fabric::NearFar => self.linked_card(station, plan, rng),
        };
        let maps = plan.fabric == Fabric::Reliable
            && !plan.has_rails()
            && plan.profile.capabilities.contains(Capabilities::MAPPED);
        Nic::new(card, plan.fabric == Fabric::Stock, maps.then(|| self.mappings.clone()))
    }

    fn linked_card(&self, station: usize, plan: &Plan, rng: &mut Rng) -> Card {
        // Every third station is too far away for a near path.
        let has_near = plan.fabric == Fabric::NearFar && station % 3 != 2;
        let near = has_near.then(|| self.network.reliable(node(station, 1), plan.profile));
        let shared = near.as_ref().and_then(|near| near.address().incarnation());
        let config = link_config(shared.unwrap_or(Incarnation::from_seed(rng.u64(..))), rng);
        let medium = match plan.has_frames {
            true => Medium::framed(&self.switch, station as u32, self.heap, rng),
            false => Medium::bare(&self.network, node(station, 0), rng),
        };
        let far = link::Reliable::new(self.heap, medium, &config).unwrap();
        let Some(near) = near else { return Card::Link(far.into()) };
        let mut joint = NearFarConfig::new(config.max_peers);
        joint.max_registrations = 16;
        // SAFETY: the simulator and the link report only the tokens that they hold.
        #[allow(unsafe_code)]
        let both = unsafe { NearFar::new(self.heap, near, far, joint) };
        Card::Both(both.unwrap().into())
    }

    fn railed_card(&self, station: usize, count: usize, plan: &Plan, rng: &mut Rng) -> Card {
        let mut config = RailsConfig::new(ROOM_FOR_ALL, rng.u64(..));
        (config.max_registrations, config.stripe) = (256, rng.pick(&[512, 4096, 1 << 18]));
        config.advertises_spare = !rng.one_in(4);
        let incarnation = Incarnation::from_seed(rng.u64(..));
        let nodes = (0..count).map(|rail| node(station, rail));
        if plan.fabric == Fabric::Reliable {
            let rails =
                nodes.map(|at| self.network.reliable_as(at, plan.profile, Some(incarnation)));
            return Card::PlainRails(Rails::new(self.heap, rails, &config).unwrap().into());
        }
        let rails = nodes.map(|at| {
            let mut link = link_config(incarnation, rng);
            link.max_peers = config.slots_per_rail();
            link::Reliable::new(self.heap, Medium::bare(&self.network, at, rng), &link).unwrap()
        });
        Card::LinkRails(Rails::new(self.heap, rails, &config).unwrap().into())
    }
}
