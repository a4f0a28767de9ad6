//! Lists of work requests.

use core::ffi::c_int;
use core::ptr;

use cambric_hal::Error;
use rdma_core_sys::{
    IBV_SEND_SIGNALED, ibv_context_ops, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_sge,
};

use super::{Context, check};

/// The most requests that one call posts or reaps.
pub(crate) const BATCH: usize = 32;

/// Work requests, to be posted by one call and so one doorbell.
pub(crate) struct Batch<Request> {
    requests: Box<[Request; BATCH]>,
    /// Each request's buffer, and a second one unless that is empty.
    buffers: Box<[[ibv_sge; 2]; BATCH]>,
    len: usize,
    ops: ibv_context_ops,
}

// SAFETY: the pointers in a request lead to the batch itself and to address handles.
unsafe impl<Request> Send for Batch<Request> {}

impl<Request: Copy + Default> Batch<Request> {
    pub(crate) fn new(context: &Context) -> Self {
        let requests = Box::new([Request::default(); BATCH]);
        let buffers = Box::new([Default::default(); BATCH]);
        Self { requests, buffers, len: 0, ops: *context.ops() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.len == BATCH
    }

    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds a request to a batch that is not full. The caller sets every field that it ever sets.
    #[inline]
    pub(crate) fn push(&mut self, buffer: ibv_sge) -> &mut Request {
        self.push_both(buffer, ibv_sge::default())
    }

    /// As [`push`](Self::push), for a send of two buffers end to end.
    #[inline]
    pub(crate) fn push_both(&mut self, first: ibv_sge, second: ibv_sge) -> &mut Request {
        self.buffers[self.len] = [first, second];
        self.len += 1;
        &mut self.requests[self.len - 1]
    }

    /// Empties the batch into a list. `join` is given a request, its buffers and the next request.
    #[inline]
    fn link(&mut self, join: impl Fn(*mut Request, *mut ibv_sge, *mut Request)) -> *mut Request {
        let (requests, buffers) = (self.requests.as_mut_ptr(), self.buffers.as_mut_ptr());
        let len = core::mem::take(&mut self.len);
        for at in 0..len {
            let next = if at + 1 < len { requests.wrapping_add(at + 1) } else { ptr::null_mut() };
            join(requests.wrapping_add(at), buffers.wrapping_add(at).cast(), next);
        }
        requests
    }
}

const REFUSED: &str = "the RDMA device refused a work request";
const UNSUPPORTED: c_int = libc::EOPNOTSUPP;

impl Batch<ibv_send_wr> {
    /// Asks for a completion of the last request, which also tells of those before it.
    pub(crate) fn signal_last(&mut self) {
        self.requests[self.len - 1].send_flags |= IBV_SEND_SIGNALED;
    }

    /// Posts a batch that is not empty. After an error, any part of it may have been posted.
    ///
    /// # Safety
    /// The pair is live. The buffers and address handles stay valid until their requests end.
    #[inline]
    pub(crate) unsafe fn post(&mut self, pair: *mut ibv_qp) -> Result<(), Error> {
        // SAFETY: `link` passes pointers into the batch, and the caller vouches for the rest.
        let status = unsafe {
            let first = self.link(|at, buffer, next| {
                (*at).sg_list = buffer;
                (*at).num_sge = 1 + c_int::from((*buffer.add(1)).length != 0);
                (*at).next = next;
            });
            let mut refused = ptr::null_mut();
            self.ops.post_send.map_or(UNSUPPORTED, |post| post(pair, first, &mut refused))
        };
        check(status, REFUSED)
    }
}

impl Batch<ibv_recv_wr> {
    /// Posts a batch that is not empty. After an error, any part of it may have been posted.
    ///
    /// # Safety
    /// The pair is live. The buffers stay valid, and unused, until their requests have finished.
    #[inline]
    pub(crate) unsafe fn post(&mut self, pair: *mut ibv_qp) -> Result<(), Error> {
        // SAFETY: `link` passes pointers into the batch, and the caller vouches for the rest.
        let status = unsafe {
            let first = self.link(|at, buffer, next| {
                (*at).sg_list = buffer;
                (*at).num_sge = 1;
                (*at).next = next;
            });
            let mut refused = ptr::null_mut();
            self.ops.post_recv.map_or(UNSUPPORTED, |post| post(pair, first, &mut refused))
        };
        check(status, REFUSED)
    }
}
