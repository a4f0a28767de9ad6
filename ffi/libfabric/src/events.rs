//! Event queues. Reading one, from any thread, is what moves connections along.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cambric::{ConnectionRequest, ErrorEvent, Event, EventQueue, PrivateData};

use crate::abi::*;
use crate::fabric::Fabric;
use crate::library::{Info, library};
use crate::lock::{DomainLock, Interest};
use crate::object::{Held, Identity, Object, lend, table};
use crate::status::{Errno, Required, Result, count, explain, status};
use crate::sync::lock;
use crate::wait::{WaitObject, WaitSet, Waitable, Waker, block_on_queue};

/// A domain's owner takes no lock, and so wakes nobody when its own poll brings an event.
const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// Data wakes a waiting reader too. Resting after this many tries keeps it out of the owner's way.
const EAGER_TRIES: u32 = 64;
const REST: Duration = Duration::from_millis(1);
const LEAST_CAPACITY: usize = 1024;

pub(crate) struct Events {
    capacity: usize,
    contents: Mutex<Contents>,
    wait: WaitObject,
    _fabric: Arc<Held<Fabric>>,
}

#[derive(Default)]
struct Contents {
    /// Those of one domain are together.
    sources: Vec<Source>,
    entries: VecDeque<Entry>,
    errors: VecDeque<(fi_eq_err_entry, PrivateData)>,
    /// The data of the error last read, which the caller may point at.
    error_data: PrivateData,
    sleepers: Vec<Waker>,
}

/// Makes the `fi_info` of an `FI_CONNREQ`.
pub(crate) type Describe = Box<dyn Fn(&ConnectionRequest) -> Result<Info> + Send>;

/// A connected or passive endpoint.
pub(crate) struct Source {
    pub(crate) lock: Arc<DomainLock>,
    pub(crate) queue: EventQueue,
    pub(crate) identity: Identity,
    /// For a passive one, what describes its requests.
    pub(crate) describe: Option<Describe>,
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
    fn shares_domain(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lock, &other.lock)
    }

    fn translate(&mut self, event: Event) -> Result<Option<Entry>> {
        let fid = Some(self.identity.fid);
        let entry = |event, info, data: &[u8]| Some(Entry { event, fid, info, data: data.into() });
        Ok(match (event, &self.describe) {
            (Event::ConnectionRequest { request, .. }, Some(describe)) => {
                entry(FI_CONNREQ, Some(describe(&request)?), &request.data)
            }
            (Event::Connected { data, .. }, _) => entry(FI_CONNECTED, None, &data),
            (Event::Shutdown { .. }, _) => self.end(),
            _ => None,
        })
    }

    /// The one `FI_SHUTDOWN` that a connection gets, whichever side ends it first.
    fn end(&mut self) -> Option<Entry> {
        let entry = Entry {
            event: FI_SHUTDOWN,
            fid: Some(self.identity.fid),
            info: None,
            data: Vec::new(),
        };
        (!std::mem::replace(&mut self.has_ended, true)).then_some(entry)
    }

    fn failure(&self, failure: ErrorEvent) -> (fi_eq_err_entry, PrivateData) {
        let (fid, context) = (self.identity.fid, self.identity.context.address());
        let Errno(err) = failure.error.into();
        (fi_eq_err_entry { fid, context, err, prov_errno: err, ..Default::default() }, failure.data)
    }
}

impl Contents {
    /// Polls each domain, and takes one event from each endpoint. The rest stay with the engine,
    /// so that a listener's backlog bounds them.
    fn gather(&mut self) -> Result {
        for group in self.sources.chunk_by_mut(Source::shares_domain) {
            group[0].lock.clone().visit(|state, _| {
                state.poll();
                let core = &mut state.core;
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
        self.sleepers.drain(..).for_each(|sleeper| sleeper.wake());
    }
}

impl Events {
    pub(crate) fn add_source(&self, source: Source) {
        let mut contents = lock(&self.contents);
        let place = contents.sources.iter().position(|other| other.shares_domain(&source));
        contents.sources.insert(place.unwrap_or(0), source);
        contents.wake_sleepers();
    }

    /// Forgets an endpoint, and the events that name it.
    pub(crate) fn remove_source(&self, fid: usize) {
        let mut contents = lock(&self.contents);
        contents.sources.retain(|source| source.identity.fid != fid);
        contents.entries.retain(|entry| entry.fid != Some(fid));
        contents.errors.retain(|(error, _)| error.fid != fid);
    }

    pub(crate) fn report_shutdown(&self, fid: usize) {
        let mut contents = lock(&self.contents);
        let entry = contents
            .sources
            .iter_mut()
            .find(|source| source.identity.fid == fid)
            .and_then(Source::end);
        contents.entries.extend(entry);
        contents.wake_sleepers();
    }

    fn read(&self, event: Ptr<u32>, buffer: Void, room: usize, flags: u64) -> Result<usize> {
        let mut contents = lock(&self.contents);
        if contents.is_empty() {
            contents.gather()?;
        }
        if !contents.errors.is_empty() {
            return Err(Errno(FI_EAVAIL));
        }
        let entry = contents.entries.front().ok_or(Errno::AGAIN)?;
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
            contents.entries.pop_front().and_then(|entry| entry.info).map(Info::give_away);
        }
        Ok(len)
    }

    pub(crate) fn try_wait(&self) -> Result {
        self.wait.try_wait(self)
    }
}

impl Waitable for Events {
    fn arm(&self, set: &mut WaitSet) -> Result<bool> {
        let (mut contents, waker) = (lock(&self.contents), set.waker());
        contents.sleepers.retain(|other| other.is_awaited() && !other.is_same(&waker));
        contents.sleepers.push(waker);
        let mut may_sleep = contents.is_empty();
        for group in contents.sources.chunk_by(Source::shares_domain) {
            may_sleep &= group[0].lock.visit(|state, sleepers| {
                let is_idle = sleepers.arm(state, Interest::Event(group[0].queue), set);
                Ok(is_idle
                    && group.iter().all(|source| state.core.has_event(source.queue) == Ok(false)))
            })?;
            set.shorten(LOOK_AGAIN);
        }
        Ok(may_sleep)
    }
}

impl Object for Events {
    type Face = fid_eq;
    const CLASSES: &[usize] = &[FI_CLASS_EQ];

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        this.wait.control(command, argument)
    }
}

pub(crate) extern "C" fn open(
    fabric: &Held<Fabric>,
    attributes: Ptr<fi_eq_attr>,
    out: Out<fid_eq>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_eq for Events {
        read: read,
        readerr: read_error,
        write: write,
        sread: wait,
        strerror: error_text,
    });
    status(|| {
        let attributes = attributes.get().required()?;
        let queue = Events {
            capacity: attributes.size.max(LEAST_CAPACITY),
            contents: Mutex::default(),
            wait: WaitObject::new(attributes.wait_obj)?,
            _fabric: fabric.share(),
        };
        Held::publish(queue, fid_eq { ops, ..Default::default() }, context, out)
    })
}

extern "C" fn read(
    queue: &Held<Events>,
    event: Ptr<u32>,
    buffer: Void,
    room: usize,
    flags: u64,
) -> isize {
    count(|| queue.read(event, buffer, room, flags))
}

extern "C" fn wait(
    queue: &Held<Events>,
    event: Ptr<u32>,
    buffer: Void,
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
    count(|| block_on_queue(&**queue, milliseconds, attempt))
}

extern "C" fn read_error(queue: &Held<Events>, out: Ptr<fi_eq_err_entry>, flags: u64) -> isize {
    count(|| {
        let (out, mut contents) = (out.get_mut().required()?, lock(&queue.contents));
        let (error, data) = contents.errors.front().cloned().ok_or(Errno::AGAIN)?;
        if flags & FI_PEEK == 0 {
            contents.errors.pop_front();
        }
        contents.error_data = data;
        // A caller that reuses its entry hands back what it was lent, which is no buffer of its own.
        let (kept, own) = (lend(&contents.error_data), out.err_data);
        let (err_data, err_data_size) = match out.err_data_size {
            room @ 1.. if !own.is_null() && own.raw() != kept.raw() => {
                (own, own.fill(room, &contents.error_data))
            }
            _ if contents.error_data.is_empty() => (Ptr::NULL, 0),
            _ => (kept, contents.error_data.len()),
        };
        *out = fi_eq_err_entry { err_data, err_data_size, ..error };
        Ok(size_of_val(out))
    })
}

extern "C" fn write(
    queue: &Held<Events>,
    event: u32,
    bytes: Void,
    len: usize,
    _flags: u64,
) -> isize {
    count(|| {
        let (data, mut contents) = (bytes.slice(len).required()?.into(), lock(&queue.contents));
        if contents.entries.len() >= queue.capacity {
            return Err(Errno::AGAIN);
        }
        contents.entries.push_back(Entry { event, fid: None, info: None, data });
        contents.wake_sleepers();
        Ok(len)
    })
}

extern "C" fn error_text(
    _: &Held<Events>,
    errno: c_int,
    _: Void,
    buffer: Text,
    room: usize,
) -> Text {
    explain(library().error_text(errno), buffer, room)
}
