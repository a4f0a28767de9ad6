//! How the library behaves as a guest in a process.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cambric::{
    Access, Atomic, AtomicOp, Buffer, Error, Match, Options, Peer, RegionOptions, Scatter,
};

use crate::Run;
use crate::child::Child;
use crate::station::{LONGEST, PATIENCE, Station};
use crate::system::{self, ALLOCATIONS, Footprint, INTERRUPTS, MIB};

/// A station that has talked to an echo server.
fn with_server(run: Run, flags: &[&str]) -> (Station, Peer, Child) {
    let ((server, address), mut station) =
        (Child::echo(run.transport, flags), Station::new(run.transport));
    let peer = station.insert(&address);
    station.round_trip(peer, 8).unwrap();
    (station, peer, server)
}

/// Waits on both stations in turn until the first has a completion, and returns its buffer.
fn buffer_back(first: &mut Station, second: &mut Station) -> Buffer {
    let start = Instant::now();
    loop {
        second.domain.poll();
        if let Ok(done) = first.wait(Duration::from_micros(50)) {
            done.result.unwrap();
            return done.buffer.with_len(usize::MAX);
        }
        assert!(start.elapsed() < PATIENCE);
    }
}

pub(crate) fn nothing_is_allocated_after_warm_up(run: Run) -> String {
    let [mut a, mut b] = [(); 2].map(|()| Station::new(run.transport));
    let (peer, endpoint, plain) = (a.insert(&b.address()), a.own.endpoint, Options::new());
    let region = b.domain.register(vec![0; LONGEST], RegionOptions::new(Access::all())).unwrap();
    let remote = b.domain.describe(region, b.own.endpoint).unwrap();
    let mut buffers = [(); 2].map(|()| Buffer::from(vec![1; LONGEST]));
    let mut use_everything = || {
        for len in [8, 2000, 40_000, LONGEST] {
            let [mut out, mut room] = std::mem::take(&mut buffers);
            // The inject is expected. The send is not, being ahead of it.
            b.receive(Match::tag(2), room);
            a.send(peer, 1, out.with_len(len), plain).unwrap();
            a.domain.inject(endpoint, peer, 2, &[0; 100], plain).unwrap();
            room = buffer_back(&mut b, &mut a);
            b.receive(Match::tag(1), room);
            (room, out) = (buffer_back(&mut b, &mut a), buffer_back(&mut a, &mut b));
            a.domain.write(endpoint, peer, (&remote, 0), out.with_len(len), plain).unwrap();
            out = buffer_back(&mut a, &mut b);
            a.domain.read(endpoint, peer, (&remote, 0), out.with_len(len), plain).unwrap();
            out = buffer_back(&mut a, &mut b);
            let add = Atomic::fetch(AtomicOp::Sum, &[1_u64; 8]);
            a.domain.atomic(endpoint, peer, (&remote, 0), add, out, plain).unwrap();
            buffers = [buffer_back(&mut a, &mut b), room];
        }
    };
    (0..20).for_each(|_| use_everything());
    let (rounds, mapped) = (run.scale(30, 2000), Footprint::own().address_space);
    let before = ALLOCATIONS.load(Relaxed);
    (0..rounds).for_each(|_| use_everything());
    assert_eq!(ALLOCATIONS.load(Relaxed) - before, 0, "allocations");
    let newly_mapped = Footprint::own().address_space.saturating_sub(mapped);
    assert!(before > 0, "the allocator counts nothing");
    b.domain.close_endpoint(b.own.endpoint).unwrap();
    a.domain.close_endpoint(endpoint).unwrap();
    format!("0 allocations and {newly_mapped} bytes mapped in {} operations", rounds * 28)
}

pub(crate) fn an_idle_wait_uses_no_cpu(run: Run) -> String {
    let (mut station, peer, _server) = with_server(run, &[]);
    station.receive(Match::any_tag().from(peer), Buffer::empty());
    let (time, before) = (Duration::from_millis(run.scale(400, 5000)), system::cpu_time());
    assert_eq!(station.wait(time).err(), Some(Error::TimedOut));
    let used = system::cpu_time() - before;
    assert!(used < time / 20, "{used:?} of {time:?}");
    format!("{used:.1?} of CPU in {time:?}")
}

pub(crate) fn signals_neither_end_nor_spoil_a_wait(run: Run) -> String {
    let (server, address) = Child::echo(run.transport, &[]);
    system::interrupt_every(Duration::from_micros(300));
    let mut station = Station::new(run.transport);
    let peer = station.insert(&address);
    for round in 0..run.scale(40, 4000) {
        station.round_trip(peer, [8, LONGEST][round % 2]).unwrap();
    }
    let (start, time) = (Instant::now(), Duration::from_millis(100));
    assert_eq!(station.wait(time).err(), Some(Error::TimedOut));
    assert!(start.elapsed() >= time && INTERRUPTS.load(Relaxed) > 0);
    drop(station);
    server.finish();
    format!("{} signals", INTERRUPTS.load(Relaxed))
}

/// Nothing that a forked child posts to a peer may seem to have gone.
fn expect_refusals(station: &mut Station, peer: Peer) {
    let (domain, endpoint, plain) = (&mut station.domain, station.own.endpoint, Options::new());
    let region = domain.register(vec![0; 8], RegionOptions::new(Access::all())).unwrap();
    let remote = domain.describe(region, endpoint).unwrap();
    let (place, add) = ((&remote, 0), Atomic::fetch(AtomicOp::Sum, &[1_u64]));
    let with_buffers = [
        domain.send(endpoint, peer, 1, "child", plain),
        domain.write(endpoint, peer, place, "child", plain),
        domain.read(endpoint, peer, place, vec![0; 8], plain),
        domain.atomic(endpoint, peer, place, add, vec![0; 8], plain),
        domain.scatter(endpoint, &[Scatter::new(0..5, peer, place)], "child", plain),
    ];
    let injects = [
        domain.inject(endpoint, peer, 1, b"child", plain),
        domain.inject_now(endpoint, peer, 1, b"child", plain),
        domain.inject_write(endpoint, peer, place, b"child", plain),
    ];
    for posted in with_buffers.map(|it| Ok(it.map(drop)?)).into_iter().chain(injects) {
        assert!(matches!(posted, Err(Error::Invalid(why)) if why.contains("fork")), "{posted:?}");
    }
}

pub(crate) fn a_forked_child_cannot_harm_or_close_its_parents_endpoint(run: Run) -> String {
    let (station, peer, _server) = with_server(run, &[]);
    let (address, forks) = (station.domain.address_of(peer).unwrap(), run.scale(6, 300));
    let mut station = Some(station);
    for round in 0..forks {
        station.as_mut().unwrap().ask(peer, LONGEST).unwrap();
        let ended_well = system::in_fork(|| {
            let mut inherited = station.take().unwrap();
            if round % 2 == 0 {
                expect_refusals(&mut inherited, peer);
                // Whatever these come to, the parent and its peer must not notice.
                let _ = inherited.wait(Duration::from_millis(2));
                let _ = inherited.domain.close(inherited.own.endpoint, Duration::from_millis(2));
            }
            drop(inherited);
            let mut own = Station::new(run.transport);
            let server = own.insert(&address);
            own.round_trip(server, 8).unwrap();
        });
        assert!(ended_well, "the child of round {round}");
        let parent = station.as_mut().unwrap();
        parent.settle_all().and_then(|()| parent.round_trip(peer, 8)).unwrap();
        assert_eq!(parent.domain.has_event(parent.own.events), Ok(false));
        assert_eq!(parent.domain.peek(parent.own.endpoint, Match::any_tag()), Ok(None));
    }
    format!("{forks} forks with a long message in flight")
}

pub(crate) fn messages_arrive_where_cross_process_copy_is_forbidden(run: Run) -> String {
    let (mut station, peer, _server) = with_server(run, &["confined"]);
    station.round_trip(peer, 64).and_then(|()| station.round_trip(peer, LONGEST)).unwrap();
    format!("64 and {LONGEST} bytes, both ways")
}

/// The host's setting is left alone, so this works out the most that `always` could commit.
pub(crate) fn huge_pages_for_all_would_leave_an_endpoint_under_3_mb(run: Run) -> String {
    let measure = || Footprint::own().resident + system::open_to_huge_pages();
    let before = measure();
    let (_station, _, _server) = with_server(run, &[]);
    let grown = measure() - before;
    assert!(grown < 3_000_000, "{grown} bytes");
    format!("at most {:.1} MiB", grown as f64 / MIB as f64)
}
