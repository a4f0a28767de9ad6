//! Operations as their user sees them: a record from the post until the completion is taken.
//!
//! Nothing here knows of a peer. What an operation has to do with one is in its transfer.

mod completion;
mod counter;
mod options;
mod parts;
mod record;
mod table;

pub use completion::{Completion, OperationKind};
pub(crate) use counter::Counters;
pub use counter::{Count, Counted};
pub(crate) use options::OpFlags;
pub use options::{Level, Options};
pub(crate) use record::{Contributors, Detail, Op, Parts, Payload, Place, Quota};
pub(crate) use table::{NO_QUEUE, Operations, Reporting};
