//! The XDP program, which takes one UDP port's frames from the kernel and leaves it all others.
#![allow(unsafe_code)]

use std::net::SocketAddrV4;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use rustix::io::{Errno, Result};

use crate::memory::fork::{Descriptor, Origin};

// From <linux/bpf.h>.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const LINK_DETACH: u32 = 34;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const XDP_PASS: i32 = 2;
const REDIRECT_MAP: i32 = 51;

mod code {
    pub(super) const LOAD_8: u8 = 0x71;
    pub(super) const LOAD_16: u8 = 0x69;
    pub(super) const LOAD_32: u8 = 0x61;
    /// It takes two places.
    pub(super) const LOAD_MAP: u8 = 0x18;
    pub(super) const COPY: u8 = 0xbf;
    pub(super) const SET: u8 = 0xb7;
    pub(super) const ADD: u8 = 0x07;
    pub(super) const IF_ABOVE: u8 = 0x2d;
    pub(super) const IF_EQUAL: u8 = 0x16;
    pub(super) const IF_UNEQUAL: u8 = 0x56;
    pub(super) const IF_ANY_BIT: u8 = 0x46;
    pub(super) const CALL: u8 = 0x85;
    pub(super) const EXIT: u8 = 0x95;
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

/// A jump with this offset leaves the frame to the kernel.
const PASS: i16 = i16::MAX;

const fn op(code: u8, target: u8, source: u8, offset: i16, value: i32) -> Instruction {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction { code, registers, offset, value }
}

/// Register 1 starts as the context. Then 2 is the frame, 3 its end, and 4 scratch.
fn instructions(own: SocketAddrV4, sockets: RawFd) -> Vec<Instruction> {
    use code::*;
    let short = |value: u16| i32::from(value.to_be());
    let needs = |len| [op(COPY, 4, 2, 0, 0), op(ADD, 4, 0, 0, len), op(IF_ABOVE, 4, 3, PASS, 0)];
    let has = |load, at, value| [op(load, 4, 2, at, 0), op(IF_UNEQUAL, 4, 0, PASS, value)];
    let is_to_us = [
        &[op(LOAD_32, 2, 1, 0, 0), op(LOAD_32, 3, 1, 4, 0)][..],
        &needs(42),
        &has(LOAD_16, 12, short(0x0800)),
        &has(LOAD_8, 14, 0x45),
        &has(LOAD_32, 30, i32::from_ne_bytes(own.ip().octets())),
        &[op(LOAD_16, 4, 2, 20, 0), op(IF_ANY_BIT, 4, 0, PASS, short(0x3fff))],
    ];
    // ICMP's "destination unreachable" quotes the datagram that we sent.
    let is_our_error = [
        &needs(64)[..],
        &has(LOAD_8, 23, libc::IPPROTO_ICMP),
        &has(LOAD_8, 34, 3),
        &has(LOAD_8, 51, libc::IPPROTO_UDP),
        &[op(LOAD_16, 5, 2, 62, 0)],
    ]
    .concat();
    let udp_skips = op(IF_EQUAL, 4, 0, is_our_error.len() as i16, libc::IPPROTO_UDP);
    let port = [op(LOAD_16, 5, 2, 36, 0), op(LOAD_8, 4, 2, 23, 0), udp_skips];
    let redirect = [
        op(IF_UNEQUAL, 5, 0, PASS, short(own.port())),
        // To the socket of the queue that it came by.
        op(LOAD_32, 2, 1, 16, 0),
        op(LOAD_MAP, 1, 1, 0, sockets),
        op(0, 0, 0, 0, 0),
        op(SET, 3, 0, 0, XDP_PASS),
        op(CALL, 0, 0, 0, REDIRECT_MAP),
        op(EXIT, 0, 0, 0, 0),
    ];
    let mut all = [&is_to_us.concat()[..], &port, &is_our_error, &redirect].concat();
    for (to_end, jump) in (0..).zip(all.iter_mut().rev()).filter(|(_, it)| it.offset == PASS) {
        jump.offset = to_end;
    }
    all.extend([op(SET, 0, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)]);
    all
}

/// # Safety
/// `attributes` is the front of the command's `bpf_attr`, and any pointer in it is valid.
unsafe fn bpf<T>(command: u32, attributes: &T) -> Result<RawFd> {
    // SAFETY: the kernel reads that many bytes, and takes the rest for zeros.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, command, ptr::from_ref(attributes), size_of::<T>()) };
    match status {
        0.. => Ok(status as RawFd),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// # Safety
/// As for [`bpf`], with a command that makes a descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> Result<Descriptor> {
    // SAFETY: the caller's promise, and nothing else owns a new descriptor.
    Descriptor::open(|| unsafe { bpf(command, attributes).map(|raw| OwnedFd::from_raw_fd(raw)) })
}

fn raw(descriptor: &Descriptor) -> u32 {
    descriptor.as_fd().as_raw_fd() as u32
}

fn address<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).cast::<u8>().expose_provenance() as u64
}

/// It is detached when this is dropped, or when the process dies.
#[derive(Debug)]
pub(super) struct Program {
    sockets: Descriptor,
    link: Descriptor,
    origin: Origin,
}

impl Program {
    pub(super) fn attach(interface: u32, queues: u32, own: SocketAddrV4) -> Result<Self> {
        #[repr(C)]
        struct Load([u32; 2], [u64; 2]);
        // SAFETY: each command gets its fields in order, and the program outlives its loading.
        unsafe {
            let sockets = create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, queues])?;
            let code = instructions(own, raw(&sockets) as RawFd);
            let pointers = [address(&code[..]), address(c"MIT")];
            let program = create(PROG_LOAD, &Load([PROG_TYPE_XDP, code.len() as u32], pointers))?;
            let link = create(LINK_CREATE, &[raw(&program), interface, ATTACH_XDP])?;
            Ok(Self { sockets, link, origin: Origin::here() })
        }
    }

    /// Has the frames of `queue` go to `socket`.
    pub(super) fn direct(&self, queue: u32, socket: RawFd) -> Result<()> {
        #[repr(C)]
        struct Update([u32; 2], [u64; 2]);
        let update = Update([raw(&self.sockets), 0], [address(&queue), address(&socket)]);
        // SAFETY: the key and the value have the four bytes that the map was made for.
        unsafe { bpf(MAP_UPDATE_ELEM, &update).map(drop) }
    }
}

impl Drop for Program {
    /// Closing is not enough, since a child that is being spawned has a copy of the descriptor.
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: the command takes only the descriptor.
            let _ = unsafe { bpf(LINK_DETACH, &raw(&self.link)) };
        }
    }
}
