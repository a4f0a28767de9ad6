//! Requests and replies.

use std::fmt;
use std::task::{Poll, ready};

use cambric_core::{Buffer, Error, Options, Peer, Refused};
use cambric_hal::{Incarnation, PeerFault, RequestFault};

use super::Node;
use super::header::{Header, Kind};
use super::memory::{allocate_for, zeroed};
use super::operation::try_post;
use super::requests::{Admitted, process_at};
use super::state::State;
use super::untagged::{Body, Letter};
use crate::Domain;

/// A client's request, whose body has not been taken yet. Dropping it refuses it.
pub struct Request {
    node: Node,
    from: Peer,
    asker: Option<Incarnation>,
    header: Header,
    len: usize,
    body: Option<Body>,
    is_answered: bool,
}

impl Node {
    /// The longest request that a node admits, [unless set](Self::set_request_limit): 4 MiB.
    pub const DEFAULT_REQUEST_LIMIT: usize = 4 << 20;

    /// Sends a request and waits for its reply. It fails if the server does, or with
    /// [`Request`](Error::Request) if that refuses.
    ///
    /// Dropping the future withdraws the request if that can be done, and a late reply is thrown
    /// away. Whether the server acted on it is then unknown.
    pub async fn call(
        &self,
        server: Peer,
        tag: u16,
        body: impl Into<Buffer>,
    ) -> Result<Vec<u8>, Error> {
        let (hub, mut body, mut is_sent) = (self.hub(), body.into(), false);
        let mut call = hub.holding(|state, header: Header| {
            if let Some(reply) = state.calls.end(header.id, &mut state.driver) {
                state.requests.discard(reply, &mut state.driver);
            }
        });
        let answered = hub.wait(|state, waker| {
            let (calls, driver) = (&mut state.calls, &mut state.driver);
            state.speaks_requests = true;
            let header = match call.held.map_or_else(|| calls.begin(server, tag, driver), Ok) {
                Err(Error::Busy(_)) => return driver.retry_later(Some(waker)),
                header => *call.held.insert(header?),
            };
            if let Poll::Ready(outcome) = calls.poll(header.id, waker, driver) {
                call.held = None;
                calls.end(header.id, driver);
                return Poll::Ready(outcome);
            }
            if !is_sent {
                let options = Options::new().data(header.emit());
                let send = ready!(try_post(
                    driver,
                    &mut body,
                    |domain, endpoint, body| domain.send(endpoint, server, None, body, options),
                    Some(waker),
                ))?;
                calls.on_sent(header.id, send, driver);
                is_sent = true;
            }
            Poll::Pending
        });
        let Letter { envelope, body } = answered.await?;
        let mut reply = hub.holding(|state, it| state.requests.discard(it, &mut state.driver));
        reply.held = Some(body);
        self.fetch(&mut reply.held, || Ok(allocate_for(&envelope))).await
    }

    /// The next request, of any client. It is `None` once the node has
    /// [stopped admitting](Self::stop_admitting) and those that it had admitted are taken.
    pub async fn next_request(&self) -> Result<Option<Request>, Error> {
        let hub = self.hub();
        hub.take_turns().await;
        let mut place = hub.holding(|state, it| state.requests.queue.leave(it, &mut state.driver));
        let next = hub.wait(|state, waker| {
            state.driver.check_open()?;
            if !std::mem::replace(&mut state.speaks_requests, true) {
                state.collect();
            }
            match state.requests.queue.poll(&mut place.held, waker, &mut state.driver) {
                Poll::Pending if !state.requests.is_admitting => Poll::Ready(Ok(None)),
                polled => polled.map(|request| Ok(Some(request))),
            }
        });
        Ok(next.await?.map(|Admitted { header, letter, asker }| Request {
            node: self.clone(),
            from: letter.envelope.peer,
            asker,
            header,
            len: letter.envelope.len as usize,
            body: Some(letter.body),
            is_answered: false,
        }))
    }

    /// Sets the longest body of a request. Longer ones are refused as
    /// [`TooLong`](RequestFault::TooLong), and no memory is kept for them.
    pub fn set_request_limit(&self, bytes: usize) {
        if let Ok(mut state) = self.hub().lock() {
            state.requests.limit = bytes;
        }
    }

    /// Refuses further requests as [`NotAdmitting`](RequestFault::NotAdmitting). Those that have
    /// come can still be taken and replied to.
    pub fn stop_admitting(&self) {
        let Ok(mut state) = self.hub().lock() else { return };
        let state = &mut *state;
        state.speaks_requests = true;
        state.collect();
        state.requests.is_admitting = false;
        state.requests.queue.takers.wake_all(&mut state.driver.deferred);
    }

    /// Takes a body. One that is claimed is received into `room`, and taken once the engine has it.
    async fn fetch(
        &self,
        body: &mut Option<Body>,
        room: impl FnOnce() -> Result<Buffer, Error>,
    ) -> Result<Vec<u8>, Error> {
        let Some(Body::Claimed(claim)) = *body else {
            let Some(Body::Whole(bytes)) = body.take() else {
                return Err(Error::Invalid("the request's body was taken before"));
            };
            return Ok(bytes);
        };
        let received = self.run(room()?, |domain, _, buffer| {
            domain.receive_claimed(claim, buffer, Options::new()).inspect(|_| *body = None)
        });
        Ok(received.await?.into_vec())
    }
}

#[expect(clippy::len_without_is_empty, reason = "a request is more than its body")]
impl Request {
    /// The client.
    pub fn from(&self) -> Peer {
        self.from
    }

    /// The tag that the client chose.
    pub fn tag(&self) -> u16 {
        self.header.tag
    }

    /// The length of the body.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Takes the body, once. A long one comes only as fast as its client sends it, so await this
    /// in a task of the request's own.
    pub async fn body(&mut self) -> Result<Vec<u8>, Error> {
        self.node.fetch(&mut self.body, || zeroed(self.len).map(Buffer::from)).await
    }

    /// Sends the reply to the process that asked, and hands the buffer back once it is free.
    pub async fn reply(mut self, body: impl Into<Buffer>) -> Result<Buffer, Refused> {
        let options = Options::new().data(Header { kind: Kind::Reply, ..self.header }.emit());
        // A long request is not finished at its client until it is taken or thrown away.
        self.dismiss(false);
        let (from, asker) = (self.from, self.asker);
        let check = |domain: &Domain| match process_at(domain, from) {
            Some(process) if Some(process) != asker => Err(PeerFault::Restarted.into()),
            _ => Ok(()),
        };
        let sent = self.node.run(body.into(), |domain, endpoint, buffer| match check(domain) {
            Ok(()) => domain.send(endpoint, from, None, buffer, options),
            Err(error) => Err(Refused { error, buffer }),
        });
        let sent = sent.await?;
        // The send itself may have found a successor, which throws the reply away.
        if let Err(error) = self.node.hub().lock().and_then(|it| check(&it.driver.domain)) {
            return Err(Refused { error, buffer: sent });
        }
        self.is_answered = true;
        Ok(sent)
    }

    /// Has the client's call fail as [`Refused`](RequestFault::Refused), without taking the body.
    pub fn refuse(self) {}

    fn dismiss(&mut self, refuses: bool) {
        if !refuses && self.body.is_none() {
            return;
        }
        let Ok(mut state) = self.node.hub().lock() else { return };
        let State { requests, driver, .. } = &mut *state;
        match self.body.take() {
            Some(body) if !refuses => requests.discard(body, driver),
            body => requests.refuse(self.from, self.header, body, RequestFault::Refused, driver),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.dismiss(!self.is_answered);
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request(tag {}, {} bytes, from {:?})", self.tag(), self.len, self.from)
    }
}
