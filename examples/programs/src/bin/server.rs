//! A request-reply service on tokio, with Prometheus metrics. Clients come and go as they please.
//!
//! ```text
//! server listen shm:shout 127.0.0.1:9100
//! server ask shm:shout some words
//! ```

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use cambric::{Config, Match, Node, Transport};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [verb, place, metrics] if verb == "listen" => runtime.block_on(listen(place, metrics)),
        [verb, server, words @ ..] if verb == "ask" => runtime.block_on(ask(server, words)),
        _ => Err("usage: server listen PLACE METRICS_IP:PORT | server ask ADDRESS WORD...".into()),
    }
}

/// Shared memory, unless `CAMBRIC_TRANSPORT` says otherwise.
fn config() -> Result<Config, cambric::Error> {
    Config::new(Transport::Shm).with_env()
}

async fn listen(place: &str, metrics: &str) -> Result<(), Box<dyn Error>> {
    let node = Node::open(&config()?.at(place)?)?;
    node.progress_on_tokio()?;
    let (scrapers, observed) = (TcpListener::bind(metrics)?, node.clone());
    println!("listening at {}\nmetrics at {}", node.address(), scrapers.local_addr()?);
    std::thread::spawn(move || {
        for scraper in scrapers.incoming() {
            if let Err(error) = scraper.and_then(|scraper| report(&observed, scraper)) {
                eprintln!("a scrape failed: {error}");
            }
        }
    });

    // There is nothing to accept or to clean up: a request's sender can simply be answered.
    loop {
        let (mut request, node) = (node.receive(Match::any_tag()).await?, node.clone());
        // A task for each reply, so that a slow client holds up nobody else.
        tokio::spawn(async move {
            request.bytes.make_ascii_uppercase();
            match timeout(PATIENCE, node.send(request.from, request.tag, request.bytes)).await {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => eprintln!("a client left before its reply: {error}"),
                Err(_) => eprintln!("a client did not take its reply"),
            }
        });
    }
}

/// Asks about every word at once. A tag pairs each reply with its request.
async fn ask(server: &str, words: &[String]) -> Result<(), Box<dyn Error>> {
    let node = Node::open(&config()?)?;
    node.progress_on_tokio()?;
    let server = node.peer(&server.parse()?)?;
    let mut calls = Vec::new();
    for (tag, word) in (0..).zip(words.iter().cloned()) {
        let node = node.clone();
        calls.push(tokio::spawn(timeout(PATIENCE, async move {
            node.send(server, tag, word.into_bytes()).await?;
            node.receive(Match::tag(tag).from(server)).await
        })));
    }
    for call in calls {
        let reply = call.await?.map_err(|_| "the server did not answer")??;
        println!("{}", String::from_utf8(reply.bytes)?);
    }
    Ok(node.shut_down(PATIENCE).await?)
}

/// Answers any HTTP request with the node's statistics.
fn report(node: &Node, mut scraper: TcpStream) -> io::Result<()> {
    scraper.set_read_timeout(Some(PATIENCE))?;
    let mut request = BufReader::new(io::Read::take(&scraper, 8192)).lines();
    while request.next().transpose()?.is_some_and(|line| !line.is_empty()) {}
    let stats = node.stats();
    write!(scraper, "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n")?;
    for (name, kind, value) in [
        ("sent_bytes_total", "counter", stats.bytes_sent),
        ("received_bytes_total", "counter", stats.bytes_received),
        ("retransmits_total", "counter", stats.retransmits),
        ("peer_errors_total", "counter", stats.errors.peer),
        ("peers", "gauge", stats.peers.in_use.into()),
        ("waiting_messages", "gauge", stats.unexpected_messages.in_use.into()),
    ] {
        write!(scraper, "# TYPE cambric_{name} {kind}\ncambric_{name} {value}\n")?;
    }
    Ok(())
}
