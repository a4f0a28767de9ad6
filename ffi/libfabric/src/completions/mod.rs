//! Completion queues.

mod entry;

use std::collections::VecDeque;
use std::ffi::{c_char, c_int};
use std::hint::cold_path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use cambric::CompletionQueue;
pub(crate) use entry::{Entry, Failure, message_flags};
use entry::{Format, Room};

use crate::abi::*;
use crate::domain::Domain;
use crate::gate::{Gate, lock};
use crate::library::library;
use crate::object::{Held, Object, lend_mut, table};
use crate::status::{Errno, Required, Result, count, explain, status};
use crate::wait::{Interest, Nap, WaitObject, Waitable, block};

/// What a read returns when it finds no entry.
const NOTHING: isize = -libc::EAGAIN as isize;

pub(crate) struct Completions {
    gate: Arc<Gate>,
    pub(crate) handle: CompletionQueue,
    format: u32,
    has_kept: AtomicBool,
    /// Entries that come before those in the engine's queue: errors, and the answers to peeks.
    kept: Mutex<VecDeque<Entry>>,
    /// The failure last read, and room for its text, which the caller may point at.
    last_failure: Mutex<(Option<Failure>, [c_char; 256])>,
    is_signalled: AtomicBool,
    wait: WaitObject,
    pub(crate) domain: Arc<Held<Domain>>,
}

impl Completions {
    /// Each of its callers passes a closure of its own, since only one with a single caller is sure
    /// to be inlined through the catch.
    #[inline(always)]
    fn read<F: Format>(&self, room: impl FnOnce() -> Room<F>) -> isize {
        let read = count(
            #[inline(always)]
            || {
                self.gate.enter(
                    #[inline(always)]
                    move |core| self.poll_and_read(core, room()),
                )
            },
        );
        if read == NOTHING {
            self.domain.idle();
        }
        read
    }

    #[inline(always)]
    fn poll_and_read<F: Format>(&self, core: &mut cambric::Domain, room: Room<F>) -> Result<usize> {
        if room.len == 0 || room.entries.is_null() || self.has_kept.load(Relaxed) {
            cold_path();
            // Copies, so that only this branch has to keep the room and the result in memory.
            let stored = self.read_kept(core, Room { ..room })?;
            return Ok(stored);
        }
        let has_finished = |core: &cambric::Domain| core.has_completion(self.handle) == Ok(true);
        if !has_finished(core) {
            core.poll();
        }
        let mut stored = 0;
        while let Some(done) = core.next_message_completion(self.handle) {
            room.store(core, stored, &Entry::of_message(&done));
            stored += 1;
            if stored == room.len {
                break;
            }
        }
        match stored {
            0 if !has_finished(core) => Err(Errno::AGAIN),
            0 => Ok(self.read_finished(core, Room { ..room })?),
            _ => Ok(stored),
        }
    }

    /// Reads any kind of entry from the engine's queue, up to the first error.
    #[inline(never)]
    fn read_finished<F: Format>(&self, core: &mut cambric::Domain, room: Room<F>) -> Result<usize> {
        for stored in 0..room.len {
            match self.next(core) {
                Some(entry @ Entry { failure: None, .. }) => room.store(core, stored, &entry),
                Some(failed) => {
                    self.keep(failed);
                    return if stored == 0 { Err(Errno(FI_EAVAIL)) } else { Ok(stored) };
                }
                None => return Ok(stored),
            }
        }
        Ok(room.len)
    }

    /// With no room it only says whether there is something to read.
    #[inline(never)]
    fn read_kept<F: Format>(&self, core: &mut cambric::Domain, room: Room<F>) -> Result<usize> {
        room.entries.start(room.len).required()?;
        core.poll();
        let (mut kept, mut stored) = (lock(&self.kept), 0);
        match kept.front() {
            Some(Entry { failure: Some(_), .. }) => return Err(Errno(FI_EAVAIL)),
            None if !core.has_completion(self.handle)? => return Err(Errno::AGAIN),
            _ => {}
        }
        while let Some(entry) =
            kept.pop_front_if(|entry| stored < room.len && entry.failure.is_none())
        {
            room.store(core, stored, &entry);
            stored += 1;
        }
        self.has_kept.store(!kept.is_empty(), Relaxed);
        Ok(stored)
    }

    fn next(&self, core: &mut cambric::Domain) -> Option<Entry> {
        core.next_completion(self.handle).ok()?.map(|done| Entry::of(core, &done))
    }

    fn keep(&self, entry: Entry) {
        let mut kept = lock(&self.kept);
        kept.push_back(entry);
        self.has_kept.store(true, Relaxed);
    }

    /// Adds an entry that the engine did not make, if the caller has not let too many pile up.
    pub(crate) fn add(&self, make: impl FnOnce(&mut cambric::Domain) -> Result<Entry>) -> Result {
        self.gate.enter(|core| {
            if lock(&self.kept).len() >= core.limits().receives as usize {
                return Err(Errno::AGAIN);
            }
            make(core).map(|entry| self.keep(entry))
        })?;
        self.gate.wake_sleepers();
        Ok(())
    }

    /// Takes everything from the engine's queue, and keeps the entries that `is_wanted`.
    pub(crate) fn set_aside(&self, core: &mut cambric::Domain, is_wanted: impl Fn(&Entry) -> bool) {
        std::iter::from_fn(|| self.next(core)).filter(is_wanted).for_each(|entry| self.keep(entry));
    }

    fn take_error(&self, core: &mut cambric::Domain) -> Result<(Entry, u64)> {
        if !self.has_kept.load(Relaxed) {
            self.keep(self.next(core).ok_or(Errno::AGAIN)?);
        }
        let mut kept = lock(&self.kept);
        let entry = kept.pop_front_if(|entry| entry.failure.is_some()).ok_or(Errno::AGAIN)?;
        self.has_kept.store(!kept.is_empty(), Relaxed);
        let source = entry.source(core);
        Ok((entry, source))
    }

    pub(crate) fn try_wait(&self) -> Result {
        if self.is_signalled.swap(false, SeqCst) {
            Err(Errno::AGAIN)
        } else {
            self.wait.try_wait(self)
        }
    }
}

impl Waitable for Completions {
    fn arm(&self, nap: &mut Nap) -> Result<bool> {
        let may_sleep = self.gate.arm(Interest::Completion(self.handle), nap)?;
        Ok(may_sleep && !self.has_kept.load(Relaxed) && !self.is_signalled.load(SeqCst))
    }
}

impl Object for Completions {
    type Face = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;

    fn face(&self, fid: fid) -> fid_cq {
        let ops = match self.format {
            FI_CQ_FORMAT_TAGGED => calls::<fi_cq_tagged_entry>(),
            FI_CQ_FORMAT_DATA => calls::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_MSG => calls::<fi_cq_msg_entry>(),
            _ => calls::<fi_cq_entry>(),
        };
        fid_cq { fid, ops }
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        this.wait.control(command, argument)
    }

    fn close(&self) -> Result {
        self.gate.enter(|core| Ok(core.close_completion_queue(self.handle)?))
    }
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    attributes: Option<&mut fi_cq_attr>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let attributes = attributes.required()?;
        if attributes.flags & !FI_AFFINITY != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        attributes.format = match attributes.format {
            FI_CQ_FORMAT_UNSPEC => FI_CQ_FORMAT_CONTEXT,
            format @ ..=FI_CQ_FORMAT_TAGGED => format,
            _ => return Err(Errno::INVALID.because("the completion format is unknown")),
        };
        let queue = Completions {
            wait: WaitObject::new(attributes.wait_obj)?,
            handle: domain.gate.enter(|core| Ok(core.open_completion_queue()?))?,
            gate: domain.gate.clone(),
            format: attributes.format,
            has_kept: false.into(),
            kept: Mutex::default(),
            last_failure: Mutex::new((None, [0; _])),
            is_signalled: false.into(),
            domain: domain.share(),
        };
        Held::publish(queue, context, out)
    })
}

fn calls<F: Format>() -> Ptr<fi_ops_cq> {
    table!(fi_ops_cq {
        read: read::<F>,
        readfrom: read_from::<F>,
        readerr: read_error,
        sread: wait::<F>,
        sreadfrom: wait_from::<F>,
        signal: signal,
        strerror: error_text,
    })
}

extern "C" fn read<F: Format>(queue: &Held<Completions>, entries: Ptr<F>, len: usize) -> isize {
    queue.read(|| Room { entries, sources: Ptr::NULL, len })
}

#[inline(never)]
extern "C" fn read_from<F: Format>(
    queue: &Held<Completions>,
    entries: Ptr<F>,
    len: usize,
    sources: Ptr<u64>,
) -> isize {
    queue.read(|| Room { entries, sources, len })
}

extern "C" fn wait<F: Format>(
    queue: &Held<Completions>,
    entries: Ptr<F>,
    len: usize,
    condition: usize,
    milliseconds: c_int,
) -> isize {
    wait_from(queue, entries, len, Ptr::NULL, condition, milliseconds)
}

/// A threshold is only a hint, so the first entry ends the wait.
extern "C" fn wait_from<F: Format>(
    queue: &Held<Completions>,
    entries: Ptr<F>,
    len: usize,
    sources: Ptr<u64>,
    _condition: usize,
    milliseconds: c_int,
) -> isize {
    let attempt = || match read_from(queue, entries, len, sources) {
        NOTHING if !queue.is_signalled.swap(false, SeqCst) => Err(Errno::AGAIN),
        outcome => Ok(outcome),
    };
    count(|| {
        let outcome = block(&**queue, milliseconds, attempt)?;
        usize::try_from(outcome).map_err(|_| Errno(-outcome as c_int))
    })
}

extern "C" fn signal(queue: &Held<Completions>) -> c_int {
    status(|| {
        queue.is_signalled.store(true, SeqCst);
        queue.gate.wake_sleepers();
        Ok(())
    })
}

/// An error has no data: callers reuse their entry, and would hand a lent pointer back as a buffer.
extern "C" fn read_error(
    queue: &Held<Completions>,
    out: Ptr<fi_cq_err_entry>,
    _flags: u64,
) -> isize {
    count(|| {
        let (error, interface) = (out.get_mut().required()?, queue.domain.fabric.interface());
        let (entry, source) = queue.gate.enter(|core| queue.take_error(core))?;
        let failure = entry.failure.ok_or(Errno::AGAIN)?;
        lock(&queue.last_failure).0 = Some(failure);
        if let Failure::Operation(cause @ cambric::Error::Peer(_)) = failure {
            // MPI passes on no more than that there was an error.
            log::warn!("an operation with address {source} failed: {cause}");
        }
        (error.olen, error.err, error.prov_errno) =
            (failure.overflow(), failure.errno(), failure.errno());
        if interface < version(1, 5) || std::mem::take(&mut error.err_data_size) == 0 {
            error.err_data = Ptr::NULL;
        }
        out.cast().put(entry.fields);
        if interface >= version(1, 20) {
            out.at(1).cast().put(source);
        }
        Ok(1)
    })
}

/// The error last read is explained in full.
extern "C" fn error_text(
    queue: &Held<Completions>,
    errno: c_int,
    _data: usize,
    buffer: Ptr<c_char>,
    room: usize,
) -> Ptr<c_char> {
    let text = match &mut *lock(&queue.last_failure) {
        (Some(Failure::Operation(error)), text) if Errno::of(*error).0 == errno => {
            let lent = lend_mut(text);
            lent.fill_text(text.len(), &error.to_string());
            lent
        }
        _ => library().error_text(errno),
    };
    explain(text, buffer, room)
}
