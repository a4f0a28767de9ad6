//! Operations and what becomes of them: completions, counters and events.

mod completion;
mod counter;
mod event;
mod op;
mod options;
mod stats;

pub(crate) use completion::QueueState;
pub use completion::{Completion, OperationKind};
pub(crate) use counter::CounterState;
pub use counter::{Count, Counted};
pub(crate) use event::EventQueues;
pub use event::{ConnectionRequest, ErrorEvent, Event, PrivateData, Stall};
pub(crate) use op::{ByDeadline, Exchange, Lane, Op, OpFlags, Ops, Pin, Place, Quota, Step};
pub use options::{Level, Options};
pub use stats::{ErrorCounts, Stats, Usage};
