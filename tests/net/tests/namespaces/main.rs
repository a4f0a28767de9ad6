//! Tests between two hosts with 1,500-byte frames. Each host is a network namespace made here.

mod addresses;
mod conformance;
mod hosts;
mod long_path;
mod routers;
mod sandboxes;
mod xdp;
