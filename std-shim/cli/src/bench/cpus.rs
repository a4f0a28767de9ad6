//! Chooses and takes CPUs.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

fn allowed() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// Two CPUs that this process may use, on different cores if there are such.
pub(super) fn usual() -> Option<[usize; 2]> {
    let core = |cpu| fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus")).ok();
    let cpus = allowed();
    let (&first, others) = cpus.split_first()?;
    let apart = others.iter().find(|&&cpu| core(cpu) != core(first));
    Some([first, *apart.or(others.first())?])
}

/// Pins the calling thread.
pub(super) fn pin(cpu: usize) -> Result<(), String> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| format!("--cpus: this process may not use CPU {cpu}"))
}
