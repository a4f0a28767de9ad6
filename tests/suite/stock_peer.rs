//! Runt reads, which libfabric sends only from a GPU's memory, from a peer that is a script.
//!
//! The front of such a message comes in packets, and its receiver reads the rest.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use cambric_core::{Access, Error, Match};
use cambric_hal::{Device, Memory, PeerSlot, Rdma, Registration, View};
use cambric_hal_sim::{Naming, Profile, Reliable};
use cambric_tests::{Link, Simulated, assert_pattern, pattern};

use crate::on;

const LEN: usize = 300_000;
const PIECE: usize = 4000;
const PIECES: usize = 3;
const TAG: u64 = 9;

/// The header of a tagged runt whose piece starts at `offset`.
fn runt(sender: &Reliable, source: Registration, offset: usize) -> Vec<u8> {
    const TAGGED_RUNT_READ: u8 = 146;
    const ADDRESS_MESSAGE_TAGGED: u8 = 0xd;
    let (short, long) = (u32::to_le_bytes, |field: usize| (field as u64).to_le_bytes());
    let (message_id, send_id, sources) = (short(0), short(77), short(1));
    [
        &[TAGGED_RUNT_READ, 4, ADDRESS_MESSAGE_TAGGED, 0][..],
        &message_id,
        &long(LEN),
        &send_id,
        &sources,
        &long(offset),
        &long(PIECES * PIECE),
        &TAG.to_le_bytes(),
        &short(32),
        &sender.address().to_efa_bytes().unwrap(),
        &source.remote_address.to_le_bytes(),
        &long(LEN),
        &source.remote_key.to_le_bytes(),
    ]
    .concat()
}

/// The receive, of `room` bytes, is posted when `posted_after` pieces have arrived.
fn exchange(order: [usize; PIECES], posted_after: usize, room: usize) {
    let mut profile = Profile::EFA;
    profile.naming = Naming::Efa;
    // What comes in packets is not in the memory that is read, so reading too much shows.
    let (message, mut readable) = (pattern(TAG, LEN), pattern(TAG, LEN));
    readable[..PIECES * PIECE].fill(0);
    on(Simulated::clean(Link::Reliable(profile)), |rig, network| {
        let ([receiver], mut sender) = (rig.nodes(), network.reliable(50, profile));
        sender.open(PeerSlot(0), &receiver.address).unwrap();
        let handshake = [0x0409, 4, 0x6b, 0].map(u32::to_le_bytes);
        let memory = Memory::new(NonNull::from(&readable[..]).cast(), LEN, false, Access::READ);
        // SAFETY: the bytes outlive the device, and do not change.
        let source = unsafe { sender.register(memory) }.unwrap();
        for step in 0..=PIECES {
            if step == posted_after {
                receiver.receive(Match::tag(TAG), room);
            }
            if let Some(offset) = order.get(step).map(|piece| piece * PIECE) {
                assert!(receiver.try_next().is_none(), "it ended with a piece missing");
                let (header, piece) = (runt(&sender, source, offset), &message[offset..][..PIECE]);
                sender.send(PeerSlot(0), &header, piece.into(), false).unwrap();
                rig.settle();
                if step == 0 {
                    sender.send(PeerSlot(0), handshake.as_flattened(), View::EMPTY, false).unwrap();
                }
            }
        }
        let got = receiver.next();
        let is_truncated = matches!(got.result, Err(Error::Truncated { .. }));
        assert!(if room < LEN { is_truncated } else { got.result.is_ok() }, "{got:?}");
        assert_pattern(&got.buffer, TAG, room);
        receiver.await_empty_pools();
    });
}

#[test]
fn runts_arrive_in_any_order_expected_or_not_whole_or_truncated() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
        for posted_after in 0..=PIECES {
            for room in [LEN, LEN / 2, PIECE + 1] {
                exchange(order, posted_after, room);
            }
        }
    }
}
