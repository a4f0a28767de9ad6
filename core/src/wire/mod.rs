//! Packets of EFA RDM protocol version 4 and Cambric's extensions: parse and emit, nothing else.
//! `docs/protocol.md` gives the layouts.

mod brief;
mod codec;
mod control;
mod describe;
mod eager;
mod handshake;
mod packet;
mod request;
#[cfg(test)]
mod tests;

pub(crate) use brief::{Action, Answer, Brief};
pub(crate) use codec::{Header, Iov, Iovs, Stamp};
pub(crate) use control::{Connect, Control, Farewell, Refusal, parse_data_header};
pub use describe::describe_packet;
pub(crate) use eager::Eager;
pub(crate) use handshake::{Features, Greeting, Handshake, Hello, Terms};
pub(crate) use packet::{Body, Packet};
pub(crate) use request::{
    AtomicRequest, Envelope, Protocol, ReadRequest, Receipt, WriteRequest, handshake_trigger,
};
