//! What the fuzz targets share.

mod auditor;
mod script;

use std::sync::LazyLock;

pub use auditor::Auditor;
use cambric_hal_sim::Heap;
pub use script::Script;

/// One memory source for all runs, since each is leaked.
pub static HEAP: LazyLock<&Heap> = LazyLock::new(Heap::leak);
