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

    /// Waits until the changes that other threads have begun can be reported, and says whether they
    /// can. It is called once for each [`Buffer`](crate::Buffer), before its first lookup.
    fn settle(&self) -> bool {
        true
    }

    /// Calls `changed` with the start and length of each range that has changed since `cursor`
    /// was last passed in, and moves the cursor on. A new reader starts from zero.
    ///
    /// Every change is reported that has ended, or whose effect a thread could have seen before
    /// it [settled](Self::settle). Other ranges may be too: a reader that has fallen behind is told
    /// that everything changed, as `(0, usize::MAX)`.
    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize));
}
