//! More traffic than the receiver wants.

use std::collections::HashMap;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream, UdpSocket};

use cambric::{Config, Error, Event, Limits, Match, Options, Path, Stall, Transport};
use cambric_tests::pattern;

use crate::Run;
use crate::child::Child;
use crate::station::{PATIENCE, Station, keyed, label, verify};
use crate::system::{self, Footprint, MIB};

/// The length of a flood's messages.
pub(crate) const MESSAGE: usize = 1024;
/// A flood's unfinished sends: more than its receiver will hold, so that it runs out of credit.
const WINDOW: u64 = 2048;

/// Prints a line once it is open, and sends `count` numbered messages as fast as they are taken.
pub(crate) fn flood(transport: Transport, target: &str, count: u64, name: Option<&str>) {
    let (mut config, mut limits) = (Config::loopback(transport), Limits::DEFAULT);
    (config.name, limits.sends) = (name.map(Into::into), WINDOW as u32);
    let mut station = Station::open(&config, &limits).unwrap();
    let target = station.insert(&target.parse().unwrap());
    println!("open");
    for number in 0..count + WINDOW {
        if number >= WINDOW {
            station.next().result.unwrap();
        }
        if number < count {
            let tag = label(number, MESSAGE);
            station.send(target, tag, pattern(tag, MESSAGE).into(), Options::new()).unwrap();
        }
    }
    station.domain.close(station.own.endpoint, PATIENCE).unwrap();
}

pub(crate) fn unexpected_messages_stay_within_their_limit(run: Run) -> String {
    const CAP: u64 = 32 * MIB;
    let (each, mut limits) = (run.scale(12_000_u64, 250_000), Limits::DEFAULT);
    (limits.unexpected_messages, limits.unexpected_bytes) = (1024, 512 << 10);
    let mut station = Station::open(&Config::loopback(run.transport), &limits).unwrap();
    let (arguments, before) = ([station.address().to_string(), each.to_string()], Footprint::own());
    let start = |_| Child::start("flood", run.transport, &arguments.each_ref().map(String::as_str));
    let senders = [(); 4].map(start);
    system::set_limit(libc::RLIMIT_AS, before.address_space + 4 * CAP);
    for _ in &senders {
        let event = station.domain.wait_event(station.own.events, PATIENCE);
        assert!(
            matches!(event, Ok(Event::Stalled { stall: Stall::UnexpectedFull, .. })),
            "{event:?}"
        );
    }
    let mut heard = HashMap::new();
    (0..32).for_each(|_| station.receive(Match::any_tag(), vec![0; MESSAGE].into()));
    for _ in 0..4 * each {
        // Those whose payloads stayed behind complete later, so it is the sums that must agree.
        let message = station.next();
        let (count, sum) = heard.entry(message.peer).or_insert((0, 0));
        (*count, *sum) = (*count + 1, *sum + verify(&message));
        station.receive(Match::any_tag(), message.buffer);
    }
    assert!(heard.values().eq(&[(each, (0..each).sum::<u64>()); 4]));
    let growth = Footprint::own().kib_since(&before);
    assert!(growth < (CAP / 1024) as i64, "{growth} KiB");
    drop(station);
    senders.into_iter().for_each(Child::finish);
    format!("{} MiB from 4 senders took {growth} KiB", 4 * each * MESSAGE as u64 / MIB)
}

/// Sends noise to a port of our own server, and keeps a few connections half open.
fn babble(transport: Transport, port: u16, seed: u64, lingering: &mut Vec<TcpStream>) -> usize {
    let (server, mut random) = ((Ipv4Addr::LOCALHOST, port), fastrand::Rng::with_seed(seed));
    let mut noise = || pattern(random.u64(..), random.usize(..1400));
    if transport == Transport::Udp {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        return (0..1000).filter(|_| socket.send_to(&noise(), server).is_ok()).count();
    }
    lingering.clear();
    for number in 0..20 {
        let mut stream = TcpStream::connect(server).unwrap();
        // The server may hang up first.
        let _ = stream.write_all(&if number % 2 == 0 { noise() } else { Vec::new() });
        lingering.push(stream);
    }
    lingering.len()
}

pub(crate) fn strangers_neither_get_in_nor_take_memory(run: Run) -> String {
    let open = |key| Station::open(&keyed(run.transport, key), &Limits::DEFAULT).unwrap();
    let (ours, theirs) = ("the key of this job", "the key of another job");
    let ((server, address), mut member) = (Child::echo(run.transport, &["key", ours]), open(ours));
    let (peer, rounds) = (member.insert(&address), run.scale(4, 500));
    member.round_trip(peer, 8).unwrap();
    let (mut before, mut lingering, mut noises) = (server.footprint(), Vec::new(), 0);
    for round in 0..rounds {
        if let Path::Ip(place) = address.identity() {
            noises += babble(run.transport, place.port(), round, &mut lingering);
        }
        let mut stranger = open(theirs);
        let target = stranger.insert(&address);
        assert!(matches!(stranger.round_trip(target, 8), Err(Error::Peer(_))));
        member.round_trip(peer, 1000).unwrap();
    }
    drop(lingering);
    before.descriptors += u64::from(run.transport == Transport::Udp);
    let growth = member.await_footprint(|| server.footprint(), &before, 4 * MIB);
    format!("{rounds} wrong keys and {noises} bursts of noise took {growth} KiB")
}
