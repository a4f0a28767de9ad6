//! Faults that users of other messaging libraries have met, each ruled out on the simulator.
//! Truncation is in the conformance suite, and what needs real processes is in `tests/stress`.

mod buffers;
mod flow;
mod peers;
