//! Completion queues, polled through `ibv_cq_ex`, and completion channels.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::abi::{EfaQueueSetup, Locks, QueueSetup, RingLayout};
use super::device::Context;
use super::requests::Requests;
use super::{export, read_sized, require, write_sized};
use crate::entries::{CompletionEntry, status};
use crate::nic::{self, CompletionQueue, Id};
use crate::ring::Ring;
use crate::settings::{MAX_COMPLETIONS, SETTINGS};
use crate::{Gid, violation};

/// `ibv_comp_channel`.
#[repr(C)]
pub(super) struct Channel {
    context: *const Context,
    descriptor: c_int,
    users: c_int,
    reader: PipeReader,
    writer: Arc<PipeWriter>,
}

type Reader = Option<extern "C" fn(&Queue) -> u32>;

/// `ibv_cq_ex`, and further on `efadv_cq`.
#[repr(C)]
pub(super) struct Queue {
    context: *const Context,
    channel: *mut Channel,
    user: *mut c_void,
    handle: u32,
    entries: u32,
    locks: Locks,
    events_acknowledged: [u32; 2],
    mask: u32,
    status: u32,
    request: u64,
    start_poll: extern "C" fn(&mut Self, &u32) -> c_int,
    next_poll: extern "C" fn(&mut Self) -> c_int,
    end_poll: extern "C" fn(&mut Self),
    readers: [Reader; 15],
    efa_mask: u64,
    read_gid: Option<unsafe extern "C" fn(*const u64, *mut Gid) -> c_int>,
    is_unsolicited: Option<unsafe extern "C" fn(*const u64) -> bool>,

    pub(super) id: Id,
    /// By queue-pair number, and by whether they are receives.
    pub(super) requests: HashMap<(u16, bool), Requests>,
    ring: Arc<Ring<CompletionEntry>>,
    taken: u32,
    events: u32,
    current: CompletionEntry,
    /// The table that `current` stays in until the program moves on.
    unreleased: Option<Requests>,
    is_polling: bool,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *const Context) -> *mut Channel {
    export(io::pipe().map_err(|_| libc::EMFILE).map(|(reader, writer)| {
        let (descriptor, writer) = (reader.as_raw_fd(), Arc::new(writer));
        Box::new(Channel { context, descriptor, users: 0, reader, writer })
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Box<Channel>) -> c_int {
    if channel.users > 0 {
        Box::leak(channel);
        return libc::EBUSY;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: &Channel,
    queue: *mut *mut Queue,
    user: *mut *mut c_void,
) -> c_int {
    let mut name = [0; size_of::<usize>()];
    if (&channel.reader).read_exact(&mut name).is_err() {
        return -1;
    }
    let fired = ptr::with_exposed_provenance_mut::<Queue>(usize::from_ne_bytes(name));
    // SAFETY: the name is the address of a queue on this channel, and the caller gave room.
    unsafe {
        (*fired).events += 1;
        queue.write(fired);
        user.write((*fired).user);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(queue: &mut Queue, count: u32) {
    queue.events_acknowledged[0] += count;
}

/// `ibv_req_notify_cq`.
pub(super) extern "C" fn arm(queue: &mut Queue, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        return libc::EOPNOTSUPP;
    } else if queue.channel.is_null() {
        violation("a completion queue without a channel was armed");
    }
    let sequence = (queue.events & 3) << CompletionQueue::SEQUENCE_SHIFT;
    let doorbell = CompletionQueue::ARM | sequence | queue.taken & 0xffff;
    nic::lock().queues.entry(queue.id).and_modify(|queue| queue.armed_with = doorbell);
    nic::wake();
    0
}

/// `ibv_create_cq_ex`.
pub(super) extern "C" fn create_plain(context: &Context, setup: &QueueSetup) -> *mut Queue {
    export(create(context, setup, EfaQueueSetup::default()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_create_cq(
    context: &Context,
    setup: &QueueSetup,
    efa: *const EfaQueueSetup,
    len: u32,
) -> *mut Queue {
    // SAFETY: the caller gave `len` bytes.
    export(unsafe { read_sized(efa, len) }.and_then(|efa| create(context, setup, efa)))
}

fn create(context: &Context, setup: &QueueSetup, efa: EfaQueueSetup) -> Result<Box<Queue>, c_int> {
    // SAFETY: it is null or a channel.
    let channel = unsafe { setup.channel.as_mut() };
    require((1..=MAX_COMPLETIONS).contains(&setup.entries), libc::EINVAL)?;
    require(efa.mask == 0 && setup.vector == 0, libc::EINVAL)?;
    require(setup.mask == 0 || setup.mask == 1 && setup.flags <= 1, libc::EOPNOTSUPP)?;
    require(setup.fields < 1 << 7, libc::EOPNOTSUPP)?;
    require(efa.fields < if SETTINGS.unsolicited { 4 } else { 2 }, libc::EOPNOTSUPP)?;
    require(channel.is_none() || SETTINGS.interrupts, libc::EOPNOTSUPP)?;
    let (mut nic, ring) = (nic::lock(), Ring::new(setup.entries));
    let queue = Box::new(Queue {
        context,
        channel: setup.channel,
        user: setup.user,
        handle: 0,
        entries: ring.entries(),
        locks: Locks::default(),
        events_acknowledged: [0; 2],
        mask: 0,
        status: 0,
        request: 0,
        start_poll,
        next_poll,
        end_poll,
        readers: readers(setup.fields),
        efa_mask: 0,
        read_gid: (efa.fields & 1 != 0).then_some(read_gid),
        is_unsolicited: (efa.fields & 2 != 0).then_some(is_unsolicited),
        id: nic.new_id(),
        requests: HashMap::new(),
        ring: ring.clone(),
        taken: 0,
        events: 0,
        current: CompletionEntry::default(),
        unreleased: None,
        is_polling: false,
    });
    let channel = channel.map(|channel| {
        channel.users += 1;
        (channel.writer.clone(), ptr::from_ref(&*queue).expose_provenance())
    });
    nic.queues.insert(queue.id, CompletionQueue::new(ring, channel, queue.read_gid.is_some()));
    Ok(queue)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(queue: Box<Queue>) -> c_int {
    if !queue.requests.is_empty() {
        Box::leak(queue);
        return libc::EBUSY;
    } else if queue.events != queue.events_acknowledged[0] {
        violation("destroying a completion queue waits for ever: an event is unacknowledged");
    }
    nic::lock().queues.remove(&queue.id);
    // SAFETY: it is null or a channel, which outlives its users.
    if let Some(channel) = unsafe { queue.channel.as_mut() } {
        channel.users -= 1;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_cq(queue: &Queue, to: *mut RingLayout, len: u32) -> c_int {
    if !SETTINGS.rings {
        return libc::EOPNOTSUPP;
    }
    // Hardware gives a doorbell only to a queue that can interrupt.
    let has_doorbell = !queue.channel.is_null();
    nic::lock().queues.entry(queue.id).and_modify(|queue| queue.is_counted = has_doorbell);
    let mut layout = super::pair::layout(&queue.ring, 0);
    if !has_doorbell {
        layout.doorbell = ptr::null_mut();
    }
    // SAFETY: the caller gave `len` bytes.
    unsafe { write_sized(layout, to, len) }
}

#[unsafe(no_mangle)]
extern "C" fn efadv_cq_from_ibv_cq_ex(queue: *const Queue) -> *const u64 {
    queue.wrapping_byte_add(offset_of!(Queue, efa_mask)).cast()
}

/// # Safety
/// `efa` came from `efadv_cq_from_ibv_cq_ex`.
unsafe fn current(efa: *const u64) -> CompletionEntry {
    // SAFETY: this undoes that call.
    unsafe { (*efa.byte_sub(offset_of!(Queue, efa_mask)).cast::<Queue>()).current }
}

unsafe extern "C" fn read_gid(efa: *const u64, to: *mut Gid) -> c_int {
    // SAFETY: C passes the structure in which it found this function, and room for a GID.
    unsafe {
        if current(efa).handle != CompletionEntry::NO_HANDLE {
            return -libc::ENOENT;
        }
        to.write(current(efa).tail);
    }
    0
}

unsafe extern "C" fn is_unsolicited(efa: *const u64) -> bool {
    // SAFETY: C passes the structure in which it found this function.
    unsafe { current(efa) }.has(CompletionEntry::UNSOLICITED)
}

extern "C" fn start_poll(queue: &mut Queue, mask: &u32) -> c_int {
    if queue.is_polling {
        violation("a poll was started twice, which deadlocks");
    }
    let result = if *mask == 0 { advance(queue) } else { libc::EINVAL };
    queue.is_polling = result == 0;
    result
}

extern "C" fn next_poll(queue: &mut Queue) -> c_int {
    release(queue);
    advance(queue)
}

extern "C" fn end_poll(queue: &mut Queue) {
    release(queue);
    queue.is_polling = false;
}

fn release(queue: &mut Queue) {
    if !queue.is_polling {
        violation("a poll was continued that had not started");
    } else if let Some(requests) = queue.unreleased.take() {
        requests.remove(queue.current.id);
    }
}

fn advance(queue: &mut Queue) -> c_int {
    let entry = queue.ring.get(queue.taken);
    if entry.flags & 1 == queue.ring.lap(queue.taken) {
        return libc::ENOENT;
    }
    queue.taken = queue.taken.wrapping_add(1);
    queue.ring.doorbell.store(queue.taken & 0xffff, Ordering::SeqCst);
    (queue.current, queue.status, queue.request) = (entry, verbs_status(entry.status), 0);
    if !entry.has(CompletionEntry::UNSOLICITED) {
        let requests = queue.requests.get(&(entry.qpn, entry.has(CompletionEntry::OF_RECEIVE)));
        // The completion may have outlived its queue pair.
        let Some(name) = requests.and_then(|all| all.name(entry.id)) else { return libc::EINVAL };
        (queue.request, queue.unreleased) = (name, requests.cloned());
    }
    0
}

/// The `ibv_wc_status` for one of the card's own.
fn verbs_status(status: u8) -> u32 {
    match status {
        status::OK => 0,
        status::TOO_LONG => 1,
        status::UNSUPPORTED | status::BAD_HANDLE => 2,
        status::BAD_LOCAL_KEY => 4,
        status::REMOTE_TOO_SHORT | status::FEATURE_MISMATCH => 9,
        status::BAD_REMOTE_KEY => 10,
        status::UNKNOWN_TO_PEER => 11,
        status::NOT_READY => 13,
        status::NO_SUCH_PAIR => 15,
        status::REMOTE_ABORT => 16,
        status::STOPPED_ANSWERING | status::NEVER_ANSWERED => 20,
        _ => 21,
    }
}

/// The `read_*` calls. Those for fields that were not asked for stay null, as in rdma-core.
fn readers(fields: u64) -> [Reader; 15] {
    macro_rules! reader {
        (|$entry:ident| $value:expr) => {{
            extern "C" fn read(queue: &Queue) -> u32 {
                let $entry = &queue.current;
                $value
            }
            read as extern "C" fn(&Queue) -> u32
        }};
    }
    let asked = |bit: u32, reader| (fields >> bit & 1 == 1).then_some(reader);
    let mut readers = [None; 15];
    readers[..10].copy_from_slice(&[
        // A finished read is reported as a send, as rdma-core does.
        Some(reader!(|e| u32::from(e.has(CompletionEntry::OF_RECEIVE)) << 7 | e.is_write() as u32)),
        Some(reader!(|e| e.status.into())),
        asked(0, reader!(|e| received_len(e))),
        asked(1, reader!(|e| e.immediate.to_be())),
        asked(2, reader!(|e| e.qpn.into())),
        asked(3, reader!(|e| e.source_qpn.into())),
        Some(reader!(|e| u32::from(e.has(CompletionEntry::HAS_IMMEDIATE)) << 1)),
        asked(4, reader!(|e| e.handle.into())),
        asked(5, reader!(|_e| 0)),
        asked(6, reader!(|_e| 0)),
    ]);
    readers
}

fn received_len(entry: &CompletionEntry) -> u32 {
    let upper = if entry.is_write() { [entry.tail[0], entry.tail[1]] } else { [0; 2] };
    u32::from(u16::from_le_bytes(upper)) << 16 | u32::from(entry.len)
}
