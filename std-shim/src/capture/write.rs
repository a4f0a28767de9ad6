//! Appends records to a capture file.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;
use std::{env, fmt};

use cambric_hal::{Address, Error, View};

use super::{FILE_HEADER, NOTE, PREFIX_LEN, SNAP_LEN, VERSION};

/// The type and version that a handshake starts with.
const HANDSHAKE: [u8; 2] = [9, 4];

/// An open capture. Each record is one write, so a crash loses none and writers do not mix.
pub(crate) struct Capture {
    /// `None` once a write has failed.
    file: Option<File>,
    pub(super) endpoint: u32,
    record: Vec<u8>,
}

impl Capture {
    /// Opens the file that was chosen, or else the one that `CAMBRIC_PCAP` names, if any.
    pub(crate) fn open(chosen: Option<&Path>) -> Result<Option<Self>, Error> {
        let variable = env::var_os("CAMBRIC_PCAP").unwrap_or_default();
        let name = Some(variable.as_bytes().trim_ascii()).filter(|name| !name.is_empty());
        let named = name.map(|name| Path::new(OsStr::from_bytes(name)));
        let Some(path) = chosen.or(named) else { return Ok(None) };
        let [unwritable, foreign] = match chosen {
            Some(_) => [
                "pcap names a file that cannot be written",
                "pcap names a file that is not a capture",
            ],
            None => [
                "CAMBRIC_PCAP names a file that cannot be written",
                "CAMBRIC_PCAP names a file that is not a capture",
            ],
        };
        let file = append_to(path).map_err(|error| match error.raw_os_error() {
            Some(code) => Error::Device { what: unwritable, code },
            None => Error::Invalid(foreign),
        })?;
        Ok(Some(Self { file: Some(file), endpoint: 0, record: Vec::new() }))
    }

    /// Records a packet made of `parts` and then `unread` bytes that are not looked at.
    pub(super) fn packet(&mut self, kind: u8, peer: u32, parts: [View<'_>; 2], unread: usize) {
        let Some(file) = &mut self.file else { return };
        let (mut bytes, seen) = ([0; SNAP_LEN], parts[0].len() + parts[1].len());
        let kept = parts.iter().fold(0, |at, part| at + part.copy_to(&mut bytes[at..]));
        scrub(&mut bytes[..kept]);
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let [kept_len, whole_len] =
            [kept, seen + unread].map(|len| u32::try_from(PREFIX_LEN + len).unwrap_or(u32::MAX));
        let first = u32::from_le_bytes([VERSION, kind, 0, 0]);
        let (seconds, nanos) = (time.as_secs() as u32, time.subsec_nanos());
        let words = [seconds, nanos, kept_len, whole_len, first, self.endpoint, peer];
        self.record.clear();
        self.record.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        self.record.extend(&bytes[..kept]);
        if let Err(error) = file.write_all(&self.record) {
            log::error!("the packet capture has stopped: {error}");
            self.file = None;
        }
    }

    pub(super) fn note(&mut self, peer: u32, text: fmt::Arguments<'_>) {
        self.packet(NOTE, peer, [text.to_string().as_bytes().into(), View::EMPTY], 0);
    }
}

/// Takes the secret out of each address in binary form, such as the one that ends a hello.
fn scrub(mut bytes: &mut [u8]) {
    // Other bytes may happen to parse as an address, so only one with a secret is rewritten.
    let public = |bytes: &[u8]| {
        let address = Address::from_bytes(bytes).ok()?;
        address.secret().map(|_| address.public())
    };
    if bytes.starts_with(&HANDSHAKE) {
        // Its random tokens may parse as one too, and it has only that which ends it.
        let fields = bytes.len().saturating_sub(Address::LEN);
        bytes = &mut bytes[fields..];
    }
    while bytes.len() >= Address::SHORT_LEN {
        if let Some(address) = bytes.get(..Address::LEN).and_then(public) {
            bytes[..Address::LEN].copy_from_slice(address.as_bytes());
        } else if let Some(address) = public(&bytes[..Address::SHORT_LEN]) {
            bytes[..Address::SHORT_LEN].copy_from_slice(&address.to_short_bytes());
        }
        bytes = &mut bytes[1..];
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    // Packets hold users' bytes and regions' keys.
    let mut file =
        OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?;
    file.lock()?;
    let mut header = FILE_HEADER;
    match file.metadata()?.len() {
        0 => file.write_all(&header)?,
        _ => file.read_exact_at(&mut header, 0)?,
    }
    file.unlock()?;
    if header == FILE_HEADER { Ok(file) } else { Err(io::ErrorKind::InvalidData.into()) }
}

#[cfg(test)]
mod tests {
    use cambric_hal::{Incarnation, Path, Secret};

    use super::*;

    #[test]
    fn a_hello_loses_its_secret_and_nothing_else_whatever_its_tokens() {
        let address = Address::full(Path::Node(1), Incarnation::from_seed(1), Secret::new([7; _]));
        // Tokens that happen to look like the start of an address.
        let fields = [&HANDSHAKE[..], address.as_bytes()].concat();
        let mut hello = [&fields[..], address.as_bytes()].concat();
        scrub(&mut hello);
        assert_eq!(hello, [&fields[..], address.public().as_bytes()].concat());
    }
}
