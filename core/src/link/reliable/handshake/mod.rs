//! Runs the [handshake](crate::link::handshake) over datagrams, and opens a connection at its end.
//!
//! A datagram is a record, perhaps the first bytes of the dialler's stream, and a checksum. The
//! dialler's connection id is its nonce.

mod answer;
mod cookies;
mod dial;
mod parameters;

use core::num::Wrapping;

use cambric_hal::{
    Address, Datagram, DatagramLimits, Error, Full, Keyed, Path, PeerFault, Secret, View,
};

use self::answer::Waiting;
use self::cookies::Cookies;
use self::dial::Dial;
use self::parameters::LinkParameters;
use super::ReliableConfig;
use super::congestion::Congestion;
use super::connections::Connections;
use super::nanos::Nanos;
use super::path_size::PathSize;
use super::peer::{Negotiated, Peer, ProbeTimer, State};
use super::wire::{self, CHECKSUM_LEN, HEADER_LEN, SLOT_BITS};
use crate::link::handshake::{Listener, Record};
use crate::storage::{Supply, Table};

/// Whether the first bytes of a dialler's stream go with the hello that has the cookie. That saves a
/// round trip, and costs a microcontroller more code than it is worth.
const HAS_EARLY_BYTES: bool = cfg!(feature = "fast-paths");
type EarlyBytes = heapless::Vec<u8, { if HAS_EARLY_BYTES { u8::MAX as usize } else { 0 } }>;

/// How late a report that nothing listens may come.
const REPORT_LIFE: Nanos = Nanos::micros(1_000_000);

// A refusal is no larger than anything that can provoke it.
const _: () = assert!(Record::REFUSAL_LEN + CHECKSUM_LEN <= HEADER_LEN);

pub(super) fn slot_of(connection: u64) -> u32 {
    connection as u32 & ((1 << SLOT_BITS) - 1)
}

/// Numbers that nobody can guess without the link's seed.
struct Random {
    hasher: Keyed,
    draws: Wrapping<u64>,
}

impl Random {
    fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.hasher.hash(&self.draws.0.to_le_bytes())
    }
}

/// Deals with peers that have no connection.
pub(super) struct Admission {
    listener: Listener,
    random: Random,
    cookies: Cookies,
    parameters: LinkParameters,
    /// By slot.
    dials: Table<Option<Dial>>,
    /// Answers that wait until the device has finished its poll.
    replies: Table<(Path, Record)>,
    /// Proven diallers that wait for a slot.
    callers: Table<Waiting>,
}

/// How many answers can wait for the end of a poll.
const fn max_replies(config: &ReliableConfig) -> usize {
    if config.max_peers < 256 { config.max_peers as usize } else { 256 }
}

/// How many diallers can be admitted in one poll.
const fn max_callers(config: &ReliableConfig) -> usize {
    max_replies(config).div_ceil(4)
}

impl Admission {
    pub(super) const fn footprint(config: &ReliableConfig) -> usize {
        Table::<Option<Dial>>::footprint(config.max_peers as usize)
            .saturating_add(Table::<(Path, Record)>::footprint(max_replies(config)))
            .saturating_add(Table::<Waiting>::footprint(max_callers(config)))
    }

    pub(super) fn reserve(
        supply: &mut Supply,
        config: &ReliableConfig,
        limits: DatagramLimits,
    ) -> Self {
        // A seed that repeats still gives each incarnation numbers of its own.
        let mut random = Random {
            hasher: Keyed::new(config.seed),
            draws: Wrapping(u64::from(config.incarnation.get()) << 32),
        };
        let drawn = Secret::new(random.draw().to_le_bytes());
        Self {
            listener: Listener {
                incarnation: config.incarnation,
                secret: Some(config.secret.unwrap_or(drawn)),
                job_key: config.key,
                admit_anyone: config.admit_anyone,
            },
            cookies: Cookies::new(Keyed::new(random.hasher.derive(b'c'))),
            parameters: LinkParameters::new(config, limits, random.draw() as u32),
            random,
            dials: Table::reserve(supply, config.max_peers as usize),
            replies: Table::reserve(supply, max_replies(config)),
            callers: Table::reserve(supply, max_callers(config)),
        }
    }

    /// The full address of a device at `path`.
    pub(super) fn address(&self, path: Path) -> Address {
        let Listener { incarnation, secret, .. } = self.listener;
        Address::full(path, incarnation, secret.expect("the link has a secret"))
    }

    pub(super) fn random(&mut self) -> u64 {
        self.random.draw()
    }

    fn reply(&mut self, to: &Path, record: Record) {
        // One that does not fit is as good as lost, and the peer asks again.
        let _ = self.replies.push((*to, record));
    }

    /// Says that there is no such connection here, and by the label whether we have restarted.
    pub(super) fn disown(&mut self, to: &Path, connection: u64) {
        self.reply(to, Record::refusal(connection, self.parameters.start.get(), PeerFault::Reset));
    }

    #[inline]
    pub(super) fn send_replies(&mut self, device: &mut impl Datagram) {
        while let Some((to, record)) = self.replies.pop() {
            let _ = send(device, &to, &record, &[]);
        }
    }

    #[inline]
    pub(super) fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    #[inline]
    pub(super) fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}

fn send(device: &mut impl Datagram, to: &Path, record: &Record, early: &[u8]) -> Result<(), Full> {
    let (record, early): (View<'_>, View<'_>) = (record.bytes().into(), early.into());
    device.send(to, &[record, early, wire::checksum(&[record, early])[..].into()])
}

impl Connections {
    pub(super) const NO_SLOT: Error = Error::Limit("the link's max_peers");

    /// Takes a datagram that belongs to no open connection. `None` means that it was of no use.
    #[cold]
    pub(super) fn receive_greeting(&mut self, from: &Path, datagram: &[u8]) -> Option<()> {
        let body = wire::verified(datagram)?;
        let record = Record::parse(body)?;
        if record.is_hello() {
            self.receive_hello(from, &record, body.get(Record::LEN..).unwrap_or_default())
        } else {
            self.receive_answer(&record).or_else(|| self.receive_reset(from, &record))
        }
    }

    /// The peer of an open connection has no such connection.
    fn receive_reset(&mut self, from: &Path, refusal: &Record) -> Option<()> {
        refusal.fault().filter(|&fault| fault == PeerFault::Reset)?;
        let is_refused =
            |peer: &Peer| peer.is_open() && peer.negotiated.remote_id == refusal.nonce();
        let slot = self.find(from, is_refused)?;
        let is_same = self.peers[slot as usize].negotiated.start == refusal.label();
        self.fail(slot, if is_same { PeerFault::Reset } else { PeerFault::Restarted });
        Some(())
    }

    /// Gives a closed slot its connection id, and returns that.
    fn begin(&mut self, slot: u32) -> u64 {
        let local_id = self.admission.random() << SLOT_BITS | u64::from(slot);
        // The engine's hello, which is written now, tells the peer this limit for good.
        let max_packet = self.admission.parameters.max_packet.get().into();
        self.peers[slot as usize].negotiated =
            Negotiated { local_id, max_packet, ..Negotiated::default() };
        local_id
    }

    fn establish(&mut self, slot: u32, theirs: &LinkParameters) {
        let ours = &self.admission.parameters;
        let peer = &mut self.peers[slot as usize];
        peer.negotiated = Negotiated {
            local_id: peer.negotiated.local_id,
            remote_id: theirs.connection.get(),
            start: theirs.start.get(),
            matures_at: REPORT_LIFE.after(self.now),
            checksums: ours.wants_checksum != 0 || theirs.wants_checksum != 0,
            window: ours.window.get().min(theirs.window.get()),
            frames: theirs.frames.get().min(LinkParameters::MAX_FRAMES).into(),
            max_packet: ours.max_packet.get().min(theirs.max_packet.get()).into(),
            ..Negotiated::default()
        };
        let agreed = ours.max_datagram.get().min(theirs.max_datagram.get()).into();
        let overhead = HEADER_LEN + CHECKSUM_LEN * usize::from(peer.negotiated.checksums);
        peer.size = PathSize::new(agreed, overhead as u32, peer.negotiated.window / 2);
        peer.congestion = Congestion::new(peer.size.payload, peer.negotiated.window);
        peer.state = State::Open;
        peer.probe_timer = ProbeTimer::default();
        peer.numbers.must_ask = false;
        self.schedule(slot);
    }
}
