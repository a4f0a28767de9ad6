//! The operations and types of remote atomics, and their effect on the target.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::{self, Ordering::SeqCst};

use cambric_hal::{AccessFault, View, ViewMut};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::features::{FAST_PATHS, FLOATS};
use crate::hint::rarely;

/// The type of an atomic's elements. Its number is libfabric's, and goes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(u8)]
#[non_exhaustive]
pub enum Datatype {
    /// `i8`
    I8,
    /// `u8`
    U8,
    /// `i16`
    I16,
    /// `u16`
    U16,
    /// `i32`
    I32,
    /// `u32`
    U32,
    /// `i64`
    I64,
    /// `u64`
    U64,
    /// `f32`
    F32,
    /// `f64`
    F64,
}

impl Datatype {
    /// Every type, in the order of their numbers.
    pub const ALL: [Self; 10] = {
        use Datatype::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
    };

    /// The type with this number.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    /// The size of an element in bytes, which is also the alignment that a target needs.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// What an atomic does to each element of its target. Its number is libfabric's, and goes on the
/// wire.
///
/// Integers wrap. Logical operations take any value but zero as true, and store 0 or 1. A
/// comparison has the compare value on its left and the target on its right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(u8)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Stores the operand if it is less than the target.
    Min,
    /// Stores the operand if it is greater than the target.
    Max,
    /// `target + operand`
    Sum,
    /// `target * operand`
    Product,
    /// `target || operand`
    LogicalOr,
    /// `target && operand`
    LogicalAnd,
    /// `target | operand`
    BitOr,
    /// `target & operand`
    BitAnd,
    /// Whether exactly one of the two is true.
    LogicalXor,
    /// `target ^ operand`
    BitXor,
    /// Changes nothing, and takes no operand.
    Read,
    /// Stores the operand.
    Write,
    /// Stores the operand if `compare == target`.
    SwapIfEqual,
    /// Stores the operand if `compare != target`.
    SwapIfNotEqual,
    /// Stores the operand if `compare <= target`.
    SwapIfLessOrEqual,
    /// Stores the operand if `compare < target`.
    SwapIfLess,
    /// Stores the operand if `compare >= target`.
    SwapIfGreaterOrEqual,
    /// Stores the operand if `compare > target`.
    SwapIfGreater,
    /// Stores those bits of the operand that are set in `compare`.
    SwapMasked,
}

/// The three forms of an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum AtomicKind {
    /// Returns nothing.
    Plain,
    /// Returns what the target held before.
    Fetch,
    /// Takes compare values too, and returns what the target held before.
    Compare,
}

impl AtomicOp {
    /// Every operation, in the order of their numbers.
    #[rustfmt::skip]
    pub const ALL: [Self; 19] = {
        use AtomicOp::*;
        [
            Min, Max, Sum, Product, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor,
            Read, Write, SwapIfEqual, SwapIfNotEqual, SwapIfLessOrEqual, SwapIfLess,
            SwapIfGreaterOrEqual, SwapIfGreater, SwapMasked,
        ]
    };

    /// The operation with this number.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    /// Whether it can be used on this type in this form. Swaps are the comparing operations,
    /// `Read` must fetch, and floats have no bitwise operations, nor any without the `floats` feature.
    pub const fn is_valid(self, datatype: Datatype, kind: AtomicKind) -> bool {
        let compares = self as u8 >= Self::SwapIfEqual as u8;
        let fits_kind = match kind {
            AtomicKind::Plain => !compares && !matches!(self, Self::Read),
            AtomicKind::Fetch => !compares,
            AtomicKind::Compare => compares,
        };
        let bitwise = matches!(self, Self::BitOr | Self::BitAnd | Self::BitXor | Self::SwapMasked);
        let is_float = matches!(datatype, Datatype::F32 | Datatype::F64);
        fits_kind && !(is_float && (bitwise || !FLOATS))
    }
}

/// A type that atomics work on: an integer of 8 to 64 bits, `f32` or `f64`.
pub trait Element: Copy + FromBytes + IntoBytes + Immutable + KnownLayout + sealed::Sealed {
    /// Its name on the wire.
    const DATATYPE: Datatype;
}

mod sealed {
    pub trait Sealed {}
}

/// An unsigned integer that holds an element's bits in the target.
trait Word: Element + Eq {
    /// Replaces the word by what `change` makes of it, if anything, and returns what it was.
    ///
    /// # Safety
    /// `place` is aligned to the word's size and valid for reads and writes.
    unsafe fn update(place: NonNull<u8>, change: impl Fn(Self) -> Option<Self>) -> Self;

    /// Adds to the word without a loop, and returns what it was.
    ///
    /// # Safety
    /// As for [`update`](Self::update).
    unsafe fn add(place: NonNull<u8>, operand: Self) -> Self;
}

macro_rules! words {
    ($($word:ident $atomic:ident $width:literal),*) => {$(
        #[cfg(target_has_atomic = $width)]
        impl Word for $word {
            #[cfg_attr(feature = "fast-paths", inline(never))]
            unsafe fn update(place: NonNull<u8>, change: impl Fn(Self) -> Option<Self>) -> Self {
                // SAFETY: the caller vouches for the place.
                let word = unsafe { atomic::$atomic::from_ptr(place.cast().as_ptr()) };
                word.fetch_update(SeqCst, SeqCst, change).unwrap_or_else(|unchanged| unchanged)
            }

            #[inline]
            unsafe fn add(place: NonNull<u8>, operand: Self) -> Self {
                // SAFETY: the caller vouches for the place.
                unsafe { atomic::$atomic::from_ptr(place.cast().as_ptr()) }.fetch_add(operand, SeqCst)
            }
        }

        #[cfg(not(target_has_atomic = $width))]
        impl Word for $word {
            unsafe fn update(place: NonNull<u8>, change: impl Fn(Self) -> Option<Self>) -> Self {
                atomic::compiler_fence(SeqCst);
                // SAFETY: the caller vouches for the place.
                let old = unsafe { place.cast().read_volatile() };
                // SAFETY: likewise.
                change(old).inspect(|&new| unsafe { place.cast().write_volatile(new) });
                old
            }

            unsafe fn add(place: NonNull<u8>, operand: Self) -> Self {
                // SAFETY: the caller vouches for the place.
                unsafe { Self::update(place, |old| Some(old.wrapping_add(operand))) }
            }
        }
    )*};
}

words!(u8 AtomicU8 "8", u16 AtomicU16 "16", u32 AtomicU32 "32", u64 AtomicU64 "64");

/// An element widened without loss, so that each operation is compiled once, not once a type.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Number {
    /// Signed ones are offset, so that they compare as unsigned.
    Integer(u64),
    #[cfg(feature = "floats")]
    Single(f32),
    #[cfg(feature = "floats")]
    Double(f64),
}

impl Number {
    /// Reads the low bits of `bits` as a `datatype`.
    fn new(datatype: Datatype, bits: u64) -> Self {
        match datatype {
            Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64 => {
                Self::Integer(bits ^ 1 << (8 * datatype.size() - 1))
            }
            #[cfg(feature = "floats")]
            Datatype::F32 => Self::Single(f32::from_bits(bits as u32)),
            #[cfg(feature = "floats")]
            Datatype::F64 => Self::Double(f64::from_bits(bits)),
            _ => Self::Integer(bits),
        }
    }
}

/// The bits that `op` stores in an element, or `None` if it stores nothing. Bits above the
/// element's size mean nothing.
fn outcome(
    op: AtomicOp,
    datatype: Datatype,
    target: u64,
    operand: u64,
    compare: u64,
) -> Option<u64> {
    #[cfg(feature = "floats")]
    use Number::{Double, Single};
    let [zero, old, given, wanted] =
        [0, target, operand, compare].map(|n| Number::new(datatype, n));
    let truth = |holds: bool| match (holds, datatype) {
        (true, Datatype::F32) if FLOATS => 1_f32.to_bits().into(),
        (true, Datatype::F64) if FLOATS => 1_f64.to_bits(),
        _ => holds.into(),
    };
    let store_if = |holds: bool| holds.then_some(operand);
    match (op, old, given) {
        (AtomicOp::Min, ..) => store_if(given < old),
        (AtomicOp::Max, ..) => store_if(given > old),
        #[cfg(feature = "floats")]
        (AtomicOp::Sum, Single(a), Single(b)) => Some((a + b).to_bits().into()),
        #[cfg(feature = "floats")]
        (AtomicOp::Sum, Double(a), Double(b)) => Some((a + b).to_bits()),
        (AtomicOp::Sum, ..) => Some(target.wrapping_add(operand)),
        #[cfg(feature = "floats")]
        (AtomicOp::Product, Single(a), Single(b)) => Some((a * b).to_bits().into()),
        #[cfg(feature = "floats")]
        (AtomicOp::Product, Double(a), Double(b)) => Some((a * b).to_bits()),
        (AtomicOp::Product, ..) => Some(target.wrapping_mul(operand)),
        (AtomicOp::LogicalOr, ..) => Some(truth(old != zero || given != zero)),
        (AtomicOp::LogicalAnd, ..) => Some(truth(old != zero && given != zero)),
        (AtomicOp::LogicalXor, ..) => Some(truth((old != zero) != (given != zero))),
        (AtomicOp::BitOr, ..) => Some(target | operand),
        (AtomicOp::BitAnd, ..) => Some(target & operand),
        (AtomicOp::BitXor, ..) => Some(target ^ operand),
        (AtomicOp::Read, ..) => None,
        (AtomicOp::Write, ..) => Some(operand),
        (AtomicOp::SwapIfEqual, ..) => store_if(wanted == old),
        (AtomicOp::SwapIfNotEqual, ..) => store_if(wanted != old),
        (AtomicOp::SwapIfLessOrEqual, ..) => store_if(wanted <= old),
        (AtomicOp::SwapIfLess, ..) => store_if(wanted < old),
        (AtomicOp::SwapIfGreaterOrEqual, ..) => store_if(wanted >= old),
        (AtomicOp::SwapIfGreater, ..) => store_if(wanted > old),
        (AtomicOp::SwapMasked, ..) => Some(operand & compare | target & !compare),
    }
}

macro_rules! elements {
    ($($element:ident $datatype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

elements!(i8 I8, u8 U8, i16 I16, u16 U16, i32 I32, u32 U32, i64 I64, u64 U64, f32 F32, f64 F64);

/// What an atomic does.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub(crate) op: AtomicOp,
    pub(crate) datatype: Datatype,
    /// These need no alignment, and may be empty if `op` does not use them.
    pub(crate) operands: View<'a>,
    pub(crate) compares: View<'a>,
}

impl Inputs<'_> {
    /// Applies it to each element of `target`, and gives `fetched` the offset of each and what it
    /// held before. An element changes atomically wherever the CPU has atomics of its width.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn apply(
        self,
        target: ViewMut<'_>,
        mut fetched: impl FnMut(usize, View<'_>),
    ) -> Result<(), AccessFault> {
        let size = self.datatype.size();
        if !target.is_empty() && (target.start().addr().get() | target.len()) & (size - 1) != 0 {
            return rarely(Err(AccessFault::Alignment));
        }
        let mut at = 0;
        while at < target.len() {
            // SAFETY: the word lies within the target, which is writable and was found aligned.
            let old = unsafe {
                let place = target.start().add(at);
                match size {
                    8 => self.apply_to(place, at, u64::from_ne_bytes, |bits| bits),
                    4 => self.apply_to(place, at, u32::from_ne_bytes, |bits| bits as u32),
                    2 => self.apply_to(place, at, u16::from_ne_bytes, |bits| bits as u16),
                    _ => self.apply_to(place, at, u8::from_ne_bytes, |bits| bits as u8),
                }
            };
            fetched(at, old[..size].into());
            at += size;
        }
        Ok(())
    }

    /// Returns the bytes that the word had, followed by zeros.
    ///
    /// # Safety
    /// `place` is aligned to the word's size and valid for reads and writes.
    #[inline]
    unsafe fn apply_to<W: Word + Into<u64>, const N: usize>(
        self,
        place: NonNull<u8>,
        at: usize,
        decode: impl Fn([u8; N]) -> W,
        narrow: impl Fn(u64) -> W,
    ) -> [u8; 8] {
        let Self { op, datatype, operands, compares } = self;
        // An operation that has no use for one may come without it.
        let element = |all: View<'_>| all.skip(at).read().map_or(0, |bytes| decode(bytes).into());
        let operand = element(operands);
        let adds =
            FAST_PATHS && op == AtomicOp::Sum && !matches!(datatype, Datatype::F32 | Datatype::F64);
        // SAFETY: the caller vouches for the place.
        let old = unsafe {
            if adds {
                W::add(place, narrow(operand))
            } else {
                let compare = element(compares);
                W::update(place, |old| {
                    outcome(op, datatype, old.into(), operand, compare).map(&narrow)
                })
            }
        };
        let mut bytes = [0; 8];
        bytes[..size_of::<W>()].copy_from_slice(old.as_bytes());
        bytes
    }
}

#[cfg(test)]
mod tests;
