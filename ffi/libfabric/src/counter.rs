//! Counters.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use cambric::Count;

use crate::abi::*;
use crate::domain::Domain;
use crate::gate::lock;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};
use crate::wait::{Interest, Nap, WaitObject, Waitable, block};

pub(crate) struct Counter {
    pub(crate) handle: cambric::Counter,
    /// The reading that the caller last had. `fi_trywait` lets it sleep until that changes.
    seen: Mutex<Count>,
    wait: WaitObject,
    pub(crate) domain: Arc<Held<Domain>>,
}

/// A change from one reading of a counter.
struct Change<'a>(&'a Counter, &'a Mutex<Count>);

impl Waitable for Change<'_> {
    fn arm(&self, nap: &mut Nap) -> Result<bool> {
        let seen = *lock(self.1);
        self.0.domain.gate.arm(Interest::Change(self.0.handle, seen), nap)
    }
}

impl Object for Counter {
    type Face = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;

    fn face(&self, fid: fid) -> fid_cntr {
        let ops = table!(fi_ops_cntr {
            read: read,
            readerr: read_errors,
            add: add,
            adderr: add_errors,
            set: set,
            seterr: set_errors,
            wait: wait,
        });
        fid_cntr { fid, ops }
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        this.wait.control(command, argument)
    }

    fn close(&self) -> Result {
        self.domain.gate.enter(|core| Ok(core.close_counter(self.handle)?))
    }
}

impl Counter {
    fn poll(&self) -> Result<Count> {
        self.domain.gate.enter(|core| {
            core.poll();
            Ok(core.count(self.handle)?)
        })
    }

    /// A call that returns a count has no way to fail, so it repeats the last reading.
    fn reading(&self) -> Count {
        status(|| {
            let count = self.poll()?;
            if std::mem::replace(&mut *lock(&self.seen), count) == count {
                self.domain.idle();
            }
            Ok(())
        });
        *lock(&self.seen)
    }

    /// Changes the count, and starts what that triggers.
    fn change(&self, change: impl FnOnce(&mut Count)) -> c_int {
        status(|| {
            self.domain.gate.enter(|core| {
                let mut count = core.count(self.handle)?;
                change(&mut count);
                core.set_count(self.handle, count)?;
                core.poll();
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
    attributes: Option<&fi_cntr_attr>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let attributes = attributes.required()?;
        if attributes.events != FI_CNTR_EVENTS_COMP {
            return Err(Errno::NOT_OFFERED.because("a counter counts completions"));
        } else if attributes.flags != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let wait = WaitObject::new(attributes.wait_obj)?;
        let handle = domain.gate.enter(|core| Ok(core.open_counter()?))?;
        let counter = Counter { handle, seen: Mutex::default(), wait, domain: domain.share() };
        Held::publish(counter, context, out)
    })
}

extern "C" fn read(counter: &Held<Counter>) -> u64 {
    counter.reading().successes
}

extern "C" fn read_errors(counter: &Held<Counter>) -> u64 {
    counter.reading().errors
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
    counter.change(|count| count.errors = value)
}

/// An error that the caller has not yet seen ends the wait, even if it came before it.
extern "C" fn wait(counter: &Held<Counter>, threshold: u64, milliseconds: c_int) -> c_int {
    let latest = Mutex::new(*lock(&counter.seen));
    let known_errors = lock(&latest).errors;
    let attempt = || {
        let count = counter.poll()?;
        *lock(&latest) = count;
        match count {
            Count { successes, .. } if successes >= threshold => Ok(()),
            Count { errors, .. } if errors > known_errors => Err(Errno(FI_EAVAIL)),
            _ => Err(Errno::AGAIN),
        }
    };
    status(|| match block(&Change(counter, &latest), milliseconds, attempt) {
        Err(Errno::AGAIN) => Err(Errno(libc::ETIMEDOUT)),
        Err(errno) => {
            *lock(&counter.seen) = *lock(&latest);
            Err(errno)
        }
        Ok(()) => Ok(()),
    })
}
