//! Reads and writes of shuffled pages: against contiguous ones of as many bytes, and for the race.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cambric::memory::Shared;
use cambric::{
    Access, Buffer, Config, Lease, Match, Node, Peer, RemotePages, RemoteRegion, Transfer,
    Transport,
};
use fastrand::Rng;
use memmap2::{Advice, MmapMut};

use crate::{Far, PATIENCE, Pinned, Result, median};

const LEN: usize = 256 << 20;
const TURNS: usize = 7;
const SHAPES: [(&str, usize); 3] =
    [("Contiguous", LEN), ("Shuffled 64 KiB pages", 64 << 10), ("Shuffled 4 KiB pages", 4 << 10)];
/// In the race, each end has a pool, of which one transfer moves a part. pages.py has the same.
const RACE_POOL: usize = 64 << 20;
const RACE_TRANSFER: usize = 8 << 20;

/// A transport, or `mapped`: shared memory, with a target whose region the initiator maps.
fn transport_of(way: &str) -> Result<Transport> {
    Ok(if way == "mapped" { Transport::Shm } else { way.parse()? })
}

pub(crate) fn measure() -> Result {
    println!("| 256 MiB | Write, GB/s | Of contiguous | Read, GB/s | Of contiguous |");
    println!("|---|---|---|---|---|");
    for transport in ["shm", "mapped", "udp", "tcp"] {
        let link = Link::open(transport, LEN)?;
        let mut shapes = Vec::new();
        for (_, page_len) in SHAPES {
            shapes.push((link.shuffle(page_len, LEN, LEN)?, [Vec::new(), Vec::new()]));
        }
        // Every page of the target's is there before it is timed.
        link.write(&mut shapes[0].0[0])?;
        for turn in 0..TURNS {
            for (pages, [writes, reads]) in &mut shapes {
                pages[0].fill(|page| filling(page, turn));
                writes.push(link.write(&mut pages[0])?);
                pages[0].fill(|_| 0xff);
                reads.push(link.read(&mut pages[0])?);
                pages[0].check(|page| filling(page, turn));
            }
        }
        let [contiguous_writes, contiguous_reads] = shapes[0].1.clone();
        for ((shape, _), (_, [writes, reads])) in SHAPES.into_iter().zip(shapes) {
            let (write, read) =
                (cells(writes, &contiguous_writes), cells(reads, &contiguous_reads));
            println!("| `{transport}`: {shape} | {write} | {read} |");
        }
    }
    println!();
    Ok(())
}

/// Speeds are compared turn by turn, since a host may move the CPUs between turns.
fn cells(mut speeds: Vec<f64>, contiguous: &[f64]) -> String {
    let mut ratios = Vec::from_iter(speeds.iter().zip(contiguous).map(|(it, other)| it / other));
    format!("{:.2} | {:.2}", median(&mut speeds), median(&mut ratios))
}

/// One run of the race, which prints what `cambric bench --json` would.
pub(crate) fn race(transport: &str, reads: bool, page_len: usize, seconds: f64) -> Result {
    if !RACE_TRANSFER.is_multiple_of(page_len) {
        return Err("a page's length must divide 8 MiB".into());
    }
    let link = Link::open(transport, RACE_POOL)?;
    let mut transfers = link.shuffle(page_len, RACE_POOL, RACE_TRANSFER)?;
    for (number, pages) in transfers.iter_mut().enumerate() {
        pages.fill(|page| filling(page, number));
        link.write(pages)?;
    }
    let (start, length, mut speeds) =
        (Instant::now(), Duration::try_from_secs_f64(seconds)?, vec![]);
    while speeds.len() < 3 || start.elapsed() < length {
        let pages = &mut transfers[speeds.len() % (RACE_POOL / RACE_TRANSFER)];
        speeds.push(if reads { link.read(pages) } else { link.write(pages) }?);
    }
    for (number, pages) in transfers.iter_mut().enumerate() {
        pages.fill(|_| 0xff);
        link.read(pages)?;
        pages.check(|page| filling(page, number));
    }
    println!(r#"{{"version":1,"results":[{{"value":{}}}]}}"#, median(&mut speeds));
    Ok(())
}

fn filling(page: usize, seed: usize) -> u8 {
    ((page + seed) % 251) as u8
}

/// The two ends of one transfer.
struct Pages {
    /// A transfer has it while it runs.
    local: Option<Lease>,
    remote: RemotePages,
}

impl Pages {
    fn fill(&mut self, byte_of: impl Fn(usize) -> u8) {
        let pages = self.local.iter_mut().flat_map(Lease::pages_mut);
        pages.enumerate().for_each(|(number, page)| page.fill(byte_of(number)));
    }

    fn check(&self, byte_of: impl Fn(usize) -> u8) {
        for (number, page) in self.local.iter().flat_map(Lease::pages).enumerate() {
            let is_even = page[1..] == page[..page.len() - 1];
            assert!(is_even && page[0] == byte_of(number), "page {number} is wrong");
        }
    }
}

/// A node, and a process that serves it a region. Each is pinned to a CPU for as long as it lasts.
struct Link {
    node: Node,
    peer: Peer,
    region: RemoteRegion,
    _far: Far,
    _pinned: Pinned,
}

impl Link {
    fn open(transport: &str, len: usize) -> Result<Self> {
        let mut far = Far::start(&["--target", transport, &len.to_string()])?;
        let place = far.place()?;
        let (address, region) = place.split_once(' ').ok_or("the far end named no region")?;
        let node = Node::open(&Config::loopback(transport_of(transport)?))?;
        let (peer, region) = (node.peer(&address.parse()?)?, region.parse()?);
        Ok(Self { node, peer, region, _far: far, _pinned: Pinned::to(0)? })
    }

    /// Deals out the pages of a pool at each end, at random, to transfers of `each` bytes.
    fn shuffle(&self, page_len: usize, pool: usize, each: usize) -> Result<Vec<Pages>> {
        let (arena, mut random) = (self.node.arena(page_len, pool / page_len)?, Rng::with_seed(1));
        let mut singles = Vec::from_iter(std::iter::from_fn(|| arena.lease(1).ok()));
        random.shuffle(&mut singles);
        drop(singles);
        let mut places = Vec::from_iter(0..(pool / page_len) as u32);
        random.shuffle(&mut places);
        let deal = |places: &[u32]| {
            let remote = RemotePages::new(self.region, page_len, places);
            Ok(Pages { local: Some(arena.lease(places.len())?), remote })
        };
        places.chunks(each / page_len).map(deal).collect()
    }

    fn write(&self, pages: &mut Pages) -> Result<f64> {
        timed(pages, |lease, remote| {
            let source = Arc::new(lease);
            let write = self.node.write_lease(self.peer, source.clone(), remote, Transfer::new());
            self.node.block_on(write, PATIENCE)?;
            Ok(Arc::into_inner(source).ok_or("the write has kept its pages")?)
        })
    }

    fn read(&self, pages: &mut Pages) -> Result<f64> {
        timed(pages, |lease, remote| {
            let read = self.node.read_lease(self.peer, lease, remote, Transfer::new());
            Ok(self.node.block_on(read, PATIENCE)?)
        })
    }
}

/// In GB/s.
fn timed(
    pages: &mut Pages,
    transfer: impl FnOnce(Lease, &RemotePages) -> Result<Lease>,
) -> Result<f64> {
    let (lease, start) = (pages.local.take().ok_or("a transfer has failed")?, Instant::now());
    let lease = pages.local.insert(transfer(lease, &pages.remote)?);
    Ok((lease.len() * lease.page_len()) as f64 / 1e9 / start.elapsed().as_secs_f64())
}

/// It serves one region until it is killed.
pub(crate) fn target(transport: &str, len: usize) -> Result {
    let node = Node::open(&Config::loopback(transport_of(transport)?))?;
    let _pinned = Pinned::to(1)?;
    let memory = if transport == "mapped" {
        Buffer::from(Shared::new(len)?)
    } else {
        let memory = MmapMut::map_anon(len)?;
        // A kernel may have no huge pages.
        let _ = memory.advise(Advice::HugePage);
        Buffer::from_owner_mut(memory)
    };
    let (_, region) = node.share(memory, Access::all())?;
    println!("{} {region}", node.address());
    node.receive_blocking(Match::tag(0), &mut [], PATIENCE * 10)?;
    Ok(())
}
