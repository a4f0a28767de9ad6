//! A client's calls that await their answers.

use std::task::{Poll, Waker, ready};

use cambric_core::{Buffer, Completion, Error, Match, Operation, Options, Peer};
use foldhash::HashMap;

use super::driver::{Client, Deferred, Driver};
use super::header::{Header, Kind, MAX_ID};
use super::operation::try_post;
use super::pending::Intent;
use super::untagged::{Body, Letter};

struct Call {
    server: Peer,
    header: Header,
    intent: Intent,
    /// It waits for a message that never comes, and so ends when the server fails.
    watch: Option<Operation>,
    request: Sending,
    waker: Option<Waker>,
    outcome: Option<Result<Letter, Error>>,
}

enum Sending {
    HeldUp(Buffer),
    Posted(Operation),
    Ended,
}

pub(super) struct Calls {
    calls: HashMap<u64, Call>,
    /// It starts at random, so that no answer to an earlier process fits a call of this one.
    next_id: u64,
    /// A tag that nobody can know, and so nobody sends.
    unused_tag: u64,
}

impl Calls {
    pub(super) fn new(seed: u128) -> Self {
        Self { calls: HashMap::default(), next_id: seed as u64, unused_tag: (seed >> 64) as u64 }
    }

    /// Numbers a call, which must be [polled](Self::poll) to start, and [ended](Self::end).
    pub(super) fn begin(&mut self, server: Peer, tag: u16, body: Buffer, intent: Intent) -> u64 {
        let id = self.next_id & MAX_ID;
        self.next_id = id + 1;
        let (header, request) = (Header { kind: Kind::Request, tag, id }, Sending::HeldUp(body));
        let call =
            Call { server, header, intent, watch: None, request, waker: None, outcome: None };
        self.calls.insert(id, call);
        id
    }

    /// Posts what the call has yet to, and waits for its reply or refusal.
    pub(super) fn poll(
        &mut self,
        id: u64,
        waker: &Waker,
        driver: &mut Driver,
    ) -> Poll<Result<Letter, Error>> {
        driver.check_open()?;
        let call = self.calls.get_mut(&id).expect("a call is kept until its future ends it");
        if let Some(outcome) = call.outcome.take() {
            return Poll::Ready(outcome);
        }
        driver.deferred.update(&mut call.waker, Some(waker));
        if call.watch.is_none() {
            let never = Match::tag(self.unused_tag).from(call.server);
            let watch = ready!(try_post(
                driver,
                &mut Buffer::empty(),
                |domain, own, room| domain.await_message_into(own, never, room, Options::new()),
                Some(waker),
            ))?;
            driver.keep_for(Client::Call(id), watch);
            call.watch = Some(watch);
        }
        if let Sending::HeldUp(body) = &mut call.request {
            let options = Options::new().data(call.header.emit());
            let send = ready!(try_post(
                driver,
                body,
                |domain, own, body| domain.send(own, call.server, None, body, options),
                Some(waker),
            ))?;
            driver.keep_for(Client::Call(id), send);
            call.request = Sending::Posted(send);
        }
        Poll::Pending
    }

    /// The call's send or its watch has ended.
    pub(super) fn on_completion(&mut self, id: u64, completion: Completion, driver: &mut Driver) {
        driver.deferred.discard(completion.buffer);
        let Some(call) = self.calls.get_mut(&id) else { return };
        if call.watch != Some(completion.operation) {
            call.request = Sending::Ended;
        }
        if let (Err(error), None) = (completion.result, &call.outcome) {
            call.decide(Err(error), &mut driver.deferred);
        }
    }

    /// Gives a reply or a refusal to its call, and returns the body if no call awaits it. An
    /// answer wins against the news that its server has since closed.
    pub(super) fn on_answer(&mut self, answer: Letter, driver: &mut Driver) -> Option<Body> {
        let awaits_it = |call: &&mut Call| {
            !matches!(call.outcome, Some(Ok(_)))
                && driver.domain.is_same_peer(call.server, answer.envelope.peer)
        };
        let Some(call) = self.calls.get_mut(&answer.header.id).filter(awaits_it) else {
            return Some(answer.body);
        };
        call.decide(Ok(answer), &mut driver.deferred);
        None
    }

    /// Forgets a call, and returns the body of an answer that it has not taken.
    pub(super) fn end(&mut self, id: u64, driver: &mut Driver) -> Option<Body> {
        let call = self.calls.remove(&id)?;
        if let Some(watch) = call.watch {
            driver.give_up(watch);
        }
        match call.request {
            Sending::HeldUp(body) => driver.deferred.discard(body),
            Sending::Posted(send) => driver.withdraw(send),
            Sending::Ended => {}
        }
        driver.deferred.wakers.extend(call.waker);
        Some(call.outcome?.ok()?.body)
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Deferred) {
        for call in self.calls.values_mut() {
            deferred.wakers.extend(call.waker.take());
        }
    }

    /// The call, if this is the operation that it waits for first.
    pub(super) fn intent_if_next(&self, id: u64, operation: Operation) -> Option<Intent> {
        let call = self.calls.get(&id)?;
        let next = match call.request {
            Sending::HeldUp(_) => None,
            Sending::Posted(send) => Some(send),
            Sending::Ended => call.watch,
        };
        (next == Some(operation)).then_some(call.intent)
    }

    pub(super) fn held_up(&self) -> impl Iterator<Item = Intent> {
        let calls = self.calls.values().filter(|call| matches!(call.request, Sending::HeldUp(_)));
        calls.map(|call| call.intent)
    }
}

impl Call {
    fn decide(&mut self, outcome: Result<Letter, Error>, deferred: &mut Deferred) {
        self.outcome = Some(outcome);
        deferred.wakers.extend(self.waker.take());
    }
}
