//! A transfer, as the device is told it.

use cambric_hal::{AccessFault, Direction, Error, Token, Transfer};
use rdma_core_sys::{
    IBV_SEND_INLINE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
    ibv_send_rdma, ibv_send_wr, ibv_sge,
};

use crate::object::{Batch, MemoryRegion};

/// A transfer that has been accepted and not yet reported.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) token: Token,
    pub(super) direction: Direction,
    local: ibv_sge,
    remote: ibv_send_rdma,
    is_opaque: bool,
}

impl Work {
    pub(super) fn new(transfer: Transfer, token: Token, most: usize) -> Result<Self, Error> {
        if !(1..=most).contains(&transfer.len) {
            return Err(Error::Invalid("a transfer is empty or longer than the port allows"));
        }
        let local_key = transfer.local_key & !MemoryRegion::OPAQUE;
        // A key cut to 32 bits might name another region.
        let (Ok(lkey), Ok(rkey)) = (local_key.try_into(), transfer.remote_key.try_into()) else {
            return Err(AccessFault::Key.into());
        };
        let addr = transfer.start.expose_provenance().get() as u64;
        Ok(Self {
            token,
            direction: transfer.direction,
            local: ibv_sge { addr, length: transfer.len as u32, lkey },
            remote: ibv_send_rdma { remote_addr: transfer.remote_address, rkey },
            is_opaque: local_key != transfer.local_key,
        })
    }

    /// Adds its work request to `batch`.
    pub(super) fn describe(&self, id: u64, max_inline: usize, batch: &mut Batch<ibv_send_wr>) {
        let fits = self.local.length as usize <= max_inline;
        let inline = if fits && !self.is_opaque { IBV_SEND_INLINE } else { 0 };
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
