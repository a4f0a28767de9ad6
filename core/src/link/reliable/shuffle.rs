//! Insertion and removal in a short vector, by swaps. The vector's own methods call `memmove`,
//! which is larger than this whole module on a microcontroller.

use heapless::VecView;

pub(super) fn insert<T>(items: &mut VecView<T>, place: usize, item: T) -> Result<(), T> {
    items.push(item)?;
    (place + 1..items.len()).rev().for_each(|at| swap_back(items, at));
    Ok(())
}

pub(super) fn remove<T>(items: &mut VecView<T>, place: usize) {
    (place + 1..items.len()).for_each(|at| swap_back(items, at));
    items.pop();
}

/// A slice's own `swap` allows equal places, and so calls `memmove` too.
fn swap_back<T>(items: &mut [T], at: usize) {
    if let [before, item, ..] = &mut items[at - 1..] {
        core::mem::swap(before, item);
    }
}
