//! A transfer, as the device is told it.

use cambric_hal::{Direction, Error, Registration, Token, Transfer};
use rdma_core_sys::{
    IBV_SEND_INLINE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
    ibv_send_rdma, ibv_send_wr, ibv_sge,
};

use crate::object::{Batch, narrow};

/// A transfer that has been accepted and not yet reported.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) token: Token,
    pub(super) direction: Direction,
    local: ibv_sge,
    remote: ibv_send_rdma,
    /// Whether the CPU can read the bytes at `local`.
    is_plain: bool,
}

impl Work {
    pub(super) fn new(transfer: Transfer, token: Token, most: usize) -> Result<Self, Error> {
        if !(1..=most).contains(&transfer.len) {
            return Err(Error::Invalid("a transfer is empty or longer than the port allows"));
        }
        let (lkey, addr) =
            narrow(transfer.local_key, transfer.start.expose_provenance().get() as u64);
        let (rkey, remote_addr) =
            narrow(Registration::key_for_transfers(transfer.remote_key), transfer.remote_address);
        Ok(Self {
            token,
            direction: transfer.direction,
            local: ibv_sge { addr, length: transfer.len as u32, lkey },
            remote: ibv_send_rdma { remote_addr, rkey },
            is_plain: transfer.local_key == lkey.into(),
        })
    }

    /// Adds its work request to `batch`.
    pub(super) fn describe(&self, id: u64, max_inline: usize, batch: &mut Batch<ibv_send_wr>) {
        let fits = self.local.length as usize <= max_inline;
        let inline = if fits && self.is_plain { IBV_SEND_INLINE } else { 0 };
        let request = batch.push(self.local);
        let (opcode, flags, immediate) = match self.direction {
            Direction::Read => (IBV_WR_RDMA_READ, 0, 0),
            Direction::Write { immediate: None } => (IBV_WR_RDMA_WRITE, inline, 0),
            Direction::Write { immediate: Some(data) } => {
                (IBV_WR_RDMA_WRITE_WITH_IMM, inline, data.to_be())
            }
        };
        request.wr_id = id;
        request.wr.rdma = self.remote;
        request.opcode = opcode;
        request.send_flags = flags;
        request.imm_data = immediate;
    }
}
