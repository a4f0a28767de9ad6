//! A steady stream through an outage that ends on either side of the timeout. The general workload
//! is over too soon to send after a loss, which is when a hole would show.

use std::time::Duration;

use cambric_core::{Instant, Level};

use crate::faults::Fault;
use crate::journal::{note, reach};
use crate::plan::Dice;
use crate::world::World;

impl World {
    pub(crate) fn stream_through_outage(&mut self) {
        let from = self.rng.usize(..self.stations.len());
        let to = self.other_than(from);
        self.stream(from, to, 2, Duration::from_millis(200));

        let time = Duration::from_millis(self.rng.u64(6000..16_000));
        let (until, is_one_way) = (self.network.now() + time, self.rng.one_in(4));
        note!(self, "{from} is cut off from {to} for {time:?}");
        reach("a stream ran through an outage");
        self.break_pair(from, to);
        for (a, b) in self.nodes_of(from).zip(self.nodes_of(to)) {
            self.network.cut(a, b);
            if !is_one_way {
                self.network.cut(b, a);
            }
            self.faults.push((until, Fault::Partition(a, b)));
        }
        // With only one message, nothing is under way when the sender gives up.
        let count = self.rng.pick(&[1, 1, 3, 12]);
        self.stream(from, to, count, time / count);

        if self.rng.one_in(4) {
            self.shut_down(from, Instant::NEVER);
        } else {
            self.stream(from, to, 6, Duration::from_millis(400));
        }
    }

    fn stream(&mut self, from: usize, to: usize, count: u32, pause: Duration) {
        for _ in 0..count {
            let len = self.rng.size(100);
            self.send(from, to, len, Level::Inject, false);
            self.pass(pause);
        }
    }
}
