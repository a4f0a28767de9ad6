//! Endpoints. A [`Port`] is the endpoint itself, and an [`Endpoint`] one of C's views of it: the
//! first, or an alias with other default flags.

mod access;
pub(crate) mod atomics;
mod connection;
mod messages;
pub(crate) mod options;
pub(crate) mod passive;
mod port;
mod socket;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::domain::Domain;
use crate::gate::Gate;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, status};
use port::Port;

/// Indexes what an endpoint has two of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Send,
    Receive,
}

impl Side {
    const BOTH: [(Self, u64); 2] = [(Self::Send, FI_SEND), (Self::Receive, FI_RECV)];

    /// The one side that these flags name, and the rest of them.
    fn named_by(flags: u64) -> Result<(Self, u64)> {
        let found = Self::BOTH.into_iter().find(|(_, flag)| flags & (FI_SEND | FI_RECV) == *flag);
        found.map(|(side, flag)| (side, flags & !flag)).ok_or(Errno::INVALID)
    }
}

pub(crate) struct Endpoint {
    gate: Arc<Gate>,
    port: Arc<Port>,
    /// The flags of calls that take none.
    defaults: [AtomicU64; 2],
    original: Option<Arc<Held<Endpoint>>>,
}

impl Endpoint {
    fn new(port: Arc<Port>, defaults: [u64; 2], original: Option<Arc<Held<Self>>>) -> Self {
        Self {
            gate: port.domain.gate.clone(),
            port,
            defaults: defaults.map(AtomicU64::new),
            original,
        }
    }

    #[inline(always)]
    fn defaults(&self, side: Side) -> u64 {
        self.defaults[side as usize].load(Relaxed)
    }

    pub(crate) fn enabled_in(&self, domain: &Domain) -> Result<cambric::Endpoint> {
        domain.check_owns(&self.port.domain)?;
        Ok(self.port.enabled()?.handle)
    }

    fn first(this: &Held<Self>) -> &Held<Self> {
        this.original.as_deref().unwrap_or(this)
    }

    fn enable(this: &Held<Self>) -> Result<cambric::Endpoint> {
        this.port.enable(Self::first(this).identity())
    }

    fn alias(this: &Held<Self>, wanted: &fi_alias) -> Result {
        let (side, flags) = Side::named_by(wanted.flags)?;
        let mut defaults = Side::BOTH.map(|(side, _)| this.defaults(side));
        defaults[side as usize] = flags;
        let alias = Self::new(this.port.clone(), defaults, Some(Self::first(this).share()));
        Held::publish(alias, this.identity().1, wanted.fid)
    }
}

impl Object for Endpoint {
    type Face = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn face(&self, fid: fid) -> fid_ep {
        fid_ep {
            fid,
            ops: options::CALLS,
            cm: connection::CALLS,
            msg: messages::UNTAGGED,
            tagged: messages::TAGGED,
            rma: access::CALLS,
            atomic: atomics::CALLS,
            collective: table!(fi_ops_collective {}),
        }
    }

    fn bind(this: &Held<Self>, other: Ptr<fid>, flags: u64) -> Result {
        this.port.bind(other, flags)
    }

    fn control(this: &Held<Self>, command: c_int, argument: Ptr<u8>) -> Result {
        match command {
            FI_ENABLE => Self::enable(this).map(drop),
            FI_ALIAS => Self::alias(this, argument.cast().get().required()?),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                let given: &mut u64 = argument.cast().get_mut().required()?;
                match Side::named_by(*given)? {
                    (side, _) if command == FI_GETOPSFLAG => *given = this.defaults(side),
                    (side, flags) => this.defaults[side as usize].store(flags, Relaxed),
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

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    info: Option<&fi_info>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let info = info.required()?;
        let defaults = [
            info.tx_attr.get().map_or(0, |attributes| attributes.op_flags),
            info.rx_attr.get().map_or(0, |attributes| attributes.op_flags),
        ];
        Held::publish(Endpoint::new(Port::new(domain, info)?.into(), defaults, None), context, out)
    })
}

pub(crate) extern "C" fn open_with_flags(
    domain: &Held<Domain>,
    info: Option<&fi_info>,
    out: Ptr<Ptr<fid>>,
    flags: u64,
    context: usize,
) -> c_int {
    if flags == 0 { open(domain, info, out, context) } else { -libc::ENOSYS }
}
