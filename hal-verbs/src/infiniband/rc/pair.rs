//! Makes one reliable queue pair and connects it to another.

use core::time::Duration;

use cambric_hal::Error;
use rdma_core_sys::{
    IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_QP_ACCESS_FLAGS, IBV_QP_AV,
    IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER,
    IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY,
    IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QP_TIMEOUT, IBV_QPS_INIT, IBV_QPS_RTR,
    IBV_QPS_RTS, IBV_QPT_RC, ibv_qp_attr, ibv_qp_cap,
};

use crate::infiniband::Port;
use crate::infiniband::handles::Remote;
use crate::infiniband::queues::create_pair;
use crate::object::{CompletionQueue, QueuePair, SharedReceiveQueue};

const MAX_INLINE: u32 = 64;
/// Queue-pair and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
const MAX_READS: i32 = 16;
/// The most that the field holds.
pub(super) const MAX_RETRIES: u8 = 7;
const RETRY_NOT_READY_FOREVER: u8 = 7;
/// The code for 0.64 ms.
const NOT_READY_PAUSE: u8 = 12;

/// What one end of a connection must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminal {
    /// The queue pair's number.
    pub qpn: u32,
    /// The sequence number of its first packet.
    pub psn: u32,
    /// Its port's MTU, as an `IBV_MTU_` constant.
    pub mtu: u8,
    /// How many reads it can have in progress.
    pub reads: u8,
}

/// A reliable queue pair.
pub(super) struct Pair {
    pub(super) queue: QueuePair,
    pub(super) terminal: Terminal,
    pub(super) max_inline: usize,
}

impl Pair {
    /// An end that posts up to `depth` transfers, or with no depth an end that serves them.
    pub(super) fn new(
        port: &Port,
        depth: Option<u32>,
        psn: u32,
        queues: [&CompletionQueue; 2],
        shared: &SharedReceiveQueue,
    ) -> Result<Self, Error> {
        let cap = ibv_qp_cap {
            max_send_wr: depth.unwrap_or(1),
            max_send_sge: 1,
            max_inline_data: depth.map_or(0, |_| MAX_INLINE),
            ..Default::default()
        };
        let (queue, max_inline) = create_pair(port, IBV_QPT_RC, cap, queues, Some(shared))?;
        let serves = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        let init = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: port.config().partition_index,
            port_num: port.info().port,
            qp_access_flags: depth.map_or(serves, |_| 0),
            ..Default::default()
        };
        queue.modify(init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        let device = port.device();
        let terminal = Terminal {
            qpn: queue.number(),
            psn: psn & NUMBER_MASK,
            mtu: port.attributes().active_mtu as u8,
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(1, MAX_READS) as u8,
        };
        Ok(Self { queue, terminal, max_inline })
    }

    /// Makes it ready to exchange packets with `other`, on the port `remote`.
    pub(super) fn connect(
        &self,
        port: &Port,
        remote: Remote,
        other: Terminal,
        (ack_timeout, retries): (Duration, u8),
    ) -> Result<(), Error> {
        let reads = other.reads.clamp(1, self.terminal.reads);
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: port.route(remote.0, remote.1),
            path_mtu: other.mtu.clamp(1, self.terminal.mtu).into(),
            dest_qp_num: other.qpn & NUMBER_MASK,
            rq_psn: other.psn & NUMBER_MASK,
            max_dest_rd_atomic: reads,
            min_rnr_timer: NOT_READY_PAUSE,
            sq_psn: self.terminal.psn,
            max_rd_atomic: reads,
            retry_cnt: retries,
            rnr_retry: RETRY_NOT_READY_FOREVER,
            timeout: timeout_code(ack_timeout),
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.queue.modify(attributes, IBV_QP_STATE | path | receiving)?;
        attributes.qp_state = IBV_QPS_RTS;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        let retrying = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
        self.queue.modify(attributes, IBV_QP_STATE | sending | retrying)
    }
}

/// The wait for one acknowledgement, such that all the tries together take about `silence`.
pub(super) fn ack_timeout_for(silence: Option<Duration>) -> Duration {
    let (shortest, longest) = (Duration::from_millis(70), Duration::from_secs(5));
    silence
        .map_or(longest, |silence| silence / (u32::from(MAX_RETRIES) + 1))
        .clamp(shortest, longest)
}

/// The field means 4.096 µs times a power of two, except that 0 means never.
fn timeout_code(timeout: Duration) -> u8 {
    (timeout.as_nanos() / 4096).max(2).ilog2().min(31) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ack_timeout_follows_the_silence_timeout_and_is_never_infinite() {
        let code =
            |seconds: Option<u64>| timeout_code(ack_timeout_for(seconds.map(Duration::from_secs)));
        assert_eq!([Some(0), Some(10), Some(u64::MAX), None].map(code), [14, 18, 20, 20]);
        assert_eq!([Duration::ZERO, Duration::MAX].map(timeout_code), [1, 31]);
    }
}
