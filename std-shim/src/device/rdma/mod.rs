//! The verbs devices, composed.
