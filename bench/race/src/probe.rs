//! Measures how far apart two CPUs are. A host may move virtual CPUs at any time, which changes
//! every figure several times over.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const CROSSINGS: u64 = 1000;
const STOP: u64 = u64::MAX;

#[repr(align(128))]
struct Line(AtomicU64);

/// The first two CPUs that this process may use.
pub(crate) fn two_cpus() -> Result<[usize; 2], String> {
    let allowed = sched_getaffinity(None).map_err(|error| format!("CPU affinity: {error}"))?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    cpus.next().zip(cpus.next()).map(Into::into).ok_or("the race needs two CPUs".into())
}

fn pin(cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).expect("the CPU is among those allowed");
}

/// The nanoseconds that a cache line takes to pass from one CPU to the other.
pub(crate) fn crossing_nanos(cpus: [usize; 2]) -> f64 {
    let line = &Line(AtomicU64::new(0)).0;
    thread::scope(|scope| {
        scope.spawn(move || {
            pin(cpus[1]);
            loop {
                match line.load(Ordering::Acquire) {
                    STOP => return,
                    odd if odd % 2 == 1 => line.store(odd + 1, Ordering::Release),
                    _ => {}
                }
            }
        });
        let timer = scope.spawn(move || {
            pin(cpus[0]);
            let fastest = (0..8).map(|_| bounce(line)).min().unwrap_or_default();
            line.store(STOP, Ordering::Release);
            fastest.as_nanos() as f64 / CROSSINGS as f64
        });
        timer.join().expect("the probe does not panic")
    })
}

fn bounce(line: &AtomicU64) -> Duration {
    let (start, first) = (Instant::now(), line.load(Ordering::Acquire));
    for count in (first..first + CROSSINGS).step_by(2) {
        line.store(count + 1, Ordering::Release);
        while line.load(Ordering::Acquire) != count + 2 {}
    }
    start.elapsed()
}
