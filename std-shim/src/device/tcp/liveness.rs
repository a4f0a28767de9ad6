//! Tells a silent peer from a busy one.
//!
//! `TCP_USER_TIMEOUT` cannot: it also ends a connection whose peer is alive but not reading, and
//! keep-alives count in whole seconds. So the device asks the kernel what is unanswered.

use std::time::Duration;

use cambric_hal::{PeerFault, Sink, View};

use super::peers::Stage;
use super::socket::Debt;
use super::stream::Frame;
use super::{Tcp, open_peer};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A kernel may hold an acknowledgement back for 200 ms.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(300);

impl Tcp {
    /// Gives the peer's kernel something to acknowledge, unless it has that already.
    pub(super) fn ping(&mut self, slot: u32) {
        if self.policy.silence_timeout.is_some()
            && !self.watched.contains(slot)
            && let Some(peer) = open_peer(&mut self.peers, slot)
            && peer.outbox.push(Frame::Ping, &[], View::EMPTY).is_ok()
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
                self.check_peer(slot);
            }
        }
    }

    fn check_peer(&mut self, slot: u32) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        let (debt, fault) = match &peer.stage {
            Stage::Established(socket) => (socket.debt(), PeerFault::Silent),
            Stage::Connecting(socket) => (socket.debt(), PeerFault::Unreachable),
            Stage::Greeting(socket, _) => (socket.debt(), PeerFault::Unreachable),
            &Stage::Paused(until) if self.now < until => return self.watched.insert(slot),
            Stage::Paused(_) => return self.dial(slot).unwrap_or_else(|own| self.fail(slot, own)),
            Stage::Failed(_) => return,
        };
        let Debt::Due(unheard) = debt else {
            peer.owing_since = None;
            if debt == Debt::Deferred || self.dialled.contains(slot) {
                self.watched.insert(slot);
            }
            return;
        };
        self.watched.insert(slot);
        let owing = self.now.since(*peer.owing_since.get_or_insert(self.now));
        if unheard < owing {
            peer.owing_since = Some(self.now);
        } else if self.policy.silence_timeout.is_some_and(|most| owing > most.max(SHORTEST_TIMEOUT))
            && !self.backlogged.contains(slot)
        {
            self.fail(slot, fault.into());
        }
    }
}
