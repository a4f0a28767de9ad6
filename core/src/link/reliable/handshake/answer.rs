//! The listener's side. It keeps nothing until a dialler has come back with its cookie.

use cambric_hal::{Path, PeerFault, Sink};

use super::cookies::Use;
use super::{EarlyBytes, HAS_EARLY_BYTES, LinkParameters};
use crate::link::handshake::{Answer, Caller, Record};
use crate::link::reliable::connections::Connections;
use crate::link::reliable::peer::Peer;

/// A proven dialler that waits for a slot.
pub(super) struct Waiting {
    from: Path,
    caller: Caller,
    parameters: LinkParameters,
    early: EarlyBytes,
}

impl Connections {
    pub(super) fn receive_hello(
        &mut self,
        from: &Path,
        hello: &Record,
        early: &[u8],
    ) -> Option<()> {
        let (cookies, nonce) = (&self.admission.cookies, hello.nonce());
        let is_fresh = |cookie| cookies.is_fresh(cookie, from, nonce, self.now);
        match self.admission.listener.hear(hello, is_fresh) {
            answer @ Answer::Refuse(fault) => {
                self.admission.reply(from, Record::refusal(nonce, hello.label(), fault));
                answer.is_for_stranger().then(|| self.counts.strangers += 1)
            }
            Answer::Challenge(caller) => {
                let cookie = cookies.issue(from, nonce, self.now);
                self.admission.reply(from, caller.challenge(cookie));
                Some(())
            }
            Answer::Admit(caller) => {
                let parameters = LinkParameters::parse(caller.parameters())?;
                let early = EarlyBytes::from_slice(early).unwrap_or_default();
                self.queue_caller(Waiting { from: *from, caller, parameters, early });
                Some(())
            }
        }
    }

    fn queue_caller(&mut self, waiting: Waiting) {
        let Waiting { from, caller, .. } = waiting;
        let is_known =
            |peer: &Peer| peer.negotiated.accepted && peer.negotiated.remote_id == caller.nonce();
        if let Some(slot) = self.find(&from, is_known) {
            return self.welcome(slot, &from, &caller);
        }
        let is_queued = self.admission.callers.iter().any(|it| it.caller.nonce() == caller.nonce());
        if is_queued || self.admission.callers.push(waiting).is_err() {
            // The engine is not polling. The same challenge again says that we live.
            self.admission.reply(&from, caller.challenge(caller.cookie()));
        }
    }

    /// Asks the engine for a slot for each proven dialler.
    #[cold]
    pub(in super::super) fn admit_callers(&mut self, sink: &mut impl Sink) {
        self.admission.callers.reverse();
        while let Some(waiting) = self.admission.callers.pop() {
            if let Err(fault) = self.admit(&waiting, sink) {
                self.admission.reply(&waiting.from, waiting.caller.refuse(fault));
            }
        }
    }

    fn admit(&mut self, waiting: &Waiting, sink: &mut impl Sink) -> Result<(), PeerFault> {
        let Waiting { from, caller, parameters, early } = waiting;
        // A delayed copy of a hello must not deliver its bytes a second time.
        let early = match self.admission.cookies.use_of(caller.cookie(), caller.nonce()) {
            Use::First => early.as_slice(),
            Use::Unknown => &[],
            Use::Again => return Err(PeerFault::Reset),
        };
        let slot = sink.accept(from).ok_or(PeerFault::Full)?;
        if self.peers.reach(slot.0 as usize).is_none() {
            sink.down(slot, Self::NO_SLOT);
            return Err(PeerFault::Full);
        }
        self.admission.cookies.note_admission(caller.nonce());
        self.forget(slot.0, PeerFault::Reset.into());
        self.begin(slot.0);
        self.set_path(slot.0, Some(*from));
        self.establish(slot.0, parameters);
        let peer = &mut self.peers[slot.0 as usize];
        peer.negotiated.accepted = true;
        peer.negotiated.early_len = early.len() as u8;
        // Such a copy has no dialler behind it, which a probe reveals.
        peer.probe_timer.probing = true;
        self.welcome(slot.0, from, caller);
        if HAS_EARLY_BYTES && !early.is_empty() {
            self.peers[slot.0 as usize].inbox.pass(early.len() as u32);
            self.deliver(slot.0, early, core::iter::empty(), sink);
        }
        Ok(())
    }

    fn welcome(&mut self, slot: u32, to: &Path, caller: &Caller) {
        let negotiated = &self.peers[slot as usize].negotiated;
        let parameters = self.admission.parameters.emit(negotiated.local_id, negotiated.early_len);
        self.admission.reply(to, caller.welcome(parameters));
    }
}
