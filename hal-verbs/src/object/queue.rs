//! Completion channels, and the queues that report to them.

use core::ptr::{self, NonNull};
use std::os::fd::RawFd;
use std::sync::Arc;

use cambric_hal::Error;
use rdma_core_sys::{
    ibv_comp_channel, ibv_cq, ibv_qp, ibv_qp_attr, ibv_recv_wr, ibv_srq, ibv_srq_attr,
    ibv_srq_init_attr, ibv_wc,
};

use super::context::set_nonblocking;
use super::owned::Owned;
use super::{Context, ProtectionDomain, check, created};

/// A descriptor that turns readable when an armed completion queue gets an entry. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct CompletionChannel {
    channel: Arc<Owned<ibv_comp_channel>>,
    context: Context,
}

impl CompletionChannel {
    /// A new channel, whose descriptor never blocks.
    pub(crate) fn new(context: &Context) -> Result<Self, Error> {
        let verbs = context.verbs();
        // SAFETY: the context is open, and the new object is ours alone.
        let channel = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(context.raw());
            let channel = created(channel, "the RDMA device could not make a completion channel")?;
            Owned::new(channel, verbs.ibv_destroy_comp_channel)
        };
        let channel = Self { channel: Arc::new(channel), context: context.clone() };
        set_nonblocking(channel.descriptor()).map(|()| channel)
    }

    /// The C object, valid while this lives.
    pub(crate) fn raw(&self) -> *mut ibv_comp_channel {
        self.channel.raw()
    }

    /// The descriptor to wait on.
    pub(crate) fn descriptor(&self) -> RawFd {
        // SAFETY: the channel is live.
        unsafe { (*self.raw()).fd }
    }

    /// Takes and acknowledges every waiting event, and says whether there was one.
    ///
    /// To sleep safely: drain, arm each queue, poll each once more, then wait.
    pub(crate) fn drain(&self) -> bool {
        let verbs = self.context.verbs();
        let (mut queue, mut user, mut any) = (ptr::null_mut(), ptr::null_mut(), false);
        // SAFETY: the channel is live, and a queue cannot be destroyed before its events have
        // been acknowledged.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.raw(), &mut queue, &mut user) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
                any = true;
            }
        }
        any
    }
}

/// Where the device reports finished work. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct CompletionQueue {
    queue: Arc<Owned<ibv_cq>>,
    _channel: Option<CompletionChannel>,
    context: Context,
}

impl CompletionQueue {
    /// A queue with room for at least `entries`, which signals `channel`.
    pub(crate) fn new(channel: &CompletionChannel, entries: u32) -> Result<Self, Error> {
        let context = &channel.context;
        let create = context.verbs().ibv_create_cq;
        // SAFETY: the context and channel are live, and the new object is ours alone.
        unsafe {
            let queue = create(context.raw(), entries as i32, ptr::null_mut(), channel.raw(), 0);
            let queue = created(queue, "the RDMA device could not make a completion queue")?;
            Ok(Self::from_raw(context, Some(channel), queue))
        }
    }

    /// Takes over a queue that another call made. Cast an `ibv_cq_ex` to give it here.
    ///
    /// # Safety
    /// `queue` was made on `context` with `channel`, and nothing else destroys it.
    pub(crate) unsafe fn from_raw(
        context: &Context,
        channel: Option<&CompletionChannel>,
        queue: NonNull<ibv_cq>,
    ) -> Self {
        // SAFETY: the caller hands it over.
        let queue = Arc::new(unsafe { Owned::new(queue, context.verbs().ibv_destroy_cq) });
        Self { queue, _channel: channel.cloned(), context: context.clone() }
    }

    /// The C object, valid while this lives.
    #[inline]
    pub(crate) fn raw(&self) -> *mut ibv_cq {
        self.queue.raw()
    }

    /// Asks for one event on the channel at the next entry. Entries already there cause none.
    pub(crate) fn arm(&self) -> Result<(), Error> {
        let arm = self.context.ops().req_notify_cq;
        // SAFETY: the queue is live.
        let status = arm.map_or(libc::EOPNOTSUPP, |arm| unsafe { arm(self.raw(), 0) });
        check(status, "the RDMA completion queue could not be armed")
    }

    /// Moves waiting entries into `room`, oldest first, and says how many.
    #[inline]
    pub(crate) fn poll(&self, room: &mut [ibv_wc]) -> Result<usize, Error> {
        let count = self.context.ops().poll_cq.map_or(-1, |poll| {
            // SAFETY: the queue is live, and `room` holds that many entries.
            unsafe { poll(self.raw(), room.len() as i32, room.as_mut_ptr()) }
        });
        let what = "the RDMA completion queue failed";
        usize::try_from(count).map_err(|_| Error::Device { what, code: count })
    }
}

/// A send queue and a receive queue. Dropping it ends all its access to memory.
#[derive(Debug)]
pub(crate) struct QueuePair {
    pair: Owned<ibv_qp>,
    _queues: [CompletionQueue; 2],
    domain: ProtectionDomain,
}

impl QueuePair {
    /// Takes over a queue pair.
    ///
    /// # Safety
    /// `pair` was made in `domain` with these send and receive queues, and nothing else destroys it.
    pub(crate) unsafe fn from_raw(
        domain: &ProtectionDomain,
        queues: [&CompletionQueue; 2],
        pair: NonNull<ibv_qp>,
    ) -> Self {
        // SAFETY: the caller hands it over.
        let pair = unsafe { Owned::new(pair, domain.context().verbs().ibv_destroy_qp) };
        Self { pair, _queues: queues.map(Clone::clone), domain: domain.clone() }
    }

    /// The C object, valid while this lives.
    #[inline]
    pub(crate) fn raw(&self) -> *mut ibv_qp {
        self.pair.raw()
    }

    /// Its number.
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.raw()).qp_num }
    }

    /// Applies the attributes that `mask` names, which usually include a new state.
    pub(crate) fn modify(&self, mut attributes: ibv_qp_attr, mask: i32) -> Result<(), Error> {
        let modify = self.domain.context().verbs().ibv_modify_qp;
        // SAFETY: the pair is live, and the attributes hold no pointer.
        let status = unsafe { modify(self.raw(), &mut attributes, mask) };
        check(status, "the RDMA queue pair could not change its state")
    }
}

/// Receives that many queue pairs draw on. It must be dropped after them.
#[derive(Debug)]
pub(crate) struct SharedReceiveQueue {
    queue: Owned<ibv_srq>,
    depth: u32,
    domain: ProtectionDomain,
}

impl SharedReceiveQueue {
    /// An empty queue with room for at least `depth` receives.
    pub(crate) fn new(domain: &ProtectionDomain, depth: u32) -> Result<Self, Error> {
        let verbs = domain.context().verbs();
        let attr = ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is live, and the new object is ours alone.
        let queue = unsafe {
            let queue = (verbs.ibv_create_srq)(domain.raw(), &mut init);
            let queue = created(queue, "the RDMA device could not make a shared receive queue")?;
            Owned::new(queue, verbs.ibv_destroy_srq)
        };
        Ok(Self { queue, depth: init.attr.max_wr, domain: domain.clone() })
    }

    /// The C object, valid while this lives.
    pub(crate) fn raw(&self) -> *mut ibv_srq {
        self.queue.raw()
    }

    /// How many receives it has room for.
    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    /// Posts `count` receives without a buffer, which is all that an immediate needs. It stops
    /// early if the queue is full.
    pub(crate) fn post_empty(&self, count: u32) {
        let Some(post) = self.domain.context().ops().post_srq_recv else { return };
        let mut list = [ibv_recv_wr::default(); 16];
        let (first, len) = (list.as_mut_ptr(), list.len());
        let mut left = count as usize;
        // SAFETY: the queue is live, every pointer is into `list`, and no buffer is named.
        unsafe {
            (1..len).for_each(|at| (*first.add(at - 1)).next = first.add(at));
            while left > 0 {
                let (tail, mut refused) = (left.min(len), ptr::null_mut());
                if post(self.raw(), first.add(len - tail), &mut refused) != 0 {
                    break;
                }
                left -= tail;
            }
        }
    }
}
