//! Requests and replies.

use std::task::{Poll, ready};
use std::{fmt, mem};

use cambric_core::{Buffer, Error, OperationKind, Options, Peer, Refused};
use cambric_hal::{Incarnation, PeerFault, RequestFault};

use super::Node;
use super::header::{Header, Kind};
use super::memory::{allocate_for, zeroed};
use super::pending::{Intent, Purpose};
use super::requests::{Admitted, is_news_of_loss, process_at};
use super::state::State;
use super::untagged::{Body, Letter};
use crate::Domain;

/// A client's request, whose body has not been taken yet. Dropping it fails the call.
pub struct Request {
    node: Node,
    from: Peer,
    asker: Option<Incarnation>,
    header: Header,
    len: usize,
    body: Option<Body>,
    /// What the client is told if this is dropped.
    excuse: Option<Kind>,
}

impl Node {
    /// The longest request that a node admits, [unless set](Self::set_request_limit): 4 MiB.
    pub const DEFAULT_REQUEST_LIMIT: u32 = 4 << 20;

    /// Sends a request and waits for its reply. It fails if the server does, or with
    /// [`Request`](Error::Request) if that does not reply. A reply that is longer than
    /// [`MAX_ALLOCATION`](Self::MAX_ALLOCATION) is [`Truncated`](Error::Truncated).
    ///
    /// Dropping the future withdraws the request if that can be done, and a late reply is thrown
    /// away. Whether the server acted on it is then unknown.
    pub async fn call(
        &self,
        server: Peer,
        tag: u16,
        body: impl Into<Buffer>,
    ) -> Result<Vec<u8>, Error> {
        let (hub, mut body) = (self.hub(), body.into());
        let len = body.len() as u64;
        let intent = Intent::new(OperationKind::Send, server).tagged(tag).serving(Purpose::Call);
        let mut call = hub.holding(|state, id| {
            if let Some(answer) = state.calls.end(id, &mut state.driver) {
                state.requests.discard(answer, &mut state.driver);
            }
        });
        let answered = hub.wait(|State { calls, driver, speaks_requests, .. }, waker| {
            *speaks_requests = true;
            let begin = || calls.begin(server, tag, mem::take(&mut body), intent);
            let id = *call.held.get_or_insert_with(begin);
            let answer = ready!(calls.poll(id, waker, driver))?;
            calls.end(id, driver);
            call.held = None;
            Poll::Ready(Ok(answer))
        });
        let Letter { header, envelope, body } = answered.await?;
        let mut answer = hub.holding(|state, it| state.requests.discard(it, &mut state.driver));
        answer.held = Some(body);
        let bytes = match self.fetch(intent, &mut answer.held, || allocate_for(&envelope, 0)).await
        {
            // The server's word that it has given up comes after that, and would say the same.
            Err(Error::Abandoned) => return Err(Error::Request(RequestFault::Unanswered)),
            fetched => fetched?,
        };
        let fault = match (header.kind, bytes.first_chunk()) {
            (Kind::Reply, _) => return Ok(bytes),
            (Kind::Refused, _) => RequestFault::Refused,
            (Kind::Unanswered, _) => RequestFault::Unanswered,
            (Kind::NotAdmitting, _) => RequestFault::NotAdmitting,
            (Kind::TooLong, Some(&limit)) => {
                RequestFault::TooLong { len, limit: u32::from_le_bytes(limit) }
            }
            _ => return Err(PeerFault::Misbehaved.into()),
        };
        Err(Error::Request(fault))
    }

    /// The next request, of any client. It is `None` once the node has
    /// [stopped admitting](Self::stop_admitting) and those that it had admitted are taken.
    pub async fn next_request(&self) -> Result<Option<Request>, Error> {
        let hub = self.hub();
        hub.take_turns().await;
        let mut place = hub.holding(|state, it| state.requests.queue.leave(it, &mut state.driver));
        let next = hub.wait(|state, waker| {
            state.driver.check_open()?;
            if !mem::replace(&mut state.speaks_requests, true) {
                state.collect();
            }
            match state.requests.queue.poll(&mut place.held, waker, &mut state.driver) {
                Poll::Pending if !state.requests.is_admitting => Poll::Ready(Ok(None)),
                polled => polled.map(|request| Ok(Some(request))),
            }
        });
        Ok(next.await?.map(|Admitted { letter, asker }| Request {
            node: self.clone(),
            from: letter.envelope.peer,
            asker,
            header: letter.header,
            len: letter.envelope.len as usize,
            body: Some(letter.body),
            excuse: Some(Kind::Refused),
        }))
    }

    /// Sets the longest body of a request. Longer ones are refused as
    /// [`TooLong`](RequestFault::TooLong), and no memory is kept for them.
    pub fn set_request_limit(&self, bytes: u32) {
        if let Ok(mut state) = self.hub().lock() {
            (state.requests.limit, state.speaks_requests) = (bytes, true);
            state.collect();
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
        intent: Intent,
        body: &mut Option<Body>,
        room: impl FnOnce() -> Result<Buffer, Error>,
    ) -> Result<Vec<u8>, Error> {
        let Some(Body::Claimed(claim)) = *body else {
            let Some(Body::Whole(bytes)) = body.take() else {
                return Err(Error::Invalid("the request's body was taken before, or given up"));
            };
            return Ok(bytes);
        };
        let intent = Intent { kind: OperationKind::Receive, ..intent };
        let received = self.run(intent, room()?, |domain, _, buffer| {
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
    /// in a task of the request's own. Dropping the future gives the body up.
    pub async fn body(&mut self) -> Result<Vec<u8>, Error> {
        self.excuse = Some(Kind::Unanswered);
        let intent = self.intent(OperationKind::Receive, Purpose::Body);
        self.node.fetch(intent, &mut self.body, || zeroed(self.len).map(Buffer::from)).await
    }

    /// Sends the reply to the process that asked, and hands the buffer back once it is free.
    pub async fn reply(mut self, body: impl Into<Buffer>) -> Result<Buffer, Refused> {
        self.excuse = Some(Kind::Unanswered);
        let options = Options::new().data(Header { kind: Kind::Reply, ..self.header }.emit());
        // A long request is not finished at its client until it is taken or thrown away.
        if let Some(body) = self.body.take()
            && let Ok(mut state) = self.node.hub().lock()
        {
            let State { requests, driver, .. } = &mut *state;
            requests.discard(body, driver);
        }
        let intent = self.intent(OperationKind::Send, Purpose::Reply);
        let (from, asker) = (self.from, self.asker);
        let check = |domain: &Domain| match process_at(domain, from) {
            Some(process) if Some(process) != asker => Err(PeerFault::Restarted.into()),
            _ => Ok(()),
        };
        let sent = self.node.run(intent, body.into(), |domain, endpoint, buffer| {
            let mut send = |buffer| match check(domain) {
                Ok(()) => domain.send(endpoint, from, None, buffer, options),
                Err(error) => Err(Refused { error, buffer }),
            };
            send(buffer)
                .or_else(|it| if is_news_of_loss(it.error) { send(it.buffer) } else { Err(it) })
        });
        let sent = sent.await?;
        // The send itself may have found a successor, which throws the reply away.
        if let Err(error) = self.node.hub().lock().and_then(|it| check(&it.driver.domain)) {
            return Err(Refused { error, buffer: sent });
        }
        self.excuse = None;
        Ok(sent)
    }

    /// Has the client's call fail as [`Refused`](RequestFault::Refused), without taking the body.
    pub fn refuse(mut self) {
        self.excuse = Some(Kind::Refused);
    }

    fn intent(&self, kind: OperationKind, purpose: Purpose) -> Intent {
        Intent::new(kind, self.from).tagged(self.tag()).serving(purpose)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(kind) = self.excuse
            && let Ok(mut state) = self.node.hub().lock()
        {
            let State { requests, driver, .. } = &mut *state;
            let refusal = Header { kind, ..self.header };
            requests.refuse(self.from, refusal, self.body.take(), driver);
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request(tag {}, {} bytes, from {:?})", self.tag(), self.len, self.from)
    }
}
