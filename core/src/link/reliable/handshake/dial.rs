//! The dialler's side. Its hellos take the peer's paths in turn, until one is answered.

use cambric_hal::{Datagram, Full, PeerFault};

use super::{EarlyBytes, HAS_EARLY_BYTES, LinkParameters, send, slot_of};
use crate::link::handshake::{Dialler, Progress, Record, Ways};
use crate::link::reliable::connections::Connections;
use crate::link::reliable::nanos::Nanos;
use crate::link::reliable::peer::{Peer, ProbeTimer, State};

pub(super) struct Dial {
    dialler: Dialler,
    ways: Ways,
    /// The one that the last hello took. It stays once the listener has answered.
    way: u32,
}

impl Connections {
    /// Starts a connection in a closed slot.
    pub(in super::super) fn dial(&mut self, slot: u32, ways: Ways) {
        let nonce = self.begin(slot);
        let dialler = Dialler::new(ways.address(), &self.admission.listener.job_key, nonce);
        *self.admission.dials.reach(slot as usize).expect("there is a dial for each slot") =
            Some(Dial { dialler, ways, way: 0 });
        self.peers[slot as usize].state = State::Dialling;
        self.call_again(slot);
    }

    /// Has the next hello leave at once, and starts the wait for its answer afresh.
    fn call_again(&mut self, slot: u32) {
        let peer = &mut self.peers[slot as usize];
        peer.probe_timer = ProbeTimer { probing: true, ..ProbeTimer::default() };
        peer.numbers.must_ask = true;
        self.schedule(slot);
    }

    fn dial_of(&mut self, slot: u32) -> Option<&mut Dial> {
        let is_dialling = matches!(self.peers.get(slot as usize)?.state, State::Dialling);
        self.admission.dials.get_mut(slot as usize)?.as_mut().filter(|_| is_dialling)
    }

    #[cold]
    pub(in super::super) fn send_hello(
        &mut self,
        device: &mut impl Datagram,
        slot: u32,
    ) -> Result<(), Full> {
        let parameters =
            self.admission.parameters.emit(self.peers[slot as usize].negotiated.local_id, 0);
        let now = self.now;
        let Some(Dial { dialler, ways, way }) = self.dial_of(slot) else { return Ok(()) };
        let is_challenged = dialler.is_challenged();
        if !is_challenged {
            if let Err(fault) = ways.check(now) {
                self.fail(slot, fault);
                return Ok(());
            }
            *way = ways.advance();
        }
        let (hello, path) = (dialler.hello(*way, parameters), ways.path(*way));
        self.set_path(slot, path);
        // The engine's first packets hold our own secret, so they wait until the listener is proven.
        let early = if HAS_EARLY_BYTES && is_challenged {
            self.early_bytes(slot)
        } else {
            EarlyBytes::new()
        };
        send(device, &path.expect("the way is open"), &hello, &early)?;
        self.peers[slot as usize].numbers.must_ask = false;
        Ok(())
    }

    /// A copy of the front of the stream, which counts as sent only if the welcome says so.
    fn early_bytes(&self, slot: u32) -> EarlyBytes {
        let (outbox, mut early) = (&self.peers[slot as usize].outbox, EarlyBytes::new());
        if outbox.unsent() != 0 {
            let front = outbox.stretch(&self.send_pool, outbox.sent);
            let _ = early.resize(front.len().min(early.capacity()), 0);
            front.copy_to(&mut early);
        }
        early
    }

    /// Takes a listener's answer. `None` means that no dial awaits it.
    pub(super) fn receive_answer(&mut self, answer: &Record) -> Option<()> {
        let (slot, way) = (slot_of(answer.nonce()), answer.label());
        if self.live(slot).filter(|peer| peer.negotiated.local_id == answer.nonce())?.is_open() {
            // A hello was repeated before its answer could come.
            return Some(());
        }
        let dial = self.dial_of(slot)?;
        if dial.dialler.is_challenged() && way != dial.way {
            // An earlier hello got through by another way as well.
            return Some(());
        } else if dial.ways.path(way).is_none() && answer.fault() != Some(PeerFault::WrongVersion) {
            return None;
        }
        match dial.dialler.hear(answer) {
            Progress::Challenged => {
                dial.way = way;
                self.call_again(slot);
            }
            Progress::Waiting => self.peers[slot as usize].probe_timer.silence = Nanos(0),
            Progress::Welcomed(parameters) => {
                self.open(slot, &LinkParameters::parse(parameters)?)?
            }
            Progress::Refused(fault) => self.fail_way(slot, way, fault),
            Progress::Unproven => self.counts.strangers += 1,
        }
        Some(())
    }

    fn open(&mut self, slot: u32, theirs: &LinkParameters) -> Option<()> {
        if HAS_EARLY_BYTES {
            let Peer { outbox, sent, .. } = &mut self.peers[slot as usize];
            outbox.sent +=
                Some(u32::from(theirs.early_len)).filter(|&len| len <= outbox.unsent())?;
            outbox.acknowledge(&mut self.send_pool, outbox.sent);
            sent.acknowledge(outbox.sent);
        }
        self.establish(slot, theirs);
        Some(())
    }

    /// Nothing listens where the last hello went. The slot leaves that path.
    pub(in super::super) fn fail_hello(&mut self, slot: u32) {
        if let Some(&mut Dial { way, .. }) = self.dial_of(slot) {
            self.fail_way(slot, way, PeerFault::Unreachable);
        }
        self.set_path(slot, None);
    }

    fn fail_way(&mut self, slot: u32, way: u32, fault: PeerFault) {
        let Some(dial) = self.dial_of(slot) else { return };
        match dial.ways.fail(way, fault) {
            _ if dial.dialler.is_challenged() => self.fail(slot, fault),
            Err(fault) => self.fail(slot, fault),
            Ok(()) => self.call_again(slot),
        }
    }
}
