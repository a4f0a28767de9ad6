//! The system calls on one TCP socket.
#![allow(unsafe_code)]

use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, slice};

use cambric_hal::{View, ViewMut};
use rustix::io::{Errno, IoSlice, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::stream::{Ended, MAX_PARTS, Stream};
use crate::device::ip;
use crate::memory::fork::Descriptor;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
const SYN_SENT: u8 = 2;
const CLOSED: u8 = 7;
/// A peer is near if its round trip takes fewer microseconds than this.
const NEAR_MICROS: u32 = 500;
/// The most bytes that wait in the kernel for a near peer.
const MOST_UNSENT: libc::c_int = 128 << 10;
/// The option that bounds the pause between retransmissions, from Linux 6.15, and its range.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const LONGEST_PAUSE: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(120);

/// What the peer's kernel owes us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Debt {
    /// Everything is acknowledged.
    None,
    /// It has answered everything so far, but has no room for the rest.
    Deferred,
    /// It owes an answer.
    Due {
        /// The time since its last one.
        unheard: Duration,
        /// How often our kernel has asked again.
        tries: u8,
        /// Whether it asks with empty probes, of which it sends only 15 whatever it is told.
        is_probing: bool,
    },
}

#[derive(Debug)]
pub(super) struct Socket(Descriptor);

impl Socket {
    fn new(like: IpAddr, traffic_class: u8) -> Result<Self> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            Self(Descriptor::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?);
        sockopt::set_tcp_nodelay(&socket, true)?;
        if traffic_class != 0 {
            sockopt::set_ip_tos(&socket, traffic_class)?;
            if like.is_ipv6() {
                sockopt::set_ipv6_tclass(&socket, traffic_class.into())?;
            }
        }
        Ok(socket)
    }

    /// The sockets that it accepts inherit its options.
    pub(super) fn listen(at: SocketAddr, traffic_class: u8) -> Result<(Self, SocketAddr)> {
        let socket = Self::new(at.ip(), traffic_class)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if at.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &at)?;
        net::listen(&socket, i32::MAX)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok((socket, bound))
    }

    pub(super) fn accept(&self) -> Result<(Self, SocketAddr)> {
        let socket = Self(Descriptor::open(|| net::accept_with(self, FLAGS))?);
        let from = net::getpeername(&socket).ok().flatten();
        let mut from = SocketAddr::try_from(from.ok_or(Errno::CONNABORTED)?)?;
        from.set_ip(from.ip().to_canonical());
        Ok((socket, from))
    }

    /// Starts to connect, from the address `from` unless that is unspecified or cannot reach `to`.
    pub(super) fn dial(from: IpAddr, to: SocketAddr, traffic_class: u8) -> Result<Self> {
        let socket = Self::new(to.ip(), traffic_class)?;
        let is_local = from.is_loopback() || ip::is_link_local(from);
        if !from.is_unspecified() && !is_local && from.is_ipv4() == to.is_ipv4() {
            // This leaves the choice of a port to `connect`, which can use one for many peers.
            socket.prefer(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            net::bind(&socket, &SocketAddr::new(from, 0))?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(errno) => Err(errno),
        }
    }

    /// Sets an option that we can do without.
    fn prefer(&self, level: libc::c_int, option: libc::c_int, value: libc::c_int) {
        let (value, len) = ((&raw const value).cast(), size_of_val(&value) as _);
        // SAFETY: the value is an `int`, and is only read.
        unsafe { libc::setsockopt(self.raw(), level, option, value, len) };
    }

    /// Has the kernel retransmit several times within `timeout`, where it can. It gives up by
    /// itself after 15 times, so a shorter pause would cut the timeout short.
    pub(super) fn retry_within(&self, timeout: Option<Duration>) {
        let pause = timeout.map_or(Duration::MAX, |timeout| timeout / 8);
        let pause = pause.clamp(*LONGEST_PAUSE.start(), *LONGEST_PAUSE.end());
        self.prefer(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, pause.as_millis() as _);
        self.prefer(libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, 0);
    }

    /// Has the kernel retransmit as often as it will, and leave it to us to give up.
    pub(super) fn retry_every_second(&self) {
        self.prefer(libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, libc::c_int::MAX);
        self.prefer(libc::IPPROTO_TCP, TCP_RTO_MAX_MS, LONGEST_PAUSE.start().as_millis() as _);
    }

    /// Has the kernel ask for a sign of life every second, while we have no bytes to ask with.
    pub(super) fn set_keep_alive(&self, is_on: bool) {
        if is_on {
            let options =
                [(libc::TCP_KEEPIDLE, 1), (libc::TCP_KEEPINTVL, 1), (libc::TCP_KEEPCNT, 127)];
            options
                .into_iter()
                .for_each(|(option, value)| self.prefer(libc::IPPROTO_TCP, option, value));
        }
        self.prefer(libc::SOL_SOCKET, libc::SO_KEEPALIVE, is_on.into());
    }

    fn raw(&self) -> i32 {
        self.as_fd().as_raw_fd()
    }

    /// Writes a record of the greeting, which an empty socket takes whole.
    pub(super) fn say(&self, record: &[u8]) -> std::result::Result<(), Ended> {
        let count = self.write(&[record.into()])?;
        if count == record.len() { Ok(()) } else { Err(Ended) }
    }

    pub(super) fn hear(&self, room: &mut [u8]) -> std::result::Result<usize, Ended> {
        self.read(room.into(), (&mut [][..]).into())
    }

    pub(super) fn hurry_acknowledgement(&self) {
        let _ = sockopt::set_tcp_quickack(self, true);
    }

    fn info(&self) -> libc::tcp_info {
        // SAFETY: the structure is all integers.
        let mut info: libc::tcp_info = unsafe { mem::zeroed() };
        let (room, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes. A failure leaves zeros.
        unsafe { libc::getsockopt(self.raw(), libc::IPPROTO_TCP, libc::TCP_INFO, room, &mut len) };
        info
    }

    /// Suits a short, fast path. The mean round trip would include the time that the peer took over
    /// its greeting.
    pub(super) fn tune_if_near(&self) {
        if !(1..NEAR_MICROS).contains(&self.info().tcpi_min_rtt) {
            return;
        }
        // BBR's timer for each segment costs more than the segment. Reno is the one other choice
        // that needs no privileges.
        if sockopt::tcp_congestion(self).is_ok_and(|name| name.starts_with("bbr")) {
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
        // What waits in the kernel is sent by the CPU that takes acknowledgements, and overtakes
        // what we send. TCP takes that for loss, and a smaller window makes still more wait.
        self.prefer(libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, MOST_UNSENT);
    }

    pub(super) fn is_reset(&self) -> bool {
        self.info().tcpi_state == CLOSED
    }

    pub(super) fn debt(&self) -> Debt {
        let (info, mut queued) = (self.info(), 0_i32);
        // SAFETY: the kernel writes one `int`, or nothing.
        unsafe { libc::ioctl(self.raw(), libc::TIOCOUTQ, &mut queued) };
        // A receiver whose window is shut answers probes and resends ever more rarely, and may
        // skip one probe, so only what was sent after its last answer counts against it.
        let is_resent = info.tcpi_unacked > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        let tries = info.tcpi_retransmits.wrapping_add(info.tcpi_probes);
        if info.tcpi_state == SYN_SENT {
            Debt::Due { unheard: Duration::MAX, tries, is_probing: false }
        } else if is_resent || info.tcpi_probes > 1 {
            let unheard = Duration::from_millis(info.tcpi_last_ack_recv.into());
            Debt::Due { unheard, tries, is_probing: !is_resent }
        } else if queued > 0 {
            Debt::Deferred
        } else {
            Debt::None
        }
    }
}

#[inline]
fn moved(outcome: Result<usize>) -> std::result::Result<usize, Ended> {
    match outcome {
        Ok(count @ 1..) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => Ok(0),
        _ => Err(Ended),
    }
}

/// The slices made here go only to the kernel, so it does not matter who else uses the bytes.
impl Stream for Socket {
    #[inline]
    fn read(&self, first: ViewMut<'_>, second: ViewMut<'_>) -> std::result::Result<usize, Ended> {
        if second.is_empty() {
            let start = first.start().cast::<MaybeUninit<u8>>().as_ptr();
            // SAFETY: the view is writable.
            let room = unsafe { slice::from_raw_parts_mut(start, first.len()) };
            return moved(net::recv(self, room, RecvFlags::empty()).map(|(_, count)| count));
        }
        let parts = [first, second].map(|part| libc::iovec {
            iov_base: part.start().as_ptr().cast(),
            iov_len: part.len(),
        });
        // SAFETY: both views are writable.
        let count = unsafe { libc::readv(self.raw(), parts.as_ptr(), 2) };
        let errno = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        moved(usize::try_from(count).map_err(errno))
    }

    #[inline]
    fn write(&self, parts: &[View<'_>]) -> std::result::Result<usize, Ended> {
        self.send(parts, SendFlags::NOSIGNAL)
    }

    fn write_ahead(&self, parts: &[View<'_>]) -> std::result::Result<usize, Ended> {
        self.send(parts, SendFlags::NOSIGNAL | SendFlags::MORE)
    }
}

impl Socket {
    #[inline]
    fn send(&self, parts: &[View<'_>], flags: SendFlags) -> std::result::Result<usize, Ended> {
        // SAFETY: the views are readable.
        let bytes = |it: &View<'_>| unsafe { slice::from_raw_parts(it.start().as_ptr(), it.len()) };
        moved(match parts {
            [only] => net::send(self, bytes(only), flags),
            _ => {
                let parts: heapless::Vec<_, { MAX_PARTS + 2 }> =
                    parts.iter().map(|part| IoSlice::new(bytes(part))).collect();
                net::sendmsg(self, &parts, &mut Default::default(), flags)
            }
        })
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    /// A child that is about to `exec` still has a copy, so closing alone would not hang up.
    fn drop(&mut self) {
        // A closed socket gives up as soon as its pause is the longest.
        self.retry_within(None);
        let _ = net::shutdown(&*self, net::Shutdown::Both);
    }
}
