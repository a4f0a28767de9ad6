//! Tells packets apart.

use cambric_hal::{Address, View};

use super::codec::{Reader, Stamp, VERSION};
use super::handshake::HANDSHAKE;
use super::request::Family;
use super::{AtomicRequest, Control, Envelope, Handshake, ReadRequest, WriteRequest};
use super::{control, request};
use crate::features::FAST_PATHS;

/// A packet whose header has been copied out and checked for length.
#[derive(Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) stamp: Stamp,
    /// The 32-byte address that a request carries until its sender has our handshake.
    pub(crate) sender: View<'a>,
    pub(crate) body: Body<'a>,
    pub(crate) payload: View<'a>,
}

/// What a packet says. Ranges of remote memory are left in their wire form.
#[derive(Debug)]
pub(crate) enum Body<'a> {
    /// A handshake, left for [`Handshake::parse`]: it is long, and rare.
    Handshake(View<'a>),
    /// A write of nothing to nowhere, which asks for a handshake.
    Trigger,
    Message {
        envelope: Envelope,
        offset: u64,
        sources: View<'a>,
    },
    Write {
        request: WriteRequest,
        targets: View<'a>,
        sources: View<'a>,
    },
    Read {
        request: ReadRequest,
        targets: View<'a>,
    },
    Atomic {
        request: AtomicRequest,
        targets: View<'a>,
    },
    Control(Control),
}

impl<'a> Packet<'a> {
    pub(crate) fn parse(packet: View<'a>) -> Option<Self> {
        let (first, rest) = split_first_word(packet);
        Self::parse_as(Family::of(first as u8), first, rest, packet)
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn parse_as(family: Family, first: u32, rest: Reader<'a>, whole: View<'a>) -> Option<Self> {
        let (kind, flags) = (first as u8, (first >> 16) as u16);
        match family {
            Family::Message => request::parse_message(kind, flags, rest),
            Family::Write => request::parse_write(kind, flags, rest),
            Family::Read => request::parse_read(kind, flags, rest),
            Family::Atomic => request::parse_atomic(kind, flags, rest),
            Family::Control => control::parse(kind, flags, rest),
            Family::Other => (kind == HANDSHAKE)
                .then(|| Self::of(Stamp::default(), Body::Handshake(whole), View::EMPTY)),
        }
    }

    /// Calls `then` from a function for each family of packets. Inlined there, it need not ask
    /// again which it has, and the packet's fields stay in registers.
    #[inline]
    pub(crate) fn parse_with<C, R>(
        packet: View<'a>,
        context: C,
        then: impl FnOnce(C, Option<Self>) -> R,
    ) -> R {
        #[inline(never)]
        fn apart<'a, C, R>(
            context: C,
            first: u32,
            packet: View<'a>,
            family: impl FnOnce() -> Family,
            then: impl FnOnce(C, Option<Packet<'a>>) -> R,
        ) -> R {
            then(context, Packet::parse_as(family(), first, Reader(packet.skip(4)), packet))
        }
        let first = split_first_word(packet).0;
        match Family::of(first as u8) {
            _ if !FAST_PATHS => then(context, Self::parse(packet)),
            Family::Message => apart(context, first, packet, || Family::Message, then),
            Family::Write => apart(context, first, packet, || Family::Write, then),
            Family::Read => apart(context, first, packet, || Family::Read, then),
            Family::Atomic => apart(context, first, packet, || Family::Atomic, then),
            Family::Control => apart(context, first, packet, || Family::Control, then),
            Family::Other => apart(context, first, packet, || Family::Other, then),
        }
    }

    /// A packet that does not give its sender's address.
    #[inline]
    pub(super) fn of(stamp: Stamp, body: Body<'a>, payload: View<'a>) -> Self {
        Self { stamp, sender: View::EMPTY, body, payload }
    }

    /// The sender's address, if the packet gives it.
    pub(crate) fn sender(&self) -> Option<Address> {
        match self.body {
            Body::Handshake(bytes) => Some(Handshake::parse(bytes)?.hello?.ok()?.address),
            Body::Trigger if self.stamp.is_token() => None,
            _ => Self::raw_sender(self.sender),
        }
    }

    pub(crate) fn raw_sender(mut bytes: View<'_>) -> Option<Address> {
        bytes.read().map(|raw| Address::from_efa_bytes(&raw))
    }
}

/// A packet's type, version and flags, and what follows. Another version has a type that is unknown.
#[inline]
fn split_first_word(packet: View<'_>) -> (u32, Reader<'_>) {
    let mut rest = Reader(packet);
    (rest.u32().filter(|it| (it >> 8) as u8 == VERSION).unwrap_or(u32::MAX), rest)
}
