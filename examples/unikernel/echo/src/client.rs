//! An ordinary Linux process that checks an echo service, from four endpoints at once.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use cambric::{
    AccessFault, Address, Atomic, AtomicOp, Buffer, Completion, Config, Domain, Error, Event,
    Match, OperationKind, Options, Peer, ReadyEndpoint, RemoteRegion, Transport,
};
use cambric_echo::{CLIENTS, DESCRIBE, DESCRIPTION_LEN};

const USAGE: &str = "usage: echo-client [--restart] IP:PORT...
Checks messages, reads, writes and atomics against each echo service. With --restart it then waits
for them to be restarted, and checks them again.";

const PATIENCE: Duration = Duration::from_secs(60);
/// The region starts with a word for each client and one that they share. Then each has a lane.
const WORDS_LEN: usize = 64;
const SHARED_WORD: u64 = 8 * CLIENTS as u64;
const ADDITIONS: u64 = 50;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn ensure(holds: bool, complaint: impl Into<String>) -> Outcome {
    if holds { Ok(()) } else { Err(complaint.into().into()) }
}

/// Lengths for each protocol, up to `longest`.
fn lengths(longest: usize) -> impl Iterator<Item = usize> {
    let steps = [0, 1, 8, 33, 400, 513, 1024, 1500, 8192, 20_000, 65_537, 300_000];
    steps.into_iter().filter(move |&len| len < longest).chain([longest])
}

struct Client {
    domain: Domain,
    own: ReadyEndpoint,
    server: Peer,
    region: RemoteRegion,
    longest: usize,
    random: fastrand::Rng,
}

impl Client {
    fn connect(address: &Address, seed: u64) -> Outcome<Self> {
        let mut domain = Domain::new()?;
        let own = domain.open(&Config::new(Transport::Udp))?;
        let server = domain.insert(own.addresses, address)?;
        let (region, random) = (RemoteRegion::from_key(0, 0), fastrand::Rng::with_seed(seed));
        let mut client = Self { domain, own, server, region, longest: 0, random };
        client.greet()?;
        Ok(client)
    }

    fn next(&mut self) -> Result<Completion, Error> {
        self.domain.wait_completion(self.own.completions, PATIENCE)
    }

    fn finish(&mut self) -> Result<Completion, Error> {
        self.next().and_then(|done| done.result.map(|()| done))
    }

    fn noise(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        bytes
    }

    fn ask(&mut self, tag: u64, request: Vec<u8>, room: usize) -> Result<Vec<u8>, Error> {
        let (endpoint, wanted) = (self.own.endpoint, Match::tag(tag).from(self.server));
        self.domain.send(endpoint, self.server, tag, request, Options::new())?;
        let posted = self.domain.receive(endpoint, wanted, vec![0; room], Options::new());
        let first = self.next()?;
        posted?;
        let second = self.next()?;
        first.result.and(second.result)?;
        Ok(if first.kind == OperationKind::Receive { first } else { second }.bytes().to_vec())
    }

    fn greet(&mut self) -> Outcome {
        let answer = self.ask(DESCRIBE, Vec::new(), DESCRIPTION_LEN)?;
        let (region, longest) = answer.split_last_chunk().ok_or("the description is too short")?;
        self.region = RemoteRegion::from_bytes(region)?;
        self.longest = u64::from_le_bytes(*longest).try_into()?;
        Ok(())
    }

    fn check_messages(&mut self) -> Outcome {
        for len in lengths(self.longest) {
            let (tag, message) = (self.random.u64(1..), self.noise(len));
            let echo = self.ask(tag, message.clone(), len + 1)?;
            ensure(echo == message, format!("a message of {len} bytes came back changed"))?;
        }
        Ok(())
    }

    fn lane_len(&self) -> usize {
        (self.region.size() as usize).saturating_sub(WORDS_LEN) / CLIENTS
    }

    fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        let (endpoint, place) = (self.own.endpoint, (&self.region, offset));
        self.domain.read(endpoint, self.server, place, vec![0; len], Options::new())?;
        Ok(self.finish()?.buffer.into_vec())
    }

    fn check_access(&mut self, lane: usize) -> Outcome {
        for len in lengths(self.lane_len()) {
            // Each ends where the lane does, so that they start at every alignment.
            let offset = (WORDS_LEN + (lane + 1) * self.lane_len() - len) as u64;
            let (endpoint, bytes) = (self.own.endpoint, self.noise(len));
            let place = (&self.region, offset);
            self.domain.write(endpoint, self.server, place, bytes.clone(), Options::new())?;
            self.finish()?;
            let found = self.read(offset, len)?;
            ensure(found == bytes, format!("{len} bytes read are not those written"))?;
        }
        Ok(())
    }

    fn fetch(&mut self, offset: u64, atomic: Atomic<'_>) -> Outcome<u64> {
        let (endpoint, place) = (self.own.endpoint, (&self.region, offset));
        self.domain.atomic(
            endpoint,
            self.server,
            place,
            atomic,
            Buffer::empty(),
            Options::new(),
        )?;
        Ok(self.finish()?.data.ok_or("an atomic fetched nothing")?)
    }

    /// Returns what each of its additions to the shared word found there.
    fn check_atomics(&mut self, lane: usize) -> Outcome<Vec<u64>> {
        let (word, old, new) = (8 * lane as u64, self.random.u64(..), self.random.u64(..));
        self.fetch(word, Atomic::fetch(AtomicOp::Write, &[old]))?;
        let found = [
            self.fetch(word, Atomic::compare(AtomicOp::SwapIfEqual, &[new], &[!old]))?,
            self.fetch(word, Atomic::compare(AtomicOp::SwapIfEqual, &[new], &[old]))?,
            self.fetch(word, Atomic::fetch(AtomicOp::Read, &[0u64]))?,
        ];
        ensure(found == [old, old, new], "compare-and-swap went wrong")?;
        let add_one = |_| self.fetch(SHARED_WORD, Atomic::fetch(AtomicOp::Sum, &[1u64]));
        (0..ADDITIONS).map(add_one).collect()
    }

    fn check(&mut self, lane: usize) -> Outcome<Vec<u64>> {
        self.check_messages()?;
        self.check_access(lane)?;
        self.check_atomics(lane)
    }

    /// Keeps asking until the server fails. The failure must also be an event.
    fn await_failure(&mut self) -> Outcome<Error> {
        let error = until(|| self.ask(1, vec![1], 1).err())?;
        let events = self.own.events;
        let is_news =
            |event: &Event| matches!(event, Event::PeerDown { .. } | Event::PeerRestarted { .. });
        while !is_news(&self.domain.wait_event(events, PATIENCE)?) {}
        ensure(matches!(error, Error::Peer(_)), format!("the restart was reported as: {error}"))?;
        Ok(error)
    }

    /// Greets the new server, which must not honour the old one's key.
    fn recover(&mut self) -> Outcome {
        let old = self.region;
        until(|| self.greet().ok())?;
        let new = std::mem::replace(&mut self.region, RemoteRegion::from_key(old.key(), 0));
        let refusal = self.read(0, 8);
        self.region = new;
        ensure(refusal == Err(AccessFault::Key.into()), "a key outlived its server")
    }
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> Outcome<T> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        match attempt() {
            Some(found) => return Ok(found),
            None => thread::sleep(Duration::from_millis(20)),
        }
    }
    Err("the server was not restarted in time".into())
}

/// Gives each client a thread and a lane.
fn together<T: Send>(
    clients: &mut [Client],
    work: impl Fn(&mut Client, usize) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    thread::scope(|scope| {
        let start = |(lane, client)| {
            let work = &work;
            scope.spawn(move || work(client, lane))
        };
        let threads: Vec<_> = clients.iter_mut().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| "a client panicked")?).collect()
    })
}

fn check_server(address: &Address, clients: &mut [Client]) -> Outcome {
    let mut found = together(clients, Client::check)?.concat();
    found.sort_unstable();
    let is_consecutive = found.windows(2).all(|pair| pair[1] == pair[0] + 1);
    ensure(is_consecutive, "an addition was lost or repeated")?;
    let (longest, lane, additions) = (clients[0].longest, clients[0].lane_len(), found.len());
    println!(
        "{address}: {CLIENTS} clients verified messages up to {longest} bytes, writes and reads \
         up to {lane} bytes, and {additions} additions"
    );
    Ok(())
}

fn run(addresses: &[Address], restart: bool) -> Outcome {
    let connect =
        |address| (0..CLIENTS as u64).map(|seed| Client::connect(address, seed)).collect();
    let mut groups = addresses.iter().map(connect).collect::<Outcome<Vec<Vec<_>>>>()?;
    let check_all = |groups: &mut [Vec<Client>]| {
        addresses.iter().zip(groups).try_for_each(|(address, group)| check_server(address, group))
    };
    check_all(&mut groups)?;
    if !restart {
        return Ok(());
    }
    println!("waiting for a restart");
    for (address, group) in addresses.iter().zip(&mut groups) {
        let errors = together(group, |client, _| client.await_failure())?;
        println!("{address}: {}", errors[0]);
        together(group, |client, _| client.recover())?;
    }
    check_all(&mut groups)
}

fn main() -> ExitCode {
    let (flags, places): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word.starts_with('-'));
    if places.is_empty() || flags.iter().any(|flag| flag != "--restart") {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    }
    let addresses: Result<Vec<Address>, _> = places.iter().map(|place| place.parse()).collect();
    match addresses.map_err(Into::into).and_then(|addresses| run(&addresses, !flags.is_empty())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("echo-client: {error}");
            ExitCode::FAILURE
        }
    }
}
