//! What an address says of the process behind it.

use core::fmt;
use core::num::NonZeroU32;

use crate::Keyed;

/// Tells one start of an endpoint from the next at the same place. It is protocol v4's connid,
/// and on EFA the Q_Key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Incarnation(NonZeroU32);

impl Incarnation {
    /// The incarnation with this number. Zero stands for none.
    pub const fn new(number: u32) -> Option<Self> {
        match NonZeroU32::new(number) {
            Some(number) => Some(Self(number)),
            None => None,
        }
    }

    /// An incarnation made from a seed that differs on every start. Its top bit is clear, as a
    /// Q_Key's must be.
    pub const fn from_seed(seed: u64) -> Self {
        let mixed = (seed ^ (seed >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
        match Self::new(mixed as u32) {
            Some(incarnation) => incarnation,
            None => Self(NonZeroU32::MIN),
        }
    }

    /// Its number.
    pub const fn get(self) -> u32 {
        self.0.get()
    }
}

/// What a dialler must know to be admitted. An endpoint draws one, and its full address carries it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Secret([u8; Self::LEN]);

impl Secret {
    /// Its size in bytes.
    pub const LEN: usize = 8;

    /// The secret with these bytes, which must be random.
    pub const fn new(bytes: [u8; Self::LEN]) -> Self {
        Self(bytes)
    }

    /// Its bytes.
    pub const fn to_bytes(self) -> [u8; Self::LEN] {
        self.0
    }

    /// The shared-memory name that takes no room in an address with this secret. Names are public,
    /// so it is too short to single the secret out.
    pub fn shm_name(self) -> u64 {
        Keyed::new(u128::from_le_bytes(*b"cambric shm name")).hash(&self.0) >> 32
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The part of an address that is not a path. Only one with an incarnation has a secret.
#[derive(Clone, Copy, Default)]
pub(super) struct Process {
    pub(super) incarnation: Option<Incarnation>,
    pub(super) secret: Option<Secret>,
}
