//! InfiniBand and RoCE, on a device that the kernel drives.
//!
//! Tests in a module named `guest` change the machine's devices and addresses, so they are for the
//! QEMU guest. Those in `wire` run in two guests at once.
#![allow(unsafe_code)]

mod device;
mod fallback;
mod partner;
mod warm;
mod wire;

mod conformance {
    use cambric::device::rdma::Rdma;
    use cambric_tests::{Erased, conformance_tests};

    conformance_tests!(|_| Erased::new(Rdma::new(&crate::device::node::config()).unwrap()));
}

mod engine {
    cambric_tests_verbs::rdma_tests!(cambric::Config::new(cambric::Transport::Verbs));
}
