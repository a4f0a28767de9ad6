//! A client's calls that await their answers.

use std::task::{Poll, Waker};

use cambric_core::{Completion, Error, Match, Operation, Options, Peer};
use foldhash::HashMap;

use super::driver::{Client, Deferred, Driver};
use super::header::{Header, Kind, MAX_ID};
use super::untagged::{Body, Letter};

struct Call {
    server: Peer,
    tag: u16,
    /// It waits for a message that never comes, and so ends when the server fails.
    watch: Operation,
    send: Option<Operation>,
    waker: Option<Waker>,
    outcome: Option<Result<Letter, Error>>,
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

    /// Starts to watch the server, and returns the header of the request.
    pub(super) fn begin(
        &mut self,
        server: Peer,
        tag: u16,
        driver: &mut Driver,
    ) -> Result<Header, Error> {
        let (domain, endpoint) = driver.posting()?;
        let never = Match::tag(self.unused_tag).from(server);
        let watch = domain.await_message(endpoint, never, Options::new())?;
        let id = self.next_id & MAX_ID;
        self.next_id = id + 1;
        driver.keep_for(Client::Call(id), watch);
        self.calls.insert(id, Call { server, tag, watch, send: None, waker: None, outcome: None });
        Ok(Header { kind: Kind::Request, tag, id })
    }

    pub(super) fn on_sent(&mut self, id: u64, send: Operation, driver: &mut Driver) {
        driver.keep_for(Client::Call(id), send);
        self.calls.entry(id).and_modify(|call| call.send = Some(send));
    }

    /// The call's send or its watch has ended.
    pub(super) fn on_completion(&mut self, id: u64, completion: Completion, driver: &mut Driver) {
        driver.deferred.discard(completion.buffer);
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.send.take_if(|send| *send == completion.operation);
        if let (Err(error), None) = (completion.result, &call.outcome) {
            call.decide(Err(error), &mut driver.deferred);
        }
    }

    /// Gives a reply or a refusal to its call, and returns the body if that has no use for it. An
    /// answer wins against the news that its server has since closed.
    pub(super) fn on_answer(
        &mut self,
        header: Header,
        answer: Letter,
        driver: &mut Driver,
    ) -> Option<Body> {
        let awaits_it = |call: &&mut Call| {
            !matches!(call.outcome, Some(Ok(_)))
                && driver.domain.is_same_peer(call.server, answer.envelope.peer)
        };
        let Some(call) = self.calls.get_mut(&header.id).filter(awaits_it) else {
            return Some(answer.body);
        };
        if let Kind::Refusal(fault) = header.kind {
            call.decide(Err(Error::Request(fault)), &mut driver.deferred);
            return Some(answer.body);
        }
        call.decide(Ok(answer), &mut driver.deferred);
        None
    }

    /// Once this is ready, the call must be [ended](Self::end).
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
        Poll::Pending
    }

    /// Forgets a call, and returns the body of a reply that it has not taken.
    pub(super) fn end(&mut self, id: u64, driver: &mut Driver) -> Option<Body> {
        let call = self.calls.remove(&id)?;
        driver.give_up(call.watch);
        if let Some(send) = call.send {
            driver.withdraw(send);
        }
        driver.deferred.wakers.extend(call.waker);
        Some(call.outcome?.ok()?.body)
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Deferred) {
        for call in self.calls.values_mut() {
            deferred.wakers.extend(call.waker.take());
        }
    }

    /// A call's tag, and the operation that it waits for first.
    pub(super) fn progress(&self, id: u64) -> Option<(u16, Operation)> {
        self.calls.get(&id).map(|call| (call.tag, call.send.unwrap_or(call.watch)))
    }
}

impl Call {
    fn decide(&mut self, outcome: Result<Letter, Error>, deferred: &mut Deferred) {
        self.outcome = Some(outcome);
        deferred.wakers.extend(self.waker.take());
    }
}
