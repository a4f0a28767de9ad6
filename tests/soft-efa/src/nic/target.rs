//! What a queue pair does with the requests that reach it.

use std::collections::HashSet;
use std::mem;
use std::os::fd::{AsRawFd, RawFd};

use super::wire::{Frame, Stream};
use super::{LOCAL_WRITE, Nic, Port, REMOTE_READ, REMOTE_WRITE};
use crate::entries::{Buffer, CompletionEntry, KEY_BITS, READ, ReceiveEntry, SEND, SendEntry};
use crate::entries::{WRITE, status};
use crate::meter::Charge;
use crate::settings::{RECEIVE_BUFFERS, SETTINGS};
use crate::violation;

impl Nic {
    pub(super) fn serve_callers(&mut self, ready: &HashSet<RawFd>) {
        let mut ports = mem::take(&mut self.ports);
        for port in ports.values_mut() {
            let mut callers = mem::take(&mut port.callers);
            if ready.contains(&port.listener.as_raw_fd()) {
                let accepted = port.listener.incoming().map_while(Result::ok).map(Stream::new);
                callers.extend(accepted.map(|stream| stream.unwrap_or_else(|e| violation(e))));
            }
            for caller in callers.iter_mut().filter(|caller| ready.contains(&caller.descriptor())) {
                for (request, payload) in caller.receive() {
                    let mut answer = Vec::new();
                    let status = self.serve(port, &request, &payload, &mut answer);
                    caller.queue(Frame { status, ..request }, &answer);
                }
                caller.flush();
            }
            callers.retain(|caller| !caller.has_ended);
            port.callers = callers;
        }
        self.ports = ports;
    }

    fn serve(
        &mut self,
        port: &mut Port,
        request: &Frame,
        bytes: &[u8],
        answer: &mut Vec<u8>,
    ) -> u8 {
        let domain = port.pair.domain;
        let access = |allowed| if allowed { status::OK } else { status::BAD_REMOTE_KEY };
        match request.work.operation() {
            _ if !port.pair.can_receive || request.work.qkey != port.pair.qkey => {
                status::NO_SUCH_PAIR
            }
            SEND => self.deliver(port, request, bytes),
            _ if self.handles.number(domain, &request.source).is_none() => status::UNKNOWN_TO_PEER,
            READ => access(self.memory.read(domain, request.remote(), REMOTE_READ, answer)),
            _ if request.work.kind & SendEntry::HAS_IMMEDIATE != 0 => {
                self.write_and_tell(port, request, bytes)
            }
            _ => access(self.memory.write(domain, request.remote(), REMOTE_WRITE, bytes)),
        }
    }

    fn deliver(&mut self, port: &mut Port, request: &Frame, bytes: &[u8]) -> u8 {
        let Some((id, buffers)) = port.take_receive() else { return status::NOT_READY };
        let mut rest = bytes;
        let allowed = buffers.iter().all(|&buffer| {
            let piece = rest.split_off(..rest.len().min(buffer.len as usize)).unwrap_or_default();
            self.memory.write(port.pair.domain, buffer, LOCAL_WRITE, piece)
        });
        let (ours, theirs) = match (allowed, rest.is_empty()) {
            (false, _) => (status::BAD_LOCAL_KEY, status::REMOTE_ABORT),
            (true, false) => (status::TOO_LONG, status::REMOTE_TOO_SHORT),
            (true, true) => (status::OK, status::OK),
        };
        self.announce(port, request, Some(id), ours);
        theirs
    }

    fn write_and_tell(&mut self, port: &mut Port, request: &Frame, bytes: &[u8]) -> u8 {
        if request.unsolicited != u8::from(port.pair.unsolicited) {
            return status::FEATURE_MISMATCH;
        } else if !self.memory.allows(port.pair.domain, request.remote(), REMOTE_WRITE) {
            return status::BAD_REMOTE_KEY;
        }
        let mut id = None;
        if !port.pair.unsolicited {
            let Some((taken, _)) = port.take_receive() else { return status::NOT_READY };
            id = Some(taken);
        } else if Charge::UnsolicitedWrites.pay(1).is_err() {
            return status::NOT_READY;
        }
        self.memory.write(port.pair.domain, request.remote(), REMOTE_WRITE, bytes);
        self.announce(port, request, id, status::OK);
        status::OK
    }

    /// Completes the receive `id`, or none.
    fn announce(&mut self, port: &Port, request: &Frame, id: Option<u16>, status: u8) {
        let Some(queue) = self.queues.get_mut(&port.pair.receive_queue) else { return };
        let handle = self.handles.number(port.pair.domain, &request.source);
        let operation = request.work.operation();
        let mut entry = CompletionEntry {
            id: id.unwrap_or(0),
            status,
            flags: CompletionEntry::OF_RECEIVE | operation << CompletionEntry::OPERATION_SHIFT,
            qpn: port.qpn,
            len: request.payload_len as u16,
            handle: handle.unwrap_or(CompletionEntry::NO_HANDLE),
            source_qpn: request.source_qpn,
            immediate: request.work.immediate,
            // What hardware leaves undefined must not pass for zeros.
            tail: [0xa5; 16],
        };
        if request.work.kind & SendEntry::HAS_IMMEDIATE != 0 {
            entry.flags |= CompletionEntry::HAS_IMMEDIATE;
        }
        if id.is_none() {
            entry.flags |= CompletionEntry::UNSOLICITED;
        }
        if operation == WRITE {
            entry.tail[..2].copy_from_slice(&request.payload_len.to_le_bytes()[2..]);
        } else if handle.is_none() && queue.names_strangers {
            entry.tail = request.source;
        }
        queue.finished.push(entry);
    }
}

impl Port {
    /// The id and buffers of the oldest posted receive.
    fn take_receive(&mut self) -> Option<(u16, Vec<Buffer>)> {
        let ring = &self.pair.receives;
        let posted = ring.posted_beyond(self.receives_taken);
        if posted > ring.entries() {
            violation("a receive ring overran");
        } else if posted == 0 || fastrand::u32(..100) < SETTINGS.not_ready_percent {
            return None;
        }
        let (id, mut buffers) = (ring.get(self.receives_taken).id, Vec::new());
        for index in 0..posted.min(RECEIVE_BUFFERS) {
            let entry = ring.take(self.receives_taken);
            self.receives_taken = self.receives_taken.wrapping_add(1);
            let first = if index == 0 { ReceiveEntry::FIRST } else { 0 };
            if entry.key_and_marks & !(KEY_BITS | ReceiveEntry::LAST) != first {
                violation(format!("a receive entry has the wrong marks: {entry:x?}"));
            }
            buffers.push(entry.buffer());
            if entry.key_and_marks & ReceiveEntry::LAST != 0 {
                return Some((id, buffers));
            }
        }
        violation("a receive has no last entry")
    }
}
