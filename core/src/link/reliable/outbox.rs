//! The stream to one peer, from its first unacknowledged byte to its last queued one.

use core::iter;

use cambric_hal::{Error, Full, Sink, Token, View, ViewMut};

use super::ReliableConfig;
use super::buffers::Buffers;
use super::loan::Loan;
use super::sequence::Seq;
use super::wire::Prefix;
use crate::storage::{Link, Linked, List, Supply};

/// The parts of one datagram.
pub(super) type Parts<'a> = heapless::Vec<View<'a>, 20>;

/// A stretch of the stream: the bytes in one buffer, then perhaps a loan.
#[derive(Default)]
struct Piece {
    link: Link,
    start: Seq,
    copied: u32,
    loan: Option<Loan>,
    /// Why the loan ended, if not by being acknowledged.
    failure: Option<Error>,
}

impl Piece {
    #[inline]
    fn end(&self) -> Seq {
        self.start + self.copied + self.loan.as_ref().map_or(0, Loan::len)
    }
}

impl Linked for Piece {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// The buffers of every outbox.
pub(super) struct SendPool {
    buffers: Buffers<Piece>,
    /// How many may still be taken by outboxes that already have one.
    spare: u32,
    /// Pieces whose loans have ended and are yet to be reported.
    returned: List,
}

impl SendPool {
    const fn shape(config: &ReliableConfig) -> (u32, usize) {
        let count = config.max_peers.saturating_add(config.send_buffers);
        (count, config.max_packet as usize + Prefix::LEN)
    }

    pub(super) const fn footprint(config: &ReliableConfig) -> usize {
        let (count, size) = Self::shape(config);
        Buffers::<Piece>::footprint(count, size)
    }

    pub(super) fn reserve(supply: &mut Supply, config: &ReliableConfig) -> Self {
        let (count, size) = Self::shape(config);
        let buffers = Buffers::reserve(supply, count, size);
        Self { buffers, spare: config.send_buffers, returned: List::new() }
    }

    #[inline]
    pub(super) fn has_returns(&self) -> bool {
        !self.returned.is_empty()
    }

    #[inline]
    pub(super) fn report_returns(&mut self, sink: &mut impl Sink) {
        while let Some(index) = self.returned.pop_front(&mut self.buffers.records) {
            let piece = self.buffers.records.remove(index);
            if let Some(token) = piece.loan.map(|loan| loan.token) {
                sink.done(token, piece.failure.map_or(Ok(()), Err));
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    pieces: List,
    held: u32,
    /// The piece that was last sent from, which spares new bytes a search.
    cursor: Option<u32>,
    /// Whether a recalled loan waits for buffers to be copied into.
    pub(super) recalling: bool,
    pub(super) acked: Seq,
    /// The first byte that has never been sent.
    pub(super) sent: Seq,
    pub(super) end: Seq,
}

impl Outbox {
    #[inline]
    pub(super) fn unsent(&self) -> u32 {
        self.end - self.sent
    }

    #[inline]
    pub(super) fn queued(&self) -> u32 {
        self.end - self.acked
    }

    /// Appends a copy of a packet, or of the front of a bulk one.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn push(
        &mut self,
        pool: &mut SendPool,
        prefix: Prefix,
        header: &[u8],
        payload: View<'_>,
    ) -> Result<(), Full> {
        let len = Prefix::LEN + header.len() + payload.len();
        let last = self.pieces.back().filter(|&last| {
            let piece = &pool.buffers.records[last];
            piece.loan.is_none() && piece.copied as usize + len <= pool.buffers.size()
        });
        let index = match last {
            Some(last) => last,
            // The more an outbox holds, the sooner it is refused: stalled peers leave some over.
            None if self.held > pool.spare => return Err(Full),
            None => self.insert(pool, self.pieces.back(), self.end).ok_or(Full)?,
        };
        let piece = &mut pool.buffers.records[index];
        let at = piece.copied as usize;
        piece.copied += len as u32;
        let (front, rest) = pool.buffers.bytes_mut(index)[at..at + len].split_at_mut(Prefix::LEN);
        front.copy_from_slice(&prefix.emit());
        let mut rest = ViewMut::from(rest);
        rest.copy_from(header.into());
        rest.skip(header.len()).copy_from(payload);
        self.end += len as u32;
        Ok(())
    }

    /// Completes the bulk packet whose front was just pushed. Its payload stays where it is.
    pub(super) fn attach(&mut self, pool: &mut SendPool, loan: Loan) {
        let last = self.pieces.back().expect("the front has a piece");
        self.end += loan.len();
        pool.buffers.records[last].loan = Some(loan);
    }

    #[inline(never)]
    fn insert(&mut self, pool: &mut SendPool, after: Option<u32>, start: Seq) -> Option<u32> {
        let index = pool.buffers.take(Piece { start, ..Piece::default() })?;
        pool.spare -= u32::from(self.held > 0);
        self.held += 1;
        self.pieces.insert_after(&mut pool.buffers.records, after, index);
        Some(index)
    }

    #[inline]
    fn remove(&mut self, pool: &mut SendPool, index: u32, failure: Option<Error>) {
        self.pieces.unlink(&mut pool.buffers.records, index);
        self.held -= 1;
        pool.spare += u32::from(self.held > 0);
        self.cursor = self.cursor.filter(|&cursor| cursor != index);
        let piece = &mut pool.buffers.records[index];
        if piece.loan.is_some() {
            piece.failure = failure;
            pool.returned.push_back(&mut pool.buffers.records, index);
        } else {
            pool.buffers.release(index);
        }
    }

    /// Adds up to `len` queued bytes from `offset` on to `parts`, and leaves room for one more
    /// part. Returns how many it added, and whether they complete a loan.
    #[inline(always)]
    pub(super) fn gather<'a>(
        &mut self,
        pool: &'a SendPool,
        offset: Seq,
        len: u32,
        parts: &mut Parts<'a>,
    ) -> (u32, bool) {
        let records = &pool.buffers.records;
        let cursor = self.cursor.filter(|&cursor| records[cursor].start <= offset);
        let mut next = cursor.or(self.pieces.front());
        let (mut at, end, mut ends_loan) = (offset, offset + len, false);
        while let Some(index) = next.filter(|_| at != end && parts.len() + 3 <= parts.capacity()) {
            let piece = &records[index];
            next = piece.link.next();
            let lent_from = piece.start + piece.copied;
            if at < lent_from {
                let count = lent_from.earlier(end) - at;
                let bytes = &pool.buffers.bytes(index)[(at - piece.start) as usize..];
                parts.extend([View::from(bytes).take(count as usize)]);
                at += count;
            }
            if let Some(loan) = piece.loan.as_ref().filter(|_| at != end && at < piece.end()) {
                let count = piece.end().earlier(end) - at;
                parts.extend([loan.view().skip((at - lent_from) as usize).take(count as usize)]);
                at += count;
                ends_loan |= at == piece.end();
            }
            if offset == self.sent {
                self.cursor = Some(index);
            }
        }
        (at - offset, ends_loan)
    }

    /// Lets go of everything before `acked`.
    #[inline]
    pub(super) fn acknowledge(&mut self, pool: &mut SendPool, acked: Seq) {
        self.acked = acked;
        while let Some(first) = self.pieces.front()
            && pool.buffers.records[first].end() <= acked
        {
            self.remove(pool, first, None);
        }
    }

    /// Lets go of everything, and fails the loans with `cause`.
    pub(super) fn clear(&mut self, pool: &mut SendPool, cause: Error) {
        while let Some(first) = self.pieces.front() {
            self.remove(pool, first, Some(cause));
        }
    }

    /// Marks the loans under `token` for [`copy_recalled`](Self::copy_recalled).
    pub(super) fn recall(&mut self, pool: &mut SendPool, token: Token) {
        let mut next = self.pieces.front();
        while let Some(piece) = next.map(|index| &mut pool.buffers.records[index]) {
            if let Some(loan) = piece.loan.as_mut().filter(|loan| loan.token == token) {
                loan.recalled = true;
            }
            next = piece.link.next();
        }
    }

    /// Replaces recalled loans with copies, as far as there are buffers.
    pub(super) fn copy_recalled(&mut self, pool: &mut SendPool) {
        self.recalling = false;
        let mut next = self.pieces.front();
        while let Some(index) = next {
            let piece = &pool.buffers.records[index];
            next = piece.link.next();
            if piece.loan.as_ref().is_some_and(|loan| loan.recalled) {
                self.recalling |= self.copy_loan(pool, index).is_none();
            }
        }
    }

    fn copy_loan(&mut self, pool: &mut SendPool, index: u32) -> Option<()> {
        let size = pool.buffers.size();
        let piece = &pool.buffers.records[index];
        let (mut start, len) = (piece.start + piece.copied, piece.loan.as_ref()?.len() as usize);
        // One more buffer carries the token to the next poll.
        let needed = len.div_ceil(size) + 1;
        let records = &pool.buffers.records;
        let unreported = iter::successors(pool.returned.front(), |&at| records[at].link.next());
        if needed + unreported.count() > pool.spare as usize {
            return None;
        }
        let loan = pool.buffers.records[index].loan.take()?;
        let mut last = index;
        for at in (0..len).step_by(size) {
            last = self.insert(pool, Some(last), start)?;
            let copied = loan.view().skip(at).copy_to(pool.buffers.bytes_mut(last)) as u32;
            pool.buffers.records[last].copied = copied;
            start += copied;
        }
        let receipt =
            Piece { loan: Some(loan), failure: Some(Error::Cancelled), ..Piece::default() };
        let receipt = pool.buffers.take(receipt)?;
        pool.returned.push_back(&mut pool.buffers.records, receipt);
        Some(())
    }
}
