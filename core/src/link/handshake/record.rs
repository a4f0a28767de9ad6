//! What the two ends say, and how it is signed. `docs/protocol.md` has the layout.

use core::mem::offset_of;

use cambric_hal::{Keyed, PeerFault, Secret};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The one version that this build speaks.
pub const VERSION: u8 = 2;

/// What a transport has to tell the other end. The handshake signs it, and does not read it.
pub type Parameters = [u8; 24];

pub(super) mod kind {
    pub(crate) const HELLO: u8 = 0xc1;
    pub(crate) const CHALLENGE: u8 = 0xc2;
    pub(crate) const WELCOME: u8 = 0xc3;
    pub(crate) const REFUSAL: u8 = 0xc4;
}

/// A refusal's reason is one more than its index here.
const REASONS: [PeerFault; 7] = [
    PeerFault::Reset,
    PeerFault::Full,
    PeerFault::WrongKey,
    PeerFault::WrongVersion,
    PeerFault::Uninvited,
    PeerFault::Restarted,
    PeerFault::Misbehaved,
];

/// A hello, a challenge, a welcome or a refusal.
///
/// Every version keeps the fields up to the nonce, which are the whole of a refusal, so that any
/// two can refuse each other by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    pub(super) kind: u8,
    reason: u8,
    oldest_version: u8,
    newest_version: u8,
    label: U32,
    nonce: U64,
    pub(super) cookie: U64,
    /// In a hello, the one that is dialled, or zero for any.
    pub(super) incarnation: U32,
    /// In a hello, 1 if the proofs use the listener's secret.
    pub(super) uses_secret: u8,
    /// A bit for each cipher that a hello offers, or for the one that an answer picks. There is
    /// none yet. The field is signed, so an offer cannot be struck out on its way.
    pub(super) ciphers: u8,
    reserved: [u8; 2],
    pub(super) parameters: Parameters,
    proof: U64,
}

impl Record {
    /// The size of any record but a refusal.
    pub const LEN: usize = size_of::<Self>();
    /// The size of a refusal.
    pub(crate) const REFUSAL_LEN: usize = offset_of!(Self, cookie);

    pub(super) fn new(kind: u8, nonce: u64, label: u32) -> Self {
        Self {
            kind,
            oldest_version: VERSION,
            newest_version: VERSION,
            label: label.into(),
            nonce: nonce.into(),
            ..Self::new_zeroed()
        }
    }

    /// Turns a dialler away. It is not signed, so a stranger has nothing to test guesses against.
    pub fn refusal(nonce: u64, label: u32, fault: PeerFault) -> Self {
        let reason = REASONS.iter().position(|&known| known == fault).map_or(0, |at| at + 1);
        Self { reason: reason as u8, ..Self::new(kind::REFUSAL, nonce, label) }
    }

    /// Reads the record at the front of `bytes`. One that is cut short has no valid proof.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut record = Self::new_zeroed();
        let len = bytes.len().min(Self::LEN);
        record.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
        let is_known = (kind::HELLO..=kind::REFUSAL).contains(&record.kind);
        (is_known && len >= Self::REFUSAL_LEN).then_some(record)
    }

    /// The bytes to send.
    pub fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..if self.kind == kind::REFUSAL { Self::REFUSAL_LEN } else { Self::LEN }]
    }

    /// Whether it is for a [`Listener`](super::Listener). Any other is for a dialler.
    pub fn is_hello(&self) -> bool {
        self.kind == kind::HELLO
    }

    /// The reason, if it is a refusal.
    pub fn fault(&self) -> Option<PeerFault> {
        let known = REASONS.get(usize::from(self.reason).wrapping_sub(1));
        (self.kind == kind::REFUSAL).then_some(*known.unwrap_or(&PeerFault::Rejected))
    }

    /// The dialler's random number for this dial.
    pub fn nonce(&self) -> u64 {
        self.nonce.get()
    }

    /// A number of the hello's that its answer repeats, such as which of the [`Ways`](super::Ways)
    /// it took.
    pub fn label(&self) -> u32 {
        self.label.get()
    }

    pub(super) fn speaks_our_version(&self) -> bool {
        (self.oldest_version..=self.newest_version).contains(&VERSION)
    }
}

/// The key of one handshake's proofs.
#[derive(Clone, Copy, Default)]
pub(super) struct ProofKey([u8; 16]);

impl ProofKey {
    pub(super) fn new(job_key: &[u8; 16], secret: Option<Secret>) -> Self {
        let mut key = *job_key;
        let secret = secret.map_or([0; Secret::LEN], Secret::to_bytes);
        key.iter_mut().zip(secret).for_each(|(byte, secret)| *byte ^= secret);
        Self(key)
    }

    fn proof_of(&self, record: &Record) -> u64 {
        Keyed::new(u128::from_le_bytes(self.0))
            .hash(&record.as_bytes()[..offset_of!(Record, proof)])
    }

    pub(super) fn sign(&self, record: Record) -> Record {
        Record { proof: self.proof_of(&record).into(), ..record }
    }

    /// Compares whole words, so that the time taken tells nothing.
    pub(super) fn has_signed(&self, record: &Record) -> bool {
        record.proof.get() == self.proof_of(record)
    }
}

impl core::fmt::Debug for ProofKey {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("ProofKey(..)")
    }
}
