//! Tells packets apart.

use cambric_hal::{Address, View};

use super::codec::{Reader, Stamp, VERSION};
use super::handshake::HANDSHAKE;
use super::request::Family;
use super::{AtomicRequest, Control, Envelope, Handshake, ReadRequest, WriteRequest};
use super::{control, request};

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
        Self::parse_with(packet, (), |(), parsed| parsed)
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
            rest: Reader<'a>,
            parse: impl FnOnce(u8, u16, Reader<'a>) -> Option<Packet<'a>>,
            then: impl FnOnce(C, Option<Packet<'a>>) -> R,
        ) -> R {
            then(context, parse(first as u8, (first >> 16) as u16, rest))
        }
        let mut rest = Reader(packet);
        let first = rest.u32().filter(|it| (it >> 8) as u8 == VERSION).unwrap_or(u32::MAX);
        // Each closure has one caller, and so is inlined, where a function's shim would be shared.
        macro_rules! by {
            ($parse:path, $reader:expr) => {
                apart(context, first, $reader, |kind, flags, it| $parse(kind, flags, it), then)
            };
        }
        match Family::of(first as u8) {
            Family::Eager => by!(request::parse_eager, rest),
            Family::Message => by!(request::parse_other_message, rest),
            Family::Write => by!(request::parse_write, rest),
            Family::Read => by!(request::parse_read, rest),
            Family::Atomic => by!(request::parse_atomic, rest),
            Family::Control => by!(control::parse, rest),
            Family::Other => by!(parse_other, Reader(packet)),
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

fn parse_other(kind: u8, _: u16, Reader(whole): Reader<'_>) -> Option<Packet<'_>> {
    (kind == HANDSHAKE).then(|| Packet::of(Stamp::default(), Body::Handshake(whole), View::EMPTY))
}
