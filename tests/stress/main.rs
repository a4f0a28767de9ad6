//! Real processes under stress. `cargo test` runs a short slice, and `make stress` passes `--full`.
//! With `--wide`, jobs have their full number of processes and the short slice's work.
//! Words on the command line choose the scenarios whose names hold them. `--growth` counts
//! instructions instead.
//!
//! Each scenario runs in a process of its own, which starts this program again for its peers.
//! Growth is resident memory that no file on disk backs.

mod child;
mod crowds;
mod deaths;
mod exhaustion;
mod floods;
mod growth;
mod habits;
mod scaling;
mod station;
mod system;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use cambric::Transport::{self, Shm, Tcp, Udp};
use child::Child;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scale {
    Short,
    Wide,
    Full,
}

impl Scale {
    fn of(words: &[&str]) -> Self {
        match words.iter().find(|word| matches!(**word, "--wide" | "--full")) {
            None => Self::Short,
            Some(&"--wide") => Self::Wide,
            Some(_) => Self::Full,
        }
    }
}

/// How one run of a scenario is set.
#[derive(Clone, Copy)]
struct Run {
    transport: Transport,
    scale: Scale,
}

impl Run {
    fn scale<T>(self, short: T, full: T) -> T {
        if self.scale == Scale::Full { full } else { short }
    }

    fn processes(self, few: usize, all: usize) -> usize {
        if self.scale == Scale::Short { few } else { all }
    }
}

/// A name, where it runs, and a script that returns its figures.
type Scenario = (&'static str, &'static [Transport], fn(Run) -> String);

macro_rules! scenarios {
    ($($module:ident::$name:ident on $transports:expr,)*) => {
        &[$((stringify!($name), $transports, $module::$name)),*]
    };
}

const ALL: &[Transport] = &[Shm, Udp, Tcp];

const SCENARIOS: &[Scenario] = scenarios! {
    habits::nothing_is_allocated_after_warm_up on ALL,
    habits::an_idle_wait_uses_no_cpu on ALL,
    habits::signals_neither_end_nor_spoil_a_wait on ALL,
    habits::a_forked_child_cannot_harm_or_close_its_parents_endpoint on ALL,
    habits::messages_arrive_where_cross_process_copy_is_forbidden on &[Shm],
    habits::huge_pages_for_all_would_leave_an_endpoint_under_3_mb on ALL,
    deaths::a_killed_peer_is_noticed_within_100_ms on &[Shm, Tcp],
    deaths::a_name_is_reopened_after_a_kill_and_nothing_is_left on &[Shm],
    deaths::kills_and_stops_at_random_moments_lose_nothing_else on ALL,
    crowds::all_exchange_with_all on ALL,
    crowds::a_large_job_fits_8_mib_and_1024_descriptors_each on &[Shm],
    crowds::clients_in_turn_leave_nothing_behind on ALL,
    floods::unexpected_messages_stay_within_their_limit on ALL,
    floods::strangers_neither_get_in_nor_take_memory on ALL,
    exhaustion::running_out_of_descriptors_is_an_error on ALL,
    exhaustion::running_out_of_memory_is_an_error on ALL,
    exhaustion::running_out_of_locked_memory_is_an_error on ALL,
    exhaustion::a_gigabyte_of_address_space_is_enough on ALL,
};

/// These compare CPU times, so they are left out of the short slice.
const TIMED: &[Scenario] = scenarios! {
    scaling::ten_times_the_peers_cost_ten_times on ALL,
    scaling::ten_times_the_depth_costs_ten_times on ALL,
    scaling::ten_times_the_size_costs_ten_times on ALL,
};

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--as", role, transport, ref arguments @ ..] => {
            play(role, transport.parse().unwrap(), arguments);
            ExitCode::SUCCESS
        }
        ["--growth", ref filters @ ..] => growth::compare_all(filters),
        ["--load", name, size] => growth::run(name, size.parse().unwrap()),
        ref words => run_chosen(words),
    }
}

fn play(role: &str, transport: Transport, arguments: &[&str]) {
    match (role, arguments) {
        ("echo", _) => station::echo(transport, arguments),
        ("rank", [count, rounds, longest]) => {
            let [count, rounds, longest] = [count, rounds, longest].map(|n| n.parse().unwrap());
            crowds::rank(transport, count, rounds, longest);
        }
        ("client", [server, ending]) => crowds::client(transport, server, *ending == "close"),
        ("flood", [target, count, name @ ..]) => {
            floods::flood(transport, target, count.parse().unwrap(), name.first().copied());
        }
        ("measure", [what, amount]) => scaling::measure(transport, what, amount.parse().unwrap()),
        (name, flags) => {
            let (.., script) = SCENARIOS.iter().chain(TIMED).find(|row| row.0 == name).unwrap();
            println!("{}", script(Run { transport, scale: Scale::of(flags) }));
        }
    }
}

fn run_chosen(words: &[&str]) -> ExitCode {
    let is_full = Scale::of(words) == Scale::Full;
    let filters: Vec<_> = words.iter().filter(|word| !word.starts_with('-')).collect();
    let patience = if is_full { 1800 } else { 300 };
    let mut outcome = ExitCode::SUCCESS;
    for (name, transports, _) in SCENARIOS.iter().chain(TIMED.iter().filter(|_| is_full)) {
        for &transport in *transports {
            let title = format!("{transport}::{name}");
            if !filters.is_empty() && !filters.iter().any(|filter| title.contains(**filter)) {
                continue;
            }
            let (start, mut scenario) = (Instant::now(), Child::start(name, transport, words));
            match scenario.wait(Duration::from_secs(patience)) {
                Some(status) if status.success() => {
                    println!("{title} ... ok in {:.1?}: {}", start.elapsed(), scenario.line());
                }
                status => {
                    println!(
                        "{title} ... {}",
                        status.map_or("HUNG".into(), |s| format!("FAILED, {s}"))
                    );
                    outcome = ExitCode::FAILURE;
                }
            }
        }
    }
    outcome
}
