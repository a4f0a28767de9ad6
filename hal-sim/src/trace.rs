//! What happened to each packet.

use std::collections::VecDeque;
use std::fmt;

use cambric_hal::Instant;

/// One step in the life of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// A device took it.
    Sent,
    /// It reached the receiver's queue.
    Arrived,
    /// It was lost: by chance, to a partition, a checksum or the path's MTU, or with its receiver.
    Lost,
    /// The switch port had no room for it.
    Overflowed,
    /// The receiver's queue had no room for it.
    Overran,
    /// It met receiver-not-ready.
    NotReady,
    /// A remote read took its bytes.
    Read,
    /// A remote write stored its bytes.
    Written,
}

/// One line of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// When it happened.
    pub at: Instant,
    /// The sending node.
    pub from: u64,
    /// The receiving node.
    pub to: u64,
    /// What happened.
    pub fate: Fate,
    /// The length of the packet.
    pub len: usize,
    kept: usize,
    head: [u8; Self::HEAD],
}

impl Record {
    /// How many bytes of a packet are kept.
    pub const HEAD: usize = 128;

    /// The first bytes of the packet.
    pub fn head(&self) -> &[u8] {
        &self.head[..self.kept]
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, fate, len, .. } = self;
        let micros = self.at.as_nanos() as f64 / 1e3;
        write!(f, "{micros:>14.3} us  {from} > {to}  {:<10} {len:>6} B ", format!("{fate:?}"))?;
        for (index, byte) in self.head().iter().take(40).enumerate() {
            write!(f, "{}{byte:02x}", if index % 4 == 0 { " " } else { "" })?;
        }
        Ok(())
    }
}

/// How many packets met each [`Fate`] since the network was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Packets that devices took.
    pub sent: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Packets that reached a receiver's queue.
    pub arrived: u64,
    /// Packets lost on the way.
    pub lost: u64,
    /// Datagrams dropped at a full switch port.
    pub overflowed: u64,
    /// Datagrams dropped at a full receive queue.
    pub overran: u64,
    /// Times that a receiver was not ready.
    pub not_ready: u64,
    /// Remote reads and writes that devices performed.
    pub transfers: u64,
}

/// The latest records, and totals over all of them.
pub(crate) struct Trace {
    pub(crate) records: VecDeque<Record>,
    pub(crate) capacity: usize,
    pub(crate) totals: Totals,
}

impl Trace {
    pub(crate) fn new() -> Self {
        Self { records: VecDeque::new(), capacity: 256, totals: Totals::default() }
    }

    /// Notes a packet of `len` bytes that starts with `bytes`.
    pub(crate) fn note(&mut self, at: Instant, way: Way, fate: Fate, bytes: &[u8], len: usize) {
        let totals = &mut self.totals;
        *match fate {
            Fate::Sent => {
                totals.sent_bytes += len as u64;
                &mut totals.sent
            }
            Fate::Arrived => &mut totals.arrived,
            Fate::Lost => &mut totals.lost,
            Fate::Overflowed => &mut totals.overflowed,
            Fate::Overran => &mut totals.overran,
            Fate::NotReady => &mut totals.not_ready,
            Fate::Read | Fate::Written => &mut totals.transfers,
        } += 1;
        let (mut head, kept) = ([0; Record::HEAD], bytes.len().min(Record::HEAD));
        head[..kept].copy_from_slice(&bytes[..kept]);
        self.records.push_back(Record { at, from: way.from, to: way.to, fate, len, kept, head });
        while self.records.len() > self.capacity {
            self.records.pop_front();
        }
    }
}

/// One direction between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Way {
    pub(crate) from: u64,
    pub(crate) to: u64,
}

impl Way {
    pub(crate) fn back(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}
