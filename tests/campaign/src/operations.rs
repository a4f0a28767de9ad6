//! What all operations share: their options, their posting, and being cancelled or triggered.

use std::fmt;

use cambric_core::{Buffer, Count, Error, Instant, Operation, OperationKind, Options, Refused};

use crate::journal::{note, reach};
use crate::memory::{Block, Shape, next_released};
use crate::plan::{Dice, Fabric};
use crate::world::World;

/// An operation's place in the order of posting, and its context.
pub(crate) type Id = usize;

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub(crate) kind: OperationKind,
    pub(crate) station: usize,
    pub(crate) peer: Option<usize>,
    pub(crate) len: usize,
    pub(crate) block: Block,
    pub(crate) handle: Option<Operation>,
    pub(crate) deadline: Instant,
    /// The count of its host's trigger that it waits for.
    pub(crate) threshold: Option<u64>,
    pub(crate) is_fenced: bool,
    /// Its success shows only in the release of its buffer.
    pub(crate) is_quiet: bool,
    /// Its success does not show at all.
    pub(crate) is_inject: bool,
    /// The CPU may not touch its buffer.
    pub(crate) is_opaque: bool,
    pub(crate) is_list: bool,
    pub(crate) is_cancelled: bool,
    /// If so, the first operation that was posted afterwards.
    pub(crate) cancelled_before: Id,
    pub(crate) end: Option<End>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    /// `None` if it was lost with its process.
    pub(crate) result: Option<Result<(), Error>>,
    /// The first operation that was posted after this was seen.
    pub(crate) before: Id,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} bytes at {}", self.kind, self.len, self.station)?;
        let options = [
            self.peer.map(|peer| format!("with {peer}")),
            self.threshold.map(|count| format!("after a count of {count}")),
            (self.deadline != Instant::NEVER).then(|| format!("by {:?}", self.deadline)),
            self.is_fenced.then(|| "fenced".into()),
            self.is_quiet.then(|| "quiet".into()),
            self.is_inject.then(|| "injected".into()),
            self.is_opaque.then(|| "opaque".into()),
        ];
        options.into_iter().flatten().try_for_each(|option| write!(f, ", {option}"))
    }
}

impl Op {
    /// Whether it waits for a peer to act, and so may never end by itself.
    pub(crate) fn is_passive(&self) -> bool {
        matches!(
            self.kind,
            OperationKind::Receive
                | OperationKind::MultiReceive
                | OperationKind::Tally
                | OperationKind::Peek
        )
    }

    pub(crate) fn has_lost_peer(&self) -> bool {
        self.end.is_some_and(|end| matches!(end.result, Some(Err(Error::Peer(_)))))
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.end.is_some_and(|end| end.result == Some(Ok(())))
    }
}

impl World {
    /// The operations that have not ended.
    pub(crate) fn open_ops(&self) -> impl Iterator<Item = Id> + '_ {
        (self.round_start..self.ops.len()).filter(|&id| self.ops[id].end.is_none())
    }

    /// Whether to take a rare choice.
    pub(crate) fn is_odd(&mut self) -> bool {
        self.rng.one_in(self.plan.option_odds)
    }

    /// Describes the next operation, with no options.
    pub(crate) fn draft(
        &self,
        kind: OperationKind,
        station: usize,
        peer: Option<usize>,
        len: usize,
    ) -> (Op, Options) {
        let op = Op {
            kind,
            station,
            peer,
            len,
            block: Block::default(),
            handle: None,
            deadline: Instant::NEVER,
            threshold: None,
            is_fenced: false,
            is_quiet: false,
            is_inject: false,
            is_opaque: false,
            is_list: false,
            is_cancelled: false,
            cancelled_before: 0,
            end: None,
        };
        (op, Options::new().context(self.ops.len() as u64))
    }

    /// Gives a draft random options.
    pub(crate) fn vary(&mut self, (mut op, mut options): (Op, Options)) -> (Op, Options) {
        // A stock peer cannot be told that an operation has been given up.
        if self.plan.fabric != Fabric::Stock && self.is_odd() {
            op.deadline = self.network.now() + self.latency() * self.rng.size(100) as u32;
            options = options.deadline(op.deadline);
        }
        if self.is_odd() {
            let (ahead, host) = (self.rng.u64(..3), self.stations[op.station].host);
            let threshold = *op.threshold.insert(self.trigger_count(host) + ahead);
            options = options.after(self.process(host).trigger, threshold);
        }
        if matches!(op.kind, OperationKind::Send | OperationKind::Write | OperationKind::Atomic)
            && self.is_odd()
        {
            (op.is_quiet, options) = (true, options.quiet());
        }
        if self.is_odd() {
            (op.is_fenced, options) = (true, options.fence());
        }
        (op, if self.is_odd() { options.more() } else { options })
    }

    /// Whether a station's next buffer is to be opaque.
    pub(crate) fn picks_opaque(&mut self, station: usize) -> bool {
        self.plan.limits[self.stations[station].host].bounce_bytes > 0 && self.is_odd()
    }

    /// Gives a draft a buffer that holds `bytes`, now and then as a list or as opaque memory.
    pub(crate) fn lend(&mut self, op: &mut Op, bytes: &[u8]) -> Buffer {
        let is_bulk = matches!(
            op.kind,
            OperationKind::Send
                | OperationKind::Receive
                | OperationKind::Write
                | OperationKind::Read
        );
        op.is_opaque = is_bulk && self.picks_opaque(op.station);
        let shape = match op.is_opaque {
            true => Shape::Opaque,
            false if op.kind != OperationKind::MultiReceive && self.is_odd() => {
                Shape::List(self.rng.usize(..=bytes.len()))
            }
            false => Shape::Flat,
        };
        op.is_list = matches!(shape, Shape::List(_));
        let (block, buffer) = self.arena.lend(self.ops.len(), bytes, shape);
        op.block = block;
        buffer
    }

    /// Records a post. If it was refused, checks that there was reason, and returns `None`.
    pub(crate) fn record(
        &mut self,
        op: Op,
        outcome: Result<Option<Operation>, Error>,
    ) -> Option<Id> {
        let (id, host) = (self.ops.len(), self.stations[op.station].host);
        note!(self, "#{id} is posted: {op}: {:?}", outcome.map(drop));
        let error = match outcome {
            Ok(handle) => {
                let process = self.process(host);
                process.unseen += u64::from(op.is_inject && process.own.1.intersects(op.counted()));
                self.ops.push(Op { handle, ..op });
                return Some(id);
            }
            Err(error) => error,
        };
        let limits = &self.plan.limits[host];
        let is_due = match error {
            Error::Busy(_) => true,
            Error::Limit(_)
                if self.stations[op.station].is_datagram && op.kind == OperationKind::Send =>
            {
                true
            }
            Error::Limit(_) => 2 * op.len > limits.inject_bytes as usize || limits.sends < 3,
            Error::Peer(_) => self.may_lose_peer(op.station, op.peer, error),
            _ => false,
        };
        assert!(is_due, "#{id}, a {:?}, was refused: {error}", op.kind);
        reach(if let Error::Busy(_) = error {
            "a post found a pool empty"
        } else {
            "a post was refused"
        });
        // It keeps its number, so that the release of its buffer is not taken for another's.
        self.ops.push(Op { end: Some(End { result: Some(Err(error)), before: id }), ..op });
        None
    }

    pub(crate) fn record_with_buffer(
        &mut self,
        op: Op,
        outcome: Result<Operation, Refused>,
    ) -> Option<Id> {
        let len = outcome.as_ref().err().map(|refused| refused.buffer.len());
        assert!(len.is_none_or(|len| len == op.len), "a refused post kept its buffer");
        self.record(op, outcome.map(Some).map_err(Error::from))
    }

    /// Ends the quiet operations whose buffers have been dropped.
    pub(crate) fn take_releases(&mut self) {
        while let Some(id) = next_released() {
            if self.ops.get(id).is_some_and(|op| op.end.is_none()) {
                assert!(self.ops[id].is_quiet, "#{id} lost its buffer, and had no completion");
                self.end(id, Ok(()), None);
            }
        }
    }

    /// Gives up the operations of a station that will report nothing more.
    pub(crate) fn forget_operations(&mut self, station: usize) {
        let lost: Vec<Id> = self.open_ops().filter(|&id| self.ops[id].station == station).collect();
        for id in lost {
            self.ops[id].end = Some(End { result: None, before: self.ops.len() });
        }
    }

    /// Tries to cancel an operation that is under way.
    pub(crate) fn cancel_any(&mut self, station: usize) {
        let open: Vec<Id> = self.open_ops().filter(|&id| self.ops[id].station == station).collect();
        if !open.is_empty() {
            let id = self.rng.pick(&open);
            self.cancel(id);
        }
    }

    pub(crate) fn cancel(&mut self, id: Id) {
        let Op { station, handle: Some(handle), .. } = self.ops[id] else { return };
        let overlooked = self.overlooked_message(id);
        let will = self.at(station).0.cancel(handle);
        note!(self, "#{id} is cancelled: {will}");
        reach(if will { "an operation was cancelled" } else { "a cancel came too late" });
        assert!(!(will && overlooked), "#{id} stayed posted while a message waited for it");
        if will && !self.ops[id].is_cancelled {
            (self.ops[id].is_cancelled, self.ops[id].cancelled_before) = (true, self.ops.len());
        }
    }

    pub(crate) fn trigger_count(&mut self, host: usize) -> u64 {
        let process = self.process(host);
        process.domain.count(process.trigger).unwrap().total()
    }

    pub(crate) fn pull_trigger(&mut self, station: usize, successes: u64) {
        note!(self, "{station} adds {successes} to its trigger");
        let trigger = self.process(self.stations[station].host).trigger;
        self.at(station).0.add_count(trigger, Count { successes, errors: 0 }).unwrap();
    }

    /// Defers a change to a counter, and perhaps cancels it.
    pub(crate) fn defer_count(&mut self, station: usize) {
        let (host, more, cancels) = (self.stations[station].host, self.rng.u64(..9), self.is_odd());
        let threshold = self.trigger_count(host) + self.rng.u64(..3);
        let process = self.process(host);
        let (domain, count) = (&mut process.domain, Count { successes: more, errors: 0 });
        if let Ok(handle) = domain.add_count_after(process.sum, count, process.trigger, threshold) {
            process.expected_sum += if cancels && domain.cancel(handle) { 0 } else { more };
            process.wait = None;
        }
    }
}
