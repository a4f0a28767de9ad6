//! The usual post: one buffer of the host's, no flag, and a completion that the engine reports.
//!
//! There is nothing in it to translate, so its arguments go to the engine as they came. Whatever
//! else a post may ask for is in [`Port`].

use std::hint::cold_path;

use cambric::{Error, Peer};

use super::port::{Port, Side};
use crate::abi::*;
use crate::buffers::Memory;
use crate::state::{Pattern, Peers, Post, ROUTED, State, refusal};

/// What an endpoint's usual posts need of it.
pub(super) struct Direct {
    handle: cambric::Endpoint,
    peers: Peers,
    is_connected: bool,
    heeds_source: bool,
    inject_size: usize,
    /// Whether it is enabled, and the engine reports its operations.
    is_open: bool,
    /// For each side, whether calls that take no flags are usual posts.
    by_default: [bool; 2],
}

impl Default for Direct {
    fn default() -> Self {
        Self {
            handle: cambric::Endpoint::from_bits(0),
            peers: Peers::default(),
            is_connected: false,
            heeds_source: false,
            inject_size: 0,
            is_open: false,
            by_default: [false; 2],
        }
    }
}

/// Where a post's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Flags {
    Defaults,
    /// The call has its own, which are [plain](Port::is_plain).
    Plain,
}

impl Direct {
    pub(super) fn of(port: &Port, defaults: [u64; 2]) -> Self {
        let is_routed = port.implied_flags(Side::Send) & ROUTED != 0;
        let Some(own) = port.enabled.get().filter(|_| !is_routed) else { return Self::default() };
        Self {
            handle: own.handle,
            peers: own.peers.clone(),
            is_connected: own.vector.is_none(),
            heeds_source: port.heeds_source,
            inject_size: port.inject_size,
            is_open: true,
            by_default: Side::BOTH.map(|(side, _)| port.is_plain(side, defaults[side as usize])),
        }
    }

    #[inline]
    fn takes(&self, side: Side, flags: Flags) -> Option<()> {
        let takes = match flags {
            Flags::Defaults => self.by_default[side as usize],
            Flags::Plain => self.is_open,
        };
        takes.then_some(())
    }

    /// An endpoint that is not open has no peers.
    #[inline]
    fn peer(&self, state: &State, number: u64) -> Option<Peer> {
        self.peers.handle(number).or_else(|| {
            cold_path();
            state.core.connected_peer(self.handle).ok().filter(|_| self.is_connected)
        })
    }

    // Each of these gives the call's answer, or nothing if the post is not a usual one.

    #[inline(always)]
    pub(super) fn inject(
        &self,
        state: &mut State,
        part: iovec,
        (to, tag): (u64, Option<u64>),
        data: Option<u64>,
    ) -> Option<isize> {
        let bytes =
            part.iov_base.present(part.iov_len).filter(|it| it.len() <= self.inject_size)?;
        let options = Post::plain(Ptr::NULL).with_data(data).options();
        let peer = self.peer(state, to)?;
        Some(match state.core.inject_now(self.handle, peer, tag, bytes, options) {
            Ok(()) => 0,
            Err(error) => refused(state, error),
        })
    }

    #[inline(always)]
    pub(super) fn send(
        &self,
        state: &mut State,
        (part, flags): (iovec, Flags),
        (to, tag): (u64, Option<u64>),
        post: Post,
    ) -> Option<isize> {
        self.takes(Side::Send, flags)?;
        let peer = self.peer(state, to)?;
        let buffer = Memory::described_by(post.descriptor).one_source(part)?;
        Some(match state.core.send(self.handle, peer, tag, buffer, post.options()) {
            Ok(_) => 0,
            Err(it) => refused(state, it.error),
        })
    }

    #[inline(always)]
    pub(super) fn receive(
        &self,
        state: &mut State,
        (part, flags): (iovec, Flags),
        pattern: Pattern,
        post: Post,
    ) -> Option<isize> {
        self.takes(Side::Receive, flags)?;
        let (handle, wanted, options) = (self.handle, pattern.of_anyone(), post.options());
        let memory = Memory::described_by(post.descriptor);
        // With a call for each, the engine's tests of the source cost the first nothing.
        let answer = if pattern.from == FI_ADDR_UNSPEC || !self.heeds_source {
            state.core.receive(handle, wanted, memory.one_target(part)?, options)
        } else {
            let wanted = wanted.from(self.peers.handle(pattern.from)?);
            state.core.receive(handle, wanted, memory.one_target(part)?, options)
        };
        Some(match answer {
            Ok(_) => 0,
            Err(it) => refused(state, it.error),
        })
    }
}

#[cold]
#[inline(never)]
fn refused(state: &mut State, error: Error) -> isize {
    refusal(&mut state.core, error).negated()
}
