//! Moves a paged cache, layer by layer, into scattered pages of another process. The first sender
//! is killed in the middle of a layer, and a second carries on from there.

use std::error::Error;
use std::process::{Child, Command};
use std::time::Duration;

use cambric::{Access, Buffer, Config, Match, Node, PageMap, RegionOptions, Transport};

const TIMEOUT: Duration = Duration::from_secs(60);
const PAGE_LEN: usize = 64 << 10;
const PAGES_PER_LAYER: u32 = 16;
const LAYERS: u32 = 8;
const PAGES: u32 = LAYERS * PAGES_PER_LAYER;
/// The layer that the first sender never finishes.
const FATAL_LAYER: u32 = 3;
const HELLO: u64 = 1;

/// Where the receiver's allocator has put a page.
fn place_of(page: u32) -> u32 {
    page * 37 % PAGES
}

fn main() -> Result<(), Box<dyn Error>> {
    let node = Node::open(&Config::new(Transport::Shm).with_env()?)?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => receive(&node),
        [receiver, pool, first_layer] => send(&node, receiver, pool, first_layer.parse()?),
        _ => Err("usage: cache".into()),
    }
}

fn receive(node: &Node) -> Result<(), Box<dyn Error>> {
    node.progress_in_thread()?;
    let (pool, _) = node.share(vec![0; PAGES as usize * PAGE_LEN], Access::empty())?;
    let mut layer = 0;
    while layer < LAYERS {
        // Each sender gets a key of its own. Once that is revoked, no late write of its can land.
        let (window, key) = node.with_domain(|domain, endpoint| {
            let rights = RegionOptions::new(Access::WRITE);
            let window = domain.window(pool, 0..PAGES as usize * PAGE_LEN, rights)?;
            domain.describe(window, endpoint).map(|key| (window, key))
        })?;
        let arguments = [node.address().to_string(), key.to_string(), layer.to_string()];
        let mut sender = Command::new(std::env::current_exe()?).args(arguments).spawn()?;
        match receive_layers(node, &mut sender, &mut layer) {
            Err(error @ cambric::Error::Peer(_)) => println!("layer {layer} failed: {error}"),
            finished => finished?,
        }
        node.with_domain(|domain, _| domain.revoke(window))?;
        sender.wait()?;
    }

    let cache = node.with_domain(|domain, _| domain.revoke(pool))?;
    let pages: Vec<&[u8]> = cache.chunks(PAGE_LEN).collect();
    let is_right = |&page: &u32| pages[place_of(page) as usize].iter().all(|&it| it == page as u8);
    println!("{} of {PAGES} pages are right", (0..PAGES).filter(is_right).count());
    Ok(())
}

fn receive_layers(node: &Node, sender: &mut Child, layer: &mut u32) -> Result<(), cambric::Error> {
    let hello = || node.receive_blocking(Match::tag(HELLO), &mut [], TIMEOUT);
    let (from, is_doomed) = (hello()?.from, *layer == 0);
    while *layer < LAYERS {
        if is_doomed && *layer == FATAL_LAYER {
            hello()?;
            sender.kill().expect("it is our child");
        }
        // Every page carries its layer's number. They may land in any order, and before this call.
        node.block_on(node.expect_immediates(*layer, PAGES_PER_LAYER, Some(from)), TIMEOUT)?;
        println!("layer {layer} is in");
        *layer += 1;
    }
    Ok(())
}

fn send(node: &Node, receiver: &str, pool: &str, first_layer: u32) -> Result<(), Box<dyn Error>> {
    let (receiver, pool) = (node.peer(&receiver.parse()?)?, pool.parse()?);
    let pages: Vec<Vec<u8>> = (0..PAGES).map(|page| vec![page as u8; PAGE_LEN]).collect();
    let mut cache = Buffer::from(pages.concat());
    node.send_blocking(receiver, HELLO, &[], TIMEOUT)?;
    for layer in first_layer..LAYERS {
        let stops = first_layer == 0 && layer == FATAL_LAYER;
        let count = if stops { PAGES_PER_LAYER / 2 } else { PAGES_PER_LAYER };
        let from: Vec<u32> = (layer * PAGES_PER_LAYER..).take(count as usize).collect();
        let to: Vec<u32> = from.iter().copied().map(place_of).collect();
        let pages = PageMap::new(PAGE_LEN, &from, &to);
        let write = node.write_pages(receiver, (&pool, 0), pages, Some(layer), cache);
        cache = node.block_on(write, TIMEOUT)?;
        if stops {
            node.send_blocking(receiver, HELLO, &[], TIMEOUT)?;
            std::thread::sleep(TIMEOUT);
        }
    }
    Ok(())
}
