//! The shared-memory layout, and every access to it.
//!
//! An endpoint has one memory file: its bell, its pool of chunks, and a mailbox for each peer. A
//! mailbox holds the ring *to* that peer and our own words about the ring *from* it. So only the
//! bell is ever written by others, and peers map the rest read-only.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cambric_core::storage::bell::Bell;
use cambric_core::storage::record_ring::{BODY, LINE, Lines, MARKED_LEN, Record, UNIT};
use cambric_core::storage::{Hooks, Mailbox, MailboxConfig, Mailboxes};
use cambric_hal::{Block, Error, Route, View, ViewMut};
use rustix::io::Errno;

use crate::memory::System;
use crate::memory::file::{Mapping, MemoryFile, os_error};
use crate::memory::fork::unguard_mapping;

pub(super) const VERSION: u16 = 3;
pub(super) const MAX_PEERS: u32 = 1 << 18;
/// The longest packet that fits a ring, and the longest to a peer that has a home in the pool.
pub(super) const MAX_PACKET: usize = (16 << 10) + Route::MAX_HEADER;
pub(super) const LONG_PACKET: usize = (64 << 10) + Route::MAX_HEADER;
pub(super) const RING: usize = 32 << 10;
/// Twice a core's cache, so that a chunk can leave the reader's before it is written again.
pub(super) const CHUNKS: u32 = 127;
/// The chunks that an endpoint with many peers keeps, so that its memory stays in bounds.
pub(super) const NARROW_CHUNKS: u32 = 63;
/// An odd number of lines, so that short packets in many chunks spread over the cache's sets.
pub(super) const CHUNK: usize = MAX_PACKET + 2 * LINE;

/// How many messages can be on offer to one peer. Further ones go in packets.
pub(super) const OFFERS: usize = 256;

/// The bell and the pool are multiples of every page size.
const BELL: usize = 64 << 10;
const POOL: usize = (CHUNKS as usize * CHUNK).next_multiple_of(64 << 10);
const MAILBOXES_PER_SLAB: u32 = 16;

/// A word that shares its cache line, and the one fetched with it, with no other.
#[repr(C, align(128))]
pub(super) struct Word(pub(super) AtomicU32);

#[repr(C)]
struct BellLayout {
    summary: AtomicU32,
    asleep: AtomicU32,
    words: [AtomicU32; (MAX_PEERS / u32::BITS) as usize],
}

/// What comes before the ring in a mailbox.
#[repr(C)]
pub(super) struct Control {
    /// How far the owner has read the peer's ring.
    pub(super) consumed: Word,
    /// The owner's latest request to be rung.
    pub(super) request: Word,
    /// Set when the owner hangs up on purpose.
    pub(super) closed: Word,
    /// The keys of the messages that the owner offers, and of the peer's that it has begun to fetch.
    pub(super) offered: [AtomicU32; OFFERS],
    pub(super) fetching: [AtomicU32; OFFERS],
    /// Where the owner has `offered`.
    pub(super) offered_at: AtomicU64,
}

/// A record that starts near the end of the ring runs on past it.
const MAILBOX: usize = size_of::<Control>() + RING + MAX_PACKET;
const _: () = assert!(size_of::<BellLayout>() <= BELL && BODY + MAX_PACKET <= RING);

#[inline]
fn bell_in(mapping: &Mapping) -> Bell<'_> {
    // SAFETY: callers pass a writable mapping of a bell, which holds only atomics.
    let bell = unsafe { mapping.start().cast::<BellLayout>().as_ref() };
    Bell { summary: &bell.summary, asleep: &bell.asleep, words: &bell.words }
}

/// A mailbox that stays mapped for as long as this exists.
#[derive(Debug)]
pub(super) struct Post(NonNull<u8>);

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Post {}

impl Post {
    #[inline]
    pub(super) fn control(&self) -> &Control {
        // SAFETY: a mailbox starts with the words. In a peer's they are only loaded.
        unsafe { self.0.cast().as_ref() }
    }

    /// The start of the unit at `offset`, which is forced to be one in the ring.
    #[inline]
    fn unit(&self, offset: u32) -> NonNull<u8> {
        // SAFETY: the mask keeps it inside.
        unsafe { self.0.add(size_of::<Control>() + (offset as usize & (RING - UNIT))) }
    }

    /// The start of a record's bytes, if `len` of them fit.
    #[inline]
    fn body(&self, offset: u32, len: usize) -> NonNull<u8> {
        assert!(len <= MAX_PACKET);
        // SAFETY: the body starts inside the unit.
        unsafe { self.unit(offset).add(BODY) }
    }
}

impl Lines for Post {
    #[inline]
    fn size(&self) -> u32 {
        RING as u32
    }

    #[inline]
    fn stamp(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: a unit is mapped and aligned. In a peer's mailbox the word is only loaded.
        unsafe { self.unit(offset).cast().as_ref() }
    }
}

/// Our mailbox for one peer. It must be dropped before the [`Segment`] that made it.
#[derive(Debug)]
pub(super) struct Outbox {
    pub(super) post: Post,
}

impl Outbox {
    #[inline]
    pub(super) fn body(&mut self, offset: u32, len: usize) -> ViewMut<'_> {
        // SAFETY: the bytes are inside our writable mailbox.
        unsafe { ViewMut::from_raw(self.post.body(offset, len), len) }
    }
}

/// What we map of a peer's file or, by default, a ring that stays empty. That saves every send
/// and poll from asking whether the peer has answered.
#[derive(Debug)]
pub(super) struct Inbox {
    pub(super) post: Post,
    peer: Option<PeerMemory>,
}

#[derive(Debug)]
struct PeerMemory {
    /// Our number in the bell.
    number: u32,
    bell: Mapping,
    pool: Mapping,
    _mailbox: Mapping,
}

impl Default for Inbox {
    fn default() -> Self {
        #[repr(align(128))]
        struct Zeros([AtomicU32; MAILBOX / 4]);
        static ZEROS: Zeros = Zeros([const { AtomicU32::new(0) }; MAILBOX / 4]);
        Self { post: Post(NonNull::from(&ZEROS.0).cast()), peer: None }
    }
}

impl Inbox {
    pub(super) fn map(file: &MemoryFile, offset: u64, number: u32) -> Result<Self, Errno> {
        let mailbox = file.map(offset.try_into().map_err(|_| Errno::INVAL)?, MAILBOX, false)?;
        let (bell, pool) = (file.map(0, BELL, true)?, file.map(BELL, POOL, false)?);
        let post = Post(mailbox.start());
        Ok(Self { post, peer: Some(PeerMemory { number, bell, pool, _mailbox: mailbox }) })
    }

    /// The peer's bell, and our number in it.
    pub(super) fn bell(&self) -> Option<(Bell<'_>, u32)> {
        self.peer.as_ref().map(|peer| (bell_in(&peer.bell), peer.number))
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.peer.is_some()
    }

    #[inline]
    pub(super) fn body(&self, record: Record) -> View<'_> {
        // SAFETY: the bytes are inside the peer's mailbox.
        unsafe { View::from_raw(self.post.body(record.offset, record.len), record.len) }
    }

    /// The packet in the peer's pool that a marked record points to.
    #[inline]
    pub(super) fn pooled(&self, record: Record) -> Option<View<'_>> {
        let mut body = self.body(Record { len: MARKED_LEN, ..record });
        let Pointer { offset, len } =
            Pointer::from_bytes(body.read().filter(|_| record.is_marked(&self.post))?);
        let pool = self.peer.as_ref()?.pool.start();
        // SAFETY: the whole pool is mapped.
        let packet = unsafe { View::from_raw(pool, POOL) }.skip(offset).take(len);
        (packet.len() == len && len <= LONG_PACKET).then_some(packet)
    }
}

/// The body of a marked record: where a packet lies in its sender's pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Pointer {
    pub(super) const LEN: usize = 8;

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        (self.offset as u64 | (self.len as u64) << 32).to_le_bytes()
    }

    #[inline]
    fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let both = u64::from_le_bytes(bytes);
        Self { offset: both as u32 as usize, len: (both >> 32) as usize }
    }
}

/// Registers a slab of mailboxes by putting the next part of the file behind it.
#[derive(Debug)]
struct Backing {
    file: MemoryFile,
    len: usize,
}

impl Hooks for Backing {
    /// The slab's offset in the file.
    type Handle = usize;

    fn added(&mut self, slab: &Block) -> Result<usize, Error> {
        let offset = self.len;
        let failed = |errno| os_error("cannot add shared memory for a peer", errno);
        self.file.grow(offset + slab.size()).map_err(failed)?;
        // SAFETY: a block of `System` is whole pages of its own, and `released` unguards them.
        unsafe { self.file.map_over(slab.start(), offset, slab.size()) }.map_err(failed)?;
        self.len += slab.size();
        Ok(offset)
    }

    fn released(&mut self, slab: &Block, _: usize) {
        unguard_mapping(slab.start());
    }
}

/// The place of a mailbox in our file.
#[derive(Debug)]
pub(super) struct Place(Mailbox<usize>);

impl Place {
    pub(super) fn offset(&self) -> usize {
        self.0.handle() + self.0.offset()
    }
}

/// Our own file.
#[derive(Debug)]
pub(super) struct Segment {
    /// The bell and the pool.
    front: Mapping,
    mailboxes: Mailboxes<Backing>,
}

impl Segment {
    pub(super) fn new(max_mailboxes: u32) -> Result<Self, Error> {
        let failed = |errno| os_error("cannot create shared memory", errno);
        let file = MemoryFile::new(c"cambric", BELL + POOL).map_err(failed)?;
        let front = file.map(0, BELL + POOL, true).map_err(failed)?;
        let slabs = max_mailboxes.div_ceil(MAILBOXES_PER_SLAB);
        let config = MailboxConfig::new(mailbox_stride(), MAILBOXES_PER_SLAB, slabs);
        let mailboxes = Mailboxes::new(&System, config, Backing { file, len: BELL + POOL })?;
        Ok(Self { front, mailboxes })
    }

    pub(super) fn file(&self) -> &MemoryFile {
        &self.mailboxes.hooks().file
    }

    #[inline]
    pub(super) fn bell(&self) -> Bell<'_> {
        bell_in(&self.front)
    }

    #[inline]
    pub(super) fn pool(&mut self) -> ViewMut<'_> {
        // SAFETY: the pool follows the bell in a writable mapping.
        unsafe { ViewMut::from_raw(self.front.start().add(BELL), POOL) }
    }

    /// Gives back the pages of the chunks past the first [`NARROW_CHUNKS`], which are out of use.
    pub(super) fn narrow_pool(&mut self) {
        let kept = NARROW_CHUNKS as usize * CHUNK;
        // Failing costs only memory.
        let _ = self.file().erase(BELL + kept, POOL - kept);
    }

    pub(super) fn mailboxes_in_use(&self) -> u32 {
        self.mailboxes.in_use()
    }

    /// A zeroed mailbox.
    pub(super) fn allocate(&mut self) -> Result<(Place, Outbox), Error> {
        let mailbox = self.mailboxes.allocate()?;
        let start = self.mailboxes.start(&mailbox).expect("the mailbox is ours");
        let post = Post(start);
        post.control()
            .offered_at
            .store(post.control().offered.as_ptr().addr() as u64, Ordering::Relaxed);
        Ok((Place(mailbox), Outbox { post }))
    }

    /// Frees a mailbox that its peer no longer reads. One that cannot be zeroed stays taken.
    pub(super) fn free(&mut self, place: Place) {
        if self.file().erase(place.offset(), mailbox_stride()).is_ok() {
            self.mailboxes.free(place.0).expect("a place is freed once");
        }
    }
}

fn mailbox_stride() -> usize {
    MAILBOX.next_multiple_of(rustix::param::page_size())
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_layout_is_fixed() {
        assert_eq!((VERSION, BELL, POOL, RING, MAX_PACKET), (3, 65536, 2_162_688, 32768, 16576));
        assert_eq!([offset_of!(BellLayout, asleep), offset_of!(BellLayout, words)], [4, 8]);
        assert_eq!([offset_of!(Control, request), offset_of!(Control, closed)], [128, 256]);
        assert_eq!(
            [offset_of!(Control, offered), offset_of!(Control, offered_at), size_of::<Control>()],
            [384, 2432, 2560]
        );
        assert_eq!(Pointer { offset: 0x0201, len: 0x0403 }.to_bytes(), [1, 2, 0, 0, 3, 4, 0, 0]);
    }
}
