//! The capacities that bound a domain's memory.

use cambric_hal::Error;

/// How much a domain may hold. Its tables grow up to these sizes as they fill or, if the memory
/// source cannot grow a block, are taken whole at the start.
///
/// Start from [`DEFAULT`](Self::DEFAULT) or [`SMALL`](Self::SMALL) and change fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Endpoints. It is also the limit on address vectors and on event queues.
    pub endpoints: u32,
    /// Completion queues. It is also the limit on counters.
    pub queues: u32,
    /// Addresses inserted in all address vectors together.
    pub addresses: u32,
    /// Peers being talked to at once, by all endpoints. Idle ones make room for new ones. Peers that
    /// dial each other in a ring need two, since a dial keeps its slot until it is answered.
    pub peers: u32,
    /// Sends, writes, reads and atomics that are posted or whose completion is not yet taken.
    /// While stopped peers hold them, the others share a further sixteenth, rounded down, and
    /// likewise of injects.
    pub sends: u32,
    /// Receives that are posted or whose completion is not yet taken.
    pub receives: u32,
    /// Completions, not yet taken, of multi-receive pieces and of peers' immediates.
    pub pieces: u32,
    /// Peers' reads and long writes being served. Further ones are told to ask again. Unless
    /// it exceeds `accesses_per_peer`, one stopped peer can hold them all.
    pub responses: u32,
    /// Writes, reads and atomics that one peer may have under way here.
    pub accesses_per_peer: u32,
    /// Messages held because they are unexpected or out of order. Each peer can always have a few.
    pub unexpected_messages: u32,
    /// Payload bytes held for them, in units of 512. Up to 32 bytes a message are free.
    pub unexpected_bytes: usize,
    /// The longest message that a peer may send before its receive is posted.
    pub eager_bytes: u32,
    /// The longest inject. It also bounds an atomic's operands and compare values together.
    pub inject_bytes: u32,
    /// Injects and atomics that are held because they could not leave at once.
    pub injects: u32,
    /// Bytes held for long atomics' results, out-of-order atomics and connection data.
    pub scratch_bytes: usize,
    /// Host memory through which a [`MemoryKind`](crate::MemoryKind)'s bytes are copied. An endpoint
    /// on a NIC may take twice as much again, for accesses that are not worth a registration.
    pub bounce_bytes: usize,
    /// Regions and windows.
    pub regions: u32,
    /// Events not yet taken, in all event queues.
    pub events: u32,
    /// Device registrations that each endpoint keeps for reuse, beside those of regions.
    pub cached_registrations: u32,
    /// The bytes that those registrations may cover.
    pub cached_bytes: usize,
}

impl Limits {
    /// For a system that commits pages lazily: generous, and costing only what is used.
    pub const DEFAULT: Self = Self {
        endpoints: 1024,
        queues: 4096,
        addresses: 1 << 20,
        peers: 16_384,
        sends: 65_536,
        receives: 65_536,
        pieces: 16_384,
        responses: 16_384,
        accesses_per_peer: 64,
        unexpected_messages: 1_250_000,
        unexpected_bytes: 640 << 20,
        eager_bytes: 64 << 10,
        inject_bytes: 4096,
        injects: 4096,
        scratch_bytes: 16 << 20,
        bounce_bytes: 2 << 20,
        regions: 1 << 18,
        events: 32_768,
        cached_registrations: 1024,
        cached_bytes: 1 << 30,
    };

    /// For a microcontroller: one endpoint and four peers.
    pub const SMALL: Self = Self {
        endpoints: 1,
        queues: 2,
        addresses: 4,
        peers: 4,
        sends: 8,
        receives: 8,
        pieces: 2,
        responses: 4,
        accesses_per_peer: 2,
        unexpected_messages: 8,
        unexpected_bytes: 2048,
        eager_bytes: 1024,
        inject_bytes: 128,
        injects: 4,
        scratch_bytes: 512,
        bounce_bytes: 0,
        regions: 4,
        events: 2,
        cached_registrations: 0,
        cached_bytes: 0,
    };

    pub(crate) fn check(&self) -> Result<(), Error> {
        // It has no loop, so that for constant limits the compiler drops it and its text.
        let need =
            |limit, complaint| if limit > 0 { Ok(()) } else { Err(Error::Invalid(complaint)) };
        need(self.endpoints, "the limit on endpoints must be at least 1")?;
        need(self.queues, "the limit on queues must be at least 1")?;
        need(self.peers, "the limit on peers must be at least 1")?;
        need(self.sends, "the limit on sends must be at least 1")?;
        need(self.receives, "the limit on receives must be at least 1")?;
        need(self.pieces, "the limit on pieces must be at least 1")?;
        need(self.responses, "the limit on responses must be at least 1")?;
        need(self.accesses_per_peer, "the limit on accesses per peer must be at least 1")?;
        need(self.inject_bytes, "the limit on inject bytes must be at least 1")?;
        need(self.injects, "the limit on injects must be at least 1")?;
        if self.control_packets().max(self.contacts()).max(self.injects) > 1 << 30 {
            return Err(Error::Invalid(
                "the limits on operations, peers or addresses need over 2^30 records",
            ));
        }
        Ok(())
    }

    pub(crate) const fn operations(&self) -> u32 {
        let sends = self.sends.saturating_add(spare(self.sends));
        sends.saturating_add(self.receives).saturating_add(self.pieces)
    }

    pub(crate) const fn transfers(&self) -> u32 {
        self.operations().saturating_add(self.responses)
    }

    /// The messages that each peer may have held beyond the limit, so that none can be shut out.
    pub(crate) const fn messages_per_peer(&self) -> u32 {
        match self.unexpected_messages.checked_div(self.peers.saturating_mul(4)) {
            None | Some(0) => 1,
            Some(16..) => 16,
            Some(share) => share,
        }
    }

    /// The chunks of payload that may be held.
    pub(crate) const fn chunks(&self) -> u32 {
        chunks_in(self.unexpected_bytes)
    }

    /// The chunks that each peer may have held beyond that.
    pub(crate) const fn chunks_per_peer(&self) -> u32 {
        match self.chunks().checked_div(self.peers.saturating_mul(4)) {
            None => 0,
            Some(8..) => 8,
            Some(share) => share,
        }
    }

    pub(crate) const fn all_chunks(&self) -> u32 {
        self.chunks().saturating_add(self.peers.saturating_mul(self.chunks_per_peer()))
    }

    pub(crate) const fn arrivals(&self) -> u32 {
        let each = self.messages_per_peer().saturating_add(self.accesses_per_peer);
        self.unexpected_messages.saturating_add(self.peers.saturating_mul(each))
    }

    /// An answer for each access and each message credit, a last word for each transfer, and a few
    /// hellos for each peer.
    pub(crate) const fn control_packets(&self) -> u32 {
        let words = self.transfers().saturating_add(self.peers.saturating_mul(3));
        self.arrivals().saturating_add(words)
    }

    /// Senders remembered without having been inserted: those here now, and as many again.
    pub(crate) const fn strangers(&self) -> u32 {
        self.peers.saturating_mul(2)
    }

    /// Each address may be a name, with the process that it stands for beside it.
    pub(crate) const fn contacts(&self) -> u32 {
        self.addresses.saturating_mul(2).saturating_add(self.strangers())
    }
}

/// How far past a limit on sends or injects peers may go while others hold it.
pub(crate) const fn spare(limit: u32) -> u32 {
    limit / 16
}

/// The unit in which payloads are stored, and credit for them is counted.
pub(crate) const CHUNK: usize = 512;

pub(crate) const fn chunks_in(bytes: usize) -> u32 {
    if bytes / CHUNK > 1 << 30 { 1 << 30 } else { (bytes / CHUNK) as u32 }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}
