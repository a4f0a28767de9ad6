//! `cambric selftest`: checks every operation against a far end, measures, and prints a report.

mod checks;
pub(crate) mod far;
mod losses;
mod session;

use std::collections::BTreeSet;

use cambric::{Config, Error, Transport};

use self::checks::CHECKS;
use self::losses::Losses;
use self::session::Session;
use crate::arguments::{Bench, Role};
use crate::bench::{self, Connection};
use crate::report::table;
use crate::{info, say};

const LOSSY_FABRIC: &str = "After each lost packet, a card repeats the rest of a read or write. If \
    the fabric cannot be made lossless, set CAMBRIC_VERBS_PAIRS=0, and packets will carry them.";

/// What the checks have shown so far.
struct Findings {
    /// How many have been run.
    count: usize,
    failures: Vec<Failure>,
    routes: BTreeSet<&'static str>,
    losses: Losses,
}

struct Failure {
    check: &'static str,
    route: &'static str,
    cause: Error,
}

pub(crate) fn run(options: &Bench) -> Result<(), String> {
    if let Role::Listen(_) = options.role {
        return bench::run(options);
    }
    let config = bench::config(options)?;
    say(&format!("This host: {}", info::host_report()))?;
    let mut findings = Findings::new();
    let connection = findings.check_all(options, &config);
    if findings.count > 0 {
        say(&format!("\n{}", findings.losses.report()))?;
    }
    findings.judge()?;
    let mut connection = connection?;
    say(&format!("\n{}", table::heading()))?;
    for &workload in &options.workloads {
        let outcome = bench::measure(options, &config, Some(&mut connection), workload);
        let outcome = outcome.map_err(|why| format!("{}: {why}", workload.test.name()))?;
        findings.routes.insert(outcome.route);
        say(&table::line(&outcome))?;
    }
    let named = config.transport;
    match findings.routes.iter().find(|&&route| named != Transport::Auto && route != named.name()) {
        None => say(&format!("\nAll {} checks passed.", CHECKS.len())),
        Some(other) => {
            let verdict = format!("{other} carried bytes that were meant for {named}");
            say(&format!("\nFAILED: {verdict}.")).and(Err(verdict))
        }
    }
}

impl Findings {
    fn new() -> Self {
        Self { count: 0, failures: Vec::new(), routes: BTreeSet::new(), losses: Losses::from_now() }
    }

    /// A check that fails may leave operations under way, so the next has a new connection.
    fn check_all(&mut self, options: &Bench, config: &Config) -> Result<Connection, String> {
        loop {
            let mut connection = Connection::open(options, config)?;
            self.check_until_failure(&mut connection)?;
            if self.count == CHECKS.len() {
                return Ok(connection);
            }
        }
    }

    fn check_until_failure(&mut self, connection: &mut Connection) -> Result<(), String> {
        let (mut session, far_host) = Session::start(&mut connection.station, connection.peer)
            .map_err(|why| format!("the far end did not start the checks: {why}"))?;
        if self.count == 0 {
            let is_unprintable = |letter: char| letter != '\n' && letter.is_control();
            say(&format!("\nThe far host: {}\n", far_host.replace(is_unprintable, " ")))?;
            say(&row(["check", "result", "route", "packets", ""]))?;
        }
        for &(name, check) in &CHECKS[self.count..] {
            let before = session.packets();
            let outcome = check(&mut session);
            let (route, packets) = (session.route(), (session.packets() - before).to_string());
            self.count += 1;
            self.routes.insert(route);
            match outcome {
                Ok(remark) => say(&row([name, "ok", route, &packets, remark]))?,
                Err(cause) => {
                    self.failures.push(Failure { check: name, route, cause });
                    self.losses.add(&session.stats());
                    return say(&row([name, "FAILED", route, &packets, &cause.to_string()]));
                }
            }
        }
        self.losses.add(&session.stats());
        session.end().map_err(|why| format!("the checks did not end: {why}"))
    }

    fn judge(&self) -> Result<(), String> {
        let Some(Failure { check, cause, .. }) = self.failures.first() else { return Ok(()) };
        if self.failures.iter().any(|it| it.route == "verbs" && it.cause == Error::TimedOut) {
            say(LOSSY_FABRIC)?;
        }
        let (failed, all) = (self.failures.len(), CHECKS.len());
        let unrun = match all - self.count {
            0 => String::new(),
            left => format!(", and {left} were not run since the far end was lost"),
        };
        Err(format!("{failed} of {all} checks failed{unrun}. The first was {check}: {cause}"))
    }
}

fn row([name, result, route, packets, remark]: [&str; 5]) -> String {
    format!("{name:<29} {result:<6} {route:<5} {packets:>7}  {remark}").trim_end().into()
}
