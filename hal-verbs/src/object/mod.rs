//! Owners of libibverbs objects, for InfiniBand, RoCE and EFA alike.
//!
//! Each keeps alive what it was made from, so they may be dropped in any order. A child made by
//! `fork` shares the parent's kernel objects, so dropping an owner there destroys nothing.
#![allow(unsafe_code)]

mod batch;
mod buffers;
mod context;
mod discovery;
mod domain;
mod failure;
mod iova;
mod origin;
mod owned;
mod queue;

pub(crate) use batch::{BATCH, Batch};
pub(crate) use buffers::{Homes, ReceiveBuffers, SendBuffers};
pub(crate) use context::Context;
pub(crate) use discovery::{DeviceInfo, DeviceList};
pub(crate) use domain::{AddressHandle, Keys, ProtectionDomain};
pub use domain::{MemoryRegion, RelaxedOrdering};
pub(crate) use failure::{check, created, load_failure};
pub(crate) use iova::narrow;
pub use origin::Origin;
pub(crate) use origin::PerProcess;
pub(crate) use queue::{CompletionChannel, CompletionQueue, QueuePair, SharedReceiveQueue};

fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
