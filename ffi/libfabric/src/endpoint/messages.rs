//! Sending and receiving, with tags and without.

use std::hint::cold_path;
use std::sync::atomic::Ordering::Relaxed;

use cambric::{Claim, Match, Peeked};

use super::options::{Manner, plain_options, refusal};
use super::{Endpoint, Side};
use crate::abi::*;
use crate::buffers::{self, SOURCE, TARGET, one, parts};
use crate::completions::{Entry, Failure, message_flags};
use crate::gate::lock;
use crate::object::{Held, lend, table};
use crate::status::{Errno, Required, Result, posted};

/// A tag, and the bits of it that a receive ignores.
type Pattern = Option<(u64, u64)>;

impl Endpoint {
    #[inline(always)]
    fn send(
        &self,
        start: Ptr<u8>,
        len: usize,
        to: u64,
        tag: Option<u64>,
        context: Ptr<u8>,
        data: Option<u64>,
    ) -> isize {
        posted(
            #[inline(always)]
            || {
                let manner = || self.default_manner(Side::Send, context, data);
                if !manner().is_plain() {
                    cold_path();
                    return self.send_list(&one(start, len), to, tag, manner());
                }
                let (buffer, options) =
                    (buffers::whole(start, len, &SOURCE)?, plain_options(context, data));
                self.post(
                    to,
                    #[inline(always)]
                    move |core, own, peer| core.send(own, peer, tag, buffer, options),
                )
            },
        )
    }

    #[inline(never)]
    fn send_list(&self, parts: &[iovec], to: u64, tag: Option<u64>, manner: Manner) -> Result {
        let (buffer, options) = (buffers::outgoing(parts, manner.flags)?, self.options(manner)?);
        self.post(to, |core, own, peer| core.send(own, peer, tag, buffer, options))
    }

    #[inline(always)]
    fn inject(
        &self,
        start: Ptr<u8>,
        len: usize,
        to: u64,
        tag: Option<u64>,
        data: Option<u64>,
    ) -> Result {
        let bytes = buffers::injected(start, len)?;
        self.post(
            to,
            #[inline(always)]
            move |core, own, peer| {
                core.inject_now(own, peer, tag, bytes, plain_options(Ptr::NULL, data))
            },
        )
    }

    #[inline(always)]
    fn wanted(&self, core: &cambric::Domain, from: u64, pattern: Pattern) -> Result<Match> {
        let wanted =
            pattern.map_or(Match::untagged(), |(tag, ignore)| Match::tag(tag).ignoring(ignore));
        let is_directed = from != FI_ADDR_UNSPEC && self.port.heeds_source;
        Ok(if is_directed { wanted.from(self.port.enabled()?.peer(core, from)?) } else { wanted })
    }

    #[inline(always)]
    fn receive(
        &self,
        start: Ptr<u8>,
        len: usize,
        from: u64,
        pattern: Pattern,
        context: Ptr<u8>,
    ) -> Result {
        let (buffer, options) =
            (buffers::whole(start, len, &TARGET)?, plain_options(context, None));
        self.gate.enter(
            #[inline(always)]
            move |core| {
                let (own, wanted) =
                    (self.port.enabled()?.handle, self.wanted(core, from, pattern)?);
                let posted = core.receive(own, wanted, buffer, options);
                posted.map(drop).map_err(|refused| refusal(core, refused.into()))
            },
        )
    }

    #[inline(never)]
    fn receive_list(&self, parts: &[iovec], from: u64, pattern: Pattern, manner: Manner) -> Result {
        if manner.flags & (FI_PEEK | FI_DISCARD) != 0 {
            return self.peek(from, pattern, manner);
        }
        let (buffer, options) = (buffers::list(parts, &TARGET)?, self.options(manner)?);
        self.gate.enter(|core| {
            let (own, wanted) = (self.port.enabled()?.handle, self.wanted(core, from, pattern));
            let posted = if manner.flags & FI_CLAIM != 0 {
                core.receive_claimed(claim_in(manner.context)?, buffer, options)
            } else if manner.flags & FI_MULTI_RECV != 0 && pattern.is_none() {
                core.receive_many(
                    own,
                    wanted?,
                    buffer,
                    self.port.min_multi_recv.load(Relaxed),
                    options,
                )
            } else {
                core.receive(own, wanted?, buffer, options)
            };
            posted.map(drop).map_err(|refused| refusal(core, refused.into()))
        })
    }

    /// Looks at a message, claims it or discards it. The answer is a completion.
    fn peek(&self, from: u64, pattern: Pattern, manner: Manner) -> Result {
        let queue = lock(&self.port.setup).queues[Side::Receive as usize].clone();
        let (has, context) = (|flag| manner.flags & flag != 0, manner.context);
        queue.ok_or(Errno(FI_ENOCQ))?.add(|core| {
            let mut entry = Entry::of_peek(context, pattern.map(|(tag, _)| tag));
            if !has(FI_PEEK) {
                has(FI_CLAIM).then_some(()).ok_or(Errno::BAD_FLAGS)?;
                return Ok(core.discard(claim_in(context)?).map(|()| entry)?);
            }
            core.poll();
            let (own, wanted) = (self.port.enabled()?.handle, self.wanted(core, from, pattern)?);
            let found = if has(FI_DISCARD) {
                let claimed = core.claim(own, wanted)?;
                claimed.map(|(claim, message)| core.discard(claim).map(|()| message)).transpose()?
            } else if has(FI_CLAIM) {
                let place = context.cast::<u64>().get_mut().required()?;
                core.claim(own, wanted)?.map(|(claim, message)| {
                    *place = claim.to_bits();
                    message
                })
            } else {
                core.peek(own, wanted)?
            };
            entry.describe(found);
            Ok(entry)
        })
    }
}

/// A peek that claims a message leaves the claim in its `fi_context`.
fn claim_in(context: Ptr<u8>) -> Result<Claim> {
    Ok(Claim::from_bits(*context.cast().get().required()?))
}

impl Entry {
    fn of_peek(context: Ptr<u8>, tag: Option<u64>) -> Self {
        let (op_context, flags) =
            (context.raw().expose_provenance(), FI_RECV | message_flags(tag, None));
        let fields =
            fi_cq_tagged_entry { op_context, flags, tag: tag.unwrap_or(0), ..Default::default() };
        Self { fields, peer: None, failure: None }
    }

    fn describe(&mut self, found: Option<Peeked>) {
        let Some(Peeked { peer, len, tag, data, .. }) = found else {
            return self.failure = Some(Failure::NoMessage);
        };
        let fields = &mut self.fields;
        fields.flags |= message_flags(tag, data);
        (fields.len, fields.tag, fields.data) = (len as usize, tag.unwrap_or(0), data.unwrap_or(0));
        self.peer = Some(peer);
    }
}

/// Declares a table of calls. The tagged ones differ only in the arguments that they add.
macro_rules! calls {
    ($name:ident, $table:ident, $message:ident; $($tag:ident, $ignore:ident)?) => {
        pub(super) const $name: Ptr<$table> = {
            type This = Held<Endpoint>;
            type Bytes = Ptr<u8>;

            extern "C" fn recv(
                this: &This, start: Bytes, len: usize, _: usize, from: u64,
                $($tag: u64, $ignore: u64,)? context: Bytes,
            ) -> isize {
                if !this.default_manner(Side::Receive, context, None).is_plain() {
                    return recvv(this, lend(&one(start, len)), 0, 1, from, $($tag, $ignore,)? context);
                }
                posted(#[inline(always)] || this.receive(start, len, from, some!($(($tag, $ignore))?), context))
            }

            #[cold]
            #[inline(never)]
            extern "C" fn recvv(
                this: &This, list: Ptr<iovec>, _: usize, count: usize, from: u64,
                $($tag: u64, $ignore: u64,)? context: Bytes,
            ) -> isize {
                let manner = this.default_manner(Side::Receive, context, None);
                posted(|| this.receive_list(parts(list, count)?, from, some!($(($tag, $ignore))?), manner))
            }

            extern "C" fn recvmsg(this: &This, message: Option<&$message>, flags: u64) -> isize {
                posted(|| {
                    let it = message.required()?;
                    let manner = this.manner(Side::Receive, flags, it.context, 0);
                    let pattern = some!($((it.$tag, it.$ignore))?);
                    this.receive_list(parts(it.msg_iov, it.iov_count)?, it.addr, pattern, manner)
                })
            }

            extern "C" fn send(
                this: &This, start: Bytes, len: usize, _: usize, to: u64, $($tag: u64,)? context: Bytes,
            ) -> isize {
                this.send(start, len, to, some!($($tag)?), context, None)
            }

            extern "C" fn senddata(
                this: &This, start: Bytes, len: usize, _: usize, data: u64, to: u64,
                $($tag: u64,)? context: Bytes,
            ) -> isize {
                this.send(start, len, to, some!($($tag)?), context, Some(data))
            }

            extern "C" fn sendv(
                this: &This, list: Ptr<iovec>, _: usize, count: usize, to: u64,
                $($tag: u64,)? context: Bytes,
            ) -> isize {
                let manner = this.default_manner(Side::Send, context, None);
                posted(|| this.send_list(parts(list, count)?, to, some!($($tag)?), manner))
            }

            extern "C" fn sendmsg(this: &This, message: Option<&$message>, flags: u64) -> isize {
                posted(|| {
                    let it = message.required()?;
                    let manner = this.manner(Side::Send, flags, it.context, it.data);
                    this.send_list(parts(it.msg_iov, it.iov_count)?, it.addr, some!($(it.$tag)?), manner)
                })
            }

            extern "C" fn inject(this: &This, start: Bytes, len: usize, to: u64, $($tag: u64)?) -> isize {
                posted(#[inline(always)] || this.inject(start, len, to, some!($($tag)?), None))
            }

            extern "C" fn injectdata(
                this: &This, start: Bytes, len: usize, data: u64, to: u64, $($tag: u64)?
            ) -> isize {
                posted(#[inline(always)] || this.inject(start, len, to, some!($($tag)?), Some(data)))
            }

            table!($table {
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
