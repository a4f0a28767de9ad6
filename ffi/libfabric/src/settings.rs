//! The `FI_CAMBRIC_*` variables.

use std::env;
use std::time::Duration;

use cambric::{Config, Limits, Transport};

use crate::library::{Library, library};
use crate::status::{Errno, Result};

/// Each is also a setting of [`Config`], and overrides the `CAMBRIC_*` variable of that name.
const OF_THE_DEVICE: [(&str, &str); 9] = [
    ("transport", "The device: auto, shm, udp, tcp, verbs, efa or xdp (default: auto)"),
    (
        "interface",
        "The network interface for UDP and TCP (default: each PCI one, or else the best)",
    ),
    ("admit", "Who may dial a socket address with no key: invited or anyone (default: invited)"),
    ("shm", "Whether auto uses shared memory within a host: on or off (default: on)"),
    ("rdma", "Whether auto uses EFA or verbs where the host has one: on or off (default: on)"),
    ("rails", "The NICs that each endpoint stripes over, with commas between (default: one NIC)"),
    ("traffic_class", "The IP or RoCE traffic class: 0 to 255 (default: from tclass, or 0)"),
    ("verbs_port", "The InfiniBand or RoCE port: DEVICE[/PORT[/GID_INDEX]] (default: each)"),
    ("efa_card", "The EFA card, by name or PCI address (default: each)"),
];

const OF_THE_PROVIDER: [(&str, &str); 6] = [
    (
        "timeout",
        "Seconds of silence after which a peer counts as dead, or 0 for never (default: 600)",
    ),
    ("watch", "Whether a receive directed at a peer fails when it does: on or off (default: on)"),
    ("yield", "Whether idle polls give way to others on their CPU: on or off (default: on)"),
    ("hmem", "Whether to offer FI_HMEM, through fi_hmem_override_ops: on or off (default: off)"),
    (
        "zero_copy",
        "Whether efa endpoints that need no more get zero-copy receive: on or off (default: on)",
    ),
    ("stats", "Whether each endpoint prints its counters as it closes: on or off (default: off)"),
];

/// A job must sit out an outage of five minutes, as it would on the kernel's TCP.
const TIMEOUT: Duration = Duration::from_secs(600);
/// An atomic's operands are held as an inject's bytes are.
const LEAST_INJECT_BYTES: u32 = 512;

/// MPI retries for ever at a limit, so they are far beyond what programs need. Tables grow as
/// they fill.
const LIMITS: Limits = {
    let mut limits = Limits::DEFAULT;
    limits.sends = 1 << 26;
    limits.receives = 1 << 26;
    limits.pieces = 1 << 24;
    // Any more, and a sender who outruns its receiver would end the job instead of being slowed.
    limits.unexpected_messages = 1 << 24;
    limits.unexpected_bytes = 4 << 30;
    limits
};

/// A field of [`Limits`], under the name of its setting.
struct Limit {
    name: &'static str,
    get: fn(&Limits) -> usize,
    set: fn(&mut Limits, &str) -> Option<()>,
}

macro_rules! limits {
    ($($field:ident)*) => {
        &[$(Limit {
            name: concat!("max_", stringify!($field)),
            get: |limits| limits.$field as _,
            set: |limits, text| text.parse().ok().map(|value| limits.$field = value),
        }),*]
    };
}

const OF_THE_LIMITS: &[Limit] = limits! {
    endpoints queues addresses peers sends receives pieces responses accesses_per_peer
    unexpected_messages unexpected_bytes eager_bytes inject_bytes injects scratch_bytes
    bounce_bytes regions events cached_registrations cached_bytes
};

pub(crate) fn define(library: &Library) {
    for (name, help) in OF_THE_DEVICE.iter().chain(&OF_THE_PROVIDER) {
        library.define(name, help);
    }
    for Limit { name, get, .. } in OF_THE_LIMITS {
        library.define(name, &format!("A limit of each domain (default: {})", get(&LIMITS)));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) limits: Limits,
    pub(crate) timeout: Option<Duration>,
    pub(crate) watches_sources: bool,
    pub(crate) yields: bool,
    pub(crate) offers_hmem: bool,
    pub(crate) chooses_zero_copy: bool,
    pub(crate) prints_stats: bool,
}

impl Settings {
    /// Logs the first that is wrong.
    pub(crate) fn read() -> Result<Self> {
        let mut config = Config::from_env()?;
        for (name, _) in OF_THE_DEVICE {
            setting(name, |text| config.set(name, text).map_err(|error| error.to_string()))?;
        }
        read_unlisted(&mut config)?;
        // Only that transport gives the addresses by which a stock peer could reach us.
        config.efa.stock_peers = config.transport == Transport::Efa;
        let timeout = setting("timeout", seconds)?.unwrap_or(TIMEOUT);
        Ok(Self {
            config,
            limits: read_limits()?,
            timeout: Some(timeout).filter(|timeout| !timeout.is_zero()),
            watches_sources: setting("watch", switch)?.unwrap_or(true),
            yields: setting("yield", switch)?.unwrap_or(true),
            offers_hmem: setting("hmem", switch)?.unwrap_or(false),
            chooses_zero_copy: setting("zero_copy", switch)?.unwrap_or(true),
            prints_stats: setting("stats", switch)?.unwrap_or(false),
        })
    }
}

/// The rest of [`Config`]'s settings. They are not defined in libfabric, which would log the key.
fn read_unlisted(config: &mut Config) -> Result {
    let described = OF_THE_DEVICE.iter().chain(&OF_THE_PROVIDER).map(|(name, _)| *name);
    let listed = described.chain(OF_THE_LIMITS.iter().map(|limit| limit.name));
    for (variable, text) in env::vars_os() {
        let (variable, text) = (variable.to_string_lossy(), text.to_string_lossy());
        let Some(name) = variable.strip_prefix("FI_CAMBRIC_") else { continue };
        if text.is_empty() || listed.clone().any(|it| it.eq_ignore_ascii_case(name)) {
            continue;
        } else if !Config::has_setting(name) {
            log::warn!("{variable} is no setting, and is ignored");
        } else if let Err(why) = config.set(name, &text) {
            return Err(Errno::INVALID.because(format_args!("{variable}={text}: {why}")));
        }
    }
    Ok(())
}

fn read_limits() -> Result<Limits> {
    let mut limits = LIMITS;
    for Limit { name, set, .. } in OF_THE_LIMITS {
        setting(name, |text| match set(&mut limits, text) {
            None => Err("it must be a whole number, below 2^32 unless it counts memory".into()),
            Some(()) if limits.inject_bytes < LEAST_INJECT_BYTES => {
                Err(format!("it must be at least {LEAST_INJECT_BYTES}"))
            }
            Some(()) => Ok(()),
        })?;
    }
    Ok(limits)
}

fn setting<T>(name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
    let Some(text) = library().setting(name).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    parse(text.trim()).map(Some).map_err(|why| {
        Errno::INVALID.because(format_args!("FI_CAMBRIC_{}={text}: {why}", name.to_uppercase()))
    })
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("it must be a number of seconds".into())
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err("it must be on or off".into()),
    }
}
