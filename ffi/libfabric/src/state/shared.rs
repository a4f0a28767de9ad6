//! Shared receive contexts.
//!
//! The engine matches within one endpoint. So the endpoints of a shared context post no receives:
//! the context claims each message that comes to any of them, and pairs it with one of its own.

use std::collections::{HashMap, VecDeque};

use cambric::{Buffer, Claim, CompletionQueue, Endpoint, Error, Options, Peeked, Refused};

use super::entry::{Entry, Failure};
use super::post::{Pattern, Post};
use super::router::{Router, Ticket};
use super::vectors::Vectors;
use crate::abi::*;
use crate::status::{Errno, Result};

/// An endpoint that takes its receives from the context. They complete in its own queue.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) route: CompletionQueue,
    pub(crate) ticket: Ticket,
}

struct Receive {
    pattern: Pattern,
    buffer: Buffer,
    post: Post,
}

struct Arrival {
    member: Member,
    claim: Claim,
    message: Peeked,
    source: u64,
}

impl Arrival {
    fn fail(&self, core: &mut cambric::Domain, post: Post, error: Error) {
        let entry = Entry::failed_receive(post.context, self.message.tag, Failure::Engine(error));
        self.member.ticket.report(core, entry);
    }
}

#[derive(Default)]
pub(crate) struct SharedContext {
    members: Vec<Member>,
    posted: VecDeque<Receive>,
    unexpected: VecDeque<Arrival>,
    /// Pairs that the engine has yet to take, as it does not at its limit on receives.
    matched: VecDeque<(Arrival, Buffer, Post)>,
    /// By the context of the peek that claimed each.
    claimed: HashMap<usize, Arrival>,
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

    fn find(&self, pattern: Pattern) -> Option<usize> {
        self.unexpected.iter().position(|it| pattern.accepts(it.source, it.message.tag))
    }

    fn take_claimed(&mut self, post: Post) -> Result<Arrival> {
        let unknown = || Errno::INVALID.because("no peek has claimed a message with this context");
        self.claimed.remove(&post.context.address()).ok_or_else(unknown)
    }

    pub(crate) fn receive(
        &mut self,
        core: &mut cambric::Domain,
        router: &mut Router,
        (pattern, buffer): (Pattern, Buffer),
        post: Post,
    ) -> Result {
        let limit = core.limits().receives as usize;
        if self.matched.len() >= limit {
            return Err(Errno::AGAIN);
        }
        let arrival = match post.has(FI_CLAIM) {
            true => Some(self.take_claimed(post)?),
            false => self.find(pattern).and_then(|place| self.unexpected.remove(place)),
        };
        match arrival {
            Some(arrival) => self.matched.push_back((arrival, buffer, post)),
            None if self.posted.len() >= limit => return Err(Errno::AGAIN),
            None => self.posted.push_back(Receive { pattern, buffer, post }),
        }
        self.start_matched(core, router);
        Ok(())
    }

    /// Hands pairs to the engine, and says whether it took any.
    fn start_matched(&mut self, core: &mut cambric::Domain, router: &mut Router) -> bool {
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
    pub(crate) fn peek(&mut self, pattern: Pattern, post: Post) -> Result<Option<Claim>> {
        let place = self.find(pattern).filter(|_| post.has(FI_PEEK));
        let taken = match place {
            Some(place) if post.has(FI_CLAIM | FI_DISCARD) => self.unexpected.remove(place),
            None if !post.has(FI_PEEK) => Some(self.take_claimed(post)?),
            _ => None,
        };
        let found = taken.as_ref().or_else(|| self.unexpected.get(place?));
        let entry = Entry::peeked(post.context, pattern.tag, found.map(|it| it.message));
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

    fn match_arrivals(
        &mut self,
        core: &mut cambric::Domain,
        router: &mut Router,
        vectors: &mut Vectors,
    ) -> bool {
        let kinds = [None, Some(0)].map(|tag| Pattern { from: FI_ADDR_UNSPEC, tag, ignore: !0 });
        for (member, any) in self.members.iter().flat_map(|it| kinds.map(|kind| (it, kind))) {
            while let Ok(Some((claim, message))) = core.claim(member.endpoint, any.of_anyone()) {
                let source = vectors.number_of(core, message.peer);
                let arrival = Arrival { member: member.clone(), claim, message, source };
                let place =
                    self.posted.iter().position(|it| it.pattern.accepts(source, message.tag));
                match place.and_then(|place| self.posted.remove(place)) {
                    Some(Receive { buffer, post, .. }) => {
                        self.matched.push_back((arrival, buffer, post));
                    }
                    None => self.unexpected.push_back(arrival),
                }
            }
        }
        self.start_matched(core, router)
    }
}

/// Each context, by the number of its endpoint.
#[derive(Default)]
pub(crate) struct SharedReceives(HashMap<u64, SharedContext>);

impl SharedReceives {
    pub(crate) fn get(&mut self, number: u64) -> &mut SharedContext {
        self.0.entry(number).or_default()
    }

    pub(crate) fn close(&mut self, number: u64) {
        self.0.remove(&number);
    }

    /// Says whether any message found its receive.
    pub(super) fn match_arrivals(
        &mut self,
        core: &mut cambric::Domain,
        router: &mut Router,
        vectors: &mut Vectors,
    ) -> bool {
        self.0.values_mut().fold(false, |any, it| it.match_arrivals(core, router, vectors) | any)
    }
}
