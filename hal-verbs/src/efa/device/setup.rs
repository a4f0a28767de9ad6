//! Makes an SRD queue pair and its completion queue through rdma-core.
#![allow(unsafe_code)]

use core::ptr::{self, NonNull};

use cambric_hal::{Access, Capabilities, Error};
use rdma_core_sys::*;

use super::EfaConfig;
use super::card::{Card, PORT, size};
use crate::efa::ring::{CompletionRing, Geometry, ReceiveRing, SendRing, Work};
use crate::object::{CompletionChannel, CompletionQueue, QueuePair, check, created};

const LOW_LATENCY_LEVEL: u8 = 8;
/// How often the card itself repeats a packet that met receiver-not-ready.
const NOT_READY_RETRIES: u8 = 3;
/// How many completions or receives share a doorbell, each ring of which crosses the bus.
const BATCH: u32 = 64;
/// Its completion queues are several rings each.
const FIRST_GENERATION: u32 = 0xefa0;

/// A queue pair that is ready to send.
#[derive(Debug)]
pub(super) struct Objects {
    pub(super) pair: QueuePair,
    /// The one for zero-copy receive, which sends nothing.
    pub(super) landing: Option<QueuePair>,
    pub(super) queue: CompletionQueue,
    /// Older cards cannot interrupt.
    pub(super) channel: Option<CompletionChannel>,
    pub(super) shape: Shape,
}

/// What the settings ask for, as far as the card offers it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) sends: u32,
    pub(super) receives: u32,
    pub(super) send_buffers: u32,
    /// The most bytes that travel in a send entry.
    pub(super) inline: u32,
    /// What the card does for us and for peers.
    pub(super) remote_access: Access,
    /// Whether completions give the GID of a sender that has no handle.
    pub(super) names_strangers: bool,
    pub(super) unsolicited: bool,
}

impl Shape {
    fn new(card: &Card, config: &EfaConfig) -> Self {
        let limits = card.limits;
        let is_wide = config.wide_entries && limits.wide_inline > Work::MAX_INLINE as u32;
        let inline = match is_wide {
            true => limits.wide_inline.min(Work::MAX_WIDE as u32),
            false => limits.inline.min(Work::MAX_INLINE as u32),
        };
        // rdma-core rounds a depth up to a power of two, which must not pass the limit.
        let within = |depth: u32, limit: u32| depth.min(1 << limit.max(1).ilog2());
        let remote_access =
            if config.device_rdma { limits.remote_access() } else { Access::empty() };
        let is_offered =
            |capability| limits.has(capability) && card.library.efadv_create_cq.is_some();
        Self {
            sends: within(config.send_depth, limits.sends >> u32::from(is_wide)),
            receives: within(config.receive_depth, limits.receives),
            send_buffers: limits.send_buffers.min(2),
            inline,
            remote_access,
            names_strangers: is_offered(EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID),
            unsolicited: config.unsolicited
                && remote_access.contains(Access::WRITE)
                && is_offered(EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV),
        }
    }

    /// Whether the completion queue must be libefa's own kind.
    pub(super) fn needs_efa_queue(self) -> bool {
        self.names_strangers || self.unsolicited
    }

    pub(super) fn capabilities(self) -> Capabilities {
        let mut offers = Capabilities::empty();
        offers.set(Capabilities::READ, self.remote_access.contains(Access::READ));
        let writes = Capabilities::WRITE | Capabilities::WRITE_IMMEDIATE;
        offers.set(writes, self.remote_access.contains(Access::WRITE));
        offers.set(Capabilities::UNSOLICITED_IMMEDIATES, self.unsolicited);
        offers
    }
}

#[derive(Debug)]
pub(super) struct Rings {
    pub(super) sends: SendRing,
    pub(super) receives: ReceiveRing,
    pub(super) landing: Option<ReceiveRing>,
    pub(super) completions: CompletionRing,
}

impl Objects {
    pub(super) fn new(card: &Card, config: &EfaConfig) -> Result<Self, Error> {
        let shape = Shape::new(card, config);
        let entries = BATCH
            + shape.sends
            + shape.receives * (1 + u32::from(config.zero_copy))
            + EfaConfig::MAX_UNSOLICITED * u32::from(shape.unsolicited);
        let create = |channel: &Option<_>| create_queue(card, entries, channel.as_ref(), shape);
        let mut channel = Some(CompletionChannel::new(card.context())?);
        let queue = create(&channel).or_else(|error| match error {
            Error::Device { code: libc::EOPNOTSUPP, .. } => {
                channel = None;
                create(&channel)
            }
            _ => Err(error),
        })?;
        let fast = config.low_latency.then(|| create_pair(card, &queue, shape, LOW_LATENCY_LEVEL));
        if let Some(Err(error)) = fast {
            log::warn!("EFA uses its default traffic class: {error}");
        }
        let pair =
            fast.and_then(Result::ok).map_or_else(|| create_pair(card, &queue, shape, 0), Ok)?;
        let landing =
            config.zero_copy.then(|| create_pair(card, &queue, Shape { sends: 1, ..shape }, 0));
        let (landing, qkey) = (landing.transpose()?, config.qkeys().of(config.incarnation)?);
        landing.iter().chain([&pair]).try_for_each(|pair| activate(card, pair, qkey))?;
        let has_writes = shape.remote_access.contains(Access::WRITE);
        if config.in_order_writes && !(has_writes && is_in_order(card, &pair, IBV_WR_RDMA_WRITE)) {
            return Err(Error::Unsupported("in-order writes of 128 bytes by this EFA card"));
        }
        let lands_in_order = |landing| is_in_order(card, landing, IBV_WR_SEND);
        if config.in_order_messages && !landing.as_ref().is_some_and(lands_in_order) {
            return Err(Error::Unsupported(
                "in-order messages of 128 bytes by this EFA card, or without zero-copy receive",
            ));
        }
        Ok(Self { pair, landing, queue, channel, shape })
    }

    /// The rings, or why verbs calls must do.
    ///
    /// # Safety
    /// Nothing has been posted. The rings are taken once, used in place of all verbs calls on the
    /// data path, and not used after `self` is dropped.
    pub(super) unsafe fn rings(&self, card: &Card) -> Result<Rings, Error> {
        let too_old = Error::Unsupported("direct rings before rdma-core 60");
        let query_pair = card.library.efadv_query_qp_wqs.ok_or(too_old)?;
        let query_queue = card.library.efadv_query_cq.ok_or(too_old)?;
        if card.route.device_version == FIRST_GENERATION {
            return Err(Error::Unsupported("direct rings on the first generation of EFA"));
        }
        let (mut queue, what) =
            (efadv_cq_attr::default(), "rdma-core did not hand out the EFA rings");
        // SAFETY: the queue is live, and the size is the structure's.
        check(unsafe { query_queue(self.queue.raw(), &mut queue, size(&queue)) }, what)?;
        if self.channel.is_some() && queue.doorbell.is_null() {
            return Err(too_old);
        }
        let rings_of = |pair: &QueuePair| {
            let [mut sends, mut receives] = [efadv_wq_attr::default(); 2];
            // SAFETY: the pair is live, and the size is the structures'.
            let status = unsafe { query_pair(pair.raw(), &mut sends, &mut receives, size(&sends)) };
            check(status, what).map(|()| (sends, receives))
        };
        let (sends, receives) = rings_of(&self.pair)?;
        let landing = self.landing.as_ref().map(rings_of).transpose()?;
        macro_rules! geometry {
            ($ring:ident) => {
                Geometry {
                    start: $ring.buffer,
                    entry_size: $ring.entry_size,
                    entries: $ring.num_entries,
                    doorbell: $ring.doorbell,
                }
            };
        }
        // SAFETY: rdma-core described them, and the caller promises the rest.
        unsafe {
            Ok(Rings {
                sends: SendRing::new(geometry!(sends), sends.max_batch)?,
                receives: ReceiveRing::new(
                    geometry!(receives),
                    BATCH.min(self.shape.receives / 16),
                )?,
                landing: landing.map(|(_, it)| ReceiveRing::new(geometry!(it), 1)).transpose()?,
                completions: CompletionRing::new(geometry!(queue), BATCH)?,
            })
        }
    }
}

fn create_queue(
    card: &Card,
    entries: u32,
    channel: Option<&CompletionChannel>,
    shape: Shape,
) -> Result<CompletionQueue, Error> {
    let context = card.context().raw();
    let mut setup = ibv_cq_init_attr_ex {
        cqe: entries,
        channel: channel.map_or(ptr::null_mut(), CompletionChannel::raw),
        wc_flags: IBV_WC_EX_WITH_BYTE_LEN
            | IBV_WC_EX_WITH_IMM
            | IBV_WC_EX_WITH_SRC_QP
            | IBV_WC_EX_WITH_SLID,
        ..Default::default()
    };
    let wc_flags = (EFADV_WC_EX_WITH_SGID * u64::from(shape.names_strangers))
        | (EFADV_WC_EX_WITH_IS_UNSOLICITED * u64::from(shape.unsolicited));
    let mut efa = efadv_cq_init_attr { wc_flags, ..Default::default() };
    let create_own = card.library.efadv_create_cq.filter(|_| shape.needs_efa_queue());
    // SAFETY: the context and the channel are live, and the new queue is ours alone.
    unsafe {
        let queue = if let Some(create) = create_own {
            create(context, &mut setup, &mut efa, size(&efa))
        } else {
            let create = verbs_context::of(context).and_then(|calls| (*calls).create_cq_ex);
            create.ok_or(Error::Unsupported("EFA before rdma-core 28"))?(context, &mut setup)
        };
        let queue = created(queue, "the EFA card could not make a completion queue")?;
        Ok(CompletionQueue::from_raw(card.context(), channel, queue.cast()))
    }
}

fn create_pair(
    card: &Card,
    queue: &CompletionQueue,
    shape: Shape,
    service_level: u8,
) -> Result<QueuePair, Error> {
    let offered = |access, operations| {
        if shape.remote_access.contains(access) { operations } else { 0 }
    };
    let mut setup = ibv_qp_init_attr_ex {
        send_cq: queue.raw(),
        recv_cq: queue.raw(),
        cap: ibv_qp_cap {
            max_send_wr: shape.sends,
            max_recv_wr: shape.receives,
            max_send_sge: shape.send_buffers,
            max_recv_sge: 1,
            max_inline_data: shape.inline,
        },
        qp_type: IBV_QPT_DRIVER,
        sq_sig_all: 1,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: card.domain.raw(),
        send_ops_flags: IBV_QP_EX_WITH_SEND
            | IBV_QP_EX_WITH_SEND_WITH_IMM
            | offered(Access::READ, IBV_QP_EX_WITH_RDMA_READ)
            | offered(
                Access::WRITE,
                IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
            ),
        ..Default::default()
    };
    let mut efa = efadv_qp_init_attr {
        driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD,
        flags: EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV * u16::from(shape.unsolicited),
        sl: service_level,
        ..Default::default()
    };
    let (create, context) = (card.library.efadv_create_qp_ex, card.context().raw());
    // SAFETY: the domain and the queue are live, and the new pair is ours alone.
    unsafe {
        let pair = create(context, &mut setup, &mut efa, size(&efa));
        let what = "the EFA card could not make a queue pair: each endpoint takes one of about 256";
        let pair: NonNull<ibv_qp> = created(pair, what)?;
        Ok(QueuePair::from_raw(&card.domain, [queue, queue], pair))
    }
}

fn is_in_order(card: &Card, pair: &QueuePair, operation: u32) -> bool {
    card.context().verbs().ibv_query_qp_data_in_order.is_some_and(|query| {
        // SAFETY: the pair is live.
        let answer =
            unsafe { query(pair.raw(), operation, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS) };
        answer as u32 & IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES != 0
    })
}

fn activate(card: &Card, pair: &QueuePair, qkey: u32) -> Result<(), Error> {
    let retries = card.limits.has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY).then_some(IBV_QP_RNR_RETRY);
    [
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
        (IBV_QPS_RTR, 0),
        (IBV_QPS_RTS, IBV_QP_SQ_PSN | retries.unwrap_or(0)),
    ]
    .into_iter()
    .try_for_each(|(qp_state, mask)| {
        let (port_num, rnr_retry) = (PORT, NOT_READY_RETRIES);
        let change = ibv_qp_attr { qp_state, qkey, port_num, rnr_retry, ..Default::default() };
        pair.modify(change, IBV_QP_STATE | mask)
    })
}
