//! Memory for a structure of many tables.

use core::alloc::Layout;
use core::ptr::NonNull;

use cambric_hal::{Error, MemorySource, Pages};

use crate::features::GROWTH;

/// Hands out blocks, and remembers the first that its source refused.
///
/// A constructor that checked each table would need code to undo every prefix of them, which on a
/// microcontroller outweighs the protocol. With this it checks once, at its end.
pub(crate) struct Supply {
    pub(crate) source: &'static dyn MemorySource,
    refusal: Option<Error>,
    /// Whether tables may start small, and move as they grow.
    grows: bool,
    /// The generation of each slab record's first handle.
    pub(super) first_generation: u32,
}

/// What a table that can grow starts with.
const FIRST_BYTES: usize = 4096;

impl Supply {
    /// Returns what `make` makes, unless a block was refused.
    #[inline]
    pub(crate) fn build<T>(
        source: &'static dyn MemorySource,
        make: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, Error> {
        let mut supply = Self { source, refusal: None, grows: false, first_generation: 1 };
        let made = make(&mut supply);
        match supply.refusal {
            None => Ok(made),
            Some(error) => Err(error),
        }
    }

    /// Lets tables start small where the source can grow them. Nothing may point into one.
    pub(crate) fn growing(&mut self) -> &mut Self {
        self.grows = GROWTH && self.source.can_grow();
        self
    }

    /// Makes slabs refuse the handles of others that have another salt.
    pub(crate) fn salted(&mut self, salt: u32) -> &mut Self {
        self.first_generation = salt | 1;
        self
    }

    /// A block for up to `count` items, and how many it holds. From the first refusal on, it is for none.
    pub(super) fn block(&mut self, item: Layout, mut count: usize) -> (NonNull<u8>, usize) {
        if GROWTH && self.grows {
            count = count.min(FIRST_BYTES.div_ceil(item.size().max(1)));
        }
        if self.refusal.is_none() {
            let size = item.size().saturating_mul(count);
            let start = match Layout::from_size_align(size, item.align()) {
                _ if size == 0 => Ok(item.dangling_ptr()),
                Ok(layout) => self.source.allocate(layout, Pages::Base),
                Err(_) => Err(Error::NoMemory { needed: size }),
            };
            match start {
                Ok(start) => return (start, count),
                Err(error) => self.refusal = Some(error),
            }
        }
        (item.dangling_ptr(), 0)
    }
}
