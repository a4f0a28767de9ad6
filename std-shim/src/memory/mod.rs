//! Memory from the kernel.

mod alias;
#[cfg(test)]
mod alone;
pub(crate) mod file;
pub(crate) mod fork;
pub(crate) mod send_buffer;
pub(crate) mod shared;
mod system;
pub(crate) mod watch;
mod zeroed;

pub(crate) use alias::alias;
pub use send_buffer::SendBuffer;
pub use shared::Shared;
pub use system::System;
pub use watch::check_watcher;
pub(crate) use zeroed::Zeroed;
