//! How soon a new process's first message arrives, and how much memory it then holds.

use std::time::{Duration, Instant};
use std::{fs, thread};

use cambric::{Config, Match, Node, Transport};

use crate::{Far, PATIENCE, Result, median};

const STARTS: usize = 21;

pub(crate) fn measure() -> Result {
    println!(
        "| New process | To its first message, ms | Resident, MiB | Of that, anonymous |\n|---|---|---|---|"
    );
    for transport in [Transport::Auto, Transport::Shm, Transport::Udp, Transport::Tcp] {
        let node = Node::open(&Config::loopback(transport))?;
        node.progress_in_thread()?;
        let (address, mut columns) = (node.address().to_string(), [vec![], vec![], vec![]]);
        for _ in 0..STARTS {
            let start = Instant::now();
            let far = Far::start_program("cambric-greeter", &[transport.name(), &address])?;
            node.receive_blocking(Match::tag(0), &mut [0; 8], PATIENCE)?;
            columns[0].push(start.elapsed().as_secs_f64() * 1e3);
            thread::sleep(Duration::from_millis(30));
            let summary = fs::read_to_string(format!("/proc/{}/smaps_rollup", far.0.id()))?;
            columns[1].push(mib(&summary, "Rss:")?);
            columns[2].push(mib(&summary, "Anonymous:")?);
        }
        let [time, resident, dirty] = columns.map(|mut column| median(&mut column));
        println!("| `{transport}` | {time:.2} | {resident:.2} | {dirty:.2} |");
    }
    Ok(())
}

fn mib(summary: &str, field: &str) -> Result<f64> {
    let line = summary.lines().find_map(|line| line.strip_prefix(field)).ok_or(field)?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
