//! Who chooses a domain's keys, and how its regions are addressed.

use std::ffi::c_int;

use cambric::RemoteRegion;

use crate::abi::*;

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
    /// The top of a key for a region that the device would not take, and which packets serve.
    const SOFTWARE: u64 = 0xca5e;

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

    /// Makes a random key into one that peers will not give their devices.
    pub(crate) fn for_software(random: u64) -> u64 {
        Self::SOFTWARE << 48 | random >> 16
    }

    /// The peer's region as if it started at `address`.
    #[inline]
    pub(crate) fn remote(self, key: u64, address: u64) -> RemoteRegion {
        match self {
            Self::Device if key >> 48 != Self::SOFTWARE => {
                RemoteRegion::from_device_key(key, address)
            }
            _ => RemoteRegion::from_key(key, address),
        }
    }
}
