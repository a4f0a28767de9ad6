//! The bytes of every packet that we send. A change here needs a new version of the hello.

use std::string::String;
use std::vec::Vec;

use cambric_hal::{Address, Incarnation, Path, View};

use super::*;

const STAMP: Stamp = Stamp::token(0xaabb_ccdd);
const TARGET: Iov = Iov { address: 0x11, len: 0x22, key: 0x33 };
const IOV: &str = "1100000000000000 2200000000000000 3300000000000000";

fn bytes(hex: &str) -> Vec<u8> {
    let digits: String = hex.replace("IOV", IOV).split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

/// Checks a header against its sample, and that no part of it passes for a whole.
#[track_caller]
fn check(emit: impl FnOnce(&mut Header), hex: &str, is_same: impl FnOnce(Body<'_>) -> bool) {
    let (mut header, sample) = (Header::new(), bytes(hex));
    emit(&mut header);
    assert_eq!(header.as_bytes(), sample, "{hex}");
    let packet = Packet::parse(sample[..].into()).unwrap();
    assert_eq!((packet.stamp, packet.payload.len()), (STAMP, 0));
    assert!(is_same(packet.body), "{hex}");
    assert!((0..sample.len()).all(|len| Packet::parse(sample[..len].into()).is_none()), "{hex}");
}

#[test]
fn messages_are_fixed() {
    use {Protocol::*, Receipt::*};
    let samples = [
        (Eager, Never, "41040cc0 01000000"),
        (Eager, OnDelivery, "86040cc0 01000000 02000000 00000000"),
        (Eager, OnArrival, "86040cd0 01000000 02000000 00000000"),
        (Medium, Never, "43040cc0 01000000 0900000000000000 0000000000000000"),
        (
            Medium,
            OnDelivery,
            "88040cc0 01000000 0200000000000000 0900000000000000 0000000000000000",
        ),
        (Rendezvous, Never, "45040cc0 01000000 0900000000000000 02000000 20000000"),
        (Rendezvous, OnDelivery, "8a040cc0 01000000 0900000000000000 02000000 20000000"),
        (Resumed, Never, "45040ce0 01000000 0900000000000000 02000000 20000000"),
        (Read, Never, "81040cc0 01000000 0900000000000000 02000000 01000000"),
    ];
    for (protocol, receipt, start) in samples {
        let is_unanswered = matches!((protocol, receipt), (Eager | Medium, Never));
        let sent = Envelope {
            id: 1,
            send_id: if is_unanswered { 0 } else { 2 },
            label: Label::new(Some(7), None),
            len: if protocol == Eager { 0 } else { 9 },
            eager_len: if protocol == Medium { 9 } else { 0 },
            protocol,
            receipt,
        };
        let source = if protocol == Read { "IOV" } else { "" };
        check(
            |header| sent.emit(STAMP, 0, TARGET, header),
            &std::format!("{start} 0700000000000000 ddccbbaa {source}"),
            |body| matches!(body, Body::Message { envelope, .. } if envelope == sent),
        );
    }
}

#[test]
fn an_eager_header_agrees_with_its_envelope() {
    let (stamp, payload) = (Stamp::token(5), [9; 16]);
    for (tag, data) in [(None, None), (Some(1), None), (None, Some(2)), (Some(1), Some(2))] {
        let (label, mut header): (_, Header) = (Label::new(tag, data), Header::new());
        Envelope::eager(7, label, 0).emit(stamp, 0, Iov::default(), &mut header);
        assert_eq!(Envelope::emit_eager(label, stamp, 7).as_bytes(), header.as_bytes());
        let packet = [header.as_bytes(), &payload].concat();
        let parse = |len, stamp, id| {
            let parsed = Envelope::parse_expected(packet[..len].into(), stamp, id);
            parsed.map(|(label, rest)| (label, rest.len()))
        };
        for len in 0..=packet.len() {
            let carried = len.checked_sub(header.as_bytes().len());
            assert_eq!(parse(len, stamp, 7), carried.map(|carried| (label, carried)));
        }
        for (stamp, id) in [(stamp, 8), (Stamp::token(6), 7), (Stamp::incarnation(5), 7)] {
            assert_eq!(parse(packet.len(), stamp, id), None);
        }
    }
}

#[test]
fn compact_headers_are_fixed() {
    for (sent, hex) in [
        (Label::new(Some(7), None), "21000000 0700000000000000"),
        (Label::new(None, Some(8)), "22000000 0000000000000000 0800000000000000"),
    ] {
        let ((header, len), sample) = (sent.emit_compact(), bytes(hex));
        assert_eq!(header[..len], sample);
        assert_eq!(Label::parse_compact(sample[..].into()).unwrap().0, sent);
        assert!((0..len).all(|len| Label::parse_compact(sample[..len].into()).is_none()), "{hex}");
    }
}

#[test]
fn accesses_are_fixed() {
    let eager = WriteRequest { send_id: 2, data: Some(8), receipt: true, ..Default::default() };
    let long = WriteRequest { len: 9, data: None, protocol: Protocol::Rendezvous, ..eager };
    for (sent, hex) in [
        (eager, "8b0402c0 01000000 02000000 00000000 IOV 0800000000000000 ddccbbaa"),
        (long, "8c0400c0 01000000 0900000000000000 02000000 20000000 IOV ddccbbaa"),
    ] {
        let is_same =
            |body: Body<'_>| matches!(body, Body::Write { request, .. } if request == sent);
        check(|header| sent.emit(STAMP, &[TARGET], header), hex, is_same);
    }
    for (window, hex) in [
        (None, "480400c0 01000000 0900000000000000 03000000 09000000 IOV ddccbbaa"),
        (Some(4), "490400c0 01000000 0900000000000000 03000000 04000000 IOV ddccbbaa"),
    ] {
        let sent = ReadRequest { recv_id: 3, len: 9, window };
        let is_same =
            |body: Body<'_>| matches!(body, Body::Read { request, .. } if request == sent);
        check(|header| sent.emit(STAMP, &[TARGET], header), hex, is_same);
    }
    for (kind, fetches, compares) in [("8d", false, false), ("4b", true, false), ("4c", true, true)]
    {
        let sent =
            AtomicRequest { id: 1, answer_id: Some(3), datatype: 7, op: 2, fetches, compares };
        check(
            |header| sent.emit(STAMP, TARGET, header),
            &std::format!("{kind}0420c0 01000000 01000000 07000000 02000000 03000000 IOV ddccbbaa"),
            |body| matches!(body, Body::Atomic { request, .. } if request == sent),
        );
    }
}

#[test]
fn control_packets_are_fixed() {
    use Control::*;
    let (send_id, recv_id, message_id, len, chunks) = (2, 3, 1, 9, 5);
    let samples = [
        (
            Cts { send_id, recv_id, window: 9, for_read: true },
            "030480c0 ddccbbaa 02000000 03000000 0900000000000000",
        ),
        (
            Data { recv_id, len, offset: 4 },
            "040400c0 03000000 0900000000000000 0400000000000000 ddccbbaa 00000000",
        ),
        (
            ReadResponse { recv_id, send_id, len },
            "050400c0 ddccbbaa 03000000 02000000 0900000000000000",
        ),
        (EndOfRead { send_id, recv_id }, "070400c0 02000000 03000000 ddccbbaa"),
        (AtomicResponse { recv_id, len }, "080400c0 ddccbbaa 00000000 03000000 0900000000000000"),
        (Receipt { send_id, message_id }, "0a0400c0 02000000 01000000 ddccbbaa"),
        (ReadDeclined { send_id, recv_id }, "0b0400c0 02000000 03000000 ddccbbaa"),
        (
            Credit { messages: 4, chunks, scarce: true },
            "300400c0 ddccbbaa 04000000 05000000 01000000",
        ),
        (CreditWanted { chunks }, "310400c0 ddccbbaa 05000000"),
        (Tombstone { message_id, chunks }, "320400c0 ddccbbaa 01000000 05000000"),
        (Refused { id: 2, refusal: Refusal::Retry }, "330400c0 ddccbbaa 02000000 06000000"),
        (Disconnect(super::Disconnect::Closing), "340400c0 ddccbbaa 03000000"),
        (
            Connect { step: super::Connect::Accept, nonce: 9 },
            "350400c0 ddccbbaa 02000000 0900000000000000",
        ),
    ];
    for (sent, hex) in samples {
        check(
            |header| _ = header.put(sent.emit(STAMP).as_bytes()),
            hex,
            |body| matches!(body, Body::Control(control) if control == sent),
        );
    }
}

#[test]
fn the_handshake_is_fixed_and_names_another_version() {
    let address = Address::new(Path::Node(1)).with_incarnation(Incarnation::new(6));
    let parameters =
        Parameters { max_packet: 0x200, eager_bytes: 0x400, accesses: 2, takes_lists: false };
    let hello = Hello {
        kind: HelloKind::Offer,
        is_sole: false,
        is_final: false,
        token: 4,
        echo: 5,
        parameters,
        address,
    };
    let features = Features::RECEIPTS | Features::CONNID | Features::HELLO;
    let sent = Handshake {
        features,
        connid: 6,
        host_id: 0,
        device_version: 0xefa1,
        landing: None,
        hello: Some(Ok(hello)),
    };
    let mut sample = bytes(
        "09040280 04000000 0a00000000000040 0600000000000000 a1ef000000000000
         02020100 04000000 05000000 00020000 00040000 02000000",
    );
    sample.extend(address.as_bytes());
    let mut header = Header::new();
    sent.emit(&mut header);
    assert_eq!(header.as_bytes(), sample);

    let mut with_versions = |oldest, newest| {
        (sample[32], sample[33]) = (oldest, newest);
        Handshake::parse(View::from(&sample[..])).unwrap()
    };
    assert_eq!((with_versions(2, 2), with_versions(1, 9)), (sent, sent));
    assert!(with_versions(1, 1).hello.unwrap().is_err());
    assert!(with_versions(3, 9).hello.unwrap().is_err());
}

#[test]
fn a_zero_copy_queue_sets_feature_bit_7_and_counts_only_with_it() {
    let mut sample = bytes("09040480 04000000 8000000000000000 0600000000000000 0100000007000000");
    let parsed = Handshake::parse(View::from(&sample[..])).unwrap();
    assert_eq!(parsed.landing.map(|queue| queue.0.get()), Some(7 << 32 | 1));
    let mut header = Header::new();
    Handshake { features: Features::empty(), ..parsed }.emit(&mut header);
    assert_eq!(header.as_bytes(), sample);
    sample[8] = 0;
    assert_eq!(Handshake::parse(View::from(&sample[..])).unwrap().landing, None);
}
