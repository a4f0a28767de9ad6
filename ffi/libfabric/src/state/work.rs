//! Operations that wait for a counter. Their memory is not touched until they start.

use std::collections::BTreeMap;

use cambric::Counter;

use super::router::Ticket;
use crate::status::Result;

/// Work starts once a counter's successes and errors together reach a threshold.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Trigger {
    pub(crate) counter: Counter,
    pub(crate) threshold: u64,
}

/// It fails only with `-FI_EAGAIN`, and is then called again.
type Start<State> = Box<dyn FnMut(&mut State) -> Result + Send>;

pub(crate) struct Work<State> {
    /// The address of its `fi_deferred_work`, or else of its `fi_triggered_context`.
    pub(crate) name: usize,
    pub(crate) is_deferred_work: bool,
    pub(crate) start: Start<State>,
    /// Where it is reported if it is cancelled.
    pub(crate) ticket: Ticket,
}

/// Work starts by threshold, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(Trigger, u64);

impl Place {
    pub(super) fn counter(self) -> Counter {
        self.0.counter
    }
}

pub(crate) struct WorkQueue<State> {
    waiting: BTreeMap<Place, Work<State>>,
    added: u64,
}

impl<State> Default for WorkQueue<State> {
    fn default() -> Self {
        Self { waiting: BTreeMap::new(), added: 0 }
    }
}

impl<State> WorkQueue<State> {
    pub(crate) fn add(&mut self, trigger: Trigger, work: Work<State>) {
        self.added += 1;
        self.waiting.insert(Place(trigger, self.added), work);
    }

    /// The first in line at any counter that has reached its threshold and is not `blocked`.
    pub(super) fn take_due(
        &mut self,
        core: &cambric::Domain,
        blocked: &[Counter],
    ) -> Option<(Place, Work<State>)> {
        let next_line = |place: &Place| {
            let end = Place(Trigger { threshold: u64::MAX, ..place.0 }, u64::MAX);
            self.waiting.range(end..).next().map(|(&place, _)| place)
        };
        let mut firsts = std::iter::successors(self.waiting.keys().next().copied(), next_line);
        let due = firsts.find(|Place(Trigger { counter, threshold }, _)| {
            !blocked.contains(counter)
                && core.count(*counter).is_ok_and(|count| count.total() >= *threshold)
        })?;
        self.waiting.remove_entry(&due)
    }

    pub(super) fn put_back(&mut self, place: Place, work: Work<State>) {
        self.waiting.insert(place, work);
    }

    /// Whether any work waits on this counter, or is to be counted by it.
    pub(crate) fn uses(&self, counter: Counter) -> bool {
        self.waiting.iter().any(|(place, work)| {
            place.counter() == counter || work.ticket.counters.contains(&Some(counter))
        })
    }

    /// Drops what is `doomed`, and returns the ticket of one of them.
    pub(crate) fn remove(
        &mut self,
        doomed: impl Fn(Trigger, &Work<State>) -> bool,
    ) -> Option<Ticket> {
        let removed = self.waiting.extract_if(.., |place, work| doomed(place.0, work));
        removed.last().map(|(_, work)| work.ticket)
    }
}
