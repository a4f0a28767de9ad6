//! Address handles: numbers that stand for a GID within a protection domain.

use std::collections::BTreeMap;

use super::Id;
use crate::Gid;
use crate::settings::{self, SETTINGS};

#[derive(Default)]
pub(crate) struct Handles(BTreeMap<u16, Handle>);

struct Handle {
    domain: Id,
    gid: Gid,
    users: u32,
}

impl Handles {
    /// The number for a GID, or an `errno`. Numbers are reused at once.
    pub(crate) fn create(&mut self, domain: Id, gid: Gid) -> Result<u16, i32> {
        settings::locate(&gid).ok_or(libc::EINVAL)?;
        let free = || (0..SETTINGS.max_handles).find(|number| !self.0.contains_key(number));
        let number = self.number(domain, &gid).or_else(free).ok_or(libc::ENOMEM)?;
        self.0.entry(number).or_insert(Handle { domain, gid, users: 0 }).users += 1;
        Ok(number)
    }

    pub(crate) fn destroy(&mut self, number: u16) {
        self.0.entry(number).and_modify(|handle| handle.users -= 1);
        self.0.retain(|_, handle| handle.users > 0);
    }

    pub(crate) fn any_in(&self, domain: Id) -> bool {
        self.0.values().any(|handle| handle.domain == domain)
    }

    pub(super) fn gid(&self, domain: Id, number: u16) -> Option<Gid> {
        self.0.get(&number).filter(|handle| handle.domain == domain).map(|handle| handle.gid)
    }

    pub(super) fn number(&self, domain: Id, gid: &Gid) -> Option<u16> {
        let found = self.0.iter().find(|(_, handle)| (handle.domain, &handle.gid) == (domain, gid));
        found.map(|(&number, _)| number)
    }
}
