//! Regions, and reads and writes of peers' regions.

use core::ffi::c_void;

use cambric_core::{Access, Error, Region, RegionOptions, RemoteRegion};

use crate::domain::cambric_peer;
use crate::messages::{cambric_operation, cambric_options, post};
use crate::pointers::{Out, SOURCE, TARGET, buffer, bytes};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// Peers may read the region.
pub const CAMBRIC_READABLE: u32 = 1;
/// Peers may write it. An atomic that fetches and changes needs both rights.
pub const CAMBRIC_WRITABLE: u32 = 2;

/// Memory that peers may reach.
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
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (region_out, remote_out) = (Out::new(region)?, Out::new(remote)?);
            let (access, class) = match rights {
                CAMBRIC_READABLE => (Access::READ, &SOURCE),
                CAMBRIC_WRITABLE => (Access::WRITE, &TARGET),
                _ if rights == CAMBRIC_READABLE | CAMBRIC_WRITABLE => {
                    (Access::READ | Access::WRITE, &TARGET)
                }
                _ => return Err(Error::Invalid("the rights are not readable, writable or both")),
            };
            let memory = buffer(memory, len, class)?;
            let region = state.backend.register(memory, RegionOptions::new(access))?;
            let described = state.backend.describe(region, state.own.endpoint);
            let described = described.inspect_err(|_| drop(state.backend.revoke(region)))?;
            region_out.set(cambric_region { bits: region.to_bits() });
            remote_out.set(cambric_remote_region { bytes: described.to_bytes() });
            Ok(())
        })
    }
}

/// Ends all access to a region. An access that was under way fails.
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
        post(domain, options, operation, |backend, endpoint, options| {
            let (place, source) = ((&parse(remote)?, offset), buffer(source, len, &SOURCE)?);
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
        post(domain, options, operation, |backend, endpoint, options| {
            let (place, room) = ((&parse(remote)?, offset), buffer(room, len, &TARGET)?);
            Ok(Some(backend.read(endpoint, peer.get(), place, room, options)?))
        })
    }
}
