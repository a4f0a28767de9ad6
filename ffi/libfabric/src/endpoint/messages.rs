//! The calls that send and receive, with tags and without.

use cambric::Counted;

use super::direct::Flags;
use super::handle::Endpoint;
use super::port::Side;
use crate::abi::*;
use crate::buffers::{one, parts, past_prefix};
use crate::object::{Held, lend, table};
use crate::state::{Pattern, Post};
use crate::status::{Required, Result, posted};

impl Endpoint {
    #[cold]
    #[inline(never)]
    fn inject_any(&self, part: iovec, to: u64, tag: Option<u64>, data: Option<u64>) -> isize {
        let post = self.inject_post(data);
        posted(|| {
            let part = past_prefix(&[part], self.port.prefix)?[0];
            self.lock.enter(|state| self.port.inject(state, part, to, tag, post))
        })
    }

    pub(super) fn send_message(&self, message: &Message, post: Post) -> Result {
        let Message { list, descriptors, count, peer, tag, .. } = *message;
        let parts = past_prefix(parts(list, count)?, self.port.prefix)?;
        let post = post.with_descriptors(descriptors, count);
        self.submit(Counted::SENDS, [&parts], post, move |port, state, [parts], post| {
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
        let parts = past_prefix(parts(list, count)?, self.port.prefix)?;
        let post = post.with_descriptors(descriptors, count);
        self.submit(Counted::RECEIVES, [&parts], post, move |port, state, [parts], post| {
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
    fn from(it: &fi_msg) -> Self {
        let (list, descriptors, count) = (it.msg_iov, it.desc, it.iov_count);
        Self { list, descriptors, count, peer: it.addr, tag: None, ignore: 0 }
    }
}

impl From<&fi_msg_tagged> for Message {
    fn from(it: &fi_msg_tagged) -> Self {
        let (list, descriptors, count) = (it.msg_iov, it.desc, it.iov_count);
        Self { list, descriptors, count, peer: it.addr, tag: Some(it.tag), ignore: it.ignore }
    }
}

/// Answers a usual post, or else evaluates `$otherwise`.
macro_rules! usually {
    ($this:ident.$post:ident($($argument:expr),*), $otherwise:expr) => {
        match $this.direct.try_enter::<IS_SHARED>(
            |direct, state| direct.$post(state, $($argument),*),
        ) {
            Some(answer) => answer,
            None => $otherwise,
        }
    };
}

/// Declares a table of calls, for a domain whose lock is shared or is not. The tagged ones differ
/// only in the arguments that they add. A call that turns out not to be a usual post jumps to
/// another of the same signature, so that its arguments need not be saved.
macro_rules! calls {
    ($name:ident, $table:ident, $message:ident; $($tag:ident, $ignore:ident)?) => {
        pub(super) fn $name<const IS_SHARED: bool>() -> Ptr<$table> {
            type This<'a> = &'a Held<Endpoint>;

            extern "C" fn recv<const IS_SHARED: bool>(
                this: This, start: Void, len: usize, descriptor: Void, from: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let part = (iovec { iov_base: start, iov_len: len }, Flags::Defaults);
                let pattern = Pattern { from, tag: some!($($tag)?), ignore: 0 $(| $ignore)? };
                usually!(
                    this.receive(part, pattern, Post::plain(context).with_descriptor(descriptor)),
                    recv_any(this, start, len, descriptor, from, $($tag, $ignore,)? context)
                )
            }

            #[cold]
            #[inline(never)]
            extern "C" fn recv_any(
                this: This, start: Void, len: usize, descriptor: Void, from: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let (part, descriptors) = (one(start, len), [descriptor]);
                recvv(this, lend(&part), lend(&descriptors), 1, from, $($tag, $ignore,)? context)
            }

            extern "C" fn recvv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64, $ignore: u64,)? context: Void,
            ) -> isize {
                let it = $message { msg_iov, desc, iov_count, addr, $($tag, $ignore,)? context, data: 0 };
                recvmsg_any(this, Some(&it), this.defaults(Side::Receive))
            }

            extern "C" fn recvmsg<const IS_SHARED: bool>(
                this: This, message: Ptr<$message>, flags: u64,
            ) -> isize {
                match message.get().map(|it| (it, it.iov_count, it.msg_iov.get())) {
                    Some((it, 1, Some(&part))) if this.port.is_plain(Side::Receive, flags) => {
                        let Message { peer, tag, ignore, .. } = it.into();
                        let pattern = Pattern { from: peer, tag, ignore };
                        let post = Post::plain(it.context).with_descriptors(it.desc, 1);
                        usually!(
                            this.receive((part, Flags::Plain), pattern, post),
                            recvmsg_any(this, Some(it), flags)
                        )
                    }
                    _ => recvmsg_any(this, message.get(), flags),
                }
            }

            #[inline(never)]
            fn recvmsg_any(this: This, message: Option<&$message>, flags: u64) -> isize {
                posted(|| {
                    let it = message.required()?;
                    this.receive_message(&it.into(), this.post(Side::Receive, flags, it.context, 0)?)
                })
            }

            extern "C" fn send<const IS_SHARED: bool>(
                this: This, start: Void, len: usize, descriptor: Void, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let part = (iovec { iov_base: start, iov_len: len }, Flags::Defaults);
                let post = Post::plain(context).with_descriptor(descriptor);
                usually!(
                    this.send(part, (to, some!($($tag)?)), post),
                    send_any(this, start, len, descriptor, to, $($tag,)? context)
                )
            }

            #[cold]
            #[inline(never)]
            extern "C" fn send_any(
                this: This, start: Void, len: usize, descriptor: Void, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let (part, descriptors) = (one(start, len), [descriptor]);
                sendv(this, lend(&part), lend(&descriptors), 1, to, $($tag,)? context)
            }

            extern "C" fn senddata<const IS_SHARED: bool>(
                this: This, start: Void, len: usize, descriptor: Void, data: u64, to: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let part = (iovec { iov_base: start, iov_len: len }, Flags::Defaults);
                let post = Post::plain(context).with_descriptor(descriptor).with_data(Some(data));
                usually!(
                    this.send(part, (to, some!($($tag)?)), post),
                    senddata_any(this, start, len, descriptor, data, to, $($tag,)? context)
                )
            }

            #[cold]
            #[inline(never)]
            extern "C" fn senddata_any(
                this: This, start: Void, len: usize, descriptor: Void, data: u64, addr: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let (part, descriptors) = (one(start, len), [descriptor]);
                let it = $message {
                    msg_iov: lend(&part), desc: lend(&descriptors), iov_count: 1, addr, $($tag, $ignore: 0,)?
                    context, data,
                };
                sendmsg_any(this, Some(&it), this.defaults(Side::Send) | FI_REMOTE_CQ_DATA)
            }

            extern "C" fn sendv(
                this: This, msg_iov: Ptr<iovec>, desc: Ptr<Void>, iov_count: usize, addr: u64,
                $($tag: u64,)? context: Void,
            ) -> isize {
                let it = $message { msg_iov, desc, iov_count, addr, $($tag, $ignore: 0,)? context, data: 0 };
                sendmsg_any(this, Some(&it), this.defaults(Side::Send))
            }

            extern "C" fn sendmsg<const IS_SHARED: bool>(
                this: This, message: Ptr<$message>, flags: u64,
            ) -> isize {
                let is_plain = this.port.is_plain(Side::Send, flags & !FI_REMOTE_CQ_DATA);
                match message.get().map(|it| (it, it.iov_count, it.msg_iov.get())) {
                    Some((it, 1, Some(&part))) if is_plain => {
                        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(it.data);
                        let to = (it.addr, some!($(it.$tag)?));
                        let post = Post::plain(it.context).with_descriptors(it.desc, 1);
                        usually!(
                            this.send((part, Flags::Plain), to, post.with_data(data)),
                            sendmsg_any(this, Some(it), flags)
                        )
                    }
                    _ => sendmsg_any(this, message.get(), flags),
                }
            }

            #[inline(never)]
            fn sendmsg_any(this: This, message: Option<&$message>, flags: u64) -> isize {
                posted(|| {
                    let it = message.required()?;
                    this.send_message(&it.into(), this.post(Side::Send, flags, it.context, it.data)?)
                })
            }

            extern "C" fn inject<const IS_SHARED: bool>(
                this: This, start: Void, len: usize, to: u64, $($tag: u64)?
            ) -> isize {
                let (part, tag) = (iovec { iov_base: start, iov_len: len }, some!($($tag)?));
                usually!(this.inject(part, (to, tag), None), this.inject_any(part, to, tag, None))
            }

            extern "C" fn injectdata<const IS_SHARED: bool>(
                this: This, start: Void, len: usize, data: u64, to: u64, $($tag: u64)?
            ) -> isize {
                let (part, tag) = (iovec { iov_base: start, iov_len: len }, some!($($tag)?));
                usually!(
                    this.inject(part, (to, tag), Some(data)),
                    this.inject_any(part, to, tag, Some(data))
                )
            }

            table!($table for Endpoint {
                recv: recv::<IS_SHARED>, recvv: recvv, recvmsg: recvmsg::<IS_SHARED>,
                send: send::<IS_SHARED>, sendv: sendv, sendmsg: sendmsg::<IS_SHARED>,
                senddata: senddata::<IS_SHARED>,
                inject: inject::<IS_SHARED>, injectdata: injectdata::<IS_SHARED>,
            })
        }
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

calls!(untagged, fi_ops_msg, fi_msg;);
calls!(tagged, fi_ops_tagged, fi_msg_tagged; tag, ignore);
