//! Makes a driver of Ethernet frames a UDP [`Datagram`] device.

mod config;
mod dma;
mod loopback;
mod neighbours;
#[cfg(test)]
mod tests;
mod wire;

use core::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use core::time::Duration;

use cambric_hal::{
    Checksum, Datagram, DatagramLimits, DatagramSink, Error, Frames, Full, Instant, MemorySource,
    Owner, Path, View, Wait,
};

pub use self::config::EthernetConfig;
pub use self::dma::{DmaConfig, DmaFrames};
use self::loopback::Loopback;
use self::neighbours::{Neighbours, Parked};
use self::wire::{Mac, Parsed, Station};
use crate::storage::Supply;

/// How soon to try a chore again when the driver was full.
const DRIVER_RETRY: Duration = Duration::from_micros(100);

/// UDP over IPv4 on a driver of [`Frames`], the same on the wire as the Linux UDP device.
///
/// It reads and writes frames in the driver's own buffers, and hands back those that are not for
/// its port. It finds neighbours by ARP and hears ICMP's errors, and it neither fragments nor
/// reassembles. Put [`Reliable`](super::Reliable) on top.
pub struct Ethernet<F> {
    frames: F,
    host: Host,
    loopback: Loopback,
    limits: DatagramLimits,
    checksum: Checksum,
}

/// The state that a received frame may change, while the driver is busy lending it.
struct Host {
    config: EthernetConfig,
    own: Station,
    neighbours: Neighbours,
    /// One that finds no room is as good as a lost frame.
    chores: heapless::Deque<Chore, 8>,
    now: Instant,
}

/// A frame to send at the next flush.
#[derive(Clone, Copy)]
enum Chore {
    /// An ARP reply or, without a hardware address, a request.
    Arp(Ipv4Addr, Option<Mac>),
    /// The datagram that waited for this neighbour.
    Release(Ipv4Addr),
}

impl<F: Frames> Ethernet<F> {
    /// The most bytes that a link takes from an arena.
    pub const fn footprint(config: &EthernetConfig) -> usize {
        Neighbours::footprint(config.neighbours).saturating_add(Loopback::footprint(config))
    }

    /// Wraps a driver.
    pub fn new(
        source: &'static dyn MemorySource,
        frames: F,
        config: &EthernetConfig,
    ) -> Result<Self, Error> {
        config.check()?;
        let card = frames.card();
        if !is_unicast(card.mac) {
            return Err(Error::Invalid("the card's hardware address is zero or a group's"));
        } else if card.mtu < EthernetConfig::MIN_MTU || card.receive_depth == 0 {
            return Err(Error::Invalid("the card cannot receive a packet of 576 bytes"));
        }
        let max_datagram = card.mtu.min(config.mtu.into()) - wire::PACKET_HEADERS;
        let mut limits = DatagramLimits::new("ethernet", max_datagram, card.receive_depth);
        limits.checksummed = true;
        let (neighbours, loopback) = Supply::build(source, |supply| {
            (Neighbours::reserve(supply, config.neighbours), Loopback::reserve(supply, config))
        })?;
        let mut host = Host {
            config: *config,
            own: Station { mac: card.mac, address: config.address },
            neighbours,
            chores: heapless::Deque::new(),
            now: Instant::ZERO,
        };
        if config.answers_arp {
            // Asking for our own address corrects neighbours that knew another card at it.
            host.plan(Chore::Arp(*config.address.ip(), None));
        }
        let checksum = if card.finishes_checksums { Checksum::Partial } else { Checksum::Complete };
        Ok(Self { frames, host, loopback, limits, checksum })
    }

    /// The driver.
    pub fn frames(&self) -> &F {
        &self.frames
    }

    /// The driver, to send the application's own frames through.
    pub fn frames_mut(&mut self) -> &mut F {
        &mut self.frames
    }

    /// Supplies a neighbour's hardware address, which is then never asked for, changed or
    /// displaced. `None` leaves it to ARP again.
    pub fn set_neighbour(&mut self, ip: Ipv4Addr, mac: Option<[u8; 6]>) -> Result<(), Error> {
        if !self.host.is_neighbour(ip) {
            return Err(Error::Invalid("the neighbour is not another host on this network"));
        } else if !mac.is_none_or(is_unicast) {
            return Err(Error::Invalid("the neighbour's hardware address is zero or a group's"));
        }
        match self.host.neighbours.get(ip, mac.is_some()) {
            Some(neighbour) => neighbour.supply(mac),
            None if mac.is_some() => return Err(Error::Limit("neighbours")),
            None => {}
        }
        self.host.plan(Chore::Release(ip));
        Ok(())
    }

    #[inline]
    fn send_to(&mut self, to: &Station, parts: &[View<'_>], len: usize) -> Result<(), Full> {
        let frame_len = wire::HEADERS + len;
        // A card that sums to the end of the frame would take in the padding.
        let checksum = if frame_len < wire::MIN_FRAME { Checksum::Complete } else { self.checksum };
        self.frames.send(frame_len.max(wire::MIN_FRAME), checksum, |frame| {
            gather(parts, &mut frame[wire::HEADERS..]);
            wire::seal(frame, len, &self.host.own, to, checksum);
        })
    }

    #[cold]
    fn do_chores(&mut self) {
        while let Some(&chore) = self.host.chores.front() {
            match chore {
                Chore::Release(ip) => self.release(ip),
                Chore::Arp(ip, mac) => {
                    let fill = |frame: &mut [u8]| wire::emit_arp(frame, &self.host.own, ip, mac);
                    if self.frames.send(wire::MIN_FRAME, Checksum::Complete, fill).is_err() {
                        return;
                    }
                }
            }
            self.host.chores.pop_front();
        }
    }

    fn release(&mut self, ip: Ipv4Addr) {
        if let Some(neighbour) = self.host.neighbours.get(ip, false)
            && let Some(mac) = neighbour.mac
            && let Some(Parked { to, len, bytes }) = neighbour.parked.take()
        {
            let datagram = View::from(&bytes[..]).take(len.into());
            let _ = self.send_to(&Station { mac, address: to }, &[datagram], len.into());
        }
    }
}

impl Host {
    fn plan(&mut self, chore: Chore) -> bool {
        self.chores.push_back(chore).is_ok()
    }

    #[inline]
    fn is_neighbour(&self, ip: Ipv4Addr) -> bool {
        self.config.is_on_link(ip) && self.config.is_host(ip) && ip != *self.own.address.ip()
    }

    /// The hardware address for a datagram. Until that is known, a short one is kept.
    #[inline]
    fn resolve(&mut self, to: SocketAddrV4, parts: &[View<'_>], len: usize) -> Option<Mac> {
        if to.ip() == self.own.address.ip() {
            return Some(self.own.mac);
        }
        let hop = self.config.next_hop(*to.ip())?;
        let neighbour = self.neighbours.get(hop, true)?;
        if neighbour.should_ask(self.now) && self.chores.push_back(Chore::Arp(hop, None)).is_ok() {
            neighbour.asked(self.now);
        }
        if neighbour.mac.is_none() {
            let mut parked = Parked { to, len: len as u8, bytes: [0; _] };
            if gather(parts, &mut parked.bytes) == len {
                neighbour.parked = Some(parked);
            }
        }
        neighbour.mac
    }

    #[inline]
    fn learn(&mut self, ip: Ipv4Addr, mac: Mac, may_add: bool) {
        if self.is_neighbour(ip)
            && is_unicast(mac)
            && let Some(neighbour) = self.neighbours.get(ip, may_add)
        {
            neighbour.heard(mac, self.now);
            if neighbour.parked.is_some() {
                self.plan(Chore::Release(ip));
            }
        }
    }

    #[inline]
    fn take(&mut self, frame: &[u8], is_verified: bool, sink: &mut impl DatagramSink) -> Owner {
        match wire::parse(frame, &self.own, is_verified) {
            Some(Parsed::Datagram(from, datagram)) => {
                // A link on a queue that never gets ARP's replies can still answer.
                self.learn(*from.address.ip(), from.mac, true);
                sink.datagram(&Path::Ip(from.address.into()), datagram);
            }
            Some(Parsed::Unreachable(to)) => sink.unreachable(&Path::Ip(to.into())),
            Some(Parsed::TooBig(to, mtu)) => {
                sink.too_big(&Path::Ip(to.into()), mtu.saturating_sub(wire::PACKET_HEADERS));
            }
            Some(Parsed::Damaged) => {}
            Some(Parsed::Arp { ip, mac, is_to_us, is_request }) => {
                self.learn(ip, mac, is_to_us);
                let is_stranger = is_unicast(mac) && mac != self.own.mac;
                if is_to_us && is_request && is_stranger && self.config.answers_arp {
                    self.plan(Chore::Arp(ip, Some(mac)));
                }
                return Owner::Application;
            }
            None => return Owner::Application,
        }
        Owner::Endpoint
    }
}

#[inline]
fn is_unicast(mac: Mac) -> bool {
    mac[0] & 1 == 0 && mac != [0; 6]
}

/// Copies as much of `parts` as fits, and returns how much that was.
#[inline]
fn gather(parts: &[View<'_>], target: &mut [u8]) -> usize {
    parts.iter().fold(0, |at, part| at + part.copy_to(&mut target[at..]))
}

impl<F: Frames> Datagram for Ethernet<F> {
    fn path(&self) -> Path {
        Path::Ip(self.host.own.address.into())
    }

    fn limits(&self) -> DatagramLimits {
        self.limits
    }

    fn reaches(&self, path: &Path) -> bool {
        let (config, Path::Ip(SocketAddr::V4(to))) = (&self.host.config, path) else {
            return false;
        };
        config.is_host(*to.ip()) && config.next_hop(*to.ip()).is_some()
    }

    /// A datagram with nowhere to go is as good as lost, and holds up no other peer.
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        let len = parts.iter().map(|part| part.len()).sum();
        match *to {
            _ if len > self.limits.max_datagram => Ok(()),
            Path::Ip(SocketAddr::V4(address)) if address == self.host.own.address => {
                self.loopback.push(parts, len)
            }
            Path::Ip(SocketAddr::V4(address)) => match self.host.resolve(address, parts, len) {
                Some(mac) => self.send_to(&Station { mac, address }, parts, len),
                None => Ok(()),
            },
            _ => Ok(()),
        }
    }

    #[inline]
    fn flush(&mut self) {
        if !self.host.chores.is_empty() {
            self.do_chores();
        }
        self.frames.flush();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        self.host.now = now;
        self.flush();
        if !self.loopback.is_empty() {
            let own = self.path();
            self.loopback.drain(|datagram| sink.datagram(&own, datagram));
        }
        self.frames.receive(budget, |frame, is_verified| self.host.take(frame, is_verified, sink));
        if !self.host.chores.is_empty() {
            self.flush();
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        match self.frames.prepare_wait() {
            _ if !self.loopback.is_empty() => Wait::Ready,
            wait if self.host.chores.is_empty() => wait,
            wait => wait.min(Wait::Until(self.host.now + DRIVER_RETRY)),
        }
    }
}
