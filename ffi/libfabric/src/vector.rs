//! Address vectors. Both of libfabric's kinds are tables, so an `fi_addr_t` is a small number.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cambric::{Address, AddressVector, AddressVectorKind, Limits, Peer};

use crate::abi::*;
use crate::domain::Domain;
use crate::info;
use crate::name::socket_of;
use crate::object::{Held, Object, table};
use crate::status::{Errno, Required, Result, count, status};

pub(crate) struct Vector {
    pub(crate) table: AddressVector,
    pub(crate) peers: Arc<Peers>,
    pub(crate) domain: Arc<Held<Domain>>,
}

impl Object for Vector {
    type Face = fid_av;
    const CLASS: usize = FI_CLASS_AV;

    fn face(&self, fid: fid) -> fid_av {
        let ops = table!(fi_ops_av {
            insert: insert,
            insertsvc: insert_service,
            remove: remove,
            lookup: look_up,
            straddr: print,
        });
        fid_av { fid, ops }
    }

    fn close(&self) -> Result {
        self.domain.gate.enter(|core| Ok(core.close_address_vector(self.table)?))
    }
}

/// The engine's handle for each `fi_addr_t`, or zero, so that a post finds its peer with one load.
pub(crate) struct Peers([AtomicU64; Limits::DEFAULT.addresses as usize]);

impl Peers {
    /// Its pages are committed only as they are used.
    #[allow(unsafe_code)]
    fn new() -> Arc<Self> {
        // SAFETY: zero is a valid integer.
        unsafe { Arc::new_zeroed().assume_init() }
    }

    #[inline(always)]
    pub(crate) fn get(&self, number: u64) -> Result<Peer> {
        let place = usize::try_from(number).ok().and_then(|number| self.0.get(number));
        match place.map(|place| place.load(Relaxed)) {
            Some(bits @ 1..) => Ok(Peer::from_bits(bits)),
            _ => Err(unknown(number)),
        }
    }

    fn set(&self, number: u64, peer: Option<Peer>) {
        self.0[number as usize].store(peer.map_or(0, Peer::to_bits), Relaxed);
    }
}

#[cold]
fn unknown(number: u64) -> Errno {
    Errno::INVALID.because(format_args!("address {number} is not in the address vector"))
}

impl Vector {
    /// Inserts each address that is good, and reports on each.
    fn insert_all(
        &self,
        addresses: impl Iterator<Item = Result<Address>>,
        numbers: Ptr<u64>,
        (flags, errors): (u64, Ptr<c_int>),
    ) -> Result<usize> {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let errors = if flags & FI_SYNC_ERR == 0 { Ptr::NULL } else { errors };
        let inserted = addresses.enumerate().filter(|(index, address)| {
            let number = address.and_then(|address| self.insert_one(&address));
            numbers.put_at(*index, number.map_or(FI_ADDR_NOTAVAIL, u64::from));
            errors.put_at(*index, number.map_or_else(|errno| errno.0, |_| 0));
            number.is_ok()
        });
        Ok(inserted.count())
    }

    fn insert_one(&self, address: &Address) -> Result<u32> {
        if socket_of(address).is_some_and(|socket| socket.ip().is_unspecified()) {
            return Err(Errno(libc::EADDRNOTAVAIL).because(format_args!("{address} names no host")));
        }
        self.domain.gate.enter(|core| {
            let peer = core.insert(self.table, address)?;
            let number = core.number_of(peer).ok_or(Errno::INVALID)?;
            self.peers.set(number.into(), Some(peer));
            Ok(number)
        })
    }
}

pub(crate) extern "C" fn open(
    domain: &Held<Domain>,
    attributes: Option<&mut fi_av_attr>,
    out: Ptr<Ptr<fid>>,
    context: usize,
) -> c_int {
    status(|| {
        let attributes = attributes.required()?;
        if !attributes.name.is_null() || attributes.flags & !FI_SYMMETRIC != 0 {
            return Err(Errno::NOT_OFFERED.because("an address vector has no name and no events"));
        }
        if attributes.kind == FI_AV_UNSPEC {
            attributes.kind = FI_AV_TABLE;
        }
        let kind = AddressVectorKind::Table;
        let table = domain.gate.enter(|core| Ok(core.open_address_vector(kind)?))?;
        Held::publish(Vector { table, peers: Peers::new(), domain: domain.share() }, context, out)
    })
}

extern "C" fn insert(
    vector: &Held<Vector>,
    addresses: Ptr<u8>,
    how_many: usize,
    numbers: Ptr<u64>,
    flags: u64,
    errors: Ptr<c_int>,
) -> c_int {
    let addresses = (0..how_many).map(|index| vector.domain.format.read(addresses, index));
    count(|| vector.insert_all(addresses, numbers, (flags, errors))) as c_int
}

extern "C" fn insert_service(
    vector: &Held<Vector>,
    node: Ptr<c_char>,
    service: Ptr<c_char>,
    number: Ptr<u64>,
    flags: u64,
    error: Ptr<c_int>,
) -> c_int {
    count(|| {
        let found = info::resolve(node.text().as_deref(), service.text().as_deref(), 0)?;
        let fits = |address: &Address| vector.domain.format.encode(address).is_some();
        let address = found.into_iter().find(fits).ok_or(Errno(libc::EADDRNOTAVAIL));
        vector.insert_all([address].into_iter(), number, (flags, error))
    }) as c_int
}

/// Removes all that it can, and returns the first error.
extern "C" fn remove(vector: &Held<Vector>, numbers: Ptr<u64>, count: usize, flags: u64) -> c_int {
    let remove = |&number: &u64| {
        vector.domain.gate.enter(|core| {
            core.remove(vector.peers.get(number)?)?;
            vector.peers.set(number, None);
            Ok(())
        })
    };
    status(|| match flags {
        0 => numbers.slice(count).required()?.iter().map(remove).fold(Ok(()), Result::and),
        _ => Err(Errno::BAD_FLAGS),
    })
}

extern "C" fn look_up(
    vector: &Held<Vector>,
    number: u64,
    buffer: Ptr<u8>,
    room: Ptr<usize>,
) -> c_int {
    status(|| {
        let address =
            vector.domain.gate.enter(|core| Ok(core.address_of(vector.peers.get(number)?)?))?;
        // Unlike `fi_getname`, it cuts an address short without an error.
        match vector.domain.format.write(&address, buffer, room) {
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            outcome => outcome,
        }
    })
}

extern "C" fn print(
    vector: &Held<Vector>,
    address: Ptr<u8>,
    buffer: Ptr<c_char>,
    room: Ptr<usize>,
) -> Ptr<c_char> {
    let printed = status(|| {
        let (text, room) =
            (vector.domain.format.read(address, 0)?.to_string(), room.get_mut().required()?);
        buffer.fill_text(std::mem::replace(room, text.len() + 1), &text);
        Ok(())
    });
    if printed == 0 { buffer } else { Ptr::NULL }
}
