//! The Ethernet link alone. Frames are made and read by smoltcp, which shares no code with the link.
// One test wraps a `Dma` card, and one calls `send_run`.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use cambric_core::link::{DmaConfig, DmaFrames, Drops, Ethernet, EthernetConfig};
use cambric_hal::{
    Card, Checksum, Datagram, DatagramSink, Dma, Error, Frames, Full, Instant, Owner, Path, Run,
    View, Wait,
};
use cambric_hal_sim::{DmaNic, Heap, Interface, Network, Switch};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket, UdpRepr,
};

mod extras;

type Mac = [u8; 6];

const BROADCAST: Mac = [0xff; 6];

#[derive(Clone, Copy)]
struct Station {
    mac: Mac,
    address: SocketAddrV4,
}

const fn station(host: u8, port: u16) -> Station {
    let address = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), port);
    Station { mac: [2, 0, 0, 0, 0, host], address }
}

const US: Station = station(2, 7000);
const THEM: Station = station(1, 9000);
const CONFIG: EthernetConfig = EthernetConfig::small(US.address, 24);

#[derive(Default)]
struct Cable {
    incoming: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
    handed_back: usize,
    is_full: bool,
}

impl Frames for Cable {
    fn card(&self) -> Card {
        Card::new(US.mac, 64)
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        let mut frame = vec![0xdb; len];
        fill(&mut frame);
        (!self.is_full).then(|| self.sent.push(frame)).ok_or(Full)
    }

    fn receive(&mut self, _: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        for frame in self.incoming.drain(..) {
            self.handed_back += usize::from(take(&frame, false) == Owner::Application);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        Wait::FOREVER
    }
}

/// A run of one datagram.
struct Single<'a>(&'a [u8; 44], &'a [u8]);

impl Run<44> for Single<'_> {
    fn header(&self) -> &[u8; 44] {
        self.0
    }

    fn payload(&self) -> View<'_> {
        self.1.into()
    }

    fn left(&self) -> usize {
        self.1.len()
    }

    fn may_hold(&self) -> bool {
        false
    }

    fn home(&self) -> Option<View<'_>> {
        None
    }

    fn may_spread(&self) -> bool {
        true
    }

    fn advance(&mut self) -> bool {
        false
    }
}

#[derive(Debug, PartialEq)]
enum Heard {
    Datagram(Path, Vec<u8>),
    Unreachable(Path),
    TooBig(Path, usize),
    Marked,
}

#[derive(Default)]
struct Ear(Vec<Heard>);

impl DatagramSink for Ear {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.0.push(Heard::Datagram(*from, datagram.to_vec()));
    }

    fn marked(&mut self, _: &[u8]) {
        self.0.push(Heard::Marked);
    }

    fn unreachable(&mut self, to: &Path) {
        self.0.push(Heard::Unreachable(*to));
    }

    fn too_big(&mut self, to: &Path, max_datagram: usize) {
        self.0.push(Heard::TooBig(*to, max_datagram));
    }
}

struct Link(Ethernet<Cable>);

impl Deref for Link {
    type Target = Ethernet<Cable>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Link {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Link {
    fn new(config: &EthernetConfig) -> Result<Self, Error> {
        Ethernet::new(Heap::leak(), Cable::default(), config).map(Self)
    }

    /// A link that has already announced itself.
    fn with(config: &EthernetConfig) -> Self {
        let mut link = Self::new(config).unwrap();
        link.sent();
        link
    }

    fn hear(&mut self, frame: &[u8]) -> Vec<Heard> {
        let mut ear = Ear::default();
        self.frames_mut().incoming.push_back(frame.to_vec());
        self.poll(Instant::ZERO, 1, &mut ear);
        ear.0
    }

    fn say(&mut self, to: &Station, datagram: &[u8]) -> Vec<Vec<u8>> {
        self.send(&path(to), &[datagram.into()]).unwrap();
        self.sent()
    }

    fn sent(&mut self) -> Vec<Vec<u8>> {
        self.flush();
        std::mem::take(&mut self.frames_mut().sent)
    }
}

fn changed(mut config: EthernetConfig, change: impl FnOnce(&mut EthernetConfig)) -> EthernetConfig {
    change(&mut config);
    config
}

fn path(station: &Station) -> Path {
    Path::Ip(station.address.into())
}

fn frame(from: Mac, to: Mac, kind: EthernetProtocol, body: &[u8]) -> Vec<u8> {
    let mut frame = EthernetFrame::new_unchecked(vec![0; (14 + body.len()).max(60)]);
    frame.set_src_addr(EthernetAddress(from));
    frame.set_dst_addr(EthernetAddress(to));
    frame.set_ethertype(kind);
    frame.payload_mut()[..body.len()].copy_from_slice(body);
    frame.into_inner()
}

fn ip(from: &Station, to: &Station, next_header: IpProtocol, body: &[u8]) -> Vec<u8> {
    let (src_addr, dst_addr) = (*from.address.ip(), *to.address.ip());
    let mut packet = Ipv4Packet::new_unchecked(vec![0; 20 + body.len()]);
    Ipv4Repr { src_addr, dst_addr, next_header, payload_len: body.len(), hop_limit: 64 }
        .emit(&mut packet, &ChecksumCapabilities::default());
    packet.payload_mut().copy_from_slice(body);
    frame(from.mac, to.mac, EthernetProtocol::Ipv4, &packet.into_inner())
}

fn udp(from: &Station, to: &Station, datagram: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; 8 + datagram.len()];
    UdpRepr { src_port: from.address.port(), dst_port: to.address.port() }.emit(
        &mut UdpPacket::new_unchecked(&mut packet),
        &(*from.address.ip()).into(),
        &(*to.address.ip()).into(),
        datagram.len(),
        |room| room.copy_from_slice(datagram),
        &ChecksumCapabilities::default(),
    );
    ip(from, to, IpProtocol::Udp, &packet)
}

fn arp(operation: ArpOperation, from: &Station, to: &Station) -> Vec<u8> {
    let is_request = operation == ArpOperation::Request;
    let mut packet = ArpPacket::new_unchecked([0; 28]);
    let body = ArpRepr::EthernetIpv4 {
        operation,
        source_hardware_addr: EthernetAddress(from.mac),
        source_protocol_addr: *from.address.ip(),
        target_hardware_addr: EthernetAddress(if is_request { [0; 6] } else { to.mac }),
        target_protocol_addr: *to.address.ip(),
    };
    body.emit(&mut packet);
    let mac = if is_request { BROADCAST } else { to.mac };
    frame(from.mac, mac, EthernetProtocol::Arp, &packet.into_inner())
}

fn request(from: &Station, to: &Station) -> Vec<u8> {
    arp(ArpOperation::Request, from, to)
}

fn reply(from: &Station, to: &Station) -> Vec<u8> {
    arp(ArpOperation::Reply, from, to)
}

/// "Destination unreachable", about a datagram that `sender` sent.
fn icmp(code: u8, mtu: u16, sender: &Station) -> Vec<u8> {
    let header = [[3, code, 0, 0, 0, 0].as_slice(), &mtu.to_be_bytes()].concat();
    let mut packet =
        Icmpv4Packet::new_unchecked([&header, &udp(sender, &THEM, b"")[14..42]].concat());
    packet.fill_checksum();
    ip(&THEM, &US, IpProtocol::Icmp, &packet.into_inner())
}

#[test]
fn datagrams_of_every_length_are_the_frames_of_another_stack() {
    let (mut link, mut random) = (Link::with(&CONFIG), fastrand::Rng::with_seed(1));
    for len in 0..=1472 {
        let datagram: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
        let heard = link.hear(&udp(&THEM, &US, &datagram));
        assert_eq!(link.say(&THEM, &datagram), [udp(&US, &THEM, &datagram)]);
        if let Some((header, payload)) = datagram.split_first_chunk::<44>() {
            // SAFETY: the payload is not held.
            unsafe { link.send_run(&path(&THEM), &mut Single(header, payload)) }.unwrap();
            assert_eq!(link.sent(), [udp(&US, &THEM, &datagram)]);
        }
        assert_eq!(heard, [Heard::Datagram(path(&THEM), datagram)]);
    }
    assert_eq!(link.frames_mut().handed_back, 0);
}

#[test]
fn a_first_datagram_waits_for_arp_which_is_not_asked_too_often() {
    let mut link = Link::with(&CONFIG);
    assert_eq!(link.say(&THEM, b"one"), [request(&US, &THEM)]);
    assert!(link.say(&THEM, b"two").is_empty());
    link.poll(Instant::ZERO + Duration::from_millis(100), 1, &mut Ear::default());
    assert_eq!(link.say(&THEM, b"three"), [request(&US, &THEM)]);
    link.hear(&reply(&THEM, &US));
    assert_eq!(link.sent(), [udp(&US, &THEM, b"three")]);
}

#[test]
fn only_the_link_that_answers_arp_announces_and_replies() {
    for answers_arp in [true, false] {
        let config = changed(CONFIG, |it| it.answers_arp = answers_arp);
        let mut link = Link::new(&config).unwrap();
        link.flush();
        link.hear(&request(&THEM, &US));
        link.hear(&request(&THEM, &station(3, 1)));
        let answers = if answers_arp { vec![request(&US, &US), reply(&US, &THEM)] } else { vec![] };
        assert_eq!((link.sent(), link.frames_mut().handed_back), (answers, 2));
    }
}

#[test]
fn an_answer_that_finds_the_driver_full_is_sent_later() {
    let mut link = Link::with(&CONFIG);
    link.frames_mut().is_full = true;
    link.hear(&request(&THEM, &US));
    assert_eq!(link.prepare_wait(), Wait::Until(Instant::ZERO + Duration::from_micros(100)));
    link.frames_mut().is_full = false;
    assert_eq!((link.sent(), link.prepare_wait()), (vec![reply(&US, &THEM)], Wait::FOREVER));
}

#[test]
fn other_networks_are_reached_through_the_gateway() {
    let far = Station { mac: THEM.mac, address: "198.51.100.7:9".parse().unwrap() };
    assert!(!Link::with(&CONFIG).reaches(&path(&far)));
    let mut link = Link::with(&changed(CONFIG, |it| it.gateway = Some(*THEM.address.ip())));
    assert!(link.reaches(&path(&far)));
    assert_eq!(link.say(&far, b"hello"), [request(&US, &THEM)]);
    link.hear(&reply(&THEM, &US));
    assert_eq!(link.sent(), [udp(&US, &far, b"hello")]);
}

#[test]
fn a_supplied_neighbour_is_never_asked_for_changed_or_displaced() {
    let mut link = Link::with(&CONFIG);
    link.set_neighbour(*THEM.address.ip(), Some(THEM.mac)).unwrap();
    link.hear(&reply(&Station { mac: [2; 6], ..THEM }, &US));
    for host in 10..50 {
        link.hear(&reply(&station(host, 1), &US));
    }
    assert_eq!(link.say(&THEM, b"hello"), [udp(&US, &THEM, b"hello")]);

    let mut supply = |host| link.set_neighbour(Ipv4Addr::new(192, 0, 2, host), Some([2; 6]));
    assert_eq!((10..14).try_for_each(&mut supply), Ok(()));
    assert_eq!(supply(14), Err(Error::Limit("neighbours")));
    assert!(matches!(supply(255), Err(Error::Invalid(_))));
}

#[test]
fn frames_for_others_go_back_to_the_application() {
    let mut link = Link::with(&CONFIG);
    let others = [
        udp(&THEM, &station(2, 7001), b"another port"),
        udp(&THEM, &Station { mac: US.mac, ..station(3, 7000) }, b"another host"),
        udp(&THEM, &Station { mac: [2; 6], ..US }, b"another card"),
        ip(&THEM, &US, IpProtocol::Tcp, &[0; 20]),
        frame(THEM.mac, US.mac, EthernetProtocol::Ipv6, &[0; 40]),
        icmp(3, 0, &station(2, 7001)),
    ];
    assert!(others.iter().all(|frame| link.hear(frame).is_empty()));
    assert_eq!(link.frames_mut().handed_back, others.len());
}

#[test]
fn icmp_errors_name_the_peer() {
    let mut link = Link::with(&CONFIG);
    assert_eq!(link.hear(&icmp(3, 0, &US)), [Heard::Unreachable(path(&THEM))]);
    assert_eq!(link.hear(&icmp(4, 1280, &US)), [Heard::TooBig(path(&THEM), 1252)]);
}

#[test]
fn a_cut_or_damaged_frame_is_never_delivered() {
    let mut link = Link::with(&CONFIG);
    for whole in [udp(&THEM, &US, &[7; 41]), icmp(4, 1280, &US), request(&THEM, &US)] {
        assert!((0..whole.len()).all(|len| link.hear(&whole[..len]).is_empty()));
        // No checksum covers the sender's hardware address.
        for bit in (0..8 * whole.len()).filter(|bit| !(6..12).contains(&(bit / 8))) {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(link.hear(&damaged), [], "with bit {bit} flipped");
        }
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let at = |address: &str| changed(CONFIG, |it| it.address = address.parse().unwrap());
    for config in [
        at("0.0.0.0:7000"),
        at("192.0.2.255:7000"),
        at("192.0.2.2:0"),
        changed(CONFIG, |it| it.prefix_len = 33),
        changed(CONFIG, |it| it.gateway = Some(Ipv4Addr::new(198, 51, 100, 1))),
        changed(at("192.0.2.2:65535"), |it| it.spread = 1),
        changed(CONFIG, |it| it.mtu = 575),
        changed(CONFIG, |it| it.neighbours = 0),
    ] {
        let opened = Link::new(&config);
        assert!(matches!(opened, Err(Error::Invalid(_))), "{config:?}");
    }
}

/// A port that may have left a cache hook out.
struct Forgetful {
    card: DmaNic,
    cleans: bool,
    invalidates: bool,
}

// SAFETY: the simulated card touches the caller's memory only in a hook.
unsafe impl Dma for Forgetful {
    fn card(&self) -> Card {
        self.card.card()
    }

    fn map(&mut self, block: &[u8]) -> Result<u64, Error> {
        self.card.map(block)
    }

    fn clean(&mut self, lines: &[u8]) {
        self.cleans.then(|| self.card.clean(lines));
    }

    fn invalidate(&mut self, lines: &mut [u8]) {
        self.invalidates.then(|| self.card.invalidate(lines));
    }

    unsafe fn post_receive(&mut self, address: u64, capacity: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.card.post_receive(address, capacity) }
    }

    fn received(&mut self) -> Option<(usize, bool)> {
        self.card.received()
    }

    unsafe fn post_send(&mut self, address: u64, len: usize, checksum: Checksum) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.card.post_send(address, len, checksum) }
    }

    fn sent(&mut self) -> bool {
        self.card.sent()
    }

    fn flush(&mut self) {
        self.card.flush();
    }
}

#[test]
fn frames_pass_caches_that_are_not_coherent_only_with_both_hooks() {
    for (cleans, invalidates) in [(true, true), (false, true), (true, false)] {
        let network = Network::new(1);
        let switch = Switch::new(&network);
        let [mut from, mut to] = [1, 2].map(|node| {
            let card =
                Forgetful { card: switch.dma_nic(node, Interface::ETHERNET), cleans, invalidates };
            DmaFrames::new(Heap::leak(), card, &DmaConfig::SMALL).unwrap()
        });
        let passes = |&len: &usize| {
            let (frame, mut is_same) = (udp(&THEM, &US, &vec![len as u8; len]), false);
            from.send(frame.len(), Checksum::Complete, |room| room.copy_from_slice(&frame))
                .unwrap();
            from.flush();
            network.advance(Duration::from_millis(1));
            to.receive(1, |arrived, _| {
                is_same = arrived == frame;
                Owner::Endpoint
            });
            is_same
        };
        let passed = (0..=1472).step_by(92).filter(passes).count();
        assert_eq!(passed, if cleans && invalidates { 17 } else { 0 });
    }
}
