//! The lossy device does to datagrams what its conditions say.

use std::time::Duration;

use cambric_hal::{Datagram, DatagramSink, Full, Path, ViewMut, Wait};
use cambric_hal_sim::{Conditions, Interface, Lossy, Network};

#[derive(Default)]
struct Heard {
    datagrams: Vec<Vec<u8>>,
    unreachable: Vec<Path>,
    too_big: Vec<usize>,
    /// How many datagrams each run had.
    runs: Vec<usize>,
    read_in_place: usize,
}

impl DatagramSink for Heard {
    fn datagram(&mut self, _: &Path, datagram: &[u8]) {
        self.datagrams.push(datagram.to_vec());
    }
    fn datagrams(&mut self, _: &Path, bytes: &[u8], len: usize) {
        self.runs.push(bytes.len().div_ceil(len));
        self.datagrams.extend(bytes.chunks(len).map(<[u8]>::to_vec));
    }
    fn unread(&mut self, _: &Path, seen: &[u8], read: impl FnOnce(usize, ViewMut<'_>) -> bool) {
        let mut datagram = seen.to_vec();
        if read(8, (&mut datagram[8..]).into()) {
            assert!(datagram[..64] == seen[..64] && datagram[64] != seen[64]);
            self.datagrams.push(datagram);
            self.read_in_place += 1;
        }
    }
    fn unreachable(&mut self, to: &Path) {
        self.unreachable.push(*to);
    }
    fn too_big(&mut self, _: &Path, max_datagram: usize) {
        self.too_big.push(max_datagram);
    }
}

fn send(device: &mut Lossy, to: u64, bytes: &[u8]) {
    device.send(&Path::Node(to), &[bytes[..1].into(), bytes[1..].into()]).unwrap();
    device.flush();
}

fn listen(network: &Network, device: &mut Lossy) -> Heard {
    let mut heard = Heard::default();
    network.advance(Duration::from_millis(10));
    device.poll(network.now(), usize::MAX, &mut heard);
    heard
}

/// Sends 1,000 numbers, each twice in its datagram, and returns what arrives.
fn run(seed: u64, conditions: Conditions, interface: Interface) -> Vec<Vec<u8>> {
    let network = Network::new(seed);
    network.set_conditions(conditions);
    let (mut a, mut b) = (network.lossy(1, interface), network.lossy(2, interface));
    (0..1000_u16).for_each(|number| send(&mut a, 2, &number.to_be_bytes().repeat(2)));
    listen(&network, &mut b).datagrams
}

#[test]
fn each_fault_comes_at_about_its_rate() {
    let (clean, deep) =
        (Conditions::CLEAN, Interface { receive_depth: 4096, ..Interface::ETHERNET });
    let damaged = |all: &[Vec<u8>]| all.iter().filter(|bytes| bytes[..2] != bytes[2..]).count();
    assert!(run(1, clean, deep).is_sorted());
    assert!((850..950).contains(&run(1, Conditions { loss: 0.1, ..clean }, deep).len()));
    assert!((1050..1150).contains(&run(1, Conditions { duplicate: 0.1, ..clean }, deep).len()));
    assert!(!run(1, Conditions { reorder: 0.1, ..clean }, deep).is_sorted());
    let corrupt = Conditions { corrupt: 0.1, ..clean };
    assert!((50..150).contains(&damaged(&run(1, corrupt, deep))));
    assert_eq!(damaged(&run(1, corrupt, Interface { checksummed: true, ..deep })), 0);
    assert_eq!(run(1, clean, Interface { receive_depth: 4, ..deep }).len(), 4);
}

#[test]
fn a_run_ends_with_its_sender_or_its_length() {
    let network = Network::new(0);
    let interface = Interface { runs: 1.0, ..Interface::ETHERNET };
    let mut nodes = [0, 1, 2].map(|node| network.lossy(node, interface));
    let sent = [(1, 9), (1, 9), (1, 4), (1, 4), (1, 9), (2, 9), (2, 9)];
    sent.iter().for_each(|&(from, len)| send(&mut nodes[from], 0, &vec![7; len]));
    let heard = listen(&network, &mut nodes[0]);
    assert_eq!(heard.runs, [3, 1, 1, 2]);
    assert_eq!(heard.datagrams, sent.map(|(_, len)| vec![7; len]));
}

#[test]
fn an_unread_datagram_arrives_once_whether_or_not_the_read_works() {
    let network = Network::new(0);
    let interface = Interface { unread: 1.0, ..Interface::ETHERNET };
    let [mut a, mut b] = [1, 2].map(|node| network.lossy(node, interface));
    let sent: Vec<_> = (0..100).map(|number| vec![number; 100]).collect();
    sent.iter().for_each(|datagram| send(&mut a, 2, datagram));
    let heard = listen(&network, &mut b);
    assert_eq!(heard.datagrams, sent);
    assert!((75..100).contains(&heard.read_in_place));
}

#[test]
fn a_way_with_conditions_of_its_own_leaves_the_way_back_alone() {
    let network = Network::new(0);
    let [mut a, mut b] = [1, 2].map(|node| network.lossy(node, Interface::ETHERNET));
    network.set_way(1, 2, Conditions { loss: 1.0, ..Conditions::CLEAN });
    send(&mut a, 2, b"there");
    send(&mut b, 1, b"back");
    assert!(listen(&network, &mut b).datagrams.is_empty());
    assert_eq!(listen(&network, &mut a).datagrams, [b"back"]);
}

#[test]
fn the_seed_decides_the_run() {
    let run = |seed| run(seed, Conditions { full: 0.0, ..Conditions::ROUGH }, Interface::ETHERNET);
    assert_eq!(run(5), run(5));
    assert_ne!(run(5), run(6));
}

#[test]
fn errors_come_back_only_where_the_way_reports_them() {
    for reports_errors in [true, false] {
        let network = Network::new(0);
        network.set_conditions(Conditions { path_mtu: 600, reports_errors, ..Conditions::CLEAN });
        let mut a = network.lossy(1, Interface::ETHERNET);
        send(&mut a, 9, &[0; 600]);
        send(&mut a, 9, &[0; 601]);
        let heard = listen(&network, &mut a);
        assert_eq!(heard.unreachable == [Path::Node(9)], reports_errors);
        assert_eq!(heard.too_big == [600], reports_errors);
    }
}

#[test]
fn a_switch_port_passes_its_speed_and_drops_what_its_buffer_cannot_hold() {
    let network = Network::new(0);
    let (bits_per_second, switch_buffer, send_depth) = (Some(8_000_000_000), 10_000, 100);
    let interface = Interface { bits_per_second, switch_buffer, send_depth, ..Interface::ETHERNET };
    let mut nodes = [0, 1, 2].map(|node| network.lossy(node, interface));
    for sender in &mut nodes[1..] {
        (0..100).for_each(|_| send(sender, 0, &[0; 1000]));
        assert_eq!(sender.send(&Path::Node(0), &[]), Err(Full));
        assert_eq!(sender.prepare_wait(), Wait::FOREVER);
    }
    assert_eq!(listen(&network, &mut nodes[0]).datagrams.len(), 109);
    assert_eq!(network.totals().overflowed, 91);
    assert!(network.is_signalled(1), "a full queue has room again");
}

#[test]
fn datagrams_can_be_cut_held_and_injected() {
    let network = Network::new(0);
    let [mut a, mut b] = [1, 2].map(|node| network.lossy(node, Interface::ETHERNET));
    network.partition(1, 2);
    send(&mut a, 2, b"lost");
    assert!(listen(&network, &mut b).datagrams.is_empty());
    network.heal(2, 1);
    network.hold(1, 2, 1);
    send(&mut a, 2, b"held");
    send(&mut a, 2, b"free");
    network.inject(1, 2, b"fake");
    assert_eq!(listen(&network, &mut b).datagrams, [b"fake", b"free"]);
    assert_eq!(network.release(1, 2), 1);
    assert_eq!(listen(&network, &mut b).datagrams, [b"held"]);
    assert!(network.trace().last().unwrap().to_string().contains("1 > 2  Arrived"));
}

#[test]
fn a_broadcast_reaches_more_cards_than_a_send_queue_holds() {
    use cambric_hal::{Checksum, Frames, Owner};

    let network = Network::new(1);
    let switch = cambric_hal_sim::Switch::new(&network);
    let mut cards: Vec<_> = (0..300).map(|node| switch.nic(node, Interface::ETHERNET)).collect();
    cards[0].send(60, Checksum::Complete, |frame| frame.fill(0xff)).unwrap();
    cards[0].flush();
    network.advance(Duration::from_millis(1));
    let mut heard = 0;
    for card in &mut cards {
        card.receive(8, |_, _| {
            heard += 1;
            Owner::Endpoint
        });
    }
    assert_eq!(heard, 299);
}
