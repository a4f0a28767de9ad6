//! An endpoint's name, and its connection.

use std::ffi::c_int;

use super::arguments::private_data;
use super::handle::Endpoint;
use super::passive::Request;
use crate::abi::*;
use crate::object::{Held, table};
use crate::status::{Errno, Result, status};
use crate::sync::lock;

pub(super) const CALLS: Ptr<fi_ops_cm> = table!(fi_ops_cm for Endpoint {
    setname: set_name,
    getname: name,
    getpeer: peer,
    connect: connect,
    accept: accept,
    shutdown: shut_down,
});

/// Connecting and accepting enable an endpoint, if the caller has not.
fn connectable(this: &Held<Endpoint>) -> Result<cambric::Endpoint> {
    if this.port.kind != FI_EP_MSG {
        return Err(Errno::NOT_OFFERED);
    }
    Endpoint::enable(this)?;
    Ok(this.port.enabled()?.handle)
}

extern "C" fn set_name(this: &Held<Endpoint>, name: Void, len: usize) -> c_int {
    status(|| lock(&this.port.named().setup).socket.set_name(&this.port.domain, name, len))
}

/// As with sockets, the accepting end goes by the address that its client dialled.
extern "C" fn name(this: &Held<Endpoint>, buffer: Void, room: Ptr<usize>) -> c_int {
    status(|| {
        let (mut setup, domain) = (lock(&this.port.named().setup), &this.port.domain);
        let name = match &setup.request {
            Some(request) => request.listener,
            None => setup.socket.name(domain)?,
        };
        domain.format.write(&name, buffer, room)
    })
}

extern "C" fn peer(this: &Held<Endpoint>, buffer: Void, room: Ptr<usize>) -> c_int {
    status(|| {
        let peer = lock(&this.port.setup).peer.ok_or(Errno(libc::ENOTCONN))?;
        this.port.domain.format.write(&peer, buffer, room)
    })
}

extern "C" fn connect(this: &Held<Endpoint>, address: Void, data: Void, len: usize) -> c_int {
    status(|| {
        let (handle, data) = (connectable(this)?, private_data(data, len)?);
        let address = this.port.domain.format.read(address, 0)?;
        this.lock.enter(|state| Ok(state.core.connect(handle, &address, data)?))?;
        lock(&this.port.setup).peer = Some(address);
        Ok(())
    })
}

extern "C" fn accept(this: &Held<Endpoint>, data: Void, len: usize) -> c_int {
    status(|| {
        let (handle, data) = (connectable(this)?, private_data(data, len)?);
        let mut setup = lock(&this.port.setup);
        let lacking = || Errno::BAD_STATE.because("the endpoint was not opened from an FI_CONNREQ");
        let request = setup.request.clone().ok_or_else(lacking)?;
        this.lock.enter(|state| Ok(state.core.accept(handle, &request.request, data)?))?;
        setup.peer = Some(request.request.address);
        Request::finish(&request);
        Ok(())
    })
}

extern "C" fn shut_down(this: &Held<Endpoint>, _flags: u64) -> c_int {
    status(|| {
        connectable(this)?;
        this.lock.enter(|state| this.port.shut_down(state))?;
        if let Some(events) = &lock(&this.port.setup).events {
            events.report_shutdown(Endpoint::first(this).identity().fid);
        }
        Ok(())
    })
}
