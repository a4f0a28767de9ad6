//! Passive endpoints, and the requests that come to them.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cambric::{Address, ConnectionRequest, EndpointKind, EndpointOptions, EventQueue};

use super::connection::private_data;
use super::options::answer;
use super::port::{start, stop};
use super::socket::Socket;
use crate::abi::*;
use crate::domain::Domain;
use crate::events::{Events, Source};
use crate::fabric::Fabric;
use crate::gate::lock;
use crate::library::{Info, store};
use crate::name::Format;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};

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
    /// The listener, its queue in the engine, and the `fid` that its events name.
    listening: Option<(cambric::Endpoint, Option<EventQueue>, usize)>,
}

/// The `handle` of an `FI_CONNREQ`. It is C's until it is accepted or rejected.
pub(super) struct Request {
    pub(super) request: ConnectionRequest,
    pub(super) listener: Address,
    is_answered: AtomicBool,
}

impl Object for Request {
    type Face = fid;
    const CLASS: usize = FI_CLASS_CONNREQ;

    fn face(&self, fid: fid) -> fid {
        fid
    }

    fn close(&self) -> Result {
        if self.is_answered.swap(true, Ordering::AcqRel) { Err(Errno::BAD_STATE) } else { Ok(()) }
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
pub(crate) struct Template {
    info: Info,
    format: Format,
    listener: Address,
}

impl Template {
    pub(crate) fn describe(&self, request: &ConnectionRequest) -> Result<Info> {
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
        info.handle = Held::give_away(request, 0);
        Ok(copy)
    }
}

impl Passive {
    pub(super) fn give_up_socket(&self) -> Result<Socket> {
        lock(&self.state).socket.give_up(&self.domain)
    }

    fn apply_backlog(&self, state: &State) -> Result {
        let Some((handle, ..)) = state.listening else { return Ok(()) };
        self.domain.gate.enter(|core| {
            let mut options = core.options(handle)?;
            options.backlog = state.backlog;
            Ok(core.set_options(handle, options)?)
        })
    }
}

impl Object for Passive {
    type Face = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;

    fn face(&self, fid: fid) -> fid_pep {
        let ops = table!(fi_ops_ep { getopt: get_option });
        let cm =
            table!(fi_ops_cm { setname: set_name, getname: name, listen: listen, reject: reject });
        fid_pep { fid, ops, cm }
    }

    fn bind(this: &Held<Self>, other: Ptr<fid>, _flags: u64) -> Result {
        let (queue, mut state) = (Held::<Events>::recognise(other), lock(&this.state));
        let queue = queue.filter(|_| state.events.is_none());
        let wrong = || Errno::INVALID.because("a passive endpoint binds to one event queue");
        state.events = Some(queue.ok_or_else(wrong)?.share());
        Ok(())
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        if command != FI_BACKLOG {
            return Err(Errno::NOT_OFFERED);
        }
        let (backlog, mut state) = (*argument.cast::<c_int>().get().required()?, lock(&this.state));
        state.backlog = backlog.try_into().map_err(|_| Errno::INVALID)?;
        this.apply_backlog(&state)
    }

    fn close(&self) -> Result {
        let state = lock(&self.state);
        let Some(((handle, queue, fid), events)) = state.listening.zip(state.events.as_ref())
        else {
            return Ok(());
        };
        events.remove_source(fid);
        self.domain.gate.enter(|core| stop(core, handle, queue))
    }
}

pub(crate) extern "C" fn open(
    fabric: &Held<Fabric>,
    info: Ptr<fi_info>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let mut copy = Info::copy(info)?;
        let domain = Domain::new(fabric, info.get().required()?, true)?;
        let (socket, backlog) =
            (Socket::new(&domain, copy.first())?, EndpointOptions::DEFAULT.backlog);
        let state = State { socket, backlog, events: None, listening: None }.into();
        Held::publish(Passive { info: copy, state, domain }, context, out)
    })
}

extern "C" fn get_option(
    _: usize,
    level: c_int,
    name: c_int,
    value: Ptr<usize>,
    len: Ptr<usize>,
) -> c_int {
    let is_known = (level, name) == (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE);
    status(|| answer(is_known.then_some(cambric::PrivateData::MAX_LEN), value, len))
}

extern "C" fn set_name(this: &Held<Passive>, name: Ptr<u8>, len: usize) -> c_int {
    status(|| lock(&this.state).socket.set_name(&this.domain, name, len))
}

extern "C" fn name(this: &Held<Passive>, buffer: Ptr<u8>, room: Ptr<usize>) -> c_int {
    status(|| this.domain.format.write(&lock(&this.state).socket.name(&this.domain)?, buffer, room))
}

extern "C" fn listen(this: &Held<Passive>) -> c_int {
    status(|| {
        let (mut state, domain, identity) = (lock(&this.state), &this.domain, this.identity());
        let lacking = || Errno(FI_ENOEQ).because("the passive endpoint has no event queue");
        let events = state.events.clone().ok_or_else(lacking)?;
        let (info, listener) = (Info::copy(this.info.0)?, state.socket.name(domain)?);
        let (handle, queue) = start(domain, &mut state.socket, EndpointKind::Listener, &[])?;
        state.listening = Some((handle, queue, identity.0));
        let template = Some(Template { info, format: domain.format, listener }.into());
        let (gate, queue) = (domain.gate.clone(), queue.ok_or(Errno(FI_ENOEQ))?);
        events.add_source(Source { gate, queue, identity, template, has_ended: false });
        this.apply_backlog(&state)
    })
}

extern "C" fn reject(this: &Held<Passive>, handle: Ptr<fid>, data: Ptr<u8>, len: usize) -> c_int {
    status(|| {
        let (listener, ..) = lock(&this.state).listening.ok_or(Errno::BAD_STATE)?;
        let request = Held::<Request>::recognise(handle).ok_or(Errno::INVALID)?.share();
        let data = private_data(data, len)?;
        this.domain.gate.enter(|core| Ok(core.reject(listener, &request.request, data)?))?;
        Request::finish(&request);
        Ok(())
    })
}
