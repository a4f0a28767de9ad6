//! Bare domains on cards that lend bursts, gather payloads and sum nothing.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;

use cambric_core::{BareConfig, BareDomain, Completion, Match, Options, ReadyEndpoint};
use cambric_hal::{Card, Checksum, Frame, Frames, Full, Instant, Owner, View};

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
    /// How many frames the card has not said that it is done with.
    unfinished: usize,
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

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        let (wire, mut frame) = (&mut *self.to.borrow_mut(), vec![0xdb; len]);
        fill(&mut frame);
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
        assert!(payload(0, LEN).as_ptr_range().contains(&rest.start().as_ptr().cast_const()));
        self.to.borrow_mut().gathered += rest.len();
        self.to.borrow_mut().unfinished += 1;
        self.send(len + rest.len(), checksum, |frame| {
            fill(&mut frame[..len]);
            rest.copy_to(&mut frame[len..]);
        })
    }

    fn gathering(&mut self) -> usize {
        self.to.borrow().unfinished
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
    nanos: u64,
}

impl Transfer {
    fn start(loses: Option<usize>, gathers: bool, spread: u8) -> Self {
        let wires = [(); 2].map(|()| Rc::new(RefCell::new(Wire { loses, ..Wire::default() })));
        let mut ends = [0, 1].map(|end: usize| {
            let host = end as u8 + 1;
            let mut config =
                BareConfig::large(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), 7000), 24);
            config.ethernet.spread = spread;
            let mut card = Card::new([2, 0, 0, 0, 0, host], 512);
            card.gathers = gathers;
            let nic = Nic { card, to: wires[end].clone(), from: wires[1 - end].clone() };
            let block = vec![MaybeUninit::uninit(); config.footprint::<Nic>()].leak();
            config.open(block, nic, host.into()).unwrap()
        });
        let [(sender, from), (receiver, to)] = &mut ends;
        let peer = sender.insert(from.addresses, &receiver.address(to.endpoint).unwrap()).unwrap();
        receiver.receive(to.endpoint, Match::tag(1), vec![0; LEN].leak(), Options::new()).unwrap();
        sender.send(from.endpoint, peer, 1, payload(0, LEN), Options::new()).unwrap();
        Self { ends, wires, nanos: 0 }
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
        let mut transfer = Transfer::start(loses, false, 0);
        transfer.assert_arrives();
        assert!(transfer.completion(0).is_some());
    }
}

#[test]
fn a_card_gathers_from_the_users_buffer_which_returns_only_when_the_card_is_done() {
    let mut transfer = Transfer::start(Some(101), true, 0);
    transfer.assert_arrives();
    assert!(transfer.wires[0].borrow().gathered > LEN / 10 * 8);
    transfer.wires[0].borrow_mut().unfinished = 1;
    assert!(transfer.completion(0).is_none());
    transfer.wires[0].borrow_mut().unfinished = 0;
    assert!(transfer.completion(0).is_some());
}

#[test]
fn data_is_spread_over_source_ports_and_answered_at_the_first() {
    let mut transfer = Transfer::start(Some(101), false, 3);
    transfer.assert_arrives();
    let [there, back] = transfer.wires.map(|wire| wire.take().ports);
    assert!(there.into_iter().eq((7000..=7003).map(|from| (from, 7000))));
    assert!(back.iter().all(|&(_, to)| to == 7000));
}
