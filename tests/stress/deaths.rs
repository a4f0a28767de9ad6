//! Peers that are killed and stopped.

use std::time::{Duration, Instant};

use cambric::{Config, Error, Limits, Match, Options, Peer};

use crate::Run;
use crate::child::Child;
use crate::floods::MESSAGE;
use crate::station::{LONGEST, Station, verify};
use crate::system::{Footprint, MIB};

pub(crate) fn a_killed_peer_is_noticed_within_100_ms(run: Run) -> String {
    let mut station = Station::new(run.transport);
    let mut notice = |round: usize| {
        let (victim, address) = Child::echo(run.transport, &[]);
        let peer = station.insert(&address);
        station.round_trip(peer, 8).unwrap();
        victim.signal(libc::SIGSTOP);
        station.ask(peer, LONGEST).unwrap();
        victim.signal(libc::SIGKILL);
        let start = Instant::now();
        // A program that only polls must learn of it as soon as one that sleeps.
        while round % 2 == 1 && !station.domain.has_completion(station.own.completions).unwrap() {
            station.domain.poll();
            std::thread::sleep(Duration::from_micros(100));
        }
        assert!(matches!(station.settle_all(), Err(Error::Peer(_))));
        station.domain.remove(peer).unwrap();
        start.elapsed()
    };
    let times: Vec<_> = (0..run.scale(10, 200)).map(&mut notice).collect();
    // A busy host can delay any one round, so the bound is put on the best of each kind.
    let best = [0, 1].map(|kind| *times.iter().skip(kind).step_by(2).min().unwrap());
    assert!(best.iter().all(|&time| time < Duration::from_millis(100)), "{times:?}");
    let mut times = times;
    times.sort();
    format!("median {:.1?}, worst {:.1?}", times[times.len() / 2], times[times.len() - 1])
}

pub(crate) fn a_name_is_reopened_after_a_kill_and_nothing_is_left(run: Run) -> String {
    let (name, rounds) = (format!("cambric-stress-{}", std::process::id()), run.scale(20, 100));
    let (mut limits, mut random) = (Limits::DEFAULT, fastrand::Rng::with_seed(1));
    limits.unexpected_messages = 1024;
    let mut survivor = Station::open(&Config::new(run.transport), &limits).unwrap();
    let (address, mut before) = (survivor.address().to_string(), Footprint::own());
    for _ in 0..rounds {
        let mut sender = Child::start("flood", run.transport, &[&address, "1000000000", &name]);
        sender.line();
        let rival = Config::new(run.transport).at(&format!("shm:{name}")).unwrap();
        assert!(matches!(Station::open(&rival, &limits), Err(Error::InUse(_))));
        let take = |survivor: &mut Station, number| {
            survivor.receive(Match::any_tag(), vec![0; MESSAGE].into());
            assert_eq!(verify(&survivor.next()), number);
        };
        let mut taken = random.u64(1..2000);
        (0..taken).for_each(|number| take(&mut survivor, number));
        drop(sender);
        let events = survivor.own.events;
        while !matches!(
            survivor.domain.wait_event(events, crate::station::PATIENCE).unwrap(),
            cambric::Event::PeerDown { .. }
        ) {}
        while survivor.domain.peek(survivor.own.endpoint, Match::any_tag()).unwrap().is_some() {
            take(&mut survivor, taken);
            taken += 1;
        }
    }
    before.resident += 4 * MIB;
    survivor.await_footprint(Footprint::own, &before, 0);
    let files = ["/dev/shm", "/tmp"].iter().filter_map(|path| std::fs::read_dir(path).ok());
    assert!(
        !files.flatten().flatten().any(|file| file.file_name().to_string_lossy().contains(&name))
    );
    assert!(!std::fs::read_to_string("/proc/net/unix").unwrap().contains(&name));
    format!("{rounds} kills in mid-send")
}

/// Keeps messages of every size under way to a server for a random time, or until one fails.
fn chatter(station: &mut Station, server: Peer, random: &mut fastrand::Rng) -> Result<(), Error> {
    let end = Instant::now() + Duration::from_micros(random.u64(..3000));
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        if station.unfinished < 12 {
            station.ask(server, random.usize(..=LONGEST) >> random.u32(..16))?;
        } else if let Ok(done) = station.wait(left) {
            station.settle(&done)?;
        }
    }
    Ok(())
}

pub(crate) fn kills_and_stops_at_random_moments_lose_nothing_else(run: Run) -> String {
    let (rounds, mut random) = (run.scale(12, 1000), fastrand::Rng::with_seed(1));
    let (mut station, (bystander, address)) =
        (Station::new(run.transport), Child::echo(run.transport, &[]));
    let (steady, mut warm) = (station.insert(&address), Footprint::own());
    for round in 0..rounds {
        let (victim, address) = Child::echo(run.transport, &[]);
        let peer = station.insert(&address);
        chatter(&mut station, peer, &mut random).unwrap();
        victim.signal(libc::SIGSTOP);
        station.ask(steady, LONGEST).unwrap();
        let mut awaited = 2;
        while awaited > 0 {
            let done = station.next();
            station.settle(&done).expect("a stopped peer is not dead");
            awaited -= usize::from(done.peer == Some(steady));
        }
        if random.u8(..4) > 0 {
            victim.signal(libc::SIGCONT);
            station.settle_all().and_then(|()| chatter(&mut station, peer, &mut random)).unwrap();
        }
        drop(victim);
        // On UDP only a packet draws the kernel's answer, which a probe would in its own time.
        let _ = station
            .send(peer, 0, cambric::Buffer::empty(), Options::new())
            .map(|()| station.unfinished += 1);
        let outcome = station.settle_all();
        assert!(matches!(outcome, Ok(()) | Err(Error::Peer(_))), "{outcome:?}");
        station.domain.remove(peer).unwrap();
        station.drop_events();
        warm = if round == rounds / 4 { Footprint::own() } else { warm };
    }
    station.round_trip(steady, LONGEST).unwrap();
    let growth = station.await_footprint(Footprint::own, &warm, 8 * MIB);
    drop(station);
    bystander.finish();
    format!("{rounds} stops and {rounds} kills; {growth} KiB of growth after the first quarter")
}
