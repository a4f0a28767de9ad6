//! Answers peers' dials, on whichever thread takes their datagrams.
//!
//! Each peer is given a secret ticket over the reliable link. A call without one is ignored.

use core::mem;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cambric_hal::{Error, Path, PeerSlot};

use super::call::{Call, CallBytes, Step};
use super::pair::{Pair, Pairs, Terminal};
use crate::object::Origin;

/// What a port's connections share with its datagram queue pair.
pub(in crate::infiniband) struct Listener {
    pub(super) pairs: Pairs,
    callers: Mutex<Callers>,
    /// These three spare a poll the lock.
    count: AtomicU32,
    has_outgoing: AtomicBool,
    has_news: AtomicBool,
    origin: Origin,
}

#[derive(Default)]
pub(super) struct Callers {
    by_ticket: HashMap<u64, Caller>,
    /// Whose each serving queue pair is.
    writers: HashMap<u32, PeerSlot>,
    /// Pairs that serve no more. They are kept until their immediates have been taken.
    retired: Vec<Pair>,
    /// The last answer from each peer to a dial of ours, with its serial number.
    answers: HashMap<PeerSlot, (u32, Step)>,
    outgoing: Vec<(Path, CallBytes)>,
}

struct Caller {
    slot: PeerSlot,
    path: Path,
    /// Of its last dial.
    serial: u32,
    /// What that was answered, unless the peer has hung up since.
    answer: Option<Step>,
    pair: Option<Pair>,
}

impl Listener {
    pub(super) fn new(pairs: Pairs) -> Self {
        let (callers, count, has_outgoing, has_news) = Default::default();
        Self { pairs, callers, count, has_outgoing, has_news, origin: Origin::here() }
    }

    /// `None` in a forked child, where the lock may be held for ever.
    pub(super) fn callers(&self) -> Option<MutexGuard<'_, Callers>> {
        let lock = || self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        (!self.origin.is_inherited()).then(lock)
    }

    /// How many peers have a ticket.
    #[inline]
    pub(in crate::infiniband) fn peers(&self) -> u32 {
        self.count.load(Relaxed)
    }

    /// Whether there may be answers or retired pairs.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    pub(super) fn admit(&self, ticket: u64, slot: PeerSlot, path: Path) {
        let Some(mut callers) = self.callers() else { return };
        callers
            .by_ticket
            .insert(ticket, Caller { slot, path, serial: 0, answer: None, pair: None });
        self.count.store(callers.by_ticket.len() as u32, Relaxed);
    }

    /// Ends a peer's access at once.
    pub(super) fn expel(&self, ticket: u64) {
        let Some(mut guard) = self.callers() else { return };
        let Callers { by_ticket, writers, retired, answers, .. } = &mut *guard;
        let Some(caller) = by_ticket.remove(&ticket) else { return };
        let is_its = |pair: &mut Pair| writers.get(&pair.terminal.qpn) == Some(&caller.slot);
        let pairs: Vec<_> = retired.extract_if(.., is_its).chain(caller.pair).collect();
        pairs.iter().for_each(|pair| _ = writers.remove(&pair.terminal.qpn));
        answers.remove(&caller.slot);
        self.count.store(by_ticket.len() as u32, Relaxed);
        self.has_news.fetch_or(!pairs.is_empty(), Relaxed);
    }

    /// The peer has given back the connection with this serial number.
    pub(super) fn hang_up(&self, ticket: u64, serial: u32) {
        let Some(mut guard) = self.callers() else { return };
        let Callers { by_ticket, retired, .. } = &mut *guard;
        if let Some(caller) = by_ticket.get_mut(&ticket).filter(|caller| caller.serial <= serial) {
            caller.serial = serial;
            caller.answer = None;
            retired.extend(caller.pair.take());
            self.has_news.store(true, Relaxed);
        }
    }

    /// Destroys the retired pairs, and hands over the answers.
    pub(super) fn take_news(&self, callers: &mut Callers) -> HashMap<PeerSlot, (u32, Step)> {
        self.has_news.store(false, Relaxed);
        for pair in callers.retired.drain(..) {
            callers.writers.remove(&pair.terminal.qpn);
        }
        mem::take(&mut callers.answers)
    }

    pub(super) fn send(&self, to: Path, call: Call) {
        if let Some(mut callers) = self.callers() {
            callers.outgoing.push((to, call.emit()));
            self.has_outgoing.store(true, Relaxed);
        }
    }

    /// The calls to send. One that is lost is made again.
    #[inline]
    pub(in crate::infiniband) fn take_outgoing(&self) -> Option<Vec<(Path, CallBytes)>> {
        let mut callers = self.has_outgoing.load(Relaxed).then(|| self.callers())??;
        self.has_outgoing.store(false, Relaxed);
        Some(mem::take(&mut callers.outgoing))
    }

    #[cold]
    pub(in crate::infiniband) fn receive(&self, datagram: &[u8]) {
        if let Some((to, reply)) = Call::parse(datagram).and_then(|call| self.answer(call)) {
            self.send(to, reply);
        }
    }

    fn answer(&self, call: Call) -> Option<(Path, Call)> {
        let mut guard = self.callers()?;
        let Callers { by_ticket, writers, retired, answers, .. } = &mut *guard;
        let caller = by_ticket.get_mut(&call.ticket)?;
        self.has_news.store(true, Relaxed);
        let Step::Connect(other) = call.step else {
            answers.insert(caller.slot, (call.serial, call.step));
            return None;
        };
        if call.serial > caller.serial {
            retired.extend(caller.pair.take());
            caller.serial = call.serial;
            caller.answer = Some(match self.serve(&caller.path, other) {
                Ok(pair) => {
                    writers.insert(pair.terminal.qpn, caller.slot);
                    Step::Accept(caller.pair.insert(pair).terminal)
                }
                Err(Error::Device { code, .. }) => Step::Refuse(code),
                Err(_) => Step::Refuse(0),
            });
        }
        let step = caller.answer.filter(|_| call.serial == caller.serial)?;
        Some((
            caller.path,
            Call { ticket: call.reply_ticket, reply_ticket: call.ticket, step, ..call },
        ))
    }

    fn serve(&self, path: &Path, other: Terminal) -> Result<Pair, Error> {
        let pair = self.pairs.make(None)?;
        self.pairs.connect(&pair, path, other).map(|()| pair)
    }
}

impl Callers {
    pub(super) fn writer(&self, qpn: u32) -> Option<PeerSlot> {
        self.writers.get(&qpn).copied()
    }
}
