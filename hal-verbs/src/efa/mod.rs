//! The Elastic Fabric Adapter.
