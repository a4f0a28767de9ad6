//! A sink that holds a device to the rules of its trait.

use std::collections::BTreeSet;

use cambric_hal::{Error, Incident, Path, PeerSlot, Sink, Token, Verdict, View, ViewMut};

/// Reads every byte that a device reports, and panics if it names a slot that is closed.
#[derive(Default)]
pub struct Auditor {
    pub open: BTreeSet<PeerSlot>,
    /// Whole packets, and the pieces of lent ones, with their senders.
    pub heard: Vec<(PeerSlot, Vec<u8>)>,
    pub tokens_back: usize,
}

impl Auditor {
    pub const SLOTS: u32 = 4;

    /// Opens the lowest slot that is closed.
    pub fn open_slot(&mut self) -> Option<PeerSlot> {
        (0..Self::SLOTS).map(PeerSlot).find(|&slot| self.open.insert(slot))
    }

    fn hear(&mut self, from: PeerSlot, bytes: Vec<u8>) {
        assert!(self.open.contains(&from), "bytes came from {from:?}, which is closed");
        self.heard.push((from, bytes));
    }
}

impl Sink for Auditor {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        self.open_slot()
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        self.hear(from, bytes);
        Verdict::Taken
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        panic!("a device with connections reported a packet without a slot")
    }

    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        _: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        assert!(len > 0 && header.len() <= cambric_hal::Route::MAX_BULK_HEADER);
        let mut room = vec![0; len.min(700)];
        let filled = fill(room.as_mut_slice().into());
        self.hear(from, room[..filled].to_vec());
    }

    fn immediate(&mut self, _: PeerSlot, _: u32, _: usize) -> Verdict {
        panic!("a device without transfers reported an immediate")
    }

    fn done(&mut self, _: Token, _: Result<(), Error>) {
        self.tokens_back += 1;
    }

    fn down(&mut self, peer: PeerSlot, _: Error) {
        assert!(self.open.remove(&peer), "{peer:?} went down, but was closed");
    }

    fn count(&mut self, _: Incident) {}
}
