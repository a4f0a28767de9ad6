//! Statistics for other threads.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use cambric_core::{Endpoint, Instant, Stats};

use crate::AnyDevice;

const PERIOD: Duration = Duration::from_millis(10);

/// Reads an endpoint's statistics from any thread. They are refreshed every 10 ms while the domain
/// is polled, and whenever it goes to sleep.
#[derive(Clone, Debug)]
pub struct StatsReader(Arc<Mutex<Stats>>);

impl StatsReader {
    /// The latest figures.
    pub fn read(&self) -> Stats {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Publisher {
    readers: Vec<(Endpoint, StatsReader)>,
    pub(crate) due: Instant,
}

impl Default for Publisher {
    fn default() -> Self {
        Self { readers: Vec::new(), due: Instant::NEVER }
    }
}

impl Publisher {
    pub(crate) fn add(&mut self, endpoint: Endpoint, stats: Stats) -> StatsReader {
        let reader = StatsReader(Arc::new(Mutex::new(stats)));
        self.readers.push((endpoint, reader.clone()));
        self.due = Instant::ZERO;
        reader
    }

    #[cold]
    pub(crate) fn publish(&mut self, core: &cambric_core::Domain<AnyDevice>, now: Instant) {
        self.readers.retain(|(endpoint, StatsReader(shared))| {
            let Ok(stats) = core.stats(*endpoint) else { return false };
            // The poller never waits: a reader that is mid-copy gets the next round.
            if let Ok(mut published) = shared.try_lock() {
                *published = stats;
            }
            Arc::strong_count(shared) > 1
        });
        self.due = if self.readers.is_empty() { Instant::NEVER } else { now + PERIOD };
    }
}
