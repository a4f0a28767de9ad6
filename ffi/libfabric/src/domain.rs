//! The domain, which is one [`cambric::Domain`] on one NIC.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use cambric::device::JobKey;
use cambric::{Config, Transport, Waiter};

use crate::abi::*;
use crate::events::Events;
use crate::fabric::Fabric;
use crate::hmem::{HOOKS_NAME, Hooks};
use crate::info;
use crate::keys::{Keys, Registrar};
use crate::lock::DomainLock;
use crate::name::Format;
use crate::object::{Held, Object};
use crate::progress::ProgressThread;
use crate::settings::Settings;
use crate::state::State;
use crate::status::{Errno, Required, Result, status};
use crate::sync::lock;

/// Handles `fi_control`, whose commands concern objects that are opened from a domain.
pub(crate) type Control = fn(&Domain, c_int, Void) -> Result;

pub(crate) struct Domain {
    pub(crate) lock: Arc<DomainLock>,
    pub(crate) settings: Settings,
    pub(crate) format: Format,
    pub(crate) keys: Keys,
    /// The transport of its NIC, if that is an RDMA card.
    pub(crate) card: Option<Transport>,
    pub(crate) registrar: Option<Registrar>,
    pub(crate) manages_resources: bool,
    /// Whether it was opened for connected endpoints.
    pub(crate) has_connections: bool,
    /// Whether its caller asked for scalable endpoints, and so knows that tags are narrower.
    pub(crate) is_scalable: bool,
    /// For endpoints that have none of their own.
    pub(crate) traffic_class: u32,
    pub(crate) events: Mutex<Option<Arc<Held<Events>>>>,
    pub(crate) hooks: OnceLock<Hooks>,
    pub(crate) fabric: Arc<Held<Fabric>>,
    control: Control,
    /// The idle polls until it next gives way. Threads may lose each other's counts.
    polls_left: AtomicU32,
    _thread: Option<ProgressThread>,
}

impl Domain {
    pub(crate) fn new(fabric: &Held<Fabric>, info: &fi_info, control: Control) -> Result<Self> {
        let attributes = info.domain_attr.get().required()?;
        Self::with_threading(fabric, info, attributes.threading, control)
    }

    /// For a passive endpoint, which any thread may call.
    pub(crate) fn of_listener(fabric: &Held<Fabric>, info: &fi_info) -> Result<Self> {
        Self::with_threading(fabric, info, FI_THREAD_SAFE, |_, _, _| Err(Errno::NOT_OFFERED))
    }

    fn with_threading(
        fabric: &Held<Fabric>,
        info: &fi_info,
        threading: u32,
        control: Control,
    ) -> Result<Self> {
        let attributes = info.domain_attr.get().required()?;
        let mut settings = Settings::read()?;
        let card = info::choose_nic(&mut settings.config, attributes.name.text().as_deref())?;
        authorise(&mut settings.config, attributes.auth_key, attributes.auth_key_size)?;
        let keys = Keys::of(attributes.mr_mode);
        // A card counts nothing, and a key of one rail is no use on the others.
        let suits_card = info.caps & FI_RMA_EVENT == 0 && settings.config.rails.is_empty();
        let registrar = card.filter(|_| keys == Keys::Domain && suits_card);
        let registrar = registrar.map(|card| Registrar::new(card, &mut settings.config));
        let has_connections = info.ep_attr.get().is_some_and(|it| it.kind == FI_EP_MSG);
        let is_automatic = attributes.data_progress == FI_PROGRESS_AUTO
            || has_connections && attributes.control_progress == FI_PROGRESS_AUTO;
        let is_shared = is_automatic || threading != FI_THREAD_DOMAIN;
        let lock = Arc::new(DomainLock::new(State::new(&settings.limits)?, is_shared));
        Ok(Self {
            format: Format::of(info)?,
            _thread: is_automatic.then(|| ProgressThread::start(lock.clone())).transpose()?,
            lock,
            settings,
            keys,
            card,
            registrar,
            manages_resources: attributes.resource_mgmt != FI_RM_DISABLED,
            has_connections,
            is_scalable: attributes.max_ep_rx_ctx > 1,
            traffic_class: attributes.tclass,
            events: Mutex::default(),
            hooks: OnceLock::new(),
            fabric: fabric.share(),
            control,
            polls_left: 0.into(),
        })
    }

    /// Refuses an object of another domain.
    pub(crate) fn check_owns(&self, owner: &Self) -> Result {
        let foreign = || Errno(FI_EDOMAIN).because("the objects belong to different domains");
        std::ptr::eq(self, owner).then_some(()).ok_or_else(foreign)
    }

    /// Called, outside the lock, when a poll has found nothing.
    #[inline]
    pub(crate) fn idle(&self) {
        match self.polls_left.load(Relaxed).checked_sub(1) {
            Some(left) => self.polls_left.store(left, Relaxed),
            None => self.pause(),
        }
    }

    #[cold]
    #[inline(never)]
    fn pause(&self) {
        thread_local!(static WAITER: RefCell<Waiter> = RefCell::default());
        /// How often news is logged where no core is given up.
        const SELDOM: u32 = 1024;
        status(|| {
            self.lock.enter(|state| {
                state.log_news();
                Ok(())
            })?;
            let traffic = || self.lock.enter(|state| Ok(state.traffic())).unwrap_or(0);
            let give_way = || WAITER.try_with(|waiter| waiter.borrow_mut().give_way(traffic)).ok();
            let polls = self.settings.yields.then(give_way).flatten();
            self.polls_left.store(polls.unwrap_or(SELDOM), Relaxed);
            Ok(())
        });
    }
}

/// An authorisation key is the job's key, in place of `CAMBRIC_KEY`.
pub(crate) fn authorise(config: &mut Config, key: Ptr<u8>, len: usize) -> Result {
    if len > info::MAX_AUTH_KEY {
        return Err(Errno::INVALID.because("an auth_key has at most 256 bytes"));
    }
    if len > 0 && !key.is_null() {
        config.key = Some(JobKey::new(key.slice(len).required()?));
    }
    Ok(())
}

impl Object for Domain {
    type Face = fid_domain;
    const CLASSES: &[usize] = &[FI_CLASS_DOMAIN];

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        let queue = Held::<Events>::recognise(other).ok_or(Errno::INVALID)?;
        if flags != 0 {
            return Err(Errno::NOT_OFFERED.because("memory is registered synchronously"));
        }
        *lock(&this.events) = Some(queue.share());
        Ok(())
    }

    fn control(this: &Held<Self>, command: c_int, argument: Void) -> Result {
        (this.control)(this, command, argument)
    }

    fn set_calls(&self, name: &str, calls: Void) -> Result {
        if name != HOOKS_NAME {
            return Err(Errno::NOT_OFFERED);
        }
        let hooks = Hooks::new(calls.cast())?;
        self.hooks.set(hooks).map_err(|_| Errno::BUSY.because("the domain has its copy functions"))
    }
}
