//! Calls a peer.

use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use cambric_hal::{Error, Instant, PeerFault, View};
use rustix::io::Errno;

use super::greeting::{Calling, Greeting};
use super::peers::{Peer, Stage};
use super::poller::{Interest, Source};
use super::socket::Socket;
use super::stream::{Ended, Stream};
use super::{Tcp, failure, nonce, open_peer};

const MAX_REDIALS: u8 = 4;
/// Time for a call that crossed ours to arrive.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// How often a call that gets no answer is repeated.
const REPEAT_PAUSE: Duration = Duration::from_millis(200);

/// A connection that the kernel is making. It repeats a lost request only after seconds, so another
/// socket tries meanwhile. The first stays, in case the path is merely long.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) first: Socket,
    latest: Option<Socket>,
    repeat_at: Option<Instant>,
}

impl Tcp {
    fn connect(&self, slot: u32, place: SocketAddr) -> Result<Socket, Errno> {
        let socket = Socket::dial(self.config.bind.ip(), place, self.config.traffic_class)?;
        socket.retry_within(self.policy.silence_timeout);
        self.poller.set(&socket, Source::Peer(slot), Interest::InputAndRoom).map(|()| socket)
    }

    /// Starts a call. An error is this host's own; the peer's faults are left for a poll.
    pub(super) fn dial(&mut self, slot: u32) -> Result<(), Error> {
        let Some(Some(Peer { place, .. })) = self.peers.get(slot as usize) else { return Ok(()) };
        match (self.connect(slot, *place), open_peer(&mut self.peers, slot)) {
            (Ok(first), Some(peer)) => {
                let call = Call { first, latest: None, repeat_at: None };
                (peer.stage, peer.vigil) = (Stage::Connecting(call), None);
                self.dialled.insert(slot);
                self.watched.insert(slot);
            }
            (
                Err(
                    own @ (Errno::MFILE
                    | Errno::NFILE
                    | Errno::NOMEM
                    | Errno::NOBUFS
                    | Errno::NOSPC),
                ),
                _,
            ) => {
                return Err(failure(own));
            }
            _ => self.fail(slot, PeerFault::Unreachable.into()),
        }
        Ok(())
    }

    /// Tries from a fresh socket, if the slot's call has gone unanswered for long enough.
    pub(super) fn repeat_call(&mut self, slot: u32) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let (Stage::Connecting(call), place) = (&mut peer.stage, peer.place) else { return };
        if self.now < *call.repeat_at.get_or_insert(self.now + REPEAT_PAUSE) {
            return;
        }
        (call.latest, call.repeat_at) = (None, Some(self.now + REPEAT_PAUSE));
        let latest = self.connect(slot, place).ok();
        if let Some(Peer { stage: Stage::Connecting(call), .. }) = open_peer(&mut self.peers, slot)
        {
            call.latest = latest;
        }
    }

    #[cold]
    pub(super) fn continue_call(&mut self, slot: u32) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let (insists, placeholder) = (peer.redials > 0, Stage::Paused(Instant::ZERO));
        let next = match mem::replace(&mut peer.stage, placeholder) {
            Stage::Connecting(call) => self.say_hello(slot, call, insists),
            Stage::Greeting(socket, greeting) => hear_answer(socket, greeting),
            other => Ok(Some(other)),
        };
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        match next {
            Ok(Some(Stage::Established(socket))) => {
                socket.set_keep_alive(false);
                self.establish(slot, socket);
            }
            Ok(Some(stage)) => peer.stage = stage,
            Ok(None) if peer.redials < MAX_REDIALS => {
                peer.redials += 1;
                peer.stage = Stage::Paused(self.now + REDIAL_PAUSE);
            }
            Ok(None) => self.fail(slot, PeerFault::Unreachable.into()),
            Err(cause) => self.fail(slot, cause),
        }
    }

    fn say_hello(&self, slot: u32, call: Call, insists: bool) -> Result<Option<Stage>, Error> {
        let nonce = nonce()?;
        let greeting = Greeting::call(self.config.key, nonce, &self.address, insists);
        let is_said = |socket: &Socket| match socket.write([
            greeting.hello().into(),
            View::EMPTY,
            View::EMPTY,
        ]) {
            Ok(0) => Ok(false),
            Ok(count) if count == greeting.hello().len() => Ok(true),
            _ => Err(PeerFault::Unreachable),
        };
        let socket = match call {
            Call { first, .. } if is_said(&first)? => first,
            Call { latest: Some(latest), .. } if is_said(&latest)? => latest,
            call => return Ok(Some(Stage::Connecting(call))),
        };
        socket.stop_pacing_if_near();
        // The peer may not answer for as long as it computes, and its host may fail meanwhile.
        socket.set_keep_alive(true);
        self.poller.set(&socket, Source::Peer(slot), Interest::Input).map_err(failure)?;
        Ok(Some(Stage::Greeting(socket, greeting)))
    }

    /// Gives a slot its connection, whichever end made the call, and sends what has waited for it.
    pub(super) fn establish(&mut self, slot: u32, socket: Socket) {
        if let Some(peer) = open_peer(&mut self.peers, slot) {
            socket.retry_within(self.policy.silence_timeout);
            (peer.stage, peer.vigil) = (Stage::Established(socket), None);
            self.dialled.remove(slot);
            self.listen_to(slot);
            self.write(slot);
        }
    }
}

/// The call's next stage, or none if it must be made again. No packet has been sent yet, so that is
/// safe; and a peer hangs up on a caller that computed for too long in the midst of its greeting.
fn hear_answer(socket: Socket, mut greeting: Greeting) -> Result<Option<Stage>, Error> {
    let Ok(count) = socket.hear(greeting.room()) else { return Ok(None) };
    let step = if count == 0 { Calling::Wait } else { greeting.hear_answerer(count) };
    match step {
        Calling::Say(proof) if socket.say(proof) == Err(Ended) => Ok(None),
        Calling::Say(_) | Calling::Wait => Ok(Some(Stage::Greeting(socket, greeting))),
        Calling::Welcome => Ok(Some(Stage::Established(socket))),
        Calling::Crossed => Ok(None),
        Calling::Refused(fault) => Err(fault.into()),
    }
}
