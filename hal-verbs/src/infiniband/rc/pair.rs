//! Makes reliable queue pairs, and connects them to others.

use core::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use core::time::Duration;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use cambric_hal::{Error, Path, PeerFault, Policy};
use rdma_core_sys::{
    IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_QP_ACCESS_FLAGS, IBV_QP_AV,
    IBV_QP_DEST_QPN, IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER,
    IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY,
    IBV_QP_RQ_PSN, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QP_TIMEOUT, IBV_QPS_INIT, IBV_QPS_RTR,
    IBV_QPS_RTS, IBV_QPT_RC, ibv_qp_attr, ibv_qp_cap,
};

use super::ConnectionsConfig;
use crate::infiniband::Port;
use crate::infiniband::queues::create_pair;
use crate::object::{CompletionQueue, QueuePair, SharedReceiveQueue};

const MAX_INLINE: u32 = 64;
/// Queue-pair and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
const MAX_READS: i32 = 16;
/// The most that the field holds.
pub(super) const MAX_RETRIES: u8 = 7;
/// Its vendor's number.
const SOFT_ROCE: u32 = 0xff_ffff;
/// Four ticks of the usual kernel's timer.
const SOFT_WIRE_TIMEOUT: Duration = Duration::from_millis(16);
const RETRY_NOT_READY_FOREVER: u8 = 7;
/// The code for 0.64 ms.
const NOT_READY_PAUSE: u8 = 12;

/// What one end of a connection must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terminal {
    /// The queue pair's number.
    pub(super) qpn: u32,
    /// The sequence number of its first packet.
    pub(super) psn: u32,
    /// Its port's MTU, as an `IBV_MTU_` constant.
    pub(super) mtu: u8,
    /// How many reads it can have in progress.
    pub(super) reads: u8,
}

/// A reliable queue pair.
pub(super) struct Pair {
    pub(super) queue: QueuePair,
    pub(super) terminal: Terminal,
    pub(super) max_inline: usize,
    _receives: Arc<SharedReceiveQueue>,
}

/// What all the reliable pairs of a port are made from.
pub(super) struct Pairs {
    port: Port,
    /// For transfers, and for immediates.
    queues: [CompletionQueue; 2],
    pub(super) receives: Arc<SharedReceiveQueue>,
    config: ConnectionsConfig,
    timeout_code: AtomicU8,
    next_psn: AtomicU32,
}

impl Pairs {
    pub(super) fn new(
        port: &Port,
        config: &ConnectionsConfig,
        queues: [&CompletionQueue; 2],
        receives: SharedReceiveQueue,
    ) -> Self {
        let pairs = Self {
            port: port.clone(),
            queues: queues.map(Clone::clone),
            receives: Arc::new(receives),
            config: *config,
            timeout_code: AtomicU8::new(0),
            next_psn: AtomicU32::new(RandomState::new().hash_one(0) as u32),
        };
        pairs.set_policy(Policy::DEFAULT);
        pairs
    }

    pub(super) fn set_policy(&self, policy: Policy) {
        let mut timeout = ack_timeout_for(policy.silence_timeout);
        if self.never_gives_up() {
            timeout = timeout.min(Duration::from_secs(1));
        }
        self.timeout_code.store(timeout_code(timeout), Relaxed);
    }

    /// If so, a long wait for each acknowledgement gains nothing.
    fn never_gives_up(&self) -> bool {
        (self.port.device().vendor_id, self.config.retries) == (SOFT_ROCE, MAX_RETRIES)
    }

    /// Whether this is Soft-RoCE, and its packets to `path` leave the port and so can be lost.
    pub(super) fn is_soft_wire(&self, path: &Path) -> bool {
        self.port.device().vendor_id == SOFT_ROCE
            && !matches!(path, Path::Verbs { gid, .. } if *gid == self.port.info().gid.octets())
    }

    fn timeout_code_to(&self, path: &Path) -> u8 {
        let brief = (self.is_soft_wire(path) && self.never_gives_up()).then_some(SOFT_WIRE_TIMEOUT);
        self.config.ack_timeout.or(brief).map_or(self.timeout_code.load(Relaxed), timeout_code)
    }

    /// How many there are. Each holds the shared receive queue.
    pub(super) fn count(&self) -> usize {
        Arc::strong_count(&self.receives) - 1
    }

    /// An end that posts up to `depth` transfers, or with no depth an end that serves them.
    pub(super) fn make(&self, depth: Option<u32>) -> Result<Pair, Error> {
        if self.count() >= self.config.pairs as usize {
            return Err(Error::Limit("the most RDMA connections of an endpoint"));
        }
        let (port, queues) = (&self.port, self.queues.each_ref());
        let cap = ibv_qp_cap {
            max_send_wr: depth.unwrap_or(1),
            max_send_sge: 1,
            max_inline_data: depth.map_or(0, |_| MAX_INLINE),
            ..Default::default()
        };
        let (queue, max_inline) = create_pair(port, IBV_QPT_RC, cap, queues, Some(&self.receives))?;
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
            // Far from the last, so that a reused queue-pair number accepts no stale packet.
            psn: self.next_psn.fetch_add(0x9e_3779, Relaxed) & NUMBER_MASK,
            mtu: port.attributes().active_mtu as u8,
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(1, MAX_READS) as u8,
        };
        Ok(Pair { queue, terminal, max_inline, _receives: self.receives.clone() })
    }

    /// Makes `pair` ready to exchange packets with `other`, on the port that `path` is on.
    pub(super) fn connect(&self, pair: &Pair, path: &Path, other: Terminal) -> Result<(), Error> {
        let &Path::Verbs { gid, lid, .. } = path else { return Err(PeerFault::Unreachable.into()) };
        let reads = other.reads.clamp(1, pair.terminal.reads);
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: self.port.route(gid, lid),
            path_mtu: other.mtu.clamp(1, pair.terminal.mtu).into(),
            dest_qp_num: other.qpn & NUMBER_MASK,
            rq_psn: other.psn & NUMBER_MASK,
            max_dest_rd_atomic: reads,
            min_rnr_timer: NOT_READY_PAUSE,
            sq_psn: pair.terminal.psn,
            max_rd_atomic: reads,
            retry_cnt: self.config.retries,
            rnr_retry: RETRY_NOT_READY_FOREVER,
            timeout: self.timeout_code_to(path),
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        pair.queue.modify(attributes, IBV_QP_STATE | path | receiving)?;
        attributes.qp_state = IBV_QPS_RTS;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        let retrying = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
        pair.queue.modify(attributes, IBV_QP_STATE | sending | retrying)
    }
}

/// The wait for one acknowledgement, such that the last try comes after `silence`, or after 30 s.
fn ack_timeout_for(silence: Option<Duration>) -> Duration {
    // A lost last packet stalls its pair for one wait, and that is far commoner than an outage.
    let wait = silence.unwrap_or(Duration::MAX) / u32::from(MAX_RETRIES);
    wait.clamp(Duration::from_millis(60), Duration::from_secs(4))
}

/// The least that waits as long. It means 4.096 µs times a power of two, except that 0 means never.
fn timeout_code(timeout: Duration) -> u8 {
    timeout.as_nanos().div_ceil(4096).next_power_of_two().ilog2().clamp(1, 31) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_try_comes_after_the_silence_timeout_and_no_wait_is_long() {
        let code =
            |seconds: Option<u64>| timeout_code(ack_timeout_for(seconds.map(Duration::from_secs)));
        for seconds in [1, 10, 30] {
            let last_try = Duration::from_nanos(4096 << code(Some(seconds))) * MAX_RETRIES.into();
            assert!((seconds..2 * seconds).contains(&last_try.as_secs()), "{seconds} s");
        }
        assert_eq!([Some(0), Some(600), None].map(code), [14, 20, 20]);
        assert_eq!([Duration::ZERO, Duration::MAX].map(timeout_code), [1, 31]);
    }
}
