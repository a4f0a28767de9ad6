//! Runs one contender once. Paths are relative to the repository's root.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use crate::contender::{Contender, Program};
use crate::workload::{Link, Workload};

const CAMBRIC: &str = "target/release/cambric";
const SERVICE: &str = "target/release/cambric-bench-service";
const PYTHON: &str = "target/tools/transfer-engines/bin/python";
const PAGES: &str = "bench/race/harness/pages.py";
const COUNTS_FILE: &str = "/dev/shm/callgrind.out";
const COUNTED_MESSAGES: u32 = 20_000;

/// What one run measured, in its test's unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Figure {
    pub(crate) value: f64,
    pub(crate) p99: Option<f64>,
}

/// The same for every contender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conditions {
    pub(crate) seconds: f64,
    pub(crate) cpus: [usize; 2],
}

pub(crate) fn run(
    contender: Contender,
    workload: Workload,
    conditions: Conditions,
) -> Result<Figure, String> {
    let Conditions { seconds, cpus: [near, far] } = conditions;
    let far = if workload.has_one_cpu { near } else { far };
    let (interface, cpus) = (workload.link.interface(), format!("{near},{far}"));
    let counted = workload.is_counted();
    let mut command = timeout_on(workload.link);
    command.args(["--kill-after=1", if counted { "120" } else { "20" }]);
    if counted {
        command.args(["valgrind", "--quiet", "--tool=callgrind", "--collect-atstart=no"]);
        command.args(["--toggle-collect=*counted_messages", "--compress-strings=no"]);
        command.arg(format!("--callgrind-out-file={COUNTS_FILE}"));
    }

    let mut _listener = None;
    match contender.program {
        Program::Cambric(transport, flags) => {
            let shared = ["bench", "--transport", transport, "--cpus", &cpus];
            command.arg(CAMBRIC).args(shared).arg("--json").args(flags);
            if workload.link == Link::Veth {
                let (listener, address) = Listener::start(&shared)?;
                command.args(["--connect", &address]);
                _listener = Some(listener);
            }
        }
        Program::Harness(back_end, settings) => {
            command.arg(format!("target/race/{back_end}")).args(["--cpus", &cpus]);
            if workload.link == Link::Veth {
                command.args(["--network", "/run/netns/far"]);
            }
            set_peer_environment(&mut command, interface, settings);
        }
        // Each end pins itself, and leaves both CPUs to the library's own threads.
        Program::Node(transport) => {
            command.args(["taskset", "--cpu-list", &cpus, SERVICE, "--race", transport]);
        }
        Program::Python(rival, settings) => {
            command.args(["taskset", "--cpu-list", &cpus, PYTHON, PAGES, rival]);
            set_peer_environment(&mut command, interface, settings);
        }
    }
    command.args([workload.test.name(), "--size", &workload.size.to_string()]).args(workload.flags);
    if counted {
        command.args(["--count", &COUNTED_MESSAGES.to_string()]);
    } else {
        command.args(["--seconds", &seconds.to_string()]);
    }

    let figure = read_figure(&output_of(&mut command)?)?;
    if counted { read_instructions() } else { Ok(figure) }
}

/// The `timeout` command, in the surroundings that the link needs.
fn timeout_on(link: Link) -> Command {
    if link != Link::SoftEfa {
        return Command::new("timeout");
    }
    let mut command = Command::new("tests/soft-efa/with-soft-efa");
    command.env("SOFT_EFA_LIBRARY", "target/quick/libsoft_efa.so");
    command.envs([("SOFT_EFA_REORDER", "0"), ("SOFT_EFA_CALLS", "0")]).arg("timeout");
    command
}

fn set_peer_environment(command: &mut Command, interface: &str, settings: &[&str]) {
    for variable in ["RACE_INTERFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_UDP_IFACE"] {
        command.env(variable, interface);
    }
    // Hooking the allocator takes UCX 0.4 s a start, and none of these transports needs it.
    command.env("UCX_MEM_EVENTS", "n").env("UCX_WARN_UNUSED_ENV_VARS", "n");
    let root = env::current_dir().unwrap_or_default();
    command.env("FI_PROVIDER_PATH", root.join("target/provider"));
    command.envs(settings.iter().filter_map(|setting| setting.split_once('=')));
}

fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("cannot start it: {error}"))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(match (complaint.lines().last(), output.status.code()) {
            (_, Some(124)) => "it did not finish in time".into(),
            (Some(line), _) => line.into(),
            (None, _) => output.status.to_string(),
        });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// UCX logs to standard output, so the result is the last line.
fn read_figure(output: &str) -> Result<Figure, String> {
    let line = output.lines().last().unwrap_or_default();
    let json: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
    let result = &json["results"][0];
    let value = result["value"].as_f64().ok_or_else(|| format!("it printed `{line}`"))?;
    Ok(Figure { value, p99: result["p99"].as_f64() })
}

fn read_instructions() -> Result<Figure, String> {
    let counts = fs::read_to_string(COUNTS_FILE).map_err(|error| format!("callgrind: {error}"))?;
    let total = own_instructions(&counts).ok_or("callgrind counted nothing")?;
    Ok(Figure { value: total as f64 / f64::from(COUNTED_MESSAGES), p99: None })
}

/// Callgrind's total, less what the software EFA spent when it was called to catch up.
fn own_instructions(counts: &str) -> Option<u64> {
    let total: u64 = counts.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok())?;
    // A call's name is followed by a line with its count, then by one that ends in its cost.
    let cost = |call: &str| call.lines().nth(1)?.rsplit(' ').next()?.parse::<u64>().ok();
    let card: u64 = counts.split("cfn=soft_efa_settle\n").skip(1).filter_map(cost).sum();
    total.checked_sub(card).filter(|&own| own > 0)
}

/// `cambric bench --listen` at the far end of the veth, until this is dropped.
struct Listener(Child);

impl Listener {
    fn start(arguments: &[&str]) -> Result<(Self, String), String> {
        let mut command = Command::new("nsenter");
        command.args(["--net=/run/netns/far", CAMBRIC]).args(arguments);
        command.args(["--listen", "192.0.2.2:0"]).stdout(Stdio::piped());
        let mut listener = Self(command.spawn().map_err(|error| format!("nsenter: {error}"))?);
        let output = BufReader::new(listener.0.stdout.take().expect("it was piped"));
        let address = output.lines().next().and_then(Result::ok);
        Ok((listener, address.ok_or("the listener did not start")?))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_software_cards_instructions_are_left_out() {
        let counts = "fn=a\n0 7\ncfn=soft_efa_settle\ncalls=2 0 \n+3 90\ncfn=b\ncalls=1 0\n0 3\ntotals: 100\n";
        assert_eq!(own_instructions(counts), Some(10));
        assert_eq!(own_instructions("totals: 0\n"), None);
    }
}
