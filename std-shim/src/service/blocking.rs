//! Blocking calls. Each copies, so no device or peer ever holds a borrowed slice.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cambric_core::{Error, Match, Peer, RemoteRegion};

use super::attend::Attendant;
use super::{Message, Node};
use crate::clock;

/// What a blocking receive stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender, which can be answered.
    pub from: Peer,
    /// The message's tag, or 0 if it has none.
    pub tag: u64,
    /// How many bytes it had.
    pub len: usize,
}

impl Node {
    /// Sends a copy of `bytes`. After [`TimedOut`](Error::TimedOut) the message arrives whole or
    /// not at all.
    pub fn send_blocking(
        &self,
        to: Peer,
        tag: u64,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        self.block_on(self.send(to, tag, bytes.to_vec()), timeout).map(drop)
    }

    /// Receives the oldest message that `wanted` accepts. Of one that does not fit, the start is
    /// stored and the error is [`Truncated`](Error::Truncated). A timeout loses no message.
    pub fn receive_blocking(
        &self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Received, Error> {
        let spare = if buffer.len() > Self::MAX_ALLOCATION { buffer.len() } else { 0 };
        let receive = self.receive_into(wanted, vec![0; spare]);
        let Message { from, tag, bytes } = self.block_on(receive, timeout)?;
        let len = bytes.len().min(buffer.len());
        buffer[..len].copy_from_slice(&bytes[..len]);
        if len < bytes.len() {
            return Err(Error::Truncated {
                message_len: bytes.len() as u64,
                buffer_len: len as u64,
            });
        }
        Ok(Received { from, tag, len })
    }

    /// Writes a copy of `bytes` at an offset of a peer's region. After
    /// [`TimedOut`](Error::TimedOut) it may still take effect.
    pub fn write_blocking(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        self.block_on(self.write(to, at, bytes.to_vec()), timeout).map(drop)
    }

    /// Fills `buffer` from an offset of a peer's region. After an error it is unchanged.
    pub fn read_blocking(
        &self,
        from: Peer,
        at: (&RemoteRegion, u64),
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let bytes = self.block_on(self.read(from, at, vec![0; buffer.len()]), timeout)?;
        buffer.copy_from_slice(&bytes);
        Ok(())
    }

    /// Runs a future on this thread, doing the node's work while it waits, and drops it if the time
    /// runs out. Other users of the node may wait for as long as the future computes.
    pub fn block_on<T, E: Into<Error>>(
        &self,
        future: impl Future<Output = Result<T, E>>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let attendant = Attendant::join(self.hub(), &mut self.hub().lock())?;
        let waker = Waker::from(attendant.alarm.clone());
        let (mut future, mut context) = (pin!(future), Context::from_waker(&waker));
        let (mut deadline, mut is_late) = (None, false);
        loop {
            if let Poll::Ready(result) = future.as_mut().poll(&mut context) {
                return result.map_err(Into::into);
            } else if is_late {
                return Err(Error::TimedOut);
            }
            let deadline = *deadline.get_or_insert_with(|| clock::precise() + timeout);
            loop {
                attendant.take_turn(deadline)?;
                is_late = clock::precise() >= deadline;
                if attendant.alarm.take() || is_late {
                    break;
                }
            }
        }
    }
}
