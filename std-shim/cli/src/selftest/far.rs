//! The far end of the checks: it offers a region, and echoes messages and immediates.

use std::thread;
use std::time::Duration;

use cambric::{Access, Error, Match, OperationKind, Options, Peer, Region, RegionOptions};

use crate::bench::Station;
use crate::info;

/// Asks the far end of benchmarks for checks, in place of a plan.
pub(crate) const REQUEST: &[u8] = b"selftest 1";

/// The size of the region, and of the longest message.
pub(super) const LEN: usize = 4 << 20;
/// How long the far end stops polling after it has echoed a [`NAP_TAG`].
pub(super) const NAP: Duration = Duration::from_millis(600);
/// How long either end waits for the other.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// Carries the region's descriptor, and then the far host's report.
pub(super) const WELCOME_TAG: u64 = 10;
/// Carries the immediate of a write back.
pub(super) const IMMEDIATE_TAG: u64 = 11;
pub(super) const NAP_TAG: u64 = 12;
pub(super) const END_TAG: u64 = 13;

pub(crate) fn serve(station: &mut Station, peer: Peer) -> Result<(), Error> {
    let region = station.domain.register(vec![0; LEN], RegionOptions::new(Access::all()))?;
    let served = echo(station, peer, region);
    served.and(station.domain.revoke(region).map(drop))
}

fn echo(
    Station { domain, own, .. }: &mut Station,
    peer: Peer,
    region: Region,
) -> Result<(), Error> {
    let (endpoint, plain) = (own.endpoint, Options::new());
    let descriptor = domain.describe(region, endpoint)?.to_bytes();
    let welcome = [&descriptor, info::host_report().as_bytes()].concat();
    domain.send(endpoint, peer, WELCOME_TAG, welcome, plain)?;
    let (tagged, untagged) = (Match::any_tag().from(peer), Match::untagged().from(peer));
    domain.receive(endpoint, tagged, vec![0; LEN], plain)?;
    let mut last_untagged = domain.receive(endpoint, untagged, vec![0; LEN], plain)?;
    loop {
        let done = domain.wait_completion(own.completions, PATIENCE)?;
        if done.peer != Some(peer) {
            continue;
        }
        done.result?;
        let options = done.data.map_or(plain, |data| plain.data(data));
        match (done.kind, done.tag) {
            (OperationKind::Immediate, _) => {
                domain.inject(endpoint, peer, IMMEDIATE_TAG, &[], options)?;
            }
            (OperationKind::Receive, Some(END_TAG)) => {
                domain.inject(endpoint, peer, END_TAG, &[], plain)?;
                domain.cancel(last_untagged);
                return Ok(());
            }
            (OperationKind::Receive, tag) => {
                domain.send(endpoint, peer, tag, done.bytes().to_vec(), options)?;
                match tag {
                    None => {
                        last_untagged = domain.receive(endpoint, untagged, done.buffer, plain)?
                    }
                    Some(_) => _ = domain.receive(endpoint, tagged, done.buffer, plain)?,
                }
                if tag == Some(NAP_TAG) {
                    domain.poll();
                    thread::sleep(NAP);
                }
            }
            _ => {}
        }
    }
}
