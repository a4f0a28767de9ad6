//! The calls that send and receive, with tags and without.

use cambric::Counted;

use super::handle::Endpoint;
use super::port::Side;
use crate::abi::*;
use crate::buffers::{one, parts};
use crate::object::{Held, lend, table};
use crate::state::{Pattern, Post};
use crate::status::{Required, Result, posted};

impl Endpoint {
    #[inline(always)]
    fn send(&self, parts: &[iovec], to: u64, tag: Option<u64>, post: Post) -> Result {
        self.submit(
            Counted::SENDS,
            [parts],
            post,
            #[inline(always)]
            move |port, state, [parts], post| port.send(state, parts, to, tag, post),
        )
    }

    #[inline(always)]
    fn inject(&self, [part]: [iovec; 1], to: u64, tag: Option<u64>, data: Option<u64>) -> Result {
        self.port.check_inject(part.iov_len)?;
        let bytes = part.iov_base.slice(part.iov_len).required()?;
        self.lock.enter(
            #[inline(always)]
            move |state| self.port.inject(state, bytes, to, tag, self.inject_post(data)),
        )
    }

    #[inline(always)]
    fn receive(&self, parts: &[iovec], pattern: Pattern, mut post: Post) -> Result {
        if pattern.tag.is_some() {
            // It may be among the defaults, for the sake of untagged receives.
            post.flags &= !FI_MULTI_RECV;
        }
        self.submit(
            Counted::RECEIVES,
            [parts],
            post,
            #[inline(always)]
            move |port, state, [parts], post| port.receive(state, parts, pattern, post),
        )
    }

    #[inline(always)]
    pub(super) fn send_message(&self, message: &Message, post: Post) -> Result {
        let post = post.with_descriptors(message.descriptors, message.count);
        self.send(parts(message.list, message.count)?, message.peer, message.tag, post)
    }

    #[inline(always)]
    pub(super) fn receive_message(&self, message: &Message, post: Post) -> Result {
        // A peek and a discard ignore their buffers.
        let count = if post.has(FI_PEEK | FI_DISCARD) { 0 } else { message.count };
        let pattern = Pattern { from: message.peer, tag: message.tag, ignore: message.ignore };
        self.receive(
            parts(message.list, count)?,
            pattern,
            post.with_descriptors(message.descriptors, count),
        )
    }
}

/// An `fi_msg` or an `fi_msg_tagged`.
pub(super) struct Message {
    list: Ptr<iovec>,
    descriptors: Ptr<Void>,
    count: usize,
    peer: u64,
    tag: Option<u64>,
    ignore: u64,
}

impl From<&fi_msg> for Message {
    #[inline(always)]
    fn from(it: &fi_msg) -> Self {
        let (list, descriptors, count) = (it.msg_iov, it.desc, it.iov_count);
        Self { list, descriptors, count, peer: it.addr, tag: None, ignore: 0 }
    }
}

impl From<&fi_msg_tagged> for Message {
    #[inline(always)]
    fn from(it: &fi_msg_tagged) -> Self {
        let (list, descriptors, count) = (it.msg_iov, it.desc, it.iov_count);
        Self { list, descriptors, count, peer: it.addr, tag: Some(it.tag), ignore: it.ignore }
    }
}

/// Declares a table of calls. The tagged ones differ only in the arguments that they add.
macro_rules! calls {
    ($name:ident, $table:ident, $message:ident; $($tag:ident, $ignore:ident)?) => {
        pub(super) const $name: Ptr<$table> = {
            type This<'a> = &'a Held<Endpoint>;

            extern "C" fn recv(
                this: This, start: Void, len: usize, descriptor: Void, from: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let post = this.default_post(Side::Receive, context).with_descriptor(descriptor);
                let pattern = Pattern { from, tag: some!($($tag)?), ignore: 0 $(| $ignore)? };
                posted(#[inline(always)] || this.receive(&one(start, len), pattern, post))
            }

            extern "C" fn recvv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let message =
                    [$message { msg_iov, desc, iov_count, addr, $($tag, $ignore,)? context, data: 0 }];
                recvmsg(this, lend(&message), this.defaults(Side::Receive))
            }

            extern "C" fn recvmsg(this: This, message: Ptr<$message>, flags: u64) -> isize {
                posted(#[inline(always)] || {
                    let it = message.get().required()?;
                    this.receive_message(&it.into(), this.post(Side::Receive, flags, it.context, 0)?)
                })
            }

            extern "C" fn send(
                this: This, start: Void, len: usize, descriptor: Void, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let post = this.default_post(Side::Send, context).with_descriptor(descriptor);
                posted(#[inline(always)] || this.send(&one(start, len), to, some!($($tag)?), post))
            }

            extern "C" fn senddata(
                this: This, start: Void, len: usize, descriptor: Void, data: u64, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let post = this.default_post(Side::Send, context).with_descriptor(descriptor);
                let post = post.with_data(Some(data));
                posted(#[inline(always)] || this.send(&one(start, len), to, some!($($tag)?), post))
            }

            extern "C" fn sendv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let message =
                    [$message { msg_iov, desc, iov_count, addr, $($tag,)? context, ..Default::default() }];
                sendmsg(this, lend(&message), this.defaults(Side::Send) & !FI_REMOTE_CQ_DATA)
            }

            extern "C" fn sendmsg(this: This, message: Ptr<$message>, flags: u64) -> isize {
                posted(#[inline(always)] || {
                    let it = message.get().required()?;
                    this.send_message(&it.into(), this.post(Side::Send, flags, it.context, it.data)?)
                })
            }

            extern "C" fn inject(this: This, start: Void, len: usize, to: u64, $($tag: u64)?) -> isize {
                posted(#[inline(always)] || this.inject(one(start, len), to, some!($($tag)?), None))
            }

            extern "C" fn injectdata(
                this: This, start: Void, len: usize, data: u64, to: u64, $($tag: u64)?
            ) -> isize {
                let tag = some!($($tag)?);
                posted(#[inline(always)] || this.inject(one(start, len), to, tag, Some(data)))
            }

            table!($table for Endpoint {
                recv: recv, recvv: recvv, recvmsg: recvmsg, send: send, sendv: sendv,
                sendmsg: sendmsg, inject: inject, senddata: senddata, injectdata: injectdata,
            })
        };
    };
}

macro_rules! some {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

calls!(UNTAGGED, fi_ops_msg, fi_msg;);
calls!(TAGGED, fi_ops_tagged, fi_msg_tagged; tag, ignore);
