//! Tells a silent peer from a busy one.
//!
//! `TCP_USER_TIMEOUT` cannot: it also ends a connection whose peer is alive but not reading, and
//! keep-alives count in whole seconds. So the device asks the kernel what is unanswered.

use std::time::Duration;

use cambric_hal::{Instant, PeerFault, Sink};

use super::peers::Stage;
use super::socket::Debt;
use super::stream::Frame;
use super::{Tcp, open_peer};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A kernel may hold an acknowledgement back for 200 ms.
const TIME_TO_ANSWER: Duration = Duration::from_millis(300);

/// The wait for an answer from a peer's kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Silence {
    since: Instant,
    /// Our kernel's count of tries when the timeout had passed, and when it last stood at that.
    overdue: Option<(u8, Instant)>,
}

impl Silence {
    const fn new(since: Instant) -> Self {
        Self { since, overdue: None }
    }

    /// The kernel asks ever more rarely, so the path may have healed since it last did. A peer is
    /// silent only if a try *after* the timeout gets no answer either.
    fn is_in_vain(&mut self, timeout: Duration, tries: u8, now: Instant) -> bool {
        if now.since(self.since) <= timeout {
            return false;
        }
        match self.overdue {
            Some((before, at)) if tries != before => now.since(at) > TIME_TO_ANSWER,
            _ => {
                self.overdue = Some((tries, now));
                false
            }
        }
    }
}

impl Tcp {
    /// Gives the peer's kernel something to acknowledge, unless it has that already.
    pub(super) fn ping(&mut self, slot: u32) {
        if self.policy.silence_timeout.is_some()
            && !self.watched.contains(slot)
            && let Some(peer) = open_peer(&mut self.peers, slot)
            && peer.outbox.push(Frame::Ping, &[], &[]).is_ok()
        {
            self.write(slot);
        }
    }

    #[cold]
    pub(super) fn check_timers(&mut self, sink: &mut impl Sink) {
        self.next_check = self.now + CHECK_INTERVAL;
        self.doorway.check_timers(self.now, &self.poller, sink);
        for _ in 0..self.watched.len() {
            if let Some(slot) = self.watched.pop() {
                self.repeat_call(slot);
                self.check_peer(slot);
            }
        }
    }

    /// What the kernel of an established peer owes. One that has left bytes unanswered is asked
    /// every second, so that the end of an outage is soon noticed.
    pub(super) fn check_debt(&mut self, slot: u32) -> Option<Debt> {
        let peer = open_peer(&mut self.peers, slot)?;
        let Stage::Established(socket) = &peer.stage else { return None };
        let debt = socket.debt();
        let is_hurried = matches!(debt, Debt::Due { is_probing: false, .. });
        if std::mem::replace(&mut peer.is_hurried, is_hurried) != is_hurried {
            match is_hurried {
                true => socket.retry_every_second(),
                false => socket.retry_within(self.policy.silence_timeout),
            }
        }
        peer.silence.take_if(|_| debt == Debt::None);
        Some(if debt == Debt::None && !peer.outbox.is_empty() { Debt::Deferred } else { debt })
    }

    fn check_peer(&mut self, slot: u32) {
        let established = self.check_debt(slot);
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let (debt, fault) = match &peer.stage {
            Stage::Established(_) => (established.unwrap_or(Debt::None), PeerFault::Silent),
            Stage::Connecting(call) => (call.first.debt(), PeerFault::Unreachable),
            Stage::Greeting(socket, _) => (socket.debt(), PeerFault::Unreachable),
            &Stage::Paused(until) if self.now < until => return self.watched.insert(slot),
            Stage::Paused(_) => return self.dial(slot).unwrap_or_else(|own| self.fail(slot, own)),
            Stage::Failed(_) => return,
        };
        let Debt::Due { unheard, tries, .. } = debt else {
            peer.silence = None;
            if debt == Debt::Deferred || self.dialled.contains(slot) {
                self.watched.insert(slot);
            }
            return;
        };
        self.watched.insert(slot);
        let silence = peer.silence.get_or_insert(Silence::new(self.now));
        if unheard < self.now.since(silence.since) {
            *silence = Silence::new(self.now);
        } else if self
            .policy
            .silence_timeout
            .is_some_and(|most| silence.is_in_vain(most, tries, self.now))
            && !self.backlogged.contains(slot)
        {
            self.fail(slot, fault.into());
        }
    }
}
