//! Cuts a range of a peer's stream into datagrams, and numbers those that leave.

use cambric_hal::{Run, View};

use super::feedback::MEASURES_QUEUE;
use super::outbox::{Outbox, SendPool};
use super::peer::Numbers;
use super::sequence::Seq;
use super::wire::{HEADER_LEN, Header, flag};
use crate::features::SHORT_QUEUES;
use crate::hint::likely;

/// A shorter payload costs a device less to copy than to hold.
const WORTH_HOLDING: u32 = 256;

/// With `IS_SHORT`, the range is one short datagram.
pub(super) struct Cutter<'a, const IS_SHORT: bool> {
    /// That of the next datagram, and how many bytes that has.
    pub(super) header: &'a mut Header,
    pub(super) len: u32,
    /// The bytes of the range that are yet to leave.
    pub(super) left: u32,
    /// The stream from the next datagram on, as far as it lies together.
    pub(super) stretch: View<'a>,
    pub(super) outbox: &'a Outbox,
    pub(super) pool: &'a SendPool,
    pub(super) numbers: &'a mut Numbers,
    /// The most bytes in a datagram.
    pub(super) most: u32,
    /// After this many bytes, or half this many datagrams, waiting for an acknowledgement to ride on
    /// the peer's data could stall us.
    pub(super) ask_every: (u32, u32),
    pub(super) own_flags: u8,
    pub(super) is_time_fresh: bool,
}

impl<const IS_SHORT: bool> Cutter<'_, IS_SHORT> {
    #[inline]
    pub(super) fn offset(&self) -> Seq {
        Seq(self.header.offset.get())
    }

    /// Completes the header of the next datagram, which is so far that of an empty one.
    #[inline]
    pub(super) fn cut(&mut self) {
        self.len = if IS_SHORT { self.left } else { self.most.min(self.left) };
        let (stamp, numbers) = (Seq(self.header.stamp.get()) + self.len, &*self.numbers);
        self.header.stamp = stamp.0.into();
        if !likely(
            stamp - numbers.asked.1 < self.ask_every.0
                && (numbers.sent + 1 - numbers.asked.0).wrapping_mul(2) < self.ask_every.1
                && !(numbers.must_ask && self.len == self.left),
        ) {
            let is_full = !IS_SHORT && self.len >= self.most - self.most / 8;
            self.header.flags |= flag::ASK;
            self.header.time |=
                u32::from(SHORT_QUEUES && is_full && self.is_time_fresh) * MEASURES_QUEUE;
        }
    }
}

impl<const IS_SHORT: bool> Run<HEADER_LEN> for Cutter<'_, IS_SHORT> {
    #[inline]
    fn header(&self) -> &[u8; HEADER_LEN] {
        zerocopy::transmute_ref!(&*self.header)
    }

    #[inline]
    fn payload(&self) -> View<'_> {
        if IS_SHORT { self.stretch } else { self.stretch.take(self.len as usize) }
    }

    #[inline]
    fn left(&self) -> usize {
        match self.stretch.len() {
            len if IS_SHORT => len,
            len if len < self.left as usize => len - len % self.most as usize,
            _ => self.left as usize,
        }
    }

    #[inline]
    fn may_hold(&self) -> bool {
        self.pool.is_held() && self.len >= WORTH_HOLDING
    }

    fn home(&self) -> Option<View<'_>> {
        self.outbox.home(self.pool, self.offset())
    }

    #[inline]
    fn may_spread(&self) -> bool {
        self.header.flags & flag::ASK == 0
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn advance(&mut self) -> bool {
        self.numbers.sent += 1;
        self.left -= self.len;
        if !likely(self.may_spread()) {
            self.numbers.asked = (self.numbers.sent, Seq(self.header.stamp.get()));
            self.numbers.must_ask &= self.left != 0;
            self.header.time &= !MEASURES_QUEUE;
        }
        if IS_SHORT || self.left == 0 {
            return false;
        }
        self.header.flags = self.own_flags;
        self.header.number = (self.numbers.sent + 1).0.into();
        self.header.offset = (self.offset() + self.len).0.into();
        self.stretch = self.stretch.skip(self.len as usize);
        self.cut();
        self.stretch.len() >= self.len as usize
    }
}
