//! An endpoint's device, from when its name may still be set until the engine has it.

use cambric::{Address, AnyDevice, Config, Transport};
use cambric_hal::Device;

use crate::abi::*;
use crate::domain::Domain;
use crate::name::{Format, socket_of};
use crate::status::{Errno, Result};

pub(super) struct Socket {
    pub(super) config: Config,
    /// It is opened when its name is first needed.
    device: Option<AnyDevice>,
    name: Option<Address>,
}

impl Socket {
    /// At the source address of `info`, if that has one.
    pub(super) fn new(domain: &Domain, info: &fi_info) -> Result<Self> {
        let mut socket = Self { config: domain.settings.config.clone(), device: None, name: None };
        if let Some(source) = Format::read_any(info.addr_format, info.src_addr, info.src_addrlen)? {
            socket.aim(&source);
        }
        Ok(socket)
    }

    fn aim(&mut self, address: &Address) {
        if let Some(place) = socket_of(address) {
            let ip = &mut self.config.ip;
            if self.config.rails.is_empty() {
                (ip.interface, ip.bind) = (None, Some(place.ip()));
            }
            ip.port = if place.port() == 0 { ip.port } else { place.port() };
        }
    }

    pub(super) fn set_name(&mut self, domain: &Domain, name: Ptr<u8>, len: usize) -> Result {
        if self.name.is_some() && self.device.is_none() {
            return Err(Errno::BAD_STATE.because("an endpoint is named before it is enabled"));
        }
        let address = Format::read_any(domain.format.code(), name, len)?;
        self.aim(&address.filter(|it| socket_of(it).is_some()).ok_or(Errno::INVALID)?);
        (self.device, self.name) = (None, None);
        self.name(domain).map(drop)
    }

    pub(super) fn permit_shared_memory(&mut self, is_permitted: bool) -> Result {
        if !is_permitted && (self.name.is_some() || self.config.transport == Transport::Shm) {
            return Err(Errno::INVALID.because("the endpoint's address already has shared memory"));
        }
        self.config.shared_memory &= is_permitted;
        Ok(())
    }

    pub(super) fn name(&mut self, domain: &Domain) -> Result<Address> {
        if let Some(name) = self.name {
            return Ok(name);
        }
        let device = domain.gate.enter(|core| Ok(core.open_device(&self.config)?))?;
        Ok(*self.name.insert(self.device.insert(device).address()))
    }

    pub(super) fn take_device(&mut self, domain: &Domain) -> Result<AnyDevice> {
        self.name(domain)?;
        self.device.take().ok_or(Errno::BAD_STATE)
    }

    /// Hands the device, and with it the address, to another endpoint.
    pub(super) fn give_up(&mut self, domain: &Domain) -> Result<Self> {
        let device = Some(self.take_device(domain)?);
        Ok(Self { config: self.config.clone(), device, name: self.name })
    }
}
