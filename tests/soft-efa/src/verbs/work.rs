//! Posting: work requests become ring entries.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::{ptr, slice};

use zerocopy::IntoBytes;

use super::abi::{InlinePiece, Piece, ReceiveRequest, SendRequest};
use super::domain::Handle;
use super::pair::{Pair, RESET, SENDING};
use super::require;
use crate::entries::{Buffer, KEY_BITS, READ, ReceiveEntry, SEND, SendEntry, WRITE};
use crate::meter::Charge;
use crate::settings::SETTINGS;
use crate::{nic, violation};

const SIGNALLED: u32 = 1 << 1;
const INLINE: u32 = 1 << 3;

/// The requests between `wr_start` and `wr_complete`, which are posted all or not at all.
#[derive(Default)]
pub(super) struct Batch {
    drafts: Vec<Draft>,
    error: c_int,
}

#[derive(Default)]
struct Draft {
    name: u64,
    entry: SendEntry,
    has_address: bool,
    has_data: bool,
}

/// The `wr_*` calls. Those for operations that were not asked for stay null, as in rdma-core.
pub(super) fn calls(operations: u64) -> [usize; 22] {
    let asked = |bit: u32, call| if operations >> bit & 1 == 1 { call } else { ptr::null() };
    let mut calls = [ptr::null(); 22];
    calls[4] = asked(4, read as *const ());
    calls[5] = asked(0, write as *const ());
    calls[6] = asked(1, write_with_immediate as *const ());
    calls[7] = asked(2, send as *const ());
    calls[8] = asked(3, send_with_immediate as *const ());
    calls[11] = set_address as *const ();
    calls[13] = set_inline as *const ();
    calls[14] = set_inline_list as *const ();
    calls[15] = set_piece as *const ();
    calls[16] = set_pieces as *const ();
    calls[17] = start as *const ();
    calls[18] = complete as *const ();
    calls[19] = abort as *const ();
    calls.map(<*const ()>::expose_provenance)
}

/// # Safety
/// `start` has `count` items, unless that is none.
unsafe fn list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

extern "C" fn start(pair: &mut Pair) {
    if !SETTINGS.calls {
        violation("the program was meant to drive the rings, but posted by a call");
    } else if pair.batch.replace(Batch::default()).is_some() {
        violation("wr_start was called twice, which deadlocks");
    }
}

fn batch(pair: &mut Pair) -> &mut Batch {
    pair.batch.as_mut().unwrap_or_else(|| violation("a wr_ call came before wr_start"))
}

fn begin(pair: &mut Pair, operation: u8, remote: Buffer, immediate: Option<u32>) {
    let (name, flags, room) = (pair.request, pair.request_flags, pair.sends.requests.room());
    let is_valid = pair.state == SENDING
        && (pair.signals_all || flags & SIGNALLED != 0)
        && flags & !(SIGNALLED | INLINE) == 0;
    let entry = SendEntry {
        kind: SendEntry::IS_ENTRY | operation | immediate.map_or(0, |_| SendEntry::HAS_IMMEDIATE),
        immediate: immediate.map_or(0, u32::from_be),
        body: [remote, Buffer::default()],
        ..SendEntry::default()
    };
    let batch = batch(pair);
    if batch.error == 0 {
        let has_room = batch.drafts.len() < room;
        let checked = require(is_valid, libc::EINVAL).and(require(has_room, libc::ENOMEM));
        batch.error = checked.err().unwrap_or(0);
        batch.drafts.push(Draft { name, entry, ..Draft::default() });
    }
}

/// Changes the latest request, unless the batch has failed.
fn amend(pair: &mut Pair, change: impl FnOnce(&mut Draft) -> Result<(), c_int>) {
    let batch = batch(pair);
    if batch.error == 0 {
        let draft = batch.drafts.last_mut();
        let draft = draft.unwrap_or_else(|| violation("a wr_set call has no request to set"));
        batch.error = change(draft).err().unwrap_or(0);
    }
}

extern "C" fn send(pair: &mut Pair) {
    begin(pair, SEND, Buffer::default(), None);
}

extern "C" fn send_with_immediate(pair: &mut Pair, immediate: u32) {
    begin(pair, SEND, Buffer::default(), Some(immediate));
}

extern "C" fn read(pair: &mut Pair, key: u32, address: u64) {
    begin(pair, READ, Buffer { len: 0, key, address }, None);
}

extern "C" fn write(pair: &mut Pair, key: u32, address: u64) {
    begin(pair, WRITE, Buffer { len: 0, key, address }, None);
}

extern "C" fn write_with_immediate(pair: &mut Pair, key: u32, address: u64, immediate: u32) {
    begin(pair, WRITE, Buffer { len: 0, key, address }, Some(immediate));
}

extern "C" fn set_address(pair: &mut Pair, handle: &Handle, qpn: u32, qkey: u32) {
    amend(pair, |draft| {
        draft.entry = SendEntry { handle: handle.number, qpn: qpn as u16, qkey, ..draft.entry };
        draft.has_address = true;
        Ok(())
    });
}

unsafe extern "C" fn set_inline(pair: &mut Pair, start: *const u8, len: usize) {
    // SAFETY: the caller gave `len` bytes.
    unsafe { set_inline_list(pair, 1, &InlinePiece { start, len }) }
}

unsafe extern "C" fn set_inline_list(pair: &mut Pair, count: usize, pieces: *const InlinePiece) {
    // SAFETY: the caller gave `count` pieces, each with its bytes.
    let pieces = unsafe { list(pieces, count).iter().map(|piece| list(piece.start, piece.len)) };
    let (bytes, limit) = (pieces.collect::<Vec<_>>().concat(), pair.depths.inline as usize);
    amend(pair, |Draft { entry, has_data, .. }| {
        require(bytes.len() <= limit && entry.operation() == SEND, libc::EINVAL)?;
        entry.as_mut_bytes()[SendEntry::BODY..][..bytes.len()].copy_from_slice(&bytes);
        entry.kind |= SendEntry::INLINE;
        (entry.count, *has_data) = (bytes.len() as u16, true);
        Ok(())
    });
}

extern "C" fn set_piece(pair: &mut Pair, key: u32, address: u64, len: u32) {
    // SAFETY: it is one piece.
    unsafe { set_pieces(pair, 1, &Piece { address, len, key }) }
}

unsafe extern "C" fn set_pieces(pair: &mut Pair, count: usize, pieces: *const Piece) {
    // SAFETY: the caller gave `count` pieces.
    let (pieces, limit) = (unsafe { list(pieces, count) }, pair.depths.send_buffers as usize);
    amend(pair, |Draft { entry, has_data, .. }| {
        let is_rdma = entry.operation() != SEND;
        require(count <= if is_rdma { 1 } else { limit }, libc::EINVAL)?;
        for (buffer, piece) in entry.body[is_rdma.into()..].iter_mut().zip(pieces) {
            *buffer = Buffer { len: piece.len, key: piece.key & KEY_BITS, address: piece.address };
        }
        if is_rdma {
            entry.body[0].len = entry.body[1].len;
        }
        (entry.count, *has_data) = (count as u16, true);
        Ok(())
    });
}

extern "C" fn abort(pair: &mut Pair) {
    pair.batch = None;
}

extern "C" fn complete(pair: &mut Pair) -> c_int {
    let Batch { drafts, error } = std::mem::take(batch(pair));
    pair.batch = None;
    if error != 0 {
        return error;
    } else if let Err(error) = Charge::Doorbells.pay(1) {
        return error;
    }
    let queue = &mut pair.sends;
    for Draft { name, mut entry, has_address, has_data } in drafts {
        if !has_address || !has_data {
            violation("a work request lacks its address or its data");
        }
        entry.id = queue.requests.insert(name).expect("there was room when it was begun");
        entry.control = SendEntry::WHOLE_AND_SIGNALLED | queue.ring.lap(queue.posted);
        queue.ring.set(queue.posted, &entry);
        queue.posted = queue.posted.wrapping_add(1);
    }
    queue.ring.doorbell.store(queue.posted & 0xffff, Ordering::SeqCst);
    nic::wake();
    0
}

/// `ibv_post_send`, which on EFA only sends.
pub(super) unsafe extern "C" fn post_send(
    pair: &mut Pair,
    mut next: *const SendRequest,
    failed: *mut *const SendRequest,
) -> c_int {
    // SAFETY: the caller gave a list of requests, and room for the one that fails.
    unsafe {
        while let Some(request) = next.as_ref() {
            if let error @ 1.. = post_one_send(pair, request) {
                failed.write(request);
                return error;
            }
            next = request.next;
        }
    }
    0
}

/// # Safety
/// The request's pointers are valid.
unsafe fn post_one_send(pair: &mut Pair, request: &SendRequest) -> c_int {
    let immediate = match request.opcode {
        2 => None,
        3 => Some(request.immediate),
        _ => return libc::EINVAL,
    };
    start(pair);
    (pair.request, pair.request_flags) = (request.id, request.flags);
    begin(pair, SEND, Buffer::default(), immediate);
    let count = request.count as usize;
    // SAFETY: the caller's promise.
    unsafe {
        set_address(pair, &*request.handle, request.qpn, request.qkey);
        if request.flags & INLINE == 0 {
            set_pieces(pair, count, request.pieces);
        } else {
            let inline = |piece: &Piece| InlinePiece {
                start: ptr::with_exposed_provenance(piece.address as usize),
                len: piece.len as usize,
            };
            let pieces: Vec<_> = list(request.pieces, count).iter().map(inline).collect();
            set_inline_list(pair, count, pieces.as_ptr());
        }
    }
    complete(pair)
}

/// `ibv_post_recv`.
pub(super) unsafe extern "C" fn post_receive(
    pair: &mut Pair,
    mut next: *const ReceiveRequest,
    failed: *mut *const ReceiveRequest,
) -> c_int {
    // SAFETY: the caller gave a list of requests, and room for the one that fails.
    unsafe {
        while let Some(request) = next.as_ref() {
            let pieces = list(request.pieces, request.count as usize);
            if let Err(error) = post_one_receive(pair, request.id, pieces) {
                failed.write(request);
                return error;
            }
            next = request.next;
        }
    }
    0
}

fn post_one_receive(pair: &mut Pair, name: u64, pieces: &[Piece]) -> Result<(), c_int> {
    require(pair.state != RESET, libc::EINVAL)?;
    require((1..=pair.depths.receive_buffers as usize).contains(&pieces.len()), libc::EINVAL)?;
    let queue = &mut pair.receives;
    let id = queue.requests.insert(name).ok_or(libc::ENOMEM)?;
    for (index, piece) in pieces.iter().enumerate() {
        let first = if index == 0 { ReceiveEntry::FIRST } else { 0 };
        let last = if index == pieces.len() - 1 { ReceiveEntry::LAST } else { 0 };
        let (len, key_and_marks) = (piece.len.min(0xffff), piece.key & KEY_BITS | first | last);
        let entry = ReceiveEntry { address: piece.address, id, len: len as u16, key_and_marks };
        queue.ring.set(queue.posted, &entry);
        queue.posted = queue.posted.wrapping_add(1);
    }
    queue.ring.doorbell.store(queue.posted & 0xffff, Ordering::SeqCst);
    Ok(())
}
