use core::fmt::Debug;
use core::sync::atomic::AtomicU32;

use super::AtomicOp::*;
use super::*;

fn apply(
    op: AtomicOp,
    datatype: Datatype,
    target: ViewMut<'_>,
    operands: &[u8],
    compares: &[u8],
    previous: &mut [u8],
) -> Result<(), AccessFault> {
    let inputs = Inputs { op, datatype, operands: operands.into(), compares: compares.into() };
    inputs.apply(target, |at, old| _ = ViewMut::from(&mut *previous).skip(at).copy_from(old))
}

/// What a target holds after one operation. Checks that the old value comes back.
fn after<T: Element + Debug>(op: AtomicOp, target: T, operand: T, compare: T) -> T {
    let (mut targets, mut previous) = ([target; 3], [operand]);
    let middle = targets[1].as_mut_bytes().into();
    let result = previous.as_mut_bytes();
    apply(op, T::DATATYPE, middle, operand.as_bytes(), compare.as_bytes(), result).unwrap();
    for unchanged in [previous[0], targets[0], targets[2]] {
        assert_eq!(unchanged.as_bytes(), target.as_bytes(), "{op:?}");
    }
    targets[1]
}

macro_rules! every_operation_on {
    ($($type:ident),*) => {$(
        // The target holds 6, the operand is 3, and the compare value is 5, 6 or 7.
        let expected = [
            (Min, [3; 3]), (Max, [6; 3]), (Sum, [9; 3]), (Product, [18; 3]), (LogicalOr, [1; 3]),
            (LogicalAnd, [1; 3]), (BitOr, [7; 3]), (BitAnd, [2; 3]), (LogicalXor, [0; 3]),
            (BitXor, [5; 3]), (Read, [6; 3]), (Write, [3; 3]), (SwapIfEqual, [6, 3, 6]),
            (SwapIfNotEqual, [3, 6, 3]), (SwapIfLessOrEqual, [3, 3, 6]), (SwapIfLess, [3, 6, 6]),
            (SwapIfGreaterOrEqual, [6, 3, 3]), (SwapIfGreater, [6, 6, 3]), (SwapMasked, [3, 2, 3]),
        ];
        let valid = |op: AtomicOp| KINDS.iter().any(|&kind| op.is_valid($type::DATATYPE, kind));
        for (op, results) in expected.into_iter().filter(|&(op, _)| valid(op)) {
            let got = [5, 6, 7].map(|compare| after(op, 6 as $type, 3 as $type, compare as $type));
            assert_eq!(got, results.map(|n| n as $type), "{op:?} on {}", stringify!($type));
        }
        assert_eq!($type::DATATYPE.size(), size_of::<$type>());
    )*};
}

const KINDS: [AtomicKind; 3] = [AtomicKind::Plain, AtomicKind::Fetch, AtomicKind::Compare];

#[test]
fn every_operation_has_its_effect_on_every_type() {
    every_operation_on!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);
}

#[test]
fn signs_wrapping_and_odd_floats_behave_as_in_c() {
    assert_eq!((after(Min, 1_i8, -1, 0), after(Min, 1_u8, 255, 0)), (-1, 1));
    assert_eq!((after(Max, -2_i16, -1, 0), after(Max, 1_u64, u64::MAX, 0)), (-1, u64::MAX));
    assert_eq!((after(SwapIfLess, 1_i32, 9, -1), after(Min, 1_i64, -1, 0)), (9, -1));
    assert_eq!((after(Sum, 127_i8, 1, 0), after(Product, -3_i16, 20_000, 0)), (-128, 5536));
    assert_eq!((after(LogicalAnd, 4_u8, 0, 0), after(LogicalXor, 0_u32, 4, 0)), (0, 1));
    assert_eq!((after(LogicalOr, -0.0, 0.0, 0.0), after(SwapIfEqual, -0.0, 2.0, 0.0)), (0.0, 2.0));
    assert_eq!((after(Min, 1.0, f32::NAN, 0.0), after(Min, -1.0_f32, -2.0, 0.0)), (1.0, -2.0));
    assert!(after(SwapIfEqual, f64::NAN, 2.0, f64::NAN).is_nan());
}

#[test]
fn the_numbers_and_valid_forms_are_libfabrics() {
    assert_eq!([Min, Sum, Read, SwapIfEqual, SwapMasked].map(|op| op as u8), [0, 2, 10, 12, 18]);
    assert_eq!([Datatype::I8, Datatype::U64, Datatype::F64].map(|ty| ty as u8), [0, 7, 9]);
    assert!((0..19).all(|code| AtomicOp::from_code(code).unwrap() as u32 == code));
    assert!((0..10).all(|code| Datatype::from_code(code).unwrap() as u32 == code));
    assert_eq!((AtomicOp::from_code(19), Datatype::from_code(10)), (None, None));
    let count = |ty, kind| AtomicOp::ALL.iter().filter(|op| op.is_valid(ty, kind)).count();
    assert_eq!(KINDS.map(|kind| count(Datatype::I16, kind)), [11, 12, 7]);
    assert_eq!(KINDS.map(|kind| count(Datatype::F32, kind)), [8, 9, 6]);
}

#[test]
fn only_the_target_must_be_aligned() {
    let (mut target, mut previous) = ([1_u32, 2], [0; 9]);
    let operands = [&[0], [10_u32, 20].as_bytes()].concat();
    let mut sum = |range: core::ops::Range<usize>| {
        let target = (&mut target.as_mut_bytes()[range]).into();
        apply(Sum, Datatype::U32, target, &operands[1..], &[], &mut previous[1..])
    };
    assert_eq!([sum(1..5), sum(0..6)], [Err(AccessFault::Alignment); 2]);
    assert_eq!(sum(0..8), Ok(()));
    assert_eq!((target, &previous[1..]), ([11, 22], [1_u32, 2].as_bytes()));
}

#[test]
fn no_update_is_lost_to_the_cpus_own_atomics() {
    const ROUNDS: u32 = 100_000;
    let word = AtomicU32::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..ROUNDS).for_each(|_| _ = word.fetch_add(2, SeqCst)));
        for (op, operand) in (0..ROUNDS).flat_map(|_| [(Sum, 2_u32), (BitXor, 1)]) {
            // SAFETY: the word outlives the view, and both sides use atomics.
            let target = unsafe { ViewMut::from_raw(NonNull::from(&word).cast(), 4) };
            apply(op, Datatype::U32, target, operand.as_bytes(), &[], &mut []).unwrap();
        }
    });
    assert_eq!(word.into_inner(), 4 * ROUNDS);
}
