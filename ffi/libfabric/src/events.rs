//! Event queues. Reading one, from any thread, is what moves connections along.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cambric::{ErrorEvent, Event, EventQueue, PrivateData};

use crate::abi::*;
use crate::endpoint::passive::Template;
use crate::fabric::Fabric;
use crate::gate::{Gate, lock};
use crate::library::{Info, library};
use crate::object::{Held, Object, lend, table};
use crate::status::{Errno, Required, Result, count, explain, status};
use crate::wait::{Bell, Interest, Nap, WaitObject, Waitable, block};

/// A domain's owner takes no lock, and so wakes nobody when its own poll brings an event.
const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// Data wakes a waiting reader too. Resting after this many tries keeps it out of the owner's way.
const EAGER_TRIES: u32 = 64;
const REST: Duration = Duration::from_millis(1);
const LEAST_CAPACITY: usize = 1024;

pub(crate) struct Events {
    capacity: usize,
    state: Mutex<State>,
    wait: WaitObject,
    _fabric: Arc<Held<Fabric>>,
}

#[derive(Default)]
struct State {
    /// Those of one domain are together.
    sources: Vec<Source>,
    entries: VecDeque<Entry>,
    errors: VecDeque<(fi_eq_err_entry, PrivateData)>,
    /// The data of the error last read, which the caller may point at.
    error_data: PrivateData,
    sleepers: Vec<Weak<Bell>>,
}

/// A connected or passive endpoint.
pub(crate) struct Source {
    pub(crate) gate: Arc<Gate>,
    pub(crate) queue: EventQueue,
    /// The endpoint's `fid` and context.
    pub(crate) identity: (usize, usize),
    /// For a passive one, what describes its requests.
    pub(crate) template: Option<Arc<Template>>,
    pub(crate) has_ended: bool,
}

struct Entry {
    event: u32,
    /// The endpoint, unless the caller wrote the entry.
    fid: Option<usize>,
    info: Option<Info>,
    data: Vec<u8>,
}

impl Source {
    fn translate(&mut self, event: Event) -> Result<Option<Entry>> {
        let fid = Some(self.identity.0);
        let entry = |event, info, data: &[u8]| Some(Entry { event, fid, info, data: data.into() });
        Ok(match (event, &self.template) {
            (Event::ConnectionRequest { request, .. }, Some(template)) => {
                entry(FI_CONNREQ, Some(template.describe(&request)?), &request.data)
            }
            (Event::Connected { data, .. }, _) => entry(FI_CONNECTED, None, &data),
            (Event::Shutdown { .. }, _) => self.end(),
            _ => None,
        })
    }

    /// The one `FI_SHUTDOWN` that a connection gets, whichever side ends it first.
    fn end(&mut self) -> Option<Entry> {
        let entry =
            Entry { event: FI_SHUTDOWN, fid: Some(self.identity.0), info: None, data: Vec::new() };
        (!std::mem::replace(&mut self.has_ended, true)).then_some(entry)
    }

    fn failure(&self, failure: ErrorEvent) -> (fi_eq_err_entry, PrivateData) {
        let ((fid, context), Errno(err)) = (self.identity, failure.error.into());
        (fi_eq_err_entry { fid, context, err, prov_errno: err, ..Default::default() }, failure.data)
    }
}

impl State {
    /// Polls each domain, and takes one event from each endpoint. The rest stay with the engine,
    /// so that a listener's backlog bounds them.
    fn gather(&mut self) -> Result {
        for group in self.sources.chunk_by_mut(|one, other| Arc::ptr_eq(&one.gate, &other.gate)) {
            group[0].gate.clone().visit(|core, _| {
                core.poll();
                for source in group {
                    self.errors
                        .extend(core.next_event_error(source.queue)?.map(|it| source.failure(it)));
                    if let Some(event) = core.next_event(source.queue)? {
                        self.entries.extend(source.translate(event)?);
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.errors.is_empty()
    }

    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|bell| Bell::ring(&bell));
    }
}

impl Events {
    pub(crate) fn add_source(&self, source: Source) {
        let mut state = lock(&self.state);
        let place = state.sources.iter().position(|other| Arc::ptr_eq(&other.gate, &source.gate));
        state.sources.insert(place.unwrap_or(0), source);
        state.wake_sleepers();
    }

    /// Forgets an endpoint, and the events that name it.
    pub(crate) fn remove_source(&self, fid: usize) {
        let mut state = lock(&self.state);
        state.sources.retain(|source| source.identity.0 != fid);
        state.entries.retain(|entry| entry.fid != Some(fid));
        state.errors.retain(|(error, _)| error.fid != fid);
    }

    pub(crate) fn report_shutdown(&self, fid: usize) {
        let mut state = lock(&self.state);
        let entry =
            state.sources.iter_mut().find(|source| source.identity.0 == fid).and_then(Source::end);
        state.entries.extend(entry);
        state.wake_sleepers();
    }

    fn read(&self, event: Ptr<u32>, buffer: Ptr<u8>, room: usize, flags: u64) -> Result<usize> {
        let mut state = lock(&self.state);
        if state.is_empty() {
            state.gather()?;
        }
        if !state.errors.is_empty() {
            return Err(Errno(FI_EAVAIL));
        }
        let entry = state.entries.front().ok_or(Errno::AGAIN)?;
        let head = entry.fid.map_or(0, |_| size_of::<fi_eq_cm_entry>());
        // A connection's data is cut to fit, but what the caller wrote must come back whole.
        if buffer.is_null() || room < entry.fid.map_or(entry.data.len(), |_| head) {
            return Err(Errno(FI_ETOOSMALL));
        }
        if let Some(fid) = entry.fid {
            let info = entry.info.as_ref().map_or(Ptr::NULL, |info| info.0);
            buffer.cast().put(fi_eq_cm_entry { fid, info });
        }
        event.put(entry.event);
        let len = head + buffer.at(head).fill(room - head, &entry.data);
        if flags & FI_PEEK == 0 {
            state.entries.pop_front().and_then(|entry| entry.info).map(Info::give_away);
        }
        Ok(len)
    }

    pub(crate) fn try_wait(&self) -> Result {
        self.wait.try_wait(self)
    }
}

impl Waitable for Events {
    fn arm(&self, nap: &mut Nap) -> Result<bool> {
        let (mut state, bell) = (lock(&self.state), nap.bell());
        state.sleepers.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&bell));
        state.sleepers.push(bell);
        let mut may_sleep = state.is_empty();
        for group in state.sources.chunk_by(|one, other| Arc::ptr_eq(&one.gate, &other.gate)) {
            may_sleep &= group[0].gate.visit(|core, sleepers| {
                let is_idle = sleepers.arm(core, Interest::Event(group[0].queue), nap);
                Ok(is_idle && group.iter().all(|source| core.has_event(source.queue) == Ok(false)))
            })?;
            nap.shorten(LOOK_AGAIN);
        }
        Ok(may_sleep)
    }
}

impl Object for Events {
    type Face = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    fn face(&self, fid: fid) -> fid_eq {
        let ops = table!(fi_ops_eq {
            read: read,
            readerr: read_error,
            write: write,
            sread: wait,
            strerror: error_text,
        });
        fid_eq { fid, ops }
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        this.wait.control(command, argument)
    }
}

pub(crate) extern "C" fn open(
    fabric: &Held<Fabric>,
    attributes: Option<&fi_eq_attr>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let attributes = attributes.required()?;
        let queue = Events {
            capacity: attributes.size.max(LEAST_CAPACITY),
            state: Mutex::default(),
            wait: WaitObject::new(attributes.wait_obj)?,
            _fabric: fabric.share(),
        };
        Held::publish(queue, context, out)
    })
}

extern "C" fn read(
    queue: &Held<Events>,
    event: Ptr<u32>,
    buffer: Ptr<u8>,
    room: usize,
    flags: u64,
) -> isize {
    count(|| queue.read(event, buffer, room, flags))
}

extern "C" fn wait(
    queue: &Held<Events>,
    event: Ptr<u32>,
    buffer: Ptr<u8>,
    room: usize,
    milliseconds: c_int,
    flags: u64,
) -> isize {
    let mut tries = 0u32;
    let attempt = || {
        tries = tries.saturating_add(1);
        if tries > EAGER_TRIES {
            std::thread::sleep(REST);
        }
        queue.read(event, buffer, room, flags)
    };
    count(|| block(&**queue, milliseconds, attempt))
}

extern "C" fn read_error(
    queue: &Held<Events>,
    out: Option<&mut fi_eq_err_entry>,
    flags: u64,
) -> isize {
    count(|| {
        let (out, mut state) = (out.required()?, lock(&queue.state));
        let (error, data) = state.errors.front().cloned().ok_or(Errno::AGAIN)?;
        if flags & FI_PEEK == 0 {
            state.errors.pop_front();
        }
        state.error_data = data;
        // A caller that reuses its entry hands back what it was lent, which is no buffer of its own.
        let (kept, own) = (lend(&state.error_data), out.err_data);
        let (err_data, err_data_size) = match out.err_data_size {
            room @ 1.. if !own.is_null() && own.raw() != kept.raw() => {
                (own, own.fill(room, &state.error_data))
            }
            _ if state.error_data.is_empty() => (Ptr::NULL, 0),
            _ => (kept, state.error_data.len()),
        };
        *out = fi_eq_err_entry { err_data, err_data_size, ..error };
        Ok(size_of_val(out))
    })
}

extern "C" fn write(
    queue: &Held<Events>,
    event: u32,
    bytes: Ptr<u8>,
    len: usize,
    _flags: u64,
) -> isize {
    count(|| {
        let (data, mut state) = (bytes.slice(len).required()?.into(), lock(&queue.state));
        if state.entries.len() >= queue.capacity {
            return Err(Errno::AGAIN);
        }
        state.entries.push_back(Entry { event, fid: None, info: None, data });
        state.wake_sleepers();
        Ok(len)
    })
}

extern "C" fn error_text(
    _: usize,
    errno: c_int,
    _: usize,
    buffer: Ptr<c_char>,
    room: usize,
) -> Ptr<c_char> {
    explain(library().error_text(errno), buffer, room)
}
