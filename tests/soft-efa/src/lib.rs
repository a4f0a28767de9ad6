//! A software EFA: a library that is preloaded in place of libibverbs and libefa.
//!
//! It has the two halves of the real thing. `verbs` is the user-space driver: it exports the C
//! calls and turns work requests into ring entries. `nic` is the card: a thread that watches the
//! doorbells and carries entries out, over Unix sockets to the cards of other processes. A program
//! that drives the rings itself bypasses the first half only.
//!
//! It is strict. It reorders, reads a payload as late as it can, and answers a bad key, Q_Key or
//! address handle with the hardware's status. What hardware leaves undefined, such as a malformed
//! entry or an overrun ring, aborts the process with the reason.
//!
//! It deliberately shares no code with `cambric-hal-verbs`. Start programs with `with-soft-efa`;
//! `settings.rs` lists the variables that choose the model, and `meter.rs` those that make it slow
//! or make it fail.

mod entries;
mod meter;
mod nic;
mod ring;
mod settings;
mod verbs;

/// Ends the process, for something that would corrupt or hang a real device.
fn violation(what: impl std::fmt::Display) -> ! {
    eprintln!("soft-efa: {what}");
    std::process::abort()
}

/// The 128-bit name of a card.
type Gid = [u8; 16];
