//! `cambric mpi`: prints the start of a command line that sends all of a job's traffic through the
//! libfabric provider.

use std::env;
use std::process::{Command, Stdio};

use crate::say;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mpi {
    OpenMpi5,
    OpenMpi4,
    Mpich,
    Intel,
}

impl Mpi {
    /// From what its launcher prints for `--version`.
    fn recognise(version: &str) -> Option<Self> {
        let open_mpi = ["(Open MPI) ", "(OpenRTE) "].iter().find_map(|it| version.split_once(it));
        match open_mpi.map(|(_, number)| number.split('.').next()?.parse().ok()) {
            Some(Some(..=4u32)) => Some(Self::OpenMpi4),
            Some(major) => major.map(|_| Self::OpenMpi5),
            None if version.contains("Intel(R) MPI") => Some(Self::Intel),
            None => version.contains("HYDRA").then_some(Self::Mpich),
        }
    }

    fn variables(self) -> &'static str {
        match self {
            Self::OpenMpi5 | Self::OpenMpi4 => "",
            Self::Mpich => "MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1",
            Self::Intel => {
                "I_MPI_FABRICS=ofi I_MPI_OFI_PROVIDER=cambric I_MPI_OFI_LIBRARY_INTERNAL=0"
            }
        }
    }

    /// Without `sm` among its one-sided components, Open MPI has no shared windows. Its own use of
    /// atomics for accumulates takes every integer for unsigned, which gets minima and maxima wrong.
    fn flags(self) -> &'static str {
        match self {
            Self::OpenMpi5 => {
                "--mca pml cm --mca mtl ofi --mca btl self,ofi --mca osc sm,rdma \
                --mca osc_rdma_acc_use_amo 0 \
                --mca coll ^sm,han,ucc --mca opal_common_ofi_provider_include cambric"
            }
            Self::OpenMpi4 => {
                "--mca pml cm --mca mtl ofi --mca btl self --mca osc sm,pt2pt \
                --mca mtl_ofi_provider_include cambric"
            }
            Self::Mpich | Self::Intel => "",
        }
    }

    /// Open MPI passes a variable to other hosts only if it is named. No value is printed, since
    /// one may be the job's key.
    fn line(self, launcher: &str, set: impl Iterator<Item = String>) -> String {
        let is_ours = |name: &String| name.starts_with("FI_") || name.starts_with("CAMBRIC_");
        let mut names: Vec<_> = set.filter(is_ours).chain(["FI_PROVIDER".into()]).collect();
        names.retain(|name| name.chars().all(is_plain));
        names.sort();
        names.dedup();
        let passed = match self {
            Self::OpenMpi5 | Self::OpenMpi4 => format!("-x {}", names.join(" -x ")),
            Self::Mpich | Self::Intel => String::new(),
        };
        let launcher = quoted(launcher);
        let mut words =
            vec!["env FI_PROVIDER=cambric", self.variables(), &launcher, &passed, self.flags()];
        words.retain(|word| !word.is_empty());
        words.join(" ")
    }
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "/._+-".contains(letter)
}

fn quoted(word: &str) -> String {
    if word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub(crate) fn run(launcher: Option<&str>) -> Result<(), String> {
    let ask = |launcher| {
        let output = Command::new(launcher).arg("--version").stdin(Stdio::null()).output();
        output.map(|it| {
            (launcher, String::from_utf8_lossy(&[it.stdout, it.stderr].concat()).into_owned())
        })
    };
    let (launcher, version) = match launcher {
        Some(launcher) => ask(launcher).map_err(|why| format!("cannot run {launcher}: {why}"))?,
        None => ask("mpirun").or_else(|_| ask("mpiexec")).map_err(|_| {
            "neither mpirun nor mpiexec is on PATH: name the launcher, as in `cambric mpi FILE`"
        })?,
    };
    let unknown = || format!("{launcher} is not the launcher of Open MPI, MPICH or Intel MPI");
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    say(&Mpi::recognise(&version).ok_or_else(unknown)?.line(launcher, names))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_is_known_by_its_version() {
        for (version, mpi) in [
            ("mpirun (Open MPI) 5.0.10\n", Some(Mpi::OpenMpi5)),
            ("mpiexec (OpenRTE) 4.1.4\n", Some(Mpi::OpenMpi4)),
            ("HYDRA build details:\n", Some(Mpi::Mpich)),
            ("Intel(R) MPI Library for Linux* OS, Version 2021.17\n", Some(Mpi::Intel)),
            ("slurm 23.11\n", None),
        ] {
            assert_eq!(Mpi::recognise(version), mpi);
        }
    }

    #[test]
    fn open_mpi_is_told_to_pass_our_variables_on() {
        let set = ["HOME", "FI_PROVIDER", "CAMBRIC_KEY"].map(String::from).into_iter();
        let line = Mpi::OpenMpi5.line("/my mpi/mpirun", set);
        let start = "env FI_PROVIDER=cambric '/my mpi/mpirun' -x CAMBRIC_KEY -x FI_PROVIDER --mca ";
        assert!(line.starts_with(start), "{line}");
    }
}
