//! The peer's EC2 instance, which `with-soft-efa` makes up.

use cambric::{Error, Options};
use cambric_tests::{Rig, linux};

#[test]
fn a_peers_host_id_is_known_from_its_handshake_and_outlasts_it() {
    let rig = Rig::new(linux(crate::efa(true)));
    let [a, b] = rig.nodes();
    let peer = a.peer(&b);
    assert_eq!(a.domain().host_id(peer), None);
    a.deliver(&b, 8);
    b.kill();
    let outcome = a.outcome(a.try_send(peer, Some(1), vec![0; 1 << 20].into(), Options::new()));
    assert!(matches!(outcome, Err(Error::Peer(_))), "{outcome:?}");
    rig.settle();
    assert_eq!(a.domain().host_id(peer), Some(0x0123_4567_89ab_cdef));
}
