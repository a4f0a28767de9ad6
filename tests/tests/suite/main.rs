//! The suites that need only Rust, in one program so that the engine is linked once.

mod conformance;
