//! The rows of the race. To add one, add a line here.

use crate::contender::*;
use crate::workload::Link::{Loopback, Shm, SoftEfa, Veth};
use crate::workload::Test::*;
use crate::workload::{Link, Workload};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SHM_PEERS: &[Contender] = &[UCX, UCX_CMA, UCX_COPY, FI_SHM, FI_SHM_COPY];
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
        row("shm-instructions", small(Instructions), SHM, &[UCX_COPY, FI_SHM], 350.0).absolute(),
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
        row("provider-bandwidth-1m", bandwidth(MIB), PROVIDER, &[FI_SHM, FI_SHM_COPY], 1.3),
        row("provider-instructions", small(Instructions), PROVIDER, &[FI_SHM], 470.0).absolute(),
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
            row(
                format!("{SWEEP}-{name}-{size:08}"),
                workload,
                SHM,
                &[UCX_CMA, UCX_COPY, FI_SHM],
                1.0,
            )
        })
    })
}

/// The rows whose names start with one of `prefixes`, or with none all but the sweep.
pub(crate) fn select(prefixes: &[&str]) -> Result<Vec<Row>, String> {
    let mut rows = shared_memory();
    rows.push(row(
        "efa-instructions",
        Workload::new(SoftEfa, Instructions, 64),
        EFA,
        &[FI_EFA],
        0.15,
    ));
    rows.extend(network(Loopback, "lo").into_iter().chain(network(Veth, "veth")).chain(sweep()));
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
