//! Control packets: those that belong to no transfer, or outlive their own.

use super::handshake::Reply;
use crate::matching::Stored;
use crate::storage::{QueueLink, Queued};
use crate::wire::Control;

/// The longest payload of a control packet: a libfabric peer's longest atomic.
pub(super) const MAX_PAYLOAD: usize = if cfg!(target_os = "none") { 1024 } else { 9216 };

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Header {
    Control(Control),
    Hello(Reply),
    /// Asks a peer on a link without connections for its handshake.
    #[default]
    Trigger,
}

/// A packet in a connection's control queue.
#[derive(Debug, Default)]
pub(crate) struct ControlPacket {
    link: QueueLink,
    pub(super) header: Header,
    /// `len` bytes of scratch.
    pub(super) payload: Stored,
    pub(super) len: usize,
}

impl Queued for ControlPacket {
    #[inline]
    fn queue_link(&mut self) -> &mut QueueLink {
        &mut self.link
    }
}
