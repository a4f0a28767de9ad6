//! A device that records what passes through another.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use cambric_hal::{
    Address, Device, Error, Full, Incarnation, Incident, Instant, Landed, Lent, Memory, OwnRdma,
    Path, PeerSlot, Policy, Rdma, Registration, Route, Sink, Token, Transfer, Verdict, View,
    ViewMut, Wait, WithRdma, ZeroCopy,
};

use super::{Capture, NO_PEER, RECEIVED, SENT};

/// It maps no peer's memory, so that every access shows in the capture. It never reads a payload
/// that is lent or placed, which may be in memory that the CPU cannot touch.
pub(crate) struct Tap<D> {
    device: D,
    capture: Capture,
}

impl<D: Device> Tap<D> {
    pub(crate) fn new(device: D, mut capture: Capture) -> Self {
        capture.endpoint = device.address().incarnation().map_or(0, Incarnation::get);
        capture.note(NO_PEER, format_args!("opened {:?}", device.address()));
        Self { device, capture }
    }
}

impl<D: Device> Device for Tap<D> {
    fn address(&self) -> Address {
        self.device.address()
    }

    fn set_policy(&mut self, policy: Policy) {
        self.device.set_policy(policy);
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        self.capture.note(peer.0, format_args!("dialling {address:?}"));
        let opened = self.device.open(peer, address);
        opened.inspect_err(|cause| self.capture.note(peer.0, format_args!("down: {cause}")))
    }

    fn close(&mut self, peer: PeerSlot) {
        self.capture.note(peer.0, format_args!("closed"));
        self.device.close(peer);
    }

    fn route(&self, peer: PeerSlot) -> Route {
        self.device.route(peer)
    }

    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        self.device.send(peer, header, payload, more)?;
        self.capture.packet(SENT, peer.0, [header.into(), payload], 0);
        Ok(())
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller's promise is passed on.
        let lent = unsafe { self.device.lend(peer, header, payload, local_key, token) }?;
        self.capture.packet(SENT, peer.0, [header.into(), View::EMPTY], payload.len());
        Ok(lent)
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.device.recall(peer, token);
    }

    fn flush(&mut self) {
        self.device.flush();
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        self.device.poll(now, budget, &mut TapSink { sink, capture: &mut self.capture });
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.device.probe(peer);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.device.is_settled(peer)
    }

    fn prepare_wait(&mut self) -> Wait {
        self.device.prepare_wait()
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.device.wait_descriptor()
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it owns the device, and passes on only what that reports.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl<D: Device> Rdma for Tap<D> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.rdma().register(memory) }
    }

    fn deregister(&mut self, local_key: u64) {
        self.device.rdma().deregister(local_key);
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.rdma().transfer(peer, transfer, token) }?;
        let Transfer { direction, len, remote_address, .. } = transfer;
        self.capture
            .note(peer.0, format_args!("device {direction:?} at {remote_address:#x}+{len}"));
        Ok(())
    }

    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        self.device.rdma()?.zero_copy()
    }
}

struct TapSink<'a, S> {
    sink: &'a mut S,
    capture: &'a mut Capture,
}

impl<S> TapSink<'_, S> {
    /// A packet that is left for later is recorded when it comes again.
    fn record(&mut self, peer: u32, packet: View<'_>, verdict: Verdict) -> Verdict {
        if verdict == Verdict::Taken {
            self.capture.packet(RECEIVED, peer, [packet, View::EMPTY], 0);
        }
        verdict
    }
}

impl<S: Sink> Sink for TapSink<'_, S> {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        let slot = self.sink.accept(path);
        match slot {
            Some(peer) => self.capture.note(peer.0, format_args!("accepted {path}")),
            None => self.capture.note(NO_PEER, format_args!("no room for {path}")),
        }
        slot
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        let verdict = self.sink.packet(from, packet);
        self.record(from.0, packet, verdict)
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        let verdict = self.sink.unidentified(packet);
        self.record(NO_PEER, packet, verdict)
    }

    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        let mut filled = 0;
        self.sink.place(from, header, offset, len, |room| {
            filled = fill(room);
            filled
        });
        if filled > 0 {
            self.capture.packet(RECEIVED, from.0, [header.into(), View::EMPTY], filled);
        }
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        let verdict = self.sink.immediate(from, data, len);
        if verdict == Verdict::Taken {
            self.capture.note(from.0, format_args!("immediate {data:#x} after {len} bytes"));
        }
        verdict
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        if let Err(cause) = result {
            self.capture.note(NO_PEER, format_args!("a transfer failed: {cause}"));
        }
        self.sink.done(token, result);
    }

    fn landed(&mut self, token: Token, outcome: Result<Landed, Error>) {
        if let Ok(Landed { from, len, .. }) = outcome {
            let peer = from.map_or(NO_PEER, |slot| slot.0);
            self.capture.note(peer, format_args!("{len} bytes landed without a header"));
        }
        self.sink.landed(token, outcome);
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.capture.note(peer.0, format_args!("down: {cause}"));
        self.sink.down(peer, cause);
    }

    fn count(&mut self, incident: Incident) {
        self.capture.note(NO_PEER, format_args!("{incident:?}"));
        self.sink.count(incident);
    }
}
