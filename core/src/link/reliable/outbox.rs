//! The stream to one peer, from its first unacknowledged byte to its last queued one.
//!
//! A bulk payload waits outside the stream, and joins it in chunks that can leave at once. So a
//! packet that is sent later has no bulk data ahead of it but what is on the wire.

use core::cell::Cell;

use cambric_hal::{Datagram, Error, Full, Route, Sink, Token, View, ViewMut};

use super::ReliableConfig;
use super::buffers::Buffers;
use super::loan::Loan;
use super::sequence::Seq;
use super::tail::Tail;
use super::wire::Prefix;
use crate::features::{FAST_PATHS, LOANS, SHORT_QUEUES};
use crate::storage::{Link, Linked, List, Supply};

/// Part of the stream: the bytes in one buffer, then perhaps a loan.
#[derive(Default)]
struct Piece {
    link: Link,
    start: Seq,
    /// While the buffer is the tail, this is more than it can hold.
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
    /// Pieces whose loans are yet to be reported, or that the device may still read.
    returned: List,
    /// Those that are reported next, once the device has let go of this many payloads.
    leaving: (List, u64),
    is_held: bool,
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

    pub(super) fn reserve(supply: &mut Supply, config: &ReliableConfig, is_held: bool) -> Self {
        let (count, size) = Self::shape(config);
        let buffers = Buffers::reserve(supply, count, size);
        Self {
            buffers,
            spare: config.send_buffers,
            returned: List::new(),
            leaving: (List::new(), 0),
            is_held,
        }
    }

    /// Whether the device may read a payload after it was sent.
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        FAST_PATHS && self.is_held
    }

    #[inline]
    pub(super) fn has_returns(&self) -> bool {
        LOANS && !(self.returned.is_empty() & self.leaving.0.is_empty())
    }

    /// A device may still hold a copy of a datagram that has been acknowledged, or given up.
    pub(super) fn report_returns(&mut self, device: &mut impl Datagram, sink: &mut impl Sink) {
        while self.has_returns() {
            let held = device.held();
            if self.leaving.0.is_empty() {
                self.leaving = (core::mem::take(&mut self.returned), held.end);
            }
            if held.start < self.leaving.1 {
                return;
            }
            while let Some(index) = self.leaving.0.pop_front(&mut self.buffers) {
                self.buffers.release(index);
                let piece = &mut self.buffers[index];
                if let Some(loan) = piece.loan.take().filter(|loan| loan.is_last) {
                    sink.done(loan.token, piece.failure.map_or(Ok(()), Err));
                }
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
    cursor: Cell<Option<u32>>,
    /// Whether a recalled loan waits for buffers to be copied into.
    pub(super) recalling: bool,
    pub(super) acked: Seq,
    /// The first byte that has never been sent.
    pub(super) sent: Seq,
    /// Its buffer is that of the last piece.
    tail: Tail,
}

impl Outbox {
    #[inline]
    pub(super) fn unsent(&self) -> u32 {
        self.tail.end() - self.sent
    }

    /// The bytes to send, if there are some and all are in the last buffer.
    #[inline]
    pub(super) fn unsent_in_tail(&self) -> Option<View<'_>> {
        self.tail.from(self.sent)
    }

    #[inline]
    pub(super) fn queued(&self) -> u32 {
        self.streamed() + self.bulk_len
    }

    /// How many of the queued bytes have joined the stream.
    #[inline]
    pub(super) fn streamed(&self) -> u32 {
        self.tail.end() - self.acked
    }

    /// Whether it has no buffer, though the pool's limit allows it one.
    pub(super) fn is_starved(&self, pool: &SendPool) -> bool {
        self.held == 0 && pool.buffers.left() > 0 && !pool.has_returns()
    }

    #[inline]
    pub(super) fn has_bulk(&self) -> bool {
        LOANS && !self.bulk.is_empty()
    }

    /// Appends a copy of a packet, if the last buffer has room.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn push(&mut self, header: &[u8], payload: View<'_>) -> Result<(), Full> {
        let prefix = Prefix { len: header.len() + payload.len(), bulk_header_len: None };
        let mut room = self.tail.extend(Prefix::LEN + prefix.len).ok_or(Full)?;
        room.write(prefix.emit());
        let mut rest = header;
        // A header was just written as a word and then longer fields. A load across two stores stalls.
        if FAST_PATHS && let Some((&word, after)) = header.split_first_chunk::<4>() {
            room.write(word);
            rest = after;
        }
        room.copy_from(rest.into());
        room.skip(rest.len()).copy_from(payload);
        Ok(())
    }

    /// Adds an empty buffer, which has room for any packet.
    #[allow(unsafe_code)]
    pub(super) fn add_buffer(&mut self, pool: &mut SendPool) -> Result<(), Full> {
        self.trim(pool);
        let index = self.take_share(pool).ok_or(Full)?;
        self.append(pool, index);
        pool.buffers[index].copied = pool.buffers.size() as u32 + 1;
        // SAFETY: a pool's buffers never move, and it lasts as long as its outboxes. A piece is
        // read or released only once `seal` has taken the buffer from the tail.
        self.tail = unsafe { Tail::open(self.tail.end(), pool.buffers.bytes_mut(index)) };
        Ok(())
    }

    /// Lets nothing more into the last buffer.
    pub(super) fn seal(&mut self, pool: &mut SendPool) {
        if let Some((last, used)) = self.pieces.back().zip(self.tail.used()) {
            pool.buffers[last].copied = used;
            self.tail = Tail::closed(self.tail.end());
        }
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
        let piece = &mut pool.buffers[index];
        piece.copied = copied as u32;
        piece.loan = Some(loan);
        self.bulk.push_back(&mut pool.buffers, index);
        Ok(())
    }

    /// Adds bulk data to the stream, until it has `unsent` bytes to send. Returns whether a payload's
    /// end is among them.
    pub(super) fn admit(&mut self, pool: &mut SendPool, unsent: u32) -> bool {
        let mut has_end = false;
        while LOANS
            && let Some(mut index) = self.bulk.front()
            && let Piece { copied, loan: Some(Loan { len, .. }), .. } = pool.buffers[index]
            && let Some(room @ 1..) = unsent.checked_sub(self.unsent() + copied)
        {
            // With no buffer for a chunk, the payload joins whole.
            match (SHORT_QUEUES && room < len).then(|| self.take_share(pool)).flatten() {
                Some(chunk) => {
                    let mut front = [0; Prefix::LEN + Prefix::OFFSET_LEN + Route::MAX_BULK_HEADER];
                    View::from(pool.buffers.bytes(index)).copy_to(&mut front);
                    View::from(&front[..]).copy_to(pool.buffers.bytes_mut(chunk));
                    let loan = pool.buffers[index].loan.as_mut();
                    let loan = loan.map(|loan| loan.split_front(room));
                    pool.buffers[chunk] = Piece { copied, loan, ..Piece::default() };
                    index = chunk;
                }
                None => has_end = self.bulk.pop_front(&mut pool.buffers).is_some(),
            }
            if let Some(Loan { len, offset, .. }) = pool.buffers[index].loan {
                let bulk_header_len = Some(copied as usize - Prefix::LEN);
                let mut front = ViewMut::from(pool.buffers.bytes_mut(index));
                front.write(Prefix { len: len as usize, bulk_header_len }.emit());
                front.write(offset.to_le_bytes());
                self.bulk_len -= len;
            }
            self.append(pool, index);
        }
        has_end
    }

    fn append(&mut self, pool: &mut SendPool, index: u32) {
        self.seal(pool);
        let piece = &mut pool.buffers[index];
        piece.start = self.tail.end();
        self.tail = Tail::closed(piece.end());
        self.pieces.push_back(&mut pool.buffers, index);
    }

    /// The more an outbox holds, the sooner it is refused: stalled peers leave some over.
    fn take_share(&mut self, pool: &mut SendPool) -> Option<u32> {
        let index = (self.held <= pool.spare).then(|| pool.buffers.take())??;
        pool.spare -= u32::from(self.held > 0);
        self.held += 1;
        Some(index)
    }

    fn remove_first(&mut self, pool: &mut SendPool, failure: Option<Error>) {
        let Some(index) = self.pieces.pop_front(&mut pool.buffers) else { return };
        self.held -= 1;
        pool.spare += u32::from(self.held > 0);
        self.cursor.update(|cursor| cursor.filter(|&cursor| FAST_PATHS && cursor != index));
        if pool.is_held() || pool.buffers[index].loan().is_some_and(|loan| loan.is_last) {
            pool.buffers[index].failure = failure;
            pool.returned.push_back(&mut pool.buffers, index);
        } else {
            pool.buffers.release(index);
        }
    }

    /// The bytes that lie together from `offset` on, which is short of the stream's end.
    #[inline]
    pub(super) fn stretch<'a>(&'a self, pool: &'a SendPool, offset: Seq) -> View<'a> {
        self.tail.from(offset).unwrap_or_else(|| self.search(pool, offset))
    }

    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn search<'a>(&self, pool: &'a SendPool, offset: Seq) -> View<'a> {
        let index = self.piece_at(pool, offset);
        let piece = &pool.buffers[index];
        let (at, copied) = ((offset - piece.start) as usize, piece.copied as usize);
        match piece.loan().filter(|_| at >= copied) {
            Some(loan) => loan.view().skip(at - copied),
            None => pool.buffers.bytes(index)[at..copied].into(),
        }
    }

    fn piece_at(&self, pool: &SendPool, offset: Seq) -> u32 {
        let cursor =
            self.cursor.get().filter(|&cursor| FAST_PATHS && pool.buffers[cursor].start <= offset);
        let mut next = cursor.or(self.pieces.front());
        loop {
            let index = next.expect("the offset lies in the stream");
            self.cursor.set(next.filter(|_| FAST_PATHS));
            if offset < pool.buffers[index].end() {
                return index;
            }
            next = pool.buffers[index].link.next();
        }
    }

    /// The pool's block that has the byte at `offset`, unless that is lent.
    pub(super) fn home<'a>(&self, pool: &'a SendPool, offset: Seq) -> Option<View<'a>> {
        let index = self.piece_at(pool, offset);
        let piece = &pool.buffers[index];
        pool.buffers.block(index).filter(|_| offset - piece.start < piece.copied)
    }

    /// Lets go of everything before `acked`, but keeps the tail's buffer for the next packet.
    #[inline]
    pub(super) fn acknowledge(&mut self, pool: &mut SendPool, acked: Seq) {
        self.acked = acked;
        while self.pieces.front().is_some_and(|first| pool.buffers[first].end() <= acked) {
            self.remove_first(pool, None);
        }
    }

    /// Gives back a buffer that was kept.
    pub(super) fn trim(&mut self, pool: &mut SendPool) {
        if self.streamed() == 0 {
            self.seal(pool);
            self.remove_first(pool, None);
        }
    }

    /// Lets go of everything, and fails the loans with `cause`.
    pub(super) fn clear(&mut self, pool: &mut SendPool, cause: Error) {
        self.admit(pool, u32::MAX);
        self.seal(pool);
        while !self.pieces.is_empty() {
            self.remove_first(pool, Some(cause));
        }
    }

    /// Marks the loans under `token` for [`copy_recalled`](Self::copy_recalled).
    pub(super) fn recall(&mut self, pool: &mut SendPool, token: Token) {
        self.admit(pool, u32::MAX);
        let mut next = self.pieces.front();
        while let Some(piece) = next.map(|index| &mut pool.buffers[index]) {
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
            let piece = &pool.buffers[index];
            next = piece.link.next();
            if piece.loan().is_some_and(|loan| loan.is_recalled) {
                self.recalling = self.copy_loan(pool, index).is_none();
            }
        }
    }

    fn copy_loan(&mut self, pool: &mut SendPool, index: u32) -> Option<()> {
        let size = pool.buffers.size();
        let piece = &pool.buffers[index];
        let (mut start, len) = (piece.start + piece.copied, piece.loan()?.len as usize);
        // One more buffer carries the token to the next poll. A quarter is left for other peers.
        let needed = len.div_ceil(size) as u32 + 1;
        if needed > pool.spare.min(pool.buffers.left()).saturating_sub(self.held / 4) {
            return None;
        }
        // The source may still refuse one, so all are taken before anything changes.
        let mut taken: List = List::new();
        for _ in 0..needed {
            let Some(copy) = pool.buffers.take() else {
                while let Some(copy) = taken.pop_front(&mut pool.buffers) {
                    pool.buffers.release(copy);
                }
                return None;
            };
            taken.push_back(&mut pool.buffers, copy);
        }
        pool.spare -= needed - 1;
        self.held += needed - 1;
        let loan = pool.buffers[index].loan.take()?;
        let mut last = index;
        for at in (0..len).step_by(size) {
            let copy = taken.pop_front(&mut pool.buffers)?;
            let copied = loan.view().skip(at).copy_to(pool.buffers.bytes_mut(copy)) as u32;
            pool.buffers[copy] = Piece { start, copied, ..Piece::default() };
            self.pieces.insert_after(&mut pool.buffers, Some(last), copy);
            last = copy;
            start += copied;
        }
        let receipt = taken.pop_front(&mut pool.buffers)?;
        let (loan, failure) = (Some(loan), Some(Error::Cancelled));
        pool.buffers[receipt] = Piece { loan, failure, ..Piece::default() };
        pool.returned.push_back(&mut pool.buffers, receipt);
        Some(())
    }
}
