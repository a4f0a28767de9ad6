use core::time::Duration;

use cambric_hal::{Address, Incarnation, Instant, Path, PeerFault, Secret};

use super::record::ProofKey;
use super::*;

const SECRET: Secret = Secret::new(*b"a secret");
const KEY: [u8; 16] = *b"the key of a job";
const NO_KEY: [u8; 16] = [0; 16];
const COOKIE: u64 = 0xc00c1e;
const CLOSED: Listener = Listener {
    incarnation: Incarnation::new(7).unwrap(),
    secret: Some(SECRET),
    job_key: NO_KEY,
    admit_anyone: false,
};

fn full() -> Address {
    Address::full(Path::Node(1), CLOSED.incarnation, SECRET)
}

fn answer(listener: &Listener, hello: &Record) -> Record {
    match listener.hear(hello, |cookie| cookie == COOKIE) {
        Answer::Refuse(fault) => Record::refusal(hello.nonce(), hello.label(), fault),
        Answer::Challenge(caller) => caller.challenge(COOKIE),
        Answer::Admit(caller) => caller.welcome(caller.parameters().map(|byte| byte + 1)),
    }
}

/// Runs a dial to its end. `meddle` gets the number and bytes of each record on its way.
fn dial(
    listener: &Listener,
    mut dialler: Dialler,
    mut meddle: impl FnMut(usize, &mut [u8]),
) -> Option<Progress> {
    let mut carry = |number, record: Record| {
        let mut bytes = heapless::Vec::<u8, { Record::LEN }>::from_slice(record.bytes()).unwrap();
        meddle(number, &mut bytes);
        Record::parse(&bytes)
    };
    let mut progress = Progress::Challenged;
    for round in 0..2 {
        if progress == Progress::Challenged {
            let hello = carry(2 * round, dialler.hello(3, [1; 24]))?;
            progress = dialler.hear(&carry(2 * round + 1, answer(listener, &hello))?);
        }
    }
    Some(progress)
}

#[test]
fn only_the_invited_are_admitted() {
    use PeerFault::{Restarted, Uninvited, WrongKey};
    let open = Listener { admit_anyone: true, ..CLOSED };
    let keyed = Listener { job_key: KEY, ..CLOSED };
    let bare = full().with_incarnation(None);
    let guessed = Address::full(Path::Node(1), CLOSED.incarnation, Secret::new([0; 8]));
    let stale = Address::full(Path::Node(1), Incarnation::from_seed(1), SECRET);
    let cases = [
        (CLOSED, full(), NO_KEY, None),
        (CLOSED, bare, NO_KEY, Some(Uninvited)),
        (CLOSED, bare, KEY, Some(Uninvited)),
        (CLOSED, full().public(), NO_KEY, Some(Uninvited)),
        (CLOSED, guessed, NO_KEY, Some(WrongKey)),
        (Listener { secret: None, ..CLOSED }, guessed, NO_KEY, Some(WrongKey)),
        (CLOSED, stale, NO_KEY, Some(Restarted)),
        (open, bare, NO_KEY, None),
        (open, stale, NO_KEY, Some(Restarted)),
        (keyed, bare, KEY, None),
        (keyed, full(), KEY, None),
        (keyed, full(), NO_KEY, Some(WrongKey)),
        (Listener { admit_anyone: true, ..keyed }, bare, NO_KEY, Some(WrongKey)),
    ];
    for (case, (listener, address, key, fault)) in cases.into_iter().enumerate() {
        let wanted = fault.map_or(Progress::Welcomed([2; 24]), Progress::Refused);
        let outcome = dial(&listener, Dialler::new(&address, &key, 5), |_, _| ());
        assert_eq!(outcome, Some(wanted), "case {case}");
    }
}

#[test]
fn no_damaged_bit_ends_in_a_welcome() {
    for (record, bit) in
        (0..4).flat_map(|record| (0..8 * Record::LEN).map(move |bit| (record, bit)))
    {
        let outcome = dial(&CLOSED, Dialler::new(&full(), &NO_KEY, 5), |number, bytes| {
            if number == record {
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
        });
        assert!(!matches!(outcome, Some(Progress::Welcomed(_))), "bit {bit} of record {record}");
    }
}

#[test]
fn a_dialler_trusts_no_impostor_no_replay_and_no_echo() {
    let mut dialler = Dialler::new(&full(), &NO_KEY, 5);
    let open = Listener { admit_anyone: true, ..CLOSED };
    let forged = answer(&open, &Dialler::new(&full().public(), &NO_KEY, 5).hello(0, [0; 24]));
    let replayed = answer(&CLOSED, &Dialler::new(&full(), &NO_KEY, 4).hello(0, [0; 24]));
    for record in [forged, replayed, dialler.hello(0, [0; 24])] {
        assert_eq!(dialler.hear(&record), Progress::Unproven);
    }
    assert!(!dialler.is_challenged());
    let challenge = answer(&CLOSED, &dialler.hello(0, [0; 24]));
    assert_eq!(dialler.hear(&challenge), Progress::Challenged);
    assert_eq!(dialler.hear(&challenge), Progress::Waiting);
}

#[test]
fn a_later_dialler_that_offers_a_cipher_is_answered_without_one() {
    let (mut dialler, key) =
        (Dialler::new(&full(), &NO_KEY, 5), ProofKey::new(&NO_KEY, Some(SECRET)));
    let mut hello = dialler.hello(0, [0; 24]);
    hello.ciphers = 1;
    let mut challenge = answer(&CLOSED, &key.sign(hello));
    assert_eq!(dialler.hear(&challenge), Progress::Challenged);
    challenge.ciphers = 1;
    assert_eq!(dialler.hear(&key.sign(challenge)), Progress::Refused(PeerFault::WrongVersion));
}

#[test]
fn version_1_is_refused_by_name_in_bytes_that_it_reads() {
    let hello = *b"\xc1\0\x01\x01bootsession!";
    let refusal = answer(&CLOSED, &Record::parse(&hello[..]).unwrap());
    assert_eq!(refusal.bytes(), [b"\xc4\x04\x02\x02", &hello[4..16]].concat());
}

#[test]
fn the_ways_take_turns_until_none_is_worth_waiting_for() {
    let paths = "cambric1/node=0/shm=1-1/node=2/node=3".parse().unwrap();
    let mut ways = Ways::new(&paths, &|path| matches!(path, Path::Node(_))).unwrap();
    let (start, later) = (Instant::ZERO, Instant::ZERO + Duration::from_secs(5));
    assert_eq!([(); 4].map(|()| ways.advance()), [0, 2, 3, 0]);

    assert_eq!(ways.fail(2, PeerFault::Restarted), Ok(()));
    assert_eq!((ways.advance(), ways.path(2), ways.check(later)), (3, None, Ok(())));
    assert_eq!({ ways }.fail(3, PeerFault::Full), Err(PeerFault::Full));

    assert_eq!(ways.fail(0, PeerFault::Unreachable), Ok(()));
    assert_eq!([start, later].map(|now| ways.check(now)), [Ok(()), Err(PeerFault::Unreachable)]);
    assert_eq!(ways.fail(3, PeerFault::Restarted), Err(PeerFault::Unreachable));
}
