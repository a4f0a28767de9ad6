//! Calls a peer.

use std::mem;
use std::time::Duration;

use cambric_core::link::handshake::{Dialler, Progress, Ways};
use cambric_hal::{Error, Instant, Path, PeerFault};
use rustix::io::Errno;

use super::greeting::{CROSSED, FrameReader, Hello, Speaker};
use super::peers::{Peer, Stage};
use super::poller::{Interest, Source};
use super::socket::Socket;
use super::stream::Stream;
use super::{Tcp, failure, open_peer};
use crate::clock;

const MAX_REDIALS: u8 = 4;
/// Time for a call that crossed ours to arrive.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// How often a call that gets no answer is repeated.
const REPEAT_PAUSE: Duration = Duration::from_millis(200);

/// A connection that the kernel is making. It repeats a lost request only after seconds, and knows
/// only one of the peer's addresses, so other sockets try meanwhile. The first on each way stays,
/// in case the path is merely long.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) first: Socket,
    first_way: u32,
    /// By their ways.
    later: Vec<(u32, Socket)>,
    repeat_at: Option<Instant>,
}

/// The handshake on a socket that has connected.
#[derive(Debug)]
pub(super) struct Greeting {
    dialler: Dialler,
    hello: Hello,
    way: u32,
    answers: FrameReader,
}

impl Greeting {
    fn frame(&self) -> impl AsRef<[u8]> + use<> {
        Speaker::Dialler.frame(&self.dialler.hello(self.way, self.hello.emit()))
    }
}

/// Why a call has ended.
enum Setback {
    /// It must be made again. No packet has been sent yet, so that is safe.
    Again,
    /// This way has failed.
    Way(u32, PeerFault),
    /// This host has.
    Own(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

impl Tcp {
    fn ways(&mut self, slot: u32) -> Option<&mut Ways> {
        open_peer(&mut self.peers, slot)?.ways.as_mut()
    }

    /// Starts to connect by the slot's next way.
    fn connect(&mut self, slot: u32) -> Option<(u32, Result<Socket, Errno>)> {
        let ways = self.ways(slot)?;
        let way = ways.advance();
        let Path::Ip(place) = ways.path(way)? else { return None };
        let socket = Socket::dial(self.config.bind.ip(), place, self.config.traffic_class);
        let watch = |socket: Socket| {
            socket.retry_within(self.policy.silence_timeout);
            self.poller.set(&socket, Source::Peer(slot), Interest::InputAndRoom).map(|()| socket)
        };
        Some((way, socket.and_then(watch)))
    }

    /// Starts a call. An error is this host's own; the peer's faults are left for a poll.
    pub(super) fn dial(&mut self, slot: u32) -> Result<(), Error> {
        match self.connect(slot).zip(open_peer(&mut self.peers, slot)) {
            Some(((first_way, Ok(first)), peer)) => {
                let call = Call { first, first_way, later: Vec::new(), repeat_at: None };
                peer.stage = Stage::Connecting(call);
                peer.silence = None;
                self.dialled.insert(slot);
                self.watched.insert(slot);
                Ok(())
            }
            Some(((_, Err(errno)), _)) if is_shortage(errno) => Err(failure(errno)),
            Some(((way, Err(_)), _)) => self.fail_way(slot, way, PeerFault::Unreachable),
            None => Ok(()),
        }
    }

    /// Calls by the ways that are left, if any.
    fn fail_way(&mut self, slot: u32, way: u32, fault: PeerFault) -> Result<(), Error> {
        match self.ways(slot).map(|ways| ways.fail(way, fault)) {
            Some(Err(fault)) => self.fail(slot, fault.into()),
            _ => self.dial(slot)?,
        }
        Ok(())
    }

    /// Tries from a fresh socket, if the slot's call has gone unanswered for long enough.
    pub(super) fn repeat_call(&mut self, slot: u32) {
        let now = self.now;
        let Some(Peer { stage: Stage::Connecting(call), ways: Some(ways), .. }) =
            open_peer(&mut self.peers, slot)
        else {
            return;
        };
        if now < *call.repeat_at.get_or_insert(now + REPEAT_PAUSE) {
            return;
        } else if let Err(fault) = ways.check(now) {
            return self.fail(slot, fault.into());
        }
        call.repeat_at = Some(now + REPEAT_PAUSE);
        if let Some((way, Ok(socket))) = self.connect(slot)
            && let Some(Peer { stage: Stage::Connecting(call), .. }) =
                open_peer(&mut self.peers, slot)
        {
            let mut has_first = way == call.first_way;
            call.later.retain(|&(other, _)| other != way || !mem::replace(&mut has_first, true));
            call.later.push((way, socket));
        }
    }

    #[cold]
    pub(super) fn continue_call(&mut self, slot: u32) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let next = match mem::replace(&mut peer.stage, Stage::Paused(Instant::ZERO)) {
            Stage::Connecting(call) => self.say_hello(slot, call),
            Stage::Greeting(socket, greeting) => hear_answer(socket, greeting),
            other => Ok(other),
        };
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        match next {
            Ok(Stage::Established(socket)) => {
                socket.set_keep_alive(false);
                self.establish(slot, socket);
            }
            Ok(stage) => peer.stage = stage,
            Err(Setback::Again) if peer.redials < MAX_REDIALS => {
                peer.redials += 1;
                peer.stage = Stage::Paused(self.now + REDIAL_PAUSE);
            }
            Err(Setback::Again) => self.fail(slot, PeerFault::Unreachable.into()),
            Err(Setback::Way(way, fault)) => {
                self.fail_way(slot, way, fault).unwrap_or_else(|own| self.fail(slot, own));
            }
            Err(Setback::Own(cause)) => self.fail(slot, cause),
        }
    }

    /// Greets on the first of the call's sockets that has connected.
    fn say_hello(&self, slot: u32, mut call: Call) -> Result<Stage, Setback> {
        let Some(Peer { ways: Some(ways), redials, .. }) = &self.peers[slot as usize] else {
            return Err(Setback::Again);
        };
        let dialler = Dialler::new(ways.address(), &self.config.key, clock::seed()? as u64);
        let hello = Hello { origin: self.origin, insists: *redials > 0 };
        let answers = FrameReader::new(Speaker::Listener);
        let mut greeting = Greeting { dialler, hello, way: 0, answers };
        let mut is_said = |way, socket: &Socket| {
            greeting.way = way;
            let frame = greeting.frame();
            match socket.write(&[frame.as_ref().into()]) {
                Ok(0) => Ok(false),
                Ok(count) if count == frame.as_ref().len() => Ok(true),
                _ => Err(Setback::Way(way, PeerFault::Unreachable)),
            }
        };
        let socket = 'connected: {
            if is_said(call.first_way, &call.first)? {
                break 'connected call.first;
            }
            for (index, (way, socket)) in call.later.iter().enumerate() {
                if is_said(*way, socket)? {
                    break 'connected call.later.swap_remove(index).1;
                }
            }
            return Ok(Stage::Connecting(call));
        };
        socket.tune_if_near();
        // The peer may not answer for as long as it computes, and its host may fail meanwhile.
        socket.set_keep_alive(true);
        self.poller.set(&socket, Source::Peer(slot), Interest::Input).map_err(failure)?;
        Ok(Stage::Greeting(socket, greeting))
    }

    /// Gives a slot its connection, whichever end made the call, and sends what has waited for it.
    pub(super) fn establish(&mut self, slot: u32, socket: Socket) {
        if let Some(peer) = open_peer(&mut self.peers, slot) {
            socket.retry_within(self.policy.silence_timeout);
            peer.stage = Stage::Established(socket);
            peer.silence = None;
            self.dialled.remove(slot);
            self.listen_to(slot);
            self.write(slot);
        }
    }
}

fn is_shortage(errno: Errno) -> bool {
    matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC)
}

/// The call's next stage. A peer hangs up on a caller that computed for too long in the midst of
/// its greeting.
fn hear_answer(socket: Socket, mut greeting: Greeting) -> Result<Stage, Setback> {
    let count = socket.hear(greeting.answers.room()).or(Err(Setback::Again))?;
    let progress = match greeting.answers.advance(count) {
        Ok(Some(answer)) => greeting.dialler.hear(&answer),
        Ok(None) => Progress::Waiting,
        Err(fault) => Progress::Refused(fault),
    };
    match progress {
        Progress::Challenged if socket.say(greeting.frame().as_ref()).is_err() => {
            Err(Setback::Again)
        }
        Progress::Challenged | Progress::Waiting => Ok(Stage::Greeting(socket, greeting)),
        Progress::Welcomed(CROSSED) => Err(Setback::Again),
        Progress::Welcomed(_) => Ok(Stage::Established(socket)),
        Progress::Refused(fault) => Err(Setback::Way(greeting.way, fault)),
        Progress::Unproven => Err(Setback::Way(greeting.way, PeerFault::WrongKey)),
    }
}
