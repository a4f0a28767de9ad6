//! Counters, the traffic class, pings, VLAN tags and IPv6.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use smoltcp::wire::{
    Icmpv4Repr, Icmpv6Packet, Icmpv6Repr, Ipv6Packet, Ipv6Repr, NdiscNeighborFlags, NdiscRepr,
};

use super::*;

#[test]
fn every_frame_that_is_dropped_is_counted_by_its_cause() {
    let mut link = Link::with(&CONFIG);
    let mut frame = udp(&THEM, &US, &[7; 100]);
    link.hear(&frame[..100]);
    frame[50] ^= 1;
    link.hear(&frame);
    link.hear(&udp(&THEM, &station(2, 7001), b"another port"));
    link.say(&THEM, &[0; 1473]);
    link.say(&THEM, &[0; 1000]);
    link.frames_mut().is_full = true;
    (0..9).for_each(|_| _ = link.hear(&request(&THEM, &US)));
    let Drops { bad_checksum, truncated, not_ours, too_long, no_neighbour, no_room, .. } =
        link.drops().unwrap();
    assert_eq!([bad_checksum, truncated, not_ours, too_long, no_neighbour, no_room], [1; 6]);
}

#[test]
fn the_traffic_class_is_sent_and_a_routers_mark_is_reported() {
    let with_class = |mut frame: Vec<u8>, dscp, ecn| {
        let mut packet = Ipv4Packet::new_unchecked(&mut frame[14..]);
        packet.set_dscp(dscp);
        packet.set_ecn(ecn);
        packet.fill_checksum();
        frame
    };
    let mut link = Link::with(&changed(CONFIG, |it| it.traffic_class = 46 << 2 | 2));
    let heard = link.hear(&with_class(udp(&THEM, &US, b"x"), 0, 3));
    assert_eq!(heard, [Heard::Marked, Heard::Datagram(path(&THEM), b"x".into())]);
    assert_eq!(link.say(&THEM, b"y"), [with_class(udp(&US, &THEM, b"y"), 46, 2)]);
}

#[test]
fn a_neighbour_that_changes_its_card_is_followed() {
    let (mut link, moved) = (Link::with(&CONFIG), Station { mac: [2; 6], ..THEM });
    for (station, news) in
        [(THEM, udp(&THEM, &US, b"")), (moved, reply(&moved, &US)), (THEM, udp(&THEM, &US, b""))]
    {
        link.hear(&news);
        assert_eq!(link.say(&THEM, b"hello"), [udp(&US, &station, b"hello")]);
    }
}

#[test]
fn only_the_link_that_answers_arp_answers_pings() {
    let icmp = |from, to, message: Icmpv4Repr<'_>| {
        let mut packet = vec![0; message.buffer_len()];
        message
            .emit(&mut Icmpv4Packet::new_unchecked(&mut packet), &ChecksumCapabilities::default());
        ip(from, to, IpProtocol::Icmp, &packet)
    };
    for (len, answers_arp) in [(0, true), (57, true), (1472, true), (56, false)] {
        let mut link = Link::with(&changed(CONFIG, |it| it.answers_arp = answers_arp));
        let (ident, seq_no, data) = (1, 2, &vec![9; len][..]);
        link.hear(&icmp(&THEM, &US, Icmpv4Repr::EchoRequest { ident, seq_no, data }));
        let answer = icmp(&US, &THEM, Icmpv4Repr::EchoReply { ident, seq_no, data });
        assert_eq!(link.sent().pop(), answers_arp.then_some(answer));
    }
}

#[test]
fn a_tagged_link_speaks_and_hears_only_on_its_vlan() {
    let tagged = |tag: u16, frame: Vec<u8>| {
        let mut frame = [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat();
        // Padding is not needed twice.
        frame.truncate(if frame.len() == 64 { 60 } else { usize::MAX });
        frame
    };
    let mut link = Link::with(&changed(CONFIG, |it| it.vlan = Some(0x6005)));
    assert_eq!(link.limits().max_datagram, 1468);
    assert_eq!(link.say(&THEM, &[1; 40]), [tagged(0x6005, request(&US, &THEM))]);
    link.hear(&tagged(5, reply(&THEM, &US)));
    assert_eq!(link.sent(), [tagged(0x6005, udp(&US, &THEM, &[1; 40]))]);
    let frame = udp(&THEM, &US, &[2; 40]);
    assert!(link.hear(&frame).is_empty() && link.hear(&tagged(6, frame.clone())).is_empty());
    assert_eq!(link.hear(&tagged(5, frame)), [Heard::Datagram(path(&THEM), vec![2; 40])]);
}

type Host6 = (Ipv6Addr, Mac);

const US_6: Host6 = (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2), US.mac);
const THEM_6: Host6 = (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0xab, 0xcd01), THEM.mac);
const CONFIG_6: EthernetConfig =
    EthernetConfig::new_ipv6(SocketAddrV6::new(US_6.0, 7000, 0, 0), 64);
const PATH_6: Path = Path::Ip(SocketAddr::new(IpAddr::V6(THEM_6.0), 9000));

fn ipv6(from: Host6, to: Host6, next_header: IpProtocol, body: &[u8]) -> Vec<u8> {
    let hop_limit = if next_header == IpProtocol::Udp { 64 } else { 255 };
    let mut packet = Ipv6Packet::new_unchecked(vec![0; 40 + body.len()]);
    Ipv6Repr { src_addr: from.0, dst_addr: to.0, next_header, payload_len: body.len(), hop_limit }
        .emit(&mut packet);
    packet.payload_mut().copy_from_slice(body);
    frame(from.1, to.1, EthernetProtocol::Ipv6, &packet.into_inner())
}

fn udp_6(from: Host6, to: Host6, datagram: &[u8]) -> Vec<u8> {
    let port = |host| if host == US_6 { 7000 } else { 9000 };
    let mut packet = vec![0; 8 + datagram.len()];
    UdpRepr { src_port: port(from), dst_port: port(to) }.emit(
        &mut UdpPacket::new_unchecked(&mut packet),
        &from.0.into(),
        &to.0.into(),
        datagram.len(),
        |room| room.copy_from_slice(datagram),
        &ChecksumCapabilities::default(),
    );
    ipv6(from, to, IpProtocol::Udp, &packet)
}

fn icmp_6(from: Host6, to: Host6, message: Icmpv6Repr<'_>) -> Vec<u8> {
    let mut packet = vec![0; message.buffer_len()];
    message.emit(
        &from.0,
        &to.0,
        &mut Icmpv6Packet::new_unchecked(&mut packet),
        &ChecksumCapabilities::default(),
    );
    ipv6(from, to, IpProtocol::Icmpv6, &packet)
}

fn solicitation(from: Host6, target: Host6) -> Vec<u8> {
    let [.., a, b, c] = target.0.octets();
    let group =
        Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00 | u16::from(a), u16::from_be_bytes([b, c]));
    let lladdr = Some(EthernetAddress(from.1).into());
    let message = NdiscRepr::NeighborSolicit { target_addr: target.0, lladdr };
    icmp_6(from, (group, [0x33, 0x33, 0xff, a, b, c]), Icmpv6Repr::Ndisc(message))
}

fn advertisement(from: Host6, to: Host6) -> Vec<u8> {
    let mut flags = NdiscNeighborFlags::OVERRIDE;
    flags.set(NdiscNeighborFlags::SOLICITED, !to.0.is_multicast());
    let lladdr = Some(EthernetAddress(from.1).into());
    let message = NdiscRepr::NeighborAdvert { flags, target_addr: from.0, lladdr };
    icmp_6(from, to, Icmpv6Repr::Ndisc(message))
}

#[test]
fn an_ipv6_link_announces_itself_finds_neighbours_and_answers_them() {
    let mut link = Link::new(&CONFIG_6).unwrap();
    let everyone = ("ff02::1".parse().unwrap(), [0x33, 0x33, 0, 0, 0, 1]);
    assert_eq!(link.sent(), [advertisement(US_6, everyone)]);
    assert!(link.reaches(&PATH_6) && !link.reaches(&path(&THEM)));
    link.send(&PATH_6, &[b"first"[..].into()]).unwrap();
    assert_eq!(link.sent(), [solicitation(US_6, THEM_6)]);
    link.hear(&advertisement(THEM_6, US_6));
    assert_eq!(link.sent(), [udp_6(US_6, THEM_6, b"first")]);
    link.hear(&solicitation(THEM_6, US_6));
    assert_eq!(link.sent(), [advertisement(US_6, THEM_6)]);

    let (ident, seq_no, data) = (1, 2, &[9; 57][..]);
    link.hear(&icmp_6(THEM_6, US_6, Icmpv6Repr::EchoRequest { ident, seq_no, data }));
    assert_eq!(link.sent(), [icmp_6(US_6, THEM_6, Icmpv6Repr::EchoReply { ident, seq_no, data })]);
}

#[test]
fn a_supplied_ipv6_neighbour_is_not_asked_for() {
    let mut link = Link::with(&CONFIG_6);
    link.set_ipv6_neighbour(THEM_6.0, Some(THEM_6.1)).unwrap();
    link.send(&PATH_6, &[b"first"[..].into()]).unwrap();
    assert_eq!(link.sent(), [udp_6(US_6, THEM_6, b"first")]);
}

#[test]
fn ipv6_datagrams_and_errors_are_those_of_another_stack() {
    let mut link = Link::with(&CONFIG_6);
    for len in (0..=link.limits().max_datagram).step_by(11) {
        let datagram = vec![len as u8; len];
        let frame = udp_6(THEM_6, US_6, &datagram);
        assert!(link.hear(&frame[..frame.len() - 1]).is_empty());
        let heard = link.hear(&frame);
        link.send(&PATH_6, &[datagram[..].into()]).unwrap();
        assert_eq!(link.sent(), [udp_6(US_6, THEM_6, &datagram)]);
        assert_eq!(heard, [Heard::Datagram(PATH_6, datagram)]);
    }
    let sent = udp_6(US_6, THEM_6, b"");
    let (header, data) =
        (Ipv6Repr::parse(&Ipv6Packet::new_unchecked(&sent[14..])).unwrap(), &sent[54..]);
    let too_big = Icmpv6Repr::PktTooBig { mtu: 1280, header, data };
    assert_eq!(link.hear(&icmp_6(THEM_6, US_6, too_big)), [Heard::TooBig(PATH_6, 1232)]);
    let refusal = Icmpv6Repr::DstUnreachable { reason: 4.into(), header, data };
    assert_eq!(link.hear(&icmp_6(THEM_6, US_6, refusal)), [Heard::Unreachable(PATH_6)]);
}
