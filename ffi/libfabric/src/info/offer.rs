//! The most that the provider offers.

use cambric::{Limits, Route};

use super::place::Site;
use crate::abi::*;
use crate::buffers::MAX_PARTS;
use crate::library::store;
use crate::name::Format;
use crate::settings::Settings;
use crate::state::MAX_LANES;
use crate::status::{Required, Result};

/// The provider's own version.
pub(crate) const VERSION: u32 = version(0, 1);
/// In the order of preference.
pub(super) const KINDS: [u32; 3] = [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM];
pub(super) const FABRIC: &str = "cambric";
/// Without `FI_PROV_SPECIFIC`, which is negative to callers that keep it in an `int`.
const PROTOCOL: u32 = 0x4000_00ca;

pub(super) const OPERATIONS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const BOTH_SIDES: u64 = OPERATIONS | FI_TRIGGER | FI_HMEM;
pub(super) const SEND_CAPS: u64 =
    BOTH_SIDES | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
pub(super) const RECEIVE_CAPS: u64 = BOTH_SIDES
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | FI_SOURCE;
/// These cost something, and some callers use whatever they are shown.
pub(super) const ON_REQUEST: u64 = FI_TRIGGER | FI_NAMED_RX_CTX | FI_HMEM;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that may be an endpoint's defaults.
pub(super) const SEND_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_FENCE | FI_TRIGGER | LEVELS;
pub(super) const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER;

const ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// An endpoint that asks for one of these has one access at a time under way to each peer.
pub(crate) const ACCESS_ORDERS: u64 = FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_SAR
    | FI_ORDER_SAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW;

/// The most bytes of operands and compare values together: what any route takes in one packet.
pub(crate) const MAX_ATOMIC_BYTES: usize = Route::MIN_PACKET - 64;
pub(crate) const MAX_AUTH_KEY: usize = 256;

pub(crate) const fn max_message(kind: u32, limits: &Limits) -> usize {
    if kind == FI_EP_DGRAM { limits.eager_bytes as usize } else { isize::MAX as usize }
}

pub(super) fn fill(info: &mut fi_info, kind: u32, site: &Site, settings: &Settings) -> Result {
    let limits = &settings.limits;
    let reach = FI_LOCAL_COMM | if site.nic.leaves_host() { FI_REMOTE_COMM } else { 0 };
    let lacking = if settings.offers_hmem { 0 } else { FI_HMEM }
        | if kind == FI_EP_MSG { FI_NAMED_RX_CTX | FI_SHARED_AV } else { 0 };
    info.caps = (SEND_CAPS | RECEIVE_CAPS | FI_SHARED_AV | reach) & !lacking;
    *info.tx_attr.get_mut().required()? = fi_tx_attr {
        caps: SEND_CAPS,
        msg_order: ORDERS,
        inject_size: limits.inject_bytes as usize,
        size: limits.sends as usize,
        iov_limit: MAX_PARTS,
        rma_iov_limit: 1,
        ..Default::default()
    };
    *info.rx_attr.get_mut().required()? = fi_rx_attr {
        caps: RECEIVE_CAPS,
        msg_order: ORDERS,
        total_buffered_recv: limits.unexpected_bytes,
        size: limits.receives as usize,
        iov_limit: MAX_PARTS,
        ..Default::default()
    };
    *info.ep_attr.get_mut().required()? = fi_ep_attr {
        kind,
        protocol: if site.format == Format::Efa { FI_PROTO_EFA } else { PROTOCOL },
        protocol_version: 4,
        max_msg_size: max_message(kind, limits),
        max_order_raw_size: MAX_ATOMIC_BYTES,
        max_order_war_size: MAX_ATOMIC_BYTES,
        max_order_waw_size: MAX_ATOMIC_BYTES,
        // Fields of one bit each, so any mask will do.
        mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    };
    let domain = info.domain_attr.get_mut().required()?;
    *domain = domain_attributes(kind, reach | info.caps & FI_SHARED_AV, limits);
    store(&mut domain.name, site.nic.name.as_bytes())?;
    store(&mut info.fabric_attr.get_mut().required()?.name, FABRIC.as_bytes())
}

fn domain_attributes(kind: u32, caps: u64, limits: &Limits) -> fi_domain_attr {
    let (endpoints, queues) = (limits.endpoints as usize, limits.queues as usize);
    let contexts = if kind == FI_EP_MSG { 1 } else { MAX_LANES };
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
        max_ep_tx_ctx: contexts,
        max_ep_rx_ctx: contexts,
        max_ep_stx_ctx: endpoints,
        max_ep_srx_ctx: endpoints,
        mr_iov_limit: 1,
        mr_cnt: limits.regions as usize,
        max_err_data: cambric::PrivateData::MAX_LEN,
        caps,
        ..Default::default()
    }
}
