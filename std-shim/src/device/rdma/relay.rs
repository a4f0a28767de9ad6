//! Passes the link's news to the engine, and keeps the connections in step with it.

use cambric_hal::{Error, Incident, Path, PeerSlot, Sink, Token, Verdict, View, ViewMut};
use cambric_hal_verbs::infiniband::Connections;

use super::setup;

pub(super) struct Relay<'a, S> {
    pub(super) connections: &'a mut Connections,
    pub(super) engine: &'a mut S,
}

impl<S: Sink> Relay<'_, S> {
    #[cold]
    fn take_setup(&mut self, from: PeerSlot, packet: View<'_>) {
        match setup::parse(packet) {
            Some(setup) => self.connections.receive_setup(from, setup),
            None => self.engine.count(Incident::Dropped),
        }
    }
}

impl<S: Sink> Sink for Relay<'_, S> {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        self.engine.accept(path).inspect(|&peer| self.connections.open(peer, path))
    }

    #[inline]
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        if setup::is_setup(packet) {
            self.take_setup(from, packet);
            return Verdict::Taken;
        }
        self.engine.packet(from, packet)
    }

    #[inline]
    fn packets<'a>(
        &mut self,
        from: PeerSlot,
        mut packets: impl Iterator<Item = View<'a>>,
    ) -> Verdict {
        loop {
            let mut found = None;
            let until_setup = packets.by_ref().take_while(|&packet| {
                found = Some(packet).filter(|&packet| setup::is_setup(packet));
                found.is_none()
            });
            let verdict = self.engine.packets(from, until_setup);
            let Some(packet) = found else { return verdict };
            self.take_setup(from, packet);
        }
    }

    #[inline]
    fn packet_in_parts(&mut self, from: PeerSlot, parts: &[View<'_>]) -> bool {
        parts.first().is_some_and(|&first| !setup::may_be_setup(first))
            && self.engine.packet_in_parts(from, parts)
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        self.engine.unidentified(packet)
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
        self.engine.place(from, header, offset, len, fill);
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        self.engine.immediate(from, data, len)
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        self.engine.done(token, result);
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.connections.close_after_reporting(peer, cause, self.engine);
        self.engine.down(peer, cause);
    }

    fn count(&mut self, incident: Incident) {
        self.engine.count(incident);
    }
}
