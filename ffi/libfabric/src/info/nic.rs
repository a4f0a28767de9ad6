//! The host's NICs, each of which is a domain.

use std::ffi::{CString, c_int};
use std::net::IpAddr;

use cambric::device::{ip, rdma};
use cambric::{Config, Transport};
use cambric_hal_verbs::efa;

use crate::abi::*;
use crate::library::c_string;
use crate::object::{Held, Object, lend};
use crate::status::{Errno, Result, no_data};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Memory,
    Interface,
    Verbs,
    Efa,
}

#[derive(Clone, Debug)]
pub(super) struct Nic {
    pub(super) name: String,
    /// For an RDMA card, the address of the interface that goes with it.
    pub(super) ip: Option<IpAddr>,
    kind: Kind,
    pci: Option<String>,
    mtu: usize,
}

impl Nic {
    fn new(kind: Kind, name: &str, pci: Option<String>, mtu: usize) -> Self {
        Self { name: name.into(), ip: None, kind, pci, mtu }
    }

    fn memory() -> Self {
        Self::new(Kind::Memory, "shm", None, 0)
    }

    pub(super) fn leaves_host(&self) -> bool {
        self.kind != Kind::Memory
    }

    /// Whether it can serve remote accesses by itself.
    pub(super) fn is_card(&self) -> bool {
        matches!(self.kind, Kind::Verbs | Kind::Efa)
    }

    fn answers_to(&self, name: Option<&str>) -> bool {
        name.is_none_or(|name| name == self.name || Some(name) == self.pci.as_deref())
    }
}

/// The RDMA cards that the settings allow. One that is unlike the best is listed only by its `name`.
fn cards(config: &Config, name: Option<&str>) -> Result<Vec<Nic>> {
    let (efa, verbs) = (config.efa.card.as_deref(), config.verbs.choice.device.as_deref());
    let is_auto = config.transport == Transport::Auto && config.rdma;
    let (mut cards, mut failure) = (Vec::new(), None);
    if config.transport == Transport::Efa || is_auto && verbs.is_none() {
        let found = efa::cards().inspect_err(|&why| failure = Some(why)).into_iter().flatten();
        let found = found.map(|card| Nic::new(Kind::Efa, &card.name, card.pci_address, 0));
        cards.extend(found.filter(|card| card.answers_to(efa)));
    }
    if config.transport == Transport::Verbs || is_auto && cards.is_empty() {
        let ports = rdma::ports().inspect_err(|&why| failure = Some(why)).unwrap_or_default();
        let (usual, mut named) = (&config.verbs.choice, config.verbs.choice.clone());
        named.device = verbs.or(name).map(str::to_owned);
        let found = named.pick_all(&ports).or_else(|_| usual.pick_all(&ports));
        let nic = |port: &rdma::PortInfo| {
            Nic::new(Kind::Verbs, &port.device, port.pci_address.clone(), port.mtu)
        };
        cards.extend(found.into_iter().flatten().map(nic));
    }
    let is_needed = matches!(config.transport, Transport::Efa | Transport::Verbs)
        || is_auto && efa.or(verbs).is_some();
    if is_needed && cards.is_empty() {
        let none = || no_data("no active RDMA card fits the settings: see `ibv_devices`");
        return Err(failure.map_or_else(none, no_data));
    }
    Ok(cards)
}

/// MPI spreads ranks over all that are listed, so bridges and loopback are left out unless they
/// are asked for or there is nothing better.
fn interfaces(config: &Config, name: Option<&str>, own: Option<IpAddr>, is_ipv6: bool) -> Vec<Nic> {
    let own = own.or(config.ip.bind.filter(|ip| !ip.is_unspecified()));
    let is_own =
        |ip: IpAddr| own.is_none_or(|own| own == ip || own.is_loopback() && ip.is_loopback());
    let mut found = ip::interfaces();
    found.retain(|it| {
        let names = [name, config.ip.interface.as_deref()];
        is_own(it.ip)
            && (it.ip.is_ipv6() || !is_ipv6)
            && names.iter().flatten().all(|name| *name == it.name)
    });
    let mut nics: Vec<Nic> = Vec::new();
    for it in &found {
        let nic = Nic::new(Kind::Interface, &it.name, it.pci_address(), it.mtu);
        let is_peer_of = |best: &Nic| {
            best.pci.is_some()
                && nic.pci.is_some()
                && it.has_carrier
                && it.ip.is_ipv6() == found[0].ip.is_ipv6()
        };
        if nics.first().is_none_or(is_peer_of) && nics.iter().all(|known| known.name != nic.name) {
            nics.push(Nic { ip: own.or(Some(it.ip)), ..nic });
        }
    }
    if let (None, Some(wanted), true) = (name, &config.ip.interface, nics.is_empty()) {
        log::warn!(
            "the interface {wanted} does not exist, is down, or lacks a suitable IP address"
        );
    }
    nics
}

/// The NICs with this name and this address, where those are given, best first.
pub(super) fn list(
    config: &Config,
    name: Option<&str>,
    own: Option<IpAddr>,
    is_ipv6: bool,
) -> Result<Vec<Nic>> {
    let mut nics = match config.transport {
        Transport::Shm => vec![Nic::memory()],
        _ => cards(config, name)?,
    };
    if nics.is_empty() {
        nics = interfaces(config, name, own, is_ipv6);
        // A host with no network at all still has its own processes to talk to.
        let is_free = own.is_none() && config.ip.interface.is_none() && config.ip.bind.is_none();
        if nics.is_empty() && is_free && config.transport == Transport::Auto && config.shared_memory
        {
            nics.extend(Some(Nic::memory()).filter(|nic| nic.answers_to(name)));
        }
        return Ok(nics);
    }
    let ip = interfaces(config, None, own, is_ipv6).first().and_then(|best| best.ip);
    nics.retain(|nic| nic.answers_to(name) && (own.is_none() || ip.is_some()));
    Ok(nics.into_iter().map(|nic| Nic { ip, ..nic }).collect())
}

fn is_only(nics: &[Nic], nic: &Nic) -> bool {
    matches!(nics, [only] if only.name == nic.name)
}

/// Makes the settings use the NIC that a domain is named after. Returns its transport, if it is an
/// RDMA card.
pub(crate) fn choose_nic(config: &mut Config, name: Option<&str>) -> Result<Option<Transport>> {
    let unknown = || Errno::INVALID.because("the domain's name is not that of a NIC");
    let nic = list(config, name, None, false)?.into_iter().next().ok_or_else(unknown)?;
    match nic.kind {
        Kind::Memory => {}
        _ if !config.rails.is_empty() => {}
        // With nothing to choose from, an endpoint's address carries every IP address of the host.
        Kind::Interface if is_only(&list(config, None, None, false)?, &nic) => {}
        Kind::Interface => config.ip.interface = Some(nic.name),
        // Left to itself, `auto` takes the only card, and falls back to UDP if that does not open.
        _ if config.transport == Transport::Auto && is_only(&cards(config, None)?, &nic) => {}
        Kind::Verbs => config.verbs.choice.device = Some(nic.name),
        Kind::Efa => config.efa.card = Some(nic.name),
    }
    Ok(match nic.kind {
        Kind::Verbs => Some(Transport::Verbs),
        Kind::Efa => Some(Transport::Efa),
        Kind::Memory | Kind::Interface => None,
    })
}

/// A NIC as C sees it.
pub(super) struct Description {
    nic: Nic,
    attributes: Box<([fi_device_attr; 1], [fi_bus_attr; 1], [fi_link_attr; 1])>,
    /// What the attributes point at.
    _texts: [CString; 3],
}

fn parse_pci(text: &str) -> Option<fi_pci_attr> {
    let mut numbers = text.split([':', '.']).map(|part| u16::from_str_radix(part, 16).ok());
    let domain_id = numbers.next()??;
    let mut byte = || numbers.next()??.try_into().ok();
    Some(fi_pci_attr { domain_id, bus_id: byte()?, device_id: byte()?, function_id: byte()? })
}

impl Description {
    pub(super) fn give_away(nic: &Nic) -> Ptr<fid_nic> {
        let description = Self::of(nic);
        let (device, bus, link) = &*description.attributes;
        let (device_attr, bus_attr, link_attr) = (lend(device), lend(bus), lend(link));
        let face = fid_nic { device_attr, bus_attr, link_attr, ..Default::default() };
        Held::give_away(description, face, Ptr::NULL)
    }

    fn of(nic: &Nic) -> Self {
        let address = nic.ip.map(|ip| ip.to_string()).unwrap_or_default();
        let texts = [&nic.name, &address, &format!("{:?}", nic.kind)].map(|text| c_string(text));
        let [name, address, network_type] =
            texts.each_ref().map(|text| lend(text.as_bytes()).cast());
        let bus = nic
            .pci
            .as_deref()
            .and_then(parse_pci)
            .map(|pci| fi_bus_attr { bus_type: FI_BUS_PCI, pci });
        let link =
            fi_link_attr { address, mtu: nic.mtu, speed: 0, state: FI_LINK_UP, network_type };
        let device = fi_device_attr { name, ..Default::default() };
        Self {
            nic: nic.clone(),
            attributes: ([device], [bus.unwrap_or_default()], [link]).into(),
            _texts: texts,
        }
    }
}

impl Object for Description {
    type Face = fid_nic;
    const CLASSES: &[usize] = &[FI_CLASS_NIC];

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        match command {
            FI_DUP => argument.cast().put(Self::give_away(&this.nic)),
            _ => return Err(Errno::NOT_OFFERED),
        }
        Ok(())
    }

    fn describe(&self) -> Result<String> {
        let Nic { name, pci, mtu, .. } = &self.nic;
        let pci = pci.as_deref().unwrap_or("none");
        Ok(format!("    nic:\n        name: {name}\n        pci: {pci}\n        mtu: {mtu}\n"))
    }
}
