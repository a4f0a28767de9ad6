//! What the reliable link runs on: datagrams as they are, or in Ethernet frames.

use std::net::{Ipv4Addr, SocketAddrV4};

use cambric_core::link::{DmaConfig, DmaFrames, Ethernet, EthernetConfig};
use cambric_hal::{
    Datagram, DatagramLimits, DatagramSink, Full, Instant, MemorySource, Path, Run, View, Wait,
};
use cambric_hal_sim::{DmaNic, Interface, Lossy, Network, Switch};
use fastrand::Rng;

use crate::plan::Dice;

/// A node's IP address is this plus its number.
pub(crate) const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

pub(crate) enum Medium {
    Bare(Lossy),
    Framed(Box<Ethernet<DmaFrames<DmaNic>>>),
}

fn interface(rng: &mut Rng, shortest: usize) -> Interface {
    Interface {
        max_datagram: rng.pick(&[shortest, 1472, 1472, 9000]),
        send_depth: rng.pick(&[2, 256]),
        receive_depth: rng.pick(&[8, 1024]),
        checksummed: rng.bool(),
        ..Interface::ETHERNET
    }
}

impl Medium {
    pub(crate) fn bare(network: &Network, node: u64, rng: &mut Rng) -> Self {
        let [runs, unread] = [(); 2].map(|()| rng.pick(&[0.0, 0.5, 1.0]));
        Self::Bare(network.lossy(node, Interface { runs, unread, ..interface(rng, 512) }))
    }

    pub(crate) fn framed(
        switch: &Switch,
        node: u32,
        heap: &'static dyn MemorySource,
        rng: &mut Rng,
    ) -> Self {
        // A broadcast takes a place in the simulated card's queue for each other node.
        let card = switch.dma_nic(node, Interface { send_depth: 256, ..interface(rng, 548) });
        let buffers = rng.pick(&[DmaConfig::SMALL, DmaConfig::new(8, 16)]);
        let address = SocketAddrV4::new(Ipv4Addr::from_bits(FIRST_IP.to_bits() + node), 7000);
        let config = rng.pick(&[EthernetConfig::new, EthernetConfig::small])(address, 24);
        let frames = DmaFrames::new(heap, card, &buffers).unwrap();
        Self::Framed(Ethernet::new(heap, frames, &config).unwrap().into())
    }
}

macro_rules! medium {
    ($medium:expr, $($call:tt)*) => {
        match $medium {
            Medium::Bare(medium) => medium.$($call)*,
            Medium::Framed(medium) => medium.$($call)*,
        }
    };
}

impl Datagram for Medium {
    fn path(&self) -> Path {
        medium!(self, path())
    }

    fn limits(&self) -> DatagramLimits {
        medium!(self, limits())
    }

    fn reaches(&self, path: &Path) -> bool {
        medium!(self, reaches(path))
    }

    #[inline(never)]
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        medium!(self, send(to, parts))
    }

    #[allow(unsafe_code)]
    unsafe fn send_run<const N: usize>(
        &mut self,
        to: &Path,
        run: &mut impl Run<N>,
    ) -> Result<(), Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe { medium!(self, send_run(to, run)) }
    }

    #[inline(never)]
    fn flush(&mut self) {
        medium!(self, flush())
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        medium!(self, poll(now, budget, sink))
    }

    fn prepare_wait(&mut self) -> Wait {
        medium!(self, prepare_wait())
    }
}
