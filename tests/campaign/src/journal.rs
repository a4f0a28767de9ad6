//! Runs one seed, and keeps what it reached, why it failed and how it got there.

use std::backtrace::Backtrace;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use cambric_core::{Instant, describe_packet};
use cambric_hal_sim::{Fate, Network, Record};

use crate::plan::Plan;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) reached: BTreeSet<&'static str>,
    pub(crate) failure: Option<String>,
    pub(crate) trace: String,
    /// Present while a trace is wanted.
    lines: Option<Vec<(Instant, String)>>,
    network: Option<Network>,
}

/// Puts the engine's changes of state in the trace.
struct EngineLog;

impl log::Log for EngineLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        is_tracing()
    }

    fn log(&self, record: &log::Record<'_>) {
        if let Some(now) = with(|journal| journal.network.as_ref().map(Network::now)).flatten() {
            add_line(now, record.args().to_string());
        }
    }

    fn flush(&self) {}
}

thread_local! {
    static JOURNAL: RefCell<Option<Journal>> = const { RefCell::new(None) };
}

fn with<T>(change: impl FnOnce(&mut Journal) -> T) -> Option<T> {
    JOURNAL.with_borrow_mut(|journal| journal.as_mut().map(change))
}

/// Notes that the run has taken a rare branch.
pub(crate) fn reach(name: &'static str) {
    with(|journal| journal.reached.insert(name));
}

pub(crate) fn is_tracing() -> bool {
    with(|journal| journal.lines.is_some()) == Some(true)
}

pub(crate) fn add_line(at: Instant, line: String) {
    with(|journal| journal.lines.as_mut().map(|lines| lines.push((at, line))));
}

/// Adds a line to the trace, if one is being kept.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $crate::journal::is_tracing() {
            $crate::journal::add_line($world.network.now(), format!($($text)*));
        }
    };
}
pub(crate) use note;

/// The model, the simulator and the engine all fail by panicking. This keeps the message.
fn catch_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let text = info.to_string().replace('\n', " ").replace("panicked at ", "");
        if is_tracing() {
            add_line(Instant::NEVER, format!("the failure:\n{}", Backtrace::capture()));
        }
        with(|journal| _ = journal.failure.get_or_insert(text)).unwrap_or_else(|| usual(info));
    }));
}

pub(crate) fn record(seed: u64, traces: bool) -> Journal {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        catch_panics();
        _ = log::set_logger(&EngineLog);
        log::set_max_level(log::LevelFilter::Trace);
    });
    let (network, mut rng) = (Network::new(seed), fastrand::Rng::with_seed(!seed));
    JOURNAL.set(Some(Journal {
        lines: traces.then(Vec::new),
        network: traces.then(|| network.clone()),
        ..Journal::default()
    }));
    network.keep_trace(if traces { 1 << 16 } else { 0 });
    let plan = Plan::new(&mut rng);
    add_line(Instant::ZERO, if traces { format!("{plan:?}") } else { String::new() });
    let _ = panic::catch_unwind(AssertUnwindSafe(|| match plan.has_connections {
        true => crate::connections::run(&network, &plan, rng),
        false => World::new(network.clone(), plan, rng).run(),
    }));
    let mut journal = JOURNAL.take().unwrap_or_default();
    if let Some(lines) = journal.lines.take() {
        journal.trace = trace(lines, &network);
    }
    journal
}

fn trace(lines: Vec<(Instant, String)>, network: &Network) -> String {
    let line = |at: Instant, text: fmt::Arguments<'_>| {
        format!("{:>14.3} us  {text}\n", at.as_nanos() as f64 / 1e3)
    };
    let calls = lines
        .into_iter()
        .map(|(at, line)| (at.min(network.now()), line))
        .map(|(at, text)| (at, line(at, format_args!("{text}"))));
    let packets = network.trace().into_iter().map(|record| {
        let Record { at, from, to, fate, len, .. } = record;
        // The engine's packets are of version 4 or compact, and the link's have a high first byte.
        let is_engines = matches!(record.head(), [..0xc0, 4, ..] | [0x20..0x24, 0, 0, 0, ..]);
        if matches!(fate, Fate::Read | Fate::Written) || !is_engines {
            return (at, format!("{record}\n"));
        }
        let mut packet = record.head().to_vec();
        packet.resize(len, 0);
        (at, line(at, format_args!("{from} > {to}  {fate:?}: {}", describe_packet(&packet))))
    });
    let mut lines: Vec<_> = calls.chain(packets).collect();
    lines.sort_by_key(|&(at, _)| at);
    lines.into_iter().map(|(_, line)| line).collect()
}
