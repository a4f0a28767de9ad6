//! The examples in the manual, which run as this crate's doctests, and the lines that they share.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use cambric::{Config, Domain, Error, Node, Peer, ReadyEndpoint, Transport};

/// How long an example waits for anything.
pub const WAIT: Duration = Duration::from_secs(30);

/// Ends the program with an error's text, which says more than what a failed `main` prints.
pub fn exit_on_error(outcome: Result<(), impl Display>) {
    if let Err(error) = outcome {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

/// A domain with one endpoint, and that endpoint as its own peer.
pub fn talk_to_myself() -> Result<(Domain, ReadyEndpoint, Peer), Error> {
    let mut domain = Domain::new()?;
    let own = domain.open(&Config::new(Transport::Shm))?;
    let address = domain.address(own.endpoint)?;
    let peer = domain.insert(own.addresses, &address)?;
    Ok((domain, own, peer))
}

/// Has a thread answer any HTTP request with the node's statistics, as Prometheus reads them.
pub fn serve_metrics(node: Node, scrapers: TcpListener) {
    std::thread::spawn(move || {
        for scraper in scrapers.incoming() {
            if let Err(error) = scraper.and_then(|scraper| report(&node, scraper)) {
                eprintln!("a scrape failed: {error}");
            }
        }
    });
}

fn report(node: &Node, mut scraper: TcpStream) -> io::Result<()> {
    scraper.set_read_timeout(Some(WAIT))?;
    let mut request = BufReader::new((&scraper).take(8192)).lines();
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

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    mod readme {}

    #[doc = include_str!("../../../docs/guide.md")]
    mod guide {}

    #[doc = include_str!("../../../docs/services.md")]
    mod services {}

    #[doc = include_str!("../../../docs/settings.md")]
    mod settings {}

    #[doc = include_str!("../../../docs/transports.md")]
    mod transports {}

    #[doc = include_str!("../../../docs/debugging.md")]
    mod debugging {}

    #[doc = include_str!("../../../docs/bare-metal.md")]
    mod bare_metal {}
}

#[cfg(doctest)]
#[doc = include_str!("../tests/first-release.md")]
mod first_release {}
