//! The Ethernet drivers that the core's Ethernet link drives.
// The traits declare unsafe methods; their default bodies only copy.
#![allow(unsafe_code)]

use crate::{Error, Full, View, Wait};

/// What a network card is and can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// The transport's name, for people.
    pub name: &'static str,
    /// Its hardware address.
    pub mac: [u8; 6],
    /// The most bytes that follow a frame's 14-byte header.
    pub mtu: usize,
    /// How many frames can arrive between two polls without one being dropped.
    pub receive_depth: usize,
    /// Whether it can finish a [partial](Checksum::Partial) UDP checksum.
    pub finishes_checksums: bool,
    /// Whether it can send a payload from a posted buffer or the domain's memory, by
    /// [`Frames::gather`].
    pub gathers: bool,
    /// The longest frame that it can cut up, by [`Frames::send_segmented`], or 0. It must also
    /// finish checksums.
    pub max_segmented: usize,
}

impl Card {
    /// A card for 1,500-byte packets, with no offload. Set the other fields as they apply.
    pub const fn new(mac: [u8; 6], receive_depth: usize) -> Self {
        let (name, finishes_checksums, gathers, max_segmented) = ("ethernet", false, false, 0);
        Self { name, mac, mtu: 1500, receive_depth, finishes_checksums, gathers, max_segmented }
    }
}

/// What a frame that is being sent still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// Nothing.
    Complete,
    /// It is UDP, from byte 34 on, and bytes 40 and 41 hold the sum of the pseudo-header. The card
    /// sums from byte 34 to the end and stores the complement there.
    Partial,
}

/// Whom a received frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// It was for this endpoint, and its buffer can be reused.
    Endpoint,
    /// It is for the application: another port or protocol, or ARP, which concerns everyone.
    Application,
}

/// A received frame in a [burst](Frames::receive_burst).
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// Its bytes.
    pub bytes: &'a [u8],
    /// Whether the card has verified its UDP checksum.
    pub is_verified: bool,
    /// Whom it is for. The link changes this if that is not the endpoint.
    pub owner: Owner,
}

impl<'a> Frame<'a> {
    /// A frame that has just arrived.
    #[inline]
    pub const fn new(bytes: &'a [u8], is_verified: bool) -> Self {
        Self { bytes, is_verified, owner: Owner::Endpoint }
    }

    /// Hands a burst to `take` a frame at a time, as [`Frames::receive`] does.
    pub fn hand_over(burst: &mut [Self], mut take: impl FnMut(&[u8], bool) -> Owner) {
        burst.iter_mut().for_each(|frame| frame.owner = take(frame.bytes, frame.is_verified));
    }
}

/// Sends and receives Ethernet frames in bursts. A frame starts at its destination address and
/// has no CRC. Its buffer is always the driver's, and is lent only for a call.
pub trait Frames {
    /// What the card is. It is asked once.
    fn card(&self) -> Card;

    /// Lends `fill` exactly `len` bytes, and queues them as a frame. It may wait for a flush.
    fn send(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full>;

    /// As [`send`](Self::send), for a frame that goes on with `payload` after those `len` bytes. It
    /// is called only if the card [`gathers`](Card::gathers).
    ///
    /// # Safety
    /// `payload` stays readable until [`gathering`](Self::gathering) no longer counts the frame, or
    /// the driver is dropped. The link can promise that only of a driver that is never swapped out
    /// of it, so one that holds payloads must make its own user promise not to do so.
    unsafe fn gather(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
        payload: View<'_>,
    ) -> Result<(), Full> {
        self.send(len + payload.len(), checksum, |frame| {
            let (front, rest) = frame.split_at_mut(len);
            fill(front);
            payload.copy_to(rest);
        })
    }

    /// As [`send`](Self::send), for a long frame with a [partial](Checksum::Partial) checksum. The
    /// card cuts what follows its 42 bytes of headers into at most 64 datagrams of `segment` bytes,
    /// but for a shorter last, and gives each those headers with its own lengths and checksums. It is called
    /// only within [`max_segmented`](Card::max_segmented).
    fn send_segmented(
        &mut self,
        _len: usize,
        _segment: usize,
        _fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        Err(Full)
    }

    /// How many of the last frames given to [`gather`](Self::gather) the card may still read.
    fn gathering(&mut self) -> usize {
        0
    }

    /// Starts sending what is queued.
    fn flush(&mut self) {}

    /// Lends up to `budget` received frames to `take`, each with whether the card has verified its
    /// UDP checksum.
    fn receive(&mut self, budget: usize, take: impl FnMut(&[u8], bool) -> Owner);

    /// As [`receive`](Self::receive), and what the link calls. A driver that can lend several frames
    /// at once should, since a long message then costs far less.
    #[inline]
    fn receive_burst(&mut self, budget: usize, mut take: impl FnMut(&mut [Frame<'_>])) {
        self.receive(budget, |bytes, is_verified| {
            let mut burst = [Frame::new(bytes, is_verified)];
            take(&mut burst);
            burst[0].owner
        });
    }

    /// Arms the receive interrupt, and says whether the caller may sleep. A driver that is only
    /// ever polled keeps the default.
    fn prepare_wait(&mut self) -> Wait {
        Wait::Ready
    }

    /// Under an operating system, the descriptor that turns readable when a frame comes.
    fn wait_descriptor(&self) -> Option<i32> {
        None
    }
}

/// A card with a receive and a send ring of descriptors, which it finishes in order. The core's
/// `DmaFrames` owns the buffers, calls the hooks at each hand-over, and is the [`Frames`].
///
/// # Safety
/// The card touches a buffer only between its post and its report, and none once this is dropped.
pub unsafe trait Dma {
    /// The size of a cache line, or more: a power of two. No two buffers share one.
    const LINE: usize = 64;

    /// What the card is. Its `receive_depth` is the number of receive descriptors.
    fn card(&self) -> Card;

    /// The address at which the card sees `block`, which holds every buffer.
    fn map(&mut self, block: &[u8]) -> Result<u64, Error> {
        Ok(block.as_ptr().expose_provenance() as u64)
    }

    /// Writes these whole lines back from the cache, before the card reads or writes them.
    fn clean(&mut self, _lines: &[u8]) {}

    /// Drops these whole lines from the cache, after the card has written them.
    fn invalidate(&mut self, _lines: &mut [u8]) {}

    /// Gives the card room for a frame.
    ///
    /// # Safety
    /// The range is mapped, and is the card's until [`received`](Self::received) reports it.
    unsafe fn post_receive(&mut self, address: u64, capacity: usize);

    /// If the oldest receive has finished: the length of its frame, or 0 for a damaged one, and
    /// whether the card has verified its UDP checksum.
    fn received(&mut self) -> Option<(usize, bool)>;

    /// Gives the card a frame to send.
    ///
    /// # Safety
    /// The range is mapped, and is the card's until [`sent`](Self::sent) reports it.
    unsafe fn post_send(&mut self, address: u64, len: usize, checksum: Checksum);

    /// Whether the oldest send has finished. It is asked only while one is posted.
    fn sent(&mut self) -> bool;

    /// Tells the card of what has been posted.
    fn flush(&mut self) {}

    /// Takes a frame that is for the [application](Owner::Application).
    fn pass_on(&mut self, _frame: &[u8]) {}

    /// As [`Frames::prepare_wait`].
    fn prepare_wait(&mut self) -> Wait {
        Wait::Ready
    }
}
