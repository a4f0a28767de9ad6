//! The rows of the race. To add one, add a line here.

use crate::contender::*;
use crate::test::Test::*;
use crate::workload::Link::{Loopback, Shm, SoftEfa, Veth};
use crate::workload::{Link, Workload};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SHM_PEERS: &[Contender] = &[UCX, UCX_CMA, UCX_COPY, FI_SHM, FI_SHM_COPY];
/// The settings that win on shared memory, for rows that would take too long with all.
const BEST_SHM_PEERS: &[Contender] = &[UCX_CMA, UCX_COPY, FI_SHM];
const TCP_PEERS: &[Contender] = &[UCX_TCP, UCX_TCP_LARGE, FI_TCP];
const NETWORK_PEERS: &[Contender] = &[UCX_TCP, UCX_TCP_LARGE, FI_TCP, FI_RXD];
/// Rows with this prefix run only when they are asked for.
pub(crate) const SWEEP: &str = "sweep";

/// One comparison. Rows with the same workload share their runs.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) workload: Workload,
    pub(crate) subject: Contender,
    /// The subject is judged against whichever of these does best.
    pub(crate) rivals: &'static [Contender],
    /// The subject's figure over the rival's: at least this where more is better, else at most.
    pub(crate) target: f64,
    /// The target is for the subject's figure itself.
    pub(crate) is_absolute: bool,
}

impl Row {
    fn absolute(self) -> Self {
        Self { is_absolute: true, ..self }
    }
}

fn row(
    name: impl Into<String>,
    workload: Workload,
    subject: Contender,
    rivals: &'static [Contender],
    target: f64,
) -> Row {
    Row { name: name.into(), workload, subject, rivals, target, is_absolute: false }
}

fn shared_memory() -> Vec<Row> {
    let small = |test| Workload::new(Shm, test, 8);
    let bandwidth = |size| Workload::new(Shm, Bandwidth, size);
    let mapped = |test| small(test).with(&["--mapped"]);
    vec![
        row("shm-latency", small(Latency), SHM, SHM_PEERS, 0.87),
        row("shm-latency-bare", small(Latency), SHM, &[BARE_RING], 1.15),
        row("shm-idle-peers", small(Latency), SHM_CROWDED, &[SHM], 1.1),
        row("shm-rate", small(Rate), SHM, SHM_PEERS, 2.0),
        row("shm-rate-100", Workload::new(Shm, Rate, 100), SHM, SHM_PEERS, 1.3),
        row("shm-bandwidth-4k", bandwidth(4 * KIB), SHM, SHM_PEERS, 1.0),
        row("shm-bandwidth-64k", bandwidth(64 * KIB), SHM, SHM_PEERS, 1.0),
        row("shm-bandwidth-1m", bandwidth(MIB), SHM, SHM_PEERS, 1.0),
        row("shm-both-ways-1m", bandwidth(MIB).with(&["--both-ways"]), SHM, SHM_PEERS, 1.0),
        row("shm-send-buffer-64k", bandwidth(64 * KIB).with(&["--mapped"]), SHM, SHM_PEERS, 2.0),
        row("shm-send-buffer-1m", bandwidth(MIB).with(&["--mapped"]), SHM, SHM_PEERS, 2.0),
        row("shm-instructions", small(Overhead), SHM, &[UCX_COPY, FI_SHM], 350.0).absolute(),
        row("shm-heap-put", small(Put), SHM, SHM_PEERS, 0.8),
        row("shm-heap-get", small(Get), SHM, SHM_PEERS, 0.8),
        row("shm-heap-fetch-add", small(Atomic), SHM, SHM_PEERS, 0.8),
        row("shm-mapped-put", mapped(Put), SHM, &[UCX, UCX_COPY], 1.0),
        row("shm-mapped-get", mapped(Get), SHM, &[UCX, UCX_COPY], 1.0),
        row("shm-mapped-fetch-add", mapped(Atomic), SHM, &[UCX, UCX_COPY], 1.0),
        row("shm-match-exact", small(Match), SHM, &[UCX_COPY, FI_SHM], 1.0),
        row("shm-match-masked", small(Match).with(&["--masked"]), SHM, &[UCX_COPY, FI_SHM], 0.02),
        row("provider-latency", small(Latency), PROVIDER, &[FI_SHM, FI_SHM_COPY], 0.59),
        row("provider-rate", small(Rate), PROVIDER, &[FI_SHM, FI_SHM_COPY], 3.0),
        row(
            "provider-rate-64",
            Workload::new(Shm, Rate, 64),
            PROVIDER,
            &[FI_SHM, FI_SHM_COPY],
            3.0,
        ),
        row(
            "provider-rate-256",
            Workload::new(Shm, Rate, 256),
            PROVIDER,
            &[FI_SHM, FI_SHM_COPY],
            3.0,
        ),
        row(
            "provider-both-ways-1m",
            bandwidth(MIB).with(&["--both-ways"]),
            PROVIDER,
            &[FI_SHM, FI_SHM_COPY],
            1.0,
        ),
        row("provider-bandwidth-1m", bandwidth(MIB), PROVIDER, &[FI_SHM, FI_SHM_COPY], 1.3),
        row("provider-instructions", small(Overhead), PROVIDER, &[FI_SHM], 470.0).absolute(),
    ]
}

fn network(link: Link, place: &str) -> Vec<Row> {
    let (latency, rate) = (Workload::new(link, Latency, 8), Workload::new(link, Rate, 8));
    let bandwidth = Workload::new(link, Bandwidth, MIB);
    vec![
        row(format!("udp-{place}-latency"), latency, UDP, NETWORK_PEERS, 0.67),
        row(format!("udp-{place}-latency-bare"), latency, UDP, &[BARE_UDP], 1.2),
        row(format!("udp-{place}-rate"), rate, UDP, NETWORK_PEERS, 20.0),
        row(format!("udp-{place}-bandwidth-1m"), bandwidth, UDP, TCP_PEERS, 1.5),
        row(format!("udp-{place}-bandwidth-1m-rxd"), bandwidth, UDP, &[FI_RXD], 10.0),
        row(format!("tcp-{place}-latency"), latency, TCP, TCP_PEERS, 1.0),
        row(format!("tcp-{place}-rate"), rate, TCP, TCP_PEERS, 10.0),
        row(format!("tcp-{place}-bandwidth-1m"), bandwidth, TCP, TCP_PEERS, 1.5),
    ]
}

/// The C API, with the same harness as its rivals.
fn c_api() -> Vec<Row> {
    let on_shm = |test, size| Workload::new(Shm, test, size);
    vec![
        row("c-latency", on_shm(Latency, 100), C_API, BEST_SHM_PEERS, 1.0),
        row("c-rate", on_shm(Rate, 100), C_API, SHM_PEERS, 1.0),
        row("c-bandwidth", on_shm(Bandwidth, 300_000), C_API, BEST_SHM_PEERS, 1.0),
        row("c-heap-put", on_shm(Put, 8), C_API, SHM_PEERS, 1.0),
        row("c-instructions", on_shm(Overhead, 8), C_API, &[UCX_COPY, FI_SHM], 1.0),
    ]
}

/// What programs do between the tight loops, at sizes that nothing is tuned to.
fn habits() -> Vec<Row> {
    let mut rows = Vec::new();
    let network: &[_] = &[UCX_TCP, FI_TCP];
    for (place, link, subject, rivals) in [
        ("shm", Shm, SHM, BEST_SHM_PEERS),
        ("auto", Shm, AUTO, BEST_SHM_PEERS),
        ("c", Shm, C_API, BEST_SHM_PEERS),
        ("provider", Shm, PROVIDER, &[FI_SHM, FI_SHM_COPY]),
        ("udp-veth", Veth, UDP, network),
        ("tcp-veth", Veth, TCP, network),
    ] {
        let mut add = |name, workload| {
            rows.push(row(format!("{place}-{name}"), workload, subject, rivals, 1.0));
        };
        add("quiet", Workload::new(link, Quiet, 100));
        add("burst", Workload::new(link, Burst, 200));
        add("unexpected", Workload::new(link, Unexpected, 200));
        add("fan-in", Workload::new(link, FanIn, 200));
        add("one-cpu-latency", Workload::new(link, Latency, 100).on_one_cpu());
        if link == Shm {
            add("one-cpu-bandwidth", Workload::new(link, Bandwidth, 300_000).on_one_cpu());
            add("unexpected-3000", Workload::new(link, Unexpected, 3000));
        }
    }
    rows
}

/// Shuffled pages of host memory, against the transfer engines.
fn pages() -> Vec<Row> {
    let mut rows = Vec::new();
    let places: [(_, _, _, &[_], _); 3] = [
        ("shm", Shm, NODE_SHM, &[NIXL, NIXL_RINGS], 2.0),
        ("mapped", Shm, NODE_MAPPED, &[NIXL, NIXL_RINGS], 2.0),
        ("tcp", Loopback, NODE_TCP, &[MOONCAKE], 3.0),
    ];
    for (place, link, subject, rivals, target) in places {
        for (way, flags) in [("read", &["--read"]), ("write", &["--write"])] {
            for kib in [4, 64] {
                let workload = Workload::new(link, Bandwidth, kib * KIB).with(flags);
                let name = format!("pages-{place}-{way}-{kib}k");
                rows.push(row(name, workload, subject, rivals, target));
            }
        }
    }
    rows
}

/// Odd sizes up to 60 MB, in steps of four. A row's name is its series and its size.
fn sweep() -> impl Iterator<Item = Row> {
    let series: [(_, _, &[_]); 6] = [
        ("hot-latency", Latency, &[]),
        ("hot-one-way", Bandwidth, &[]),
        ("hot-both-ways", Bandwidth, &["--both-ways"]),
        ("cold-latency", Latency, &["--cold"]),
        ("cold-one-way", Bandwidth, &["--cold"]),
        ("cold-both-ways", Bandwidth, &["--cold", "--both-ways"]),
    ];
    series.into_iter().flat_map(|(name, test, flags)| {
        let sizes = (1..=13).map(|step| (9 * 4_usize.pow(step) / 10) | 1);
        sizes.map(move |size| {
            let workload = Workload::new(Shm, test, size).with(flags);
            row(format!("{SWEEP}-{name}-{size:08}"), workload, SHM, BEST_SHM_PEERS, 1.0)
        })
    })
}

/// The rows whose names start with one of `prefixes`, or with none all but the sweep.
pub(crate) fn select(prefixes: &[&str]) -> Result<Vec<Row>, String> {
    let mut rows = shared_memory();
    rows.push(row("efa-instructions", Workload::new(SoftEfa, Overhead, 64), EFA, &[FI_EFA], 0.15));
    rows.extend(network(Loopback, "lo").into_iter().chain(network(Veth, "veth")));
    rows.extend([c_api(), habits(), pages()].into_iter().flatten().chain(sweep()));
    let names = |prefix: &str| rows.iter().any(|row| row.name.starts_with(prefix));
    if let Some(unknown) = prefixes.iter().find(|prefix| !names(prefix)) {
        let usual = rows.iter().map(|row| &*row.name).filter(|name| !name.starts_with(SWEEP));
        let usual = usual.collect::<Vec<_>>().join(", ");
        return Err(format!("no row starts with `{unknown}`; the rows are {usual}, and {SWEEP}"));
    }
    rows.retain(|row| match prefixes {
        [] => !row.name.starts_with(SWEEP),
        _ => prefixes.iter().any(|prefix| row.name.starts_with(prefix)),
    });
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_pick_rows_and_a_wrong_one_is_named() {
        let picked = select(&["shm-latency", "tcp-lo-r"]).unwrap();
        let names: Vec<_> = picked.iter().map(|row| &*row.name).collect();
        assert_eq!(names, ["shm-latency", "shm-latency-bare", "tcp-lo-rate"]);
        assert!(select(&[]).unwrap().iter().all(|row| !row.name.starts_with(SWEEP)));
        assert!(select(&["shm", "smh"]).unwrap_err().contains("`smh`"));
    }
}
