//! Blocking calls, on borrowed slices.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use cambric_core::{Error, Match, OperationKind, Options, Peer, RemoteRegion};

use super::Node;
use super::backlog::Whole;
use super::memory::{lend, lend_mut};
use super::operation::{Post, block_until_returned};
use super::outbox::Outgoing;
use super::pending::Intent;
use super::pollers::Poller;
use super::receive::Blocking;

/// A message of up to this length fits a packet on every route, so it is injected.
const INJECT_BYTES: usize = 256;

/// What a blocking receive stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender, which can be answered.
    pub from: Peer,
    /// The message's tag, or 0 if it has none.
    pub tag: u64,
    /// How many bytes were stored.
    pub len: usize,
    /// How many were sent. It is more only after [`receive_truncating`](Node::receive_truncating).
    pub message_len: u64,
}

impl Node {
    /// Sends `bytes`. After [`TimedOut`](Error::TimedOut) the message arrives whole or not at all.
    pub fn send_blocking(
        &self,
        to: Peer,
        tag: u64,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        if bytes.len() <= INJECT_BYTES {
            let mut state = self.hub().lock()?;
            if !state.driver.holds_sends_to(to) {
                let (domain, endpoint) = state.driver.posting()?;
                match domain.inject_now(endpoint, to, tag, bytes, Options::new()) {
                    Err(Error::Busy(_) | Error::Limit(_)) => {}
                    result => return result,
                }
            }
        }
        self.send_lent(to, tag, bytes, timeout)
    }

    #[inline(never)]
    fn send_lent(&self, to: Peer, tag: u64, bytes: &[u8], timeout: Duration) -> Result<(), Error> {
        lend(bytes, |buffer| {
            block_until_returned(self.hub(), buffer, timeout, |options| Outgoing {
                to,
                tag,
                options,
            })
        })
    }

    /// Receives the first whole message that `wanted` accepts. Of one that does not fit, the start
    /// is stored, its sender is logged, and the error is [`Truncated`](Error::Truncated). A timeout
    /// loses no message, though one that does not fit and has begun to arrive stays cut, for the
    /// receive that gets it. As with a reader's buffer, any of the other bytes may have been changed.
    ///
    /// So that it can end at any time, it reserves address space for a long message, which it does not touch.
    /// If there is none, the error is [`NoMemory`](Error::NoMemory), and the message stays.
    pub fn receive_blocking(
        &self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Received, Error> {
        let received = self.receive_truncating(wanted, buffer, timeout)?;
        if received.message_len > received.len as u64 {
            return Err(self.report_truncation(&received));
        }
        Ok(received)
    }

    #[cold]
    fn report_truncation(&self, received: &Received) -> Error {
        let Received { from, len, message_len, .. } = *received;
        let error = Error::Truncated { message_len, buffer_len: len as u64 };
        if let Ok(address) = self.address_of(from) {
            log::warn!("from {address:?}, {error}");
        }
        error
    }

    /// As [`receive_blocking`](Self::receive_blocking), except that a message that does not fit is
    /// no error, so that its sender can be told. It takes no more memory than `buffer` has.
    #[inline]
    pub fn receive_truncating(
        &self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Received, Error> {
        let (Whole { from, tag, len: message_len }, staged) = {
            let mut receive = Blocking::new(self.hub(), wanted, buffer);
            (receive.run(timeout)?, receive.take_staged())
        };
        let len = match staged {
            Some(staged) => staged.copy_to(0, buffer),
            None => message_len.min(buffer.len() as u64) as usize,
        };
        Ok(Received { from, tag, len, message_len })
    }

    /// Writes `bytes` at an offset of a peer's region. After [`TimedOut`](Error::TimedOut) it may
    /// have taken effect, in whole or in part.
    pub fn write_blocking(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        lend(bytes, |buffer| {
            block_until_returned(self.hub(), buffer, timeout, |options| {
                Post::new(Intent::new(OperationKind::Write, to), move |domain, own, buffer| {
                    domain.write(own, to, at, buffer, options)
                })
            })
        })
    }

    /// Fills `buffer` from an offset of a peer's region. After an error it may be partly filled.
    pub fn read_blocking(
        &self,
        from: Peer,
        at: (&RemoteRegion, u64),
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        lend_mut(buffer, |buffer| {
            block_until_returned(self.hub(), buffer, timeout, |options| {
                Post::new(Intent::new(OperationKind::Read, from), move |domain, own, buffer| {
                    domain.read(own, from, at, buffer, options)
                })
            })
        })
    }

    /// Runs a future on this thread, doing the node's work while it waits, and drops it if the time
    /// runs out. Other users of the node may be slowed while the future computes.
    pub fn block_on<T, E: Into<Error>>(
        &self,
        future: impl Future<Output = Result<T, E>>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let mut poller = Poller::join(self.hub(), &mut *self.hub().lock()?)?;
        let waker = poller.waker();
        let (mut future, mut context) = (pin!(future), Context::from_waker(&waker));
        poller.begin(timeout);
        let mut waited = Ok(());
        loop {
            if let Poll::Ready(result) = future.as_mut().poll(&mut context) {
                return result.map_err(Into::into);
            }
            // After the timeout, the future is polled once more.
            waited?;
            waited = poller.wait();
        }
    }
}
