//! What every device must do under the engine. Each case is a short script on a fresh [`Rig`].

mod addresses;
mod atomics;
mod bulk;
mod completion;
mod connections;
mod counters;
mod events;
mod lifecycle;
mod matching;
mod messages;
mod multi_receive;
mod opaque;
mod remote;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use crate::{Fabric, Rig};

/// Lengths on both sides of every boundary between inline, eager, medium and long transfers.
const SIZES: [usize; 18] = [
    0, 1, 8, 32, 33, 400, 513, 1500, 4096, 8100, 8192, 8929, 20_000, 65_536, 65_537, 262_145,
    480_960, 1_048_579,
];
/// One length for each protocol: inline, eager, medium and long.
const CLASSES: [usize; 4] = [8, 300, 20_000, 300_000];

/// One thing that the suite shows.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Its group and name, as `group::what_it_shows`.
    pub name: &'static str,
    script: fn(&Rig),
}

impl Case {
    /// Runs the case, and panics if it fails.
    pub fn run(&self, fabric: impl Fabric + 'static) {
        (self.script)(&Rig::new(fabric));
    }

    /// The case with this name.
    pub fn named(name: &str) -> Self {
        *CASES.iter().find(|case| case.name == name).expect("a case has this name")
    }
}

/// Runs the cases, each on a fresh fabric, and prints a line for each. If the command line has
/// words that are not flags, only cases whose `device::group::name` holds one of them are run.
pub fn run_all<F: Fabric + 'static>(device: &str, mut fabric: impl FnMut() -> F) -> ExitCode {
    let filters: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let mut outcome = ExitCode::SUCCESS;
    for case in CASES {
        let name = format!("{device}::{}", case.name);
        if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            let passed = catch_unwind(AssertUnwindSafe(|| case.run(fabric()))).is_ok();
            println!("{name} ... {}", if passed { "ok" } else { "FAILED" });
            outcome = if passed { outcome } else { ExitCode::FAILURE };
        }
    }
    outcome
}

/// Makes a `#[test]` of each case, on the [`Fabric`] that the expression yields. Give it a module
/// of its own.
#[macro_export]
macro_rules! conformance_tests {
    ($fabric:expr) => {
        fn run_case(name: &str) {
            $crate::conformance::Case::named(name).run($fabric);
        }
        $crate::with_cases!($crate::declare_tests);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! declare_tests {
    ($($group:ident { $($case:ident)* })*) => {$(
        mod $group {$(
            #[test]
            fn $case() {
                super::run_case(concat!(stringify!($group), "::", stringify!($case)));
            }
        )*}
    )*};
}

macro_rules! declare_cases {
    ($($group:ident { $($case:ident)* })*) => {
        /// Every case.
        pub const CASES: &[Case] = &[$($(Case {
            name: concat!(stringify!($group), "::", stringify!($case)),
            script: $group::$case,
        },)*)*];
    };
}

mod list;

crate::with_cases!(declare_cases);
