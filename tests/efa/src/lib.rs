//! Suites that run on the software EFA.
