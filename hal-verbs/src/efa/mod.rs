//! Amazon's Elastic Fabric Adapter.
//!
//! [`ring`] works a queue pair's rings with loads, stores and fences alone, and needs no `std`.
//! With `std`, `Efa` sets one up through rdma-core and makes it a
//! [`Device`](cambric_hal::Device). It uses the rings where rdma-core hands them out, and verbs
//! calls otherwise.

pub mod ring;
mod status;

pub use status::Status;

macro_rules! with_std {
    ($($item:item)*) => { $(#[cfg(feature = "std")] $item)* };
}

with_std! {
    mod calls;
    mod card;
    mod config;
    mod device;
    mod inbox;
    mod landing;
    mod outbox;
    mod peers;
    mod queues;
    mod setup;

    pub use config::EfaConfig;
    pub use device::Efa;
}
