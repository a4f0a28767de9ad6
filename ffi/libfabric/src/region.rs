//! Memory regions. Only those that peers may reach concern the engine.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use cambric::{Access, KeyChoice, RegionOptions, RemoteRegion};

use crate::abi::*;
use crate::buffers::{self, TARGET};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::gate::lock;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};

pub(crate) const CALLS: Ptr<fi_ops_mr> =
    table!(fi_ops_mr { reg: register, regv: register_list, regattr: register_described });

/// Who chooses a domain's keys, and how its regions are addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keys {
    /// The caller. Addresses are offsets.
    Chosen,
    /// The provider, for `FI_MR_BASIC`. Addresses are virtual.
    Random,
    /// An endpoint's device, which can then serve the region by itself. Addresses are virtual.
    Device,
}

impl Keys {
    /// The `mr_mode` that a device's keys need.
    pub(crate) const DEVICE_MODE: c_int =
        FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

    pub(crate) fn of(mode: c_int) -> Self {
        match mode {
            FI_MR_BASIC => Self::Random,
            Self::DEVICE_MODE => Self::Device,
            _ => Self::Chosen,
        }
    }

    /// The peer's region as if it started at `address`.
    #[inline]
    pub(crate) fn remote(self, key: u64, address: u64) -> RemoteRegion {
        match self {
            Self::Device => RemoteRegion::from_device_key(key, address),
            Self::Chosen | Self::Random => RemoteRegion::from_key(key, address),
        }
    }
}

struct Region {
    memory: iovec,
    access: Access,
    /// Unless a device chooses it.
    key: u64,
    state: Mutex<State>,
    domain: Arc<Held<Domain>>,
}

#[derive(Default)]
struct State {
    open: Option<cambric::Region>,
    endpoint: Option<cambric::Endpoint>,
    counter: Option<Arc<Held<Counter>>>,
}

impl Region {
    /// Opens it to peers, and returns its key.
    fn enable(&self) -> Result<u64> {
        let mut state = lock(&self.state);
        if self.access.is_empty() {
            return Ok(self.key);
        }
        let options = RegionOptions::new(self.access);
        let options = match (self.domain.keys, state.endpoint) {
            (Keys::Chosen, _) => options.key(KeyChoice::Chosen(self.key)),
            (Keys::Random, _) => options.key(KeyChoice::Chosen(self.key)).virtual_addresses(),
            (Keys::Device, Some(endpoint)) => options.key(KeyChoice::Device(endpoint)),
            (Keys::Device, None) => return Ok(FI_KEY_NOTAVAIL),
        };
        self.domain.gate.enter(|core| {
            let region = match state.open {
                Some(region) => region,
                None => core.register(buffers::list(&[self.memory], &TARGET)?, options)?,
            };
            state.open = Some(region);
            match (self.domain.keys, state.endpoint) {
                (Keys::Device, Some(endpoint)) => Ok(core.describe(region, endpoint)?.key()),
                _ => Ok(self.key),
            }
        })
    }
}

impl Object for Region {
    type Face = fid_mr;
    const CLASS: usize = FI_CLASS_MR;

    fn face(&self, fid: fid) -> fid_mr {
        fid_mr { fid, mem_desc: 0, key: FI_KEY_NOTAVAIL }
    }

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        let mut state = lock(&this.state);
        if let Some(endpoint) = Held::<Endpoint>::recognise(other) {
            state.endpoint = Some(endpoint.enabled_in(&this.domain)?);
            return Ok(());
        }
        let counter = Held::<Counter>::recognise(other).ok_or(Errno::INVALID)?;
        this.domain.check_owns(&counter.domain)?;
        let region = state.open.filter(|_| flags == FI_REMOTE_WRITE).ok_or(Errno::BAD_FLAGS)?;
        this.domain.gate.enter(|core| Ok(core.count_writes(region, counter.handle)?))?;
        state.counter = Some(counter.share());
        Ok(())
    }

    fn control(this: &Held<Self>, command: c_int, _: Ptr<u8>) -> Result {
        if command != FI_ENABLE {
            return Err(Errno::NOT_OFFERED);
        }
        this.seen().get_mut().required()?.key = this.enable()?;
        Ok(())
    }

    fn close(&self) -> Result {
        let Some(region) = lock(&self.state).open else { return Ok(()) };
        self.domain.gate.enter(|core| Ok(core.revoke(region).map(drop)?))
    }
}

extern "C" fn register_described(
    domain: &Held<Domain>,
    attributes: Ptr<fi_mr_attr>,
    flags: u64,
    out: Ptr<Ptr<fid_mr>>,
) -> c_int {
    status(|| open(domain, attributes.get().required()?, flags, out))
}

fn open(domain: &Held<Domain>, wanted: &fi_mr_attr, flags: u64, out: Ptr<Ptr<fid_mr>>) -> Result {
    // Older callers' attributes end before `iface`.
    if domain.fabric.interface() >= version(1, 10) && wanted.iface != FI_HMEM_SYSTEM {
        return Err(Errno::NOT_OFFERED.because("only the host's memory can be registered"));
    } else if flags & !FI_RMA_EVENT != 0 {
        return Err(Errno::BAD_FLAGS);
    }
    let &[memory] = wanted.mr_iov.slice(wanted.iov_count).required()? else {
        return Err(Errno::INVALID.because("a region is one range of memory"));
    };
    let mut access = Access::empty();
    access.set(Access::READ, wanted.access & FI_REMOTE_READ != 0);
    access.set(Access::WRITE, wanted.access & FI_REMOTE_WRITE != 0);
    let key = match domain.keys {
        Keys::Random => RandomState::new().hash_one(()),
        Keys::Chosen | Keys::Device => wanted.requested_key,
    };
    let (state, out) = (Mutex::default(), out.get_mut().required()?);
    let region = Region { memory, access, key, state, domain: domain.share() };
    let key = region.enable()?;
    *out = Held::give_away(region, wanted.context).cast();
    out.get_mut().required()?.key = key;
    Ok(())
}

extern "C" fn register_list(
    domain: &Held<Domain>,
    mr_iov: Ptr<iovec>,
    iov_count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    flags: u64,
    out: Ptr<Ptr<fid_mr>>,
    context: usize,
) -> c_int {
    let wanted =
        fi_mr_attr { mr_iov, iov_count, access, requested_key, context, ..Default::default() };
    status(|| open(domain, &wanted, flags, out))
}

extern "C" fn register(
    domain: &Held<Domain>,
    start: Ptr<u8>,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Ptr<Ptr<fid_mr>>,
    context: usize,
) -> c_int {
    let memory = buffers::one(start, len);
    let list = crate::object::lend(&memory);
    register_list(domain, list, 1, access, offset, requested_key, flags, out, context)
}
