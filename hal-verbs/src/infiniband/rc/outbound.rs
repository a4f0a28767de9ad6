//! Our transfers to one peer, and the queue pair that carries them.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use cambric_hal::{AccessFault, Direction, Error, Instant, PeerFault, PeerSlot, Token};
use rdma_core_sys::{
    IBV_WC_BAD_RESP_ERR, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR,
    IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR, IBV_WC_RETRY_EXC_ERR,
    IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, ibv_send_wr,
};

use super::pair::Pair;
use super::work::Work;
use crate::object::Batch;

/// Transfers that have ended, and wait to be reported.
pub(super) type Ended = VecDeque<(Token, Result<(), Error>)>;

#[derive(Default)]
pub(super) enum State {
    #[default]
    Idle,
    Dialling {
        pair: Pair,
        gives_up: Instant,
    },
    Connected(Pair),
    /// No pair could be made, and none is tried before this time.
    Unavailable(Instant),
}

#[derive(Default)]
pub(super) struct Outbound {
    pub(super) state: State,
    /// Whether a transfer has been asked for since the last sweep for idle pairs.
    pub(super) was_used: bool,
    /// Oldest first. The device finishes them in this order.
    transfers: VecDeque<Work>,
    /// How many of them have been posted.
    posted: u32,
    /// The serial number of the oldest. A number is not reused, even by the slot's next peer, so
    /// a completion that outlives its queue pair matches nothing.
    first_serial: u32,
}

impl Outbound {
    pub(super) fn len(&self) -> usize {
        self.transfers.len()
    }

    pub(super) fn push(&mut self, work: Work) {
        self.transfers.push_back(work);
    }

    /// Posts every transfer that has not been, asking for one completion in each batch.
    ///
    /// # Safety
    /// Each transfer's memory stays valid until it has ended.
    pub(super) unsafe fn post(
        &mut self,
        peer: PeerSlot,
        batch: &mut Batch<ibv_send_wr>,
    ) -> Result<(), Error> {
        let State::Connected(pair) = &self.state else { return Ok(()) };
        while let Some(work) = self.transfers.get(self.posted as usize) {
            let serial = self.first_serial.wrapping_add(self.posted);
            work.describe(u64::from(peer.0) << 32 | u64::from(serial), pair.max_inline, batch);
            self.posted += 1;
            if batch.is_full() || self.posted as usize == self.transfers.len() {
                batch.signal_last();
                // SAFETY: a posted transfer ends only at a completion or without its queue pair.
                unsafe { batch.post(pair.queue.raw())? };
            }
        }
        Ok(())
    }

    /// The peer and serial number that a completion names.
    pub(super) fn identify(id: u64) -> (PeerSlot, u32) {
        (PeerSlot((id >> 32) as u32), id as u32)
    }

    /// Whether this transfer is on the present queue pair.
    pub(super) fn has_posted(&self, serial: u32) -> bool {
        serial.wrapping_sub(self.first_serial) < self.posted
    }

    pub(super) fn has_posted_a_write(&self) -> bool {
        self.transfers.iter().take(self.posted as usize).any(|it| it.direction != Direction::Read)
    }

    /// Ends a posted transfer, and those before it, which succeeded. False if there is none.
    pub(super) fn finish(
        &mut self,
        serial: u32,
        result: Result<(), Error>,
        ended: &mut Ended,
    ) -> bool {
        if !self.has_posted(serial) {
            return false;
        }
        let earlier = serial.wrapping_sub(self.first_serial);
        for (at, work) in (0..).zip(self.transfers.drain(..=earlier as usize)) {
            ended.push_back((work.token, if at == earlier { result } else { Ok(()) }));
        }
        self.posted -= earlier + 1;
        self.first_serial = serial.wrapping_add(1);
        true
    }

    /// Destroys the queue pair. What was posted will be posted again on the next.
    pub(super) fn disconnect(&mut self) {
        self.first_serial = self.first_serial.wrapping_add(self.posted);
        self.state = State::Idle;
        self.posted = 0;
    }

    /// Destroys the queue pair and fails every transfer.
    pub(super) fn abort(&mut self, cause: Error, ended: &mut Ended) {
        self.disconnect();
        ended.extend(self.transfers.drain(..).map(|work| (work.token, Err(cause))));
    }

    /// Cancels the transfers under `token` that have not been posted.
    pub(super) fn recall(&mut self, token: Token, ended: &mut Ended) {
        let (mut at, posted) = (0, self.posted);
        self.transfers.retain(|work| {
            at += 1;
            let stays = at <= posted || work.token != token;
            ended.extend((!stays).then_some((token, Err(Error::Cancelled))));
            stays
        });
    }
}

/// What a failed completion's status means.
pub(super) fn failure(status: u32) -> Error {
    let what = match status {
        // The device does not say which of key, range and rights was wrong.
        IBV_WC_REM_ACCESS_ERR => return AccessFault::Key.into(),
        IBV_WC_RETRY_EXC_ERR => return PeerFault::Dead.into(),
        IBV_WC_RNR_RETRY_EXC_ERR => return PeerFault::NotReady.into(),
        IBV_WC_BAD_RESP_ERR => return PeerFault::Misbehaved.into(),
        IBV_WC_LOC_LEN_ERR => "the transfer is too long for the RDMA device",
        IBV_WC_LOC_PROT_ERR => "the local buffer is not registered for this transfer",
        IBV_WC_LOC_QP_OP_ERR => "the transfer has no route, or its local buffer is not registered",
        IBV_WC_WR_FLUSH_ERR => "the RDMA connection failed, and the transfer may be incomplete",
        IBV_WC_REM_INV_REQ_ERR => "the peer's RDMA device found the request invalid",
        IBV_WC_REM_OP_ERR => "the peer's RDMA device could not carry out the request",
        _ => "the RDMA device failed the transfer",
    };
    Error::Device { what, code: status as i32 }
}
