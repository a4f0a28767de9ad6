//! The system calls on a UDP socket.
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd};
use std::{array, io, mem, ptr, slice};

use cambric_hal::{DatagramSink, Path, View, ViewMut};
use libc::{c_int, iovec, mmsghdr, msghdr, sockaddr_in6};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::memory::fork::Descriptor;

/// The most messages in one call.
pub(super) const BATCH: usize = 16;
/// The most parts in a datagram that is sent without being joined first.
pub(super) const MAX_PARTS: usize = 24;
/// No message is longer, even one that the kernel has merged.
pub(super) const MAX_MESSAGE: usize = 1 << 16;
/// What is asked for each of the socket's buffers. `net.core.rmem_max` may allow less.
const BUFFER_BYTES: c_int = 4 << 20;

/// The bits of a traffic class that are ECN's. A router sets both.
const ECN: u8 = 3;

/// How much of a message a peek reads.
const FRONT: usize = 64;

/// Datagrams to or from one address: `segment` bytes each, but for a shorter last one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Burst<'a> {
    pub(super) peer: SocketAddr,
    pub(super) bytes: &'a [u8],
    pub(super) segment: usize,
    /// Whether a router has marked them for congestion.
    pub(super) is_marked: bool,
}

impl Burst<'_> {
    #[inline]
    pub(super) fn report(&self, sink: &mut impl DatagramSink) {
        self.report_marks(sink);
        sink.datagrams(&Path::Ip(self.peer), self.bytes, self.segment);
    }

    #[inline]
    pub(super) fn report_marks(&self, sink: &mut impl DatagramSink) {
        if self.is_marked {
            self.bytes.chunks(self.segment).for_each(|datagram| sink.marked(datagram));
        }
    }
}

/// What a router or host said about a datagram.
#[derive(Clone, Copy, Debug)]
pub(super) enum Complaint {
    Refused(SocketAddr),
    TooBig { to: SocketAddr, mtu: usize },
    Other,
}

/// The control message that has the kernel cut a message into datagrams.
#[repr(C)]
struct Segmentation {
    header: libc::cmsghdr,
    len: u16,
}

/// Room for the kernel's control messages: by default, a segment's length and a traffic class.
#[repr(C, align(8))]
struct Control<const N: usize = 48>([u8; N]);

impl<const N: usize> Control<N> {
    /// The level, type and value of each message. The room must have started as zeros.
    #[inline]
    fn messages(&self) -> impl Iterator<Item = ((c_int, c_int), &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (header, after) = rest.split_at_checked(size_of::<libc::cmsghdr>())?;
            // SAFETY: these are as many bytes as a header has, and any bytes make one.
            let header = unsafe { header.as_ptr().cast::<libc::cmsghdr>().read_unaligned() };
            let len: usize = header.cmsg_len as _;
            let value = after.get(..len.checked_sub(size_of_val(&header))?)?;
            rest =
                after.get(value.len().next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some(((header.cmsg_level, header.cmsg_type), value))
        })
    }
}

fn number(bytes: &[u8]) -> u32 {
    bytes.first_chunk().map_or(0, |&bytes| u32::from_ne_bytes(bytes))
}

#[derive(Debug)]
pub(super) struct Socket {
    descriptor: Descriptor,
    pub(super) may_merge: bool,
    /// Whom it is connected to. All that it sends goes there.
    peer: Option<SocketAddr>,
}

fn open(is_ipv6: bool) -> Result<Socket> {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let descriptor = Descriptor::open(|| net::socket_with(family, SocketType::DGRAM, flags, None))?;
    Ok(Socket { descriptor, may_merge: false, peer: None })
}

/// The MTU of the kernel's route to `to`. Connecting a UDP socket sends nothing.
pub(super) fn route_mtu(to: SocketAddr) -> Result<usize> {
    let socket = open(to.is_ipv6())?.descriptor;
    net::connect(&socket, &to)?;
    Ok(if to.is_ipv6() { sockopt::ipv6_mtu(&socket) } else { sockopt::ip_mtu(&socket) }? as usize)
}

fn checked(status: libc::c_long) -> Result<usize> {
    let errno = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(status).map_err(errno)
}

/// A value of a C structure that holds only integers and pointers.
macro_rules! zeroed {
    ($type:ty) => {
        // SAFETY: zeros are valid for each of its fields.
        unsafe { mem::zeroed::<$type>() }
    };
}

fn message(name: &mut sockaddr_in6, parts: &mut [iovec]) -> msghdr {
    let mut message = zeroed!(msghdr);
    (message.msg_name, message.msg_namelen) = (ptr::from_mut(name).cast(), size_of_val(name) as _);
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

fn attach<T>(message: &mut msghdr, control: &mut T) {
    message.msg_controllen = size_of_val(control) as _;
    message.msg_control = ptr::from_mut(control).cast();
}

fn part(view: View<'_>) -> iovec {
    iovec { iov_base: view.start().as_ptr().cast(), iov_len: view.len() }
}

/// Reads an address of either family. IPv4 keeps its address where IPv6 has the flow label.
#[inline]
fn address_in(name: &sockaddr_in6) -> SocketAddr {
    let (ip, port) = (Ipv6Addr::from(name.sin6_addr.s6_addr), u16::from_be(name.sin6_port));
    match (name.sin6_family.into(), ip.to_ipv4_mapped()) {
        (libc::AF_INET, _) => (name.sin6_flowinfo.to_ne_bytes(), port).into(),
        (_, Some(ip)) => (ip, port).into(),
        _ => SocketAddrV6::new(ip, port, 0, name.sin6_scope_id).into(),
    }
}

/// Writes an address in its own family, which an IPv6 socket takes too.
#[inline]
fn name_of(address: SocketAddr) -> sockaddr_in6 {
    let mut name = zeroed!(sockaddr_in6);
    name.sin6_port = address.port().to_be();
    match address {
        SocketAddr::V4(address) => {
            name.sin6_family = libc::AF_INET as _;
            name.sin6_flowinfo = u32::from_ne_bytes(address.ip().octets());
        }
        SocketAddr::V6(address) => {
            name.sin6_family = libc::AF_INET6 as _;
            name.sin6_addr.s6_addr = address.ip().octets();
            name.sin6_scope_id = address.scope_id();
        }
    }
    name
}

impl Socket {
    /// Binds a socket that never fragments and that queues ICMP errors.
    pub(super) fn bind(at: SocketAddr, traffic_class: u8) -> Result<Self> {
        let socket = Self::unbound(at.is_ipv6(), traffic_class)?;
        net::bind(&socket.descriptor, &at)?;
        Ok(socket)
    }

    /// Another socket on this port, which gets the datagrams from `peer`.
    #[cold]
    pub(super) fn connected_twin(&self, peer: SocketAddr, may_merge: bool) -> Result<Self> {
        let mut at = self.address()?;
        if at.is_ipv6() && peer.is_ipv4() {
            at.set_ip(Ipv4Addr::UNSPECIFIED.into());
        }
        let mut twin = Self::unbound(at.is_ipv6(), sockopt::ip_tos(&self.descriptor)?)?;
        // The port is shared only for this moment, and only with our own user.
        let share = |on| {
            [self, &twin]
                .into_iter()
                .try_for_each(|socket| sockopt::set_socket_reuseport(&socket.descriptor, on))
        };
        let bound = share(true).and_then(|()| net::bind(&twin.descriptor, &at));
        share(false).and(bound)?;
        net::connect(&twin.descriptor, &peer)?;
        twin.peer = Some(peer);
        if may_merge {
            twin.allow_merging();
        }
        Ok(twin)
    }

    /// Keeps further datagrams from a connected socket, by connecting it to itself.
    pub(super) fn turn_away(&self) -> Result<()> {
        net::connect(&self.descriptor, &self.address()?)
    }

    fn unbound(is_ipv6: bool, traffic_class: u8) -> Result<Self> {
        use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, SOL_SOCKET};
        let mut socket = open(is_ipv6)?;
        socket.set(IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        socket.set(IP, libc::IP_RECVERR, 1)?;
        socket.set(IP, libc::IP_TOS, traffic_class.into())?;
        if is_ipv6 {
            socket.set(IPV6, libc::IPV6_V6ONLY, 0)?;
            socket.set(IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            socket.set(IPV6, libc::IPV6_RECVERR, 1)?;
            socket.set(IPV6, libc::IPV6_TCLASS, traffic_class.into())?;
        }
        if traffic_class & ECN != 0 {
            socket.set(IP, libc::IP_RECVTOS, 1)?;
            is_ipv6.then(|| socket.set(IPV6, libc::IPV6_RECVTCLASS, 1)).transpose()?;
            // Only then are control messages read.
            socket.allow_merging();
        }
        socket.set(SOL_SOCKET, libc::SO_RCVBUF, BUFFER_BYTES)?;
        socket.set(SOL_SOCKET, libc::SO_SNDBUF, BUFFER_BYTES)?;
        Ok(socket)
    }

    pub(super) fn set(&self, level: c_int, option: c_int, value: c_int) -> Result<()> {
        let (value, len) = ((&raw const value).cast(), size_of::<c_int>() as _);
        // SAFETY: the value is an `int`, and is only read.
        checked(unsafe { libc::setsockopt(self.raw(), level, option, value, len) }.into()).map(drop)
    }

    /// Whether the kernel can cut a message into datagrams.
    pub(super) fn can_segment(&self) -> bool {
        self.set(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// Lets the kernel merge datagrams into one message. If it cannot, they come one by one.
    pub(super) fn allow_merging(&mut self) {
        let _ = self.set(libc::SOL_UDP, libc::UDP_GRO, 1);
        self.may_merge = true;
    }

    pub(super) fn address(&self) -> Result<SocketAddr> {
        net::getsockname(&self.descriptor)?.try_into()
    }

    pub(super) fn receive_buffer(&self) -> Result<usize> {
        sockopt::socket_recv_buffer_size(&self.descriptor)
    }

    pub(super) fn raw(&self) -> i32 {
        self.descriptor.as_fd().as_raw_fd()
    }

    /// Sends one datagram by the cheapest call.
    #[inline]
    pub(super) fn send(&self, to: SocketAddr, datagram: &[u8]) -> Result<()> {
        match self.peer {
            Some(_) => net::send(&self.descriptor, datagram, SendFlags::empty()).map(drop),
            None => net::sendto(&self.descriptor, datagram, SendFlags::empty(), &to).map(drop),
        }
    }

    /// Naming the peer of a connected socket would have the kernel look for its route again.
    fn outgoing(&self, name: &mut sockaddr_in6, parts: &mut [iovec]) -> msghdr {
        let mut message = message(name, parts);
        if self.peer.is_some() {
            (message.msg_name, message.msg_namelen) = (ptr::null_mut(), 0);
        }
        message
    }

    /// Sends one datagram of at most [`MAX_PARTS`] parts.
    pub(super) fn send_parts(&self, to: SocketAddr, views: &[View<'_>]) -> Result<()> {
        let mut parts: [_; MAX_PARTS] =
            array::from_fn(|at| part(*views.get(at).unwrap_or(&View::EMPTY)));
        let mut name = name_of(to);
        let message = self.outgoing(&mut name, &mut parts[..views.len()]);
        // SAFETY: the message points at a name and at readable views.
        checked(unsafe { libc::syscall(libc::SYS_sendmsg, self.raw(), &message, 0) }).map(drop)
    }

    /// Sends the first [`BATCH`] bursts or fewer, and returns how many left.
    pub(super) fn send_bursts<'a>(&self, bursts: impl Iterator<Item = Burst<'a>>) -> Result<usize> {
        let mut slots = zeroed!([(sockaddr_in6, iovec, Segmentation); BATCH]);
        let mut messages = zeroed!([mmsghdr; BATCH]);
        let mut count = 0;
        for ((name, bytes, control), burst) in slots.iter_mut().zip(bursts) {
            (*name, *bytes) = (name_of(burst.peer), part(burst.bytes.into()));
            messages[count].msg_hdr = self.outgoing(name, slice::from_mut(bytes));
            if burst.bytes.len() > burst.segment {
                let header = &mut control.header;
                (header.cmsg_level, header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
                header.cmsg_len = (size_of_val(header) + size_of::<u16>()) as _;
                control.len = burst.segment as u16;
                attach(&mut messages[count].msg_hdr, control);
            }
            count += 1;
        }
        // SAFETY: the first `count` messages point into `slots` and at readable bytes.
        checked(unsafe { libc::syscall(libc::SYS_sendmmsg, self.raw(), &mut messages, count, 0) })
    }

    /// Takes one message.
    #[inline]
    pub(super) fn receive<'a>(&self, room: &'a mut [u8]) -> Result<Burst<'a>> {
        let (mut name, mut control) = zeroed!((sockaddr_in6, Control));
        if !self.may_merge {
            let (start, mut name_len) = (room.as_mut_ptr(), size_of_val(&name) as libc::socklen_t);
            // SAFETY: `room` and the name are writable, and as long as is said.
            let len = checked(unsafe {
                libc::syscall(
                    libc::SYS_recvfrom,
                    self.raw(),
                    start,
                    room.len(),
                    0,
                    &mut name,
                    &mut name_len,
                )
            })?;
            return Ok(received(&name, &control, &room[..len]));
        }
        let len = self.receive_parts((&mut name, &mut control), [(&mut *room).into()], 0)?;
        Ok(received(&name, &control, &room[..len]))
    }

    /// Takes one message, where all are known to come from `peer`.
    #[inline]
    pub(super) fn receive_from<'a>(
        &self,
        peer: SocketAddr,
        room: &'a mut [u8],
    ) -> Result<Burst<'a>> {
        if self.may_merge {
            return self.receive(room);
        }
        let (len, _) = net::recv(&self.descriptor, &mut *room, RecvFlags::empty())?;
        Ok(Burst { peer, bytes: &room[..len], segment: len.max(1), is_marked: false })
    }

    /// Describes the next message and leaves it queued. Only its front is put in `room`.
    pub(super) fn peek<'a>(&self, room: &'a mut [u8]) -> Result<Burst<'a>> {
        let (mut name, mut control) = zeroed!((sockaddr_in6, Control));
        let (front, flags) = ((&mut room[..FRONT]).into(), libc::MSG_PEEK | libc::MSG_TRUNC);
        let len = self.receive_parts((&mut name, &mut control), [front], flags)?;
        Ok(received(&name, &control, &room[..len.min(room.len())]))
    }

    /// Takes the message that was peeked at, and puts all but `skipped` bytes in `room`.
    pub(super) fn receive_rest(&self, skipped: usize, room: ViewMut<'_>) -> bool {
        let ((mut name, mut control), mut front) = (zeroed!((sockaddr_in6, Control)), [0; FRONT]);
        let (len, front) = (skipped + room.len(), ViewMut::from(&mut front[..]).take(skipped));
        self.receive_parts((&mut name, &mut control), [front, room], 0) == Ok(len)
    }

    #[inline]
    fn receive_parts<const N: usize>(
        &self,
        (name, control): (&mut sockaddr_in6, &mut Control),
        parts: [ViewMut<'_>; N],
        flags: c_int,
    ) -> Result<usize> {
        let mut parts =
            parts.map(|room| iovec { iov_base: room.start().as_ptr().cast(), iov_len: room.len() });
        let mut message = message(name, &mut parts);
        attach(&mut message, control);
        // SAFETY: the message points at a name, a control message and views, all writable.
        checked(unsafe { libc::syscall(libc::SYS_recvmsg, self.raw(), &mut message, flags) })
    }

    /// Takes a message into each [`MAX_MESSAGE`] bytes of `room`, and returns how many there were.
    pub(super) fn receive_many(
        &self,
        room: &mut [u8],
        mut take: impl FnMut(Burst<'_>),
    ) -> Result<usize> {
        let mut slots = zeroed!([(sockaddr_in6, iovec, Control); BATCH]);
        let mut messages = zeroed!([mmsghdr; BATCH]);
        let mut count = 0;
        for ((name, bytes, control), room) in slots.iter_mut().zip(room.chunks_mut(MAX_MESSAGE)) {
            *bytes = iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
            messages[count].msg_hdr = message(name, slice::from_mut(bytes));
            attach(&mut messages[count].msg_hdr, control);
            count += 1;
        }
        let (call, no_timeout) = (libc::SYS_recvmmsg, ptr::null::<libc::timespec>());
        // SAFETY: the first `count` messages point into `slots` and `room`, which are writable.
        let count = checked(unsafe {
            libc::syscall(call, self.raw(), &mut messages, count, 0, no_timeout)
        })?;
        for (index, room) in room.chunks(MAX_MESSAGE).enumerate().take(count) {
            let (name, _, control) = &slots[index];
            take(received(name, control, &room[..messages[index].msg_len as usize]));
        }
        Ok(count)
    }

    /// Takes the oldest entry of the error queue.
    pub(super) fn complaint(&self) -> Option<Complaint> {
        let (mut name, mut control) = zeroed!((sockaddr_in6, Control<128>));
        let mut message = message(&mut name, &mut []);
        attach(&mut message, &mut control);
        // SAFETY: the message points at a name and a control message, both writable.
        let status = unsafe { libc::recvmsg(self.raw(), &mut message, libc::MSG_ERRQUEUE) };
        let is_error = |kind| {
            matches!(kind, (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR))
        };
        let error = control.messages().find(|&(kind, _)| is_error(kind)).map_or(&[][..], |it| it.1);
        let info =
            error.get(mem::offset_of!(libc::sock_extended_err, ee_info)..).unwrap_or_default();
        (status >= 0).then_some(match number(error) as c_int {
            libc::ECONNREFUSED => Complaint::Refused(address_in(&name)),
            libc::EMSGSIZE => {
                Complaint::TooBig { to: address_in(&name), mtu: number(info) as usize }
            }
            _ => Complaint::Other,
        })
    }
}

#[inline]
fn received<'a>(name: &sockaddr_in6, control: &Control, bytes: &'a [u8]) -> Burst<'a> {
    let (mut segment, mut class) = (bytes.len(), 0);
    for message in control.messages() {
        match message {
            ((libc::SOL_UDP, libc::UDP_GRO), value) => segment = number(value) as usize,
            ((libc::SOL_IP, libc::IP_TOS), &[value]) => class = value,
            ((libc::SOL_IPV6, libc::IPV6_TCLASS), value) => class = number(value) as u8,
            _ => {}
        }
    }
    Burst { peer: address_in(name), bytes, segment: segment.max(1), is_marked: class & ECN == ECN }
}
