//! Round trips through a node, against tokio's own sockets.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener as StdListener, UnixStream as StdStream};
use std::time::{Duration, Instant};

use cambric::{Config, Match, Node, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use crate::{Far, PATIENCE, Pinned, Result, median};

const LENS: [usize; 6] = [16, 700, 5000, 90_000, 1_300_000, 32 << 20];
const TURNS: usize = 5;
const TURN: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
enum Medium {
    Unix,
    Tcp,
    Cambric { transport: Transport, spins: bool },
    Blocking { transport: Transport, spins: bool },
}

const MEDIA: [(&str, Medium); 12] = [
    ("tokio `UnixStream`", Medium::Unix),
    ("tokio `TcpStream`", Medium::Tcp),
    ("`shm`", Medium::Cambric { transport: Transport::Shm, spins: true }),
    ("`udp`", Medium::Cambric { transport: Transport::Udp, spins: true }),
    ("`tcp`", Medium::Cambric { transport: Transport::Tcp, spins: true }),
    ("`shm`, no spin", Medium::Cambric { transport: Transport::Shm, spins: false }),
    ("`udp`, no spin", Medium::Cambric { transport: Transport::Udp, spins: false }),
    ("`tcp`, no spin", Medium::Cambric { transport: Transport::Tcp, spins: false }),
    ("`shm`, blocking", Medium::Blocking { transport: Transport::Shm, spins: true }),
    ("`udp`, blocking", Medium::Blocking { transport: Transport::Udp, spins: true }),
    ("`tcp`, blocking", Medium::Blocking { transport: Transport::Tcp, spins: true }),
    ("`tcp`, blocking, no spin", Medium::Blocking { transport: Transport::Tcp, spins: false }),
];

fn on_tokio<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await? })
}

fn open(transport: Transport, spins: bool) -> Result<Node> {
    let node = Node::open(&Config::loopback(transport))?;
    if !spins {
        node.set_spin(Duration::ZERO)?;
    }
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

/// Of one round trip, in microseconds.
struct Cost {
    time: f64,
    /// At both ends together.
    cpu: f64,
}

/// What a turn talks to.
struct Echo {
    process: u32,
    len: usize,
}

pub(crate) fn measure() -> Result {
    LENS.into_iter().try_for_each(|len| compare(len, ""))
}

/// tokio's rows, and those whose names contain `rows`.
pub(crate) fn compare(len: usize, rows: &str) -> Result {
    if len == 0 {
        return Err("a message has at least one byte".into());
    }
    let media = MEDIA.into_iter().enumerate();
    let media =
        Vec::from_iter(media.filter(|(index, (name, _))| *index < 2 || name.contains(rows)));
    let mut samples = vec![[Vec::new(), Vec::new()]; media.len()];
    for _ in 0..TURNS {
        for (&(index, (_, medium)), [times, cpu_times]) in media.iter().zip(&mut samples) {
            let mut far = Far::start(&["--echo", &index.to_string(), &len.to_string()])?;
            let cost = on_tokio(call(medium, far.place()?, Echo { process: far.0.id(), len }))?;
            times.push(cost.time);
            cpu_times.push(cost.cpu);
        }
    }
    let costs = Vec::from_iter(samples.iter_mut().map(|both| both.each_mut().map(|it| median(it))));
    let ([unix, _], [tcp, tcp_cpu]) = (costs[0], costs[1]);
    println!("| Round trip of {len} bytes | µs | Of Unix | Of TCP | CPU time, of TCP's |");
    println!("|---|---|---|---|---|");
    for ((_, (name, _)), [time, cpu]) in media.into_iter().zip(costs) {
        let (of_unix, of_tcp, cpu) = (time / unix, time / tcp, cpu / tcp_cpu);
        println!("| {name} | {time:.2} | {of_unix:.2} | {of_tcp:.2} | {cpu:.2} |");
    }
    println!();
    Ok(())
}

async fn call(medium: Medium, place: String, echo: Echo) -> Result<Cost> {
    match medium {
        Medium::Unix => {
            let name = SocketAddr::from_abstract_name(place)?;
            call_stream(for_tokio(StdStream::connect_addr(&name)?)?, echo).await
        }
        Medium::Tcp => call_stream(undelayed(TcpStream::connect(place).await?)?, echo).await,
        Medium::Cambric { transport, spins } => {
            let node = open(transport, spins)?;
            node.progress_on_tokio()?;
            let peer = node.peer(&place.parse()?)?;
            let round_trip = async |bytes| {
                let mut spare = node.send(peer, 0, bytes).await?.into_vec();
                // So that an echo that stored nothing is found out.
                spare[0] ^= 0xff;
                Ok(node.receive_into(Match::tag(0), spare).await?.bytes)
            };
            time(round_trip, echo).await
        }
        Medium::Blocking { transport, spins } => {
            let node = open(transport, spins)?;
            let peer = node.peer(&place.parse()?)?;
            let round_trip = async |mut bytes: Vec<u8>| {
                node.send_blocking(peer, 0, &bytes, PATIENCE)?;
                bytes[0] ^= 0xff;
                node.receive_blocking(Match::tag(0), &mut bytes, PATIENCE)?;
                Ok(bytes)
            };
            time(round_trip, echo).await
        }
    }
}

/// A buffer with room to spare, as a server's has, shows tokio that the socket is drained. That
/// saves it a system call.
async fn read_message(
    stream: &mut (impl AsyncRead + Unpin),
    bytes: &mut Vec<u8>,
    len: usize,
) -> Result {
    bytes.clear();
    bytes.reserve(2 * len);
    while bytes.len() < len {
        if stream.read_buf(bytes).await? == 0 {
            // The echo is killed in a moment, and should not complain first.
            std::future::pending::<()>().await;
        }
    }
    Ok(())
}

async fn call_stream(mut stream: impl AsyncRead + AsyncWrite + Unpin, echo: Echo) -> Result<Cost> {
    let len = echo.len;
    let round_trip = async |mut bytes: Vec<u8>| {
        stream.write_all(&bytes).await?;
        read_message(&mut stream, &mut bytes, len).await.map(|()| bytes)
    };
    time(round_trip, echo).await
}

/// The microseconds that all threads of both ends have run for.
fn cpu_time(echo: &Echo) -> Result<f64> {
    let mut nanos = 0;
    for process in [std::process::id(), echo.process] {
        for thread in fs::read_dir(format!("/proc/{process}/task"))? {
            let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += figures.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(nanos as f64 / 1e3)
}

/// The mean, after a warm-up as long as a tenth of the turn. Both ends of each echo are checked.
async fn time(
    mut round_trip: impl AsyncFnMut(Vec<u8>) -> Result<Vec<u8>>,
    echo: Echo,
) -> Result<Cost> {
    let (mut bytes, last) = (vec![1; echo.len], echo.len - 1);
    let _pinned = Pinned::to(0)?;
    let mut cost = Cost { time: 0.0, cpu: 0.0 };
    for length in [TURN / 10, TURN] {
        let (cpu_before, start, mut count) = (cpu_time(&echo)?, Instant::now(), 0_u32);
        while start.elapsed() < length {
            let stamp = count as u8;
            bytes[0] = stamp;
            bytes[last] = stamp;
            bytes = round_trip(bytes).await?;
            assert_eq!((bytes.len(), bytes[0], bytes[last]), (echo.len, stamp, stamp));
            count += 1;
        }
        cost.time = start.elapsed().as_secs_f64() * 1e6 / f64::from(count);
        cost.cpu = (cpu_time(&echo)? - cpu_before) / f64::from(count);
    }
    Ok(cost)
}

pub(crate) fn echo(index: usize, len: usize) -> Result {
    let (_, medium) = *MEDIA.get(index).ok_or("there is no such medium")?;
    on_tokio(async {
        match medium {
            Medium::Unix => {
                let name = format!("cambric-bench-{}", std::process::id());
                let listener = StdListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
                println!("{name}");
                echo_stream(for_tokio(listener.accept()?.0)?, len).await
            }
            Medium::Tcp => {
                let listener = TcpListener::bind("127.0.0.1:0").await?;
                println!("{}", listener.local_addr()?);
                echo_stream(undelayed(listener.accept().await?.0)?, len).await
            }
            Medium::Cambric { transport, spins } => echo_messages(open(transport, spins)?).await,
            Medium::Blocking { transport, spins } => echo_blocking(&open(transport, spins)?, len),
        }
    })
}

async fn echo_stream(mut stream: impl AsyncRead + AsyncWrite + Unpin, len: usize) -> Result {
    let (mut bytes, _pinned) = (Vec::new(), Pinned::to(1)?);
    loop {
        read_message(&mut stream, &mut bytes, len).await?;
        stream.write_all(&bytes).await?;
    }
}

fn echo_blocking(node: &Node, len: usize) -> Result {
    println!("{}", node.address());
    let (mut bytes, _pinned) = (vec![0; len], Pinned::to(1)?);
    loop {
        let message = node.receive_blocking(Match::tag(0), &mut bytes, PATIENCE)?;
        node.send_blocking(message.from, 0, &bytes[..message.len], PATIENCE)?;
    }
}

async fn echo_messages(node: Node) -> Result {
    node.progress_on_tokio()?;
    println!("{}", node.address());
    let (mut spare, _pinned) = (Vec::new(), Pinned::to(1)?);
    loop {
        let message = node.receive_into(Match::tag(0), spare).await?;
        spare = node.send(message.from, 0, message.bytes).await?.into_vec();
    }
}
