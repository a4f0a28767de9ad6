//! Bare domains on cards that lend bursts, gather payloads or cut frames up.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ptr;
use std::rc::Rc;

use cambric_core::{BareConfig, BareDomain, Completion, Match, Options, Peer, ReadyEndpoint};
use cambric_hal::{Card, Checksum, Frame, Frames, Full, Instant, Owner, View};
use smoltcp::wire::{Ipv4Packet, UdpPacket};

use crate::rig::payload;

const LEN: usize = 1 << 20;

/// One direction of a cable.
#[derive(Default)]
struct Wire {
    frames: Vec<Vec<u8>>,
    count: usize,
    /// One frame in this many is lost.
    loses: Option<usize>,
    ports: BTreeSet<(u16, u16)>,
    /// The bytes that were gathered from the test's message.
    gathered: usize,
    /// The payloads that the card has not said that it is done with, and what they were.
    unfinished: Vec<(*const [u8], Vec<u8>)>,
    /// The bytes that it was given to cut up.
    segmented: usize,
}

struct Nic {
    card: Card,
    to: Rc<RefCell<Wire>>,
    from: Rc<RefCell<Wire>>,
}

impl Frames for Nic {
    fn card(&self) -> Card {
        self.card
    }

    fn send(
        &mut self,
        len: usize,
        sum: Checksum,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let (wire, mut frame) = (&mut *self.to.borrow_mut(), vec![0xdb; len]);
        assert!(len <= 1514);
        fill(&mut frame);
        if sum == Checksum::Partial {
            let mut ip = Ipv4Packet::new_checked(&mut frame[14..]).unwrap();
            let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
            UdpPacket::new_checked(ip.payload_mut()).unwrap().fill_checksum(&from, &to);
        }
        if let [8, 0, ..] = frame[12..] {
            let port = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
            wire.ports.insert((port(34), port(36)));
        }
        wire.count += 1;
        if !wire.loses.is_some_and(|every| wire.count.is_multiple_of(every)) {
            wire.frames.push(frame);
        }
        Ok(())
    }

    unsafe fn gather(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
        rest: View<'_>,
    ) -> Result<(), Full> {
        let (start, mut copy) = (rest.start().as_ptr().cast_const(), vec![0; rest.len()]);
        if payload(0, LEN).as_ptr_range().contains(&start) {
            self.to.borrow_mut().gathered += rest.len();
        }
        rest.copy_to(&mut copy);
        self.to.borrow_mut().unfinished.push((ptr::slice_from_raw_parts(start, rest.len()), copy));
        self.send(len + rest.len(), checksum, |frame| {
            fill(&mut frame[..len]);
            rest.copy_to(&mut frame[len..]);
        })
    }

    fn gathering(&mut self) -> usize {
        self.to.borrow().unfinished.len()
    }

    fn send_segmented(
        &mut self,
        len: usize,
        segment: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let mut long = vec![0xdb; len];
        fill(&mut long);
        let ip = Ipv4Packet::new_checked(&long[14..]).unwrap();
        assert!(len <= self.card.max_segmented && ip.verify_checksum());
        assert_eq!(UdpPacket::new_checked(ip.payload()).unwrap().payload().len(), len - 42);
        self.to.borrow_mut().segmented += len;
        long[42..].chunks(segment).try_for_each(|datagram| {
            self.send(42 + datagram.len(), Checksum::Partial, |frame| {
                frame.copy_from_slice(&[&long[..42], datagram].concat());
                UdpPacket::new_unchecked(&mut frame[34..]).set_len(8 + datagram.len() as u16);
                let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
                ip.set_total_len(28 + datagram.len() as u16);
                ip.fill_checksum();
            })
        })
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        self.receive_burst(budget, |burst| Frame::hand_over(burst, &mut take));
    }

    fn receive_burst(&mut self, _: usize, mut take: impl FnMut(&mut [Frame<'_>])) {
        let frames = std::mem::take(&mut self.from.borrow_mut().frames);
        take(&mut frames.iter().map(|frame| Frame::new(frame, false)).collect::<Vec<_>>());
    }
}

/// A long message on its way from the first end to the second.
struct Transfer {
    ends: [(&'static mut BareDomain<Nic>, ReadyEndpoint); 2],
    wires: [Rc<RefCell<Wire>>; 2],
    peer: Peer,
    nanos: u64,
}

impl Transfer {
    fn start(loses: Option<usize>, equip: fn(&mut Card), spread: u8) -> Self {
        let wires = [(); 2].map(|()| Rc::new(RefCell::new(Wire { loses, ..Wire::default() })));
        let mut ends = [0, 1].map(|end: usize| {
            let host = end as u8 + 1;
            let mut config =
                BareConfig::large(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), 7000), 24);
            config.ethernet.spread = spread;
            let mut card = Card::new([2, 0, 0, 0, 0, host], 512);
            equip(&mut card);
            let nic = Nic { card, to: wires[end].clone(), from: wires[1 - end].clone() };
            let block = vec![MaybeUninit::uninit(); config.footprint::<Nic>()].leak();
            config.open(block, nic, host.into()).unwrap()
        });
        let [(sender, from), (receiver, to)] = &mut ends;
        let peer = sender.insert(from.addresses, &receiver.address(to.endpoint).unwrap()).unwrap();
        receiver.receive(to.endpoint, Match::tag(1), vec![0; LEN].leak(), Options::new()).unwrap();
        sender.send(from.endpoint, peer, 1, payload(0, LEN), Options::new()).unwrap();
        Self { ends, wires, peer, nanos: 0 }
    }

    /// Polls for up to a tenth of a second, until an operation of this end has succeeded.
    fn completion(&mut self, end: usize) -> Option<Completion> {
        (0..10_000).find_map(|_| {
            self.nanos += 10_000;
            self.ends
                .iter_mut()
                .for_each(|(domain, _)| _ = domain.poll(Instant::from_nanos(self.nanos), 64));
            let (domain, own) = &mut self.ends[end];
            domain.next_completion(own.completions).unwrap().inspect(|done| done.result.unwrap())
        })
    }

    fn assert_arrives(&mut self) {
        assert!(self.completion(1).expect("it arrives").bytes() == payload(0, LEN));
        for (domain, own) in &mut self.ends {
            assert_eq!(domain.ethernet(own.endpoint).unwrap().drops().unwrap().bad_checksum, 0);
        }
    }
}

#[test]
fn a_long_message_arrives_whole_in_bursts_with_gaps() {
    for loses in [None, Some(7), Some(23), Some(101)] {
        let mut transfer = Transfer::start(loses, |_| (), 0);
        transfer.assert_arrives();
        assert!(transfer.completion(0).is_some());
    }
}

#[test]
fn a_card_gathers_from_the_users_buffer_which_returns_only_when_the_card_is_done() {
    let mut transfer = Transfer::start(Some(101), |card| card.gathers = true, 0);
    transfer.assert_arrives();
    assert!(transfer.wires[0].borrow().gathered > LEN / 10 * 8);
    transfer.wires[0].borrow_mut().unfinished.truncate(1);
    assert!(transfer.completion(0).is_none());
    transfer.wires[0].borrow_mut().unfinished.clear();
    assert!(transfer.completion(0).is_some());
}

#[test]
fn a_card_gathers_short_messages_from_the_links_buffers_which_are_not_reused_meanwhile() {
    let mut transfer = Transfer::start(None, |card| card.gathers = true, 0);
    transfer.assert_arrives();
    for round in 0..8 {
        transfer.wires[0].borrow_mut().unfinished.clear();
        // Together the rounds take more buffers than the link has.
        for number in 200 * round..200 * (round + 1) {
            let ([(sender, from), (receiver, to)], options) = (&mut transfer.ends, Options::new());
            let message = payload(number, 4000);
            receiver.receive(to.endpoint, Match::tag(1), vec![0; 4000].leak(), options).unwrap();
            sender.inject(from.endpoint, transfer.peer, 1, message, options).unwrap();
            assert!(transfer.completion(1).expect("it arrives").bytes() == message);
        }
        let unfinished = &transfer.wires[0].borrow().unfinished;
        assert!(unfinished.iter().map(|(_, copy)| copy.len()).sum::<usize>() > 200 * 4000);
        // SAFETY: the domain's block is never freed.
        assert!(unfinished.iter().all(|(payload, copy)| unsafe { &**payload } == copy));
    }
}

#[test]
fn the_end_that_was_dialled_sends_packets_of_the_full_size() {
    let mut transfer = Transfer::start(None, |_| (), 0);
    transfer.assert_arrives();
    transfer.completion(0).expect("the send ends");
    let ([(dialler, own), (dialled, its)], options) = (&mut transfer.ends, Options::new());
    let peer = dialled.insert(its.addresses, &dialler.address(own.endpoint).unwrap()).unwrap();
    let before = dialled.stats(its.endpoint).unwrap().packets_sent;
    dialler.receive(own.endpoint, Match::tag(2), vec![0; 8000].leak(), options).unwrap();
    dialled.send(its.endpoint, peer, 2, payload(1, 8000), options).unwrap();
    assert!(transfer.completion(0).expect("it arrives").bytes() == payload(1, 8000));
    let (dialled, its) = &mut transfer.ends[1];
    assert_eq!(dialled.stats(its.endpoint).unwrap().packets_sent, before + 1);
}

#[test]
fn a_card_cuts_long_frames_into_datagrams() {
    let cards: [fn(&mut Card); 2] = [
        |card| (card.finishes_checksums, card.max_segmented) = (true, usize::MAX),
        |card| (card.finishes_checksums, card.max_segmented) = (true, 10_000),
    ];
    for (equip, loses) in cards.into_iter().zip([None, Some(101)]) {
        let mut transfer = Transfer::start(loses, equip, 0);
        transfer.assert_arrives();
        assert!(transfer.wires[0].borrow().segmented > LEN / 10 * 8);
    }
}

#[test]
fn data_is_spread_over_source_ports_and_answered_at_the_first() {
    let mut transfer = Transfer::start(Some(101), |_| (), 3);
    transfer.assert_arrives();
    let [there, back] = transfer.wires.map(|wire| wire.take().ports);
    assert!(there.into_iter().eq((7000..=7003).map(|from| (from, 7000))));
    assert!(back.iter().all(|&(_, to)| to == 7000));
}
