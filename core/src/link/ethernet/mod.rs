//! Makes a driver of Ethernet frames a UDP [`Datagram`] device.

mod checksum;
mod config;
mod dma;
mod emit;
mod host;
mod interface;
mod loopback;
mod neighbours;
mod parse;
mod routes;
mod runs;
mod wire;

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::Range;
use core::time::Duration;

use cambric_hal::{
    Checksum, Datagram, DatagramLimits, DatagramSink, Error, Frames, Full, Instant, MemorySource,
    Path, Run, View, Wait,
};

use self::checksum::Sum;
pub use self::config::{Drops, EthernetConfig, Ipv6Config};
pub use self::dma::{DmaConfig, DmaFrames};
use self::host::{Host, Pending};
use self::interface::{Interface, Ip, Layout, Mac, is_unicast};
use self::loopback::Loopback;
use self::neighbours::Parked;
use self::runs::Port;
use self::wire::{FRAME_HEADER, MIN_FRAME, UDP_HEADER};
use crate::features::{DROP_COUNTERS, FAST_PATHS, PING};
use crate::hint::{likely, rarely};
use crate::storage::Supply;

/// How soon to try a pending frame again when the driver was full.
const DRIVER_RETRY: Duration = Duration::from_micros(100);

/// UDP over IP on a driver of [`Frames`], the same on the wire as the Linux UDP device.
///
/// It reads and writes frames in the driver's own buffers, and hands back those that are not for
/// its port. It finds its neighbours, answers pings and hears ICMP's errors, and it neither
/// fragments nor reassembles. Put [`Reliable`](super::Reliable) on top.
pub struct Ethernet<F> {
    port: Port<F>,
    host: Host,
    loopback: Loopback,
    limits: DatagramLimits,
}

impl<F: Frames> Ethernet<F> {
    /// The most bytes that a link takes from an arena.
    pub const fn footprint(config: &EthernetConfig) -> usize {
        Host::footprint(config).saturating_add(Loopback::footprint(config))
    }

    /// Wraps a driver.
    pub fn new(
        source: &'static dyn MemorySource,
        frames: F,
        config: &EthernetConfig,
    ) -> Result<Self, Error> {
        let card = frames.card();
        let own = Interface::new(config, card.mac)?;
        let room = (FRAME_HEADER + card.mtu).saturating_sub(own.layout().packet_start());
        let mtu = room.min(config.mtu.into());
        if mtu < if own.is_ipv6() { 1280 } else { 576 } {
            return Err(Error::Invalid("the MTU is below 576, or 1,280 with IPv6"));
        } else if card.receive_depth == 0 || config.neighbours == 0 || config.loopback_depth == 0 {
            return Err(Error::Invalid("the link needs room for a frame, a neighbour and itself"));
        }
        let max_datagram = mtu - own.layout().ip_header_len() - UDP_HEADER;
        let mut limits = DatagramLimits::new(card.name, max_datagram, card.receive_depth);
        limits.checksummed = true;
        limits.is_prompt = frames.wait_descriptor().is_none();
        limits.holds = FAST_PATHS && card.gathers;
        let port = Port::new(frames, &card, &own);
        let (mut host, loopback) = Supply::build(source, |supply| {
            (Host::reserve(supply, config, own), Loopback::reserve(supply, config))
        })?;
        if config.answers_arp {
            // This corrects neighbours that knew another card at our address.
            host.plan(Pending::Neighbour(host.own.socket.ip, None));
        }
        Ok(Self { port, host, loopback, limits })
    }

    /// The driver.
    pub fn frames(&self) -> &F {
        &self.port.frames
    }

    /// The driver, to send the application's own frames through.
    pub fn frames_mut(&mut self) -> &mut F {
        &mut self.port.frames
    }

    /// The frames that it has dropped, by cause.
    pub fn drops(&self) -> Result<Drops, Error> {
        let unsupported = Error::Unsupported("this, without the `drop-counters` feature");
        DROP_COUNTERS.then_some(self.host.drops).ok_or(unsupported)
    }

    /// Supplies a neighbour's hardware address, which is then never asked for, changed or
    /// displaced. `None` leaves it to ARP again.
    pub fn set_neighbour(&mut self, ip: Ipv4Addr, mac: Option<[u8; 6]>) -> Result<(), Error> {
        self.supply(ip.into(), mac)
    }

    /// As [`set_neighbour`](Self::set_neighbour), on a link that speaks IPv6.
    pub fn set_ipv6_neighbour(&mut self, ip: Ipv6Addr, mac: Option<[u8; 6]>) -> Result<(), Error> {
        self.supply(ip.into(), mac)
    }

    fn supply(&mut self, ip: IpAddr, mac: Option<Mac>) -> Result<(), Error> {
        let Some(ip) =
            self.host.own.layout().ip_of(ip).filter(|&ip| self.host.own.is_neighbour(ip))
        else {
            return Err(Error::Invalid("the neighbour is not another host on this network"));
        };
        if !mac.is_none_or(is_unicast) {
            return Err(Error::Invalid("the neighbour's hardware address is zero or a group's"));
        }
        match self.host.neighbours.get(ip, mac.is_some()) {
            Some(neighbour) => neighbour.supply(mac),
            None if mac.is_some() => return Err(Error::Limit("neighbours")),
            None => {}
        }
        self.host.routes.clear();
        self.release(ip);
        Ok(())
    }

    #[cold]
    fn send_pending(&mut self) {
        while let Some(&pending) = self.host.pending.last() {
            let mut room = [0; emit::NEIGHBOUR_FRAME];
            let frame = match pending {
                Pending::Neighbour(ip, mac) => {
                    let len = emit::neighbour(&self.host.own, &mut room, ip, mac);
                    &room[..len]
                }
                Pending::Echo(len) if PING => &self.host.echo[..len.into()],
                _ => &[],
            };
            let fill = |room: &mut [u8]| _ = View::from(frame).copy_to(room);
            if !frame.is_empty()
                && self.port.frames.send(frame.len(), Checksum::Complete, fill).is_err()
            {
                return;
            }
            self.host.pending.pop();
            if let Pending::Release(ip) = pending {
                self.release(ip);
            }
        }
    }

    fn release(&mut self, ip: Ip) {
        if let Some(neighbour) = self.host.neighbours.get(ip, false)
            && neighbour.mac.is_some()
            && let Some(Parked { to, len, bytes }) = neighbour.parked.take()
        {
            let _ =
                self.send(&self.host.own.path_of(to), &[View::from(&bytes[..]).take(len.into())]);
        }
    }
}

/// Copies as much of `parts` as fits, end to end, and returns how much that was. They are too short
/// to be worth fetching ahead.
fn join(parts: &[View<'_>], room: &mut [u8]) -> usize {
    parts.iter().fold(0, |at, part| at + part.copy_to(&mut room[at..]))
}

impl<F: Frames> Datagram for Ethernet<F> {
    fn path(&self) -> Path {
        self.host.own.path_of(self.host.own.socket)
    }

    fn limits(&self) -> DatagramLimits {
        self.limits
    }

    fn reaches(&self, path: &Path) -> bool {
        let own = &self.host.own;
        own.layout()
            .socket_of(path)
            .is_some_and(|to| own.is_host(to.ip) && own.next_hop(to.ip).is_some())
    }

    /// A datagram with nowhere to go is as good as lost, and holds up no other peer.
    #[inline(never)]
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        let (host, most) = (&mut self.host, self.limits.max_datagram);
        let layout = host.own.layout();
        let Some(socket) = layout.socket_of(to) else { return Ok(()) };
        let Some(spare) = parts.iter().try_fold(most, |left, part| left.checked_sub(part.len()))
        else {
            host.count(|drops| &mut drops.too_long);
            return Ok(());
        };
        let (len, resolved) = (most - spare, &mut None);
        let template = match host.routes.get(layout, to, host.now) {
            Some(template) => template,
            None if socket == host.own.socket => return self.loopback.push(parts, len),
            None => {
                *resolved = host.resolve(socket, parts, len);
                let Some(template) = resolved else { return Ok(()) };
                template
            }
        };
        let frame_len = layout.datagram_start() + len;
        // A card that sums to the end of the frame would take in the padding.
        let checksum = if frame_len < MIN_FRAME { Checksum::Complete } else { self.port.checksum };
        self.port.frames.send(frame_len.max(MIN_FRAME), checksum, |frame| {
            let (udp, rest) = template.datagram(layout, frame, len);
            let (datagram, padding) = rest.split_at_mut(len);
            join(parts, datagram);
            if checksum == Checksum::Complete {
                padding.fill(0);
                udp.finish(Sum::ZERO.add(datagram));
            }
        })
    }

    #[inline]
    #[allow(unsafe_code)]
    unsafe fn send_run<const N: usize>(
        &mut self,
        to: &Path,
        run: &mut impl Run<N>,
    ) -> Result<(), Full> {
        let Self { port, host: Host { own, routes, now, .. }, limits, .. } = self;
        // The header spares the frame padding, and keeps the payload's words aligned for their sum.
        let suits = FAST_PATHS
            && Layout::PLAIN.datagram_start() + N >= MIN_FRAME
            && N.is_multiple_of(2)
            && N + run.payload().len() <= limits.max_datagram;
        // SAFETY: the caller makes the same promise.
        unsafe {
            if likely(suits && port.is_plain) && likely(!run.may_hold()) {
                if let Some(template) = routes.get(Layout::PLAIN, to, *now) {
                    return match port.segments(run) {
                        Some(count) => port.send_segmented(template, run, count),
                        None => port.send_each::<N, true>((template, Layout::PLAIN), run),
                    };
                }
            } else if let Some(template) = routes.get(own.layout(), to, *now).filter(|_| suits) {
                return port.send_each::<N, false>((template, own.layout()), run);
            }
        }
        self.send(rarely(to), &[run.header()[..].into(), run.payload()]).map(|()| _ = run.advance())
    }

    fn held(&mut self) -> Range<u64> {
        let Port { frames, gathered, .. } = &mut self.port;
        match FAST_PATHS && self.limits.holds {
            true => gathered.saturating_sub(frames.gathering() as u64)..*gathered,
            false => 0..0,
        }
    }

    #[inline]
    fn flush(&mut self) {
        if !self.host.pending.is_empty() {
            self.send_pending();
        }
        self.port.frames.flush();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        self.host.now = now;
        self.port.frames.flush();
        if !self.loopback.is_empty() {
            let own = self.path();
            self.loopback.drain(|datagram| sink.datagram(&own, datagram));
        }
        self.port.frames.receive_burst(budget, |burst| self.host.take_burst(burst, sink));
        if !self.host.pending.is_empty() {
            self.flush();
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        match self.port.frames.prepare_wait() {
            _ if !self.loopback.is_empty() => Wait::Ready,
            wait if self.host.pending.is_empty() => wait,
            wait => wait.min(Wait::Until(self.host.now + DRIVER_RETRY)),
        }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.port.frames.wait_descriptor()
    }
}
