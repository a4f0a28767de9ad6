//! The data path through verbs calls, for when the rings cannot be had.
#![allow(unsafe_code)]

use core::ptr;
use std::collections::VecDeque;

use cambric_hal::Error;
use rdma_core_sys::*;

use super::card::Card;
use super::peers::Peer;
use super::queues::Driver;
use super::setup::{Objects, Shape};
use crate::efa::Status;
use crate::efa::ring::{Arrival, Completion, Destination, Origin, Receive, Span, Work};
use crate::object::{BATCH, Batch, QueuePair};

/// Marks the id of a receive. The opcode of a failed completion is not to be trusted.
const RECEIVE: u64 = 1 << 16;
/// Stands for a post that rdma-core refused: the card's "internal fault".
const REFUSED: Status = Status(2);

/// Calls a function that a verbs object carries, with the object as its first argument.
macro_rules! call {
    ($object:ident.$function:ident($($argument:expr),*)) => {
        (*$object).$function.expect("it was asked for at creation")($object $(, $argument)*)
    };
}

pub(super) struct Calls {
    pair: *mut ibv_qp_ex,
    queue: *mut ibv_cq_ex,
    /// Null unless the shape needs it.
    efa_queue: *mut efadv_cq,
    shape: Shape,
    /// The requests since `wr_start`.
    begun: Vec<u16>,
    receives: Batch<ibv_recv_wr>,
    reaped: VecDeque<Completion>,
}

// SAFETY: libibverbs objects may be used from any thread, and a batch's spin lock has no owner.
unsafe impl Send for Calls {}

fn sge(span: Span) -> ibv_sge {
    ibv_sge { addr: span.address, length: span.len, lkey: span.key }
}

impl Calls {
    /// # Safety
    /// Nothing else posts to or polls the objects, and the result is not used after they are gone.
    pub(super) unsafe fn new(card: &Card, objects: &Objects) -> Result<Self, Error> {
        let too_old = Error::Unsupported("EFA before rdma-core 28");
        let extend_pair = card.context().verbs().ibv_qp_to_qp_ex.ok_or(too_old)?;
        let extend_queue = match objects.shape.needs_efa_queue() {
            true => Some(card.library.efadv_cq_from_ibv_cq_ex.ok_or(too_old)?),
            false => None,
        };
        let queue = objects.queue.raw().cast();
        Ok(Self {
            // SAFETY: the pair is live, and was made with operations.
            pair: unsafe { extend_pair(objects.pair.raw()) },
            queue,
            // SAFETY: `efadv_create_cq` made the queue.
            efa_queue: extend_queue.map_or(ptr::null_mut(), |extend| unsafe { extend(queue) }),
            shape: objects.shape,
            begun: Vec::with_capacity(BATCH),
            receives: Batch::new(card.context()),
            reaped: VecDeque::with_capacity(BATCH),
        })
    }

    /// Posts a receive to another queue pair of the same completion queue, at once.
    ///
    /// # Safety
    /// As for [`ReceiveRing::post`](crate::efa::ring::ReceiveRing::post).
    pub(super) unsafe fn post_to(
        &mut self,
        pair: &QueuePair,
        id: u16,
        buffer: Span,
    ) -> Result<(), Error> {
        self.flush_receives();
        self.receives.push(sge(buffer)).wr_id = RECEIVE | u64::from(id);
        // SAFETY: the pair is live, and the caller vouches for the buffer.
        unsafe { self.receives.post(pair.raw()) }
    }

    /// A request's place is free only once the poll has ended, so none is handed out before.
    fn reap(&mut self) {
        let queue = self.queue;
        // SAFETY: the queue is live, and the calls come in the order of `ibv_create_cq_ex(3)`.
        unsafe {
            if call!(queue.start_poll(&mut ibv_poll_cq_attr::default())) != 0 {
                return;
            }
            self.reaped.push_back(self.current());
            while self.reaped.len() < BATCH && call!(queue.next_poll()) == 0 {
                self.reaped.push_back(self.current());
            }
            call!(queue.end_poll());
        }
    }

    /// # Safety
    /// A poll stands at a completion.
    unsafe fn current(&self) -> Completion {
        let (queue, efa_queue) = (self.queue, self.efa_queue);
        // SAFETY: the queue is live, and was made with these fields.
        unsafe {
            let status = match (*queue).status {
                IBV_WC_SUCCESS => Status::OK,
                _ => Status(call!(queue.read_vendor_err()).clamp(1, 255) as u8),
            };
            let is_unsolicited = self.shape.unsolicited && call!(efa_queue.wc_is_unsolicited());
            let arrival = (is_unsolicited || (*queue).wr_id & RECEIVE != 0).then(|| {
                let origin = match call!(queue.read_slid()) as u16 {
                    Origin::NO_HANDLE => {
                        let mut gid = ibv_gid::default();
                        if self.shape.names_strangers {
                            call!(efa_queue.wc_read_sgid(&mut gid));
                        }
                        Origin::Gid(gid.raw)
                    }
                    handle => Origin::Handle(handle),
                };
                let has_one = call!(queue.read_wc_flags()) & IBV_WC_WITH_IMM != 0;
                let immediate = has_one.then(|| u32::from_be(call!(queue.read_imm_data())));
                let (qpn, len) = (call!(queue.read_src_qp()) as u16, call!(queue.read_byte_len()));
                Arrival { origin, qpn, len, immediate, is_unsolicited }
            });
            Completion::new((*queue).wr_id as u16, status, arrival)
        }
    }
}

impl Driver for Calls {
    fn peek(&mut self) -> Option<&Completion> {
        if self.reaped.is_empty() {
            // Polling takes the lock that an open batch holds.
            self.flush_sends();
            self.reap();
        }
        self.reaped.front()
    }

    fn advance(&mut self) {
        self.reaped.pop_front();
    }

    unsafe fn post(&mut self, id: u16, peer: &Peer, to: Destination, work: Work, more: bool) {
        let pair = self.pair;
        // SAFETY: the pair is live, and the calls come in the order of `ibv_wr_post(3)`.
        unsafe {
            if self.begun.is_empty() {
                call!(pair.wr_start());
            }
            (*pair).wr_id = id.into();
            (*pair).wr_flags = IBV_SEND_SIGNALED;
            match work {
                Work::Read { remote, .. } => call!(pair.wr_rdma_read(remote.key, remote.address)),
                Work::Write { remote, immediate: None, .. } => {
                    call!(pair.wr_rdma_write(remote.key, remote.address));
                }
                Work::Write { remote, immediate: Some(data), .. } => {
                    call!(pair.wr_rdma_write_imm(remote.key, remote.address, data.to_be()));
                }
                Work::Message(_, Some(data)) => call!(pair.wr_send_imm(data.to_be())),
                _ => call!(pair.wr_send()),
            }
            match work {
                Work::Inline(len, mut bytes) => {
                    call!(pair.wr_set_inline_data(bytes.as_mut_ptr().cast(), len.into()));
                }
                Work::Wide(local) => {
                    let bytes = ptr::with_exposed_provenance_mut(local.address as usize);
                    call!(pair.wr_set_inline_data(bytes, local.len as usize));
                }
                Work::Gather(first, second) => {
                    call!(pair.wr_set_sge_list(2, [sge(first), sge(second)].as_ptr()));
                }
                Work::Send(local)
                | Work::Message(local, _)
                | Work::Read { local, .. }
                | Work::Write { local, .. } => {
                    call!(pair.wr_set_sge(local.key, local.address, local.len));
                }
            }
            call!(pair.wr_set_ud_addr(peer.handle().object.raw(), to.qpn().into(), to.qkey()));
        }
        self.begun.push(id);
        if !more || self.begun.len() == BATCH {
            self.flush_sends();
        }
    }

    fn flush_sends(&mut self) {
        let pair = self.pair;
        // SAFETY: the pair is live and a batch was started.
        if !self.begun.is_empty() && unsafe { call!(pair.wr_complete()) } != 0 {
            let failed = |&id| Completion::new(id, REFUSED, None);
            self.reaped.extend(self.begun.iter().map(failed));
        }
        self.begun.clear();
    }

    unsafe fn post_receive(&mut self, receive: &Receive) {
        self.receives.push(sge(receive.buffer())).wr_id = RECEIVE | u64::from(receive.id());
        if self.receives.is_full() {
            self.flush_receives();
        }
    }

    fn flush_receives(&mut self) {
        if !self.receives.is_empty()
            // SAFETY: the pair is live, and those who posted vouch for the buffers.
            && let Err(why) = unsafe { self.receives.post(self.pair.cast()) }
        {
            log::error!("EFA has lost receive buffers: {why}");
        }
    }
}
