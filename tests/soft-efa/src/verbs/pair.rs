//! Creating SRD queue pairs and moving them through their states.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{Depths, EfaPairSetup, Locks, PairChange, PairSetup, RingLayout};
use super::completions::Queue;
use super::device::Context;
use super::domain::Domain;
use super::requests::Requests;
use super::work::{self, Batch};
use super::{export, read_sized, require, write_sized};
use crate::entries::{ReceiveEntry, SendEntry};
use crate::meter::Charge;
use crate::nic::{self, Id};
use crate::ring::Ring;
use crate::settings::{self, SETTINGS};

pub(super) const RESET: u32 = 0;
const INITIALISED: u32 = 1;
const RECEIVING: u32 = 2;
pub(super) const SENDING: u32 = 3;

const DRIVER_KIND: u32 = 0xff;
const HAS_DOMAIN: u32 = 1;
const HAS_OPERATIONS: u32 = 1 << 6;
const MAX_BATCH: u32 = 16;

/// `ibv_qp_ex`.
#[repr(C)]
pub(super) struct Pair {
    context: *const Context,
    user: *mut c_void,
    domain: *mut Domain,
    send_queue: *mut Queue,
    receive_queue: *mut Queue,
    shared_receives: usize,
    handle: u32,
    qpn: u32,
    pub(super) state: u32,
    kind: u32,
    locks: Locks,
    events: u64,
    mask: u64,
    pub(super) request: u64,
    pub(super) request_flags: u32,
    calls: [usize; 22],

    id: Id,
    is_extended: bool,
    pub(super) signals_all: bool,
    pub(super) depths: Depths,
    pub(super) sends: WorkQueue<SendEntry>,
    pub(super) receives: WorkQueue<ReceiveEntry>,
    pub(super) batch: Option<Batch>,
}

pub(super) struct WorkQueue<Entry> {
    pub(super) ring: Arc<Ring<Entry>>,
    pub(super) requests: Requests,
    pub(super) posted: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_create_qp_ex(
    context: &Context,
    setup: &mut PairSetup,
    efa: *const EfaPairSetup,
    len: u32,
) -> *mut Pair {
    // SAFETY: the caller gave `len` bytes.
    export(unsafe { read_sized(efa, len) }.and_then(|efa| {
        check(setup, &efa)?;
        create(context, setup, &efa)
    }))
}

fn check(setup: &PairSetup, efa: &EfaPairSetup) -> Result<(), c_int> {
    let offered = 0b1100 | u64::from(SETTINGS.read) << 4 | if SETTINGS.write { 0b11 } else { 0 };
    require(setup.kind == DRIVER_KIND && efa.mask == 0 && efa.zero == 0, libc::EINVAL)?;
    require(efa.kind == 0 && efa.flags <= SETTINGS.unsolicited.into(), libc::EOPNOTSUPP)?;
    require(matches!(efa.service_level, 0 | 8), libc::EINVAL)?;
    Charge::FastPairs.pay((efa.service_level == 8).into())?;
    require(setup.mask & !(HAS_DOMAIN | HAS_OPERATIONS) == 0, libc::EOPNOTSUPP)?;
    require(setup.mask & HAS_DOMAIN != 0 && setup.shared_receives == 0, libc::EINVAL)?;
    require(setup.mask == HAS_DOMAIN || setup.operations & !offered == 0, libc::EOPNOTSUPP)?;
    require(!setup.send_queue.is_null() && !setup.receive_queue.is_null(), libc::EINVAL)?;
    let Depths { sends, receives, send_buffers, receive_buffers, inline } = setup.depths;
    // The card has the same bytes for a send ring, however wide its entries.
    let fits = sends <= settings::MAX_SENDS >> u8::from(is_wide(&setup.depths))
        && send_buffers <= settings::SEND_BUFFERS
        && (1..=settings::RECEIVE_BUFFERS).contains(&receive_buffers)
        && receives <= settings::MAX_RECEIVE_BUFFERS / receive_buffers
        && inline as usize <= SETTINGS.max_inline();
    require(fits, libc::EINVAL)
}

fn is_wide(depths: &Depths) -> bool {
    depths.inline as usize > settings::MAX_INLINE
}

fn create(
    context: &Context,
    setup: &mut PairSetup,
    efa: &EfaPairSetup,
) -> Result<Box<Pair>, c_int> {
    let depths = &mut setup.depths;
    let sends =
        Ring::with_entry_size(depths.sends.max(32), SendEntry::NARROW << u8::from(is_wide(depths)));
    let receives = Ring::new(depths.receives * depths.receive_buffers);
    (depths.sends, depths.receives) =
        (sends.entries(), receives.entries() / depths.receive_buffers);
    // SAFETY: they are a domain and two completion queues.
    let [domain, send_queue, receive_queue] =
        unsafe { [(*setup.domain).id, (*setup.send_queue).id, (*setup.receive_queue).id] };
    let attached = nic::lock().attach(nic::Pair {
        gid: context.card.gid,
        domain,
        sends: sends.clone(),
        receives: receives.clone(),
        send_queue,
        receive_queue,
        max_inline: if is_wide(depths) { settings::MAX_WIDE_INLINE } else { settings::MAX_INLINE },
        unsolicited: efa.flags != 0,
        qkey: 0,
        not_ready_retries: 7,
        can_receive: false,
        can_send: false,
        driven_directly: false,
    });
    let (id, qpn) = attached.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))?;
    let is_extended = setup.mask & HAS_OPERATIONS != 0;
    let pair = Box::new(Pair {
        context,
        user: setup.user,
        domain: setup.domain,
        send_queue: setup.send_queue,
        receive_queue: setup.receive_queue,
        shared_receives: 0,
        handle: 0,
        qpn: qpn.into(),
        state: RESET,
        kind: DRIVER_KIND,
        locks: Locks::default(),
        events: 0,
        mask: 0,
        request: 0,
        request_flags: 0,
        calls: work::calls(if is_extended { setup.operations } else { 0 }),
        id,
        is_extended,
        signals_all: setup.signals_all != 0,
        depths: *depths,
        sends: WorkQueue { ring: sends, requests: Requests::new(depths.sends), posted: 0 },
        receives: WorkQueue { ring: receives, requests: Requests::new(depths.receives), posted: 0 },
        batch: None,
    });
    // SAFETY: they are completion queues.
    unsafe {
        (*pair.send_queue).requests.insert((qpn, false), pair.sends.requests.clone());
        (*pair.receive_queue).requests.insert((qpn, true), pair.receives.requests.clone());
    }
    Ok(pair)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(pair: Box<Pair>) -> c_int {
    nic::lock().detach(pair.id);
    // SAFETY: completion queues cannot be destroyed while they have requests tables.
    unsafe {
        (*pair.send_queue).requests.remove(&(pair.qpn as u16, false));
        (*pair.receive_queue).requests.remove(&(pair.qpn as u16, true));
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(pair: &mut Pair) -> Option<&mut Pair> {
    pair.is_extended.then_some(pair)
}

/// Allows only the three steps from reset to sending, each with exactly its attributes.
#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(pair: &mut Pair, change: &PairChange, mask: u32) -> c_int {
    const WITH_RETRIES: u32 = 0x800;
    let mut nic = nic::lock();
    let card = nic.pair(pair.id);
    match (pair.state, change.state, mask) {
        // A Q_Key with its top bit set is privileged.
        (RESET, INITIALISED, 0x71) if change.qkey >> 31 != 0 => return libc::EPERM,
        (RESET, INITIALISED, 0x71) if (change.port, change.partition) == (1, 0) => {
            card.qkey = change.qkey;
        }
        (INITIALISED, RECEIVING, 0x1) => card.can_receive = true,
        (RECEIVING, SENDING, _) if mask & !WITH_RETRIES == 0x1_0001 => {
            card.can_send = true;
            if mask & WITH_RETRIES != 0 {
                card.not_ready_retries = change.not_ready_retries.min(7);
            }
        }
        _ => return libc::EINVAL,
    }
    pair.state = change.state;
    0
}

/// A whole operation never lands in order, so the answer is 0 unless capabilities are asked for.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_pair: &Pair, _operation: u32, flags: u32) -> c_int {
    const ALIGNED_128_BYTES: c_int = 1 << 1;
    if SETTINGS.in_order && flags & 1 != 0 { ALIGNED_128_BYTES } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_qp_wqs(
    pair: &Pair,
    sends: *mut RingLayout,
    receives: *mut RingLayout,
    len: u32,
) -> c_int {
    if !SETTINGS.rings {
        return libc::EOPNOTSUPP;
    }
    nic::lock().pair(pair.id).driven_directly = true;
    nic::wake();
    // SAFETY: the caller gave `len` bytes for each.
    unsafe {
        write_sized(layout(&pair.sends.ring, MAX_BATCH), sends, len);
        write_sized(layout(&pair.receives.ring, pair.receives.ring.entries()), receives, len)
    }
}

pub(super) fn layout<Entry>(ring: &Ring<Entry>, max_batch: u32) -> RingLayout
where
    Entry: FromBytes + IntoBytes + Immutable,
{
    RingLayout {
        mask: 0,
        start: ring.start(),
        entry_size: ring.entry_size as u32,
        entries: ring.entries(),
        doorbell: ring.doorbell.as_ptr(),
        max_batch,
        capabilities: 0,
    }
}
