//! `cambric selftest`: checks every operation against a far end, measures, and prints a report.

mod checks;
pub(crate) mod far;
mod session;

use self::checks::CHECKS;
use self::session::Session;
use crate::arguments::{Bench, Role};
use crate::bench::{self, Connection};
use crate::report::table;
use crate::{info, place, say};

pub(crate) fn run(options: &Bench) -> Result<(), String> {
    if let Role::Listen(_) = options.role {
        return bench::run(options);
    }
    let config = place::config(options.transport)?;
    say(&format!("This host: {}", info::host_report()))?;
    let mut connection = Connection::open(options, &config)?;
    check(&mut connection)?;
    say(&format!("\n{}", table::heading()))?;
    for &workload in &options.workloads {
        let outcome = bench::measure(options, &config, Some(&mut connection), workload);
        say(&table::line(&outcome.map_err(|why| format!("{}: {why}", workload.test.name()))?))?;
    }
    say(&format!("\nAll {} checks passed.", CHECKS.len()))
}

fn check(connection: &mut Connection) -> Result<(), String> {
    let (mut session, far_host) = Session::start(&mut connection.station, connection.peer)
        .map_err(|why| format!("the far end did not start the checks: {why}"))?;
    let printable = far_host.replace(|letter: char| letter != '\n' && letter.is_control(), " ");
    say(&format!("\nThe far host: {printable}\n"))?;
    say(&row(["check", "result", "route", "packets", ""]))?;
    for (name, check) in CHECKS {
        let before = session.packets();
        let outcome = check(&mut session);
        let (route, packets) = (session.route(), (session.packets() - before).to_string());
        match outcome {
            Ok(remark) => say(&row([name, "ok", route, &packets, remark]))?,
            Err(why) => {
                say(&row([name, "FAILED", route, &packets, &why.to_string()]))?;
                return Err(format!("{name}: {why}"));
            }
        }
    }
    say(&format!("\n{}", session.incidents()))?;
    session.end().map_err(|why| format!("the checks did not end: {why}"))
}

fn row([name, result, route, packets, remark]: [&str; 5]) -> String {
    format!("{name:<29} {result:<6} {route:<5} {packets:>7}  {remark}").trim_end().into()
}
