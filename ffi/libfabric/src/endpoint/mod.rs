//! Endpoints and their contexts. The modules are listed so that none imports from a later one.

mod arguments;

mod socket;

pub(crate) mod passive;

mod port;

mod transmit;

mod receive;

mod direct;

mod handle;

mod card_options;

mod access;
mod connection;
mod messages;
mod options;

pub(crate) mod atomics;

pub(crate) mod work;

use std::ffi::c_int;

pub(crate) use handle::Endpoint;
use handle::SharedTransmit;
use port::{Port, Role, Side};

use crate::abi::*;
use crate::domain::Domain;
use crate::object::{Held, table};
use crate::state::MAX_LANES;
use crate::status::{Errno, Required, Result, status};

fn publish(port: Port, defaults: [u64; 2], out: Out<fid_ep>, context: Void) -> Result {
    let (msg, tagged) = match port.domain.lock.is_shared() {
        true => (messages::untagged::<true>(), messages::tagged::<true>()),
        false => (messages::untagged::<false>(), messages::tagged::<false>()),
    };
    let face = fid_ep {
        fid: fid::default(),
        ops: table!(fi_ops_ep for Endpoint {
            cancel: options::cancel,
            getopt: options::get_option,
            setopt: options::set_option,
            tx_ctx: open_transmit_context,
            rx_ctx: open_receive_context,
        }),
        cm: connection::CALLS,
        msg,
        tagged,
        rma: access::CALLS,
        atomic: atomics::CALLS,
        collective: table!(fi_ops_collective for Endpoint {}),
    };
    Held::publish(Endpoint::new(port.into(), defaults), face, context, out)
}

fn defaults_of(info: &fi_info) -> [u64; 2] {
    [
        info.tx_attr.get().map_or(0, |attributes| attributes.op_flags),
        info.rx_attr.get().map_or(0, |attributes| attributes.op_flags),
    ]
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    info: Ptr<fi_info>,
    out: Out<fid_ep>,
    context: Void,
) -> c_int {
    status(|| {
        let info = info.get().required()?;
        publish(Port::new(domain, info, Role::Endpoint)?, defaults_of(info), out, context)
    })
}

pub(crate) extern "C" fn open_with_flags(
    domain: &Held<Domain>,
    info: Ptr<fi_info>,
    out: Out<fid_ep>,
    flags: u64,
    context: Void,
) -> c_int {
    if flags == 0 { open(domain, info, out, context) } else { -libc::ENOSYS }
}

pub(crate) extern "C" fn open_scalable(
    domain: &Held<Domain>,
    info: Ptr<fi_info>,
    out: Out<fid_ep>,
    context: Void,
) -> c_int {
    status(|| {
        let info = info.get().required()?;
        let attributes = info.ep_attr.get().required()?;
        let counts = [attributes.tx_ctx_cnt, attributes.rx_ctx_cnt].map(|count| count.max(1));
        if attributes.kind == FI_EP_MSG {
            return Err(Errno::NOT_OFFERED.because("a connected endpoint is not scalable"));
        } else if !domain.is_scalable {
            return Err(
                Errno::NOT_OFFERED.because("ask fi_getinfo for FI_NAMED_RX_CTX or contexts")
            );
        } else if counts.iter().any(|&count| count > MAX_LANES) {
            return Err(Errno::INVALID.because("a scalable endpoint has up to 128 contexts a side"));
        }
        publish(Port::new(domain, info, Role::Scalable(counts))?, defaults_of(info), out, context)
    })
}

fn open_context(
    parent: &Held<Endpoint>,
    (side, index): (Side, c_int),
    flags: Option<u64>,
    out: Out<fid_ep>,
    context: Void,
) -> Result {
    let port = Port::context(&parent.port, side, index.try_into().unwrap_or(usize::MAX))?;
    port.bind_to(parent.share(), |_| Ok(()))?;
    publish(port, [flags.unwrap_or(parent.defaults(side)); 2], out, context)
}

extern "C" fn open_transmit_context(
    parent: &Held<Endpoint>,
    index: c_int,
    attributes: Ptr<fi_tx_attr>,
    out: Out<fid_ep>,
    context: Void,
) -> c_int {
    let flags = attributes.get().map(|attributes| attributes.op_flags);
    status(|| open_context(parent, (Side::Send, index), flags, out, context))
}

extern "C" fn open_receive_context(
    parent: &Held<Endpoint>,
    index: c_int,
    attributes: Ptr<fi_rx_attr>,
    out: Out<fid_ep>,
    context: Void,
) -> c_int {
    let flags = attributes.get().map(|attributes| attributes.op_flags);
    status(|| open_context(parent, (Side::Receive, index), flags, out, context))
}

pub(crate) extern "C" fn open_shared_transmit(
    domain: &Held<Domain>,
    _: Ptr<fi_tx_attr>,
    out: Out<fid_stx>,
    context: Void,
) -> c_int {
    let face = fid_stx { ops: table!(fi_ops_ep for SharedTransmit {}), ..Default::default() };
    status(|| Held::publish(SharedTransmit(domain.share()), face, context, out))
}

pub(crate) extern "C" fn open_shared_receive(
    domain: &Held<Domain>,
    attributes: Ptr<fi_rx_attr>,
    out: Out<fid_ep>,
    context: Void,
) -> c_int {
    let fi_rx_attr { caps, op_flags, .. } = attributes.get().copied().unwrap_or_default();
    status(|| publish(Port::shared_receive(domain, caps)?, [0, op_flags], out, context))
}
