//! Remote atomics, against plain Rust arithmetic.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cambric_core::{
    Access, AccessFault, Atomic, AtomicKind, AtomicOp, Datatype, Error, OperationKind, Options,
    RegionOptions, RemoteRegion,
};

use crate::Rig;

/// Small values of both signs, so that comparisons tie and unsigned arithmetic wraps.
const VALUES: [i8; 4] = [-100, 0, 3, 100];

/// The targets, operands and compare values of every combination, and what the targets become.
fn table(op: AtomicOp, datatype: Datatype) -> [Vec<u8>; 4] {
    macro_rules! table {
        ($type:ty, $sum:expr, $product:expr) => {{
            let mut columns = [const { Vec::new() }; 4];
            for row in 0..64 {
                let [old, given, compare] = [0, 2, 4].map(|at| VALUES[row >> at & 3] as $type);
                let truth = |is_true: bool| u8::from(is_true) as $type;
                let bits = |value: $type| value as i64;
                let swap = |condition: bool| if condition { given } else { old };
                let (old_holds, given_holds) = (old != truth(false), given != truth(false));
                let new = match op {
                    AtomicOp::Min => swap(given < old),
                    AtomicOp::Max => swap(given > old),
                    AtomicOp::Sum => $sum(old, given),
                    AtomicOp::Product => $product(old, given),
                    AtomicOp::LogicalOr => truth(old_holds || given_holds),
                    AtomicOp::LogicalAnd => truth(old_holds && given_holds),
                    AtomicOp::LogicalXor => truth(old_holds != given_holds),
                    AtomicOp::BitOr => (bits(old) | bits(given)) as $type,
                    AtomicOp::BitAnd => (bits(old) & bits(given)) as $type,
                    AtomicOp::BitXor => (bits(old) ^ bits(given)) as $type,
                    AtomicOp::Read => old,
                    AtomicOp::Write => given,
                    AtomicOp::SwapIfEqual => swap(compare == old),
                    AtomicOp::SwapIfNotEqual => swap(compare != old),
                    AtomicOp::SwapIfLessOrEqual => swap(compare <= old),
                    AtomicOp::SwapIfLess => swap(compare < old),
                    AtomicOp::SwapIfGreaterOrEqual => swap(compare >= old),
                    AtomicOp::SwapIfGreater => swap(compare > old),
                    _ => (bits(given) & bits(compare) | bits(old) & !bits(compare)) as $type,
                };
                for (column, value) in columns.iter_mut().zip([old, given, compare, new]) {
                    column.extend(value.to_ne_bytes());
                }
            }
            columns
        }};
        ($type:ty) => {
            table!($type, <$type>::wrapping_add, <$type>::wrapping_mul)
        };
    }
    match datatype {
        Datatype::I8 => table!(i8),
        Datatype::U8 => table!(u8),
        Datatype::I16 => table!(i16),
        Datatype::U16 => table!(u16),
        Datatype::I32 => table!(i32),
        Datatype::U32 => table!(u32),
        Datatype::I64 => table!(i64),
        Datatype::U64 => table!(u64),
        Datatype::F32 => table!(f32, std::ops::Add::add, std::ops::Mul::mul),
        _ => table!(f64, std::ops::Add::add, std::ops::Mul::mul),
    }
}

pub(super) fn every_operation_on_every_type_matches_plain_arithmetic(rig: &Rig) {
    // With its compare values, this much fits the smallest packet.
    const VECTOR: usize = 128;
    let [a, b] = rig.nodes();
    let (region, remote) = b.expose(vec![0; 512]);
    let kinds = [AtomicKind::Plain, AtomicKind::Fetch, AtomicKind::Compare];
    let mut valid = 0;
    for (op, datatype) in AtomicOp::ALL.iter().flat_map(|&op| Datatype::ALL.map(|t| (op, t))) {
        let [old, operands, compares, new] = table(op, datatype);
        for kind in kinds {
            b.domain().view_mut(region).unwrap().copy_from(old[..].into());
            let post = |at: usize| {
                let range = at..old.len().min(at + VECTOR);
                let compares =
                    if kind == AtomicKind::Compare { &compares[range.clone()] } else { &[] };
                let atomic =
                    Atomic::untyped(kind, op, datatype, &operands[range.clone()], compares);
                a.atomic(
                    &b,
                    (&remote, at as u64),
                    atomic,
                    range.len(),
                    Options::new().context(at as u64),
                )
            };
            let posted: Result<Vec<_>, _> = (0..old.len()).step_by(VECTOR).map(post).collect();
            if !op.is_valid(datatype, kind) {
                assert!(matches!(posted, Err(Error::Unsupported(_))), "{posted:?}");
                continue;
            }
            let what = format!("{kind:?} {op:?} on {datatype:?}");
            for done in a.successes(posted.expect(&what).len()) {
                let before = &old[done.context as usize..][..done.buffer.len()];
                assert!(kind == AtomicKind::Plain || done.bytes() == before, "{what}");
            }
            assert_eq!(b.contents(region)[..new.len()], new, "{what}");
            valid += 1;
        }
    }
    assert_eq!(valid, 8 * (11 + 12 + 7) + 2 * (8 + 9 + 6));
}

pub(super) fn atomics_apply_in_the_order_posted(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (_, remote) = b.expose(vec![0; 8]);
    for number in 0..300_u64 {
        let (next, options) = ([number + 1], Options::new().context(number));
        a.atomic(&b, (&remote, 0), Atomic::fetch(AtomicOp::Write, &next), 0, options).unwrap();
    }
    for done in a.successes(300) {
        assert_eq!((done.kind, done.data), (OperationKind::Fetch, Some(done.context)));
    }
}

pub(super) fn atomics_of_several_peers_and_the_cpu_lose_no_update(rig: &Rig) {
    let [a, b, target] = rig.nodes();
    let word: Arc<[AtomicU64]> = Arc::new([0.into()]);
    let (_, remote) = target.expose_with(word.clone().into(), RegionOptions::new(Access::all()));
    let running = Arc::new(());
    let cpu = std::thread::spawn({
        let (word, running) = (word.clone(), Arc::downgrade(&running));
        move || {
            let rounds = std::iter::from_fn(|| running.upgrade()).take(2000);
            let mut added = 0_u64;
            for _ in rounds.flat_map(|_| 0..1000) {
                word[0].fetch_add(1 << 16, SeqCst);
                added += 1;
            }
            added
        }
    });
    for node in [&a, &b].repeat(500) {
        let add = Atomic::apply(AtomicOp::Sum, &[1_u64]);
        node.atomic(&target, (&remote, 0), add, 0, Options::new()).unwrap();
    }
    assert!(
        [a, b].iter().flat_map(|node| node.successes(500)).all(|d| d.kind == OperationKind::Atomic)
    );
    drop(running);
    let by_cpu = cpu.join().unwrap();
    assert_eq!(word[0].load(SeqCst), (by_cpu << 16) + 1000);
}

pub(super) fn a_bad_atomic_fails_alone_and_changes_nothing(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (region, remote) = b.expose(vec![0; 16]);
    let (_, write_only) = b.expose_with(vec![0; 8].into(), RegionOptions::new(Access::WRITE));
    let by_key = |key| RemoteRegion::from_key(key, 0);
    let add = |remote: &RemoteRegion, offset, operands: &[u64]| {
        let atomic = Atomic::fetch(AtomicOp::Sum, operands);
        a.outcome(a.atomic(&b, (remote, offset), atomic, 2048, Options::new()))
            .map(|done| done.data)
    };
    assert_eq!(add(&remote, 4, &[1]), Err(AccessFault::Alignment.into()));
    assert_eq!(add(&by_key(remote.key()), 8, &[1, 1]), Err(AccessFault::Range.into()));
    assert_eq!(add(&by_key(!remote.key()), 0, &[1]), Err(AccessFault::Key.into()));
    assert_eq!(add(&by_key(write_only.key()), 0, &[1]), Err(AccessFault::Rights.into()));
    assert!(matches!(add(&remote, 0, &[]), Err(Error::Invalid(_))));
    assert!(matches!(add(&remote, 0, &[1; 129]), Err(Error::Limit(_))));
    assert_eq!(b.contents(region), [0; 16]);
    assert_eq!([add(&remote, 8, &[5]), add(&remote, 8, &[0])], [Ok(Some(0)), Ok(Some(5))]);
}
