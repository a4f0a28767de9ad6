//! Endpoints in one thread. What needs real processes is tested through the public interface.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cambric_core::storage::record_ring::Lines;
use cambric_hal::{Incarnation, Incident, Path, PeerFault, Token, Verdict};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::*;
use crate::memory::Shared;

/// Accepted peers get slots from here on.
const FIRST_ACCEPTED: u32 = 1000;
const DIALLED: PeerSlot = PeerSlot(0);
const ACCEPTED: PeerSlot = PeerSlot(FIRST_ACCEPTED);

#[derive(Default)]
struct Log {
    accepted: u32,
    full: bool,
    packets: Vec<(PeerSlot, Vec<u8>)>,
    down: Vec<(PeerSlot, Error)>,
    strangers: u32,
}

impl Sink for Log {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        self.accepted += u32::from(!self.full);
        (!self.full).then(|| PeerSlot(FIRST_ACCEPTED + self.accepted - 1))
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        assert!(self.down.iter().all(|&(slot, _)| slot != from));
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        self.packets.push((from, bytes));
        Verdict::Taken
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        unreachable!()
    }

    fn place(
        &mut self,
        _: PeerSlot,
        _: &[u8],
        _: usize,
        _: usize,
        _: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        unreachable!()
    }

    fn immediate(&mut self, _: PeerSlot, _: u32, _: usize) -> Verdict {
        unreachable!()
    }

    fn done(&mut self, _: Token, _: Result<(), Error>) {
        unreachable!()
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.down.push((peer, cause));
    }

    fn count(&mut self, incident: Incident) {
        self.strangers += u32::from(incident == Incident::Stranger);
    }
}

struct End {
    shm: Shm,
    log: Log,
    now: Instant,
}

fn config() -> ShmConfig {
    ShmConfig::new(Incarnation::from_seed(1))
}

impl End {
    fn with(config: ShmConfig) -> Self {
        Self { shm: Shm::new(config).unwrap(), log: Log::default(), now: Instant::ZERO }
    }

    fn new() -> Self {
        Self::with(config())
    }

    fn poll(&mut self) {
        self.now += Duration::from_millis(4);
        self.shm.poll(self.now, 64, &mut self.log);
    }

    fn dial(&mut self, slot: PeerSlot, other: &Self) {
        self.shm.open(slot, &other.shm.address()).unwrap();
    }

    fn send(&mut self, slot: PeerSlot, bytes: &[u8]) -> bool {
        let (header, payload) = bytes.split_at(bytes.len().min(20));
        self.shm.send(slot, header, payload.into(), false).is_ok()
    }

    /// Polls until it may sleep for good.
    fn doze(&mut self) {
        for _ in 0..100 {
            self.poll();
            if self.shm.prepare_wait() == Wait::FOREVER {
                return assert!(!self.is_signalled());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        panic!("it never fell asleep");
    }

    fn is_signalled(&self) -> bool {
        // SAFETY: the device keeps its descriptor open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.shm.wait_descriptor().unwrap()) };
        let descriptors = &mut [PollFd::new(&descriptor, PollFlags::IN)];
        rustix::event::poll(descriptors, Some(&Timespec::default())).unwrap() == 1
    }

    fn received(&mut self) -> Vec<Vec<u8>> {
        self.log.packets.drain(..).map(|(_, bytes)| bytes).collect()
    }
}

fn settle(a: &mut End, b: &mut End) {
    for _ in 0..4 {
        b.poll();
        a.poll();
    }
}

fn pair() -> (End, End) {
    let (mut a, mut b) = (End::new(), End::new());
    a.dial(DIALLED, &b);
    settle(&mut a, &mut b);
    (a, b)
}

#[test]
fn packets_of_every_size_arrive_whole_and_in_order() {
    let (mut rng, (mut a, mut b)) = (fastrand::Rng::with_seed(1), pair());
    let noise: Vec<u8> = (0..MAX_PACKET + LONG_PACKET).map(|_| rng.u8(..)).collect();
    let (mut sent, mut refusals) = (Vec::new(), 0);
    for _ in 0..5000 {
        let longest = rng.choice([60, 700, MAX_PACKET, LONG_PACKET]).unwrap();
        let bytes = &noise[rng.usize(..MAX_PACKET)..][..rng.usize(..=longest + 9).min(longest)];
        while !a.send(DIALLED, bytes) {
            refusals += 1;
            b.poll();
        }
        sent.push(bytes);
    }
    (0..100).for_each(|_| b.poll());
    assert!(refusals > 0 && b.received() == sent);
}

#[test]
fn a_window_of_packets_that_would_fill_the_ring_does_not_wait_for_its_reader() {
    let (mut a, mut b) = pair();
    let window = Vec::from_iter((0..128).map(|at| vec![at; 1000]));
    assert!(window.iter().all(|packet| a.send(DIALLED, packet)));
    settle(&mut a, &mut b);
    assert_eq!(b.received(), window);
}

#[test]
fn dials_that_cross_make_one_link_and_lose_nothing() {
    for seed in 0..64 {
        let (mut rng, mut ends) = (fastrand::Rng::with_seed(seed), [End::new(), End::new()]);
        for (me, other) in [(0, 1), (1, 0)] {
            let address = ends[other].shm.address();
            ends[me].shm.open(DIALLED, &address).unwrap();
        }
        for number in 0..8 {
            assert!(ends.iter_mut().all(|end| end.send(DIALLED, &[number])));
            ends[rng.usize(..2)].poll();
        }
        let [a, b] = &mut ends;
        settle(a, b);
        for end in ends {
            assert_eq!(end.log.packets, Vec::from_iter((0..8).map(|n| (DIALLED, vec![n]))));
            assert_eq!((end.log.accepted, end.shm.connections.iter().count()), (0, 1));
        }
    }
}

#[test]
fn any_order_of_dials_and_closes_delivers_at_most_once_and_leaves_nothing() {
    for seed in 0..200 {
        let (mut rng, mut ends) = (fastrand::Rng::with_seed(seed), [End::new(), End::new()]);
        let mut heard = Vec::new();
        for number in 0..40 {
            let (me, slot) = (rng.usize(..2), PeerSlot(rng.u32(..2)));
            let address = ends[1 - me].shm.address();
            let end = &mut ends[me];
            match rng.u8(..5) {
                0 => end.shm.open(slot, &address).unwrap(),
                1 => end.shm.close(slot),
                2 => _ = end.send(slot, &[number; 600]),
                _ => end.poll(),
            }
            let faults = end.log.down.drain(..);
            assert!(
                { faults }.all(|(_, cause)| cause != PeerFault::Misbehaved.into()),
                "seed {seed}"
            );
            heard.extend(
                end.received().into_iter().inspect(|bytes| assert_eq!(*bytes, [bytes[0]; 600])),
            );
        }
        assert!((1..heard.len()).all(|i| !heard[..i].contains(&heard[i])), "seed {seed}");
        let [a, b] = &mut ends;
        (0..2).for_each(|slot| {
            [&mut a.shm, &mut b.shm].into_iter().for_each(|shm| shm.close(PeerSlot(slot)))
        });
        (0..3).for_each(|_| settle(a, b));
        assert!(ends.iter().all(|end| end.shm.connections.iter().count() == 0), "seed {seed}");
    }
}

#[test]
fn packets_outlive_their_sender_even_before_it_is_answered() {
    let (mut a, mut b) = (End::new(), End::new());
    a.dial(DIALLED, &b);
    let sent: Vec<_> = (0..200).map(|n| vec![n; if n % 10 == 0 { 9000 } else { 9 }]).collect();
    assert!(sent.iter().all(|bytes| a.send(DIALLED, bytes)) && a.shm.is_settled(DIALLED));
    drop(a);
    b.doze();
    assert_eq!((b.received(), b.log.down), (sent, vec![(ACCEPTED, PeerFault::Closed.into())]));
}

#[test]
fn a_closed_slot_can_be_reused_while_its_packets_wait_to_be_read() {
    let ((mut a, mut b), mut c) = (pair(), End::new());
    assert!(a.send(DIALLED, &[1; 5000]));
    a.shm.close(DIALLED);
    a.dial(DIALLED, &c);
    while a.send(DIALLED, &[2; 5000]) {}
    settle(&mut a, &mut c);
    settle(&mut a, &mut b);
    assert_eq!(b.received(), [[1; 5000]]);
    assert!(c.received().iter().all(|bytes| *bytes == [2; 5000]));
    assert_eq!((a.shm.connections.iter().count(), a.log.down), (1, vec![]));
}

#[test]
fn an_endpoint_can_dial_itself() {
    let mut end = End::new();
    end.shm.open(DIALLED, &end.shm.address()).unwrap();
    assert!(end.send(DIALLED, b"me"));
    end.doze();
    assert_eq!(end.log.packets, [(ACCEPTED, b"me".to_vec())]);
}

#[test]
fn what_cannot_be_dialled_fails_at_once() {
    let (mut end, gone) = (End::new(), End::new().shm.address());
    let elsewhere = End::with(ShmConfig { host: Some(7), ..config() });
    for address in [gone, elsewhere.shm.address(), Address::new(Path::Node(1))] {
        assert_eq!(end.shm.open(DIALLED, &address), Err(PeerFault::Unreachable.into()));
    }
    let past_the_end = end.shm.open(PeerSlot(16_384), &end.shm.address());
    assert!(matches!(past_the_end, Err(Error::Invalid(_))));
    assert_eq!(end.shm.connections.iter().count(), 0);
}

#[test]
fn a_name_has_one_owner_at_a_time() {
    let name = format!("one-owner-{}", std::process::id());
    let named = || Shm::new(ShmConfig { name: Some(name.clone()), ..config() });
    let owner = named().unwrap();
    assert_eq!(named().unwrap_err(), Error::InUse("shared-memory name"));
    assert_eq!(End::new().shm.open(DIALLED, &Address::new(Path::shm_named(&name))), Ok(()));
    drop(owner);
    assert!(named().is_ok());
}

#[test]
fn a_refused_dialler_is_told_why() {
    for (key, fault, strangers) in [(1, PeerFault::WrongKey, 1), (0, PeerFault::Full, 0)] {
        let (mut a, mut b) = (End::with(ShmConfig { key: [key; 16], ..config() }), End::new());
        b.log.full = true;
        a.dial(DIALLED, &b);
        assert!(a.send(DIALLED, b"hello"));
        settle(&mut a, &mut b);
        assert_eq!(a.log.down, [(DIALLED, fault.into())]);
        assert_eq!((b.log.packets.len(), b.log.strangers), (0, strangers));
    }
}

#[test]
fn a_sleeper_is_woken_by_a_packet_by_room_and_by_a_hang_up_only() {
    let (mut a, mut b) = pair();
    for size in [8, 500, MAX_PACKET, LONG_PACKET] {
        b.doze();
        assert!(a.send(DIALLED, &vec![0; size]) && b.is_signalled());
        a.doze();
        b.doze();
        assert!(!a.is_signalled(), "it had not asked for room");
        while a.send(DIALLED, &vec![0; size]) {}
        a.doze();
        b.poll();
        assert!(a.is_signalled());
        a.poll();
        assert_eq!(a.shm.prepare_wait(), Wait::Ready);
    }
    b.doze();
    drop(a);
    assert!(b.is_signalled());
}

#[test]
fn a_dialler_that_never_polls_still_wakes_its_peer() {
    let (mut a, mut b) = (End::new(), End::new());
    a.dial(DIALLED, &b);
    b.doze();
    assert!(a.send(DIALLED, b"late") && b.is_signalled());
}

#[test]
fn idle_peers_are_not_polled_and_busy_ones_take_turns() {
    let (mut hub, mut peers) = (End::new(), [(); 70].map(|()| End::new()));
    peers.iter_mut().for_each(|peer| peer.dial(DIALLED, &hub));
    hub.doze();
    assert_eq!((hub.log.accepted, hub.shm.watched.len()), (70, 0));
    for peer in [3, 69] {
        while peers[peer].send(DIALLED, &[peer as u8]) {}
    }
    (0..2).for_each(|_| hub.poll());
    let received = hub.received();
    assert_eq!(hub.shm.watched.len(), 2);
    assert_eq!([3, 69].map(|n| received.iter().filter(|bytes| bytes[0] == n).count()), [64, 64]);
}

#[test]
fn stopped_peers_that_hold_the_whole_pool_starve_nobody() {
    let ((mut a, mut b), stopped) = (pair(), [(); 20].map(|()| End::new()));
    for (slot, peer) in (1..).map(PeerSlot).zip(&stopped) {
        a.dial(slot, peer);
        while a.send(slot, &[0; MAX_PACKET]) {}
    }
    assert!(a.shm.chunks.is_exhausted());
    let mut late = End::new();
    a.dial(PeerSlot(21), &late);
    for (slot, peer, longest) in
        [(DIALLED, &mut b, LONG_PACKET), (PeerSlot(21), &mut late, MAX_PACKET)]
    {
        assert_eq!(a.shm.route(slot).max_packet, longest);
        for number in 0..20 {
            assert!(a.send(slot, &vec![number; longest]));
            settle(&mut a, peer);
            assert_eq!(peer.received(), [vec![number; longest]]);
        }
    }
    drop(stopped);
    a.doze();
    assert!(!a.shm.chunks.is_exhausted());
}

#[test]
fn many_peers_halve_the_pool_once_its_packets_are_read() {
    let (mut a, mut b) = pair();
    let pool_bytes = |end: &End| {
        let used = rustix::fs::fstat(end.shm.segment.file()).unwrap().st_blocks as usize * 512;
        used - end.shm.segment.mailboxes_in_use() as usize * rustix::param::page_size()
    };
    let stream = |a: &mut End, b: &mut End, count: u32| {
        for number in (0..count).map(|number| number as u8) {
            assert!(a.send(DIALLED, &[number; MAX_PACKET]));
            b.poll();
            assert_eq!(b.received(), [[number; MAX_PACKET]]);
        }
    };
    stream(&mut a, &mut b, 200);
    assert!(a.send(DIALLED, &[7; MAX_PACKET]) && pool_bytes(&a) > 1900 << 10);

    let other = End::new();
    (1..=send::WIDE_POOL_PEERS).for_each(|slot| a.dial(PeerSlot(slot), &other));
    a.poll();
    b.poll();
    assert_eq!(b.received(), [[7; MAX_PACKET]]);
    a.poll();
    stream(&mut a, &mut b, 200);
    assert!(pool_bytes(&a) < 1200 << 10, "{} bytes", pool_bytes(&a));
}

#[test]
fn a_peer_that_scribbles_on_its_memory_harms_only_its_own_link() {
    let mut caught = 0;
    for seed in 0..100 {
        let (mut rng, (mut a, mut b), mut c) = (fastrand::Rng::with_seed(seed), pair(), End::new());
        c.dial(DIALLED, &b);
        settle(&mut c, &mut b);
        let channel = a.shm.channels.get_mut(0).unwrap();
        for offset in (0..layout::RING as u32).step_by(32) {
            let stamp = channel.outbox.post.stamp(offset);
            stamp.store(
                layout::RING as u32
                    + offset
                    + [rng.u32(..64), rng.u32(..1 << 15), (1 << 15) - 1][rng.usize(..3)],
                Ordering::Relaxed,
            );
            let pointer = rng.u64(..) & rng.u64(..) & 0xffff_003f_ffff;
            channel.outbox.body(offset, 8).copy_from(pointer.to_le_bytes().as_slice().into());
        }
        channel.outbox.post.control().consumed.0.store(rng.u32(..), Ordering::Relaxed);
        channel.outbox.post.control().request.0.store(rng.u32(..), Ordering::Relaxed);
        let (bell, _) = channel.inbox.bell().unwrap();
        bell.words[..64].iter().for_each(|word| word.store(rng.u32(..), Ordering::Relaxed));
        bell.summary.store(rng.u32(..), Ordering::Relaxed);
        while b.send(ACCEPTED, &[0; 4000]) {}
        b.shm.probe(ACCEPTED);
        assert!(c.send(DIALLED, b"honest"));
        settle(&mut c, &mut b);
        assert!(b.log.packets.contains(&(PeerSlot(FIRST_ACCEPTED + 1), b"honest".to_vec())));
        assert!(b.log.down.iter().all(|&down| down == (ACCEPTED, PeerFault::Misbehaved.into())));
        caught += b.log.down.len();
    }
    assert!(caught > 20);
}

#[test]
fn a_packet_whose_ring_was_wiped_from_the_bell_is_found_by_a_probe() {
    let (mut a, mut b) = pair();
    b.doze();
    assert!(a.send(DIALLED, b"lost"));
    b.shm.segment.bell().take(u32::MAX, drop);
    b.shm.probe(ACCEPTED);
    b.poll();
    assert_eq!(b.received(), [b"lost"]);
}

#[test]
fn a_shared_region_is_mapped_on_demand_until_it_is_revoked() {
    let ((mut a, mut b), shared, mut heap) = (pair(), Shared::new(9000).unwrap(), [0u8; 8]);
    // SAFETY: the offset is inside the allocation, which outlives every use of it here.
    let start = unsafe { shared.start().add(5000) };
    // SAFETY: as above, and the heap's registration fails.
    let register = |end: &mut End, start, len, access| unsafe {
        end.shm.register(Memory::new(start, len, true, access)).map(|r| r.remote_key)
    };
    for (start, len) in [(std::ptr::NonNull::from(&mut heap).cast(), 8), (start, 4001)] {
        assert!(matches!(register(&mut b, start, len, Access::READ), Err(Error::Unsupported(_))));
    }
    for round in 1..3 {
        let key = register(&mut b, start, 100, Access::WRITE).unwrap();
        assert!(register(&mut b, start, 1, Access::READ).is_err());
        assert!(a.shm.mapped(DIALLED, key, Access::WRITE).is_none());
        settle(&mut a, &mut b);
        assert!(a.shm.mapped(DIALLED, key, Access::READ).is_none());
        assert!(a.shm.mapped(DIALLED, key ^ 1 << 50, Access::WRITE).is_none());
        let mut view = a.shm.mapped(DIALLED, key, Access::WRITE).unwrap();
        assert_eq!(view.copy_from([round; 200].as_slice().into()), 100);
        b.shm.deregister(key);
        view.copy_from([9].as_slice().into());
        // SAFETY: the bytes are inside the allocation.
        let bytes = [0, 99, 100].map(|at| unsafe { start.add(at).read() });
        assert_eq!(bytes, [round, round, 0]);
        assert!(a.shm.mapped(DIALLED, key, Access::WRITE).is_none());
    }
}
