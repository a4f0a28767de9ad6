//! UDP over IPv4 and IPv6: one socket for every peer, under the reliable link.

mod batch;
mod favourite;
mod socket;
#[cfg(test)]
mod tests;

use std::mem;
use std::net::{IpAddr, SocketAddr};

use batch::Batch;
use cambric_core::link::{Reliable, ReliableConfig};
use cambric_hal::{
    Address, Datagram, DatagramLimits, DatagramSink, Error, Full, Instant, Path, View, Wait,
};
use favourite::Favourite;
use rustix::io::Errno;
use socket::{BATCH, Burst, Complaint, MAX_MESSAGE, MAX_PARTS, Socket};

use super::Attended;
use super::ip::{Host, IpConfig};
use crate::memory::file::os_error;
use crate::memory::{System, Zeroed};

/// The largest payload that is a whole number of cache lines, which the kernel copies fastest.
const MAX_DATAGRAM: usize = MAX_MESSAGE - 64;
/// Merging makes every receive dearer, so it is put off until a datagram is as long as can be, or
/// a poll spends this much budget.
const MERGE_FROM: usize = RECEIVE_BATCH;
/// From this size on, a datagram is not worth copying, into a batch or out of one.
const DIRECT: usize = MAX_MESSAGE / 2;
/// How many messages one call receives, once they are known to be queueing.
const RECEIVE_BATCH: usize = 4;
/// For how many short messages after a long datagram another is expected.
const LONG_MEMORY: u32 = 4;
/// This many bytes count against a poll's budget as one more datagram.
const BYTES_PER_BUDGET: usize = 8192;
/// The most polls for which queued datagrams go before queued errors.
const MOST_DEFERRALS: u32 = 64;

/// The reliable UDP [`Device`](cambric_hal::Device).
pub type Udp = Attended<Reliable<UdpPort>>;

impl Udp {
    /// Binds a port, and puts the reliable link and its thread on top.
    pub fn bind(ip: &IpConfig, link: &ReliableConfig) -> Result<Self, Error> {
        Self::new(Reliable::new(&System, UdpPort::bind(ip)?, link)?)
    }
}

/// A UDP socket as a [`Datagram`] device.
#[derive(Debug)]
pub struct UdpPort {
    socket: Socket,
    bound: IpAddr,
    advertised: SocketAddr,
    host: Host,
    limits: DatagramLimits,
    batch: Batch,
    favourite: Favourite,
    room: Zeroed,
    /// Whether the last poll found datagrams, so that more are likely.
    is_busy: bool,
    /// For how many more messages a long datagram is expected. Those are read one at a time.
    long_for: u32,
    /// Whether a datagram of the largest size has come.
    has_seen_whole: bool,
    /// Whether the log has said that a peer's receive buffer is too small.
    has_advised: bool,
    trouble: Trouble,
}

/// What the next poll has to report, beside datagrams.
#[derive(Debug)]
struct Trouble {
    /// A call failed, which is how the kernel says that its error queue has entries.
    is_queued: bool,
    /// How many polls have passed since.
    polls: u32,
    /// Routes that turned out too narrow, with their MTUs.
    narrow: Vec<(SocketAddr, usize)>,
}

pub(super) fn failure(errno: Errno) -> Error {
    let what = match errno {
        Errno::ADDRINUSE => "the UDP port is in use",
        Errno::ADDRNOTAVAIL => "the address to bind is not one of this host's",
        Errno::ACCESS => "binding this UDP port needs privileges",
        _ => "cannot open a UDP socket",
    };
    os_error(what, errno)
}

/// The largest UDP payload in a packet of `mtu` bytes.
fn payload_of(mtu: usize, ip: IpAddr) -> usize {
    mtu.saturating_sub(if ip.is_ipv4() { 28 } else { 48 }).min(MAX_DATAGRAM)
}

impl UdpPort {
    /// Binds a port.
    pub fn bind(config: &IpConfig) -> Result<Self, Error> {
        let place = config.place()?;
        let socket = Socket::bind(place.bind, config.traffic_class).map_err(failure)?;
        let mut advertised = place.advertise;
        if advertised.port() == 0 {
            advertised.set_port(socket.address().map_err(failure)?.port());
        }
        let max_datagram = payload_of(place.mtu, advertised.ip());
        // The kernel charges a datagram for the buffer that it sits in.
        let charge = max_datagram + max_datagram / 4 + 1024;
        let depth = socket.receive_buffer().map_err(failure)? / charge;
        let mut limits = DatagramLimits::new("udp", max_datagram, depth.max(1));
        limits.checksummed = true;
        Ok(Self {
            bound: place.bind.ip(),
            advertised,
            host: place.host,
            limits,
            batch: Batch::new(socket.can_segment())?,
            room: Zeroed::new(RECEIVE_BATCH * MAX_MESSAGE)?,
            favourite: Favourite::default(),
            is_busy: false,
            long_for: 0,
            has_seen_whole: false,
            has_advised: false,
            trouble: Trouble { is_queued: false, polls: 0, narrow: Vec::with_capacity(BATCH) },
            socket,
        })
    }

    fn send_batch(&mut self) {
        let Self { socket, batch, trouble, favourite, .. } = self;
        let mut next = 0;
        while next < batch.len() {
            let burst = batch.burst(next);
            let is_last = next + 1 == batch.len();
            let send = |socket: &Socket| match is_last && burst.bytes.len() <= burst.segment {
                true => socket.send(burst.peer, burst.bytes).map(|()| 1),
                false => socket.send_bursts((next..batch.len()).map(|index| batch.burst(index))),
            };
            if is_last && favourite.send(burst.peer, send) {
                break;
            }
            let sent = trouble.attempt(|| send(socket));
            next += sent.unwrap_or(1);
            // An error that ends a call early is not returned.
            trouble.is_queued |= next < batch.len();
            if let Err(errno) = sent
                && trouble.is_refusal_to_segment(errno, burst.peer, burst.segment)
                && burst.bytes.len() > burst.segment
            {
                let mut datagrams = burst.bytes.chunks(burst.segment);
                if datagrams.all(|datagram| socket.send(burst.peer, datagram).is_ok()) {
                    log::info!("no UDP segmentation offload towards {}: {errno}", burst.peer);
                    batch.may_segment = false;
                }
            }
        }
        batch.clear();
    }

    #[inline]
    fn poll_main(&mut self, budget: usize, sink: &mut impl DatagramSink) {
        // After a quiet poll, looking for a second message would only delay the answer to this one.
        let (was_busy, mut spent) = (mem::take(&mut self.is_busy), 0);
        let is_drained = loop {
            let is_batch = was_busy && self.long_for == 0;
            let received = self.receive(is_batch, &mut spent, sink);
            self.is_busy |= received.is_ok();
            self.trouble.is_queued |= received.is_err_and(|errno| errno != Errno::AGAIN);
            match received {
                Ok(count)
                    if (self.long_for == LONG_MEMORY || count == RECEIVE_BATCH)
                        && spent < budget => {}
                Ok(count) => break is_batch && count < RECEIVE_BATCH,
                Err(errno) => break errno == Errno::AGAIN,
            }
        };
        if (spent >= MERGE_FROM || self.has_seen_whole) && !self.socket.may_merge {
            self.socket.allow_merging();
        }
        if is_drained {
            self.favourite.promote(&self.socket);
        }
        // A peer's last words are delivered before the news of its death, even on a busy socket.
        self.trouble.polls += u32::from(self.trouble.is_queued);
        if self.trouble.is_queued && (is_drained || self.trouble.polls > MOST_DEFERRALS) {
            self.report_trouble(sink);
        }
    }

    /// Reports one message or a batch, adds their cost to `spent`, and returns how many they were.
    #[inline]
    fn receive(
        &mut self,
        is_batch: bool,
        spent: &mut usize,
        sink: &mut impl DatagramSink,
    ) -> Result<usize, Errno> {
        let Self { socket, room, favourite, long_for, has_seen_whole, limits, .. } = self;
        let is_peeking = *long_for > 0 && sink.expected() >= DIRECT;
        let mut note = |burst: &Burst<'_>| {
            *spent += 1 + burst.bytes.len() / BYTES_PER_BUDGET;
            *long_for =
                if burst.segment >= DIRECT { LONG_MEMORY } else { long_for.saturating_sub(1) };
            *has_seen_whole |= burst.bytes.len() >= limits.max_datagram;
            favourite.observe(burst);
        };
        if is_peeking {
            let (burst, mut is_read) = (socket.peek(&mut room[..MAX_MESSAGE])?, false);
            if burst.bytes.len() >= DIRECT && burst.bytes.len() == burst.segment {
                sink.unread(&Path::Ip(burst.peer), burst.bytes, |skipped, room| {
                    is_read = socket.receive_rest(skipped, room);
                    is_read
                });
            }
            if is_read {
                note(&burst);
                burst.report_marks(sink);
                return Ok(1);
            }
        }
        let mut take = |burst: Burst<'_>| {
            note(&burst);
            burst.report(sink);
        };
        match is_batch {
            true => socket.receive_many(room, take),
            false => socket.receive(&mut room[..MAX_MESSAGE]).map(&mut take).map(|()| 1),
        }
    }

    #[cold]
    fn report_trouble(&mut self, sink: &mut impl DatagramSink) {
        let narrow = self.trouble.narrow.drain(..).map(|(to, mtu)| Complaint::TooBig { to, mtu });
        let mut queued = std::iter::from_fn(|| self.socket.complaint()).take(4 * BATCH);
        let mut count = 0;
        for complaint in narrow.chain(queued.by_ref().inspect(|_| count += 1)) {
            match complaint {
                Complaint::Refused(to) => sink.unreachable(&Path::Ip(to)),
                Complaint::TooBig { to, mtu } => {
                    sink.too_big(&Path::Ip(to), payload_of(mtu, to.ip()))
                }
                Complaint::Other => {}
            }
        }
        (self.trouble.is_queued, self.trouble.polls) =
            (count > 0, self.trouble.polls * u32::from(count > 0));
    }
}

impl Trouble {
    /// Sends, and tries again after an error, which may have been about an earlier datagram.
    /// What still fails is as good as lost, and holds up no other peer.
    #[inline]
    fn attempt<T>(&mut self, send: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
        match send() {
            Err(errno) if !matches!(errno, Errno::AGAIN | Errno::NOBUFS | Errno::PERM) => {
                self.is_queued = true;
                send()
            }
            sent => sent,
        }
    }

    /// Notes a route too narrow for `size`, and otherwise says whether offload may be to blame.
    #[cold]
    fn is_refusal_to_segment(&mut self, errno: Errno, to: SocketAddr, size: usize) -> bool {
        if !matches!(errno, Errno::MSGSIZE | Errno::INVAL | Errno::IO) {
            return false;
        }
        let Ok(mtu) = socket::route_mtu(to) else { return false };
        let is_narrow = payload_of(mtu, to.ip()) < size;
        if is_narrow && self.narrow.len() < BATCH {
            self.narrow.push((to, mtu));
        }
        !is_narrow
    }
}

impl Datagram for UdpPort {
    fn path(&self) -> Path {
        Path::Ip(self.advertised)
    }

    fn with_further_paths(&self, address: Address) -> Address {
        self.host.with_further_paths(address)
    }

    fn localise(&self, address: &Address) -> Address {
        self.host.localise(address)
    }

    fn limits(&self) -> DatagramLimits {
        self.limits
    }

    fn reaches(&self, path: &Path) -> bool {
        let is_dual = self.bound.is_ipv6() && self.bound.is_unspecified();
        matches!(path, Path::Ip(to) if is_dual || to.is_ipv4() == self.bound.is_ipv4())
    }

    #[inline]
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        let Path::Ip(to) = *to else { return Ok(()) };
        let len = View::len_of(parts);
        if len >= DIRECT && parts.len() <= MAX_PARTS {
            self.flush();
            let send = |socket: &Socket| socket.send_parts(to, parts);
            if !self.favourite.send(to, send)
                && let Err(errno) = self.trouble.attempt(|| send(&self.socket))
            {
                self.trouble.is_refusal_to_segment(errno, to, len);
            }
        } else if !self.batch.push(to, parts, len) {
            self.send_batch();
            self.batch.push(to, parts, len);
        }
        Ok(())
    }

    #[inline]
    fn flush(&mut self) {
        if self.batch.len() > 0 {
            self.send_batch();
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        self.flush();
        let (whole, room) = (self.limits.max_datagram, &mut self.room[..MAX_MESSAGE]);
        if self.favourite.poll(now, budget, whole, room, sink) {
            self.poll_main(budget, sink);
        }
    }

    fn held_back(&mut self, to: &Path, in_flight: usize) {
        if !mem::replace(&mut self.has_advised, true) {
            log::info!(
                "{to} takes only {} KiB at a time, and the path could carry more: \
                 if it uses the kernel's UDP, raise net.core.rmem_max there",
                in_flight >> 10
            );
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        if self.favourite.retire() || self.trouble.is_queued { Wait::Ready } else { Wait::FOREVER }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.socket.raw())
    }
}
