//! A keyed hash, for what peers must not guess.

use core::hash::Hasher;

use siphasher::sip::SipHasher24;

/// SipHash-2-4. Every use goes through here, so that a board's flash holds one copy of it.
#[derive(Clone, Copy)]
pub struct Keyed(SipHasher24);

impl Keyed {
    /// One that has had nothing written.
    #[inline(never)]
    pub fn new(key: u128) -> Self {
        Self(SipHasher24::new_with_keys(key as u64, (key >> 64) as u64))
    }

    /// Adds to what is hashed.
    #[inline(never)]
    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    /// The hash of all that has been written, followed by `bytes`.
    #[inline(never)]
    pub fn hash(&self, bytes: &[u8]) -> u64 {
        let mut all = *self;
        all.write(bytes);
        all.0.finish()
    }

    /// A key for one `purpose`, which says nothing of this one.
    pub fn derive(&self, purpose: u8) -> u128 {
        u128::from(self.hash(&[purpose, 0])) << 64 | u128::from(self.hash(&[purpose, 1]))
    }
}
