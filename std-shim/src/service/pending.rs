//! Seeing what is stuck.

use std::fmt;
use std::ops::Deref;

use cambric_core::{Address, Awaited, Operation, OperationKind, Peeked, Pending};
use foldhash::HashSet;

use super::Node;
use super::driver::Client;
use super::flight::FLIGHT_CONTEXT;
use super::receive::SLICE_CONTEXT;
use super::state::State;

/// An operation of a node that has not finished. It dereferences to its [`Pending`], and prints as
/// a line that says what it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// The operation.
    pub pending: Pending,
    /// Its peer's address.
    pub address: Option<Address>,
}

impl Node {
    /// The unfinished operations: one for each receive that waits, each message that is arriving,
    /// each send, each call and each transfer.
    pub fn pending(&self) -> Vec<Unfinished> {
        self.hub().lock().map(|state| state.unfinished()).unwrap_or_default()
    }

    /// The messages that await a receive, and then the requests that await a server.
    pub fn unexpected(&self) -> Vec<Peeked> {
        let Ok(state) = self.hub().lock() else { return Vec::new() };
        let unclaimed = state.driver.domain.unexpected(state.driver.own.endpoint);
        let requests = state.requests.queue.items.iter().map(|(_, request)| request.envelope);
        let messages = state.inbox.backlog.waiting().chain(unclaimed.into_iter().flatten());
        messages.chain(requests).collect()
    }
}

impl State {
    fn unfinished(&self) -> Vec<Unfinished> {
        let domain = &self.driver.domain;
        let (mut list, mut transfers) = (Vec::new(), HashSet::default());
        for mut pending in domain.pending(self.driver.own.endpoint).into_iter().flatten() {
            let line = self.inbox.line_of(pending.operation, pending.context);
            let count = match self.driver.client_of(pending.operation) {
                _ if line.is_some() || pending.context == SLICE_CONTEXT => {
                    (pending.kind, pending.context) = (OperationKind::Receive, 0);
                    line.map_or(1, |line| self.inbox.waiting_in(line))
                }
                Some(Client::Call(id)) => {
                    let Some((tag, first)) = self.calls.progress(id) else { continue };
                    if pending.kind == OperationKind::Peek {
                        pending.kind = OperationKind::Send;
                        pending.waits_for = Awaited::Answer;
                    }
                    pending.tag = Some(tag.into());
                    usize::from(pending.operation == first)
                }
                _ if pending.context >> 32 == FLIGHT_CONTEXT >> 32 => {
                    pending.context &= !FLIGHT_CONTEXT;
                    usize::from(transfers.insert(pending.context))
                }
                _ => 1,
            };
            let address = pending.peer.and_then(|peer| domain.address_of(peer).ok());
            list.extend(std::iter::repeat_n(Unfinished { pending, address }, count));
        }
        // A send that the limit holds up waits for whatever the operations that fill it do.
        let ahead =
            Vec::from_iter(list.iter().copied().filter(|it| it.kind != OperationKind::Receive));
        let mut blocker = ahead.first();
        for (send, since) in self.driver.outbox.sends() {
            if blocker.is_some_and(|it| it.peer != Some(send.to)) {
                blocker = ahead.iter().find(|it| it.peer == Some(send.to)).or(ahead.first());
            }
            let Some(&Unfinished { mut pending, .. }) = blocker else { break };
            (pending.kind, pending.context) = (OperationKind::Send, 0);
            (pending.peer, pending.tag) = (Some(send.to), Some(send.tag));
            (pending.operation, pending.age) = (Operation::from_bits(0), domain.now().since(since));
            list.push(Unfinished { pending, address: domain.address_of(send.to).ok() });
        }
        list
    }
}

impl Deref for Unfinished {
    type Target = Pending;

    fn deref(&self) -> &Pending {
        &self.pending
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pending.fmt(f)?;
        self.address.map_or(Ok(()), |address| write!(f, "; the peer is at {address:?}"))
    }
}
