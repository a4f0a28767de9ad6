//! The reliable link on the simulator, without the engine.

mod cards;
mod cork;
mod delivery;
mod figures;
mod first_contact;
mod liveness;
mod offload;
mod rig;
mod strangers;
mod tcp;
