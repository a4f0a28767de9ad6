//! Memory from the kernel.

pub(crate) mod file;
pub(crate) mod fork;
pub(crate) mod shared;
mod system;
pub(crate) mod watch;

pub use shared::Shared;
pub use system::System;
