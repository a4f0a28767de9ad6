//! What each end of the link tells the other in the handshake.

use cambric_hal::{DatagramLimits, Route};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::link::ReliableConfig;
use crate::link::handshake::Parameters;
use crate::link::reliable::wire::MIN_DATAGRAM;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct LinkParameters {
    /// The id in datagrams that go to this end.
    pub(super) connection: U64,
    /// Tells one start of this end from the next. Strangers get to see it, so it is not the
    /// incarnation, which on EFA is the Q_Key.
    pub(super) start: U32,
    /// Unacknowledged stream bytes.
    pub(super) window: U32,
    /// Datagrams on their way at once.
    pub(super) frames: U16,
    pub(super) max_datagram: U16,
    pub(super) max_packet: U16,
    /// Not zero if datagrams must end in a checksum.
    pub(super) wants_checksum: u8,
    /// In a welcome, how many of the bytes that came with the hello were taken.
    pub(super) early_len: u8,
}

impl LinkParameters {
    pub(super) const MAX_FRAMES: u16 = 8192;

    pub(super) fn new(config: &ReliableConfig, limits: DatagramLimits, start: u32) -> Self {
        let short = |count: usize| u16::try_from(count).unwrap_or(u16::MAX);
        // A quarter of the device's frames is left for acknowledgements and probes.
        let frames = short(limits.receive_depth - limits.receive_depth / 4);
        Self {
            connection: 0.into(),
            start: start.into(),
            window: config.window.into(),
            frames: frames.clamp(1, Self::MAX_FRAMES).into(),
            max_datagram: short(limits.max_datagram).into(),
            max_packet: short(config.max_packet as usize).into(),
            wants_checksum: (!limits.checksummed).into(),
            early_len: 0,
        }
    }

    pub(super) fn emit(self, connection: u64, early_len: u8) -> Parameters {
        zerocopy::transmute!(Self { connection: connection.into(), early_len, ..self })
    }

    /// `None` if no connection could work with them.
    pub(super) fn parse(bytes: Parameters) -> Option<Self> {
        let parsed: Self = zerocopy::transmute!(bytes);
        let is_workable = parsed.window.get() >= ReliableConfig::MIN_WINDOW
            && parsed.frames.get() > 0
            && u32::from(parsed.max_datagram.get()) >= MIN_DATAGRAM
            && usize::from(parsed.max_packet.get()) >= Route::MIN_PACKET;
        is_workable.then_some(parsed)
    }
}
