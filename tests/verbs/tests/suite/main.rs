//! InfiniBand and RoCE, on a device that the kernel drives.
//!
//! Tests in a module named `guest` change the machine's devices and addresses, so they are for the
//! QEMU guest. Those in a `wire` run in two guests at once.
#![allow(unsafe_code)]

mod device;
mod partner;
mod wire;

use cambric::{Config, Transport};

mod conformance {
    cambric_tests::conformance_tests!(cambric_tests::linux(super::verbs()));
}

mod engine {
    cambric_tests_verbs::rdma_tests!(super::verbs());
}

fn verbs() -> Config {
    Config::new(Transport::Verbs)
}
