//! The life of a send entry: fetched, held back, transmitted, answered, completed.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::mem;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::wire::{Frame, Stream};
use super::{Id, LOCAL_WRITE, Nic};
use crate::entries::{CompletionEntry, READ, SEND, SendEntry, WRITE, status};
use crate::meter::Charge;
use crate::settings::{self, ABSENT_HOST, MAX_MESSAGE, SETTINGS};
use crate::{Gid, violation};

/// How long a card may stay silent. Only that of a stopped process does.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often the card looks at a silent link. A longer gap is its own stop, and no peer's silence.
const GLANCE: Duration = Duration::from_secs(1);
const NOT_READY_PAUSE: Duration = Duration::from_micros(50);
const RETRY_FOR_EVER: u8 = 7;
const MAX_BACKLOG: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Initiator {
    waiting: Vec<Work>,
    links: HashMap<(Gid, u16), Link>,
    last_serial: u64,
}

struct Work {
    port: Id,
    entry: SendEntry,
    due: Instant,
    refusals: u8,
}

struct Link {
    stream: Stream,
    unanswered: HashMap<u64, Work>,
    silence: Duration,
    looked_at: Instant,
}

impl Initiator {
    pub(super) fn deadline(&self) -> Option<Instant> {
        let busy = self.links.values().filter(|link| !link.unanswered.is_empty());
        let timeouts = busy.map(|link| link.looked_at + GLANCE);
        self.waiting.iter().map(|work| work.due).chain(timeouts).min()
    }
}

impl Nic {
    /// Takes the entries that doorbells have announced, and says whether there were any.
    pub(super) fn fetch_sends(&mut self, now: Instant) -> bool {
        let before = self.initiator.waiting.len();
        let mut refused = Vec::new();
        for (&id, port) in &mut self.ports {
            let ring = &port.pair.sends;
            let posted = ring.posted_beyond(port.sends_taken);
            port.sends_unfinished += posted;
            if port.sends_unfinished > ring.entries() {
                violation("a send ring overran");
            } else if posted > 0 && !port.pair.can_send {
                violation("a send was posted before its queue pair was ready");
            }
            // A doorbell that came by a call has been paid for.
            let has_rung = posted > 0 && port.pair.driven_directly;
            let is_refused = has_rung && Charge::Doorbells.pay(1).is_err();
            for _ in 0..posted {
                let entry = ring.take(port.sends_taken);
                if let Err(fault) = entry.check(ring.lap(port.sends_taken), port.pair.max_inline) {
                    violation(format!("a send entry is malformed: {fault}: {entry:x?}"));
                }
                port.sends_taken = port.sends_taken.wrapping_add(1);
                if is_refused {
                    refused.push((id, entry));
                    continue;
                }
                let straggles = SETTINGS.reorder && fastrand::u8(..16) == 0;
                let delay = Duration::from_micros(if straggles { fastrand::u64(..400) } else { 0 });
                self.initiator.waiting.push(Work {
                    port: id,
                    entry,
                    due: now + delay,
                    refusals: 0,
                });
            }
        }
        for (port, entry) in refused {
            self.complete(port, &entry, status::INTERNAL_FAULT);
        }
        self.initiator.waiting.len() > before
    }

    pub(super) fn transmit(&mut self, now: Instant) {
        let waiting = &mut self.initiator.waiting;
        let mut due: Vec<_> = waiting.extract_if(.., |work| work.due <= now).collect();
        if SETTINGS.reorder {
            fastrand::shuffle(&mut due);
        }
        for work in due {
            let (port, entry) = (work.port, work.entry);
            if let Err(status) = self.launch(work, now) {
                self.complete(port, &entry, status);
            }
        }
        self.initiator.links.values_mut().for_each(|link| link.stream.flush());
    }

    fn destination(&self, work: &Work) -> Option<(Gid, u16)> {
        let domain = self.ports.get(&work.port)?.pair.domain;
        Some((self.handles.gid(domain, work.entry.handle)?, work.entry.qpn))
    }

    fn launch(&mut self, work: Work, now: Instant) -> Result<(), u8> {
        let Some(port) = self.ports.get(&work.port) else { return Ok(()) };
        let destination = self.destination(&work).ok_or(status::BAD_HANDLE)?;
        let gid = destination.0;
        let link = self.initiator.links.get(&destination);
        if link.is_some_and(|link| link.stream.backlog() > MAX_BACKLOG) {
            self.initiator.waiting.push(Work { due: now + Duration::from_millis(1), ..work });
            return Ok(());
        }
        let payload = self.gather(port.pair.domain, &work.entry)?;
        let link = match self.initiator.links.entry(destination) {
            Entry::Occupied(link) => link.into_mut(),
            Entry::Vacant(place) => {
                let stream = dial(&gid, work.entry.qpn)?;
                let silence = Duration::ZERO;
                place.insert(Link { stream, unanswered: HashMap::new(), silence, looked_at: now })
            }
        };
        if link.unanswered.is_empty() {
            (link.silence, link.looked_at) = (Duration::ZERO, now);
        }
        self.initiator.last_serial += 1;
        let frame = Frame {
            serial: self.initiator.last_serial,
            source: port.pair.gid,
            source_qpn: port.qpn,
            unsolicited: port.pair.unsolicited.into(),
            work: work.entry,
            ..Frame::default()
        };
        link.stream.queue(frame, &payload);
        link.unanswered.insert(frame.serial, work);
        if SETTINGS.trace {
            let (from, to, front) = (port.qpn, frame.work.qpn, &payload[..payload.len().min(64)]);
            let front: String = front.iter().map(|byte| format!("{byte:02x}")).collect();
            let (id, kind, len) = (frame.work.id, frame.work.kind, payload.len());
            let (here, there) = (SETTINGS.host, format!("{}/{}", gid[14], gid[15]));
            eprintln!("soft-efa: {here}.{from} > {there}.{to} #{id} {kind:#x} {len} {front}");
        }
        Ok(())
    }

    /// The bytes that an entry sends.
    fn gather(&self, domain: Id, entry: &SendEntry) -> Result<Vec<u8>, u8> {
        let limit = match entry.operation() {
            SEND if entry.is_inline() => {
                return Ok(entry.as_bytes()[SendEntry::BODY..][..entry.count.into()].to_vec());
            }
            SEND => MAX_MESSAGE as u64,
            READ if SETTINGS.read => SETTINGS.max_rdma.into(),
            WRITE if SETTINGS.write => SETTINGS.max_rdma.into(),
            _ => return Err(status::UNSUPPORTED),
        };
        if entry.buffers().iter().map(|buffer| u64::from(buffer.len)).sum::<u64>() > limit {
            return Err(status::TOO_LONG);
        }
        let mut payload = Vec::new();
        let allowed = entry.buffers().iter().all(|&buffer| match entry.operation() {
            READ => self.memory.allows(domain, buffer, LOCAL_WRITE),
            _ => self.memory.read(domain, buffer, 0, &mut payload),
        });
        allowed.then_some(payload).ok_or(status::BAD_LOCAL_KEY)
    }

    pub(super) fn collect_replies(&mut self, ready: &HashSet<RawFd>, now: Instant) {
        let mut links = mem::take(&mut self.initiator.links);
        links.retain(|&destination, link| {
            link.silence += (now - mem::replace(&mut link.looked_at, now)).min(GLANCE);
            if ready.contains(&link.stream.descriptor()) {
                link.silence = Duration::ZERO;
                for (reply, payload) in link.stream.receive() {
                    let work = link.unanswered.remove(&reply.serial);
                    let work = work.unwrap_or_else(|| violation("a reply has no request"));
                    self.answered(work, reply.status, &payload, now);
                }
            }
            if link.stream.has_ended {
                // The number may have a new owner by now, so ask again.
                self.initiator.waiting.extend(link.unanswered.drain().map(|(_, work)| work));
                return false;
            }
            if link.unanswered.is_empty() || link.silence < PATIENCE {
                return true;
            }
            // What waits behind it has been as long without an answer.
            let (behind, others) = mem::take(&mut self.initiator.waiting)
                .into_iter()
                .partition(|work| self.destination(work) == Some(destination));
            self.initiator.waiting = others;
            for work in link.unanswered.values().chain::<&Vec<_>>(&behind) {
                self.complete(work.port, &work.entry, status::STOPPED_ANSWERING);
            }
            false
        });
        self.initiator.links = links;
    }

    fn answered(&mut self, work: Work, mut status: u8, payload: &[u8], now: Instant) {
        let Some(port) = self.ports.get(&work.port) else { return };
        let retries = port.pair.not_ready_retries;
        if status == status::NOT_READY && (work.refusals < retries || retries == RETRY_FOR_EVER) {
            let refusals = work.refusals.saturating_add(1);
            let due = now + NOT_READY_PAUSE * u32::from(refusals);
            return self.initiator.waiting.push(Work { due, refusals, ..work });
        }
        if (status, work.entry.operation()) == (status::OK, READ)
            && !self.memory.write(port.pair.domain, work.entry.body[1], LOCAL_WRITE, payload)
        {
            status = status::BAD_LOCAL_KEY;
        }
        self.complete(work.port, &work.entry, status);
    }

    fn complete(&mut self, port: Id, entry: &SendEntry, status: u8) {
        let Some(port) = self.ports.get_mut(&port) else { return };
        port.sends_unfinished -= 1;
        let (id, qpn) = (entry.id, port.qpn);
        if SETTINGS.trace && status != status::OK {
            eprintln!("soft-efa: {}.{qpn} #{id} failed with status {status}", SETTINGS.host);
        }
        let flags =
            CompletionEntry::OF_SEND | entry.operation() << CompletionEntry::OPERATION_SHIFT;
        let completion = CompletionEntry { id, status, flags, qpn, ..CompletionEntry::default() };
        self.queues.entry(port.pair.send_queue).and_modify(|queue| queue.finished.push(completion));
    }
}

fn dial(gid: &Gid, qpn: u16) -> Result<Stream, u8> {
    if settings::locate(gid).is_some_and(|(host, _)| host == ABSENT_HOST) {
        return Err(status::NEVER_ANSWERED);
    }
    Stream::connect(gid, qpn).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => status::NO_SUCH_PAIR,
        _ => violation(format!("cannot connect to a queue pair: {error}")),
    })
}
