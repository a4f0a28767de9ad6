//! The Linux devices, for programs that compose their own.

mod attended;
pub(crate) mod exit;
pub mod ip;
mod key;
mod lingering;
pub mod rdma;
pub mod shm;
pub(crate) mod signals;
pub mod tcp;
pub mod udp;
pub mod xdp;

pub use attended::{Attended, Tend};
pub use cambric_hal_verbs::efa::{CardInfo, Efa, EfaConfig, cards};
pub use key::JobKey;
pub(crate) use lingering::Lingering;
