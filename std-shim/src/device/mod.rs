//! The Linux devices, for programs that compose their own.

pub mod rdma;
pub mod shm;
pub mod tcp;
pub mod udp;
pub(crate) mod unshared;
