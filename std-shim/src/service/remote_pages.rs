//! What an initiator knows of a peer's pages.

use std::fmt;

use cambric_core::{Error, RemoteRegion};

const VERSION: u8 = 1;

/// Pages that follow one another in a region.
#[derive(Clone, PartialEq, Eq)]
struct Run {
    region: RemoteRegion,
    first: u32,
    count: u32,
}

const RUN_LEN: usize = RemoteRegion::LEN + 8;

/// A list of a peer's pages: those of a [`Window`](super::Window), or any of a region. Whoever has
/// it can reach them.
#[derive(Clone, PartialEq, Eq)]
pub struct RemotePages {
    page_len: u64,
    runs: Vec<Run>,
}

impl RemotePages {
    /// These pages of a region in which one starts every `page_len` bytes.
    pub fn new(region: RemoteRegion, page_len: usize, pages: &[u32]) -> Self {
        let runs = pages.chunk_by(|page, next| page.checked_add(1) == Some(*next));
        let runs = runs.map(|run| Run { region, first: run[0], count: run.len() as u32 });
        Self { page_len: page_len as u64, runs: runs.collect() }
    }

    pub(super) fn empty(page_len: usize) -> Self {
        Self { page_len: page_len as u64, runs: Vec::new() }
    }

    pub(super) fn add_run(&mut self, region: RemoteRegion, count: u32) {
        self.runs.push(Run { region, first: 0, count });
    }

    /// How many pages it has.
    pub fn len(&self) -> usize {
        self.runs.iter().fold(0, |total: usize, run| total.saturating_add(run.count as usize))
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length of each page.
    pub fn page_len(&self) -> u64 {
        self.page_len
    }

    /// Each page's region, and its offset there. One that no offset can reach is left at the end.
    pub(super) fn places(&self) -> impl Iterator<Item = (&RemoteRegion, u64)> {
        self.runs.iter().flat_map(move |run| {
            let pages = u64::from(run.first)..u64::from(run.first) + u64::from(run.count);
            pages.map(move |page| (&run.region, page.saturating_mul(self.page_len)))
        })
    }

    /// The binary form: a version, the page length in 8 bytes, and for each run of pages its
    /// region, its first page and its count in 4 bytes each. Numbers are little-endian.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(9 + self.runs.len() * RUN_LEN);
        bytes.push(VERSION);
        bytes.extend(self.page_len.to_le_bytes());
        for run in &self.runs {
            bytes.extend(run.region.to_bytes());
            bytes.extend(run.first.to_le_bytes());
            bytes.extend(run.count.to_le_bytes());
        }
        bytes
    }

    /// Reads the binary form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let cut = Error::Invalid("a list of remote pages is cut short");
        let (&[version, ref page_len @ ..], runs) = bytes.split_first_chunk::<9>().ok_or(cut)?;
        if version != VERSION {
            return Err(Error::Invalid("a list of remote pages has an unknown version"));
        }
        let (runs, []) = runs.as_chunks::<RUN_LEN>() else { return Err(cut) };
        let runs = runs.iter().map(|&[ref region @ .., a, b, c, d, e, f, g, h]| {
            let (first, count) =
                (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]));
            Ok(Run { region: RemoteRegion::from_bytes(region)?, first, count })
        });
        Ok(Self {
            page_len: u64::from_le_bytes(*page_len),
            runs: runs.collect::<Result<_, Error>>()?,
        })
    }
}

/// It shows no key.
impl fmt::Debug for RemotePages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemotePages({} of {} bytes)", self.len(), self.page_len)
    }
}
