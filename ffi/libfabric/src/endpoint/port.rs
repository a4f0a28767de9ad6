//! An endpoint's life: bound to what it uses, enabled, and closed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use cambric::{Address, Binding, Counted, EndpointKind, EndpointOptions};
use cambric::{Error, EventQueue, Peer, Stats};

use super::Side;
use super::passive::{Passive, Request};
use super::socket::Socket;
use crate::abi::*;
use crate::completions::{Completions, Failure};
use crate::counter::Counter;
use crate::domain::Domain;
use crate::events::{Events, Source};
use crate::gate::lock;
use crate::object::Held;
use crate::status::{Errno, Required, Result};
use crate::vector::{Peers, Vector};

const MIN_MULTI_RECV: usize = 16 << 10;
const COUNTED: [(u64, Counted); 6] = [
    (FI_SEND, Counted::SENDS),
    (FI_RECV, Counted::RECEIVES),
    (FI_WRITE, Counted::WRITES),
    (FI_READ, Counted::READS),
    (FI_REMOTE_WRITE, Counted::REMOTE_WRITES),
    (FI_REMOTE_READ, Counted::REMOTE_READS),
];

/// What posts read needs no lock.
pub(super) struct Port {
    enabled: OnceLock<Enabled>,
    /// `FI_COMPLETION`, on a side where it is not selective.
    implied_flags: [AtomicU64; 2],
    pub(super) min_multi_recv: AtomicUsize,
    pub(super) heeds_source: bool,
    pub(super) kind: u32,
    pub(super) setup: Mutex<Setup>,
    pub(super) domain: Arc<Held<Domain>>,
}

/// An endpoint that the engine has.
pub(super) struct Enabled {
    pub(super) handle: cambric::Endpoint,
    /// Its address vector's. A connected endpoint has none.
    peers: Option<Arc<Peers>>,
}

impl Enabled {
    /// The peer with this address, or a connected endpoint's only one.
    #[inline(always)]
    pub(super) fn peer(&self, core: &cambric::Domain, number: u64) -> Result<Peer> {
        match &self.peers {
            Some(peers) => peers.get(number),
            None => self.connected_peer(core),
        }
    }

    #[cold]
    #[inline(never)]
    fn connected_peer(&self, core: &cambric::Domain) -> Result<Peer> {
        core.connected_peer(self.handle).map_err(|why| Errno(libc::ENOTCONN).because(why))
    }
}

pub(super) struct Setup {
    pub(super) socket: Socket,
    pub(super) queues: [Option<Arc<Held<Completions>>>; 2],
    pub(super) events: Option<Arc<Held<Events>>>,
    /// The request that it was opened to accept.
    pub(super) request: Option<Arc<Held<Request>>>,
    pub(super) peer: Option<Address>,
    vector: Option<Arc<Held<Vector>>>,
    counters: Vec<(Arc<Held<Counter>>, Counted)>,
    /// A connected endpoint's queue in the engine, and the `fid` that its events name.
    source: Option<(EventQueue, usize)>,
}

impl Port {
    pub(super) fn new(domain: &Held<Domain>, info: &fi_info) -> Result<Self> {
        let kind = info.ep_attr.get().required()?.kind;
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
        let (queues, counters) = (Default::default(), Vec::new());
        #[rustfmt::skip]
        let setup = Setup {
            socket, queues, request, counters, events: None, peer: None, vector: None, source: None,
        };
        Ok(Self {
            enabled: OnceLock::new(),
            implied_flags: Default::default(),
            min_multi_recv: MIN_MULTI_RECV.into(),
            heeds_source: info.caps & FI_DIRECTED_RECV != 0 && kind != FI_EP_MSG,
            kind,
            setup: setup.into(),
            domain: domain.share(),
        })
    }

    #[inline(always)]
    pub(super) fn enabled(&self) -> Result<&Enabled> {
        self.enabled.get().ok_or_else(|| Errno::BAD_STATE.because("the endpoint is not enabled"))
    }

    #[inline(always)]
    pub(super) fn implied_flags(&self, side: Side) -> u64 {
        self.implied_flags[side as usize].load(Relaxed)
    }

    pub(super) fn bind(&self, other: Ptr<fid>, flags: u64) -> Result {
        fn set<T>(place: &mut Option<T>, value: T) -> Result {
            let taken =
                || Errno::INVALID.because("the endpoint already has a binding of this kind");
            place.is_none().then(|| *place = Some(value)).ok_or_else(taken)
        }
        let mut setup = lock(&self.setup);
        if self.enabled.get().is_some() {
            Err(Errno::BAD_STATE.because("an endpoint is bound before it is enabled"))
        } else if let Some(vector) = Held::<Vector>::recognise(other) {
            self.domain.check_owns(&vector.domain)?;
            set(&mut setup.vector, vector.share())
        } else if let Some(queue) = Held::<Events>::recognise(other) {
            set(&mut setup.events, queue.share())
        } else if let Some(counter) = Held::<Counter>::recognise(other) {
            self.domain.check_owns(&counter.domain)?;
            let kinds = COUNTED.iter().filter(|(flag, _)| flags & flag != 0).map(|&(_, kind)| kind);
            setup.counters.push((counter.share(), kinds.collect()));
            Ok(())
        } else if let Some(queue) = Held::<Completions>::recognise(other) {
            self.domain.check_owns(&queue.domain)?;
            let implied = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
            Side::BOTH.into_iter().filter(|(_, flag)| flags & flag != 0).try_for_each(
                |(side, _)| {
                    set(&mut setup.queues[side as usize], queue.share())?;
                    self.implied_flags[side as usize].store(implied, Relaxed);
                    Ok(())
                },
            )
        } else {
            Err(Errno::INVALID.because("an endpoint binds to vectors, queues and counters"))
        }
    }

    /// Checks that it has what it needs, and lists that for the engine.
    fn bindings(&self, setup: &mut Setup) -> Result<Vec<Binding>> {
        // A side without a queue reports only errors, and to the other side's.
        let any = setup.queues.iter().flatten().next().cloned();
        let any =
            any.ok_or_else(|| Errno(FI_ENOCQ).because("the endpoint has no completion queue"))?;
        let [sends, receives] =
            setup.queues.each_mut().map(|it| it.get_or_insert(any.clone()).handle);
        let mut bindings = vec![Binding::Sends(sends), Binding::Receives(receives)];
        bindings
            .extend(setup.counters.iter().map(|(it, kinds)| Binding::Counter(it.handle, *kinds)));
        if self.kind == FI_EP_MSG {
            setup.events = setup.events.take().or_else(|| lock(&self.domain.events).clone());
            setup
                .events
                .as_ref()
                .ok_or_else(|| Errno(FI_ENOEQ).because("the endpoint has no event queue"))?;
        } else {
            let lacking = || Errno(FI_ENOAV).because("the endpoint has no address vector");
            bindings.push(Binding::Addresses(setup.vector.as_ref().ok_or_else(lacking)?.table));
        }
        Ok(bindings)
    }

    pub(super) fn enable(&self, identity: (usize, usize)) -> Result<cambric::Endpoint> {
        let mut setup = lock(&self.setup);
        if let Some(enabled) = self.enabled.get() {
            return Ok(enabled.handle);
        }
        // Callers count on a datagram waiting for its receive, as it would in a socket's buffer.
        let kind = match self.kind {
            FI_EP_MSG => EndpointKind::Connected,
            _ => EndpointKind::Reliable,
        };
        let bindings = self.bindings(&mut setup)?;
        let (handle, queue) = start(&self.domain, &mut setup.socket, kind, &bindings)?;
        let vector = setup.vector.as_ref().filter(|_| self.kind != FI_EP_MSG);
        self.enabled.get_or_init(|| Enabled { handle, peers: vector.map(|it| it.peers.clone()) });
        if let Some((queue, events)) = queue.zip(setup.events.clone()) {
            let gate = self.domain.gate.clone();
            events.add_source(Source { gate, queue, identity, template: None, has_ended: false });
            setup.source = Some((queue, identity.0));
        }
        Ok(handle)
    }

    /// Drains the sends. What is then unfinished is dropped without a completion.
    pub(super) fn close(&self) -> Result {
        let setup = lock(&self.setup);
        let Some(&Enabled { handle, .. }) = self.enabled.get() else { return Ok(()) };
        if let Some(((_, fid), events)) = setup.source.zip(setup.events.as_ref()) {
            events.remove_source(fid);
        }
        let name = self.domain.gate.enter(|core| {
            let queues = || setup.queues.iter().flatten();
            let (name, stats) = (core.address(handle)?, core.stats(handle)?);
            queues().for_each(|queue| queue.set_aside(core, |_| true));
            stop(core, handle, setup.source.map(|(queue, _)| queue))?;
            let cancelled = Some(Failure::Operation(Error::Cancelled));
            queues().for_each(|queue| queue.set_aside(core, |entry| entry.failure != cancelled));
            Ok((name, stats))
        });
        self.domain.gate.wake_sleepers();
        name.map(|(name, stats)| self.print_stats(&name, &stats))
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
                retransmits={retransmits} address={name}\n",
                self.domain.settings.config.transport,
            );
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
    }
}

/// Opens and enables an endpoint in the engine. One that has connections gets an event queue there.
pub(super) fn start(
    domain: &Domain,
    socket: &mut Socket,
    kind: EndpointKind,
    bindings: &[Binding],
) -> Result<(cambric::Endpoint, Option<EventQueue>)> {
    let has_connections = matches!(kind, EndpointKind::Connected | EndpointKind::Listener);
    let mut options = EndpointOptions::DEFAULT;
    options.policy = domain.settings.policy;
    options.fail_directed_receives = has_connections || domain.settings.watches_sources;
    let device = socket.take_device(domain)?;
    domain.gate.enter(|core| {
        let handle = core.open_endpoint(device, kind)?;
        let queue = has_connections.then(|| core.open_event_queue()).transpose();
        let started = queue.and_then(|queue| {
            let mut all = bindings.iter().copied().chain(queue.map(Binding::Events));
            all.try_for_each(|binding| core.bind(handle, binding))?;
            core.set_options(handle, options).and_then(|()| core.enable(handle))
        });
        if started.is_err() {
            stop(core, handle, queue.ok().flatten())?;
        }
        Ok((started.map(|()| handle)?, queue?))
    })
}

pub(super) fn stop(
    core: &mut cambric::Domain,
    handle: cambric::Endpoint,
    queue: Option<EventQueue>,
) -> Result {
    match core.close(handle, cambric::Domain::LINGER) {
        Err(Error::TimedOut) => log::warn!("an endpoint closed before its sends had drained"),
        closed => closed?,
    }
    queue.map_or(Ok(()), |queue| Ok(core.close_event_queue(queue)?))
}
