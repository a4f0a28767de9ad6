//! The stream to one peer, from its first unacknowledged byte to its last queued one.
//!
//! A bulk payload waits outside the stream, and joins it in chunks that can leave at once. So a
//! packet that is sent later has no bulk data ahead of it but what is on the wire.

use cambric_hal::{Error, Full, Route, Sink, Token, View, ViewMut};

use super::ReliableConfig;
use super::buffers::Buffers;
use super::loan::Loan;
use super::sequence::Seq;
use super::wire::Prefix;
use crate::features::{FAST_PATHS, LOANS, SHORT_QUEUES};
use crate::storage::{Link, Linked, List, Supply};

/// Part of the stream: the bytes in one buffer, then perhaps a loan.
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
    fn loan(&self) -> Option<&Loan> {
        self.loan.as_ref().filter(|_| LOANS)
    }

    #[inline]
    fn end(&self) -> Seq {
        self.start + self.copied + self.loan().map_or(0, |loan| loan.len)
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
        LOANS && !self.returned.is_empty()
    }

    #[inline]
    pub(super) fn report_returns(&mut self, sink: &mut impl Sink) {
        while LOANS && let Some(index) = self.returned.pop_front(&mut self.buffers.records) {
            let piece = self.buffers.release(index);
            if let Some(token) = piece.loan.map(|loan| loan.token) {
                sink.done(token, piece.failure.map_or(Ok(()), Err));
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    pieces: List,
    /// Pieces with bulk payloads that have yet to join the stream, and their length.
    bulk: List,
    bulk_len: u32,
    held: u32,
    /// The piece that was last sent from, which spares the next bytes a search.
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
        self.end - self.acked + self.bulk_len
    }

    #[inline]
    pub(super) fn has_bulk(&self) -> bool {
        LOANS && !self.bulk.is_empty()
    }

    /// Appends a copy of a packet.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn push(
        &mut self,
        pool: &mut SendPool,
        header: &[u8],
        payload: View<'_>,
    ) -> Result<(), Full> {
        let prefix = Prefix { len: header.len() + payload.len(), bulk_header_len: None };
        let len = Prefix::LEN + prefix.len;
        let last = self.pieces.back().filter(|&last| {
            let piece = &pool.buffers.records[last];
            piece.loan().is_none() && piece.copied as usize + len <= pool.buffers.size()
        });
        let index = last.or_else(|| self.add_piece(pool)).ok_or(Full)?;
        let piece = &mut pool.buffers.records[index];
        let at = piece.copied as usize;
        piece.copied += len as u32;
        let mut room = ViewMut::from(&mut pool.buffers.bytes_mut(index)[at..at + len]);
        room.write(prefix.emit());
        room.copy_from(header.into());
        room.skip(header.len()).copy_from(payload);
        self.end += len as u32;
        Ok(())
    }

    #[inline(never)]
    fn add_piece(&mut self, pool: &mut SendPool) -> Option<u32> {
        let index = self.take_share(pool)?;
        self.append(pool, index);
        Some(index)
    }

    /// Queues a bulk packet. Its payload stays where it is.
    pub(super) fn lend(
        &mut self,
        pool: &mut SendPool,
        header: &[u8],
        loan: Loan,
    ) -> Result<(), Full> {
        self.trim(pool);
        let index = self.take_share(pool).ok_or(Full)?;
        let at = Prefix::LEN + Prefix::OFFSET_LEN;
        let copied = at + View::from(header).copy_to(&mut pool.buffers.bytes_mut(index)[at..]);
        self.bulk_len += loan.len;
        let piece = &mut pool.buffers.records[index];
        piece.copied = copied as u32;
        piece.loan = Some(loan);
        self.bulk.push_back(&mut pool.buffers.records, index);
        Ok(())
    }

    /// Adds bulk data to the stream, until it has `unsent` bytes to send.
    pub(super) fn admit(&mut self, pool: &mut SendPool, unsent: u32) {
        while LOANS
            && let Some(mut index) = self.bulk.front()
            && let Piece { copied, loan: Some(Loan { len, .. }), .. } = pool.buffers.records[index]
            && let Some(room @ 1..) = unsent.checked_sub(self.unsent() + copied)
        {
            // With no buffer for a chunk, the payload joins whole.
            match (SHORT_QUEUES && room < len).then(|| self.take_share(pool)).flatten() {
                Some(chunk) => {
                    let mut front = [0; Prefix::LEN + Prefix::OFFSET_LEN + Route::MAX_BULK_HEADER];
                    View::from(pool.buffers.bytes(index)).copy_to(&mut front);
                    View::from(&front[..]).copy_to(pool.buffers.bytes_mut(chunk));
                    let loan = pool.buffers.records[index].loan.as_mut();
                    let loan = loan.map(|loan| loan.split_front(room));
                    pool.buffers.records[chunk] = Piece { copied, loan, ..Piece::default() };
                    index = chunk;
                }
                None => _ = self.bulk.pop_front(&mut pool.buffers.records),
            }
            if let Some(Loan { len, offset, .. }) = pool.buffers.records[index].loan {
                let bulk_header_len = Some(copied as usize - Prefix::LEN);
                let mut front = ViewMut::from(pool.buffers.bytes_mut(index));
                front.write(Prefix { len: len as usize, bulk_header_len }.emit());
                front.write(offset.to_le_bytes());
                self.bulk_len -= len;
            }
            self.append(pool, index);
        }
    }

    fn append(&mut self, pool: &mut SendPool, index: u32) {
        let piece = &mut pool.buffers.records[index];
        piece.start = self.end;
        self.end = piece.end();
        self.pieces.push_back(&mut pool.buffers.records, index);
    }

    /// The more an outbox holds, the sooner it is refused: stalled peers leave some over.
    fn take_share(&mut self, pool: &mut SendPool) -> Option<u32> {
        (self.held <= pool.spare).then(|| self.take(pool))?
    }

    fn take(&mut self, pool: &mut SendPool) -> Option<u32> {
        let index = pool.buffers.take(Piece::default())?;
        pool.spare -= u32::from(self.held > 0);
        self.held += 1;
        Some(index)
    }

    fn remove_first(&mut self, pool: &mut SendPool, failure: Option<Error>) {
        let Some(index) = self.pieces.pop_front(&mut pool.buffers.records) else { return };
        self.held -= 1;
        pool.spare += u32::from(self.held > 0);
        self.cursor = self.cursor.filter(|&cursor| cursor != index);
        let piece = &mut pool.buffers.records[index];
        if piece.loan().is_some_and(|loan| loan.is_last) {
            piece.failure = failure;
            pool.returned.push_back(&mut pool.buffers.records, index);
        } else {
            pool.buffers.release(index);
        }
    }

    /// The queued bytes from `offset` on that lie together in memory, and whether they end a loan.
    #[inline]
    pub(super) fn stretch<'a>(&mut self, pool: &'a SendPool, offset: Seq) -> (View<'a>, bool) {
        let records = &pool.buffers.records;
        let cursor = self.cursor.filter(|&cursor| records[cursor].start <= offset);
        let mut next = cursor.or(self.pieces.front());
        while let Some(index) = next {
            let piece = &records[index];
            let at = offset - piece.start;
            self.cursor = next;
            if at < piece.copied {
                return (
                    pool.buffers.bytes(index)[at as usize..piece.copied as usize].into(),
                    false,
                );
            } else if let Some(loan) = piece.loan().filter(|it| at - piece.copied < it.len) {
                return (loan.view().skip((at - piece.copied) as usize), loan.is_last);
            }
            next = piece.link.next();
        }
        (View::EMPTY, false)
    }

    /// Lets go of everything before `acked`, but keeps an empty buffer for the next packet.
    #[inline]
    pub(super) fn acknowledge(&mut self, pool: &mut SendPool, acked: Seq) {
        self.acked = acked;
        while let Some(first) = self.pieces.front().map(|first| &mut pool.buffers.records[first])
            && first.end() <= acked
        {
            if FAST_PATHS
                && first.loan.is_none()
                && first.link.next().is_none()
                && self.bulk.is_empty()
            {
                first.start = acked;
                first.copied = 0;
                return;
            }
            self.remove_first(pool, None);
        }
    }

    /// Gives back a buffer that was kept.
    pub(super) fn trim(&mut self, pool: &mut SendPool) {
        if FAST_PATHS && self.acked == self.end {
            self.remove_first(pool, None);
        }
    }

    /// Lets go of everything, and fails the loans with `cause`.
    pub(super) fn clear(&mut self, pool: &mut SendPool, cause: Error) {
        self.admit(pool, u32::MAX);
        while !self.pieces.is_empty() {
            self.remove_first(pool, Some(cause));
        }
    }

    /// Marks the loans under `token` for [`copy_recalled`](Self::copy_recalled).
    pub(super) fn recall(&mut self, pool: &mut SendPool, token: Token) {
        self.admit(pool, u32::MAX);
        let mut next = self.pieces.front();
        while let Some(piece) = next.map(|index| &mut pool.buffers.records[index]) {
            if let Some(loan) = piece.loan.as_mut().filter(|loan| loan.token == token) {
                loan.is_recalled = true;
            }
            next = piece.link.next();
        }
    }

    /// Replaces recalled loans with copies, in order, as far as there are buffers.
    pub(super) fn copy_recalled(&mut self, pool: &mut SendPool) {
        self.recalling = false;
        let mut next = self.pieces.front();
        while let Some(index) = next.filter(|_| !self.recalling) {
            let piece = &pool.buffers.records[index];
            next = piece.link.next();
            if piece.loan().is_some_and(|loan| loan.is_recalled) {
                self.recalling = self.copy_loan(pool, index).is_none();
            }
        }
    }

    fn copy_loan(&mut self, pool: &mut SendPool, index: u32) -> Option<()> {
        let size = pool.buffers.size();
        let piece = &pool.buffers.records[index];
        let (mut start, len) = (piece.start + piece.copied, piece.loan()?.len as usize);
        // One more buffer carries the token to the next poll. A quarter is left for other peers.
        let needed = len.div_ceil(size) as u32 + 1;
        if needed > pool.spare.min(pool.buffers.left()).saturating_sub(self.held / 4) {
            return None;
        }
        let loan = pool.buffers.records[index].loan.take()?;
        let mut last = index;
        for at in (0..len).step_by(size) {
            let copy = self.take(pool)?;
            let copied = loan.view().skip(at).copy_to(pool.buffers.bytes_mut(copy)) as u32;
            pool.buffers.records[copy] = Piece { start, copied, ..Piece::default() };
            self.pieces.insert_after(&mut pool.buffers.records, Some(last), copy);
            last = copy;
            start += copied;
        }
        if loan.is_last {
            let failure = Some(Error::Cancelled);
            let receipt = Piece { loan: Some(loan), failure, ..Piece::default() };
            let receipt = pool.buffers.take(receipt)?;
            pool.returned.push_back(&mut pool.buffers.records, receipt);
        }
        Some(())
    }
}
