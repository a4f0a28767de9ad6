//! An endpoint's options, and cancelling.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use cambric::PrivateData;

use super::arguments::{answer, given};
use super::card_options;
use super::handle::Endpoint;
use super::port::Role;
use crate::abi::*;
use crate::info::{MAX_ATOMIC_BYTES, max_message};
use crate::object::Held;
use crate::state::{Entry, Failure, Work};
use crate::status::{Errno, Required, posted, status};
use crate::sync::lock;

/// Success means only that it was asked: the operation's completion tells whether it was in time.
pub(super) extern "C" fn cancel(this: &Held<Endpoint>, context: Void) -> isize {
    let port = &this.port;
    let is_named = |_, work: &Work<_>| {
        !work.is_deferred_work && work.name == context.address() && work.ticket.owner == port.number
    };
    posted(|| {
        this.lock.enter(|state| {
            if let Some(&shared) = port.shared.get() {
                state.extras().1.shared.get(shared).cancel(context)?;
            }
            if matches!(port.role, Role::SharedReceive) {
                return Ok(());
            }
            let own = port.enabled()?;
            if let Some(ticket) = state.work().and_then(|work| work.remove(is_named)) {
                ticket.report(&mut state.core, Entry::failed(context, 0, Failure::CANCELLED));
                return Ok(());
            }
            let context = context.address() as u64;
            let found = state.core.pending(own.handle)?.find(|it| it.context == context);
            found.map(|pending| state.core.cancel(pending.operation));
            Ok(())
        })
    })
}

fn size_limit(this: &Endpoint, name: c_int) -> Option<usize> {
    Some(match name {
        FI_OPT_MAX_MSG_SIZE..=FI_OPT_MAX_RMA_SIZE => {
            max_message(this.port.kind, &this.port.domain.settings.limits)
        }
        FI_OPT_INJECT_MSG_SIZE..=FI_OPT_INJECT_RMA_SIZE => this.port.inject_size,
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => MAX_ATOMIC_BYTES,
        _ => return None,
    })
}

pub(super) extern "C" fn get_option(
    this: &Held<Endpoint>,
    level: c_int,
    name: c_int,
    value: Void,
    len: Ptr<usize>,
) -> c_int {
    let found = match name {
        FI_OPT_MIN_MULTI_RECV => Some(this.port.min_multi_recv.load(Relaxed)),
        FI_OPT_CM_DATA_SIZE => Some(PrivateData::MAX_LEN),
        _ => size_limit(this, name),
    };
    status(|| match (level, found) {
        (FI_OPT_ENDPOINT, None) => card_options::get(&this.port, name, value, len),
        _ => answer(found.filter(|_| level == FI_OPT_ENDPOINT), value, len),
    })
}

pub(super) extern "C" fn set_option(
    this: &Held<Endpoint>,
    level: c_int,
    name: c_int,
    value: Void,
    len: usize,
) -> c_int {
    let size = || given::<usize>(value, len);
    status(|| match (level, name, size_limit(this, name)) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, _) => {
            size().map(|size| this.port.min_multi_recv.store(size, Relaxed))
        }
        (FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, _) => {
            let is_permitted = *value.get().required()? != 0;
            lock(&this.port.setup).socket.permit_shared_memory(is_permitted)
        }
        // A caller may promise to stay below a limit, which gains nothing here.
        (FI_OPT_ENDPOINT, _, Some(limit)) => (size()? <= limit).then_some(()).ok_or(Errno::INVALID),
        (FI_OPT_ENDPOINT, ..) => card_options::set(&this.port, name, value, len),
        _ => Err(Errno(libc::ENOPROTOOPT)),
    })
}
