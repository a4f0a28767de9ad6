//! Completion queues, counters and event queues. None of these calls polls.

use cambric_hal::{Device, Error};

use super::Domain;
use crate::event::{ErrorEvent, Event, PrivateData};
use crate::features::{CONNECTIONS, NEED_COUNTERS};
use crate::handles::{CompletionQueue, Counter, EventQueue, Operation};
use crate::operation::{Completion, Count, Options};

impl<D: Device> Domain<D> {
    /// Opens a completion queue. It has no size, since it is made of the finished operations.
    pub fn open_completion_queue(&mut self) -> Result<CompletionQueue, Error> {
        self.engine
            .pools
            .ops
            .queues
            .insert(Default::default())
            .map(CompletionQueue)
            .map_err(|_| Error::Limit("completion queues"))
    }

    /// Closes a queue that no endpoint is bound to, dropping any completions left in it.
    pub fn close_completion_queue(&mut self, queue: CompletionQueue) -> Result<(), Error> {
        if self.engine.pools.ops.queues.get(queue.0).is_some_and(|state| state.bindings > 0) {
            return Err(Error::InUse("completion queue"));
        }
        while self.next_completion(queue)?.is_some() {}
        self.engine.pools.ops.queues.release(queue.0.index());
        Ok(())
    }

    /// Takes the oldest completion. Errors come in order with the rest.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn next_completion(&mut self, queue: CompletionQueue) -> Result<Option<Completion>, Error> {
        let finished = self.engine.pools.ops.finished(queue, false);
        Ok(finished.ok_or(Error::Stale("completion queue"))?.next())
    }

    /// Takes completions as it is iterated, and stops before the first that has failed, has a buffer
    /// to free, or has to do with an operation in parts, such as a multi-receive.
    /// [`next_completion`](Self::next_completion) takes those, so a loop that translates completions
    /// need make no call.
    #[inline]
    pub fn simple_completions(
        &mut self,
        queue: CompletionQueue,
    ) -> Result<impl Iterator<Item = Completion>, Error> {
        let finished = self.engine.pools.ops.finished(queue, true);
        finished.ok_or(Error::Stale("completion queue"))
    }

    /// Whether a completion is waiting.
    #[inline]
    pub fn has_completion(&self, queue: CompletionQueue) -> Result<bool, Error> {
        self.engine
            .pools
            .ops
            .queues
            .get(queue.0)
            .map(|state| !state.finished.is_empty())
            .ok_or(Error::Stale("completion queue"))
    }

    /// Opens a counter at zero.
    pub fn open_counter(&mut self) -> Result<Counter, Error> {
        NEED_COUNTERS?;
        self.engine
            .pools
            .ops
            .counters
            .states
            .insert(Default::default())
            .map(Counter)
            .map_err(|_| Error::Limit("counters"))
    }

    /// Closes a counter that nothing is bound to or waits on.
    pub fn close_counter(&mut self, counter: Counter) -> Result<(), Error> {
        let state = self.engine.pools.ops.counters.get(counter)?;
        if state.bindings > 0 || !state.deferred.is_empty() {
            return Err(Error::InUse("counter"));
        }
        self.engine.pools.ops.counters.states.release(counter.0.index());
        Ok(())
    }

    /// Reads a counter.
    #[inline]
    pub fn count(&self, counter: Counter) -> Result<Count, Error> {
        let state = self.engine.pools.ops.counters.states.get(counter.0);
        state.map(|state| state.count).ok_or(Error::Stale("counter"))
    }

    /// Adds to a counter. Operations that this triggers start at the next poll.
    pub fn add_count(&mut self, counter: Counter, more: Count) -> Result<(), Error> {
        self.set_count(counter, self.count(counter)?.plus(more))
    }

    /// Sets a counter. Operations that this triggers start at the next poll.
    pub fn set_count(&mut self, counter: Counter, count: Count) -> Result<(), Error> {
        let pools = &mut self.engine.pools;
        pools.ops.counters.get(counter)?;
        pools.ops.counters.set(&mut pools.ops.records, counter, count);
        pools.agenda.hurry();
        Ok(())
    }

    /// Adds to `counter` when `trigger` reaches `threshold`. It can be cancelled until then.
    pub fn add_count_after(
        &mut self,
        counter: Counter,
        more: Count,
        trigger: Counter,
        threshold: u64,
    ) -> Result<Operation, Error> {
        self.engine.post_count(counter, more, false, &Options::new().after(trigger, threshold))
    }

    /// Sets `counter` when `trigger` reaches `threshold`. It can be cancelled until then.
    pub fn set_count_after(
        &mut self,
        counter: Counter,
        count: Count,
        trigger: Counter,
        threshold: u64,
    ) -> Result<Operation, Error> {
        self.engine.post_count(counter, count, true, &Options::new().after(trigger, threshold))
    }

    /// Opens an event queue.
    pub fn open_event_queue(&mut self) -> Result<EventQueue, Error> {
        self.engine
            .pools
            .events
            .queues
            .insert(Default::default())
            .map(EventQueue)
            .map_err(|_| Error::Limit("event queues"))
    }

    /// Closes an event queue that no endpoint is bound to, dropping what is left in it.
    pub fn close_event_queue(&mut self, queue: EventQueue) -> Result<(), Error> {
        if self.engine.pools.events.get(queue)?.bindings > 0 {
            return Err(Error::InUse("event queue"));
        }
        while self.next_event(queue)?.is_some() || self.next_event_error(queue)?.is_some() {}
        self.engine.pools.events.queues.release(queue.0.index());
        Ok(())
    }

    /// Takes the oldest event.
    pub fn next_event(&mut self, queue: EventQueue) -> Result<Option<Event>, Error> {
        let event = self.engine.pools.events.pop_event(queue)?;
        if CONNECTIONS
            && let Some(Event::ConnectionRequest { listener, .. }) = event
            && let Ok(state) = self.engine.endpoint(listener)
        {
            state.requests -= 1;
        }
        Ok(event)
    }

    /// Looks at the oldest event without taking it.
    pub fn peek_event(&self, queue: EventQueue) -> Result<Option<&Event>, Error> {
        self.engine.pools.events.peek(queue)
    }

    /// Takes the oldest error. Errors are kept apart from events.
    pub fn next_event_error(&mut self, queue: EventQueue) -> Result<Option<ErrorEvent>, Error> {
        self.engine.pools.events.pop_error(queue)
    }

    /// Whether an event or an error is waiting.
    pub fn has_event(&self, queue: EventQueue) -> Result<bool, Error> {
        self.engine.pools.events.has_entries(queue)
    }

    /// Queues an [`Event::User`] with up to 256 bytes of `data`.
    pub fn post_event(&mut self, queue: EventQueue, code: u64, data: &[u8]) -> Result<(), Error> {
        self.engine
            .pools
            .events
            .try_push(queue, Ok(Event::User { code, data: PrivateData::new(data)? }))
    }
}
