//! Which slots of which rails belong to each peer.

use cambric_hal::{Address, Error, Instant, MemorySource, PeerSlot, View};

use super::wire::Message;
use super::{MAX_RAILS, RailsConfig};
use crate::storage::{Slab, Table, mix};
use crate::wire::{Body, Control, Packet};

/// Further errands are dropped. Whoever needs one asks again.
const MAX_ERRANDS: usize = 4096;

/// One peer: a slot of the engine's, and a slot on each rail that reaches it.
#[derive(Clone, Copy, Default)]
pub(super) struct Bond {
    /// Its slot in the high half and an odd number in the low. Zero while it is closed.
    pub(super) id: u64,
    /// What the peer calls it. That changes when its joins are voided, so late ones are too.
    pub(super) name: u64,
    /// Whether the peer has asked for offers, and so has rails.
    pub(super) was_asked: bool,
    pub(super) legs: [Option<PeerSlot>; MAX_RAILS],
    /// The rail of its ordered packets.
    pub(super) lead: usize,
    /// The rail that bulk data took last.
    turn: usize,
    /// By bit: the other rails that have been joined, ...
    pub(super) joined: u8,
    /// ... those that were offered, ...
    pub(super) offered: u8,
    /// ... those that have carried something since the last barrier, ...
    pub(super) used: u8,
    /// ... and those with bytes in flight that no token stands for.
    pub(super) copied: u8,
    pub(super) is_connectionless: bool,
    /// Whether a packet has arrived on the lead.
    pub(super) is_heard: bool,
    /// When it may next ask for offers, if it is the end that does so.
    pub(super) next_ask: Option<Instant>,
    /// The hash of the first of the rails' paths in the address dialled, or 0.
    pub(super) endpoint: u64,
    /// Whether that address has another rail to try, if this lead gets no answer.
    pub(super) has_spare: bool,
    /// When keys were asked for, until they come.
    pub(super) keys_wanted_at: Option<Instant>,
    /// Whether the peer has asked for any of ours.
    pub(super) knows_keys: bool,
    /// Set while its other rails are yet to be drained.
    pub(super) parting: Option<Parting>,
}

/// A peer's last words. They wait for its other rails if they are met while one of those is polled.
#[derive(Clone, Copy, Default)]
pub(super) struct Parting {
    pub(super) farewell: Option<Farewell>,
    /// Why its lead went down.
    pub(super) cause: Option<Error>,
}

#[derive(Clone, Copy)]
pub(super) struct Farewell {
    bytes: [u8; Control::MAX_LEN + 4],
    len: u8,
}

impl Farewell {
    /// A copy of a packet, if it is a disconnect.
    pub(super) fn of(packet: View<'_>) -> Option<Self> {
        let mut bytes = [0; _];
        let len = packet.copy_to(&mut bytes);
        let body = Packet::parse(packet)?.body;
        (len == packet.len() && matches!(body, Body::Control(Control::Disconnect(_))))
            .then_some(Self { bytes, len: len as u8 })
    }

    pub(super) fn packet(&self) -> View<'_> {
        self.bytes[..self.len.into()].into()
    }
}

impl Bond {
    /// The rails in `mask` that can carry bulk data, in turn, with their slots.
    pub(super) fn in_turn(&self, mask: u8) -> impl Iterator<Item = (usize, PeerSlot)> + use<> {
        let (ready, legs, turn) = ((self.joined | 1 << self.lead) & mask, self.legs, self.turn);
        (1..=MAX_RAILS)
            .map(move |step| (turn + step) % MAX_RAILS)
            .filter(move |rail| ready >> rail & 1 == 1)
            .filter_map(move |rail| Some((rail, legs[rail]?)))
    }

    /// Voids its joins. Whichever end does so last asks anew, and that joins both.
    pub(super) fn unjoin(&mut self) {
        self.name = self.name & !0xffff_ffff | u64::from((self.name as u32).wrapping_add(2));
        (self.joined, self.is_heard, self.keys_wanted_at) = (0, false, None);
        self.next_ask = (self.next_ask.is_some() || self.was_asked).then_some(Instant::ZERO);
    }

    pub(super) fn note_use(&mut self, rail: usize) {
        self.turn = rail;
        self.used |= u8::from(rail != self.lead) << rail;
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Owner {
    /// It was accepted, and its first packet will say what it is for.
    Unknown,
    Bond(u32),
    /// The engine had no slot for it. It is told so once no rail is being polled.
    Unwelcome,
    /// It has been told, and is closed once that has arrived.
    Refused,
    /// It is to be closed once no rail is being polled.
    Doomed,
    /// It was doomed, and then its rail closed it.
    #[default]
    Gone,
}

/// One slot of one rail.
#[derive(Default)]
pub(super) struct Leg {
    pub(super) owner: Owner,
    pub(super) address: Option<Address>,
}

/// Something to do for a bond on one rail, which cannot be done during that rail's poll.
#[derive(Clone, Copy)]
pub(super) struct Errand {
    pub(super) bond: u64,
    pub(super) rail: usize,
    /// Where to open the leg first.
    pub(super) open: Option<Address>,
    pub(super) send: Option<Message>,
}

pub(super) struct Bonds {
    pub(super) all: Table<Bond>,
    /// By rail.
    pub(super) legs: Table<Slab<Leg>>,
    pub(super) doomed: Table<(usize, PeerSlot)>,
    pub(super) errands: Table<Errand>,
    secret: u64,
}

impl Bonds {
    pub(super) fn new(
        source: &'static dyn MemorySource,
        rails: usize,
        config: &RailsConfig,
    ) -> Result<Self, Error> {
        let slots = config.slots_per_rail();
        let mut legs = Table::new(source, rails)?;
        for _ in 0..rails {
            let _ = legs.push(Slab::new(source, slots)?);
        }
        Ok(Self {
            all: Table::new(source, config.max_peers as usize)?,
            legs,
            doomed: Table::new(source, rails * slots as usize)?,
            errands: Table::new(source, MAX_ERRANDS.min(2 * rails * slots as usize))?,
            secret: config.seed,
        })
    }

    #[inline]
    pub(super) fn get(&self, slot: u32) -> Option<&Bond> {
        self.all.get(slot as usize).filter(|bond| bond.id != 0)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, slot: u32) -> Option<&mut Bond> {
        self.all.get_mut(slot as usize).filter(|bond| bond.id != 0)
    }

    /// The slot of the bond with this id.
    pub(super) fn find(&self, id: u64) -> Option<u32> {
        Some((id >> 32) as u32).filter(|&slot| self.get(slot).is_some_and(|bond| bond.id == id))
    }

    /// The slot of the bond that the peer knows by this name.
    pub(super) fn named(&self, name: u64) -> Option<u32> {
        let slot = (name >> 32) as u32;
        self.get(slot).filter(|bond| bond.name == name).map(|_| slot)
    }

    /// A bond's lead, and its slot there.
    #[inline]
    pub(super) fn lead_of(&self, slot: u32) -> Option<(usize, PeerSlot)> {
        self.get(slot).and_then(|bond| Some((bond.lead, bond.legs[bond.lead]?)))
    }

    #[inline]
    pub(super) fn owner(&self, rail: usize, leg: PeerSlot) -> Owner {
        let legs = &self.legs[rail];
        legs.handle(leg.0).map_or(Owner::Gone, |_| legs[leg.0].owner)
    }

    pub(super) fn add_leg(&mut self, rail: usize, address: Address) -> Option<PeerSlot> {
        let leg = Leg { owner: Owner::Unknown, address: Some(address) };
        self.legs[rail].insert(leg).ok().map(|handle| PeerSlot(handle.index()))
    }

    /// Opens a bond in a slot that is within the table's capacity.
    pub(super) fn begin(&mut self, slot: u32, lead: usize, leg: PeerSlot) -> Option<&mut Bond> {
        self.secret = mix(self.secret, 1);
        let id = u64::from(slot) << 32 | self.secret >> 32 | 1;
        *self.all.reach(slot as usize)? = Bond { id, name: id, lead, ..Bond::default() };
        self.attach(slot, lead, leg);
        self.get_mut(slot)
    }

    pub(super) fn attach(&mut self, slot: u32, rail: usize, leg: PeerSlot) {
        self.legs[rail][leg.0].owner = Owner::Bond(slot);
        if let Some(former) = self.all[slot as usize].legs[rail].replace(leg) {
            self.doom(rail, former);
        }
    }

    pub(super) fn doom(&mut self, rail: usize, leg: PeerSlot) {
        self.dismiss(rail, leg, Owner::Doomed);
    }

    pub(super) fn dismiss(&mut self, rail: usize, leg: PeerSlot, fate: Owner) {
        self.legs[rail][leg.0].owner = fate;
        // There is a place for every leg.
        let _ = self.doomed.push((rail, leg));
    }

    /// Closes a bond, and dooms its legs.
    pub(super) fn end(&mut self, slot: u32) {
        let Some(bond) = self.get_mut(slot).map(core::mem::take) else { return };
        for (rail, leg) in bond.legs.into_iter().enumerate() {
            leg.inspect(|&leg| self.doom(rail, leg));
        }
    }

    /// Returns whether there was room for it.
    pub(super) fn add_errand(
        &mut self,
        slot: u32,
        rail: usize,
        open: Option<Address>,
        send: Option<Message>,
    ) -> bool {
        let bond = self.all[slot as usize].id;
        self.errands.push(Errand { bond, rail, open, send }).is_ok()
    }

    pub(super) fn send_on_lead(&mut self, slot: u32, message: Message) {
        self.add_errand(slot, self.all[slot as usize].lead, None, Some(message));
    }
}
