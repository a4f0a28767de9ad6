//! Time and memory at ten times the usual load. Each measurement is a fresh process that has all
//! the endpoints, so that its CPU time is the whole work and waiting costs little.

use std::collections::VecDeque;

use cambric::{Buffer, Match, Options, Transport};
use cambric_tests::pattern;

use crate::Run;
use crate::child::Child;
use crate::station::Station;
use crate::system::{self, Footprint};

/// How much more than tenfold is put down to caches and noise. Quadratic work would be a hundredfold.
const MOST: f64 = 18.0;

/// Polls a pair until the receiver has had `count` completions, and returns the last one's buffer.
fn take(receiver: &mut Station, sender: &mut Station, count: usize) -> Buffer {
    let (mut last, mut left) = (Buffer::empty(), count);
    while left > 0 {
        sender.domain.poll();
        receiver.domain.poll();
        while let Some(done) = receiver.domain.next_completion(receiver.own.completions).unwrap() {
            done.result.unwrap();
            (last, left) = (done.buffer, left - 1);
        }
    }
    last
}

/// Prints the CPU nanoseconds and the resident bytes that a load takes.
pub(crate) fn measure(transport: Transport, what: &str, amount: usize) {
    let (peers, depth, size) = match what {
        "peers" => (amount, 500, 8),
        "depth" => (1, amount, 8),
        _ => (1, 1, amount),
    };
    let mut server = Station::new(transport);
    let mut clients: Vec<_> = (0..peers).map(|_| Station::new(transport)).collect();
    let (bytes, quiet): (std::sync::Arc<[u8]>, _) =
        (pattern(1, size).into(), Options::new().quiet());
    let mut rooms: VecDeque<Buffer> =
        (0..peers * depth * 4).map(|_| vec![1; size].into()).collect();
    let (before, start) = (Footprint::own(), system::cpu_time());
    let mut last = Buffer::empty();
    for _ in 0..4 {
        for client in &mut clients {
            let to = client.insert(&server.address());
            for tag in 0..depth as u64 {
                server.receive(Match::tag(tag), rooms.pop_back().unwrap());
                client.send(to, depth as u64 - 1 - tag, bytes.clone().into(), quiet).unwrap();
            }
            // The buffer is kept, since freeing a large one would hide growth.
            rooms.push_front(std::mem::replace(&mut last, take(&mut server, client, depth)));
        }
    }
    let time = system::cpu_time() - start;
    assert!(*last == *bytes);
    println!("{} {}", time.as_nanos(), Footprint::own().resident.saturating_sub(before.resident));
    std::process::exit(0);
}

fn compare(run: Run, what: &str, usual: usize) -> String {
    let [small, large] = [usual, 10 * usual].map(|amount| {
        let once = |_| {
            let line = Child::start("measure", run.transport, &[what, &amount.to_string()]).line();
            let (time, memory) = line.split_once(' ').unwrap();
            (time.parse::<u64>().unwrap(), memory.parse::<u64>().unwrap())
        };
        (0..7).map(once).min().unwrap()
    });
    let time = large.0 as f64 / small.0 as f64;
    let memory = large.1 as f64 / small.1.max(256 << 10) as f64;
    assert!(time < MOST && memory < MOST, "from {small:?} to {large:?} (ns, bytes)");
    let [from, to] = [small.1, large.1].map(|bytes| bytes / 1024);
    format!("{usual} to {}: {time:.1} times the CPU; {from} to {to} KiB", 10 * usual)
}

pub(crate) fn ten_times_the_peers_cost_ten_times(run: Run) -> String {
    system::set_limit(libc::RLIMIT_NOFILE, 8192);
    compare(run, "peers", 16)
}

pub(crate) fn ten_times_the_depth_costs_ten_times(run: Run) -> String {
    compare(run, "depth", 4096)
}

pub(crate) fn ten_times_the_size_costs_ten_times(run: Run) -> String {
    compare(run, "size", 8 << 20)
}
