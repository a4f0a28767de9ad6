//! Opens sessions, and tells a restart from a stale packet.
//!
//! Each side offers a random token and believes the other only when it sees that token echoed.
//! A hello that merely claims a new start is answered with a fresh token, so a delayed one from a
//! dead incarnation changes nothing. Afterwards every packet carries its receiver's token.

use cambric_hal::{Address, Capabilities, Incarnation, Path, PeerFault, Route, View};

use super::session::{Epoch, Phase, Session, SessionFlags};
use super::transmit::Word;
use super::{EndpointKind, Engine, Life};
use crate::address::ContactFlags;
use crate::events::Event;
use crate::features::RDMA;
use crate::handles::Peer;
use crate::storage::Handle;
use crate::wire::{Features, Greeting, Handshake, Hello, Packet, Stamp, Terms};

/// A flood of hellos gets no more answers than this at a time.
const MAX_HELLOS_QUEUED: u8 = 4;

/// What libfabric can be assumed to take.
const FOREIGN_TERMS: Terms = Terms { max_packet: u32::MAX, eager_bytes: 64 << 10, accesses: 64 };

/// A hello that is yet to be sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    greeting: Greeting,
    token: u32,
    echo: u32,
    /// Whom it answers, which need not be the session's peer.
    pub(super) to: Option<Incarnation>,
}

impl Epoch {
    fn learn(&mut self, peer: &Handshake) {
        (self.features, self.device_version) = (peer.features, peer.device_version);
        self.landing = peer.landing;
    }
}

impl Engine {
    /// Offers the session's token, and echoes the peer's if one has been seen.
    pub(super) fn offer_token(&mut self, session: u32, echo: u32) {
        let token = self.sessions[session].epoch.token;
        self.reply(session, Reply { greeting: Greeting::Offer, token, echo, to: None });
    }

    /// Sends a hello on a session whose tokens are agreed.
    pub(super) fn greet(&mut self, session: u32, greeting: Greeting) {
        let epoch = &self.sessions[session].epoch;
        self.reply(
            session,
            Reply { greeting, token: epoch.token, echo: epoch.peer_token, to: None },
        );
    }

    fn reply(&mut self, session: u32, reply: Reply) {
        if self.sessions[session].hellos_queued < MAX_HELLOS_QUEUED {
            self.note(session, Word::Hello(reply));
        }
    }

    pub(super) fn compose_handshake(&self, session: u32, reply: Reply) -> Handshake {
        let state = &self.sessions[session];
        let address = self.endpoints[state.endpoint].address;
        let mut features = Features::RECEIPTS | Features::CONNID | Features::READ_DECLINE;
        features.set(Features::DEVICE_READ, state.offers(Capabilities::READ));
        features.set(
            Features::DEVICE_WRITE,
            state.offers(Capabilities::WRITE | Capabilities::WRITE_IMMEDIATE),
        );
        let terms = Terms {
            max_packet: u32::try_from(state.route.max_packet).unwrap_or(u32::MAX),
            eager_bytes: self.limits.eager_bytes,
            accesses: self.limits.accesses_per_peer,
        };
        let Reply { greeting, token, echo, .. } = reply;
        Handshake {
            features,
            connid: address.incarnation().map_or(0, Incarnation::get),
            host_id: state.route.host_id,
            device_version: state.route.device_version,
            landing: self.endpoints[state.endpoint].landing(),
            hello: (!state.is_foreign()).then_some(Ok(Hello {
                greeting,
                is_sole: self.find_sibling(session, |_| true).is_none(),
                token,
                echo,
                terms,
                address,
            })),
        }
    }

    pub(super) fn on_handshake(&mut self, session: u32, bytes: View<'_>) {
        let Some(handshake) = Handshake::parse(bytes) else { return self.drop_packet(session) };
        match handshake.hello {
            Some(Ok(hello)) => self.on_hello(session, &handshake, &hello),
            Some(Err(_)) if self.sessions[session].phase == Phase::Greeting => {
                let answers = !self.sessions[session].has(SessionFlags::DIALLED);
                self.fail_session(session, PeerFault::WrongVersion.into());
                if answers {
                    self.flag(session, SessionFlags::LINGERS);
                    self.offer_token(session, 0);
                }
            }
            None if RDMA
                && self.is_from_foreign(session, Incarnation::new(handshake.connid), None) =>
            {
                let state = &mut self.sessions[session];
                state.epoch.learn(&handshake);
                self.flag(session, SessionFlags::GREETED | SessionFlags::ROUTE_DUE);
            }
            _ => self.drop_packet(session),
        }
    }

    fn on_hello(&mut self, session: u32, handshake: &Handshake, hello: &Hello) {
        let state = &self.sessions[session];
        let revives = hello.greeting == Greeting::Offer
            && self.endpoints[state.endpoint].life == Life::Enabled;
        match state.phase {
            Phase::Parting if revives => {
                self.sessions[session].flags.remove(SessionFlags::DIALLED);
                self.begin_epoch(session);
            }
            Phase::Parting | Phase::Resting => return self.drop_packet(session),
            _ if state.has(SessionFlags::CLOSE_DUE) => return self.drop_packet(session),
            _ => {}
        }
        let state = &self.sessions[session];
        let (epoch, established) = (&state.epoch, state.is_established());
        let to = hello.address.incarnation();
        let answer = |greeting, token| Reply { greeting, token, echo: hello.token, to };
        match hello.greeting {
            Greeting::Unknown if established && hello.echo == epoch.token => {
                self.on_forgotten(session, to)
            }
            Greeting::Unknown => self.drop_packet(session),
            _ if hello.echo == epoch.token => self.on_echo(session, handshake, hello),
            // The peer that we have agreed with answered a stale offer, and has not begun anew.
            Greeting::Offer if established && hello.token == epoch.peer_token => {
                self.drop_packet(session)
            }
            _ if established && hello.echo == epoch.candidate => {
                let candidate = epoch.candidate;
                self.replace_epoch(session, to);
                self.sessions[session].epoch.token = candidate;
                self.on_echo(session, handshake, hello);
            }
            Greeting::Offer if !established => {
                let offer = answer(Greeting::Offer, epoch.token);
                if self.identify(session, &hello.address) {
                    self.sessions[session].epoch.incarnation = to;
                    self.reply(session, offer);
                }
            }
            Greeting::Offer if hello.echo == 0 => {
                self.reply(session, answer(Greeting::Offer, epoch.candidate));
            }
            Greeting::Offer => self.drop_packet(session),
            Greeting::Agreed | Greeting::Ping => {
                if !established && !state.has(SessionFlags::DIALLED) && !state.has_operations() {
                    self.dismiss(session, true);
                }
                self.reply(session, answer(Greeting::Unknown, 0));
            }
        }
    }

    /// The peer has seen our token, so this hello is from the present.
    fn on_echo(&mut self, session: u32, handshake: &Handshake, hello: &Hello) {
        if self.sessions[session].phase == Phase::Greeting {
            if !self.identify(session, &hello.address) || self.upgrade(session, &hello.address) {
                return;
            }
            self.agree(session, handshake, hello);
        }
        let epoch = &mut self.sessions[session].epoch;
        if hello.token != epoch.peer_token {
            return self.drop_packet(session);
        }
        epoch.unanswered = 0;
        if hello.greeting != Greeting::Offer {
            self.confirm(session);
        }
        if hello.greeting != Greeting::Agreed {
            self.greet(session, Greeting::Agreed);
        }
    }

    fn agree(&mut self, session: u32, handshake: &Handshake, hello: &Hello) {
        self.learn_incarnation(session, hello.address.incarnation());
        let state = &mut self.sessions[session];
        let Terms { max_packet, eager_bytes, accesses } = hello.terms;
        let (max_packet, accesses) = (max_packet.max(Route::MIN_PACKET as u32), accesses.max(1));
        state.epoch.terms = Terms { max_packet, eager_bytes, accesses };
        state.epoch.learn(handshake);
        (state.epoch.inbound, state.epoch.outbound) =
            (Stamp::session(state.epoch.token), Stamp::session(hello.token));
        (state.epoch.peer_token, state.phase) = (hello.token, Phase::Agreed);
        if state.epoch.came_second && hello.is_sole {
            self.supersede_siblings(session);
        }
        self.flag(session, SessionFlags::ROUTE_DUE);
        // Until now the device may have heard from a slot that the peer gave up.
        self.tell_device_of_epoch(session);
    }

    /// The peer gave up its older sessions, in a partition or by restarting, so replies must not
    /// take those. They may still hold last words, so they are left for the device to end.
    fn supersede_siblings(&mut self, session: u32) {
        // One that is dialling or retiring keeps its place, or what waits on it would be overtaken.
        let is_older = |other: &Session| {
            matches!(other.phase, Phase::Agreed | Phase::Open)
                && !other.has(SessionFlags::SUPERSEDED)
        };
        let peer = self.sessions[session].peer;
        while let Some(older) = self.find_sibling(session, is_older) {
            self.flag(older, SessionFlags::SUPERSEDED | SessionFlags::PROBE_DUE);
            self.unbind_session(older);
            self.bind_session(older, peer);
            self.tick_wanted = true;
        }
    }

    /// The peer has the session too, so packets sent now cannot overtake the handshake.
    pub(super) fn confirm(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        if state.phase == Phase::Agreed {
            (state.phase, state.rested) = (Phase::Open, core::time::Duration::ZERO);
            self.flag(session, SessionFlags::GREETED | SessionFlags::ROUTE_DUE);
            self.grant_first_credit(session);
            self.on_session_open(session);
        }
    }

    /// Joins a session that came to us to a contact. Without room for one, it is turned away.
    pub(super) fn identify(&mut self, session: u32, advertised: &Address) -> bool {
        let Session { endpoint, peer, address, .. } = self.sessions[session];
        if peer.0 != Handle::NONE {
            return true;
        }
        match self.contact_for(endpoint, address.identity(), advertised) {
            Some(peer) => self.bind_session(session, peer),
            None => self.dismiss(session, false),
        }
        let open = self.find_sibling(session, |other| other.phase == Phase::Open);
        self.sessions[session].epoch.came_second = open.is_some();
        self.sessions[session].phase != Phase::Parting
    }

    /// Behind NAT two peers may advertise one address, so that is believed only if the peer came
    /// by it or the incarnation fits.
    pub(super) fn contact_for(
        &mut self,
        endpoint: u32,
        seen: Path,
        advertised: &Address,
    ) -> Option<Peer> {
        let vector = self.endpoints[endpoint].vector?;
        let claimed = self.book.find(vector, advertised.identity());
        let fits = |peer: &Peer| {
            let known = self.book.contacts[peer.0.index()].address.incarnation();
            known.is_none()
                || known == advertised.incarnation()
                || advertised.paths().any(|path| path == seen)
        };
        let by_name =
            if let Path::Shm { name, .. } = seen { Path::Shm { host: 0, name } } else { seen };
        let known = claimed
            .filter(fits)
            .or_else(|| self.book.find(vector, seen))
            .or_else(|| self.book.find(vector, by_name));
        let own = Address::new(seen).with_incarnation(advertised.incarnation());
        known.or_else(|| self.book.meet(vector, if claimed.is_some() { own } else { *advertised }))
    }

    /// Dials again if the peer has paths that its well-known address left out, and we have them too.
    fn upgrade(&mut self, session: u32, advertised: &Address) -> bool {
        let state = &self.sessions[session];
        let (dialled, ours) = (state.address, self.endpoints[state.endpoint].address);
        if !state.has(SessionFlags::DIALLED)
            || state.has(SessionFlags::UPGRADED)
            || dialled.incarnation().is_some()
        {
            return false;
        }
        let has_kind =
            |address: &Address, path: &Path| address.paths().any(|own| own.same_kind(path));
        let further =
            advertised.paths().filter(|path| has_kind(&ours, path) && !has_kind(&dialled, path));
        let fuller =
            further.fold(dialled, |address, path| address.with_path(path).unwrap_or(address));
        // Only a network address is a mere way in. One that names another path means that path.
        if fuller == dialled || !matches!(dialled.identity(), Path::Ip(_)) {
            return false;
        }
        self.drop_notes(session);
        self.begin_epoch(session);
        self.sessions[session].flags.insert(SessionFlags::UPGRADED);
        self.dial_address(session, fuller.with_incarnation(advertised.incarnation()));
        true
    }

    /// Records who is at the other end, and reports it if that is someone new.
    fn learn_incarnation(&mut self, session: u32, incarnation: Option<Incarnation>) {
        let Session { endpoint, peer, .. } = self.sessions[session];
        let contact = &mut self.book.contacts[peer.0.index()];
        let known = contact.address.incarnation();
        let was_pinned = contact.flags.contains(ContactFlags::PINNED);
        (contact.address, contact.fault) = (contact.address.with_incarnation(incarnation), None);
        if known.is_some() && known != incarnation {
            contact.flags.remove(ContactFlags::PINNED);
            // To a listener, a client that has an earlier one's address is just another client.
            if self.endpoints[endpoint].kind != EndpointKind::Listener {
                self.announce(endpoint, |endpoint| Event::PeerRestarted { endpoint, peer });
            }
            if was_pinned || self.find_sibling(session, Session::is_established).is_some() {
                self.fail_operations(session, PeerFault::Restarted.into(), true);
                self.fail_directed_receives(endpoint, peer, PeerFault::Restarted.into());
            }
            self.supersede_siblings(session);
        }
        // A dead incarnation's handshake must not finish later, and pass for a restart. If the
        // other is the living one, it dials again.
        let is_rival = |other: &Session| {
            other.phase == Phase::Greeting
                && other.epoch.incarnation.is_some_and(|it| Some(it) != incarnation)
        };
        while let Some(rival) = self.find_sibling(session, is_rival) {
            self.fail_session(rival, PeerFault::Reset.into());
        }
        let state = &mut self.sessions[session];
        state.epoch.incarnation = incarnation;
        if state.address.incarnation() != incarnation && state.offers(Capabilities::FOREIGN_PEERS) {
            state.address = state.address.with_incarnation(incarnation);
            self.flag(session, SessionFlags::OPEN_DUE);
        }
    }

    /// A request for a handshake, which Cambric and libfabric both send.
    pub(super) fn on_trigger(&mut self, session: u32, packet: &Packet<'_>) {
        let (state, sender) = (&self.sessions[session], packet.sender());
        let incarnation = sender.and_then(|sender| sender.incarnation());
        if state.is_foreign() {
            self.is_from_foreign(session, incarnation, sender);
        } else if state.phase == Phase::Greeting
            && sender.is_some_and(|sender| self.identify(session, &sender))
        {
            let token = self.sessions[session].epoch.token;
            self.reply(
                session,
                Reply { greeting: Greeting::Offer, token, echo: 0, to: incarnation },
            );
        }
    }

    /// Whether a plain v4 packet belongs to this session, which it may thereby open or restart.
    pub(super) fn is_from_foreign(
        &mut self,
        session: u32,
        claimed: Option<Incarnation>,
        sender: Option<Address>,
    ) -> bool {
        let state = &self.sessions[session];
        let is_current = claimed.is_none() || claimed == state.epoch.incarnation;
        match state.phase {
            Phase::Open if state.is_foreign() && is_current => return true,
            Phase::Open if state.is_foreign() && sender.is_some() && claimed != state.former => {
                self.sessions[session].former = state.epoch.incarnation;
                self.replace_epoch(session, claimed);
            }
            Phase::Greeting if state.offers(Capabilities::FOREIGN_PEERS) => {}
            _ => return false,
        }
        let address = sender.unwrap_or(self.sessions[session].address);
        if !self.identify(session, &address) {
            return false;
        }
        let incarnation = claimed.or(address.incarnation());
        self.learn_incarnation(session, incarnation);
        let state = &mut self.sessions[session];
        let number = |incarnation: Option<Incarnation>| incarnation.map_or(0, Incarnation::get);
        state.epoch.outbound =
            Stamp::incarnation(number(self.endpoints[state.endpoint].address.incarnation()));
        state.epoch.inbound = Stamp::incarnation(number(incarnation));
        (state.epoch.next_id, state.epoch.expected_id, state.epoch.terms) =
            ([0; 2], [0; 2], FOREIGN_TERMS);
        state.phase = Phase::Open;
        self.flag(session, SessionFlags::FOREIGN | SessionFlags::ROUTE_DUE);
        self.offer_token(session, 0);
        true
    }
}
