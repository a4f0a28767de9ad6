//! Two guests, on a wire that loses and reorders packets. Both run each test, in the same order.

use std::time::Duration;

use cambric_hal::{Access, Device, Direction, Registration};

use super::node::{ACCEPTED, DIALLED, Node, config, noise, until};
use crate::partner::Partner;

fn trade_keys(partner: &mut Partner, ours: Registration) -> Registration {
    let [remote_key, remote_address] =
        [ours.remote_key, ours.remote_address].map(|word| partner.trade(word).parse().unwrap());
    Registration { local_key: 0, remote_key, remote_address }
}

#[test]
fn packets_reads_and_writes_all_arrive_once_in_both_directions() {
    const PACKETS: usize = 600;
    const PIECES: usize = 16;
    const PIECE: usize = 20_000;
    let mut partner = Partner::meet(7001);
    let (ours, theirs) = if partner.is_first { (1, 2) } else { (2, 1) };
    let packet =
        |side: u64, number: usize| noise(side << 32 | number as u64, 1 + number * 37 % 4000);

    let mut settings = config();
    settings.connections.ack_timeout = Some(Duration::from_millis(300));
    let mut node = Node::new(&settings);
    let source = node.register(noise(ours, PIECES * PIECE), Access::READ);
    let [written, read] = [(); 2].map(|()| node.register(vec![0; PIECES * PIECE], Access::WRITE));
    let [their_source, their_target] =
        [source.keys, written.keys].map(|keys| trade_keys(&mut partner, keys));
    let address = partner.trade(node.device.address()).parse().unwrap();
    let peer = if partner.is_first { DIALLED } else { ACCEPTED };
    if partner.is_first {
        node.device.open(peer, &address).unwrap();
        node.device.send(peer, b"hello", b""[..].into(), false).unwrap();
    } else {
        until(|| !node.poll().heard.packets.is_empty());
        node.heard.packets.remove(0);
    }

    for piece in 0..PIECES {
        let write = Direction::Write { immediate: Some(piece as u32) };
        node.start(peer, source.transfer(write, their_target, piece * PIECE, PIECE), 0).unwrap();
        node.start(peer, read.transfer(Direction::Read, their_source, piece * PIECE, PIECE), 0)
            .unwrap();
    }
    until(|| node.poll().device.route(peer).max_packet >= 4000);
    for number in 0..PACKETS {
        until(|| {
            node.poll().device.send(peer, &[], packet(ours, number)[..].into(), false).is_ok()
        });
    }
    until(|| {
        assert_eq!(node.poll().heard.down, []);
        let heard = (node.heard.packets.len(), node.heard.immediates.len());
        heard >= (PACKETS, PIECES) && node.device.is_settled(peer)
    });
    partner.trade("finished");

    let heard = &node.poll().heard;
    assert!(heard.packets.iter().cloned().eq((0..PACKETS).map(|number| packet(theirs, number))));
    assert_eq!(heard.done, [(0, Ok(())); 2 * PIECES]);
    assert!(heard.immediates.iter().copied().eq((0..PIECES).map(|n| (peer, n as u32, PIECE))));
    assert!(
        [written, read].iter().all(|region| region.contents() == noise(theirs, PIECES * PIECE))
    );
    assert!(heard.retransmits > 0, "the wire lost nothing");
}
