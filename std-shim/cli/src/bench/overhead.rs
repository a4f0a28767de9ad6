//! The cost of a message by itself: both endpoints are in this thread, so nothing waits.

use std::sync::Arc;
use std::time::Instant;

use cambric::{Buffer, Config, Error, Match, Options, Peer};

use super::buffers::{self, Sources};
use super::link::Station;
use super::outcome::Outcome;
use super::rounds::DATA_TAG;
use super::workload::Workload;

const WARM_UP_MESSAGES: usize = 1000;

struct Pair {
    sender: Station,
    receiver: Station,
    peer: Peer,
}

pub(super) fn measure(config: &Config, workload: Workload, count: usize) -> Result<Outcome, Error> {
    let (mut sender, receiver) = (Station::open(config, true)?, Station::open(config, true)?);
    let peer = sender.domain.insert(sender.own.addresses, &receiver.address()?)?;
    let mut pair = Pair { sender, receiver, peer };
    let mut sources = Sources::new(&workload)?;
    let target = buffers::zeroed(workload.size)?.into();
    let target = pair.messages(sources.next(), target, WARM_UP_MESSAGES)?;

    sources.renew(1);
    let start = Instant::now();
    let target = counted_messages(&mut pair, sources.next(), target, count)?;
    let value = workload.value(start.elapsed().as_secs_f64() / count as f64);
    sources.verify(&target)?;

    let Pair { mut sender, mut receiver, peer } = pair;
    let route = sender.domain.reach(sender.own.endpoint, peer)?.map_or("none", |route| route.name);
    // Neither can drain while the other is not polled.
    sender.domain.close_endpoint(sender.own.endpoint)?;
    receiver.domain.close_endpoint(receiver.own.endpoint)?;
    Ok(Outcome { workload, route, value, percentiles: None, operations: count as u64 })
}

/// Callgrind counts the instructions inside this function, which it knows by name.
#[inline(never)]
fn counted_messages(
    pair: &mut Pair,
    source: &Arc<[u8]>,
    target: Buffer,
    count: usize,
) -> Result<Buffer, Error> {
    // The hint keeps this a call, rather than a jump that callgrind would not see the end of.
    std::hint::black_box(pair.messages(source, target, count))
}

impl Pair {
    #[inline(never)]
    fn messages(
        &mut self,
        source: &Arc<[u8]>,
        mut target: Buffer,
        count: usize,
    ) -> Result<Buffer, Error> {
        let (Self { sender, receiver, peer }, options) = (self, Options::new());
        for _ in 0..count {
            receiver.domain.receive(
                receiver.own.endpoint,
                Match::tag(DATA_TAG),
                target,
                options,
            )?;
            sender.domain.inject(sender.own.endpoint, *peer, DATA_TAG, source, options)?;
            target = loop {
                receiver.domain.poll();
                match receiver.domain.next_completion(receiver.own.completions)? {
                    Some(done) => break done.result.map(|()| done.buffer)?,
                    None => attend_to(sender)?,
                }
            };
        }
        Ok(target)
    }
}

/// Lets the sender take in credits. An inject completes only if it has failed.
#[cold]
fn attend_to(sender: &mut Station) -> Result<(), Error> {
    sender.domain.poll();
    sender.domain.next_completion(sender.own.completions)?.map_or(Ok(()), |done| done.result)
}
