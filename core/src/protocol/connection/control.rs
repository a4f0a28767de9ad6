//! The control queue, whose packets go ahead of all transfers'.

use cambric_hal::{Capabilities, Device, Error, Full, Incarnation, View};

use super::{Actions, Connection};
use crate::features::{LISTS, RDMA};
use crate::matching::Stored;
use crate::protocol::context::Context;
use crate::protocol::control::{Header, MAX_PAYLOAD};
use crate::protocol::handshake::Reply;
use crate::stats::Stats;
use crate::storage::Queue;
use crate::wire::{self, Control, Features, Hello, Parameters, Refusal, handshake_trigger};

/// A flood of hellos gets no more answers than this at a time.
const MAX_HELLOS: u8 = 4;

#[derive(Debug, Default)]
pub(super) struct ControlQueue {
    packets: Queue,
    hellos: u8,
    /// The peer has been told to ask again since the lanes last had a turn.
    pub(super) has_put_off: bool,
}

impl Connection {
    #[inline]
    pub(in crate::protocol) fn queue_control(&mut self, cx: &mut Context<'_>, control: Control) {
        self.queue(cx, Header::Control(control), Stored::default(), 0);
    }

    /// Queues a packet with a copy of `payload`, if there is scratch memory for that.
    pub(in crate::protocol) fn queue_control_with(
        &mut self,
        cx: &mut Context<'_>,
        control: Control,
        payload: View<'_>,
    ) -> Result<(), Error> {
        let (mut stored, scratch) = (Stored::default(), &mut cx.pools.scratch);
        scratch.take(&mut stored, payload.len() as u64).ok_or(Error::Busy("scratch memory"))?;
        scratch.write(&mut stored, 0, payload);
        self.queue(cx, Header::Control(control), stored, payload.len());
        Ok(())
    }

    pub(in crate::protocol) fn queue_hello(&mut self, cx: &mut Context<'_>, reply: Reply) {
        if self.control.hellos < MAX_HELLOS {
            self.queue(cx, Header::Hello(reply), Stored::default(), 0);
        }
    }

    pub(in crate::protocol) fn queue_trigger(&mut self, cx: &mut Context<'_>) {
        self.queue(cx, Header::Trigger, Stored::default(), 0);
    }

    /// Tells the peer that its transfer `id` will not be served. A foreign peer cannot be told.
    pub(super) fn queue_refusal(&mut self, cx: &mut Context<'_>, id: u32, refusal: Refusal) {
        if !self.is_foreign() {
            self.queue_control(cx, Control::Refused { id, refusal });
        }
    }

    /// Queues a packet whose payload is `len` bytes of scratch.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn queue(
        &mut self,
        cx: &mut Context<'_>,
        header: Header,
        mut payload: Stored,
        len: usize,
    ) {
        let Some((handle, packet)) = cx.pools.control.acquire() else {
            cx.pools.scratch.release(&mut payload);
            return self.doom(cx, Error::Limit("answers queued for peers that do not read them"));
        };
        packet.header = header;
        packet.payload = payload;
        packet.len = len;
        self.control.hellos += u8::from(matches!(header, Header::Hello(_)));
        self.control.packets.push_back(&mut cx.pools.control, handle.index());
        self.schedule(cx);
    }

    #[inline]
    pub(super) fn has_control(&self) -> bool {
        !self.control.packets.is_empty()
    }

    #[inline]
    fn pop_control(&mut self, cx: &mut Context<'_>) {
        if let Some(index) = self.control.packets.pop_front(&mut cx.pools.control) {
            let packet = cx.pools.control.release(index);
            self.control.has_put_off |= matches!(
                packet.header,
                Header::Control(Control::Refused { refusal: Refusal::Retry, .. })
            );
            self.control.hellos -= u8::from(matches!(packet.header, Header::Hello(_)));
            cx.pools.scratch.release(&mut packet.payload);
        }
    }

    pub(in crate::protocol) fn drop_control(&mut self, cx: &mut Context<'_>) {
        while self.has_control() {
            self.pop_control(cx);
        }
    }

    #[inline]
    pub(super) fn send_queued_control(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
    ) -> Result<(), Full> {
        while let Some(index) = self.control.packets.front() {
            let packet = &cx.pools.control[index];
            match (packet.header, cx.pools.scratch.contiguous(&packet.payload, packet.len)) {
                (Header::Control(control), Some(payload)) => {
                    self.send_control(&mut cx.endpoint.stats, link, control, payload.into())
                }
                (Header::Control(control), None) => {
                    self.send_long_control(cx, link, index, control)
                }
                (Header::Hello(reply), _) => self.send_hello(cx, link, reply),
                (Header::Trigger, _) => self.send_trigger(cx, link),
            }?;
            self.pop_control(cx);
        }
        Ok(())
    }

    pub(super) fn send_control(
        &self,
        stats: &mut Stats,
        link: &mut impl Device,
        control: Control,
        payload: View<'_>,
    ) -> Result<(), Full> {
        self.send_packet(stats, link, control.emit(self.remote.outbound).as_bytes(), payload)
    }

    /// Sends a packet that the turn's flush will follow.
    #[inline(never)]
    pub(super) fn send_packet(
        &self,
        stats: &mut Stats,
        link: &mut impl Device,
        header: &[u8],
        payload: View<'_>,
    ) -> Result<(), Full> {
        link.send(self.peer_slot(), header, payload, true)?;
        stats.count_sent(payload.len());
        Ok(())
    }

    #[inline(never)]
    fn send_long_control(
        &self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        index: u32,
        control: Control,
    ) -> Result<(), Full> {
        let (packet, mut payload) = (&cx.pools.control[index], [0; MAX_PAYLOAD]);
        let payload = &mut payload[..packet.len];
        cx.pools.scratch.read(&packet.payload, 0, payload);
        self.send_control(&mut cx.endpoint.stats, link, control, (&*payload).into())
    }

    #[cold]
    fn send_trigger(&self, cx: &mut Context<'_>, link: &mut impl Device) -> Result<(), Full> {
        let own = &cx.endpoint.address;
        let Some(raw) =
            self.offers(Capabilities::FOREIGN_PEERS).then(|| own.to_efa_bytes()).flatten()
        else {
            return Ok(());
        };
        let mut header = wire::Header::new();
        handshake_trigger(
            &raw,
            !matches!(own.identity(), cambric_hal::Path::Efa { .. }),
            &mut header,
        );
        self.send_packet(&mut cx.endpoint.stats, link, header.as_bytes(), View::EMPTY)
    }

    #[cold]
    fn send_hello(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        reply: Reply,
    ) -> Result<(), Full> {
        let (mut header, address) = (wire::Header::new(), self.path.address);
        self.compose_handshake(cx, reply).emit(&mut header);
        // On EFA an answer reaches only the incarnation whose Q_Key it carries.
        let is_on_efa = RDMA && cx.endpoint.address.to_efa_bytes().is_some();
        let other = reply.to.filter(|&to| is_on_efa && Some(to) != address.incarnation());
        let other = other.map(|other| address.with_incarnation(other));
        let other = other.filter(|other| link.open(self.peer_slot(), other).is_ok());
        let sent = self.send_packet(&mut cx.endpoint.stats, link, header.as_bytes(), View::EMPTY);
        match other {
            Some(other) if !self.state.is_established() => self.path.address = other,
            Some(_) if link.open(self.peer_slot(), &address).is_err() => {
                self.request(cx, Actions::OPEN)
            }
            _ => {}
        }
        sent
    }

    fn compose_handshake(&self, cx: &Context<'_>, reply: Reply) -> wire::Handshake {
        let (address, route, limits) = (cx.endpoint.address, &self.path.route, &cx.pools.limits);
        let mut features = Features::RECEIPTS | Features::CONNID | Features::READ_DECLINE;
        features.set(Features::DEVICE_READ, self.offers(Capabilities::READ));
        features.set(
            Features::DEVICE_WRITE,
            self.offers(Capabilities::WRITE | Capabilities::WRITE_IMMEDIATE),
        );
        features.set(
            Features::UNSOLICITED_IMMEDIATES,
            self.offers(Capabilities::UNSOLICITED_IMMEDIATES),
        );
        let parameters = Parameters {
            max_packet: u32::try_from(route.max_packet).unwrap_or(u32::MAX),
            eager_bytes: cx.eager_bytes(),
            accesses: limits.accesses_per_peer,
            takes_lists: LISTS,
        };
        let Reply { kind, token, echo, is_sole, .. } = reply;
        let is_final = reply.is_final && self.path.is_stream;
        let hello = Hello { kind, is_sole, is_final, token, echo, parameters, address };
        wire::Handshake {
            features,
            connid: address.incarnation().map_or(0, Incarnation::get),
            host_id: route.host_id,
            device_version: route.device_version,
            landing: cx.endpoint.landing(),
            hello: (!self.is_foreign()).then_some(Ok(hello)),
        }
    }
}
