//! The lossy device that the reliable link drives.
// The trait declares an unsafe method; its default body only copies.
#![allow(unsafe_code)]

use core::ops::Range;

use crate::{Address, Full, Instant, Path, View, ViewMut, Wait};

/// What a [`Datagram`] device can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramLimits {
    /// The transport's name, for people: `udp`, `verbs`, ...
    pub name: &'static str,
    /// The largest datagram that the interface sends or receives. A path may allow less.
    pub max_datagram: usize,
    /// How many datagrams of that size can arrive between two polls without one being dropped.
    pub receive_depth: usize,
    /// Whether damaged datagrams are dropped before they get here.
    pub checksummed: bool,
    /// Whether nothing but the time between polls delays a datagram in this host. If that holds at
    /// both ends, queues are kept to microseconds, and otherwise to milliseconds.
    pub is_prompt: bool,
    /// Whether it gains by [holding](Run::may_hold) payloads instead of copying them.
    pub holds: bool,
}

impl DatagramLimits {
    /// The limits of a device that checks nothing. Set the other fields as they apply.
    pub const fn new(name: &'static str, max_datagram: usize, receive_depth: usize) -> Self {
        let (checksummed, is_prompt, holds) = (false, false, false);
        Self { name, max_datagram, receive_depth, checksummed, is_prompt, holds }
    }
}

/// Datagrams for one peer, each a header of `N` bytes and the next piece of one payload. All but
/// the last are as long as the first. The methods describe the one that is to be sent next.
pub trait Run<const N: usize> {
    /// Its header.
    fn header(&self) -> &[u8; N];

    /// Its piece of the payload.
    fn payload(&self) -> View<'_>;

    /// The bytes of payload in it and in all that follow.
    fn left(&self) -> usize;

    /// Whether its payload may be sent from where it is, after the call has returned.
    fn may_hold(&self) -> bool;

    /// The block of the link's own memory that its payload lies in, unless that is in a user's
    /// buffer. A block never moves, and outlasts the device.
    fn home(&self) -> Option<View<'_>>;

    /// Whether it may be sent from another port, to take another path. Nothing answers it there.
    fn may_spread(&self) -> bool;

    /// Counts it as sent, and returns whether another follows.
    fn advance(&mut self) -> bool;
}

/// Where [`Datagram::poll`] reports what happened.
pub trait DatagramSink {
    /// A datagram arrived. Its buffer goes back to the device when this returns.
    fn datagram(&mut self, from: &Path, datagram: &[u8]);

    /// Datagrams arrived together, end to end. Each has `len` bytes, but the last may have fewer.
    fn datagrams(&mut self, from: &Path, bytes: &[u8], len: usize) {
        let mut rest = bytes;
        while !rest.is_empty() {
            let (datagram, after) = rest.split_at(len.clamp(1, rest.len()));
            let taken = self.burst(from, datagram, after.chunks(datagram.len()));
            rest = after.get(taken * datagram.len()..).unwrap_or_default();
        }
    }

    /// As [`datagram`](Self::datagram), where the `next` ones have arrived too. The sink may take
    /// some from their front, which spares it work and copies, and returns how many.
    #[inline]
    fn burst<'a>(
        &mut self,
        from: &Path,
        datagram: &'a [u8],
        _next: impl Iterator<Item = &'a [u8]>,
    ) -> usize {
        self.datagram(from, datagram);
        0
    }

    /// How many bytes of a bulk payload are expected next. Without many, it does not pay to call
    /// [`unread`](Self::unread).
    fn expected(&self) -> usize {
        0
    }

    /// A long datagram is still in the device. `datagram` has its length, but only its first 64
    /// bytes. To spare a copy, the sink may call `read` with a count of those to skip and room for
    /// all the rest. Unless that answers `true`, the datagram is then reported as usual.
    fn unread(
        &mut self,
        _from: &Path,
        _datagram: &[u8],
        _read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
    }

    /// A router has marked this datagram for congestion (ECN). It is reported as usual too, and
    /// only its first 64 bytes are looked at here.
    fn marked(&mut self, _datagram: &[u8]) {}

    /// A datagram was dropped for its checksum or its length.
    fn damaged(&mut self) {}

    /// The far end says that nothing listens at `to`.
    fn unreachable(&mut self, to: &Path);

    /// The path to `to` carries at most `max_datagram` bytes.
    fn too_big(&mut self, to: &Path, max_datagram: usize);
}

/// Sends datagrams that may be lost, repeated or reordered. It keeps no state for a sender.
pub trait Datagram {
    /// Where peers reach this device.
    fn path(&self) -> Path;

    /// Adds to its address any other paths by which peers reach it.
    fn with_further_paths(&self, address: Address) -> Address {
        address
    }

    /// A peer's address as this host should dial it.
    fn localise(&self, address: &Address) -> Address {
        *address
    }

    /// What it can carry.
    fn limits(&self) -> DatagramLimits;

    /// Whether `path` is of a kind that it can send to.
    fn reaches(&self, path: &Path) -> bool;

    /// Copies one datagram, `parts` end to end, out or into a batch that the next flush sends.
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full>;

    /// As [`send`](Self::send), for one or more datagrams from the front of `run`, which it
    /// [advances](Run::advance) past each.
    ///
    /// # Safety
    /// A payload that it may hold stays as it is until [`held`](Self::held) has passed it or the
    /// device is dropped.
    #[inline]
    unsafe fn send_run<const N: usize>(
        &mut self,
        to: &Path,
        run: &mut impl Run<N>,
    ) -> Result<(), Full> {
        loop {
            self.send(to, &[run.header()[..].into(), run.payload()])?;
            if !run.advance() {
                return Ok(());
            }
        }
    }

    /// The payloads that it still holds, numbered in the order in which it took them.
    fn held(&mut self) -> Range<u64> {
        0..0
    }

    /// The `receive_depth` at `to` allows only `in_flight` bytes at a time, and that is what limits
    /// the speed. A device may tell its user so.
    fn held_back(&mut self, _to: &Path, _in_flight: usize) {}

    /// Sends what has been batched.
    fn flush(&mut self);

    /// Flushes, and reports up to about `budget` datagrams to `sink`.
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink);

    /// Flushes and arms the device's signal, as [`Device::prepare_wait`](crate::Device::prepare_wait) does.
    fn prepare_wait(&mut self) -> Wait;

    /// The descriptor that turns readable when the signal fires, where there is one.
    fn wait_descriptor(&self) -> Option<i32> {
        None
    }
}
