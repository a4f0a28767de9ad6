//! Shared receive contexts.
//!
//! The engine matches within one endpoint. So the endpoints of a shared context post no receives:
//! the context claims each message that comes to any of them, and pairs it with one of its own.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use cambric::{AddressVector, Buffer, Claim, CompletionQueue, Endpoint, Error, Options};
use cambric::{Peer, Refused};

use super::entry::{Entry, Failure};
use super::post::{Pattern, Post};
use super::router::{Router, Ticket};
use super::vectors::Vectors;
use super::watch::{Watches, reach};
use crate::abi::*;
use crate::status::{Errno, Result};

/// What a context works on.
pub(crate) struct Parts<'a> {
    pub(super) core: &'a mut cambric::Domain,
    pub(super) router: &'a mut Router,
    pub(super) vectors: &'a mut Vectors,
}

/// An endpoint that takes its receives from the context. They complete in its own queue.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) vector: Option<AddressVector>,
    pub(crate) route: CompletionQueue,
    pub(crate) ticket: Ticket,
}

struct Receive {
    pattern: Pattern,
    /// The peer that its pattern's number stood for when it was posted.
    source: Option<Arc<Peer>>,
    buffer: Buffer,
    post: Post,
}

impl Receive {
    fn accepts(&self, domain: &mut Parts<'_>, arrival: &Arrival) -> bool {
        arrival.suits(domain, self.pattern)
            && self.source.as_deref().is_none_or(|&peer| domain.core.is_inserted(peer))
    }
}

struct Arrival {
    member: Member,
    claim: Claim,
    tag: Option<u64>,
}

impl Arrival {
    /// The engine is asked each time, since the sender may have cancelled it or got a new number.
    fn suits(&self, Parts { core, vectors, .. }: &mut Parts<'_>, pattern: Pattern) -> bool {
        pattern.accepts_tag(self.tag)
            && core.peek_claimed(self.claim).is_some_and(|message| {
                pattern.from == FI_ADDR_UNSPEC
                    || pattern.from == vectors.number_of(core, message.peer)
            })
    }

    fn fail(&self, core: &mut cambric::Domain, post: Post, error: Error) {
        let entry = Entry::failed_receive(post.context, self.tag, Failure::Engine(error));
        self.member.ticket.report(core, entry);
    }
}

#[derive(Default)]
pub(crate) struct SharedContext {
    members: Vec<Member>,
    posted: VecDeque<Receive>,
    unexpected: VecDeque<Arrival>,
    polls_unswept: usize,
    /// Pairs that the engine has yet to take, as it does not at its limit on receives.
    matched: VecDeque<(Arrival, Buffer, Post)>,
    /// By the context of the peek that claimed each.
    claimed: HashMap<usize, Arrival>,
    watches: Watches,
}

impl SharedContext {
    pub(crate) fn join(&mut self, member: Member) {
        self.members.push(member);
    }

    /// Its messages go with it.
    pub(crate) fn leave(&mut self, core: &mut cambric::Domain, endpoint: Endpoint) {
        self.members.retain(|member| member.endpoint != endpoint);
        self.forget_messages(core, endpoint);
    }

    /// The engine drops an endpoint's messages when it shuts down.
    pub(crate) fn forget_messages(&mut self, core: &mut cambric::Domain, endpoint: Endpoint) {
        self.matched.retain(|(arrival, _, post)| {
            let is_lost = arrival.member.endpoint == endpoint;
            if is_lost {
                arrival.fail(core, *post, Error::Cancelled);
            }
            !is_lost
        });
        self.unexpected.retain(|arrival| arrival.member.endpoint != endpoint);
        self.claimed.retain(|_, arrival| arrival.member.endpoint != endpoint);
    }

    fn find(&self, domain: &mut Parts<'_>, pattern: Pattern) -> Option<usize> {
        self.unexpected.iter().position(|arrival| arrival.suits(domain, pattern))
    }

    /// Dials the peer that a pattern is directed at: until then, a name's messages are a stranger's.
    fn dial(&self, domain: &mut Parts<'_>, pattern: Pattern) -> Result<Option<Peer>> {
        if pattern.from == FI_ADDR_UNSPEC {
            return Ok(None);
        }
        let peer = self.peer(domain, pattern.from)?;
        // A failure is reported by the next review.
        let _ = reach(domain.core, self.members.iter().map(|member| member.endpoint), peer);
        Ok(Some(peer))
    }

    /// The peer with this number in the first of its members' address vectors that has one.
    fn peer(&self, Parts { core, vectors, .. }: &mut Parts<'_>, number: u64) -> Result<Peer> {
        let mut own = self.members.iter().filter_map(|member| member.vector);
        let lacking = || Errno::BAD_STATE.because("no enabled endpoint has an address vector");
        let first = vectors.peer(core, own.next().ok_or_else(lacking)?, number);
        own.fold(first, |found, next| found.or_else(|_| vectors.peer(core, next, number)))
    }

    fn take_claimed(&mut self, post: Post) -> Result<Arrival> {
        let unknown = || Errno::INVALID.because("no peek has claimed a message with this context");
        self.claimed.remove(&post.context.address()).ok_or_else(unknown)
    }

    pub(crate) fn receive(
        &mut self,
        domain: &mut Parts<'_>,
        (pattern, buffer): (Pattern, Buffer),
        post: Post,
    ) -> Result {
        let limit = domain.core.limits().receives as usize;
        if self.matched.len() >= limit {
            return Err(Errno::AGAIN);
        }
        let arrival = match post.has(FI_CLAIM) {
            true => Some(self.take_claimed(post)?),
            false => self.find(domain, pattern).and_then(|place| self.unexpected.remove(place)),
        };
        match arrival {
            Some(arrival) => self.matched.push_back((arrival, buffer, post)),
            None if self.posted.len() >= limit => return Err(Errno::AGAIN),
            None => {
                let source = self.dial(domain, pattern)?.map(|peer| self.watches.add(peer));
                self.posted.push_back(Receive { pattern, source, buffer, post });
            }
        }
        self.start_matched(domain);
        Ok(())
    }

    /// Hands pairs to the engine, and says whether it took any.
    fn start_matched(&mut self, Parts { core, router, .. }: &mut Parts<'_>) -> bool {
        let before = self.matched.len();
        while let Some((arrival, buffer, post)) = self.matched.pop_front() {
            let options = Options::new().context(post.context.address() as u64);
            match core.receive_claimed(arrival.claim, buffer, options) {
                Ok(operation) => {
                    let Member { route, mut ticket, .. } = arrival.member;
                    ticket.wants_entry |= post.has(FI_COMPLETION);
                    if let Ok(route) = router.get(route) {
                        route.track(operation, ticket);
                    }
                }
                Err(Refused { error: Error::Busy(_), buffer, .. }) => {
                    self.matched.push_front((arrival, buffer, post));
                    break;
                }
                Err(refused) => arrival.fail(core, post, refused.error),
            }
        }
        self.matched.len() < before
    }

    /// Looks at a message or claims it, or returns it to be discarded. The answer is a completion.
    pub(crate) fn peek(
        &mut self,
        domain: &mut Parts<'_>,
        pattern: Pattern,
        post: Post,
    ) -> Result<Option<Claim>> {
        let place = self.find(domain, pattern).filter(|_| post.has(FI_PEEK));
        let taken = match place {
            Some(place) if post.has(FI_CLAIM | FI_DISCARD) => self.unexpected.remove(place),
            None if !post.has(FI_PEEK) => Some(self.take_claimed(post)?),
            None => {
                self.dial(domain, pattern)?;
                None
            }
            Some(_) => None,
        };
        let found = taken.as_ref().or_else(|| self.unexpected.get(place?));
        let message = found.and_then(|it| domain.core.peek_claimed(it.claim));
        let entry = match message {
            // A discard succeeds even if the sender has given the message up meanwhile.
            None if taken.is_some() => Entry::received(post.context, pattern.tag, None, 0),
            _ => Entry::peeked(post.context, pattern.tag, message),
        };
        self.answer(found.map(|it| &it.member), entry)?;
        match taken {
            Some(arrival) if post.has(FI_DISCARD) => return Ok(Some(arrival.claim)),
            Some(arrival) => drop(self.claimed.insert(post.context.address(), arrival)),
            None => {}
        }
        Ok(None)
    }

    pub(crate) fn cancel(&mut self, context: Void) -> Result {
        let place = self.posted.iter().position(|it| it.post.context.raw() == context.raw());
        let Some(receive) = place.and_then(|place| self.posted.remove(place)) else {
            return Ok(());
        };
        self.answer(None, Entry::failed_receive(context, receive.pattern.tag, Failure::CANCELLED))
    }

    /// An entry that concerns no member goes to the first one's queue.
    fn answer(&self, member: Option<&Member>, entry: Entry) -> Result {
        let queue = member.or(self.members.first()).and_then(|it| it.ticket.queue.as_ref());
        let lacking = || Errno(FI_ENOCQ).because("no endpoint of the shared context is enabled");
        queue.map(|queue| queue.keep(entry)).ok_or_else(lacking)
    }

    fn pair(&mut self, domain: &mut Parts<'_>, arrival: Arrival) {
        let place = self.posted.iter().position(|receive| receive.accepts(domain, &arrival));
        match place.and_then(|place| self.posted.remove(place)) {
            Some(Receive { buffer, post, .. }) => self.matched.push_back((arrival, buffer, post)),
            None => self.unexpected.push_back(arrival),
        }
    }

    fn claim_arrivals(&mut self, domain: &mut Parts<'_>) {
        let kinds = [None, Some(0)].map(|tag| Pattern { from: FI_ADDR_UNSPEC, tag, ignore: !0 });
        for (index, any) in (0..self.members.len()).flat_map(|it| kinds.map(|kind| (it, kind))) {
            let endpoint = self.members[index].endpoint;
            while let Ok(Some((claim, message))) = domain.core.claim(endpoint, any.of_anyone()) {
                let member = self.members[index].clone();
                self.pair(domain, Arrival { member, claim, tag: message.tag });
            }
        }
    }

    /// Frees the messages that their senders have given up, which hold credit, and says whether
    /// there were any. A list of N waits for N polls, so that each poll pays for one message.
    fn sweep(&mut self, core: &mut cambric::Domain) -> bool {
        let before = self.unexpected.len();
        self.polls_unswept += 1;
        if self.polls_unswept >= before {
            self.polls_unswept = 0;
            self.unexpected.retain(|&Arrival { claim, .. }| {
                core.peek_claimed(claim).is_some()
                    || matches!(core.discard(claim), Err(Error::Busy(_)))
            });
        }
        self.unexpected.len() < before
    }

    /// Fails the receives that are directed at these peers, in the first member's queue.
    fn fail_directed(&mut self, core: &mut cambric::Domain, failed: &HashMap<Peer, Error>) -> bool {
        let Some(member) = self.members.first().filter(|_| !failed.is_empty()) else {
            return false;
        };
        self.posted.retain(|Receive { pattern, source, post, .. }| {
            let found = source.as_deref().and_then(|peer| failed.get_key_value(peer));
            let Some((&peer, &error)) = found else { return true };
            let entry = Entry::failed_receive(post.context, pattern.tag, Failure::Engine(error));
            member.ticket.report(core, Entry { peer: Some(peer), ..entry });
            false
        });
        true
    }

    /// What a peer sent before it failed still finds its receive.
    fn match_arrivals(&mut self, domain: &mut Parts<'_>) -> bool {
        let review = self.watches.review(domain.core, self.members.iter().map(|it| it.endpoint));
        if review.has_changed {
            std::mem::take(&mut self.unexpected).into_iter().for_each(|it| self.pair(domain, it));
        }
        self.claim_arrivals(domain);
        let has_failed = self.fail_directed(domain.core, &review.failed);
        self.start_matched(domain) | self.sweep(domain.core) | has_failed | review.has_changed
    }
}

/// Each context, by the number of its endpoint.
#[derive(Default)]
pub(crate) struct SharedReceives(HashMap<u64, SharedContext>);

impl SharedReceives {
    pub(crate) fn get(&mut self, number: u64) -> &mut SharedContext {
        self.0.entry(number).or_default()
    }

    pub(crate) fn close(&mut self, core: &mut cambric::Domain, number: u64) {
        if let Some(context) = self.0.remove(&number) {
            context.watches.end(core);
        }
    }

    /// Says whether any context has moved on.
    pub(super) fn match_arrivals(&mut self, domain: &mut Parts<'_>) -> bool {
        self.0.values_mut().fold(false, |any, context| context.match_arrivals(domain) | any)
    }
}
