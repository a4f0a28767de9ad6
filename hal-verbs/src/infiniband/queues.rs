//! Makes UD and RC queue pairs.
#![allow(unsafe_code)]

use core::ptr;

use cambric_hal::Error;
use rdma_core_sys::{ibv_qp_cap, ibv_qp_init_attr};

use super::Port;
use crate::object::{CompletionQueue, QueuePair, SharedReceiveQueue, created};

/// Makes a queue pair, and says how many bytes it can send inline. No query tells what a device
/// allows, so this asks for less until it is granted.
pub(super) fn create_pair(
    port: &Port,
    qp_type: u32,
    wanted: ibv_qp_cap,
    queues: [&CompletionQueue; 2],
    shared: Option<&SharedReceiveQueue>,
) -> Result<(QueuePair, usize), Error> {
    let (domain, mut cap) = (port.domain(), wanted);
    if cap.max_send_wr.max(cap.max_recv_wr) > port.device().max_qp_wr as u32 {
        return Err(Error::Limit("a queue depth is more than the RDMA device allows"));
    }
    loop {
        let [send_cq, recv_cq] = queues.map(CompletionQueue::raw);
        let srq = shared.map_or(ptr::null_mut(), SharedReceiveQueue::raw);
        let mut init =
            ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..Default::default() };
        // SAFETY: the domain and the queues are live.
        let pair = unsafe { (domain.context().verbs().ibv_create_qp)(domain.raw(), &mut init) };
        match created(pair, "the RDMA device could not make a queue pair") {
            Ok(pair) => {
                // SAFETY: it was just made from these, and is ours alone.
                let pair = unsafe { QueuePair::from_raw(domain, queues, pair) };
                return Ok((pair, init.cap.max_inline_data.min(wanted.max_inline_data) as usize));
            }
            Err(error) if cap.max_inline_data == 0 => return Err(error),
            Err(_) => cap.max_inline_data /= 2,
        }
    }
}
