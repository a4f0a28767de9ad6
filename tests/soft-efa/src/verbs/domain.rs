//! Protection domains, and the memory regions and address handles in them.

use std::ffi::{c_int, c_void};
use std::{io, ptr};

use super::abi::HandleSetup;
use super::device::Context;
use super::{export, refuse, require, write_sized};
use crate::meter::Charge;
use crate::nic::{self, Id, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::settings::SETTINGS;

/// `ibv_pd`.
#[repr(C)]
pub(super) struct Domain {
    context: *const Context,
    handle: u32,
    pub(super) id: Id,
}

/// `ibv_mr`.
#[repr(C)]
struct Region {
    context: *const Context,
    domain: *const Domain,
    start: *mut c_void,
    len: usize,
    handle: u32,
    local_key: u32,
    remote_key: u32,
    /// The card's own view of a dmabuf, with its length.
    mapping: Option<(*mut c_void, usize)>,
}

/// `ibv_ah`.
#[repr(C)]
pub(super) struct Handle {
    context: *const Context,
    domain: *const Domain,
    handle: u32,
    pub(super) number: u16,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *const Context) -> Box<Domain> {
    Box::new(Domain { context, handle: 0, id: nic::lock().new_id() })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(domain: Box<Domain>) -> c_int {
    let (nic, id) = (nic::lock(), domain.id);
    if nic.memory.any_in(id) || nic.handles.any_in(id) || nic.pairs().any(|p| p.domain == id) {
        Box::leak(domain);
        return libc::EBUSY;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    domain: &Domain,
    start: *mut c_void,
    len: usize,
    rights: u32,
) -> *mut Region {
    // SAFETY: the same contract.
    unsafe { ibv_reg_mr_iova2(domain, start, len, start.addr() as u64, rights) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: &Domain,
    start: *mut c_void,
    len: usize,
    known_as: u64,
    rights: u32,
) -> *mut Region {
    let pinned = check_rights(rights).and_then(|()| pin(start, len, rights));
    export(pinned.and_then(|()| charge(start, len)).map(|()| {
        let address = start.expose_provenance();
        // SAFETY: the caller keeps the range mapped while it is registered.
        let (local_key, remote_key) =
            unsafe { nic::lock().memory.register(domain.id, address, len, known_as, rights) };
        let (context, mapping) = (domain.context, None);
        Box::new(Region { context, domain, start, len, handle: 0, local_key, remote_key, mapping })
    }))
}

fn charge(start: *mut c_void, len: usize) -> Result<(), c_int> {
    let locked = locked_bytes(start, len);
    Charge::Locked.pay(locked)?;
    Charge::Registrations.pay(1).inspect_err(|_| Charge::Locked.refund(locked))
}

/// As the kernel does, it counts a page again for each region that has it.
fn locked_bytes(start: *mut c_void, len: usize) -> u64 {
    (start.addr() % page_size() + len).next_multiple_of(page_size()) as u64
}

/// Any file that can be mapped passes for a dmabuf.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    domain: &Domain,
    offset: usize,
    len: usize,
    known_as: u64,
    descriptor: c_int,
    rights: u32,
) -> *mut Region {
    if !(known_as as usize ^ offset).is_multiple_of(page_size()) {
        return refuse(libc::EINVAL);
    }
    let (whole, protection) = (offset + len, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is new, holds the range, and lasts as long as the region.
    unsafe {
        let file = libc::mmap(ptr::null_mut(), whole, protection, libc::MAP_SHARED, descriptor, 0);
        if file == libc::MAP_FAILED {
            return ptr::null_mut();
        }
        let region = ibv_reg_mr_iova2(domain, file.byte_add(offset), len, known_as, rights);
        match region.as_mut() {
            Some(region) => region.mapping = Some((file, whole)),
            None => _ = libc::munmap(file, whole),
        }
        region
    }
}

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn check_rights(rights: u32) -> Result<(), c_int> {
    const OPTIONAL: u32 = !0 << 20;
    let read = if SETTINGS.read { REMOTE_READ } else { 0 };
    let write = if SETTINGS.write { REMOTE_WRITE } else { 0 };
    require(rights & (REMOTE_WRITE | LOCAL_WRITE) != REMOTE_WRITE, libc::EINVAL)?;
    require(rights & !(OPTIONAL | LOCAL_WRITE | read | write) == 0, libc::EOPNOTSUPP)
}

/// Faults the pages in as the kernel would, which fails if they lack the rights.
fn pin(start: *mut c_void, len: usize, rights: u32) -> Result<(), c_int> {
    require(len > 0, libc::EINVAL)?;
    let writable = rights & LOCAL_WRITE != 0;
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    let lead = start.addr() % page_size();
    // SAFETY: populating changes no byte.
    let populate = |len| unsafe { libc::madvise(start.wrapping_byte_sub(lead), len, advice) } == 0;
    let kernel_is_too_old = || io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL);
    require(populate(lead + len) || kernel_is_too_old() && !populate(0), libc::EFAULT)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: Box<Region>) -> c_int {
    nic::lock().memory.deregister(region.local_key);
    Charge::Locked.refund(locked_bytes(region.start, region.len));
    // SAFETY: the card no longer reaches the mapping.
    region.mapping.map_or(0, |(start, len)| unsafe { libc::munmap(start, len) })
}

/// Answers that the region has no interconnect ids.
#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_mr(_region: &Region, to: *mut [u64; 2], len: u32) -> c_int {
    // SAFETY: the caller gave `len` bytes.
    unsafe { write_sized([0; 2], to, len) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(domain: &Domain, setup: &HandleSetup) -> *mut Handle {
    export(require(setup.port == 1, libc::EINVAL).and_then(|()| {
        Charge::Handles.pay(1)?;
        let number = nic::lock().handles.create(domain.id, setup.gid)?;
        Ok(Box::new(Handle { context: domain.context, domain, handle: 0, number }))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(handle: Box<Handle>) -> c_int {
    nic::lock().handles.destroy(handle.number);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_ah(handle: &Handle, to: *mut [u16; 8], len: u32) -> c_int {
    // SAFETY: the caller gave `len` bytes.
    unsafe { write_sized([0, 0, 0, 0, handle.number, 0, 0, 0], to, len) }
}
