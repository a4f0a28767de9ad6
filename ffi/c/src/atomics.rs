//! Atomics on peers' regions.

use core::ffi::c_void;

use cambric_core::{Atomic, AtomicKind, AtomicOp, Datatype, Error};

use crate::peers::cambric_peer;
use crate::pointers::{Growable, bytes, read};
use crate::post::{cambric_operation, cambric_options, post};
use crate::regions::{cambric_remote_region, parse};
use crate::registry::cambric_domain;
use crate::status::cambric_status;

/// The type of an atomic's values.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum cambric_datatype {
    CAMBRIC_I8,
    CAMBRIC_U8,
    CAMBRIC_I16,
    CAMBRIC_U16,
    CAMBRIC_I32,
    CAMBRIC_U32,
    CAMBRIC_I64,
    CAMBRIC_U64,
    CAMBRIC_F32,
    CAMBRIC_F64,
}

/// What an atomic does to each value. A swap has the compare value on the left of its comparison.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum cambric_atomic_op {
    CAMBRIC_MIN,
    CAMBRIC_MAX,
    CAMBRIC_SUM,
    CAMBRIC_PRODUCT,
    CAMBRIC_LOGICAL_OR,
    CAMBRIC_LOGICAL_AND,
    CAMBRIC_BIT_OR,
    CAMBRIC_BIT_AND,
    CAMBRIC_LOGICAL_XOR,
    CAMBRIC_BIT_XOR,
    CAMBRIC_LOAD,
    CAMBRIC_STORE,
    CAMBRIC_SWAP_IF_EQUAL,
    CAMBRIC_SWAP_IF_NOT_EQUAL,
    CAMBRIC_SWAP_IF_LESS_OR_EQUAL,
    CAMBRIC_SWAP_IF_LESS,
    CAMBRIC_SWAP_IF_GREATER_OR_EQUAL,
    CAMBRIC_SWAP_IF_GREATER,
    CAMBRIC_SWAP_MASKED,
}

// The numbers are the core's.
const _: () = {
    assert!(cambric_datatype::CAMBRIC_F64 as u32 == Datatype::F64 as u32);
    assert!(cambric_atomic_op::CAMBRIC_SWAP_MASKED as u32 == AtomicOp::SwapMasked as u32);
};

/// An atomic operation on one or more values, each of which changes atomically.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_atomic_request {
    /// The size of this structure.
    pub size: u32,
    /// A `cambric_atomic_op`.
    pub op: u32,
    /// A `cambric_datatype`.
    pub datatype: u32,
    /// How many values there are: at most 1,024 bytes of them.
    pub count: u32,
    /// The operands, which are copied. A load ignores their values.
    pub operands: *const c_void,
    /// For a swap the compare values, which are copied. Otherwise null.
    pub compares: *const c_void,
    /// Where the old values go, or null to fetch nothing. It is a posted buffer.
    pub results: *mut c_void,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for cambric_atomic_request {}

/// Applies an atomic at `offset` of a peer's region. Those to one peer apply in the order posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_atomic(
    domain: cambric_domain,
    peer: cambric_peer,
    remote: *const cambric_remote_region,
    offset: u64,
    request: *const cambric_atomic_request,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, memory| {
            memory.require_host()?;
            let cambric_atomic_request { op, datatype, count, operands, compares, results, .. } =
                read(request)?;
            let op = AtomicOp::from_code(op).ok_or(Error::Invalid("no atomic has this number"))?;
            let datatype =
                Datatype::from_code(datatype).ok_or(Error::Invalid("no type has this number"))?;
            let len = datatype.size().saturating_mul(count as usize);
            let (kind, compares_len, results_len) = match (compares.is_null(), results.is_null()) {
                (true, true) => (AtomicKind::Plain, 0, 0),
                (true, false) => (AtomicKind::Fetch, 0, len),
                (false, is_null) => (AtomicKind::Compare, len, if is_null { 0 } else { len }),
            };
            let (operands, compares) = (bytes(operands, len)?, bytes(compares, compares_len)?);
            let atomic = Atomic::untyped(kind, op, datatype, operands, compares);
            let (place, results) =
                ((&parse(remote)?, offset), memory.target(results, results_len)?);
            Ok(Some(backend.atomic(endpoint, peer.get(), place, atomic, results, options)?))
        })
    }
}
