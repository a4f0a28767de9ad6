//! Where a rig's devices and its time come from.

use std::os::fd::RawFd;
use std::sync::LazyLock;
use std::time::Duration;

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_hal::{Incarnation, Instant};
use cambric_hal_sim::{Conditions, Heap, Interface, Network, Profile};

use crate::{Erased, LIMITS};

/// Opens devices that can reach each other, and keeps their time. The defaults suit real devices.
pub trait Fabric {
    /// Opens a device with room for [`LIMITS`]`.peers` peers. Nodes are numbered from 0, and the
    /// conformance suite opens at most 8 in a case, each once.
    fn open(&mut self, node: u64) -> Erased;

    /// The time that polls are given.
    fn now(&self) -> Instant {
        static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
        Instant::ZERO + START.elapsed()
    }

    /// Every node is ready to sleep. Returns when a device may have work, at the latest at `until`.
    /// There is an entry in `descriptors` for each device.
    #[allow(unsafe_code)]
    fn sleep(&mut self, until: Instant, descriptors: &[Option<RawFd>]) {
        let cannot_signal = descriptors.contains(&None);
        let longest = if cannot_signal { Duration::from_micros(50) } else { Duration::MAX };
        let left = until.since(self.now()).min(longest);
        let timeout =
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut set: Vec<_> = descriptors.iter().flatten().map(watch).collect();
        // SAFETY: the set and the timeout are valid for the call.
        unsafe { libc::ppoll(set.as_mut_ptr(), set.len() as _, &timeout, std::ptr::null()) };
    }

    /// A node has more work and will be polled again at once. Virtual time must move a little.
    fn spin(&mut self) {}

    /// A node is being killed. Its device is dropped next, with no farewell from the engine.
    fn kill(&mut self, _node: u64) {}

    /// What to print when a case fails: a seed, say, or the last packets.
    fn post_mortem(&self) -> String {
        String::new()
    }
}

impl<F: FnMut(u64) -> Erased> Fabric for F {
    fn open(&mut self, node: u64) -> Erased {
        self(node)
    }
}

/// The Linux devices that `config` describes.
pub fn linux(config: cambric::Config) -> impl Fabric {
    let mut opener = cambric::Domain::with_limits(&LIMITS).expect("a domain opens");
    move |_| Erased::new(opener.open_device(&config).expect("a device opens"))
}

/// The kind of a simulated device.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    /// One that is reliable by itself.
    Reliable(Profile),
    /// A lossy one, under [`Reliable`].
    Lossy(Interface),
}

impl Link {
    /// Like TCP.
    pub const ORDERED: Self = Self::Reliable(Profile::ORDERED);
    /// Like EFA.
    pub const EFA: Self = Self::Reliable(Profile::EFA);
    /// Like UDP.
    pub const LOSSY: Self = Self::Lossy(Interface::ETHERNET);
}

/// The simulator.
#[derive(Debug)]
pub struct Simulated {
    /// The network, by which a test brings faults about.
    pub network: Network,
    link: Link,
    random: fastrand::Rng,
}

impl Simulated {
    /// A network without faults. Its seed is the variable `SEED`, or else 1.
    pub fn clean(link: Link) -> Self {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
        Self::seeded(link, seed)
    }

    /// A network with some of every fault that the link is meant to mend.
    pub fn rough(link: Link) -> Self {
        let fabric = Self::clean(link);
        fabric.network.set_conditions(Conditions::ROUGH);
        fabric
    }

    /// A network without faults, with this seed.
    pub fn seeded(link: Link, seed: u64) -> Self {
        Self { network: Network::new(seed), link, random: fastrand::Rng::with_seed(seed) }
    }
}

impl Fabric for Simulated {
    fn open(&mut self, node: u64) -> Erased {
        match self.link {
            Link::Reliable(profile) => Erased::new(self.network.reliable(node, profile)),
            Link::Lossy(interface) => {
                let incarnation = Incarnation::from_seed(self.random.u64(..));
                let mut config = ReliableConfig::new(incarnation, self.random.u128(..));
                (config.max_peers, config.send_buffers, config.receive_buffers) =
                    (LIMITS.peers, 256, 256);
                // As on the other simulated devices, a bare name gets in.
                config.admit_anyone = true;
                let link =
                    Reliable::new(Heap::leak(), self.network.lossy(node, interface), &config);
                Erased::new(link.expect("the link opens"))
            }
        }
    }

    fn now(&self) -> Instant {
        self.network.now()
    }

    fn sleep(&mut self, until: Instant, _: &[Option<RawFd>]) {
        self.network.step(until);
    }

    fn spin(&mut self) {
        self.network.advance(Duration::from_micros(1));
    }

    fn kill(&mut self, node: u64) {
        self.network.kill(node);
    }

    fn post_mortem(&self) -> String {
        let trace = self.network.trace();
        let last = trace.iter().skip(trace.len().saturating_sub(24));
        let lines: String = last.map(|record| format!("{record}\n")).collect();
        format!("{:?} on {:?}, after these packets:\n{lines}", self.link, self.network)
    }
}
