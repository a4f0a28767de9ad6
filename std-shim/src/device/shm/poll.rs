//! The way in: which rings a poll looks at, and going to sleep.
//!
//! A poll reads the rings of the watched peers and one word of the bell. Every few milliseconds
//! it also attends to the sockets, and asks peers that have gone quiet to ring the bell instead.

use std::time::Duration;

use cambric_hal::{Instant, PeerFault, PeerSlot, Sink, Wait};

use super::Shm;
use super::channel::{Attention, Channel};
use super::layout::Inbox;

/// How often the sockets and the watched peers are looked over.
const TICK: Duration = Duration::from_millis(2);
/// How long every poll attends to the sockets after a dial or a call, since more will follow.
const EAGERNESS: Duration = Duration::from_millis(4);
/// How long a sleep lasts while there is something to retry or a ring to look at once more.
const NAP: Duration = Duration::from_millis(10);
/// So few rings cost less to watch than the bell would add to the next packet after a pause.
const ALWAYS_WATCHED: usize = 4;
/// A record that raced with a request arrives within the first of these times, all but always,
/// and within the second without fail: a store leaves a core in nanoseconds, and at the latest
/// when its thread is interrupted.
const USUAL_FLIGHT: Duration = Duration::from_micros(1);
const LONGEST_FLIGHT: Duration = Duration::from_millis(1);

/// When a poll does more than read rings.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    next_tick: Instant,
    next_review: Instant,
    eager_until: Instant,
    last_tick: Instant,
    stirred: bool,
    has_slept: bool,
    /// The last tick left the sockets unheard.
    owes_hearing: bool,
    /// The idle slot that the last review looked at.
    rotor: u32,
    /// A peer that had refused a packet made room, and the caller has yet to be told.
    room_made: bool,
}

impl Schedule {
    /// Makes the next poll attend to the sockets.
    pub(super) fn hurry(&mut self) {
        self.next_tick = Instant::ZERO;
    }

    /// Makes every poll do so for a while.
    pub(super) fn stir(&mut self) {
        self.stirred = true;
        self.hurry();
    }
}

impl Shm {
    /// Whether a poll has more to do than [read the rings](Self::read_rings).
    #[inline]
    pub(crate) fn is_tick_due(&self, now: Instant) -> bool {
        now >= self.schedule.next_tick
    }

    /// Reports packets, and nothing else.
    #[inline]
    pub(crate) fn read_rings(&mut self, mut budget: usize, sink: &mut impl Sink) {
        if self.segment.bell().is_rung() {
            self.answer_bell();
        }
        budget = budget.max(1);
        let mut index = 0;
        while let Some(&slot) = self.watched.get(index) {
            index += 1;
            let Some(channel) = self.channels.get_mut(slot) else { continue };
            let Some(front) = channel.front() else {
                channel.await_record();
                continue;
            };
            channel.prepare_answer(front);
            if channel.read(front, &mut budget, PeerSlot(slot), sink).is_err() {
                self.distrust(slot);
            } else if channel.report() {
                self.ring(slot);
            }
            if budget == 0 {
                std::hint::cold_path();
                return self.start_next_poll_at(index);
            }
        }
    }

    /// Puts first the peers that a poll did not reach.
    #[inline(never)]
    fn start_next_poll_at(&mut self, index: usize) {
        self.watched.rotate_left(index);
    }

    #[cold]
    fn distrust(&mut self, slot: u32) {
        let Some(channel) = self.channels.get_mut(slot) else { return };
        channel.inbox = Inbox::default();
        let connection = channel.connection;
        self.end(connection, PeerFault::Misbehaved.into());
    }

    #[cold]
    #[inline(never)]
    pub(super) fn tick(&mut self, now: Instant, sink: &mut impl Sink) {
        self.segment.bell().wake_up();
        (self.schedule.last_tick, self.schedule.next_tick) = (now, now + TICK);
        // A record that has ended a sleep is not kept waiting while its wake-up is cleared away.
        self.schedule.owes_hearing =
            std::mem::take(&mut self.schedule.has_slept) && self.segment.bell().is_rung();
        if self.schedule.owes_hearing {
            self.schedule.hurry();
        } else {
            self.hear_all();
        }
        self.attend(sink);
        if now >= self.schedule.next_review {
            self.schedule.next_review = now + TICK;
            self.review();
            self.fit_pool();
        }
        if std::mem::take(&mut self.schedule.stirred) {
            self.schedule.eager_until = now + EAGERNESS;
        }
        if now < self.schedule.eager_until {
            self.schedule.hurry();
        }
    }

    #[cold]
    fn answer_bell(&mut self) {
        let Self { segment, channels, watched, .. } = self;
        segment.bell().take(channels.0.len() as u32, |slot| {
            if let Some(channel) = channels.get_mut(slot) {
                watch(channel, slot, watched);
            }
        });
    }

    /// Makes every poll look at the peer's ring, until it has been quiet for a while.
    pub(super) fn watch(&mut self, slot: u32) {
        if let Some(channel) = self.channels.get_mut(slot) {
            watch(channel, slot, &mut self.watched);
        }
    }

    /// Looks at one ring regardless of the bell, which any peer could have scribbled on.
    pub(super) fn glance(&mut self, slot: u32) {
        let Some(channel) = self.channels.get_mut(slot) else { return };
        channel.offers.unmap_gone();
        self.schedule.room_made |= channel.take_room();
        if channel.has_records() {
            self.watch(slot);
        }
    }

    /// Asks quiet peers to ring the bell, and stops watching those that must know it by now.
    fn review(&mut self) {
        let Self { channels, watched, schedule, .. } = self;
        let (now, is_crowded) = (std::time::Instant::now(), watched.len() > ALWAYS_WATCHED);
        watched.retain(|&slot| {
            let Some(channel) = channels.get_mut(slot) else { return false };
            match (channel.was_busy() || channel.has_records(), channel.attention) {
                (false, Attention::Watched) if is_crowded => channel.ask(now),
                (false, Attention::Asked(when)) if now - when > LONGEST_FLIGHT => {
                    schedule.room_made |= channel.take_room();
                    channel.attention = Attention::Idle;
                }
                _ => {}
            }
            channel.attention != Attention::Idle
        });
        self.schedule.rotor = (self.schedule.rotor + 1) % (self.channels.0.len() as u32).max(1);
        self.glance(self.schedule.rotor);
    }

    pub(super) fn prepare_sleep(&mut self) -> Wait {
        self.schedule.hurry();
        if std::mem::take(&mut self.schedule.owes_hearing) {
            self.hear_all();
        }
        if self.has_work() {
            return Wait::Ready;
        }
        let (now, mut asked) = (std::time::Instant::now(), false);
        for &slot in &self.watched {
            if let Some(channel) = self.channels.get_mut(slot)
                && channel.attention == Attention::Watched
            {
                channel.ask(now);
                asked = true;
            }
        }
        if !self.segment.bell().fall_asleep() {
            return Wait::Ready;
        }
        self.schedule.has_slept = true;
        let asleep = std::time::Instant::now();
        while asked && asleep.elapsed() < USUAL_FLIGHT {
            std::hint::spin_loop();
        }
        if self.has_work() {
            Wait::Ready
        } else if self.watched.is_empty() && !self.chores.pending {
            Wait::FOREVER
        } else {
            Wait::Until(self.schedule.last_tick + NAP)
        }
    }

    fn has_work(&mut self) -> bool {
        let mut work = std::mem::take(&mut self.schedule.room_made) | self.chores.urgent;
        for &slot in &self.watched {
            if let Some(channel) = self.channels.get_mut(slot) {
                work |= channel.take_room() | channel.has_records();
            }
        }
        work
    }
}

fn watch(channel: &mut Channel, slot: u32, watched: &mut Vec<u32>) {
    if std::mem::replace(&mut channel.attention, Attention::Watched) == Attention::Idle {
        watched.push(slot);
    }
}
