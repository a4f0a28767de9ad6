//! The structs and constants of `infiniband/efadv.h`, and newer ones of `verbs.h` for EFA alone.
//!
//! These structs grow at the end, and every call is told the size that the caller knows. An older
//! library accepts a longer input if the rest is zero.

use core::ffi::c_int;

use crate::ibv_gid;

structs! {
    EFADV_LAYOUTS;

    efadv_device_attr {
        comp_mask: u64, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        inline_buf_size: u16, inline_buf_size_ex: u16, device_caps: u32, max_rdma_size: u32,
    }

    efadv_ah_attr { comp_mask: u64, ahn: u16, _reserved: [u8; 6] }

    efadv_qp_init_attr { comp_mask: u64, driver_qp_type: u32, flags: u16, sl: u8, _reserved: u8 }

    efadv_cq_init_attr { comp_mask: u64, wc_flags: u64 }

    efadv_cq {
        comp_mask: u64,
        wc_read_sgid: call!((*mut efadv_cq, *mut ibv_gid) -> c_int),
        wc_is_unsolicited: call!((*mut efadv_cq) -> bool),
    }

    efadv_wq_attr {
        comp_mask: u64, buffer: *mut u8, entry_size: u32, num_entries: u32, doorbell: *mut u32,
        max_batch: u32, caps: u16, _reserved: [u8; 2],
    }

    efadv_cq_attr {
        comp_mask: u64, buffer: *mut u8, entry_size: u32, num_entries: u32, doorbell: *mut u32,
    }
}

constants! {
    EFADV_CONSTANTS;

    "efadv_device_attr.device_caps": u32 {
        EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1,
        EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
        EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID = 1 << 2,
        EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
        EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV = 1 << 4,
    }

    "efadv_qp_init_attr.flags": u16 { EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV = 1 }

    "ibv_query_qp_data_in_order": u32 {
        IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS = 1,
        IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES = 1 << 1,
    }

    "efadv_qp_init_attr.driver_qp_type": u32 { EFADV_QP_DRIVER_TYPE_SRD = 0 }

    "efadv_cq_init_attr.wc_flags": u64 {
        EFADV_WC_EX_WITH_SGID = 1,
        EFADV_WC_EX_WITH_IS_UNSOLICITED = 1 << 1,
    }
}
