//! A server's requests that its program has yet to see, and those that it turns away.
//!
//! A request is only claimed, so its body stays with its sender or under its sender's credit.

use std::mem;

use cambric_core::{Claim, Error, Options, Peer};
use cambric_hal::{Incarnation, RequestFault};

use super::Node;
use super::backlog::Claimed;
use super::driver::Driver;
use super::header::{Header, Kind};
use super::queue::Queue;
use crate::Domain;

/// What is left to do about a message that is not wanted. A limit may hold either part up.
struct Dismissal {
    refusal: Option<(Peer, Header)>,
    claim: Option<Claim>,
}

pub(super) struct Admitted {
    pub(super) header: Header,
    pub(super) message: Claimed,
    /// The process that asked. Its handle may be a name, which moves on to a successor.
    pub(super) asker: Option<Incarnation>,
}

pub(super) fn process_at(domain: &Domain, peer: Peer) -> Option<Incarnation> {
    domain.address_of(peer).ok()?.incarnation()
}

pub(super) struct Requests {
    pub(super) queue: Queue<Admitted>,
    pub(super) limit: usize,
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
    pub(super) fn admit(&mut self, header: Header, message: Claimed, driver: &mut Driver) {
        let fault = if !self.is_admitting {
            RequestFault::NotAdmitting
        } else if message.envelope.len > self.limit as u64 {
            RequestFault::TooLong
        } else {
            let asker = process_at(&driver.domain, message.envelope.peer);
            return self.queue.push(Admitted { header, message, asker }, driver);
        };
        self.refuse(message.envelope.peer, header, Some(message.claim), fault, driver);
    }

    /// Tells a client that no reply will come, and throws away the body if it was not taken.
    pub(super) fn refuse(
        &mut self,
        client: Peer,
        request: Header,
        claim: Option<Claim>,
        fault: RequestFault,
        driver: &mut Driver,
    ) {
        let refusal = Some((client, Header { kind: Kind::Refusal(fault), ..request }));
        self.dismiss(Dismissal { refusal, claim }, driver);
    }

    /// Throws a message away.
    pub(super) fn discard(&mut self, claim: Claim, driver: &mut Driver) {
        self.dismiss(Dismissal { refusal: None, claim: Some(claim) }, driver);
    }

    /// The claim goes last, so that a client that takes no refusals runs out of credit.
    fn dismiss(&mut self, mut dismissal: Dismissal, driver: &mut Driver) {
        let (domain, endpoint) = driver.engine();
        // Any other error means that there is nobody to tell, or nothing to throw away.
        let is_done = |result| !matches!(result, Err(Error::Busy(_)));
        dismissal.refusal.take_if(|&mut (client, header)| {
            is_done(domain.inject(endpoint, client, None, &[], Options::new().data(header.emit())))
        });
        if dismissal.refusal.is_some()
            || !dismissal.claim.is_none_or(|it| is_done(domain.discard(it)))
        {
            self.held_up.push(dismissal);
            driver.want_review();
        }
    }

    pub(super) fn review(&mut self, driver: &mut Driver) {
        for dismissal in mem::take(&mut self.held_up) {
            self.dismiss(dismissal, driver);
        }
    }
}
