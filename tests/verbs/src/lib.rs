//! Suites that run on a verbs device.
