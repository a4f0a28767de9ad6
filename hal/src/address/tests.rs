use std::format;
use std::string::ToString;
use std::vec::Vec;

use super::*;

const SECRET: Secret = Secret::new([1, 2, 3, 4, 5, 6, 7, 8]);

/// A full address, with the secret's own shared-memory name for `NAME`.
fn full(paths: &str) -> Address {
    let paths = paths.replace("NAME", &format!("{:x}", SECRET.shm_name()));
    format!("cambric2/{paths}/id=0a0b0c0d/secret=0102030405060708").parse().unwrap()
}

fn shortened(address: Address) -> Address {
    Address::from_bytes(&address.to_short_bytes()).unwrap()
}

#[test]
fn the_three_largest_paths_fit_and_a_fourth_does_not() {
    let paths = [
        Path::Ip("[2001:db8::1]:7000".parse().unwrap()),
        Path::Shm { host: 1, name: 2 },
        Path::Verbs { gid: [3; 16], lid: 4, qpn: 5 },
    ];
    let address = Address::new(paths[0]).with_path(paths[1]).unwrap();
    let address = address.with_path(paths[2]).unwrap();
    assert_eq!(address.paths().collect::<Vec<_>>(), paths);
    assert_eq!(Address::from_bytes(address.as_bytes()), Ok(address));
    assert!(matches!(address.with_path(Path::Node(1)), Err(Error::Limit(_))));
}

#[test]
fn version_1_bytes_are_fixed() {
    let address = Address::new(Path::Ip("192.0.2.1:7000".parse().unwrap()));
    let address = address.with_incarnation(Incarnation::new(0x0a0b_0c0d));
    assert_eq!(address.as_bytes()[..13], [1, 13, 12, 11, 10, 1, 192, 0, 2, 1, 0x58, 0x1b, 0]);
}

#[test]
fn damaged_bytes_are_refused() {
    let good = *Address::new(Path::Node(7)).as_bytes();
    assert!(Address::from_bytes(&good[..63]).is_err());
    for (at, byte) in [(0, 2), (0, 3), (0, 0x82), (5, 0), (5, 0x46), (5, 99), (14, 99), (63, 1)] {
        let mut bad = good;
        bad[at] = byte;
        assert!(Address::from_bytes(&bad).is_err(), "byte {at} = {byte}");
    }
    let mut mapped = *Address::new(Path::Ip("[::1:0]:1".parse().unwrap())).as_bytes();
    mapped[16..18].fill(0xff);
    assert!(Address::from_bytes(&mapped).is_err(), "an IPv4 address in IPv6's form");
}

#[test]
fn efa_bytes_round_trip() {
    let address = Address::new(Path::Efa { gid: [9; 16], qpn: 20 });
    let address = address.with_incarnation(Incarnation::from_seed(1));
    assert_eq!(Address::from_efa_bytes(&address.to_efa_bytes().unwrap()), address);
    assert_eq!(Address::new(Path::Node(1)).to_efa_bytes(), None);
}

#[test]
fn version_1_text_round_trips_however_it_was_pasted() {
    for text in [
        "cambric1/ip=192.0.2.1:7000/shm=1f-abc/id=0000002a",
        "cambric1/ip=[2001:db8::1]:1/verbs=fe80::1-3-17",
        "cambric1/efa=fe80::2-20/id=7fffffff",
        "cambric1/node=9",
    ] {
        for pasted in [text.to_string(), text.to_uppercase(), format!(" \"{text}\"\r\n")] {
            assert_eq!(pasted.parse::<Address>().unwrap().to_string(), text);
        }
    }
    let named: Address = "shm:a".parse().unwrap();
    assert_eq!(named.to_string(), "cambric1/shm=0-af63dc4c8601ec8c");
}

#[test]
fn a_wrong_address_is_refused_by_its_part() {
    for (text, named) in [
        ("", "HOST:PORT"),
        ("é", "HOST:PORT"),
        ("cambric3/node=1", "version"),
        ("cambric1/id=0000002a", "no path"),
        ("cambric1/node=1/id=2a", "id="),
        ("cambric2/node=1/id=0000002a/secret=0102", "secret="),
        ("cambric2/node=1/secret=0102030405060708", "id="),
        ("cambric1/ip=1.2.3.4", "ip="),
        ("cambric1/shm=1", "shm="),
        ("cambric1/pigeon=1", "unknown kind"),
    ] {
        let error = text.parse::<Address>().unwrap_err().to_string();
        assert!(error.contains(named), "{text}: {error}");
    }
}

#[test]
fn the_first_releases_bytes_open_for_the_other_kinds_of_path() {
    let efa = [&[1, 0xff, 0xff, 0xff, 0x7f, 5, 0xfe, 0x80][..], &[0; 13], &[2, 20]].concat();
    for (start, text) in [
        (&[1, 42, 0, 0, 0, 1, 192, 0, 2, 1, 0x58, 0x1b][..], "ip=192.0.2.1:7000/id=0000002a"),
        (&efa, "efa=fe80::2-20/id=7fffffff"),
        (&[1, 0, 0, 0, 0, 6, 9], "node=9"),
    ] {
        let mut bytes = [0; 64];
        bytes[..start.len()].copy_from_slice(start);
        assert_eq!(Address::from_bytes(&bytes).unwrap().to_string(), format!("cambric1/{text}"));
    }
}

#[test]
fn a_version_1_address_that_fills_its_64_bytes_is_read_whole() {
    let bytes = [
        &[1, 42, 0, 0, 0][..],
        &[2, 0x20, 1, 0xd, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0x58, 0x1b],
        &[4, 0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 3, 0, 17, 0, 0, 0],
        &[3, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0, 0, 0, 0, 0xa0],
    ]
    .concat();
    let text = "cambric1/ip=[2001:db8::1]:7000/verbs=fe80::1-3-17\
        /shm=807060504030201-a000000000000009/id=0000002a";
    assert_eq!(Address::from_bytes(&bytes).unwrap().to_string(), text);
    assert_eq!(text.parse::<Address>().unwrap().as_bytes()[..], bytes);
}

#[test]
fn version_2_is_fixed() {
    let address = full("ip=192.0.2.1:7000/ip=10.0.0.1:7000/efa=fe80::2-20/shm=abcdef-NAME");
    let bytes = [
        &[0x82, 13, 12, 11, 10, 1, 2, 3, 4, 5, 6, 7, 8][..],
        &[0x01, 192, 0, 2, 1, 0x58, 0x1b],
        &[0x41, 10, 0, 0, 1],
        &[0x15, 0, 0, 0, 0, 0, 0, 0, 2, 20, 0],
        &[0xc3, 0xef, 0xcd, 0xab],
        &[0; 8],
    ];
    assert_eq!(address.to_short_bytes()[..], bytes.concat());
    assert_eq!(
        address.to_string(),
        "cambric2/ip=192.0.2.1:7000/ip=10.0.0.1:7000/efa=fe80::2-20/shm=abcdef-ae14e85c\
        /id=0a0b0c0d/secret=0102030405060708"
    );
}

#[test]
fn the_addresses_of_ordinary_hosts_fit_48_bytes() {
    for paths in [
        "ip=192.0.2.1:1/ip=[2001:db8::1]:1/ip=10.0.0.1:1/shm=abcdef-NAME",
        "ip=[2001:db8::1]:1/shm=abcdef-af63dc4c8601ec8c",
        "ip=[2001:db8::1]:1/efa=fe80::1:2:3:4-20/shm=abcdef-NAME",
        "ip=[2001:db8::1]:1/verbs=::ffff:10.0.0.1-0-16777215/shm=abcdef-NAME",
        "ip=192.0.2.1:1/verbs=2001:db8::2-7-16777215/shm=abcdef-NAME",
        "ip=[fe80::1%2]:1/verbs=fe80::1:2:3:4-7-17/shm=abcdef-NAME",
    ] {
        let address = full(paths);
        assert_eq!(shortened(address), address);
        assert_eq!(address.to_string().parse(), Ok(address));
    }
}

#[test]
fn a_crowded_address_gives_up_its_spare_paths_first() {
    let crowded = full("ip=192.0.2.1:1/ip=[2001:db8::1]:1/ip=10.0.0.1:1/verbs=2001:db8::2-7-17");
    let near = crowded.with_path(Path::Shm { host: 1, name: SECRET.shm_name() }).unwrap();
    assert_eq!(near, full("ip=192.0.2.1:1/ip=[2001:db8::1]:1/verbs=2001:db8::2-7-17/shm=1-NAME"));
    assert_eq!(shortened(near), full("ip=192.0.2.1:1/verbs=2001:db8::2-7-17/shm=1-NAME"));
    let longest = full("ip=[2001:db8::1]:1/verbs=2001:db8::2-0-17/shm=1-af63dc4c8601ec8c");
    assert_eq!(shortened(longest), full("ip=[2001:db8::1]:1"));
}

#[test]
fn only_the_full_address_shows_the_secret() {
    let address = full("ip=192.0.2.1:1/shm=1-NAME");
    let (bare, other) = (None, Incarnation::new(1));
    for shown in [address.public(), address.with_incarnation(bare), address.with_incarnation(other)]
    {
        assert_eq!(shown.secret(), None);
        assert!(shown.paths().eq(address.paths()));
    }
    assert_eq!(format!("{address:?}"), address.public().to_string());
    assert_eq!(address.public().incarnation(), address.incarnation());
    assert_eq!(full("efa=fe80::2-20").public().incarnation(), None);
    assert_eq!(address.with_incarnation(address.incarnation()), address);
    assert_eq!(address.by(Path::Node(1)), full("node=1"));
}

#[test]
fn only_a_link_local_address_keeps_its_scope() {
    for (text, kept) in [
        ("[fe80::1%2]:7000", "cambric2/ip=[fe80::1%2]:7000"),
        ("[2001:db8::1%2]:7000", "cambric1/ip=[2001:db8::1]:7000"),
    ] {
        assert_eq!(text.parse::<Address>().unwrap().to_string(), kept);
    }
}

#[test]
fn bytes_that_are_read_have_one_form_and_can_lose_any_part() {
    let good = full("ip=[fe80::1%2]:1/ip=10.0.0.1:1/verbs=::ffff:1.2.3.4-0-9/shm=1-NAME/node=1");
    for (at, byte) in (0..Address::LEN).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
        let mut bytes = *good.as_bytes();
        bytes[at] = byte;
        if let Ok(address) = Address::from_bytes(&bytes) {
            assert_eq!(address.to_string().parse::<Address>().unwrap().as_bytes(), &bytes);
            assert_eq!(shortened(address.with_incarnation(None)).identity(), address.identity());
        }
    }
}
