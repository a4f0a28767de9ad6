//! Admission: the one handshake of every transport that has connections. It does no I/O.
//!
//! ```text
//! dialler                       listener
//!    HELLO ------------------------>      signed, so a stranger gets only a refusal
//!    <-------------------- CHALLENGE      a cookie; the dialler now trusts the listener
//!    HELLO with the cookie -------->      no replay has it; first packets may go with it
//!    <---------------------- WELCOME
//! ```
//!
//! Each [`Record`] is signed under the job's key and, if the dialler has the full address, its
//! secret. A transport on which nothing can be replayed may skip the challenge.

mod dialler;
mod listener;
mod record;
#[cfg(test)]
mod tests;
mod ways;

pub use dialler::{Dialler, Progress};
pub use listener::{Answer, Caller, Listener};
pub use record::{Parameters, Record, VERSION};
pub use ways::Ways;
