//! The structs that the provider reads and writes. A pointer that it never follows may be a `usize`.

use std::ffi::{c_char, c_int};

use super::pointer::Ptr;

/// `void *`
pub type Void = Ptr<u8>;
/// `char *`
pub type Text = Ptr<c_char>;
/// Where a call stores the object that it opens.
pub type Out<T> = Ptr<Ptr<T>>;

macro_rules! opaque {
    ($($name:ident)*) => { $(pub enum $name {})* };
}

// Only calls that are not offered name these.
opaque! {
    fi_av_set_attr fi_collective_attr fi_msg_collective fi_poll_attr fi_wait_attr
    fid_av_set fid_mc fid_poll fid_wait
}

structs! {
    STRUCTS;

    /// Its `ops` is an `fi_ops`.
    fid { fclass: usize, context: Void, ops: Void }
    fid_nic {
        fid: fid, device_attr: Ptr<fi_device_attr>, bus_attr: Ptr<fi_bus_attr>,
        link_attr: Ptr<fi_link_attr>, prov_attr: usize,
    }

    fi_info {
        next: Ptr<fi_info>, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: Ptr<u8>, dest_addr: Ptr<u8>, handle: Ptr<fid>,
        tx_attr: Ptr<fi_tx_attr>, rx_attr: Ptr<fi_rx_attr>, ep_attr: Ptr<fi_ep_attr>,
        domain_attr: Ptr<fi_domain_attr>, fabric_attr: Ptr<fi_fabric_attr>, nic: Ptr<fid_nic>,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    fi_ep_attr {
        kind as "type": u32, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: Ptr<u8>,
    }
    fi_domain_attr {
        domain: Ptr<fid>, name: Text, threading: u32, control_progress: u32,
        data_progress: u32, resource_mgmt: u32, av_type: u32, mr_mode: c_int, mr_key_size: usize,
        cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize, max_ep_srx_ctx: usize,
        cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64, auth_key: Ptr<u8>,
        auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
    }
    fi_fabric_attr {
        fabric: Ptr<fid>, name: Text, prov_name: Text, prov_version: u32,
        api_version: u32,
    }
    fi_device_attr {
        name: Text, device_id: Text, device_version: Text,
        vendor_id: Text, driver: Text, firmware: Text,
    }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_bus_attr { bus_type: u32, pci as "attr.pci": fi_pci_attr }
    fi_link_attr {
        address: Text, mtu: usize, speed: usize, state: u32, network_type: Text,
    }

    fi_av_attr {
        kind as "type": u32, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: Text, map_addr: Void, flags: u64,
    }
    fi_cq_attr {
        size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: c_int,
        wait_cond: u32, wait_set: usize,
    }
    fi_cntr_attr { events: u32, wait_obj: u32, wait_set: usize, flags: u64 }
    fi_eq_attr { size: usize, flags: u64, wait_obj: u32, signaling_vector: c_int, wait_set: usize }
    fi_mr_attr {
        mr_iov: Ptr<iovec>, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: Void, auth_key_size: usize, auth_key: Ptr<u8>, iface: u32, device: u64,
    }
    fi_atomic_attr { count: usize, size: usize }
    fi_alias { fid: Out<fid>, flags: u64 }
    fi_mr_raw_attr { flags: u64, base_addr: Ptr<u64>, raw_key: Ptr<u8>, key_size: Ptr<usize> }
    fi_mr_map_raw { flags: u64, base_addr: u64, raw_key: Ptr<u8>, key_size: usize, key: Ptr<u64> }

    fi_cq_entry { op_context: usize }
    fi_cq_msg_entry { op_context: usize, flags: u64, len: usize }
    fi_cq_data_entry { op_context: usize, flags: u64, len: usize, buf: usize, data: u64 }
    fi_cq_tagged_entry {
        op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64,
    }
    /// Since version 1.20 the source's address follows it.
    fi_cq_err_entry {
        op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Ptr<u8>, err_data_size: usize,
    }
    fi_eq_cm_entry { fid: usize, info: Ptr<fi_info> }
    fi_eq_err_entry {
        fid: usize, context: usize, data: u64, err: c_int, prov_errno: c_int, err_data: Ptr<u8>,
        err_data_size: usize,
    }

    iovec { iov_base: Ptr<u8>, iov_len: usize }
    fi_ioc { addr: Ptr<u8>, count: usize }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_rma_ioc { addr: u64, count: usize, key: u64 }
    fi_msg {
        msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64, context: Ptr<u8>, data: u64,
    }
    fi_msg_tagged {
        msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64, tag: u64, ignore: u64,
        context: Ptr<u8>, data: u64,
    }
    fi_msg_rma {
        msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64, rma_iov: Ptr<fi_rma_iov>,
        rma_iov_count: usize, context: Ptr<u8>, data: u64,
    }
    fi_msg_atomic {
        msg_iov: Ptr<fi_ioc>, desc: Ptr<Void>, iov_count: usize, addr: u64, rma_iov: Ptr<fi_rma_ioc>,
        rma_iov_count: usize, datatype: u32, op: u32, context: Ptr<u8>, data: u64,
    }
    fi_msg_fetch { msg_iov: Ptr<fi_ioc>, desc: Ptr<Void>, iov_count: usize }
    fi_msg_compare { msg_iov: Ptr<fi_ioc>, desc: Ptr<Void>, iov_count: usize }

    fi_deferred_work {
        context: [usize; 8], threshold: u64, triggering_cntr: Ptr<fid>, completion_cntr: Ptr<fid>,
        op_type: u32, op: Void,
    }
    fi_op_msg { ep: Ptr<fid>, msg: fi_msg, flags: u64 }
    fi_op_tagged { ep: Ptr<fid>, msg: fi_msg_tagged, flags: u64 }
    fi_op_rma { ep: Ptr<fid>, msg: fi_msg_rma, flags: u64 }
    fi_op_atomic { ep: Ptr<fid>, msg: fi_msg_atomic, flags: u64 }
    fi_op_fetch_atomic { ep: Ptr<fid>, msg: fi_msg_atomic, fetch: fi_msg_fetch, flags: u64 }
    fi_op_compare_atomic {
        ep: Ptr<fid>, msg: fi_msg_atomic, fetch: fi_msg_fetch, compare: fi_msg_compare, flags: u64,
    }
    fi_op_cntr { cntr: Ptr<fid>, value: u64 }
    fi_trigger_threshold { cntr: Ptr<fid>, threshold: usize }
    fi_triggered_context {
        event_type: u32, threshold as "trigger.threshold": fi_trigger_threshold,
        rest as "trigger.internal[2]": usize,
    }
}

/// With `FI_MR_DMABUF`, which release 1.20 added, this is what `fi_mr_attr::mr_iov` points to.
#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    /// The address of the dmabuf's first byte.
    pub base_addr: Void,
}
