//! A server and 64 clients that are killed, stopped and restarted at random, while their calls and
//! transfers time out at random. `SOAK_ROUNDS` and `SOAK_SEED` choose the run.

use std::io::BufRead;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cambric::{Arena, Error, Node, Peer, RemotePages, Request, Transfer, Transport};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::process::{Process, role, say};
use crate::requests::POSTED_AHEAD;
use crate::transfers::{filled, holds};
use crate::{LONG, free_place, listening_at, open, pattern, runtime};

const PROCESSES: usize = 4;
const CLIENTS_EACH: u64 = 16;
const PAGE: usize = 8 << 10;
const MAX_PAGES: usize = 12;
const SERVER_PAGES: usize = 4096;
/// After this long the server gives a request up.
const PATIENCE: Duration = Duration::from_secs(2);

const ECHO: u16 = 0;
/// The body is a seed and the client's pages, which the server fills or checks.
const WRITE_MINE: u16 = 1;
const READ_MINE: u16 = 2;
const REPORT: u16 = 3;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.trim().parse().expect(name))
}

async fn serve(node: Node) {
    node.progress_on_tokio().unwrap();
    let arena = node.arena(PAGE, SERVER_PAGES).unwrap();
    say("listening");
    while let Some(request) = node.next_request().await.unwrap() {
        tokio::spawn(timeout(PATIENCE, answer(node.clone(), arena.clone(), request)));
    }
}

async fn answer(node: Node, arena: Arena, mut request: Request) -> Result<(), Error> {
    let (mut body, client) = (request.body().await?, request.from());
    match request.tag() {
        ECHO => body.reverse(),
        REPORT => body = report(&node, &arena).into(),
        tag => {
            let (&seed, pages) = body.split_first_chunk().unwrap();
            let (seed, pages) = (u64::from_le_bytes(seed), RemotePages::from_bytes(pages).unwrap());
            let (lease, transfer) = (arena.lease(pages.len())?, Transfer::new().timeout(PATIENCE));
            if tag == WRITE_MINE {
                node.write_lease(client, filled(lease, seed), &pages, transfer).await?;
            } else {
                let lease = node.read_lease(client, lease, &pages, transfer).await?;
                assert!(holds(&lease, seed), "a wrong page was read");
            }
        }
    }
    request.reply(body).await?;
    Ok(())
}

/// What the server holds for its clients, then its open files and its resident memory in MiB.
fn report(node: &Node, arena: &Arena) -> String {
    let stats = node.stats();
    let held = [stats.unexpected_messages.in_use, stats.sends.in_use, node.pending().len() as u32];
    assert!(stats.receives.in_use <= held[2] + POSTED_AHEAD);
    let statm = fs::read_to_string("/proc/self/statm").unwrap();
    let resident: usize = statm.split(' ').nth(1).unwrap().parse().unwrap();
    let files = fs::read_dir("/proc/self/fd").unwrap().count();
    format!("{held:?} {}; {files} {}", SERVER_PAGES - arena.free_pages(), resident / 256)
}

fn files_and_mib(report: &str) -> (usize, usize) {
    let mut numbers = report.rsplit(' ').map(|number| number.parse().unwrap());
    let mib = numbers.next().unwrap();
    (numbers.next().unwrap(), mib)
}

/// One call, which is checked if it succeeds.
async fn ask(node: &Node, arena: &Arena, server: Peer, random: &mut Rng) -> Result<(), Error> {
    let (seed, pages) = (random.u64(..1 << 60), random.usize(1..=MAX_PAGES));
    let order = |pages: &RemotePages| [&seed.to_le_bytes(), &pages.to_bytes()[..]].concat();
    match random.u16(..REPORT) {
        ECHO => {
            let mut body = pattern([16, 3000, 100_000][random.usize(..3)], seed);
            let reply = node.call(server, ECHO, body.clone()).await?;
            body.reverse();
            assert!(reply == body, "a wrong answer came");
        }
        WRITE_MINE => {
            let window = arena.lease(pages).unwrap().open_for_writes()?;
            node.call(server, WRITE_MINE, order(window.remote())).await?;
            assert!(holds(&window.close()?, seed), "a wrong page was written");
        }
        _ => {
            let lease = Arc::new(filled(arena.lease(pages).unwrap(), seed));
            let window = lease.open_for_reads()?;
            node.call(server, READ_MINE, order(window.remote())).await?;
        }
    }
    Ok(())
}

/// Its pages are reused as soon as a call has timed out.
async fn be_a_client(node: Node, place: String, seed: u64, successes: Arc<AtomicU64>) {
    node.progress_on_tokio().unwrap();
    // So that the longest replies to half of them wait to be asked for.
    node.configure(|options| _ = options.eager_bytes.take_if(|_| seed.is_multiple_of(2))).unwrap();
    let (arena, mut random) = (node.arena(PAGE, MAX_PAGES).unwrap(), Rng::with_seed(seed));
    let server = node.peer(&place.parse().unwrap()).unwrap();
    loop {
        let patience =
            if random.bool() { LONG * 10 } else { Duration::from_millis(random.u64(..4)) };
        if let Ok(Ok(())) = timeout(patience, ask(&node, &arena, server, &mut random)).await {
            successes.fetch_add(1, Ordering::Relaxed);
        }
        sleep(Duration::from_millis(random.u64(..40))).await;
    }
}

/// Whenever it is prompted, it waits until each of its clients has had one more answer.
fn be_clients(transport: Transport, place: &str, seed: u64) {
    let (runtime, mut counts) = (runtime(), Vec::new());
    for seed in (0..CLIENTS_EACH).map(|client| seed ^ client) {
        counts.push(Arc::new(AtomicU64::new(0)));
        runtime.spawn(be_a_client(
            open(transport),
            place.into(),
            seed,
            counts.last().unwrap().clone(),
        ));
    }
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    for _ in std::io::stdin().lock().lines() {
        let before: Vec<_> = counts.iter().map(|it| it.load(Ordering::Relaxed)).collect();
        let has_moved =
            |(count, &before): (&Arc<AtomicU64>, _)| count.load(Ordering::Relaxed) > before;
        crate::until(|| counts.iter().zip(&before).all(has_moved));
        say("served");
    }
}

fn play(role: &[String]) {
    // A panic in a task would otherwise end only that.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let (transport, place) = (role[0].parse().unwrap(), &role[1]);
    if let Some(seed) = role.get(2) {
        return be_clients(transport, place, seed.parse().unwrap());
    }
    // It ends with the test, whatever becomes of that.
    thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    runtime().block_on(serve(Node::open(&listening_at(transport, place)).unwrap()));
}

fn soak(transport: Transport) {
    if let Some(role) = role() {
        return play(&role);
    }
    let (rounds, mut random) =
        (setting("SOAK_ROUNDS", 20), Rng::with_seed(setting("SOAK_SEED", 1)));
    let name = free_place(transport, 10 + transport as u8);
    let start = |index: usize, seed: u64| {
        if index > 0 {
            return Process::start(&format!("{transport} {name} {seed}"));
        }
        let mut server = Process::start(&format!("{transport} {name}"));
        server.hear();
        server
    };
    let mut processes: Vec<_> = (0..=PROCESSES).map(|index| start(index, random.u64(..))).collect();
    let probe = open(transport);
    let server = probe.peer(&name.parse().unwrap()).unwrap();
    let report_until = |is_good: &dyn Fn(&str) -> bool| {
        let deadline = Instant::now() + LONG;
        loop {
            let report = probe.block_on(probe.call(server, REPORT, ""), LONG);
            match report.map(|text| String::from_utf8(text).unwrap()) {
                Ok(report) if is_good(&report) => return report,
                report => assert!(Instant::now() < deadline, "the server is stuck at {report:?}"),
            }
            thread::sleep(Duration::from_millis(5));
        }
    };
    let mut warm_mib = 0;
    for round in 0..rounds {
        if round == rounds * 3 / 4 {
            warm_mib = files_and_mib(&report_until(&|_| true)).1;
        }
        thread::sleep(Duration::from_millis(random.u64(..40)));
        // The server lives through the second half, so that any growth shows.
        let victim = random.usize(usize::from(round >= rounds / 2)..=PROCESSES);
        assert_eq!(processes[victim].child.try_wait().unwrap(), None, "in round {round}");
        processes[victim].signal(libc::SIGSTOP);
        thread::sleep(Duration::from_millis(random.u64(..20)));
        if victim > 0 {
            report_until(&|_| true);
        }
        if random.bool() {
            processes[victim].signal(libc::SIGCONT);
        } else {
            drop(processes.remove(victim));
            processes.insert(victim, start(victim, random.u64(..)));
        }
    }
    for mut clients in processes.split_off(1) {
        clients.prompt();
        assert_eq!(clients.hear(), "served");
    }
    let holds_nothing = |it: &str| it.starts_with("[0, 0, 0] 0;") && files_and_mib(it).0 < 32;
    let (files, mib) = files_and_mib(&report_until(&holds_nothing));
    assert!(mib < 128.min(warm_mib + 16), "the server has grown from {warm_mib} to {mib} MiB");
    println!("{transport}: after {rounds} rounds: {files} files, {mib} MiB, from {warm_mib} MiB");
}

#[test]
fn on_shared_memory() {
    soak(Transport::Shm);
}

#[test]
fn on_udp() {
    soak(Transport::Udp);
}

#[test]
fn on_tcp() {
    soak(Transport::Tcp);
}
