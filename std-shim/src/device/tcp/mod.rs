//! TCP, for networks that block UDP.
