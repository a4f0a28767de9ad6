//! Hands receives and peeks to the engine, or to a shared context.

use std::sync::atomic::Ordering::Relaxed;

use cambric::{Claim, Counted, Match, Peeked};

use super::port::{Enabled, Port, Side};
use crate::abi::*;
use crate::state::{Entry, Lane, Pattern, Post, ROUTED, SHARED, State};
use crate::status::{Errno, Required, Result};

/// What a peek that claims a message leaves in its `fi_context`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Claimed {
    claim: u64,
    len: u64,
}

fn claim_in(post: Post) -> Result<Claimed> {
    post.context.cast().get().copied().required()
}

impl Port {
    fn heeded(&self, pattern: Pattern) -> Pattern {
        Pattern { from: if self.heeds_source { pattern.from } else { FI_ADDR_UNSPEC }, ..pattern }
    }

    fn wanted(
        &self,
        state: &mut State,
        own: &Enabled,
        pattern: Pattern,
        post: Post,
    ) -> Result<Match> {
        let pattern = if post.has(ROUTED) { self.in_lane(pattern)? } else { pattern };
        match self.heeded(pattern).from {
            FI_ADDR_UNSPEC => Ok(pattern.of_anyone()),
            from => Ok(pattern.of_anyone().from(own.peer(state, from)?)),
        }
    }

    #[cold]
    fn in_lane(&self, pattern: Pattern) -> Result<Pattern> {
        self.check_takes(Side::Receive)?;
        if self.has_lanes() { self.lane().pattern(pattern) } else { Ok(pattern) }
    }

    /// A receive into one buffer of its own.
    pub(super) fn receive(
        &self,
        state: &mut State,
        parts: &[iovec],
        pattern: Pattern,
        post: Post,
    ) -> Result {
        if post.has(FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV | SHARED) {
            return self.receive_otherwise(state, parts, pattern, post);
        }
        let own = self.enabled()?;
        let (wanted, buffer) =
            (self.wanted(state, own, pattern, post)?, post.memory().room(parts)?);
        let answer = state.core.receive(own.handle, wanted, buffer, post.options());
        self.posted(state, answer, (Counted::RECEIVES, None), post)
    }

    fn receive_otherwise(
        &self,
        state: &mut State,
        parts: &[iovec],
        pattern: Pattern,
        post: Post,
    ) -> Result {
        if post.has(FI_DISCARD) && !post.has(FI_PEEK | FI_CLAIM) {
            return Err(Errno::BAD_FLAGS.because("FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
        } else if post.has(FI_MULTI_RECV) && self.prefix > 0 {
            return Err(Errno::BAD_FLAGS.because("FI_MSG_PREFIX rules out FI_MULTI_RECV"));
        } else if let Some(&context) = self.shared.get() {
            return self.receive_shared(state, context, parts, self.heeded(pattern), post);
        } else if post.has(FI_PEEK | FI_DISCARD) {
            return self.peek(state, pattern, post);
        }
        let (own, buffer) = (self.enabled()?, post.memory().room(parts)?);
        let answer = if post.has(FI_CLAIM) {
            let claim = Claim::from_bits(claim_in(post)?.claim);
            state.core.receive_claimed(claim, buffer, post.options())
        } else {
            let wanted = self.wanted(state, own, pattern, post)?;
            let min_free = self.min_multi_recv.load(Relaxed);
            state.core.receive_many(own.handle, wanted, buffer, min_free, post.options())
        };
        self.posted(state, answer, (Counted::RECEIVES, None), post)
    }

    fn receive_shared(
        &self,
        state: &mut State,
        context: u64,
        parts: &[iovec],
        pattern: Pattern,
        post: Post,
    ) -> Result {
        if post.has(FI_MULTI_RECV) {
            return Err(Errno::BAD_FLAGS.because("a shared context has no FI_MULTI_RECV"));
        } else if post.has(FI_PEEK) {
            state.poll();
        }
        let (context, mut domain) = state.shared(context);
        if post.has(FI_PEEK | FI_DISCARD) {
            let doomed = context.peek(&mut domain, pattern, post)?;
            return doomed.map_or(Ok(()), |claim| state.discard(claim));
        }
        context.receive(&mut domain, (pattern, post.memory().room(parts)?), post)
    }

    /// Looks at a message, claims it or discards it. The answer is a completion.
    fn peek(&self, state: &mut State, pattern: Pattern, post: Post) -> Result {
        let own = self.enabled()?;
        let queue = own.queues[Side::Receive as usize].as_ref().ok_or(Errno(FI_ENOCQ))?;
        if queue.kept_len() >= state.core.limits().receives as usize {
            return Err(Errno::AGAIN);
        }
        if !post.has(FI_PEEK) {
            let claimed = claim_in(post)?;
            state.discard(Claim::from_bits(claimed.claim))?;
            let len = claimed.len + self.prefix as u64;
            queue.keep(Entry::received(post.context, pattern.tag, None, len));
            return Ok(());
        }
        let mut entry = Entry::peeked(post.context, pattern.tag, self.find(state, pattern, post)?);
        entry.fields.len += self.prefix;
        if self.has_lanes() {
            Lane::strip(&mut entry.fields);
        }
        queue.keep(entry);
        Ok(())
    }

    fn find(&self, state: &mut State, pattern: Pattern, post: Post) -> Result<Option<Peeked>> {
        let own = self.enabled()?;
        let wanted = self.wanted(state, own, pattern, post)?;
        state.core.poll();
        if !post.has(FI_CLAIM | FI_DISCARD) {
            return Ok(state.core.peek(own.handle, wanted)?);
        } else if !post.has(FI_DISCARD) {
            post.context.get().required()?;
        }
        let Some((claim, message)) = state.core.claim(own.handle, wanted)? else { return Ok(None) };
        match post.has(FI_DISCARD) {
            true => state.discard(claim)?,
            false => post.context.cast().put(Claimed { claim: claim.to_bits(), len: message.len }),
        }
        Ok(Some(message))
    }
}
