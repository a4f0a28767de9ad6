//! The fabric, from which domains, event queues and passive endpoints are opened.

use crate::abi::*;
use crate::object::{Held, Object};

pub(crate) struct Fabric;

impl Object for Fabric {
    type Face = fid_fabric;
    const CLASSES: &[usize] = &[FI_CLASS_FABRIC];
}

impl Held<Fabric> {
    /// The version of the interface that the caller was written for. libfabric fills it in.
    pub(crate) fn interface(&self) -> u32 {
        self.face().get().map_or(0, |face| face.api_version)
    }
}
