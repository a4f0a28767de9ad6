//! What an atomic asks for, and whether that is valid.

use cambric_hal::{Access, Error};
use zerocopy::IntoBytes;

use crate::features::{FLOATS, NEED_FLOATS};
use crate::memory::{AtomicKind, AtomicOp, Buffer, Datatype, Element};
use crate::operation::{OpFlags, Options};
use crate::wire::AtomicRequest;

pub(super) const ON_OPAQUE: Error =
    Error::Unsupported("an atomic on memory that the CPU cannot touch");

/// An atomic operation on one value or a vector of them. Each value changes atomically.
///
/// ```
/// # use cambric_core::{Atomic, AtomicOp};
/// let fetch_add = Atomic::fetch(AtomicOp::Sum, &[1u64]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    pub(super) form: Form,
    operands: &'a [u8],
    compares: &'a [u8],
}

impl<'a> Atomic<'a> {
    /// The most bytes of operands. With any compare values they must also fit the limit on inject
    /// bytes and, with a 52-byte header, one packet.
    pub const MAX_LEN: usize = 1024;

    /// Applies `op` with each operand.
    #[inline]
    pub fn apply<T: Element>(op: AtomicOp, operands: &'a [T]) -> Self {
        Self::untyped(AtomicKind::Plain, op, T::DATATYPE, operands.as_bytes(), &[])
    }

    /// Applies `op` and fetches the old values. To read, only the number of operands matters.
    #[inline]
    pub fn fetch<T: Element>(op: AtomicOp, operands: &'a [T]) -> Self {
        Self::untyped(AtomicKind::Fetch, op, T::DATATYPE, operands.as_bytes(), &[])
    }

    /// Stores each operand where the comparison holds, and fetches the old values.
    #[inline]
    pub fn compare<T: Element>(op: AtomicOp, operands: &'a [T], compares: &'a [T]) -> Self {
        Self::untyped(
            AtomicKind::Compare,
            op,
            T::DATATYPE,
            operands.as_bytes(),
            compares.as_bytes(),
        )
    }

    /// Any of the above, for a type that is known only at run time.
    #[inline]
    pub fn untyped(
        kind: AtomicKind,
        op: AtomicOp,
        datatype: Datatype,
        operands: &'a [u8],
        compares: &'a [u8],
    ) -> Self {
        Self { form: Form { kind, op, datatype }, operands, compares }
    }

    /// The operands, and the compare values.
    #[inline]
    pub(super) fn inputs(&self) -> [&'a [u8]; 2] {
        [self.operands, self.compares]
    }

    #[inline]
    pub(super) fn check(&self, results: &Buffer, options: &Options) -> Result<(), Error> {
        let (Form { kind, op, datatype }, len) = (self.form, self.operands.len());
        let compares = if kind == AtomicKind::Compare { len } else { 0 };
        Err(match () {
            _ if !FLOATS && matches!(datatype, Datatype::F32 | Datatype::F64) => {
                return NEED_FLOATS;
            }
            _ if !op.is_valid(datatype, kind) => {
                Error::Unsupported("this operation, for this type or this kind of atomic")
            }
            _ if len == 0 || !len.is_multiple_of(datatype.size()) => {
                Error::Invalid("an atomic needs one or more whole operands")
            }
            _ if self.compares.len() != compares => {
                Error::Invalid("a comparing atomic needs one compare value for each operand")
            }
            _ if len > Self::MAX_LEN => {
                Error::Limit("an atomic has at most 1,024 bytes of operands")
            }
            _ if options.flags.has(OpFlags::DATA) => {
                Error::Unsupported("immediate data on an atomic")
            }
            _ if results.is_opaque() => ON_OPAQUE,
            _ if kind == AtomicKind::Plain => return Ok(()),
            _ if results.len() < len && !(results.is_empty() && len <= 8) => {
                Error::Invalid("the buffer is too short for the values fetched")
            }
            _ => return results.check(!results.is_empty()),
        })
    }
}

/// What an atomic does, and to what type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Form {
    kind: AtomicKind,
    pub(super) op: AtomicOp,
    pub(super) datatype: Datatype,
}

impl Form {
    /// What a request asks for, if that is valid.
    #[inline]
    pub(super) fn of(request: &AtomicRequest) -> Result<Self, Error> {
        let kind = match (request.compares, request.fetches) {
            (true, _) => AtomicKind::Compare,
            (_, true) => AtomicKind::Fetch,
            _ => AtomicKind::Plain,
        };
        match (AtomicOp::from_code(request.op), Datatype::from_code(request.datatype)) {
            (Some(op), Some(datatype)) if op.is_valid(datatype, kind) => {
                Ok(Self { kind, op, datatype })
            }
            _ => Err(Error::Unsupported("this atomic operation")),
        }
    }

    #[inline]
    pub(super) fn request(self, id: u32, answer_id: u32) -> AtomicRequest {
        AtomicRequest {
            id,
            answer_id: Some(answer_id),
            datatype: self.datatype as u32,
            op: self.op as u32,
            fetches: self.fetches(),
            compares: self.kind == AtomicKind::Compare,
        }
    }

    #[inline]
    pub(super) fn fetches(self) -> bool {
        self.kind != AtomicKind::Plain
    }

    #[inline]
    pub(super) fn rights(self) -> Access {
        match (self.op, self.fetches()) {
            (AtomicOp::Read, _) => Access::READ,
            (_, true) => Access::all(),
            (_, false) => Access::WRITE,
        }
    }
}
