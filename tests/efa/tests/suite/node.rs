//! A node's blocking calls, whose slices the card writes to.

use std::thread;
use std::time::{Duration, Instant};

use cambric::{Error, Match, Node};

const PATIENCE: Duration = Duration::from_secs(60);
const LEN: usize = 700_000;
const COUNT: u8 = 100;

#[test]
fn a_receive_that_times_out_while_the_card_reads_gets_its_slice_back_and_loses_nothing() {
    let [sender, receiver] = [(); 2].map(|()| Node::open(&crate::efa(true)).unwrap());
    let peer = sender.peer(&receiver.address()).unwrap();
    let (mut slice, mut timeouts, start) = (vec![0; LEN], 0, Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            (1..=COUNT)
                .for_each(|it| sender.send_blocking(peer, 0, &vec![it; LEN], PATIENCE).unwrap())
        });
        for number in 1..=COUNT {
            while let Err(error) =
                receiver.receive_blocking(Match::tag(0), &mut slice, Duration::ZERO)
            {
                assert!(error == Error::TimedOut && start.elapsed() < PATIENCE, "{error}");
                timeouts += 1;
                slice.fill(0);
                receiver.with_domain(|domain, _| domain.poll());
                assert!(slice == vec![0; LEN], "the card has kept the slice");
            }
            assert!(slice == vec![number; LEN], "message {number}");
        }
        receiver.progress_in_thread().unwrap();
    });
    assert!(timeouts > 0);
}
