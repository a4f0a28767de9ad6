//! What a node's handles share: the domain, and who waits for what.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use cambric_core::{Completion, Error, Event, Instant, Operation, ReadyEndpoint, Wait};

use super::attend::{self, Attendants};
use super::receive::Pickup;
use crate::wait::spin;
use crate::{Domain, clock};

const MAX_EVENTS: usize = 1024;
/// How often those held up by a limit try again, when no completion has made room.
const RETRY: Duration = Duration::from_millis(1);
/// Operations that may start before one lets the executor run other tasks.
const STREAK: u32 = 128;

pub(super) struct Hub {
    state: Mutex<State>,
    started: AtomicU32,
    /// The device's. It is closed with the endpoint, after which a sleep on it only ends early.
    pub(super) descriptor: Option<RawFd>,
}

enum Slot {
    Pending(Option<Waker>),
    Done(Completion),
}

pub(super) struct State {
    pub(super) domain: Domain,
    pub(super) own: ReadyEndpoint,
    pub(super) attendants: Attendants,
    /// Messages whose receive was dropped after it had taken them, oldest first.
    pub(super) abandoned: VecDeque<Pickup>,
    pub(super) claims: u64,
    pub(super) is_closed: bool,
    slots: BTreeMap<Operation, Slot>,
    events: VecDeque<Event>,
    event_readers: Vec<Waker>,
    held_up: Vec<Waker>,
    next_retry: Instant,
    /// Something has happened since the last turn, so more may follow soon.
    is_stirred: bool,
    /// The last turn was part of a spin that is finding nothing.
    is_fruitless: bool,
    /// Woken once the lock is released, since a waker may run anything.
    woken: Vec<Waker>,
}

impl Hub {
    #[inline(never)]
    pub(super) fn new(domain: Domain, own: ReadyEndpoint) -> Self {
        let descriptor = domain.wait_descriptors().next();
        let state = State {
            domain,
            own,
            attendants: Attendants::default(),
            abandoned: VecDeque::new(),
            claims: 0,
            is_closed: false,
            slots: BTreeMap::new(),
            events: VecDeque::new(),
            event_readers: Vec::new(),
            held_up: Vec::new(),
            next_retry: Instant::ZERO,
            is_stirred: false,
            is_fruitless: false,
            woken: Vec::new(),
        };
        Self { state: Mutex::new(state), started: AtomicU32::new(1), descriptor }
    }

    #[inline(never)]
    pub(super) fn lock(&self) -> Locked<'_> {
        // A caller's closure that panics does so between the engine's calls.
        Locked(Some(self.state.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Releases the lock after a turn that allowed no rest, and perhaps the core too.
    pub(super) fn spin(&self, state: Locked<'_>) {
        let is_fruitless = state.is_fruitless && state.woken.is_empty();
        drop(state);
        if is_fruitless && let Some(until) = spin::give_way() {
            self.lock().domain.sleeper.spin.pause(until);
        }
    }

    /// Polls `step` under the lock, and sees to it that somebody does the node's work meanwhile.
    pub(super) async fn wait<T>(
        self: &Arc<Self>,
        mut step: impl FnMut(&mut State, &Waker) -> Poll<Result<T, Error>>,
    ) -> Result<T, Error> {
        let stepped = poll_fn(|context| {
            let mut state = self.lock();
            let result = step(&mut state, context.waker());
            if result.is_pending() && state.attendants.is_empty() {
                attend::start_thread(self, &mut state)?;
            }
            result
        });
        stepped.await
    }

    /// Now and then lets other tasks run, which a task whose operations end at once never would.
    pub(super) async fn take_turns(&self) {
        let mut yields = self.started.fetch_add(1, Ordering::Relaxed).is_multiple_of(STREAK);
        let turn = poll_fn(|context| {
            if !mem::take(&mut yields) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        });
        turn.await;
    }
}

impl State {
    /// Starts waiting for an operation that has just been posted, and sends it on its way.
    pub(super) fn track(&mut self, operation: Operation) {
        self.slots.insert(operation, Slot::Pending(None));
        self.poll_and_stir();
    }

    #[inline(never)]
    fn poll_and_stir(&mut self) {
        self.domain.poll();
        self.stir();
    }

    pub(super) fn poll_operation(
        &mut self,
        operation: Operation,
        waker: &Waker,
    ) -> Poll<Completion> {
        if let Some(Slot::Pending(known)) = self.slots.get_mut(&operation) {
            if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
                self.woken.extend(known.replace(waker.clone()));
            }
            return Poll::Pending;
        }
        match self.slots.remove(&operation) {
            Some(Slot::Done(completion)) => Poll::Ready(completion),
            _ => unreachable!("an operation has a slot until its future ends"),
        }
    }

    /// Stops waiting for an operation, and withdraws it if it can be.
    pub(super) fn give_up(&mut self, operation: Operation) {
        if let Some(Slot::Pending(waker)) = self.slots.remove(&operation) {
            self.woken.extend(waker);
            self.domain.cancel(operation);
            self.poll_and_stir();
        }
    }

    pub(super) fn retry_later<T>(&mut self, waker: &Waker) -> Poll<T> {
        if self.held_up.is_empty() {
            self.next_retry = clock::precise() + RETRY;
            self.stir();
        }
        if !self.held_up.last().is_some_and(|last| last.will_wake(waker)) {
            self.held_up.push(waker.clone());
        }
        Poll::Pending
    }

    pub(super) fn poll_event(&mut self, waker: &Waker) -> Poll<Event> {
        if let Some(event) = self.events.pop_front() {
            return Poll::Ready(event);
        }
        if !self.event_readers.iter().any(|reader| reader.will_wake(waker)) {
            // Dropped futures leave their wakers. Those that still wait will come again.
            if self.event_readers.len() == self.event_readers.capacity() {
                self.woken.append(&mut self.event_readers);
                self.event_readers.reserve(2 * self.woken.len());
            }
            self.event_readers.push(waker.clone());
        }
        Poll::Pending
    }

    /// Has every future that waits look again.
    pub(super) fn wake_all(&mut self) {
        for slot in self.slots.values_mut() {
            if let Slot::Pending(waker) = slot {
                self.woken.extend(waker.take());
            }
        }
        self.woken.append(&mut self.held_up);
        self.woken.append(&mut self.event_readers);
    }

    /// To be called after any use of the domain: that undoes its preparations for sleep.
    pub(super) fn stir(&mut self) {
        self.is_stirred = true;
        self.dispatch();
        self.rouse();
    }

    pub(super) fn rouse(&mut self) {
        self.attendants.rouse(&mut self.woken);
    }

    /// Polls the domain once, and says whether an attendant may rest. With `prepares`, it is ready
    /// to be slept on if so.
    pub(super) fn turn(&mut self, prepares: bool) -> Wait {
        let now = clock::precise();
        if self.domain.poll_at(now) | mem::take(&mut self.is_stirred) {
            self.domain.sleeper.spin.restart(now);
        }
        self.is_fruitless = self.domain.sleeper.spin.is_fruitless(now);
        if now >= self.next_retry {
            self.woken.append(&mut self.held_up);
        }
        let wait = match (self.domain.sleeper.spin.is_on(now), prepares) {
            (true, _) => Wait::Ready,
            (false, true) => self.domain.prepare_wait(),
            (false, false) => Wait::FOREVER,
        };
        self.dispatch();
        if self.held_up.is_empty() { wait } else { wait.min(Wait::Until(self.next_retry)) }
    }

    /// Hands completions and events to the futures that wait for them.
    fn dispatch(&mut self) {
        while let Ok(Some(completion)) = self.domain.next_completion(self.own.completions) {
            self.woken.append(&mut self.held_up);
            if let Some(slot) = self.slots.get_mut(&completion.operation)
                && let Slot::Pending(waker) = mem::replace(slot, Slot::Done(completion))
            {
                self.woken.extend(waker);
            }
        }
        while let Ok(Some(event)) = self.domain.next_event(self.own.events) {
            self.domain.log(&event);
            if self.events.len() == MAX_EVENTS {
                self.events.pop_front();
            }
            self.events.push_back(event);
            self.woken.append(&mut self.event_readers);
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.domain.drain();
        // The name and the port are free at once, though background work may hold the rest.
        let _ = self.domain.close_endpoint(self.own.endpoint);
        self.rouse();
    }
}

/// The state, locked. Releasing it wakes the tasks that were found to be ready.
pub(super) struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is held until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        // The list is taken only when it is long, so the usual wake allocates nothing.
        let last_two = [self.woken.pop(), self.woken.pop()];
        let rest = if self.woken.is_empty() { Vec::new() } else { mem::take(&mut self.woken) };
        self.0 = None;
        rest.into_iter().chain(last_two.into_iter().rev().flatten()).for_each(Waker::wake);
    }
}
