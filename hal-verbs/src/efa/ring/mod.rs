//! A queue pair's send, receive and completion rings, driven without a library or a system call.
//!
//! Whoever set the queue pair up describes each ring with a [`Geometry`]: on Linux that is what
//! `efadv_query_qp_wqs` and `efadv_query_cq` answer. The caller picks request ids, and keeps no
//! more requests unfinished than a ring has entries, since only it knows when they end.
#![allow(unsafe_code)]

mod entry;
mod fence;
#[cfg(test)]
mod tests;

use core::hint::cold_path;
use core::ptr::{self, NonNull};

use cambric_hal::Error;
use volatile::VolatilePtr;
use zerocopy::IntoBytes;

use entry::PHASE;
pub use entry::{Arrival, Completion, Destination, Origin, Receive, Span, Work, sender};

/// Where a ring is, and its shape.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The first entry.
    pub start: *mut u8,
    /// The bytes in an entry.
    pub entry_size: u32,
    /// The number of entries.
    pub entries: u32,
    /// Its doorbell. A completion ring that cannot interrupt has none.
    pub doorbell: *mut u32,
}

/// A position in a ring. The caller of each method knows how many words an entry has.
#[derive(Debug)]
struct Ring {
    start: NonNull<u64>,
    next: NonNull<u64>,
    /// The end of the batch that `next` is in.
    stop: NonNull<u64>,
    end: NonNull<u64>,
    /// [`PHASE`] on odd laps, and otherwise 0.
    phase: u64,
    /// The entries in a batch. A lap is a whole number of them.
    batch: u16,
    /// How many entries lie before `stop`, as doorbells count them.
    before_stop: u16,
}

// SAFETY: a ring is its memory's only user on this side, and is tied to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// As for [`SendRing::new`].
    unsafe fn new(geometry: Geometry, words: usize, batch: u32) -> Result<Self, Error> {
        let Geometry { start, entry_size, entries, .. } = geometry;
        match NonNull::new(start.cast::<u64>()).filter(|start| start.is_aligned()) {
            _ if entry_size as usize != words * 8 => Err(Error::Unsupported("this EFA entry size")),
            // Doorbells count in 16 bits.
            _ if !entries.is_power_of_two() || entries > 1 << 15 => {
                Err(Error::Unsupported("this number of entries in an EFA ring"))
            }
            Some(start) => {
                let batch = 1 << batch.clamp(1, entries).ilog2();
                // SAFETY: the caller promises that the ring is this long.
                let [stop, end] =
                    [batch, entries as u16].map(|it| unsafe { start.add(usize::from(it) * words) });
                Ok(Self { start, next: start, stop, end, phase: 0, batch, before_stop: batch })
            }
            None => Err(Error::Invalid("the EFA ring's address is null or not aligned")),
        }
    }

    /// Moves past an entry, and says whether that was the last of a batch.
    ///
    /// # Safety
    /// The ring's entries have `WORDS` words. After `true`, [`start_batch`](Self::start_batch) is
    /// the next call.
    #[inline]
    unsafe fn step<const WORDS: usize>(&mut self) -> bool {
        // SAFETY: a whole entry lies between `next` and `stop`.
        self.next = unsafe { self.next.add(WORDS) };
        self.next == self.stop
    }

    /// # Safety
    /// The ring's entries have `WORDS` words, and a batch has just ended.
    #[inline]
    unsafe fn start_batch<const WORDS: usize>(&mut self) {
        cold_path();
        if self.next == self.end {
            self.next = self.start;
            self.phase ^= PHASE;
        }
        // SAFETY: a whole batch lies between `next` and `end`.
        self.stop = unsafe { self.next.add(usize::from(self.batch) * WORDS) };
        self.before_stop = self.before_stop.wrapping_add(self.batch);
    }

    /// How many entries of `WORDS` words lie behind, as doorbells count them.
    #[inline]
    fn position<const WORDS: usize>(&self) -> u16 {
        let ahead = (self.stop.addr().get() - self.next.addr().get()) / (WORDS * 8);
        self.before_stop.wrapping_sub(ahead as u16)
    }

    /// Writes an entry in order, 8 bytes at a time, as write-combining memory needs, and
    /// [steps](Self::step).
    ///
    /// # Safety
    /// As for `step`, with 8 words.
    #[inline]
    unsafe fn push(&mut self, words: [u64; 8]) -> bool {
        let entry = self.next;
        // SAFETY: the caller's promise, by which each word is inside the entry.
        unsafe {
            for (index, word) in words.into_iter().enumerate() {
                VolatilePtr::new(entry.add(index)).write(word.to_le());
            }
            self.step::<8>()
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Doorbell(NonNull<u32>);

// SAFETY: as for its ring.
unsafe impl Send for Doorbell {}

impl Doorbell {
    fn of(geometry: Geometry) -> Result<Self, Error> {
        let lacking = Error::Invalid("the EFA ring has no doorbell");
        NonNull::new(geometry.doorbell).map(Self).ok_or(lacking)
    }

    #[inline]
    fn ring(self, value: u32) {
        // SAFETY: whoever made the ring that holds it keeps it mapped.
        unsafe { VolatilePtr::new(self.0) }.write(value.to_le());
    }
}

/// Where sends, reads and writes are posted, in entries of 64 or 128 bytes. It lies on the card,
/// and is never read.
#[derive(Debug)]
pub struct SendRing {
    ring: Ring,
    doorbell: Doorbell,
    is_wide: bool,
    max_batch: u32,
    unannounced: u32,
    /// The same as its ring's, which takes longer to work out.
    position: u16,
}

impl SendRing {
    /// Takes over a ring, whose card accepts `max_batch` entries for one doorbell.
    ///
    /// # Safety
    /// The geometry is that of a ring of this kind, which is unused so far. It stays mapped, and
    /// nothing else uses it, for as long as the result is used.
    pub unsafe fn new(geometry: Geometry, max_batch: u32) -> Result<Self, Error> {
        let is_wide = geometry.entry_size == 128;
        // A wide entry is written as two halves that each end a batch, so narrow ones need no test.
        let halves =
            Geometry { entry_size: 64, entries: geometry.entries.saturating_mul(2), ..geometry };
        // SAFETY: the caller's promise.
        let ring = unsafe {
            if is_wide { Ring::new(halves, 8, 1) } else { Ring::new(geometry, 8, u32::MAX) }
        }?;
        // Some cards cannot take a whole ring at once.
        let max_batch = max_batch.min(geometry.entries - 1).max(1);
        let doorbell = Doorbell::of(geometry)?;
        Ok(Self { ring, doorbell, is_wide, max_batch, unannounced: 0, position: 0 })
    }

    /// Writes an entry. With `more`, the card may not notice it before [`flush`](Self::flush).
    ///
    /// # Safety
    /// Fewer requests are unfinished than the ring has entries. The card may use the work's local
    /// memory until its completion. A [`Work::Wide`] goes only to a ring of wide entries, and its
    /// address is one that the processor can read.
    #[inline(always)]
    pub unsafe fn post(&mut self, id: u16, to: Destination, work: &Work, more: bool) {
        let head = work.words(id, &to, self.ring.phase);
        // SAFETY: the ring was made for 8 words at a time, and the caller promises the rest.
        unsafe {
            if let Work::Wide(bytes) = *work {
                self.push_wide(head, bytes);
            } else if self.ring.push(head) {
                self.end_batch();
            }
        }
        self.position = self.position.wrapping_add(1);
        if more && self.unannounced + 1 < self.max_batch {
            self.unannounced += 1;
        } else {
            self.announce();
        }
    }

    /// # Safety
    /// As for the [`post`](Self::post) of a [`Work::Wide`].
    #[inline(never)]
    unsafe fn push_wide(&mut self, head: [u64; 8], bytes: Span) {
        let mut halves = [head, [0; 8]];
        let body = &mut halves.as_flattened_mut()[4..];
        let inline = &mut body.as_mut_bytes()[..Work::MAX_WIDE][..bytes.len as usize];
        let start = ptr::with_exposed_provenance(bytes.address as usize);
        // SAFETY: the caller's promise.
        unsafe { inline.as_mut_ptr().copy_from_nonoverlapping(start, inline.len()) };
        body.iter_mut().for_each(|word| *word = u64::from_le(*word));
        for half in halves {
            // SAFETY: each half is a batch of one entry of 8 words.
            unsafe {
                self.ring.push(half);
                self.ring.start_batch::<8>();
            }
        }
    }

    /// Starts the next lap, or writes the empty half of a wide entry.
    ///
    /// # Safety
    /// The first 8 words of an entry have just ended a batch.
    #[cold]
    #[inline(never)]
    unsafe fn end_batch(&mut self) {
        // SAFETY: the caller's promise. In a ring of wide entries, each push ends a batch.
        unsafe {
            self.ring.start_batch::<8>();
            if self.is_wide {
                self.ring.push([0; 8]);
                self.ring.start_batch::<8>();
            }
        }
    }

    /// Rings the doorbell, if anything was posted since it last rang.
    #[inline]
    pub fn flush(&mut self) {
        if self.unannounced != 0 {
            self.announce();
        }
    }

    #[inline]
    fn announce(&mut self) {
        self.unannounced = 0;
        fence::drain_stores();
        self.doorbell.ring(self.position.into());
        // Later entries must not overtake it.
        fence::drain_stores();
    }
}

/// Where receive buffers are posted.
#[derive(Debug)]
pub struct ReceiveRing {
    ring: Ring,
    doorbell: Doorbell,
    announced: u16,
}

impl ReceiveRing {
    /// Takes over a ring, which rings its doorbell by itself at least once in `batch` entries.
    ///
    /// # Safety
    /// As for [`SendRing::new`].
    pub unsafe fn new(geometry: Geometry, batch: u32) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(geometry, 2, batch) }?;
        Ok(Self { ring, doorbell: Doorbell::of(geometry)?, announced: 0 })
    }

    /// Writes an entry, which the card may not notice before its batch is full or is
    /// [flushed](Self::flush).
    ///
    /// # Safety
    /// Fewer receives are unfinished than the ring has entries. The card may write the buffer
    /// until its completion.
    #[inline]
    pub unsafe fn post(&mut self, receive: Receive) {
        // SAFETY: the ring was made for entries of this size. It lies in ordinary memory, which the
        // card reads only after the doorbell's fence.
        unsafe {
            self.ring.next.cast().write(receive.0.map(u64::to_le));
            if self.ring.step::<2>() {
                self.ring.start_batch::<2>();
                self.flush();
            }
        }
    }

    /// Rings the doorbell, if anything was posted since it last rang.
    #[inline]
    pub fn flush(&mut self) {
        let position = self.ring.position::<2>();
        if self.announced != position {
            self.announced = position;
            fence::hand_over();
            self.doorbell.ring(position.into());
        }
    }
}

/// Where the card reports finished requests. It needs an entry for each that can be unfinished, and
/// a batch more.
#[derive(Debug)]
pub struct CompletionRing {
    ring: Ring,
    doorbell: Option<Doorbell>,
    /// Their number, in the two bits that the doorbell has for it.
    interrupts: u32,
}

impl CompletionRing {
    const INTERRUPT: u32 = 1 << 29;
    const ARM: u32 = 1 << 31;

    /// Takes over a ring, which tells the card what it may reuse at least once in `batch` entries.
    ///
    /// # Safety
    /// As for [`SendRing::new`].
    pub unsafe fn new(geometry: Geometry, batch: u32) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(geometry, 4, batch) }?;
        Ok(Self { ring, doorbell: Doorbell::of(geometry).ok(), interrupts: 0 })
    }

    /// The next completion, which stays until [`advance`](Self::advance).
    #[inline]
    pub fn peek(&self) -> Option<&Completion> {
        let entry = self.ring.next;
        // SAFETY: the word is inside the ring.
        let head = unsafe { VolatilePtr::new(entry) }.read();
        if (u64::from_le(head) ^ self.ring.phase) & PHASE == 0 {
            return None;
        }
        fence::take_over();
        // SAFETY: the card has written the entry, and leaves it alone until its next lap.
        Some(unsafe { entry.cast().as_ref() })
    }

    /// Moves past the completion that [`peek`](Self::peek) has shown.
    #[inline]
    pub fn advance(&mut self) {
        // SAFETY: the ring was made for entries of this size.
        unsafe {
            if self.ring.step::<4>() {
                self.ring.start_batch::<4>();
                self.announce(0);
            }
        }
    }

    /// Asks for one interrupt, as soon as a completion waits.
    pub fn arm(&mut self) {
        self.announce(Self::ARM);
    }

    /// Notes an interrupt. The card ignores [`arm`](Self::arm) until each has been noted.
    pub fn count_interrupt(&mut self) {
        self.interrupts = (self.interrupts + Self::INTERRUPT) & !Self::ARM;
    }

    #[inline]
    fn announce(&mut self, arm: u32) {
        let position = self.ring.position::<4>();
        if let Some(doorbell) = self.doorbell {
            fence::hand_over();
            doorbell.ring(arm | self.interrupts | u32::from(position));
        }
    }
}
