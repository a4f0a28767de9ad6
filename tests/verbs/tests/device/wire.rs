//! Two guests, on a wire that loses and reorders packets. Both run each test, in the same order.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use cambric_hal::{Access, Device, Direction, Registration};

use crate::node::{ACCEPTED, DIALLED, Node, config, noise, until};

/// A TCP connection to the other guest, for what tests must agree on.
pub(crate) struct Partner {
    pub(crate) is_first: bool,
    stream: BufReader<TcpStream>,
}

impl Partner {
    /// Each test has its own `port`.
    pub(crate) fn meet(port: u16) -> Self {
        let guest = std::env::var("CAMBRIC_GUEST").expect("this runs under guest/run-two");
        let (is_first, place, mut stream) = (guest == "1", ("192.0.2.1", port), None);
        let listener = is_first.then(|| TcpListener::bind(place).unwrap());
        listener.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        until(|| {
            std::thread::sleep(Duration::from_millis(50));
            stream = match &listener {
                Some(listener) => listener.accept().ok().map(|(stream, _)| stream),
                None => TcpStream::connect(place).ok(),
            };
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { is_first, stream: BufReader::new(stream) }
    }

    /// Trades a line with the other guest.
    pub(crate) fn trade(&mut self, ours: impl std::fmt::Display) -> String {
        self.stream.get_mut().write_all(format!("{ours}\n").as_bytes()).unwrap();
        (&mut self.stream).lines().next().expect("the other guest failed").unwrap()
    }

    fn trade_keys(&mut self, ours: Registration) -> Registration {
        let [remote_key, remote_address] =
            [ours.remote_key, ours.remote_address].map(|word| self.trade(word).parse().unwrap());
        Registration { local_key: 0, remote_key, remote_address }
    }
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
        [source.keys, written.keys].map(|keys| partner.trade_keys(keys));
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
