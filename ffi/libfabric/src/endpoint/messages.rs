//! The calls that send and receive, with tags and without.

use std::hint::cold_path;

use cambric::Counted;

use super::handle::Endpoint;
use super::port::Side;
use crate::abi::*;
use crate::buffers::{one, parts};
use crate::object::{Held, lend, table};
use crate::state::{Pattern, Post, ROUTED};
use crate::status::{Required, Result, posted};

// The usual post has one buffer and asks for nothing but its completion. With those as constants,
// the compiler drops every other case from the one path.
impl Endpoint {
    #[inline(always)]
    fn send_plain(
        &self,
        [part]: [iovec; 1],
        (to, tag): (u64, Option<u64>),
        context: Void,
        data: Option<u64>,
    ) -> Result {
        self.lock.enter(
            #[inline(always)]
            move |state| {
                self.port.send(state, &[part], to, tag, Post::plain(context).with_data(data))
            },
        )
    }

    #[inline(always)]
    fn receive_plain(&self, [part]: [iovec; 1], pattern: Pattern, context: Void) -> Result {
        self.lock.enter(
            #[inline(always)]
            move |state| self.port.receive(state, &[part], pattern, Post::plain(context)),
        )
    }

    #[inline(always)]
    fn inject(&self, [part]: [iovec; 1], to: u64, tag: Option<u64>, data: Option<u64>) -> Result {
        if self.port.implied_flags(Side::Send) & ROUTED != 0 {
            return self.inject_routed(part, to, tag, data);
        }
        let post = Post::new(0, Ptr::NULL).with_data(data);
        self.lock.enter(
            #[inline(always)]
            move |state| self.port.inject(state, part, to, tag, post),
        )
    }

    #[cold]
    #[inline(never)]
    fn inject_routed(&self, part: iovec, to: u64, tag: Option<u64>, data: Option<u64>) -> Result {
        self.lock.enter(|state| self.port.inject(state, part, to, tag, self.inject_post(data)))
    }

    pub(super) fn send_message(&self, message: &Message, post: Post) -> Result {
        let Message { list, descriptors, count, peer, tag, .. } = *message;
        let (parts, post) = (parts(list, count)?, post.with_descriptors(descriptors, count));
        self.submit(Counted::SENDS, [parts], post, move |port, state, [parts], post| {
            port.send(state, parts, peer, tag, post)
        })
    }

    pub(super) fn receive_message(&self, message: &Message, mut post: Post) -> Result {
        let Message { list, descriptors, count, peer, tag, ignore } = *message;
        if tag.is_some() {
            // It may be among the defaults, for the sake of untagged receives.
            post.flags &= !FI_MULTI_RECV;
        }
        // A peek and a discard ignore their buffers.
        let count = if post.has(FI_PEEK | FI_DISCARD) { 0 } else { count };
        let (parts, post) = (parts(list, count)?, post.with_descriptors(descriptors, count));
        self.submit(Counted::RECEIVES, [parts], post, move |port, state, [parts], post| {
            port.receive(state, parts, Pattern { from: peer, tag, ignore }, post)
        })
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

/// Declares a table of calls. The tagged ones differ only in the arguments that they add. Each has
/// a closure of its own, since only one with a single caller is sure to be inlined through the catch.
macro_rules! calls {
    ($name:ident, $table:ident, $message:ident; $($tag:ident, $ignore:ident)?) => {
        pub(super) const $name: Ptr<$table> = {
            type This<'a> = &'a Held<Endpoint>;

            extern "C" fn recv(
                this: This, start: Void, len: usize, descriptor: Void, from: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                if !this.is_plain(Side::Receive, this.defaults(Side::Receive)) {
                    let (part, descriptors) = (one(start, len), [descriptor]);
                    return recvv(this, lend(&part), lend(&descriptors), 1, from, $($tag, $ignore,)? context);
                }
                let pattern = Pattern { from, tag: some!($($tag)?), ignore: 0 $(| $ignore)? };
                posted(#[inline(always)] || this.receive_plain(one(start, len), pattern, context))
            }

            #[cold]
            #[inline(never)]
            extern "C" fn recvv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let it = $message { msg_iov, desc, iov_count, addr, $($tag, $ignore,)? context, data: 0 };
                receive_any(this, Some(&it), this.defaults(Side::Receive))
            }

            extern "C" fn recvmsg(this: This, message: Ptr<$message>, flags: u64) -> isize {
                match message.get().map(|it| (it, it.iov_count, it.msg_iov.get())) {
                    Some((it, 1, Some(&part))) if this.is_plain(Side::Receive, flags) => {
                        let Message { peer, tag, ignore, .. } = it.into();
                        let pattern = Pattern { from: peer, tag, ignore };
                        posted(#[inline(always)] || this.receive_plain([part], pattern, it.context))
                    }
                    _ => receive_any(this, message.get(), flags),
                }
            }

            #[inline(never)]
            fn receive_any(this: This, message: Option<&$message>, flags: u64) -> isize {
                posted(|| {
                    let it = message.required()?;
                    this.receive_message(&it.into(), this.post(Side::Receive, flags, it.context, 0)?)
                })
            }

            #[inline(always)]
            fn send_one(
                this: This, part: [iovec; 1], descriptor: Void, addr: u64, $($tag: u64,)?
                context: Void, data: Option<u64>,
            ) -> Result {
                let flags = this.defaults(Side::Send);
                if this.is_plain(Side::Send, flags) {
                    return this.send_plain(part, (addr, some!($($tag)?)), context, data);
                }
                cold_path();
                let (part, descriptors) = (one(part[0].iov_base, part[0].iov_len), [descriptor]);
                let it = $message {
                    msg_iov: lend(&part), desc: lend(&descriptors), iov_count: 1, addr, $($tag, $ignore: 0,)?
                    context, data: data.unwrap_or(0),
                };
                send_any(this, &it, flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA))
            }

            extern "C" fn send(
                this: This, start: Void, len: usize, descriptor: Void, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let part = one(start, len);
                posted(#[inline(always)] || send_one(this, part, descriptor, to, $($tag,)? context, None))
            }

            extern "C" fn senddata(
                this: This, start: Void, len: usize, descriptor: Void, data: u64, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let (part, data) = (one(start, len), Some(data));
                posted(#[inline(always)] || send_one(this, part, descriptor, to, $($tag,)? context, data))
            }

            extern "C" fn sendv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let it = $message { msg_iov, desc, iov_count, addr, $($tag, $ignore: 0,)? context, data: 0 };
                posted(|| send_any(this, &it, this.defaults(Side::Send)))
            }

            extern "C" fn sendmsg(this: This, message: Ptr<$message>, flags: u64) -> isize {
                let is_plain = this.is_plain(Side::Send, flags & !FI_REMOTE_CQ_DATA);
                match message.get().map(|it| (it, it.iov_count, it.msg_iov.get())) {
                    Some((it, 1, Some(&part))) if is_plain => {
                        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(it.data);
                        let to = (it.addr, some!($(it.$tag)?));
                        posted(#[inline(always)] || this.send_plain([part], to, it.context, data))
                    }
                    _ => posted(|| send_any(this, message.get().required()?, flags)),
                }
            }

            #[inline(never)]
            fn send_any(this: This, it: &$message, flags: u64) -> Result {
                this.send_message(&it.into(), this.post(Side::Send, flags, it.context, it.data)?)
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
