//! EFA, on the software card that `with-soft-efa` preloads. `conformance` and `engine` also run on
//! a real one.
#![allow(unsafe_code)]

mod charges;
mod device;
mod dmabuf;
mod exit;
mod host_id;
mod interoperation;
mod node;
mod rails;
mod stock_peers;
mod warm;
mod zero_copy;

use cambric::{Config, Transport};

macro_rules! through {
    ($name:ident, $rings:literal) => {
        mod $name {
            mod conformance {
                cambric_tests::conformance_tests!(cambric_tests::linux(crate::efa($rings)));
            }

            mod engine {
                cambric_tests_verbs::rdma_tests!(crate::efa($rings));
            }
        }
    };
}

through!(rings, true);
through!(calls, false);

/// Short queues fill, and wrap, within a test.
fn efa(rings: bool) -> Config {
    let mut config = Config::new(Transport::Efa);
    (config.efa.rings, config.efa.send_depth, config.efa.receive_depth) = (rings, 64, 64);
    config
}
