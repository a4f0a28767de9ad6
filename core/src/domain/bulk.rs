//! Many writes or reads as one operation, and counting writes at their target.

use cambric_hal::{Device, Error};

use super::{Domain, or_refuse};
use crate::features::NEED_BULK;
use crate::handles::{Endpoint, Operation, Peer};
use crate::matching::Match;
use crate::memory::{Buffer, Refused, RemoteRegion};
use crate::operation::{Contributors, Detail, OperationKind, Options};
use crate::protocol::{EarlyImmediates, PageMap, Scatter};

impl<D: Device> Domain<D> {
    /// Writes pages of a buffer to pages of a peer's region, counted from `target`'s offset. It is
    /// a [`scatter`](Self::scatter) with a part for each page or, without immediate data, for each
    /// run of pages that follow one another.
    pub fn write_pages(
        &mut self,
        endpoint: Endpoint,
        peer: Peer,
        target: (&RemoteRegion, u64),
        pages: PageMap<'_>,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = buffer.into();
        or_refuse!(pages.check(), buffer);
        let parts = pages.parts(peer, target, options.immediate().is_none());
        self.post_batch(endpoint, OperationKind::Write, parts, buffer, options)
    }

    /// Writes ranges of one buffer to many places, in any order and with one doorbell. With
    /// [`Options::data`], every part carries the immediate.
    ///
    /// The one completion comes when all parts have ended, with the first error and its peer. If a
    /// part is plainly out of range, or its peer is known to be down, the whole post is refused.
    /// It needs one of the limit on sends, and one more for each part.
    pub fn scatter(
        &mut self,
        endpoint: Endpoint,
        parts: &[Scatter<'_>],
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        self.post_batch(
            endpoint,
            OperationKind::Write,
            parts.iter().cloned(),
            buffer.into(),
            options,
        )
    }

    /// As [`scatter`](Self::scatter), the other way: it reads from many places into ranges of one
    /// buffer, and leaves the rest of that alone.
    pub fn gather(
        &mut self,
        endpoint: Endpoint,
        parts: &[Scatter<'_>],
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        self.post_batch(
            endpoint,
            OperationKind::Read,
            parts.iter().cloned(),
            buffer.into(),
            options,
        )
    }

    fn post_batch<'a>(
        &mut self,
        endpoint: Endpoint,
        kind: OperationKind,
        parts: impl Iterator<Item = Scatter<'a>> + Clone,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let (engine, device, endpoint) = or_refuse!(self.posting(endpoint), buffer);
        engine.post_batch(device, endpoint, kind, parts, buffer, &options)
    }

    /// Completes, as a [`Tally`](crate::OperationKind::Tally) with the bytes written, once `count` writes
    /// with the immediate `data` have landed here, in any order and however early.
    ///
    /// With `from`, only that peer's count, and the tally fails if the peer does. Without, it
    /// fails if one that it has counted dies, so that no successor makes up the number. It may have a
    /// deadline, and can be cancelled; what it had counted is then forgotten. The endpoint must be
    /// set to [`tally_immediates`](crate::EndpointOptions::tally_immediates) before the first
    /// arrives. One sender's early ones are held as one unexpected message if they are as long as
    /// its first, or come in a row with one length.
    pub fn expect_immediates(
        &mut self,
        endpoint: Endpoint,
        data: u32,
        count: u32,
        from: impl Into<Option<Peer>>,
        options: Options,
    ) -> Result<Operation, Error> {
        let index = self.engine.posting(endpoint)?;
        NEED_BULK?;
        if !self.engine.endpoints[index].options.tally_immediates {
            return Err(Error::Invalid("the endpoint's option to tally immediates is off"));
        }
        let tally = Detail::Tally { lacking: count, contributors: Contributors::Nobody };
        let wanted = Match::immediate(data, from.into());
        Ok(self.engine.post_watcher(index, wanted, tally, Buffer::empty(), options)?)
    }

    /// The immediates that no tally has taken. One writer's may be listed in several runs.
    pub fn early_immediates(
        &self,
        endpoint: Endpoint,
    ) -> Result<impl Iterator<Item = EarlyImmediates> + '_, Error> {
        self.device(endpoint).map(|_| self.engine.early_immediates(endpoint.id()))
    }

    /// Drops the immediates with this `data` that no tally has taken, as when their request has
    /// been given up. It returns how many there were.
    pub fn forget_immediates(&mut self, endpoint: Endpoint, data: u32) -> Result<u64, Error> {
        let index = self.engine.posting(endpoint)?;
        Ok(self.engine.forget_immediates(index, data))
    }
}
