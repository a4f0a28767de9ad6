//! A domain on an Ethernet card, in one block of the caller's memory.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::net::SocketAddrV4;

use cambric_hal::{Error, Frames, Incarnation, Keyed, MemorySource};

use super::{Domain, ReadyEndpoint};
use crate::handles::Endpoint;
use crate::limits::Limits;
use crate::link::{Ethernet, EthernetConfig, Reliable, ReliableConfig};
use crate::storage::Arena;

/// A domain whose endpoints are on Ethernet drivers.
pub type BareDomain<F> = Domain<Reliable<Ethernet<F>>>;

/// All the settings of a domain that has one endpoint on an Ethernet driver, and no heap.
///
/// ```
/// # use core::mem::MaybeUninit;
/// # use core::net::{Ipv4Addr, SocketAddrV4};
/// # use cambric_core::BareConfig;
/// # use cambric_hal_sim::{Interface, Network, Nic, Switch};
/// # let driver = Switch::new(&Network::new(1)).nic(1, Interface::ETHERNET);
/// # let seed = 0x5eed;
/// const CONFIG: BareConfig =
///     BareConfig::small(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 7000), 24);
/// const SIZE: usize = CONFIG.footprint::<Nic>();
///
/// let block = Box::leak(Box::new([MaybeUninit::uninit(); SIZE])); // Or a static.
/// let (domain, own) = CONFIG.open(block, driver, seed)?;
/// # Ok::<(), cambric_core::Error>(())
/// ```
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct BareConfig {
    /// The domain's limits.
    pub limits: Limits,
    /// The reliable link's buffers, and whom it admits: peers that know only `IP:PORT` need its
    /// `key` or `admit_anyone`. Its incarnation, seed and number of peers are set on opening.
    pub link: ReliableConfig,
    /// The address and the network.
    pub ethernet: EthernetConfig,
}

impl BareConfig {
    /// For a microcontroller with four peers.
    pub const fn small(address: SocketAddrV4, prefix_len: u8) -> Self {
        let mut link = ReliableConfig::small(Incarnation::from_seed(0), 0);
        (link.send_buffers, link.receive_buffers) = (4, 4);
        let limits = Limits {
            sends: 4,
            receives: 4,
            pieces: 1,
            responses: 2,
            accesses_per_peer: 1,
            unexpected_messages: 4,
            ..Limits::SMALL
        };
        Self { limits, link, ethernet: EthernetConfig::small(address, prefix_len) }
    }

    /// For one core of a server, with 256 peers.
    pub const fn large(address: SocketAddrV4, prefix_len: u8) -> Self {
        let mut link = ReliableConfig::new(Incarnation::from_seed(0), 0);
        (link.window, link.send_buffers, link.receive_buffers) = (1 << 20, 512, 512);
        let limits = Limits {
            addresses: 1024,
            peers: 256,
            sends: 1024,
            receives: 1024,
            pieces: 256,
            responses: 256,
            accesses_per_peer: 16,
            unexpected_messages: 16_384,
            unexpected_bytes: 8 << 20,
            eager_bytes: Limits::DEFAULT.eager_bytes,
            inject_bytes: Limits::DEFAULT.inject_bytes,
            injects: 256,
            scratch_bytes: 256 << 10,
            regions: 256,
            events: 512,
            queues: 16,
            ..Limits::SMALL
        };
        Self { limits, link, ethernet: EthernetConfig::new(address, prefix_len) }
    }

    const fn link(&self) -> ReliableConfig {
        let mut link = self.link;
        link.max_peers = self.limits.peers;
        link
    }

    /// The size of the block that [`open`](Self::open) needs, however it is aligned.
    pub const fn footprint<F: Frames>(&self) -> usize {
        (room_for::<Arena>() + room_for::<BareDomain<F>>())
            .saturating_add(BareDomain::<F>::footprint(&self.limits))
            .saturating_add(Reliable::<Ethernet<F>>::footprint(&self.link()))
            .saturating_add(Ethernet::<F>::footprint(&self.ethernet))
    }

    /// Makes a domain in `block`, and opens its endpoint on `frames`. A block that is too small is
    /// refused as [`NoMemory`](Error::NoMemory), with the size required.
    ///
    /// `seed` must differ on every boot, or peers cannot tell that this is a restart, and the
    /// address's secret is only as hard to guess as it is. The domain is never dropped:
    /// [`close_endpoint`](Domain::close_endpoint) stops the driver.
    pub fn open<F: Frames>(
        &self,
        block: &'static mut [MaybeUninit<u8>],
        frames: F,
        seed: u128,
    ) -> Result<(&'static mut BareDomain<F>, ReadyEndpoint), Error> {
        if block.len() < self.footprint::<F>() {
            return Err(Error::NoMemory { needed: self.footprint::<F>() });
        }
        let (arena, rest) = carve(block);
        let (place, rest) = carve(rest);
        let arena: &'static Arena = arena.write(Arena::empty());
        arena.provide(rest)?;
        // Each step is out of line, so that its copies are off the stack again before the next.
        let domain = self.domain(place, arena, seed)?;
        let own = self.endpoint(domain, arena, frames, seed)?;
        Ok((domain, own))
    }

    #[inline(never)]
    fn domain<F: Frames>(
        &self,
        place: &'static mut MaybeUninit<BareDomain<F>>,
        source: &'static dyn MemorySource,
        seed: u128,
    ) -> Result<&'static mut BareDomain<F>, Error> {
        Domain::new(source, &self.limits, seed).map(|domain| place.write(domain))
    }

    #[inline(never)]
    fn endpoint<F: Frames>(
        &self,
        domain: &mut BareDomain<F>,
        source: &'static dyn MemorySource,
        frames: F,
        seed: u128,
    ) -> Result<ReadyEndpoint, Error> {
        domain.open_ready(self.device(source, frames, seed)?)
    }

    #[inline(never)]
    fn device<F: Frames>(
        &self,
        source: &'static dyn MemorySource,
        frames: F,
        seed: u128,
    ) -> Result<Reliable<Ethernet<F>>, Error> {
        // The incarnation is public, and must say nothing of the seed.
        let secret = Keyed::new(seed);
        let mut link = self.link();
        link.incarnation = Incarnation::from_seed(secret.hash(b"incarnation"));
        link.seed = secret.derive(b'l');
        Reliable::new(source, Ethernet::new(source, frames, &self.ethernet)?, &link)
    }
}

const fn room_for<T>() -> usize {
    size_of::<T>() + align_of::<T>()
}

/// Takes an aligned place for a `T` from the front of a block that has [room](room_for) for one.
fn carve<T>(block: &mut [MaybeUninit<u8>]) -> (&mut MaybeUninit<T>, &mut [MaybeUninit<u8>]) {
    let (front, rest) = block.split_at_mut(room_for::<T>());
    // SAFETY: any bytes are a valid `MaybeUninit`, and the other way round.
    let (_, places, _) = unsafe { front.align_to_mut() };
    (&mut places[0], rest)
}

impl<F: Frames> BareDomain<F> {
    /// An endpoint's Ethernet link, to supply neighbours or to reach the driver.
    pub fn ethernet(&mut self, endpoint: Endpoint) -> Result<&mut Ethernet<F>, Error> {
        // Only the reliable link holds the engine's buffers, and that stays in place.
        Ok(self.parts(endpoint)?.1.datagram_mut())
    }
}
