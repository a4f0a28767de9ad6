use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use cambric::capture::decode;
use cambric::{Access, Config, Error, Match, Node, Transport};

use crate::{LONG, TRANSPORTS, run};

fn scratch(name: &str) -> PathBuf {
    let name = format!("{name}-{}.pcap", std::process::id());
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, []).unwrap();
    path
}

fn printed(capture: &[u8]) -> (String, Result<(), String>) {
    let mut out = Vec::new();
    let result = decode(capture, &mut out).map_err(|error| {
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        error.to_string()
    });
    (String::from_utf8(out).unwrap(), result)
}

/// A short and a long message and a write, between two endpoints that share a file.
fn conversation(name: &str, transport: Transport) -> Vec<u8> {
    let (path, mut config) = (scratch(name), Config::loopback(transport));
    config.pcap = Some(path.clone());
    let (a, b) = (Node::open(&config).unwrap(), Node::open(&config).unwrap());
    let (peer, (_, region)) =
        (a.peer(&b.address()).unwrap(), b.share(vec![0; 9], Access::WRITE).unwrap());
    std::thread::scope(|scope| {
        scope
            .spawn(|| assert_eq!(run(b.receive(Match::tag(8))).unwrap().bytes, vec![3; 1_100_000]));
        a.send_blocking(peer, 7, &[1; 300], LONG).unwrap();
        a.send_blocking(peer, 8, &vec![3; 1_100_000], LONG).unwrap();
    });
    a.write_blocking(peer, (&region, 4), b"abc", LONG).unwrap();
    let secrets = [a.address(), b.address()].map(|address| address.secret().unwrap().to_bytes());
    drop((a, b));
    let capture = fs::read(&path).unwrap();
    for secret in [&secrets[0][..], &secrets[1], b"secret="] {
        assert!(capture.windows(secret.len()).all(|bytes| bytes != secret), "a secret shows");
    }
    fs::remove_file(path).unwrap();
    capture
}

#[test]
fn both_ends_show_every_packet_on_every_transport() {
    for transport in TRANSPORTS {
        let (text, result) = printed(&conversation("both", transport));
        assert_eq!(result, Ok(()));
        for way in [" > ", " < "] {
            let lines = || text.lines().filter(|line| line.contains(way));
            for packet in [
                "Hello { kind: Offer, address: cambric1/",
                "protocol: Eager, len: 300, tag: 0x7 } + 300 bytes",
                "protocol: Rendezvous, len: 1100000, ",
                "Cts {",
                "protocol: Eager, at: 0x4+3 } + 3 bytes",
            ] {
                assert!(lines().any(|line| line.contains(packet)), "{way}{packet}:\n{text}");
            }
            let data = lines().filter(|line| line.contains(" Data {"));
            let lens = data.map(|line| line.rsplit(' ').nth(1).unwrap().parse::<usize>().unwrap());
            assert_eq!(lens.sum::<usize>(), 1_100_000, "{text}");
        }
    }
}

#[test]
fn version_1_is_fixed() {
    let words = [0xa1b2_3c4d, 0x4_0002, 0, 0, 268, 147].into_iter();
    let note = [1, 0, 16, 16, 0x201, 0xab, u32::MAX, u32::from_le_bytes(*b"hi\x1b\xff")];
    let packet = [2, 500_000_000, 28, 1028, 0x101, 0xab, 3, 0x000c_0441, 9, 7, 0];
    let capture: Vec<u8> = words.chain(note).chain(packet).flat_map(u32::to_le_bytes).collect();
    let text = "  0.000000 000000ab   - hi?\u{fffd}\n  \
                1.500000 000000ab < 3 Message { id: 9, protocol: Eager, len: 1000, tag: 0x7 } + 1000 bytes\n";
    assert_eq!(printed(&capture), (text.into(), Ok(())));
    let (before, error) = printed(&capture[..capture.len() - 1]);
    assert_eq!((before.lines().count(), error), (1, Err("record 2 is cut short".into())));
    assert_eq!(printed(&[0; 40]).1, Err("it is not a capture that Cambric wrote".into()));
}

/// That release wrote it over UDP, with a handshake that today's refuses.
#[test]
fn a_capture_of_the_first_release_is_decoded_in_full() {
    let (text, result) = printed(include_bytes!("first-release.pcap"));
    assert_eq!(result, Ok(()));
    let records = text.lines().map(|line| line.split_once(" 66cd3c1e ").unwrap().1);
    let expected = [
        "  - opened cambric1/ip=127.0.0.1:36227/id=66cd3c1e",
        "  0 dialling cambric1/ip=127.0.0.1:50125/id=40b528dd",
        "> 0 Hello { kind: Offer, address: cambric1/ip=127.0.0.1:36227/id=66cd3c1e }",
        "< 0 Hello { kind: Offer, address: cambric1/ip=127.0.0.1:50125/id=40b528dd }",
        "> 0 Hello { kind: Agreed, address: cambric1/ip=127.0.0.1:36227/id=66cd3c1e }",
        "< 0 Credit { messages: 256, chunks: 4096, scarce: false }",
        "> 0 Credit { messages: 256, chunks: 4096, scarce: false }",
        "> 0 Message { id: 4294967288, protocol: Eager, len: 2, tag: 0x7 } + 2 bytes",
        "> 0 Message { id: 4294967289, protocol: Rendezvous, len: 70000, send_id: 2147483648, tag: 0x8 }",
        "< 0 Cts { send_id: 2147483648, recv_id: 2147483641, window: 70000, for_read: false }",
        "> 0 Data { recv_id: 2147483641, len: 70000, offset: 0 } + 70000 bytes",
        "> 0 Write { send_id: 2147483649, protocol: Eager, at: 0x4+3 } + 3 bytes",
        "< 0 Answer { name: 2147483649 }",
        "> 0 Read { recv_id: 2147483650, at: 0x4+3 }",
        "< 0 Answer { name: 2147483650 } + 3 bytes",
        "> 0 Write { send_id: 2147483651, protocol: Eager, at: 0x0+3 } + 3 bytes",
        "< 0 Refused { id: 2147483651, refusal: Key }",
        "> 0 Disconnect(Closing)",
        "  0 closed",
    ];
    assert_eq!(Vec::from_iter(records), expected, "{text}");
}

#[test]
fn damage_anywhere_gives_lines_or_an_error() {
    let (capture, mut random) =
        (conversation("damage", Transport::Shm), fastrand::Rng::with_seed(1));
    let mut outcomes = [0; 2];
    for _ in 0..3000 {
        let mut damaged = capture.clone();
        for _ in 0..random.usize(1..12) {
            damaged[random.usize(..capture.len())] = random.u8(..);
        }
        outcomes[usize::from(printed(&damaged).1.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}

#[test]
fn a_file_that_is_no_capture_is_refused_and_left_alone() {
    let (path, mut config) = (scratch("other"), Config::new(Transport::Shm));
    config.pcap = Some(path.clone());
    for contents in ["short", "a letter that is longer than a capture's header"] {
        fs::write(&path, contents).unwrap();
        let refusal = Error::Invalid("pcap names a file that is not a capture");
        assert_eq!(Node::open(&config).err(), Some(refusal));
        assert_eq!(fs::read_to_string(&path).unwrap(), contents);
    }
    config.pcap = Some(path.join("below"));
    assert!(Node::open(&config).unwrap_err().to_string().contains("cannot be written"));
    fs::remove_file(path).unwrap();
}
