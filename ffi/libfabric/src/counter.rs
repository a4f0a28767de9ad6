//! Counters.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use cambric::Count;

use crate::abi::*;
use crate::domain::Domain;
use crate::lock::Interest;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};
use crate::sync::lock;
use crate::wait::{WaitObject, WaitSet, Waitable, block};

pub(crate) struct Counter {
    pub(crate) handle: cambric::Counter,
    /// Each half as the caller last had it. `fi_trywait` lets it sleep until either changes.
    seen: Mutex<Count>,
    wait: WaitObject,
    pub(crate) domain: Arc<Held<Domain>>,
}

/// A change from one reading of a counter.
struct Change<'a>(&'a Counter, &'a Mutex<Count>);

impl Waitable for Change<'_> {
    const ENDS_AT_SIGNAL: bool = false;

    fn arm(&self, set: &mut WaitSet) -> Result<bool> {
        let seen = *lock(self.1);
        self.0.domain.lock.arm(Interest::Change(self.0.handle, seen), set)
    }
}

impl Object for Counter {
    type Face = fid_cntr;
    const CLASSES: &[usize] = &[FI_CLASS_CNTR];

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        this.wait.control(command, argument)
    }

    fn close(&self) -> Result {
        self.domain.lock.enter(|state| {
            if state.work().is_some_and(|work| work.uses(self.handle)) {
                return Err(
                    Errno::BUSY.because("a counter cannot close while queued work names it")
                );
            }
            Ok(state.core.close_counter(self.handle)?)
        })
    }
}

impl Counter {
    /// The engine's handle for a counter of this domain.
    pub(crate) fn handle_in(domain: &Domain, counter: Ptr<fid>) -> Result<cambric::Counter> {
        let lacking = || Errno::INVALID.because("a trigger or deferred work names no counter");
        let counter = Held::<Self>::recognise(counter).ok_or_else(lacking)?;
        domain.check_owns(&counter.domain).map(|()| counter.handle)
    }

    /// `look` runs under the domain's lock, so that what it notes as seen never goes backwards.
    fn poll<T>(&self, look: impl FnOnce(Count, &mut Count) -> Result<T>) -> Result<T> {
        self.domain.lock.enter(|state| {
            state.poll();
            look(state.core.count(self.handle)?, &mut lock(&self.seen))
        })
    }

    /// Reads the successes or the errors. It has no way to fail, so it repeats the last reading.
    fn reading(&self, half: impl Fn(&mut Count) -> &mut u64) -> u64 {
        status(|| {
            let is_same = self.poll(|mut count, seen| {
                let value = *half(&mut count);
                Ok(std::mem::replace(half(seen), value) == value)
            })?;
            if is_same {
                self.domain.idle();
            }
            Ok(())
        });
        *half(&mut lock(&self.seen))
    }

    /// Changes the count, and starts what that triggers.
    fn change(&self, change: impl FnOnce(&mut Count)) -> c_int {
        status(|| {
            self.domain.lock.enter(|state| {
                let mut count = state.core.count(self.handle)?;
                change(&mut count);
                state.core.set_count(self.handle, count)?;
                state.poll();
                Ok(())
            })
        })
    }

    pub(crate) fn try_wait(&self) -> Result {
        self.wait.try_wait(&Change(self, &self.seen))
    }
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    attributes: Ptr<fi_cntr_attr>,
    out: Out<fid_cntr>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_cntr for Counter {
        read: read,
        readerr: read_errors,
        add: add,
        adderr: add_errors,
        set: set,
        seterr: set_errors,
        wait: wait,
    });
    status(|| {
        let attributes = attributes.get().required()?;
        if attributes.events != FI_CNTR_EVENTS_COMP {
            return Err(Errno::NOT_OFFERED.because("a counter counts completions"));
        } else if attributes.flags != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let wait = WaitObject::new(attributes.wait_obj)?;
        let handle = domain.lock.enter(|state| Ok(state.core.open_counter()?))?;
        let counter = Counter { handle, seen: Mutex::default(), wait, domain: domain.share() };
        Held::publish(counter, fid_cntr { ops, ..Default::default() }, context, out)
    })
}

extern "C" fn read(counter: &Held<Counter>) -> u64 {
    counter.reading(|count| &mut count.successes)
}

extern "C" fn read_errors(counter: &Held<Counter>) -> u64 {
    counter.reading(|count| &mut count.errors)
}

extern "C" fn add(counter: &Held<Counter>, more: u64) -> c_int {
    counter.change(|count| count.successes = count.successes.wrapping_add(more))
}

extern "C" fn add_errors(counter: &Held<Counter>, more: u64) -> c_int {
    counter.change(|count| count.errors = count.errors.wrapping_add(more))
}

extern "C" fn set(counter: &Held<Counter>, value: u64) -> c_int {
    counter.change(|count| count.successes = value)
}

extern "C" fn set_errors(counter: &Held<Counter>, value: u64) -> c_int {
    let changed = counter.change(|count| count.errors = value);
    // The caller knows of this change, so only waits that are under way end for it.
    lock(&counter.seen).errors = value;
    changed
}

/// An error that the caller has not yet seen ends the wait, even if it came before it.
extern "C" fn wait(counter: &Held<Counter>, threshold: u64, milliseconds: c_int) -> c_int {
    let latest = Mutex::new(*lock(&counter.seen));
    let known_errors = lock(&latest).errors;
    let attempt = || {
        counter.poll(|count, seen| {
            *lock(&latest) = count;
            match count {
                Count { successes, .. } if successes >= threshold => Ok(()),
                Count { errors, .. } if errors != known_errors => {
                    seen.errors = errors;
                    Err(Errno(FI_EAVAIL))
                }
                _ => Err(Errno::AGAIN),
            }
        })
    };
    status(|| block(&Change(counter, &latest), milliseconds, attempt))
}
