//! Which optional parts are built. `Cargo.toml` says what each is.
//!
//! The engine tests these constants instead of using `#[cfg]`, so every build is checked by the
//! compiler in full, and the optimiser drops what cannot be reached.

use cambric_hal::Error;

pub(crate) const ACCESSES: bool = cfg!(feature = "accesses");
pub(crate) const BULK: bool = cfg!(feature = "bulk");
pub(crate) const CONNECTIONS: bool = cfg!(feature = "connections");
pub(crate) const COUNTERS: bool = cfg!(feature = "counters");
pub(crate) const DEADLINES: bool = cfg!(feature = "deadlines");
pub(crate) const DROP_COUNTERS: bool = cfg!(feature = "drop-counters");
pub(crate) const EVICTION: bool = cfg!(feature = "eviction");
pub(crate) const FLOATS: bool = cfg!(feature = "floats");
pub(crate) const GROWTH: bool = cfg!(feature = "growth");
pub(crate) const MULTIPATH: bool = cfg!(feature = "multipath");
pub(crate) const POOL_OPTIONS: bool = cfg!(feature = "pool-options");
pub(crate) const IPV6: bool = cfg!(feature = "ipv6");
pub(crate) const SHORT_QUEUES: bool = cfg!(feature = "short-queues");
pub(crate) const PING: bool = cfg!(feature = "ping");
pub(crate) const VLAN: bool = cfg!(feature = "vlan");
pub(crate) const FAST_PATHS: bool = cfg!(feature = "fast-paths");
pub(crate) const RDMA: bool = cfg!(feature = "rdma");
/// Whether there is an operating system, whose processes fork and exit.
pub(crate) const HOSTED: bool = cfg!(unix);
/// Whether one write or read may have a list of ranges. That makes the records of transfers longer.
pub(crate) const LISTS: bool = BULK && FAST_PATHS && HOSTED;
/// Whether a device may keep a send's buffer instead of copying it.
pub(crate) const LOANS: bool = FAST_PATHS || RDMA;

const fn need(is_built: bool, what: &'static str) -> Result<(), Error> {
    if is_built { Ok(()) } else { Err(Error::Unsupported(what)) }
}

pub(crate) const NEED_ACCESSES: Result<(), Error> =
    need(ACCESSES, "this, without the `accesses` feature");
pub(crate) const NEED_BULK: Result<(), Error> = need(BULK, "this, without the `bulk` feature");
pub(crate) const NEED_CONNECTIONS: Result<(), Error> =
    need(CONNECTIONS, "this, without the `connections` feature");
pub(crate) const NEED_COUNTERS: Result<(), Error> =
    need(COUNTERS, "this, without the `counters` feature");
pub(crate) const NEED_DEADLINES: Result<(), Error> =
    need(DEADLINES, "this, without the `deadlines` feature");
pub(crate) const NEED_FLOATS: Result<(), Error> =
    need(FLOATS, "this, without the `floats` feature");
pub(crate) const NEED_POOL_OPTIONS: Result<(), Error> =
    need(POOL_OPTIONS, "this, without the `pool-options` feature");
pub(crate) const NEED_RDMA: Result<(), Error> = need(RDMA, "this, without the `rdma` feature");
