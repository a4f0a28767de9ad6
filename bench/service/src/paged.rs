//! Reads and writes of shuffled pages, against contiguous ones of as many bytes.

use std::sync::Arc;
use std::time::Instant;

use cambric::{Access, Config, Lease, Match, Node, RemotePages, RemoteRegion, Transfer, Transport};
use fastrand::Rng;

use crate::{Far, PATIENCE, Result, median};

const LEN: usize = 256 << 20;
const TURNS: usize = 5;
const SHAPES: [(&str, usize); 3] =
    [("Contiguous", LEN), ("Shuffled 64 KiB pages", 64 << 10), ("Shuffled 4 KiB pages", 4 << 10)];

pub(crate) fn measure() -> Result {
    println!("| 256 MiB | Write, GB/s | Of contiguous | Read, GB/s | Of contiguous |");
    println!("|---|---|---|---|---|");
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut far = Far::start(&["--target", transport.name()])?;
        let place = far.place()?;
        let (address, region) = place.split_once(' ').ok_or("the far end named no region")?;
        let node = Node::open(&Config::loopback(transport))?;
        let mut speeds = SHAPES.map(|_| [Vec::new(), Vec::new()]);
        for turn in 0..TURNS {
            for ((_, page_len), [writes, reads]) in SHAPES.into_iter().zip(&mut speeds) {
                let [write, read] =
                    there_and_back(&node, address, region.parse()?, page_len, turn)?;
                writes.push(write);
                reads.push(read);
            }
        }
        let speeds = speeds.map(|ways| ways.map(|mut speeds| median(&mut speeds)));
        for ((shape, _), [write, read]) in SHAPES.into_iter().zip(speeds) {
            let (of_write, of_read) = (write / speeds[0][0], read / speeds[0][1]);
            println!(
                "| `{transport}`: {shape} | {write:.2} | {of_write:.2} | {read:.2} | {of_read:.2} |"
            );
        }
    }
    println!();
    Ok(())
}

/// Writes all pages, reads them back and checks them. It returns the two speeds.
fn there_and_back(
    node: &Node,
    address: &str,
    region: RemoteRegion,
    page_len: usize,
    turn: usize,
) -> Result<[f64; 2]> {
    let (peer, mut random) = (node.peer(&address.parse()?)?, Rng::with_seed(turn as u64));
    let filling = |page: usize| ((page + turn) % 251) as u8;
    let mut places = Vec::from_iter(0..(LEN / page_len) as u32);
    random.shuffle(&mut places);
    let remote = RemotePages::new(region, page_len, &places);
    let mut lease = shuffled_lease(node, page_len, &mut random)?;
    lease.pages_mut().enumerate().for_each(|(number, page)| page.fill(filling(number)));

    let (source, start) = (Arc::new(lease), Instant::now());
    node.block_on(node.write_lease(peer, source.clone(), &remote, Transfer::new()), PATIENCE)?;
    let writing = start.elapsed();

    let mut lease = Arc::into_inner(source).ok_or("the write has kept its pages")?;
    lease.pages_mut().for_each(|page| page.fill(0xff));
    let start = Instant::now();
    let lease = node.block_on(node.read_lease(peer, lease, &remote, Transfer::new()), PATIENCE)?;
    let reading = start.elapsed();
    for (number, page) in lease.pages().enumerate() {
        assert!(page.iter().all(|&byte| byte == filling(number)), "page {number} is wrong");
    }
    Ok([writing, reading].map(|time| LEN as f64 / 1e9 / time.as_secs_f64()))
}

fn shuffled_lease(node: &Node, page_len: usize, random: &mut Rng) -> Result<Lease> {
    let arena = node.arena(page_len, LEN / page_len)?;
    let mut singles = Vec::from_iter(std::iter::from_fn(|| arena.lease(1).ok()));
    random.shuffle(&mut singles);
    drop(singles);
    Ok(arena.lease(LEN / page_len)?)
}

/// It serves one region until it is killed.
pub(crate) fn target(transport: Transport) -> Result {
    let node = Node::open(&Config::loopback(transport))?;
    // Not zeros, so that every page is there before it is timed.
    let (_, region) = node.share(vec![0xff; LEN], Access::all())?;
    println!("{} {region}", node.address());
    node.receive_blocking(Match::tag(0), &mut [], PATIENCE * 10)?;
    Ok(())
}
