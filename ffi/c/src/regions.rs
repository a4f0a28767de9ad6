//! Regions, and reads and writes of peers' regions.

use core::ffi::c_void;

use cambric_core::{Access, Error, Region, RegionOptions, RemoteRegion};

use crate::counters::cambric_counter;
use crate::memory::cambric_memory_kind;
use crate::peers::cambric_peer;
use crate::pointers::{Growable, Out, bytes, read};
use crate::post::{cambric_operation, cambric_options, post};
use crate::registry::{State, cambric_domain, with};
use crate::status::cambric_status;

/// Peers may read the region.
pub const CAMBRIC_READABLE: u32 = 1;
/// Peers may write it. An atomic that fetches and changes needs both rights.
pub const CAMBRIC_WRITABLE: u32 = 2;

/// Memory that peers may reach, or a window onto part of it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_region {
    /// Opaque.
    pub bits: u64,
}

/// What a peer needs to reach a region. Send it as it is: it has a version, and no byte order.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_remote_region {
    /// Opaque.
    pub bytes: [u8; 48],
}

/// # Safety
/// `remote` is null or valid.
pub(crate) unsafe fn parse(remote: *const cambric_remote_region) -> Result<RemoteRegion, Error> {
    // SAFETY: as the caller promises.
    RemoteRegion::from_bytes(unsafe { bytes(remote.cast(), size_of::<cambric_remote_region>()) }?)
}

/// How peers may reach a region or a window.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_region_options {
    /// The size of this structure.
    pub size: u32,
    /// `CAMBRIC_READABLE`, `CAMBRIC_WRITABLE`, both, or 0 for a region that is only lent in windows.
    pub rights: u32,
    /// Optional: counts peers' writes and atomics that change it. They then come in packets.
    pub counter: cambric_counter,
    /// The kind of memory that a region is in, or zero for the host's. A window ignores it.
    pub memory: cambric_memory_kind,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers.
unsafe impl Growable for cambric_region_options {}

impl cambric_region_options {
    fn convert(&self) -> Result<RegionOptions, Error> {
        const BOTH: u32 = CAMBRIC_READABLE | CAMBRIC_WRITABLE;
        Ok(RegionOptions::new(match self.rights {
            0 => Access::empty(),
            CAMBRIC_READABLE => Access::READ,
            CAMBRIC_WRITABLE => Access::WRITE,
            BOTH => Access::READ | Access::WRITE,
            _ => return Err(Error::Invalid("the rights are not readable, writable, both or 0")),
        }))
    }

    /// Makes a region or a window, and describes it. A failure leaves nothing open.
    ///
    /// # Safety
    /// `region` and `remote` are null or valid.
    unsafe fn open(
        &self,
        state: &mut State,
        region: *mut cambric_region,
        remote: *mut cambric_remote_region,
        make: impl FnOnce(&mut State, RegionOptions) -> Result<Region, Error>,
    ) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        let (region_out, remote_out) = unsafe { (Out::new(region)?, Out::new(remote)?) };
        let region = make(state, self.convert()?)?;
        let counted = match self.counter.bits {
            0 => Ok(()),
            _ => state.backend.count_writes(region, self.counter.get()),
        };
        let described = counted.and_then(|()| state.backend.describe(region, state.own.endpoint));
        let described = described.inspect_err(|_| drop(state.backend.revoke(region)))?;
        region_out.set(cambric_region { bits: region.to_bits() });
        remote_out.set(cambric_remote_region { bytes: described.to_bytes() });
        Ok(())
    }
}

/// Opens memory to whoever has its `remote`, until it is revoked or the domain is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_register(
    domain: cambric_domain,
    memory: *mut c_void,
    len: usize,
    rights: u32,
    region: *mut cambric_region,
    remote: *mut cambric_remote_region,
) -> cambric_status {
    let options = cambric_region_options {
        size: size_of::<cambric_region_options>() as u32,
        rights,
        counter: cambric_counter { bits: 0 },
        memory: cambric_memory_kind { bits: 0 },
    };
    // SAFETY: the caller keeps the crate's contract.
    unsafe { cambric_register_with(domain, memory, len, &options, region, remote) }
}

/// As `cambric_register`, with a counter or a kind of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_register_with(
    domain: cambric_domain,
    memory: *mut c_void,
    len: usize,
    options: *const cambric_region_options,
    region: *mut cambric_region,
    remote: *mut cambric_remote_region,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let given = read(options)?;
            let buffer = match given.rights {
                CAMBRIC_READABLE => given.memory.get()?.source(memory, len)?,
                _ => given.memory.get()?.target(memory, len)?,
            };
            given.open(state, region, remote, |state, options| {
                Ok(state.backend.register(buffer, options)?)
            })
        })
    }
}

/// Lends `len` bytes at `offset` of a region, under a key and rights of their own. Peers count
/// offsets from the window's start. A region that is only readable has no writable window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_open_window(
    domain: cambric_domain,
    region: cambric_region,
    offset: usize,
    len: usize,
    options: *const cambric_region_options,
    window: *mut cambric_region,
    remote: *mut cambric_remote_region,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            read(options)?.open(state, window, remote, |state, options| {
                let range = offset..offset.saturating_add(len);
                state.backend.window(Region::from_bits(region.bits), range, options)
            })
        })
    }
}

/// Ends all access to a region or a window. An access that was under way fails. A region is
/// `CAMBRIC_IN_USE` while it has windows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_revoke(
    domain: cambric_domain,
    region: cambric_region,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.revoke(Region::from_bits(region.bits)).map(drop)) }
}

/// Writes at `offset` of a peer's region. It completes once the bytes are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_write(
    domain: cambric_domain,
    peer: cambric_peer,
    remote: *const cambric_remote_region,
    offset: u64,
    source: *const c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, memory| {
            let (place, source) = ((&parse(remote)?, offset), memory.source(source, len)?);
            Ok(Some(backend.write(endpoint, peer.get(), place, source, options)?))
        })
    }
}

/// Reads from `offset` of a peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_read(
    domain: cambric_domain,
    peer: cambric_peer,
    remote: *const cambric_remote_region,
    offset: u64,
    room: *mut c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, memory| {
            let (place, room) = ((&parse(remote)?, offset), memory.target(room, len)?);
            Ok(Some(backend.read(endpoint, peer.get(), place, room, options)?))
        })
    }
}
