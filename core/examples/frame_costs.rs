//! Two bare domains on a queue of frames in memory, for `tests/bare/count-frames` to count.
//!
//! `frame_costs SIZE BURST ROUNDS` sends bursts of messages, and polls both ends until each burst
//! has arrived. The cards have 1,500-byte frames and checksum offload.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4};

use cambric_core::{BareConfig, BareDomain, Buffer, Error, Match, Options, Peer, ReadyEndpoint};
use cambric_hal::{Card, Checksum, Frame, Frames, Full, Instant, Owner};

const DEPTH: usize = 512;
/// The most frames that are lent at once, as in a DPDK driver.
const BURST: usize = 32;
const FRAME: usize = 1514;
/// The time that each poll is taken to last.
const POLL_NANOS: u64 = 250;

struct Ring {
    frames: Box<[(usize, [u8; FRAME]); DEPTH]>,
    written: usize,
    read: usize,
}

struct Port {
    host: u8,
    to: &'static RefCell<Ring>,
    from: &'static RefCell<Ring>,
}

impl Frames for Port {
    fn card(&self) -> Card {
        let mut card = Card::new([2, 0, 0, 0, 0, self.host], DEPTH);
        card.finishes_checksums = true;
        card
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        let ring = &mut *self.to.borrow_mut();
        if ring.written - ring.read == DEPTH {
            return Err(Full);
        }
        let frame = &mut ring.frames[ring.written % DEPTH];
        frame.0 = len;
        fill(&mut frame.1[..len]);
        ring.written += 1;
        Ok(())
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        self.receive_burst(budget, |burst| Frame::hand_over(burst, &mut take));
    }

    fn receive_burst(&mut self, budget: usize, mut take: impl FnMut(&mut [Frame<'_>])) {
        let ring = &mut *self.from.borrow_mut();
        if ring.written == ring.read {
            return;
        }
        let mut burst = heapless::Vec::<_, BURST>::new();
        while ring.read != ring.written && burst.len() < budget.min(BURST) {
            let (len, frame) = &ring.frames[ring.read % DEPTH];
            let _ = burst.push(Frame::new(&frame[..*len], true));
            ring.read += 1;
        }
        take(&mut burst);
    }
}

struct End {
    domain: &'static mut BareDomain<Port>,
    own: ReadyEndpoint,
}

impl End {
    fn open(port: Port) -> Result<Self, Error> {
        let (address, seed) =
            (SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, port.host), 7000), port.host);
        let config = BareConfig::large(address, 24);
        let block = vec![MaybeUninit::uninit(); config.footprint::<Port>()].leak();
        config.open(block, port, seed.into()).map(|(domain, own)| Self { domain, own })
    }
}

struct Pair {
    sender: End,
    receiver: End,
    peer: Peer,
    nanos: u64,
    message: &'static [u8],
    rooms: Vec<Buffer>,
}

impl Pair {
    #[inline(never)]
    fn rounds(&mut self, count: usize) -> Result<(), Error> {
        let Self { sender, receiver, peer, nanos, message, rooms } = self;
        let (burst, options) = (rooms.len(), Options::new());
        for _ in 0..count {
            while let Some(room) = rooms.pop() {
                receiver.domain.receive(receiver.own.endpoint, Match::tag(1), room, options)?;
                match message.len() {
                    ..=64 => {
                        sender.domain.inject(sender.own.endpoint, *peer, 1, message, options)?
                    }
                    _ => {
                        _ = sender.domain.send(sender.own.endpoint, *peer, 1, *message, options)?
                    }
                }
            }
            while rooms.len() < burst {
                *nanos += POLL_NANOS;
                sender.domain.poll(Instant::from_nanos(*nanos), 64);
                receiver.domain.poll(Instant::from_nanos(*nanos), 64);
                while rooms.len() < burst
                    && let Some(done) = receiver.domain.next_completion(receiver.own.completions)?
                {
                    rooms.push(done.result.map(|()| done.buffer)?);
                }
                while message.len() > 64
                    && let Some(done) = sender.domain.next_completion(sender.own.completions)?
                {
                    done.result?;
                }
            }
        }
        Ok(())
    }
}

/// Callgrind counts the instructions inside this function, which it knows by name.
#[inline(never)]
fn counted_rounds(pair: &mut Pair, count: usize) -> Result<(), Error> {
    // The hint keeps this a call, rather than a jump that callgrind would not see the end of.
    std::hint::black_box(pair.rounds(count))
}

fn main() -> Result<(), Error> {
    let numbers: Vec<usize> = std::env::args().skip(1).filter_map(|it| it.parse().ok()).collect();
    let [size, burst, rounds] = numbers[..] else {
        return Err(Error::Invalid("the arguments are not SIZE BURST ROUNDS"));
    };
    let [there, back] = [(); 2].map(|()| {
        let frames = vec![(0, [0; FRAME]); DEPTH].try_into().expect("it has that length");
        &*Box::leak(Box::new(RefCell::new(Ring { frames, written: 0, read: 0 })))
    });
    let sender = End::open(Port { host: 1, to: there, from: back })?;
    let receiver = End::open(Port { host: 2, to: back, from: there })?;
    let address = receiver.domain.address(receiver.own.endpoint)?;
    let peer = sender.domain.insert(sender.own.addresses, &address)?;
    let message = &*(0..size).map(|at| (at % 251) as u8).collect::<Vec<_>>().leak();
    let rooms = (0..burst).map(|_| vec![0; size].leak().into()).collect();
    let mut pair = Pair { sender, receiver, peer, nanos: 0, message, rooms };
    pair.rounds(rounds)?;
    counted_rounds(&mut pair, rounds)?;
    assert!(pair.rooms.iter().all(|room| room[..] == *message), "a message is damaged");
    Ok(())
}
