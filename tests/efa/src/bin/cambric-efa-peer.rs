//! A Cambric endpoint on EFA that obeys orders on its standard input, as `libfabric-peer.c` does.
//!
//! `--cramped` gives it room for only 64 unexpected messages, and 8 packets in the card.
//! `--zero-copy` gives it zero-copy receive, and `--unsolicited` unsolicited write-receive.

use std::error::Error;
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;
use std::{env, io, thread};

use cambric::{
    Access, Address, Atomic, AtomicKind, AtomicOp, Completion, Config, Datatype, Domain, KeyChoice,
    Level, Limits, Match, OperationKind, Options, Peer, ReadyEndpoint, Region, RegionOptions,
    RemoteRegion, Transport,
};
use cambric_tests_efa::meter::meter;
use cambric_tests_efa::order::{DELIVERED, FETCH, Order, Reply, TAGGED, WITH_DATA};
use cambric_tests_efa::order::{digest, pattern};

type Outcome<T> = Result<T, Box<dyn Error>>;

struct Servant {
    domain: Domain,
    own: ReadyEndpoint,
    peer: Option<Peer>,
    /// The last region exposed, and the address of its first byte.
    exposed: Option<(Region, u64)>,
}

fn print(id: u64, outcome: Outcome<Reply>) {
    match outcome {
        Ok([a, b, c, d]) => println!("{id:x} ok {a:x} {b:x} {c:x} {d:x}"),
        Err(error) => println!("{id:x} failed {error}"),
    }
}

fn report(done: &Completion) {
    let (len, sum) = (done.len as u64, digest(done.bytes()));
    let reply = match done.kind {
        OperationKind::Immediate => [len, 0, 0, done.data.unwrap_or(0)],
        OperationKind::Receive => [len, sum, done.tag.unwrap_or(0), done.data.unwrap_or(0)],
        _ => [len, sum, 0, 0],
    };
    print(done.context, done.result.map(|()| reply).map_err(Into::into));
}

impl Servant {
    /// Carries an order out, and returns its reply unless a completion will bring that.
    fn obey(&mut self, order: Order<'_>) -> Outcome<Option<Reply>> {
        let ReadyEndpoint { endpoint, addresses, .. } = self.own;
        Ok(Some(match order.verb {
            "address" => {
                let bytes = self.domain.address(endpoint)?.to_efa_bytes().ok_or("not on EFA")?;
                std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]))
            }
            "insert" => {
                let words = [order.len, order.seed, order.tag, order.data].map(u64::to_le_bytes);
                let address = Address::from_efa_bytes(words.as_flattened().try_into()?);
                self.peer = Some(self.domain.insert(addresses, &address)?);
                [0; 4]
            }
            "expose" => {
                let options = RegionOptions::new(Access::all()).key(KeyChoice::Device(endpoint));
                let region = self.domain.register(pattern(order.seed, order.len), options);
                let region = region.map_err(|refused| refused.error)?;
                let remote = self.domain.describe(region, endpoint)?;
                self.exposed = Some((region, remote.address()));
                [remote.address(), remote.key(), 0, 0]
            }
            "peek" => {
                let (region, start) = self.exposed.ok_or("nothing is exposed")?;
                let mut bytes = vec![0; order.len as usize];
                self.domain
                    .view(region)?
                    .skip((order.address - start) as usize)
                    .copy_to(&mut bytes);
                [order.len, digest(&bytes), 0, 0]
            }
            "unsolicited" => [meter(c"unsolicited_writes")(), 0, 0, 0],
            _ => return self.post(order).map(|()| None),
        }))
    }

    fn post(&mut self, order: Order<'_>) -> Outcome<()> {
        let (domain, endpoint) = (&mut self.domain, self.own.endpoint);
        let has = |flag| order.flags & flag != 0;
        let (tag, bytes) = (has(TAGGED).then_some(order.tag), pattern(order.seed, order.len));
        let level = if has(DELIVERED) { Level::Delivery } else { Level::Inject };
        let options = Options::new().context(order.id).level(level);
        let options = if has(WITH_DATA) { options.data(order.data) } else { options };
        let peer = self.peer.ok_or("no peer was inserted");
        let target = (&RemoteRegion::from_device_key(order.key, order.address), 0);
        let posted = match order.verb {
            "send" => domain.send(endpoint, peer?, tag, bytes, options),
            "receive" => {
                domain.receive(endpoint, tag.map_or(Match::untagged(), Match::tag), bytes, options)
            }
            "write" => domain.write(endpoint, peer?, target, bytes, options),
            "read" => domain.read(endpoint, peer?, target, bytes, options),
            "atomic" => {
                let op = AtomicOp::ALL[order.op as usize];
                let fill = |word: u64| word.to_le_bytes().repeat(bytes.len() / 8);
                let (kind, compares) = match has(FETCH) {
                    _ if op.is_valid(Datatype::U8, AtomicKind::Compare) => {
                        (AtomicKind::Compare, fill(order.compare))
                    }
                    true => (AtomicKind::Fetch, Vec::new()),
                    false => (AtomicKind::Plain, Vec::new()),
                };
                let (datatype, operands) =
                    (Datatype::ALL[order.datatype as usize], fill(order.operand));
                let atomic = Atomic::untyped(kind, op, datatype, &operands, &compares);
                domain.atomic(endpoint, peer?, target, atomic, bytes, options)
            }
            other => return Err(format!("there is no verb {other}").into()),
        };
        Ok(posted.map(drop).map_err(|refused| refused.error)?)
    }
}

fn main() -> Outcome<()> {
    let is_given = |flag| env::args().any(|argument| argument == flag);
    let (mut limits, mut config) = (Limits::DEFAULT, Config::new(Transport::Efa));
    config.efa.zero_copy = is_given("--zero-copy");
    config.efa.unsolicited = is_given("--unsolicited");
    if is_given("--cramped") {
        (limits.unexpected_messages, config.efa.receive_depth) = (64, 8);
    }
    let mut domain = Domain::with_limits(&limits)?;
    let (own, interrupter, (sender, lines)) =
        (domain.open(&config)?, domain.interrupter()?, mpsc::channel());
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            _ = sender.send(line);
            interrupter.interrupt();
        }
        drop(sender);
        interrupter.interrupt();
    });

    let mut servant = Servant { domain, own, peer: None, exposed: None };
    loop {
        // It sleeps with no timeout, so a missed wake-up fails the test.
        let patience = match lines.try_recv() {
            Ok(line) => {
                let order = Order::parse(&line).ok_or("a line is not an order")?;
                if let Some(outcome) = servant.obey(order).transpose() {
                    print(order.id, outcome);
                }
                Duration::ZERO
            }
            Err(TryRecvError::Empty) => Duration::from_secs(3600),
            Err(TryRecvError::Disconnected) => break,
        };
        match servant.domain.wait_completion(own.completions, patience) {
            Ok(done) => report(&done),
            Err(cambric::Error::Cancelled | cambric::Error::TimedOut) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(servant.domain.close(own.endpoint, Duration::from_secs(4))?)
}
