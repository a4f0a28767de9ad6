//! Tells memory that is the process's alone from mappings of files, and counts the mappings.
//!
//! Anyone who has a file can truncate it or punch a hole in it. That replaces the pages under each
//! of its mappings, even private ones, and the kernel tells nobody.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use cambric_hal::Instant;

use crate::clock;

/// How long a mapping that was of a file is taken to be so still. A buffer in one is asked about at
/// each use, and asking the kernel takes longer than a short transfer.
pub(super) const MEMORY: Duration = Duration::from_millis(100);
/// Anonymous huge pages have a file, but one that nobody can open.
const HUGE: &[u8] = b"/anon_hugepage (deleted)";

/// Watching part of a mapping splits it for good, and a process may have only so many: usually
/// four times this.
pub(super) const MOST: usize = 16 << 10;
/// The mappings are counted again after so many questions.
pub(super) const RECOUNT: usize = 256;

/// How near the process is to the most mappings that watching may bring it to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    Ample,
    Scarce,
    None,
}

pub(super) struct Mappings {
    of_files: Vec<Range<usize>>,
    expires: Instant,
    most: usize,
    count: usize,
    questions: usize,
}

impl Mappings {
    pub(super) fn at_most(most: usize) -> Self {
        Self { of_files: Vec::new(), expires: Instant::ZERO, most, count: 0, questions: 0 }
    }

    pub(super) fn room(&mut self) -> Room {
        self.questions += 1;
        if self.questions.is_multiple_of(RECOUNT)
            && let Ok(list) = Self::list()
        {
            self.count = BufReader::new(list).split(b'\n').take(self.most).count();
        }
        match self.count {
            count if count < self.most / 8 => Room::Ample,
            count if count < self.most => Room::Scarce,
            _ => Room::None,
        }
    }

    pub(super) fn list() -> io::Result<File> {
        File::open("/proc/thread-self/maps")
    }

    /// The mappings that hold a range, if all are private and anonymous. In doubt, they are not.
    pub(super) fn private_around(&mut self, range: Range<usize>) -> Option<Range<usize>> {
        let now = clock::coarse();
        let overlaps = |it: &Range<usize>| it.start < range.end && range.start < it.end;
        if now < self.expires && self.of_files.iter().any(overlaps) {
            return None;
        }
        let list = Self::list().ok()?;
        let mut lines = BufReader::new(&list).split(b'\n').map_while(|line| parse(&line.ok()?));
        let mut private = range.start..range.start;
        while private.end < range.end {
            let holds = |(mapping, _): &(Range<usize>, bool)| mapping.contains(&private.end);
            let (mapping, is_private) = query(&list, private.end).or_else(|| lines.find(holds))?;
            if !is_private {
                self.remember(mapping, now);
                return None;
            }
            private = private.start.min(mapping.start)..mapping.end;
        }
        Some(private)
    }

    fn remember(&mut self, of_file: Range<usize>, now: Instant) {
        if now >= self.expires {
            self.of_files.clear();
            self.expires = now + MEMORY;
        }
        self.of_files.push(of_file);
    }
}

/// The kernel's `procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    page_size_and_offset: [u64; 2],
    inode: u64,
    device: u64,
    name_len: u32,
    build_id_len: u32,
    name: u64,
    build_id: u64,
}

/// As [`parse`], for the mapping at an address. From Linux 6.11 on, this spares reading the list.
#[allow(unsafe_code)]
fn query(list: &File, address: usize) -> Option<(Range<usize>, bool)> {
    const SHARED: u64 = 8;
    let mut name = [0_u8; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        address: address as u64,
        name_len: name.len() as u32,
        name: name.as_mut_ptr().expose_provenance() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel writes only the query and the name, within the sizes that it is told.
    let status =
        unsafe { libc::ioctl(list.as_raw_fd(), libc::_IOWR::<Query>(0x66, 17), &mut query) };
    let name = CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0)?.to_bytes();
    let is_private = query.rights & SHARED == 0 && (query.inode == 0 || name == HUGE);
    Some((query.start as usize..query.end as usize, is_private))
}

/// A mapping's addresses, and whether it is private and anonymous.
fn parse(line: &[u8]) -> Option<(Range<usize>, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (addresses, rights, inode) = (fields.next()?, fields.next()?, fields.nth(2)?);
    let (start, end) = str::from_utf8(addresses).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
    let is_huge = fields.next().is_some_and(|it| it.trim_ascii() == HUGE);
    Some((start?..end?, rights.ends_with(b"p") && (inode == b"0" || is_huge)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_answers_queries_agrees_with_its_list() {
        let sealed = crate::memory::SendBuffer::new(1).unwrap();
        let (list, on_stack) = (Mappings::list().unwrap(), 0_u8);
        let can_ask = crate::memory::watch::userfault::is_at_least((6, 11));
        for (address, is_private) in [(&raw const on_stack, true), (sealed.as_ptr(), false)] {
            let lines = BufReader::new(Mappings::list().unwrap()).split(b'\n');
            let mut all = lines.map(|line| parse(&line.unwrap()).unwrap());
            let listed = all.find(|it| it.0.contains(&address.addr())).unwrap();
            assert_eq!(listed.1, is_private);
            assert!(!can_ask || query(&list, address.addr()) == Some(listed));
        }
    }

    #[test]
    fn only_private_anonymous_mappings_are_private() {
        for (rest, is_private) in [
            (&b"rw-p 00000000 00:00 0 "[..], true),
            (b"rw-p 00000000 00:00 0      [heap]", true),
            (b"rw-p 00000000 00:10 5150   /anon_hugepage (deleted)", true),
            (b"rw-s 00000000 00:10 5150   /anon_hugepage (deleted)", false),
            (b"rw-s 00000000 00:01 0      /SYSV00000000 (deleted)", false),
            (b"rw-p 00000000 00:19 7      /dev/shm/\xff /anon_hugepage (deleted)", false),
        ] {
            assert_eq!(parse(&[b"a000-c000 ", rest].concat()), Some((0xa000..0xc000, is_private)));
        }
    }
}
