//! The memory that the card and the program share.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Entries and a doorbell. Positions count up for ever, and wrap here.
pub(crate) struct Ring<Entry> {
    words: Box<[AtomicU64]>,
    /// In bytes. The ring has this much of the front of each entry.
    pub(crate) entry_size: usize,
    /// The program's position: what it has posted or, for completions, taken.
    pub(crate) doorbell: AtomicU32,
    entry: PhantomData<Entry>,
}

impl<Entry: FromBytes + IntoBytes + Immutable> Ring<Entry> {
    /// A zeroed ring of at least `entries`.
    pub(crate) fn new(entries: u32) -> Arc<Self> {
        Self::with_entry_size(entries, size_of::<Entry>())
    }

    pub(crate) fn with_entry_size(entries: u32, entry_size: usize) -> Arc<Self> {
        let words = (0..entries.next_power_of_two() as usize * entry_size / 8).map(|_| 0.into());
        Arc::new(Self {
            words: words.collect(),
            entry_size,
            doorbell: 0.into(),
            entry: PhantomData,
        })
    }

    pub(crate) fn entries(&self) -> u32 {
        (self.words.len() * 8 / self.entry_size) as u32
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.words.as_ptr().cast_mut().cast()
    }

    /// 0 on the first lap, 1 on the second, and so on.
    pub(crate) fn lap(&self, position: u32) -> u8 {
        u8::from(position & self.entries() != 0)
    }

    /// How far the doorbell's 16-bit count is ahead of `position`.
    pub(crate) fn posted_beyond(&self, position: u32) -> u32 {
        self.doorbell.load(Ordering::SeqCst).wrapping_sub(position) & 0xffff
    }

    fn words_at(&self, position: u32) -> &[AtomicU64] {
        let words = self.entry_size / 8;
        &self.words[(position % self.entries()) as usize * words..][..words]
    }

    /// Reads the first word, which has the phase, first.
    pub(crate) fn get(&self, position: u32) -> Entry {
        let mut entry = Entry::new_zeroed();
        for (bytes, word) in entry.as_mut_bytes().chunks_mut(8).zip(self.words_at(position)) {
            bytes.copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes());
        }
        entry
    }

    /// Writes the first word last.
    pub(crate) fn set(&self, position: u32, entry: &Entry) {
        let (words, _) = entry.as_bytes().as_chunks();
        for (bytes, word) in words.iter().zip(self.words_at(position)).rev() {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Release);
        }
    }

    /// Reads an entry and spoils it, so that one which is not written afresh is noticed.
    pub(crate) fn take(&self, position: u32) -> Entry {
        let entry = self.get(position);
        self.words_at(position).iter().for_each(|word| word.store(!0, Ordering::Relaxed));
        entry
    }
}
