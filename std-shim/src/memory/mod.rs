//! Memory from the kernel.

pub(crate) mod watch;
