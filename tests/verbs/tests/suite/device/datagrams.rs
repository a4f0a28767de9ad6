//! The UD queue pair by itself.

use std::ptr::NonNull;
use std::time::Duration;

use cambric::memory::System;
use cambric_hal::{Datagram, DatagramSink, Device, Error, Path, PeerSlot, Run, View, Wait};
use cambric_hal_verbs::infiniband::{Connections, Port, PortConfig, Ud, UdConfig};

use super::node::{DIALLED, Node, config, is_readable, noise, now, run, until};

#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) datagrams: Vec<(Path, Vec<u8>)>,
    pub(crate) unreachable: Vec<Path>,
}

impl DatagramSink for Inbox {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.datagrams.push((*from, datagram.to_vec()));
    }

    fn unreachable(&mut self, to: &Path) {
        self.unreachable.push(*to);
    }

    fn too_big(&mut self, _: &Path, _: usize) {
        unreachable!("a fabric does not report its MTU")
    }
}

/// A queue pair with short queues, so that they wrap often.
pub(crate) fn small(port: &PortConfig) -> Ud {
    let mut sizes = UdConfig::default();
    (sizes.send_depth, sizes.receive_depth, sizes.address_handles) = (32, 40, 33);
    Ud::new(&Port::open(port).unwrap(), &sizes, &System).unwrap()
}

/// Sends one datagram in two parts, and checks what arrives.
pub(crate) fn assert_carries(from: &mut Ud, to: &mut Ud, len: usize) {
    let (bytes, mut inbox) = (noise(len as u64, len), Inbox::default());
    let (head, tail) = bytes.split_at(len / 3);
    until(|| from.send(&to.path(), &[head.into(), tail.into()]).is_ok());
    from.flush();
    until(|| {
        to.poll(now(), 8, &mut inbox);
        !inbox.datagrams.is_empty()
    });
    assert_eq!(inbox.datagrams, [(from.path(), bytes)]);
}

#[test]
fn every_size_arrives_with_its_senders_path() {
    let (mut a, mut b) = (small(&config().port), small(&config().port));
    let mtu = a.limits().max_datagram;
    for len in (1..=140).chain([mtu - 1, mtu]) {
        assert_carries(&mut a, &mut b, len);
    }
    assert_carries(&mut b, &mut a, mtu);
}

#[test]
fn a_batch_longer_than_the_send_queue_arrives_in_full() {
    let (mut a, mut b, mut inbox) =
        (small(&config().port), small(&config().port), Inbox::default());
    for number in 0..40 {
        until(|| a.send(&b.path(), &[[number; 200][..].into()]).is_ok());
    }
    until(|| {
        a.poll(now(), 8, &mut inbox);
        b.poll(now(), 8, &mut inbox);
        inbox.datagrams.len() == 40
    });
    assert!((0..).zip(&inbox.datagrams).all(|(number, (_, bytes))| *bytes == [number; 200]));
}

/// One datagram, whose payload is the whole of its home.
struct Lone(View<'static>);

impl Run<4> for Lone {
    fn header(&self) -> &[u8; 4] {
        b"head"
    }

    fn payload(&self) -> View<'_> {
        self.0
    }

    fn left(&self) -> usize {
        self.0.len()
    }

    fn may_hold(&self) -> bool {
        true
    }

    fn home(&self) -> Option<View<'_>> {
        Some(self.0)
    }

    fn may_spread(&self) -> bool {
        false
    }

    fn advance(&mut self) -> bool {
        false
    }
}

#[test]
fn a_payload_in_the_links_memory_is_sent_from_there_and_then_let_go() {
    const LEN: usize = 900;
    let (mut a, mut b) = (small(&config().port), small(&config().port));
    let home = NonNull::from(vec![0_u8; LEN].leak()).cast();
    for round in 1..=40 {
        // SAFETY: the bytes are leaked. A copy made by the call would miss the change.
        unsafe {
            a.send_run(&b.path(), &mut Lone(View::from_raw(home, LEN))).unwrap();
            home.write_bytes(round, LEN);
        }
        until(|| a.held() == (round.into()..round.into()));
        let mut inbox = Inbox::default();
        until(|| {
            b.poll(now(), 8, &mut inbox);
            !inbox.datagrams.is_empty()
        });
        assert_eq!(inbox.datagrams[0].1, [&b"head"[..], &[round; LEN]].concat());
    }
}

#[test]
fn a_packet_of_several_datagrams_reaches_the_engine_without_being_joined() {
    let (mut a, mut b) = Node::linked(|_| ());
    // The congestion window or a busy host may have any of them come in two polls.
    for seed in 1..=1000 {
        let (bytes, before) = (noise(seed, 8192), b.heard.packets.len());
        until(|| a.poll().device.send(DIALLED, b"", bytes[..].into(), false).is_ok());
        run(&mut a, &mut b, |_, b| b.packets.len() > before);
        assert_eq!(b.heard.packets[before], bytes);
        if b.heard.in_parts == 30 {
            return;
        }
    }
    panic!("only {} came in parts", b.heard.in_parts);
}

#[test]
fn a_datagram_wakes_a_sleeper_and_silence_does_not() {
    let (mut a, mut b) = (small(&config().port), small(&config().port));
    let signal = b.wait_descriptor().unwrap();
    for _ in 0..3 {
        assert_eq!(b.prepare_wait(), Wait::FOREVER);
        assert!(!is_readable(signal, Duration::from_millis(20)));
        a.send(&b.path(), &[b"wake"[..].into()]).unwrap();
        a.flush();
        assert!(is_readable(signal, Duration::from_secs(20)));
        assert_eq!(b.prepare_wait(), Wait::Ready);
        b.poll(now(), 8, &mut Inbox::default());
    }
}

#[test]
fn an_expired_address_handle_is_replaced_under_traffic() {
    let (mut a, mut b) = (small(&config().port), small(&config().port));
    for minutes in 1..=40 {
        a.poll(now() + Duration::from_secs(60 * minutes), 8, &mut Inbox::default());
        assert_carries(&mut a, &mut b, 300);
    }
}

#[test]
fn impossible_sizes_are_refused() {
    let port = Port::open(&config().port).unwrap();
    let refusal = |adjust: fn(&mut UdConfig)| {
        let mut sizes = UdConfig::default();
        adjust(&mut sizes);
        Ud::new(&port, &sizes, &System).err()
    };
    assert!(matches!(refusal(|sizes| sizes.send_depth = 100), Some(Error::Invalid(_))));
    assert!(matches!(refusal(|sizes| sizes.receive_depth = 0), Some(Error::Invalid(_))));
    assert!(matches!(refusal(|sizes| sizes.address_handles = 256), Some(Error::Invalid(_))));
    assert!(matches!(refusal(|sizes| sizes.receives_per_peer = 0), Some(Error::Invalid(_))));
}

#[test]
fn each_peer_brings_receives_so_that_all_can_send_their_share_at_once() {
    const PEERS: u32 = 12;
    let (port, mut sizes) = (Port::open(&config().port).unwrap(), UdConfig::default());
    sizes.send_depth = 32;
    sizes.receive_depth = 256;
    sizes.receives_per_peer = 8;
    let mut receiver = Ud::new(&port, &sizes, &System).unwrap();
    let mut connections = Connections::new(&port, &config().connections).unwrap();
    receiver.serve(&connections);
    let (mut sender, mut inbox) = (small(&config().port), Inbox::default());
    let (share, before) = (receiver.limits().receive_depth as u32, receiver.receives());
    (0..PEERS).for_each(|slot| connections.open(PeerSlot(slot), &sender.path()));
    receiver.poll(now(), 8, &mut inbox);
    assert!(before < PEERS * share && receiver.receives() == before + PEERS * share);

    for _ in 0..PEERS * share {
        until(|| sender.send(&receiver.path(), &[b"burst"[..].into()]).is_ok());
    }
    sender.flush();
    until(|| {
        receiver.poll(now(), 8, &mut inbox);
        inbox.datagrams.len() as u32 == PEERS * share
    });
    (PEERS..99).for_each(|slot| connections.open(PeerSlot(slot), &sender.path()));
    receiver.poll(now(), 8, &mut inbox);
    assert_eq!(receiver.receives(), 256);
}
