//! Writes and reads.

use cambric::{Options, RemoteRegion};

use super::options::Manner;
use super::{Endpoint, Side};
use crate::abi::*;
use crate::buffers::{self, TARGET, one, parts};
use crate::object::{Held, table};
use crate::status::{Errno, Required, Result, posted};

type This = Held<Endpoint>;

pub(super) const CALLS: Ptr<fi_ops_rma> = table!(fi_ops_rma {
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

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) peer: u64,
    pub(super) address: u64,
    pub(super) key: u64,
}

/// The one element of a list of remote ranges.
pub(super) fn only<T: Copy>(ranges: Ptr<T>, count: usize) -> Result<T> {
    match ranges.slice(count).required()? {
        &[only] => Ok(only),
        _ => Err(Errno::INVALID.because("an operation has one remote range: see rma_iov_limit")),
    }
}

impl Endpoint {
    pub(super) fn remote(&self, target: Target) -> RemoteRegion {
        self.port.domain.keys.remote(target.key, target.address)
    }

    /// It moves no more than `limit` bytes, which is the length of the remote range.
    fn access(
        &self,
        writes: bool,
        local: &[iovec],
        target: Target,
        limit: usize,
        mut manner: Manner,
    ) -> Result {
        let buffer = if writes {
            buffers::outgoing(local, manner.flags)?
        } else {
            manner.data = None;
            buffers::list(local, &TARGET)?
        };
        let (buffer, region, options) =
            (buffer.with_len(limit), self.remote(target), self.options(manner)?);
        self.post(target.peer, |core, own, peer| match writes {
            true => core.write(own, peer, (&region, 0), buffer, options),
            false => core.read(own, peer, (&region, 0), buffer, options),
        })
    }

    fn inject_write(&self, start: Ptr<u8>, len: usize, target: Target, options: Options) -> Result {
        let (bytes, region) = (buffers::injected(start, len)?, self.remote(target));
        self.post_unattended(target.peer, |core, own, peer| {
            core.inject_write(own, peer, (&region, 0), bytes, options)
        })
    }
}

extern "C" fn access<const WRITES: bool>(
    this: &This,
    start: Ptr<u8>,
    len: usize,
    _: usize,
    peer: u64,
    address: u64,
    key: u64,
    context: Ptr<u8>,
) -> isize {
    let manner = this.default_manner(Side::Send, context, None);
    posted(|| this.access(WRITES, &one(start, len), Target { peer, address, key }, len, manner))
}

extern "C" fn access_list<const WRITES: bool>(
    this: &This,
    list: Ptr<iovec>,
    _: usize,
    count: usize,
    peer: u64,
    address: u64,
    key: u64,
    context: Ptr<u8>,
) -> isize {
    let (target, manner) =
        (Target { peer, address, key }, this.default_manner(Side::Send, context, None));
    posted(|| this.access(WRITES, parts(list, count)?, target, usize::MAX, manner))
}

extern "C" fn access_described<const WRITES: bool>(
    this: &This,
    message: Option<&fi_msg_rma>,
    flags: u64,
) -> isize {
    posted(|| {
        let it = message.required()?;
        let (range, manner) = (
            only(it.rma_iov, it.rma_iov_count)?,
            this.manner(Side::Send, flags, it.context, it.data),
        );
        let target = Target { peer: it.addr, address: range.addr, key: range.key };
        this.access(WRITES, parts(it.msg_iov, it.iov_count)?, target, range.len, manner)
    })
}

extern "C" fn write_data(
    this: &This,
    start: Ptr<u8>,
    len: usize,
    _: usize,
    data: u64,
    peer: u64,
    address: u64,
    key: u64,
    context: Ptr<u8>,
) -> isize {
    let manner = this.default_manner(Side::Send, context, Some(data));
    posted(|| this.access(true, &one(start, len), Target { peer, address, key }, len, manner))
}

extern "C" fn inject(
    this: &This,
    start: Ptr<u8>,
    len: usize,
    peer: u64,
    address: u64,
    key: u64,
) -> isize {
    posted(|| this.inject_write(start, len, Target { peer, address, key }, Options::new()))
}

extern "C" fn inject_data(
    this: &This,
    start: Ptr<u8>,
    len: usize,
    data: u64,
    peer: u64,
    address: u64,
    key: u64,
) -> isize {
    posted(|| {
        this.inject_write(start, len, Target { peer, address, key }, Options::new().data(data))
    })
}
