//! The near end of the checks: operations on the far end, and the wait for them.

use std::collections::HashMap;

use cambric::{
    Atomic, Buffer, Completion, Domain, Endpoint, Error, Match, Options, Peer, RemoteRegion, Stats,
};

use super::far::{END_TAG, PATIENCE, REQUEST, WELCOME_TAG};
use crate::bench::{PLAN_TAG, Station};

/// The context of an operation that is under way.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Ticket(u64);

pub(super) struct Session<'a> {
    station: &'a mut Station,
    peer: Peer,
    pub(super) region: RemoteRegion,
    last_ticket: u64,
    /// What ended while something else was waited for.
    early: HashMap<u64, Completion>,
}

impl<'a> Session<'a> {
    /// Also returns the far host's report of itself.
    pub(super) fn start(station: &'a mut Station, peer: Peer) -> Result<(Self, String), Error> {
        let region = RemoteRegion::from_key(0, 0);
        let mut session = Self { station, peer, region, last_ticket: 0, early: HashMap::new() };
        let welcome = session.exchange(PLAN_TAG, REQUEST, WELCOME_TAG)?;
        let parts = welcome.bytes().split_at_checked(RemoteRegion::LEN);
        let (descriptor, report) = parts.ok_or(Error::Invalid("its answer is too short"))?;
        session.region = RemoteRegion::from_bytes(descriptor)?;
        Ok((session, String::from_utf8_lossy(report).into()))
    }

    pub(super) fn end(mut self) -> Result<(), Error> {
        self.exchange(END_TAG, &[], END_TAG).map(drop)
    }

    /// Sends a short message, and waits for its answer.
    pub(super) fn exchange(
        &mut self,
        tag: u64,
        bytes: &[u8],
        answer: u64,
    ) -> Result<Completion, Error> {
        let receive = self.receive(Some(answer), 1 << 16)?;
        let send = self.send(Some(tag), bytes.to_vec(), Options::new())?;
        self.finish(send).and_then(|_| self.finish(receive))
    }

    /// Starts any operation. `post` is given `options` with the ticket's context.
    pub(super) fn start_with<T, E: Into<Error>>(
        &mut self,
        options: Options,
        post: impl FnOnce(&mut Domain, Endpoint, Peer, Options) -> Result<T, E>,
    ) -> Result<(Ticket, T), Error> {
        self.last_ticket += 1;
        let Station { domain, own, .. } = self.station;
        let posted = post(domain, own.endpoint, self.peer, options.context(self.last_ticket));
        Ok((Ticket(self.last_ticket), posted.map_err(Into::into)?))
    }

    pub(super) fn parts(&mut self) -> (&mut Domain, Endpoint, Peer) {
        (&mut self.station.domain, self.station.own.endpoint, self.peer)
    }

    pub(super) fn send(
        &mut self,
        tag: Option<u64>,
        bytes: impl Into<Buffer>,
        options: Options,
    ) -> Result<Ticket, Error> {
        Ok(self
            .start_with(options, |domain, own, to, options| {
                domain.send(own, to, tag, bytes, options)
            })?
            .0)
    }

    pub(super) fn receive(&mut self, tag: Option<u64>, len: usize) -> Result<Ticket, Error> {
        let wanted = tag.map_or(Match::untagged(), Match::tag).from(self.peer);
        let posted = self.start_with(Options::new(), |domain, own, _, options| {
            domain.receive(own, wanted, vec![0; len], options)
        });
        Ok(posted?.0)
    }

    pub(super) fn write(&mut self, bytes: Vec<u8>, options: Options) -> Result<Ticket, Error> {
        let region = self.region;
        let posted = self.start_with(options, |domain, own, to, options| {
            domain.write(own, to, (&region, 0), bytes, options)
        });
        Ok(posted?.0)
    }

    pub(super) fn read(
        &mut self,
        region: RemoteRegion,
        len: usize,
        options: Options,
    ) -> Result<Ticket, Error> {
        let posted = self.start_with(options, |domain, own, to, options| {
            domain.read(own, to, (&region, 0), vec![0; len], options)
        });
        Ok(posted?.0)
    }

    /// Returns what was in the region's first word.
    pub(super) fn atomic(&mut self, atomic: Atomic<'_>) -> Result<Option<u64>, Error> {
        let region = self.region;
        let (ticket, _) = self.start_with(Options::new(), |domain, own, to, options| {
            domain.atomic(own, to, (&region, 0), atomic, Buffer::empty(), options)
        })?;
        Ok(self.finish(ticket)?.data)
    }

    /// Waits for an operation, and fails if that does.
    pub(super) fn finish(&mut self, Ticket(wanted): Ticket) -> Result<Completion, Error> {
        loop {
            if let Some(done) = self.early.remove(&wanted) {
                return done.result.map(|()| done);
            }
            let done =
                self.station.domain.wait_completion(self.station.own.completions, PATIENCE)?;
            self.early.insert(done.context, done);
        }
    }

    /// The name of the route that is in use.
    pub(super) fn route(&mut self) -> &'static str {
        let route = self.station.domain.reach(self.station.own.endpoint, self.peer);
        route.ok().flatten().map_or("none", |route| route.name)
    }

    pub(super) fn stats(&self) -> Stats {
        self.station.domain.stats(self.station.own.endpoint).unwrap_or_default()
    }

    /// The packets so far, in both directions.
    pub(super) fn packets(&self) -> u64 {
        self.stats().packets_sent + self.stats().packets_received
    }
}
