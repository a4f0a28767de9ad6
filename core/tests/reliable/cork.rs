//! When packets wait to share a datagram.

use cambric_core::link::Cork;
use cambric_hal::Instant;

#[test]
fn only_a_recent_burst_holds_the_first_packets_after_a_poll() {
    let mut cork = Cork::default();
    let mut leave_at_once = |poll, micros: u64, packets| {
        let now = Instant::from_nanos(1000 * micros);
        (0..packets).filter(|_| !cork.holds(poll, now)).count()
    };
    let rounds = [(1, 0, 7), (2, 10, 8), (3, 20, 8), (4, 120, 8), (5, 130, 1), (6, 140, 1)];
    let at_once = rounds.map(|(poll, micros, packets)| leave_at_once(poll, micros, packets));
    assert_eq!(at_once, [3, 3, 0, 3, 0, 1]);
}
