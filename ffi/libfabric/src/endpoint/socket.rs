//! An endpoint's device: named, handed to the engine, and closed.

use cambric::{Address, AnyDevice, Binding, Config, EndpointKind, EndpointOptions};
use cambric::{Error, EventQueue, PeerFault, PeerToPeer, Transport};
use cambric_hal::Device;

use crate::abi::*;
use crate::domain::{Domain, authorise};
use crate::info::suits_zero_copy;
use crate::name::{Format, socket_of};
use crate::status::{Errno, Result};

pub(super) struct Socket {
    pub(super) config: Config,
    pub(super) peer_to_peer: PeerToPeer,
    /// It is opened when its name is first needed.
    device: Option<AnyDevice>,
    name: Option<Address>,
}

/// An endpoint in the engine. One that has connections has an event queue of its own there.
#[derive(Clone, Copy)]
pub(super) struct Started {
    pub(super) handle: cambric::Endpoint,
    pub(super) events: Option<EventQueue>,
}

/// The code point that RFC 4594 gives a class of traffic.
fn dscp_of(class: u32) -> u8 {
    match class {
        FI_TC_SCAVENGER => 8,
        FI_TC_BULK_DATA => 10,
        FI_TC_LOW_LATENCY => 18,
        FI_TC_NETWORK_CTRL => 48,
        _ if class & FI_TC_DSCP != 0 => class as u8 & 63,
        _ => 0,
    }
}

/// A site's own setting wins, since its lossless queue may depend on it. RoCE leaves that queue
/// only for a code point that is given by number.
fn classify(config: &mut Config, class: u32) {
    config.efa.low_latency |= class == FI_TC_LOW_LATENCY;
    config.verbs.default_dscp = (class & FI_TC_DSCP != 0).then(|| dscp_of(class));
    if config.ip.traffic_class == 0 {
        config.ip.traffic_class = dscp_of(class) << 2;
    }
}

impl Socket {
    /// With the source address, key and traffic class of `info`, where it has them.
    pub(super) fn new(domain: &Domain, info: &fi_info) -> Result<Self> {
        let (config, peer_to_peer) = (domain.settings.config.clone(), PeerToPeer::default());
        let mut socket = Self { config, peer_to_peer, device: None, name: None };
        socket.config.efa.zero_copy |= suits_zero_copy(info, &domain.settings);
        if let Some(source) = Format::read_any(info.addr_format, info.src_addr, info.src_addrlen)? {
            socket.aim(&source);
        }
        if let Some(attributes) = info.ep_attr.get() {
            authorise(&mut socket.config, attributes.auth_key, attributes.auth_key_size)?;
        }
        let class = info.tx_attr.get().map(|attributes| attributes.tclass).filter(|&it| it != 0);
        classify(&mut socket.config, class.unwrap_or(domain.traffic_class));
        Ok(socket)
    }

    fn aim(&mut self, address: &Address) {
        let (Some(place), ip) = (socket_of(address), &mut self.config.ip) else { return };
        if self.config.rails.is_empty() && !(place.ip().is_unspecified() && place.port() == 0) {
            ip.interface = None;
            ip.bind = Some(place.ip());
        }
        if place.port() != 0 {
            ip.port = place.port();
        }
    }

    pub(super) fn set_name(&mut self, domain: &Domain, name: Void, len: usize) -> Result {
        if self.has_started() {
            return Err(Errno::BAD_STATE.because("an endpoint is named before it is enabled"));
        }
        let address = Format::read_any(domain.format.code(), name, len)?;
        self.aim(&address.filter(|it| socket_of(it).is_some()).ok_or(Errno::INVALID)?);
        self.device = None;
        self.name = None;
        self.name(domain).map(drop)
    }

    pub(super) fn permit_shared_memory(&mut self, is_permitted: bool) -> Result {
        if !is_permitted && (self.name.is_some() || self.config.transport == Transport::Shm) {
            return Err(Errno::INVALID.because("the endpoint's address already has shared memory"));
        }
        self.config.shared_memory &= is_permitted;
        Ok(())
    }

    /// The settings, while a change to them still has an effect.
    pub(super) fn unopened(&mut self) -> Result<&mut Config> {
        let late = || Errno::BAD_STATE.because("the option is set before the endpoint is named");
        self.name.is_none().then_some(&mut self.config).ok_or_else(late)
    }

    /// Whether the engine has its device, and with it its options.
    pub(super) fn has_started(&self) -> bool {
        self.name.is_some() && self.device.is_none()
    }

    pub(super) fn name(&mut self, domain: &Domain) -> Result<Address> {
        if let Some(name) = self.name {
            return Ok(name);
        }
        let device = domain.lock.enter(|state| Ok(state.core.open_device(&self.config)?))?;
        Ok(*self.name.insert(self.device.insert(device).address()))
    }

    fn take_device(&mut self, domain: &Domain) -> Result<AnyDevice> {
        self.name(domain)?;
        self.device.take().ok_or(Errno::BAD_STATE)
    }

    /// Hands the device, and with it the address, to another endpoint.
    pub(super) fn give_up(&mut self, domain: &Domain) -> Result<Self> {
        let device = Some(self.take_device(domain)?);
        Ok(Self { config: self.config.clone(), device, ..*self })
    }

    fn options(&self, domain: &Domain, has_connections: bool) -> EndpointOptions {
        let (settings, mut options) = (&domain.settings, EndpointOptions::DEFAULT);
        let timeout = settings.timeout.unwrap_or(std::time::Duration::MAX);
        options.policy.silence_timeout = settings.timeout;
        // Only on EFA can a peer have no buffer ready.
        options.policy.retry_not_ready = domain.manages_resources;
        options.peer_to_peer = self.peer_to_peer;
        options.fail_directed_receives = has_connections || settings.watches_sources;
        if has_connections {
            options.connect_timeout = options.connect_timeout.min(timeout);
        } else {
            options.connect_timeout = timeout;
            // MPI would carry on past a hole, so a failure stays until the address is inserted again.
            options.retry_after = std::time::Duration::MAX;
        }
        options
    }

    /// Opens and enables an endpoint in the engine.
    pub(super) fn start(
        &mut self,
        domain: &Domain,
        kind: EndpointKind,
        bindings: &[Binding],
    ) -> Result<Started> {
        let has_connections = matches!(kind, EndpointKind::Connected | EndpointKind::Listener);
        let (options, device) = (self.options(domain, has_connections), self.take_device(domain)?);
        domain.lock.enter(|state| {
            let core = &mut state.core;
            let mut started = Started { handle: core.open_endpoint(device, kind)?, events: None };
            let mut start = || {
                started.events = has_connections.then(|| core.open_event_queue()).transpose()?;
                core.bind(started.handle, Binding::Events(started.events.unwrap_or(state.news)))?;
                bindings.iter().try_for_each(|&binding| core.bind(started.handle, binding))?;
                core.set_options(started.handle, options)?;
                core.enable(started.handle)
            };
            if let Err(error) = start() {
                return started.stop(core).and(Err(error.into()));
            }
            Ok(started)
        })
    }
}

impl Started {
    /// It fails, and is closed all the same, if sends that have completed may not arrive.
    pub(super) fn stop(self, core: &mut cambric::Domain) -> Result {
        let closed = core.close(self.handle, cambric::Domain::LINGER);
        self.events.map_or(Ok(()), |queue| core.close_event_queue(queue))?;
        match closed {
            // fi_endpoint(3) has a close discard unfinished operations.
            Err(Error::TimedOut) => log::warn!("an endpoint closed before its sends had drained"),
            Err(Error::Peer(fault)) if fault != PeerFault::Lost => log::warn!("closing: {fault}"),
            closed => closed?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_never_overrides_the_sites_on_roce_and_a_name_leaves_it_lossless() {
        for (class, dscp) in [(FI_TC_LOW_LATENCY, None), (FI_TC_DSCP | 46, Some(46))] {
            let mut config = Config::default();
            classify(&mut config, class);
            assert_eq!((config.verbs.traffic_class, config.verbs.default_dscp), (0, dscp));
        }
    }
}
