//! A server's requests that its program has yet to see, and those that it turns away.

use std::mem;

use cambric_core::{Error, Options, Peer, PeerFault};
use cambric_hal::Incarnation;

use super::Node;
use super::driver::Driver;
use super::header::{Header, Kind};
use super::queue::Queue;
use super::untagged::{Body, Letter};
use crate::Domain;

/// What is left to do about a message that is not wanted. A limit may hold either part up.
struct Dismissal {
    refusal: Option<Refusal>,
    body: Option<Body>,
}

struct Refusal {
    client: Peer,
    header: Header,
    limit: u32,
}

pub(super) struct Admitted {
    pub(super) letter: Letter,
    /// The process that asked. Its handle may be a name, which moves on to a successor.
    pub(super) asker: Option<Incarnation>,
}

pub(super) fn process_at(domain: &Domain, peer: Peer) -> Option<Incarnation> {
    domain.address_of(peer).ok()?.incarnation()
}

/// Whether an answer was refused only to report that earlier messages may be lost. It must then be
/// posted again, since its call would wait for ever.
pub(super) fn is_news_of_loss(error: Error) -> bool {
    let is_news = error == PeerFault::Lost.into();
    if is_news {
        log::warn!("earlier messages to a client may be lost");
    }
    is_news
}

pub(super) struct Requests {
    pub(super) queue: Queue<Admitted>,
    pub(super) limit: u32,
    pub(super) is_admitting: bool,
    held_up: Vec<Dismissal>,
}

impl Default for Requests {
    fn default() -> Self {
        Self {
            queue: Queue::default(),
            limit: Node::DEFAULT_REQUEST_LIMIT,
            is_admitting: true,
            held_up: Vec::new(),
        }
    }
}

impl Requests {
    pub(super) fn admit(&mut self, letter: Letter, driver: &mut Driver) {
        let client = letter.envelope.peer;
        let kind = if !self.is_admitting {
            Kind::NotAdmitting
        } else if letter.envelope.len > self.limit.into() {
            Kind::TooLong
        } else {
            let asker = process_at(&driver.domain, client);
            return self.queue.push(Admitted { letter, asker }, driver);
        };
        self.refuse(client, Header { kind, ..letter.header }, Some(letter.body), driver);
    }

    /// Tells a client that no reply will come, and throws away the body if it was not taken.
    pub(super) fn refuse(
        &mut self,
        client: Peer,
        refusal: Header,
        body: Option<Body>,
        driver: &mut Driver,
    ) {
        let refusal = Some(Refusal { client, header: refusal, limit: self.limit });
        self.dismiss(Dismissal { refusal, body }, driver);
    }

    /// Throws a message away.
    pub(super) fn discard(&mut self, body: Body, driver: &mut Driver) {
        self.dismiss(Dismissal { refusal: None, body: Some(body) }, driver);
    }

    /// A claim goes last, so that a client that takes no refusals runs out of credit.
    fn dismiss(&mut self, mut dismissal: Dismissal, driver: &mut Driver) {
        let (domain, endpoint) = driver.engine();
        // Any other error means that there is nobody to tell, or nothing to throw away.
        let is_done = |result| !matches!(result, Err(Error::Busy(_)));
        dismissal.refusal.take_if(|&mut Refusal { client, header, limit }| {
            let options = Options::new().data(header.emit());
            let mut inject =
                || domain.inject(endpoint, client, None, &limit.to_le_bytes(), options);
            is_done(inject().or_else(|it| if is_news_of_loss(it) { inject() } else { Err(it) }))
        });
        let is_thrown_away = |body: &Body| match *body {
            Body::Claimed(claim) => is_done(domain.discard(claim)),
            Body::Whole(_) => true,
        };
        if dismissal.refusal.is_some() || !dismissal.body.as_ref().is_none_or(is_thrown_away) {
            self.held_up.push(dismissal);
            driver.want_review();
        }
    }

    /// How many requests it holds, seen to or not.
    pub(super) fn len(&self) -> usize {
        self.queue.items.len() + self.held_up.len()
    }

    pub(super) fn review(&mut self, driver: &mut Driver) {
        for dismissal in mem::take(&mut self.held_up) {
            self.dismiss(dismissal, driver);
        }
    }
}
