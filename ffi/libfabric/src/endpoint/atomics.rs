//! Atomics.

use std::borrow::Cow;
use std::ffi::c_int;

use cambric::{Atomic, AtomicKind, AtomicOp, Buffer, Datatype, Route};

use super::access::{Target, only};
use super::options::Manner;
use super::{Endpoint, Side};
use crate::abi::*;
use crate::buffers::{self, TARGET, parts};
use crate::object::{Held, lend, table};
use crate::status::{Errno, Required, Result, posted, status};

type This = Held<Endpoint>;
type Bytes = Ptr<u8>;
type List = Ptr<fi_ioc>;

/// The most bytes of operands and compare values together: what any route takes in one packet.
pub(crate) const MAX_BYTES: usize = Route::MIN_PACKET - 64;

pub(super) const CALLS: Ptr<fi_ops_atomic> = table!(fi_ops_atomic {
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
struct Lists {
    kind: AtomicKind,
    operands: (List, usize),
    compares: (List, usize),
    results: (List, usize),
}

impl Lists {
    fn plain(operands: (List, usize)) -> Self {
        Self {
            kind: AtomicKind::Plain,
            operands,
            compares: (Ptr::NULL, 0),
            results: (Ptr::NULL, 0),
        }
    }

    fn fetching(operands: (List, usize), results: (List, usize)) -> Self {
        Self { kind: AtomicKind::Fetch, results, ..Self::plain(operands) }
    }

    fn comparing(operands: (List, usize), compares: (List, usize), results: (List, usize)) -> Self {
        Self { kind: AtomicKind::Compare, operands, compares, results }
    }
}

/// The type, the operation, and the most elements that it takes at once.
fn decode(kind: AtomicKind, (datatype, op): (u32, u32)) -> Result<(Datatype, AtomicOp, usize)> {
    let found = Datatype::from_code(datatype).zip(AtomicOp::from_code(op));
    let found = found.filter(|&(datatype, op)| op.is_valid(datatype, kind));
    let (datatype, op) = found.ok_or(Errno(libc::EOPNOTSUPP))?;
    let bytes = if kind == AtomicKind::Compare { MAX_BYTES / 2 } else { MAX_BYTES };
    Ok((datatype, op, bytes / datatype.size()))
}

fn elements((list, count): (List, usize)) -> Result<usize> {
    Ok(parts(list, count)?.iter().fold(0, |sum: usize, part| sum.saturating_add(part.count)))
}

fn gather<'a>((list, count): (List, usize), size: usize) -> Result<Cow<'a, [u8]>> {
    let bytes = |part: &fi_ioc| part.addr.slice(part.count * size).required();
    match parts(list, count)? {
        [only] => bytes(only).map(Cow::from),
        parts => Ok(parts.iter().map(bytes).collect::<Result<Vec<_>>>()?.concat().into()),
    }
}

fn scatter((list, count): (List, usize), size: usize) -> Result<Buffer> {
    let bytes = |part: &fi_ioc| iovec { iov_base: part.addr, iov_len: part.count * size };
    match parts(list, count)? {
        [only] => buffers::list(&[bytes(only)], &TARGET),
        parts => buffers::list(&parts.iter().map(bytes).collect::<Vec<_>>(), &TARGET),
    }
}

impl Endpoint {
    /// Without a manner it is an inject.
    fn atomic(
        &self,
        lists: Lists,
        codes: (u32, u32),
        target: Target,
        manner: Option<Manner>,
    ) -> Result {
        let (datatype, op, most) = decode(lists.kind, codes)?;
        let (size, fetched) = (datatype.size(), elements(lists.results)?);
        if elements(lists.operands)?.max(elements(lists.compares)?).max(fetched) > most {
            return Err(Errno(libc::EMSGSIZE).because("an atomic has more elements than is valid"));
        }
        // A read has no operands, but the engine takes their number from them.
        let operands = match op {
            AtomicOp::Read => Cow::from(&[0; MAX_BYTES][..fetched * size]),
            _ => gather(lists.operands, size)?,
        };
        let (compares, results) = (gather(lists.compares, size)?, scatter(lists.results, size)?);
        let (atomic, region) =
            (Atomic::untyped(lists.kind, op, datatype, &operands, &compares), self.remote(target));
        let options =
            self.options(manner.unwrap_or(Manner { flags: 0, context: Ptr::NULL, data: None }))?;
        let post = |core: &mut cambric::Domain, own, peer| {
            core.atomic(own, peer, (&region, 0), atomic, results, options)
                .map(drop)
                .map_err(|it| it.error)
        };
        if manner.is_some() {
            self.post(target.peer, post)
        } else {
            self.post_unattended(target.peer, post)
        }
    }

    fn atomic_by_default(
        &self,
        lists: Lists,
        codes: (u32, u32),
        target: Target,
        context: Bytes,
    ) -> isize {
        posted(|| {
            self.atomic(lists, codes, target, Some(self.default_manner(Side::Send, context, None)))
        })
    }

    fn atomic_described(
        &self,
        message: Option<&fi_msg_atomic>,
        flags: u64,
        lists: impl Fn((List, usize)) -> Lists,
    ) -> isize {
        posted(|| {
            let it = message.required()?;
            let (range, manner) = (
                only(it.rma_iov, it.rma_iov_count)?,
                self.manner(Side::Send, flags, it.context, it.data),
            );
            let target = Target { peer: it.addr, address: range.addr, key: range.key };
            self.atomic(
                lists((it.msg_iov, it.iov_count)),
                (it.datatype, it.op),
                target,
                Some(manner),
            )
        })
    }
}

/// Makes a list of each pointer, for the length of a call.
fn as_lists<const N: usize, T>(
    starts: [Bytes; N],
    count: usize,
    call: impl FnOnce([(List, usize); N]) -> T,
) -> T {
    let parts = starts.map(|addr| [fi_ioc { addr, count }]);
    call(parts.each_ref().map(|part| (lend(part), 1)))
}

#[rustfmt::skip]
extern "C" fn apply(
    this: &This, operands: Bytes, count: usize, _: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    as_lists([operands], count, |[operands]| {
        let target = Target { peer, address, key };
        this.atomic_by_default(Lists::plain(operands), (datatype, op), target, context)
    })
}

#[rustfmt::skip]
extern "C" fn apply_list(
    this: &This, operands: List, _: usize, count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    let lists = Lists::plain((operands, count));
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

extern "C" fn apply_described(this: &This, message: Option<&fi_msg_atomic>, flags: u64) -> isize {
    this.atomic_described(message, flags, Lists::plain)
}

#[rustfmt::skip]
extern "C" fn inject(
    this: &This, operands: Bytes, count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32,
) -> isize {
    as_lists([operands], count, |[operands]| {
        let target = Target { peer, address, key };
        posted(|| this.atomic(Lists::plain(operands), (datatype, op), target, None))
    })
}

#[rustfmt::skip]
extern "C" fn fetch(
    this: &This, operands: Bytes, count: usize, _: usize, results: Bytes, _: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    as_lists([operands, results], count, |[operands, results]| {
        let lists = Lists::fetching(operands, results);
        this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
    })
}

#[rustfmt::skip]
extern "C" fn fetch_list(
    this: &This, operands: List, _: usize, count: usize,
    results: List, _: usize, result_count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    let lists = Lists::fetching((operands, count), (results, result_count));
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

#[rustfmt::skip]
extern "C" fn fetch_described(
    this: &This, message: Option<&fi_msg_atomic>,
    results: List, _: usize, result_count: usize, flags: u64,
) -> isize {
    let lists = |operands| Lists::fetching(operands, (results, result_count));
    this.atomic_described(message, flags, lists)
}

#[rustfmt::skip]
extern "C" fn compare(
    this: &This, operands: Bytes, count: usize, _: usize,
    compares: Bytes, _: usize, results: Bytes, _: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    as_lists([operands, compares, results], count, |[operands, compares, results]| {
        let lists = Lists::comparing(operands, compares, results);
        this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
    })
}

#[rustfmt::skip]
extern "C" fn compare_list(
    this: &This, operands: List, _: usize, count: usize,
    compares: List, _: usize, compare_count: usize, results: List, _: usize, result_count: usize,
    peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: Bytes,
) -> isize {
    let (compares, results) = ((compares, compare_count), (results, result_count));
    let lists = Lists::comparing((operands, count), compares, results);
    this.atomic_by_default(lists, (datatype, op), Target { peer, address, key }, context)
}

#[rustfmt::skip]
extern "C" fn compare_described(
    this: &This, message: Option<&fi_msg_atomic>, compares: List, _: usize, compare_count: usize,
    results: List, _: usize, result_count: usize, flags: u64,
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

extern "C" fn valid<const FLAGS: u64>(
    _: usize,
    datatype: u32,
    op: u32,
    count: Ptr<usize>,
) -> c_int {
    status(|| limits(datatype, op, FLAGS).map(|limits| count.put(limits.count)))
}

pub(crate) extern "C" fn query(
    _: usize,
    datatype: u32,
    op: u32,
    out: Ptr<fi_atomic_attr>,
    flags: u64,
) -> c_int {
    status(|| limits(datatype, op, flags).map(|limits| out.put(limits)))
}
