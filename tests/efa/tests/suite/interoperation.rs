//! Cambric against unmodified libfabric, in each direction.

use cambric_tests_efa::order::Order;
use cambric_tests_efa::peer::Software::*;
use cambric_tests_efa::peer::{Peer, Rdma, Software};
use cambric_tests_efa::{atomics, scenarios};

/// Runs every scenario each way, on cards with these `SOFT_EFA_` settings.
fn both_ways(first: Software, second: Software, rdma: Rdma, card: &[(&str, u32)]) {
    let [mut a, mut b] = Peer::pair_with(first, second, rdma, |_, command| {
        command.envs(card.iter().map(|(name, to)| (format!("SOFT_EFA_{name}"), to.to_string())));
    });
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
    ($($name:ident: $first:expr, $second:expr, $rdma:ident $(, $setting:ident = $to:expr)*;)*) => {$(
        #[test]
        fn $name() {
            both_ways($first, $second, Rdma::$rdma, &[$((stringify!($setting), $to)),*]);
        }
    )*};
}

matrix! {
    // This proves the software EFA and the checks, with no Cambric involved.
    control_2_6_with_1_17: Libfabric2, Libfabric1, Read;

    v2_6_without_rdma: CambricRings, Libfabric2, Off;
    v2_6_with_rdma_read: Libfabric2, CambricVerbs, Read;
    v2_6_with_rdma: CambricRings, Libfabric2, On;
    v2_6_alone_with_unsolicited_immediates: Libfabric2, CambricVerbs, On, UNSOLICITED = 1, NOT_READY = 30;
    v1_17_without_rdma: Libfabric1, CambricVerbs, Off;
    v1_17_with_rdma: CambricRings, Libfabric1, On;
    cambric_with_itself: CambricRings, CambricVerbs, On, NOT_READY = 30, MAX_RDMA = 1 << 20;
}

/// Ends that disagree use packets, so the cards' counts must show that they agreed.
#[test]
fn v2_6_and_cambric_both_with_unsolicited_immediates() {
    for cambric in [CambricRings, CambricVerbs] {
        let [mut a, mut b] = Peer::pair_with(cambric, Libfabric2, Rdma::On, |_, command| {
            command.env("SOFT_EFA_UNSOLICITED", "1").arg("--unsolicited");
        });
        scenarios::writes_and_reads(&mut a, &mut b);
        scenarios::writes_and_reads(&mut b, &mut a);
        for peer in [&mut a, &mut b] {
            assert_ne!(peer.run(Order::new("unsolicited", 0))[0], 0, "{:?}", peer.software);
        }
    }
}
