//! Passive endpoints, and the requests that come to them.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cambric::{Address, ConnectionRequest, EndpointKind, EndpointOptions};

use super::arguments::{answer, private_data};
use super::socket::{Socket, Started};
use crate::abi::*;
use crate::domain::Domain;
use crate::events::{Events, Source};
use crate::fabric::Fabric;
use crate::library::{Info, store};
use crate::name::Format;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};
use crate::sync::lock;

/// libfabric opens a server's domain only once a request has come, so it has one of its own.
pub(super) struct Passive {
    info: Info,
    state: Mutex<State>,
    domain: Domain,
}

struct State {
    socket: Socket,
    backlog: u32,
    events: Option<Arc<Held<Events>>>,
    /// The listener, and the `fid` that its events name.
    listening: Option<(Started, usize)>,
}

/// The `handle` of an `FI_CONNREQ`. It is C's until it is accepted or rejected.
pub(super) struct Request {
    pub(super) request: ConnectionRequest,
    pub(super) listener: Address,
    is_answered: AtomicBool,
}

impl Object for Request {
    type Face = fid;
    const CLASSES: &[usize] = &[FI_CLASS_CONNREQ];

    fn close(&self) -> Result {
        if self.is_answered.swap(true, Ordering::AcqRel) { Err(Errno::BUSY) } else { Ok(()) }
    }
}

impl Request {
    #[allow(unsafe_code)]
    pub(super) fn finish(this: &Arc<Held<Self>>) {
        if this.close().is_ok() {
            // SAFETY: only the first to close it ends C's hold.
            unsafe { Held::take_back(this) }
        }
    }
}

/// What a listener's `FI_CONNREQ`s are made from.
struct Template {
    info: Info,
    format: Format,
    listener: Address,
}

impl Template {
    fn describe(&self, request: &ConnectionRequest) -> Result<Info> {
        let mut copy = Info::copy(self.info.0)?;
        let (info, listener) = (copy.first(), self.listener);
        for (address, field, len) in [
            (&listener, &mut info.src_addr, &mut info.src_addrlen),
            (&request.address, &mut info.dest_addr, &mut info.dest_addrlen),
        ] {
            if let Some(bytes) = self.format.encode(address) {
                store(field, &bytes)?;
                *len = bytes.len();
            }
        }
        let request = Request { request: request.clone(), listener, is_answered: false.into() };
        info.handle = Held::give_away(request, fid::default(), Ptr::NULL);
        Ok(copy)
    }
}

impl Passive {
    pub(super) fn give_up_socket(&self) -> Result<Socket> {
        lock(&self.state).socket.give_up(&self.domain)
    }

    fn apply_backlog(&self, state: &State) -> Result {
        let Some((Started { handle, .. }, _)) = state.listening else { return Ok(()) };
        self.domain.lock.enter(|it| {
            let core = &mut it.core;
            let mut options = core.options(handle)?;
            options.backlog = state.backlog;
            Ok(core.set_options(handle, options)?)
        })
    }
}

impl Object for Passive {
    type Face = fid_pep;
    const CLASSES: &[usize] = &[FI_CLASS_PEP];

    fn bind(this: &Held<Self>, other: Ptr<fid>, _flags: u64) -> Result {
        let (queue, mut state) = (Held::<Events>::recognise(other), lock(&this.state));
        let queue = queue.filter(|_| state.events.is_none());
        let wrong = || Errno::INVALID.because("a passive endpoint binds to one event queue");
        state.events = Some(queue.ok_or_else(wrong)?.share());
        Ok(())
    }

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        if command != FI_BACKLOG {
            return Err(Errno::NOT_OFFERED);
        }
        let (backlog, mut state) = (*argument.cast::<c_int>().get().required()?, lock(&this.state));
        state.backlog = backlog.try_into().map_err(|_| Errno::INVALID)?;
        this.apply_backlog(&state)
    }

    fn close(&self) -> Result {
        let state = lock(&self.state);
        let Some(((started, fid), events)) = state.listening.zip(state.events.as_ref()) else {
            return Ok(());
        };
        events.remove_source(fid);
        self.domain.lock.enter(|it| started.stop(&mut it.core))
    }
}

pub(crate) extern "C" fn open(
    fabric: &Held<Fabric>,
    info: Ptr<fi_info>,
    out: Out<fid_pep>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_ep for Passive { getopt: get_option });
    let cm = table!(fi_ops_cm for Passive {
        setname: set_name,
        getname: name,
        listen: listen,
        reject: reject,
    });
    let face = fid_pep { ops, cm, ..Default::default() };
    status(|| {
        let mut copy = Info::copy(info)?;
        let domain = Domain::of_listener(fabric, info.get().required()?)?;
        let (socket, backlog) =
            (Socket::new(&domain, copy.first())?, EndpointOptions::DEFAULT.backlog);
        let state = State { socket, backlog, events: None, listening: None }.into();
        Held::publish(Passive { info: copy, state, domain }, face, context, out)
    })
}

extern "C" fn get_option(
    _: &Held<Passive>,
    level: c_int,
    name: c_int,
    value: Void,
    len: Ptr<usize>,
) -> c_int {
    let is_known = (level, name) == (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE);
    status(|| answer(is_known.then_some(cambric::PrivateData::MAX_LEN), value, len))
}

extern "C" fn set_name(this: &Held<Passive>, name: Void, len: usize) -> c_int {
    status(|| lock(&this.state).socket.set_name(&this.domain, name, len))
}

extern "C" fn name(this: &Held<Passive>, buffer: Void, room: Ptr<usize>) -> c_int {
    status(|| this.domain.format.write(&lock(&this.state).socket.name(&this.domain)?, buffer, room))
}

extern "C" fn listen(this: &Held<Passive>) -> c_int {
    status(|| {
        let (mut state, domain, identity) = (lock(&this.state), &this.domain, this.identity());
        let lacking = || Errno(FI_ENOEQ).because("the passive endpoint has no event queue");
        let events = state.events.clone().ok_or_else(lacking)?;
        let (info, listener) = (Info::copy(this.info.0)?, state.socket.name(domain)?);
        let started = state.socket.start(domain, EndpointKind::Listener, &[])?;
        state.listening = Some((started, identity.fid));
        let template = Template { info, format: domain.format, listener };
        events.add_source(Source {
            lock: domain.lock.clone(),
            queue: started.events.ok_or(Errno(FI_ENOEQ))?,
            identity,
            describe: Some(Box::new(move |request| template.describe(request))),
            has_ended: false,
        });
        this.apply_backlog(&state)
    })
}

extern "C" fn reject(this: &Held<Passive>, handle: Ptr<fid>, data: Void, len: usize) -> c_int {
    status(|| {
        let (Started { handle: listener, .. }, _) =
            lock(&this.state).listening.ok_or(Errno::BAD_STATE)?;
        let request = Held::<Request>::recognise(handle).ok_or(Errno::INVALID)?.share();
        let data = private_data(data, len)?;
        this.domain.lock.enter(|it| Ok(it.core.reject(listener, &request.request, data)?))?;
        Request::finish(&request);
        Ok(())
    })
}
