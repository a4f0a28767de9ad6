//! Tests between two hosts with 1,500-byte frames. Each host is a network namespace made here.

mod addresses;
mod conformance;
mod hosts;
mod routers;
mod sandboxes;
mod xdp;
