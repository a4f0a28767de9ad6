//! The reliable devices keep the promises of the `Device` trait.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Duration;

use cambric_hal::{
    Access, AccessFault, Address, Device, Direction, Error, Full, Incident, Instant, Lent, Memory,
    Path, PeerFault, PeerSlot, Policy, Rdma, Registration, Sink, Token, Transfer, Verdict, View,
    ViewMut, Wait,
};
use cambric_hal_sim::{Charge, Conditions, Network, Price, Profile, Reliable};

const SLOT: PeerSlot = PeerSlot(3);

#[derive(Default)]
struct Heard {
    refuses: bool,
    packets: Vec<Vec<u8>>,
    unidentified: usize,
    placed: Vec<u8>,
    immediates: Vec<(u32, usize)>,
    done: Vec<Result<(), Error>>,
    down: Vec<Error>,
    not_ready: usize,
}

impl Sink for Heard {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        (!self.refuses).then_some(SLOT)
    }
    fn packet(&mut self, _: PeerSlot, packet: View<'_>) -> Verdict {
        if self.refuses {
            return Verdict::Later;
        }
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        self.packets.push(bytes);
        Verdict::Taken
    }
    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        self.unidentified += 1;
        self.packet(SLOT, packet)
    }
    fn place(
        &mut self,
        _: PeerSlot,
        _: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        self.placed.resize(self.placed.len().max(offset + len), 0);
        fill((&mut self.placed[offset..offset + len.min(7)]).into());
    }
    fn immediate(&mut self, _: PeerSlot, data: u32, len: usize) -> Verdict {
        self.immediates.push((data, len));
        Verdict::Taken
    }
    fn done(&mut self, _: Token, result: Result<(), Error>) {
        self.done.push(result);
    }
    fn down(&mut self, _: PeerSlot, cause: Error) {
        self.down.push(cause);
    }
    fn count(&mut self, incident: Incident) {
        self.not_ready += usize::from(incident == Incident::NotReady);
    }
}

struct Node(Reliable, Heard);

impl Node {
    fn send(&mut self, byte: u8) -> Result<(), Full> {
        self.0.send(SLOT, &[byte], View::EMPTY, false)
    }

    fn register(&mut self, bytes: NonNull<[u8]>, remote: Access) -> Result<Registration, Error> {
        // SAFETY: every caller's bytes come from `leak`.
        unsafe { self.0.register(Memory::new(bytes.cast(), bytes.len(), true, remote)) }
    }

    fn transfer(&mut self, direction: Direction, local: NonNull<[u8]>, remote: Registration) {
        let local_key = self.register(local, Access::empty()).unwrap().local_key;
        let Registration { remote_address, remote_key, .. } = remote;
        let (start, len) = (local.cast(), local.len());
        let transfer =
            Transfer::new(direction, (start, len, local_key), (remote_key, remote_address));
        // SAFETY: every caller's bytes come from `leak`.
        unsafe { self.0.transfer(SLOT, transfer, Token(0)) }.unwrap();
    }
}

fn leak(byte: u8, len: usize) -> NonNull<[u8]> {
    NonNull::from(vec![byte; len].leak())
}

fn bytes<'a>(mut memory: NonNull<[u8]>) -> &'a mut [u8] {
    // SAFETY: it comes from `leak`, and the network stands still while the slice is used.
    unsafe { memory.as_mut() }
}

/// Node 1 with a slot open to node 2.
fn pair(profile: Profile) -> (Network, Node, Node) {
    let network = Network::new(1);
    let [mut a, b] = [1, 2].map(|node| Node(network.reliable(node, profile), Heard::default()));
    a.0.open(SLOT, &b.0.address()).unwrap();
    (network, a, b)
}

fn run(network: &Network, millis: u64, nodes: &mut [&mut Node]) {
    for _ in 0..20 {
        network.advance(Duration::from_micros(millis * 50));
        nodes.iter_mut().for_each(|Node(device, heard)| device.poll(network.now(), 99, heard));
    }
}

#[test]
fn every_packet_arrives_once_and_in_order_only_where_that_is_promised() {
    for profile in [Profile::ORDERED, Profile::EFA] {
        let (network, mut a, mut b) = pair(Profile { send_depth: 8, ..profile });
        network.set_conditions(Conditions::ROUGH);
        for byte in 0..200 {
            while a.send(byte).is_err() {
                run(&network, 1, &mut [&mut a, &mut b]);
            }
        }
        assert!(!a.0.is_settled(SLOT));
        run(&network, 10, &mut [&mut a, &mut b]);
        assert!(a.0.is_settled(SLOT));
        assert_eq!(b.1.packets.is_sorted(), profile.connections);
        assert_eq!(b.1.unidentified, if profile.connections { 0 } else { 200 });
        b.1.packets.sort();
        assert_eq!(b.1.packets.concat(), Vec::from_iter(0..200));
    }
}

#[test]
fn a_batch_waits_for_a_flush_and_a_full_queue_signals_when_it_has_room() {
    let (network, mut a, mut b) = pair(Profile { send_depth: 1, ..Profile::ORDERED });
    a.0.send(SLOT, &[1], View::EMPTY, true).unwrap();
    run(&network, 1, &mut [&mut b]);
    assert!(b.1.packets.is_empty());
    assert_eq!((a.send(2), a.0.prepare_wait()), (Err(Full), Wait::FOREVER));
    run(&network, 1, &mut [&mut b]);
    assert!(network.is_signalled(1));
    assert_eq!((b.1.packets.len(), a.send(2)), (1, Ok(())));
}

#[test]
fn a_lent_payload_is_read_late_unless_it_is_recalled() {
    for recall in [false, true] {
        let (network, mut a, mut b) = pair(Profile { pieces: 1.0, ..Profile::ORDERED });
        let payload = leak(1, 100);
        // SAFETY: the payload is leaked.
        let lent = unsafe {
            a.0.lend(SLOT, &[9], View::from_raw(payload.cast(), payload.len()), None, Token(1))
        };
        assert_eq!(lent, Ok(Lent::Held));
        if recall {
            a.0.recall(SLOT, Token(1));
        }
        bytes(payload).fill(2);
        run(&network, 1, &mut [&mut a, &mut b]);
        assert_eq!((a.1.done, b.1.placed), (vec![Ok(())], vec![if recall { 1 } else { 2 }; 100]));
    }
}

#[test]
fn each_way_to_lose_a_peer_has_its_cause() {
    type Fault = fn(&Network, &mut Node);
    let restart: Fault = |network, b| b.0 = network.reliable(2, Profile::EFA);
    let cases: [(_, Fault, _); 7] = [
        (Profile::ORDERED, |network, _| network.kill(2), PeerFault::Dead),
        (Profile::ORDERED, |_, b| b.0.close(SLOT), PeerFault::Closed),
        (Profile::ORDERED, |network, _| network.power_off(2), PeerFault::Silent),
        (Profile::ORDERED, |network, _| network.cut(2, 1), PeerFault::Silent),
        (Profile::EFA, |network, _| network.kill(2), PeerFault::Dead),
        (Profile::EFA, |network, _| network.partition(1, 2), PeerFault::Silent),
        (Profile::EFA, restart, PeerFault::Restarted),
    ];
    for (profile, fault, cause) in cases {
        let (network, mut a, mut b) = pair(profile);
        a.send(0).unwrap();
        run(&network, 1, &mut [&mut a, &mut b]);
        fault(&network, &mut b);
        a.0.probe(SLOT);
        run(&network, 9_000, &mut [&mut a]);
        assert_eq!(a.1.down.is_empty(), cause == PeerFault::Silent);
        run(&network, 2_000, &mut [&mut a]);
        assert_eq!(a.1.down, [cause.into()]);
    }
}

#[test]
fn a_peer_that_is_absent_or_full_says_so() {
    for (absent, cause) in [(true, PeerFault::Unreachable), (false, PeerFault::Full)] {
        let (network, mut a, mut b) = pair(Profile::ORDERED);
        b.1.refuses = true;
        if absent {
            network.kill(2);
        }
        a.send(0).unwrap();
        run(&network, 1, &mut [&mut a, &mut b]);
        assert_eq!(a.1.down, [cause.into()]);
    }
}

#[test]
fn order_survives_holding_and_a_short_partition() {
    let (network, mut a, mut b) = pair(Profile::ORDERED);
    network.hold(1, 2, 1);
    (0..2).for_each(|byte| a.send(byte).unwrap());
    run(&network, 1, &mut [&mut a, &mut b]);
    network.partition(1, 2);
    a.send(2).unwrap();
    network.release(1, 2);
    run(&network, 5_000, &mut [&mut a, &mut b]);
    assert!(b.1.packets.is_empty());
    network.heal(1, 2);
    run(&network, 20_000, &mut [&mut a, &mut b]);
    network.inject(1, 2, &[3]);
    run(&network, 1, &mut [&mut b]);
    assert_eq!((b.1.packets.concat(), a.1.down), (vec![0, 1, 2, 3], vec![]));
}

#[test]
fn a_receiver_that_is_not_ready_is_retried_or_reported_as_the_policy_says() {
    for retry in [true, false] {
        let (network, mut a, mut b) = pair(Profile { receive_depth: 2, ..Profile::EFA });
        let mut policy = Policy::DEFAULT;
        policy.retry_not_ready = retry;
        a.0.set_policy(policy);
        b.1.refuses = true;
        (0..5).for_each(|byte| a.send(byte).unwrap());
        run(&network, 20_000, &mut [&mut a, &mut b]);
        b.1.refuses = false;
        run(&network, 1_000, &mut [&mut a, &mut b]);
        assert!(a.1.not_ready > 0);
        let expected = if retry { (5, vec![]) } else { (2, vec![PeerFault::NotReady.into()]) };
        assert_eq!((b.1.packets.len(), a.1.down), expected);
    }
}

#[test]
fn transfers_need_no_poll_at_the_target_and_respect_keys_ranges_and_rights() {
    let (network, mut a, mut b) = pair(Profile::EFA);
    b.0.open(SLOT, &a.0.address()).unwrap();
    let (target, write) = (leak(0, 16), Direction::Write { immediate: Some(7) });
    let good = b.register(target, Access::WRITE).unwrap();
    let at = |offset| Registration::new(0, (good.remote_key, good.remote_address + offset));
    a.transfer(write, leak(1, 8), at(8));
    a.transfer(write, leak(2, 8), at(9));
    a.transfer(
        write,
        leak(3, 8),
        Registration::new(0, (good.remote_key ^ 1 << 20, good.remote_address)),
    );
    a.transfer(Direction::Read, leak(4, 8), good);
    run(&network, 1, &mut [&mut a]);
    let faults = [AccessFault::Range, AccessFault::Key, AccessFault::Rights];
    assert_eq!((a.1.done[0], &a.1.done[1..]), (Ok(()), &faults.map(|f| Err(f.into()))[..]));
    assert_eq!(bytes(target), [[0; 8], [1; 8]].concat());
    run(&network, 1, &mut [&mut b]);
    assert_eq!(b.1.immediates, [(7, 8)]);
    network.limit_registrations(2, Some(1));
    assert!(b.register(target, Access::READ).is_err());
}

#[test]
fn a_registration_keeps_the_pages_that_it_pinned() {
    let (network, mut a, mut b) = pair(Profile::EFA);
    let (target, copy) = (leak(0xaa, 4 * 4096), leak(0, 4 * 4096));
    let registration = b.register(target, Access::READ).unwrap();
    network.unmap(target.addr().get() + 2 * 4096, 1);
    bytes(target).fill(0xbb);
    a.transfer(Direction::Read, copy, registration);
    run(&network, 1, &mut [&mut a]);
    assert_eq!(bytes(copy).iter().filter(|&&byte| byte == 0xaa).count(), 4096);
    assert_eq!((bytes(copy)[0], bytes(copy)[2 * 4096]), (0xbb, 0xaa));
}

#[test]
fn each_charge_is_counted_takes_its_time_and_runs_out() {
    use Charge::*;
    let (network, mut a, _b) = pair(Profile::EFA);
    let (delay, memory) = (Duration::from_millis(3), leak(0, 3 * 4096));
    let locked = (memory.addr().get() % 4096 + memory.len()).next_multiple_of(4096) as u64;
    let limits = [(Registrations, 2), (Handles, 2), (Doorbells, 1), (Locked, locked)];
    limits.iter().for_each(|&(charge, limit)| network.set_price(1, charge, Price { delay, limit }));
    let mut open = |node| a.0.open(PeerSlot(node as u32), &Address::new(Path::Node(node)));
    assert!(open(7).is_ok() && matches!(open(8), Err(Error::Limit(_))));
    assert_eq!(network.now(), Instant::ZERO + 2 * delay);

    for _ in 0..2 {
        let key = a.register(memory, Access::READ).unwrap().local_key;
        assert!(a.register(leak(0, 1), Access::READ).is_err(), "too much would be locked");
        assert_eq!(network.charged(1, Locked), locked);
        a.0.deregister(key);
    }
    assert!(a.register(memory, Access::READ).is_err(), "there have been two");

    a.0.send(SLOT, b"1", View::EMPTY, true).and(a.send(2)).unwrap();
    run(&network, 1, &mut [&mut a]);
    assert_eq!(a.1.down, []);
    a.send(3).unwrap();
    run(&network, 1, &mut [&mut a]);
    assert_eq!(a.1.down, [PeerFault::Reset.into()]);
    assert_eq!(limits.map(|(charge, _)| network.charged(1, charge)), [2, 2, 1, 0]);
}
