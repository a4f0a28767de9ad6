//! A sink that writes down what it is told.

use cambric_hal::{Error, Incident, Path, PeerSlot, Sink, Token, Verdict, View, ViewMut};

#[derive(Debug, Default)]
pub(in super::super) struct Recorder {
    pub(in super::super) packets: Vec<(u32, Vec<u8>)>,
    /// Each bulk packet's header and payload.
    pub(in super::super) bulk: Vec<(Vec<u8>, Vec<u8>)>,
    pub(in super::super) accepted: Vec<Path>,
    pub(in super::super) done: Vec<(Token, Result<(), Error>)>,
    pub(in super::super) down: Vec<(u32, Error)>,
    pub(in super::super) strangers: usize,
    pub(in super::super) is_full: bool,
    /// The most room that it offers for a piece.
    pub(in super::super) most_room: Option<usize>,
}

impl Recorder {
    /// The slot of the first peer that is accepted.
    pub(in super::super) const FIRST_SLOT: u32 = 100;
}

impl Sink for Recorder {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        (!self.is_full).then(|| {
            self.accepted.push(*path);
            PeerSlot(Self::FIRST_SLOT + self.accepted.len() as u32 - 1)
        })
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        self.packets.push((from.0, bytes));
        Verdict::Taken
    }

    fn place(
        &mut self,
        _: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        let mut room = vec![0; len.min(self.most_room.unwrap_or(len))];
        let count = fill(room.as_mut_slice().into());
        if offset == 0 && count > 0 {
            self.bulk.push((header.into(), Vec::new()));
        }
        if let Some((known_header, payload)) = self.bulk.last_mut().filter(|_| count > 0) {
            assert_eq!((&known_header[..], payload.len()), (header, offset));
            payload.extend(&room[..count]);
        }
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        self.done.push((token, result));
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.down.push((peer.0, cause));
    }

    fn count(&mut self, incident: Incident) {
        assert_eq!(incident, Incident::Stranger);
        self.strangers += 1;
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        panic!("TCP knows every sender")
    }

    fn immediate(&mut self, _: PeerSlot, _: u32, _: usize) -> Verdict {
        panic!("TCP has no remote writes")
    }
}
