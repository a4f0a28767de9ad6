//! Links that send numbered packets and check those they get.
//!
//! A node is polled only when its signal fires or its deadline comes, so a lost wake-up stalls a
//! test.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_hal::{
    Address, Device, Error, Incident, Instant, Lent, Path, PeerSlot, Sink, Token, Verdict, View,
    ViewMut, Wait,
};
use cambric_hal_sim::{Conditions, Heap, Interface, Network};

use crate::offload::Offloading;

pub(crate) const MS: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const PING: usize = 8;
/// A device that spares the tests the link's checksum.
pub(crate) const CHECKED: Interface = Interface { checksummed: true, ..Interface::ETHERNET };

/// The payload of the packet with this number.
pub(crate) fn payload(number: u32, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; (1 << 20) + 256];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    &NOISE[number as usize % 251..][..len]
}

pub(crate) fn header(number: u32, len: usize) -> [u8; 8] {
    (u64::from(number) | (len as u64) << 32).to_le_bytes()
}

fn parse(header: &[u8]) -> (u32, usize) {
    let word = u64::from_le_bytes(header[..8].try_into().unwrap());
    (word as u32, (word >> 32) as usize)
}

/// The traffic on one slot.
#[derive(Default)]
pub(crate) struct Talk {
    /// The payload lengths still to send. They are cut to what the route takes.
    pub(crate) to_send: VecDeque<usize>,
    pub(crate) sent: u32,
    pub(crate) received: u32,
    pub(crate) received_bytes: usize,
    pub(crate) down: Option<Error>,
    /// The least number that the next packet, and the next bulk packet, can have.
    least: [u32; 2],
    bulk_offset: usize,
}

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) talks: Vec<Talk>,
    pub(crate) refuses: bool,
    pub(crate) echoes: bool,
    /// How many packets of [`PING`] bytes have come. Those are echoed if `answers_pings`.
    pub(crate) pings: u32,
    pub(crate) answers_pings: bool,
    pub(crate) held: usize,
    pub(crate) returns: Vec<Result<(), Error>>,
    pub(crate) incidents: Vec<Incident>,
    pub(crate) longest_piece: usize,
    pub(crate) most_parts: usize,
    pub(crate) bytes: usize,
    /// Slots that may have something to send.
    busy: Vec<usize>,
}

impl Log {
    pub(crate) fn count_of(&self, incident: Incident) -> usize {
        self.incidents.iter().filter(|&&other| other == incident).count()
    }

    /// Takes a packet, or a piece of a bulk one, which packets may overtake.
    fn take(&mut self, from: PeerSlot, header: &[u8], piece: Option<usize>, bytes: &[u8]) {
        let ((number, len), talk) = (parse(header), &mut self.talks[from.0 as usize]);
        let (least, offset) = (&mut talk.least[usize::from(piece.is_some())], piece.unwrap_or(0));
        assert!(number >= *least && talk.down.is_none(), "a packet is out of turn");
        if piece.is_some() {
            assert_eq!(offset, talk.bulk_offset, "a piece is out of turn");
            talk.bulk_offset = (offset + bytes.len()) % len;
        }
        assert!(bytes == &payload(number, len)[offset..][..bytes.len()], "a packet is damaged");
        talk.received_bytes += bytes.len();
        self.bytes += bytes.len();
        if offset + bytes.len() == len {
            talk.received += 1;
            *least = number + 1;
            self.pings += u32::from(len == PING);
            if self.echoes || self.answers_pings && len == PING {
                talk.to_send.push_back(len);
                self.busy.push(from.0 as usize);
            }
        }
    }
}

impl Sink for Log {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        (!self.refuses).then(|| {
            self.talks.push(Talk::default());
            PeerSlot(self.talks.len() as u32 - 1)
        })
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        assert_eq!(parse(&bytes).1, bytes.len() - 8, "a packet has the wrong length");
        self.take(from, &bytes, None, &bytes[8..]);
        Verdict::Taken
    }

    fn packet_in_parts(&mut self, from: PeerSlot, parts: &[View<'_>]) -> bool {
        let mut bytes = vec![0; parts.iter().map(|part| part.len()).sum()];
        parts.iter().fold(0, |at, part| at + part.copy_to(&mut bytes[at..]));
        // The others are left for the link to join.
        let is_taken = bytes.len().is_multiple_of(2);
        self.most_parts = self.most_parts.max(parts.len());
        is_taken && self.packet(from, bytes[..].into()) == Verdict::Taken
    }

    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        // Some rooms are shorter than a datagram, and some hold several.
        let (mut room, most) = ([0; 5000], [1000, 5000][parse(header).0 as usize % 2]);
        let filled = fill(ViewMut::from(&mut room[..most]).take(len));
        self.longest_piece = self.longest_piece.max(filled);
        self.take(from, header, Some(offset), &room[..filled]);
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        panic!("the link has connections")
    }

    fn immediate(&mut self, _: PeerSlot, _: u32, _: usize) -> Verdict {
        panic!("the link has no transfers")
    }

    fn done(&mut self, _: Token, result: Result<(), Error>) {
        self.held -= 1;
        self.returns.push(result);
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        let talk = &mut self.talks[peer.0 as usize];
        assert_eq!(talk.down.replace(cause), None, "a peer went down twice");
        talk.to_send.clear();
    }

    fn count(&mut self, incident: Incident) {
        self.incidents.push(incident);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mood {
    Polling,
    /// The engine is away, and something tends the link.
    Computing,
    Stopped,
}

pub(crate) struct Node {
    pub(crate) link: Reliable<Offloading>,
    pub(crate) log: Log,
    pub(crate) mood: Mood,
    pub(crate) heap: &'static Heap,
    pub(crate) footprint: usize,
    due: Instant,
}

impl Node {
    pub(crate) fn dial(&mut self, to: usize) -> usize {
        let slot = self.log.talks.len();
        self.log.talks.push(Talk::default());
        self.link.open(PeerSlot(slot as u32), &Address::new(Path::Node(to as u64))).unwrap();
        slot
    }

    pub(crate) fn queue(&mut self, slot: usize, lens: impl IntoIterator<Item = usize>) {
        self.log.talks[slot].to_send.extend(lens);
        self.log.busy.push(slot);
    }

    /// As [`queue`](Self::queue), ahead of what is queued already.
    pub(crate) fn send_first(&mut self, slot: usize, len: usize) {
        self.log.talks[slot].to_send.push_front(len);
        self.log.busy.push(slot);
    }

    fn send_queued(&mut self) {
        let Self { link, log: Log { busy, talks, held, .. }, .. } = self;
        busy.retain(|&slot| {
            let (talk, slot) = (&mut talks[slot], PeerSlot(slot as u32));
            while let Some(&len) = talk.to_send.front() {
                let (route, token) = (link.route(slot), Token(talk.sent));
                let len = len.min(route.max_bulk - 8);
                let (header, payload) = (header(talk.sent, len), payload(talk.sent, len).into());
                let sent = if len + 8 <= route.max_packet {
                    link.send(slot, &header, payload, false).map(|()| Lent::Copied)
                } else {
                    // SAFETY: the payload is static.
                    unsafe { link.lend(slot, &header, payload, None, token) }
                };
                let Ok(lent) = sent else { return true };
                *held += usize::from(lent == Lent::Held);
                talk.sent += 1;
                talk.to_send.pop_front();
            }
            false
        });
    }

    fn turn(&mut self, now: Instant) {
        assert!(self.heap.bytes_out() <= self.footprint);
        self.due = match self.mood {
            Mood::Stopped => Instant::NEVER,
            Mood::Computing => {
                self.link.tend(now, usize::MAX);
                now + 10 * MS
            }
            Mood::Polling => loop {
                self.link.poll(now, 64, &mut self.log);
                self.send_queued();
                if let Wait::Until(due) = self.link.prepare_wait() {
                    break due;
                }
            },
        };
    }
}

pub(crate) struct Rig {
    pub(crate) network: Network,
    pub(crate) nodes: Vec<Node>,
    /// Whether nodes that are started know their own delay, as none under an operating system does.
    pub(crate) is_prompt: bool,
}

impl Rig {
    pub(crate) fn new(seed: u64, conditions: Conditions) -> Self {
        println!("seed {seed}");
        let network = Network::new(seed);
        network.set_conditions(conditions);
        network.keep_trace(0);
        Self { network, nodes: Vec::new(), is_prompt: true }
    }

    /// Two nodes that have exchanged a packet on slot 0, which node 0 dialled.
    pub(crate) fn pair(seed: u64, conditions: Conditions, interface: Interface) -> Self {
        let mut rig = Self::new(seed, conditions);
        (0..2).for_each(|node| rig.start(node, interface, |_| ()));
        rig.connect(0, 1);
        rig
    }

    /// Starts the next node, or restarts an earlier one.
    pub(crate) fn start(
        &mut self,
        node: usize,
        interface: Interface,
        adjust: impl FnOnce(&mut ReliableConfig),
    ) {
        let device = self.network.lossy(node as u64, interface);
        let mut config = ReliableConfig::new(device.incarnation(), node as u128);
        (config.max_peers, config.send_buffers, config.receive_buffers) = (128, 1024, 1024);
        config.admit_anyone = true;
        adjust(&mut config);
        let heap = Heap::leak();
        let link = Reliable::new(heap, Offloading::new(device, self.is_prompt), &config).unwrap();
        let (footprint, mood) = (Reliable::<Offloading>::footprint(&config), Mood::Polling);
        let new = Node { link, log: Log::default(), mood, heap, footprint, due: Instant::ZERO };
        match self.nodes.get_mut(node) {
            Some(old) => *old = new,
            None => self.nodes.push(new),
        }
    }

    /// Dials, and waits until a packet has crossed. Returns the dialler's slot.
    pub(crate) fn connect(&mut self, from: usize, to: usize) -> usize {
        let (slot, before) = (self.nodes[from].dial(to), self.nodes[to].log.talks.len());
        // The packet is not to go with the hello, so that it times a round trip.
        self.until(60 * SECOND, |rig| rig.nodes[to].log.talks.len() > before);
        self.nodes[from].queue(slot, [8]);
        self.settle(from, slot);
        slot
    }

    /// Runs until all that a slot has queued is acknowledged.
    #[track_caller]
    pub(crate) fn settle(&mut self, node: usize, slot: usize) {
        self.until(60 * SECOND, |rig| rig.talk(node, slot).to_send.is_empty());
        self.until(60 * SECOND, |rig| rig.nodes[node].link.is_settled(PeerSlot(slot as u32)));
        assert_eq!(self.talk(node, slot).down, None);
    }

    pub(crate) fn talk(&self, node: usize, slot: usize) -> &Talk {
        &self.nodes[node].log.talks[slot]
    }

    /// Runs until `done`, and returns how long that took.
    #[track_caller]
    pub(crate) fn until(
        &mut self,
        limit: Duration,
        done: impl FnMut(&mut Self) -> bool,
    ) -> Duration {
        let start = self.network.now();
        assert!(self.run(limit, done), "not done after {limit:?}");
        self.network.now().since(start)
    }

    pub(crate) fn pass(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    fn run(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let end = self.network.now() + limit;
        self.nodes.iter_mut().for_each(|node| node.due = Instant::ZERO);
        loop {
            let now = self.network.now();
            for (index, node) in (0..).zip(&mut self.nodes) {
                if node.due <= now || node.mood == Mood::Polling && self.network.is_signalled(index)
                {
                    node.turn(now);
                }
            }
            if done(self) {
                return true;
            } else if now >= end {
                return false;
            }
            self.network.step(self.nodes.iter().map(|node| node.due).fold(end, Instant::min));
            // Events less than a microsecond apart are dealt with together.
            self.network.advance_to(now + Duration::from_micros(1));
        }
    }
}
