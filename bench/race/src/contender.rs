//! Who races, with which settings.

/// The program that a contender runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Program {
    /// `cambric bench` on this transport, with further flags.
    Cambric(&'static str, &'static [&'static str]),
    /// The C harness with this back end, and settings for its environment.
    Harness(&'static str, &'static [&'static str]),
    /// A node's paged transfers on this transport.
    Node(&'static str),
    /// The Python harness's paged transfers through this rival, and settings for its environment.
    Python(&'static str, &'static [&'static str]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Contender {
    pub(crate) name: &'static str,
    pub(crate) program: Program,
}

impl Contender {
    pub(crate) fn starts_slowly(self) -> bool {
        matches!(self.program, Program::Python(..))
    }
}

const fn cambric(name: &'static str, transport: &'static str) -> Contender {
    Contender { name, program: Program::Cambric(transport, &[]) }
}

const fn ucx(name: &'static str, settings: &'static [&'static str]) -> Contender {
    Contender { name, program: Program::Harness("ucx", settings) }
}

const fn libfabric(name: &'static str, settings: &'static [&'static str]) -> Contender {
    Contender { name, program: Program::Harness("libfabric", settings) }
}

pub(crate) const SHM: Contender = cambric("Cambric shm", "shm");
pub(crate) const AUTO: Contender = cambric("Cambric auto", "auto");
pub(crate) const UDP: Contender = cambric("Cambric udp", "udp");
pub(crate) const TCP: Contender = cambric("Cambric tcp", "tcp");
pub(crate) const SHM_CROWDED: Contender = Contender {
    name: "Cambric shm, 256 idle peers",
    program: Program::Cambric("shm", &["--idle-peers", "256"]),
};
pub(crate) const PROVIDER: Contender =
    libfabric("Cambric provider", &["RACE_PROVIDER=cambric", "FI_CAMBRIC_TRANSPORT=shm"]);

pub(crate) const C_API: Contender = Contender {
    name: "Cambric in C",
    program: Program::Harness("cambric", &["RACE_SETTING=transport=shm"]),
};
pub(crate) const NODE_SHM: Contender =
    Contender { name: "Cambric shm", program: Program::Node("shm") };
pub(crate) const NODE_MAPPED: Contender =
    Contender { name: "Cambric mapped", program: Program::Node("mapped") };
pub(crate) const NODE_TCP: Contender =
    Contender { name: "Cambric tcp", program: Program::Node("tcp") };

pub(crate) const NIXL: Contender =
    Contender { name: "NIXL", program: Program::Python("nixl", &[]) };
/// NIXL asks UCX to report a peer's failure, so by default that passes over its rings.
pub(crate) const NIXL_RINGS: Contender = Contender {
    name: "NIXL posix,sysv",
    program: Program::Python("nixl", &["UCX_TLS=posix,sysv,self", "UCX_MM_ERROR_HANDLING=y"]),
};
pub(crate) const MOONCAKE: Contender =
    Contender { name: "Mooncake", program: Program::Python("mooncake", &[]) };

pub(crate) const UCX: Contender = ucx("UCX default", &[]);
pub(crate) const UCX_CMA: Contender = ucx("UCX posix,sysv,cma", &["UCX_TLS=posix,sysv,cma"]);
pub(crate) const UCX_COPY: Contender = ucx("UCX posix,sysv", &["UCX_TLS=posix,sysv"]);
pub(crate) const UCX_TCP: Contender = ucx("UCX tcp", &["UCX_TLS=tcp"]);
pub(crate) const UCX_TCP_LARGE: Contender = ucx(
    "UCX tcp, 256K segments",
    &["UCX_TLS=tcp", "UCX_TCP_TX_SEG_SIZE=256K", "UCX_TCP_RX_SEG_SIZE=256K"],
);

pub(crate) const FI_SHM: Contender = libfabric("libfabric shm", &["RACE_PROVIDER=shm"]);
pub(crate) const FI_SHM_COPY: Contender =
    libfabric("libfabric shm, no cma", &["RACE_PROVIDER=shm", "FI_SHM_DISABLE_CMA=1"]);
pub(crate) const FI_TCP: Contender = libfabric("libfabric tcp", &["RACE_PROVIDER=tcp"]);
pub(crate) const FI_RXD: Contender = libfabric("libfabric rxd", &["RACE_PROVIDER=udp;ofi_rxd"]);

pub(crate) const BARE_RING: Contender =
    Contender { name: "bare ring", program: Program::Harness("ring", &[]) };
pub(crate) const BARE_UDP: Contender =
    Contender { name: "bare UDP", program: Program::Harness("udp", &[]) };

pub(crate) const EFA: Contender =
    Contender { name: "Cambric efa", program: Program::Harness("cambric-efa-overhead", &[]) };
pub(crate) const FI_EFA: Contender =
    Contender { name: "libfabric efa", program: Program::Harness("efa", &["RACE_PROVIDER=efa"]) };
