//! Paged reads and writes between a lease and a peer's pages.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;
use std::{iter, ptr};

use cambric_core::{
    AccessFault, Buffer, Endpoint, Error, Level, OperationKind, Options, Peer, Refused,
    RemoteRegion, Scatter,
};
use cambric_hal::{Incarnation, PageFault, PeerFault};

use super::flight::{Batch, Flight, Plan, Posted};
use super::pending::{Intent, Purpose};
use super::requests::process_at;
use super::{Lease, Node, RemotePages};
use crate::{Domain, clock};

/// How many reads or writes go out with one doorbell. The engine lists 15 in a request, and a short
/// list costs as many packets as a full one.
const BATCH: usize = 8 * 15;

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

impl Transfer {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves only `len` bytes of each page, from these offsets in it. The two ends' pages may then
    /// differ in length, so each end has its own stride.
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

    /// How far the notification must get before the transfer ends. The pages always arrive first.
    pub fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Checks all that can be checked here, so that a wrong list moves no page.
    fn checked_part(&self, lease: &Lease, remote: &RemotePages) -> Result<Part, PageFault> {
        let (local_len, remote_len) = (lease.page_len() as u64, remote.page_len());
        let whole = Part { local_offset: 0, remote_offset: 0, len: lease.page_len() };
        let part = self.part.unwrap_or(whole);
        let fits =
            |offset: u64, room| offset.checked_add(part.len as u64).is_some_and(|it| it <= room);
        if lease.len() != remote.len() {
            return Err(PageFault::Counts {
                local: lease.len() as u32,
                remote: remote.len() as u64,
            });
        } else if self.part.is_none() && local_len != remote_len {
            return Err(PageFault::Lengths { remote: remote_len });
        } else if !fits(part.local_offset as u64, local_len) {
            return Err(PageFault::LocalPart { page_len: local_len });
        } else if !fits(part.remote_offset, remote_len) {
            return Err(PageFault::RemotePart { page_len: remote_len });
        }
        let outside = remote
            .places()
            .position(|(region, at)| !fits(at.saturating_add(part.remote_offset), region.size()));
        match outside.map(|page| page as u32) {
            Some(page) => {
                Err(PageFault::Refused { first: page, last: page, fault: AccessFault::Range })
            }
            None => Ok(part),
        }
    }
}

/// The reads or writes that a transfer comes to, each with its number of pages. With `merges`,
/// whole pages that follow one another at both ends go as one.
fn parts<'a>(
    peer: Peer,
    lease: &'a Lease,
    remote: &'a RemotePages,
    part: Part,
    merges: bool,
) -> impl Iterator<Item = (Scatter<'a>, u32)> {
    let here = lease.places().iter().map(move |&it| it as usize * lease.page_len());
    let merges = merges && part.len == lease.page_len();
    let mut pages = here.zip(remote.places()).peekable();
    iter::from_fn(move || {
        let ((start, (region, offset)), mut len, mut count) = (pages.next()?, part.len, 1);
        let follows = |len, &(here, (other, there)): &(usize, (&RemoteRegion, u64))| {
            merges && (here, there) == (start + len, offset + len as u64) && ptr::eq(region, other)
        };
        while pages.next_if(|page| follows(len, page)).is_some() {
            (len, count) = (len + part.len, count + 1);
        }
        let start = start + part.local_offset;
        Some((Scatter::new(start..start + len, peer, (region, offset + part.remote_offset)), count))
    })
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
        let source = source.into();
        let intent =
            Intent::new(OperationKind::Write, to).serving(Purpose::WriteLease(source.len()));
        let immediate = transfer.immediate;
        let scatter = |domain: &mut Domain, own, batch: &[Scatter<'_>], arena, options: Options| {
            domain.scatter(
                own,
                batch,
                arena,
                immediate.map_or(options, |it| options.data(it.into())),
            )
        };
        // SAFETY: a scatter only reads.
        unsafe { self.move_pages(intent, to, &source, target, transfer, scatter) }.await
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
        let intent =
            Intent::new(OperationKind::Read, from).serving(Purpose::ReadLease(target.len()));
        let target = Arc::new(target);
        let gather = |domain: &mut Domain, own, batch: &[Scatter<'_>], arena, options| {
            domain.gather(own, batch, arena, options)
        };
        // SAFETY: nobody else has the lease.
        unsafe { self.move_pages(intent, from, &target, source, transfer, gather) }.await?;
        Ok(Arc::into_inner(target).expect("every read has handed its buffer back"))
    }

    /// Posts a lease's pages in batches, each with the whole arena as its buffer, and then the
    /// notification.
    ///
    /// # Safety
    /// `post` touches only the bytes of the batch, and writes them only if nobody else has the lease.
    async unsafe fn move_pages(
        &self,
        intent: Intent,
        peer: Peer,
        lease: &Arc<Lease>,
        remote: &RemotePages,
        transfer: Transfer,
        post: impl Fn(&mut Domain, Endpoint, &[Scatter<'_>], Buffer, Options) -> Posted,
    ) -> Result<(), Error> {
        let deadline = transfer.timeout.map(|timeout| clock::precise() + timeout);
        let part = transfer.checked_part(lease, remote)?;
        // A batch takes one of the limit on sends for itself, and one for each part.
        let batch_len =
            (self.hub().lock()?.driver.domain.limits().sends as usize / 4).clamp(1, BATCH);
        let mut parts = parts(peer, lease, remote, part, transfer.immediate.is_none());
        let mut next_page = 0;
        let batches = iter::from_fn(|| {
            let (first, mut batch) = (next_page, Vec::with_capacity(batch_len.min(lease.len())));
            for (part, pages) in parts.by_ref().take(batch_len) {
                batch.push(part);
                next_page += pages;
            }
            // SAFETY: these parts lie in the lease's pages, and the caller vouches for their use.
            let buffer = (!batch.is_empty()).then(|| unsafe { lease.whole_arena() })?;
            Some(Batch { parts: batch, buffer, pages: first..next_page })
        });
        let plan =
            Plan { intent, pages: lease.len() as u32, bytes_per_page: part.len as u64, deadline };
        Flight::new(self.hub(), plan)?.fly(batches, post).await?;

        let Some((tag, message)) = transfer.notification else { return Ok(()) };
        let options = Options::new().level(transfer.level);
        let options = deadline.map_or(options, |it| options.deadline(it));
        let intent = Intent { kind: OperationKind::Send, ..intent.tagged(tag) };
        let owner = remote.places().next().and_then(|(region, _)| region.incarnation());
        let sent = self.run(intent, message, |domain, own, buffer| {
            let is_late = deadline.is_some_and(|it| clock::precise() >= it);
            match if is_late { Err(Error::TimedOut) } else { holder(domain, peer, owner) } {
                Ok(holder) => domain.send(own, holder, tag, buffer, options),
                Err(error) => Err(Refused { error, buffer }),
            }
        });
        Ok(sent.await.map(drop)?)
    }
}

/// The process that has the pages. A name for it might lead to its successor by now.
fn holder(domain: &Domain, peer: Peer, owner: Option<Incarnation>) -> Result<Peer, Error> {
    match owner.zip(process_at(domain, peer)) {
        Some((owner, present)) if owner != present => Err(PeerFault::Restarted.into()),
        _ => domain.process_of(peer),
    }
}
