//! The fabric, from which domains, event queues and passive endpoints are opened.

use std::ffi::c_int;

use crate::abi::*;
use crate::completions::Completions;
use crate::counter::Counter;
use crate::events::Events;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, status};
use crate::{domain, endpoint, events};

pub(crate) struct Fabric;

impl Object for Fabric {
    type Face = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;

    fn face(&self, fid: fid) -> fid_fabric {
        let ops = table!(fi_ops_fabric {
            domain: domain::open,
            domain2: domain::open_with_flags,
            passive_ep: endpoint::passive::open,
            eq_open: events::open,
            trywait: try_wait,
        });
        fid_fabric { fid, ops, api_version: 0 }
    }
}

impl Held<Fabric> {
    /// The version of the interface that the caller was written for. libfabric fills it in.
    pub(crate) fn interface(&self) -> u32 {
        self.seen().get().map_or(0, |face| face.api_version)
    }
}

pub(crate) extern "C" fn open(_: Ptr<fi_fabric_attr>, out: Ptr<Ptr<fid>>, context: usize) -> c_int {
    status(|| Held::publish(Fabric, context, out))
}

extern "C" fn try_wait(_: &Held<Fabric>, objects: Ptr<Ptr<fid>>, count: c_int) -> c_int {
    status(|| {
        let count = count.try_into().map_err(|_| Errno::INVALID)?;
        objects.slice(count).required()?.iter().try_for_each(|&object| {
            if let Some(queue) = Held::<Completions>::recognise(object) {
                queue.try_wait()
            } else if let Some(counter) = Held::<Counter>::recognise(object) {
                counter.try_wait()
            } else if let Some(queue) = Held::<Events>::recognise(object) {
                queue.try_wait()
            } else {
                Err(Errno::INVALID.because("fi_trywait takes queues and counters"))
            }
        })
    })
}
