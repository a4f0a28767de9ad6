//! Tells memory that is the process's alone from mappings of files.
//!
//! Anyone who has a file can truncate it or punch a hole in it. That replaces the pages under each
//! of its mappings, even private ones, and the kernel tells nobody.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::time::Duration;

use cambric_hal::Instant;

use crate::clock;

/// How long a mapping that was of a file is taken to be so still. A buffer in one is asked about at
/// each use, and reading the list takes far longer than a short transfer.
pub(super) const MEMORY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Mappings {
    of_files: Vec<Range<usize>>,
    expires: Instant,
}

impl Mappings {
    pub(super) fn list() -> io::Result<impl BufRead> {
        File::open("/proc/thread-self/maps").map(BufReader::new)
    }

    /// Whether a range is all private and anonymous. In doubt, it is not.
    pub(super) fn are_private(&mut self, range: Range<usize>) -> bool {
        let now = clock::coarse();
        let overlaps = |it: &Range<usize>| it.start < range.end && range.start < it.end;
        if now < self.expires && self.of_files.iter().any(overlaps) {
            return false;
        }
        let Ok(list) = Self::list() else { return false };
        let (mut of_files, mut private_until) = (Vec::new(), range.start);
        for (mapping, is_private) in list.split(b'\n').map_while(|line| parse(&line.ok()?)) {
            if !is_private {
                of_files.push(mapping);
            } else if mapping.contains(&private_until) {
                private_until = mapping.end;
            }
            if private_until >= range.end {
                return true;
            }
        }
        *self = Self { of_files, expires: now + MEMORY };
        false
    }
}

/// A mapping's addresses, and whether it is private and anonymous.
fn parse(line: &[u8]) -> Option<(Range<usize>, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (addresses, rights, inode) = (fields.next()?, fields.next()?, fields.nth(2)?);
    let (start, end) = str::from_utf8(addresses).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
    // Anonymous huge pages have a file, but one that nobody can open.
    let is_huge = fields.next().is_some_and(|it| it.trim_ascii() == b"/anon_hugepage (deleted)");
    Some((start?..end?, rights.ends_with(b"p") && (inode == b"0" || is_huge)))
}

#[cfg(test)]
mod tests {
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
            assert_eq!(
                super::parse(&[b"a000-c000 ", rest].concat()),
                Some((0xa000..0xc000, is_private))
            );
        }
    }
}
