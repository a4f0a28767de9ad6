//! Moves a paged cache, layer by layer, into leased pages of another process. The first sender is
//! killed half-way, and a second carries on from there.

use std::error::Error;
use std::process::Command;

use cambric::{Arena, Config, Lease, Match, Node, Peer, RemotePages, Transfer, Transport};
use cambric_examples::{WAIT, exit_on_error};

const PAGE_LEN: usize = 64 << 10;
const PAGES_PER_LAYER: usize = 16;
const LAYERS: u64 = 8;
/// The layer that the first sender does not live to send.
const FATAL_LAYER: u64 = 3;
const HELLO: u64 = u64::MAX;

fn main() {
    exit_on_error(run());
}

fn run() -> Result<(), Box<dyn Error>> {
    let node = Node::open(&Config::new(Transport::Shm).with_env()?)?;
    let arena = node.arena(PAGE_LEN, LAYERS as usize * PAGES_PER_LAYER)?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => receive(&node, &arena),
        [receiver] => Ok(node.block_on(send(&node, &arena, node.peer(&receiver.parse()?)?), WAIT)?),
        _ => Err("usage: cache".into()),
    }
}

fn receive(node: &Node, arena: &Arena) -> Result<(), Box<dyn Error>> {
    let (mut cache, program) = (Vec::new(), std::env::current_exe()?);
    while cache.len() < LAYERS as usize {
        let mut process = Command::new(&program).arg(node.address().to_string()).spawn()?;
        let sender = node.receive_blocking(Match::tag(HELLO), &mut [], WAIT)?.from;
        let is_doomed = cache.is_empty();
        for layer in cache.len() as u64..LAYERS {
            if is_doomed && layer == FATAL_LAYER {
                process.kill().and_then(|()| process.wait())?;
            }
            match node.block_on(fetch(node, arena, sender, layer), WAIT) {
                Err(error @ cambric::Error::Peer(_)) => {
                    println!("layer {layer} failed: {error}");
                    break;
                }
                pages => cache.push(pages?),
            }
            println!("layer {layer} is in");
        }
        process.wait()?;
    }
    let pages = cache.iter().flat_map(Lease::pages).zip(0..);
    let right = pages.filter(|(page, number)| page.iter().all(|byte| byte == number)).count();
    println!("{right} of {} pages are right", LAYERS as usize * PAGES_PER_LAYER);
    Ok(())
}

/// Asks for a layer. If that fails, the window is dropped: its pages go back to the arena, and no
/// late write can land in them.
async fn fetch(
    node: &Node,
    arena: &Arena,
    sender: Peer,
    layer: u64,
) -> Result<Lease, cambric::Error> {
    let window = arena.lease(PAGES_PER_LAYER)?.open_for_writes()?;
    node.send(sender, layer, window.remote().to_bytes()).await?;
    node.receive(Match::tag(layer).from(sender)).await?;
    window.close()
}

async fn send(node: &Node, arena: &Arena, receiver: Peer) -> Result<(), cambric::Error> {
    node.send(receiver, HELLO, "").await?;
    loop {
        let order = node.receive(Match::any_tag().from(receiver)).await?;
        let (layer, target) = (order.tag, RemotePages::from_bytes(&order.bytes)?);
        let mut pages = arena.lease(PAGES_PER_LAYER)?;
        for (page, number) in pages.pages_mut().zip(layer as usize * PAGES_PER_LAYER..) {
            page.fill(number as u8);
        }
        // The notification arrives only if every page has.
        node.write_lease(receiver, pages, &target, Transfer::new().notify(layer, "")).await?;
        if layer == LAYERS - 1 {
            return Ok(());
        }
    }
}
