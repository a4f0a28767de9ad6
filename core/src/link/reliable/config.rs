//! The link's settings.

use core::time::Duration;

use cambric_hal::{Error, Incarnation, Route, Secret};
use siphasher::sip128::SipHasher24;

use super::wire::SLOT_BITS;

/// How a [`Reliable`](super::Reliable) link is set up. Two ends need to agree only on the key.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ReliableConfig {
    /// Tells this start of the endpoint from others.
    pub incarnation: Incarnation,
    /// The source of the secret, connection ids and cookies. It must differ on every start, and strangers are
    /// kept out only as well as it is unguessable.
    pub seed: u128,
    /// The secret in the endpoint's full address, if it is not to be drawn from the seed. Devices
    /// that share an address share this.
    pub secret: Option<Secret>,
    /// The job's key, or zeros.
    pub key: [u8; 16],
    /// Whether to admit a dialler that has neither the full address nor a job's key.
    pub admit_anyone: bool,
    /// Slots are below this, which is at most 2²⁰.
    pub max_peers: u32,
    /// The largest packet that is copied, from 512 to 65,535 bytes. Buffers have this size.
    pub max_packet: u32,
    /// The most bytes that one peer may have unacknowledged, each way: from 1 KiB to 256 MiB.
    pub window: u32,
    /// Buffers for unacknowledged packets that peers share, beyond the one that each is sure of.
    pub send_buffers: u32,
    /// Buffers that peers share for bytes that arrive ahead of a gap.
    pub receive_buffers: u32,
    /// How long a dial may go unanswered, if that is to be shorter than the silence timeout:
    /// where another device can take over, say.
    pub dial_timeout: Option<Duration>,
}

impl ReliableConfig {
    /// Settings for a host that commits memory as it is touched.
    pub const fn new(incarnation: Incarnation, seed: u128) -> Self {
        Self {
            incarnation,
            seed,
            secret: None,
            key: [0; 16],
            admit_anyone: false,
            max_peers: 16384,
            max_packet: 8192 + Route::MAX_HEADER as u32,
            window: 4 << 20,
            send_buffers: 8192,
            receive_buffers: 8192,
            dial_timeout: None,
        }
    }

    /// Settings for a microcontroller with four peers.
    pub const fn small(incarnation: Incarnation, seed: u128) -> Self {
        Self {
            max_peers: 4,
            max_packet: Route::MIN_PACKET as u32,
            window: 4096,
            send_buffers: 8,
            receive_buffers: 6,
            ..Self::new(incarnation, seed)
        }
    }

    /// The job's [`key`](Self::key) for a secret of any length, as in `CAMBRIC_KEY`. White space
    /// around text is ignored. An empty secret is no key, since anyone could guess it.
    pub fn key_for(secret: &[u8]) -> [u8; 16] {
        match str::from_utf8(secret).map_or(secret, |text| text.trim().as_bytes()) {
            [] => [0; 16],
            secret => SipHasher24::new_with_key(b"cambric job key1").hash(secret).as_bytes(),
        }
    }

    pub(super) const MIN_WINDOW: u32 = 1024;

    pub(super) fn check(&self) -> Result<(), Error> {
        let complaint = if !(1..=1 << SLOT_BITS).contains(&self.max_peers) {
            "the link's max_peers is not from 1 to 1,048,576"
        } else if !(Route::MIN_PACKET as u32..=u16::MAX.into()).contains(&self.max_packet) {
            "the link's max_packet is not from 512 to 65,535"
        } else if !(Self::MIN_WINDOW..=256 << 20).contains(&self.window) {
            "the link's window is not from 1 KiB to 256 MiB"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(complaint))
    }
}
