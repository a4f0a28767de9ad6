//! What all of a run's devices have in common, and the making of one.

use cambric_core::link::{self, NearFar, NearFarConfig, ReliableConfig};
use cambric_hal::{Capabilities, Device, Incarnation, Path};
use cambric_hal_sim::{Heap, Network, Switch};
use fastrand::Rng;

use crate::medium::{FIRST_IP, Medium};
use crate::nic::{Card, Mappings, Nic};
use crate::plan::{Dice, Fabric, Plan};

/// A station's near device is on the node with its number plus this.
pub(crate) const NEAR: u64 = 100;

pub(crate) struct Site {
    pub(crate) heap: &'static Heap,
    network: Network,
    switch: Switch,
    mappings: Mappings,
}

/// The station at a path.
pub(crate) fn station_at(path: Path) -> usize {
    match path {
        Path::Node(node) | Path::Shm { name: node, .. } => (node % NEAR) as usize,
        Path::Efa { qpn, .. } => qpn.into(),
        Path::Ip(std::net::SocketAddr::V4(at)) => (at.ip().to_bits() - FIRST_IP.to_bits()) as usize,
        path => panic!("a peer is at {path}"),
    }
}

fn link_config(incarnation: Incarnation, rng: &mut Rng) -> ReliableConfig {
    let mut config = ReliableConfig::small(incarnation, rng.u64(..).into());
    (config.max_peers, config.max_packet) = (48, rng.pick(&[512, 2000]));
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
        let card = match plan.fabric {
            Fabric::Reliable | Fabric::Stock => {
                Card::Plain(self.network.reliable(station as u64, plan.profile))
            }
            Fabric::Link | Fabric::NearFar => self.linked_card(station as u64, plan, rng),
        };
        let maps = plan.fabric == Fabric::Reliable
            && plan.profile.capabilities.contains(Capabilities::MAPPED);
        Nic::new(card, plan.fabric == Fabric::Stock, maps.then(|| self.mappings.clone()))
    }

    fn linked_card(&self, node: u64, plan: &Plan, rng: &mut Rng) -> Card {
        // Every third station is too far away for a near path.
        let has_near = plan.fabric == Fabric::NearFar && node % 3 != 2;
        let near = has_near.then(|| self.network.reliable(node + NEAR, plan.profile));
        let shared = near.as_ref().and_then(|near| near.address().incarnation());
        let config = link_config(shared.unwrap_or(Incarnation::from_seed(rng.u64(..))), rng);
        let medium = match plan.has_frames {
            true => Medium::framed(&self.switch, node as u32, self.heap, rng),
            false => Medium::bare(&self.network, node, rng),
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
}
