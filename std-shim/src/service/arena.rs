//! Memory in pages, each of which has one holder at a time.
//!
//! A [`Lease`] gives slices of its pages. While the engine or a peer may write to them, the lease
//! belongs to a transfer or a window, and while they may read them, it is shared.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, slice};

use cambric_core::{Access, Buffer, Error, Region, RegionOptions};

use super::Node;
use super::hub::Hub;
use super::memory::mapped;
use crate::memory::alias;

/// Memory that is registered with a node once, and [leased](Self::lease) by the page. Clones share it.
#[derive(Clone)]
pub struct Arena(Arc<Pool>);

struct Pool {
    memory: Arc<Memory>,
    page_len: usize,
    /// The next to be leased is last.
    free: Mutex<Vec<u32>>,
    hub: Weak<Hub>,
    region: Region,
}

/// Bytes that are reached only through `start`.
struct Memory {
    start: NonNull<u8>,
    len: usize,
    _owner: Buffer,
}

// SAFETY: the bytes are the buffer's, which any thread may use, and leases keep their users apart.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// Pages of an [`Arena`], which go back to it when this is dropped. They hold what their last
/// holder left in them.
pub struct Lease {
    pool: Arc<Pool>,
    pages: Vec<u32>,
}

impl Node {
    /// An arena of zeroed pages. It takes memory as it is touched, a huge page at a time.
    pub fn arena(&self, page_len: usize, pages: usize) -> Result<Arena, Error> {
        self.arena_in(mapped(page_len.saturating_mul(pages))?, page_len)
    }

    /// An arena of as many whole pages as a buffer holds, such as a
    /// [memory map](Buffer::from_owner_mut).
    pub fn arena_in(&self, buffer: impl Into<Buffer>, page_len: usize) -> Result<Arena, Error> {
        let mut buffer = buffer.into();
        let needs = Error::Invalid("an arena needs writable memory that nothing else can change");
        let bytes = NonNull::from(buffer.as_mut_slice().ok_or(needs)?);
        let pages = bytes.len().checked_div(page_len).filter(|&pages| pages > 0);
        let pages =
            pages.ok_or(Error::Invalid("an arena needs room for a page that is not empty"))?;
        let pages = u32::try_from(pages).or(Err(Error::Limit("an arena has under 2^32 pages")))?;
        let memory = Arc::new(Memory { start: bytes.cast(), len: bytes.len(), _owner: buffer });
        // SAFETY: with no rights, the engine reaches these bytes only through a lease's windows.
        let whole = unsafe { alias(memory.clone(), memory.start, memory.len) };
        let region = self.try_with_domain(|domain, _| {
            Ok(domain.register(whole, RegionOptions::new(Access::empty()))?)
        })?;
        let (free, hub) = (Mutex::new((0..pages).rev().collect()), Arc::downgrade(self.hub()));
        Ok(Arena(Arc::new(Pool { memory, page_len, free, hub, region })))
    }
}

impl Arena {
    /// Takes pages, which need not follow one another. It is [`Busy`](Error::Busy) if too few are
    /// free for now.
    pub fn lease(&self, pages: usize) -> Result<Lease, Error> {
        if pages > self.0.memory.len / self.0.page_len {
            return Err(Error::Limit("the lease has more pages than its whole arena"));
        }
        if self.free_pages() < pages {
            self.0.reclaim();
        }
        let mut free = self.0.free();
        let rest = free.len().checked_sub(pages).ok_or(Error::Busy("pages"))?;
        Ok(Lease { pool: self.0.clone(), pages: free.drain(rest..).rev().collect() })
    }

    /// How many pages nobody holds.
    pub fn free_pages(&self) -> usize {
        self.0.free().len()
    }

    /// The length of each page.
    pub fn page_len(&self) -> usize {
        self.0.page_len
    }
}

impl Pool {
    fn free(&self) -> MutexGuard<'_, Vec<u32>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Transfers that were dropped give their pages back only while somebody polls.
    fn reclaim(&self) {
        if let Some(hub) = self.hub.upgrade()
            && let Ok(mut state) = hub.lock()
        {
            state.driver.engine().0.poll();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some(hub) = self.hub.upgrade()
            && let Ok(mut state) = hub.lock()
        {
            // The pool still holds the memory, so this does not release it under the lock.
            let _ = state.driver.engine().0.revoke(self.region);
        }
    }
}

impl Lease {
    /// How many pages it has.
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// The length of each page.
    pub fn page_len(&self) -> usize {
        self.pool.page_len
    }

    /// Where in the arena each page is, counted in pages.
    pub(super) fn places(&self) -> &[u32] {
        &self.pages
    }

    /// The pages' bytes, in order.
    pub fn pages(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        // SAFETY: the page is this lease's alone, and is written only while nobody can borrow that.
        self.starts().map(|start| unsafe { slice::from_raw_parts(start.as_ptr(), self.page_len()) })
    }

    /// The pages' bytes, to change.
    pub fn pages_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        let len = self.page_len();
        // SAFETY: the pages are distinct and this lease's alone, and it is borrowed uniquely.
        self.starts().map(move |start| unsafe { slice::from_raw_parts_mut(start.as_ptr(), len) })
    }

    /// Keeps the first `at` pages, and returns any others as a lease of their own.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        Self { pool: self.pool.clone(), pages: self.pages.split_off(at.min(self.len())) }
    }

    fn starts(&self) -> impl ExactSizeIterator<Item = NonNull<u8>> {
        let offsets = self.pages.iter().map(|&page| page as usize * self.page_len());
        // SAFETY: every page lies in the memory.
        offsets.map(|offset| unsafe { self.pool.memory.start.add(offset) })
    }

    /// The node that the arena is registered with, and its region there.
    pub(super) fn home(&self) -> (Option<Arc<Hub>>, Region) {
        (self.pool.hub.upgrade(), self.pool.region)
    }

    /// The whole arena, so that a device registers it once. It keeps the lease from being changed.
    ///
    /// # Safety
    /// The engine is told to touch only this lease's pages of it. If it is to write them, no slice of
    /// them is made while the buffer lives.
    pub(super) unsafe fn whole_arena(self: &Arc<Self>) -> Buffer {
        let memory = &self.pool.memory;
        // SAFETY: the lease keeps the memory, and the caller vouches for its pages.
        unsafe { alias(self.clone(), memory.start, memory.len) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.free().extend(self.pages.iter().rev());
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} free pages of {} bytes)", self.free_pages(), self.page_len())
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} pages of {} bytes)", self.len(), self.page_len())
    }
}
