//! The ways to reach an endpoint.

use core::net::SocketAddr;

/// One way to reach an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// A UDP or TCP port. An address keeps an IPv6 scope only if it is link-local, and no flow
    /// label.
    Ip(SocketAddr),
    /// Shared memory.
    Shm {
        /// Equal for processes that can share memory. Zero means the reader's own host.
        host: u64,
        /// The endpoint on that host.
        name: u64,
    },
    /// An InfiniBand or RoCE datagram queue pair.
    Verbs {
        /// The port's GID.
        gid: [u8; 16],
        /// The port's LID, or 0 on RoCE.
        lid: u16,
        /// The queue-pair number.
        qpn: u32,
    },
    /// An EFA queue pair.
    Efa {
        /// The device's GID.
        gid: [u8; 16],
        /// The queue-pair number.
        qpn: u16,
    },
    /// A numbered node: on the simulator, or on a device of your own.
    Node(u64),
}

impl Path {
    /// The shared-memory endpoint that was opened on this host under `name`.
    pub fn shm_named(name: &str) -> Self {
        // FNV-1a. It is part of the address format, so it must never change.
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self::Shm { host: 0, name: name.bytes().fold(0xcbf2_9ce4_8422_2325, step) }
    }

    /// Whether both paths are of one transport.
    pub fn same_kind(&self, other: &Self) -> bool {
        core::mem::discriminant(self) == core::mem::discriminant(other)
    }
}
