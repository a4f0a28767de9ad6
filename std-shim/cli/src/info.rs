//! `cambric info`: what this host offers, and how to get what it lacks.

use std::fs;

use cambric::device::{cards, ip, rdma};
use cambric::{Config, Domain, Error, Limits, Transport};
use rustix::process::{Resource, getrlimit};

use crate::quantity::size_text;
use crate::{place, say};

const ENOUGH_LOCKED_BYTES: u64 = 64 << 20;
const ENOUGH_SOCKET_BYTES: u64 = 4 << 20;
const ENOUGH_FILES: u64 = 1024;

/// A name, its state, and a remark.
type Line = (String, String, String);

pub(crate) fn run() -> Result<(), String> {
    let config = place::config(None)?;
    let transports = Transport::ALL.iter().map(|&transport| {
        let (verdict, why) = match transport {
            Transport::Xdp => ("untried", "opening it may reset a card".into()),
            _ => open(transport, &config)
                .map_or_else(|why| ("no", why.to_string()), |()| ("yes", String::new())),
        };
        (transport.to_string(), verdict.into(), why)
    });
    let sections = [
        section("Transports", &transports.collect::<Vec<_>>()),
        section("Devices", &devices()),
        section("Host", &host()),
        section("Default limits of a domain", &limits()),
    ];
    say(&sections.join("\n\n"))
}

/// What a report needs to say about this host.
pub(crate) fn host_report() -> String {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (version, machine) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let title = format!("cambric {version}, Linux {}, {machine}", kernel.trim());
    section(&title, &[devices(), host()].concat())
}

fn section(title: &str, lines: &[Line]) -> String {
    let line = |(name, state, remark): &Line| {
        format!("\n  {name:<22} {state:<10} {remark}").trim_end().to_owned()
    };
    title.to_owned() + &lines.iter().map(line).collect::<String>()
}

fn open(transport: Transport, config: &Config) -> Result<(), Error> {
    let mut config = config.clone();
    config.transport = transport;
    Domain::new()?.open(&place::local(&config)).map(drop)
}

/// Why there is no RDMA port is said beside its transport.
fn devices() -> Vec<Line> {
    let state = |is_up| if is_up { "up" } else { "down" }.to_owned();
    let interfaces = ip::interfaces()
        .into_iter()
        .map(|it| (it.name, state(it.has_carrier), format!("{} mtu {}", it.ip, it.mtu)));
    let ports = rdma::ports().unwrap_or_default().into_iter().map(|port| {
        let remark = format!("{port}{}", merits(port.speed, port.is_near));
        (port.device, state(port.active), remark)
    });
    let cards = cards().unwrap_or_default().into_iter().map(|card| {
        let place = card.pci_address.map(|address| format!(" at {address}")).unwrap_or_default();
        (card.name, state(true), format!("EFA{place}{}", merits(card.speed, card.is_near)))
    });
    interfaces.chain(ports).chain(cards).collect()
}

fn merits(speed: u32, is_near: bool) -> String {
    let speed = if speed == 0 { String::new() } else { format!(", {speed} Gbit/s") };
    speed + if is_near { ", on this NUMA node" } else { "" }
}

fn setting(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// A line for an amount, where `None` is no limit, with `advice` if it is less than `enough`.
fn amount(
    name: &'static str,
    found: Option<u64>,
    enough: u64,
    text: fn(u64) -> String,
    advice: &str,
) -> Line {
    let advice = if found.is_some_and(|found| found < enough) { advice } else { "" };
    (name.into(), found.map_or("unlimited".into(), text), advice.into())
}

fn host() -> Vec<Line> {
    let count = |count: u64| count.to_string();
    let mut lines = vec![
        amount(
            "locked memory",
            getrlimit(Resource::Memlock).current,
            ENOUGH_LOCKED_BYTES,
            size_text,
            "verbs and efa pin their buffers: ulimit -l unlimited",
        ),
        amount(
            "open files",
            getrlimit(Resource::Nofile).current,
            ENOUGH_FILES,
            count,
            "shm and tcp take one for each peer: ulimit -n 1024",
        ),
        amount(
            "huge pages",
            setting("/proc/sys/vm/nr_hugepages").or(Some(0)),
            1,
            count,
            "pools use base pages instead: sysctl vm.nr_hugepages=64",
        ),
        watcher(),
    ];
    for (name, key) in [("socket receive buffer", "rmem_max"), ("socket send buffer", "wmem_max")] {
        let advice =
            format!("udp is faster with more: sysctl net.core.{key}={ENOUGH_SOCKET_BYTES}");
        lines.push(match setting(&format!("/proc/sys/net/core/{key}")) {
            None => {
                (name.into(), "unknown".into(), format!("net.core.{key} is not visible from here"))
            }
            found => amount(name, found, ENOUGH_SOCKET_BYTES, size_text, &advice),
        });
    }
    lines
}

fn watcher() -> Line {
    const UNWATCHED: &str =
        "outside regions, verbs and efa copy up to 64 KiB and register longer buffers each time";
    let (state, remark) = match cambric::memory::check_watcher() {
        Ok(()) => ("yes", String::new()),
        Err(why) => ("no", format!("{UNWATCHED}: {why}")),
    };
    ("memory watcher".into(), state.into(), remark)
}

fn limits() -> Vec<Line> {
    let limits = Limits::DEFAULT;
    let counts = [
        ("endpoints", limits.endpoints),
        ("addresses", limits.addresses),
        ("active peers", limits.peers),
        ("sends", limits.sends),
        ("receives", limits.receives),
        ("regions", limits.regions),
        ("unexpected messages", limits.unexpected_messages),
    ];
    let sizes = [
        ("unexpected bytes", limits.unexpected_bytes as u64),
        ("longest eager message", limits.eager_bytes.into()),
        ("longest inject", limits.inject_bytes.into()),
    ];
    let counts = counts.map(|(name, count)| (name, count.to_string()));
    let sizes = sizes.map(|(name, size)| (name, size_text(size)));
    counts
        .into_iter()
        .chain(sizes)
        .map(|(name, state)| (name.into(), state, String::new()))
        .collect()
}
