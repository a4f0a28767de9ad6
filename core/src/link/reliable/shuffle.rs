//! Insertion and removal in a short vector, by swaps. The vector's own methods call `memmove`,
//! which is larger than this whole module on a microcontroller.

use heapless::VecView;

pub(super) fn insert<T>(items: &mut VecView<T>, place: usize, item: T) -> Result<(), T> {
    items.push(item)?;
    (place + 1..items.len()).rev().for_each(|at| items.swap(at - 1, at));
    Ok(())
}

pub(super) fn remove<T>(items: &mut VecView<T>, place: usize) {
    (place + 1..items.len()).for_each(|at| items.swap(at - 1, at));
    items.pop();
}
