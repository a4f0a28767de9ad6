//! How many bytes may be on their way to a peer.
//!
//! The window grows by addition and shrinks by multiplication, which is what makes senders share
//! a link fairly. How far it shrinks depends on the queue that the round trip reveals: a loss
//! behind a long queue halves it, and a loss on an empty path costs only the bytes lost.

use super::round_trip::RoundTrip;
use super::sequence::Seq;

const FIRST_WINDOW_DATAGRAMS: u32 = 10;

#[derive(Default)]
pub(super) struct Congestion {
    pub(super) window: u32,
    max_window: u32,
    /// Set by the first loss, which ends the doubling.
    episode: Option<Episode>,
}

/// The losses of one round trip.
#[derive(Clone, Copy)]
struct Episode {
    /// Bytes with an earlier stamp were sent before the window shrank.
    until: Seq,
    floor: u32,
}

impl Congestion {
    pub(super) fn new(datagram: u32, max_window: u32) -> Self {
        let window = (FIRST_WINDOW_DATAGRAMS * datagram).min(max_window);
        Self { window, max_window, episode: None }
    }

    /// The peer has seen everything before `echoed`: `seen` more bytes of `in_flight`.
    #[inline]
    pub(super) fn grow(
        &mut self,
        echoed: Seq,
        seen: u32,
        in_flight: u32,
        datagram: u32,
        round_trip: &RoundTrip,
    ) {
        let step = match &mut self.episode {
            Some(episode) if echoed <= episode.until => return,
            Some(episode) => {
                // Keeps the mark from falling so far behind that it wraps.
                episode.until = episode.until.later(echoed + self.max_window.wrapping_neg());
                let empty_path = round_trip.latest <= unqueued(round_trip);
                if empty_path { datagram.max(self.window / 16) } else { datagram }
            }
            None => self.window,
        };
        // A window that is not being used proves nothing about the path.
        if in_flight >= self.window / 4 {
            let growth = share(step, seen.min(self.window), self.window);
            self.window = (self.window + growth).min(self.max_window);
        }
    }

    /// `len` bytes that were sent at `stamp` are lost, and `next` is the stamp of the next byte.
    pub(super) fn shrink(
        &mut self,
        stamp: Seq,
        next: Seq,
        len: u32,
        datagram: u32,
        round_trip: &RoundTrip,
    ) {
        let episode = self.episode.filter(|episode| stamp < episode.until).unwrap_or_else(|| {
            let floor = (self.window / 2).max(datagram).min(self.max_window);
            let (unqueued, latest) = (unqueued(round_trip), round_trip.latest);
            if latest > unqueued {
                self.window = share(self.window, unqueued, latest);
            }
            Episode { until: next, floor }
        });
        self.window = self.window.saturating_sub(len).max(episode.floor);
        self.episode = Some(episode);
    }
}

/// `value * part / whole`, where `part` is at most `whole`, to about 15 bits. It spares a 32-bit
/// processor the routine for long division.
fn share(value: u32, part: u32, whole: u32) -> u32 {
    let shift = 16_u32.saturating_sub(whole.leading_zeros());
    let fraction = (part >> shift << 16) / (whole >> shift);
    ((u64::from(value) * u64::from(fraction)) >> 16) as u32
}

/// The longest round trip that shows no queue.
fn unqueued(round_trip: &RoundTrip) -> u32 {
    round_trip.shortest + round_trip.shortest / 4
}
