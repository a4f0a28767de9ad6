//! The cost of a message by itself: all endpoints are in this thread, so nothing waits.

use std::str::FromStr;
use std::time::Instant;

use cambric::memory::Shared;
use cambric::{
    Access, Atomic, AtomicOp, Binding, Buffer, Config, Counted, Error, Match, Options, Peer,
    Region, RegionOptions,
};

use super::buffers::{self, Sources};
use super::link::Station;
use super::outcome::Outcome;
use super::rounds::DATA_TAG;
use super::workload::Workload;

const WARM_UP_MESSAGES: usize = 1200;
/// The messages that one poll finds in the shape `burst`.
const BURST: usize = 50;

/// One way in which programs pass a message or reach a region. Each differs from `plain` in one
/// thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shape(usize);

const SHAPES: [&str; 18] = [
    "plain",
    "untagged",
    "directed",
    "masked",
    "data",
    "send",
    "unexpected",
    "counters",
    "two-endpoints",
    "six-peers",
    "burst",
    "write",
    "read",
    "atomic",
    "mapped-write",
    "mapped-read",
    "mapped-atomic",
    "second-in-line",
];

impl Shape {
    fn name(self) -> &'static str {
        SHAPES[self.0]
    }

    /// What it does to a region, if it passes no message.
    fn access(self) -> Option<&'static str> {
        let name = self.name().trim_start_matches("mapped-");
        ["write", "read", "atomic"].contains(&name).then_some(name)
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = SHAPES
            .iter()
            .position(|name| name.eq_ignore_ascii_case(&text.trim().replace('_', "-")));
        found.map(Self).ok_or_else(|| {
            format!("there is no shape `{text}`; the shapes are {}", SHAPES.join(", "))
        })
    }
}

struct Sender {
    station: Station,
    /// The receiver as this end knows it, and this end as the receiver does.
    receiver: Peer,
    known_as: Peer,
    source: Buffer,
}

struct Party {
    senders: Vec<Sender>,
    receiver: Station,
    targets: Vec<Buffer>,
    region: Option<Region>,
}

pub(super) fn measure(
    config: &Config,
    workload: Workload,
    shape: Shape,
    count: usize,
) -> Result<Outcome, Error> {
    let mut party = Party::open(config, workload.size, shape)?;
    let mut sources = Sources::new(&workload)?;
    party.load(shape, sources.bytes())?;
    party.pass(shape, sources.bytes(), WARM_UP_MESSAGES)?;

    sources.renew(1);
    party.load(shape, sources.bytes())?;
    let start = Instant::now();
    counted_messages(&mut party, shape, sources.bytes(), count)?;
    let value = workload.value(start.elapsed().as_secs_f64() / count as f64);
    party.verify(shape, &sources)?;

    let Party { mut senders, receiver, .. } = party;
    let Sender { station, receiver: peer, .. } = &mut senders[0];
    let route =
        station.domain.reach(station.own.endpoint, *peer)?.map_or("none", |route| route.name);
    // None can drain while the others are not polled.
    for mut station in senders.into_iter().map(|it| it.station).chain([receiver]) {
        station.domain.close_endpoint(station.own.endpoint)?;
    }
    Ok(Outcome { workload, route, value, percentiles: None, operations: count as u64 })
}

/// Callgrind counts the instructions inside this function, which it knows by name.
#[inline(never)]
fn counted_messages(
    party: &mut Party,
    shape: Shape,
    bytes: &[u8],
    count: usize,
) -> Result<(), Error> {
    // The hint keeps this a call, rather than a jump that callgrind would not see the end of.
    std::hint::black_box(party.pass(shape, bytes, count))
}

impl Party {
    fn open(config: &Config, size: usize, shape: Shape) -> Result<Self, Error> {
        let mut party = Self {
            senders: Vec::new(),
            receiver: Station::open(config, true)?,
            targets: Vec::new(),
            region: None,
        };
        let receiver = &mut party.receiver;
        for _ in 0..if shape.name() == "six-peers" { 6 } else { 1 } {
            let mut station = Station::open(config, true)?;
            let peer = station.domain.insert(station.own.addresses, &receiver.address()?)?;
            let known_as = receiver.domain.insert(receiver.own.addresses, &station.address()?)?;
            party.senders.push(Sender {
                station,
                receiver: peer,
                known_as,
                source: Buffer::empty(),
            });
            for _ in 0..if shape.name() == "burst" { BURST } else { 1 } {
                party.targets.push(buffers::zeroed(size)?.into());
            }
        }
        if let Some(access) = shape.access() {
            let memory = match access == shape.name() {
                true => Buffer::from(buffers::zeroed(size)?),
                false => Buffer::from(Shared::new(size)?),
            };
            party.region =
                Some(receiver.domain.register(memory, RegionOptions::new(Access::all()))?);
        } else if shape.name() == "two-endpoints" {
            receiver.domain.open(config)?;
        } else if shape.name() == "second-in-line" {
            let Station { domain, own, .. } = receiver;
            domain.receive(own.endpoint, Match::tag(!DATA_TAG), Buffer::empty(), Options::new())?;
        } else if shape.name() == "counters" {
            for Station { domain, own, .. } in [receiver, &mut party.senders[0].station] {
                let counter = domain.open_counter()?;
                domain.bind(
                    own.endpoint,
                    Binding::Counter(counter, Counted::SENDS | Counted::RECEIVES),
                )?;
            }
        }
        Ok(party)
    }

    /// Puts the bytes where they start from.
    fn load(&mut self, shape: Shape, bytes: &[u8]) -> Result<(), Error> {
        self.senders.iter_mut().for_each(|sender| sender.source = bytes.to_vec().into());
        if let (Some(region), Some("read")) = (self.region, shape.access()) {
            self.receiver.domain.view_mut(region)?.copy_from(bytes.into());
            self.senders[0].source = buffers::zeroed(bytes.len())?.into();
        }
        Ok(())
    }

    /// Checks the bytes where they have ended up. An atomic's results were checked as they came.
    fn verify(&mut self, shape: Shape, sources: &Sources) -> Result<(), Error> {
        match (self.region, shape.access()) {
            (None, _) => self.targets.iter().try_for_each(|target| sources.verify(target)),
            (_, Some("read")) => sources.verify(&self.senders[0].source),
            (Some(region), Some("write")) => {
                let mut written = buffers::zeroed(sources.bytes().len())?;
                self.receiver.domain.view(region)?.copy_to(&mut written);
                sources.verify(&written)
            }
            _ => Ok(()),
        }
    }

    /// Each shape has a loop of its own, as the program that used it would.
    fn pass(&mut self, shape: Shape, bytes: &[u8], count: usize) -> Result<(), Error> {
        let rounds = match shape.access().unwrap_or(shape.name()) {
            "untagged" => Self::rounds::<1>,
            "directed" => Self::rounds::<2>,
            "masked" => Self::rounds::<3>,
            "data" => Self::rounds::<4>,
            "send" => Self::rounds::<5>,
            "unexpected" => Self::rounds::<6>,
            "burst" => Self::rounds::<10>,
            "write" => Self::accesses::<11>,
            "read" => Self::accesses::<12>,
            "atomic" => Self::accesses::<13>,
            _ => Self::rounds::<0>,
        };
        rounds(self, bytes, count.div_ceil(self.targets.len()))
    }

    /// In a round, each sender passes one message or one burst.
    #[inline(never)]
    fn rounds<const SHAPE: usize>(&mut self, bytes: &[u8], count: usize) -> Result<(), Error> {
        let (Self { senders, receiver: Station { domain, own, .. }, targets, .. }, shape) =
            (self, SHAPES[SHAPE]);
        let each = if shape == "burst" { BURST } else { 1 };
        for _ in 0..count {
            for sender in senders.iter_mut() {
                for _ in 0..each {
                    let wanted = match shape {
                        "untagged" => Match::untagged(),
                        "directed" => Match::tag(DATA_TAG).from(sender.known_as),
                        "masked" => Match::tag(DATA_TAG).ignoring(0xff),
                        _ => Match::tag(DATA_TAG),
                    };
                    if shape == "unexpected" {
                        sender.send::<SHAPE>(bytes)?;
                        domain.poll();
                    }
                    domain.receive(
                        own.endpoint,
                        wanted,
                        targets.pop().unwrap_or_default(),
                        Options::new(),
                    )?;
                    if shape != "unexpected" {
                        sender.send::<SHAPE>(bytes)?;
                    }
                }
            }
            if shape != "unexpected" {
                domain.poll();
            }
            while targets.len() < each * senders.len() {
                match domain.next_completion(own.completions)? {
                    Some(done) => targets.push(done.result.map(|()| done.buffer)?),
                    None => {
                        senders.iter_mut().try_for_each(Sender::attend)?;
                        domain.poll();
                    }
                }
            }
            while shape == "send" && senders[0].source.len() < bytes.len() {
                senders[0].take_completion()?;
            }
        }
        Ok(())
    }

    /// Each access is over before the next is posted.
    #[inline(never)]
    fn accesses<const SHAPE: usize>(&mut self, _: &[u8], count: usize) -> Result<(), Error> {
        let (Self { senders, receiver: target, region, .. }, options) = (self, Options::new());
        let Sender { station: Station { domain, own, .. }, receiver, source, .. } = &mut senders[0];
        let region = region.ok_or(Error::Stale("region"))?;
        let region = target.domain.describe(region, target.own.endpoint)?;
        let (endpoint, peer, place, mut last) = (own.endpoint, *receiver, (&region, 0), None);
        for _ in 0..count {
            match SHAPES[SHAPE] {
                "write" => domain.write(endpoint, peer, place, std::mem::take(source), options),
                "read" => domain.read(endpoint, peer, place, std::mem::take(source), options),
                _ => {
                    let add = Atomic::fetch(AtomicOp::Sum, &[1_u64]);
                    domain.atomic(endpoint, peer, place, add, Buffer::empty(), options)
                }
            }?;
            let done = loop {
                match domain.next_completion(own.completions)? {
                    Some(done) => break done,
                    None => (target.domain.poll(), domain.poll()),
                };
            };
            *source = done.result.map(|()| done.buffer)?;
            if std::mem::replace(&mut last, done.data).is_some_and(|it| done.data != Some(it + 1)) {
                return Err(Error::Invalid("a fetch-and-add found a wrong value"));
            }
        }
        Ok(())
    }
}

impl Sender {
    #[inline]
    fn send<const SHAPE: usize>(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (Station { domain, own, .. }, to, options) =
            (&mut self.station, self.receiver, Options::new());
        match SHAPES[SHAPE] {
            "untagged" => domain.inject(own.endpoint, to, None, bytes, options),
            "data" => domain.inject(own.endpoint, to, DATA_TAG, bytes, options.data(5)),
            "send" => Ok(domain
                .send(own.endpoint, to, DATA_TAG, std::mem::take(&mut self.source), options)
                .map(drop)?),
            _ => domain.inject(own.endpoint, to, DATA_TAG, bytes, options),
        }
    }

    /// An inject completes only if it has failed.
    #[inline]
    fn take_completion(&mut self) -> Result<(), Error> {
        let Station { domain, own, .. } = &mut self.station;
        match domain.next_completion(own.completions)? {
            Some(done) => self.source = done.result.map(|()| done.buffer)?,
            None => domain.poll(),
        }
        Ok(())
    }

    /// Lets it take in credits.
    #[cold]
    fn attend(&mut self) -> Result<(), Error> {
        self.take_completion()
    }
}
