//! Seeing what is stuck.

use std::fmt;
use std::ops::Deref;

use cambric_core::{Address, Awaited, Operation, OperationKind, Peeked, Pending};
use foldhash::HashSet;

use super::Node;
use super::driver::Client;
use super::state::State;

/// An operation of a node that has not finished. It dereferences to its [`Pending`], and prints as
/// a line that says what it waits for, and how long it has.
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
        let requests = state.requests.queue.items.iter().map(|it| it.letter.envelope);
        let messages = state.inbox.backlog.waiting().chain(unclaimed.into_iter().flatten());
        messages.chain(requests).collect()
    }
}

impl State {
    fn unfinished(&self) -> Vec<Unfinished> {
        let domain = &self.driver.domain;
        let (mut list, mut transfers, now) = (Vec::new(), HashSet::default(), domain.now());
        for mut pending in domain.pending(self.driver.own.endpoint).into_iter().flatten() {
            // The engine's time stands still while the node sleeps.
            pending.age += now.since(domain.polled_at());
            let (context, address) =
                (pending.context, pending.peer.and_then(|peer| domain.address_of(peer).ok()));
            if let Some(line) = self.inbox.line_of(pending.operation, context) {
                (pending.kind, pending.context) = (OperationKind::Receive, 0);
                list.extend(self.inbox.waiting_in(line).map(|since| {
                    pending.age = now.since(since);
                    Unfinished { pending, address }
                }));
                continue;
            }
            match self.driver.client_of(pending.operation) {
                Some(Client::Caller(caller)) => {
                    pending.age = now.since(self.driver.waiting_since(caller));
                    if self.inbox.slice_watch == Some(pending.operation) {
                        pending.kind = OperationKind::Receive;
                    }
                }
                Some(Client::Ahead) if pending.kind == OperationKind::Peek => continue,
                Some(Client::Backlog | Client::Ahead) => pending.context = 0,
                Some(Client::Call(id)) => {
                    let Some((tag, first)) = self.calls.progress(id) else { continue };
                    if pending.operation != first {
                        continue;
                    } else if pending.kind == OperationKind::Peek {
                        (pending.kind, pending.waits_for) = (OperationKind::Send, Awaited::Answer);
                    }
                    pending.tag = Some(tag.into());
                }
                None => match self.flights.since(context) {
                    Some(_) if !transfers.insert(context) => continue,
                    Some(since) => (pending.context, pending.age) = (0, now.since(since)),
                    None => {}
                },
            }
            list.push(Unfinished { pending, address });
        }
        // A send that the limit holds up waits for whatever the operations that fill it do.
        let ahead =
            Vec::from_iter(list.iter().copied().filter(|it| it.kind != OperationKind::Receive));
        let mut blocker = ahead.first();
        for (send, caller) in self.driver.outbox.sends() {
            if blocker.is_some_and(|it| it.peer != Some(send.to)) {
                blocker = ahead.iter().find(|it| it.peer == Some(send.to)).or(ahead.first());
            }
            let Some(&Unfinished { mut pending, .. }) = blocker else { break };
            (pending.kind, pending.context) = (OperationKind::Send, 0);
            (pending.peer, pending.tag) = (Some(send.to), Some(send.tag));
            pending.operation = Operation::from_bits(0);
            pending.age = now.since(self.driver.waiting_since(caller));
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
        write!(f, "{}, after {:.3} s", self.pending, self.age.as_secs_f64())?;
        self.address.map_or(Ok(()), |address| write!(f, "; the peer is at {address:?}"))
    }
}
