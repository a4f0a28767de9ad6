//! Settings as text: from a flag, a file or the environment.

use std::env;
use std::ffi::OsString;

use cambric_hal::{Address, Error, Path};

use super::Config;
use crate::device::rdma::RelaxedOrdering;
use crate::device::{EfaConfig, JobKey};

struct Setting {
    name: &'static str,
    variable: &'static str,
    /// What is said of a wrong value, by the setting's name and by its variable's.
    complaints: [&'static str; 2],
    apply: fn(&mut Config, &str) -> Option<()>,
}

macro_rules! settings {
    ($($name:literal, $variable:literal, $wanted:literal: $apply:expr;)*) => {
        &[$(Setting {
            name: $name,
            variable: $variable,
            complaints: [
                concat!($name, " must be ", $wanted),
                concat!($variable, " must be ", $wanted),
            ],
            apply: $apply,
        }),*]
    };
}

const SETTINGS: &[Setting] = settings! {
    "transport", "CAMBRIC_TRANSPORT", "auto, shm, udp, tcp, verbs, efa or xdp":
        |config, text| put(&mut config.transport, text.parse().ok());
    "shm", "CAMBRIC_SHM", "on or off":
        |config, text| put(&mut config.shared_memory, switch(text));
    "rdma", "CAMBRIC_RDMA", "on or off":
        |config, text| put(&mut config.rdma, switch(text));
    "key", "CAMBRIC_KEY", "a secret of one or more characters":
        |config, text| put(&mut config.key, word(text).map(|secret| Some(JobKey::new(secret))));
    "admit", "CAMBRIC_ADMIT", "invited or anyone":
        |config, text| put(&mut config.admit_anyone, is_anyone(text));
    "interface", "CAMBRIC_INTERFACE", "the name of a network interface, such as eth0":
        |config, text| put(&mut config.ip.interface, word(text).map(Some));
    "bind", "CAMBRIC_BIND", "HOST or HOST:PORT, with an IP address or a name that resolves":
        |config, text| config.ip.listen_at(&place(text)?);
    "port", "CAMBRIC_PORT", "a number from 0 to 65535":
        |config, text| put(&mut config.ip.port, number(text));
    "advertise", "CAMBRIC_ADVERTISE", "HOST or HOST:PORT that resolves, and not 0.0.0.0 or ::":
        |config, text| match place(text)?.identity() {
            Path::Ip(it) if !it.ip().is_unspecified() => put(&mut config.ip.advertise, Some(Some(it))),
            _ => None,
        };
    "traffic-class", "CAMBRIC_TRAFFIC_CLASS", "a number from 0 to 255":
        |config, text| {
            put(&mut config.ip.traffic_class, number(text))?;
            put(&mut config.verbs.traffic_class, number(text))
        };
    "rails", "CAMBRIC_RAILS", "a list of devices with commas between, such as eth0,eth1":
        |config, text| put(&mut config.rails, text.split(',').map(|name| word(name.trim())).collect());
    "verbs-port", "CAMBRIC_VERBS_PORT", "DEVICE[/PORT[/GID_INDEX]], such as mlx5_0/1/3":
        |config, text| put(&mut config.verbs.choice, text.parse().ok());
    "verbs-service-level", "CAMBRIC_VERBS_SERVICE_LEVEL", "a number from 0 to 15":
        |config, text| put(&mut config.verbs.service_level, number(text).filter(|&it| it < 16));
    "verbs-partition", "CAMBRIC_VERBS_PARTITION", "an index into the port's P_Key table":
        |config, text| put(&mut config.verbs.partition_index, number(text));
    "verbs-send-depth", "CAMBRIC_VERBS_SEND_DEPTH", "a power of two from 32 to 4096":
        |config, text| {
            let is_depth = |it: &u32| it.is_power_of_two() && (32..=4096).contains(it);
            put(&mut config.verbs_datagrams.send_depth, number(text).filter(is_depth))
        };
    "verbs-receive-depth", "CAMBRIC_VERBS_RECEIVE_DEPTH", "a number above 0":
        |config, text| put(&mut config.verbs_datagrams.receive_depth, depth(text, u32::MAX));
    "verbs-receives-per-peer", "CAMBRIC_VERBS_RECEIVES_PER_PEER", "a number above 0":
        |config, text| put(&mut config.verbs_datagrams.receives_per_peer, depth(text, u32::MAX));
    "verbs-transfers-per-peer", "CAMBRIC_VERBS_TRANSFERS_PER_PEER", "a number above 0":
        |config, text| put(&mut config.verbs_connections.transfers_per_peer, depth(text, u32::MAX));
    "verbs-pairs", "CAMBRIC_VERBS_PAIRS", "a number":
        |config, text| put(&mut config.verbs_connections.pairs, number(text));
    "verbs-relaxed-ordering", "CAMBRIC_VERBS_RELAXED_ORDERING", "auto, on or off":
        |config, text| {
            let auto = text.eq_ignore_ascii_case("auto").then_some(RelaxedOrdering::Auto);
            let fixed = |is_on| if is_on { RelaxedOrdering::On } else { RelaxedOrdering::Off };
            put(&mut config.verbs.relaxed_ordering, auto.or(switch(text).map(fixed)))
        };
    "efa-card", "CAMBRIC_EFA_CARD", "the name or PCI address of an EFA card":
        |config, text| put(&mut config.efa.card, word(text).map(Some));
    "efa-low-latency", "CAMBRIC_EFA_LOW_LATENCY", "on or off":
        |config, text| put(&mut config.efa.low_latency, switch(text));
    "efa-zero-copy", "CAMBRIC_EFA_ZERO_COPY", "on or off":
        |config, text| put(&mut config.efa.zero_copy, switch(text));
    "efa-send-depth", "CAMBRIC_EFA_SEND_DEPTH", "a number from 1 to 16384":
        |config, text| put(&mut config.efa.send_depth, depth(text, EfaConfig::MAX_DEPTH));
    "efa-receive-depth", "CAMBRIC_EFA_RECEIVE_DEPTH", "a number from 1 to 16384":
        |config, text| put(&mut config.efa.receive_depth, depth(text, EfaConfig::MAX_DEPTH));
    "efa-rdma", "CAMBRIC_EFA_RDMA", "on or off":
        |config, text| put(&mut config.efa.device_rdma, switch(text));
    "efa-unsolicited", "CAMBRIC_EFA_UNSOLICITED", "on or off":
        |config, text| put(&mut config.efa.unsolicited, switch(text));
    "efa-wide-entries", "CAMBRIC_EFA_WIDE_ENTRIES", "on or off":
        |config, text| put(&mut config.efa.wide_entries, switch(text));
    "efa-in-order-writes", "CAMBRIC_EFA_IN_ORDER_WRITES", "on or off":
        |config, text| put(&mut config.efa.in_order_writes, switch(text));
    "efa-rings", "CAMBRIC_EFA_RINGS", "on or off":
        |config, text| put(&mut config.efa.rings, switch(text));
};

fn put<T>(field: &mut T, value: Option<T>) -> Option<()> {
    value.map(|value| *field = value)
}

fn word(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Some(true),
        "off" | "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

fn is_anyone(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "anyone" => Some(true),
        "invited" => Some(false),
        _ => None,
    }
}

fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let parsed = hexadecimal.map_or(text.parse(), |digits| u32::from_str_radix(digits, 16));
    parsed.ok()?.try_into().ok()
}

fn depth(text: &str, most: u32) -> Option<u32> {
    number(text).filter(|it| (1..=most).contains(it))
}

/// A host without a port gets port 0.
fn place(text: &str) -> Option<Address> {
    let is_bare_ipv6 = !text.starts_with('[') && text.matches(':').count() > 1;
    match text {
        _ if is_bare_ipv6 => format!("[{text}]:0").parse().ok(),
        _ if text.ends_with(']') || !text.contains(':') => format!("{text}:0").parse().ok(),
        _ => text.parse().ok(),
    }
}

impl Setting {
    fn named(name: &str) -> Option<&'static Self> {
        let name = name.trim().replace('_', "-");
        SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(&name))
    }

    fn read(&self, config: &mut Config, value: Option<OsString>) -> Result<(), Error> {
        let Some(value) = value else { return Ok(()) };
        let applied = value.to_str().and_then(|text| match text.trim() {
            // An empty key is more likely a script's slip than a wish to let anybody in.
            "" if self.name != "key" => Some(()),
            text => (self.apply)(config, text),
        });
        applied.ok_or(Error::Invalid(self.complaints[1]))
    }
}

impl Config {
    /// The defaults, changed by the variables that are set. Each [setting](Self::set) has one:
    /// `traffic-class` has `CAMBRIC_TRAFFIC_CLASS`. The error names a variable that is wrong.
    pub fn from_env() -> Result<Self, Error> {
        Self::default().with_env()
    }

    /// These settings, changed by the variables that are set.
    pub fn with_env(self) -> Result<Self, Error> {
        Self::unknown_variables()
            .for_each(|name| log::warn!("{name} is no setting, and is ignored"));
        self.with_variables(|name| env::var_os(name))
    }

    /// The `CAMBRIC_*` variables that are set and mean nothing, perhaps for being misspelt.
    pub fn unknown_variables() -> impl Iterator<Item = String> {
        let is_known =
            |name: &str| name == "CAMBRIC_PCAP" || SETTINGS.iter().any(|it| it.variable == name);
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names.filter(move |name| name.starts_with("CAMBRIC_") && !is_known(name))
    }

    fn with_variables(mut self, get: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        SETTINGS.iter().try_for_each(|setting| setting.read(&mut self, get(setting.variable)))?;
        Ok(self)
    }

    /// Changes one setting. Names ignore case. The error for a wrong value names its setting.
    ///
    /// | Name | Value |
    /// |---|---|
    /// | `transport` | `auto`, `shm`, `udp`, `tcp`, `verbs`, `efa` or `xdp` |
    /// | `shm`, `rdma` | `on` or `off` |
    /// | `key` | The job's secret |
    /// | `admit` | `invited` or `anyone` |
    /// | `interface` | A network interface |
    /// | `bind`, `advertise` | `HOST` or `HOST:PORT` |
    /// | `port`, `traffic-class` | A number, decimal or after `0x` |
    /// | `rails` | Devices, with commas between |
    /// | `verbs-port` | `DEVICE[/PORT[/GID_INDEX]]` |
    /// | `verbs-service-level`, `verbs-partition` | A number |
    /// | `verbs-send-depth`, `verbs-receive-depth`, `verbs-receives-per-peer` | A number |
    /// | `verbs-transfers-per-peer`, `verbs-pairs` | A number |
    /// | `verbs-relaxed-ordering` | `auto`, `on` or `off` |
    /// | `efa-send-depth`, `efa-receive-depth` | A number |
    /// | `efa-rdma`, `efa-unsolicited`, `efa-wide-entries`, `efa-in-order-writes` | `on` or `off` |
    /// | `efa-card` | A name or PCI address |
    /// | `efa-low-latency`, `efa-rings`, `efa-zero-copy` | `on` or `off` |
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let setting = Setting::named(name).ok_or(Error::Invalid("no setting has that name"))?;
        (setting.apply)(self, value.trim()).ok_or(Error::Invalid(setting.complaints[0]))
    }

    /// Whether [`set`](Self::set) knows this name.
    pub fn has_setting(name: &str) -> bool {
        Setting::named(name).is_some()
    }

    /// The key that was set, or else the environment's, or else zeros.
    pub(super) fn key_bytes(&self) -> Result<[u8; 16], Error> {
        let only_key = |name: &str| env::var_os(name).filter(|_| name == "CAMBRIC_KEY");
        let key = match self.key {
            None => Self::default().with_variables(only_key)?.key,
            key => key,
        };
        Ok(key.map_or([0; 16], JobKey::to_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Transport;

    fn with(variables: &[(&str, &str)]) -> Result<Config, Error> {
        let get = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        Config::default().with_variables(get)
    }

    #[test]
    fn variables_set_what_they_name() {
        let config = with(&[
            ("CAMBRIC_TRANSPORT", " TCP\n"),
            ("CAMBRIC_SHM", "Off"),
            ("CAMBRIC_INTERFACE", ""),
            ("CAMBRIC_PORT", "\r"),
            ("CAMBRIC_BIND", "[::1]:7000"),
            ("CAMBRIC_ADVERTISE", "192.0.2.1"),
            ("CAMBRIC_TRAFFIC_CLASS", "0xB8"),
            ("CAMBRIC_KEY", "secret\n"),
            ("CAMBRIC_ADMIT", "Anyone"),
            ("CAMBRIC_VERBS_PORT", "mlx5_0/1/3"),
        ])
        .unwrap();
        assert_eq!((config.transport, config.shared_memory), (Transport::Tcp, false));
        assert_eq!((config.ip.interface, config.ip.bind), (None, "::1".parse().ok()));
        assert_eq!((config.ip.port, config.ip.advertise), (7000, "192.0.2.1:0".parse().ok()));
        assert_eq!((config.ip.traffic_class, config.verbs.traffic_class), (184, 184));
        for secret in ["secret", "secret\r\n"] {
            assert_eq!(config.key, Some(JobKey::new(secret)));
        }
        assert!(config.admit_anyone);
        assert_eq!(config.verbs.choice.gid_index, Some(3));
    }

    #[test]
    fn in_order_writes_are_not_promised_by_a_transport_that_may_use_no_card() {
        let config = with(&[("CAMBRIC_EFA_IN_ORDER_WRITES", "on")]).unwrap();
        let refusal = crate::Domain::new().unwrap().open(&config).unwrap_err();
        assert_eq!(refusal, Error::Unsupported("in-order writes on any transport but efa"));
    }

    #[test]
    fn a_wrong_value_is_refused_by_the_name_it_came_under() {
        for (name, value) in [
            ("transport", "pigeon"),
            ("shm", "maybe"),
            ("key", ""),
            ("admit", "some"),
            ("bind", "1.2.3"),
            ("port", "65536"),
            ("advertise", "::"),
            ("traffic-class", "-1"),
            ("rails", "eth0,,eth1"),
            ("verbs-port", "mlx5_0/one"),
            ("verbs-service-level", "16"),
            ("verbs-send-depth", "100"),
            ("verbs-relaxed-ordering", "maybe"),
            ("efa-receive-depth", "0"),
        ] {
            let variable = format!("CAMBRIC_{}", name.to_uppercase().replace('-', "_"));
            let error = with(&[(&variable, value)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{variable} must be ")), "{error}");
            let error = Config::default().set(name, value).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} must be ")), "{error}");
        }
        assert!(Config::default().set("colour", "red").is_err());
    }
}
