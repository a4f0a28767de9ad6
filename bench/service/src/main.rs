//! Measures what a service cares about, each between two processes of one host.
//!
//! Each figure is a median. Round trips have a single-threaded tokio runtime at each end, and the
//! rows take turns. Each end's thread is pinned to a CPU of its own, if it may use two. Start-up runs from the spawn of a process to the arrival of its first message,
//! and memory is that process's whole resident set once it is idle.

mod counts;
mod paged;
mod round_trips;
mod start;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--echo", medium, len] => round_trips::echo(medium.parse()?, len.parse()?),
        ["--target", transport, len] => paged::target(transport, len.parse()?),
        [
            "--race",
            transport,
            "bandwidth",
            "--size",
            len,
            way @ ("--read" | "--write"),
            "--seconds",
            time,
        ] => paged::race(transport, way == "--read", len.parse()?, time.parse()?),
        ["--count", way, messages] => counts::run(way, messages.parse()?),
        ["round-trips"] => round_trips::measure(),
        ["round-trips", len] => round_trips::compare(len.parse()?, ""),
        ["round-trips", len, rows] => round_trips::compare(len.parse()?, rows),
        ["paged"] => paged::measure(),
        ["start"] => start::measure(),
        [] => [round_trips::measure, paged::measure, start::measure].iter().try_for_each(|it| it()),
        _ => Err("name one of round-trips, paged and start, or none".into()),
    }
}

/// The other end. It is killed when dropped.
struct Far(Child);

impl Far {
    fn start(arguments: &[&str]) -> Result<Self> {
        Self::start_program(env!("CARGO_BIN_NAME"), arguments)
    }

    fn start_program(name: &str, arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?.with_file_name(name));
        Ok(Self(command.args(arguments).stdout(Stdio::piped()).spawn()?))
    }

    /// The one line that it prints, which says where it is.
    fn place(&mut self) -> Result<String> {
        let output = self.0.stdout.take().ok_or("it was read before")?;
        Ok(BufReader::new(output).lines().next().ok_or("the far end did not start")??)
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Keeps this thread on one CPU until it is dropped. Threads that have started may run on any.
struct Pinned(CpuSet);

impl Pinned {
    /// To the first or the second that it may use.
    fn to(end: usize) -> Result<Self> {
        let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
        let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        own.set(cpus.cycle().nth(end).ok_or("no CPU is allowed")?);
        sched_setaffinity(None, &own)?;
        Ok(Self(allowed))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
