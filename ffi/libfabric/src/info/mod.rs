//! `fi_getinfo`: an entry for each kind of endpoint on each NIC, if the hints allow it.

mod hints;
mod nic;
mod offer;
mod place;
mod zero_copy;

use std::ffi::c_int;

pub(crate) use nic::choose_nic;
pub(crate) use offer::{ACCESS_ORDERS, MAX_ATOMIC_BYTES, MAX_AUTH_KEY, VERSION, max_message};
pub(crate) use zero_copy::suits_zero_copy;

use crate::abi::*;
use crate::library::{Info, store};
use crate::settings::Settings;
use crate::status::{Errno, Required, Result, status};
use place::{Request, Site};

pub(crate) extern "C" fn getinfo(
    interface: u32,
    node: Text,
    service: Text,
    flags: u64,
    hints: Ptr<fi_info>,
    out: Out<fi_info>,
) -> c_int {
    status(|| {
        if flags & FOR_LAYERING != 0 {
            return Err(Errno::NO_DATA);
        }
        let settings = Settings::read().map_err(|_| Errno::NO_DATA)?;
        let hints = hints.get().copied().unwrap_or_default();
        let sites = Request::new(node, service, flags, &hints)?.sites(&settings.config)?;
        let mut entries = Vec::new();
        let wanted = hints.ep_attr.get().map_or(0, |attributes| attributes.kind);
        for kind in offer::KINDS.into_iter().filter(|&kind| wanted == 0 || wanted == kind) {
            for site in &sites {
                let mut entry = describe(kind, site, &settings)?;
                match hints::apply(&hints, entry.first(), interface, site.nic.is_card()) {
                    Ok(()) => {
                        if suits_zero_copy(&hints, &settings) {
                            zero_copy::narrow(entry.first(), &settings).required()?;
                        }
                        entries.push(entry);
                    }
                    Err(field) => log::info!("the hints' {field} cannot be met"),
                }
            }
        }
        let list = entries.into_iter().rev().reduce(|rest, mut entry| {
            entry.first().next = rest.give_away();
            entry
        });
        out.put(list.ok_or(Errno::NO_DATA)?.give_away());
        Ok(())
    })
}

/// All that one kind of endpoint offers at a site.
fn describe(kind: u32, site: &Site, settings: &Settings) -> Result<Info> {
    let mut entry = Info::copy(Ptr::NULL)?;
    let info = entry.first();
    offer::fill(info, kind, site, settings)?;
    info.addr_format = site.format.code();
    if let Some(bytes) = site.source.and_then(|source| site.format.encode(&source)) {
        store(&mut info.src_addr, &bytes)?;
        info.src_addrlen = bytes.len();
    }
    if let Some(bytes) = site.destination.and_then(|destination| site.format.encode(&destination)) {
        store(&mut info.dest_addr, &bytes)?;
        info.dest_addrlen = bytes.len();
    }
    info.nic = nic::Description::give_away(&site.nic);
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No libfabric has started the provider here, so reading its settings panics.
    #[test]
    fn a_panic_does_not_reach_c() {
        assert!(std::panic::catch_unwind(Settings::read).is_err());
        assert_eq!(
            getinfo(version(1, 17), Ptr::NULL, Ptr::NULL, 0, Ptr::NULL, Ptr::NULL),
            -FI_EOTHER
        );
    }
}
