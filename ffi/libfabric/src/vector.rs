//! Address vectors. Both of libfabric's kinds are tables, so an `fi_addr_t` is a small number.

use std::ffi::c_int;
use std::sync::Arc;

use cambric::{Address, AddressVector};

use crate::abi::*;
use crate::domain::Domain;
use crate::name::socket_of;
use crate::object::{Held, Object, table};
use crate::resolve::{nth_after, resolve};
use crate::state::{NamedTable, Peers};
use crate::status::{Errno, Required, Result, count, status};

type This<'a> = &'a Held<Vector>;

pub(crate) struct Vector {
    pub(crate) handle: AddressVector,
    pub(crate) peers: Peers,
    /// How many of an `fi_addr_t`'s top bits name a receive context.
    pub(crate) context_bits: u32,
    pub(crate) domain: Arc<Held<Domain>>,
}

impl Object for Vector {
    type Face = fid_av;
    const CLASSES: &[usize] = &[FI_CLASS_AV];

    fn close(&self) -> Result {
        self.domain.lock.enter(|state| state.vectors.close(&mut state.core, self.handle))
    }
}

/// Where an insertion reports on each address.
struct Report {
    numbers: Ptr<u64>,
    flags: u64,
    errors: Void,
}

impl Vector {
    /// Inserts each address that is good, and returns how many that was.
    fn insert_all(
        &self,
        addresses: impl Iterator<Item = Result<Address>>,
        Report { numbers, flags, errors }: Report,
    ) -> Result<usize> {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let errors = if flags & FI_SYNC_ERR == 0 { Ptr::NULL } else { errors.cast() };
        let inserted = addresses.enumerate().filter(|(index, address)| {
            let number = address.and_then(|address| self.insert_one(&address));
            numbers.put_at(*index, number.unwrap_or(FI_ADDR_NOTAVAIL));
            errors.put_at(*index, number.map_or_else(|errno| errno.0, |_| 0));
            number.is_ok()
        });
        Ok(inserted.count())
    }

    fn insert_one(&self, address: &Address) -> Result<u64> {
        if let Some(socket) = socket_of(address).filter(|socket| socket.ip().is_unspecified()) {
            return Err(Errno(libc::EADDRNOTAVAIL).because(format_args!("{socket} names no host")));
        }
        self.domain.lock.enter(|state| state.vectors.insert(&mut state.core, self.handle, address))
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        let fits = |address: &Address| self.domain.format.encode(address).is_some();
        let found = resolve(node, service, 0).unwrap_or_default().into_iter().find(fits);
        found.ok_or(Errno(libc::EADDRNOTAVAIL))
    }
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    attributes: Ptr<fi_av_attr>,
    out: Out<fid_av>,
    context: Void,
) -> c_int {
    let ops = table!(fi_ops_av for Vector {
        insert: insert,
        insertsvc: insert_service,
        insertsym: insert_range,
        remove: remove,
        lookup: look_up,
        straddr: print,
    });
    status(|| {
        let attributes = attributes.get_mut().required()?;
        let context_bits = match attributes.rx_ctx_bits {
            _ if !domain.is_scalable => 0,
            bits @ 0..=32 => bits as u32,
            _ => return Err(Errno::INVALID.because("rx_ctx_bits is from 0 to 32")),
        };
        let table = named_table(attributes)?;
        if attributes.kind == FI_AV_UNSPEC {
            attributes.kind = FI_AV_TABLE;
        }
        let (handle, peers) = domain.lock.enter(|it| it.vectors.open(&mut it.core, table))?;
        let vector = Vector { handle, peers, context_bits, domain: domain.share() };
        Held::publish(vector, fid_av { ops, ..Default::default() }, context, out)
    })
}

fn named_table(attributes: &mut fi_av_attr) -> Result<Option<NamedTable>> {
    if attributes.flags & !(FI_SYMMETRIC | FI_READ) != 0 {
        return Err(Errno::NOT_OFFERED.because("an address vector has no events and no user ids"));
    }
    let is_read_only = attributes.flags & FI_READ != 0;
    let Some(name) = attributes.name.text() else {
        let nameless = || Errno::INVALID.because("an address vector with FI_READ needs a name");
        return if is_read_only { Err(nameless()) } else { Ok(None) };
    };
    let table = NamedTable::open(&name, is_read_only)?;
    if attributes.map_addr.is_null() {
        attributes.map_addr = table.start();
    }
    Ok(Some(table))
}

extern "C" fn insert(
    this: This,
    addresses: Void,
    how_many: usize,
    numbers: Ptr<u64>,
    flags: u64,
    errors: Void,
) -> c_int {
    let addresses = (0..how_many).map(|index| this.domain.format.read(addresses, index));
    count(|| this.insert_all(addresses, Report { numbers, flags, errors })) as c_int
}

extern "C" fn insert_service(
    this: This,
    node: Text,
    service: Text,
    number: Ptr<u64>,
    flags: u64,
    error: Void,
) -> c_int {
    insert_range(this, node, 1, service, 1, number, flags, error)
}

extern "C" fn insert_range(
    this: This,
    node: Text,
    nodes: usize,
    service: Text,
    services: usize,
    numbers: Ptr<u64>,
    flags: u64,
    errors: Void,
) -> c_int {
    let nth = |first: Text, steps| match first.text() {
        None if steps == 0 => Ok(None),
        first => first.and_then(|first| nth_after(&first, steps)).map(Some).ok_or_else(|| {
            Errno::INVALID.because("a range of nodes or services starts with a numbered one")
        }),
    };
    count(|| {
        let most = this.domain.settings.limits.addresses as usize;
        let total = nodes.checked_mul(services).filter(|&total| total <= most);
        let total = total.ok_or_else(|| Errno(libc::ENOSPC).because("limit reached: addresses"))?;
        nth(node, nodes.saturating_sub(1)).and(nth(service, services.saturating_sub(1)))?;
        let addresses = (0..total).map(|index| {
            let (node, service) = (nth(node, index / services)?, nth(service, index % services)?);
            this.resolve(node.as_deref(), service.as_deref())
        });
        this.insert_all(addresses, Report { numbers, flags, errors })
    }) as c_int
}

/// Removes all that it can, and returns the first error.
extern "C" fn remove(this: This, numbers: Ptr<u64>, count: usize, flags: u64) -> c_int {
    let remove = |&number: &u64| {
        this.domain.lock.enter(|state| state.vectors.remove(&mut state.core, this.handle, number))
    };
    status(|| match flags {
        0 => numbers.slice(count).required()?.iter().map(remove).fold(Ok(()), Result::and),
        _ => Err(Errno::BAD_FLAGS),
    })
}

extern "C" fn look_up(this: This, number: u64, buffer: Void, room: Ptr<usize>) -> c_int {
    status(|| {
        let address = this.domain.lock.enter(|state| {
            let number = number & u64::MAX >> this.context_bits;
            let peer = state.vectors.peer(&mut state.core, this.handle, number)?;
            Ok(state.core.address_of(peer)?)
        })?;
        // Unlike `fi_getname`, it cuts an address short without an error.
        match this.domain.format.write(&address, buffer, room) {
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            outcome => outcome,
        }
    })
}

extern "C" fn print(this: This, address: Void, buffer: Text, room: Ptr<usize>) -> Text {
    let printed = status(|| {
        let (format, room) = (this.domain.format, room.get_mut().required()?);
        let text = format.text(&format.read(address, 0)?);
        buffer.fill_text(std::mem::replace(room, text.len() + 1), &text);
        Ok(())
    });
    if printed == 0 { buffer } else { Ptr::NULL }
}
