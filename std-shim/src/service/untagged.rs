//! Tells requests and their answers from other untagged messages.
//!
//! A few receives are posted ahead, each with a vector that the engine lengthens to its message. A
//! message that is long, or finds none of them, is only claimed. Its body then stays with its
//! sender, or under its sender's credit.

use cambric_core::{Claim, Completion, Match, OperationKind, Options, Peeked};

use super::backlog::{self, Claimed};
use super::driver::{Client, Driver};
use super::header::{Header, Kind};
use super::state::State;

/// The receives that are posted ahead and the messages that wait in the node are this many in all.
const AHEAD: usize = 16;

pub(super) enum Body {
    Claimed(Claim),
    Whole(Vec<u8>),
}

/// A request or an answer.
pub(super) struct Letter {
    pub(super) header: Header,
    pub(super) envelope: Peeked,
    pub(super) body: Body,
}

impl State {
    /// This must follow the completions, whose messages came before any that is unexpected.
    #[inline(never)]
    pub(super) fn sort_untagged(&mut self) {
        while self.driver.has_unexpected()
            && let Ok(Some(message)) = backlog::claim(Match::untagged(), &mut self.driver)
        {
            let Claimed { claim, envelope } = message;
            match envelope.data.and_then(Header::parse) {
                Some(header) => self.sort(Letter { header, envelope, body: Body::Claimed(claim) }),
                None => {
                    self.inbox.backlog.hold(message, &mut self.driver);
                    self.inbox.announce(&envelope, &mut self.driver);
                }
            }
        }
        if self.posted_ahead < AHEAD {
            self.post_ahead();
        }
    }

    fn post_ahead(&mut self) {
        let most = AHEAD.min(self.driver.domain.limits().receives as usize / 8);
        let waiting = self.requests.len() + self.inbox.backlog.waiting().take(most).count();
        while self.posted_ahead + waiting < most {
            // It gives a poll nothing to do, so no sleeper need be roused.
            let (Driver { domain, own, .. }, room) = (&mut self.driver, Vec::<u8>::new());
            let posted =
                domain.await_message_into(own.endpoint, Match::untagged(), room, Options::new());
            let Ok(receive) = posted else { return };
            self.driver.keep_for(Client::Ahead, receive);
            self.posted_ahead += 1;
        }
    }

    /// A receive that was posted ahead has ended, with a message or without.
    pub(super) fn on_ahead_ended(&mut self, end: Completion) {
        self.posted_ahead -= 1;
        let is_received = end.kind == OperationKind::Receive && end.result.is_ok();
        let header = end.data.and_then(Header::parse).filter(|_| is_received);
        if is_received && header.is_none() {
            return self.inbox.keep_unwanted(end, &mut self.driver);
        }
        self.inbox.take_fetched(end.operation, &mut self.driver);
        if let Some(header) = header {
            let envelope = Peeked::from(&end);
            let body = Body::Whole(end.buffer.with_len(end.len).into_vec());
            self.sort(Letter { header, envelope, body });
        }
    }

    fn sort(&mut self, letter: Letter) {
        let driver = &mut self.driver;
        if letter.header.kind == Kind::Request {
            self.requests.admit(letter, driver);
        } else if let Some(unused) = self.calls.on_answer(letter, driver) {
            self.requests.discard(unused, driver);
        }
    }
}
