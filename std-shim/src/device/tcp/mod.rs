//! TCP, for networks that block UDP.
//!
//! One port listens. A peer is dialled when its slot is opened, and each end proves itself
//! before a packet moves. The kernel answers for a process that is busy, so only silence from the
//! peer's *kernel* counts as death.
// The trait's `lend` is unsafe; its promise is passed on to the outbox.
#![allow(unsafe_code)]

mod answer;
mod dial;
mod greeting;
mod liveness;
mod peers;
mod poller;
mod receive;
mod send;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use answer::Doorway;
use cambric_core::link::handshake::{Listener, Ways};
use cambric_core::storage::Table;
use cambric_hal::{
    Address, Capabilities, Device, Error, Full, Incarnation, Instant, Lent, Path, PeerFault,
    PeerSlot, Policy, Route, Secret, Sink, Token, View, Wait,
};
use greeting::Origin;
use peers::{Peer, SlotSet, Stage};
use poller::Poller;
use rustix::io::Errno;
use socket::{Debt, Socket};
use stream::Frame;

use super::ip::Host;
use crate::clock;
use crate::memory::System;

/// The kernel does not signal an acknowledgement, so whoever waits for one looks this often.
const SETTLE_INTERVAL: Duration = Duration::from_millis(2);
/// How often the sockets are emptied while news that only a poll can take, such as a caller, keeps
/// the descriptor readable. It is well within the time that an exit waits.
const HOARD_INTERVAL: Duration = Duration::from_secs(1);

/// The settings of a [`Tcp`] device.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct TcpConfig {
    /// Tells this start from the last.
    pub incarnation: Incarnation,
    /// Where to listen. Port 0 picks a free one, and `[::]` takes IPv4 too.
    pub bind: SocketAddr,
    /// The address that peers are given, if it is not the one bound. Port 0 stands for the port
    /// bound. One of the two must name an IP address.
    pub advertise: Option<SocketAddr>,
    /// The IPv4 type of service, or the IPv6 traffic class.
    pub traffic_class: u8,
    /// The secret in the endpoint's full address, if it is not to be drawn here.
    pub secret: Option<Secret>,
    /// The job's key, which peers must share.
    pub key: [u8; 16],
    /// Whether to admit a dialler that has neither the full address nor a job's key.
    pub admit_anyone: bool,
    /// Slots are below this. Each open one takes a descriptor and at most 512 KiB.
    pub max_peers: u32,
    /// How many connections may be waiting to prove themselves. Further ones wait in the kernel.
    pub max_strangers: u32,
}

impl TcpConfig {
    /// A free port on IPv4 loopback, no key, 16,384 peers and 128 strangers.
    pub fn new(incarnation: Incarnation) -> Self {
        Self {
            incarnation,
            bind: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: None,
            traffic_class: 0,
            secret: None,
            key: [0; 16],
            admit_anyone: false,
            max_peers: 16_384,
            max_strangers: 128,
        }
    }
}

/// Leaves out the key.
impl std::fmt::Debug for TcpConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TcpConfig").field("bind", &self.bind).finish_non_exhaustive()
    }
}

/// A reliable, ordered [`Device`] with one TCP connection for each peer.
///
/// A burst leaves at the next flush or poll. [`Attended`](super::Attended) bounds that wait.
#[derive(Debug)]
pub struct Tcp {
    config: TcpConfig,
    address: Address,
    host: Host,
    listener: Listener,
    origin: Origin,
    policy: Policy,
    poller: Poller,
    doorway: Doorway,
    peers: Table<Option<Peer>>,
    /// Slots with packets that the next flush writes.
    batched: SlotSet,
    /// Slots with something for the next poll, whatever their sockets say.
    backlogged: SlotSet,
    /// Slots whose peers are not known to have received everything.
    watched: SlotSet,
    /// Slots that are being called.
    dialled: SlotSet,
    /// Tokens for the next poll to report.
    finished: Table<(Token, Result<(), Error>)>,
    /// Tokens that are held or finished. `finished` has room for them all.
    tokens_owed: usize,
    favourite: receive::Favourite,
    polls: u64,
    now: Instant,
    next_check: Instant,
    /// Whether the last [`hoard`](Self::hoard) found anything.
    is_hoarding: bool,
    /// A peer that answered `Full` has room.
    has_new_room: bool,
    /// The engine has been told that a peer is unsettled.
    is_settling: bool,
}

impl Tcp {
    /// Starts to listen.
    pub fn new(config: TcpConfig) -> Result<Self, Error> {
        Self::on_host(config, Host::default())
    }

    pub(crate) fn on_host(config: TcpConfig, host: Host) -> Result<Self, Error> {
        let advertised = config.advertise.unwrap_or(config.bind);
        if advertised.ip().is_unspecified() {
            return Err(Error::Invalid("TCP needs an IP address to bind or to advertise"));
        }
        if config.max_peers == 0 || config.max_strangers == 0 {
            return Err(Error::Invalid("max_peers and max_strangers must be at least 1"));
        }
        let (socket, bound) = Socket::listen(config.bind, config.traffic_class).map_err(failure)?;
        let port = if advertised.port() == 0 { bound.port() } else { advertised.port() };
        let place = SocketAddr::new(advertised.ip().to_canonical(), port);
        let TcpConfig { incarnation, key: job_key, admit_anyone, .. } = config;
        let secret = config.secret.map_or_else(clock::secret, Ok)?;
        let poller = Poller::new().map_err(failure)?;
        Ok(Self {
            config,
            address: host.with_further_paths(Address::full(Path::Ip(place), incarnation, secret)),
            host,
            listener: Listener { incarnation, secret: Some(secret), job_key, admit_anyone },
            origin: Origin { place, incarnation: incarnation.get() },
            policy: Policy::DEFAULT,
            doorway: Doorway::new(socket, config.max_strangers, &poller)?,
            poller,
            peers: Table::new(&System, config.max_peers as usize)?,
            batched: SlotSet::new(config.max_peers)?,
            backlogged: SlotSet::new(config.max_peers)?,
            watched: SlotSet::new(config.max_peers)?,
            dialled: SlotSet::new(config.max_peers)?,
            finished: Table::new(&System, 2 * config.max_peers as usize)?,
            tokens_owed: 0,
            favourite: receive::Favourite::default(),
            polls: 0,
            now: Instant::ZERO,
            next_check: Instant::ZERO,
            is_hoarding: false,
            has_new_room: false,
            is_settling: false,
        })
    }

    /// Forgets a slot, and returns its peer. A token that it holds ends with `cause`.
    fn remove(&mut self, slot: u32, cause: Error) -> Option<Peer> {
        let peer = self.peers.get_mut(slot as usize)?.take()?;
        for set in [&mut self.batched, &mut self.backlogged, &mut self.watched, &mut self.dialled] {
            set.remove(slot);
        }
        self.favourite.forget(slot);
        if let Some(token) = peer.outbox.held() {
            self.finish(token, Err(cause));
        }
        Some(peer)
    }

    /// Hangs up, and leaves the next poll to report why.
    #[cold]
    fn fail(&mut self, slot: u32, cause: Error) {
        if let Some(peer) = open_peer(&mut self.peers, slot) {
            peer.stage = Stage::Failed(cause);
            self.dialled.remove(slot);
            self.backlogged.insert(slot);
        }
    }
}

#[inline]
fn open_peer(peers: &mut [Option<Peer>], slot: u32) -> Option<&mut Peer> {
    peers.get_mut(slot as usize)?.as_mut()
}

fn failure(errno: Errno) -> Error {
    let what = match errno {
        Errno::MFILE | Errno::NFILE => return Error::Limit("open files; raise ulimit -n"),
        Errno::ADDRINUSE => "the TCP port is in use",
        Errno::ADDRNOTAVAIL => "this host has no such IP address, or no free TCP port",
        Errno::ACCESS => "this user may not use that TCP port",
        Errno::AFNOSUPPORT => "this host does not offer that version of IP",
        _ => "a TCP socket could not be set up",
    };
    Error::Device { what, code: errno.raw_os_error() }
}

impl Device for Tcp {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        let sockets = self.peers.iter().flatten().filter_map(|peer| peer.stage.socket());
        sockets.for_each(|socket| socket.retry_within(policy.silence_timeout));
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        let address = self.host.localise(address);
        let place =
            ip_path(&address).ok_or(Error::Invalid("the address has no IP path for TCP"))?;
        let entry = self.peers.reach(peer.0 as usize).ok_or(Error::Limit("max_peers"))?;
        if entry.is_some() {
            return Ok(());
        }
        let ways = Ways::new(&address, &|path| matches!(path, Path::Ip(_)));
        *entry = Some(Peer { ways, ..Peer::new(place, PeerFault::Dead)? });
        self.dial(peer.0).inspect_err(|&cause| _ = self.remove(peer.0, cause))
    }

    fn close(&mut self, peer: PeerSlot) {
        if let Some(open) = open_peer(&mut self.peers, peer.0) {
            // With no room for the goodbye, the peer takes us for dead.
            let _ = open.outbox.push(Frame::Goodbye, &[], &[]);
            open.is_blocked = false;
            self.write(peer.0);
            self.remove(peer.0, Error::Cancelled);
        }
    }

    fn route(&self, _peer: PeerSlot) -> Route {
        let capabilities =
            Capabilities::ORDERED | Capabilities::LENDS_IN_ORDER | Capabilities::GATHERS;
        let mut route = Route::new("tcp", capabilities, stream::MAX_PACKET);
        route.max_bulk = stream::MAX_BULK;
        route
    }

    #[inline]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        self.send_packet(peer.0, header, &[payload], more)
    }

    unsafe fn send_parts(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        parts: &[View<'_>],
        token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        // SAFETY: the caller makes the same promise.
        (parts.len() <= stream::MAX_PARTS)
            .then(|| unsafe { self.gather(peer.0, header, parts, token) })
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        _local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.lend_packet(peer.0, header, &[payload], token) }
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        let Some(open) = open_peer(&mut self.peers, peer.0) else { return };
        if open.outbox.held() == Some(token) {
            match open.outbox.recall().map(|()| open.outbox.take_released()) {
                Ok(_) => self.finish(token, Ok(())),
                Err(cause) => self.fail(peer.0, cause),
            }
        }
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(slot) = self.batched.pop() {
            self.write(slot);
        }
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        self.flush();
        self.receive(now, budget, sink);
        if now >= self.next_check {
            self.check_timers(sink);
        }
        self.report_tokens(sink);
        self.polls += 1;
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.ping(peer.0);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.write(peer.0);
        let Some(open) = open_peer(&mut self.peers, peer.0) else { return true };
        let is_settled = open.outbox.is_empty()
            && match &open.stage {
                Stage::Established(socket) => {
                    socket.hurry_acknowledgement();
                    socket.debt() == Debt::None
                }
                _ => true,
            };
        self.is_settling |= !is_settled;
        is_settled
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        self.dismiss_favourite();
        let is_settling = std::mem::take(&mut self.is_settling);
        if std::mem::take(&mut self.has_new_room) || self.backlogged.len() + self.finished.len() > 0
        {
            Wait::Ready
        } else if is_settling {
            Wait::Until(self.next_check.min(self.now + SETTLE_INTERVAL))
        } else if self.watched.len() > 0 || self.doorway.has_timers() {
            Wait::Until(self.next_check)
        } else {
            Wait::FOREVER
        }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.poller.descriptor())
    }
}

impl super::Tend for Tcp {
    #[inline]
    fn has_unsent(&self, peer: PeerSlot) -> bool {
        let peer = self.peers.get(peer.0 as usize).and_then(Option::as_ref);
        peer.is_some_and(|peer| !peer.outbox.is_empty())
    }

    fn tend(&mut self, now: Instant) -> bool {
        self.now = self.now.max(now);
        self.flush();
        for _ in 0..self.watched.len() {
            let Some(slot) = self.watched.pop() else { break };
            self.try_write(slot);
            if self.check_debt(slot) != Some(Debt::None) {
                self.watched.insert(slot);
            }
        }
        self.is_hoarding = self.hoard();
        self.has_new_room || self.backlogged.len() + self.finished.len() > 0
    }

    fn prepare_rest(&mut self) -> (Wait, Option<i32>) {
        if self.is_hoarding || !self.is_drained() {
            return (Wait::Ready, None);
        }
        self.dismiss_favourite();
        match self.has_news() {
            true => (Wait::Until(self.now + HOARD_INTERVAL), None),
            false => (Wait::FOREVER, self.wait_descriptor()),
        }
    }

    fn is_drained(&mut self) -> bool {
        let mut peers = self.watched.iter().filter_map(|slot| self.peers[slot as usize].as_ref());
        !peers.any(|peer| matches!(&peer.stage, Stage::Established(it) if !it.is_reset()))
    }
}

fn ip_path(address: &Address) -> Option<SocketAddr> {
    address.paths().find_map(|path| if let Path::Ip(place) = path { Some(place) } else { None })
}

impl Drop for Tcp {
    fn drop(&mut self) {
        (0..self.peers.len() as u32).for_each(|slot| self.close(PeerSlot(slot)));
    }
}
