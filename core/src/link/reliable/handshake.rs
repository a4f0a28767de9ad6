//! How a session starts: `HELLO`, `CHALLENGE`, `HELLO` with the cookie, `WELCOME`.
//!
//! Each is signed with the job's key. The cookie is a keyed hash of the dialler's address and id,
//! so the acceptor remembers nothing until the dialler has shown that it holds the key and
//! receives at that address.

use core::hash::Hasher;

use cambric_hal::{
    Address, Datagram, DatagramLimits, Error, Full, Instant, Path, PeerFault, Route, Sink,
};
use siphasher::sip::SipHasher24;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::ReliableConfig;
use super::congestion::Congestion;
use super::greeting::{Greeting, Preamble, Reason, Terms};
use super::nanos::Nanos;
use super::path_size::PathSize;
use super::peer::{Peer, Session, State, Vigil};
use super::sessions::Sessions;
use super::wire::{self, MIN_DATAGRAM, SLOT_BITS, VERSION, kind};
use crate::storage::{Supply, Table};

/// A cookie is good for one or two periods of 2³³ ns, which is 8.6 s.
const COOKIE_PERIOD_BITS: u32 = 33;

pub(super) fn slot_of(session: u64) -> u32 {
    session as u32 & ((1 << SLOT_BITS) - 1)
}

/// Deals with peers that have no session.
pub(super) struct Door {
    key: [u8; 16],
    secret: SipHasher24,
    draws: u64,
    incarnation: u32,
    terms: Terms,
    /// Answers that wait until the device has finished its poll.
    replies: Table<(Path, Greeting)>,
    /// Proven diallers that wait for a slot.
    callers: Table<(Path, Greeting)>,
}

impl Door {
    pub(super) const fn footprint(config: &ReliableConfig) -> usize {
        2 * Table::<(Path, Greeting)>::footprint(config.max_replies())
    }

    pub(super) fn reserve(
        supply: &mut Supply,
        config: &ReliableConfig,
        limits: DatagramLimits,
    ) -> Self {
        let short = |count: usize| u16::try_from(count).unwrap_or(u16::MAX);
        // A quarter of the device's frames is left for acknowledgements and probes.
        let frames = (limits.receive_depth - limits.receive_depth / 4).clamp(1, 8192);
        let terms = Terms {
            window: config.window.into(),
            frames: short(frames).into(),
            max_datagram: short(limits.max_datagram).into(),
            max_packet: short(config.max_packet as usize).into(),
            wants_checksum: u16::from(!limits.checksummed).into(),
        };
        let mut secret = SipHasher24::new_with_key(&config.seed.to_le_bytes());
        secret.write(&config.key);
        secret.write(config.incarnation.get().as_bytes());
        Self {
            key: config.key,
            secret,
            draws: 0,
            incarnation: config.incarnation.get(),
            terms,
            replies: Table::reserve(supply, config.max_replies()),
            callers: Table::reserve(supply, config.max_replies()),
        }
    }

    fn secret_hash(&self, parts: &[&[u8]]) -> u64 {
        let mut hasher = self.secret;
        parts.iter().for_each(|part| hasher.write(part));
        hasher.finish()
    }

    pub(super) fn random(&mut self) -> u64 {
        self.draws += 1;
        self.secret_hash(&[self.draws.as_bytes()])
    }

    fn cookie(&self, from: &Path, session: u64, now: Instant, age: u64) -> u64 {
        let period = (now.as_nanos() >> COOKIE_PERIOD_BITS).wrapping_sub(age);
        self.secret_hash(&[Address::new(*from).as_bytes(), [session, period].as_bytes()]) | 1
    }

    pub(super) fn greeting(&self, kind: u8, session: u64, value: u64) -> Greeting {
        let mut greeting = self.unsigned(kind, session);
        (greeting.value, greeting.terms) = (value.into(), self.terms);
        Greeting { signature: greeting.signature_by(&self.key), ..greeting }
    }

    fn unsigned(&self, kind: u8, session: u64) -> Greeting {
        let preamble = Preamble {
            kind,
            reason: 0,
            oldest_version: VERSION,
            newest_version: VERSION,
            incarnation: self.incarnation.into(),
            session: session.into(),
        };
        Greeting { preamble, ..Greeting::new_zeroed() }
    }

    fn reply(&mut self, to: &Path, greeting: Greeting) {
        // One that does not fit is as good as lost, and the peer asks again.
        let _ = self.replies.push((*to, greeting));
    }

    /// Says that there is no such session here.
    pub(super) fn disown(&mut self, to: &Path, session: u64) {
        self.refuse(to, session, Reason::NoSession);
    }

    fn refuse(&mut self, to: &Path, session: u64, reason: Reason) {
        let mut refusal = self.unsigned(kind::REFUSAL, session);
        refusal.preamble.reason = reason as u8;
        self.reply(to, refusal);
    }

    #[inline]
    pub(super) fn send_replies(&mut self, device: &mut impl Datagram) {
        while let Some((to, greeting)) = self.replies.pop() {
            let _ = send_greeting(device, &to, &greeting);
        }
    }

    #[inline]
    pub(super) fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}

pub(super) fn send_greeting(
    device: &mut impl Datagram,
    to: &Path,
    greeting: &Greeting,
) -> Result<(), Full> {
    let is_refusal = greeting.preamble.kind == kind::REFUSAL;
    let body = if is_refusal { greeting.preamble.as_bytes() } else { greeting.as_bytes() }.into();
    device.send(to, &[body, wire::checksum(&[body])[..].into()])
}

impl Sessions {
    /// Starts a session in a closed slot.
    pub(super) fn dial(&mut self, slot: u32, path: Path) {
        let local_id = self.door.random() << SLOT_BITS | u64::from(slot);
        let peer = &mut self.peers[slot as usize];
        let least = Route::MIN_PACKET as u32;
        peer.session = Session { local_id, max_packet: least, ..Session::default() };
        (peer.state, peer.vigil.probing, peer.numbers.must_ask) = (State::Dialling(0), true, true);
        self.set_path(slot, Some(path));
        self.ready.join(&mut self.peers, slot);
    }

    /// Takes a datagram that belongs to no open session. `None` means that it was of no use.
    #[cold]
    pub(super) fn receive_greeting(&mut self, from: &Path, datagram: &[u8]) -> Option<()> {
        let body = wire::verified(datagram)?;
        let (preamble, _) = Preamble::read_from_prefix(body).ok()?;
        let session = preamble.session.get();
        let speaks_ours = (preamble.oldest_version..=preamble.newest_version).contains(&VERSION);
        if preamble.kind == kind::REFUSAL {
            return self.receive_refusal(from, &preamble);
        } else if preamble.kind == kind::HELLO && !speaks_ours {
            self.door.refuse(from, session, Reason::WrongVersion);
            return None;
        }
        let (greeting, _) = Greeting::read_from_prefix(body).ok()?;
        if greeting.signature.get() != greeting.signature_by(&self.door.key).get() {
            self.counts.strangers += 1;
            if preamble.kind == kind::HELLO {
                self.door.refuse(from, session, Reason::WrongKey);
            }
            return Some(());
        }
        match preamble.kind {
            _ if !speaks_ours || !is_workable(&greeting.terms) => return None,
            kind::HELLO => self.receive_hello(from, greeting),
            kind::CHALLENGE => self.receive_challenge(&greeting)?,
            kind::WELCOME => {
                let slot = self.dialler(session)?;
                self.establish(slot, &greeting, greeting.value.get());
            }
            _ => return None,
        }
        Some(())
    }

    fn dialler(&self, session: u64) -> Option<u32> {
        let peer = self.peers.get(slot_of(session) as usize)?;
        let dialling = matches!(peer.state, State::Dialling(_));
        (dialling && peer.session.local_id == session).then_some(slot_of(session))
    }

    fn receive_hello(&mut self, from: &Path, hello: Greeting) {
        let session = hello.preamble.session.get();
        let cookie = |age| self.door.cookie(from, session, self.now, age);
        let known = |peer: &Peer| peer.session.accepted && peer.session.remote_id == session;
        let waiting = |(_, other): &(Path, Greeting)| other.preamble.session.get() == session;
        let reply = if (0..2).all(|age| cookie(age) != hello.value.get()) {
            self.door.greeting(kind::CHALLENGE, session, cookie(0))
        } else if let Some(slot) = self.find(from, known) {
            self.door.greeting(kind::WELCOME, session, self.peers[slot as usize].session.local_id)
        } else if !self.door.callers.iter().any(waiting)
            && self.door.callers.push((*from, hello)).is_ok()
        {
            return;
        } else {
            // The engine is not polling. The same challenge again says that we live.
            self.door.greeting(kind::CHALLENGE, session, hello.value.get())
        };
        self.door.reply(from, reply);
    }

    fn receive_challenge(&mut self, challenge: &Greeting) -> Option<()> {
        let slot = self.dialler(challenge.preamble.session.get())?;
        let (peer, cookie) = (&mut self.peers[slot as usize], challenge.value.get());
        peer.vigil.silence = Nanos(0);
        if !matches!(peer.state, State::Dialling(known) if known == cookie) {
            peer.state = State::Dialling(cookie);
            (peer.vigil, peer.numbers.must_ask) =
                (Vigil { probing: true, ..Vigil::default() }, true);
            self.ready.join(&mut self.peers, slot);
        }
        Some(())
    }

    fn receive_refusal(&mut self, from: &Path, refusal: &Preamble) -> Option<()> {
        let session = refusal.session.get();
        if refusal.reason != Reason::NoSession as u8 {
            self.fail(self.dialler(session)?, Reason::fault(refusal.reason));
            return Some(());
        }
        let refused = |peer: &Peer| peer.is_open() && peer.session.remote_id == session;
        let slot = self.find(from, refused)?;
        let same = self.peers[slot as usize].session.incarnation == refusal.incarnation.get();
        self.fail(slot, if same { PeerFault::Reset } else { PeerFault::Restarted });
        Some(())
    }

    /// Asks the engine for a slot for each proven dialler.
    #[cold]
    pub(super) fn admit_callers(&mut self, sink: &mut impl Sink) {
        self.door.callers.reverse();
        while let Some((from, hello)) = self.door.callers.pop() {
            let session = hello.preamble.session.get();
            let Some(slot) = sink.accept(&from) else {
                self.door.refuse(&from, session, Reason::Full);
                continue;
            };
            if self.peers.reach(slot.0 as usize).is_none() {
                self.door.refuse(&from, session, Reason::Full);
                sink.down(slot, Self::NO_SLOT);
                continue;
            }
            self.forget(slot.0, PeerFault::Reset.into());
            self.dial(slot.0, from);
            self.establish(slot.0, &hello, session);
            let peer = &mut self.peers[slot.0 as usize];
            // A delayed copy of a `HELLO` has no dialler behind it, which a probe reveals.
            (peer.session.accepted, peer.vigil.probing) = (true, true);
            let welcome = self.door.greeting(kind::WELCOME, session, peer.session.local_id);
            self.door.reply(&from, welcome);
        }
    }

    pub(super) const NO_SLOT: Error = Error::Limit("the link's max_peers");

    fn establish(&mut self, slot: u32, greeting: &Greeting, remote_id: u64) {
        let (ours, theirs) = (&self.door.terms, &greeting.terms);
        let peer = &mut self.peers[slot as usize];
        peer.session = Session {
            local_id: peer.session.local_id,
            remote_id,
            incarnation: greeting.preamble.incarnation.get(),
            accepted: false,
            checksums: ours.wants_checksum != 0 || theirs.wants_checksum != 0,
            window: ours.window.get().min(theirs.window.get()),
            frames: theirs.frames.get().min(8192).into(),
            max_packet: ours.max_packet.get().min(theirs.max_packet.get()).into(),
        };
        peer.size = PathSize::new(ours.max_datagram.get().min(theirs.max_datagram.get()).into());
        peer.congestion = Congestion::new(peer.max_payload(), peer.session.window);
        (peer.state, peer.vigil, peer.numbers.must_ask) = (State::Open, Vigil::default(), false);
        self.ready.join(&mut self.peers, slot);
    }
}

fn is_workable(terms: &Terms) -> bool {
    terms.window.get() >= ReliableConfig::MIN_WINDOW
        && terms.frames.get() > 0
        && u32::from(terms.max_datagram.get()) >= MIN_DATAGRAM
        && usize::from(terms.max_packet.get()) >= Route::MIN_PACKET
}
