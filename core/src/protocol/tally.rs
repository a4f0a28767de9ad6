//! Counts writes by their immediate data.
//!
//! A counted immediate is matched as a message without bytes would be, with its value for a tag. So
//! one that comes early is kept under its sender's credit, and a tally that names a peer fails with
//! that peer.

use cambric_hal::{Error, Verdict};

use super::Engine;
use crate::events::{OperationKind, Options};
use crate::features::NEED_BULK;
use crate::handles::{Operation, Peer};
use crate::matching::{Class, Content, Match};
use crate::memory::Buffer;

impl Engine {
    pub(crate) fn post_tally(
        &mut self,
        endpoint: u32,
        wanted: Match,
        count: u32,
        options: &Options,
    ) -> Result<Operation, Error> {
        NEED_BULK?;
        if !self.endpoints[endpoint].options.tally_immediates {
            return Err(Error::Invalid("the endpoint's option to tally immediates is off"));
        }
        let shape = (OperationKind::Tally, count as usize);
        Ok(self.post_receive(endpoint, wanted, shape, Buffer::empty(), *options)?)
    }

    /// Counts the immediates that came early, and waits for the rest.
    pub(super) fn start_tally(&mut self, op: u32) {
        let (endpoint, wanted) = (self.ops[op].endpoint, Match::of(&self.ops[op]));
        self.ops[op].set_data(Some(wanted.tag));
        while self.ops[op].room > 0 {
            let Some(arrival) = self.find_unexpected(endpoint, &wanted) else {
                return self.wait_for_message(endpoint, Class::Immediates, op);
            };
            if let Content::Immediate { len, .. } = self.arrivals[arrival].content {
                self.add_to_tally(op, len);
            }
            self.release_arrival(arrival);
        }
        self.finish(op, Ok(()));
    }

    fn add_to_tally(&mut self, op: u32, len: u64) {
        let record = &mut self.ops[op];
        (record.room, record.len) = (record.room - 1, record.len.saturating_add(len));
    }

    /// Counts an immediate whose sender had the credit for it.
    pub(super) fn tally(&mut self, session: u32, peer: Peer, data: u64, len: u64) -> Verdict {
        let endpoint = self.sessions[session].endpoint;
        if let Some(op) = self.find_posted(endpoint, Class::Immediates, (data, peer)) {
            self.charge(session, 0, false);
            self.add_to_tally(op, len);
            if self.ops[op].room == 0 {
                self.finish(op, Ok(()));
            }
            return Verdict::Taken;
        }
        let Some(arrival) = self.store(session, Content::Immediate { data, len }, 0) else {
            return self.no_room(session);
        };
        self.keep_unexpected(arrival);
        Verdict::Taken
    }
}
