//! A gibibyte in shuffled pages, against one contiguous write of it.

use std::time::Instant;

use cambric::{Access, Buffer, Config, Error, Match, Node, PageMap, RemoteRegion, Transport};

use crate::{Far, PATIENCE, Result, median};

const PAGE_LEN: usize = 64 << 10;
const PAGES: u32 = 16_384;
const LEN: usize = PAGE_LEN * PAGES as usize;
const TURNS: usize = 5;
const IMMEDIATE: u32 = 7;
const WAYS: [&str; 3] = ["Contiguous", "Shuffled 64 KiB pages", "The same, each with an immediate"];

pub(crate) fn measure() -> Result {
    let mut far = Far::start(&["--target"])?;
    let place = far.place()?;
    let (address, region) = place.split_once(' ').ok_or("the far end named no region")?;
    let node = Node::open(&Config::new(Transport::Shm))?;
    let (peer, region) = (node.peer(&address.parse()?)?, region.parse::<RemoteRegion>()?);
    let mut source = vec![0; LEN];
    source.chunks_mut(PAGE_LEN).zip(0..).for_each(|(page, number)| page.fill(filling(number)));
    let (mut source, mut rng) = (Buffer::from(source), fastrand::Rng::with_seed(1));
    let mut speeds = WAYS.map(|_| Vec::new());
    for way in (0..TURNS).flat_map(|_| 0..WAYS.len()) {
        let [mut from, mut to] = [(); 2].map(|()| Vec::from_iter(0..PAGES));
        if way > 0 {
            rng.shuffle(&mut from);
            rng.shuffle(&mut to);
        }
        let (at, pages) = ((&region, 0), PageMap::new(PAGE_LEN, &from, &to));
        let immediate = (way == 2).then_some(IMMEDIATE);
        node.send_blocking(peer, immediate.map_or(0, u64::from), &[], PATIENCE)?;
        let start = Instant::now();
        source = match way {
            0 => node.block_on(node.write(peer, at, source), PATIENCE),
            _ => node.block_on(node.write_pages(peer, at, pages, immediate, source), PATIENCE),
        }?;
        speeds[way].push(LEN as f64 / 1e9 / start.elapsed().as_secs_f64());
        for (&from, &to) in from.iter().zip(&to).step_by(64) {
            let (mut page, at) = ([0; PAGE_LEN], (&region, u64::from(to) * PAGE_LEN as u64));
            node.read_blocking(peer, at, &mut page, PATIENCE)?;
            assert!(page == [filling(from); PAGE_LEN], "page {to} is wrong");
        }
    }
    let speeds = speeds.map(|mut speeds| median(&mut speeds));
    println!("| Write of 1 GiB on `shm` | GB/s | Of contiguous |\n|---|---|---|");
    for (way, speed) in WAYS.into_iter().zip(speeds) {
        println!("| {way} | {speed:.2} | {:.2} |", speed / speeds[0]);
    }
    println!();
    Ok(())
}

fn filling(page: u32) -> u8 {
    (page % 251) as u8
}

/// A message comes before each write, with the immediate to expect as its tag.
pub(crate) fn target() -> Result {
    let node = Node::open(&Config::new(Transport::Shm))?;
    // Not zeros, so that every page is there before it is timed.
    let (_, region) = node.share(vec![0xff; LEN], Access::all())?;
    println!("{} {region}", node.address());
    loop {
        let serve = async {
            if node.receive(Match::any_tag()).await?.tag == u64::from(IMMEDIATE) {
                assert_eq!(node.expect_immediates(IMMEDIATE, PAGES, None).await?, LEN);
            }
            Ok::<_, Error>(())
        };
        node.block_on(serve, PATIENCE)?;
    }
}
