//! Memory from the kernel.

pub(crate) mod watch;

mod system;

pub use system::System;
