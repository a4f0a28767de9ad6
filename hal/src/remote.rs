//! Registered memory, and transfers that a device performs by itself.

use core::ptr::NonNull;

use crate::Error;

bitflags::bitflags! {
    /// What peers may do to a range of memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Peers may read it.
        const READ = 1;
        /// Peers may write it.
        const WRITE = 1 << 1;
    }
}

/// A range of memory to register with a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// The first byte.
    pub start: NonNull<u8>,
    /// The number of bytes, never zero.
    pub len: usize,
    /// Whether the device may write it on our own behalf.
    pub writable: bool,
    /// What peers may do to it through the device.
    pub remote: Access,
    /// Whether peers may map it. If not, they reach it only by transfers, which are cheap to end.
    pub is_mappable: bool,
    /// Set if no work of our own will name the registration. A device that may use a key again can
    /// then give it a [`remote_address`](Registration::remote_address) that none had before.
    pub is_for_peers_only: bool,
    /// Set if the CPU cannot touch the range. A device that cannot register it this way refuses,
    /// and one that does is only ever asked to [transfer](crate::Rdma::transfer) it.
    pub dmabuf: Option<Dmabuf>,
}

/// Where a range lies in a Linux dmabuf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dmabuf {
    /// The descriptor, which stays its owner's.
    pub descriptor: i32,
    /// The offset of the range's first byte.
    pub offset: u64,
}

impl Memory {
    /// Describes a range. Nothing is promised about it until it is registered.
    pub fn new(start: NonNull<u8>, len: usize, writable: bool, remote: Access) -> Self {
        Self {
            start,
            len,
            writable,
            remote,
            is_mappable: true,
            is_for_peers_only: false,
            dmabuf: None,
        }
    }
}

/// A device's receipt for registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration {
    /// Names the registration to the device that made it.
    pub local_key: u64,
    /// Names it to peers.
    pub remote_key: u64,
    /// The address that peers give for its first byte.
    pub remote_address: u64,
}

impl Registration {
    /// A receipt for memory that peers know by `(remote_key, remote_address)`.
    pub const fn new(local_key: u64, (remote_key, remote_address): (u64, u64)) -> Self {
        Self { local_key, remote_key, remote_address }
    }
}

/// Which way a [`Transfer`] moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory into ours.
    Read,
    /// From our memory into the peer's.
    Write {
        /// Handed to the peer's [`Sink::immediate`](crate::Sink::immediate) once the bytes are in.
        immediate: Option<u32>,
    },
}

/// A remote read or write.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Which way the bytes move.
    pub direction: Direction,
    /// The first local byte.
    pub start: NonNull<u8>,
    /// The number of bytes, from 1 to the route's `max_transfer`.
    pub len: usize,
    /// The [`Registration::local_key`] that covers the local bytes.
    pub local_key: u64,
    /// The first remote byte, counted from the peer's [`Registration::remote_address`].
    pub remote_address: u64,
    /// The peer's [`Registration::remote_key`].
    pub remote_key: u64,
}

impl Transfer {
    /// How a device ends a transfer that it accepted and cannot make: a read, or a write that has
    /// not begun. The engine then uses packets.
    pub const DECLINED: Error = Error::Unsupported("a transfer that the device has handed back");

    /// Moves the bytes at `(start, len, local_key)` to or from `(remote_key, remote_address)`.
    pub const fn new(
        direction: Direction,
        (start, len, local_key): (NonNull<u8>, usize, u64),
        (remote_key, remote_address): (u64, u64),
    ) -> Self {
        Self { direction, start, len, local_key, remote_address, remote_key }
    }
}
