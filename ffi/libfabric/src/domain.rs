//! The domain, which is one [`cambric::Domain`] on one NIC.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::events::Events;
use crate::fabric::Fabric;
use crate::gate::{Gate, lock};
use crate::name::Format;
use crate::object::{Held, Object, table};
use crate::region::Keys;
use crate::settings::Settings;
use crate::status::{Errno, Required, Result, status};
use crate::{completions, counter, endpoint, info, region, vector};

pub(crate) struct Domain {
    pub(crate) gate: Arc<Gate>,
    pub(crate) settings: Settings,
    pub(crate) format: Format,
    pub(crate) keys: Keys,
    /// For endpoints that are bound to none of their own.
    pub(crate) events: Mutex<Option<Arc<Held<Events>>>>,
    pub(crate) fabric: Arc<Held<Fabric>>,
}

impl Domain {
    /// With `is_shared`, any thread may call it, whatever `info` says.
    pub(crate) fn new(fabric: &Held<Fabric>, info: &fi_info, is_shared: bool) -> Result<Self> {
        let attributes = info.domain_attr.get().required()?;
        let mut settings = Settings::read()?;
        info::choose_nic(&mut settings.config, attributes.name.text().as_deref())?;
        let is_shared = is_shared || attributes.threading != FI_THREAD_DOMAIN;
        Ok(Self {
            gate: Gate::new(cambric::Domain::new()?, is_shared).into(),
            settings,
            format: Format::of(info)?,
            keys: Keys::of(attributes.mr_mode),
            events: Mutex::default(),
            fabric: fabric.share(),
        })
    }

    /// Refuses an object of another domain.
    pub(crate) fn check_owns(&self, owner: &Self) -> Result {
        let foreign = || Errno(FI_EDOMAIN).because("the objects belong to different domains");
        std::ptr::eq(self, owner).then_some(()).ok_or_else(foreign)
    }

    /// Called when a poll has found nothing.
    #[inline]
    pub(crate) fn idle(&self) {
        if self.settings.yields {
            std::thread::yield_now();
        }
    }
}

impl Object for Domain {
    type Face = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    fn face(&self, fid: fid) -> fid_domain {
        let ops = table!(fi_ops_domain {
            av_open: vector::open,
            cq_open: completions::open,
            cntr_open: counter::open,
            endpoint: endpoint::open,
            endpoint2: endpoint::open_with_flags,
            query_atomic: endpoint::atomics::query,
        });
        fid_domain { fid, ops, mr: region::CALLS }
    }

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        let queue = Held::<Events>::recognise(other).ok_or(Errno::INVALID)?;
        if flags != 0 {
            return Err(Errno::NOT_OFFERED.because("memory is registered synchronously"));
        }
        *lock(&this.events) = Some(queue.share());
        Ok(())
    }
}

pub(crate) extern "C" fn open(
    fabric: &Held<Fabric>,
    info: Option<&fi_info>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| Held::publish(Domain::new(fabric, info.required()?, false)?, context, out))
}

pub(crate) extern "C" fn open_with_flags(
    fabric: &Held<Fabric>,
    info: Option<&fi_info>,
    out: Ptr<Ptr<fid>>,
    flags: u64,
    context: usize,
) -> c_int {
    if flags == 0 { open(fabric, info, out, context) } else { -libc::ENOSYS }
}
