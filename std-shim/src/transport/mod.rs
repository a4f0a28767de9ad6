//! The closed set of Linux devices, and the settings that choose one.

mod any;
mod boxed;
mod config;
mod driver;
mod open;
mod settings;

pub use any::AnyDevice;
pub use boxed::Erased;
pub use config::{Config, Transport};
pub use driver::Driver;
