//! The cambric command.
