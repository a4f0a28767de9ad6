//! Tells packets apart.

use cambric_hal::{Address, View};

use super::codec::{Reader, Stamp, VERSION};
use super::request::FIRST_REQUEST;
use super::{AtomicRequest, Control, Envelope, Handshake, ReadRequest, WriteRequest};
use super::{control, handshake, request};

/// A packet whose header has been copied out and checked for length.
#[derive(Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) stamp: Stamp,
    /// The 32-byte address that a request carries until its sender has our handshake.
    pub(super) sender: View<'a>,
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
    #[inline]
    pub(crate) fn parse(packet: View<'a>) -> Option<Self> {
        let mut reader = Reader(packet);
        let [kind, version, low, high] = reader.u32()?.to_le_bytes();
        let flags = u16::from_le_bytes([low, high]);
        let (stamp, body) = match kind {
            _ if version != VERSION => return None,
            FIRST_REQUEST.. => return request::parse(kind, flags, reader),
            handshake::HANDSHAKE => (Stamp::default(), Body::Handshake(packet)),
            _ => control::parse(kind, flags, &mut reader)?,
        };
        Some(Self { stamp, sender: View::EMPTY, body, payload: reader.0 })
    }

    /// The sender's address, if the packet gives it.
    pub(crate) fn sender(&self) -> Option<Address> {
        match self.body {
            Body::Handshake(bytes) => Some(Handshake::parse(bytes)?.hello?.ok()?.address),
            Body::Trigger if self.stamp.is_token() => None,
            _ => self.sender.clone().read().map(|raw| Address::from_efa_bytes(&raw)),
        }
    }
}
