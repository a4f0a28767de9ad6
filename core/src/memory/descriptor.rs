//! What an initiator knows of a peer's region.

use core::fmt;
use core::str::FromStr;

use cambric_hal::{Access, AccessFault, Error, Incarnation};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hint::rarely;
use crate::wire::Iov;

/// How a device reaches a region by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DeviceKey {
    pub(crate) key: u64,
    pub(crate) address: u64,
}

/// Describes a peer's region: its bounds, rights and keys. The owner makes one with
/// [`Domain::describe`](crate::Domain::describe) and sends it as bytes or text. Whoever has it
/// can reach the region, until that is revoked or its owner restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    pub(crate) key: u64,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) device: Option<DeviceKey>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    version: u8,
    access: u8,
    has_device_key: u8,
    reserved: u8,
    incarnation: U32,
    key: U64,
    address: U64,
    len: U64,
    device_key: U64,
    device_address: U64,
}

const VERSION: u8 = 1;

impl RemoteRegion {
    /// The size of the binary form.
    pub const LEN: usize = size_of::<Raw>();

    /// A region known only by its key and the address of its first byte, which is 0 unless it is
    /// addressed virtually. The target does all the checking.
    #[inline]
    pub const fn from_key(key: u64, address: u64) -> Self {
        let access = Access::all();
        Self { key, address, len: u64::MAX, access, incarnation: None, device: None }
    }

    /// As [`from_key`](Self::from_key), for a key that the peer's device issued, so that ours can
    /// use it: a libfabric peer's, or one made with [`KeyChoice::Device`](crate::KeyChoice::Device).
    pub const fn from_device_key(key: u64, address: u64) -> Self {
        Self { device: Some(DeviceKey { key, address }), ..Self::from_key(key, address) }
    }

    /// The key.
    pub const fn key(&self) -> u64 {
        self.key
    }

    /// The address of the first byte.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Which start of its owner it belongs to, unless it is known only by its key.
    pub const fn incarnation(&self) -> Option<Incarnation> {
        self.incarnation
    }

    /// The size in bytes.
    pub const fn size(&self) -> u64 {
        self.len
    }

    /// The binary form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Raw {
            version: VERSION,
            access: self.access.bits(),
            has_device_key: self.device.is_some().into(),
            reserved: 0,
            incarnation: self.incarnation.map_or(0, Incarnation::get).into(),
            key: self.key.into(),
            address: self.address.into(),
            len: self.len.into(),
            device_key: self.device.map_or(0, |device| device.key).into(),
            device_address: self.device.map_or(0, |device| device.address).into(),
        })
    }

    /// Reads the binary form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let raw = Raw::read_from_bytes(bytes)
            .map_err(|_| Error::Invalid("a remote region is 48 bytes"))?;
        if raw.version != VERSION {
            return Err(Error::Invalid("the remote region has an unknown version"));
        }
        let device = DeviceKey { key: raw.device_key.get(), address: raw.device_address.get() };
        Ok(Self {
            key: raw.key.get(),
            address: raw.address.get(),
            len: raw.len.get(),
            access: Access::from_bits_truncate(raw.access),
            incarnation: Incarnation::new(raw.incarnation.get()),
            device: (raw.has_device_key != 0).then_some(device),
        })
    }

    /// Checks an access here, since a bad one can break a device's connection for all.
    #[inline]
    pub(crate) fn locate(&self, offset: u64, len: u64, access: Access) -> Result<Iov, AccessFault> {
        match (offset.checked_add(len), self.address.checked_add(offset)) {
            _ if !self.access.contains(access) => rarely(Err(AccessFault::Rights)),
            (Some(end), Some(address)) if end <= self.len => {
                Ok(Iov { address, len, key: self.key })
            }
            _ => rarely(Err(AccessFault::Range)),
        }
    }
}

/// The binary form in hexadecimal.
impl fmt::Display for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for RemoteRegion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut digits = text.trim().chars().map(|digit| digit.to_digit(16));
        let bad = Error::Invalid("a remote region is 96 hexadecimal digits");
        let mut bytes = [0; Self::LEN];
        for byte in &mut bytes {
            let mut digit = || digits.next().flatten().ok_or(bad);
            *byte = (digit()? << 4 | digit()?) as u8;
        }
        if digits.next().is_some() { Err(bad) } else { Self::from_bytes(&bytes) }
    }
}

#[cfg(feature = "serde")]
cambric_hal::serialize_as_text!(RemoteRegion);

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn version_1_is_fixed() {
        let text = "010101000700000001000000000000000200000000000000\
                    030000000000000004000000000000000500000000000000";
        let region = RemoteRegion {
            key: 1,
            address: 2,
            len: 3,
            access: Access::READ,
            incarnation: Incarnation::new(7),
            device: Some(DeviceKey { key: 4, address: 5 }),
        };
        assert_eq!((region.to_string().as_str(), text.parse()), (text, Ok(region)));
        assert!(text[1..].parse::<RemoteRegion>().is_err());
        assert!(text.replacen("01", "02", 1).parse::<RemoteRegion>().is_err());
    }
}
