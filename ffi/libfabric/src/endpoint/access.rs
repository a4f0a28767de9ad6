//! The calls that write and read.

use cambric::Counted;

use super::handle::Endpoint;
use super::port::Side;
use super::transmit::Target;
use crate::abi::*;
use crate::buffers::{one, parts};
use crate::object::{Held, table};
use crate::state::Post;
use crate::status::{Errno, Required, Result, posted};

type This<'a> = &'a Held<Endpoint>;

pub(super) const CALLS: Ptr<fi_ops_rma> = table!(fi_ops_rma for Endpoint {
    read: access::<false>,
    readv: access_list::<false>,
    readmsg: access_described::<false>,
    write: access::<true>,
    writev: access_list::<true>,
    writemsg: access_described::<true>,
    writedata: write_data,
    inject: inject,
    injectdata: inject_data,
});

/// The one element of a list of remote ranges.
pub(super) fn only<T: Copy>(ranges: Ptr<T>, count: usize) -> Result<T> {
    match ranges.slice(count).required()? {
        &[only] => Ok(only),
        _ => Err(Errno::INVALID.because("an operation has one remote range: see rma_iov_limit")),
    }
}

impl Endpoint {
    #[inline]
    fn access(&self, writes: bool, local: &[iovec], range: (Target, usize), post: Post) -> Result {
        let kind = if writes { Counted::WRITES } else { Counted::READS };
        self.submit(kind, [local], post, move |port, state, [local], post| match writes {
            true => port.write(state, local, range, post),
            false => port.read(state, local, range, post),
        })
    }

    pub(super) fn access_message(&self, writes: bool, it: &fi_msg_rma, post: Post) -> Result {
        let range = only(it.rma_iov, it.rma_iov_count)?;
        let target = Target { peer: it.addr, address: range.addr, key: range.key };
        let post = post.with_descriptors(it.desc, it.iov_count);
        self.access(writes, parts(it.msg_iov, it.iov_count)?, (target, range.len), post)
    }

    fn inject_write(&self, [part]: [iovec; 1], target: Target, data: Option<u64>) -> Result {
        self.lock.enter(|state| self.port.inject_write(state, part, target, self.inject_post(data)))
    }
}

#[rustfmt::skip]
extern "C" fn access<const WRITES: bool>(
    this: This, start: Void, len: usize, descriptor: Void,
    peer: u64, address: u64, key: u64, context: Void,
) -> isize {
    let post = this.default_post(Side::Send, context).with_descriptor(descriptor);
    posted(|| this.access(WRITES, &one(start, len), (Target { peer, address, key }, len), post))
}

#[rustfmt::skip]
extern "C" fn access_list<const WRITES: bool>(
    this: This, list: Ptr<iovec>, descriptors: Ptr<Void>, count: usize,
    peer: u64, address: u64, key: u64, context: Void,
) -> isize {
    let post = this.default_post(Side::Send, context).with_descriptors(descriptors, count);
    let range = (Target { peer, address, key }, usize::MAX);
    posted(|| this.access(WRITES, parts(list, count)?, range, post))
}

extern "C" fn access_described<const WRITES: bool>(
    this: This,
    message: Ptr<fi_msg_rma>,
    flags: u64,
) -> isize {
    posted(|| {
        let it = message.get().required()?;
        this.access_message(WRITES, it, this.post(Side::Send, flags, it.context, it.data)?)
    })
}

#[rustfmt::skip]
extern "C" fn write_data(
    this: This, start: Void, len: usize, descriptor: Void, data: u64,
    peer: u64, address: u64, key: u64, context: Void,
) -> isize {
    let post = this.default_post(Side::Send, context).with_descriptor(descriptor);
    let range = (Target { peer, address, key }, len);
    posted(|| this.access(true, &one(start, len), range, post.with_data(Some(data))))
}

#[rustfmt::skip]
extern "C" fn inject(
    this: This, start: Void, len: usize, peer: u64, address: u64, key: u64,
) -> isize {
    posted(|| this.inject_write(one(start, len), Target { peer, address, key }, None))
}

#[rustfmt::skip]
extern "C" fn inject_data(
    this: This, start: Void, len: usize, data: u64, peer: u64, address: u64, key: u64,
) -> isize {
    posted(|| this.inject_write(one(start, len), Target { peer, address, key }, Some(data)))
}
