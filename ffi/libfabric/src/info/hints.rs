//! Narrows an offer to what the caller's hints ask for, or names the field that rules it out.

use std::ffi::c_int;

use super::offer::{
    ACCESS_ORDERS, FABRIC, MAX_AUTH_KEY, ON_REQUEST, OPERATIONS, RECEIVE_CAPS, RECEIVE_FLAGS,
    SEND_CAPS, SEND_FLAGS, VERSION,
};
use crate::abi::*;
use crate::keys::Keys;
use crate::library::store;
use crate::state::TAG_BITS;

type Verdict = Result<(), &'static str>;

const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const ACCESSES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// Capabilities that change nothing for a caller who does not use them.
const HARMLESS: u64 = FI_MULTI_RECV | FI_FENCE | FI_LOCAL_COMM | FI_REMOTE_COMM;

fn need(holds: bool, field: &'static str) -> Verdict {
    holds.then_some(()).ok_or(field)
}

/// Each of these numbers must be no more than what is offered.
macro_rules! at_most {
    ($wanted:ident, $offered:ident: $($field:ident)*) => {
        $(need($wanted.$field <= $offered.$field, stringify!($field))?;)*
    };
}

/// Each of these sets of bits must be among those offered.
macro_rules! among {
    ($wanted:ident, $offered:ident: $($field:ident)*) => {
        $(need($wanted.$field & !$offered.$field == 0, stringify!($field))?;)*
    };
}

/// The attributes of an `fi_info`, or blank ones.
struct Wanted {
    sends: fi_tx_attr,
    receives: fi_rx_attr,
    endpoint: fi_ep_attr,
    domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

impl Wanted {
    fn of(hints: &fi_info) -> Self {
        fn copy<T: Copy + Default>(attributes: Ptr<T>) -> T {
            attributes.get().copied().unwrap_or_default()
        }
        Self {
            sends: copy(hints.tx_attr),
            receives: copy(hints.rx_attr),
            endpoint: copy(hints.ep_attr),
            domain: copy(hints.domain_attr),
            fabric: copy(hints.fabric_attr),
        }
    }

    fn has_contexts(&self) -> bool {
        let (endpoint, domain) = (&self.endpoint, &self.domain);
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx]
            .iter()
            .any(|count| (2..FI_SHARED_CONTEXT).contains(count))
    }
}

/// The attributes of an offer.
struct Offered<'a> {
    sends: &'a mut fi_tx_attr,
    receives: &'a mut fi_rx_attr,
    endpoint: &'a mut fi_ep_attr,
    domain: &'a mut fi_domain_attr,
    fabric: &'a mut fi_fabric_attr,
}

impl Offered<'_> {
    fn of(info: &fi_info) -> Option<Self> {
        Some(Self {
            sends: info.tx_attr.get_mut()?,
            receives: info.rx_attr.get_mut()?,
            endpoint: info.ep_attr.get_mut()?,
            domain: info.domain_attr.get_mut()?,
            fabric: info.fabric_attr.get_mut()?,
        })
    }

    /// A receive context's number takes some of a tag's bits, and of a write's data.
    fn allow_contexts(&mut self, wanted: &Wanted, is_scalable: bool) -> Verdict {
        if !is_scalable {
            self.domain.max_ep_tx_ctx = 1;
            self.domain.max_ep_rx_ctx = 1;
            return Ok(());
        }
        self.endpoint.mem_tag_format >>= u64::BITS - TAG_BITS;
        self.domain.cq_data_size = size_of::<u32>();
        need(wanted.endpoint.mem_tag_format >> TAG_BITS == 0, "mem_tag_format")
    }

    /// No transport needs a prefix, so only a caller who names its size gets one.
    fn allow_prefix(&mut self, wanted: &Wanted, prefix: usize, mode: u64) -> Verdict {
        self.endpoint.msg_prefix_size = prefix;
        self.sends.mode = mode;
        self.receives.mode = mode;
        let is_shared = wanted.endpoint.rx_ctx_cnt == FI_SHARED_CONTEXT;
        need(prefix == 0 || prefix.is_multiple_of(8) && !is_shared, "msg_prefix_size")
    }

    fn allow_orders(&mut self, orders: u64) {
        self.sends.msg_order |= orders;
        self.receives.msg_order |= orders;
        if orders != 0 {
            self.endpoint.max_order_raw_size = usize::MAX;
            self.endpoint.max_order_war_size = usize::MAX;
            self.endpoint.max_order_waw_size = usize::MAX;
        }
    }

    /// Device memory cannot be part of a list, and is known only by its descriptor.
    fn allow_device_memory(&mut self, wanted: &Wanted) -> Verdict {
        self.sends.iov_limit = 1;
        self.receives.iov_limit = 1;
        self.domain.mr_mode = self.domain.mr_mode & Keys::DEVICE_MODE | FI_MR_HMEM;
        need(wanted.domain.mr_mode & FI_MR_HMEM != 0, "mr_mode")
    }
}

pub(super) fn apply(
    hints: &fi_info,
    info: &mut fi_info,
    interface: u32,
    has_card: bool,
) -> Verdict {
    let wanted = Wanted::of(hints);
    let asked = hints.caps | wanted.sends.caps | wanted.receives.caps;
    let prefix = if hints.mode & FI_MSG_PREFIX == 0 { 0 } else { wanted.endpoint.msg_prefix_size };
    let caps = caps(asked, &wanted, info.caps & if prefix == 0 { !0 } else { !FI_MULTI_RECV })?;
    let mode = if prefix == 0 { 0 } else { FI_MSG_PREFIX };
    info.caps = caps;
    info.mode = mode;
    info.handle = hints.handle;
    let mut offered = Offered::of(info).ok_or("attributes")?;
    offered.allow_prefix(&wanted, prefix, mode)?;
    offered.sends.caps = caps & SEND_CAPS;
    offered.receives.caps = caps & RECEIVE_CAPS;
    let suits_device = has_card && caps & FI_RMA_EVENT == 0;
    offered.domain.mr_mode = memory_mode(wanted.domain.mr_mode, interface, suits_device);
    if caps & FI_HMEM != 0 {
        offered.allow_device_memory(&wanted)?;
    }
    offered.allow_contexts(&wanted, caps & FI_NAMED_RX_CTX != 0 || wanted.has_contexts())?;
    offered.allow_orders((wanted.sends.msg_order | wanted.receives.msg_order) & ACCESS_ORDERS);
    for_sends(&wanted.sends, offered.sends)?;
    for_receives(&wanted.receives, offered.receives)?;
    for_endpoint(&wanted.endpoint, offered.endpoint, offered.domain)?;
    for_domain(&wanted.domain, offered.domain)?;
    offered.fabric.fabric = wanted.fabric.fabric;
    need(wanted.fabric.prov_version <= VERSION, "prov_version")?;
    need(wanted.fabric.name.text().is_none_or(|name| name == FABRIC), "fabric name")
}

fn caps(asked: u64, wanted: &Wanted, mut offered: u64) -> Result<u64, &'static str> {
    if wanted.endpoint.rx_ctx_cnt == FI_SHARED_CONTEXT {
        offered &= !FI_MULTI_RECV;
    }
    if asked & FI_HMEM != 0 {
        offered &= !(FI_ATOMIC | FI_MULTI_RECV);
    }
    need(asked & !offered == 0, "caps")?;
    Ok(offered & if asked == 0 { !ON_REQUEST } else { implied(asked) | HARMLESS })
}

/// Asking for no kind of operation, or for no direction, is asking for all.
fn implied(mut caps: u64) -> u64 {
    if caps & OPERATIONS == 0 {
        caps |= OPERATIONS;
    }
    for (kinds, modifiers) in [(FI_MSG | FI_TAGGED, DIRECTIONS), (FI_RMA | FI_ATOMIC, ACCESSES)] {
        if caps & kinds != 0 && caps & modifiers == 0 {
            caps |= modifiers;
        }
    }
    caps
}

fn for_sends(wanted: &fi_tx_attr, offered: &mut fi_tx_attr) -> Verdict {
    among!(wanted, offered: msg_order comp_order);
    at_most!(wanted, offered: inject_size size iov_limit rma_iov_limit);
    offered.op_flags = wanted.op_flags;
    offered.tclass = wanted.tclass;
    need(wanted.op_flags & !SEND_FLAGS == 0, "op_flags")
}

fn for_receives(wanted: &fi_rx_attr, offered: &mut fi_rx_attr) -> Verdict {
    among!(wanted, offered: msg_order comp_order);
    at_most!(wanted, offered: size iov_limit);
    offered.op_flags = wanted.op_flags;
    need(wanted.op_flags & !RECEIVE_FLAGS == 0, "op_flags")
}

fn for_endpoint(wanted: &fi_ep_attr, offered: &mut fi_ep_attr, domain: &fi_domain_attr) -> Verdict {
    at_most!(wanted, offered: protocol_version max_msg_size);
    at_most!(wanted, offered: max_order_raw_size max_order_war_size max_order_waw_size);
    if wanted.mem_tag_format != 0 {
        offered.mem_tag_format = wanted.mem_tag_format;
    }
    for (wanted, offered, most, field) in [
        (wanted.tx_ctx_cnt, &mut offered.tx_ctx_cnt, domain.max_ep_tx_ctx, "tx_ctx_cnt"),
        (wanted.rx_ctx_cnt, &mut offered.rx_ctx_cnt, domain.max_ep_rx_ctx, "rx_ctx_cnt"),
    ] {
        need(wanted <= most || wanted == FI_SHARED_CONTEXT, field)?;
        *offered = wanted.max(1);
    }
    offered.auth_key_size = copy_key(wanted.auth_key, wanted.auth_key_size, &mut offered.auth_key)?;
    need([0, offered.protocol].contains(&wanted.protocol), "protocol")
}

fn for_domain(wanted: &fi_domain_attr, offered: &mut fi_domain_attr) -> Verdict {
    among!(wanted, offered: caps);
    at_most!(wanted, offered: mr_key_size cq_data_size cq_cnt cntr_cnt ep_cnt mr_iov_limit mr_cnt);
    at_most!(wanted, offered: tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx);
    at_most!(wanted, offered: max_ep_stx_ctx max_ep_srx_ctx);
    offered.auth_key_size = copy_key(wanted.auth_key, wanted.auth_key_size, &mut offered.auth_key)?;
    offered.tclass = wanted.tclass;
    offered.domain = wanted.domain;
    for (wanted, offered) in [
        (wanted.data_progress, &mut offered.data_progress),
        (wanted.control_progress, &mut offered.control_progress),
        (wanted.threading, &mut offered.threading),
        (wanted.resource_mgmt, &mut offered.resource_mgmt),
        (wanted.av_type, &mut offered.av_type),
    ] {
        *offered = if wanted == 0 { *offered } else { wanted };
    }
    Ok(())
}

fn copy_key(key: Ptr<u8>, len: usize, to: &mut Ptr<u8>) -> Result<usize, &'static str> {
    need(len <= MAX_AUTH_KEY, "auth_key_size")?;
    match key.slice(len) {
        Some(key @ [_, ..]) => store(to, key).map(|()| len).map_err(|_| "auth_key"),
        _ => Ok(len),
    }
}

/// No bit is ever needed. Some are taken, where they let the device serve regions by itself.
fn memory_mode(allowed: c_int, interface: u32, suits_device: bool) -> c_int {
    match allowed {
        FI_MR_BASIC | FI_MR_SCALABLE => allowed,
        _ if interface < version(1, 5) => FI_MR_SCALABLE,
        _ if suits_device && allowed & Keys::DOMAIN_MODE == Keys::DOMAIN_MODE => {
            allowed & Keys::DEVICE_MODE
        }
        _ => 0,
    }
}
