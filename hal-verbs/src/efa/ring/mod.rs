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

use core::array;
use core::ptr::{self, NonNull};

use cambric_hal::Error;
use volatile::VolatilePtr;
use zerocopy::IntoBytes;

pub use entry::{Arrival, Completion, Destination, Origin, Span, Work};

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

/// A position in entries of `WORDS` words. Its layout is the same for all, so code is shared.
#[derive(Debug)]
#[repr(C)]
struct Ring<const WORDS: usize> {
    start: NonNull<[u64; WORDS]>,
    entries: u32,
    doorbell: Option<NonNull<u32>>,
    position: u32,
}

// SAFETY: a ring is its memory's only user on this side, and is tied to no thread.
unsafe impl<const WORDS: usize> Send for Ring<WORDS> {}

impl<const WORDS: usize> Ring<WORDS> {
    /// # Safety
    /// As for [`SendRing::new`].
    unsafe fn new(geometry: Geometry, needs_doorbell: bool) -> Result<Self, Error> {
        let Geometry { start, entry_size, entries, doorbell } = geometry;
        let start = NonNull::new(start.cast::<[u64; WORDS]>()).filter(|start| start.is_aligned());
        let doorbell = NonNull::new(doorbell);
        match start {
            _ if entry_size as usize != WORDS * 8 => Err(Error::Unsupported("this EFA entry size")),
            // Doorbells count in 16 bits.
            _ if !entries.is_power_of_two() || entries > 1 << 15 => {
                Err(Error::Unsupported("this number of entries in an EFA ring"))
            }
            _ if needs_doorbell && doorbell.is_none() => {
                Err(Error::Invalid("the EFA ring has no doorbell"))
            }
            Some(start) => Ok(Self { start, entries, doorbell, position: 0 }),
            None => Err(Error::Invalid("the EFA ring's address is null or not aligned")),
        }
    }

    /// The words of the entry at the position. Its place is worked out once, since every fence
    /// would have that done again.
    #[inline(always)]
    fn entry(&self) -> [VolatilePtr<'static, u64>; WORDS] {
        let entry = (self.position & (self.entries - 1)) as usize;
        // SAFETY: the words are inside the ring, which is only ever used through volatile accesses.
        array::from_fn(|index| unsafe { VolatilePtr::new(self.start.add(entry).cast().add(index)) })
    }

    #[inline(always)]
    fn is_on_odd_lap(&self) -> bool {
        self.position & self.entries != 0
    }

    /// Writes a whole entry in order, 8 bytes at a time, as write-combining memory needs.
    #[inline(always)]
    fn push(&mut self, words: [u64; WORDS]) {
        self.entry().into_iter().zip(words).for_each(|(place, word)| place.write(word.to_le()));
        self.position = self.position.wrapping_add(1);
    }

    /// Tells the card the position, and `more` above it.
    #[inline(always)]
    fn ring(&mut self, more: u32) {
        if let Some(doorbell) = self.doorbell {
            // SAFETY: it is the ring's doorbell.
            unsafe { VolatilePtr::new(doorbell) }.write((more | self.position & 0xffff).to_le());
        }
    }
}

impl Ring<16> {
    /// # Safety
    /// The bytes of a [`Work::Wide`] can be read.
    #[inline(never)]
    unsafe fn push_work(&mut self, id: u16, to: Destination, work: &Work) {
        let mut words = [0; 16];
        words[..8].copy_from_slice(&work.words(id, to, self.is_on_odd_lap()));
        if let Work::Wide(span) = work {
            let inline = &mut words[4..].as_mut_bytes()[..Work::MAX_WIDE][..span.len as usize];
            let bytes = ptr::with_exposed_provenance(span.address as usize);
            // SAFETY: the caller's promise.
            unsafe { inline.as_mut_ptr().copy_from_nonoverlapping(bytes, inline.len()) };
            words[4..].iter_mut().for_each(|word| *word = u64::from_le(*word));
        }
        self.push(words);
    }
}

#[derive(Debug)]
enum Entries {
    Narrow(Ring<8>),
    Wide(Ring<16>),
}

/// Where sends, reads and writes are posted, in entries of 64 or 128 bytes. It lies on the card,
/// and is never read.
#[derive(Debug)]
pub struct SendRing {
    entries: Entries,
    max_batch: u32,
    unannounced: u32,
}

impl SendRing {
    /// Takes over a ring, whose card accepts `max_batch` entries for one doorbell.
    ///
    /// # Safety
    /// The geometry is that of a ring of this kind, which is unused so far. It stays mapped, and
    /// nothing else uses it, for as long as the result is used.
    pub unsafe fn new(geometry: Geometry, max_batch: u32) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let entries = unsafe {
            match geometry.entry_size {
                128 => Entries::Wide(Ring::new(geometry, true)?),
                _ => Entries::Narrow(Ring::new(geometry, true)?),
            }
        };
        // Some cards cannot take a whole ring at once.
        let max_batch = max_batch.min(geometry.entries - 1).max(1);
        Ok(Self { entries, max_batch, unannounced: 0 })
    }

    /// Writes an entry. The card may not notice it before [`flush`](Self::flush).
    ///
    /// # Safety
    /// Fewer requests are unfinished than the ring has entries. The card may use the work's local
    /// memory until its completion. A [`Work::Wide`] goes only to a ring of wide entries, and its
    /// address is one that the processor can read.
    #[inline(always)]
    pub unsafe fn post(&mut self, id: u16, to: Destination, work: &Work) {
        if self.unannounced == 0 {
            // The last doorbell must not be overtaken by these entries.
            fence::drain_stores();
        }
        match &mut self.entries {
            Entries::Narrow(ring) => ring.push(work.words(id, to, ring.is_on_odd_lap())),
            // SAFETY: the caller's promise.
            Entries::Wide(ring) => unsafe { ring.push_work(id, to, &{ *work }) },
        }
        self.unannounced += 1;
        if self.unannounced == self.max_batch {
            self.flush();
        }
    }

    /// Rings the doorbell, if anything was posted since it last rang.
    #[inline]
    pub fn flush(&mut self) {
        if self.unannounced != 0 {
            self.unannounced = 0;
            fence::drain_stores();
            match &mut self.entries {
                Entries::Narrow(ring) => ring.ring(0),
                Entries::Wide(ring) => ring.ring(0),
            }
        }
    }
}

/// Where receive buffers are posted.
#[derive(Debug)]
pub struct ReceiveRing {
    ring: Ring<2>,
    announced: u32,
}

impl ReceiveRing {
    /// Takes over a ring.
    ///
    /// # Safety
    /// As for [`SendRing::new`].
    pub unsafe fn new(geometry: Geometry) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        Ok(Self { ring: unsafe { Ring::new(geometry, true) }?, announced: 0 })
    }

    /// Writes an entry for the first 65,535 bytes of a buffer, which the card may not notice
    /// before [`flush`](Self::flush).
    ///
    /// # Safety
    /// Fewer receives are unfinished than the ring has entries. The card may write the buffer
    /// until its completion.
    #[inline]
    pub unsafe fn post(&mut self, id: u16, buffer: Span) {
        self.ring.push(buffer.receive_words(id));
    }

    /// Rings the doorbell, if anything was posted since it last rang.
    #[inline]
    pub fn flush(&mut self) {
        if self.announced != self.ring.position {
            self.announced = self.ring.position;
            fence::hand_over();
            self.ring.ring(0);
        }
    }
}

/// Where the card reports finished requests. It needs an entry for each that can be unfinished.
#[derive(Debug)]
pub struct CompletionRing {
    ring: Ring<4>,
    announced: u32,
    interrupts: u32,
}

impl CompletionRing {
    /// Takes over a ring.
    ///
    /// # Safety
    /// As for [`SendRing::new`].
    pub unsafe fn new(geometry: Geometry) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        Ok(Self { ring: unsafe { Ring::new(geometry, false) }?, announced: 0, interrupts: 0 })
    }

    /// The next entry, if the card has written it on this lap.
    #[inline(always)]
    fn head(&self) -> Option<[VolatilePtr<'static, u64>; 4]> {
        let (entry, is_odd) = (self.ring.entry(), self.ring.is_on_odd_lap());
        (Completion::phase(u64::from_le(entry[0].read())) != is_odd).then_some(entry)
    }

    /// Whether no completion waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head().is_none()
    }

    /// Takes the next completion.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        let entry = self.head()?;
        self.ring.position = self.ring.position.wrapping_add(1);
        fence::take_over();
        // Only the phase was sure to be new before the fence, so the first word is read again.
        let word = |index: usize| u64::from_le(entry[index].read());
        Some(Completion::decode(word(0), word))
    }

    /// Tells the card which entries it may reuse. Call it before the requests that they ended are
    /// replaced by new ones.
    #[inline]
    pub fn flush(&mut self) {
        if self.announced != self.ring.position {
            self.announce(false);
        }
    }

    /// Asks for one interrupt, as soon as a completion waits.
    pub fn arm(&mut self) {
        self.announce(true);
    }

    /// Notes an interrupt. The card ignores [`arm`](Self::arm) until each has been noted.
    pub fn count_interrupt(&mut self) {
        self.interrupts = (self.interrupts + 1) % 4;
    }

    #[inline]
    fn announce(&mut self, arm: bool) {
        self.announced = self.ring.position;
        fence::hand_over();
        self.ring.ring(u32::from(arm) << 31 | self.interrupts << 29);
    }
}
