//! What one peer does to another, with every byte checked.

use crate::order::{DELIVERED, Order, Reply, TAGGED, WITH_DATA, digest, pattern};
use crate::peer::Peer;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Both sides of each change of protocol: inline, one packet, medium, long, and long by read.
const SIZES: [u64; 16] = [
    0,
    1,
    8,
    33,
    4000,
    8800,
    8892,
    8893,
    8928,
    20_000,
    64 * KIB,
    64 * KIB + 1,
    600_000,
    MIB,
    2 * MIB + 3,
    6 * MIB,
];

fn message(len: u64, seed: u64, flags: u64) -> Order<'static> {
    let only_with = |flag, value| if flags & flag != 0 { value } else { 0 };
    // EFA's own immediates have 32 bits, so that is all that libfabric promises.
    let (tag, data) =
        (only_with(TAGGED, 0xa5 << 56 | seed), only_with(WITH_DATA, 0xd1d2_0000 + seed));
    Order { seed, tag, data, flags, ..Order::new("send", len) }
}

fn receive_for(send: Order<'_>) -> Order<'static> {
    Order { tag: send.tag, flags: send.flags & TAGGED, ..Order::new("receive", send.len + 16) }
}

fn arrival(send: Order<'_>) -> Reply {
    [send.len, digest(&pattern(send.seed, send.len)), send.tag, send.data]
}

/// Sends every size with every option, to receives that are already posted.
pub fn expected_messages(from: &mut Peer, to: &mut Peer) {
    for flags in [0, TAGGED, TAGGED | WITH_DATA | DELIVERED, WITH_DATA, DELIVERED] {
        for (seed, len) in (1..).zip(SIZES) {
            let send = message(len, seed, flags);
            let receive = to.post(receive_for(send));
            to.run(Order::new("address", 0));
            let send = from.post(send);
            assert_eq!(to.finish(receive), arrival(send), "{send:?}");
            from.finish(send);
        }
    }
}

/// Sends every size before any receive is posted, and takes them last first.
pub fn unexpected_messages(from: &mut Peer, to: &mut Peer) {
    for flags in [TAGGED, TAGGED | DELIVERED] {
        let sends = (1..).zip(SIZES).map(|(seed, len)| from.post(message(len, seed, flags)));
        let sends: Vec<_> = sends.collect();
        for &send in sends.iter().rev() {
            assert_eq!(to.run(receive_for(send)), arrival(send), "{send:?}");
        }
        sends.into_iter().for_each(|send| _ = from.finish(send));
    }
}

/// Floods the peer with untagged messages of mixed sizes, which must match in the order sent.
pub fn ordered_flood(from: &mut Peer, to: &mut Peer) {
    let len = |seed| [seed % 200, 9000 + seed, 70_000][[0, 0, 0, 0, 0, 1, 0, 2][seed as usize % 8]];
    let sends: Vec<_> = (0..600).map(|seed| from.post(message(len(seed), seed, 0))).collect();
    let receives: Vec<_> = sends.iter().map(|_| to.post(Order::new("receive", 70_000))).collect();
    for (send, receive) in sends.into_iter().zip(receives) {
        assert_eq!(to.finish(receive), arrival(send), "{send:?}");
        from.finish(send);
    }
}

/// Sends to a peer that has never been told the sender's address.
pub fn messages_from_a_stranger(from: &mut Peer, to: &mut Peer) {
    for (seed, len) in (1..).zip([8, 20_000, 2 * MIB]) {
        let send = from.post(message(len, seed, TAGGED));
        assert_eq!(to.run(receive_for(send)), arrival(send), "{send:?}");
        from.finish(send);
    }
}

/// A peer's region, and what it should hold.
pub struct Target {
    /// An order whose `address` and `key` name the region's first byte.
    pub start: Order<'static>,
    /// The right contents.
    pub model: Vec<u8>,
}

impl Target {
    /// Has `owner` expose `len` bytes.
    pub fn new(owner: &mut Peer, len: u64) -> Self {
        let [address, key, ..] = owner.run(Order { seed: 77, ..Order::new("expose", len) });
        Self { start: Order { address, key, ..Order::default() }, model: pattern(77, len) }
    }

    /// An order about `len` bytes from `offset` on.
    pub fn order(&self, verb: &'static str, offset: u64, len: u64) -> Order<'static> {
        Order { verb, len, address: self.start.address + offset, ..self.start }
    }

    /// What reading or peeking at a range should reply.
    pub fn contents(&self, offset: u64, len: u64) -> Reply {
        [len, digest(&self.model[offset as usize..][..len as usize]), 0, 0]
    }
}

/// Writes and reads every size, at odd offsets.
pub fn writes_and_reads(from: &mut Peer, to: &mut Peer) {
    let mut target = Target::new(to, 6 * MIB + 256);
    let mut offset = 0;
    for flags in [0, DELIVERED, WITH_DATA] {
        for len in SIZES.into_iter().filter(|&len| len > 0) {
            offset += 3;
            let Order { seed, data, .. } = message(len, offset, flags);
            let write = Order { seed, data, flags, ..target.order("write", offset, len) };
            from.run(write);
            target.model[offset as usize..][..len as usize].copy_from_slice(&pattern(seed, len));
            // A byte on either side shows a write that strays.
            let (peek, right) =
                (target.order("peek", offset - 1, len + 2), target.contents(offset - 1, len + 2));
            match flags {
                WITH_DATA => {
                    assert_eq!(to.finish(Order::default()), [len, 0, 0, data], "{write:?}")
                }
                DELIVERED => {}
                _ => to.await_reply(peek, right),
            }
            assert_eq!(to.run(peek), right, "{write:?}");
            let read = target.order("read", offset + 1, len);
            assert_eq!(from.run(read), target.contents(offset + 1, len), "{read:?}");
        }
    }
}
