//! Shared memory between processes of one user on one host.
