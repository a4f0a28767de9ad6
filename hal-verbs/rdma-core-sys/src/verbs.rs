//! The structs of `infiniband/verbs.h`.

use core::ffi::{c_char, c_int, c_void};
use core::mem::offset_of;

use libc::{pthread_cond_t, pthread_mutex_t};

/// C's `union ibv_gid`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ibv_gid {
    /// The GID in network order.
    pub raw: [u8; 16],
}

/// The union `wr` of an [`ibv_send_wr`].
#[repr(C)]
#[derive(Clone, Copy)]
pub union ibv_send_target {
    /// For a remote read or write.
    pub rdma: ibv_send_rdma,
    /// For a datagram.
    pub ud: ibv_send_ud,
    _atomic: [u64; 4],
}

/// `wr.rdma` of an [`ibv_send_wr`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_send_rdma {
    /// The first remote byte.
    pub remote_addr: u64,
    /// The remote region's key.
    pub rkey: u32,
}

/// `wr.ud` of an [`ibv_send_wr`].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_send_ud {
    /// The destination port.
    pub ah: *mut ibv_ah,
    /// The destination queue pair.
    pub remote_qpn: u32,
    /// Its Q_Key.
    pub remote_qkey: u32,
}

structs! {
    VERBS_LAYOUTS;

    ibv_device {
        _ops: [usize; 2], node_type: i32, transport_type: i32,
        name: [c_char; 64], dev_name: [c_char; 64],
        dev_path: [c_char; 256], ibdev_path: [c_char; 256],
    }

    ibv_context_ops {
        _setup: [usize; 11],
        poll_cq: call!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: call!((*mut ibv_cq, c_int) -> c_int),
        _cq_and_srq: [usize; 7],
        post_srq_recv: call!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _qp: [usize; 4],
        post_send: call!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: call!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _rest: [usize; 5],
    }

    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops,
        cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: pthread_mutex_t, abi_compat: *mut c_void,
    }

    /// It grows at the front, so offsets count back from `context`: see [`verbs_context::of`].
    verbs_context {
        query_port: call!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        _newer: [usize; 24],
        create_cq_ex: call!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        _flows: [usize; 7],
        create_qp_ex: call!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        _older: [usize; 4], _placeholder: u64,
        sz: usize, context: ibv_context,
    }

    ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64,
        max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32,
        max_qp: c_int, max_qp_wr: c_int, device_cap_flags: u32,
        max_sge: c_int, max_sge_rd: c_int, max_cq: c_int, max_cqe: c_int,
        max_mr: c_int, max_pd: c_int,
        max_qp_rd_atom: c_int, max_ee_rd_atom: c_int, max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int, _unused: [c_int; 10],
        max_ah: c_int, _fmr: [c_int; 2],
        max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }

    /// Newer headers append to it; the exported `ibv_query_port` fills no more than this.
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int,
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8,
        subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8,
        phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16,
    }

    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }

    /// `element` is a queue or, in its first `int`, a port number, as `event_type` says.
    ibv_async_event { element: *mut c_void, event_type: u32 }

    ibv_pd { context: *mut ibv_context, handle: u32 }

    ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize,
        handle: u32, lkey: u32, rkey: u32,
    }

    ibv_global_route {
        dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }

    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8,
    }

    ibv_ah { context: *mut ibv_context, pd: *mut ibv_pd, handle: u32 }

    ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int }

    ibv_cq {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void,
        handle: u32, cqe: c_int, mutex: pthread_mutex_t, cond: pthread_cond_t,
        comp_events_completed: u32, async_events_completed: u32,
    }

    ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }

    ibv_poll_cq_attr { comp_mask: u32 }

    /// It starts like an [`ibv_cq`], so a pointer to it may be cast to one.
    ibv_cq_ex {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void,
        handle: u32, cqe: c_int, mutex: pthread_mutex_t, cond: pthread_cond_t,
        comp_events_completed: u32, async_events_completed: u32,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: call!((*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int),
        next_poll: call!((*mut ibv_cq_ex) -> c_int),
        end_poll: call!((*mut ibv_cq_ex)),
        read_opcode: call!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: call!((*mut ibv_cq_ex) -> u32),
        read_byte_len: call!((*mut ibv_cq_ex) -> u32),
        read_imm_data: call!((*mut ibv_cq_ex) -> u32),
        read_qp_num: call!((*mut ibv_cq_ex) -> u32),
        read_src_qp: call!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: call!((*mut ibv_cq_ex) -> u32),
        read_slid: call!((*mut ibv_cq_ex) -> u32),
        _rest: [usize; 7],
    }

    /// `imm_data` is in network order, here and wherever else it appears.
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }

    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }

    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }

    ibv_srq {
        context: *mut ibv_context, srq_context: *mut c_void, pd: *mut ibv_pd, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }

    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }

    ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
        comp_mask: u32, pd: *mut ibv_pd, xrcd: *mut c_void, create_flags: u32,
        max_tso_header: u16, rwq_ind_tbl: *mut c_void, _rx_hash: [usize; 2], _rx_hash_fields: u64,
        source_qpn: u32, send_ops_flags: u64,
    }

    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8,
        rate_limit: u32,
    }

    ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd,
        send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        _atomics_and_windows: [usize; 4],
        wr_rdma_read: call!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: call!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: call!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: call!((*mut ibv_qp_ex)),
        wr_send_imm: call!((*mut ibv_qp_ex, u32)),
        _other_sends: [usize; 2],
        wr_set_ud_addr: call!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        _xrc: usize,
        wr_set_inline_data: call!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: call!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: call!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: call!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: call!((*mut ibv_qp_ex)),
        wr_complete: call!((*mut ibv_qp_ex) -> c_int),
        wr_abort: call!((*mut ibv_qp_ex)),
        _rest: usize,
    }

    ibv_sge { addr: u64, length: u32, lkey: u32 }

    ibv_data_buf { addr: *mut c_void, length: usize }

    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int,
        opcode: u32, send_flags: u32, imm_data: u32, wr: ibv_send_target,
        remote_srqn as "qp_type.xrc.remote_srqn": u32, _windows: [u64; 6],
    }

    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
}

impl verbs_context {
    /// The extended operations of a context, if its provider has all that are declared here.
    ///
    /// # Safety
    /// `context` is open.
    pub unsafe fn of(context: *mut ibv_context) -> Option<*mut Self> {
        let extended = context.wrapping_byte_sub(offset_of!(Self, context)).cast::<Self>();
        // SAFETY: an `abi_compat` of all ones says that `sz` precedes the context.
        let whole = unsafe {
            (*context).abi_compat.addr() == usize::MAX && (*extended).sz >= size_of::<Self>()
        };
        whole.then_some(extended)
    }
}
