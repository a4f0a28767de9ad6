//! The most that the provider offers.

use cambric::Limits;

use super::place::Site;
use crate::abi::*;
use crate::buffers::MAX_PARTS;
use crate::endpoint::atomics;
use crate::library::store;
use crate::name::Format;
use crate::status::{Required, Result};

/// In the order of preference.
pub(super) const KINDS: [u32; 3] = [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM];
pub(super) const FABRIC: &str = "cambric";

pub(super) const OPERATIONS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
pub(super) const SEND_CAPS: u64 = OPERATIONS | FI_SEND | FI_READ | FI_WRITE | FI_TRIGGER | FI_FENCE;
pub(super) const RECEIVE_CAPS: u64 = OPERATIONS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | FI_SOURCE
    | FI_TRIGGER;
const ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
const LIMITS: Limits = Limits::DEFAULT;

pub(crate) const fn inject_size() -> usize {
    LIMITS.inject_bytes as usize
}

pub(crate) const fn max_message(kind: u32) -> usize {
    if kind == FI_EP_DGRAM { LIMITS.eager_bytes as usize } else { isize::MAX as usize }
}

pub(super) fn fill(info: &mut fi_info, kind: u32, site: &Site) -> Result {
    let reach = FI_LOCAL_COMM | if site.nic.leaves_host() { FI_REMOTE_COMM } else { 0 };
    info.caps = SEND_CAPS | RECEIVE_CAPS | reach;
    *info.tx_attr.get_mut().required()? = fi_tx_attr {
        caps: SEND_CAPS,
        msg_order: ORDERS,
        inject_size: inject_size(),
        size: LIMITS.sends as usize,
        iov_limit: MAX_PARTS,
        rma_iov_limit: 1,
        ..Default::default()
    };
    *info.rx_attr.get_mut().required()? = fi_rx_attr {
        caps: RECEIVE_CAPS,
        msg_order: ORDERS,
        total_buffered_recv: LIMITS.unexpected_bytes,
        size: LIMITS.receives as usize,
        iov_limit: MAX_PARTS,
        ..Default::default()
    };
    *info.ep_attr.get_mut().required()? = fi_ep_attr {
        kind,
        protocol: if site.format == Format::Efa { FI_PROTO_EFA } else { FI_PROV_SPECIFIC | 0xca },
        protocol_version: 4,
        max_msg_size: max_message(kind),
        max_order_raw_size: atomics::MAX_BYTES,
        max_order_war_size: atomics::MAX_BYTES,
        max_order_waw_size: atomics::MAX_BYTES,
        // Fields of one bit each, so any mask will do.
        mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    };
    let domain = info.domain_attr.get_mut().required()?;
    *domain = domain_attributes(kind, reach);
    store(&mut domain.name, site.nic.name.as_bytes())?;
    store(&mut info.fabric_attr.get_mut().required()?.name, FABRIC.as_bytes())
}

fn domain_attributes(kind: u32, caps: u64) -> fi_domain_attr {
    let (endpoints, queues) = (LIMITS.endpoints as usize, LIMITS.queues as usize);
    fi_domain_attr {
        threading: FI_THREAD_SAFE,
        // Only connections have steps that do not finish within their call.
        control_progress: if kind == FI_EP_MSG { FI_PROGRESS_MANUAL } else { FI_PROGRESS_AUTO },
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        av_type: FI_AV_UNSPEC,
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u64>(),
        cq_cnt: queues,
        cntr_cnt: queues,
        ep_cnt: endpoints,
        tx_ctx_cnt: endpoints,
        rx_ctx_cnt: endpoints,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        mr_iov_limit: 1,
        mr_cnt: LIMITS.regions as usize,
        max_err_data: cambric::PrivateData::MAX_LEN,
        caps,
        ..Default::default()
    }
}
