//! Memory regions. The engine has those that peers may reach, and with a card all the others.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use cambric::{Access, Error, KeyChoice, RegionOptions, Transport};

use crate::abi::*;
use crate::buffers::{self, HOST, Memory, REGISTERED};
use crate::counter::Counter;
use crate::domain::{Domain, authorise};
use crate::endpoint::Endpoint;
use crate::hmem::Export;
use crate::keys::Keys;
use crate::object::{Held, Object, lend, table};
use crate::status::{Errno, Required, Result, status};
use crate::sync::lock;

pub(crate) const CALLS: Ptr<fi_ops_mr> = table!(fi_ops_mr for Domain {
    reg: register,
    regv: register_list,
    regattr: register_described,
});

struct Region {
    range: iovec,
    memory: &'static Memory,
    access: Access,
    /// Unless a device chooses it.
    key: u64,
    bindings: Mutex<Bindings>,
    export: Option<Arc<Export>>,
    domain: Arc<Held<Domain>>,
}

#[derive(Default)]
struct Bindings {
    /// With the key that peers use.
    open: Option<(cambric::Region, u64)>,
    /// It is not held, since callers close the two in either order.
    endpoint: Option<cambric::Endpoint>,
    counter: Option<Arc<Held<Counter>>>,
}

impl Region {
    /// Opens it to peers, and returns its key.
    fn enable(&self) -> Result<u64> {
        let mut bindings = lock(&self.bindings);
        let Domain { keys, card, registrar, .. } = &**self.domain;
        if let Some((_, key)) = bindings.open {
            return Ok(key);
        } else if self.access.is_empty() && (card.is_none() || self.range.iov_len == 0) {
            return Ok(self.key);
        } else if !self.access.is_empty() && *keys == Keys::Device && bindings.endpoint.is_none() {
            return Ok(FI_KEY_NOTAVAIL);
        }
        let open = self.domain.lock.enter(|state| {
            let core = &mut state.core;
            if self.access.is_empty() {
                // It is there only so that the card registers it once.
                return Ok((self.register(core, KeyChoice::Random, false)?, self.key));
            }
            match bindings.endpoint.or_else(|| registrar.as_ref()?.endpoint(core)) {
                Some(endpoint) => self.register_with_device(core, endpoint),
                None => {
                    let key = KeyChoice::Chosen(self.key);
                    Ok((self.register(core, key, *keys == Keys::Domain)?, self.key))
                }
            }
        })?;
        Ok(bindings.open.insert(open).1)
    }

    fn register_with_device(
        &self,
        core: &mut cambric::Domain,
        endpoint: cambric::Endpoint,
    ) -> Result<(cambric::Region, u64)> {
        let is_efa = self.domain.settings.config.transport == Transport::Efa;
        let is_only_copied = !self.memory.is_host() && self.export.is_none();
        match self.register(core, KeyChoice::Device(endpoint), true) {
            Ok(region) => Ok((region, core.describe(region, endpoint)?.key())),
            // A stock peer knows no other way to reach it.
            Err(errno) if is_efa && !is_only_copied => Err(errno),
            Err(_) => {
                log::warn!("the NIC cannot serve a region, so its owner's polls will");
                let key = Keys::for_software(random());
                self.register(core, KeyChoice::Chosen(key), true).map(|region| (region, key))
            }
        }
    }

    fn register(
        &self,
        core: &mut cambric::Domain,
        key: KeyChoice,
        is_virtual: bool,
    ) -> Result<cambric::Region> {
        let mut options = RegionOptions::new(self.access).key(key);
        // Offsets from null are virtual addresses too.
        if is_virtual || self.range.iov_base.is_null() {
            options = options.virtual_addresses();
        }
        let buffer = self.memory.target(&[buffers::addressable(self.range)])?;
        core.register(buffer, options).map_err(|refused| match refused.error {
            Error::InUse(_) => Errno(FI_ENOKEY).because("another region has the requested key"),
            error => error.into(),
        })
    }

    fn revoke(&self, bindings: &mut Bindings) -> Result {
        if let Some((region, _)) = bindings.open {
            self.domain.lock.enter(|state| Ok(state.core.revoke(region)?))?;
            bindings.open = None;
        }
        Ok(())
    }

    /// Has a card register it afresh when it is next the local side of an operation.
    fn forget_pages(&self) -> Result {
        let mut bindings = lock(&self.bindings);
        if self.domain.card.is_none() || bindings.open.is_none() {
            return Ok(());
        }
        self.revoke(&mut bindings)?;
        let counter = bindings.counter.as_ref().map(|counter| counter.handle);
        drop(bindings);
        self.enable()?;
        let open = lock(&self.bindings).open.zip(counter);
        open.map_or(Ok(()), |((region, _), counter)| {
            self.domain.lock.enter(|state| Ok(state.core.count_writes(region, counter)?))
        })
    }

    /// An endpoint that it is bound to has the last word.
    fn keys(&self) -> Keys {
        lock(&self.bindings).endpoint.map_or(self.domain.keys, |_| Keys::Device)
    }

    fn has_card_key(&self) -> bool {
        !self.access.is_empty() && (self.keys() == Keys::Device || self.domain.registrar.is_some())
    }

    fn describe_raw(this: &Held<Self>, wanted: &fi_mr_raw_attr) -> Result {
        let key = this.face().get().required()?.key.to_ne_bytes();
        if std::mem::replace(wanted.key_size.get_mut().required()?, key.len()) < key.len() {
            return Err(Errno(FI_ETOOSMALL));
        }
        let is_virtual = this.keys() != Keys::Chosen;
        wanted.base_addr.put(if is_virtual { this.range.iov_base.address() as u64 } else { 0 });
        wanted.raw_key.fill(key.len(), &key);
        Ok(())
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// A raw key is the key's own bytes.
pub(crate) fn map_raw_key(wanted: &fi_mr_map_raw) -> Result {
    let bytes = wanted.raw_key.slice(wanted.key_size).required()?.try_into();
    let bytes = bytes.map_err(|_| Errno::INVALID.because("a raw key has 8 bytes"))?;
    *wanted.key.get_mut().required()? = u64::from_ne_bytes(bytes);
    Ok(())
}

impl Object for Region {
    type Face = fid_mr;
    const CLASSES: &[usize] = &[FI_CLASS_MR];

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        let mut bindings = lock(&this.bindings);
        if let Some(endpoint) = Held::<Endpoint>::recognise(other) {
            if endpoint.keys() == Keys::Device && bindings.endpoint.is_none() {
                bindings.endpoint = Some(endpoint.enabled_in(&this.domain)?);
                // Its domain's mode may have opened it already, under the caller's key.
                this.revoke(&mut bindings)?;
            }
            return Ok(());
        }
        let counter = Held::<Counter>::recognise(other).ok_or(Errno::INVALID)?;
        this.domain.check_owns(&counter.domain)?;
        let (region, _) =
            bindings.open.filter(|_| flags == FI_REMOTE_WRITE).ok_or(Errno::BAD_FLAGS)?;
        this.domain.lock.enter(|state| Ok(state.core.count_writes(region, counter.handle)?))?;
        bindings.counter = Some(counter.share());
        Ok(())
    }

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        match command {
            FI_ENABLE => this.face().get_mut().required()?.key = this.enable()?,
            FI_GET_RAW_MR => Self::describe_raw(this, argument.cast().get().required()?)?,
            // A card's key would change with its pages.
            FI_REFRESH if !this.has_card_key() => this.forget_pages()?,
            _ => return Err(Errno::NOT_OFFERED),
        }
        Ok(())
    }

    fn close(&self) -> Result {
        self.revoke(&mut lock(&self.bindings))
    }
}

fn memory_of(domain: &Domain, wanted: &fi_mr_attr) -> Result<&'static Memory> {
    // Older callers' attributes end before `iface`.
    if domain.fabric.interface() < version(1, 10) || wanted.iface == FI_HMEM_SYSTEM {
        return Ok(if domain.card.is_some() { &REGISTERED } else { &HOST });
    }
    let lacking = || Errno::NOT_OFFERED.because("device memory needs fi_hmem_override_ops");
    Ok(domain.hooks.get().ok_or_else(lacking)?.memory(wanted.iface, wanted.device))
}

/// Any peer that an endpoint admits can reach any region whose key it has.
fn check_authorisation(domain: &Domain, wanted: &fi_mr_attr) -> Result {
    let mut config = domain.settings.config.clone();
    if domain.fabric.interface() >= version(1, 5) {
        authorise(&mut config, wanted.auth_key, wanted.auth_key_size)?;
    }
    let differs = || Errno(libc::EOPNOTSUPP).because("a region's auth_key must be its domain's");
    (config.key == domain.settings.config.key).then_some(()).ok_or_else(differs)
}

fn open(domain: &Held<Domain>, wanted: &fi_mr_attr, flags: u64, out: Out<fid_mr>) -> Result {
    if flags & !(FI_RMA_EVENT | FI_MR_DMABUF) != 0 {
        return Err(Errno::BAD_FLAGS);
    } else if wanted.offset != 0 {
        return Err(Errno::INVALID.because("a region's offset must be 0"));
    }
    if wanted.iov_count != 1 {
        return Err(Errno::INVALID.because("a region is one range of memory"));
    }
    let dmabuf = (flags & FI_MR_DMABUF != 0).then(|| wanted.mr_iov.cast().get().required());
    let dmabuf: Option<&fi_mr_dmabuf> = dmabuf.transpose()?;
    let range = match dmabuf {
        Some(it) => iovec { iov_base: it.base_addr.at(it.offset as usize), iov_len: it.len },
        None => *wanted.mr_iov.get().required()?,
    };
    check_authorisation(domain, wanted)?;
    let mut access = Access::empty();
    access.set(Access::READ, wanted.access & FI_REMOTE_READ != 0);
    access.set(Access::WRITE, wanted.access & FI_REMOTE_WRITE != 0);
    let key = match domain.keys {
        Keys::Domain => Keys::for_software(random()),
        Keys::Chosen | Keys::Device => wanted.requested_key,
    };
    let (memory, out) = (memory_of(domain, wanted)?, out.get_mut().required()?);
    let exported = dmabuf.filter(|_| !memory.is_host());
    let export =
        exported.map(|it| Export::new((wanted.iface, wanted.device), range, it)).transpose()?;
    let bindings = Mutex::default();
    let region = Region { range, memory, access, key, bindings, export, domain: domain.share() };
    let is_described = domain.card.is_some() || !memory.is_host();
    let mem_desc = if is_described { Ptr::to_static(memory).cast() } else { Ptr::NULL };
    let face = fid_mr { key: region.enable()?, mem_desc, ..Default::default() };
    *out = Held::give_away(region, face, wanted.context);
    Ok(())
}

extern "C" fn register_described(
    domain: &Held<Domain>,
    attributes: Ptr<fi_mr_attr>,
    flags: u64,
    out: Out<fid_mr>,
) -> c_int {
    status(|| open(domain, attributes.get().required()?, flags, out))
}

#[rustfmt::skip]
extern "C" fn register_list(
    domain: &Held<Domain>, mr_iov: Ptr<iovec>, iov_count: usize, access: u64, offset: u64,
    requested_key: u64, flags: u64, out: Out<fid_mr>, context: Void,
) -> c_int {
    let wanted = fi_mr_attr {
        mr_iov, iov_count, access, offset, requested_key, context, ..Default::default()
    };
    status(|| open(domain, &wanted, flags, out))
}

#[rustfmt::skip]
extern "C" fn register(
    domain: &Held<Domain>, start: Void, len: usize, access: u64, offset: u64,
    requested_key: u64, flags: u64, out: Out<fid_mr>, context: Void,
) -> c_int {
    if flags & FI_MR_DMABUF != 0 {
        return status(|| Err(Errno::BAD_FLAGS.because("FI_MR_DMABUF needs fi_mr_regattr")));
    }
    let range = buffers::one(start, len);
    register_list(domain, lend(&range), 1, access, offset, requested_key, flags, out, context)
}
