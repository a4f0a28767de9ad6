//! Turns what one rail reports into what the engine hears, and takes the rails' own packets.

use cambric_hal::{
    Address, Device, Error, Incident, Path, PeerFault, PeerSlot, Sink, Token, Transfer, Verdict,
    View, ViewMut,
};

use super::State;
use super::bonds::{Bond, Farewell, Owner, Parting};
use super::dial::{Detour, RETRY};
use super::wire::{self, Message};
use crate::storage::hash_of;
use crate::wire::{Body, Packet};

/// A drain stops after this many polls of a rail, each with this budget: more than any queue holds.
const DRAIN: (usize, usize) = (256, 256);

pub(super) struct Relay<'a, D, S> {
    state: &'a mut State,
    engine: &'a mut S,
    rail: usize,
    /// The rails before and after this one, unless this poll is itself a drain.
    others: [&'a mut [D]; 2],
    has_news: bool,
}

impl<'a, D: Device, S: Sink> Relay<'a, D, S> {
    /// One rail, and its relay.
    #[inline]
    pub(super) fn of(
        rails: &'a mut [D],
        rail: usize,
        state: &'a mut State,
        engine: &'a mut S,
    ) -> (&'a mut D, Self) {
        let (before, rest) = rails.split_at_mut(rail);
        let (device, after) = rest.split_at_mut(1);
        (&mut device[0], Self { state, engine, rail, others: [before, after], has_news: false })
    }

    /// The bond that a leg's packets belong to. An accepted leg that has not joined one leads one.
    #[inline]
    fn bond_of(&mut self, leg: PeerSlot) -> Option<u32> {
        self.has_news = true;
        let slot = match self.state.bonds.owner(self.rail, leg) {
            Owner::Bond(slot) => slot,
            Owner::Unknown => self.admit(leg).or_else(|| {
                self.state.bonds.dismiss(self.rail, leg, Owner::Unwelcome);
                None
            })?,
            Owner::Unwelcome | Owner::Refused | Owner::Doomed | Owner::Gone => return None,
        };
        if !self.state.bonds.all[slot as usize].is_heard {
            self.hear(slot);
        }
        Some(slot)
    }

    /// Makes an accepted leg the lead of a new bond, if the engine has room.
    #[cold]
    fn admit(&mut self, leg: PeerSlot) -> Option<u32> {
        let bonds = &mut self.state.bonds;
        let slot = self.engine.accept(&bonds.legs[self.rail][leg.0].address?.identity());
        let admitted = slot.filter(|slot| bonds.begin(slot.0, self.rail, leg).is_some());
        if admitted.is_none() {
            slot.inspect(|&slot| self.engine.down(slot, Error::Limit("the device's max_peers")));
        }
        admitted.map(|slot| slot.0)
    }

    /// The peer has a slot for us now, so it can take a question.
    #[cold]
    fn hear(&mut self, slot: u32) {
        let bond = &mut self.state.bonds.all[slot as usize];
        bond.is_heard = bond.lead == self.rail;
        if bond.is_heard && bond.has_spare {
            self.state.best_lead = bond.lead;
        }
        if let Some(due) = bond.next_ask.as_mut().filter(|_| bond.is_heard) {
            *due = self.state.now + RETRY;
            self.state.bonds.send_on_lead(slot, Message::Ask);
        }
    }

    #[cold]
    fn take_own(&mut self, leg: Option<PeerSlot>, packet: View<'_>) -> Verdict {
        self.has_news = true;
        let taken = Message::parse(packet).and_then(|message| match message {
            Message::Join { bond, address, from } => self.join(leg, bond, (address, from)),
            Message::Detour { endpoint, address } => self.detour(endpoint, address),
            _ => self.bond_of(leg?).and_then(|slot| self.take_message(slot, message)),
        });
        if taken.is_none() {
            self.engine.count(Incident::Dropped);
        }
        Verdict::Taken
    }

    fn take_message(&mut self, slot: u32, message: Message) -> Option<()> {
        let State { bonds, keyring, addresses, on_offer, .. } = &mut *self.state;
        let bond = &mut bonds.all[slot as usize];
        let Bond { id, name, lead, .. } = *bond;
        match message {
            Message::Ask => {
                bond.was_asked = true;
                for (rail, &address) in
                    (0..).zip(addresses.iter()).filter(|it| usize::from(it.0) != lead)
                {
                    *on_offer |= 1 << rail;
                    bonds.send_on_lead(slot, Message::Offer { bond: name, rail, address });
                }
            }
            Message::Offer { bond: theirs, rail, address } => {
                let rail = usize::from(rail);
                if rail != lead && rail < addresses.len() && bond.joined >> rail & 1 == 0 {
                    bond.offered |= 1 << rail;
                    let join = Message::Join { bond: theirs, address: addresses[rail], from: name };
                    bonds.add_errand(slot, rail, Some(address), Some(join));
                }
            }
            Message::Joined { bond: ours } => {
                bond.joined |= u8::from(ours == name && self.rail != lead) << self.rail
            }
            Message::KeysWanted { key } => {
                bond.knows_keys = true;
                bonds.send_on_lead(slot, Message::Keys { key, keys: keyring.tell(id, key) });
            }
            Message::Keys { key, keys } => {
                bond.keys_wanted_at = None;
                keyring.learn(id, key, keys);
            }
            Message::Forget { key } => keyring.forget(id, key),
            Message::Barrier => {
                if self.put_off(slot).is_none() {
                    self.drain(slot);
                }
            }
            Message::Full if self.rail == lead => {
                // The engine dials again, and must not wait out a dead rail each time.
                self.state.best_lead = lead;
                self.sever(slot, PeerFault::Full.into());
            }
            Message::Full | Message::Join { .. } | Message::Detour { .. } => return None,
        }
        Some(())
    }

    fn join(
        &mut self,
        leg: Option<PeerSlot>,
        name: u64,
        (address, from): (Address, u64),
    ) -> Option<()> {
        let (rail, bonds) = (self.rail, &mut self.state.bonds);
        let slot = bonds.named(name).filter(|&slot| bonds.all[slot as usize].lead != rail);
        let accepted = leg.filter(|&leg| bonds.owner(rail, leg) == Owner::Unknown);
        let Some(slot) = slot else {
            accepted.inspect(|&leg| bonds.doom(rail, leg));
            return None;
        };
        let bond = bonds.all[slot as usize];
        if let Some(leg) = accepted {
            bonds.attach(slot, rail, leg);
            if bond.copied >> rail & 1 == 1 {
                self.sever(slot, PeerFault::Reset.into());
                return Some(());
            }
        }
        bonds.all[slot as usize].joined |= 1 << rail;
        let open = bond.is_connectionless.then_some(address);
        bonds.add_errand(slot, rail, open, Some(Message::Joined { bond: from })).then_some(())
    }

    fn detour(&mut self, endpoint: u64, address: Address) -> Option<()> {
        let (rail, detours) = (self.rail, &mut self.state.detours);
        let until = self.state.now + RETRY;
        detours.retain(|it| it.endpoint != endpoint && self.state.now < it.until);
        detours.push(Detour { endpoint, rail, address, until }).ok()?;
        let is_astray = |it: &Bond| it.id != 0 && it.endpoint == endpoint && it.lead != rail;
        while let Some(slot) = self.state.bonds.all.iter().position(is_astray) {
            self.sever(slot as u32, PeerFault::Reset.into());
        }
        Some(())
    }

    /// A peer that has forgotten us greets us on the first rail, and would never hear an answer
    /// on another. If the greeting is merely late, it leads there already and nothing changes.
    #[cold]
    fn repeat_detour(&mut self, slot: u32, packet: View<'_>) {
        let State { bonds, addresses, .. } = &mut *self.state;
        let Bond { lead, is_connectionless, .. } = bonds.all[slot as usize];
        let is_hello =
            Packet::parse(packet).is_some_and(|it| matches!(it.body, Body::Handshake(_)));
        if is_connectionless && is_hello {
            let endpoint = hash_of(0, &addresses[0].identity());
            bonds.send_on_lead(slot, Message::Detour { endpoint, address: addresses[lead] });
        }
    }

    /// Such a greeting would be answered on another rail, and its detour then reset the session.
    /// The sender repeats both.
    fn has_overtaken_its_detour(&self, packet: View<'_>) -> bool {
        let (kind, now) = (self.state.addresses[0].identity(), self.state.now);
        let sender = Packet::parse(packet).and_then(|packet| packet.sender());
        let Some(first) =
            sender.and_then(|sender| sender.paths().find(|path| path.same_kind(&kind)))
        else {
            return false;
        };
        let endpoint = hash_of(0, &first);
        let is_announced =
            |it: &Detour| (it.endpoint, it.rail) == (endpoint, self.rail) && now < it.until;
        self.rail != 0 && !self.state.detours.iter().any(is_announced)
    }

    /// Delivers what has arrived for a bond on its other rails.
    fn drain(&mut self, slot: u32) {
        let Some(legs) = self.state.bonds.get(slot).map(|bond| bond.legs) else { return };
        let [before, after] = &mut self.others;
        let others = (0..).zip(before.iter_mut()).chain((self.rail + 1..).zip(after.iter_mut()));
        for (rail, device) in others.filter(|(rail, _)| legs[*rail].is_some()) {
            let (now, state, engine) = (self.state.now, &mut *self.state, &mut *self.engine);
            let mut relay =
                Relay::<D, S> { state, engine, rail, others: [&mut [], &mut []], has_news: true };
            for _ in 0..DRAIN.0 {
                if core::mem::take(&mut relay.has_news) {
                    device.poll(now, DRAIN.1, &mut relay);
                }
            }
        }
    }

    /// A drain cannot drain in turn, so there a bond's end waits for that of the poll.
    fn put_off(&mut self, slot: u32) -> Option<&mut Parting> {
        let bond = &mut self.state.bonds.all[slot as usize];
        let is_drain = self.others.iter().all(|it| it.is_empty());
        let waits = bond.parting.is_some() || (is_drain && bond.joined != 0);
        self.state.has_partings |= waits;
        waits.then(|| bond.parting.get_or_insert_default())
    }

    /// Keeps back a farewell that would overtake other rails, and says whether this was one.
    #[cold]
    fn holds_back(&mut self, slot: u32, packet: View<'_>) -> bool {
        let bond = &mut self.state.bonds.all[slot as usize];
        let Some(parting) = bond.parting.as_mut().filter(|_| bond.lead == self.rail) else {
            return false;
        };
        let farewell = Farewell::of(packet);
        // The lead's packets keep their order.
        if let Some(earlier) = core::mem::replace(&mut parting.farewell, farewell) {
            _ = self.engine.packet(PeerSlot(slot), earlier.packet());
        }
        farewell.is_some()
    }

    /// Delivers what has waited. This is the relay of the bond's lead.
    pub(super) fn end_parting(&mut self, slot: u32) {
        self.drain(slot);
        let bond = &mut self.state.bonds.all[slot as usize];
        let Some(Parting { farewell, cause }) = bond.parting.take() else { return };
        let bond = *bond;
        if let Some(farewell) = farewell {
            _ = self.engine.packet(PeerSlot(slot), farewell.packet());
        }
        if let Some(cause) = cause {
            self.lose_lead(slot, bond, cause);
        }
    }

    /// Reports a peer down, after its last words on other rails. Returns whether it was still up.
    fn sever(&mut self, slot: u32, cause: Error) -> bool {
        let id = self.state.bonds.all[slot as usize].id;
        self.drain(slot);
        let is_up = self.state.bonds.find(id).is_some();
        if is_up {
            self.state.bonds.end(slot);
            self.engine.down(PeerSlot(slot), cause);
        }
        is_up
    }

    fn lose_lead(&mut self, slot: u32, bond: Bond, cause: Error) {
        let blames_rail = matches!(
            cause,
            Error::Peer(PeerFault::Silent | PeerFault::Unreachable) | Error::Device { .. }
        );
        if blames_rail && bond.is_heard {
            self.state.best_lead = usize::from(bond.lead == 0);
        }
        if !(blames_rail && bond.has_spare && !bond.is_heard) {
            self.sever(slot, cause);
        } else if self.sever(slot, Error::Busy("rails that reach the peer")) {
            // The engine dials again after `Busy`, and that dial finds which rail has failed.
            let closed = &mut self.state.bonds.all[slot as usize];
            (closed.endpoint, closed.lead) = (bond.endpoint, bond.lead);
        }
    }
}

impl<D: Device, S: Sink> Sink for Relay<'_, D, S> {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        let leg = self.state.bonds.add_leg(self.rail, Address::new(*path))?;
        if self.state.on_offer >> self.rail & 1 == 1 {
            self.state.next_sweep = self.state.next_sweep.min(self.state.now + RETRY);
        } else if self.admit(leg).is_none() {
            // The rail itself tells the dialler that we are full, which one without rails understands.
            self.state.bonds.legs[self.rail].remove(leg.0);
            return None;
        }
        Some(leg)
    }

    #[inline]
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        if wire::is_own(packet) {
            return self.take_own(Some(from), packet);
        }
        let Some(slot) = self.bond_of(from) else { return Verdict::Taken };
        if self.rail == 0 && self.state.bonds.all[slot as usize].lead != 0 {
            self.repeat_detour(slot, packet);
        }
        if self.state.bonds.all[slot as usize].parting.is_some() && self.holds_back(slot, packet) {
            return Verdict::Taken;
        }
        self.engine.packet(PeerSlot(slot), packet)
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        self.has_news = true;
        if wire::is_own(packet) {
            self.take_own(None, packet)
        } else if self.has_overtaken_its_detour(packet) {
            self.engine.count(Incident::Dropped);
            Verdict::Taken
        } else {
            self.engine.unidentified(packet)
        }
    }

    #[inline]
    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        match self.bond_of(from) {
            Some(slot) => self.engine.place(PeerSlot(slot), header, offset, len, fill),
            None => _ = fill(ViewMut::from(&mut [0; 512][..]).take(len)),
        }
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        let slot = self.bond_of(from);
        slot.map_or(Verdict::Taken, |slot| self.engine.immediate(PeerSlot(slot), data, len))
    }

    fn done(&mut self, token: Token, mut result: Result<(), Error>) {
        self.has_news = true;
        // The key may have been that of an earlier registration, so the target itself is to judge.
        if self.rail != 0 && matches!(result, Err(Error::Access(_))) {
            self.state.keyring.forget_all(|_| true);
            result = Err(Transfer::DECLINED);
        }
        self.engine.done(token, result);
    }

    fn down(&mut self, leg: PeerSlot, cause: Error) {
        let (rail, bonds) = (self.rail, &mut self.state.bonds);
        let slot = match bonds.owner(rail, leg) {
            Owner::Bond(slot) => slot,
            Owner::Unknown | Owner::Refused => {
                bonds.legs[rail].remove(leg.0);
                return;
            }
            Owner::Unwelcome | Owner::Doomed => return bonds.legs[rail][leg.0].owner = Owner::Gone,
            Owner::Gone => return,
        };
        let address = bonds.legs[rail].remove(leg.0).address;
        let bond = &mut bonds.all[slot as usize];
        (bond.legs[rail], bond.joined) = (None, bond.joined & !(1 << rail));
        let bond = *bond;
        if rail == bond.lead {
            return match self.put_off(slot) {
                Some(parting) => parting.cause = Some(cause),
                None => self.lose_lead(slot, bond, cause),
            };
        }
        // Without connections the peer does not know, and what it sends must still find the bond.
        let is_mended = !bond.is_connectionless || bonds.add_errand(slot, rail, address, None);
        if bond.copied >> rail & 1 == 1 || !is_mended {
            self.sever(slot, cause);
        }
    }

    fn count(&mut self, incident: Incident) {
        self.engine.count(incident);
    }
}
