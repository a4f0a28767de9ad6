//! Sends a message from one node to another.
use cambric::{Config, Error, Match, Node, Transport::Shm};
use std::time::Duration;

fn main() -> Result<(), Error> {
    let (alice, bob) = (Node::open(&Config::new(Shm))?, Node::open(&Config::new(Shm))?);
    bob.progress_in_thread()?; // In a process of his own, Bob would simply be waiting.
    let (timeout, mut buffer) = (Duration::from_secs(30), [0; 64]);

    let peer = alice.peer(&bob.address())?; // An address prints and parses.
    alice.send_blocking(peer, 7, b"hello, world", timeout)?;
    let message = bob.receive_blocking(Match::tag(7), &mut buffer, timeout)?;
    println!("{}", String::from_utf8_lossy(&buffer[..message.len]));
    Ok(())
}
