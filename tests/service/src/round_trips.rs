//! Async round trips, against tokio's own sockets.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener as StdListener, UnixStream as StdStream};
use std::time::{Duration, Instant};

use cambric::{Config, Domain, Match, Node, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use crate::{Far, PATIENCE, Result, median};

const LEN: usize = 64;
const TURNS: usize = 5;
const TURN: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
enum Medium {
    Unix,
    Tcp,
    Cambric { transport: Transport, spins: bool },
}

const MEDIA: [(&str, Medium); 7] = [
    ("tokio `UnixStream`", Medium::Unix),
    ("tokio `TcpStream`", Medium::Tcp),
    ("`shm`", Medium::Cambric { transport: Transport::Shm, spins: true }),
    ("`udp`", Medium::Cambric { transport: Transport::Udp, spins: true }),
    ("`tcp`", Medium::Cambric { transport: Transport::Tcp, spins: true }),
    ("`shm`, no spin", Medium::Cambric { transport: Transport::Shm, spins: false }),
    ("`tcp`, no spin", Medium::Cambric { transport: Transport::Tcp, spins: false }),
];

fn on_tokio<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await? })
}

fn open(transport: Transport, spins: bool) -> Result<Node> {
    let mut domain = Domain::new()?;
    if !spins {
        domain.set_spin(Duration::ZERO);
    }
    let node = Node::open_in(domain, &Config::loopback(transport))?;
    node.progress_on_tokio()?;
    Ok(node)
}

fn for_tokio(stream: StdStream) -> Result<UnixStream> {
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}

fn undelayed(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub(crate) fn measure() -> Result {
    let mut times = MEDIA.map(|_| Vec::new());
    for _ in 0..TURNS {
        for (index, (_, medium)) in MEDIA.into_iter().enumerate() {
            let mut far = Far::start(&["--echo", &index.to_string()])?;
            times[index].push(on_tokio(call(medium, far.place()?))?);
        }
    }
    let times = times.map(|mut times| median(&mut times));
    println!("| Round trip of {LEN} bytes | µs | Of Unix | Of TCP |\n|---|---|---|---|");
    for ((name, _), time) in MEDIA.into_iter().zip(times) {
        println!("| {name} | {time:.2} | {:.2} | {:.2} |", time / times[0], time / times[1]);
    }
    println!();
    Ok(())
}

async fn call(medium: Medium, place: String) -> Result<f64> {
    match medium {
        Medium::Unix => {
            let name = SocketAddr::from_abstract_name(place)?;
            call_stream(for_tokio(StdStream::connect_addr(&name)?)?).await
        }
        Medium::Tcp => call_stream(undelayed(TcpStream::connect(place).await?)?).await,
        Medium::Cambric { transport, spins } => {
            let node = open(transport, spins)?;
            let peer = node.peer(&place.parse()?)?;
            let round_trip = async |bytes| {
                let mut spare = node.send(peer, 0, bytes).await?.into_vec();
                spare.clear();
                Ok(node.receive_into(Match::tag(0), spare).await?.bytes)
            };
            time(round_trip).await
        }
    }
}

/// A buffer with room to spare, as a server's has, shows tokio that the socket is drained. That
/// saves it a system call.
async fn read_message(stream: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> Result {
    bytes.clear();
    bytes.reserve(2 * LEN);
    while bytes.len() < LEN {
        if stream.read_buf(bytes).await? == 0 {
            // The echo is killed in a moment, and should not complain first.
            std::future::pending::<()>().await;
        }
    }
    Ok(())
}

async fn call_stream(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<f64> {
    let round_trip = async |mut bytes: Vec<u8>| {
        stream.write_all(&bytes).await?;
        read_message(&mut stream, &mut bytes).await.map(|()| bytes)
    };
    time(round_trip).await
}

/// The mean round trip in microseconds, after a warm-up as long as a tenth of the turn.
async fn time(mut round_trip: impl AsyncFnMut(Vec<u8>) -> Result<Vec<u8>>) -> Result<f64> {
    let (mut bytes, mut mean) = (vec![0; LEN], 0.0);
    for length in [TURN / 10, TURN] {
        let (start, mut count) = (Instant::now(), 0_u32);
        while start.elapsed() < length {
            for stamp in 0..50 {
                bytes.fill(stamp);
                bytes = round_trip(bytes).await?;
                assert_eq!(bytes, [stamp; LEN]);
                count += 1;
            }
        }
        mean = start.elapsed().as_secs_f64() * 1e6 / f64::from(count);
    }
    Ok(mean)
}

pub(crate) fn echo(index: usize) -> Result {
    let (_, medium) = *MEDIA.get(index).ok_or("there is no such medium")?;
    on_tokio(async {
        match medium {
            Medium::Unix => {
                let name = format!("cambric-bench-{}", std::process::id());
                let listener = StdListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
                println!("{name}");
                echo_stream(for_tokio(listener.accept()?.0)?).await
            }
            Medium::Tcp => {
                let listener = TcpListener::bind("127.0.0.1:0").await?;
                println!("{}", listener.local_addr()?);
                echo_stream(undelayed(listener.accept().await?.0)?).await
            }
            Medium::Cambric { transport, spins } => echo_messages(open(transport, spins)?).await,
        }
    })
}

async fn echo_stream(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    let mut bytes = Vec::new();
    loop {
        read_message(&mut stream, &mut bytes).await?;
        stream.write_all(&bytes).await?;
    }
}

async fn echo_messages(node: Node) -> Result {
    println!("{}", node.address());
    let mut spare = Vec::new();
    loop {
        let message = node.receive_into(Match::tag(0), spare).await?;
        spare = node.send(message.from, 0, message.bytes).await?.into_vec();
    }
}
