//! Who does a node's work: threads that block on it, a thread of its own, or a task.
//!
//! Each takes turns at polling while packets flow. The last thread to go to sleep prepares the
//! device and watches its descriptor. Any later use of the domain undoes that, so whoever uses it
//! rouses a thread, unless one is awake. A task is always roused and never relied on, because its
//! runtime may not be running.

use std::hint;
use std::sync::Arc;
use std::task::Waker;

use cambric_core::{Error, Instant, Wait};

use super::hub::{Hub, State};
use crate::thread;
use crate::wait::alarm::{Alarm, readable};

#[derive(Default)]
pub(super) struct Attendants {
    awake: usize,
    asleep: Vec<Arc<Alarm>>,
    spare_alarms: Vec<Arc<Alarm>>,
    /// A thread or a task of the node's own exists.
    pub(super) has_background: bool,
    /// The task, while it sleeps.
    pub(super) task: Option<Waker>,
}

impl Attendants {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_background && self.awake == 0 && self.asleep.is_empty()
    }

    pub(super) fn rouse(&mut self, woken: &mut Vec<Waker>) {
        woken.extend(self.task.take());
        if self.awake == 0
            && let Some(alarm) = self.asleep.pop()
        {
            self.awake = 1;
            woken.push(alarm.into());
        }
    }
}

/// A thread's place among a node's attendants.
pub(super) struct Attendant {
    hub: Arc<Hub>,
    pub(super) alarm: Arc<Alarm>,
}

impl Attendant {
    pub(super) fn join(hub: &Arc<Hub>, state: &mut State) -> Result<Self, Error> {
        let alarm = state.attendants.spare_alarms.pop().map_or_else(Alarm::new, Ok)?;
        state.attendants.awake += 1;
        Ok(Self { hub: hub.clone(), alarm })
    }

    /// Polls once and, if there is nothing to do, sleeps until there is or the alarm rings.
    pub(super) fn take_turn(&self, deadline: Instant) -> Result<(), Error> {
        let mut state = self.hub.lock();
        if state.is_closed {
            return Err(Error::Cancelled);
        }
        let is_last = state.attendants.awake == 1;
        let Wait::Until(time) = state.turn(is_last) else {
            self.hub.spin(state);
            // Lets others at the lock.
            (0..4).for_each(|_| hint::spin_loop());
            return Ok(());
        };
        state.attendants.awake -= 1;
        state.attendants.asleep.push(self.alarm.clone());
        drop(state);
        let device = self.hub.descriptor.filter(|_| is_last).unwrap_or(-1);
        let mut list = [self.alarm.entry(), readable(device)];
        let slept = self.alarm.sleep(&mut list, time.min(deadline));
        let attendants = &mut self.hub.lock().attendants;
        if let Some(place) = attendants.asleep.iter().position(|it| Arc::ptr_eq(it, &self.alarm)) {
            attendants.asleep.remove(place);
            attendants.awake += 1;
        }
        slept.map(drop)
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        let mut state = self.hub.lock();
        state.attendants.awake -= 1;
        state.attendants.spare_alarms.push(self.alarm.clone());
        state.hand_over();
    }
}

impl State {
    /// An attendant has left. If it was the last, futures that still wait start a thread.
    pub(super) fn hand_over(&mut self) {
        if self.attendants.is_empty() { self.wake_all() } else { self.stir() }
    }
}

pub(super) fn start_thread(hub: &Arc<Hub>, state: &mut State) -> Result<(), Error> {
    if state.attendants.has_background {
        return Ok(());
    }
    let (hub, alarm) = (hub.clone(), Alarm::new()?);
    let work = move || {
        let attendant = Attendant { hub, alarm };
        let error = loop {
            attendant.alarm.take();
            if let Err(error) = attendant.take_turn(Instant::NEVER) {
                break error;
            }
        };
        if error != Error::Cancelled {
            log::error!("a node's thread has stopped: {error}");
        }
        attendant.hub.lock().attendants.has_background = false;
    };
    thread::spawn("cambric-node", Box::new(work)).map_err(|error| {
        let code = error.raw_os_error().unwrap_or(0);
        Error::Device { what: "cannot start a thread to do a node's work", code }
    })?;
    state.attendants.has_background = true;
    state.attendants.awake += 1;
    Ok(())
}
