//! Sends that the limit on sends holds up.
//!
//! The node posts them itself as room is made, each peer's in order. So none overtakes another, and
//! none depends on an earlier one's future being polled.

use std::collections::{BTreeMap, VecDeque};

use cambric_core::{Buffer, Error, Operation, Options, Peer, Refused};

use super::driver::{Caller, Driver, Stage};

/// A send, but for its bytes.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub(super) to: Peer,
    pub(super) tag: u64,
    pub(super) options: Options,
}

/// A send's place in the outbox. A lower one goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(u64);

struct Held {
    caller: Caller,
    send: Outgoing,
    buffer: Buffer,
}

/// It is never empty.
struct Queue {
    peer: Peer,
    sends: BTreeMap<Turn, Held>,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// They take turns, so that a peer that has stopped holds up only its own.
    queues: VecDeque<Queue>,
    last_turn: Turn,
}

impl Outbox {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(super) fn withdraw(&mut self, turn: Turn) -> Option<Buffer> {
        let held = self.queues.iter_mut().find_map(|queue| queue.sends.remove(&turn))?;
        self.queues.retain(|queue| !queue.sends.is_empty());
        Some(held.buffer)
    }
}

impl Driver {
    /// Whether a send to this peer would overtake another.
    #[inline]
    pub(super) fn holds_sends_to(&self, peer: Peer) -> bool {
        !self.outbox.is_empty() && self.queue_of(peer).is_some()
    }

    #[cold]
    fn queue_of(&self, peer: Peer) -> Option<usize> {
        self.outbox.queues.iter().position(|queue| self.domain.is_same_peer(queue.peer, peer))
    }

    #[inline]
    pub(super) fn send(&mut self, send: &Outgoing, buffer: Buffer) -> Result<Operation, Refused> {
        match self.posting() {
            Ok((domain, own)) => domain.send(own, send.to, send.tag, buffer, send.options),
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    #[cold]
    pub(super) fn hold_send(&mut self, send: Outgoing, buffer: Buffer) -> Caller {
        self.outbox.last_turn.0 += 1;
        let turn = self.outbox.last_turn;
        let caller = self.add_caller(Stage::Held(turn));
        let queue = self.queue_of(send.to).unwrap_or_else(|| {
            self.outbox.queues.push_back(Queue { peer: send.to, sends: BTreeMap::new() });
            self.outbox.queues.len() - 1
        });
        self.outbox.queues[queue].sends.insert(turn, Held { caller, send, buffer });
        self.want_review();
        caller
    }

    /// Posts all that there is room for.
    #[cold]
    pub(super) fn resume_sends(&mut self) {
        let mut refusals = 0;
        while refusals < self.outbox.queues.len()
            && let Some(mut queue) = self.outbox.queues.pop_front()
            && let Some((turn, Held { caller, send, buffer })) = queue.sends.pop_first()
        {
            match self.send(&send, buffer) {
                Err(Refused { error: Error::Busy(_), buffer }) => {
                    queue.sends.insert(turn, Held { caller, send, buffer });
                    self.want_review();
                    refusals += 1;
                }
                posted => {
                    self.advance(
                        caller,
                        posted.map_or_else(|it| Stage::Ended(Err(it)), Stage::Posted),
                    );
                    refusals = 0;
                }
            }
            if !queue.sends.is_empty() {
                self.outbox.queues.push_back(queue);
            }
        }
    }
}
