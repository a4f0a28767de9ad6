//! Sends and receives: every message arrives once, whole, in a receive that asked for it.

use cambric_core::{Completion, Error, Level, Match, OperationKind, Options, Peeked, Peer};

use crate::faults::Trouble;
use crate::journal::{note, reach};
use crate::memory::{BLANK, pattern};
use crate::operations::{End, Id, Op};
use crate::order::Wish;
use crate::plan::Dice;
use crate::world::World;

/// From this length on, a device that can read does so.
const READ_BY_DEVICE: usize = 128 << 10;

/// What a receiver can see of a message. No two have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub(crate) to: usize,
    pub(crate) tag: Option<u64>,
    data: Option<u64>,
    len: u64,
}

pub(crate) struct Message {
    pub(crate) label: Label,
    level: Level,
    /// The receive or claim that matched it.
    pub(crate) taker: Option<Id>,
    /// When that was seen, and whether nothing had by then befallen the way that it came.
    pub(crate) taken_before: Id,
    pub(crate) is_in_order: bool,
    /// The handle that it was sent to.
    pub(crate) peer: Peer,
    /// The lives of its sender and of its destination when it was posted.
    pub(crate) lives: (u32, u32),
    /// The life that its handle stands for, unless that is a bare name.
    pub(crate) addressee: Option<u32>,
}

impl World {
    /// A length for a message or access: mostly short, and now and then long enough for any protocol.
    pub(crate) fn length(&mut self) -> usize {
        let is_long = self.plan.longest > 1000 && self.rng.one_in(120);
        if is_long {
            self.rng.pick(&[33_000, READ_BY_DEVICE + 77])
        } else {
            self.rng.size(self.plan.longest)
        }
    }

    pub(crate) fn send_any(&mut self, station: usize) {
        let (to, len) = (self.other_than(station), self.length());
        let level =
            [Level::Transmit, Level::Arrival, Level::Delivery].into_iter().find(|_| self.is_odd());
        self.send(station, to, len, level.unwrap_or_default(), true);
    }

    pub(crate) fn other_than(&mut self, station: usize) -> usize {
        let step = if self.rng.one_in(40) { 0 } else { self.rng.usize(1..self.stations.len()) };
        (station + step) % self.stations.len()
    }

    pub(crate) fn send(
        &mut self,
        station: usize,
        to: usize,
        len: usize,
        level: Level,
        varies: bool,
    ) -> Id {
        let (id, peer) = (self.ops.len(), self.peer(station, to));
        let draft = self.draft(OperationKind::Send, station, Some(to), len);
        let (mut op, mut options) = if varies { self.vary(draft) } else { draft };
        let tag = (!self.rng.one_in(6)).then(|| self.rng.u64(..self.plan.tags));
        let mut label = Label { to, tag, data: None, len: len as u64 };
        if self.labels.contains_key(&label) || self.rng.one_in(4) {
            (label.data, options) = (Some(id as u64), options.data(id as u64));
        }
        note!(self, "#{id} carries {label:?}, at {level:?}");
        op.is_inject = varies && len < 1100 && self.rng.one_in(4);
        let posted = if op.is_inject {
            let (domain, endpoint) = self.at(station);
            let outcome =
                domain.inject(endpoint, peer, tag, pattern(id, len), options.level(level));
            self.record(op, outcome.map(|()| None))
        } else {
            let buffer = self.lend(&mut op, pattern(id, len));
            let (domain, endpoint) = self.at(station);
            let outcome = domain.send(endpoint, peer, tag, buffer, options.level(level));
            self.record_with_buffer(op, outcome)
        };
        if posted.is_some() {
            let (taker, taken_before, is_in_order) = (None, 0, false);
            let lives = (self.stations[station].life, self.stations[to].life);
            let addressee = self.process(self.stations[station].host).lives.get(&peer).copied();
            let message =
                Message { label, level, taker, taken_before, is_in_order, peer, lives, addressee };
            self.messages.insert(id, message);
            self.labels.insert(label, id);
        }
        id
    }

    fn any_wish(&mut self, station: usize) -> Wish {
        let tag = (!self.rng.one_in(6)).then(|| self.rng.u64(..self.plan.tags));
        let ignore = match self.rng.u8(..8) {
            0 => u64::MAX,
            1 | 2 => self.rng.u64(..self.plan.tags),
            _ => 0,
        };
        let source = self.rng.one_in(4).then(|| self.other_than(station));
        Wish { tag, ignore, source }
    }

    pub(crate) fn wanted(&mut self, station: usize, wish: Wish) -> Match {
        let wanted =
            wish.tag.map_or(Match::untagged(), |tag| Match::tag(tag).ignoring(wish.ignore));
        wish.source.map_or(wanted, |source| wanted.from(self.peer(station, source)))
    }

    pub(crate) fn receive_any(&mut self, station: usize) {
        let len = if self.is_odd() { self.length() } else { self.plan.longest };
        let (wish, draft) =
            (self.any_wish(station), self.draft(OperationKind::Receive, station, None, len));
        let draft = self.vary(draft);
        self.receive(draft, wish);
    }

    pub(crate) fn receive_many(&mut self, station: usize) {
        let len = self.rng.size(3 * self.plan.longest);
        let (wish, draft) =
            (self.any_wish(station), self.draft(OperationKind::MultiReceive, station, None, len));
        let draft = self.vary(draft);
        self.receive(draft, wish);
    }

    pub(crate) fn receive(&mut self, (mut op, options): (Op, Options), wish: Wish) -> bool {
        let (wanted, min_free) = (self.wanted(op.station, wish), self.rng.size(100));
        note!(self, "#{} asks for {wish:?}", self.ops.len());
        op.peer = wish.source;
        let blank = vec![BLANK; op.len];
        let buffer = self.lend(&mut op, &blank);
        let (domain, endpoint) = self.at(op.station);
        let outcome = match op.kind {
            OperationKind::Receive => domain.receive(endpoint, wanted, buffer, options),
            _ => domain.receive_many(endpoint, wanted, buffer, min_free, options),
        };
        self.record_with_buffer(op, outcome).map(|id| self.wishes.insert(id, wish)).is_some()
    }

    /// Receives the messages that wait at a station, as far as its pool goes.
    pub(crate) fn receive_unexpected(&mut self, station: usize) {
        for wish in [Some(0), None].map(|tag| Wish { tag, ignore: u64::MAX, source: None }) {
            let (wanted, endpoint) = (self.wanted(station, wish), self.stations[station].endpoint);
            let host = self.stations[station].host;
            while let Some(seen) =
                self.process(host).domain.peek(endpoint.unwrap(), wanted).unwrap()
                && self.receive(
                    self.draft(OperationKind::Receive, station, None, seen.len as usize),
                    wish,
                )
            {}
        }
    }

    pub(crate) fn await_message(&mut self, station: usize) {
        let (wish, draft) =
            (self.any_wish(station), self.draft(OperationKind::Peek, station, None, 0));
        let (wanted, (op, options)) = (self.wanted(station, wish), self.vary(draft));
        let (domain, endpoint) = self.at(station);
        let outcome = domain.await_message(endpoint, wanted, options);
        if let Some(id) = self.record(Op { peer: wish.source, ..op }, outcome.map(Some)) {
            self.wishes.insert(id, wish);
        }
    }

    pub(crate) fn claim(&mut self, station: usize) {
        let wish = self.any_wish(station);
        let wanted = self.wanted(station, wish);
        let (domain, endpoint) = self.at(station);
        let Some((claim, seen)) = domain.claim(endpoint, wanted).unwrap() else { return };
        reach("a message was claimed");
        // A claim takes its turn among receives.
        let (id, (mut op, _)) =
            (self.ops.len(), self.draft(OperationKind::Receive, station, None, 0));
        note!(self, "#{id} claims {seen:?}, for {wish:?}");
        op.end = Some(End { result: Some(Ok(())), before: id });
        self.ops.push(op);
        self.wishes.insert(id, wish);
        let Peeked { peer, len, tag, data, .. } = seen;
        let message = self.identify(id, Some(peer), Label { to: station, tag, data, len });
        self.process(self.stations[station].host).claims.push((claim, message));
    }

    /// Receives or discards the last message that a station's host claimed, if it can.
    pub(crate) fn redeem_claim(&mut self, station: usize) {
        let host = self.stations[station].host;
        let Some((claim, message)) = self.process(host).claims.pop() else { return };
        let (station, len) = (self.messages[&message].label.to, self.ops[message].len);
        let outcome = if self.rng.one_in(4) {
            note!(self, "{station} discards #{message}");
            self.process(host).domain.discard(claim)
        } else {
            let (mut op, options) = self.draft(OperationKind::Receive, station, None, len);
            let buffer = self.lend(&mut op, &vec![BLANK; len]);
            let outcome = self.process(host).domain.receive_claimed(claim, buffer, options);
            let error = outcome.as_ref().map(drop).map_err(|refused| refused.error);
            self.record_with_buffer(op, outcome);
            error
        };
        self.process(host).wait = None;
        match outcome {
            Ok(()) => {}
            Err(Error::Busy(_)) => self.process(host).claims.push((claim, message)),
            Err(error) => panic!("a claim failed: {error}"),
        }
    }

    /// A station that is closing drops the messages that were claimed there.
    pub(crate) fn forget_claims(&mut self, station: usize) {
        if let Some(process) = &mut self.hosts[self.stations[station].host].process {
            process.claims.retain(|&(_, message)| self.ops[message].peer != Some(station));
        }
    }

    /// Finds the message that has been seen, and checks that `taker` may have it.
    fn identify(&mut self, taker: Id, peer: Option<Peer>, label: Label) -> Id {
        let Some(&id) = self.labels.get(&label) else {
            panic!("#{taker} got {label:?}, which nobody sent")
        };
        let (from, host) = (self.ops[id].station, self.stations[label.to].host);
        let sender = self.station_of(host, peer.expect("a message has a sender"));
        assert!(sender.is_none_or(|sender| sender == from), "#{id} came from {sender:?}");
        let (message, life) = (&self.messages[&id], self.stations[label.to].life);
        assert!(message.addressee.is_none_or(|it| it == life), "#{id} reached a successor");
        let (sent_in, named) =
            (message.lives.0, peer.and_then(|it| self.process(host).lives.get(&it).copied()));
        assert!(named.is_none_or(|it| it == sent_in), "#{id} was taken for another process's");
        // The receive of a claimed message has no wish of its own.
        let Some(wish) = self.wishes.get(&taker) else { return id };
        assert!(wish.accepts(from, label.tag), "#{taker} did not ask for #{id}");
        let message = self.messages.get_mut(&id).unwrap();
        assert_eq!(message.taker.replace(taker), None, "#{id} was received twice");
        (message.taken_before, message.is_in_order) =
            (self.ops.len(), self.trouble[from][label.to] == Trouble::None);
        self.check_triggered(id);
        self.check_fence(id);
        id
    }

    /// Judges a receive, or one message in a multi-receive buffer.
    pub(crate) fn on_received(&mut self, id: Id, done: &Completion) {
        let (to, room) = (self.ops[id].station, self.ops[id].len);
        assert!(
            done.offset.is_none() || self.ops[id].end.is_none(),
            "#{id} came back before its pieces"
        );
        let len = match done.result {
            Ok(()) => done.len as u64,
            Err(Error::Truncated { message_len, buffer_len }) => {
                reach("a message was truncated");
                assert!(
                    message_len > buffer_len && [buffer_len as usize, done.len] == [room; 2],
                    "#{id}"
                );
                message_len
            }
            Err(error) => {
                assert!(self.is_excused(id, error, Some(done)), "a piece of #{id} failed: {error}");
                return;
            }
        };
        let message =
            self.identify(id, done.peer, Label { to, tag: done.tag, data: done.data, len });
        let start = done.offset.unwrap_or(0);
        let end = if done.offset.is_some() { start + done.len } else { room };
        let bytes = self.arena.read(&self.ops[id].block, start..end);
        let (stored, rest) = bytes.split_at(done.len);
        assert!(stored == pattern(message, done.len), "#{id} holds wrong bytes of #{message}");
        assert!(
            rest.iter().fold(true, |all, &byte| all & (byte == BLANK)),
            "#{id} was written past #{message}"
        );
        // Nobody is told when a device reads, so a send can be cancelled after that.
        let was_read = self.ops[message].len >= READ_BY_DEVICE;
        assert!(
            !self.ops[message].is_cancelled || was_read,
            "#{message} was cancelled, and arrived"
        );
    }

    /// A send that asked for delivery is in its receive's buffer by the time that it completes.
    pub(crate) fn on_sent(&mut self, id: Id) {
        let Message { level: Level::Delivery, label: Label { to, .. }, .. } = self.messages[&id]
        else {
            return;
        };
        let host = self.stations[to].host;
        if self.ops[id].has_succeeded()
            && self.trouble[to][to] == Trouble::None
            && host != self.stations[self.ops[id].station].host
        {
            self.take_news(host);
            let message = &self.messages[&id];
            assert!(message.taker.is_some(), "#{id} completed before its delivery");
        }
    }

    /// A message of this round that must yet arrive.
    pub(crate) fn missing_message(&self) -> Option<Id> {
        let mut messages = self.messages.range(self.round_start..);
        let missing = messages.find(|&(&id, message)| {
            let (op, to) = (&self.ops[id], message.label.to);
            // With a receipt, it is lost only if its receiver is.
            let way = if message.level == Level::Inject {
                self.trouble[op.station][to]
            } else {
                self.trouble[to][to]
            };
            let may_be_lost = way == Trouble::Broken || self.stations[to].is_datagram;
            op.has_succeeded() && message.taker.is_none() && !may_be_lost
        });
        missing.map(|(&id, _)| id)
    }
}
