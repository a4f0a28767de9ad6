//! Who chooses a domain's keys, and how its regions are addressed.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cambric::{Config, Endpoint, EndpointKind, RemoteRegion, Transport};

use crate::abi::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keys {
    /// The caller. Addresses are offsets.
    Chosen,
    /// The domain's [`Registrar`] if it has one, or else chance. Addresses are virtual.
    Domain,
    /// An endpoint's device, which can then serve the region by itself. Addresses are virtual.
    Device,
}

impl Keys {
    /// The top of a key for a region that the device would not take, and which packets serve.
    const SOFTWARE: u64 = 0xca5e;

    /// The `mr_mode` that a card's keys need.
    pub(crate) const DOMAIN_MODE: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    /// With this, an endpoint's own device holds them, which works on rails too.
    pub(crate) const DEVICE_MODE: c_int = Self::DOMAIN_MODE | FI_MR_ENDPOINT;

    pub(crate) fn of(mode: c_int) -> Self {
        match mode & !FI_MR_HMEM {
            FI_MR_BASIC | Self::DOMAIN_MODE => Self::Domain,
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
            Self::Device | Self::Domain if key >> 48 != Self::SOFTWARE => {
                RemoteRegion::from_device_key(key, address)
            }
            _ => RemoteRegion::from_key(key, address),
        }
    }
}

/// Holds a card's registrations for regions that are bound to no endpoint. It is an endpoint that
/// talks to nobody, in the protection domain of the domain's others, so they may come and go.
pub(crate) struct Registrar {
    config: Config,
    /// It is opened for the first region.
    endpoint: OnceLock<Option<Endpoint>>,
}

impl Registrar {
    /// For the card of this transport, whose endpoints must then be opened with `shared`.
    pub(crate) fn new(card: Transport, shared: &mut Config) -> Self {
        static GROUPS: AtomicU64 = AtomicU64::new(0);
        // A process has one protection domain on an EFA card anyway.
        shared.verbs.group = Some(GROUPS.fetch_add(1, Relaxed));
        let mut config = Config::new(card);
        config.verbs = shared.verbs.clone();
        config.verbs_datagrams.receive_depth = 1;
        config.verbs_datagrams.send_depth = 32;
        config.efa.card = shared.efa.card.clone();
        config.efa.stock_peers = shared.efa.stock_peers;
        config.efa.receive_depth = 1;
        config.efa.send_depth = 1;
        Self { config, endpoint: OnceLock::new() }
    }

    pub(crate) fn endpoint(&self, core: &mut cambric::Domain) -> Option<Endpoint> {
        *self.endpoint.get_or_init(|| {
            let device = core.open_device(&self.config);
            let opened = device.and_then(|it| core.open_endpoint(it, EndpointKind::Reliable));
            opened.inspect_err(|why| log::warn!("the NIC will serve no region: {why}")).ok()
        })
    }
}
