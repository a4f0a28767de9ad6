//! The options that concern an RDMA card: the peer-to-peer choice, and the stock EFA provider's.

use std::ffi::c_int;

use cambric::device::{Efa, EfaConfig};
use cambric::memory::System;
use cambric::{PeerToPeer, Transport};
use cambric_hal::{Capabilities, Device, PeerSlot};

use super::arguments::{answer, given};
use super::port::Port;
use crate::abi::*;
use crate::keys::Keys;
use crate::status::{Errno, Result};
use crate::sync::lock;

const UNKNOWN: Errno = Errno(libc::ENOPROTOOPT);
const PEER_TO_PEER: [(c_int, PeerToPeer); 4] = [
    (FI_HMEM_P2P_ENABLED, PeerToPeer::Preferred),
    (FI_HMEM_P2P_PREFERRED, PeerToPeer::Preferred),
    (FI_HMEM_P2P_REQUIRED, PeerToPeer::Required),
    (FI_HMEM_P2P_DISABLED, PeerToPeer::Disabled),
];

fn switch(efa: &mut EfaConfig, name: c_int) -> Result<&mut bool> {
    Ok(match name {
        FI_OPT_EFA_USE_DEVICE_RDMA => &mut efa.device_rdma,
        FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV => &mut efa.unsolicited,
        FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => &mut efa.in_order_writes,
        FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => &mut efa.in_order_messages,
        _ => return Err(UNKNOWN),
    })
}

/// What the card does with these settings. Only a queue pair can tell, so a small one is made.
fn try_out(mut efa: EfaConfig) -> Result<Capabilities> {
    efa.send_depth = 1;
    efa.receive_depth = 1;
    Ok(Efa::new(&System, &efa)?.route(PeerSlot(0)).capabilities)
}

pub(super) fn get(port: &Port, name: c_int, value: Void, len: Ptr<usize>) -> Result {
    let socket = &lock(&port.setup).socket;
    if name == FI_OPT_FI_HMEM_P2P {
        let found = PEER_TO_PEER.iter().find(|(_, choice)| *choice == socket.peer_to_peer);
        return answer(found.map(|&(code, _)| code), value, len);
    } else if port.domain.card != Some(Transport::Efa) {
        return Err(UNKNOWN);
    }
    let mut efa = socket.config.efa.clone();
    let is_on = match name {
        FI_OPT_EFA_EMULATED_ATOMICS => true,
        FI_OPT_EFA_EMULATED_READ | FI_OPT_EFA_EMULATED_WRITE if port.keys == Keys::Chosen => true,
        FI_OPT_EFA_EMULATED_READ => !try_out(efa)?.contains(Capabilities::READ),
        FI_OPT_EFA_EMULATED_WRITE => !try_out(efa)?.contains(Capabilities::WRITE),
        _ => *switch(&mut efa, name)?,
    };
    answer(Some(is_on), value, len)
}

pub(super) fn set(port: &Port, name: c_int, value: Void, len: usize) -> Result {
    let socket = &mut lock(&port.setup).socket;
    if name == FI_OPT_FI_HMEM_P2P {
        let code = given(value, len)?;
        let found = PEER_TO_PEER.iter().find(|it| it.0 == code).ok_or(Errno::INVALID)?;
        if socket.has_started() {
            return Err(
                Errno::BAD_STATE.because("the option is set before the endpoint is enabled")
            );
        } else if found.1 == PeerToPeer::Required && port.domain.card.is_none() {
            return Err(Errno(libc::EOPNOTSUPP).because("peer-to-peer access needs an RDMA card"));
        }
        socket.peer_to_peer = found.1;
        return Ok(());
    } else if port.domain.card != Some(Transport::Efa) {
        return Err(UNKNOWN);
    }
    let mut efa = socket.config.efa.clone();
    *switch(&mut efa, name)? = given::<u8>(value, len)? != 0;
    let config = socket.unopened()?;
    // Under `auto`, or with the caller's keys, the processor would copy some writes.
    if efa.in_order_writes && (config.transport != Transport::Efa || port.keys == Keys::Chosen) {
        let needs = "in-order writes need the efa transport, and FI_MR_PROV_KEY";
        return Err(Errno(libc::EOPNOTSUPP).because(needs));
    }
    try_out(efa.clone()).map(|_| config.efa = efa)
}
