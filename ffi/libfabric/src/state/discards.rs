//! Claimed messages that are to be thrown away. That takes a receive, so at the limit they wait.

use std::collections::VecDeque;

use cambric::{Claim, Error};

#[derive(Default)]
pub(crate) struct Discards(VecDeque<Claim>);

impl Discards {
    pub(super) fn add(&mut self, claim: Claim) {
        self.0.push_back(claim);
    }

    /// Says whether any has gone. One whose endpoint has closed has gone already.
    pub(super) fn retry(&mut self, core: &mut cambric::Domain) -> bool {
        let before = self.0.len();
        let mut is_gone = |claim: &mut Claim| !matches!(core.discard(*claim), Err(Error::Busy(_)));
        while self.0.pop_front_if(&mut is_gone).is_some() {}
        self.0.len() < before
    }
}
