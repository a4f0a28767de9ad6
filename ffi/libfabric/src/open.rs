//! Opening a fabric and a domain, whose tables name every other kind of object.

use std::ffi::c_int;

use crate::abi::*;
use crate::completions::{self, Completions};
use crate::counter::{self, Counter};
use crate::domain::Domain;
use crate::events::{self, Events};
use crate::fabric::Fabric;
use crate::object::{Held, table};
use crate::status::{Errno, Required, Result, status};
use crate::{endpoint, region, vector};

pub(crate) extern "C" fn fabric(
    _: Ptr<fi_fabric_attr>,
    out: Out<fid_fabric>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_fabric for Fabric {
        domain: domain,
        domain2: domain_with_flags,
        passive_ep: endpoint::passive::open,
        eq_open: events::open,
        trywait: try_wait,
    });
    status(|| Held::publish(Fabric, fid_fabric { ops, ..Default::default() }, context, out))
}

extern "C" fn domain(
    fabric: &Held<Fabric>,
    info: Ptr<fi_info>,
    out: Out<fid_domain>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_domain for Domain {
        av_open: vector::open,
        cq_open: completions::open,
        cntr_open: counter::open,
        endpoint: endpoint::open,
        endpoint2: endpoint::open_with_flags,
        scalable_ep: endpoint::open_scalable,
        stx_ctx: endpoint::open_shared_transmit,
        srx_ctx: endpoint::open_shared_receive,
        query_atomic: endpoint::atomics::query,
    });
    let face = fid_domain { ops, mr: region::CALLS, ..Default::default() };
    status(|| {
        Held::publish(Domain::new(fabric, info.get().required()?, control)?, face, context, out)
    })
}

extern "C" fn domain_with_flags(
    fabric: &Held<Fabric>,
    info: Ptr<fi_info>,
    out: Out<fid_domain>,
    flags: u64,
    context: Void,
) -> c_int {
    if flags == 0 { domain(fabric, info, out, context) } else { -libc::ENOSYS }
}

fn control(domain: &Domain, command: c_int, argument: Void) -> Result {
    match command {
        FI_QUEUE_WORK => endpoint::work::queue(domain, argument.cast()),
        FI_CANCEL_WORK => endpoint::work::cancel(domain, argument.cast()),
        FI_FLUSH_WORK => endpoint::work::flush(domain, argument.cast()),
        FI_MAP_RAW_MR => region::map_raw_key(argument.cast().get().required()?),
        FI_UNMAP_KEY => Ok(()),
        _ => Err(Errno::NOT_OFFERED),
    }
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
