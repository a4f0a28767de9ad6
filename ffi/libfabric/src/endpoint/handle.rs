//! What C holds of an endpoint, and the way from a call to the engine: at once, or at a trigger.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cambric::Counted;

use super::direct::Direct;
use super::port::{Port, Role, Side};
use crate::abi::*;
use crate::buffers::one;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::keys::Keys;
use crate::lock::{DomainLock, Guarded};
use crate::object::{Held, Object, lend};
use crate::state::{
    Entry, Failure, Post, ROUTED, SHARED, State, Ticket, Trigger, USES_DESCRIPTORS, Work,
};
use crate::status::{Errno, Required, Result};

/// The flags that only the provider sets.
const INTERNAL: u64 = ROUTED | SHARED | USES_DESCRIPTORS;
/// The flags that mean nothing among an endpoint's defaults.
const NO_DEFAULTS: u64 = INTERNAL | FI_REMOTE_CQ_DATA;

/// One of C's views of a [`Port`]: the first, or an alias with other default flags.
pub(crate) struct Endpoint {
    pub(super) direct: Guarded<Direct>,
    pub(super) lock: Arc<DomainLock>,
    pub(super) port: Arc<Port>,
    /// The flags of calls that take none.
    defaults: [AtomicU64; 2],
    original: Option<Arc<Held<Endpoint>>>,
}

/// A shared transmit context. Endpoints already share their domain's resources for sending.
pub(super) struct SharedTransmit(pub(super) Arc<Held<Domain>>);

impl Object for SharedTransmit {
    type Face = fid_stx;
    const CLASSES: &[usize] = &[FI_CLASS_STX_CTX];
}

impl Side {
    /// The one side that these flags name, and the rest of them.
    fn named_by(flags: u64) -> Result<(Self, u64)> {
        let found = Self::BOTH.into_iter().find(|(_, flag)| flags & (FI_SEND | FI_RECV) == *flag);
        found.map(|(side, flag)| (side, flags & !flag & !NO_DEFAULTS)).ok_or(Errno::INVALID)
    }
}

impl Endpoint {
    pub(super) fn new(port: Arc<Port>, defaults: [u64; 2]) -> Self {
        let defaults = defaults.map(|flags| AtomicU64::new(flags & !NO_DEFAULTS));
        let direct = Guarded::new(port.domain.lock.clone(), Direct::default());
        Self { direct, lock: port.domain.lock.clone(), port, defaults, original: None }
    }

    pub(super) fn defaults(&self, side: Side) -> u64 {
        self.defaults[side as usize].load(Relaxed)
    }

    pub(crate) fn keys(&self) -> Keys {
        self.port.keys
    }

    pub(crate) fn enabled_in(&self, domain: &Domain) -> Result<cambric::Endpoint> {
        domain.check_owns(&self.port.domain)?;
        Ok(self.port.named().enabled()?.handle)
    }

    pub(super) fn first(this: &Held<Self>) -> &Held<Self> {
        this.original.as_deref().unwrap_or(this)
    }

    pub(super) fn enable(this: &Held<Self>) -> Result {
        this.port.enable(Self::first(this).identity())?;
        this.review()
    }

    fn alias(this: &Held<Self>, wanted: &fi_alias) -> Result {
        let (side, flags) = Side::named_by(wanted.flags)?;
        let defaults =
            Side::BOTH.map(|(own, _)| if own == side { flags } else { this.defaults(own) });
        let original = Some(Self::first(this).share());
        let alias = Self { original, ..Self::new(this.port.clone(), defaults) };
        alias.review()?;
        let face = *this.face().get().required()?;
        Held::publish(alias, face, this.identity().context, wanted.fid.cast())
    }

    /// Called whenever its defaults or its port have changed.
    fn review(&self) -> Result {
        self.direct.renew(|| Direct::of(&self.port, Side::BOTH.map(|(it, _)| self.defaults(it))))
    }

    /// The post of a call that takes no flags.
    pub(super) fn default_post(&self, side: Side, context: Void) -> Post {
        Post::new(self.defaults(side) | self.port.implied_flags(side), context)
    }

    /// The post of a call that has flags of its own.
    pub(super) fn post(&self, side: Side, flags: u64, context: Void, data: u64) -> Result<Post> {
        if flags & (INTERNAL | FI_MULTICAST) != 0 {
            return Err(Errno::BAD_FLAGS.because("an operation has a flag that is not offered"));
        }
        let data = (side == Side::Send && flags & FI_REMOTE_CQ_DATA != 0).then_some(data);
        Ok(Post::new(flags | self.port.implied_flags(side), context).with_data(data))
    }

    /// The post of an inject, which brings no completion and heeds no default.
    pub(super) fn inject_post(&self, data: Option<u64>) -> Post {
        Post::new(self.port.implied_flags(Side::Send) & ROUTED, Ptr::NULL).with_data(data)
    }

    /// Runs `start` on these lists of memory, now or at the post's trigger. An atomic has three:
    /// its operands, compare values and results.
    pub(super) fn submit<const N: usize>(
        &self,
        kind: Counted,
        lists: [&[iovec]; N],
        post: Post,
        start: impl Fn(&Port, &mut State, [&[iovec]; N], Post) -> Result + Send + 'static,
    ) -> Result {
        if post.has(FI_TRIGGER) {
            return self.defer(kind, lists, post, Box::new(start));
        }
        self.lock.enter(|state| start(&self.port, state, lists, post))
    }

    #[cold]
    fn defer<const N: usize>(
        &self,
        kind: Counted,
        lists: [&[iovec]; N],
        post: Post,
        start: Box<Start<N>>,
    ) -> Result {
        let (port, (name, trigger)) = (self.port.clone(), self.trigger(post)?);
        let (ticket, mut lists) = (self.failure_ticket(kind, post)?, lists.map(<[_]>::to_vec));
        let has_only_target = N == 1 && (Counted::RECEIVES | Counted::READS).contains(kind);
        let (outgoing, mut copies) = (if has_only_target { 0 } else { 2 }, Vec::new());
        for list in lists.iter_mut().take(if post.has(FI_INJECT) { outgoing } else { 0 }) {
            let copy = port.copy_of(list, post.memory().is_host())?;
            *list = one(lend(&copy), copy.len()).into();
            copies.push(copy);
        }
        let failure_ticket = ticket.clone();
        let start = Box::new(move |state: &mut State| {
            let _in_use = &copies;
            match start(&port, state, lists.each_ref().map(Vec::as_slice), post) {
                Err(errno) if errno != Errno::AGAIN => {
                    let entry = Entry::failed(post.context, 0, Failure::Provider(errno));
                    failure_ticket.report(&mut state.core, entry);
                    Ok(())
                }
                outcome => outcome,
            }
        });
        let is_deferred_work = !post.work.is_null();
        self.lock.enter(|state| {
            state.defer(trigger, Work { name, is_deferred_work, start, ticket });
            Ok(())
        })
    }

    fn failure_ticket(&self, kind: Counted, post: Post) -> Result<Ticket> {
        match self.port.role {
            Role::SharedReceive => {
                Err(Errno::BAD_FLAGS.because("a shared context has no triggers"))
            }
            _ => self.port.ticket_for(kind, post),
        }
    }

    /// The address that a triggered post is known by, and its trigger.
    fn trigger(&self, post: Post) -> Result<(usize, Trigger)> {
        let (name, counter, threshold) = match post.work.get() {
            Some(work) => (post.work.address(), work.triggering_cntr, work.threshold),
            None => {
                let context = post.context.cast::<fi_triggered_context>().get().required()?;
                if context.event_type != FI_TRIGGER_THRESHOLD {
                    return Err(Errno::NOT_OFFERED.because("the only trigger is a threshold"));
                }
                (post.context.address(), context.threshold.cntr, context.threshold.threshold as u64)
            }
        };
        Ok((name, Trigger { counter: Counter::handle_in(&self.port.domain, counter)?, threshold }))
    }
}

type Start<const N: usize> = dyn Fn(&Port, &mut State, [&[iovec]; N], Post) -> Result + Send;

impl Object for Endpoint {
    type Face = fid_ep;
    const CLASSES: &[usize] =
        &[FI_CLASS_EP, FI_CLASS_SEP, FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_SRX_CTX];

    fn class(&self) -> usize {
        match self.port.role {
            Role::Endpoint => FI_CLASS_EP,
            Role::Scalable(_) => FI_CLASS_SEP,
            Role::Context(_, Side::Send, _) => FI_CLASS_TX_CTX,
            Role::Context(_, Side::Receive, _) => FI_CLASS_RX_CTX,
            Role::SharedReceive => FI_CLASS_SRX_CTX,
        }
    }

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        let port = &this.port;
        if let Some(context) = Held::<SharedTransmit>::recognise(other) {
            port.domain.check_owns(&context.0)?;
            return port.bind_to(context.share(), |_| Ok(()));
        }
        match Held::<Self>::recognise(other).filter(|it| it.class() == FI_CLASS_SRX_CTX) {
            Some(context) => {
                port.domain.check_owns(&context.port.domain)?;
                port.bind_to(context.share(), |_| port.share_receives_with(context.port.number))
            }
            None => port.bind(other, flags),
        }
    }

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        match command {
            FI_ENABLE => Self::enable(this),
            FI_ALIAS => Self::alias(this, argument.cast().get().required()?),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                let given: &mut u64 = argument.cast().get_mut().required()?;
                match Side::named_by(*given)? {
                    (side, _) if command == FI_GETOPSFLAG => *given = this.defaults(side),
                    (side, flags) => {
                        this.defaults[side as usize].store(flags, Relaxed);
                        this.review()?;
                    }
                }
                Ok(())
            }
            _ => Err(Errno::NOT_OFFERED),
        }
    }

    fn close(&self) -> Result {
        if self.original.is_none() { self.port.close() } else { Ok(()) }
    }
}
