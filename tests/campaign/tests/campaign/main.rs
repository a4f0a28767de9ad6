//! The faults that the campaign has found.

mod findings;
