//! The `cambric` command. `help.txt` and docs/debugging.md are its manual.

mod arguments;
mod bench;
mod decode;
mod info;
mod mpi;
mod ping;
mod place;
mod quantity;
mod report;
mod selftest;

use std::io::{self, ErrorKind, Write};
use std::process::{self, ExitCode};

use arguments::Command;

/// Prints a line. A reader that has had enough, such as `head`, ends the program quietly.
fn say(line: &str) -> Result<(), String> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => process::exit(0),
        outcome => outcome.map_err(|error| format!("cannot print: {error}")),
    }
}

fn complain(why: &str) {
    let _ = writeln!(io::stderr(), "cambric: {}", why.replace(char::is_control, " "));
}

fn run(command: Command) -> Result<(), String> {
    match command {
        Command::Help => say(include_str!("help.txt").trim_end()),
        Command::Version => say(concat!("cambric ", env!("CARGO_PKG_VERSION"))),
        Command::Decode(path) => decode::run(&path),
        Command::Info => info::run(),
        Command::Mpi(launcher) => mpi::run(launcher.as_deref()),
        Command::Bench(options) => bench::run(&options),
        Command::Selftest(options) => selftest::run(&options),
        Command::Ping(options) => ping::run(&options),
    }
}

fn main() -> ExitCode {
    for name in cambric::Config::unknown_variables() {
        complain(&format!("{name} is no setting, and is ignored"));
    }
    let (why, status) = match arguments::parse(std::env::args_os().skip(1)).map(run) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(why)) => (why, 1),
        Err(why) => (why, 2),
    };
    complain(&why);
    ExitCode::from(status)
}
