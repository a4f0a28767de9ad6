//! Memory for a structure of many tables.

use core::alloc::Layout;

use cambric_hal::{Block, Error, MemorySource, Pages};

/// Hands out blocks, and remembers the first that its source refused.
///
/// A constructor that checked each table would need code to undo every prefix of them, which on a
/// microcontroller outweighs the protocol. With this it checks once, at its end.
pub(crate) struct Supply {
    pub(crate) source: &'static dyn MemorySource,
    refusal: Option<Error>,
}

impl Supply {
    /// Returns what `make` makes, unless a block was refused.
    #[inline]
    pub(crate) fn build<T>(
        source: &'static dyn MemorySource,
        make: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, Error> {
        let mut supply = Self { source, refusal: None };
        let made = make(&mut supply);
        match supply.refusal {
            None => Ok(made),
            Some(error) => Err(error),
        }
    }

    /// A block for `count` items, and that count. From the first refusal on, it is for none.
    #[inline(never)]
    pub(super) fn block(&mut self, item: Layout, mut count: usize) -> (Block, usize) {
        loop {
            count = if self.refusal.is_some() { 0 } else { count };
            let size = item.size().saturating_mul(count);
            let block = Layout::from_size_align(size, item.align())
                .map_err(|_| Error::NoMemory { needed: size })
                .and_then(|layout| Block::new(self.source, layout, Pages::Base));
            match block {
                Ok(block) => return (block, count),
                Err(error) => self.refusal = Some(error),
            }
        }
    }
}
