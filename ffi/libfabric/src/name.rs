//! Addresses in the formats that libfabric's callers use.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use cambric::{Address, Path};

use crate::abi::*;
use crate::status::{Errno, Required, Result};

/// How a domain's addresses are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// Cambric's own, with every path and the incarnation.
    Native,
    /// The stock EFA provider's.
    Efa,
    Ipv4,
    Ipv6,
}

impl Format {
    pub(crate) const ALL: [Self; 4] = [Self::Native, Self::Efa, Self::Ipv4, Self::Ipv6];

    pub(crate) const fn code(self) -> u32 {
        match self {
            Self::Native => FI_PROV_SPECIFIC | 0xca,
            Self::Efa => FI_ADDR_EFA,
            Self::Ipv4 => FI_SOCKADDR_IN,
            Self::Ipv6 => FI_SOCKADDR_IN6,
        }
    }

    pub(crate) const fn len(self) -> usize {
        match self {
            Self::Native => Address::SHORT_LEN,
            Self::Efa => 32,
            Self::Ipv4 => size_of::<libc::sockaddr_in>(),
            Self::Ipv6 => size_of::<libc::sockaddr_in6>(),
        }
    }

    pub(crate) fn of(info: &fi_info) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|format| format.code() == info.addr_format);
        found.ok_or_else(|| Errno::INVALID.because("addr_format is not one that fi_getinfo gave"))
    }

    /// Whether a caller who asks for the format `code` takes this one.
    pub(crate) fn suits(self, code: u32) -> bool {
        match code {
            FI_FORMAT_UNSPEC => true,
            FI_SOCKADDR | FI_SOCKADDR_IP => matches!(self, Self::Ipv4 | Self::Ipv6),
            _ => code == self.code(),
        }
    }

    /// Reads an address whose length is given, in any format that suits `code`.
    pub(crate) fn read_any(code: u32, start: Void, len: usize) -> Result<Option<Address>> {
        let Some(bytes) = start.slice(len).filter(|_| !start.is_null()) else { return Ok(None) };
        let formats = Self::ALL.into_iter().filter(|format| format.suits(code));
        let found = formats.filter(|format| code != FI_FORMAT_UNSPEC || format.len() == len);
        let address = found.filter_map(|format| format.decode(bytes.get(..format.len())?)).next();
        address.map(Some).ok_or_else(misformatted)
    }

    /// Reads the address at `index` of an array.
    pub(crate) fn read(self, start: Void, index: usize) -> Result<Address> {
        let bytes = start.at(index * self.len()).slice(self.len()).required()?;
        self.decode(bytes).ok_or_else(misformatted)
    }

    fn decode(self, bytes: &[u8]) -> Option<Address> {
        let family = i32::from(u16::from_ne_bytes(*bytes.first_chunk()?));
        let port = u16::from_be_bytes(*bytes[2..].first_chunk()?);
        let socket = match (self, family) {
            (Self::Native, _) => return Address::from_bytes(bytes).ok(),
            (Self::Efa, _) => return bytes.try_into().ok().map(Address::from_efa_bytes),
            (Self::Ipv4, libc::AF_INET) => {
                (Ipv4Addr::from(*bytes[4..].first_chunk()?), port).into()
            }
            (Self::Ipv6, libc::AF_INET6) => {
                let ip = Ipv6Addr::from(*bytes[8..].first_chunk::<16>()?);
                let scope = u32::from_ne_bytes(*bytes[24..].first_chunk()?);
                SocketAddr::from(SocketAddrV6::new(ip, port, 0, scope))
            }
            _ => return None,
        };
        Some(socket.into())
    }

    /// `None` if the address has no path of this kind.
    pub(crate) fn encode(self, address: &Address) -> Option<Vec<u8>> {
        let head =
            |family: i32, port: u16| [(family as u16).to_ne_bytes(), port.to_be_bytes()].concat();
        match (self, socket_of(address)) {
            (Self::Native, _) => Some(address.to_short_bytes().into()),
            (Self::Efa, _) => address.to_efa_bytes().map(Vec::from),
            (Self::Ipv4, Some(SocketAddr::V4(at))) => {
                Some([&head(libc::AF_INET, at.port())[..], &at.ip().octets(), &[0; 8]].concat())
            }
            (Self::Ipv6, Some(SocketAddr::V6(at))) => {
                let head = head(libc::AF_INET6, at.port());
                Some([&head[..], &[0; 4], &at.ip().octets(), &at.scope_id().to_ne_bytes()].concat())
            }
            _ => None,
        }
    }

    /// The text that `fi_getinfo` and `fi_av_insertsvc` take back as a node.
    pub(crate) fn text(self, address: &Address) -> String {
        match (self, socket_of(address)) {
            (Self::Ipv4, Some(socket)) => format!("fi_sockaddr_in://{socket}"),
            (Self::Ipv6, Some(socket)) => format!("fi_sockaddr_in6://{socket}"),
            _ => address.to_string(),
        }
    }

    /// Stores what fits and the whole length, and fails with `-FI_ETOOSMALL` if that was not all.
    pub(crate) fn write(self, address: &Address, buffer: Void, room: Ptr<usize>) -> Result {
        let lacking = || Errno(libc::EADDRNOTAVAIL).because("the address does not fit addr_format");
        let (bytes, room) = (self.encode(address).ok_or_else(lacking)?, room.get_mut().required()?);
        let stored = buffer.fill(std::mem::replace(room, bytes.len()), &bytes);
        if stored < bytes.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
    }
}

fn misformatted() -> Errno {
    Errno::INVALID.because("an address is not in addr_format")
}

pub(crate) fn socket_of(address: &Address) -> Option<SocketAddr> {
    address.paths().find_map(|path| if let Path::Ip(socket) = path { Some(socket) } else { None })
}
