//! What the Linux domain adds to the engine: waits, statistics for other threads, mapped regions.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread;
use std::time::{Duration, Instant};

use cambric::memory::Shared;
use cambric::{
    Access, AccessFault, Address, Atomic, AtomicOp, Buffer, Config, Domain, Error, Event, Limits,
    Match, Node, Options, RegionOptions, Transport,
};
use cambric_hal::Path;
use cambric_tests::{LIMITS, Rig, assert_pattern, pattern};

use crate::shared_memory;

const PATIENCE: Duration = Duration::from_secs(60);

fn open() -> (Domain, cambric::ReadyEndpoint) {
    let mut domain = Domain::with_limits(&LIMITS).unwrap();
    let own = domain.open(&Config::new(Transport::Shm)).unwrap();
    (domain, own)
}

#[test]
fn every_kind_of_wait_times_out_and_can_be_woken() {
    let (mut domain, own) = open();
    let (counter, interrupter) = (domain.open_counter().unwrap(), domain.interrupter().unwrap());
    type Wait<'a> = &'a dyn Fn(&mut Domain, Duration) -> Option<Error>;
    let waits: [Wait<'_>; 3] = [
        &|domain, time| domain.wait_completion(own.completions, time).err(),
        &|domain, time| domain.wait_event(own.events, time).err(),
        &|domain, time| domain.wait_count(counter, 1, time).err(),
    ];
    for wait in waits {
        let (start, short) = (Instant::now(), Duration::from_millis(5));
        assert_eq!(wait(&mut domain, short), Some(Error::TimedOut));
        assert!(start.elapsed() >= short);
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(short), interrupter.interrupt()));
            assert_eq!(wait(&mut domain, PATIENCE), Some(Error::Cancelled));
        });
    }
    domain.post_event(own.events, 7, &[]).unwrap();
    assert!(matches!(domain.wait_event(own.events, PATIENCE), Ok(Event::User { code: 7, .. })));
}

#[test]
fn a_peers_write_wakes_a_wait_on_its_regions_counter() {
    let ((mut a, own), (mut b, target)) = (open(), open());
    let region = b.register(vec![0; 8], RegionOptions::new(Access::WRITE)).unwrap();
    let counter = b.open_counter().unwrap();
    b.count_writes(region, counter).unwrap();
    let remote = b.describe(region, target.endpoint).unwrap();
    let peer = a.insert(own.addresses, &b.address(target.endpoint).unwrap()).unwrap();
    let waiter = thread::spawn(move || {
        assert_eq!(b.wait_count(counter, 1, PATIENCE).map(|count| count.successes), Ok(1));
        b.revoke(region).unwrap()
    });
    a.write(own.endpoint, peer, (&remote, 0), b"8 bytes!", Options::new()).unwrap();
    assert_eq!(a.wait_completion(own.completions, PATIENCE).unwrap().result, Ok(()));
    drop(a);
    assert_eq!(*waiter.join().unwrap(), *b"8 bytes!");
}

#[test]
fn another_thread_reads_statistics_while_the_poller_runs() {
    let (mut domain, own) = open();
    let address = domain.address(own.endpoint).unwrap();
    let myself = domain.insert(own.addresses, &address).unwrap();
    let (stats, start) = (domain.stats_reader(own.endpoint).unwrap(), Instant::now());
    let reader = thread::spawn(move || {
        for _ in 0..3 {
            let before = stats.read().bytes_received;
            while stats.read().bytes_received <= before {
                thread::sleep(Duration::from_millis(1));
            }
        }
    });
    while !reader.is_finished() {
        domain.receive(own.endpoint, Match::tag(1), vec![0; 8], Options::new()).unwrap();
        domain.inject(own.endpoint, myself, 1, &[0; 8], Options::new()).unwrap();
        domain.wait_completion(own.completions, PATIENCE).unwrap();
        assert!(start.elapsed() < PATIENCE, "the figures never moved");
    }
    reader.join().unwrap();
}

#[test]
fn a_mapped_region_is_reached_without_its_owner_until_it_is_revoked() {
    const LEN: usize = 100_000;
    let rig = Rig::new(shared_memory());
    let ([a, b], plain) = (rig.nodes(), Options::new());
    let shared = Shared::new(LEN + 8).unwrap().into();
    let (region, remote) = b.expose_with(shared, RegionOptions::new(Access::all()));
    let write = |at, bytes: Vec<u8>| a.outcome(a.write(&b, (&remote, at), bytes.into(), plain));
    rig.until_true("the mapping", || {
        let before = a.stats().packets_sent;
        write(0, vec![0; 8]).is_ok() && a.stats().packets_sent == before
    });

    b.pause(true);
    write(8, pattern(1, LEN)).unwrap();
    let read = a.outcome(a.read(&b, (&remote, 8), vec![0; LEN].into(), plain));
    assert_pattern(read.unwrap().bytes(), 1, LEN);
    let add = || a.atomic(&b, (&remote, 0), Atomic::fetch(AtomicOp::Sum, &[5_u64]), 8, plain);
    let fetched = [(); 2].map(|()| Buffer::into_vec(a.outcome(add()).unwrap().buffer));
    assert_eq!(fetched, [0_u64, 5].map(u64::to_ne_bytes));

    b.pause(false);
    assert_eq!(write(9, pattern(2, LEN)).err(), Some(AccessFault::Range.into()));
    let returned = b.domain().revoke(region).unwrap();
    assert_eq!(write(8, pattern(2, LEN)).err(), Some(AccessFault::Key.into()));
    assert_pattern(&returned.into_vec()[8..], 1, LEN);
}

#[test]
fn a_domain_opens_and_closes_endpoints_without_end() {
    let mut domain = Domain::new().unwrap();
    let kept = domain.open(&Config::new(Transport::Shm)).unwrap();
    let (address, mut previous) = (domain.address(kept.endpoint).unwrap(), None);
    for _ in 0..Limits::DEFAULT.queues + 100 {
        let own = domain.open(&Config::new(Transport::Shm)).unwrap();
        // A completion and an address are left behind each time.
        domain.insert(own.addresses, &address).unwrap();
        domain.receive(own.endpoint, Match::any_tag(), vec![0; 8], Options::new()).unwrap();
        domain.close(own.endpoint, PATIENCE).unwrap();
        if let Some(queue) = previous.replace(own.completions) {
            assert_eq!(domain.has_completion(queue), Ok(true), "it was taken back too soon");
        }
    }
    assert_eq!(domain.has_completion(kept.completions), Ok(false));
    assert!(domain.stats(kept.endpoint).unwrap().receives.in_use < Limits::DEFAULT.endpoints);
}

#[test]
fn a_peer_that_speaks_first_matches_under_its_name_and_its_port() {
    let place = format!("shm:suite-{}", std::process::id());
    let mut config = Config::loopback(Transport::Auto).at(&place).unwrap();
    config.admit_anyone = true;
    let [a, b] = [Config::loopback(Transport::Auto), config].map(|it| Node::open(&it).unwrap());
    b.progress_in_thread().unwrap();
    a.progress_in_thread().unwrap();
    let port = b.address().paths().find(|path| matches!(path, Path::Ip(_))).unwrap();
    for name in [place.parse().unwrap(), Address::new(port), b.address()] {
        b.send_blocking(b.peer(&a.address()).unwrap(), 1, b"early", PATIENCE).unwrap();
        let from = Match::tag(1).from(a.peer(&name).unwrap());
        assert_eq!(a.block_on(a.receive(from), PATIENCE).unwrap().bytes, b"early", "{name}");
    }
}

#[test]
fn bytes_that_were_read_into_no_slice_are_never_passed_off_as_none() {
    let rig = Rig::new(shared_memory());
    let [a, b] = rig.nodes();
    let (_, remote) = b.expose(pattern(1, 16));
    let list = vec![Buffer::from(vec![0_u8; 8]), vec![0_u8; 8].into()];
    let words: Arc<[AtomicU64]> = Arc::new([0, 0].map(AtomicU64::new));
    for buffer in [Buffer::from(list), words.into(), Shared::new(16).unwrap().into()] {
        let done = a.outcome(a.read(&b, (&remote, 0), buffer, Options::new())).unwrap();
        let mut copy = [0; 16];
        assert_eq!(done.buffer.copy_to(0, &mut copy), 16);
        assert_pattern(&copy, 1, 16);
        assert!(catch_unwind(AssertUnwindSafe(|| done.buffer.to_vec())).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| done.bytes().to_vec())).is_err());
        assert_pattern(&done.buffer.into_vec(), 1, 16);
    }
}

#[test]
fn a_name_that_is_still_dialled_for_nothing_does_not_hold_up_a_close() {
    let (mut domain, own) = open();
    let name = format!("shm:nobody-{}", std::process::id()).parse().unwrap();
    let peer = domain.insert(own.addresses, &name).unwrap();
    assert_eq!(domain.reach(own.endpoint, peer), Ok(None));
    domain.poll();
    assert_eq!(domain.close(own.endpoint, Duration::from_secs(5)), Ok(()));
}

#[test]
fn a_deadline_passes_for_a_caller_whose_rare_polls_each_find_a_packet() {
    let (mut domain, own) = open();
    let (mut sender, theirs) = open();
    let peer = sender.insert(theirs.addresses, &domain.address(own.endpoint).unwrap()).unwrap();
    while sender.inject_now(theirs.endpoint, peer, 1, &[], Options::new()).is_err() {
        sender.poll();
        domain.poll();
    }
    let options = Options::new().deadline(domain.now() + Duration::from_millis(30));
    domain.receive(own.endpoint, Match::tag(2), Buffer::empty(), options).unwrap();
    for _ in 0..8 {
        sender.inject(theirs.endpoint, peer, 1, &[], Options::new()).unwrap();
        sender.poll();
        domain.poll();
        thread::sleep(Duration::from_millis(20));
    }
    let done = domain.next_completion(own.completions).unwrap();
    assert_eq!(done.map(|it| it.result), Some(Err(Error::TimedOut)));
}
