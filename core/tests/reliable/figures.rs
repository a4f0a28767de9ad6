//! What the link makes of a busy, lossy or tiny network, in virtual time.
//!
//! Run these with `--nocapture` to print their figures, which are the same on any machine. A share
//! is that of the link which payload takes, and headers leave 0.97.

use std::iter;
use std::time::Duration;

use cambric_hal_sim::{Conditions, Interface};

use crate::rig::{CHECKED, MS, PING, Rig, SECOND};
use crate::tcp::{Control, Tcp};

const GIGA: u64 = 1_000_000_000;
const US: Duration = Duration::from_micros(1);

fn cable(bits_per_second: u64, switch_buffer: usize) -> Interface {
    Interface {
        bits_per_second: Some(bits_per_second),
        switch_buffer,
        receive_depth: 4096,
        ..CHECKED
    }
}

/// Nodes that flood node 0.
struct Flood {
    rig: Rig,
    interface: Interface,
    senders: usize,
    bytes_per_second: f64,
}

impl Flood {
    fn receiver(mut rig: Rig, interface: Interface) -> Self {
        rig.start(0, interface, |config| config.receive_buffers = 8192);
        let bytes_per_second = interface.bits_per_second.unwrap() as f64 / 8.0;
        Self { rig, interface, senders: 0, bytes_per_second }
    }

    fn add_sender(&mut self) {
        // Senders have a gigabit at least, so the queue of a slower path is at the switch.
        let bits_per_second = self.interface.bits_per_second.max(Some(GIGA));
        self.senders += 1;
        self.rig.start(self.senders, Interface { bits_per_second, ..self.interface }, |_| ());
        let node = &mut self.rig.nodes[self.senders];
        let slot = node.dial(0);
        node.queue(slot, iter::repeat_n(1 << 18, 10_000));
    }

    /// Starts them all at once, and lets `warm_up` pass.
    fn start(rig: Rig, senders: usize, interface: Interface, warm_up: Duration) -> Self {
        let mut flood = Self::receiver(rig, interface);
        (0..senders).for_each(|_| flood.add_sender());
        flood.rig.until(10 * SECOND, |rig| rig.nodes[0].log.talks.len() == senders);
        flood.rig.pass(warm_up);
        flood
    }

    /// The share of node 0's cable that payloads take during `work`, and Jain's fairness.
    fn measure(&mut self, work: impl FnOnce(&mut Rig)) -> (f64, f64) {
        let start = self.rig.network.now();
        self.rig.nodes[0].log.talks.iter_mut().for_each(|talk| talk.received_bytes = 0);
        work(&mut self.rig);
        let capacity = self.bytes_per_second * self.rig.network.now().since(start).as_secs_f64();
        let talks = &self.rig.nodes[0].log.talks[..self.senders];
        let shares = talks.iter().map(|talk| talk.received_bytes as f64 / capacity);
        let (total, squares) = (shares.clone().sum::<f64>(), shares.map(|it| it * it).sum::<f64>());
        (total, total * total / self.senders as f64 / squares)
    }

    /// The share of the cable, and the longest of 200 round trips from `node` to node 0.
    fn ping_from(&mut self, node: usize) -> (f64, Duration) {
        self.rig.nodes[0].log.answers_pings = true;
        let mut longest = Duration::ZERO;
        let (share, _) = self.measure(|rig| {
            for _ in 0..200 {
                let before = rig.nodes[node].log.pings;
                rig.nodes[node].send_first(0, PING);
                longest = longest.max(rig.until(SECOND, |rig| rig.nodes[node].log.pings > before));
            }
        });
        (share, longest)
    }

    fn dropped(&self) -> f64 {
        let totals = self.rig.network.totals();
        // Acknowledgements, which nothing drops, are not counted.
        let arrived = self.rig.nodes[0].log.bytes as f64 / CHECKED.max_datagram as f64;
        totals.overflowed as f64 / (arrived + totals.overflowed as f64)
    }
}

#[test]
fn a_hundred_senders_fill_one_switch_port_fairly_and_lose_little() {
    for (seed, switch_buffer) in [(1, 64 << 10), (2, 256 << 10), (3, 1 << 20)] {
        let rig = Rig::new(seed, Conditions::CLEAN);
        let mut flood = Flood::start(rig, 100, cable(10 * GIGA, switch_buffer), 10 * MS);
        let (share, jain) = flood.measure(|rig| rig.pass(200 * MS));
        let dropped = 100.0 * flood.dropped();
        println!(
            "{switch_buffer} B: {share:.3} of the link, Jain {jain:.3}, {dropped:.2}% dropped"
        );
        assert!(share >= 0.9 && jain >= 0.9 && dropped < 1.0);
    }
}

#[test]
fn senders_that_join_an_incast_late_end_up_with_equal_shares() {
    let interface = cable(10 * GIGA, 1 << 20);
    let mut flood = Flood::start(Rig::new(1, Conditions::CLEAN), 8, interface, 5 * MS);
    for _ in 0..8 {
        flood.add_sender();
        flood.rig.pass(2 * MS);
    }
    flood.rig.pass(30 * MS);
    let (share, jain) = flood.measure(|rig| rig.pass(50 * MS));
    println!("with latecomers: {share:.3} of the link, Jain {jain:.3}");
    assert!(share >= 0.9 && jain >= 0.9);
}

#[test]
fn a_small_message_does_not_wait_behind_bulk_data_to_the_same_peer() {
    let mut flood = Flood::start(Rig::new(1, Conditions::CLEAN), 1, cable(25 * GIGA, 1 << 20), MS);
    let (share, longest) = flood.ping_from(1);
    println!("beside bulk data: {longest:?} at {share:.3} of the link");
    assert!(share >= 0.9 && longest <= 40 * US);
}

fn bystander_of_incast(interface: Interface) -> (f64, Duration) {
    let mut flood = Flood::start(Rig::new(1, Conditions::CLEAN), 8, interface, MS);
    flood.rig.start(9, interface, |_| ());
    flood.rig.connect(9, 0);
    flood.ping_from(9)
}

#[test]
fn a_bystander_of_an_incast_meets_a_short_queue() {
    let (share, longest) = bystander_of_incast(cable(100 * GIGA, 4 << 20));
    println!("beside an incast: {longest:?} at {share:.3} of the link");
    assert!(share >= 0.9 && longest <= 40 * US);

    let marking = Interface { marks_above: 50_000, ..cable(100 * GIGA, 4 << 20) };
    let (share, with_marks) = bystander_of_incast(marking);
    println!("with ECN: {with_marks:?} at {share:.3} of the link");
    assert!(share >= 0.9 && with_marks < longest);
}

#[test]
fn a_fabric_that_sprays_datagrams_is_filled_without_an_acknowledgement_for_each() {
    let rig = Rig::new(1, Conditions { jitter: 10 * US, ..Conditions::CLEAN });
    let mut flood = Flood::start(rig, 1, cable(400 * GIGA, 4 << 20), 2 * MS);
    let before = flood.rig.network.totals().sent;
    let (share, _) = flood.measure(|rig| rig.pass(2 * MS));
    let datagrams = (flood.rig.network.totals().sent - before) as f64;
    let per_payload = datagrams * 1428.0 / flood.rig.talk(0, 0).received_bytes as f64;
    println!(
        "with jitter: {share:.3} of the link, {per_payload:.3} datagrams for each that is new"
    );
    assert!(share >= 0.9 && per_payload < 1.05);
}

#[test]
fn one_percent_loss_keeps_most_of_the_link() {
    for (gigabits, latency, time) in
        [(10, 5 * US, 20 * MS), (100, 5 * US, 3 * MS), (1, 500 * US, 400 * MS)]
    {
        let share_of = |seed| {
            let rig = Rig::new(seed, Conditions { loss: 0.01, latency, ..Conditions::CLEAN });
            let mut flood = Flood::start(rig, 1, cable(gigabits * GIGA, 256 << 10), time / 10);
            flood.measure(|rig| rig.pass(time)).0
        };
        // One run differs from the next by about 0.01.
        let share = (1..=6).map(share_of).sum::<f64>() / 6.0;
        println!("{gigabits} Gb/s, {latency:?} each way: {share:.3} of the link");
        assert!(share >= 0.9);
    }
}

#[test]
fn a_long_lossy_path_is_filled_in_every_run() {
    for seed in 0..10 {
        let rig = Rig::new(seed, Conditions { loss: 0.01, latency: 25 * MS, ..Conditions::CLEAN });
        let buffer = [64 << 10, 256 << 10, 1 << 20][seed as usize % 3];
        let mut flood = Flood::start(rig, 1, cable(GIGA / 10, buffer), Duration::ZERO);
        let (share, _) = flood.measure(|rig| rig.pass(10 * SECOND));
        println!("100 Mbit/s, 50 ms, {buffer} B: {share:.3} of the link");
        assert!(share >= 0.85);
    }
}

#[test]
fn a_long_path_with_little_or_no_loss_is_filled_too() {
    for (seed, loss) in (0..).zip([0.0, 0.0001, 0.001].repeat(2)) {
        let rig = Rig::new(seed, Conditions { loss, latency: 25 * MS, ..Conditions::CLEAN });
        let buffer = [64 << 10, 625_000][seed as usize / 3];
        let mut flood = Flood::start(rig, 1, cable(GIGA / 10, buffer), Duration::ZERO);
        let (share, _) = flood.measure(|rig| rig.pass(20 * SECOND));
        println!("{loss} lost, {buffer} B: {share:.3} of the link");
        assert!(share >= 0.85);
    }
}

#[test]
fn a_long_path_is_shared_with_a_model_of_tcp() {
    let mut least = 1.0_f64;
    for buffer in [64 << 10, 625_000, 2 << 20] {
        for control in [Control::Reno, Control::Cubic] {
            // TCP starts with us, or has filled the queue by then.
            for head_start in [0, 3000] {
                let mut rig = Rig::new(1, Conditions { latency: 25 * MS, ..Conditions::CLEAN });
                rig.is_prompt = false;
                let mut flood = Flood::receiver(rig, cable(GIGA / 10, buffer));
                let mut tcp = Tcp::new(&flood.rig, control);
                tcp.run(&mut flood.rig, head_start * MS);
                flood.add_sender();
                tcp.arrived_bytes = 0;
                let (ours, _) = flood.measure(|rig| tcp.run(rig, 30 * SECOND));
                let theirs = tcp.arrived_bytes as f64 / 30.0 / flood.bytes_per_second;
                println!(
                    "{buffer} B: {ours:.3} of the link, and {theirs:.3} for {control:?}, \
                     {head_start} ms ahead"
                );
                least = least.min(ours).min(theirs);
            }
        }
    }
    assert!(least >= 0.2);
}

#[test]
fn a_device_is_told_when_the_peers_receive_depth_is_what_limits_it() {
    for (receive_depth, is_limited) in [(100, true), (4096, false)] {
        let rig = Rig::new(1, Conditions { latency: 5 * MS, ..Conditions::CLEAN });
        let interface = Interface { receive_depth, ..cable(GIGA / 4, 256 << 10) };
        let flood = Flood::start(rig, 1, interface, SECOND / 2);
        assert_eq!(flood.rig.nodes[1].link.datagram().is_held_back, is_limited);
    }
}

#[test]
fn a_peer_with_four_receive_frames_is_never_overrun() {
    for len in [8, 400, 50_000] {
        let mut rig = Rig::new(1, Conditions::CLEAN);
        rig.start(0, CHECKED, |_| ());
        rig.start(1, Interface { receive_depth: 4, ..CHECKED }, |_| ());
        rig.connect(0, 1);
        rig.nodes[1].log.echoes = true;
        for _ in 0..100 {
            rig.nodes[0].queue(0, [len]);
            rig.pass(Duration::ZERO);
        }
        rig.until(SECOND, |rig| rig.talk(0, 0).received == 100);
        assert_eq!(rig.network.totals().overran, 0);
    }
}

#[test]
fn twelve_thousand_active_peers_are_served_in_bounded_memory() {
    const PEERS: usize = 12_288;
    let mut rig = Rig::new(1, Conditions { loss: 0.01, ..Conditions::CLEAN });
    rig.start(0, CHECKED, |config| (config.max_peers, config.max_packet) = (PEERS as u32, 1024));
    rig.nodes[0].log.echoes = true;
    // A node may hold many sessions with the server, which tells them apart as it does hosts.
    for node in 1..=PEERS / 128 {
        rig.start(node, CHECKED, |_| ());
        for _ in 0..128 {
            let slot = rig.nodes[node].dial(0);
            rig.nodes[node].queue(slot, [64, 400]);
        }
    }
    let mut waiting = 1..rig.nodes.len();
    rig.until(10 * SECOND, |rig| {
        let served =
            |node: &usize| rig.nodes[*node].log.talks.iter().all(|talk| talk.received == 2);
        waiting.start += waiting.clone().take_while(served).count();
        waiting.is_empty()
    });
    let server = &rig.nodes[0];
    assert_eq!(server.log.talks.iter().filter(|talk| talk.down.is_none()).count(), PEERS);
    assert!(server.heap.bytes_out() <= server.footprint);
}
