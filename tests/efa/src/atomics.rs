//! Every atomic operation on every type, against a model of its own.

use std::cmp::Ordering;

use crate::order::{DELIVERED, FETCH, Order};
use crate::peer::Peer;
use crate::scenarios::Target;

/// libfabric's codes: `i8`, `u8` and so on to `u64`, then `f32` and `f64`.
const SIZES: [usize; 10] = [1, 1, 2, 2, 4, 4, 8, 8, 4, 8];
const F32: u64 = 8;
const READ: u64 = 10;
const WRITE: u64 = 11;
const FIRST_COMPARING: u64 = 12;
const MASKED_SWAP: u64 = 18;

/// One element, as its bits.
#[derive(Clone, Copy)]
struct Value {
    datatype: u64,
    bits: u64,
}

impl Value {
    fn real(self) -> f64 {
        match self.datatype {
            F32 => f32::from_bits(self.bits as u32).into(),
            _ => f64::from_bits(self.bits),
        }
    }

    fn whole(self) -> i128 {
        let unused = 128 - 8 * SIZES[self.datatype as usize];
        let is_signed = self.datatype.is_multiple_of(2);
        if is_signed { i128::from(self.bits) << unused >> unused } else { self.bits.into() }
    }

    fn order(self, other: Self) -> Ordering {
        match self.datatype {
            F32.. => self.real().total_cmp(&other.real()),
            _ => self.whole().cmp(&other.whole()),
        }
    }
}

fn encode(datatype: u64, number: i32) -> u64 {
    match datatype {
        ..F32 => number as u64,
        F32 => (number as f32).to_bits().into(),
        _ => f64::from(number).to_bits(),
    }
}

fn apply(op: u64, old: Value, operand: Value, compare: Value) -> u64 {
    let swap_if = |holds: bool| if holds { operand.bits } else { old.bits };
    let truth = |holds: bool| encode(old.datatype, holds.into());
    let (is_real, against) = (old.datatype >= F32, compare.order(old));
    match op {
        0 => swap_if(operand.order(old).is_lt()),
        1 => swap_if(operand.order(old).is_gt()),
        2 if is_real => encode(old.datatype, (old.real() + operand.real()) as i32),
        3 if is_real => encode(old.datatype, (old.real() * operand.real()) as i32),
        2 => old.bits.wrapping_add(operand.bits),
        3 => old.bits.wrapping_mul(operand.bits),
        4 => truth(old.bits != 0 || operand.bits != 0),
        5 => truth(old.bits != 0 && operand.bits != 0),
        6 => old.bits | operand.bits,
        7 => old.bits & operand.bits,
        8 => truth((old.bits != 0) != (operand.bits != 0)),
        9 => old.bits ^ operand.bits,
        READ => old.bits,
        WRITE => operand.bits,
        12 => swap_if(against.is_eq()),
        13 => swap_if(against.is_ne()),
        14 => swap_if(against.is_le()),
        15 => swap_if(against.is_lt()),
        16 => swap_if(against.is_ge()),
        17 => swap_if(against.is_gt()),
        _ => operand.bits & compare.bits | old.bits & !compare.bits,
    }
}

/// Applies an `atomic` order to the bytes that it names.
fn model(order: Order<'_>, bytes: &mut [u8]) {
    let (datatype, size) = (order.datatype, SIZES[order.datatype as usize]);
    let value = |bytes: &[u8]| Value { datatype, bits: crate::order::digest(bytes) };
    for (index, element) in bytes.chunks_mut(size).enumerate() {
        let part = |word: u64| value(&word.to_le_bytes()[index * size % 8..][..size]);
        let new = apply(order.op, value(element), part(order.operand), part(order.compare));
        element.copy_from_slice(&new.to_le_bytes()[..size]);
    }
}

/// Eight bytes of small numbers, so that comparisons go each way and reals stay exact.
fn word(datatype: u64, random: &mut fastrand::Rng) -> u64 {
    let size = SIZES[datatype as usize];
    let mut bytes = [0; 8];
    for element in bytes.chunks_mut(size) {
        let number = [-2, 1, 3][random.usize(..3)];
        element.copy_from_slice(&encode(datatype, number).to_le_bytes()[..size]);
    }
    u64::from_le_bytes(bytes)
}

/// Runs each operation plain, fetching and delivery-complete, as far as it has those forms.
pub fn every_atomic(from: &mut Peer, to: &mut Peer) {
    let mut target = Target::new(to, 64 << 10);
    let (mut random, mut offset, mut posted) = (fastrand::Rng::with_seed(5), 0, Vec::new());
    for datatype in 0..SIZES.len() as u64 {
        let is_bitwise = |op| matches!(op, 6 | 7 | 9 | MASKED_SWAP);
        for op in (0..=MASKED_SWAP).filter(|&op| datatype < F32 || !is_bitwise(op)) {
            let must_fetch = op == READ || op >= FIRST_COMPARING;
            for flags in if must_fetch { [FETCH; 3] } else { [0, FETCH, DELIVERED] } {
                let len = 8 * random.u64(1..=4);
                // Atomics are ordered, so the first sets the scene for the second.
                for (op, flags) in [(WRITE, 0), (op, flags)] {
                    let [operand, compare] = [(); 2].map(|()| word(datatype, &mut random));
                    let place = target.order("atomic", offset, len);
                    let order = from.post(Order { datatype, op, flags, operand, compare, ..place });
                    posted.push((order, target.contents(offset, len)));
                    model(order, &mut target.model[offset as usize..][..len as usize]);
                }
                offset += len;
            }
        }
    }
    for (order, before) in posted {
        let reply = from.finish(order);
        assert!(order.flags != FETCH || reply == before, "{order:x?}: {reply:x?} != {before:x?}");
    }
    to.await_reply(target.order("peek", 0, offset + 8), target.contents(0, offset + 8));
}
