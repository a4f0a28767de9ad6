//! `fi_getinfo`: an entry for each kind of endpoint on each NIC, if the hints allow it.

mod hints;
mod nic;
mod offer;
mod place;

use std::ffi::{c_char, c_int};

pub(crate) use nic::choose_nic;
pub(crate) use offer::{inject_size, max_message};
pub(crate) use place::resolve;

use crate::abi::*;
use crate::library::{Info, store};
use crate::object::Held;
use crate::settings::Settings;
use crate::status::{Errno, Result, status};
use place::{Request, Site};

pub(crate) extern "C" fn getinfo(
    interface: u32,
    node: Ptr<c_char>,
    service: Ptr<c_char>,
    flags: u64,
    hints: Option<&fi_info>,
    out: Ptr<Ptr<fi_info>>,
) -> c_int {
    status(|| {
        if flags & FOR_LAYERING != 0 {
            return Err(Errno::NO_DATA);
        }
        let config = Settings::read().map_err(|_| Errno::NO_DATA)?.config;
        let hints = hints.copied().unwrap_or_default();
        let sites = Request::new(node, service, flags, &hints)?.sites(&config)?;
        let mut entries = Vec::new();
        let wanted = hints.ep_attr.get().map_or(0, |attributes| attributes.kind);
        for kind in offer::KINDS.into_iter().filter(|&kind| wanted == 0 || wanted == kind) {
            for site in &sites {
                let mut entry = describe(kind, site)?;
                match hints::apply(&hints, entry.first(), interface, config.transport) {
                    Ok(()) => entries.push(entry),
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
fn describe(kind: u32, site: &Site) -> Result<Info> {
    let mut entry = Info::copy(Ptr::NULL)?;
    let info = entry.first();
    offer::fill(info, kind, site)?;
    info.addr_format = site.format.code();
    if let Some(bytes) = site.source.and_then(|source| site.format.encode(&source)) {
        store(&mut info.src_addr, &bytes)?;
        info.src_addrlen = bytes.len();
    }
    if let Some(bytes) = site.destination.and_then(|destination| site.format.encode(&destination)) {
        store(&mut info.dest_addr, &bytes)?;
        info.dest_addrlen = bytes.len();
    }
    info.nic = Held::give_away(nic::Description::of(&site.nic), 0).cast();
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No libfabric has started the provider here, so reading its settings panics.
    #[test]
    fn a_panic_does_not_reach_c() {
        assert!(std::panic::catch_unwind(Settings::read).is_err());
        assert_eq!(getinfo(version(1, 17), Ptr::NULL, Ptr::NULL, 0, None, Ptr::NULL), -FI_EOTHER);
    }
}
