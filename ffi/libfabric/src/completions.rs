//! Completion queues.

use std::ffi::{c_char, c_int};
use std::hint::cold_path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use cambric::Peer;

use crate::abi::*;
use crate::domain::Domain;
use crate::library::library;
use crate::lock::{DomainLock, Interest};
use crate::object::{Held, Object, lend_mut, table};
use crate::state::{Entry, Failure, Queue, State};
use crate::status::{Errno, Required, Result, count, explain, status};
use crate::sync::lock;
use crate::wait::{WaitObject, WaitSet, Waitable, block_on_queue};

type This<'a> = &'a Held<Completions>;

/// What a read returns when it finds no entry.
const NOTHING: isize = Errno::AGAIN.negated();

pub(crate) struct Completions {
    lock: Arc<DomainLock>,
    pub(crate) queue: Arc<Queue>,
    /// The queue's, one load nearer.
    handle: cambric::CompletionQueue,
    last_failure: Mutex<LastFailure>,
    /// `fi_cq_signal` ends every wait that is under way, or else the next one.
    signals: AtomicU64,
    is_signalled: AtomicBool,
    wait: WaitObject,
    pub(crate) domain: Arc<Held<Domain>>,
}

/// The failure last read.
struct LastFailure {
    failure: Option<Failure>,
    /// Its peer's.
    host_id: Option<u64>,
    /// Room for its text, which the caller may point at.
    text: [c_char; 256],
}

/// An entry in a format that a queue can be opened with.
trait Format {
    fn of(all: fi_cq_tagged_entry) -> Self;
}

macro_rules! formats {
    ($($format:ident { $($field:ident)* })*) => {$(
        impl Format for $format {
            fn of(all: fi_cq_tagged_entry) -> Self {
                Self { $($field: all.$field),* }
            }
        }
    )*};
}

formats! {
    fi_cq_entry { op_context }
    fi_cq_msg_entry { op_context flags len }
    fi_cq_data_entry { op_context flags len buf data }
    fi_cq_tagged_entry { op_context flags len buf data tag }
}

/// The caller's arrays of entries and, if it wants them, of sources.
struct Room<F> {
    entries: Ptr<F>,
    sources: Ptr<u64>,
    len: usize,
}

impl<F: Format> Room<F> {
    /// A source is at first the engine's handle, or 0, and must then be
    /// [numbered](Self::number_sources).
    #[inline]
    fn store(&self, index: usize, entry: &Entry) {
        self.entries.put_at(index, F::of(entry.fields));
        let is_inbound = entry.fields.flags & (FI_RECV | FI_REMOTE_WRITE) != 0;
        self.sources.put_at(index, entry.peer.filter(|_| is_inbound).map_or(0, Peer::to_bits));
    }

    #[inline]
    fn number_sources(&self, state: &mut State, stored: usize) {
        for source in (0..stored).map_while(|index| self.sources.at(index).get_mut()) {
            *source = number_of(state, (*source != 0).then(|| Peer::from_bits(*source)));
        }
    }
}

#[inline]
fn number_of(state: &mut State, peer: Option<Peer>) -> u64 {
    peer.map_or(FI_ADDR_NOTAVAIL, |peer| state.vectors.number_of(&mut state.core, peer))
}

impl Completions {
    /// Each caller has an instance, since only a function with one caller is sure to be inlined.
    #[inline]
    fn read<F: Format, const IS_SHARED: bool, const HAS_SOURCES: bool>(
        &self,
        entries: Void,
        len: usize,
        sources: Ptr<u64>,
    ) -> isize {
        let sources = if HAS_SOURCES { sources } else { Ptr::NULL };
        // It counts the entries that it has stored, or gives nothing if the next takes more care.
        let read = self.lock.try_enter::<IS_SHARED>(|state| {
            if len == 0 || entries.is_null() || self.queue.has_kept() {
                return None;
            }
            let (room, handle) = (Room::<F> { entries: entries.cast(), sources, len }, self.handle);
            if state.core.has_completion(handle) != Ok(true) {
                // Only a shared domain has a progress thread to tell.
                state.was_polled |= IS_SHARED;
                state.core.poll();
                if state.has_extras() {
                    cold_path();
                    state.run_extras();
                    (!self.queue.has_kept()).then_some(())?;
                }
                if state.core.has_completion(handle) != Ok(true) {
                    return Some(0);
                }
            }
            let mut stored = 0;
            for done in state.core.simple_completions(handle).ok()? {
                room.store(stored, &Entry::simple(&done));
                // Its buffer frees nothing.
                std::mem::forget(done);
                stored += 1;
                if stored == room.len {
                    break;
                }
            }
            room.number_sources(state, stored);
            (stored > 0).then_some(stored as isize)
        });
        match read {
            None => self.read_any::<F>(entries, len, sources),
            Some(0) => self.found_nothing(),
            Some(read) => read,
        }
    }

    #[inline]
    fn found_nothing(&self) -> isize {
        self.domain.idle();
        NOTHING
    }

    #[cold]
    #[inline(never)]
    fn read_any<F: Format>(&self, entries: Void, len: usize, sources: Ptr<u64>) -> isize {
        let room = Room { entries: entries.cast::<F>(), sources, len };
        let read = count(|| {
            self.lock.enter(|state| {
                state.poll();
                self.read_kept(state, &room)
            })
        });
        if read == NOTHING { self.found_nothing() } else { read }
    }

    /// With no room it only says whether there is something to read.
    fn read_kept<F: Format>(&self, state: &mut State, room: &Room<F>) -> Result<usize> {
        room.entries.start(room.len).required()?;
        let (mut stored, mut outcome) = (0, Err(Errno::AGAIN));
        while let Some(entry) = self.queue.take_if(&mut state.core, |entry| {
            outcome = if entry.failure.is_some() { Err(Errno(FI_EAVAIL)) } else { Ok(0) };
            outcome.is_ok() && stored < room.len
        }) {
            room.store(stored, &entry);
            stored += 1;
        }
        room.number_sources(state, stored);
        if stored == 0 { outcome } else { Ok(stored) }
    }

    fn is_signalled_since(&self, signals: u64) -> bool {
        self.is_signalled.load(SeqCst) || self.signals.load(SeqCst) != signals
    }

    pub(crate) fn try_wait(&self) -> Result {
        let reader = Reader { queue: self, signals: self.signals.load(SeqCst) };
        match self.is_signalled.swap(false, SeqCst) {
            true => Err(Errno::AGAIN),
            false => self.wait.try_wait(&reader),
        }
    }
}

/// One whose wait began after this many signals.
struct Reader<'a> {
    queue: &'a Completions,
    signals: u64,
}

impl Waitable for Reader<'_> {
    fn arm(&self, set: &mut WaitSet) -> Result<bool> {
        let Completions { lock, queue, .. } = self.queue;
        let may_sleep = lock.arm(Interest::Completion(queue.clone()), set)?;
        Ok(may_sleep && !self.queue.is_signalled_since(self.signals))
    }
}

impl Object for Completions {
    type Face = fid_cq;
    const CLASSES: &[usize] = &[FI_CLASS_CQ];

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        this.wait.control(command, argument)
    }

    fn close(&self) -> Result {
        self.lock.enter(|state| Ok(state.core.close_completion_queue(self.queue.handle)?))
    }
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    attributes: Ptr<fi_cq_attr>,
    out: Out<fid_cq>,
    context: Void,
) -> c_int {
    status(|| {
        let attributes = attributes.get_mut().required()?;
        if attributes.flags & !FI_AFFINITY != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let is_shared = domain.lock.is_shared();
        let ops = match attributes.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => calls::<fi_cq_entry>(is_shared),
            FI_CQ_FORMAT_MSG => calls::<fi_cq_msg_entry>(is_shared),
            FI_CQ_FORMAT_DATA => calls::<fi_cq_data_entry>(is_shared),
            FI_CQ_FORMAT_TAGGED => calls::<fi_cq_tagged_entry>(is_shared),
            _ => return Err(Errno::INVALID.because("the completion format is unknown")),
        };
        attributes.format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
        let wait = WaitObject::new(attributes.wait_obj)?;
        let handle = domain.lock.enter(|state| Ok(state.core.open_completion_queue()?))?;
        let queue = Completions {
            wait,
            queue: Queue::new(handle).into(),
            handle,
            lock: domain.lock.clone(),
            last_failure: Mutex::new(LastFailure { failure: None, host_id: None, text: [0; _] }),
            signals: 0.into(),
            is_signalled: false.into(),
            domain: domain.share(),
        };
        Held::publish(queue, fid_cq { ops, ..Default::default() }, context, out)
    })
}

fn calls<F: Format>(is_shared: bool) -> Ptr<fi_ops_cq> {
    fn calls<F: Format, const IS_SHARED: bool>() -> Ptr<fi_ops_cq> {
        table!(fi_ops_cq for Completions {
            read: read::<F, IS_SHARED>,
            readfrom: read_from::<F, IS_SHARED>,
            readerr: read_error,
            sread: wait::<F, IS_SHARED>,
            sreadfrom: wait_from::<F, IS_SHARED>,
            signal: signal,
            strerror: error_text,
        })
    }
    if is_shared { calls::<F, true>() } else { calls::<F, false>() }
}

extern "C" fn read<F: Format, const IS_SHARED: bool>(
    this: This,
    entries: Void,
    len: usize,
) -> isize {
    this.read::<F, IS_SHARED, false>(entries, len, Ptr::NULL)
}

#[inline(never)]
extern "C" fn read_from<F: Format, const IS_SHARED: bool>(
    this: This,
    entries: Void,
    len: usize,
    sources: Ptr<u64>,
) -> isize {
    this.read::<F, IS_SHARED, true>(entries, len, sources)
}

extern "C" fn wait<F: Format, const IS_SHARED: bool>(
    this: This,
    entries: Void,
    len: usize,
    condition: Void,
    milliseconds: c_int,
) -> isize {
    wait_from::<F, IS_SHARED>(this, entries, len, Ptr::NULL, condition, milliseconds)
}

/// A threshold is only a hint, so the first entry ends the wait.
extern "C" fn wait_from<F: Format, const IS_SHARED: bool>(
    this: This,
    entries: Void,
    len: usize,
    sources: Ptr<u64>,
    _condition: Void,
    milliseconds: c_int,
) -> isize {
    let reader = Reader { queue: this, signals: this.signals.load(SeqCst) };
    let attempt = || match read_from::<F, IS_SHARED>(this, entries, len, sources) {
        NOTHING if this.is_signalled_since(reader.signals) => {
            this.is_signalled.store(false, SeqCst);
            Err(Errno::INTERRUPTED)
        }
        outcome => usize::try_from(outcome).map_err(|_| Errno(-outcome as c_int)),
    };
    count(|| block_on_queue(&reader, milliseconds, attempt))
}

extern "C" fn signal(this: This) -> c_int {
    status(|| {
        this.is_signalled.store(true, SeqCst);
        this.signals.fetch_add(1, SeqCst);
        this.lock.wake_sleepers();
        Ok(())
    })
}

/// An error has no data: callers reuse their entry, and would hand a lent pointer back as a buffer.
extern "C" fn read_error(this: This, out: Ptr<fi_cq_err_entry>, _flags: u64) -> isize {
    count(|| {
        let (error, interface) = (out.get_mut().required()?, this.domain.fabric.interface());
        let (peer, host_id, entry) = this.lock.enter(|state| {
            let entry = this.queue.take_if(&mut state.core, |entry| entry.failure.is_some());
            let entry = entry.ok_or(Errno::AGAIN)?;
            let host_id = entry.peer.and_then(|peer| state.core.host_id(peer));
            Ok((number_of(state, entry.peer), host_id, entry))
        })?;
        let failure = entry.failure.ok_or(Errno::AGAIN)?;
        let mut last = lock(&this.last_failure);
        last.failure = Some(failure);
        last.host_id = host_id;
        if let Failure::Engine(cause @ cambric::Error::Peer(_)) = failure {
            // MPI passes on no more than that there was an error.
            log::warn!("an operation with address {peer} failed: {cause}");
        }
        error.olen = failure.overflow();
        error.err = failure.errno().0;
        error.prov_errno = error.err;
        if interface < version(1, 5) || std::mem::take(&mut error.err_data_size) == 0 {
            error.err_data = Ptr::NULL;
        }
        out.cast().put(entry.fields);
        if interface >= version(1, 20) {
            out.at(1).cast().put(peer);
        }
        Ok(1)
    })
}

/// The error last read is explained in full.
extern "C" fn error_text(this: This, errno: c_int, _data: Void, buffer: Text, room: usize) -> Text {
    let text = match &mut *lock(&this.last_failure) {
        LastFailure { failure: Some(Failure::Engine(error)), host_id, text }
            if Errno::of(*error).0 == errno =>
        {
            let host = host_id.map(|id| format!(" (peer host id: i-0{id:016x})"));
            let lent = lend_mut(text);
            lent.fill_text(text.len(), &format!("{error}{}", host.unwrap_or_default()));
            lent
        }
        _ => library().error_text(errno),
    };
    explain(text, buffer, room)
}
