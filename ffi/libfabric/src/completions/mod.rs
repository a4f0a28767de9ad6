//! Completion queues.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use cambric::{Completion, CompletionQueue, Error, Kind, Peer};

use crate::abi::*;
use crate::domain::Domain;
use crate::gate::{Gate, lock};
use crate::library::library;
use crate::object::{Held, Object, lend_mut, table};
use crate::status::{Errno, Required, Result, count, explain, status};
use crate::wait::{Interest, Nap, WaitObject, Waitable, block};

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

pub(crate) struct Entry {
    pub(crate) fields: fi_cq_tagged_entry,
    pub(crate) peer: Option<Peer>,
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    Operation(Error),
    /// A peek found nothing.
    NoMessage,
}

impl Failure {
    fn errno(self) -> c_int {
        match self {
            Self::Operation(error) => Errno::of(error).0,
            Self::NoMessage => libc::ENOMSG,
        }
    }

    /// The bytes that did not fit.
    fn overflow(self) -> usize {
        match self {
            Self::Operation(Error::Truncated { message_len, buffer_len }) => {
                (message_len - buffer_len) as usize
            }
            _ => 0,
        }
    }
}

/// The caller's arrays of entries and, if it wants them, of sources.
#[derive(Clone, Copy)]
struct Room {
    entries: Ptr<u8>,
    sources: Ptr<u64>,
    len: usize,
}

#[inline(always)]
pub(crate) fn message_flags(tag: Option<u64>, data: Option<u64>) -> u64 {
    tag.map_or(FI_MSG, |_| FI_TAGGED) | data.map_or(0, |_| FI_REMOTE_CQ_DATA)
}

#[inline(always)]
fn translate(core: &cambric::Domain, done: &Completion) -> fi_cq_tagged_entry {
    let mut entry = fi_cq_tagged_entry {
        op_context: done.context as usize,
        flags: FI_RECV | message_flags(done.tag, done.data),
        len: done.len,
        buf: 0,
        data: done.data.unwrap_or(0),
        tag: done.tag.unwrap_or(0),
    };
    if done.kind == Kind::Receive {
        if done.offset.is_some() {
            entry.buf =
                core.piece(done).map_or(0, |bytes| bytes.start().as_ptr().expose_provenance());
        }
        return entry;
    }
    (entry.flags, entry.len) = match done.kind {
        Kind::Send => (FI_SEND | message_flags(done.tag, None), done.len),
        Kind::Write => (FI_RMA | FI_WRITE, done.len),
        Kind::Read => (FI_RMA | FI_READ, done.len),
        Kind::Atomic => (FI_ATOMIC | FI_WRITE, done.len),
        Kind::Fetch => (FI_ATOMIC | FI_READ, done.len),
        Kind::Immediate => (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, done.len),
        Kind::MultiReceive => (FI_MULTI_RECV, 0),
        _ => (0, 0),
    };
    entry
}

fn number_of(core: &cambric::Domain, peer: Option<Peer>) -> u64 {
    peer.and_then(|peer| core.number_of(peer)).map_or(FI_ADDR_NOTAVAIL, u64::from)
}

impl Completions {
    #[inline(always)]
    fn store(&self, core: &cambric::Domain, room: Room, index: usize, entry: &Entry) {
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, .. } = entry.fields;
        match self.format {
            FI_CQ_FORMAT_TAGGED => room.entries.cast().at(index).put(entry.fields),
            FI_CQ_FORMAT_MSG => {
                room.entries.cast().at(index).put(fi_cq_msg_entry { op_context, flags, len })
            }
            FI_CQ_FORMAT_DATA => room.entries.cast().at(index).put(fi_cq_data_entry {
                op_context,
                flags,
                len,
                buf,
                data,
            }),
            _ => room.entries.cast().at(index).put(fi_cq_entry { op_context }),
        }
        if !room.sources.is_null() {
            room.sources.at(index).put(number_of(core, entry.peer));
        }
    }

    #[inline(always)]
    fn next(&self, core: &mut cambric::Domain) -> Option<Entry> {
        let done = core.next_completion(self.handle).ok()??;
        let failure = done.result.err().map(Failure::Operation);
        Some(Entry { fields: translate(core, &done), peer: done.peer, failure })
    }

    #[inline(always)]
    fn read(&self, room: Room) -> Result<usize> {
        room.entries.start(room.len).required()?;
        let read = self.gate.enter(
            #[inline(always)]
            |core| {
                if room.len == 0 || core.has_completion(self.handle) != Ok(true) {
                    core.poll();
                }
                if self.has_kept.load(Relaxed) || room.len == 0 {
                    return self.read_kept(core, room);
                }
                for index in 0..room.len {
                    match self.next(core) {
                        Some(entry) if entry.failure.is_none() => {
                            self.store(core, room, index, &entry)
                        }
                        Some(entry) => return self.stop_at_error(entry, index),
                        None if index == 0 => return Err(Errno::AGAIN),
                        None => return Ok(index),
                    }
                }
                Ok(room.len)
            },
        );
        if read == Err(Errno::AGAIN) {
            self.domain.idle();
        }
        read
    }

    #[cold]
    fn stop_at_error(&self, entry: Entry, stored: usize) -> Result<usize> {
        self.keep(entry);
        if stored == 0 { Err(Errno(FI_EAVAIL)) } else { Ok(stored) }
    }

    /// With no room it only says whether there is something to read.
    #[cold]
    fn read_kept(&self, core: &mut cambric::Domain, room: Room) -> Result<usize> {
        let (mut kept, mut stored) = (lock(&self.kept), 0);
        match kept.front() {
            Some(Entry { failure: Some(_), .. }) => return Err(Errno(FI_EAVAIL)),
            None if !core.has_completion(self.handle)? => return Err(Errno::AGAIN),
            _ => {}
        }
        while let Some(entry) =
            kept.pop_front_if(|entry| stored < room.len && entry.failure.is_none())
        {
            self.store(core, room, stored, &entry);
            stored += 1;
        }
        self.has_kept.store(!kept.is_empty(), Relaxed);
        Ok(stored)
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
        let source = number_of(core, entry.peer);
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
        let ops = table!(fi_ops_cq {
            read: read,
            readfrom: read_from,
            readerr: read_error,
            sread: wait,
            sreadfrom: wait_from,
            signal: signal,
            strerror: error_text,
        });
        fid_cq { fid, ops }
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        this.wait.control(command, argument)
    }

    fn close(&self) -> Result {
        self.gate.enter(|core| Ok(core.close_queue(self.handle)?))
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
            handle: domain.gate.enter(|core| Ok(core.open_queue()?))?,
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

extern "C" fn read(queue: &Held<Completions>, entries: Ptr<u8>, len: usize) -> isize {
    count(
        #[inline(always)]
        || queue.read(Room { entries, sources: Ptr::NULL, len }),
    )
}

#[inline(never)]
extern "C" fn read_from(
    queue: &Held<Completions>,
    entries: Ptr<u8>,
    len: usize,
    sources: Ptr<u64>,
) -> isize {
    count(|| queue.read(Room { entries, sources, len }))
}

extern "C" fn wait(
    queue: &Held<Completions>,
    entries: Ptr<u8>,
    len: usize,
    condition: usize,
    milliseconds: c_int,
) -> isize {
    wait_from(queue, entries, len, Ptr::NULL, condition, milliseconds)
}

/// A threshold is only a hint, so the first entry ends the wait.
extern "C" fn wait_from(
    queue: &Held<Completions>,
    entries: Ptr<u8>,
    len: usize,
    sources: Ptr<u64>,
    _condition: usize,
    milliseconds: c_int,
) -> isize {
    const NOTHING: isize = -libc::EAGAIN as isize;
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
