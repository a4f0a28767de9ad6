//! Opens legs, and runs the errands that polls leave behind.

use core::time::Duration;

use cambric_hal::{Address, Capabilities, Device, Error, Instant, PeerFault, PeerSlot, View};

use super::bonds::{Errand, Owner};
use super::wire::Message;
use super::{Rails, State};
use crate::storage::hash_of;

/// How often a rail that is missing is tried again, and a leg that has said nothing is probed.
pub(super) const RETRY: Duration = Duration::from_secs(1);

/// A peer without connections that has said which rail it leads on.
#[derive(Clone, Copy)]
pub(super) struct Detour {
    pub(super) endpoint: u64,
    pub(super) rail: usize,
    pub(super) address: Address,
    pub(super) until: Instant,
}

impl<D: Device> Rails<D> {
    /// Opens a closed slot's lead, on the rail that worked last.
    pub(super) fn dial(&mut self, slot: u32, address: &Address) -> Result<(), Error> {
        let state = &mut self.state;
        let closed = state.bonds.all.reach(slot as usize);
        let failed = *closed.ok_or(Error::Limit("the device's max_peers"))?;
        let kind = self.address.identity();
        let mut paths = address.paths().filter(|path| path.same_kind(&kind));
        let ways = [paths.next(), paths.next().filter(|_| self.rails.len() > 1)]
            .map(|path| path.map(|path| address.by(path)));
        let endpoint = hash_of(0, &ways[0].ok_or(PeerFault::Unreachable)?.identity());
        let is_second_try = failed.endpoint == endpoint;
        let first = if is_second_try { 1 - failed.lead.min(1) } else { state.best_lead.min(1) };
        let detour =
            state.detours.iter().find(|it| it.endpoint == endpoint && state.now < it.until);
        let detour = detour.map(|it| (it.rail, it.address.with_incarnation(address.incarnation())));
        let advertised =
            [first, 1 - first].into_iter().filter_map(|rail| Some((rail, ways[rail]?)));
        let mut outcome = Err(PeerFault::Unreachable.into());
        for (rail, way) in detour.into_iter().chain(advertised) {
            outcome = self.open_leg(rail, way).map(|leg| (rail, leg));
            if matches!(outcome, Ok(_) | Err(Error::Busy(_))) {
                break;
            }
        }
        let (rail, leg) = outcome?;
        let capabilities = self.rails[rail].route(leg).capabilities;
        let bond = self.state.bonds.begin(slot, rail, leg).expect("the slot was reached");
        bond.is_connectionless = capabilities.contains(Capabilities::FOREIGN_PEERS);
        (bond.endpoint, bond.has_spare) = (endpoint, ways[1].is_some() && !is_second_try);
        // Another implementation has one path, and may not survive a packet that it does not know.
        bond.next_ask =
            (!bond.is_connectionless || address.paths().count() > 1).then_some(Instant::ZERO);
        self.announce_detour(slot);
        Ok(())
    }

    fn open_leg(&mut self, rail: usize, address: Address) -> Result<PeerSlot, Error> {
        let bonds = &mut self.state.bonds;
        let leg = bonds.add_leg(rail, address).ok_or(Error::Busy("slots on a rail"))?;
        self.rails[rail].open(leg, &address).map(|()| leg).inspect_err(|_| {
            bonds.legs[rail].release(leg.0);
        })
    }

    /// The peer may have begun anew, so its other rails count for nothing until joined again.
    pub(super) fn reopen(&mut self, slot: u32, address: &Address) -> Result<(), Error> {
        let bonds = &mut self.state.bonds;
        let Some((rail, leg)) = bonds.lead_of(slot) else { return Ok(()) };
        let bond = &mut bonds.all[slot as usize];
        let Some(way) = bonds.legs[rail][leg.0].address.filter(|_| bond.is_connectionless) else {
            return Ok(());
        };
        bond.unjoin();
        self.state.keyring.forget_all(|it| it == bond.id);
        self.rails[rail].open(leg, &way.with_incarnation(address.incarnation()))?;
        self.announce_detour(slot);
        Ok(())
    }

    /// Without connections, an answer would otherwise take the first rail.
    pub(super) fn announce_detour(&mut self, slot: u32) {
        let Some(bond) = self.state.bonds.get(slot) else { return };
        if bond.is_connectionless && bond.lead != 0 && !bond.is_heard {
            let endpoint = hash_of(0, &self.address.identity());
            self.send_now(
                slot,
                Message::Detour { endpoint, address: self.rails[bond.lead].address() },
            );
        }
    }

    /// Asks again for rails that were offered and are not joined.
    #[inline]
    pub(super) fn mend(&mut self, slot: u32) {
        let now = self.state.now;
        if let Some(bond) = self.state.bonds.get_mut(slot)
            && bond.offered & !bond.joined != 0
            && let Some(due) = bond.next_ask.as_mut().filter(|due| **due <= now)
        {
            *due = now + RETRY;
            self.send_now(slot, Message::Ask);
        }
    }

    /// Sends on the lead, ahead of whatever the engine sends next if there is room.
    pub(super) fn send_now(&mut self, slot: u32, message: Message) {
        let Some((rail, leg)) = self.state.bonds.lead_of(slot) else { return };
        if self.rails[rail].send(leg, &message.emit(), View::EMPTY, false).is_err() {
            self.state.bonds.send_on_lead(slot, message);
        }
    }

    /// Closes the doomed legs and runs the errands. Those that find a rail full are kept.
    #[inline(never)]
    pub(super) fn tidy(&mut self) {
        let bonds = &mut self.state.bonds;
        while let Some((rail, leg)) = bonds.doomed.pop() {
            let owner = &mut bonds.legs[rail][leg.0].owner;
            if *owner == Owner::Unwelcome
                && self.rails[rail].send(leg, &Message::Full.emit(), View::EMPTY, false).is_ok()
            {
                *owner = Owner::Refused;
            } else if bonds.legs[rail].remove(leg.0).owner != Owner::Gone {
                self.rails[rail].close(leg);
            }
        }
        let mut kept = 0;
        for index in 0..self.state.bonds.errands.len() {
            if let Some(rest) = self.run(self.state.bonds.errands[index]) {
                self.state.bonds.errands[kept] = rest;
                kept += 1;
            }
        }
        while self.state.bonds.errands.len() > kept {
            self.state.bonds.errands.pop();
        }
    }

    /// Returns what is left to do.
    fn run(&mut self, Errand { bond, rail, open, send }: Errand) -> Option<Errand> {
        let slot = self.state.bonds.find(bond)?;
        let leg = match (self.state.bonds.all[slot as usize].legs[rail], open) {
            (None, open) => {
                let leg = self.open_leg(rail, open?).ok()?;
                self.state.bonds.attach(slot, rail, leg);
                leg
            }
            (Some(leg), Some(address)) => {
                let known = &mut self.state.bonds.legs[rail][leg.0].address;
                if known.replace(address) != open {
                    self.rails[rail].open(leg, &address).ok()?;
                }
                leg
            }
            (Some(leg), None) => leg,
        };
        let sent = self.rails[rail].send(leg, &send?.emit(), View::EMPTY, false);
        sent.is_err().then_some(Errand { bond, rail, open: None, send })
    }

    /// Looks after legs that have no bond. A dialler that died before its first packet is found
    /// only by a probe, and one without rails does not understand its refusal.
    #[cold]
    pub(super) fn sweep(&mut self) {
        let State { bonds, next_sweep, now, .. } = &mut self.state;
        *next_sweep = Instant::NEVER;
        for (rail, device) in self.rails.iter_mut().enumerate() {
            for leg in (0..bonds.legs[rail].high_water()).map(PeerSlot) {
                match bonds.owner(rail, leg) {
                    Owner::Refused if device.is_settled(leg) => bonds.doom(rail, leg),
                    Owner::Unknown | Owner::Refused => {
                        device.probe(leg);
                        *next_sweep = *now + RETRY;
                    }
                    _ => {}
                }
            }
        }
    }
}
