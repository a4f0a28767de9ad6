//! Starts a second process, which sends this one a message.
use cambric::{Config, Match, Node, Transport};
use std::{env, error::Error, process::Command, time::Duration};

fn main() -> Result<(), Box<dyn Error>> {
    let node = Node::open(&Config::new(Transport::Shm))?; // `Auto` reaches other hosts too.
    let timeout = Duration::from_secs(30);
    if let Ok(address) = env::var("HELLO_TO") {
        let parent = node.peer(&address.parse()?)?;
        return Ok(node.send_blocking(parent, 7, b"hello, world", timeout)?);
    }
    let address = node.address().to_string();
    let mut child = Command::new(env::current_exe()?).env("HELLO_TO", address).spawn()?;

    let mut buffer = [0; 64];
    let message = node.receive_blocking(Match::tag(7), &mut buffer, timeout)?;
    println!("{}", String::from_utf8_lossy(&buffer[..message.len]));
    child.wait()?;
    Ok(())
}
