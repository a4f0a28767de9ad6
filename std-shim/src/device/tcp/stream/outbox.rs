//! Joins packets into a stream.
#![allow(unsafe_code)]

use std::iter;

use cambric_hal::{Error, Full, Token, View};

use super::buffer::Buffer;
use super::{Ended, Frame, MAX_PARTS, PREFIX, Stream};

const CAPACITY: usize = 256 << 10;

/// How far [`Outbox::write`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Writing {
    /// Everything is in the stream.
    Done,
    /// The stream is full.
    Blocked,
}

/// A payload's parts, with room for what goes before and after them.
type Parts<'a> = heapless::Vec<View<'a>, { MAX_PARTS + 2 }>;

/// What is left of `parts` after their first `count` bytes.
fn skip<'a>(parts: &[View<'a>], mut count: usize) -> impl Iterator<Item = View<'a>> {
    parts.iter().filter_map(move |part| {
        let rest = part.skip(count.min(part.len()));
        count -= part.len() - rest.len();
        (!rest.is_empty()).then_some(rest)
    })
}

/// What is left of a bulk payload.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "to lend must not allocate")]
enum Payload {
    Lent(Parts<'static>, Token),
    Copied(Buffer),
}

// SAFETY: the lender keeps the bytes readable, from whichever thread the device is used.
unsafe impl Send for Payload {}

/// Frames that the stream has not taken yet. At most one bulk payload is among them.
#[derive(Debug)]
pub(in super::super) struct Outbox {
    buffer: Buffer,
    payload: Option<Payload>,
    /// How many of the buffer's bytes go before the payload.
    before_payload: usize,
    released: Option<Token>,
}

impl Outbox {
    pub(in super::super) fn new() -> Result<Self, Error> {
        Ok(Self {
            buffer: Buffer::new(CAPACITY)?,
            payload: None,
            before_payload: 0,
            released: None,
        })
    }

    /// The bytes that have been copied in and not written.
    #[inline]
    pub(in super::super) fn copied_len(&self) -> usize {
        self.buffer.len()
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.buffer.len() == 0 && self.payload.is_none()
    }

    /// Queues a frame, with `header` and `payload` after its prefix.
    #[inline]
    pub(in super::super) fn push(
        &mut self,
        frame: Frame,
        header: &[u8],
        payload: &[View<'_>],
    ) -> Result<(), Full> {
        let mut len = PREFIX + header.len();
        let room = self.buffer.room(len + View::len_of(payload)).ok_or(Full)?;
        room[..PREFIX].copy_from_slice(&frame.emit());
        View::from(header).copy_to(&mut room[PREFIX..]);
        for part in payload {
            part.copy_to(&mut room[len..]);
            len += part.len();
        }
        self.buffer.commit(len);
        Ok(())
    }

    /// Like `push` and then `write`, but copies only as much of the payload as the stream leaves.
    pub(in super::super) fn write_through(
        &mut self,
        stream: &impl Stream,
        frame: Frame,
        header: &[u8],
        payload: &[View<'_>],
        more: bool,
    ) -> Result<Result<Writing, Ended>, Full> {
        let len = header.len() + View::len_of(payload);
        if self.payload.is_some() {
            return self.push(frame, header, payload).map(|()| self.write(stream));
        }
        self.buffer.room(PREFIX + len).ok_or(Full)?;
        self.push(frame, header, &[])?;
        // With more to come, the last byte stays here, so that a plain write ends the burst.
        let more = more && len > header.len();
        let kept = usize::from(more);
        let mut parts: Parts<'_> =
            iter::once(self.buffer.bytes().into()).chain(skip(payload, 0)).collect();
        if let Some(last) = parts.last_mut() {
            *last = last.take(last.len() - kept);
        }
        let written = if more { stream.write_ahead(&parts) } else { stream.write(&parts) };
        drop(parts);
        Ok(written.map(|count| {
            let from_buffer = count.min(self.buffer.len());
            self.buffer.consume(from_buffer);
            skip(payload, count - from_buffer).for_each(|rest| self.buffer.push(rest));
            if self.buffer.len() > kept { Writing::Blocked } else { Writing::Done }
        }))
    }

    /// Queues a bulk packet without copying its payload, which is not empty.
    ///
    /// # Safety
    /// `payload` stays readable until its token has been released, or the outbox is dropped.
    pub(in super::super) unsafe fn lend(
        &mut self,
        header: &[u8],
        payload: &[View<'_>],
        token: Token,
    ) -> Result<(), Full> {
        if self.payload.is_some() || self.released.is_some() {
            return Err(Full);
        }
        let frame = Frame::Bulk { header_len: header.len(), len: View::len_of(payload) };
        self.push(frame, header, &[])?;
        // SAFETY: the caller keeps it readable for as long as it is stored.
        let kept = payload.iter().map(|part| unsafe { View::from_raw(part.start(), part.len()) });
        self.payload = Some(Payload::Lent(kept.collect(), token));
        self.before_payload = self.buffer.len();
        Ok(())
    }

    /// The token whose payload is still in use.
    pub(in super::super) fn held(&self) -> Option<Token> {
        match self.payload {
            Some(Payload::Lent(_, token)) => Some(token),
            _ => None,
        }
    }

    /// The token whose payload has been written or copied, once.
    #[inline]
    pub(in super::super) fn take_released(&mut self) -> Option<Token> {
        self.released.take()
    }

    /// Copies what is left of the lent payload, and so releases its token.
    pub(in super::super) fn recall(&mut self) -> Result<(), Error> {
        if let Some(Payload::Lent(ref rest, token)) = self.payload {
            let mut copy = Buffer::new(View::len_of(rest))?;
            rest.iter().for_each(|&part| copy.push(part));
            (self.payload, self.released) = (Some(Payload::Copied(copy)), Some(token));
        }
        Ok(())
    }

    /// Offers the stream everything, once.
    #[inline]
    pub(in super::super) fn write(&mut self, stream: &impl Stream) -> Result<Writing, Ended> {
        if self.is_empty() {
            return Ok(Writing::Done);
        }
        if self.payload.is_some() {
            self.write_with_payload(stream)?;
        } else {
            let count = stream.write(&[self.buffer.bytes().into()])?;
            self.buffer.consume(count);
        }
        Ok(if self.is_empty() { Writing::Done } else { Writing::Blocked })
    }

    fn write_with_payload(&mut self, stream: &impl Stream) -> Result<(), Ended> {
        let (before, after) = self.buffer.bytes().split_at(self.before_payload);
        let mut parts = Parts::from_iter([before.into()]);
        match &self.payload {
            Some(Payload::Lent(rest, _)) => parts.extend(rest.iter().copied()),
            Some(Payload::Copied(copy)) => parts.extend([copy.bytes().into()]),
            None => {}
        }
        let left = View::len_of(&parts[1..]);
        parts.extend([after.into()]);
        let count = stream.write(&parts)?;
        drop(parts);
        let ahead = count.min(self.before_payload);
        let of_payload = (count - ahead).min(left);
        self.before_payload -= ahead;
        self.buffer.consume(count - of_payload);
        match &mut self.payload {
            Some(_) if of_payload == left => {
                self.released = self.held().or(self.released);
                self.payload = None;
            }
            Some(Payload::Lent(rest, _)) => *rest = skip(rest, of_payload).collect(),
            Some(Payload::Copied(copy)) => copy.consume(of_payload),
            None => {}
        }
        Ok(())
    }
}
