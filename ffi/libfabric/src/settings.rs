//! The `FI_CAMBRIC_*` variables.

use std::time::Duration;

use cambric::{Config, Policy};

use crate::library::{Library, library};
use crate::status::{Errno, Result};

/// Each is also a setting of [`Config`], and overrides the `CAMBRIC_*` variable of that name.
const OF_THE_DEVICE: [(&str, &str); 8] = [
    ("transport", "The device: auto, shm, udp, tcp, verbs or efa (default: auto)"),
    (
        "interface",
        "The network interface for UDP and TCP (default: each PCI one, or else the best)",
    ),
    ("shm", "Whether auto uses shared memory within a host: on or off (default: on)"),
    ("rdma", "Whether auto uses EFA or verbs where the host has one: on or off (default: on)"),
    ("rails", "The NICs that each endpoint stripes over, with commas between (default: one NIC)"),
    ("traffic_class", "The IP or RoCE traffic class: 0 to 255 (default: 0)"),
    ("verbs_port", "The InfiniBand or RoCE port: DEVICE[/PORT[/GID_INDEX]] (default: each)"),
    ("efa_card", "The EFA card, by name or PCI address (default: each)"),
];

const OF_THE_PROVIDER: [(&str, &str); 4] = [
    (
        "timeout",
        "Seconds of silence after which a peer counts as dead, or 0 for never (default: 10)",
    ),
    ("watch", "Whether a receive directed at a peer fails when it does: on or off (default: on)"),
    (
        "yield",
        "Whether an empty poll yields the CPU, for more ranks than cores: on or off (default: off)",
    ),
    ("stats", "Whether each endpoint prints its counters as it closes: on or off (default: off)"),
];

pub(crate) fn define(library: &Library) {
    OF_THE_DEVICE
        .iter()
        .chain(&OF_THE_PROVIDER)
        .for_each(|(name, help)| library.define(name, help));
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) policy: Policy,
    pub(crate) watches_sources: bool,
    pub(crate) yields: bool,
    pub(crate) prints_stats: bool,
}

impl Settings {
    /// Logs the first that is wrong.
    pub(crate) fn read() -> Result<Self> {
        let (mut config, mut policy) = (Config::from_env()?, Policy::DEFAULT);
        for (name, _) in OF_THE_DEVICE {
            setting(name, |text| config.set(name, text).map_err(|error| error.to_string()))?;
        }
        if let Some(timeout) = setting("timeout", seconds)? {
            policy.silence_timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        }
        Ok(Self {
            config,
            policy,
            watches_sources: setting("watch", switch)?.unwrap_or(true),
            yields: setting("yield", switch)?.unwrap_or(false),
            prints_stats: setting("stats", switch)?.unwrap_or(false),
        })
    }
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
