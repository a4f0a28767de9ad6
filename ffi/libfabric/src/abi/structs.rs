//! The structs that the provider reads and writes. A pointer that it only hands back is a `usize`.

use std::ffi::{c_char, c_int};

use super::*;

structs! {
    STRUCTS;

    fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: Ptr<c_char>, getinfo: Call,
        fabric: Call, cleanup: Call,
    }

    fid { fclass: usize, context: usize, ops: Ptr<fi_ops> }
    fid_fabric { fid: fid, ops: Ptr<fi_ops_fabric>, api_version: u32 }
    fid_domain { fid: fid, ops: Ptr<fi_ops_domain>, mr: Ptr<fi_ops_mr> }
    fid_av { fid: fid, ops: Ptr<fi_ops_av> }
    fid_cq { fid: fid, ops: Ptr<fi_ops_cq> }
    fid_cntr { fid: fid, ops: Ptr<fi_ops_cntr> }
    fid_eq { fid: fid, ops: Ptr<fi_ops_eq> }
    fid_mr { fid: fid, mem_desc: usize, key: u64 }
    fid_pep { fid: fid, ops: Ptr<fi_ops_ep>, cm: Ptr<fi_ops_cm> }
    fid_ep {
        fid: fid, ops: Ptr<fi_ops_ep>, cm: Ptr<fi_ops_cm>, msg: Ptr<fi_ops_msg>,
        rma: Ptr<fi_ops_rma>, tagged: Ptr<fi_ops_tagged>, atomic: Ptr<fi_ops_atomic>,
        collective: Ptr<fi_ops_collective>,
    }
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
        domain: Ptr<fid>, name: Ptr<c_char>, threading: u32, control_progress: u32,
        data_progress: u32, resource_mgmt: u32, av_type: u32, mr_mode: c_int, mr_key_size: usize,
        cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize, max_ep_srx_ctx: usize,
        cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64, auth_key: Ptr<u8>,
        auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
    }
    fi_fabric_attr {
        fabric: Ptr<fid>, name: Ptr<c_char>, prov_name: Ptr<c_char>, prov_version: u32,
        api_version: u32,
    }
    fi_device_attr {
        name: Ptr<c_char>, device_id: Ptr<c_char>, device_version: Ptr<c_char>,
        vendor_id: Ptr<c_char>, driver: Ptr<c_char>, firmware: Ptr<c_char>,
    }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_bus_attr { bus_type: u32, pci as "attr.pci": fi_pci_attr }
    fi_link_attr {
        address: Ptr<c_char>, mtu: usize, speed: usize, state: u32, network_type: Ptr<c_char>,
    }

    fi_av_attr {
        kind as "type": u32, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: Ptr<c_char>, map_addr: usize, flags: u64,
    }
    fi_cq_attr {
        size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: c_int,
        wait_cond: u32, wait_set: usize,
    }
    fi_cntr_attr { events: u32, wait_obj: u32, wait_set: usize, flags: u64 }
    fi_eq_attr { size: usize, flags: u64, wait_obj: u32, signaling_vector: c_int, wait_set: usize }
    fi_mr_attr {
        mr_iov: Ptr<iovec>, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: usize, auth_key_size: usize, auth_key: Ptr<u8>, iface: u32, device: u64,
    }
    fi_atomic_attr { count: usize, size: usize }
    fi_alias { fid: Ptr<Ptr<fid>>, flags: u64 }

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
        msg_iov: Ptr<iovec>, desc: usize, iov_count: usize, addr: u64, context: Ptr<u8>, data: u64,
    }
    fi_msg_tagged {
        msg_iov: Ptr<iovec>, desc: usize, iov_count: usize, addr: u64, tag: u64, ignore: u64,
        context: Ptr<u8>, data: u64,
    }
    fi_msg_rma {
        msg_iov: Ptr<iovec>, desc: usize, iov_count: usize, addr: u64, rma_iov: Ptr<fi_rma_iov>,
        rma_iov_count: usize, context: Ptr<u8>, data: u64,
    }
    fi_msg_atomic {
        msg_iov: Ptr<fi_ioc>, desc: usize, iov_count: usize, addr: u64, rma_iov: Ptr<fi_rma_ioc>,
        rma_iov_count: usize, datatype: u32, op: u32, context: Ptr<u8>, data: u64,
    }
    fi_trigger_threshold { cntr: Ptr<fid>, threshold: usize }
    fi_triggered_context {
        event_type: u32, threshold as "trigger.threshold": fi_trigger_threshold,
        rest as "trigger.internal[2]": usize,
    }
}
