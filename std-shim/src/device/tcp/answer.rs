//! Takes calls. A caller is a stranger, with a small record and no buffer, until it is proven.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cambric_core::link::handshake::{Answer, Caller, Record};
use cambric_core::storage::Slab;
use cambric_hal::{Error, Incident, Instant, Path, PeerFault, Sink};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::greeting::{CROSSED, FrameReader, Hello, KEPT, Speaker};
use super::peers::Peer;
use super::poller::{Interest, Poller, Source};
use super::socket::Socket;
use super::{Tcp, failure, open_peer};
use crate::clock;
use crate::memory::System;

/// How long a stranger has to prove itself, and how long when others are waiting for its place.
const PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(500);
const CALLS_PER_POLL: usize = 32;

#[derive(Debug)]
struct Stranger {
    socket: Socket,
    from: SocketAddr,
    since: Instant,
    hellos: FrameReader,
    /// Drawn for this connection, so no other's hello has it.
    cookie: u64,
}

#[derive(Debug)]
pub(super) struct Doorway {
    listener: Socket,
    strangers: Slab<Option<Stranger>>,
    count: u32,
    /// The listener is out of the poller, because no call can be taken now.
    is_shut: bool,
    /// Given up when descriptors run out, so that a caller can still be told why it is refused.
    spare: Option<OwnedFd>,
}

impl Doorway {
    pub(super) fn new(
        listener: Socket,
        max_strangers: u32,
        poller: &Poller,
    ) -> Result<Self, Error> {
        poller.set(&listener, Source::Listener, Interest::Input).map_err(failure)?;
        let strangers = Slab::new(&System, max_strangers)?;
        let spare = Some(eventfd(0, EventfdFlags::CLOEXEC).map_err(failure)?);
        Ok(Self { listener, strangers, count: 0, is_shut: false, spare })
    }

    pub(super) fn has_timers(&self) -> bool {
        self.count > 0 || self.is_shut
    }

    fn stranger(&mut self, index: u32) -> Option<&mut Stranger> {
        self.strangers.get_mut(self.strangers.handle(index)?)?.as_mut()
    }

    fn take(&mut self, index: u32, poller: &Poller) -> Option<Stranger> {
        self.count -= 1;
        self.reopen(poller);
        self.strangers.remove(index)
    }

    fn reopen(&mut self, poller: &Poller) {
        if self.is_shut {
            self.is_shut = poller.set(&self.listener, Source::Listener, Interest::Input).is_err();
        }
    }

    fn shut(&mut self, poller: &Poller) {
        poller.remove(&self.listener);
        self.is_shut = true;
    }

    fn regain_spare(&mut self) -> bool {
        self.spare = self.spare.take().or_else(|| eventfd(0, EventfdFlags::CLOEXEC).ok());
        self.spare.is_some()
    }

    /// Hangs up on strangers who have had their time.
    pub(super) fn check_timers(&mut self, now: Instant, poller: &Poller, sink: &mut impl Sink) {
        let patience = if self.is_shut { PATIENCE_IN_A_CROWD } else { PATIENCE };
        for index in 0..if self.count > 0 { self.strangers.high_water() } else { 0 } {
            if self.stranger(index).is_some_and(|stranger| now.since(stranger.since) > patience) {
                self.take(index, poller);
                sink.count(Incident::Stranger);
            }
        }
        self.regain_spare();
        self.reopen(poller);
    }
}

impl Tcp {
    #[cold]
    pub(super) fn answer_door(&mut self, sink: &mut impl Sink) {
        for _ in 0..CALLS_PER_POLL {
            let doorway = &mut self.doorway;
            if doorway.count == doorway.strangers.capacity() {
                return doorway.shut(&self.poller);
            }
            match doorway.listener.accept() {
                Ok((socket, from)) => self.meet(socket, from, sink),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::MFILE | Errno::NFILE) if doorway.spare.take().is_some() => {}
                Err(_) => return doorway.shut(&self.poller),
            }
        }
    }

    fn meet(&mut self, socket: Socket, from: SocketAddr, sink: &mut impl Sink) {
        let Ok(random) = clock::seed() else { return };
        let Some((handle, place)) = self.doorway.strangers.acquire() else { return };
        let index = handle.index();
        socket.tune_if_near();
        socket.retry_within(self.policy.silence_timeout);
        let is_heard = self.poller.set(&socket, Source::Stranger(index), Interest::Input).is_ok();
        let (hellos, cookie) = (FrameReader::new(Speaker::Dialler), random as u64 | 1);
        *place = Some(Stranger { socket, from, since: self.now, hellos, cookie });
        self.doorway.count += 1;
        if is_heard {
            self.hear_stranger(index, sink);
        } else {
            self.doorway.take(index, &self.poller);
        }
    }

    #[cold]
    pub(super) fn hear_stranger(&mut self, index: u32, sink: &mut impl Sink) {
        let Some(stranger) = self.doorway.stranger(index) else { return };
        let Ok(count) = stranger.socket.hear(stranger.hellos.room()) else {
            // A caller whose call crossed ours hangs up like this, so it is not counted.
            return drop(self.doorway.take(index, &self.poller));
        };
        let say = |record| stranger.socket.say(&Speaker::Listener.frame(&record));
        match stranger.hellos.advance(count) {
            Ok(None) => return,
            Ok(Some(hello)) => match self.listener.hear(&hello, |it| it == stranger.cookie) {
                Answer::Challenge(caller) => match say(caller.challenge(stranger.cookie)) {
                    Ok(()) => return,
                    Err(_) => sink.count(Incident::Dropped),
                },
                Answer::Admit(caller) => {
                    let Some(stranger) = self.doorway.take(index, &self.poller) else { return };
                    return self.admit(stranger, &caller, sink);
                }
                answer @ Answer::Refuse(fault) => {
                    let _ = say(Record::refusal(hello.nonce(), hello.label(), fault));
                    let is_stranger = answer.is_for_stranger();
                    sink.count(if is_stranger { Incident::Stranger } else { Incident::Dropped });
                }
            },
            Err(fault) => {
                if fault == PeerFault::WrongVersion {
                    let _ = say(Record::refusal(0, 0, fault));
                }
                sink.count(Incident::Stranger);
            }
        }
        self.doorway.take(index, &self.poller);
    }

    fn admit(&mut self, stranger: Stranger, caller: &Caller, sink: &mut impl Sink) {
        let Stranger { socket, from, .. } = stranger;
        let Hello { origin, insists } = Hello::parse(caller.parameters());
        // Behind address translation, what a caller advertises may be another's address here.
        let mut place = from;
        if origin.place.ip() == from.ip() {
            place.set_port(origin.place.port());
        }
        let is_for_caller = |peer: &Peer| {
            let wanted = peer.ways.and_then(|ways| ways.address().incarnation());
            peer.place == place && wanted.is_none_or(|it| it.get() == origin.incarnation)
        };
        let is_for = |&slot: &u32| self.peers[slot as usize].as_ref().is_some_and(is_for_caller);
        let crossed = self.dialled.iter().find(is_for).filter(|_| origin != self.origin);
        let slot = match crossed {
            Some(_) if !insists && self.origin < origin => Err(caller.welcome(CROSSED)),
            Some(slot) => Ok(slot),
            None => self.make_slot(place, sink).ok_or(caller.refuse(PeerFault::Full)),
        };
        // If this is lost, reading the socket tells.
        let _ = socket.say(&Speaker::Listener.frame(&slot.err().unwrap_or(caller.welcome(KEPT))));
        if let Ok(slot) = slot {
            // Each end may give up its own call for the other's at the same moment. That is no
            // death, and the engine dials again after a close.
            if let Some(peer) = open_peer(&mut self.peers, slot) {
                peer.inbox.set_early_ending(PeerFault::Closed);
            }
            self.establish(slot, socket);
        }
    }

    fn make_slot(&mut self, place: SocketAddr, sink: &mut impl Sink) -> Option<u32> {
        if !self.doorway.regain_spare() {
            log::warn!("refused the TCP peer {place}: out of open files; raise ulimit -n");
            return None;
        }
        let peer = Peer::new(place, PeerFault::Closed).ok()?;
        let slot = sink.accept(&Path::Ip(place))?.0;
        *self.peers.reach(slot as usize).expect("slots are below max_peers") = Some(peer);
        Some(slot)
    }
}
