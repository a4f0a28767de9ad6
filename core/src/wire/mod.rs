//! Packets of EFA RDM protocol version 4 and Cambric's extensions: parse and emit, nothing else.
//! `docs/protocol.md` gives the layouts.

mod codec;
mod control;
mod describe;
mod handshake;
mod label;
mod packet;
mod request;
#[cfg(test)]
mod tests;

pub(crate) use codec::{Header, Iov, Iovs, Stamp, Targets};
pub(crate) use control::{Connect, Control, Disconnect, Refusal, parse_data_header};
pub use describe::describe_packet;
pub(crate) use handshake::{Features, Handshake, Hello, HelloKind, Parameters};
pub(crate) use label::Label;
pub(crate) use packet::{Body, Packet};
pub(crate) use request::{
    AtomicRequest, Envelope, Protocol, ReadRequest, Receipt, WriteRequest, handshake_trigger,
};
