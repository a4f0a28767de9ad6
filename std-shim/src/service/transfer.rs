//! Paged reads and writes between a lease and a peer's pages.
#![allow(unsafe_code)]

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use cambric_core::{Buffer, Endpoint, Error, Level, Operation, Options, Peer, Refused, Scatter};

use super::flight::Flight;
use super::remote_pages::Run;
use super::{Lease, Node, RemotePages};
use crate::Domain;

/// How many reads or writes go out with one doorbell.
const BATCH: usize = 128;
/// How many reads or writes of one transfer are posted at a time. So transfers share the limit on
/// sends.
const IN_FLIGHT: usize = 1024;

/// The options of a paged read or write. Without any, it moves whole pages and has no deadline.
///
/// ```
/// # use std::time::Duration;
/// // Layer 3 of each page here goes to the start of each page there.
/// let layer = cambric::Transfer::new().part(3 * 4096, 0, 4096).timeout(Duration::from_secs(1));
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Transfer {
    part: Option<Part>,
    timeout: Option<Duration>,
    immediate: Option<u32>,
    notification: Option<(u64, Buffer)>,
    level: Level,
}

#[derive(Clone, Copy, Debug)]
struct Part {
    local_offset: usize,
    remote_offset: u64,
    len: usize,
}

/// The pages that a transfer has yet to post.
struct Pairs<'a> {
    peer: Peer,
    part: Part,
    /// Whether pages that follow one another at both ends go as one.
    merges: bool,
    local: &'a [u32],
    local_page_len: usize,
    remote: &'a [Run],
    remote_page_len: u64,
    /// How many of the first run's have gone.
    taken: u32,
}

impl Transfer {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves only `len` bytes of each page, from these offsets in it. The two ends' pages may then
    /// differ in length.
    pub fn part(self, local_offset: usize, remote_offset: u64, len: usize) -> Self {
        Self { part: Some(Part { local_offset, remote_offset, len }), ..self }
    }

    /// Ends the transfer as [`TimedOut`](Error::TimedOut) if it has not finished this long after
    /// its start.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Has each page of a write carry an immediate, which the peer must
    /// [expect](Node::expect_immediates).
    pub fn immediate(self, immediate: u32) -> Self {
        Self { immediate: Some(immediate), ..self }
    }

    /// Sends the peer a message once every page has arrived, and only then.
    pub fn notify(self, tag: u64, message: impl Into<Buffer>) -> Self {
        Self { notification: Some((tag, message.into())), ..self }
    }

    /// How far the notification must get before the transfer ends.
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    fn pairs<'a>(
        &self,
        peer: Peer,
        lease: &'a Lease,
        remote: &'a RemotePages,
    ) -> Result<Pairs<'a>, Error> {
        let part = self.checked_part(lease, remote)?;
        let (local_page_len, remote_page_len) = (lease.page_len(), remote.page_len());
        let is_whole = part.len == local_page_len && part.len as u64 == remote_page_len;
        let (merges, local, remote) =
            (is_whole && self.immediate.is_none(), lease.places(), remote.runs());
        Ok(Pairs { peer, part, merges, local, local_page_len, remote, remote_page_len, taken: 0 })
    }

    async fn send_notification(self, flight: &Flight<'_>, peer: Peer) -> Result<(), Error> {
        let sent =
            flight.fly(1, self.notification.into_iter(), |domain, own, &tag, bytes, options| {
                domain.send(own, peer, tag, bytes, options.level(self.level))
            });
        sent.await
    }

    fn checked_part(&self, lease: &Lease, remote: &RemotePages) -> Result<Part, Error> {
        if lease.len() != remote.len() {
            return Err(Error::Invalid("the two lists of pages differ in length"));
        }
        let Some(part) = self.part else {
            let whole = Part { local_offset: 0, remote_offset: 0, len: lease.page_len() };
            let differ =
                Error::Invalid("the two ends' pages differ in length: name a part of them");
            return if whole.len as u64 == remote.page_len() { Ok(whole) } else { Err(differ) };
        };
        let fits =
            |offset: u64, page| offset.checked_add(part.len as u64).is_some_and(|it| it <= page);
        if !fits(part.local_offset as u64, lease.page_len() as u64)
            || !fits(part.remote_offset, remote.page_len())
        {
            return Err(Error::Invalid("the part lies outside a page"));
        }
        Ok(part)
    }
}

impl<'a> Pairs<'a> {
    /// A page that no address can reach is left at the end of the space, to be refused.
    fn next_batch(&mut self, most: usize) -> Vec<Scatter<'a>> {
        let mut batch = Vec::with_capacity(most.min(self.local.len()));
        while batch.len() < most
            && let [run, later @ ..] = self.remote
        {
            let pages = &self.local[..(run.count - self.taken) as usize];
            let follows = |page: &u32, next: &u32| self.merges && page + 1 == *next;
            let Some(merged @ &[first, ..]) = pages.chunk_by(follows).next() else {
                (self.remote, self.taken) = (later, 0);
                continue;
            };
            let start = first as usize * self.local_page_len + self.part.local_offset;
            let page = u64::from(run.first) + u64::from(self.taken);
            let offset =
                page.saturating_mul(self.remote_page_len).saturating_add(self.part.remote_offset);
            let bytes = start..start + merged.len() * self.part.len;
            batch.push(Scatter::new(bytes, self.peer, (&run.region, offset)));
            self.local = &self.local[merged.len()..];
            self.taken += merged.len() as u32;
        }
        batch
    }
}

impl Node {
    /// Writes each page of a lease to the peer's page at the same place in its list. It ends once
    /// all are there. Any number of writes may share a lease.
    ///
    /// After an error, or if it is dropped, some pages may have been written. The lease stays
    /// shared for as long as anything may read it.
    pub async fn write_lease(
        &self,
        to: Peer,
        source: impl Into<Arc<Lease>>,
        target: &RemotePages,
        transfer: Transfer,
    ) -> Result<(), Error> {
        let (source, flight) = (source.into(), Flight::new(self.hub(), transfer.timeout)?);
        // SAFETY: a scatter only reads.
        let written = unsafe {
            self.move_pages(
                &flight,
                to,
                &source,
                target,
                &transfer,
                |domain, own, batch, arena, options| {
                    let options = transfer.immediate.map_or(options, |it| options.data(it.into()));
                    domain.scatter(own, batch, arena, options)
                },
            )
        };
        written.await?;
        transfer.send_notification(&flight, to).await
    }

    /// Fills each page of a lease from the peer's page at the same place in its list.
    ///
    /// After an error, or if it is dropped, the pages go back to their arena once nothing can write
    /// to them any more.
    pub async fn read_lease(
        &self,
        from: Peer,
        target: Lease,
        source: &RemotePages,
        transfer: Transfer,
    ) -> Result<Lease, Error> {
        if transfer.immediate.is_some() {
            return Err(Error::Invalid("a read carries no immediate"));
        }
        let (target, flight) = (Arc::new(target), Flight::new(self.hub(), transfer.timeout)?);
        // SAFETY: nobody else has the lease.
        let read = unsafe {
            self.move_pages(
                &flight,
                from,
                &target,
                source,
                &transfer,
                |domain, own, batch, arena, options| domain.gather(own, batch, arena, options),
            )
        };
        read.await?;
        transfer.send_notification(&flight, from).await?;
        Ok(Arc::into_inner(target).expect("every read has handed its buffer back"))
    }

    /// Posts a lease's pages in batches, each with the whole arena as its buffer.
    ///
    /// # Safety
    /// `post` touches only the bytes of the batch, and writes them only if nobody else has the lease.
    async unsafe fn move_pages(
        &self,
        flight: &Flight<'_>,
        peer: Peer,
        lease: &Arc<Lease>,
        remote: &RemotePages,
        transfer: &Transfer,
        post: impl Fn(
            &mut Domain,
            Endpoint,
            &[Scatter<'_>],
            Buffer,
            Options,
        ) -> Result<Operation, Refused>,
    ) -> Result<(), Error> {
        let mut pairs = transfer.pairs(peer, lease, remote)?;
        // A batch takes one of the limit on sends for itself, and one for each part.
        let sends = self.try_with_domain(|domain, _| Ok(domain.limits().sends as usize))?;
        let batch_len = (sends / 4).clamp(1, BATCH);
        let batches = iter::from_fn(|| {
            let batch = pairs.next_batch(batch_len);
            // SAFETY: these parts lie in the lease's pages, and the caller vouches for their use.
            (!batch.is_empty()).then(|| (batch, unsafe { lease.whole_arena() }))
        });
        let post = |domain: &mut _, own, batch: &Vec<_>, arena, options| {
            post(domain, own, batch, arena, options)
        };
        flight.fly(IN_FLIGHT / BATCH, batches, post).await
    }
}
