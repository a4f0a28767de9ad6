//! The exchange that opens a connection. It agrees a version, and proves to each end that the
//! other has the job's key. Nothing here knows of sockets.
//!
//! | From | Record | Bytes | Contents |
//! |---|---|---|---|
//! | caller | hello | 88 | `Cam>`, oldest and newest version, insists, 0, nonce (16), address (64) |
//! | answerer | challenge | 24 | `Cam<`, the version chosen or 0, zeros (3), nonce (16) |
//! | caller | proof | 16 | keyed hash of all before it |
//! | answerer | verdict | 20 | the answer, zeros (3), keyed hash of all before it |
//!
//! The first two keep their size and first six bytes in every version. The answerer's records
//! together are smaller than the hello, and a stranger learns no keyed hash from them.

use std::ops::Range;

use cambric_hal::{Address, PeerFault};
use siphasher::sip128::SipHasher24;

const VERSION: u8 = 1;
const CALL: [u8; 4] = *b"Cam>";
const ANSWER: [u8; 4] = *b"Cam<";

const HELLO: Range<usize> = 0..88;
const CHALLENGE: Range<usize> = 88..112;
const PROOF: Range<usize> = 112..128;
const VERDICT: Range<usize> = 128..148;
const OLDEST: usize = 4;
const NEWEST: usize = 5;
const INSISTS: usize = 6;
const NONCE: Range<usize> = 8..24;
const ADDRESS: Range<usize> = 24..88;
const CHOSEN: usize = CHALLENGE.start + 4;
const SEAL: Range<usize> = 132..148;

/// The answerer's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Welcome = 1,
    /// The answerer is dialling the caller too, and its own call wins.
    Crossed = 2,
    Full = 3,
    WrongKey = 4,
}

/// What the answerer does next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Answering<'a> {
    Wait,
    Say(&'a [u8]),
    /// Say this, which may be nothing, and hang up.
    Refuse(&'a [u8]),
    /// The caller has the key: give it a [`verdict`](Greeting::verdict). One that `insists` has
    /// been told [`Answer::Crossed`] before.
    Admit {
        caller: Address,
        insists: bool,
    },
}

/// What the caller does next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Calling<'a> {
    Wait,
    Say(&'a [u8]),
    Welcome,
    Crossed,
    Refused(PeerFault),
}

/// One end's record of the exchange so far.
#[derive(Clone, Debug)]
pub(super) struct Greeting {
    transcript: [u8; VERDICT.end],
    len: usize,
    key: [u8; 16],
}

impl Greeting {
    pub(super) fn answer(key: [u8; 16], nonce: [u8; 16]) -> Self {
        let mut transcript = [0; VERDICT.end];
        transcript[CHALLENGE][..4].copy_from_slice(&ANSWER);
        transcript[CHALLENGE][NONCE].copy_from_slice(&nonce);
        Self { transcript, len: 0, key }
    }

    /// The caller starts by saying [`hello`](Self::hello).
    pub(super) fn call(key: [u8; 16], nonce: [u8; 16], own: &Address, insists: bool) -> Self {
        let mut transcript = [0; VERDICT.end];
        transcript[..4].copy_from_slice(&CALL);
        transcript[OLDEST..=INSISTS].copy_from_slice(&[VERSION, VERSION, insists.into()]);
        transcript[NONCE].copy_from_slice(&nonce);
        transcript[ADDRESS].copy_from_slice(own.as_bytes());
        Self { transcript, len: HELLO.end, key }
    }

    pub(super) fn hello(&self) -> &[u8] {
        &self.transcript[HELLO]
    }

    /// Room for the rest of the record that the other end is saying, and no more.
    pub(super) fn room(&mut self) -> &mut [u8] {
        let ends = [HELLO.end, CHALLENGE.end, PROOF.end];
        let end = ends.into_iter().find(|&end| end > self.len).unwrap_or(VERDICT.end);
        &mut self.transcript[self.len..end]
    }

    fn hash_before(&self, field: Range<usize>) -> [u8; 16] {
        SipHasher24::new_with_key(&self.key).hash(&self.transcript[..field.start]).as_bytes()
    }

    /// Compares every byte, so that the time taken tells nothing.
    fn has_hash(&self, field: Range<usize>) -> bool {
        let pairs = self.hash_before(field.clone()).into_iter().zip(&self.transcript[field]);
        pairs.fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
    }

    fn sign(&mut self, field: Range<usize>) {
        let hash = self.hash_before(field.clone());
        self.transcript[field].copy_from_slice(&hash);
    }

    /// The answerer has read `count` bytes into the room.
    pub(super) fn hear_caller(&mut self, count: usize) -> Answering<'_> {
        self.len += count;
        if !CALL.starts_with(&self.transcript[..self.len.min(4)]) {
            Answering::Refuse(&[])
        } else if self.len == HELLO.end {
            self.len = CHALLENGE.end;
            if !(self.transcript[OLDEST]..=self.transcript[NEWEST]).contains(&VERSION) {
                return Answering::Refuse(&self.transcript[CHALLENGE]);
            }
            self.transcript[CHOSEN] = VERSION;
            Answering::Say(&self.transcript[CHALLENGE])
        } else if self.len < PROOF.end {
            Answering::Wait
        } else if !self.has_hash(PROOF) {
            Answering::Refuse(self.verdict(Answer::WrongKey))
        } else {
            let insists = self.transcript[INSISTS] != 0;
            let caller = Address::from_bytes(&self.transcript[ADDRESS]);
            caller.map_or(Answering::Refuse(&[]), |caller| Answering::Admit { caller, insists })
        }
    }

    pub(super) fn verdict(&mut self, answer: Answer) -> &[u8] {
        self.transcript[VERDICT.start] = answer as u8;
        if answer != Answer::WrongKey {
            self.sign(SEAL);
        }
        &self.transcript[VERDICT]
    }

    /// The caller has read `count` bytes into the room.
    pub(super) fn hear_answerer(&mut self, count: usize) -> Calling<'_> {
        self.len += count;
        let heard = &self.transcript[CHALLENGE.start..self.len.min(CHOSEN)];
        if !ANSWER.starts_with(heard) {
            Calling::Refused(PeerFault::Unreachable)
        } else if self.len == CHALLENGE.end {
            if self.transcript[CHOSEN] != VERSION {
                return Calling::Refused(PeerFault::WrongVersion);
            }
            self.sign(PROOF);
            self.len = PROOF.end;
            Calling::Say(&self.transcript[PROOF])
        } else if self.len < VERDICT.end {
            Calling::Wait
        } else {
            match self.transcript[VERDICT.start] {
                _ if !self.has_hash(SEAL) => Calling::Refused(PeerFault::WrongKey),
                answer if answer == Answer::Welcome as u8 => Calling::Welcome,
                answer if answer == Answer::Crossed as u8 => Calling::Crossed,
                answer if answer == Answer::Full as u8 => Calling::Refused(PeerFault::Full),
                _ => Calling::Refused(PeerFault::Misbehaved),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const KEY: [u8; 16] = [7; 16];

    fn caller(key: [u8; 16]) -> Greeting {
        Greeting::call(key, [1; 16], &"192.0.2.1:7000".parse().unwrap(), false)
    }

    /// Runs the exchange a byte at a time, with a bit of byte `damaged` flipped on its way.
    /// Returns whether the caller was admitted, what it concluded, and every byte that was said.
    fn exchange(mut caller: Greeting, damaged: usize) -> (bool, String, Vec<u8>) {
        let mut answerer = Greeting::answer(KEY, [2; 16]);
        let mut wire: VecDeque<_> = caller.hello().iter().map(|&byte| (true, byte)).collect();
        let (mut admitted, mut conclusion, mut said) = (false, String::new(), Vec::new());
        while let Some((is_callers, byte)) = wire.pop_front() {
            let hearer = if is_callers { &mut answerer } else { &mut caller };
            hearer.room()[0] = byte ^ u8::from(said.len() == damaged);
            said.push(byte);
            let reply = match is_callers {
                true => match hearer.hear_caller(1) {
                    Answering::Wait => &[][..],
                    Answering::Say(bytes) => bytes,
                    Answering::Refuse(bytes) => {
                        wire.clear();
                        bytes
                    }
                    Answering::Admit { .. } => {
                        admitted = true;
                        hearer.verdict(Answer::Welcome)
                    }
                },
                false => match hearer.hear_answerer(1) {
                    Calling::Wait => &[][..],
                    Calling::Say(bytes) => bytes,
                    end => {
                        conclusion = format!("{end:?}");
                        break;
                    }
                },
            };
            wire.extend(reply.iter().map(|&byte| (!is_callers, byte)));
        }
        (admitted, conclusion, said)
    }

    #[test]
    fn version_1_bytes_are_fixed() {
        let (admitted, conclusion, said) = exchange(caller(KEY), usize::MAX);
        assert_eq!((admitted, &*conclusion), (true, "Welcome"));
        assert_eq!(said[..9], *b"Cam>\x01\x01\0\0\x01");
        assert_eq!(said[CHALLENGE][..9], *b"Cam<\x01\0\0\0\x02");
        let hashes = [PROOF, SEAL].map(|at| u128::from_be_bytes(said[at].try_into().unwrap()));
        assert_eq!(
            hashes,
            [0x391f080b0608588675d90a8d3e5a938e, 0xd96e9ad6c79ddbdc6cea5b22d18ff67f]
        );
        assert!(CHALLENGE.len() + VERDICT.len() <= HELLO.len());
    }

    #[test]
    fn a_wrong_key_is_refused_by_name_and_learns_no_hash() {
        let (admitted, conclusion, said) = exchange(caller([8; 16]), usize::MAX);
        assert_eq!((admitted, &*conclusion), (false, "Refused(WrongKey)"));
        assert_eq!(said[SEAL], [0; 16]);
    }

    #[test]
    fn versions_are_agreed_or_refused_by_name() {
        for (oldest, outcome) in [(1, "Welcome"), (2, "Refused(WrongVersion)")] {
            let mut newer = caller(KEY);
            newer.transcript[OLDEST..=NEWEST].copy_from_slice(&[oldest, 3]);
            assert_eq!(exchange(newer, usize::MAX).1, outcome);
        }
    }

    #[test]
    fn no_damaged_byte_ends_in_a_welcome() {
        for damaged in 0..VERDICT.end {
            let (admitted, conclusion, _) = exchange(caller(KEY), damaged);
            assert_ne!(conclusion, "Welcome", "byte {damaged}");
            assert_eq!(admitted, damaged >= VERDICT.start, "byte {damaged}");
        }
    }
}
