//! The engine between two guests, on a wire that loses and reorders packets.

use cambric::{
    Atomic, AtomicOp, Buffer, Config, Level, Match, OperationKind, Options, RemoteRegion, Transport,
};
use cambric_tests::{Rig, assert_pattern, linux, pattern};

use crate::partner::Partner;

const PORT: u16 = 7100;
const MESSAGES: u64 = 200;
const ADDITIONS: u64 = 50;
const PIECE: usize = 50_000;

fn len_of(message: u64) -> usize {
    let class = if message % 100 == 49 { 3 } else { message as usize % 3 };
    [0, 1000, 9000, 140_000][class] + message as usize
}

/// Polls until the other guest has come this far too.
fn finish(rig: &Rig, mut partner: Partner) {
    let waiter = std::thread::spawn(move || partner.trade("finished"));
    while !waiter.is_finished() {
        rig.settle();
    }
}

/// Each guest knows the other only by IP address and port, and both dial at once.
#[test]
fn every_kind_of_operation_arrives_once_in_both_directions() {
    let mut partner = Partner::meet(7002);
    let (ours, theirs) = if partner.is_first { (1, 2) } else { (2, 1) };
    let mut config = Config::default();
    config.set("bind", &format!("192.0.2.{ours}:{PORT}")).unwrap();
    config.set("key", "a bare address needs one").unwrap();
    let rig = Rig::new(linux(config));
    let [node] = rig.nodes();

    // A counter, a piece to be written and a piece to be read.
    let (region, description) =
        node.expose([vec![0; 8 + PIECE], pattern(ours, PIECE)].into_iter().flatten().collect());
    let remote: RemoteRegion = partner.trade(description).parse().unwrap();
    let address = format!("192.0.2.{theirs}:{PORT}").parse().unwrap();
    let (endpoint, peer) = (node.endpoint, node.domain().insert(node.addresses, &address).unwrap());
    let plain = Options::new();
    for number in 0..MESSAGES {
        let options = plain.context(number);
        node.receive_with(Match::untagged().from(peer), vec![0; 150_000].into(), options);
        let bytes = pattern(ours << 32 | number, len_of(number));
        node.try_send(peer, None, bytes.into(), options.level(Level::Delivery)).unwrap();
    }
    let mut domain = node.domain();
    domain.write(endpoint, peer, (&remote, 8), pattern(ours, PIECE), plain.data(ours)).unwrap();
    domain.read(endpoint, peer, (&remote, 8 + PIECE as u64), vec![0; PIECE], plain).unwrap();
    for before in 0..ADDITIONS {
        let (add, options) = (Atomic::fetch(AtomicOp::Sum, &[1u64]), plain.context(before));
        domain.atomic(endpoint, peer, (&remote, 0), add, Buffer::empty(), options).unwrap();
    }
    drop(domain);

    for done in node.successes((2 * MESSAGES + ADDITIONS + 3) as usize) {
        let number = done.context;
        match done.kind {
            OperationKind::Receive => {
                assert_pattern(done.bytes(), theirs << 32 | number, len_of(number))
            }
            OperationKind::Read => assert_pattern(done.bytes(), theirs, PIECE),
            OperationKind::Fetch => assert_eq!(done.data, Some(number)),
            OperationKind::Immediate => assert_eq!((done.data, done.len), (Some(theirs), PIECE)),
            _ => {}
        }
    }
    assert_eq!(node.domain().reach(endpoint, peer).unwrap().unwrap().name, "verbs");
    finish(&rig, partner);
    let contents = node.contents(region);
    assert_eq!(contents[..8], ADDITIONS.to_ne_bytes());
    assert_pattern(&contents[8..][..PIECE], theirs, PIECE);
    assert!(node.stats().retransmits > 0, "the wire lost nothing");
}

/// Were each of its 80 or so gaps to cost a second, the rig would give up.
#[test]
fn a_read_of_megabytes_ends() {
    const LONG: usize = 2 << 20;
    let mut partner = Partner::meet(7003);
    let rig = Rig::new(linux(Config::new(Transport::Verbs)));
    let [node] = rig.nodes();
    let (_, description) = node.expose(pattern(3, LONG));
    let remote: RemoteRegion = partner.trade(description).parse().unwrap();
    let address = partner.trade(node.address).parse().unwrap();
    let peer = node.domain().insert(node.addresses, &address).unwrap();
    if partner.is_first {
        let (endpoint, room) = (node.endpoint, vec![0; LONG]);
        node.domain().read(endpoint, peer, (&remote, 0), room, Options::new()).unwrap();
        assert_pattern(node.success().bytes(), 3, LONG);
    }
    finish(&rig, partner);
}
