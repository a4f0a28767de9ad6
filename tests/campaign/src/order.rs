//! The order of matching: messages do not overtake, and the oldest receive that fits wins.

use cambric_core::OperationKind;
use cambric_hal::Route;

use crate::journal::reach;
use crate::messages::Message;
use crate::operations::{Id, Op};
use crate::world::World;

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wish {
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
    pub(crate) source: Option<usize>,
}

impl Wish {
    pub(crate) fn accepts(&self, from: usize, tag: Option<u64>) -> bool {
        let masked = |tag: Option<u64>| tag.map(|tag| tag | self.ignore);
        masked(tag) == masked(self.tag) && self.source.is_none_or(|source| source == from)
    }
}

impl World {
    /// A multi-receive that is out of pieces takes nothing, so it can be passed over.
    fn keeps_its_turn(&self, receive: Id) -> bool {
        let Op { kind, station, threshold, .. } = self.ops[receive];
        let pieces = self.stats(station).map(|stats| stats.pieces);
        let had_pieces = pieces.is_some_and(|pieces| pieces.high_water < pieces.limit);
        threshold.is_none() && (kind != OperationKind::MultiReceive || had_pieces)
    }

    /// Whether an unexpected message is one that this receive would take.
    pub(crate) fn overlooked_message(&mut self, receive: Id) -> bool {
        let station = self.ops[receive].station;
        let Some(&wish) = self.wishes.get(&receive) else { return false };
        // A source that has been removed and inserted again is another.
        let is_same = wish.source.is_none_or(|source| !self.is_broken(station, source));
        self.takes_posts(station) && is_same && self.keeps_its_turn(receive) && {
            let wanted = self.wanted(station, wish);
            let (domain, endpoint) = self.at(station);
            domain.peek(endpoint, wanted).unwrap().is_some()
        }
    }

    fn is_broken(&self, a: usize, b: usize) -> bool {
        self.trouble[a][b] != crate::faults::Trouble::None
    }

    /// If a message that was reported sent never came, none comes after it until a post has failed,
    /// and the receiver has had an event. Nor does its sender close without a word of it.
    pub(crate) fn check_no_silent_hole(&self) {
        let is_plain = |id: Id| self.ops[id].threshold.is_none();
        for (&lost, hole) in self.messages.range(self.round_start..) {
            let (from, to) = (self.ops[lost].station, &self.stations[hole.label.to]);
            let is_hole = self.ops[lost].has_succeeded() && hole.taker.is_none() && is_plain(lost);
            if !is_hole || to.is_datagram || to.life != hole.lives.1 {
                continue;
            }
            // A name moves on for all the endpoints that share it, once any has been told.
            let may_be_for_predecessor = hole.addressee.unwrap_or(1) != to.life;
            let tells_host = |op: &Op| {
                let is_sharer = self.stations[op.station].host == self.stations[from].host;
                is_sharer && op.peer == Some(hole.label.to) && op.has_lost_peer()
            };
            if may_be_for_predecessor && self.ops[self.round_start..].iter().any(tells_host) {
                continue;
            }
            reach("a message was lost in an outage");
            let is_to_same = |op: &Op| op.station == from && op.peer == Some(hole.label.to);
            let tells = |id: &Id| {
                let op = &self.ops[*id];
                let has_failed = op.end.is_some_and(|end| matches!(end.result, Some(Err(_))));
                is_to_same(op) && has_failed && (*id > lost || !is_plain(*id))
            };
            // A scatter has many peers, any of which may be the one that refused it.
            let is_refused_batch = |id: &Id| {
                self.ops[*id].station == from
                    && self.ops[*id].handle.is_none()
                    && self.ops[*id].kind == OperationKind::Write
            };
            let told = (self.round_start..self.ops.len())
                .find(|id| tells(id) || (*id > lost && is_refused_batch(id)));
            let follows = |&(&id, it): &(&Id, &Message)| {
                is_to_same(&self.ops[id])
                    && is_plain(id)
                    && it.lives == hole.lives
                    && it.peer == hole.peer
                    && it.taker.is_some()
            };
            let after = self.messages.range(lost..told.unwrap_or(Id::MAX).max(lost)).find(follows);
            // Without order, later messages may be whole while this one still lacks a packet.
            let Op { is_list, len, .. } = self.ops[lost];
            let has_pieces = is_list || len > Route::MIN_PACKET - Route::MAX_HEADER;
            let after = after.filter(|_| self.plan.is_ordered() || !has_pieces).map(|(id, _)| id);
            // The bytes of a long message follow its match, so later ones do not wait for them. Its
            // receive then fails. One that names a live sender may fail for other reasons.
            let has_died = self.stations[from].life != hole.lives.0;
            let was_matched = self.wishes.range(self.round_start..).any(|(&receive, wish)| {
                let receive = &self.ops[receive];
                receive.station == hole.label.to
                    && (has_died || wish.source.is_none())
                    && receive.has_lost_peer()
                    && wish.accepts(from, hole.label.tag)
            });
            if was_matched {
                continue;
            }
            assert_eq!(after, None, "a message came after #{lost}, a silent hole");
            if may_be_for_predecessor {
                continue;
            }
            let is_heard =
                self.hosts[to.host].process.as_ref().is_none_or(|it| it.heard_down[from]);
            assert!(
                is_heard || !self.messages.range(lost..).any(|it| follows(&it)),
                "a message came after #{lost}, and its receiver was not told of the hole"
            );
            let is_told =
                self.ops[lost..].iter().any(|op| op.station == from && op.has_lost_peer());
            assert!(
                is_told || told.is_some() || !self.clean_closes.contains(&(from, hole.lives.0)),
                "#{lost} was lost, and its sender closed without an error"
            );
        }
    }

    pub(crate) fn check_order(&self) {
        let messages = self.messages.range(self.round_start..);
        let taken: Vec<(Id, &Message, Id)> = messages
            .filter(|(_, message)| message.is_in_order)
            .filter_map(|(&id, message)| Some((id, message, message.taker?)))
            .collect();
        for &(first, message, taker) in &taken {
            let (from, label) = (self.ops[first].station, message.label);
            let could_have = |receive: Id| {
                receive < taker
                    && self.ops[receive].station == label.to
                    && self.ops[taker].threshold.is_none()
                    && self.wishes[&receive].accepts(from, label.tag)
                    && self.keeps_its_turn(receive)
            };
            for &(second, later, other) in taken.iter().filter(|&&(_, _, other)| could_have(other))
            {
                let is_queued =
                    |id: Id| self.ops[id].station == from && self.ops[id].threshold.is_none();
                let follows = second > first
                    && is_queued(first)
                    && is_queued(second)
                    && later.peer == message.peer;
                assert!(!follows, "#{second} overtook #{first}, into #{other}");
                assert!(
                    second < message.taken_before,
                    "#{taker} got #{first}, while #{other} was older"
                );
            }
            for &receive in self.wishes.range(self.round_start..).map(|(id, _)| id) {
                let Op { is_cancelled, cancelled_before, .. } = self.ops[receive];
                let stayed = is_cancelled && cancelled_before > message.taken_before;
                assert!(
                    !(stayed && could_have(receive)),
                    "#{taker} got #{first}, while #{receive} was older"
                );
            }
        }
    }
}
