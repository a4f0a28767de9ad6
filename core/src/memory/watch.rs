//! How a registration cache learns that memory has been unmapped.

/// Reports changes to the pages behind addresses. One watcher serves every cache in a process.
///
/// A cache reads the changes before each lookup, and calls [`watch`](Self::watch) before it
/// registers a range.
///
/// # Safety
/// No change to a watched range goes unreported. A device would go on using the old pages, which
/// may have moved to other data's addresses.
#[allow(unsafe_code)]
pub unsafe trait Watcher: Sync {
    /// Starts watching `len` bytes from the address `start`, until they change. Returns `false`
    /// if it cannot, and then a registration of them must not be kept.
    fn watch(&self, start: usize, len: usize) -> bool;

    /// Calls `changed` with the start and length of each range that has changed since `cursor`
    /// was last passed in, and moves the cursor on. A new reader starts from zero.
    ///
    /// Every change whose effect the calling thread could have seen is reported. Other ranges may
    /// be too: a reader that has fallen behind is told that everything changed, as
    /// `(0, usize::MAX)`.
    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize));
}
