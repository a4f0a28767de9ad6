//! Calls a peer.

use std::mem;
use std::time::Duration;

use cambric_hal::{Error, Instant, PeerFault, View};
use rustix::io::Errno;

use super::greeting::{Calling, Greeting};
use super::peers::Stage;
use super::poller::{Interest, Source};
use super::socket::Socket;
use super::stream::{Ended, Stream};
use super::{Tcp, failure, nonce, open_peer};

const MAX_REDIALS: u8 = 4;
/// Time for a call that crossed ours to arrive.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

impl Tcp {
    /// Starts a call. An error is this host's own; the peer's faults are left for a poll.
    pub(super) fn dial(&mut self, slot: u32) -> Result<(), Error> {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return Ok(()) };
        match Socket::dial(self.config.bind.ip(), peer.place, self.config.traffic_class) {
            Ok(socket) => {
                let interest = Interest::InputAndRoom;
                self.poller.set(&socket, Source::Peer(slot), interest).map_err(failure)?;
                (peer.stage, peer.owing_since) = (Stage::Connecting(socket), None);
                self.dialled.insert(slot);
                self.watched.insert(slot);
            }
            Err(own @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                return Err(failure(own));
            }
            Err(_) => self.fail(slot, PeerFault::Unreachable.into()),
        }
        Ok(())
    }

    #[cold]
    pub(super) fn continue_call(&mut self, slot: u32) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let (insists, placeholder) = (peer.redials > 0, Stage::Paused(Instant::ZERO));
        let next = match mem::replace(&mut peer.stage, placeholder) {
            Stage::Connecting(socket) => self.say_hello(slot, socket, insists),
            Stage::Greeting(socket, greeting) => hear_answer(socket, greeting),
            other => Ok(Some(other)),
        };
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        match next {
            Ok(Some(Stage::Established(socket))) => self.establish(slot, socket),
            Ok(Some(stage)) => peer.stage = stage,
            Ok(None) if peer.redials < MAX_REDIALS => {
                peer.redials += 1;
                peer.stage = Stage::Paused(self.now + REDIAL_PAUSE);
            }
            Ok(None) => self.fail(slot, PeerFault::Unreachable.into()),
            Err(cause) => self.fail(slot, cause),
        }
    }

    fn say_hello(&self, slot: u32, socket: Socket, insists: bool) -> Result<Option<Stage>, Error> {
        let nonce = nonce().map_err(failure)?;
        let greeting = Greeting::call(self.config.key, nonce, &self.address, insists);
        let hello = greeting.hello();
        match socket.write([hello.into(), View::EMPTY, View::EMPTY]) {
            Ok(0) => Ok(Some(Stage::Connecting(socket))),
            Ok(count) if count == hello.len() => {
                self.poller.set(&socket, Source::Peer(slot), Interest::Input).map_err(failure)?;
                Ok(Some(Stage::Greeting(socket, greeting)))
            }
            _ => Err(PeerFault::Unreachable.into()),
        }
    }

    /// Gives a slot its connection, whichever end made the call, and sends what has waited for it.
    pub(super) fn establish(&mut self, slot: u32, socket: Socket) {
        if let Some(peer) = open_peer(&mut self.peers, slot) {
            (peer.stage, peer.owing_since) = (Stage::Established(socket), None);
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
