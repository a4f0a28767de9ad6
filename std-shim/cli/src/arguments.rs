//! Reads the command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use cambric::{Config, Transport};
use lexopt::Arg::{Long, Short, Value};
use lexopt::Parser;

use crate::bench::{Shape, Test, Workload};
use crate::quantity;

#[derive(Debug)]
pub(crate) enum Command {
    Help,
    Version,
    Info,
    Bench(Bench),
    /// It has a benchmark's ends, and measures as one does.
    Selftest(Bench),
    Ping(Ping),
    Decode(PathBuf),
    /// With the launcher, if one was named.
    Mpi(Option<String>),
}

/// Which ends of a benchmark this process provides.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Both,
    Connect(String),
    Listen(String),
    /// The far end that `Both` starts. It ends with its standard input.
    Child,
}

#[derive(Debug)]
pub(crate) struct Bench {
    pub(crate) role: Role,
    pub(crate) workloads: Vec<Workload>,
    pub(crate) transport: Option<Transport>,
    pub(crate) duration: Duration,
    pub(crate) is_json: bool,
    pub(crate) plot: Option<PathBuf>,
    pub(crate) cpus: Option<[usize; 2]>,
    pub(crate) idle_peers: usize,
    pub(crate) shape: Shape,
    pub(crate) count: usize,
}

#[derive(Debug)]
pub(crate) struct Ping {
    pub(crate) address: String,
    pub(crate) transport: Option<Transport>,
    pub(crate) count: usize,
    pub(crate) timeout: Duration,
}

/// A flag, lower-cased and with its dashes, or a word that is not one.
enum Word {
    Flag(String),
    Plain(String),
}

struct Words(Parser);

impl Words {
    /// Joins `64` `KiB` again, where the shell split a quantity.
    fn new(arguments: impl IntoIterator<Item = OsString>) -> Self {
        let mut words: Vec<OsString> = Vec::new();
        for word in arguments {
            let is_unit = word.to_str().is_some_and(quantity::starts_with_unit);
            let is_number = |last: &&mut OsString| {
                last.as_encoded_bytes().last().is_some_and(u8::is_ascii_digit)
            };
            match words.last_mut().filter(is_number) {
                Some(number) if is_unit => number.push(word),
                _ => words.push(word),
            }
        }
        Self(Parser::from_args(words))
    }

    fn next(&mut self) -> Result<Option<Word>, String> {
        Ok(self.0.next().map_err(|error| error.to_string())?.map(|word| match word {
            Short('h') => Word::Flag("--help".into()),
            Short('V') => Word::Flag("--version".into()),
            Short(letter) => Word::Flag(format!("-{letter}")),
            Long(name) => Word::Flag(format!("--{}", name.to_lowercase())),
            Value(text) => Word::Plain(text.to_string_lossy().into()),
        }))
    }

    fn raw_value(&mut self, flag: &str) -> Result<OsString, String> {
        let value =
            self.0.value().ok().filter(|value| !value.as_encoded_bytes().starts_with(b"--"));
        value.ok_or_else(|| format!("{flag} needs a value"))
    }

    fn value<T, E: Display>(
        &mut self,
        flag: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, String> {
        read(self.raw_value(flag)?.to_string_lossy().trim()).map_err(|why| format!("{flag}: {why}"))
    }

    fn transport(&mut self, flag: &str) -> Result<Option<Transport>, String> {
        self.value(flag, |text| text.parse().map(Some).map_err(|why| format!("`{text}`: {why}")))
    }

    fn count(&mut self, flag: &str, least: usize, most: usize) -> Result<usize, String> {
        self.value(flag, |text| {
            let count =
                text.replace('_', "").parse().ok().filter(|count| (least..=most).contains(count));
            count.ok_or(format!("`{text}` is not a whole number from {least} to {most}"))
        })
    }
}

fn unknown(word: Word, command: &str) -> String {
    match word {
        Word::Flag(flag) => format!("{command} has no flag {flag}; see cambric --help"),
        Word::Plain(word) => format!("{command} did not expect `{word}`; see cambric --help"),
    }
}

pub(crate) fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Command, String> {
    let arguments: Vec<_> = arguments.into_iter().collect();
    if arguments.iter().any(|word| word == "--help" || word == "-h") {
        return Ok(Command::Help);
    }
    let mut words = Words::new(arguments);
    let Some(Word::Flag(name) | Word::Plain(name)) = words.next()? else {
        return Ok(Command::Help);
    };
    match &*name.to_lowercase() {
        "help" | "--help" => Ok(Command::Help),
        "version" | "--version" => Ok(Command::Version),
        "info" => words.next()?.map_or(Ok(Command::Info), |word| Err(unknown(word, "info"))),
        "bench" => bench(words).map(Command::Bench),
        "selftest" => selftest(words).map(Command::Selftest),
        "decode" => decode(words).map(Command::Decode),
        "mpi" => match (words.next()?, words.next()?) {
            (None, _) => Ok(Command::Mpi(None)),
            (Some(Word::Plain(launcher)), None) => Ok(Command::Mpi(Some(launcher.trim().into()))),
            (Some(word @ Word::Flag(_)), _) | (_, Some(word)) => Err(unknown(word, "mpi")),
        },
        "ping" => ping(words).map(Command::Ping),
        _ => Err(format!(
            "there is no command `{name}`; the commands are bench, selftest, ping, decode, mpi \
            and info"
        )),
    }
}

fn decode(mut words: Words) -> Result<PathBuf, String> {
    let path =
        words.raw_value("decode").map_err(|_| "decode needs a file, or - for standard input")?;
    words.next()?.map_or(Ok(path.into()), |word| Err(unknown(word, "decode")))
}

fn cpus(text: &str) -> Result<[usize; 2], String> {
    let number = |text: &str| text.trim().parse().ok();
    let pair = text.split_once(',').and_then(|(near, far)| Some([number(near)?, number(far)?]));
    pair.ok_or(format!("`{text}` is not two CPU numbers such as 0,1"))
}

fn bench(mut words: Words) -> Result<Bench, String> {
    let mut bench = Bench {
        role: Role::Both,
        workloads: Vec::new(),
        transport: None,
        duration: Duration::from_millis(500),
        is_json: false,
        plot: None,
        cpus: None,
        idle_peers: 0,
        shape: Shape::default(),
        count: 1_000_000,
    };
    let (mut tests, mut sizes, mut flags) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(word) = words.next()? {
        let flag = match word {
            Word::Flag(flag) => flag,
            Word::Plain(names) => {
                let names = names.split([',', ' ']).filter(|name| !name.is_empty());
                tests.extend(names.map(str::parse).collect::<Result<Vec<Test>, _>>()?);
                continue;
            }
        };
        let text = |text: &str| Ok::<_, String>(text.to_owned());
        match &*flag {
            "--transport" => bench.transport = words.transport(&flag)?,
            "--size" => sizes.extend(words.value(&flag, quantity::sizes)?),
            "--seconds" => bench.duration = words.value(&flag, quantity::duration)?,
            "--json" => bench.is_json = true,
            "--plot" => bench.plot = Some(words.raw_value(&flag)?.into()),
            "--connect" => bench.role = Role::Connect(words.value(&flag, text)?),
            "--listen" => bench.role = Role::Listen(words.value(&flag, text)?),
            "--child" => bench.role = Role::Child,
            "--cpus" => bench.cpus = Some(words.value(&flag, cpus)?),
            "--idle-peers" => bench.idle_peers = words.count(&flag, 0, 4096)?,
            "--count" => bench.count = words.count(&flag, 1, 1_000_000_000)?,
            "--shape" => bench.shape = words.value(&flag, str::parse)?,
            "--mapped" | "--masked" | "--both-ways" | "--cold" => {}
            _ => return Err(unknown(Word::Flag(flag), "bench")),
        }
        flags.push(flag);
    }
    if tests.is_empty() {
        tests = vec![Test::Latency, Test::Rate, Test::Bandwidth];
    }
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    check_combination(&tests, has)?;
    if let Role::Listen(at) = &bench.role {
        Config::default().at(at).map_err(|why| format!("--listen: `{at}`: {why}"))?;
    }
    for test in tests {
        for &size in if sizes.is_empty() { test.usual_sizes() } else { &sizes } {
            let mut workload = Workload::new(test, size);
            workload.is_mapped = has("--mapped") && can_map(test);
            workload.is_masked = has("--masked") && test == Test::Match;
            workload.is_both_ways = has("--both-ways") && test.is_stream();
            workload.is_cold = has("--cold") && (test.is_stream() || test == Test::Latency);
            workload.check().map_err(|why| format!("--size: {why}"))?;
            bench.workloads.push(workload);
        }
    }
    Ok(bench)
}

fn selftest(mut words: Words) -> Result<Bench, String> {
    let mut line: Vec<OsString> = vec!["latency,rate,bandwidth,put,get,atomic".into()];
    while let Some(word) = words.next()? {
        match word {
            Word::Flag(flag)
                if ["--transport", "--seconds", "--connect", "--listen"].contains(&&*flag) =>
            {
                let value = words.raw_value(&flag)?;
                line.extend([flag.into(), value]);
            }
            other => return Err(unknown(other, "selftest")),
        }
    }
    bench(Words::new(line))
}

fn can_map(test: Test) -> bool {
    test.is_remote_access() || test == Test::Bandwidth
}

/// Refuses a flag that would otherwise do nothing.
fn check_combination(tests: &[Test], has: impl Fn(&str) -> bool) -> Result<(), &'static str> {
    let has_overhead = tests.contains(&Test::Overhead);
    let has_stream = tests.iter().any(|test| test.is_stream());
    let faults = [
        (has("--listen") && has("--connect"), "--listen and --connect exclude each other"),
        (has("--listen") && has("--plot"), "--plot belongs at the end that connects"),
        (has("--connect") && has_overhead, "--connect does not apply to the overhead test"),
        (has("--count") && !has_overhead, "--count applies only to overhead; use --seconds"),
        (has("--shape") && !has_overhead, "--shape applies only to overhead"),
        (has("--both-ways") && !has_stream, "--both-ways applies only to rate and bandwidth"),
        (
            has("--cold") && !has_stream && !tests.contains(&Test::Latency),
            "--cold applies only to latency, rate and bandwidth",
        ),
        (has("--masked") && !tests.contains(&Test::Match), "--masked applies only to match"),
        (
            has("--mapped") && !tests.iter().copied().any(can_map),
            "--mapped applies only to bandwidth, put, get and atomic",
        ),
    ];
    faults.into_iter().find(|fault| fault.0).map_or(Ok(()), |fault| Err(fault.1))
}

fn ping(mut words: Words) -> Result<Ping, String> {
    let (mut address, mut transport) = (None, None);
    let (mut count, mut timeout) = (3, Duration::from_secs(2));
    while let Some(word) = words.next()? {
        match word {
            Word::Plain(text) if address.is_none() => address = Some(text),
            Word::Flag(flag) if flag == "--transport" => transport = words.transport(&flag)?,
            Word::Flag(flag) if flag == "--count" => count = words.count(&flag, 1, 1_000_000)?,
            Word::Flag(flag) if flag == "--timeout" => {
                timeout = words.value(&flag, quantity::duration)?
            }
            other => return Err(unknown(other, "ping")),
        }
    }
    let address = address.ok_or("ping needs an address, such as HOST:PORT")?;
    Ok(Ping { address, transport, count, timeout })
}
