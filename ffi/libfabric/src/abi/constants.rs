//! The constants that the provider uses.

use std::ffi::c_int;

constants! {
    CONSTANTS;
    "caps and flags": u64 {
        FI_MSG = 1 << 1, FI_RMA = 1 << 2, FI_TAGGED = 1 << 3, FI_ATOMIC = 1 << 4,
        FI_MULTICAST = 1 << 5, FI_HMEM = 1 << 47, FI_SHARED_AV = 1 << 53, FI_NAMED_RX_CTX = 1 << 58,
        FI_READ = 1 << 8, FI_WRITE = 1 << 9, FI_RECV = 1 << 10, FI_SEND = 1 << 11,
        FI_REMOTE_READ = 1 << 12, FI_REMOTE_WRITE = 1 << 13, FI_MULTI_RECV = 1 << 16,
        FI_REMOTE_CQ_DATA = 1 << 17,
        FI_MORE = 1 << 18, FI_PEEK = 1 << 19, FI_TRIGGER = 1 << 20, FI_FENCE = 1 << 21,
        FI_COMPLETION = 1 << 24, FI_INJECT = 1 << 25, FI_INJECT_COMPLETE = 1 << 26,
        FI_TRANSMIT_COMPLETE = 1 << 27, FI_DELIVERY_COMPLETE = 1 << 28, FI_AFFINITY = 1 << 29,
        FI_COMMIT_COMPLETE = 1 << 30, FI_MATCH_COMPLETE = 1 << 31, FI_LOCAL_COMM = 1 << 51,
        FI_REMOTE_COMM = 1 << 52, FI_NUMERICHOST = 1 << 55, FI_RMA_EVENT = 1 << 56,
        FI_SOURCE = 1 << 57, FI_DIRECTED_RECV = 1 << 59,
    }
    "the flags of one call": u64 {
        FI_CLAIM = 1 << 59, FI_DISCARD = 1 << 58, FI_SELECTIVE_COMPLETION = 1 << 59,
        FI_SYMMETRIC = 1 << 59, FI_SYNC_ERR = 1 << 58, FI_FETCH_ATOMIC = 1 << 58,
        FI_COMPARE_ATOMIC = 1 << 59,
    }
    "mode": u64 {
        FI_MSG_PREFIX = 1 << 58,
    }
    "msg_order": u64 {
        FI_ORDER_RAR = 1, FI_ORDER_RAW = 1 << 1, FI_ORDER_WAR = 1 << 3, FI_ORDER_WAW = 1 << 4,
        FI_ORDER_SAR = 1 << 6, FI_ORDER_SAW = 1 << 7, FI_ORDER_RMA_RAR = 1 << 32,
        FI_ORDER_RMA_RAW = 1 << 33, FI_ORDER_RMA_WAR = 1 << 34, FI_ORDER_RMA_WAW = 1 << 35,
        FI_ORDER_SAS = 1 << 8, FI_ORDER_ATOMIC_RAR = 1 << 36, FI_ORDER_ATOMIC_RAW = 1 << 37,
        FI_ORDER_ATOMIC_WAR = 1 << 38, FI_ORDER_ATOMIC_WAW = 1 << 39,
    }
    "fi_addr_t and keys": u64 {
        FI_ADDR_UNSPEC = u64::MAX, FI_ADDR_NOTAVAIL = u64::MAX, FI_KEY_NOTAVAIL = u64::MAX,
    }
    "addr_format": u32 {
        FI_FORMAT_UNSPEC = 0, FI_SOCKADDR = 1, FI_SOCKADDR_IN = 2, FI_SOCKADDR_IN6 = 3,
        FI_ADDR_EFA = 12, FI_PROV_SPECIFIC = 1 << 31,
    }
    "protocol": u32 {
        FI_PROTO_EFA = 20,
    }
    "fi_ep_type": u32 {
        FI_EP_MSG = 1, FI_EP_DGRAM = 2, FI_EP_RDM = 3,
    }
    "fi_av_type": u32 {
        FI_AV_UNSPEC = 0, FI_AV_TABLE = 2,
    }
    "fi_progress": u32 {
        FI_PROGRESS_AUTO = 1, FI_PROGRESS_MANUAL = 2,
    }
    "fi_threading": u32 {
        FI_THREAD_SAFE = 1, FI_THREAD_DOMAIN = 3,
    }
    "fi_resource_mgmt": u32 {
        FI_RM_DISABLED = 1, FI_RM_ENABLED = 2,
    }
    "tclass": u32 {
        FI_TC_DSCP = 0x100, FI_TC_LOW_LATENCY = 0x201, FI_TC_BULK_DATA = 0x203,
        FI_TC_SCAVENGER = 0x204, FI_TC_NETWORK_CTRL = 0x205,
    }
    "tx_ctx_cnt and rx_ctx_cnt": usize {
        FI_SHARED_CONTEXT = usize::MAX,
    }
    "mr_mode": c_int {
        FI_MR_BASIC = 1, FI_MR_SCALABLE = 2, FI_MR_VIRT_ADDR = 1 << 4, FI_MR_ALLOCATED = 1 << 5,
        FI_MR_PROV_KEY = 1 << 6, FI_MR_ENDPOINT = 1 << 9, FI_MR_HMEM = 1 << 10,
    }
    "fi_hmem_iface": u32 {
        FI_HMEM_SYSTEM = 0,
    }
    "a NIC's attributes": u32 {
        FI_BUS_PCI = 1, FI_LINK_UP = 2,
    }
    "fclass": usize {
        FI_CLASS_FABRIC = 1, FI_CLASS_DOMAIN = 2, FI_CLASS_EP = 3, FI_CLASS_SEP = 4,
        FI_CLASS_RX_CTX = 5, FI_CLASS_SRX_CTX = 6, FI_CLASS_TX_CTX = 7, FI_CLASS_STX_CTX = 8,
        FI_CLASS_PEP = 9,
        FI_CLASS_AV = 11, FI_CLASS_MR = 12, FI_CLASS_EQ = 13, FI_CLASS_CQ = 14, FI_CLASS_CNTR = 15,
        FI_CLASS_CONNREQ = 18, FI_CLASS_NIC = 20,
    }
    "fi_control": c_int {
        FI_GETOPSFLAG = 2, FI_SETOPSFLAG = 3, FI_ALIAS = 4, FI_GETWAIT = 5, FI_ENABLE = 6,
        FI_BACKLOG = 7, FI_GET_RAW_MR = 8, FI_MAP_RAW_MR = 9, FI_UNMAP_KEY = 10, FI_QUEUE_WORK = 11,
        FI_CANCEL_WORK = 12, FI_FLUSH_WORK = 13, FI_REFRESH = 14, FI_DUP = 15, FI_GETWAITOBJ = 16,
    }
    "fi_getopt": c_int {
        FI_OPT_ENDPOINT = 0, FI_OPT_MIN_MULTI_RECV = 0, FI_OPT_CM_DATA_SIZE = 1,
        FI_OPT_FI_HMEM_P2P = 8, FI_HMEM_P2P_ENABLED = 0, FI_HMEM_P2P_REQUIRED = 1,
        FI_HMEM_P2P_PREFERRED = 2, FI_HMEM_P2P_DISABLED = 3,
    }
    "fi_wait_obj": u32 {
        FI_WAIT_NONE = 0, FI_WAIT_UNSPEC = 1, FI_WAIT_FD = 3, FI_WAIT_YIELD = 5,
    }
    "events": u32 {
        FI_CONNREQ = 1, FI_CONNECTED = 2, FI_SHUTDOWN = 3,
    }
    "fi_cq_format": u32 {
        FI_CQ_FORMAT_UNSPEC = 0, FI_CQ_FORMAT_CONTEXT = 1, FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3, FI_CQ_FORMAT_TAGGED = 4,
    }
    "counters and triggers": u32 {
        FI_CNTR_EVENTS_COMP = 0, FI_TRIGGER_THRESHOLD = 0,
    }
    "deferred work": u32 {
        FI_OP_RECV = 0, FI_OP_SEND = 1, FI_OP_TRECV = 2, FI_OP_TSEND = 3, FI_OP_READ = 4,
        FI_OP_WRITE = 5, FI_OP_ATOMIC = 6, FI_OP_FETCH_ATOMIC = 7, FI_OP_COMPARE_ATOMIC = 8,
        FI_OP_CNTR_SET = 9, FI_OP_CNTR_ADD = 10,
    }
    "settings and logs": c_int {
        FI_PARAM_STRING = 0, FI_LOG_CORE = 0, FI_LOG_WARN = 0, FI_LOG_INFO = 2, FI_LOG_DEBUG = 3,
    }
    "the errors that errno lacks": c_int {
        FI_EOTHER = 256, FI_ETOOSMALL = 257, FI_EOPBADSTATE = 258, FI_EAVAIL = 259,
        FI_EBADFLAGS = 260, FI_ENOEQ = 261, FI_EDOMAIN = 262, FI_ENOCQ = 263, FI_ETRUNC = 265,
        FI_ENOKEY = 266, FI_ENOAV = 267,
    }
}

/// The flag with which a layering provider, such as rxm, looks for something to sit on.
pub const FOR_LAYERING: u64 = 1 << 59;

// Later releases added these.
pub const FI_SOCKADDR_IP: u32 = 17;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
pub const FI_OPT_MAX_MSG_SIZE: c_int = 12;
pub const FI_OPT_MAX_RMA_SIZE: c_int = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: c_int = 15;
pub const FI_OPT_INJECT_MSG_SIZE: c_int = 16;
pub const FI_OPT_INJECT_RMA_SIZE: c_int = 18;
pub const FI_OPT_INJECT_ATOMIC_SIZE: c_int = 19;
pub const FI_MR_DMABUF: u64 = 1 << 40;

// The stock EFA provider's options, each a `bool`.
const EFA_OPTIONS: c_int = -(0xefa << 16);
pub const FI_OPT_EFA_EMULATED_READ: c_int = EFA_OPTIONS + 1;
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = EFA_OPTIONS + 2;
pub const FI_OPT_EFA_EMULATED_ATOMICS: c_int = EFA_OPTIONS + 3;
pub const FI_OPT_EFA_USE_DEVICE_RDMA: c_int = EFA_OPTIONS + 4;
pub const FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: c_int = EFA_OPTIONS + 5;
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = EFA_OPTIONS + 6;
pub const FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV: c_int = EFA_OPTIONS + 8;
