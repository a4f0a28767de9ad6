//! Receives that can be dropped at any moment.
//!
//! No buffer is posted in advance. A receive waits for word that a message has come, and takes it
//! only when it is polled. If it is dropped while a long message is on its way, the next receive
//! that would have matched carries on.

use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use cambric_core::{Claim, Error, Match, Operation, Options, Peeked, Peer};

use super::Node;
use super::hub::{Hub, State};

/// A message that was received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its sender, which can be answered.
    pub from: Peer,
    /// Its tag, or 0 if it has none.
    pub tag: u64,
    /// Its bytes.
    pub bytes: Vec<u8>,
}

/// A message that has been set aside, and the receive that fetches it once there is one.
#[derive(Clone, Copy)]
pub(super) struct Pickup {
    /// Its place among all that were set aside.
    order: u64,
    claim: Claim,
    message: Peeked,
    operation: Option<Operation>,
}

struct Receive<'a> {
    hub: &'a Hub,
    wanted: Match,
    spare: Vec<u8>,
    awaiting: Option<Operation>,
    pickup: Option<Pickup>,
}

pub(super) async fn receive(
    hub: &Arc<Hub>,
    wanted: Match,
    spare: Vec<u8>,
) -> Result<Message, Error> {
    hub.take_turns().await;
    let mut receive = Receive { hub, wanted, spare, awaiting: None, pickup: None };
    hub.wait(|state, waker| receive.poll(state, waker)).await
}

impl Receive<'_> {
    fn poll(&mut self, state: &mut State, waker: &Waker) -> Poll<Result<Message, Error>> {
        loop {
            if self.pickup.is_none() {
                self.pickup = self.find(state)?;
            }
            let step = match self.pickup {
                Some(pickup) => ready!(self.fetch(pickup, state, waker)),
                None => ready!(self.wait(state, waker)).map(|()| None),
            };
            match step {
                Ok(None) => {}
                Ok(Some(message)) => return Poll::Ready(Ok(message)),
                Err(Error::Busy(_)) => return state.retry_later(waker),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn find(&self, state: &mut State) -> Result<Option<Pickup>, Error> {
        let fits = |it: &Pickup| self.wanted.matches(it.message.tag, it.message.peer);
        if let Some(place) = state.abandoned.iter().position(fits) {
            return Ok(state.abandoned.remove(place));
        }
        let claimed = state.domain.claim(state.own.endpoint, self.wanted)?;
        state.claims += u64::from(claimed.is_some());
        let order = state.claims;
        Ok(claimed.map(|(claim, message)| Pickup { order, claim, message, operation: None }))
    }

    fn wait(&mut self, state: &mut State, waker: &Waker) -> Poll<Result<(), Error>> {
        let operation = match self.awaiting {
            Some(operation) => operation,
            None => {
                let operation =
                    state.domain.await_message(state.own.endpoint, self.wanted, Options::new())?;
                state.track(operation);
                *self.awaiting.insert(operation)
            }
        };
        let completion = ready!(state.poll_operation(operation, waker));
        self.awaiting = None;
        Poll::Ready(completion.result)
    }

    /// Yields `None` if the message will never be whole, so that the next is waited for.
    fn fetch(
        &mut self,
        pickup: Pickup,
        state: &mut State,
        waker: &Waker,
    ) -> Poll<Result<Option<Message>, Error>> {
        if let Some(operation) = self.awaiting.take() {
            state.give_up(operation);
        }
        let operation = pickup.operation.map_or_else(|| self.post(pickup, state), Ok)?;
        let completion = ready!(state.poll_operation(operation, waker));
        self.pickup = None;
        let Peeked { peer, tag, .. } = pickup.message;
        let bytes = completion.buffer.into_vec();
        Poll::Ready(match completion.result {
            Ok(()) => Ok(Some(Message { from: peer, tag: tag.unwrap_or(0), bytes })),
            Err(Error::Abandoned) => Ok(None),
            Err(Error::Peer(_)) if self.wanted.source().is_none() => Ok(None),
            Err(error) => Err(error),
        })
    }

    fn post(&mut self, pickup: Pickup, state: &mut State) -> Result<Operation, Error> {
        let len = usize::try_from(pickup.message.len).unwrap_or(usize::MAX);
        let buffer = if len <= self.spare.capacity() {
            self.spare.resize(len, 0);
            mem::take(&mut self.spare)
        } else if len <= Node::MAX_ALLOCATION {
            vec![0; len]
        } else {
            // It is received as nothing, which frees its sender and reports both lengths.
            Vec::new()
        };
        match state.domain.receive_claimed(pickup.claim, buffer, Options::new()) {
            Ok(operation) => {
                self.pickup = Some(Pickup { operation: Some(operation), ..pickup });
                state.track(operation);
                Ok(operation)
            }
            Err(refused) => {
                self.spare = refused.buffer.into_vec();
                self.pickup.take_if(|_| !matches!(refused.error, Error::Busy(_)));
                Err(refused.error)
            }
        }
    }
}

impl Drop for Receive<'_> {
    fn drop(&mut self) {
        if let Some(operation) = self.awaiting {
            self.hub.lock().give_up(operation);
        }
        if let Some(pickup) = self.pickup {
            let mut state = self.hub.lock();
            let place = state.abandoned.partition_point(|other| other.order < pickup.order);
            state.abandoned.insert(place, pickup);
            state.wake_all();
        }
    }
}
