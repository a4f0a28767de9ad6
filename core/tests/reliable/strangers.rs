//! The wire format, and datagrams that no correct peer sends.

use cambric_hal::{Incident, PeerFault};
use cambric_hal_sim::{Conditions, Fate, Record};
use siphasher::sip::SipHasher24;

use crate::rig::{CHECKED, MS, Rig};

/// A node that the tests send as. Nothing runs there.
const OUTSIDER: u64 = 9;

/// A connected pair, and the datagrams that it took.
fn recorded() -> (Rig, Vec<Record>) {
    let mut rig = Rig::new(1, Conditions { reports_errors: false, ..Conditions::CLEAN });
    rig.network.keep_trace(256);
    (0..2).for_each(|node| rig.start(node, CHECKED, |config| config.key = *b"0123456789abcdef"));
    rig.connect(0, 1);
    let sent = sent(&rig);
    (rig, sent)
}

fn sent(rig: &Rig) -> Vec<Record> {
    rig.network.trace().into_iter().filter(|record| record.fate == Fate::Sent).collect()
}

/// Mends the checksum of a greeting.
fn reseal(greeting: &mut [u8]) {
    let (body, sum) = greeting.split_last_chunk_mut().unwrap();
    *sum = (SipHasher24::new().hash(body) as u32).to_le_bytes();
}

/// What node 1 answers to a datagram from the outsider.
fn answer(rig: &mut Rig, datagram: &[u8]) -> Option<Record> {
    let asked = rig.network.now();
    rig.network.inject(OUTSIDER, 1, datagram);
    rig.pass(MS);
    let mut answers = sent(rig).into_iter().filter(|sent| sent.to == OUTSIDER && sent.at >= asked);
    let answer = answers.next().inspect(|answer| assert!(answer.len <= datagram.len()));
    assert_eq!(answers.next(), None);
    answer
}

#[test]
fn version_2_datagrams_are_fixed() {
    let hex = |record: &Record| record.head().iter().map(|byte| format!("{byte:02x}")).collect();
    let lines: Vec<String> = recorded().1.iter().map(hex).collect();
    assert_eq!(lines.join("\n"), include_str!("version-2.hex").trim_end());
}

#[test]
fn a_dialler_with_another_key_is_told_so_and_gets_no_slot() {
    let (mut rig, _) = recorded();
    rig.start(2, CHECKED, |_| ());
    rig.nodes[2].dial(1);
    rig.pass(MS);
    assert_eq!(rig.talk(2, 0).down, Some(PeerFault::WrongKey.into()));
    let log = &rig.nodes[1].log;
    assert_eq!((log.talks.len(), log.count_of(Incident::Stranger)), (1, 1));
}

#[test]
fn a_replayed_handshake_gets_no_slot() {
    let (mut rig, sent) = recorded();
    for hello in [sent[0], sent[2]] {
        assert_eq!(answer(&mut rig, hello.head()).unwrap().head()[0], 0xc2, "a challenge");
    }
    assert_eq!(rig.nodes[1].log.talks.len(), 1);
}

#[test]
fn ends_without_a_common_version_refuse_each_other_by_name() {
    let (mut rig, _) = recorded();
    rig.network.cut(0, 1);
    let slot = rig.nodes[0].dial(1);
    rig.pass(MS / 2);
    let mut hello = sent(&rig).pop().unwrap().head().to_vec();
    hello[2..4].copy_from_slice(&[3, 4]);
    reseal(&mut hello);
    let refusal = answer(&mut rig, &hello).unwrap();
    rig.network.inject(1, 0, refusal.head());
    rig.pass(MS);
    assert_eq!(rig.talk(0, slot).down, Some(PeerFault::WrongVersion.into()));
}

#[test]
fn noise_gets_no_state_and_no_larger_reply() {
    let (mut rig, _) = recorded();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut noise = vec![0; random.usize(5..80)];
        random.fill(&mut noise);
        (noise[0], noise[2]) = (random.u8(0xc0..0xc8), random.u8(..3));
        reseal(&mut noise);
        answer(&mut rig, &noise);
    }
    let log = &rig.nodes[1].log;
    assert_eq!((log.talks.len(), log.incidents.len()), (1, 3000));
    rig.nodes[0].queue(0, [100_000]);
    rig.settle(0, 0);
}

/// The next datagram of the session from node 0, with no bytes in it yet.
fn next_datagram(sent: &[Record]) -> Vec<u8> {
    let data = sent.iter().rfind(|record| record.from == 0).unwrap().head();
    let mut next = data[..44].to_vec();
    add(&mut next, 4, 1);
    add(&mut next, 16, data.len() as u32 - 44);
    next
}

fn add(datagram: &mut [u8], at: usize, count: u32) {
    let field = datagram[at..].first_chunk_mut().unwrap();
    *field = u32::from_le_bytes(*field).wrapping_add(count).to_le_bytes();
}

#[test]
fn forged_ids_offsets_and_acknowledgements_are_counted_and_dropped() {
    let (session, offset, ack, echo) = (8, 16, 24, 28);
    for field in [session, session + 4, offset, ack, echo] {
        for error in [1 << 23, 1 << 30, 1 << 31, u32::MAX - (1 << 30)] {
            let (mut rig, sent) = recorded();
            let mut forged = next_datagram(&sent);
            add(&mut forged, field, error);
            forged.extend([0xff; 8]);
            rig.network.inject(0, 1, &forged);
            rig.pass(MS);
            assert_eq!(rig.nodes[1].log.incidents, [Incident::Dropped], "{field} + {error}");
            rig.nodes[0].queue(0, [3000]);
            rig.settle(0, 0);
            assert_eq!(rig.talk(1, 0).received, 2);
        }
    }
}

#[test]
fn a_forged_packet_length_ends_only_its_session() {
    for prefix in [[0xff, 0xff, 0xff, 0], [1, 0, 0, 200]] {
        let (mut rig, sent) = recorded();
        rig.network.inject(0, 1, &[&next_datagram(&sent), &prefix[..], &[0; 100]].concat());
        rig.pass(MS);
        assert_eq!(rig.talk(1, 0).down, Some(PeerFault::Misbehaved.into()));
        rig.connect(0, 1);
    }
}

#[test]
fn an_acceptor_follows_a_dialler_that_a_nat_has_moved() {
    let (mut rig, sent) = recorded();
    let mut moved = next_datagram(&sent);
    moved[1] = 1;
    assert_eq!(answer(&mut rig, &moved).unwrap().head()[0], 0xc6, "an acknowledgement");
}
