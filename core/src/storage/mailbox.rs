//! Equal pieces of registered memory, for a device or a peer to read and write.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering};

use cambric_hal::{Error, MemorySource, Pages};

use super::bitmap::Bitmap;
use super::regions::Regions;
use super::{Hooks, PageChoice, Supply};

/// The shape of [`Mailboxes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailboxConfig {
    /// The bytes in a mailbox. They lie end to end in a slab.
    pub mailbox_size: usize,
    /// How many a slab holds. On huge pages, choose it to fill whole pages.
    pub per_slab: u32,
    /// The most slabs there will ever be.
    pub max_slabs: u32,
    /// Every slab starts at a multiple of this power of two. The default is 64.
    pub align: usize,
    /// The pages behind the slabs.
    pub pages: PageChoice,
}

impl MailboxConfig {
    /// Mailboxes on base pages.
    pub const fn new(mailbox_size: usize, per_slab: u32, max_slabs: u32) -> Self {
        Self { mailbox_size, per_slab, max_slabs, align: 64, pages: PageChoice::Base }
    }
}

/// Where a mailbox is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mailbox<Handle> {
    allocator: usize,
    index: u32,
    slab: u32,
    offset: usize,
    handle: Handle,
}

impl<Handle: Copy> Mailbox<Handle> {
    /// The number of its slab.
    pub fn slab(&self) -> u32 {
        self.slab
    }

    /// Its distance from the start of the slab.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// What [`Hooks::added`] returned for the slab.
    pub fn handle(&self) -> Handle {
        self.handle
    }
}

/// Hands out mailboxes, lowest first, from slabs that are registered as they are added.
///
/// It never touches a mailbox's bytes, which someone else may be writing. Dropping it releases
/// the slabs whatever is out; [`destroy`](Self::destroy) checks first.
pub struct Mailboxes<H: Hooks = ()> {
    id: usize,
    free: Bitmap,
    in_use: u32,
    config: MailboxConfig,
    slabs: Regions<H>,
}

impl<H: Hooks<Handle: Copy>> Mailboxes<H> {
    /// An allocator without slabs, which registers them through `hooks`.
    pub fn new(
        source: &'static dyn MemorySource,
        config: MailboxConfig,
        hooks: H,
    ) -> Result<Self, Error> {
        if config.mailbox_size == 0 || config.per_slab == 0 {
            return Err(Error::Invalid("mailboxes and their slabs must not be empty"));
        }
        if !config.align.is_power_of_two() {
            return Err(Error::Invalid("a slab's alignment must be a power of two"));
        }
        let most = config.per_slab.checked_mul(config.max_slabs);
        let most = most.ok_or(Error::Limit("fewer than 2^32 mailboxes"))?;
        config.pages.check(source)?;
        Supply::build(source, |supply| Self {
            id: fresh_id(),
            free: Bitmap::reserve(supply, most),
            in_use: 0,
            config,
            slabs: Regions::reserve(supply, config.max_slabs, config.pages, hooks),
        })
    }

    /// Takes a mailbox. Fails with [`Error::Busy`] when the last slab is full, and with the
    /// source's or the hooks' error if a slab cannot be added.
    pub fn allocate(&mut self) -> Result<Mailbox<H::Handle>, Error> {
        let index = match self.free.take_lowest() {
            Some(index) => index,
            None => self.add_slab()?,
        };
        self.in_use += 1;
        let slab = index / self.config.per_slab;
        let offset = (index % self.config.per_slab) as usize * self.config.mailbox_size;
        let &(_, handle) = self.slabs.get(slab).expect("a free mailbox has a slab");
        Ok(Mailbox { allocator: self.id, index, slab, offset, handle })
    }

    /// Adds a slab and takes its first mailbox.
    fn add_slab(&mut self) -> Result<u32, Error> {
        let MailboxConfig { mailbox_size, per_slab, max_slabs, align, .. } = self.config;
        if self.slabs.len() == max_slabs {
            return Err(Error::Busy("mailboxes"));
        }
        let first = self.slabs.len() * per_slab;
        self.slabs.push(per_slab, mailbox_size, align)?;
        for index in first + 1..first + per_slab {
            self.free.insert(index);
        }
        Ok(first)
    }

    /// Gives a mailbox back. Fails if it is free already, or another allocator's.
    pub fn free(&mut self, mailbox: Mailbox<H::Handle>) -> Result<(), Error> {
        if mailbox.allocator != self.id {
            return Err(Error::Invalid("the mailbox belongs to another allocator"));
        }
        if !self.free.insert(mailbox.index) {
            return Err(Error::Invalid("the mailbox is free already"));
        }
        self.in_use -= 1;
        Ok(())
    }

    /// The first byte of one of this allocator's mailboxes.
    pub fn start(&self, mailbox: &Mailbox<H::Handle>) -> Option<NonNull<u8>> {
        let (block, _) = self.slabs.get(mailbox.slab).filter(|_| mailbox.allocator == self.id)?;
        NonNull::new(block.start().as_ptr().wrapping_add(mailbox.offset))
    }

    /// The pages that a slab was given.
    pub fn pages(&self, slab: u32) -> Option<Pages> {
        self.slabs.get(slab).map(|(block, _)| block.pages())
    }

    /// The hooks that it was made with.
    pub fn hooks(&self) -> &H {
        &self.slabs.hooks
    }

    /// How many mailboxes are out.
    pub fn in_use(&self) -> u32 {
        self.in_use
    }

    /// Releases every slab, or fails with [`Error::InUse`] while a mailbox is out.
    pub fn destroy(&mut self) -> Result<(), Error> {
        if self.in_use > 0 {
            return Err(Error::InUse("mailbox allocator"));
        }
        while self.free.take_lowest().is_some() {}
        while self.slabs.pop() {}
        // Copies of old mailboxes must not free places that have no slab.
        self.id = fresh_id();
        Ok(())
    }
}

fn fresh_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<H: Hooks> fmt::Debug for Mailboxes<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mailboxes({} out of {} slabs)", self.in_use, self.slabs.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use cambric_hal::Block;
    use cambric_hal_sim::Heap;

    use super::*;

    /// Registers a slab under its address.
    struct ByAddress;

    impl Hooks for ByAddress {
        type Handle = usize;

        fn added(&mut self, block: &Block) -> Result<usize, Error> {
            Ok(block.start().addr().get())
        }
    }

    #[test]
    fn mailboxes_agree_with_a_map() {
        for seed in 0..32 {
            let (heap, mut rng) = (Heap::leak(), fastrand::Rng::with_seed(seed));
            let (size, per_slab, slabs) = (rng.usize(1..99), rng.u32(1..40), rng.u32(1..4));
            let config = MailboxConfig::new(size, per_slab, slabs);
            let mut mailboxes = Mailboxes::new(heap, config, ByAddress).unwrap();
            let mut model = BTreeMap::new();
            for _ in 0..600 {
                if let Some(mailbox) = model.remove(&rng.u32(0..per_slab * slabs * 2)) {
                    assert_eq!(mailboxes.free(mailbox), Ok(()), "seed {seed}");
                    assert!(mailboxes.free(mailbox).is_err(), "seed {seed}");
                } else if let Some(at) = (0..per_slab * slabs).find(|i| !model.contains_key(i)) {
                    let mailbox = mailboxes.allocate().unwrap();
                    let place = (at / per_slab, (at % per_slab) as usize * size);
                    assert_eq!((mailbox.slab(), mailbox.offset()), place, "seed {seed}");
                    let start = mailboxes.start(&mailbox).unwrap().addr().get();
                    assert_eq!(start, mailbox.handle() + mailbox.offset(), "seed {seed}");
                    model.insert(at, mailbox);
                } else {
                    assert_eq!(mailboxes.allocate(), Err(Error::Busy("mailboxes")), "seed {seed}");
                }
                assert_eq!(mailboxes.in_use() as usize, model.len(), "seed {seed}");
            }
            drop(mailboxes);
            assert_eq!(heap.bytes_out(), 0);
        }
    }

    #[test]
    fn destroying_waits_for_every_mailbox_and_foreign_ones_are_refused() {
        let heap = Heap::leak();
        let new = || Mailboxes::new(heap, MailboxConfig::new(64, 4, 1), ()).unwrap();
        let (mut ours, mut theirs) = (new(), new());
        let foreign = theirs.allocate().unwrap();
        let before = heap.bytes_out();
        let own = ours.allocate().unwrap();
        assert!(ours.free(foreign).is_err() && ours.start(&foreign).is_none());
        assert_eq!(ours.destroy(), Err(Error::InUse("mailbox allocator")));
        assert_eq!((ours.free(own), ours.destroy()), (Ok(()), Ok(())));
        assert!(ours.free(own).is_err());
        assert_eq!(heap.bytes_out(), before);
    }

    #[test]
    fn missing_huge_pages_fall_back_unless_that_is_forbidden() {
        let new = |pages| {
            Mailboxes::new(Heap::leak(), MailboxConfig { pages, ..MailboxConfig::new(8, 1, 1) }, ())
        };
        let mut lenient = new(PageChoice::PreferHuge(2 << 20)).unwrap();
        lenient.allocate().unwrap();
        assert_eq!(lenient.pages(0), Some(Pages::Base));
        assert!(matches!(new(PageChoice::RequireHuge(2 << 20)), Err(Error::Unsupported(_))));
    }
}
