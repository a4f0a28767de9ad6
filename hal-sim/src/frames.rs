//! Ethernet cards, and the switch between them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cambric_hal::{
    Card, Checksum, Datagram, DatagramSink, Frames, Full, Instant, Owner, Path, Wait,
};

use crate::{DmaNic, Interface, Lossy, Network};

/// What Ethernet, IPv4 and UDP add to a datagram.
const HEADERS: usize = 42;
const FRAME_HEADER: usize = 14;
const UDP_START: usize = 34;
const UDP_CHECKSUM: usize = 40;

/// Joins Ethernet cards on a [`Network`], whose conditions and faults apply to their frames.
#[derive(Clone, Debug)]
pub struct Switch {
    network: Network,
    nodes: Arc<Mutex<BTreeSet<u32>>>,
}

impl Switch {
    /// A switch with no cards.
    pub fn new(network: &Network) -> Self {
        Self { network: network.clone(), nodes: Arc::default() }
    }

    /// The hardware address of a node's card.
    pub const fn mac(node: u32) -> [u8; 6] {
        let [a, b, c, d] = node.to_be_bytes();
        [2, 0, a, b, c, d]
    }

    fn nodes(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts or restarts a card on a node. The interface's `max_datagram` counts UDP's payload.
    /// If it is `checksummed`, the card finishes and verifies UDP checksums.
    pub fn nic(&self, node: u32, mut interface: Interface) -> Nic {
        self.nodes().insert(node);
        let mut card = Card::new(Self::mac(node), interface.receive_depth);
        interface.max_datagram += HEADERS;
        card.mtu = interface.max_datagram - FRAME_HEADER;
        card.finishes_checksums = interface.checksummed;
        let cable = self.network.lossy(node.into(), interface);
        Nic { switch: self.clone(), node, card, cable }
    }

    /// As [`nic`](Self::nic), for a card with descriptor rings behind caches that are not coherent.
    pub fn dma_nic(&self, node: u32, interface: Interface) -> DmaNic {
        DmaNic::new(self.nic(node, interface))
    }
}

/// A simulated driver of [`Frames`], made by [`Switch::nic`]. It drops the application's frames.
#[derive(Debug)]
pub struct Nic {
    switch: Switch,
    node: u32,
    card: Card,
    cable: Lossy,
}

fn finish_checksum(frame: &mut [u8]) {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let sum: u64 = frame[UDP_START..].chunks(2).map(word).sum();
    let checksum = !((sum % 0xffff) as u16);
    frame[UDP_CHECKSUM..][..2].copy_from_slice(&checksum.to_be_bytes());
}

/// Takes frames off a cable. Ethernet itself reports no errors.
struct Arrivals<F>(F);

impl<F: FnMut(&[u8])> DatagramSink for Arrivals<F> {
    fn datagram(&mut self, _: &Path, frame: &[u8]) {
        self.0(frame);
    }

    fn unreachable(&mut self, _: &Path) {}

    fn too_big(&mut self, _: &Path, _: usize) {}
}

impl Frames for Nic {
    fn card(&self) -> Card {
        self.card
    }

    fn send(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        assert!(len >= 60, "sent a frame of {len} bytes");
        // A driver's buffer holds whatever it held before.
        let mut frame = vec![0xdb; len];
        fill(&mut frame);
        if checksum == Checksum::Partial {
            assert!(self.card.finishes_checksums, "left a checksum to a card with no offload");
            finish_checksum(&mut frame);
        }
        let is_for = |&node: &u32| frame[0] & 1 == 1 || frame[..6] == Switch::mac(node);
        let nodes = self.switch.nodes().clone();
        let receivers = nodes.into_iter().filter(is_for).filter(|&node| node != self.node);
        self.cable.send_to_each(receivers.map(u64::from), &frame)
    }

    fn flush(&mut self) {
        self.cable.flush();
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        let is_verified = self.card.finishes_checksums;
        let mut arrivals = Arrivals(|frame: &[u8]| _ = take(frame, is_verified));
        self.cable.poll(Instant::ZERO, budget, &mut arrivals);
    }

    fn prepare_wait(&mut self) -> Wait {
        self.cable.prepare_wait()
    }
}
