//! Judges completions: one for each operation, with an error only for a reason, and counted.

use cambric_core::{Completion, Counted, Error, Instant, OperationKind};

use crate::faults::Trouble;
use crate::journal::{note, reach};
use crate::operations::{End, Id, Op};
use crate::world::World;

fn counted(kind: OperationKind) -> Counted {
    match kind {
        OperationKind::Send => Counted::SENDS,
        OperationKind::Receive => Counted::RECEIVES,
        OperationKind::Write | OperationKind::Atomic => Counted::WRITES,
        OperationKind::Read | OperationKind::Fetch => Counted::READS,
        _ => Counted::empty(),
    }
}

impl Op {
    pub(crate) fn counted(&self) -> Counted {
        counted(self.kind)
    }
}

impl World {
    /// Takes all of a host's completions and events.
    pub(crate) fn take_news(&mut self, host: usize) {
        let queue = self.process(host).queue;
        while let Some(done) = self.process(host).domain.next_completion(queue).unwrap() {
            note!(self, "host {host} takes {done:?}");
            self.process(host).wait = None;
            match done.kind {
                OperationKind::Immediate => self.on_immediate(host, &done),
                OperationKind::Receive if done.offset.is_some() => {
                    self.count(host, Counted::RECEIVES, done.result.is_ok());
                    self.on_received(done.context as Id, &done);
                }
                _ => self.on_completion(host, done),
            }
        }
        self.take_releases();
        self.take_events(host);
        self.check_counter(host);
    }

    fn on_completion(&mut self, host: usize, done: Completion) {
        let id = done.context as Id;
        let op = &self.ops[id];
        assert!(op.end.is_none(), "#{id} completed twice");
        assert_eq!((self.stations[op.station].host, op.kind), (host, done.kind), "#{id}");
        assert!(
            op.handle.is_none_or(|handle| handle == done.operation),
            "#{id} has another handle"
        );
        assert!(done.result.is_err() || !(op.is_quiet || op.is_inject), "#{id} was not quiet");
        if op.is_inject {
            let counted = op.counted();
            let process = self.process(host);
            process.unseen -= u64::from(process.own.1.intersects(counted));
        } else if !matches!(
            op.kind,
            OperationKind::Atomic | OperationKind::Fetch | OperationKind::Tally
        ) {
            assert_eq!(done.buffer.len(), op.len, "#{id} did not return its buffer");
        }
        self.end(id, done.result, Some(&done));
    }

    /// Ends an operation. Only one that is quiet has no completion.
    pub(crate) fn end(&mut self, id: Id, result: Result<(), Error>, done: Option<&Completion>) {
        note!(self, "#{id} ends: {result:?}");
        self.ops[id].end = Some(End { result: Some(result), before: self.ops.len() });
        let op = self.ops[id].clone();
        if !op.is_inject || result.is_err() {
            self.count(self.stations[op.station].host, op.counted(), result.is_ok());
        }
        if let Err(error) = result {
            assert!(self.is_excused(id, error, done), "#{id}, a {:?}, failed: {error}", op.kind);
        } else {
            assert!(!op.is_cancelled, "#{id} succeeded after it was cancelled");
            self.check_triggered(id);
            let is_outgoing = op.counted().intersects(!Counted::RECEIVES);
            assert!(
                done.is_none_or(|done| !is_outgoing || done.len == op.len),
                "#{id} has another length"
            );
        }
        match (op.kind, done) {
            (OperationKind::Send, _) => self.on_sent(id),
            (OperationKind::Receive, Some(done)) => self.on_received(id, done),
            (OperationKind::Tally, _) => self.on_tallied(id),
            (OperationKind::Write | OperationKind::Read, _) => self.on_accessed(id, result),
            (OperationKind::Fetch, Some(done)) => self.on_fetched(id, done),
            _ => {}
        }
        // Its record may be another's by now, which a stale handle must not cancel.
        if let (Some(handle), true) = (op.handle, self.stations[op.station].endpoint.is_some()) {
            assert!(!self.at(op.station).0.cancel(handle), "#{id} was cancelled after its end");
        }
    }

    pub(crate) fn check_triggered(&mut self, id: Id) {
        let Op { station, threshold: Some(threshold), .. } = self.ops[id] else { return };
        reach("a deferred operation was triggered");
        let host = self.stations[station].host;
        let is_known =
            self.ops[id].end.is_none_or(|end| end.before == self.ops.len() && end.result.is_some());
        assert!(!is_known || self.trigger_count(host) >= threshold, "#{id} started too early");
    }

    pub(crate) fn is_excused(&mut self, id: Id, error: Error, done: Option<&Completion>) -> bool {
        let host = self.stations[self.ops[id].station].host;
        let named = done.and_then(|done| self.station_of(host, done.peer?));
        let (op, now) = (&self.ops[id], self.network.now());
        let (peer, drain_deadline) = (op.peer.or(named), self.stations[op.station].drain_deadline);
        let is_receive = op.is_passive();
        match error {
            Error::Cancelled => {
                let is_closed = self.stations[op.station].endpoint.is_none();
                let is_idle = is_receive || op.threshold.is_some();
                op.is_cancelled || is_closed || (drain_deadline.is_some() && is_idle)
            }
            Error::TimedOut => {
                reach("a deadline passed");
                op.deadline.min(drain_deadline.unwrap_or(Instant::NEVER)) <= now
            }
            Error::Peer(_) => {
                reach("an operation failed with its peer");
                self.may_lose_peer(op.station, peer, error)
            }
            Error::Abandoned => {
                self.may_lose_peer(op.station, peer, error) || self.may_be_abandoned(id, peer)
            }
            Error::Fenced => {
                reach("a fence followed a failure");
                let has_failed =
                    |other: &Op| other.end.is_none_or(|end| matches!(end.result, Some(Err(_))));
                let mut others = self
                    .ops
                    .iter()
                    .enumerate()
                    .filter(|&(at, it)| at != id && it.station == op.station);
                op.is_fenced && others.any(|(_, other)| !other.is_passive() && has_failed(other))
            }
            Error::Access(_) => self.may_be_refused(id),
            Error::Truncated { .. } => is_receive,
            Error::Busy("room for peers") => self.plan.is_crowded && op.threshold.is_some(),
            Error::Busy(_) => {
                let scratch =
                    peer.map(|peer| self.plan.limits[self.stations[peer].host].scratch_bytes);
                matches!(op.kind, OperationKind::Atomic | OperationKind::Fetch)
                    && scratch <= Some(512)
            }
            _ => false,
        }
    }

    /// Whether the other half of a transfer had cause to give it up.
    fn may_be_abandoned(&self, id: Id, peer: Option<usize>) -> bool {
        let (op, now) = (&self.ops[id], self.network.now());
        let Some(peer) = peer else { return true };
        let gave_up = |other: &Op| {
            // A receive never gives up a message that it has matched.
            let is_other_half = op.is_passive()
                && other.kind == OperationKind::Send
                && other.peer == Some(op.station);
            is_other_half && other.station == peer && (other.is_cancelled || other.deadline <= now)
        };
        matches!(
            op.kind,
            OperationKind::Send | OperationKind::Receive | OperationKind::MultiReceive
        ) && (self.stations[peer].is_datagram
            || self.trouble[op.station][peer] != Trouble::None
            || self.ops[self.round_start..].iter().any(gave_up))
    }

    fn count(&mut self, host: usize, kind: Counted, succeeded: bool) {
        let process = self.process(host);
        let count = &mut process.expected;
        let side = if succeeded { &mut count.successes } else { &mut count.errors };
        *side = side.wrapping_add(process.own.1.intersects(kind).into());
    }

    /// With no completion left to take, a counter may be ahead only by injects.
    fn check_counter(&mut self, host: usize) {
        let process = self.process(host);
        let (count, expected) = (process.domain.count(process.own.0).unwrap(), process.expected);
        let lead = count.successes.wrapping_sub(expected.successes);
        let is_right = count.errors == expected.errors && lead <= process.unseen;
        assert!(is_right, "host {host} counted {count:?}, and not {expected:?}");
    }
}
