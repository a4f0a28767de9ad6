//! Reads the kernel's tables of links, addresses and routes.
//!
//! `getifaddrs` gives no MTU, and brings in pages of the C library that nothing else here needs.

use std::ffi::CStr;
use std::iter;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
/// The kernel puts no more in one datagram.
const LONGEST_ANSWER: usize = 32 << 10;

/// One row of a table: `N` fixed bytes, then attributes.
pub(super) struct Row<'a, const N: usize> {
    pub(super) fixed: &'a [u8; N],
    attributes: &'a [u8],
}

impl<'a, const N: usize> Row<'a, N> {
    pub(super) fn attribute(&self, wanted: u16) -> Option<&'a [u8]> {
        let len_of = |record: &[u8]| Some(u16::from_ne_bytes(*record.first_chunk()?).into());
        records(self.attributes, len_of).find_map(|record| {
            let (&[_, _, low, high], value) = record.split_first_chunk()?;
            (u16::from_ne_bytes([low, high]) == wanted).then_some(value)
        })
    }

    /// The first four bytes of an attribute.
    pub(super) fn word(&self, wanted: u16) -> Option<[u8; 4]> {
        self.attribute(wanted)?.first_chunk().copied()
    }

    pub(super) fn number(&self, wanted: u16) -> Option<u32> {
        self.word(wanted).map(u32::from_ne_bytes)
    }

    /// Whether a link is of this kind, which is the first thing that its details say.
    pub(super) fn is_kind(&self, kind: &CStr) -> bool {
        let details = self.attribute(libc::IFLA_LINKINFO).and_then(|it| it.get(4..));
        details.is_some_and(|it| it.starts_with(kind.to_bytes_with_nul()))
    }
}

/// Cuts up records that start with their length, and are padded to four bytes.
fn records(mut bytes: &[u8], len_of: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let record = bytes.get(..len_of(bytes).filter(|&len| len > 0)?)?;
        bytes = bytes.get(record.len().next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// Shows `visit` each row of the table that `request` names, for one family or all.
pub(super) fn dump<const N: usize>(
    request: u16,
    family: AddressFamily,
    mut visit: impl FnMut(Row<'_, N>),
) -> Result<()> {
    ask(request, family, &mut |body| {
        if let Some((fixed, attributes)) = body.split_first_chunk() {
            visit(Row { fixed, attributes });
        }
    })
}

fn ask(request: u16, family: AddressFamily, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;

    let mut question = [0; HEADER_LEN + 4];
    question[..4].copy_from_slice(&(HEADER_LEN as u32 + 4).to_ne_bytes());
    question[4..6].copy_from_slice(&request.to_ne_bytes());
    question[6..8]
        .copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    question[HEADER_LEN] = family.as_raw() as u8;
    retry_on_intr(|| net::send(&socket, &question, SendFlags::empty()))?;

    let mut answer = Vec::with_capacity(LONGEST_ANSWER);
    loop {
        answer.clear();
        retry_on_intr(|| net::recv(&socket, spare_capacity(&mut answer), RecvFlags::empty()))?;
        let len_of = |record: &[u8]| Some(u32::from_ne_bytes(*record.first_chunk()?) as usize);
        for message in records(&answer, len_of) {
            let (header, body) = message.split_first_chunk::<HEADER_LEN>().ok_or(Errno::PROTO)?;
            match u16::from_ne_bytes([header[4], header[5]]).into() {
                libc::NLMSG_DONE => return Ok(()),
                libc::NLMSG_ERROR => return Err(Errno::PROTO),
                _ => visit(body),
            }
        }
    }
}
