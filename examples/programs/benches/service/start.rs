//! How soon a new process's first message arrives, and how much memory it then holds.

use std::time::{Duration, Instant};
use std::{fs, thread};

use cambric::{Address, Config, Match, Node, Transport};

use crate::{Far, PATIENCE, Result, median};

const STARTS: usize = 21;

pub(crate) fn measure() -> Result {
    println!("| New process | To its first message, ms | Resident when idle, MiB |\n|---|---|---|");
    for transport in [Transport::Auto, Transport::Shm, Transport::Udp, Transport::Tcp] {
        let node = Node::open(&Config::loopback(transport))?;
        node.progress_in_thread()?;
        let (address, mut times, mut sizes) = (node.address().to_string(), vec![], vec![]);
        for _ in 0..STARTS {
            let start = Instant::now();
            let far = Far::start(&["--greet", transport.name(), &address])?;
            node.receive_blocking(Match::tag(0), &mut [0; 8], PATIENCE)?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
            thread::sleep(Duration::from_millis(30));
            sizes.push(resident_mib(&far)?);
        }
        println!("| `{transport}` | {:.2} | {:.2} |", median(&mut times), median(&mut sizes));
    }
    Ok(())
}

fn resident_mib(far: &Far) -> Result<f64> {
    let summary = fs::read_to_string(format!("/proc/{}/smaps_rollup", far.0.id()))?;
    let line = summary.lines().find_map(|line| line.strip_prefix("Rss:")).ok_or("no Rss")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

pub(crate) fn greet(transport: Transport, address: &Address) -> Result {
    let node = Node::open(&Config::loopback(transport))?;
    node.send_blocking(node.peer(address)?, 0, b"hello", PATIENCE)?;
    node.receive_blocking(Match::tag(0), &mut [], PATIENCE)?;
    Ok(())
}
