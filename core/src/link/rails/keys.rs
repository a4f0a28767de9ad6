//! Memory that is registered with every rail.
//!
//! A registration goes by the first rail's key, so a peer without rails can use it. A peer with
//! rails asks for the other keys when it first needs them, and is told when they end. A
//! successor's descriptor may overtake that notice, so keys that are remembered are only a guess.
#![allow(unsafe_code)]

use cambric_hal::{Device, Error, Memory, MemorySource, Rdma, Registration, WithRdma};

use super::MAX_RAILS;
use super::wire::{Keys, RailKey};
use crate::storage::{Handle, HashIndex, Slab, Table, mix};

/// How many of peers' registrations are remembered. One that is displaced is asked for again.
const REMEMBERED: usize = 1024;

/// The bonds that have been told a registration's keys.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Told {
    #[default]
    Nobody,
    One(u64),
    Several,
}

#[derive(Default)]
struct Own {
    on: [Option<Registration>; MAX_RAILS],
    len: usize,
    told: Told,
}

#[derive(Default)]
struct Theirs {
    bond: u64,
    key: u64,
    keys: Keys,
}

pub(super) struct Keyring {
    own: Slab<Own>,
    /// By the first rail's remote key.
    index: HashIndex,
    theirs: Table<Theirs>,
}

impl Keyring {
    pub(super) fn new(source: &'static dyn MemorySource, capacity: u32) -> Result<Self, Error> {
        Ok(Self {
            own: Slab::new(source, capacity)?,
            index: HashIndex::new(source, capacity)?,
            theirs: Table::new(source, REMEMBERED.min(capacity as usize))?,
        })
    }

    /// Only the first rail must take the memory. Another that refuses does not carry it.
    ///
    /// # Safety
    /// As for [`Device::register`].
    pub(super) unsafe fn register(
        &mut self,
        rails: &mut [impl Device],
        memory: Memory,
    ) -> Result<Registration, Error> {
        // SAFETY: the caller makes the same promise.
        let mut register =
            |rail: usize| rails.get_mut(rail).map(|it| unsafe { it.rdma().register(memory) });
        let first = register(0).transpose()?;
        let on = core::array::from_fn(|rail| if rail == 0 { first } else { register(rail)?.ok() });
        let first = first.unwrap_or_default();
        let handle =
            self.own.insert(Own { on, len: memory.len, told: Told::Nobody }).map_err(|own| {
                release(rails, &own);
                Error::Limit("the rails' max_registrations")
            })?;
        self.index.insert(mix(0, first.remote_key), handle.index());
        Ok(Registration::new(handle.to_bits(), (first.remote_key, first.remote_address)))
    }

    /// Returns the registration's remote key, and who must forget it.
    pub(super) fn deregister(
        &mut self,
        rails: &mut [impl Device],
        key: u64,
    ) -> Option<(u64, Told)> {
        let handle = Handle::from_bits(key);
        self.own.get(handle)?;
        let own = self.own.remove(handle.index());
        self.index.remove(handle.index());
        release(rails, &own);
        Some((own.on[0]?.remote_key, own.told))
    }

    pub(super) fn local_key(&self, key: u64, rail: usize) -> Option<u64> {
        Some(self.own.get(Handle::from_bits(key))?.on[rail]?.local_key)
    }

    /// Answers a bond that asks about one of our keys. An unknown one is on no rail.
    pub(super) fn tell(&mut self, bond: u64, key: u64) -> Keys {
        let is_it = |&index: &u32| self.own[index].on[0].is_some_and(|it| it.remote_key == key);
        let mut keys = Keys::default();
        let Some(index) = self.index.candidates(mix(0, key)).find(is_it) else { return keys };
        let Own { on, len, told } = &mut self.own[index];
        *told = match *told {
            Told::One(other) if other != bond => Told::Several,
            Told::Nobody => Told::One(bond),
            same => same,
        };
        let start = on[0].unwrap_or_default().remote_address;
        (keys.address, keys.len) = (start, *len as u64);
        for (rail, it) in on.iter().enumerate().filter_map(|(rail, it)| Some((rail, (*it)?))) {
            keys.rails |= 1 << rail;
            keys.each[rail] =
                RailKey { key: it.remote_key, shift: it.remote_address.wrapping_sub(start) };
        }
        keys
    }

    fn place(&self, bond: u64, key: u64) -> usize {
        mix(mix(0, bond), key) as usize % self.theirs.capacity().max(1)
    }

    pub(super) fn learn(&mut self, bond: u64, key: u64, keys: Keys) {
        if let Some(entry) = self.theirs.reach(self.place(bond, key)) {
            *entry = Theirs { bond, key, keys };
        }
    }

    pub(super) fn recall(&self, bond: u64, key: u64) -> Option<Keys> {
        let entry = self.theirs.get(self.place(bond, key))?;
        ((entry.bond, entry.key) == (bond, key)).then_some(entry.keys)
    }

    pub(super) fn forget(&mut self, bond: u64, key: u64) {
        if self.recall(bond, key).is_some() {
            let place = self.place(bond, key);
            self.theirs[place].bond = 0;
        }
    }

    /// Forgets the keys of each bond for which `is_stale` holds.
    pub(super) fn forget_all(&mut self, is_stale: impl Fn(u64) -> bool) {
        self.theirs
            .iter_mut()
            .filter(|entry| is_stale(entry.bond))
            .for_each(|entry| entry.bond = 0);
    }
}

fn release(rails: &mut [impl Device], own: &Own) {
    for (rail, registration) in rails.iter_mut().zip(own.on) {
        registration.inspect(|it| rail.rdma().deregister(it.local_key));
    }
}
