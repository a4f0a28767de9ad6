//! The driver's table from the rings' 16-bit ids to the program's 64-bit ones.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The requests of one work queue. Its completion queue shares it.
#[derive(Clone)]
pub(super) struct Requests(Arc<Mutex<Table>>);

struct Table {
    names: Vec<u64>,
    free: Vec<u16>,
    /// The high bits of every id, which tell it from those of an earlier queue pair.
    generation: u16,
}

impl Requests {
    /// A table for `depth` requests.
    pub(super) fn new(depth: u32) -> Self {
        static CREATED: AtomicU16 = AtomicU16::new(0);
        let pairs = CREATED.fetch_add(1, Ordering::Relaxed) / 2;
        let generation = pairs.wrapping_mul(depth.next_power_of_two() as u16);
        let free = (0..depth).rev().map(|index| index as u16 | generation).collect();
        Self(Arc::new(Mutex::new(Table { names: vec![0; depth as usize], free, generation })))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn room(&self) -> usize {
        self.table().free.len()
    }

    pub(super) fn insert(&self, name: u64) -> Option<u16> {
        let mut table = self.table();
        let id = table.free.pop()?;
        let index = id ^ table.generation;
        table.names[usize::from(index)] = name;
        Some(id)
    }

    pub(super) fn name(&self, id: u16) -> Option<u64> {
        let table = self.table();
        table.names.get(usize::from(id ^ table.generation)).copied()
    }

    pub(super) fn remove(&self, id: u16) {
        self.table().free.push(id);
    }
}
