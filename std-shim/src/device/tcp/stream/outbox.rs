//! Joins packets into a stream.
#![allow(unsafe_code)]

use cambric_hal::{Error, Full, Token, View};

use super::buffer::Buffer;
use super::{Ended, Frame, PREFIX, Stream};

const CAPACITY: usize = 256 << 10;

/// How far [`Outbox::write`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Writing {
    /// Everything is in the stream.
    Done,
    /// The stream is full.
    Blocked,
}

/// What is left of a bulk payload.
#[derive(Debug)]
enum Payload {
    Lent(View<'static>, Token),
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
        payload: View<'_>,
    ) -> Result<(), Full> {
        let len = PREFIX + header.len() + payload.len();
        let room = self.buffer.room(len).ok_or(Full)?;
        room[..PREFIX].copy_from_slice(&frame.emit());
        View::from(header).copy_to(&mut room[PREFIX..]);
        payload.copy_to(&mut room[PREFIX + header.len()..]);
        self.buffer.commit(len);
        Ok(())
    }

    /// Like `push` and then `write`, but copies only as much of the payload as the stream leaves.
    pub(in super::super) fn write_through(
        &mut self,
        stream: &impl Stream,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<Result<Writing, Ended>, Full> {
        let len = header.len() + payload.len();
        if self.payload.is_some() {
            return self.push(Frame::Packet { len }, header, payload).map(|()| self.write(stream));
        }
        self.buffer.room(PREFIX + len).ok_or(Full)?;
        self.push(Frame::Packet { len }, header, View::EMPTY)?;
        // With more to come, the last byte stays here, so that a plain write ends the burst.
        let more = more && !payload.is_empty();
        let kept = usize::from(more);
        let parts = [self.buffer.bytes().into(), payload.take(payload.len() - kept), View::EMPTY];
        Ok(if more { stream.write_ahead(parts) } else { stream.write(parts) }.map(|count| {
            let from_buffer = count.min(self.buffer.len());
            self.buffer.consume(from_buffer);
            self.buffer.push(payload.skip(count - from_buffer));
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
        payload: View<'_>,
        token: Token,
    ) -> Result<(), Full> {
        if self.payload.is_some() || self.released.is_some() {
            return Err(Full);
        }
        let frame = Frame::Bulk { header_len: header.len(), len: payload.len() };
        self.push(frame, header, View::EMPTY)?;
        // SAFETY: the caller keeps it readable for as long as it is stored.
        let payload = unsafe { View::from_raw(payload.start(), payload.len()) };
        self.payload = Some(Payload::Lent(payload, token));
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
        if let Some(Payload::Lent(rest, token)) = self.payload {
            let mut copy = Buffer::new(rest.len())?;
            copy.push(rest);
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
        let (before, after) = self.buffer.bytes().split_at(self.before_payload);
        let payload = match &self.payload {
            Some(Payload::Lent(rest, _)) => *rest,
            Some(Payload::Copied(copy)) => copy.bytes().into(),
            None => View::EMPTY,
        };
        let count = stream.write([before.into(), payload, after.into()])?;
        let (ahead, left) = (count.min(before.len()), payload.len());
        let of_payload = (count - ahead).min(left);
        self.before_payload -= ahead;
        self.buffer.consume(count - of_payload);
        match &mut self.payload {
            Some(_) if of_payload == left => {
                self.released = self.held().or(self.released);
                self.payload = None;
            }
            Some(Payload::Lent(rest, _)) => *rest = rest.skip(of_payload),
            Some(Payload::Copied(copy)) => copy.consume(of_payload),
            None => {}
        }
        Ok(self.progress())
    }

    fn progress(&self) -> Writing {
        if self.is_empty() { Writing::Done } else { Writing::Blocked }
    }
}
