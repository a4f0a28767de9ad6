//! An endpoint with one peer, and counts of what is under way between them.

use std::collections::VecDeque;
use std::thread;

use cambric::{
    Address, Atomic, AtomicOp, Buffer, Completion, Domain, Error, Match, OperationKind, Options,
    Peer, ReadyEndpoint, RemoteRegion,
};

use super::buffers::Source;

/// The context of the receive that takes a reply or a region's descriptor, rather than data.
const NOTE: u64 = 1;
/// An end that may share its CPU with the other yields after this many polls.
const POLLS_PER_YIELD: u32 = 64;
const GAVE_UP: Error = Error::Invalid("the far end gave up, and has printed why");

/// A domain with one endpoint.
pub(crate) struct Station {
    pub(crate) domain: Domain,
    pub(crate) own: ReadyEndpoint,
    /// Whether the other end is known to run on another CPU.
    pub(super) has_own_cpu: bool,
}

impl Station {
    pub(super) fn open(config: &cambric::Config, has_own_cpu: bool) -> Result<Self, Error> {
        let mut domain = Domain::new()?;
        let own = domain.open(config)?;
        Ok(Self { domain, own, has_own_cpu })
    }

    pub(super) fn address(&self) -> Result<Address, Error> {
        self.domain.address(self.own.endpoint)
    }
}

pub(super) struct Link<'a> {
    pub(super) station: &'a mut Station,
    pub(super) peer: Peer,
    /// The data buffers that no operation has, oldest first.
    pub(super) spare: &'a mut VecDeque<Buffer>,
    /// The last reply or descriptor.
    pub(super) note: Buffer,
    /// The total length of the data received.
    pub(super) received_bytes: u64,
    /// What the last fetch-and-add found.
    pub(super) fetched: Option<u64>,
    unfinished: usize,
    inject_bytes: usize,
}

impl<'a> Link<'a> {
    pub(super) fn new(
        station: &'a mut Station,
        peer: Peer,
        spare: &'a mut VecDeque<Buffer>,
    ) -> Self {
        let inject_bytes = station.domain.limits().inject_bytes as usize;
        let note = vec![0; RemoteRegion::LEN].into();
        Self {
            station,
            peer,
            spare,
            note,
            received_bytes: 0,
            fetched: None,
            unfinished: 0,
            inject_bytes,
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, wanted: Match) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        let buffer = self.spare.pop_front().unwrap_or_default();
        domain.receive(own.endpoint, wanted, buffer, Options::new())?;
        self.unfinished += 1;
        Ok(())
    }

    pub(super) fn receive_note(&mut self, tag: u64) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        let (wanted, buffer) = (Match::tag(tag).from(self.peer), std::mem::take(&mut self.note));
        domain.receive(own.endpoint, wanted, buffer, Options::new().context(NOTE))?;
        self.unfinished += 1;
        Ok(())
    }

    pub(super) fn await_note(&mut self, tag: u64) -> Result<(), Error> {
        self.receive_note(tag)?;
        self.finish()
    }

    #[inline]
    pub(super) fn inject(&mut self, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        loop {
            let Station { domain, own, .. } = self.station;
            match domain.inject(own.endpoint, self.peer, tag, bytes, Options::new()) {
                Err(Error::Busy(_)) => self.make_room()?,
                outcome => return outcome,
            }
        }
    }

    #[cold]
    fn make_room(&mut self) -> Result<(), Error> {
        if !self.station.has_own_cpu {
            thread::yield_now();
        }
        self.station.domain.poll();
        while let Some(done) = self.station.domain.next_completion(self.station.own.completions)? {
            self.account_for(done)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn send(&mut self, tag: u64, bytes: &Source) -> Result<(), Error> {
        if bytes.as_ref().len() <= self.inject_bytes {
            return self.inject(tag, bytes.as_ref());
        }
        self.send_long(tag, bytes.clone())
    }

    fn send_long(&mut self, tag: u64, bytes: Source) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        domain.send(own.endpoint, self.peer, tag, bytes, Options::new())?;
        self.unfinished += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn put(&mut self, region: &RemoteRegion) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        let buffer = self.spare.pop_front().unwrap_or_default();
        domain.write(own.endpoint, self.peer, (region, 0), buffer, Options::new())?;
        self.unfinished += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn get(&mut self, region: &RemoteRegion) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        let buffer = self.spare.pop_front().unwrap_or_default();
        domain.read(own.endpoint, self.peer, (region, 0), buffer, Options::new())?;
        self.unfinished += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn fetch_add(&mut self, region: &RemoteRegion) -> Result<(), Error> {
        let Station { domain, own, .. } = self.station;
        let (add, nothing) = (Atomic::fetch(AtomicOp::Sum, &[1_u64]), Buffer::empty());
        domain.atomic(own.endpoint, self.peer, (region, 0), add, nothing, Options::new())?;
        self.unfinished += 1;
        Ok(())
    }

    /// Takes completions, and polls, until nothing is under way.
    pub(super) fn finish(&mut self) -> Result<(), Error> {
        self.finish_beside(|| ())
    }

    /// As [`finish`](Self::finish), with other work to do at each poll.
    #[inline]
    pub(super) fn finish_beside(&mut self, mut work: impl FnMut()) -> Result<(), Error> {
        let mut polls = 0_u32;
        while self.unfinished > 0 {
            let Station { domain, own, has_own_cpu } = self.station;
            if let Some(done) = domain.next_completion(own.completions)? {
                self.account_for(done)?;
                continue;
            }
            work();
            domain.poll();
            polls = polls.wrapping_add(1);
            if !*has_own_cpu && polls.is_multiple_of(POLLS_PER_YIELD) {
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Runs `work`, which would otherwise wait for ever for a peer that is dead, or that has sent
    /// an untagged message to say that it gives up.
    pub(super) fn watching<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Station { domain, own, .. } = self.station;
        let farewell = Match::untagged().from(self.peer);
        let watch = domain.await_message(own.endpoint, farewell, Options::new())?;
        let result = work(self);
        let Station { domain, own, .. } = self.station;
        let left = Vec::from_iter(domain.pending(own.endpoint)?.filter(|it| it.peer.is_none()));
        left.iter().for_each(|receive| _ = domain.cancel(receive.operation));
        domain.cancel(watch);
        while domain.next_completion(own.completions)?.is_some() {}
        result
    }

    #[inline(always)]
    fn account_for(&mut self, done: Completion) -> Result<(), Error> {
        done.result?;
        match done.kind {
            OperationKind::Peek => return Err(GAVE_UP),
            OperationKind::Receive if done.context == NOTE => self.note = done.buffer,
            OperationKind::Receive | OperationKind::Read | OperationKind::Write => {
                self.received_bytes += done.len as u64;
                self.spare.push_back(done.buffer);
            }
            OperationKind::Fetch => self.fetched = done.data,
            _ => {}
        }
        self.unfinished -= 1;
        Ok(())
    }
}
