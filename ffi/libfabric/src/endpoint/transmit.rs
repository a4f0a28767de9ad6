//! Hands sends, writes, reads and atomics to the engine.

use cambric::{Atomic, Buffer, Counted, Operation, Peer, Refused, RemoteRegion};

use super::port::{Enabled, Port, Side};
use crate::abi::*;
use crate::buffers::{gathered, total_len};
use crate::counter::Counter;
use crate::state::{Lane, MAX_LANES, NOT_AT_ONCE, Post, ROUTED, State, Ticket, refusal};
use crate::status::{Errno, Required, Result};

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) peer: u64,
    pub(super) address: u64,
    pub(super) key: u64,
}

/// The two ends of an operation, as the engine knows them.
#[derive(Clone, Copy)]
struct Ends<'a> {
    own: &'a Enabled,
    peer: Peer,
    /// The peer's receive context, if the address vector names those.
    lane: Option<Lane>,
}

impl Ends<'_> {
    fn tag(self, tag: Option<u64>) -> Result<Option<u64>> {
        self.lane.map_or(Ok(tag), |lane| lane.tag(tag))
    }

    fn write_post(self, post: Post) -> Post {
        post.with_data(post.data.map(|data| self.lane.map_or(data, |lane| lane.write_data(data))))
    }
}

impl Enabled {
    /// The peer with this address, or a connected endpoint's only one.
    #[inline]
    pub(super) fn peer(&self, state: &mut State, number: u64) -> Result<Peer> {
        self.peers.get(number).map_or_else(|| self.look_up(state, number), Ok)
    }

    #[cold]
    fn look_up(&self, state: &mut State, number: u64) -> Result<Peer> {
        let Some(vector) = self.vector else {
            let connected = state.core.connected_peer(self.handle);
            return connected.map_err(|why| Errno(libc::ENOTCONN).because(why));
        };
        state.vectors.peer(&mut state.core, vector, number & u64::MAX >> self.context_bits)
    }
}

impl Port {
    #[inline]
    fn ends(&self, state: &mut State, to: u64, post: Post) -> Result<Ends<'_>> {
        let own = self.enabled()?;
        let peer = own.peer(state, to)?;
        let lane = if post.has(ROUTED) { self.admit(state, peer, to)? } else { None };
        Ok(Ends { own, peer, lane })
    }

    /// Checks a post that the router will report.
    #[cold]
    fn admit(&self, state: &mut State, peer: Peer, to: u64) -> Result<Option<Lane>> {
        let own = self.enabled()?;
        self.check_takes(Side::Send)?;
        if self.is_ordered && self.route(state)?.is_blocked(peer) {
            // Some callers try again without polling.
            let (core, extras) = state.extras();
            core.poll();
            extras.router.route(core);
            return Err(Errno::AGAIN);
        }
        let Some(lane) = to.checked_shr(u64::BITS - own.context_bits) else { return Ok(None) };
        let unknown = || Errno::INVALID.because("the address names no receive context");
        (lane < MAX_LANES as u64).then_some(Some(Lane(lane as u8))).ok_or_else(unknown)
    }

    pub(super) fn check_takes(&self, side: Side) -> Result {
        let wrong = || Errno(libc::EOPNOTSUPP).because("this context takes no such operation");
        self.takes(side).then_some(()).ok_or_else(wrong)
    }

    fn route<'a>(&self, state: &'a mut State) -> Result<&'a mut crate::state::Route> {
        let route = self.enabled()?.route.ok_or(Errno::BAD_STATE)?;
        state.extras().1.router.get(route)
    }

    /// Where this post is reported. Deferred work tells its endpoint only if it is asked to.
    pub(super) fn ticket_for(&self, kind: Counted, post: Post) -> Result<Ticket> {
        let mut ticket = self.ticket(self.enabled()?, kind);
        ticket.wants_entry = post.has(FI_COMPLETION);
        if let Some(work) = post.work.get() {
            let counter = (!work.completion_cntr.is_null())
                .then(|| Counter::handle_in(&self.domain, work.completion_cntr))
                .transpose()?;
            let own = ticket.counters[0].filter(|&own| ticket.wants_entry && Some(own) != counter);
            ticket.counters = [own, counter];
        }
        Ok(ticket)
    }

    /// Deals with the engine's answer to a post.
    #[inline]
    pub(super) fn posted(
        &self,
        state: &mut State,
        answer: Result<Operation, Refused>,
        (kind, peer): (Counted, Option<Peer>),
        post: Post,
    ) -> Result {
        let operation = answer.map_err(|refused| refusal(&mut state.core, refused.error))?;
        if post.has(ROUTED) {
            return self.track(state, operation, (kind, peer), post);
        }
        Ok(())
    }

    #[cold]
    fn track(
        &self,
        state: &mut State,
        operation: Operation,
        (kind, peer): (Counted, Option<Peer>),
        post: Post,
    ) -> Result {
        let blocks = peer.filter(|_| self.is_ordered);
        let ticket = Ticket { blocks, ..self.ticket_for(kind, post)? };
        self.route(state).map(|route| route.track(operation, ticket))
    }

    fn check_inject(&self, len: usize) -> Result {
        let too_long = || Errno(libc::EMSGSIZE).because("an inject is longer than inject_size");
        (len <= self.inject_size).then_some(()).ok_or_else(too_long)
    }

    /// The bytes to send or write. With `FI_INJECT` the caller may reuse its own at once.
    #[inline]
    fn outgoing(&self, parts: &[iovec], post: Post) -> Result<Buffer> {
        if post.has(FI_INJECT) {
            return self.copy_of(parts, post.memory().is_host()).map(Buffer::from);
        }
        post.memory().source(parts)
    }

    pub(super) fn copy_of(&self, parts: &[iovec], is_in_host: bool) -> Result<Vec<u8>> {
        if !is_in_host {
            return Err(Errno::BAD_FLAGS.because("FI_INJECT takes only the host's memory"));
        }
        self.check_inject(total_len(parts)).and_then(|()| gathered(parts))
    }

    pub(super) fn send(
        &self,
        state: &mut State,
        parts: &[iovec],
        to: u64,
        tag: Option<u64>,
        post: Post,
    ) -> Result {
        let ends = self.ends(state, to, post)?;
        let (tag, buffer) = (ends.tag(tag)?, self.outgoing(parts, post)?);
        let answer = state.core.send(ends.own.handle, ends.peer, tag, buffer, post.options());
        self.posted(state, answer, (Counted::SENDS, None), post)
    }

    /// Its caller may never poll for it, so it leaves at once or not at all.
    pub(super) fn inject(
        &self,
        state: &mut State,
        part: iovec,
        to: u64,
        tag: Option<u64>,
        post: Post,
    ) -> Result {
        self.check_inject(part.iov_len)?;
        let bytes = part.iov_base.slice(part.iov_len).required()?;
        let ends = self.ends(state, to, post)?;
        let options = Post::plain(Ptr::NULL).with_data(post.data).options();
        let sent =
            state.core.inject_now(ends.own.handle, ends.peer, ends.tag(tag)?, bytes, options);
        sent.map_err(|error| refusal(&mut state.core, error))?;
        if post.has(ROUTED) {
            self.count_inject(state, ends.own, Counted::SENDS);
        }
        Ok(())
    }

    #[cold]
    fn count_inject(&self, state: &mut State, own: &Enabled, kind: Counted) {
        self.ticket(own, kind).count(&mut state.core, false);
    }

    /// For an access whose caller may never poll for it. The first packets to a peer are a
    /// handshake, which would then never finish, so until it has the caller must try again.
    pub(super) fn reach(&self, state: &mut State, to: u64) -> Result {
        let own = self.enabled()?;
        let peer = own.peer(state, to)?;
        let route = state.core.reach(own.handle, peer);
        let route = route.and_then(|route| route.ok_or(NOT_AT_ONCE));
        route.map(drop).map_err(|error| refusal(&mut state.core, error))
    }

    fn remote(&self, target: Target) -> RemoteRegion {
        self.keys.remote(target.key, target.address)
    }

    /// It moves no more than `limit` bytes, which is the length of the remote range.
    pub(super) fn write(
        &self,
        state: &mut State,
        parts: &[iovec],
        (target, limit): (Target, usize),
        post: Post,
    ) -> Result {
        let ends = self.ends(state, target.peer, post)?;
        let (buffer, region) = (self.outgoing(parts, post)?.with_len(limit), self.remote(target));
        let options = ends.write_post(post).options();
        let answer = state.core.write(ends.own.handle, ends.peer, (&region, 0), buffer, options);
        self.posted(state, answer, (Counted::WRITES, Some(ends.peer)), post)
    }

    pub(super) fn inject_write(
        &self,
        state: &mut State,
        part: iovec,
        target: Target,
        post: Post,
    ) -> Result {
        self.check_inject(part.iov_len)?;
        self.reach(state, target.peer)?;
        if post.has(ROUTED) {
            // The router has to see it end.
            let post = Post { flags: post.flags | FI_INJECT, ..post };
            return self.write(state, &[part], (target, usize::MAX), post);
        }
        let (ends, region) = (self.ends(state, target.peer, post)?, self.remote(target));
        let (bytes, options) = (part.iov_base.slice(part.iov_len).required()?, post.options());
        let sent =
            state.core.inject_write(ends.own.handle, ends.peer, (&region, 0), bytes, options);
        sent.map_err(|error| refusal(&mut state.core, error))
    }

    pub(super) fn read(
        &self,
        state: &mut State,
        parts: &[iovec],
        (target, limit): (Target, usize),
        post: Post,
    ) -> Result {
        let ends = self.ends(state, target.peer, post)?;
        let (buffer, region) = (post.memory().target(parts)?.with_len(limit), self.remote(target));
        let options = post.with_data(None).options();
        let answer = state.core.read(ends.own.handle, ends.peer, (&region, 0), buffer, options);
        self.posted(state, answer, (Counted::READS, Some(ends.peer)), post)
    }

    pub(super) fn atomic(
        &self,
        state: &mut State,
        (atomic, kind): (Atomic<'_>, Counted),
        results: &[iovec],
        target: Target,
        post: Post,
    ) -> Result {
        let ends = self.ends(state, target.peer, post)?;
        let (results, region) = (post.memory().target(results)?, self.remote(target));
        let (own, options) = (ends.own.handle, ends.write_post(post).options());
        let answer = state.core.atomic(own, ends.peer, (&region, 0), atomic, results, options);
        self.posted(state, answer, (kind, Some(ends.peer)), post)
    }
}
