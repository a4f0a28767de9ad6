//! The reliable packet device that the engine drives.
// The trait declares an unsafe method; its default body only copies.
#![allow(unsafe_code)]

use core::time::Duration;

#[cfg(doc)]
use crate::Rdma;
use crate::{Address, Error, Instant, Landed, OwnRdma, Path, View, ViewMut};

/// The engine's number for a peer that it is talking to: small, and reused once closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct PeerSlot(pub u32);

/// Names work that a device finishes later, through [`Sink::done`]. Tokens may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u32);

/// The device cannot take a packet for this peer now. Other peers may still have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// What a device did with a payload that it was lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lent {
    /// It has finished with the payload, and will not report the token.
    Copied,
    /// It keeps the payload until it reports the token.
    Held,
}

/// Whether the engine took a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The packet is dealt with.
    Taken,
    /// There is no room: keep the packet and offer it again at a later poll. Only peers that
    /// know no credits cause this, so only a device with [`Capabilities::FOREIGN_PEERS`] sees it.
    Later,
}

bitflags::bitflags! {
    /// What a route offers beyond reliable packets.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// Packets given to [`Device::send`] arrive in the order sent.
        const ORDERED = 1;
        /// A packet that was accepted reaches the peer even if this process dies at once.
        const DURABLE = 1 << 1;
        /// [`Device::lend`] avoids a copy only for registered memory.
        const LENDS_REGISTERED = 1 << 2;
        /// [`Rdma::transfer`] reads.
        const READ = 1 << 3;
        /// [`Rdma::transfer`] writes.
        const WRITE = 1 << 4;
        /// [`Rdma::transfer`] writes with an immediate.
        const WRITE_IMMEDIATE = 1 << 5;
        /// [`Rdma::mapped`] may reach the peer's regions.
        const MAPPED = 1 << 6;
        /// The peer may be another implementation of protocol v4.
        const FOREIGN_PEERS = 1 << 7;
        /// Immediates use up no receive, and pass only between two devices that agree on that.
        const UNSOLICITED_IMMEDIATES = 1 << 8;
        /// [`Rdma::fetch_bytes`] may reach what the peer offers. The route must be `ORDERED`.
        const FETCH = 1 << 9;
        /// A better route did not answer. Opening a second slot to the peer tries that again.
        const PROVISIONAL = 1 << 10;
        /// A packet given to [`Device::lend`] never overtakes one given to [`Device::send`] before it.
        const LENDS_IN_ORDER = 1 << 11;
        /// [`Device::send_parts`] is worth trying.
        const GATHERS = 1 << 12;
    }
}

/// How a device reaches one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The transport's name, for people: `shm`, `udp`, ...
    pub name: &'static str,
    /// What it offers.
    pub capabilities: Capabilities,
    /// The most bytes, header included, that [`Device::send`] takes.
    pub max_packet: usize,
    /// The most bytes, header included, that [`Device::lend`] takes.
    pub max_bulk: usize,
    /// The most bytes in one [`Rdma::transfer`].
    pub max_transfer: usize,
    /// The device version for the handshake (EFA's part id), or 0.
    pub device_version: u32,
    /// The host id for the handshake (EFA's instance id), or 0.
    pub host_id: u64,
}

impl Route {
    /// Every route carries packets of this size, even before it is known which route it is.
    pub const MIN_PACKET: usize = 512;
    /// No header is longer than this.
    pub const MAX_HEADER: usize = 192;
    /// No header given to [`Device::lend`] is longer than this.
    pub const MAX_BULK_HEADER: usize = 32;
    /// No payload that [`Device::send_parts`] must copy is longer than this.
    pub const MAX_COPIED_BULK: usize = 240 << 10;

    /// A route for packets of up to `max_packet` bytes. Set the other fields as they apply.
    pub const fn new(name: &'static str, capabilities: Capabilities, max_packet: usize) -> Self {
        let (max_bulk, max_transfer, device_version, host_id) = (max_packet, 0, 0, 0);
        Self { name, capabilities, max_packet, max_bulk, max_transfer, device_version, host_id }
    }
}

/// The endpoint's options that a device carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// How long a peer may leave packets or probes unanswered before it is down, if at all.
    pub silence_timeout: Option<Duration>,
    /// Whether to back off and resend on receiver-not-ready, rather than report the peer down.
    pub retry_not_ready: bool,
}

impl Policy {
    /// Ten seconds of silence, and retries.
    pub const DEFAULT: Self =
        Self { silence_timeout: Some(Duration::from_secs(10)), retry_not_ready: true };
}

/// Something that a device dealt with by itself, for the statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Incident {
    /// A packet was sent again after loss.
    Retransmit,
    /// A packet met receiver-not-ready.
    NotReady,
    /// A malformed, duplicate or stale packet was dropped.
    Dropped,
    /// A packet or connection without the job's key was dropped.
    Stranger,
}

/// Whether the caller may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// There is work: poll again.
    Ready,
    /// Sleep until the device signals, or at the latest until this time.
    Until(Instant),
}

impl Wait {
    /// Sleep until the device signals. Combine waits with `min`.
    pub const FOREVER: Self = Self::Until(Instant::NEVER);
}

/// Where [`Device::poll`] reports what happened.
pub trait Sink {
    /// A peer that has no slot wants to talk, from `path`. The slot that is returned is open.
    /// With `None`, turn the peer away so that it sees [`PeerFault::Full`](crate::PeerFault::Full).
    fn accept(&mut self, path: &Path) -> Option<PeerSlot>;

    /// A whole packet, header and payload together, arrived from an open slot.
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict;

    /// As [`packet`](Self::packet) for a burst, which costs less than its packets one by one. Each is
    /// dealt with before the next is asked for, and the verdict is that of the last.
    fn packets<'a>(
        &mut self,
        from: PeerSlot,
        mut packets: impl Iterator<Item = View<'a>>,
    ) -> Verdict {
        let is_taken = |packet| self.packet(from, packet) == Verdict::Taken;
        if packets.all(is_taken) { Verdict::Taken } else { Verdict::Later }
    }

    /// A packet arrived on an ordered route in these parts. Unless this answers that it has taken
    /// them, the device joins them and calls [`packet`](Self::packet).
    fn packet_in_parts(&mut self, _from: PeerSlot, _parts: &[View<'_>]) -> bool {
        false
    }

    /// A packet arrived on a device without connections, from a sender that has no slot. If the
    /// packet says who sent it, the engine opens a slot after this poll.
    fn unidentified(&mut self, packet: View<'_>) -> Verdict;

    /// Takes a piece of a packet that was sent by [`Device::lend`], in place of
    /// [`packet`](Self::packet). Pieces may come in any order, each byte once.
    ///
    /// `fill` is called once, with room for the payload from `offset` on: from 1 to `len` bytes,
    /// usually in the user's buffer. It returns how many it wrote, which may be none.
    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    );

    /// A peer's [`Transfer`](crate::Transfer) wrote `len` bytes here and carried `data`.
    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict;

    /// The device has let go of a held payload or a transfer's memory. `Ok` means that the bytes
    /// arrived, and [`Transfer::DECLINED`](crate::Transfer::DECLINED) that packets are to carry them.
    fn done(&mut self, token: Token, result: Result<(), Error>);

    /// The device has let go of a buffer that was [posted](crate::ZeroCopy::post) to it.
    fn landed(&mut self, _token: Token, _outcome: Result<Landed, Error>) {}

    /// The peer cannot be reached, and packets to it may be lost. The device has closed the slot,
    /// after handing over every packet that it received on it.
    fn down(&mut self, peer: PeerSlot, cause: Error);

    /// Counts something that the device dealt with by itself.
    fn count(&mut self, incident: Incident);
}

/// Delivers each packet exactly once, in any order, or reports the peer [down](Sink::down).
///
/// No method blocks. A fault that concerns one peer is reported by [`poll`](Self::poll), so
/// sending has only one way to fail. Dropping a device ends its access to all memory.
pub trait Device {
    /// Where peers reach this device. It has an incarnation, which differs on every start.
    fn address(&self) -> Address;

    /// Applies the endpoint's options. Until then, [`Policy::DEFAULT`] holds.
    fn set_policy(&mut self, _policy: Policy) {}

    /// Binds a closed slot to the peer at `address`. Packets may be offered at once.
    ///
    /// A device without connections is also called with an open slot, when the peer has
    /// restarted, or a connection is ended or agreed. One with connections ignores such a call.
    ///
    /// The address may be the device's own. If another slot has the same peer and the device
    /// cannot keep both, it answers [`Error::Busy`], and the engine tries again or merges them.
    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error>;

    /// Forgets a slot, so that it can be reused at once. Packets not yet
    /// [settled](Self::is_settled) may be lost; held tokens are still reported.
    fn close(&mut self, peer: PeerSlot);

    /// The route of an open slot. It is fixed once a packet has arrived on the slot.
    fn route(&self, peer: PeerSlot) -> Route;

    /// Copies a packet out, or into a batch that the next flush or poll sends.
    ///
    /// With `more`, the caller is about to send again. Without it, an idle link does not wait.
    /// A peer that is known to have hung up is [`Full`] until a poll reports it down.
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full>;

    /// As [`send`](Self::send) with `more`, for a payload in parts. After `None` the caller sends
    /// them one by one. It may be as long as for [`lend`](Self::lend), and with a `token` is lent.
    ///
    /// # Safety
    /// As for [`lend`](Self::lend), if there is a token.
    unsafe fn send_parts(
        &mut self,
        _peer: PeerSlot,
        _header: &[u8],
        _parts: &[View<'_>],
        _token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        None
    }

    /// Sends bulk data, without a copy if it can. The packet need not be ordered with any other,
    /// and may arrive whole or through [`Sink::place`]. The caller flushes afterwards.
    ///
    /// # Safety
    /// After [`Lent::Held`], `payload` stays readable, and `local_key` registered, until `token`
    /// is reported or the device is dropped.
    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        _local_key: Option<u64>,
        _token: Token,
    ) -> Result<Lent, Full> {
        self.send(peer, header, payload, true).map(|()| Lent::Copied)
    }

    /// Asks the device to let go soon of what it holds under `token`, by copying it, say, even if
    /// the peer is not reading. The token is still reported, once for each time it was held.
    fn recall(&mut self, _peer: PeerSlot, _token: Token) {}

    /// Sends what has been batched.
    fn flush(&mut self) {}

    /// Flushes, runs timers, and reports up to about `budget` packets to `sink`.
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink);

    /// The engine waits for this peer: check that it lives. Called a few times a second for as
    /// long as that is so. A device whose kernel reports death needs to do nothing.
    fn probe(&mut self, _peer: PeerSlot) {}

    /// Whether every packet to the peer would still arrive if the slot were closed now. On a route
    /// that is not ordered they must have arrived. Asking also hurries any acknowledgement that
    /// the peer is owed.
    fn is_settled(&mut self, peer: PeerSlot) -> bool;

    /// Flushes and arms the device's signal. It must fire when a poll would report something, and
    /// when a peer that answered [`Full`] has room or one that was unsettled has settled.
    fn prepare_wait(&mut self) -> Wait;

    /// The descriptor that turns readable when the signal fires, where there is an operating
    /// system. It stays the same for the life of the device.
    fn wait_descriptor(&self) -> Option<i32> {
        None
    }

    /// The device's remote memory access, if it has any.
    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        None
    }
}
