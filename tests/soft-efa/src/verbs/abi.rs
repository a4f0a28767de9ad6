//! The C structures that calls take, on 64-bit Linux. Runs of unused fields are padding.

use std::ffi::c_void;

use super::completions::{Channel, Queue};
use super::domain::{Domain, Handle};
use crate::Gid;

/// The mutex and the condition variable in the middle of `ibv_cq` and `ibv_qp`.
pub(super) type Locks =
    [u64; (size_of::<libc::pthread_mutex_t>() + size_of::<libc::pthread_cond_t>()) / 8];

/// `ibv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub(super) struct DeviceLimits {
    pub(super) firmware_and_guids: [u64; 10],
    pub(super) max_region_size: u64,
    pub(super) page_sizes: u64,
    pub(super) vendor: u32,
    pub(super) part: u32,
    pub(super) hardware_version: u32,
    pub(super) max_pairs: u32,
    pub(super) max_requests: u32,
    pub(super) flags: u32,
    pub(super) max_buffers: u32,
    pub(super) max_rdma_buffers: u32,
    pub(super) max_queues: u32,
    pub(super) max_completions: u32,
    pub(super) max_regions: u32,
    pub(super) max_domains: u32,
    pub(super) unused: [u32; 14],
    pub(super) max_handles: u32,
    pub(super) also_unused: [u32; 5],
    pub(super) max_partitions: u16,
    pub(super) ack_delay: u8,
    pub(super) ports: u8,
}

/// `ibv_port_attr`, as far as the oldest callers have it.
#[derive(Default)]
#[repr(C)]
pub(super) struct PortLimits {
    pub(super) state: u32,
    pub(super) mtus: [u32; 2],
    pub(super) gids: u32,
    pub(super) flags: u32,
    pub(super) max_message: u32,
    pub(super) counters: [u32; 2],
    pub(super) partitions: u16,
    pub(super) unused: [u8; 9],
    pub(super) width: u8,
    pub(super) speed: u8,
    pub(super) physical_state: u8,
    pub(super) link_layer: u8,
}

/// `efadv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub(super) struct EfaLimits {
    pub(super) mask: u64,
    pub(super) max_sends: u32,
    pub(super) max_receives: u32,
    pub(super) send_buffers: u16,
    pub(super) receive_buffers: u16,
    pub(super) max_inline: [u16; 2],
    pub(super) capabilities: u32,
    pub(super) max_rdma: u32,
}

/// `ibv_ah_attr`.
#[repr(C)]
pub(super) struct HandleSetup {
    pub(super) gid: Gid,
    unused: [u8; 14],
    pub(super) port: u8,
}

/// `ibv_cq_init_attr_ex`.
#[repr(C)]
pub(super) struct QueueSetup {
    pub(super) entries: u32,
    pub(super) user: *mut c_void,
    pub(super) channel: *mut Channel,
    pub(super) vector: u32,
    pub(super) fields: u64,
    pub(super) mask: u32,
    pub(super) flags: u32,
}

/// `efadv_cq_init_attr`, without what only dmabufs need.
#[derive(Default)]
#[repr(C)]
pub(super) struct EfaQueueSetup {
    pub(super) mask: u64,
    pub(super) fields: u64,
}

/// `ibv_qp_cap`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Depths {
    pub(super) sends: u32,
    pub(super) receives: u32,
    pub(super) send_buffers: u32,
    pub(super) receive_buffers: u32,
    pub(super) inline: u32,
}

/// `ibv_qp_init_attr_ex`.
#[repr(C)]
pub(super) struct PairSetup {
    pub(super) user: *mut c_void,
    pub(super) send_queue: *mut Queue,
    pub(super) receive_queue: *mut Queue,
    pub(super) shared_receives: usize,
    pub(super) depths: Depths,
    pub(super) kind: u32,
    pub(super) signals_all: u32,
    pub(super) mask: u32,
    pub(super) domain: *mut Domain,
    unused: [u64; 7],
    pub(super) operations: u64,
}

/// `efadv_qp_init_attr`, without the hints that this card does not take.
#[derive(Default)]
#[repr(C)]
pub(super) struct EfaPairSetup {
    pub(super) mask: u64,
    pub(super) kind: u32,
    pub(super) flags: u16,
    pub(super) service_level: u8,
    pub(super) zero: u8,
}

/// `ibv_qp_attr`.
#[repr(C)]
pub(super) struct PairChange {
    pub(super) state: u32,
    unused: [u32; 3],
    pub(super) qkey: u32,
    also_unused: [u32; 25],
    pub(super) partition: u16,
    still_unused: [u8; 7],
    pub(super) port: u8,
    timers: [u8; 2],
    pub(super) not_ready_retries: u8,
}

/// `efadv_wq_attr`, and `efadv_cq_attr`, which ends before `max_batch`.
#[repr(C)]
pub(super) struct RingLayout {
    pub(super) mask: u64,
    pub(super) start: *mut u8,
    pub(super) entry_size: u32,
    pub(super) entries: u32,
    pub(super) doorbell: *mut u32,
    pub(super) max_batch: u32,
    pub(super) capabilities: u32,
}

/// `ibv_sge`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) key: u32,
}

/// `ibv_data_buf`.
#[repr(C)]
pub(super) struct InlinePiece {
    pub(super) start: *const u8,
    pub(super) len: usize,
}

/// `ibv_recv_wr`.
#[repr(C)]
pub(super) struct ReceiveRequest {
    pub(super) id: u64,
    pub(super) next: *const Self,
    pub(super) pieces: *const Piece,
    pub(super) count: u32,
}

/// `ibv_send_wr`, for a datagram.
#[repr(C)]
pub(super) struct SendRequest {
    pub(super) id: u64,
    pub(super) next: *const Self,
    pub(super) pieces: *const Piece,
    pub(super) count: u32,
    pub(super) opcode: u32,
    pub(super) flags: u32,
    pub(super) immediate: u32,
    pub(super) handle: *const Handle,
    pub(super) qpn: u32,
    pub(super) qkey: u32,
}

const _: () = assert!(size_of::<DeviceLimits>() == 232 && size_of::<PortLimits>() == 48);
const _: () = assert!(size_of::<PairSetup>() == 136 && size_of::<EfaLimits>() == 32);
