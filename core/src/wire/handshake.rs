//! v4's handshake, and the hello that Cambric appends to it.

use core::num::NonZeroU64;

use cambric_hal::{Address, LandingQueue, View};

use super::codec::{Header, Reader, flag, flag_if};

pub(super) const HANDSHAKE: u8 = 9;
const HOST_ID: u16 = 0x1;
const DEVICE_VERSION: u16 = 0x2;
const USER_RECEIVE_QP: u16 = 0x4;
/// v4 counts its feature words from 3.
const ONE_FEATURE_WORD: u32 = 4;

/// The version of the extensions. A hello gives the oldest and newest that its sender speaks.
const EXTENSION_VERSION: u8 = 2;

bitflags::bitflags! {
    /// What an endpoint announces that it can do.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Features: u64 {
        const DEVICE_READ = 1;
        const RECEIPTS = 1 << 1;
        const CONNID = 1 << 3;
        const DEVICE_WRITE = 1 << 5;
        const READ_DECLINE = 1 << 6;
        /// It takes messages only without a header, on a second queue pair.
        const ZERO_COPY = 1 << 7;
        /// Its device takes immediates without a posted receive, which ours cannot send.
        const UNSOLICITED_IMMEDIATES = 1 << 8;
        /// A hello follows, and with it all of Cambric's extensions.
        const HELLO = 1 << 62;
    }
}

/// What the sender of a hello wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HelloKind {
    /// A connection: it offers its token.
    Offer = 1,
    /// Nothing: it has seen its token echoed, and has taken ours.
    Agreed = 2,
    /// To hear `Agreed`, as proof that we still have the connection.
    Ping = 3,
    /// Nothing: it has no connection with the holder of the echoed token.
    Unknown = 4,
}

/// The limits that an endpoint asks its peers to keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) max_packet: u32,
    pub(crate) eager_bytes: u32,
    pub(crate) accesses: u32,
    /// Whether it takes writes and reads of as many ranges as [`Targets`](super::Targets) holds.
    pub(crate) takes_lists: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) kind: HelloKind,
    /// Whether the sender has no other connection with the receiver.
    pub(crate) is_sole: bool,
    /// Whether it is an offer on a connected, ordered link, and the sender will dial no other path.
    pub(crate) is_final: bool,
    pub(crate) token: u32,
    /// The last token seen from the receiver, or 0.
    pub(crate) echo: u32,
    pub(crate) parameters: Parameters,
    pub(crate) address: Address,
}

/// The sender speaks no version of the extensions that we do. A hello of version 1 can still be
/// read, for the sake of stored captures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OtherVersion(pub(super) Option<Hello>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handshake {
    pub(crate) features: Features,
    /// These three are 0 when absent.
    pub(crate) connid: u32,
    pub(crate) host_id: u64,
    pub(crate) device_version: u32,
    pub(crate) landing: Option<LandingQueue>,
    pub(crate) hello: Option<Result<Hello, OtherVersion>>,
}

impl Handshake {
    pub(crate) fn emit(&self, header: &mut Header) {
        let hello = self.hello.and_then(Result::ok);
        let host_id = Some(self.host_id).filter(|&id| id != 0);
        let device_version = Some(self.device_version.into()).filter(|&version| version != 0);
        let landing = self.landing.map(|queue| queue.0.get());
        let flags = flag_if(host_id.is_some(), HOST_ID)
            | flag_if(device_version.is_some(), DEVICE_VERSION)
            | flag_if(landing.is_some(), USER_RECEIVE_QP);
        let mut features = self.features;
        features.set(Features::ZERO_COPY, landing.is_some());
        features.set(Features::HELLO, hello.is_some());
        header.start(HANDSHAKE, flags | flag::CONNID).u32(ONE_FEATURE_WORD).u64(features.bits());
        header.u64(self.connid.into()).u64_if(host_id).u64_if(device_version).u64_if(landing);
        if let Some(Hello { kind, is_sole, is_final, token, echo, parameters, address }) = hello {
            header.put(&[
                EXTENSION_VERSION,
                EXTENSION_VERSION,
                kind as u8,
                u8::from(is_sole) | u8::from(is_final) << 1 | u8::from(parameters.takes_lists) << 2,
            ]);
            header.u32(token).u32(echo).u32(parameters.max_packet).u32(parameters.eager_bytes);
            header.u32(parameters.accesses).put(address.as_bytes());
        }
    }

    pub(crate) fn parse(packet: View<'_>) -> Option<Self> {
        let mut reader = Reader(packet);
        let flags = (reader.u32()? >> 16) as u16;
        let words = usize::try_from(reader.u32()?.checked_sub(ONE_FEATURE_WORD - 1)?).ok()?;
        let features = Reader(reader.bytes(words.checked_mul(8)?)?).u64().unwrap_or(0);
        let features = Features::from_bits_truncate(features);
        let mut optional = |bit| Some(reader.u64_if(flags & bit != 0)?.unwrap_or(0));
        let (connid, host_id) = (optional(flag::CONNID)? as u32, optional(HOST_ID)?);
        let (device_version, queue) =
            (optional(DEVICE_VERSION)? as u32, optional(USER_RECEIVE_QP)?);
        let landing = NonZeroU64::new(queue)
            .filter(|_| features.contains(Features::ZERO_COPY))
            .map(LandingQueue);
        let hello =
            if features.contains(Features::HELLO) { Some(parse_hello(reader)?) } else { None };
        Some(Self { features, connid, host_id, device_version, landing, hello })
    }
}

fn parse_hello(mut reader: Reader<'_>) -> Option<Result<Hello, OtherVersion>> {
    let [oldest, newest, kind, flags] = reader.0.read()?;
    if (oldest..=newest).contains(&EXTENSION_VERSION) {
        return parse_fields(kind, flags, reader).map(Ok);
    }
    Some(Err(OtherVersion(parse_fields(kind, flags, reader).filter(|_| newest == 1))))
}

fn parse_fields(kind: u8, flags: u8, mut reader: Reader<'_>) -> Option<Hello> {
    let kinds = [HelloKind::Offer, HelloKind::Agreed, HelloKind::Ping, HelloKind::Unknown];
    let kind = kinds.into_iter().find(|&known| known as u8 == kind)?;
    let (token, echo) = (reader.u32()?, reader.u32()?);
    let parameters = Parameters {
        max_packet: reader.u32()?,
        eager_bytes: reader.u32()?,
        accesses: reader.u32()?,
        takes_lists: flags & 4 != 0,
    };
    let address = Address::from_bytes(&reader.0.read::<{ Address::LEN }>()?).ok()?;
    Some(Hello {
        kind,
        is_sole: flags & 1 != 0,
        is_final: flags & 2 != 0,
        token,
        echo,
        parameters,
        address,
    })
}
