//! A strict software EFA, preloaded in place of rdma-core.
