//! `cambric bench`. docs/performance.md gives the method, which the race's C harness shares.

mod buffers;
mod child;
mod cpus;
mod crowd;
mod follow;
mod lead;
mod link;
mod outcome;
mod overhead;
mod rounds;
mod test;
mod workload;

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use cambric::{Address, Config, Error, Peer, Transport};

pub(crate) use link::Station;
pub(crate) use outcome::{Outcome, PERCENTILES};
pub(crate) use overhead::Shape;
pub(crate) use rounds::PLAN_TAG;
pub(crate) use test::Test;
pub(crate) use workload::Workload;

use self::child::FarEnd;
use self::crowd::Crowd;
use crate::arguments::{Bench, Role};
use crate::place::Target;
use crate::quantity::size_text;
use crate::report::progress::Bar;
use crate::report::{json, plot, table};
use crate::{complain, place, say};

/// How long the far end has to answer at first.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings of this end.
pub(crate) fn config(options: &Bench) -> Result<Config, String> {
    let config = place::config(options.transport)?;
    // An interface takes one such endpoint.
    if config.transport == Transport::Xdp && options.role == Role::Both {
        return Err("xdp needs two hosts: use --listen on one and --connect on the other".into());
    }
    Ok(config)
}

pub(crate) fn run(options: &Bench) -> Result<(), String> {
    let config = config(options)?;
    match &options.role {
        Role::Listen(at) => {
            serve(options, &config.at(at).map_err(|why| format!("--listen: `{at}`: {why}"))?)
        }
        Role::Child => {
            child::end_with_parent();
            serve(options, &place::local(&config))
        }
        Role::Both | Role::Connect(_) => report(options, &config),
    }
}

fn open(
    options: &Bench,
    config: &Config,
    cpus: Option<[usize; 2]>,
    end: usize,
) -> Result<Station, String> {
    if config.efa.zero_copy {
        return Err("bench and selftest send tags, which CAMBRIC_EFA_ZERO_COPY=on rules out".into());
    }
    let has_own_cpu = cpus
        .map_or(options.role != Role::Both && options.role != Role::Child, |[near, far]| {
            near != far
        });
    let station =
        Station::open(config, has_own_cpu).map_err(|why| place::cannot_open(config, why))?;
    // Threads that the library has started by now may run anywhere.
    cpus.map_or(Ok(()), |cpus| cpus::pin(cpus[end]))?;
    Ok(station)
}

fn serve(options: &Bench, config: &Config) -> Result<(), String> {
    let mut station = open(options, config, options.cpus, 1)?;
    say(&station.address().map_err(|why| why.to_string())?.to_string())?;
    follow::serve(&mut station, |why| complain(&format!("a client was dropped: {why}")))
        .map_err(|why| why.to_string())
}

/// The near end, with all that must live while it measures. Fields are dropped in this order.
pub(crate) struct Connection {
    pub(crate) station: Station,
    pub(crate) peer: Peer,
    config: Config,
    address: Address,
    _idle: Option<Crowd>,
    _child: Option<FarEnd>,
}

impl Connection {
    pub(crate) fn open(options: &Bench, config: &Config) -> Result<Self, String> {
        let (config, cpus, target, _child) = match &options.role {
            Role::Connect(to) => {
                let target = place::target(to)?;
                (place::dialling(config, &target.address), options.cpus, target, None)
            }
            _ => {
                let cpus = options.cpus.or_else(cpus::usual);
                let (child, address) = FarEnd::start(config.transport, cpus)?;
                let target = Target { address, name: "the far end".into() };
                (place::local(config), cpus, target, Some(child))
            }
        };
        let mut station = open(options, &config, cpus, 0)?;
        let peer = place::reach(&mut station.domain, station.own, &target, CONNECT_TIMEOUT)?.0;
        let _idle = idle_peers(&config, &target.address, options.idle_peers)?;
        Ok(Self { station, peer, config, address: target.address, _idle, _child })
    }
}

fn idle_peers(config: &Config, far_end: &Address, count: usize) -> Result<Option<Crowd>, String> {
    let peers = (count > 0).then(|| Crowd::open(config, far_end, count));
    peers.transpose().map_err(|why| format!("--idle-peers: {why}"))
}

fn report(options: &Bench, config: &Config) -> Result<(), String> {
    let cannot_plot =
        |error| format!("--plot: {}: {error}", options.plot.clone().unwrap_or_default().display());
    // Opened first, so that a wrong path costs no measuring, and emptied only when there is a plot.
    let open_plot = |path| File::options().create(true).append(true).open(path);
    let plot_file = options.plot.as_ref().map(open_plot).transpose().map_err(cannot_plot)?;
    let needs_far_end = options.workloads.iter().any(|workload| workload.test != Test::Overhead);
    let mut connection = needs_far_end.then(|| Connection::open(options, config)).transpose()?;

    let mut outcomes = Vec::new();
    if !options.is_json {
        say(&table::heading())?;
    }
    for (done, &workload) in options.workloads.iter().enumerate() {
        let label = format!("{} {}", workload.test.name(), size_text(workload.size as u64));
        let bar = Bar::show(done, options.workloads.len(), &label);
        let outcome = measure(options, config, connection.as_mut(), workload);
        drop(bar);
        outcomes.push(outcome.map_err(|why| format!("{label}: {why}"))?);
        if !options.is_json {
            say(&table::line(&outcomes[done]))?;
        }
    }
    if options.is_json {
        say(&json::render(config.transport.name(), &outcomes))?;
    }
    let Some(mut file) = plot_file else { return Ok(()) };
    let plot = plot::render(&outcomes).map_err(|why| format!("--plot: {why}"))?;
    // A pipe or a device cannot be emptied, and need not be.
    let _ = file.set_len(0);
    file.write_all(plot.as_bytes()).map_err(cannot_plot)
}

pub(crate) fn measure(
    options: &Bench,
    config: &Config,
    connection: Option<&mut Connection>,
    workload: Workload,
) -> Result<Outcome, Error> {
    match connection.filter(|_| workload.test != Test::Overhead) {
        Some(near) => {
            let senders = if workload.test == Test::FanIn { workload::SENDERS } else { 0 };
            let crowd = (senders > 0).then(|| Crowd::open(&near.config, &near.address, senders));
            lead::measure(
                &mut near.station,
                near.peer,
                crowd.transpose()?,
                workload,
                options.duration,
            )
        }
        None => overhead::measure(&place::local(config), workload, options.shape, options.count),
    }
}
