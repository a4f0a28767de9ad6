use std::vec::Vec;

use cambric_hal_sim::Heap;

use super::*;

struct Rig {
    ops: Slab<Op>,
    index: PostedIndex,
    posted: Posted,
    packets: u64,
}

impl Rig {
    fn new() -> Self {
        let build = |supply: &mut Supply| Self {
            ops: Slab::reserve(supply, 4096),
            index: PostedIndex::reserve(supply, 4096),
            posted: Posted::default(),
            packets: 0,
        };
        Supply::build(Heap::leak(), build).unwrap()
    }

    fn post(&mut self, Filter { tag, ignore, source }: Filter) -> u32 {
        let op = self.ops.insert(Op { tag, ignore, source, ..Op::default() }).unwrap().index();
        self.posted.list.push_back(&mut self.ops, op);
        op
    }

    fn remove(&mut self, op: u32) {
        self.posted.remove(&mut self.ops, &mut self.index, OpId(op));
        self.ops.release(op);
    }

    fn arrive(&mut self, tag: u64, source: ContactId) -> Option<u32> {
        let found = self.posted.find(&mut self.ops, &mut self.index, tag, source, self.packets);
        self.packets += 1;
        found.inspect(|&op| self.remove(op))
    }
}

#[test]
fn the_oldest_receive_wins_however_much_of_the_list_is_indexed() {
    for seed in 0..12 {
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut model, mut partly_indexed) = (Vec::<(u32, Filter)>::new(), 0);
        // The later seeds have more masks than the index has places.
        let masks = 1 + seed / 2;
        for step in 0..6000 {
            let (tag, source) = (rng.u64(..512), ContactId(rng.u32(..3)));
            match rng.u8(..16) {
                roll if roll < [12, 3][step / 1000 % 2] => {
                    let source = if rng.bool() { source } else { ContactId::NONE };
                    let wanted = Filter { tag, ignore: rng.u64(..masks), source };
                    model.push((rig.post(wanted), wanted));
                }
                15 if rng.u8(..16) == 0 => {
                    let to = ContactId((source.0 + 1) % 3);
                    let is_moved = |it: Filter| it.source == source && it.tag % 2 == tag % 2;
                    let wanted = |op: &Op| is_moved(Filter::of(op));
                    rig.posted.redirect(&mut rig.ops, &mut rig.index, [source, to], wanted);
                    model.iter_mut().filter(|it| is_moved(it.1)).for_each(|it| it.1.source = to);
                }
                14.. if !model.is_empty() => rig.remove(model.remove(rng.usize(..model.len())).0),
                _ => {
                    let oldest = model.iter().position(|(_, it)| it.accepts(tag, source));
                    assert_eq!(rig.arrive(tag, source), oldest.map(|at| model.remove(at).0));
                }
            }
            let last = rig.posted.last_indexed;
            partly_indexed +=
                u32::from(last.is_some_and(|it| Some(it.0) != rig.posted.list.back()));
        }
        assert!(partly_indexed > 500, "{partly_indexed} with seed {seed}");
    }
}

#[test]
fn a_message_that_now_and_then_overtakes_a_window_leaves_it_unindexed() {
    let (mut rig, source) = (Rig::new(), ContactId(0));
    for _ in 0..100 {
        let ops = Vec::from_iter((0..300).map(|tag| rig.post(Filter { tag, ignore: 0, source })));
        for tag in [299].into_iter().chain(0..299) {
            assert_eq!(rig.arrive(tag, source), Some(ops[tag as usize]));
            assert_eq!(rig.posted.last_indexed, None);
        }
    }
}
