//! The far end: it serves one batch at a time, for whoever announces one.

use std::collections::VecDeque;
use std::time::Duration;

use cambric::memory::Shared;
use cambric::{Access, Buffer, Completion, Error, Match, Options, Peer, Region, RegionOptions};

use super::buffers::{self, Sources};
use super::link::{Link, Station};
use super::rounds::{self, ANY_DATA, Messenger, PLAN_TAG, REPLY_TAG};
use super::test::Test;
use super::workload::{BURST_WORK, Plan, Workload};
use crate::selftest;

/// Well beyond the silence after which a peer is dead.
const LEFTOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// What a workload needs here. It is kept from one batch to the next.
struct Kit {
    workload: Workload,
    sources: Sources,
    spare: VecDeque<Buffer>,
    region: Option<Region>,
}

/// Serves until the endpoint itself fails. A client that fails is passed to `complain`.
pub(super) fn serve(station: &mut Station, complain: impl Fn(Error)) -> Result<(), Error> {
    let mut kit = None;
    loop {
        let (peer, request) = next_request(station)?;
        let served = request.result.and_then(|()| match request.bytes() {
            selftest::far::REQUEST => selftest::far::serve(station, peer),
            plan => follow(station, peer, Plan::parse(plan).map_err(Error::Invalid)?, &mut kit),
        });
        if let Err(error) = served {
            complain(error);
            drop_client(station, peer)?;
            discard(station, &mut kit)?;
        }
    }
}

/// Ends its wait for us there, and its operations here.
fn drop_client(Station { domain, own, .. }: &mut Station, peer: Peer) -> Result<(), Error> {
    let _ = domain.inject(own.endpoint, peer, None, &[], Options::new());
    let _ = domain.remove(peer);
    // A receive that has matched, or a buffer that a card has, may last until the client is found
    // dead. Its completion must not pass for one of the next client's.
    let ended = domain.wait_for(LEFTOVER_TIMEOUT, |core| {
        Ok(core.pending(own.endpoint)?.next().is_none().then_some(()))
    });
    if ended == Err(Error::TimedOut) { Ok(()) } else { ended }
}

fn next_request(station: &mut Station) -> Result<(Peer, Completion), Error> {
    let Station { domain, own, .. } = station;
    let posted = domain.receive(own.endpoint, Match::tag(PLAN_TAG), vec![0; 64], Options::new())?;
    loop {
        while domain.next_event(own.events)?.is_some() {}
        match domain.wait_completion(own.completions, Duration::from_secs(3600)) {
            Ok(done) if done.operation == posted => {
                return Ok((done.peer.ok_or(Error::Cancelled)?, done));
            }
            // Left over from a client that failed.
            Ok(_) | Err(Error::TimedOut) => {}
            Err(error) => return Err(error),
        }
    }
}

fn discard(station: &mut Station, kit: &mut Option<Kit>) -> Result<(), Error> {
    let region = kit.take().and_then(|kit| kit.region);
    region.map_or(Ok(()), |region| station.domain.revoke(region).map(drop))
}

fn prepare(station: &mut Station, workload: Workload) -> Result<Kit, Error> {
    let sources = Sources::new(&workload)?;
    if !workload.test.is_remote_access() {
        return Ok(Kit { workload, sources, spare: buffers::targets(&workload)?, region: None });
    }
    let memory = match workload.is_mapped {
        true => Buffer::from(Shared::new(workload.size)?),
        false => Buffer::from(buffers::zeroed(workload.size)?),
    };
    let region = station.domain.register(memory, RegionOptions::new(Access::all()))?;
    Ok(Kit { workload, sources, spare: VecDeque::new(), region: Some(region) })
}

fn follow(
    station: &mut Station,
    peer: Peer,
    plan: Plan,
    kit: &mut Option<Kit>,
) -> Result<(), Error> {
    if kit.as_ref().is_some_and(|kit| kit.workload != plan.workload) {
        discard(station, kit)?;
    }
    let Kit { sources, spare, region, .. } = match kit {
        Some(kit) => kit,
        None => kit.insert(prepare(station, plan.workload)?),
    };
    sources.renew(plan.seed);
    // A client that failed may have left some.
    while let Some((claim, _)) = station.domain.claim(station.own.endpoint, ANY_DATA)? {
        station.domain.discard(claim)?;
    }
    let link = &mut Link::new(station, peer, spare);
    let is_intact = match *region {
        Some(region) => be_accessed(link, sources, plan, region)?,
        None => {
            let workload = &plan.workload;
            link.watching(|link| take_messages(Messenger::new(link, sources, workload), plan))?;
            link.await_note(REPLY_TAG)?;
            workload.test.pause().is_some()
                || rounds::verify(link, sources, workload, plan.rounds).is_ok()
        }
    };
    link.inject(REPLY_TAG, &[is_intact.into()])
}

fn take_messages(
    mut messenger: Messenger,
    Plan { workload, rounds, .. }: Plan,
) -> Result<(), Error> {
    let test = workload.test;
    if !workload.is_both_ways && test != Test::Unexpected && test.pause().is_none() {
        messenger.post_window()?;
    }
    messenger.link.inject(REPLY_TAG, &[])?;
    let mut left = (0..rounds).rev();
    if workload.is_both_ways {
        left.try_for_each(|_| messenger.exchange())
    } else if test == Test::Unexpected {
        left.try_for_each(|_| messenger.sink_late())
    } else if test.pause().is_some() {
        let work = if test == Test::Burst { BURST_WORK } else { Duration::ZERO };
        left.try_for_each(|_| messenger.answer(work))
    } else if workload.is_one_way() {
        left.try_for_each(|left| messenger.sink(left == 0))
    } else {
        left.try_for_each(|left| messenger.echo(left == 0))
    }
}

/// Says whether the region ends up as it should.
fn be_accessed(
    link: &mut Link,
    sources: &Sources,
    plan: Plan,
    region: Region,
) -> Result<bool, Error> {
    let total = u64::from(plan.rounds).to_ne_bytes();
    let (before, after) = match plan.workload.test {
        Test::Put => (&[][..], sources.bytes()),
        Test::Get => (sources.bytes(), &[][..]),
        _ => (&[0; 8][..], &total[..]),
    };
    let Station { domain, own, .. } = link.station;
    domain.view_mut(region)?.copy_from(before.into());
    let descriptor = domain.describe(region, own.endpoint)?;
    link.inject(REPLY_TAG, &descriptor.to_bytes())?;
    link.await_note(REPLY_TAG)?;

    let (view, mut copy) = (link.station.domain.view(region)?, [0; 4096]);
    Ok(after.chunks(copy.len()).enumerate().all(|(index, due)| {
        let len = view.skip(index * copy.len()).copy_to(&mut copy);
        copy[..len] == *due
    }))
}
