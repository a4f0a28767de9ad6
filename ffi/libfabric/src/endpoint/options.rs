//! An endpoint's options, and those of one operation.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use cambric::{Level, Options, Peer, PrivateData};

use super::{Endpoint, Side, atomics};
use crate::abi::*;
use crate::counter::Counter;
use crate::gate::lock;
use crate::info::{inject_size, max_message};
use crate::object::{Held, table};
use crate::status::{Errno, Required, Result, posted, status};

pub(super) const CALLS: Ptr<fi_ops_ep> =
    table!(fi_ops_ep { cancel: cancel, getopt: get_option, setopt: set_option });

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that may be an endpoint's defaults.
pub(crate) const SEND_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_FENCE | FI_TRIGGER | LEVELS;
pub(crate) const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER;

/// What a call says of an operation, other than its memory and its peer.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    pub(super) flags: u64,
    pub(super) context: Ptr<u8>,
    pub(super) data: Option<u64>,
}

impl Manner {
    /// Whether it is a post that needs nothing but a completion and perhaps immediate data.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.flags & !FI_INJECT_COMPLETE == FI_COMPLETION
    }
}

#[inline(always)]
pub(super) fn plain_options(context: Ptr<u8>, data: Option<u64>) -> Options {
    let options = Options::new().context(context.raw().expose_provenance() as u64);
    data.map_or(options, |data| options.data(data))
}

impl Endpoint {
    /// The manner of a call that has flags of its own.
    #[inline(always)]
    pub(super) fn manner(&self, side: Side, flags: u64, context: Ptr<u8>, data: u64) -> Manner {
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(data);
        Manner { flags: flags | self.port.implied_flags(side), context, data }
    }

    #[inline(always)]
    pub(super) fn default_manner(&self, side: Side, context: Ptr<u8>, data: Option<u64>) -> Manner {
        Manner { flags: self.defaults(side) | self.port.implied_flags(side), context, data }
    }

    pub(super) fn options(&self, manner: Manner) -> Result<Options> {
        let has = |flags| manner.flags & flags != 0;
        // libfabric's delivery is to the peer's endpoint. Its match is into a receive.
        let mut options = plain_options(manner.context, manner.data).level(match () {
            _ if has(FI_COMMIT_COMPLETE) => Level::Commit,
            _ if has(FI_MATCH_COMPLETE) => Level::Delivery,
            _ if has(FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) => Level::Transmit,
            _ => Level::Inject,
        });
        options = if has(FI_COMPLETION) { options } else { options.quiet() };
        options = if has(FI_FENCE) { options.fence() } else { options };
        options = if has(FI_MORE) { options.more() } else { options };
        if has(FI_TRIGGER) { self.deferred(options, manner.context.cast()) } else { Ok(options) }
    }

    #[cold]
    fn deferred(&self, options: Options, context: Ptr<fi_triggered_context>) -> Result<Options> {
        let context = context.get().required()?;
        if context.event_type != FI_TRIGGER_THRESHOLD {
            return Err(Errno::NOT_OFFERED.because("the only trigger is a counter's threshold"));
        }
        let counter = Held::<Counter>::recognise(context.threshold.cntr).ok_or(Errno::INVALID)?;
        self.port.domain.check_owns(&counter.domain)?;
        Ok(options.after(counter.handle, context.threshold.threshold as u64))
    }

    /// Runs a post to a peer.
    #[inline(always)]
    pub(super) fn post<T, E: Into<Errno>>(
        &self,
        to: u64,
        post: impl FnOnce(&mut cambric::Domain, cambric::Endpoint, Peer) -> Result<T, E>,
    ) -> Result {
        self.gate.enter(
            #[inline(always)]
            move |core| {
                let own = self.port.enabled()?;
                let peer = own.peer(core, to)?;
                post(core, own.handle, peer).map(drop).map_err(|error| refusal(core, error.into()))
            },
        )
    }

    /// Runs an access whose caller may never poll for it. The first packets to a peer are a
    /// handshake, which would then never finish, so until it has the caller must try again.
    pub(super) fn post_unattended(
        &self,
        to: u64,
        post: impl FnOnce(&mut cambric::Domain, cambric::Endpoint, Peer) -> Result<(), cambric::Error>,
    ) -> Result {
        self.post(to, |core, handle, peer| {
            core.reach(handle, peer)?.ok_or(cambric::Error::Busy("open sessions"))?;
            post(core, handle, peer)
        })
    }
}

/// Some callers try again without polling.
#[cold]
pub(super) fn refusal(core: &mut cambric::Domain, errno: Errno) -> Errno {
    if errno == Errno::AGAIN {
        core.poll();
    }
    errno
}

/// Success means only that it was asked: the operation's completion tells whether it was in time.
extern "C" fn cancel(this: &Held<Endpoint>, context: usize) -> isize {
    posted(|| {
        this.gate.enter(|core| {
            let found =
                core.pending(this.port.enabled()?.handle)?.find(|it| it.context == context as u64);
            if let Some(pending) = found {
                core.cancel(pending.operation);
            }
            Ok(())
        })
    })
}

pub(super) fn answer(found: Option<usize>, value: Ptr<usize>, len: Ptr<usize>) -> Result {
    let found = found.ok_or(Errno(libc::ENOPROTOOPT))?;
    if std::mem::replace(len.get_mut().required()?, size_of::<usize>()) < size_of::<usize>() {
        return Err(Errno(FI_ETOOSMALL));
    }
    value.put(found);
    Ok(())
}

fn size_limit(this: &Endpoint, name: c_int) -> Option<usize> {
    Some(match name {
        FI_OPT_MAX_MSG_SIZE..=FI_OPT_MAX_RMA_SIZE => max_message(this.port.kind),
        FI_OPT_INJECT_MSG_SIZE..=FI_OPT_INJECT_RMA_SIZE => inject_size(),
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => atomics::MAX_BYTES,
        _ => return None,
    })
}

extern "C" fn get_option(
    this: &Held<Endpoint>,
    level: c_int,
    name: c_int,
    value: Ptr<usize>,
    len: Ptr<usize>,
) -> c_int {
    let found = match name {
        FI_OPT_MIN_MULTI_RECV => Some(this.port.min_multi_recv.load(Relaxed)),
        FI_OPT_CM_DATA_SIZE => Some(PrivateData::MAX_LEN),
        _ => size_limit(this, name),
    };
    status(|| answer(found.filter(|_| level == FI_OPT_ENDPOINT), value, len))
}

extern "C" fn set_option(
    this: &Held<Endpoint>,
    level: c_int,
    name: c_int,
    value: Ptr<u8>,
    len: usize,
) -> c_int {
    let size = || {
        value
            .cast::<usize>()
            .get()
            .filter(|_| len == size_of::<usize>())
            .copied()
            .ok_or(Errno::INVALID)
    };
    status(|| match (level, name, size_limit(this, name)) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, _) => {
            size().map(|size| this.port.min_multi_recv.store(size, Relaxed))
        }
        (FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, _) => {
            let is_permitted = *value.get().required()? != 0;
            lock(&this.port.setup).socket.permit_shared_memory(is_permitted)
        }
        // A caller may promise to stay below a limit, which gains nothing here.
        (FI_OPT_ENDPOINT, _, Some(limit)) => (size()? <= limit).then_some(()).ok_or(Errno::INVALID),
        _ => Err(Errno(libc::ENOPROTOOPT)),
    })
}
