//! Finding, opening and querying cards.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, ptr};

use rustix::event::{EventfdFlags, eventfd};

use super::abi::{DeviceLimits, EfaLimits, PortLimits};
use super::{completions, refuse, work, write_sized};
use crate::Gid;
use crate::settings::{self, SETTINGS};

/// `ibv_device`.
#[repr(C)]
pub(super) struct Card {
    unused: [usize; 2],
    node_type: u32,
    transport: u32,
    name: [u8; 64],
    node_name: [u8; 64],
    node_path: [u8; 256],
    path: [u8; 256],
    pub(super) gid: Gid,
}

/// `ibv_context`.
#[repr(C)]
pub(super) struct Context {
    pub(super) card: &'static Card,
    calls: [usize; 32],
    command_fd: c_int,
    event_fd: c_int,
    vectors: c_int,
    mutex: [u64; size_of::<libc::pthread_mutex_t>() / 8],
    extended_mark: usize,
}

/// `verbs_context`: further calls lie before the part that programs point to.
#[repr(C)]
struct ExtendedContext {
    calls: [usize; 64],
    size: usize,
    context: Context,
}

static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    fn text<const N: usize>(text: String) -> [u8; N] {
        std::array::from_fn(|at| *text.as_bytes().get(at).filter(|_| at < N - 1).unwrap_or(&0))
    }
    let sysfs = env::var("SYSFS_PATH").unwrap_or_default();
    // A card that has no folder of its own shares one.
    let folder = |number| {
        let shared = format!("{sysfs}/class/infiniband/efa");
        Some(format!("{shared}_{number}")).filter(|own| Path::new(own).exists()).unwrap_or(shared)
    };
    let card = |number| Card {
        unused: [0; 2],
        node_type: 7,
        transport: 4,
        name: text(format!("efa_{number}")),
        node_name: text(format!("uverbs{number}")),
        node_path: text(format!("{sysfs}/class/infiniband_verbs")),
        path: text(folder(number)),
        gid: settings::gid(SETTINGS.host, number),
    };
    (0..SETTINGS.cards).map(card).collect()
});

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *const Option<&'static Card> {
    static LIST: LazyLock<Vec<Option<&Card>>> =
        LazyLock::new(|| CARDS.iter().map(Some).chain([None]).collect());
    if let Some(count) = count {
        *count = CARDS.len() as c_int;
    }
    LIST.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: *const c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(card: &Card) -> *const c_char {
    card.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(card: &'static Card) -> *mut Context {
    let events = match eventfd(0, EventfdFlags::CLOEXEC) {
        Ok(events) => events,
        Err(error) => return refuse(error.raw_os_error()),
    };
    let mut calls = [0; 32];
    calls[12] = completions::arm as *const () as usize;
    calls[25] = work::post_send as *const () as usize;
    calls[26] = work::post_receive as *const () as usize;
    let mut further_calls = [0; 64];
    further_calls[64 - 14] = completions::create_plain as *const () as usize;
    let context = Context {
        card,
        calls,
        command_fd: events.as_raw_fd(),
        event_fd: events.into_raw_fd(),
        vectors: 1,
        mutex: Default::default(),
        extended_mark: usize::MAX,
    };
    let whole =
        ExtendedContext { calls: further_calls, size: size_of::<ExtendedContext>(), context };
    Box::into_raw(Box::new(whole)).wrapping_byte_add(offset_of!(ExtendedContext, context)).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    // SAFETY: `ibv_open_device` made the box and the descriptor.
    unsafe {
        let whole = context.byte_sub(offset_of!(ExtendedContext, context));
        drop(OwnedFd::from_raw_fd(Box::from_raw(whole.cast::<ExtendedContext>()).context.event_fd));
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(_context: &Context, to: *mut DeviceLimits) -> c_int {
    let limits = DeviceLimits {
        max_region_size: 96 << 30,
        page_sizes: !0xfff,
        vendor: 0x1d0f,
        part: 0xefa0 + SETTINGS.generation,
        max_pairs: settings::MAX_PAIRS.into(),
        max_requests: settings::MAX_SENDS,
        max_buffers: settings::SEND_BUFFERS,
        max_rdma_buffers: 1,
        max_queues: 512,
        max_completions: settings::MAX_COMPLETIONS,
        max_regions: 1 << 18,
        max_domains: 256,
        max_handles: SETTINGS.max_handles.into(),
        max_partitions: 1,
        ports: 1,
        ..DeviceLimits::default()
    };
    // SAFETY: the caller gave room for it.
    unsafe { to.write(limits) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(_context: &Context, port: u8, to: *mut PortLimits) -> c_int {
    if port != 1 {
        return libc::EINVAL;
    }
    let limits = PortLimits {
        state: 4,
        mtus: [5; 2],
        gids: 1,
        max_message: settings::MAX_MESSAGE as u32,
        partitions: 1,
        width: 2,
        speed: 32,
        physical_state: 5,
        ..PortLimits::default()
    };
    // SAFETY: the caller gave room for it.
    unsafe { to.write(limits) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(context: &Context, port: u8, at: c_int, to: *mut Gid) -> c_int {
    if (port, at) != (1, 0) {
        return -1;
    }
    // SAFETY: the caller gave room for it.
    unsafe { to.write(context.card.gid) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_device(_: &Context, to: *mut EfaLimits, len: u32) -> c_int {
    // Read, settable retries, senders' GIDs, write, unsolicited immediates.
    let offered = [SETTINGS.read, true, true, SETTINGS.write, SETTINGS.unsolicited];
    let limits = EfaLimits {
        mask: 0,
        max_sends: settings::MAX_SENDS,
        max_receives: settings::MAX_RECEIVE_BUFFERS,
        send_buffers: settings::SEND_BUFFERS as u16,
        receive_buffers: settings::RECEIVE_BUFFERS as u16,
        max_inline: [settings::MAX_INLINE as u16, SETTINGS.max_inline() as u16],
        capabilities: offered.iter().rev().fold(0, |bits, &bit| bits << 1 | u32::from(bit)),
        max_rdma: if SETTINGS.read || SETTINGS.write { SETTINGS.max_rdma } else { 0 },
    };
    // SAFETY: the caller gave `len` bytes.
    unsafe { write_sized(limits, to, len) }
}

/// Answers that forking needs no preparation.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    2
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// The card has no asynchronous events.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(_context: &Context, _event: *mut c_void) -> c_int {
    refuse::<()>(libc::EAGAIN);
    -1
}

/// Calls about what this card does not model. The real library must not see our objects.
macro_rules! unsupported {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> *const c_void {
            refuse::<()>(libc::EOPNOTSUPP);
            ptr::null()
        }
    )*};
}
unsupported!(ibv_create_cq, ibv_create_qp, ibv_create_srq);
unsupported!(ibv_destroy_srq, ibv_ack_async_event);

/// The one partition is the default.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(_context: &Context, port: u8, at: c_int, to: &mut u16) -> c_int {
    *to = 0xffff;
    if (port, at) == (1, 0) { 0 } else { -1 }
}
