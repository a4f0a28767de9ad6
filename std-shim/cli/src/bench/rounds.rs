//! What each end does in one round of a test.

use std::time::{Duration, Instant};

use cambric::{Error, Match};

use super::buffers::Sources;
use super::crowd::Crowd;
use super::link::Link;
use super::test::Test;
use super::workload::Workload;

pub(crate) const PLAN_TAG: u64 = 1;
pub(super) const REPLY_TAG: u64 = 2;
pub(super) const DATA_TAG: u64 = 256;
/// The tags of data are multiples of that.
pub(super) const ANY_DATA: Match = Match::tag(0).ignoring(!(DATA_TAG - 1));

/// One end of a stream of messages.
pub(super) struct Messenger<'a, 'b> {
    pub(super) link: &'a mut Link<'b>,
    sources: &'a mut Sources,
    window: u64,
    /// How far apart the tags of a window are.
    tag_step: u64,
    ignored: u64,
}

impl<'a, 'b> Messenger<'a, 'b> {
    pub(super) fn new(
        link: &'a mut Link<'b>,
        sources: &'a mut Sources,
        workload: &Workload,
    ) -> Self {
        let tag_step = if workload.test == Test::Match { DATA_TAG } else { 0 };
        let ignored = if workload.is_masked { DATA_TAG - 1 } else { 0 };
        Self { link, sources, window: workload.window() as u64, tag_step, ignored }
    }

    #[inline(never)]
    pub(super) fn post_window(&mut self) -> Result<(), Error> {
        for index in 0..self.window {
            self.link
                .receive(Match::tag(DATA_TAG + index * self.tag_step).ignoring(self.ignored))?;
        }
        Ok(())
    }

    /// Sends in the reverse of the order in which the receives were posted.
    #[inline(never)]
    fn send_window(&mut self) -> Result<(), Error> {
        for index in (0..self.window).rev() {
            self.link.send(DATA_TAG + index * self.tag_step, self.sources.next())?;
        }
        Ok(())
    }

    /// The near end's round of `latency`, and either end's round of a test that goes both ways.
    #[inline]
    pub(super) fn exchange(&mut self) -> Result<(), Error> {
        self.post_window()?;
        self.send_window()?;
        self.link.finish()
    }

    /// The far end's round of `latency`. The next receive is posted while the answer travels.
    #[inline]
    pub(super) fn echo(&mut self, is_last: bool) -> Result<(), Error> {
        self.link.finish()?;
        self.send_window()?;
        if is_last { self.link.finish() } else { self.post_window() }
    }

    /// The near end's round of a one-way test.
    pub(super) fn stream(&mut self) -> Result<(), Error> {
        self.link.receive_note(REPLY_TAG)?;
        self.send_window()?;
        self.link.finish()
    }

    /// The far end's round of a one-way test. As in OSU's, the reply goes before the next receives
    /// are posted, unless all of them are to be there for matching.
    pub(super) fn sink(&mut self, is_last: bool) -> Result<(), Error> {
        let posts_first = self.tag_step != 0;
        self.link.finish()?;
        if !is_last && posts_first {
            self.post_window()?;
        }
        self.link.inject(REPLY_TAG, &[0; 8])?;
        if is_last || posts_first { Ok(()) } else { self.post_window() }
    }

    /// The near end's round of `unexpected`, in which a note follows the window.
    pub(super) fn stream_ahead(&mut self) -> Result<(), Error> {
        self.link.receive_note(REPLY_TAG)?;
        self.send_window()?;
        self.link.inject(REPLY_TAG, &[0; 8])?;
        self.link.finish()
    }

    /// The far end's round of `unexpected`, which posts its receives only after that note.
    pub(super) fn sink_late(&mut self) -> Result<(), Error> {
        self.link.await_note(REPLY_TAG)?;
        self.post_window()?;
        self.sink(true)
    }

    /// The near end's round of `fan-in`.
    pub(super) fn stream_from(&mut self, crowd: &mut Crowd) -> Result<(), Error> {
        self.link.receive_note(REPLY_TAG)?;
        crowd.send(self.window as usize, DATA_TAG, self.sources.bytes())?;
        self.link.finish_beside(|| crowd.poll())
    }

    /// The near end's round of `quiet` and `burst`.
    pub(super) fn ask(&mut self) -> Result<(), Error> {
        self.post_window()?;
        self.link.inject(REPLY_TAG, &[0; 8])?;
        self.link.finish()
    }

    /// The far end's, in which it computes for a time as soon as it has posted its answers.
    pub(super) fn answer(&mut self, work: Duration) -> Result<(), Error> {
        self.link.await_note(REPLY_TAG)?;
        self.send_window()?;
        compute(work);
        Ok(())
    }
}

/// Keeps the CPU busy, away from the library.
pub(super) fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// Checks the lengths of all that `rounds` received, and every byte of the last round.
pub(super) fn verify(
    link: &Link,
    sources: &Sources,
    workload: &Workload,
    rounds: u32,
) -> Result<(), Error> {
    let window = workload.window();
    if link.received_bytes != u64::from(rounds).wrapping_mul((window * workload.size) as u64) {
        return Err(Error::Invalid("a message had the wrong length"));
    }
    link.spare.iter().rev().take(window).try_for_each(|buffer| sources.verify(buffer))
}
