//! A request-reply service on tokio, with Prometheus metrics. Clients come and go as they please.
//!
//! ```text
//! server listen shm:shout 127.0.0.1:9100
//! server ask shm:shout some words
//!
//! CAMBRIC_KEY=secret server listen 127.0.0.1:7100 127.0.0.1:9100
//! CAMBRIC_KEY=secret server ask 127.0.0.1:7100 some words
//! ```

use std::error::Error;
use std::net::TcpListener;

use cambric::{Config, Node, Request};
use cambric_examples::{WAIT, exit_on_error, serve_metrics};
use tokio::time::timeout;

const SHOUT: u16 = 1;
const USAGE: &str = "usage: server listen PLACE METRICS_IP:PORT | server ask ADDRESS WORD...
A PLACE is shm:NAME or HOST:PORT. To ask at HOST:PORT, give both ends the same CAMBRIC_KEY.";

fn main() {
    exit_on_error(run());
}

fn run() -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let config = Config::from_env()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, place, metrics] if verb == "listen" => {
            runtime.block_on(listen(&config.at(place)?, TcpListener::bind(metrics)?))
        }
        [verb, server, words @ ..] if verb == "ask" => {
            runtime.block_on(ask(&config, server, words))
        }
        _ => Err(USAGE.into()),
    }
}

async fn listen(config: &Config, scrapers: TcpListener) -> Result<(), Box<dyn Error>> {
    let node = Node::open(config)?;
    node.progress_on_tokio()?;
    println!("listening at {}\nmetrics at {}", node.address(), scrapers.local_addr()?);
    serve_metrics(node.clone(), scrapers);

    // There is nothing to accept or to clean up.
    while let Some(request) = node.next_request().await? {
        // A task for each, so that a slow client holds up nobody else.
        tokio::spawn(async {
            match timeout(WAIT, answer(request)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => eprintln!("a client left before its reply: {error}"),
                Err(_) => eprintln!("a client stopped before its reply"),
            }
        });
    }
    Ok(())
}

async fn answer(mut request: Request) -> Result<(), cambric::Error> {
    if request.tag() != SHOUT {
        request.refuse();
        return Ok(());
    }
    let mut text = request.body().await?;
    text.make_ascii_uppercase();
    request.reply(text).await?;
    Ok(())
}

/// Asks about every word at once.
async fn ask(config: &Config, server: &str, words: &[String]) -> Result<(), Box<dyn Error>> {
    let node = Node::open(config)?;
    node.progress_on_tokio()?;
    let server = node.peer(&server.parse()?)?;
    let calls = words.iter().cloned().map(|word| {
        let node = node.clone();
        tokio::spawn(timeout(WAIT, async move { node.call(server, SHOUT, word).await }))
    });
    for call in calls.collect::<Vec<_>>() {
        let reply = call.await?.map_err(|_| "the server did not answer")??;
        println!("{}", String::from_utf8(reply)?);
    }
    Ok(node.shut_down(WAIT).await?)
}
