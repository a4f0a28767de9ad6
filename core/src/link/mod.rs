//! Devices that wrap devices.
