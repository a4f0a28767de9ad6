//! Atomics.

use std::borrow::Cow;
use std::ffi::c_int;

use cambric::{Atomic, AtomicKind, AtomicOp, Counted, Datatype};

use super::access::only;
use super::handle::Endpoint;
use super::port::Side;
use super::transmit::Target;
use crate::abi::*;
use crate::buffers::{MAX_PARTS, gathered, parts, total_len};
use crate::domain::Domain;
use crate::info::MAX_ATOMIC_BYTES;
use crate::object::{Held, lend, table};
use crate::state::Post;
use crate::status::{Errno, Required, Result, posted, status};

type This<'a> = &'a Held<Endpoint>;
type List = Ptr<fi_ioc>;

pub(super) const CALLS: Ptr<fi_ops_atomic> = table!(fi_ops_atomic for Endpoint {
    write: apply,
    writev: apply_list,
    writemsg: apply_described,
    inject: inject,
    readwrite: fetch,
    readwritev: fetch_list,
    readwritemsg: fetch_described,
    compwrite: compare,
    compwritev: compare_list,
    compwritemsg: compare_described,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
});

/// An atomic's lists, as C gives them. Its kind decides which it has.
#[derive(Clone, Copy)]
pub(super) struct Lists {
    kind: AtomicKind,
    operands: (List, usize),
    compares: (List, usize),
    results: (List, usize),
}

impl Lists {
    pub(super) fn plain(operands: (List, usize)) -> Self {
        Self {
            kind: AtomicKind::Plain,
            operands,
            compares: (Ptr::NULL, 0),
            results: (Ptr::NULL, 0),
        }
    }

    pub(super) fn fetching(operands: (List, usize), results: (List, usize)) -> Self {
        Self { kind: AtomicKind::Fetch, results, ..Self::plain(operands) }
    }

    pub(super) fn comparing(
        operands: (List, usize),
        compares: (List, usize),
        results: (List, usize),
    ) -> Self {
        Self { kind: AtomicKind::Compare, operands, compares, results }
    }
}

/// The type, the operation, and the most elements that it takes at once.
fn decode(kind: AtomicKind, (datatype, op): (u32, u32)) -> Result<(Datatype, AtomicOp, usize)> {
    let found = Datatype::from_code(datatype).zip(AtomicOp::from_code(op));
    let found = found.filter(|&(datatype, op)| op.is_valid(datatype, kind));
    let (datatype, op) = found.ok_or(Errno(libc::EOPNOTSUPP))?;
    let bytes = if kind == AtomicKind::Compare { MAX_ATOMIC_BYTES / 2 } else { MAX_ATOMIC_BYTES };
    Ok((datatype, op, bytes / datatype.size()))
}

/// Room for a list of bytes. It is filled in place, since it is too large to move about.
type Parts = heapless::Vec<iovec, MAX_PARTS>;

/// A list of at most `most` elements of this size, as a list of bytes.
#[inline]
fn in_bytes(
    (list, count): (List, usize),
    size: usize,
    most: usize,
    room: &mut Parts,
) -> Result<&[iovec]> {
    let bytes = |it: &fi_ioc| iovec { iov_base: it.addr, iov_len: it.count.saturating_mul(size) };
    room.extend(parts(list, count)?.iter().map(bytes));
    let too_long = || Errno(libc::EMSGSIZE).because("an atomic has more elements than is valid");
    (total_len(room) <= most * size).then_some(&room[..]).ok_or_else(too_long)
}

fn gather<'a>(parts: &[iovec]) -> Result<Cow<'a, [u8]>> {
    match parts {
        [] => Ok(Cow::from(&[])),
        [only] => only.iov_base.slice(only.iov_len).required().map(Cow::from),
        _ => gathered(parts).map(Cow::from),
    }
}

impl Endpoint {
    fn atomic(&self, lists: Lists, codes: (u32, u32), target: Target, post: Post) -> Result {
        let (kind, (datatype, op, most)) = (lists.kind, decode(lists.kind, codes)?);
        let operands = if op == AtomicOp::Read { (Ptr::NULL, 0) } else { lists.operands };
        let (first, second, third) = (&mut Parts::new(), &mut Parts::new(), &mut Parts::new());
        let in_bytes = |list, room| in_bytes(list, datatype.size(), most, room);
        let lists = [
            in_bytes(operands, first)?,
            in_bytes(lists.compares, second)?,
            in_bytes(lists.results, third)?,
        ];
        let counted = if kind == AtomicKind::Plain { Counted::WRITES } else { Counted::READS };
        self.submit(
            counted,
            lists,
            post,
            move |port, state, [operands, compares, results], post| {
                // A read has no operands, but the engine takes their number from them.
                let operands = match op {
                    AtomicOp::Read => Cow::from(&[0; MAX_ATOMIC_BYTES][..total_len(results)]),
                    _ => gather(operands)?,
                };
                let compares = gather(compares)?;
                let atomic = Atomic::untyped(kind, op, datatype, &operands, &compares);
                port.atomic(state, (atomic, counted), results, target, post)
            },
        )
    }

    fn atomic_by_default(
        &self,
        lists: Lists,
        codes: (u32, u32),
        target: Target,
        context: Void,
    ) -> isize {
        posted(|| self.atomic(lists, codes, target, self.default_post(Side::Send, context)))
    }

    pub(super) fn atomic_message(
        &self,
        it: &fi_msg_atomic,
        lists: impl Fn((List, usize)) -> Lists,
        post: Post,
    ) -> Result {
        let range = only(it.rma_iov, it.rma_iov_count)?;
        let target = Target { peer: it.addr, address: range.addr, key: range.key };
        self.atomic(lists((it.msg_iov, it.iov_count)), (it.datatype, it.op), target, post)
    }

    fn atomic_described(
        &self,
        message: Ptr<fi_msg_atomic>,
        flags: u64,
        lists: impl Fn((List, usize)) -> Lists,
    ) -> isize {
        posted(|| {
            let it = message.get().required()?;
            self.atomic_message(it, lists, self.post(Side::Send, flags, it.context, it.data)?)
        })
    }
}

/// Makes a list of each pointer, for the length of a call.
fn as_lists<const N: usize, T>(
    starts: [Void; N],
    count: usize,
    call: impl FnOnce([(List, usize); N]) -> T,
) -> T {
    let parts = starts.map(|addr| [fi_ioc { addr, count }]);
    call(parts.each_ref().map(|part| (lend(part), 1)))
}

#[rustfmt::skip]
extern "C" fn apply(
    this: This, operands: Void, count: usize, _: Void,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    as_lists([operands], count, |[operands]| {
        let target = Target { peer, address, key };
        this.atomic_by_default(Lists::plain(operands), (datatype, op), target, context)
    })
}

#[rustfmt::skip]
extern "C" fn apply_list(
    this: This, operands: List, _: Ptr<Void>, count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    let lists = Lists::plain((operands, count));
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

extern "C" fn apply_described(this: This, message: Ptr<fi_msg_atomic>, flags: u64) -> isize {
    this.atomic_described(message, flags, Lists::plain)
}

#[rustfmt::skip]
extern "C" fn inject(
    this: This, operands: Void, count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32,
) -> isize {
    as_lists([operands], count, |[operands]| {
        let target = Target { peer, address, key };
        posted(|| {
            this.lock.enter(|state| this.port.reach(state, peer))?;
            this.atomic(Lists::plain(operands), (datatype, op), target, this.inject_post(None))
        })
    })
}

#[rustfmt::skip]
extern "C" fn fetch(
    this: This, operands: Void, count: usize, _: Void, results: Void, _: Void,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    as_lists([operands, results], count, |[operands, results]| {
        let lists = Lists::fetching(operands, results);
        this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
    })
}

#[rustfmt::skip]
extern "C" fn fetch_list(
    this: This, operands: List, _: Ptr<Void>, count: usize,
    results: List, _: Ptr<Void>, result_count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    let lists = Lists::fetching((operands, count), (results, result_count));
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

#[rustfmt::skip]
extern "C" fn fetch_described(
    this: This, message: Ptr<fi_msg_atomic>,
    results: List, _: Ptr<Void>, result_count: usize, flags: u64,
) -> isize {
    let lists = |operands| Lists::fetching(operands, (results, result_count));
    this.atomic_described(message, flags, lists)
}

#[rustfmt::skip]
extern "C" fn compare(
    this: This, operands: Void, count: usize, _: Void,
    compares: Void, _: Void, results: Void, _: Void,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    as_lists([operands, compares, results], count, |[operands, compares, results]| {
        let lists = Lists::comparing(operands, compares, results);
        this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
    })
}

#[rustfmt::skip]
extern "C" fn compare_list(
    this: This, operands: List, _: Ptr<Void>, count: usize,
    compares: List, _: Ptr<Void>, compare_count: usize, results: List, _: Ptr<Void>, result_count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Void,
) -> isize {
    let (compares, results) = ((compares, compare_count), (results, result_count));
    let lists = Lists::comparing((operands, count), compares, results);
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

#[rustfmt::skip]
extern "C" fn compare_described(
    this: This, message: Ptr<fi_msg_atomic>, compares: List, _: Ptr<Void>, compare_count: usize,
    results: List, _: Ptr<Void>, result_count: usize, flags: u64,
) -> isize {
    let (compares, results) = ((compares, compare_count), (results, result_count));
    this.atomic_described(message, flags, |operands| Lists::comparing(operands, compares, results))
}

fn limits(datatype: u32, op: u32, flags: u64) -> Result<fi_atomic_attr> {
    let kind = match flags {
        0 => AtomicKind::Plain,
        FI_FETCH_ATOMIC => AtomicKind::Fetch,
        FI_COMPARE_ATOMIC => AtomicKind::Compare,
        _ if flags & FI_TAGGED != 0 => return Err(Errno::NOT_OFFERED),
        _ => return Err(Errno::BAD_FLAGS),
    };
    decode(kind, (datatype, op))
        .map(|(datatype, _, count)| fi_atomic_attr { count, size: datatype.size() })
}

extern "C" fn valid<const FLAGS: u64>(_: This, datatype: u32, op: u32, count: Ptr<usize>) -> c_int {
    status(|| limits(datatype, op, FLAGS).map(|limits| count.put(limits.count)))
}

pub(crate) extern "C" fn query(
    _: &Held<Domain>,
    datatype: u32,
    op: u32,
    out: Ptr<fi_atomic_attr>,
    flags: u64,
) -> c_int {
    status(|| limits(datatype, op, flags).map(|limits| out.put(limits)))
}
