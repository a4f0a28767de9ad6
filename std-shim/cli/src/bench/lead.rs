//! The near end: it announces batches of rounds, and times them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use cambric::{Buffer, Error, Peer, RemoteRegion};

use super::buffers::{self, Sources};
use super::crowd::Crowd;
use super::link::{Link, Station};
use super::outcome::{Outcome, Samples};
use super::rounds::{self, Messenger, PLAN_TAG, REPLY_TAG};
use super::test::Test;
use super::workload::{Plan, Workload};

const BATCH_SECONDS: f64 = 0.004;
/// The shares of a run that go to warming up, to timed batches and to rounds timed one by one.
const SHARES: [f64; 3] = [0.2, 0.7, 0.1];
/// The first and last rounds of a batch differ from the rest, so they are not timed.
const UNTIMED_ROUNDS: u32 = 2;

struct Leader<'a> {
    station: &'a mut Station,
    peer: Peer,
    /// Those who send in its place.
    crowd: Option<Crowd>,
    workload: Workload,
    sources: Sources,
    spare: VecDeque<Buffer>,
    seed: u8,
}

pub(super) fn measure(
    station: &mut Station,
    peer: Peer,
    crowd: Option<Crowd>,
    workload: Workload,
    duration: Duration,
) -> Result<Outcome, Error> {
    if workload.test.pause().is_some() {
        // It has too few rounds to warm the link up.
        measure(station, peer, None, Workload::new(Test::Latency, workload.size), duration / 10)?;
    }
    let spare = if workload.is_one_way() { VecDeque::new() } else { buffers::targets(&workload)? };
    let sources = Sources::new(&workload)?;
    let mut leader = Leader { station, peer, crowd, workload, sources, spare, seed: 0 };
    let [warm_up, timed, one_by_one] = SHARES.map(|share| duration.mul_f64(share));
    let pause = workload.test.pause().unwrap_or_default();
    let (mut rounds, mut operations) = (1, 0);
    let (mut batches, mut singles) = (Samples::new(), Samples::new());
    repeat(warm_up, || {
        let fitting = BATCH_SECONDS / (leader.batch(rounds, None)? + pause.as_secs_f64());
        rounds = (fitting as u32).clamp(1, (16 * rounds).min(1 << 24));
        Ok(())
    })?;
    repeat(timed, || {
        operations += u64::from(rounds) * workload.messages() as u64;
        leader.batch(rounds, None).map(|seconds| batches.record(seconds))
    })?;
    repeat(one_by_one, || leader.batch(rounds, Some(&mut singles)).map(drop))?;
    // Long rounds, or one wait for a CPU, use that share up. The run may then take twice as long.
    let ([median], lacking) = (batches.quantiles([0.5]).unwrap_or_default(), singles.lacking());
    if lacking > 0 && f64::from(lacking) * (median + pause.as_secs_f64()) <= duration.as_secs_f64()
    {
        leader.batch(lacking, Some(&mut singles))?;
    }

    let route =
        station.domain.reach(station.own.endpoint, peer)?.map_or("none", |route| route.name);
    let (value, percentiles) = (workload.value(median), singles.percentiles(&workload));
    Ok(Outcome { workload, route, value, percentiles, operations })
}

/// Runs `step` at least once, and until `duration` has passed.
fn repeat(duration: Duration, mut step: impl FnMut() -> Result<(), Error>) -> Result<(), Error> {
    let start = Instant::now();
    step()?;
    while start.elapsed() < duration {
        step()?;
    }
    Ok(())
}

/// Returns the seconds that a round took. With `each`, every round is timed by itself too.
#[inline]
fn time(
    rounds: u32,
    mut each: Option<&mut Samples>,
    mut round: impl FnMut() -> Result<(), Error>,
) -> Result<f64, Error> {
    let mut run = |rounds, mut each: Option<&mut Samples>| {
        let start = Instant::now();
        let mut last = start;
        for _ in 0..rounds {
            round()?;
            if let Some(samples) = &mut each {
                let now = Instant::now();
                samples.record((now - last).as_secs_f64());
                last = now;
            }
        }
        Ok::<_, Error>(start.elapsed().as_secs_f64())
    };
    run(1, None)?;
    let seconds = run(rounds, each.take())?;
    run(1, None)?;
    Ok(seconds / f64::from(rounds))
}

/// As [`time`], with a pause before each timed round.
fn time_after(
    pause: Duration,
    rounds: u32,
    mut each: Option<&mut Samples>,
    mut round: impl FnMut() -> Result<(), Error>,
) -> Result<f64, Error> {
    round()?;
    let mut total = 0.0;
    for _ in 0..rounds {
        rounds::compute(pause);
        let start = Instant::now();
        round()?;
        let seconds = start.elapsed().as_secs_f64();
        if let Some(samples) = &mut each {
            samples.record(seconds);
        }
        total += seconds;
    }
    round()?;
    Ok(total / f64::from(rounds))
}

impl Leader<'_> {
    fn batch(&mut self, rounds: u32, each: Option<&mut Samples>) -> Result<f64, Error> {
        self.seed = self.seed.wrapping_add(1);
        let plan =
            Plan { workload: self.workload, rounds: rounds + UNTIMED_ROUNDS, seed: self.seed };
        let (workload, sources) = (&self.workload, &mut self.sources);
        let link = &mut Link::new(self.station, self.peer, &mut self.spare);
        sources.renew(plan.seed);
        let seconds = link.watching(|link| {
            link.receive_note(REPLY_TAG)?;
            link.inject(PLAN_TAG, &plan.emit())?;
            link.finish()?;

            let seconds = if workload.test.is_remote_access() {
                access(link, sources, workload.test, rounds, each)?
            } else {
                let mut messenger = Messenger::new(link, sources, workload);
                match (&mut self.crowd, workload.test.pause()) {
                    (Some(crowd), _) => time(rounds, each, || messenger.stream_from(crowd)),
                    (_, Some(pause)) => time_after(pause, rounds, each, || messenger.ask()),
                    _ if workload.test == Test::Unexpected => {
                        time(rounds, each, || messenger.stream_ahead())
                    }
                    _ if workload.is_one_way() => time(rounds, each, || messenger.stream()),
                    _ => time(rounds, each, || messenger.exchange()),
                }?
            };
            if !workload.is_one_way() && workload.test != Test::Atomic {
                rounds::verify(link, sources, workload, plan.rounds)?;
            }
            // The far end checks what it got, and says how that went.
            link.receive_note(REPLY_TAG)?;
            link.inject(REPLY_TAG, &[])?;
            link.finish().map(|()| seconds)
        })?;
        if link.note[0] == 1 {
            Ok(seconds)
        } else {
            Err(Error::Invalid("the data arrived damaged"))
        }
    }
}

fn access(
    link: &mut Link,
    sources: &Sources,
    test: Test,
    rounds: u32,
    each: Option<&mut Samples>,
) -> Result<f64, Error> {
    let region = RemoteRegion::from_bytes(&link.note)?;
    match test {
        Test::Put => {
            let buffers = link.spare.iter_mut().filter_map(Buffer::as_mut_slice);
            buffers.for_each(|bytes| bytes.copy_from_slice(sources.bytes()));
            time(rounds, each, || link.put(&region).and_then(|()| link.finish()))
        }
        Test::Get => time(rounds, each, || link.get(&region).and_then(|()| link.finish())),
        _ => {
            let mut due = 0..;
            time(rounds, each, || {
                link.fetch_add(&region)?;
                link.finish()?;
                let is_right = link.fetched == due.next();
                is_right.then_some(()).ok_or(Error::Invalid("a fetch-and-add found a wrong value"))
            })
        }
    }
}
