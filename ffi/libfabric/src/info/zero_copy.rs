//! Which endpoints get EFA's zero-copy receive: those that ask for nothing that it lacks.

use cambric::Transport;

use crate::abi::*;
use crate::settings::Settings;

/// Every EFA card's packets hold this much.
const MAX_MESSAGE: usize = 8192;
const LACKING: u64 =
    FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_TRIGGER | FI_HMEM;

/// Whether an endpoint that is opened with this entry, or with these hints, gets it.
pub(crate) fn suits_zero_copy(info: &fi_info, settings: &Settings) -> bool {
    let Some(endpoint) = info.ep_attr.get() else { return false };
    let sends = info.tx_attr.get().copied().unwrap_or_default();
    let receives = info.rx_attr.get().copied().unwrap_or_default();
    let config = &settings.config;
    let suits = settings.chooses_zero_copy
        && config.transport == Transport::Efa
        && config.rails.len() <= 1
        && endpoint.kind == FI_EP_RDM
        && endpoint.rx_ctx_cnt <= 1
        && (1..=MAX_MESSAGE).contains(&endpoint.max_msg_size)
        && info.caps & FI_MSG != 0
        && (info.caps | sends.caps | receives.caps) & LACKING == 0
        && (sends.msg_order | receives.msg_order) & FI_ORDER_SAS == 0
        && sends.iov_limit.max(receives.iov_limit) <= 1
        && info.domain_attr.get().is_none_or(|domain| domain.cq_data_size <= size_of::<u32>());
    // The card has the posted buffers, so there can be no UDP beside it.
    let has_udp = config.ip.has_place();
    if suits && has_udp {
        log::warn!("there is no zero-copy receive, since an interface, address or port is set");
    }
    suits && !has_udp
}

/// Takes from an entry what its hints did not ask for, and zero-copy receive lacks.
pub(super) fn narrow(info: &mut fi_info, settings: &Settings) -> Option<()> {
    let (sends, receives) = (info.tx_attr.get_mut()?, info.rx_attr.get_mut()?);
    for caps in [&mut info.caps, &mut sends.caps, &mut receives.caps] {
        *caps &= !LACKING;
    }
    sends.msg_order &= !FI_ORDER_SAS;
    sends.iov_limit = 1;
    receives.msg_order &= !FI_ORDER_SAS;
    receives.iov_limit = 1;
    receives.size = receives.size.min(settings.config.efa.receive_depth as usize);
    info.ep_attr.get_mut()?.max_msg_size = MAX_MESSAGE;
    info.domain_attr.get_mut()?.cq_data_size = size_of::<u32>();
    Some(())
}
