//! Many processes, at once and in turn.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cambric::{Error, Match, Options, Transport};
use cambric_tests::pattern;

use crate::Run;
use crate::child::Child;
use crate::station::{PATIENCE, Station, label, verify};
use crate::system::{self, Footprint, MIB};

/// Prints its address, reads everyone's, exchanges messages with all, and prints what it holds.
/// The short messages go round each ring, and the last, long one goes through the pool.
pub(crate) fn rank(transport: Transport, count: usize, rounds: usize, longest: usize) {
    let mut station = Station::new(transport);
    println!("{}", station.address());
    let addresses = std::io::stdin().lines().take(count).map(|line| line.unwrap().parse().unwrap());
    let mut addresses: Vec<cambric::Address> = addresses.collect();
    let own = addresses.iter().position(|&address| address == station.address()).unwrap();
    addresses.rotate_left(own);
    let peers: Vec<_> = addresses[1..].iter().map(|address| station.insert(address)).collect();
    let mut heard: HashMap<_, _> = peers.iter().map(|&peer| (peer, 0)).collect();
    for round in 0..rounds {
        let len = if round + 1 < rounds { 512 } else { longest };
        let tag = label(round as u64, len);
        let bytes: Arc<[u8]> = pattern(tag, len).into();
        for &peer in &peers {
            station.send(peer, tag, bytes.clone().into(), Options::new().quiet()).unwrap();
        }
        (0..peers.len().min(8)).for_each(|_| station.receive(Match::tag(tag), vec![0; len].into()));
        for left in (0..peers.len()).rev() {
            let message = station.next();
            let expected = heard.get_mut(&message.peer.unwrap()).expect("the sender is a rank");
            assert_eq!(verify(&message), std::mem::replace(expected, *expected + 1));
            if left >= 8 {
                station.receive(Match::tag(tag), message.buffer);
            }
        }
    }
    println!("{} {}", system::shared_memory(), Footprint::own().descriptors);
    // Others may still need our sends.
    station.wake_when_dismissed();
    let last = station.wait(Duration::MAX);
    assert!(matches!(last, Err(Error::Cancelled)), "{last:?}");
}

/// Returns the most shared memory, and the most descriptors, that a rank had.
fn all_to_all(transport: Transport, count: usize, rounds: usize, longest: usize) -> [u64; 2] {
    let arguments = [count, rounds, longest].map(|number| number.to_string());
    let start = |_| Child::start("rank", transport, &arguments.each_ref().map(String::as_str));
    let mut ranks: Vec<_> = (0..count).map(start).collect();
    let addresses: String = ranks.iter_mut().map(|rank| rank.line() + "\n").collect();
    ranks.iter_mut().for_each(|rank| rank.tell(&addresses));
    let mut most = [0; 2];
    for rank in &mut ranks {
        for (most, figure) in most.iter_mut().zip(rank.line().split(' ')) {
            *most = figure.parse::<u64>().unwrap().max(*most);
        }
    }
    ranks.iter_mut().for_each(Child::dismiss);
    ranks.into_iter().for_each(Child::finish);
    most
}

pub(crate) fn all_exchange_with_all(run: Run) -> String {
    let (count, rounds) = (run.processes(6, 64), run.scale(3, 20));
    all_to_all(run.transport, count, rounds, 200_000);
    format!("{count} processes, {} messages", count * (count - 1) * rounds)
}

pub(crate) fn a_large_job_fits_8_mib_and_1024_descriptors_each(run: Run) -> String {
    system::set_limit(libc::RLIMIT_NOFILE, 1024);
    // Seventy rounds touch every page of every ring.
    let (count, rounds) = (run.processes(16, 192), run.scale(2, 70));
    let [bytes, descriptors] = all_to_all(run.transport, count, rounds, 40_000);
    assert!(0 < bytes && bytes <= 8 * MIB, "{bytes} bytes of shared memory");
    let mebibytes = bytes as f64 / MIB as f64;
    format!("{count} processes, each with at most {mebibytes:.2} MiB and {descriptors} descriptors")
}

/// Makes one request, then closes or vanishes.
pub(crate) fn client(transport: Transport, server: &str, closes: bool) {
    let mut station = Station::new(transport);
    let server = station.insert(&server.parse().unwrap());
    station.round_trip(server, 64).unwrap();
    if closes {
        station.domain.close(station.own.endpoint, PATIENCE).unwrap();
    } else {
        std::process::exit(0);
    }
}

pub(crate) fn clients_in_turn_leave_nothing_behind(run: Run) -> String {
    let (count, (server, address)) = (run.scale(80, 10_000), Child::echo(run.transport, &[]));
    let (address, mut warm) = (address.to_string(), server.footprint());
    for number in 0..count {
        Child::start("client", run.transport, &[&address, ["close", "vanish"][number % 2]])
            .finish();
        if number == (count / 2).min(500) {
            warm.resident = server.footprint().resident;
        }
    }
    // A UDP server keeps a socket for the peer that it last traded messages with.
    warm.descriptors += u64::from(run.transport == Transport::Udp);
    let growth = Station::new(run.transport).await_footprint(|| server.footprint(), &warm, MIB);
    server.finish();
    format!("{count} clients through 32 slots; {growth} KiB of growth once warm")
}
