//! A driver of Ethernet frames on AF_XDP, which shares an interface and its address with the kernel.
//!
//! The kernel goes on answering ARP and pings, and gets every frame that is not for our UDP port.
//! A packet socket lets us overhear ARP.

mod program;
mod queue;

use std::net::{IpAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{mem, thread};

use cambric_core::link::EthernetConfig;
use cambric_hal::{Card, Checksum, Error, Frame, Frames, Full, Owner, Wait};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use self::program::Program;
use self::queue::Queue;
use super::ip::{Attachment, IpConfig};
use super::signals::Signals;
use crate::memory::file::os_error;
use crate::memory::fork::{Descriptor, Origin};

/// A caller that spins looks for ARP once in this many polls, or in as many after a question.
const POLLS_PER_ARP: u64 = 1024;
/// Being watched slows every frame, so that ends after this many polls without a wait.
const POLLS_WATCHED: u64 = 64 * POLLS_PER_ARP;

const ARP: [u8; 2] = (libc::ETH_P_ARP as u16).to_be_bytes();

/// One UDP port of an interface, as a driver of [`Frames`].
pub struct Xdp {
    program: Program,
    queues: Vec<Queue>,
    /// Where the next poll starts, so that no queue starves.
    turn: usize,
    arp: Descriptor,
    /// Counts them since the last wait.
    polls: u64,
    /// How many more of them look for the answer to a question that we have asked by ARP.
    eager_polls: u64,
    signals: Signals,
    /// How many of the queues are among the `signals`.
    watched: usize,
    card: Card,
    is_veth: bool,
    origin: Origin,
    /// Keeps other programs from the port.
    _port: Descriptor,
}

fn failure(what: &'static str, if_denied: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| {
        os_error(if matches!(errno, Errno::PERM | Errno::ACCESS) { if_denied } else { what }, errno)
    }
}

const NEEDS_RAW: &str = "xdp needs the CAP_NET_RAW privilege";

impl Xdp {
    /// Takes a port on the interface that `config` names, and says where that is on its network.
    pub fn open(config: &IpConfig) -> Result<(Self, EthernetConfig), Error> {
        // Attaching a program may reset a card, so none is picked by default.
        if config.interface.is_none() && config.bind.is_none_or(|ip| ip.is_unspecified()) {
            return Err(Error::Invalid("xdp needs an interface, or an address to bind"));
        } else if config.advertise.is_some() {
            return Err(Error::Unsupported("an advertised address on xdp"));
        }
        let place = config.place()?;
        let IpAddr::V4(ip) = place.advertise.ip() else {
            return Err(Error::Unsupported("xdp on an interface without an IPv4 address"));
        };
        let link = Attachment::of(ip).map_err(|errno| os_error("cannot read the routes", errno))?;
        let mac = link.mac.ok_or(Error::Unsupported("xdp on an interface that is not Ethernet"))?;
        let arp =
            overhear_arp(link.index).map_err(failure("cannot open a packet socket", NEEDS_RAW))?;
        let (port, own) = reserve_port(SocketAddrV4::new(ip, config.port))?;
        let program =
            Program::attach(link.index, link.queues, own).map_err(|errno| match errno {
                Errno::BUSY | Errno::EXIST => {
                    os_error("the interface has an XDP program already", errno)
                }
                _ => failure(
                    "cannot attach an XDP program",
                    "xdp needs the CAP_BPF and CAP_NET_ADMIN privileges",
                )(errno),
            })?;
        let mut card = Card::new(mac, queue::RECEIVES - queue::REFILL);
        card.name = "xdp";
        card.mtu = place.mtu.min(queue::MTU);
        let mut xdp = Self {
            program,
            queues: Vec::new(),
            turn: 0,
            arp,
            polls: 0,
            eager_polls: 0,
            signals: Signals::new()?,
            watched: 0,
            card,
            is_veth: link.is_veth,
            origin: Origin::here(),
            _port: port,
        };
        xdp.signals.add(Some(xdp.arp.as_fd().as_raw_fd()))?;
        for number in 0..link.queues {
            match xdp.add_queue(link.index, number) {
                // The queues from here on are not in use.
                Err(Error::Device { code: libc::EINVAL, .. }) if number > 0 => break,
                added => added?,
            }
        }
        let mut ethernet = EthernetConfig::new(own, link.prefix_len);
        ethernet.gateway = link.gateway;
        ethernet.traffic_class = config.traffic_class;
        ethernet.answers_arp = false;
        Ok((xdp, ethernet))
    }

    fn add_queue(&mut self, interface: u32, number: u32) -> Result<(), Error> {
        let mut opened = Queue::open(interface, number);
        // The kernel frees the queue of a closed socket a moment later.
        for _ in 0..200 {
            let Err(Errno::BUSY) = opened else { break };
            thread::sleep(Duration::from_millis(10));
            opened = Queue::open(interface, number);
        }
        let queue = opened.map_err(|errno| match errno {
            Errno::NOBUFS => {
                os_error("xdp locks 2 to 3 MiB for each queue: raise ulimit -l", errno)
            }
            _ => failure("cannot open an AF_XDP socket", NEEDS_RAW)(errno),
        })?;
        let directed = self.program.direct(number, queue.descriptor());
        directed.map_err(|errno| os_error("cannot give the XDP program a socket", errno))?;
        self.queues.push(queue);
        Ok(())
    }
}

fn reserve_port(at: SocketAddrV4) -> Result<(Descriptor, SocketAddrV4), Error> {
    let mut own = at;
    let socket = Descriptor::open(|| {
        let socket = UdpSocket::bind(at)?;
        socket.local_addr().map(|bound| own.set_port(bound.port())).map(|()| socket.into())
    });
    let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
    Ok((socket.map_err(errno).map_err(super::udp::failure)?, own))
}

#[allow(unsafe_code)]
fn overhear_arp(interface: u32) -> Result<Descriptor, Errno> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket =
        Descriptor::open(|| net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None))?;
    // SAFETY: the structure is all integers.
    let mut name: libc::sockaddr_ll = unsafe { mem::zeroed() };
    name.sll_family = libc::AF_PACKET as _;
    name.sll_protocol = u16::from_ne_bytes(ARP);
    name.sll_ifindex = interface as _;
    let (raw, len) = (socket.as_fd().as_raw_fd(), size_of_val(&name) as _);
    // SAFETY: the name has that length, and is only read.
    match unsafe { libc::bind(raw, (&raw const name).cast(), len) } {
        0 => Ok(socket),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// Whether a frame's UDP checksum is only the sum of its pseudo-header, as the kernel leaves it for
/// a card. A veth passes that on, since the frame has never left memory.
fn is_unfinished(frame: &[u8]) -> bool {
    let Some(headers) = frame.first_chunk::<42>() else { return false };
    let word = |at: usize| u32::from(u16::from_be_bytes([headers[at], headers[at + 1]]));
    let sum = [26, 28, 30, 32, 38].map(word).iter().sum::<u32>() + u32::from(headers[23]);
    sum % 0xffff == word(40) % 0xffff
}

/// In a forked child it neither sends nor receives, since the rings are still the parent's.
impl Frames for Xdp {
    fn card(&self) -> Card {
        self.card
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        if self.origin.is_inherited() {
            return Err(Full);
        }
        self.queues[0].push(len, |frame| {
            fill(frame);
            if frame.get(12..14) == Some(&ARP) {
                self.eager_polls = POLLS_PER_ARP;
            }
        })
    }

    fn flush(&mut self) {
        if !self.origin.is_inherited() {
            self.queues[0].flush();
        }
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        self.receive_burst(budget, |burst| Frame::hand_over(burst, &mut take));
    }

    fn receive_burst(&mut self, budget: usize, mut take: impl FnMut(&mut [Frame<'_>])) {
        if self.origin.is_inherited() {
            return;
        }
        let mut count = 0;
        for _ in 0..self.queues.len() {
            self.turn = if self.turn + 1 < self.queues.len() { self.turn + 1 } else { 0 };
            let is_verified = |frame: &[u8]| self.is_veth && is_unfinished(frame);
            count += self.queues[self.turn].receive(is_verified, &mut take);
            if count >= budget {
                break;
            }
        }
        if self.eager_polls > 0 || self.polls.is_multiple_of(POLLS_PER_ARP) {
            self.eager_polls = self.eager_polls.saturating_sub(1);
            let mut frame = [0; 64];
            for _ in 0..budget.max(1) {
                let Ok((len, _)) = net::recv(&self.arp, &mut frame, RecvFlags::empty()) else {
                    break;
                };
                take(&mut [Frame::new(&frame[..len], false)]);
            }
        }
        self.polls += 1;
        if self.polls == POLLS_WATCHED {
            let watched = &self.queues[..mem::take(&mut self.watched)];
            watched.iter().for_each(|queue| self.signals.remove(queue.descriptor()));
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.origin.is_inherited() {
            return Wait::FOREVER;
        }
        self.polls = 0;
        let watch = |queue: &&Queue| self.signals.add(Some(queue.descriptor())).is_ok();
        self.watched += self.queues[self.watched..].iter().take_while(watch).count();
        if self.queues[0].owes_kick || self.watched < self.queues.len() {
            Wait::Ready
        } else {
            Wait::FOREVER
        }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.signals.descriptor())
    }
}
