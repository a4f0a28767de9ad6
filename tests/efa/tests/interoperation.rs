//! Cambric against unmodified libfabric, in each direction.

use cambric_tests_efa::peer::Software::*;
use cambric_tests_efa::peer::{Peer, Rdma, Software};
use cambric_tests_efa::{atomics, scenarios};

fn both_ways(first: Software, second: Software, rdma: Rdma) {
    let [mut a, mut b] = Peer::pair(first, second, rdma);
    for scenario in [
        scenarios::expected_messages,
        scenarios::unexpected_messages,
        scenarios::ordered_flood,
        scenarios::writes_and_reads,
        atomics::every_atomic,
    ] {
        scenario(&mut a, &mut b);
        scenario(&mut b, &mut a);
    }
    assert!(a.stop() && b.stop(), "a peer did not exit cleanly");
}

macro_rules! matrix {
    ($($name:ident: $first:expr, $second:expr, $rdma:ident;)*) => {$(
        #[test]
        fn $name() {
            both_ways($first, $second, Rdma::$rdma);
        }
    )*};
}

matrix! {
    // These two prove the software EFA and the checks, with no Cambric involved.
    control_2_6_with_itself: Libfabric2, Libfabric2, On;
    control_2_6_with_1_17: Libfabric2, Libfabric1, Read;
}
