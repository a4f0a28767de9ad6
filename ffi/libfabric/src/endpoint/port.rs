//! An endpoint's life: bound to what it uses, enabled, and closed.

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cambric::{Address, AddressVector, Binding, CompletionQueue, Counted, EndpointKind};
use cambric::{Error, Instant, Stats};

use super::passive::{Passive, Request};
use super::socket::{Socket, Started};
use crate::abi::*;
use crate::completions::Completions;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::events::{Events, Source};
use crate::info::ACCESS_ORDERS;
use crate::keys::Keys;
use crate::object::{Held, Identity};
use crate::state::{Lane, MAX_LANES, Member, Peers, Queue, State, Ticket};
use crate::state::{ROUTED, SHARED, USES_DESCRIPTORS};
use crate::status::{Errno, Required, Result};
use crate::sync::lock;
use crate::vector::Vector;

const MIN_MULTI_RECV: usize = 16 << 10;
/// How long sends have to finish, and then how long a device has to let go of those that have not.
const LINGER: Duration = cambric::Domain::LINGER;
const RELEASE: Duration = Duration::from_secs(1);
const COUNTED: [(u64, Counted); 6] = [
    (FI_SEND, Counted::SENDS),
    (FI_RECV, Counted::RECEIVES),
    (FI_WRITE, Counted::WRITES),
    (FI_READ, Counted::READS),
    (FI_REMOTE_WRITE, Counted::REMOTE_WRITES),
    (FI_REMOTE_READ, Counted::REMOTE_READS),
];
const REMOTE: Counted = Counted::REMOTE_WRITES.union(Counted::REMOTE_READS);

/// Indexes what an endpoint has two of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Send,
    Receive,
}

impl Side {
    pub(super) const BOTH: [(Self, u64); 2] = [(Self::Send, FI_SEND), (Self::Receive, FI_RECV)];
}

/// Which of libfabric's kinds of `fid_ep` it is.
pub(super) enum Role {
    Endpoint,
    /// It has an address, and only its contexts post. It has this many on each side.
    Scalable([usize; 2]),
    /// A context of this scalable endpoint.
    Context(Arc<Port>, Side, Lane),
    SharedReceive,
}

/// What posts read needs no lock.
pub(super) struct Port {
    pub(super) enabled: OnceLock<Enabled>,
    /// What each side adds to its callers' flags, such as `FI_COMPLETION` unless that is selective.
    implied_flags: [AtomicU64; 2],
    pub(super) min_multi_recv: AtomicUsize,
    pub(super) inject_size: usize,
    pub(super) heeds_source: bool,
    /// The bytes at the front of each message's buffer that are no part of the message.
    pub(super) prefix: usize,
    /// The shared context that takes its receives.
    pub(super) shared: OnceLock<u64>,
    pub(super) is_ordered: bool,
    pub(super) keys: Keys,
    takes_deferred_work: bool,
    /// No other has it, and it is not zero.
    pub(super) number: u64,
    pub(super) kind: u32,
    pub(super) role: Role,
    pub(super) setup: Mutex<Setup>,
    pub(super) domain: Arc<Held<Domain>>,
}

/// An endpoint that the engine has.
#[derive(Clone)]
pub(super) struct Enabled {
    pub(super) handle: cambric::Endpoint,
    pub(super) peers: Peers,
    /// A connected endpoint has none.
    pub(super) vector: Option<AddressVector>,
    pub(super) context_bits: u32,
    /// If the router reports its operations.
    pub(super) route: Option<CompletionQueue>,
    pub(super) queues: [Option<Arc<Queue>>; 2],
    counters: Vec<(cambric::Counter, Counted)>,
}

pub(super) struct Setup {
    pub(super) socket: Socket,
    pub(super) events: Option<Arc<Held<Events>>>,
    /// The request that it was opened to accept.
    pub(super) request: Option<Arc<Held<Request>>>,
    pub(super) peer: Option<Address>,
    queues: [Option<Arc<Queue>>; 2],
    vector: Option<Arc<Held<Vector>>>,
    counters: Vec<(cambric::Counter, Counted)>,
    /// What it is bound to, which cannot close before it.
    bound: Vec<Arc<dyn Any + Send + Sync>>,
    /// Its endpoint in the engine, and the `fid` that its events name. A context has none.
    started: Option<(Started, usize)>,
}

impl Setup {
    fn new(socket: Socket, request: Option<Arc<Held<Request>>>) -> Self {
        let (queues, counters, bound) = Default::default();
        let (events, peer, vector, started) = Default::default();
        Self { socket, events, request, peer, queues, vector, counters, bound, started }
    }
}

fn set<T>(place: &mut Option<T>, value: T) -> Result {
    let taken = || Errno::INVALID.because("the endpoint already has a binding of this kind");
    place.is_none().then(|| *place = Some(value)).ok_or_else(taken)
}

impl Port {
    pub(super) fn new(domain: &Held<Domain>, info: &fi_info, role: Role) -> Result<Self> {
        let fi_ep_attr { kind, msg_prefix_size, .. } = *info.ep_attr.get().required()?;
        if ![FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM].contains(&kind) {
            return Err(Errno::INVALID.because("the endpoint's type is unknown"));
        }
        let request = Held::<Request>::recognise(info.handle).map(Held::share);
        let mut socket = match Held::<Passive>::recognise(info.handle) {
            Some(passive) => passive.give_up_socket()?,
            None => Socket::new(domain, info)?,
        };
        if request.is_some() {
            // The listener has the port in `info`.
            socket.config.ip.port = 0;
        }
        // Open MPI opens one domain for two of its parts, each with an mr_mode of its own.
        let keys = info.domain_attr.get().map(|attributes| Keys::of(attributes.mr_mode));
        let orders = info.tx_attr.get().map_or(0, |attributes| attributes.msg_order);
        Ok(Self {
            heeds_source: info.caps & FI_DIRECTED_RECV != 0 && kind != FI_EP_MSG,
            prefix: if info.mode & FI_MSG_PREFIX == 0 { 0 } else { msg_prefix_size },
            keys: if keys == Some(Keys::Device) { Keys::Device } else { domain.keys },
            is_ordered: orders & ACCESS_ORDERS != 0,
            kind,
            ..Self::with_caps(domain, info.caps, role, Setup::new(socket, request))
        })
    }

    pub(super) fn shared_receive(domain: &Held<Domain>, caps: u64) -> Result<Self> {
        let setup = Setup::new(Socket::new(domain, &fi_info::default())?, None);
        let port = Self::with_caps(domain, caps, Role::SharedReceive, setup);
        port.share_receives_with(port.number)?;
        Ok(port)
    }

    pub(super) fn context(parent: &Arc<Self>, side: Side, index: usize) -> Result<Self> {
        match parent.role {
            Role::Scalable(counts) if index < counts[side as usize].min(MAX_LANES) => {}
            Role::Scalable(_) => return Err(Errno::INVALID.because("no context has this index")),
            _ => return Err(Errno::NOT_OFFERED.because("the endpoint is not scalable")),
        }
        let setup = Setup::new(Socket::new(&parent.domain, &fi_info::default())?, None);
        let role = Role::Context(parent.clone(), side, Lane(index as u8));
        Ok(Self {
            implied_flags: Side::BOTH.map(|(side, _)| parent.implied_flags(side).into()),
            heeds_source: parent.heeds_source,
            prefix: parent.prefix,
            is_ordered: parent.is_ordered,
            keys: parent.keys,
            kind: parent.kind,
            ..Self::with_caps(&parent.domain, 0, role, setup)
        })
    }

    fn with_caps(domain: &Held<Domain>, caps: u64, role: Role, setup: Setup) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        let implied = if caps & FI_HMEM == 0 { 0 } else { USES_DESCRIPTORS };
        Self {
            enabled: OnceLock::new(),
            implied_flags: [implied.into(), implied.into()],
            min_multi_recv: MIN_MULTI_RECV.into(),
            inject_size: domain.settings.limits.inject_bytes as usize,
            heeds_source: caps & FI_DIRECTED_RECV != 0 && !domain.has_connections,
            prefix: 0,
            shared: OnceLock::new(),
            is_ordered: false,
            keys: domain.keys,
            takes_deferred_work: caps & FI_TRIGGER != 0,
            number: NUMBERS.fetch_add(1, Relaxed),
            kind: FI_EP_RDM,
            role,
            setup: setup.into(),
            domain: domain.share(),
        }
    }

    pub(super) fn enabled(&self) -> Result<&Enabled> {
        self.enabled.get().ok_or_else(|| Errno::BAD_STATE.because("the endpoint is not enabled"))
    }

    pub(super) fn implied_flags(&self, side: Side) -> u64 {
        self.implied_flags[side as usize].load(Relaxed)
    }

    /// Whether a post with these flags comes to [`Post::plain`](crate::state::Post::plain).
    pub(super) fn is_plain(&self, side: Side, flags: u64) -> bool {
        (flags | self.implied_flags(side)) & !FI_INJECT_COMPLETE == FI_COMPLETION
    }

    fn imply(&self, side: Side, flags: u64) {
        self.implied_flags[side as usize].fetch_or(flags, Relaxed);
    }

    /// The one that has its address.
    pub(super) fn named(&self) -> &Self {
        if let Role::Context(parent, ..) = &self.role { parent } else { self }
    }

    /// Where one of its operations of this kind is reported, if the router does that.
    pub(super) fn ticket(&self, own: &Enabled, kind: Counted) -> Ticket {
        let side = if kind == Counted::RECEIVES { Side::Receive } else { Side::Send };
        let counter = own.counters.iter().find(|(_, kinds)| kinds.contains(kind));
        Ticket {
            owner: self.number,
            queue: own.queues[side as usize].clone(),
            wants_entry: self.implied_flags(side) & FI_COMPLETION != 0,
            counters: [counter.map(|&(counter, _)| counter), None],
            ..Ticket::default()
        }
    }

    /// Runs a step of binding, and keeps `object` open if it works.
    pub(super) fn bind_to(
        &self,
        object: Arc<dyn Any + Send + Sync>,
        step: impl FnOnce(&mut Setup) -> Result,
    ) -> Result {
        let mut setup = lock(&self.setup);
        if self.enabled.get().is_some() {
            return Err(Errno::BAD_STATE.because("an endpoint is bound before it is enabled"));
        }
        step(&mut setup).map(|()| setup.bound.push(object))
    }

    pub(super) fn share_receives_with(&self, context: u64) -> Result {
        if !matches!(self.role, Role::Endpoint | Role::SharedReceive) {
            return Err(Errno::INVALID.because("a scalable endpoint has contexts of its own"));
        } else if self.prefix > 0 {
            return Err(Errno::INVALID.because("a shared context has no FI_MSG_PREFIX"));
        }
        self.shared.set(context).map_err(|_| Errno::INVALID.because("it has a shared context"))?;
        self.imply(Side::Receive, SHARED);
        Ok(())
    }

    pub(super) fn bind(&self, other: Ptr<fid>, flags: u64) -> Result {
        if let Some(vector) = Held::<Vector>::recognise(other) {
            self.domain.check_owns(&vector.domain)?;
            self.bind_to(vector.share(), |setup| set(&mut setup.vector, vector.share()))
        } else if let Some(queue) = Held::<Events>::recognise(other) {
            self.bind_to(queue.share(), |setup| set(&mut setup.events, queue.share()))
        } else if let Some(counter) = Held::<Counter>::recognise(other) {
            self.domain.check_owns(&counter.domain)?;
            self.bind_to(counter.share(), |setup| self.bind_counter(setup, counter.handle, flags))
        } else if let Some(queue) = Held::<Completions>::recognise(other) {
            self.domain.check_owns(&queue.domain)?;
            self.bind_to(queue.share(), |setup| self.bind_queue(setup, &queue.queue, flags))
        } else {
            Err(Errno::INVALID.because("an endpoint binds to vectors, queues and counters"))
        }
    }

    fn bind_counter(&self, setup: &mut Setup, counter: cambric::Counter, flags: u64) -> Result {
        let kinds = COUNTED.iter().filter(|(flag, _)| flags & flag != 0).map(|&(_, kind)| kind);
        let kinds: Counted = kinds.collect();
        if setup.counters.iter().any(|(_, known)| known.intersects(kinds)) {
            return Err(Errno::INVALID.because("the endpoint already counts one of these kinds"));
        } else if matches!(self.role, Role::Context(..)) && kinds.intersects(REMOTE) {
            return Err(Errno::BAD_FLAGS.because("a scalable endpoint counts accesses as a whole"));
        } else if matches!(self.role, Role::SharedReceive) {
            return Err(Errno::INVALID.because("a shared context's endpoints count its receives"));
        }
        setup.counters.push((counter, kinds));
        Ok(())
    }

    fn bind_queue(&self, setup: &mut Setup, queue: &Arc<Queue>, flags: u64) -> Result {
        for (side, _) in Side::BOTH.into_iter().filter(|(_, flag)| flags & flag != 0) {
            set(&mut setup.queues[side as usize], queue.clone())?;
            self.imply(side, if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 });
        }
        Ok(())
    }

    /// Enabling a context enables its scalable endpoint.
    pub(super) fn enable(&self, identity: Identity) -> Result {
        let mut setup = lock(&self.setup);
        if self.enabled.get().is_some() || matches!(self.role, Role::SharedReceive) {
            return Ok(());
        }
        // A side without a queue reports only errors, and to the other side's.
        let any = setup.queues.iter().flatten().next();
        if any.is_none() && !matches!(self.role, Role::Scalable(_)) {
            return Err(Errno(FI_ENOCQ).because("the endpoint has no completion queue"));
        }
        let queues = setup.queues.each_ref().map(|queue| queue.as_ref().or(any).cloned());
        let own = match &self.role {
            Role::Context(parent, ..) => {
                parent.enable(identity)?;
                let shared = parent.enabled()?.clone();
                // The first that fits is used, so its own come before the whole endpoint's.
                let counters = [&setup.counters[..], &shared.counters].concat();
                Enabled { queues, counters, ..shared }
            }
            _ => self.start(&mut setup, queues, identity)?,
        };
        if let Some(route) = own.route {
            self.domain.lock.enter(|state| self.join_route(state, &own, route))?;
            Side::BOTH.into_iter().for_each(|(side, _)| self.imply(side, ROUTED));
        }
        self.enabled.get_or_init(|| own);
        Ok(())
    }

    fn start(
        &self,
        setup: &mut Setup,
        queues: [Option<Arc<Queue>>; 2],
        identity: Identity,
    ) -> Result<Enabled> {
        let vector = self.check_bindings(setup)?;
        let context_bits = vector.as_ref().map_or(0, |vector| vector.context_bits);
        let route = self.open_route(context_bits)?;
        let [sends, receives] =
            queues.each_ref().map(|queue| route.or(queue.as_ref().map(|queue| queue.handle)));
        let counters = setup.counters.iter().map(|&(counter, kinds)| {
            Binding::Counter(counter, if route.is_some() { kinds & REMOTE } else { kinds })
        });
        let addresses = vector.as_ref().map(|vector| Binding::Addresses(vector.handle));
        let bindings = [sends.map(Binding::Sends), receives.map(Binding::Receives), addresses];
        let bindings: Vec<_> = bindings.into_iter().flatten().chain(counters).collect();
        // Callers count on a datagram waiting for its receive, as it would in a socket's buffer.
        let kind = if vector.is_some() { EndpointKind::Reliable } else { EndpointKind::Connected };
        let started = setup.socket.start(&self.domain, kind, &bindings).inspect_err(|_| {
            let _ = self.domain.lock.enter(|state| close_route(state, route));
        })?;
        setup.started = Some((started, identity.fid));
        if let Some((queue, events)) = started.events.zip(setup.events.as_ref()) {
            let lock = self.domain.lock.clone();
            events.add_source(Source { lock, queue, identity, describe: None, has_ended: false });
        }
        Ok(Enabled {
            handle: started.handle,
            peers: vector.as_ref().map(|vector| vector.peers.clone()).unwrap_or_default(),
            vector: vector.map(|vector| vector.handle),
            context_bits,
            route,
            queues,
            counters: setup.counters.clone(),
        })
    }

    /// Checks that it has an event queue if it connects, and returns its address vector if not.
    fn check_bindings(&self, setup: &mut Setup) -> Result<Option<Arc<Held<Vector>>>> {
        if self.kind != FI_EP_MSG {
            let lacking = || Errno(FI_ENOAV).because("the endpoint has no address vector");
            return setup.vector.clone().map(Some).ok_or_else(lacking);
        }
        setup.events = setup.events.take().or_else(|| lock(&self.domain.events).clone());
        let lacking = || Errno(FI_ENOEQ).because("the endpoint has no event queue");
        setup.events.as_ref().map(|_| None).ok_or_else(lacking)
    }

    fn open_route(&self, context_bits: u32) -> Result<Option<CompletionQueue>> {
        let has_lanes = matches!(self.role, Role::Scalable(_)) || context_bits > 0;
        if !(has_lanes
            || self.prefix > 0
            || self.is_ordered
            || self.takes_deferred_work
            || self.shared.get().is_some())
        {
            return Ok(None);
        }
        self.domain.lock.enter(|state| {
            let (core, extras) = state.extras();
            extras.router.open(core, has_lanes, self.prefix).map(Some)
        })
    }

    fn join_route(&self, state: &mut State, own: &Enabled, queue: CompletionQueue) -> Result {
        let (extras, [sends, receives]) = (state.extras().1, own.queues.clone());
        let route = extras.router.get(queue)?;
        if let Some(queue) = sends.filter(|_| self.takes(Side::Send)) {
            route.add_sender(self.number, queue);
        }
        if let Some(queue) = receives.filter(|_| self.takes(Side::Receive)) {
            route.add_receiver(self.number, self.lane(), queue);
        }
        if let Some(&context) = self.shared.get() {
            let ticket = Ticket { is_shared: true, ..self.ticket(own, Counted::RECEIVES) };
            let member = Member { endpoint: own.handle, vector: own.vector, route: queue, ticket };
            extras.shared.get(context).join(member);
        }
        Ok(())
    }

    /// Whether operations of this side may be posted to it.
    pub(super) fn takes(&self, side: Side) -> bool {
        match self.role {
            Role::Endpoint => true,
            Role::Scalable(_) => false,
            Role::Context(_, own, _) => own == side,
            Role::SharedReceive => side == Side::Receive,
        }
    }

    /// Whether its tags carry a receive context's number.
    pub(super) fn has_lanes(&self) -> bool {
        matches!(self.role, Role::Context(..)) || self.enabled().is_ok_and(|it| it.context_bits > 0)
    }

    pub(super) fn lane(&self) -> Lane {
        if let Role::Context(_, _, lane) = self.role { lane } else { Lane::default() }
    }

    fn discard_work(&self, state: &mut State) {
        state.work().map(|work| work.remove(|_, work| work.ticket.owner == self.number));
    }

    /// Drains the sends and ends the rest, so that every operation has completed when it returns.
    pub(super) fn shut_down(&self, state: &mut State) -> Result {
        let handle = self.enabled()?.handle;
        let is_idle =
            |state: &mut State| state.core.pending(handle).is_ok_and(|mut it| it.next().is_none());
        self.discard_work(state);
        state.core.shut_down(handle, Instant::NEVER)?;
        if let Some(&context) = self.shared.get() {
            let (core, extras) = state.extras();
            extras.shared.get(context).forget_messages(core, handle);
        }
        if state.wait(LINGER, is_idle) {
            return Ok(());
        }
        let unfinished: Vec<_> = state.core.pending(handle)?.collect();
        unfinished.iter().for_each(|it| _ = state.core.abort(it.operation));
        // Only the end of its connection ends a receive that has its message.
        let now = state.core.now();
        state.core.shut_down(handle, now)?;
        let held = || Errno::BUSY.because("the device still has a buffer of the endpoint's");
        state.wait(RELEASE, is_idle).then_some(()).ok_or_else(held)
    }

    /// Drains the sends. What is then unfinished of its own is dropped without a completion.
    pub(super) fn close(&self) -> Result {
        let setup = lock(&self.setup);
        if let Some(((_, fid), events)) = setup.started.zip(setup.events.as_ref()) {
            events.remove_source(fid);
        }
        let closed = self.domain.lock.enter(|state| {
            self.discard_work(state);
            match (self.enabled.get(), setup.started) {
                (Some(own), Some((started, _))) => return self.stop(state, own, started),
                (Some(Enabled { route: Some(route), .. }), None) => {
                    return self.close_context(state, *route);
                }
                _ if self.shared.get() == Some(&self.number) => {
                    let (core, extras) = state.extras();
                    extras.shared.close(core, self.number);
                }
                _ => {}
            }
            Ok(())
        });
        self.domain.lock.wake_sleepers();
        closed
    }

    /// The engine's endpoint lives on, so each operation has to end by itself. Nothing ends a
    /// receive that has its message, and the context stays open for as long as one has its buffer.
    fn close_context(&self, state: &mut State, route: CompletionQueue) -> Result {
        let is_idle = |state: &mut State| {
            let route = state.extras().1.router.get(route);
            route.is_ok_and(|it| it.unfinished(self.number).next().is_none())
        };
        state.extras().1.router.get(route)?.leave(self.number);
        if self.takes(Side::Send) && state.wait(LINGER, is_idle) {
            return Ok(());
        }
        let (core, extras) = state.extras();
        extras.router.get(route)?.unfinished(self.number).for_each(|it| _ = core.abort(it));
        let busy = || Errno::BUSY.because("a context cannot close while a transfer has its buffer");
        let patience = if self.takes(Side::Send) { RELEASE } else { LINGER };
        state.wait(patience, is_idle).then_some(()).ok_or_else(busy)
    }

    fn stop(&self, state: &mut State, own: &Enabled, started: Started) -> Result {
        self.print_stats(&state.core.address(own.handle)?, &state.core.stats(own.handle)?);
        state.run_extras();
        let unfinished: HashSet<_> =
            state.core.pending(own.handle)?.map(|it| it.operation).collect();
        let stopped = started.stop(&mut state.core);
        for queue in own.queues.iter().flatten() {
            queue.set_aside(&mut state.core, |done| {
                done.result != Err(Error::Cancelled) || !unfinished.contains(&done.operation)
            });
        }
        if let Some(&context) = self.shared.get() {
            let (core, extras) = state.extras();
            extras.shared.get(context).leave(core, own.handle);
        }
        close_route(state, own.route).and(stopped)
    }

    fn print_stats(&self, name: &Address, stats: &Stats) {
        let Stats {
            bytes_sent, bytes_received, packets_sent, packets_received, retransmits, ..
        } = stats;
        if self.domain.settings.prints_stats {
            // One write, so that the lines of several ranks do not mix.
            let line = format!(
                "cambric: transport={} bytes_sent={bytes_sent} bytes_received={bytes_received} \
                packets_sent={packets_sent} packets_received={packets_received} \
                retransmits={retransmits} address={}\n",
                self.domain.settings.config.transport,
                name.public(),
            );
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
    }
}

fn close_route(state: &mut State, route: Option<CompletionQueue>) -> Result {
    let Some(route) = route else { return Ok(()) };
    let (core, extras) = state.extras();
    extras.router.close(core, route)
}
