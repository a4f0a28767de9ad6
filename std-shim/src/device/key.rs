//! The secret that a job's processes share.

use std::fmt;

use cambric_core::link::ReliableConfig;

/// Keeps out processes that do not have it. It does not encrypt, and it never prints.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct JobKey([u8; 16]);

impl JobKey {
    /// The key for a secret of any length, as in `CAMBRIC_KEY`. The secret should be random.
    /// White space around it is ignored, and an empty one is no key.
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(ReliableConfig::key_for(secret.as_ref()))
    }

    /// The key as a device's own settings take it.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobKey(..)")
    }
}
