//! What an Ethernet link knows of its network: the state that a received frame may change while
//! the driver is busy lending it.

use cambric_hal::{DatagramSink, Frame, Instant, Owner, View};

use super::config::{Drops, EthernetConfig};
use super::emit::{self, Template};
use super::interface::{Interface, Ip, Mac, Socket, is_unicast};
use super::join;
use super::neighbours::{Neighbours, Parked};
use super::parse::{self, Arrival, Flaw, Parsed};
use super::routes::{Route, Routes};
use super::wire::{FRAME_HEADER, MIN_FRAME, TAG_LEN, UDP_HEADER, protocol};
use crate::features::{DROP_COUNTERS, FAST_PATHS, PING};
use crate::hint::likely;
use crate::storage::{Supply, Table};

/// A frame to send at the next flush.
#[derive(Clone, Copy)]
pub(super) enum Pending {
    /// An answer to a neighbour or, without a hardware address, a request.
    Neighbour(Ip, Option<Mac>),
    /// The datagram that waited for this neighbour.
    Release(Ip),
    /// The first bytes of [`Host::echo`].
    Echo(u16),
}

pub(super) struct Host {
    pub(super) own: Interface,
    pub(super) neighbours: Neighbours,
    pub(super) routes: Routes,
    /// One that finds no room is as good as a lost frame.
    pub(super) pending: heapless::Vec<Pending, 8>,
    /// The answer to one ping.
    pub(super) echo: Table<u8>,
    pub(super) drops: Drops,
    pub(super) now: Instant,
}

const fn echo_len(config: &EthernetConfig) -> usize {
    if PING { FRAME_HEADER + TAG_LEN + config.mtu as usize } else { 0 }
}

impl Host {
    pub(super) const fn footprint(config: &EthernetConfig) -> usize {
        let fixed = Routes::footprint(config) + Table::<u8>::footprint(echo_len(config));
        Neighbours::footprint(config.neighbours).saturating_add(fixed)
    }

    pub(super) fn reserve(supply: &mut Supply, config: &EthernetConfig, own: Interface) -> Self {
        Self {
            own,
            neighbours: Neighbours::reserve(supply, config.neighbours),
            routes: Routes::reserve(supply, config),
            pending: heapless::Vec::new(),
            echo: Table::reserve(supply, echo_len(config)),
            drops: Drops::default(),
            now: Instant::ZERO,
        }
    }

    #[inline]
    pub(super) fn count(&mut self, counter: impl FnOnce(&mut Drops) -> &mut u64) {
        if DROP_COUNTERS {
            *counter(&mut self.drops) += 1;
        }
    }

    pub(super) fn plan(&mut self, pending: Pending) {
        if self.pending.push(pending).is_err() {
            self.count(|drops| &mut drops.no_room);
        }
    }

    /// Makes the route to `to`. If it cannot, a short datagram is kept.
    #[cold]
    pub(super) fn resolve(
        &mut self,
        to: Socket,
        parts: &[View<'_>],
        len: usize,
    ) -> Option<Template> {
        let (mac, expiry) = match to.ip == self.own.socket.ip {
            true => (self.own.mac, Instant::NEVER),
            false => self.ask(to, parts, len)?,
        };
        let template = Template::new(&self.own, mac, to, protocol::UDP);
        if let Some(route) = self.routes.entry(to) {
            *route = Route { to, expiry, template };
        }
        Some(template)
    }

    /// The hardware address for a datagram, and until when that is not to be asked for.
    fn ask(&mut self, to: Socket, parts: &[View<'_>], len: usize) -> Option<(Mac, Instant)> {
        let hop = self.own.next_hop(to.ip);
        let mut is_dropped = true;
        if let Some(hop) = hop
            && let Some(neighbour) = self.neighbours.get(hop, true)
        {
            if self.now >= neighbour.ask_at
                && self.pending.push(Pending::Neighbour(hop, None)).is_ok()
            {
                neighbour.asked(self.now);
            }
            if let Some(mac) = neighbour.mac {
                return Some((mac, neighbour.ask_at));
            }
            self.routes.listen();
            let mut parked = Parked { to, len: len as u8, bytes: [0; _] };
            is_dropped =
                join(parts, &mut parked.bytes) != len || neighbour.parked.replace(parked).is_some();
        }
        if is_dropped {
            self.count(|drops| &mut drops.no_neighbour);
        }
        None
    }

    #[cold]
    fn learn(&mut self, ip: Ip, mac: Mac, may_add: bool) {
        if self.own.is_neighbour(ip)
            && is_unicast(mac)
            && let Some(neighbour) = self.neighbours.get(ip, may_add)
        {
            let (old, has_parked) = (neighbour.mac, neighbour.parked.is_some());
            neighbour.heard(mac, self.now);
            if old.is_some() && old != neighbour.mac {
                self.routes.clear();
            }
            if has_parked {
                self.plan(Pending::Release(ip));
            }
        }
    }

    #[inline]
    pub(super) fn take_burst(&mut self, mut burst: &mut [Frame<'_>], sink: &mut impl DatagramSink) {
        while let [frame, rest @ ..] = burst {
            let taken = match plain(&self.own, frame) {
                Some(Arrival { from, source, bytes, .. }) => {
                    self.hear(from, *source);
                    sink.burst(&from.path(false), bytes, Datagrams { own: &self.own, frames: rest })
                }
                None => self.take_any(frame, rest, sink),
            };
            if likely(taken >= rest.len()) {
                return;
            }
            burst = &mut rest[taken..];
        }
    }

    /// Takes any frame, and returns how many of the `rest` went with it.
    #[cfg_attr(feature = "fast-paths", cold, inline(never))]
    fn take_any<'a>(
        &mut self,
        frame: &mut Frame<'a>,
        rest: &[Frame<'a>],
        sink: &mut impl DatagramSink,
    ) -> usize {
        let parsed = parse::any_datagram(frame.bytes, &self.own, frame.is_verified);
        let other = |flaw| frame.owner = self.take_other(frame.bytes, flaw, sink);
        let Ok(Arrival { from, source, bytes, is_marked }) = parsed.map_err(other) else {
            return 0;
        };
        self.hear(from, *source);
        if is_marked {
            sink.marked(bytes);
        }
        if !FAST_PATHS {
            sink.datagram(&self.own.path_of(from), bytes);
            return 0;
        }
        sink.burst(&self.own.path_of(from), bytes, Datagrams { own: &self.own, frames: rest })
    }

    /// Learns of a datagram's sender, so that a link on a queue that never gets its neighbours'
    /// replies can still answer.
    #[inline]
    fn hear(&mut self, from: Socket, source: [u8; 8]) {
        if !likely(!self.routes.is_news(from.ip, source, self.now))
            && let Some(&mac) = source.first_chunk()
        {
            self.learn(from.ip, mac, true);
        }
    }

    #[cold]
    fn take_other(&mut self, frame: &[u8], flaw: Flaw, sink: &mut impl DatagramSink) -> Owner {
        match flaw {
            Flaw::NotOurs => return self.overhear(frame, sink),
            Flaw::BadChecksum => self.count(|drops| &mut drops.bad_checksum),
            Flaw::Truncated => self.count(|drops| &mut drops.truncated),
        }
        sink.damaged();
        Owner::Endpoint
    }

    fn overhear(&mut self, frame: &[u8], sink: &mut impl DatagramSink) -> Owner {
        match parse::other(frame, &self.own) {
            Some(Parsed::Unreachable(to)) => sink.unreachable(&self.own.path_of(to)),
            Some(Parsed::TooBig { to, mtu }) => {
                let headers = self.own.layout().ip_header_len() + UDP_HEADER;
                sink.too_big(&self.own.path_of(to), mtu.saturating_sub(headers));
            }
            Some(Parsed::Ping { ip, mac, message }) => self.answer_ping((ip, mac), message),
            Some(Parsed::Neighbour { ip, mac, is_to_us, is_request }) => {
                self.learn(ip, mac, is_to_us);
                let is_stranger = is_unicast(mac) && mac != self.own.mac;
                if is_to_us && is_request && is_stranger && self.own.answers {
                    self.plan(Pending::Neighbour(ip, Some(mac)));
                }
                return Owner::Application;
            }
            None => {
                self.count(|drops| &mut drops.not_ours);
                return Owner::Application;
            }
        }
        Owner::Endpoint
    }

    fn answer_ping(&mut self, from: (Ip, Mac), request: &[u8]) {
        let len = MIN_FRAME.max(self.own.layout().body_start() + request.len());
        if !PING || !is_unicast(from.1) || !self.own.is_host(from.0) {
            // An answer would go to many.
        } else if self.pending.iter().any(|it| matches!(it, Pending::Echo(_))) {
            self.count(|drops| &mut drops.no_room);
        } else if self.echo.reach(len - 1).is_none() || len > u16::MAX.into() {
            self.count(|drops| &mut drops.too_long);
        } else {
            emit::echo_reply(&self.own, &mut self.echo[..len], from, request);
            self.plan(Pending::Echo(len as u16));
        }
    }
}

/// The datagram in an unmarked frame of the plain layout.
#[cfg_attr(feature = "fast-paths", inline(always))]
fn plain<'a>(own: &Interface, frame: &Frame<'a>) -> Option<Arrival<'a>> {
    likely(FAST_PATHS && !(own.is_ipv6() | own.vlan().is_some())).then_some(())?;
    let arrival = parse::datagram::<true>(frame.bytes, own, frame.is_verified).ok()?;
    likely(!arrival.is_marked).then_some(arrival)
}

/// The datagrams of a burst, up to a frame that has none or that a router has marked.
struct Datagrams<'a, 'b> {
    own: &'a Interface,
    frames: &'a [Frame<'b>],
}

impl<'b> Iterator for Datagrams<'_, 'b> {
    type Item = &'b [u8];

    #[inline]
    fn next(&mut self) -> Option<&'b [u8]> {
        let frame = self.frames.split_off_first()?;
        if let Some(arrival) = plain(self.own, frame) {
            return Some(arrival.bytes);
        }
        let arrival = parse::any_datagram(frame.bytes, self.own, frame.is_verified).ok()?;
        (!arrival.is_marked).then_some(arrival.bytes)
    }
}
