//! Narrows an offer to what the caller's hints ask for, or names the field that rules it out.

use std::ffi::c_int;

use cambric::Transport;

use super::offer::{FABRIC, OPERATIONS, RECEIVE_CAPS, SEND_CAPS};
use crate::abi::*;
use crate::endpoint::options::{RECEIVE_FLAGS, SEND_FLAGS};
use crate::region::Keys;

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

fn pair<'a, T: Copy + Default>(
    wanted: Ptr<T>,
    offered: Ptr<T>,
) -> Result<(T, &'a mut T), &'static str> {
    Ok((wanted.get().copied().unwrap_or_default(), offered.get_mut().ok_or("attributes")?))
}

pub(super) fn apply(
    hints: &fi_info,
    info: &mut fi_info,
    interface: u32,
    transport: Transport,
) -> Verdict {
    let (sends, receives) =
        (pair(hints.tx_attr, info.tx_attr)?, pair(hints.rx_attr, info.rx_attr)?);
    let wanted = hints.caps | sends.0.caps | receives.0.caps;
    need(wanted & !info.caps == 0, "caps")?;
    if wanted != 0 {
        info.caps = implied(wanted) | (info.caps & HARMLESS);
    }
    info.handle = hints.handle;
    (sends.1.caps, receives.1.caps) = (info.caps & SEND_CAPS, info.caps & RECEIVE_CAPS);
    for_sends(sends)?;
    for_receives(receives)?;
    for_endpoint(pair(hints.ep_attr, info.ep_attr)?)?;
    let (wanted, offered) = pair(hints.domain_attr, info.domain_attr)?;
    let is_counted = info.caps & FI_RMA_EVENT != 0;
    offered.mr_mode =
        memory_mode(wanted.mr_mode, interface, transport == Transport::Efa && !is_counted);
    for_domain((wanted, offered))?;
    let (wanted, offered) = pair(hints.fabric_attr, info.fabric_attr)?;
    offered.fabric = wanted.fabric;
    need(wanted.prov_version <= crate::VERSION, "prov_version")?;
    need(wanted.name.text().is_none_or(|name| name == FABRIC), "fabric name")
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

fn for_sends((wanted, offered): (fi_tx_attr, &mut fi_tx_attr)) -> Verdict {
    among!(wanted, offered: msg_order comp_order);
    at_most!(wanted, offered: inject_size size iov_limit rma_iov_limit);
    (offered.op_flags, offered.tclass) = (wanted.op_flags, wanted.tclass);
    need(wanted.op_flags & !SEND_FLAGS == 0, "op_flags")
}

fn for_receives((wanted, offered): (fi_rx_attr, &mut fi_rx_attr)) -> Verdict {
    among!(wanted, offered: msg_order comp_order);
    at_most!(wanted, offered: size iov_limit);
    offered.op_flags = wanted.op_flags;
    need(wanted.op_flags & !RECEIVE_FLAGS == 0, "op_flags")
}

fn for_endpoint((wanted, offered): (fi_ep_attr, &mut fi_ep_attr)) -> Verdict {
    at_most!(wanted, offered: protocol_version max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size);
    at_most!(wanted, offered: max_order_raw_size max_order_war_size max_order_waw_size);
    if wanted.mem_tag_format != 0 {
        offered.mem_tag_format = wanted.mem_tag_format;
    }
    need([0, offered.protocol].contains(&wanted.protocol), "protocol")
}

fn for_domain((wanted, offered): (fi_domain_attr, &mut fi_domain_attr)) -> Verdict {
    among!(wanted, offered: caps);
    at_most!(wanted, offered: mr_key_size cq_data_size cq_cnt cntr_cnt ep_cnt mr_iov_limit mr_cnt);
    at_most!(wanted, offered: tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx);
    at_most!(wanted, offered: max_ep_stx_ctx max_ep_srx_ctx auth_key_size);
    offered.domain = wanted.domain;
    for (wanted, offered, field) in [
        (wanted.data_progress, &mut offered.data_progress, "data_progress"),
        (wanted.control_progress, &mut offered.control_progress, "control_progress"),
    ] {
        need(wanted != FI_PROGRESS_AUTO || *offered == FI_PROGRESS_AUTO, field)?;
        *offered = if wanted == 0 { *offered } else { wanted };
    }
    for (wanted, offered) in [
        (wanted.threading, &mut offered.threading),
        (wanted.resource_mgmt, &mut offered.resource_mgmt),
        (wanted.av_type, &mut offered.av_type),
    ] {
        *offered = if wanted == 0 { *offered } else { wanted };
    }
    Ok(())
}

/// No bit is ever needed. Some are taken, where they let the device serve regions by itself.
fn memory_mode(allowed: c_int, interface: u32, suits_device: bool) -> c_int {
    match allowed {
        FI_MR_BASIC | FI_MR_SCALABLE => allowed,
        _ if interface < version(1, 5) => FI_MR_SCALABLE,
        _ if suits_device && allowed & Keys::DEVICE_MODE == Keys::DEVICE_MODE => Keys::DEVICE_MODE,
        _ => 0,
    }
}
