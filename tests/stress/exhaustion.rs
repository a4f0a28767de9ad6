//! A process at the kernel's limits.

use cambric::{Config, Error, Limits, Transport};

use crate::Run;
use crate::child::Child;
use crate::station::{LONGEST, Station};
use crate::system::{self, Footprint, MIB};

/// Opens an endpoint and makes a round trip, under ever wider limits, until that works. Each
/// failure must be an error that mentions one of `causes`, and must leak nothing.
fn widen(
    run: Run,
    resource: libc::__rlimit_resource_t,
    limits: impl Iterator<Item = u64>,
    causes: &[&str],
    prepare: fn(bool),
) -> String {
    let ((_server, address), config) =
        (Child::echo(run.transport, &[]), Config::loopback(run.transport));
    let attempt = || -> Result<(), Error> {
        let mut station = Station::open(&config, &Limits::DEFAULT)?;
        let server = station.insert(&address);
        station.round_trip(server, 20_000)
    };
    // What is made once for a process, such as a thread's arena, is not a leak.
    attempt().unwrap();
    let (before, mut errors) = (Footprint::own(), Vec::new());
    let used = if resource == libc::RLIMIT_AS { before.address_space } else { 0 };
    for room in limits {
        prepare(true);
        let ample = system::set_limit(resource, used + room);
        let outcome = attempt();
        system::set_limit(resource, ample);
        prepare(false);
        let after = Footprint::own();
        assert!(after.is_within(&before, 2 * MIB), "{outcome:?} left {after:?} of {before:?}");
        assert!(
            after.address_space <= before.address_space + 256 * MIB,
            "{outcome:?} left {after:?}"
        );
        let Err(error) = outcome else { break };
        let message = error.to_string();
        assert!(
            causes.iter().any(|cause| message.contains(cause)),
            "with {room} to spare: {message}"
        );
        errors.push(message);
    }
    attempt().unwrap();
    format!("{} refusals, the last: {}", errors.len(), errors.last().expect("the limit was met"))
}

pub(crate) fn running_out_of_descriptors_is_an_error(run: Run) -> String {
    widen(run, libc::RLIMIT_NOFILE, 3..64, &["ulimit -n"], drop)
}

pub(crate) fn running_out_of_memory_is_an_error(run: Run) -> String {
    // Rust's own allocator aborts when it fails, so it is always left a little.
    let steps = (0..).map(|step| 2 * MIB + step * run.scale(96, 4) * MIB);
    widen(run, libc::RLIMIT_AS, steps.take(4096), &["memory", "thread"], drop)
}

pub(crate) fn running_out_of_locked_memory_is_an_error(run: Run) -> String {
    let steps = [MIB, 2 * MIB, 4 * MIB, 8 * MIB].into_iter();
    widen(run, libc::RLIMIT_MEMLOCK, steps, &["memory"], system::lock_new_memory)
}

/// As under `ulimit -v 1000000`, which the server inherits.
pub(crate) fn a_gigabyte_of_address_space_is_enough(run: Run) -> String {
    system::set_limit(libc::RLIMIT_AS, 1_000_000 << 10);
    let (_server, address) = Child::echo(run.transport, &[]);
    let (mut station, _second) = (Station::new(run.transport), Station::new(Transport::Auto));
    let server = station.insert(&address);
    (0..100).for_each(|round| station.ask(server, [8, LONGEST][round % 2]).unwrap());
    station.settle_all().unwrap();
    format!("two domains in {} MiB", Footprint::own().address_space / MIB)
}
