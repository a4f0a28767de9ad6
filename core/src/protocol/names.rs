//! The names by which packets find operations.

use super::Engine;
use crate::events::OpFlags;
use crate::storage::mix;

/// Set in the names that we choose. A receive is named after its message, with this bit clear.
pub(super) const OWN_NAME: u32 = 1 << 31;

impl Engine {
    #[inline]
    fn name_hash(&self, session: u32, name: u32) -> u64 {
        mix(self.hash_seed, u64::from(session) << 32 | u64::from(name))
    }

    /// The name that [`name_anew`](Self::name_anew) will give next.
    #[inline]
    pub(super) fn next_name(&self, session: u32) -> u32 {
        self.sessions[session].next_name | OWN_NAME
    }

    #[inline]
    pub(super) fn name_anew(&mut self, op: u32, session: u32) {
        self.name(op, self.next_name(session));
        let next = &mut self.sessions[session].next_name;
        *next = next.wrapping_add(1);
    }

    #[inline]
    pub(super) fn name(&mut self, op: u32, name: u32) {
        let record = &mut self.ops[op];
        record.exchange.name = name;
        record.flags.insert(OpFlags::NAMED);
        let session = record.exchange.session;
        self.names.insert(self.name_hash(session, name), op);
    }

    /// The operation that a packet names. Names are not reused, so a late packet finds none.
    #[inline]
    pub(super) fn named(&self, session: u32, name: u32) -> Option<u32> {
        self.names.candidates(self.name_hash(session, name)).find(|&op| {
            let exchange = &self.ops[op].exchange;
            exchange.session == session && exchange.name == name
        })
    }
}
