//! Atomics at their target, which applies them in the order posted.

use cambric_hal::{Access, AccessFault, Error, Route, Verdict, View};

use super::Engine;
use super::ordering::sequence;

use super::atomic::{BLOCK, ON_OPAQUE, decode, rights};
use super::transmit::{MAX_NOTE_PAYLOAD, Word};
use crate::events::Counted;
use crate::matching::{Content, Stored};
use crate::memory::{AtomicOp, Datatype, apply};
use crate::wire::{AtomicRequest, Control, Iovs};

/// Where a request's payload is.
#[derive(Clone, Copy)]
enum Payload<'a> {
    Packet(View<'a>),
    Stored { arrival: u32, start: usize, len: usize },
}

impl Engine {
    pub(super) fn on_atomic(
        &mut self,
        session: u32,
        request: AtomicRequest,
        targets: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let run = self.atomic_run(session);
        match self.ahead(session, run, request.id) {
            Some(0) => {
                self.serve_atomic(
                    session,
                    &request,
                    &Iovs::parse(targets),
                    Payload::Packet(payload),
                );
                self.pass_turn(session, run);
            }
            Some(_) if self.arrivals.find(session, sequence(run, request.id)).is_none() => {
                return self.keep_early_atomic(session, request, targets, payload);
            }
            _ => self.drop_packet(session),
        }
        Verdict::Taken
    }

    #[cold]
    fn keep_early_atomic(
        &mut self,
        session: u32,
        request: AtomicRequest,
        targets: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let (run, len) = (self.atomic_run(session), targets.len() + payload.len());
        let is_foreign = self.sessions[session].is_foreign();
        // Twice the window, since a peer stops counting an atomic that has timed out.
        let is_in_window = is_foreign
            || self.sessions[session].epoch.early[run] / 2 < self.limits.accesses_per_peer;
        let Some(arrival) =
            is_in_window.then(|| self.new_arrival(session, Content::RefusedAtomic)).flatten()
        else {
            return self.no_room(session);
        };
        match self.scratch.take(len as u64) {
            Some(mut stored) => {
                self.scratch.write(&mut stored, 0, targets);
                self.scratch.write(&mut stored, targets.len(), payload);
                let record = &mut self.arrivals[arrival];
                (record.content, record.stored, record.prefix) =
                    (Content::Atomic { request, len: len as u32 }, stored, targets.len() as u8);
            }
            None if is_foreign => {
                self.release_arrival(arrival);
                return Verdict::Later;
            }
            None => self.refuse(session, request.answer_id, Error::Busy("scratch").into()),
        }
        self.open_arrival(arrival, run, request.id, true);
        Verdict::Taken
    }

    pub(super) fn serve_stored_atomic(&mut self, arrival: u32) {
        let record = &self.arrivals[arrival];
        if let Content::Atomic { request, len } = record.content {
            let (start, mut targets) = (usize::from(record.prefix), [0; Iovs::MAX_LEN]);
            self.scratch.read(&record.stored, 0, &mut targets[..start]);
            let payload = Payload::Stored { arrival, start, len: len as usize - start };
            self.serve_atomic(
                record.session,
                &request,
                &Iovs::parse(targets[..start].into()),
                payload,
            );
        }
        self.release_arrival(arrival);
    }

    #[inline]
    fn serve_atomic(
        &mut self,
        session: u32,
        request: &AtomicRequest,
        targets: &Iovs,
        payload: Payload<'_>,
    ) {
        let (op, datatype, len, mut results) =
            match self.check_atomic(session, request, targets, payload) {
                Ok(checked) => checked,
                Err(error) => return self.refuse(session, request.answer_id, error.into()),
            };
        let mut at = 0;
        while let Some(iov) = targets.at(at as u64) {
            let count = BLOCK.min(iov.len as usize);
            let [mut operands, mut compares, mut previous] = [[0; BLOCK]; 3];
            self.read_payload(payload, at, &mut operands[..count]);
            let compares = &mut compares[..if request.compares { count } else { 0 }];
            self.read_payload(payload, len + at, compares);
            if let Ok((region, offset)) = self.regions.check(iov, Access::empty()) {
                let memory = self.regions.view_mut(region).skip(offset).take(count);
                if memory.is_empty() {
                    // Memory that is read-only cannot change, so copying it reads it atomically.
                    self.regions.view(region).skip(offset).copy_to(&mut previous[..count]);
                } else {
                    apply(
                        op,
                        datatype,
                        memory,
                        &operands[..count],
                        compares,
                        &mut previous[..count],
                    )
                    .expect("alignment was checked");
                }
            }
            if request.fetches {
                self.scratch.write(&mut results, at, previous[..count].into());
            }
            at += count;
        }
        match request.answer_id {
            Some(recv_id) if request.fetches => self.note_with(
                session,
                Word::Control(Control::AtomicResponse { recv_id, len: len as u64 }),
                results,
                len,
            ),
            Some(send_id) => self
                .note(session, Word::Control(Control::Receipt { send_id, message_id: request.id })),
            None => {}
        }
        let counted = if request.fetches { Counted::REMOTE_READS } else { Counted::REMOTE_WRITES };
        self.count_remote(
            self.sessions[session].endpoint,
            counted,
            if op == AtomicOp::Read { &[] } else { targets.as_slice() },
        );
    }

    /// Checks all of an atomic, and takes room for its results, before any of it is applied.
    #[inline]
    fn check_atomic(
        &mut self,
        session: u32,
        request: &AtomicRequest,
        targets: &Iovs,
        payload: Payload<'_>,
    ) -> Result<(AtomicOp, Datatype, usize, Stored), Error> {
        let (op, datatype) = decode(request)?;
        self.check_targets(session, targets, 0, rights(op, request.fetches))?;
        let longest =
            MAX_NOTE_PAYLOAD.min(self.sessions[session].max_packet().max(Route::MIN_PACKET));
        let len =
            targets.total().and_then(|len| usize::try_from(len).ok()).ok_or(AccessFault::Range)?;
        let carried = match payload {
            Payload::Packet(view) => view.len(),
            Payload::Stored { len, .. } => len,
        };
        let is_short = op != AtomicOp::Read && carried / (1 + usize::from(request.compares)) < len;
        if is_short
            || (request.fetches
                && len > longest - Control::MAX_LEN
                && !self.sessions[session].is_foreign())
            || len > MAX_NOTE_PAYLOAD
        {
            return Err(AccessFault::Range.into());
        }
        for &iov in targets.as_slice() {
            let (region, offset) = self.regions.check(iov, Access::empty())?;
            let extent = self.regions.extent(region);
            if extent.kind().is_some() {
                return Err(ON_OPAQUE);
            }
            let start = extent.skip(offset).start().addr().get();
            if (start | iov.len as usize) & (datatype.size() - 1) != 0 {
                return Err(AccessFault::Alignment.into());
            }
        }
        let results = self
            .scratch
            .take(if request.fetches { len as u64 } else { 0 })
            .ok_or(Error::Busy("scratch"))?;
        Ok((op, datatype, len, results))
    }

    #[inline]
    fn read_payload(&self, payload: Payload<'_>, offset: usize, target: &mut [u8]) {
        match payload {
            _ if target.is_empty() => {}
            Payload::Packet(view) => drop(view.skip(offset).copy_to(target)),
            Payload::Stored { arrival, start, .. } => {
                self.scratch.read(&self.arrivals[arrival].stored, start + offset, target)
            }
        }
    }
}
