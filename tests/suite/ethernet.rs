//! The Ethernet link on simulated cards. This is also how a crate puts its own driver through the
//! conformance suite.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::RawFd;

use cambric_core::link::{
    DmaConfig, DmaFrames, Ethernet, EthernetConfig, Reliable, ReliableConfig,
};
use cambric_hal::{Frames, Incarnation, Instant};
use cambric_hal_sim::{Heap, Interface, Switch};
use cambric_tests::{Erased, Fabric, LIMITS, Link, Simulated};

fn device(node: u64, driver: impl Frames + 'static) -> Erased {
    let address = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1 + node as u8), 7000);
    let ethernet = Ethernet::new(Heap::leak(), driver, &EthernetConfig::new(address, 24));
    let mut config = ReliableConfig::new(Incarnation::from_seed(node), node.into());
    (config.max_peers, config.send_buffers, config.receive_buffers) = (LIMITS.peers, 256, 256);
    Erased::new(Reliable::new(Heap::leak(), ethernet.unwrap(), &config).unwrap())
}

/// Even nodes have a plain card. Odd ones have descriptor rings, checksum offload, addresses of
/// their own and caches that are not coherent.
struct Cards {
    simulator: Simulated,
    switch: Switch,
}

impl Cards {
    fn new() -> Self {
        let simulator = Simulated::rough(Link::LOSSY);
        Self { switch: Switch::new(&simulator.network), simulator }
    }
}

impl Fabric for Cards {
    fn open(&mut self, node: u64) -> Erased {
        if node.is_multiple_of(2) {
            return device(node, self.switch.nic(node as u32, Interface::ETHERNET));
        }
        let card = self
            .switch
            .dma_nic(node as u32, Interface { checksummed: true, ..Interface::ETHERNET });
        device(node, DmaFrames::new(Heap::leak(), card, &DmaConfig::new(64, 16)).unwrap())
    }

    fn now(&self) -> Instant {
        self.simulator.now()
    }

    fn sleep(&mut self, until: Instant, descriptors: &[Option<RawFd>]) {
        self.simulator.sleep(until, descriptors);
    }

    fn spin(&mut self) {
        self.simulator.spin();
    }

    fn kill(&mut self, node: u64) {
        self.simulator.kill(node);
    }

    fn post_mortem(&self) -> String {
        self.simulator.post_mortem()
    }
}

cambric_tests::conformance_tests!(crate::ethernet::Cards::new());
