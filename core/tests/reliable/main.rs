//! The reliable link on the simulator, without the engine.

mod delivery;
mod figures;
mod liveness;
mod offload;
mod rig;
mod strangers;
