//! Deals bulk data and transfers out to a peer's rails, in turn.
#![allow(unsafe_code)]

use core::time::Duration;

use cambric_hal::{
    AccessFault, Device, Error, Full, Lent, PeerSlot, Rdma, Registration, Token, Transfer, View,
    WithRdma,
};

use super::Rails;
use super::dial::RETRY;
use super::wire::{Keys, Message};

/// How long a long transfer waits for the other rails' keys. A target that is not polling never
/// tells them, and the first rail then carries it all.
const PATIENCE: Duration = Duration::from_millis(1);
const NO_ROOM: Error = Error::Busy("room on the rails");

impl<D: Device> Rails<D> {
    /// # Safety
    /// As for [`Device::lend`].
    pub(super) unsafe fn lend_in_turn(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        self.mend(peer.0);
        let bond = self.state.bonds.get_mut(peer.0).ok_or(Full)?;
        let len = header.len() + payload.len();
        for (rail, leg) in bond.in_turn(u8::MAX) {
            let key = local_key.and_then(|key| self.state.keyring.local_key(key, rail));
            let route = self.rails[rail].route(leg);
            // A rail that fails can fail only what it holds, so what it would copy keeps to the lead.
            let is_held = len > route.max_packet || key.is_some() && len > route.max_packet / 2;
            if rail != bond.lead && !(is_held && len <= route.max_bulk) {
                continue;
            }
            // SAFETY: the caller makes the same promise.
            if let Ok(lent) = unsafe { self.rails[rail].lend(leg, header, payload, key, token) } {
                bond.note_use(rail);
                bond.copied |= u8::from(lent == Lent::Copied && rail != bond.lead) << rail;
                return Ok(lent);
            }
        }
        Err(Full)
    }

    /// # Safety
    /// As for [`Device::transfer`].
    pub(super) unsafe fn transfer_in_turn(
        &mut self,
        peer: PeerSlot,
        whole: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        self.mend(peer.0);
        let keys = self.keys_for(peer.0, &whole)?;
        let bond = self.state.bonds.get_mut(peer.0).ok_or(NO_ROOM)?;
        let key = Registration::key_for_transfers(whole.remote_key);
        let mut refusal = None;
        for (rail, leg) in bond.in_turn(keys.rails) {
            let fits = whole.len <= self.rails[rail].route(leg).max_transfer;
            let local_key = self.state.keyring.local_key(whole.local_key, rail).filter(|_| fits);
            let Some(local_key) = local_key else { continue };
            let mut transfer = whole;
            (transfer.local_key, transfer.remote_key) = (local_key, keys.each[rail].key);
            transfer.remote_address = whole.remote_address.wrapping_add(keys.each[rail].shift);
            // SAFETY: the caller makes the same promise.
            match unsafe { self.rails[rail].rdma().transfer(leg, transfer, token) } {
                Ok(()) => {
                    bond.note_use(rail);
                    // Not sooner, or asking again could take the room that this waits for.
                    if !keys.cover(whole.remote_address) {
                        self.state.keyring.forget(bond.id, key);
                    }
                    return Ok(());
                }
                Err(error) if !matches!(refusal, Some(Error::Busy(_))) => refusal = Some(error),
                Err(_) => {}
            }
        }
        Err(refusal.unwrap_or(AccessFault::Key.into()))
    }

    /// The keys that are known for a transfer. It is `Busy` while more are worth waiting for.
    fn keys_for(&mut self, slot: u32, transfer: &Transfer) -> Result<Keys, Error> {
        let (state, key) = (&mut self.state, Registration::key_for_transfers(transfer.remote_key));
        let bond = state.bonds.get_mut(slot).ok_or(NO_ROOM)?;
        let mut first = Keys { rails: 1, ..Keys::default() };
        first.each[0].key = key;
        let has_first = bond.in_turn(1).next().is_some();
        if let Some(keys) = state.keyring.recall(bond.id, key) {
            // The key may have gone to another registration since the peer answered.
            if keys.cover(transfer.remote_address) {
                return Ok(keys);
            } else if has_first {
                return Ok(first);
            }
            state.keyring.forget(bond.id, key);
            return Err(Transfer::DECLINED);
        }
        if bond.lead == 0 && bond.joined == 0 {
            return Ok(first);
        }
        let asked = bond.keys_wanted_at.filter(|&at| state.now < at + RETRY);
        let patience = *bond.keys_wanted_at.insert(asked.unwrap_or(state.now)) + PATIENCE;
        let is_patient = transfer.len >= self.stripe && state.now < patience;
        if is_patient {
            state.wake_at = patience;
        }
        if asked.is_none() {
            self.send_now(slot, Message::KeysWanted { key });
        }
        if has_first && !is_patient {
            Ok(first)
        } else {
            Err(Error::Busy("keys to the peer's rails"))
        }
    }
}
