//! One process's endpoint, and the messages that check themselves.

use std::io::{self, Read};
use std::time::Duration;

use cambric::{
    Address, Completion, Config, Domain, Error, Limits, Match, OperationKind, Options, Peer,
    ReadyEndpoint, Transport,
};
use cambric_tests::{assert_pattern, pattern};

use crate::system::{self, Footprint};

/// How long anything may take before it counts as a hang.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// The longest message that an echo server takes.
pub(crate) const LONGEST: usize = 480_960;

/// A tag that holds a message's number and length. The bytes are the pattern of the tag.
pub(crate) fn label(number: u64, len: usize) -> u64 {
    number << 24 | len as u64
}

/// Checks a received message against its tag, and returns its number.
#[track_caller]
pub(crate) fn verify(message: &Completion) -> u64 {
    assert_eq!(message.result, Ok(()), "{message:?}");
    let tag = message.tag.unwrap();
    assert_pattern(message.bytes(), tag, tag as usize & 0xff_ffff);
    tag >> 24
}

pub(crate) struct Station {
    pub(crate) domain: Domain,
    pub(crate) own: ReadyEndpoint,
    /// Operations of [`ask`](Self::ask) whose completions are not yet taken.
    pub(crate) unfinished: usize,
    asked: u64,
}

impl Station {
    pub(crate) fn new(transport: Transport) -> Self {
        Self::open(&Config::loopback(transport), &Limits::DEFAULT).unwrap()
    }

    pub(crate) fn open(config: &Config, limits: &Limits) -> Result<Self, Error> {
        let mut domain = Domain::with_limits(limits)?;
        Ok(Self { own: domain.open(config)?, domain, unfinished: 0, asked: 0 })
    }

    pub(crate) fn address(&self) -> Address {
        self.domain.address(self.own.endpoint).unwrap()
    }

    pub(crate) fn insert(&mut self, address: &Address) -> Peer {
        self.domain.insert(self.own.addresses, address).unwrap()
    }

    pub(crate) fn send(
        &mut self,
        to: Peer,
        tag: u64,
        buffer: cambric::Buffer,
        options: Options,
    ) -> Result<(), Error> {
        Ok(self.domain.send(self.own.endpoint, to, tag, buffer, options).map(drop)?)
    }

    pub(crate) fn receive(&mut self, wanted: Match, buffer: cambric::Buffer) {
        self.domain.receive(self.own.endpoint, wanted, buffer, Options::new()).unwrap();
    }

    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<Completion, Error> {
        self.domain.wait_completion(self.own.completions, timeout)
    }

    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        self.wait(PATIENCE).expect("an operation ends")
    }

    /// Sends `len` bytes to an echo server, and posts the receive for its answer.
    pub(crate) fn ask(&mut self, server: Peer, len: usize) -> Result<(), Error> {
        self.asked += 1;
        let tag = label(self.asked, len);
        self.send(server, tag, pattern(tag, len).into(), Options::new())?;
        self.receive(Match::tag(tag).from(server), vec![0; len].into());
        self.unfinished += 2;
        Ok(())
    }

    /// Accounts for a completion of [`ask`](Self::ask), and checks its bytes.
    pub(crate) fn settle(&mut self, done: &Completion) -> Result<(), Error> {
        self.unfinished -= 1;
        if done.kind == OperationKind::Receive && done.result.is_ok() {
            verify(done);
        }
        done.result
    }

    /// Waits for all that was asked, and returns the first error.
    pub(crate) fn settle_all(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        while self.unfinished > 0 {
            let done = self.next();
            outcome = outcome.and(self.settle(&done));
        }
        outcome
    }

    pub(crate) fn round_trip(&mut self, server: Peer, len: usize) -> Result<(), Error> {
        self.ask(server, len).and_then(|()| self.settle_all())
    }

    pub(crate) fn drop_events(&mut self) {
        while self.domain.next_event(self.own.events).unwrap().is_some() {}
    }

    /// Has a wait end as cancelled once the parent closes our input.
    pub(crate) fn wake_when_dismissed(&mut self) {
        let interrupter = self.domain.interrupter().unwrap();
        std::thread::spawn(move || {
            while io::stdin().read(&mut [0]).is_ok_and(|count| count > 0) {}
            interrupter.interrupt();
        });
    }

    /// Polls until what `measure` finds is within `earlier` and `slack`, since closing takes a
    /// moment. Returns the growth in KiB.
    #[track_caller]
    pub(crate) fn await_footprint(
        &mut self,
        measure: impl Fn() -> Footprint,
        earlier: &Footprint,
        slack: u64,
    ) -> i64 {
        let deadline = self.domain.now() + PATIENCE / 4;
        loop {
            let now = measure();
            if now.is_within(earlier, slack) {
                return now.kib_since(earlier);
            }
            assert!(self.domain.now() < deadline, "grew from {earlier:?} to {now:?}");
            assert_eq!(self.wait(Duration::from_millis(10)).err(), Some(Error::TimedOut));
        }
    }
}

/// The settings of a job with this key.
pub(crate) fn keyed(transport: Transport, key: &str) -> Config {
    let mut config = Config::loopback(transport);
    config.set("key", key).unwrap();
    config
}

/// Prints its address, then sends every message back until it is dismissed. It has 32 peer slots.
pub(crate) fn echo(transport: Transport, flags: &[&str]) {
    let config = match flags {
        ["key", key] => keyed(transport, key),
        _ => Config::loopback(transport),
    };
    if flags == ["confined"] {
        system::forbid_cross_process_copy();
    }
    let mut limits = Limits::DEFAULT;
    limits.peers = 32;
    let mut station = Station::open(&config, &limits).unwrap();
    station.wake_when_dismissed();
    (0..4).for_each(|_| station.receive(Match::any_tag(), vec![1; LONGEST].into()));
    println!("{}", station.address());
    while let Ok(done) = station.wait(Duration::MAX) {
        station.drop_events();
        let mut buffer = done.buffer;
        if let (OperationKind::Receive, Ok(()), Some(peer)) = (done.kind, done.result, done.peer) {
            let (endpoint, answer) = (station.own.endpoint, buffer.with_len(done.len));
            let Err(refused) =
                station.domain.send(endpoint, peer, done.tag, answer, Options::new())
            else {
                continue;
            };
            assert!(matches!(refused.error, Error::Peer(_)), "{refused}");
            buffer = refused.buffer;
        }
        station.receive(Match::any_tag(), buffer.with_len(LONGEST));
    }
}
