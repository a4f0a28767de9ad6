//! What a domain's lock guards: the engine, and the few things that the provider adds to it.

mod discards;
mod entry;
mod named;
mod post;
mod queue;
mod router;
mod shared;
mod vectors;
mod watch;
mod work;

use std::time::Duration;

use cambric::{Claim, Error, EventQueue, Limits, Wait, Waiter};
use discards::Discards;
pub(crate) use entry::{Entry, Failure};
pub(crate) use named::NamedTable;
pub(crate) use post::{NOT_AT_ONCE, Pattern, Post, ROUTED, SHARED, USES_DESCRIPTORS, refusal};
pub(crate) use queue::Queue;
pub(crate) use router::{Lane, MAX_LANES, Route, Router, TAG_BITS, Ticket};
pub(crate) use shared::{Member, SharedReceives};
use shared::{Parts, SharedContext};
pub(crate) use vectors::{Peers, Vectors};
pub(crate) use work::{Trigger, Work, WorkQueue};

use crate::status::{Errno, Result};

pub(crate) struct State {
    pub(crate) core: cambric::Domain,
    pub(crate) vectors: Vectors,
    /// Where endpoints without connections put their news of peers, which is only logged.
    pub(crate) news: EventQueue,
    /// Made when it is first needed, so that a domain without it pays one test for each poll.
    extras: Option<Box<Extras>>,
    pub(crate) was_polled: bool,
}

#[derive(Default)]
pub(crate) struct Extras {
    pub(crate) router: Router,
    pub(crate) shared: SharedReceives,
    pub(crate) work: WorkQueue<State>,
    discards: Discards,
}

impl State {
    pub(crate) fn new(limits: &Limits) -> Result<Self> {
        let mut core = cambric::Domain::with_limits(limits)?;
        let news = core.open_event_queue()?;
        Ok(Self { core, vectors: Vectors::default(), news, extras: None, was_polled: false })
    }

    pub(crate) fn extras(&mut self) -> (&mut cambric::Domain, &mut Extras) {
        (&mut self.core, self.extras.get_or_insert_default())
    }

    /// The deferred work, unless there has never been any.
    pub(crate) fn work(&mut self) -> Option<&mut WorkQueue<Self>> {
        self.extras.as_mut().map(|extras| &mut extras.work)
    }

    /// Queues work, which starts at once if it is due.
    pub(crate) fn defer(&mut self, trigger: Trigger, work: Work<Self>) {
        self.extras().1.work.add(trigger, work);
        self.run_extras();
    }

    /// A shared receive context, with all that it works on.
    pub(crate) fn shared(&mut self, number: u64) -> (&mut SharedContext, Parts<'_>) {
        let Extras { router, shared, .. } = &mut **self.extras.get_or_insert_default();
        (shared.get(number), Parts { core: &mut self.core, router, vectors: &mut self.vectors })
    }

    /// Throws a claimed message away, now or once the limit on receives allows.
    pub(crate) fn discard(&mut self, claim: Claim) -> Result {
        match self.core.discard(claim) {
            Err(Error::Busy(_)) => self.extras().1.discards.add(claim),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Polls on behalf of the caller.
    pub(crate) fn poll(&mut self) {
        self.was_polled = true;
        self.core.poll();
        self.run_extras();
    }

    #[inline]
    pub(crate) fn has_extras(&self) -> bool {
        self.extras.is_some()
    }

    /// Polls on behalf of a caller who has not done so since the last time, and says whether it did.
    pub(crate) fn poll_unless_polled(&mut self) -> bool {
        let is_needed = !self.was_polled;
        if is_needed {
            self.poll();
        }
        self.was_polled = false;
        is_needed
    }

    /// Polls or sleeps, with the lock held, until it `is_done`. Says whether that was in time.
    pub(crate) fn wait(&mut self, timeout: Duration, is_done: impl Fn(&mut Self) -> bool) -> bool {
        let mut waiter = Waiter::new();
        waiter.begin(timeout);
        loop {
            waiter.poll(&mut self.core);
            waiter.prepare(&mut self.core);
            let has_moved = self.run_extras();
            if is_done(self) {
                return true;
            } else if has_moved {
                // What the extras have started needs a poll, not a sleep.
                waiter.sleep_on([], Duration::ZERO);
            }
            if waiter.pause(None).is_err() {
                return false;
            }
        }
    }

    /// Arms the devices, and says whether and until when the caller may sleep.
    pub(crate) fn prepare_wait(&mut self) -> Wait {
        self.log_news();
        let wait = self.core.prepare_wait();
        if self.run_extras() { Wait::Ready } else { wait }
    }

    /// Says whether any of them did something.
    #[inline(never)]
    pub(crate) fn run_extras(&mut self) -> bool {
        let Some(extras) = &mut self.extras else { return false };
        let Extras { router, shared, discards, .. } = &mut **extras;
        let parts = &mut Parts { core: &mut self.core, router, vectors: &mut self.vectors };
        let has_matched = shared.match_arrivals(parts);
        let has_routed = router.route(&mut self.core);
        has_matched | has_routed | discards.retry(&mut self.core) | self.start_due_work()
    }

    /// What cannot start yet stays first in its line, for the next poll.
    fn start_due_work(&mut self) -> bool {
        let (mut has_started, mut blocked) = (false, Vec::new());
        while let Some((place, mut work)) =
            self.extras.as_mut().and_then(|it| it.work.take_due(&self.core, &blocked))
        {
            if (work.start)(self) == Err(Errno::AGAIN) {
                blocked.push(place.counter());
                self.extras().1.work.put_back(place, work);
            } else {
                has_started = true;
            }
        }
        has_started
    }

    /// The packets that its endpoints have sent and received.
    pub(crate) fn traffic(&self) -> u64 {
        let all = self.core.endpoints().filter_map(|endpoint| self.core.stats(endpoint).ok());
        all.map(|stats| stats.packets_sent + stats.packets_received).sum()
    }

    pub(crate) fn log_news(&mut self) {
        while self.core.has_event(self.news) == Ok(true) {
            if let Err(error) = self.core.wait_event(self.news, Duration::ZERO) {
                log::warn!("{error}");
            }
        }
    }
}
