//! The least that a program can be: it sends one message, then waits.

use std::time::Duration;

use cambric::{Config, Error, Match, Node};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Error> {
    let [_, transport, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::Invalid("usage: cambric-greeter TRANSPORT ADDRESS"));
    };
    let node = Node::open(&Config::loopback(transport.parse()?))?;
    node.send_blocking(node.peer(&address.parse()?)?, 0, b"hello", PATIENCE)?;
    node.receive_blocking(Match::tag(0), &mut [], PATIENCE).map(drop)
}
