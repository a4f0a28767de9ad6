//! Writes a run of datagrams into frames: one for each, or one that the card cuts up.

use cambric_hal::{Card, Checksum, Frames, Full, Run, View};

use super::checksum::Sum;
use super::emit::Template;
use super::interface::{Interface, Layout};
use super::wire::UdpHeader;
use crate::features::FAST_PATHS;

/// The most datagrams that cards cut a frame into, and the longest frame that IP can describe.
const MAX_SEGMENTS: usize = 64;
const MAX_SEGMENTED: usize = u16::MAX as usize;

/// A driver, and the work that its card takes on.
pub(super) struct Port<F> {
    pub(super) frames: F,
    pub(super) checksum: Checksum,
    /// Whether its frames are [plain](Layout::PLAIN), and all from one port.
    pub(super) is_plain: bool,
    max_segmented: usize,
    /// How many payloads the driver has been given to gather.
    pub(super) gathered: u64,
    /// How many further ports it sends from, and how far above its own the last one was.
    spread: u8,
    turn: u8,
}

impl<F: Frames> Port<F> {
    pub(super) fn new(frames: F, card: &Card, own: &Interface) -> Self {
        let is_offloaded = card.finishes_checksums && own.layout() == Layout::PLAIN;
        let checksum = if is_offloaded { Checksum::Partial } else { Checksum::Complete };
        let may_segment = FAST_PATHS && is_offloaded;
        let max_segmented = card.max_segmented.min(MAX_SEGMENTED) * usize::from(may_segment);
        let (is_plain, spread) = (own.layout() == Layout::PLAIN && own.spread == 0, own.spread);
        Self { frames, checksum, is_plain, max_segmented, gathered: 0, spread, turn: 0 }
    }

    /// Sends a frame for each datagram. With `IS_PLAIN`, none is spread or gathered.
    ///
    /// # Safety
    /// As for [`Datagram::send_run`](cambric_hal::Datagram::send_run).
    #[cfg_attr(feature = "fast-paths", inline(always))]
    #[allow(unsafe_code)]
    pub(super) unsafe fn send_each<const N: usize, const IS_PLAIN: bool>(
        &mut self,
        (template, layout): (&Template, Layout),
        run: &mut impl Run<N>,
    ) -> Result<(), Full> {
        let (front_len, checksum) = (layout.datagram_start() + N, self.checksum);
        loop {
            let (header, payload, mut spread) = (run.header(), run.payload(), 0);
            if !IS_PLAIN && run.may_spread() {
                self.turn = if self.turn < self.spread { self.turn + 1 } else { 0 };
                spread = self.turn;
            }
            let front = Front { template, layout, header, len: N + payload.len(), spread };
            if !IS_PLAIN && run.may_hold() {
                let fill = |frame: &mut [u8]| match (front.write(frame), checksum) {
                    ((udp, _), Checksum::Complete) => udp.finish(sum_of(header, payload)),
                    (_, Checksum::Partial) => {}
                };
                // SAFETY: the caller makes the same promise, and `held` asks the driver.
                unsafe { self.frames.gather(front_len, checksum, fill, payload) }?;
                self.gathered += 1;
            } else {
                self.frames.send(front_len + payload.len(), checksum, |frame| {
                    match (front.write(frame), checksum) {
                        ((udp, room), Checksum::Complete) => {
                            udp.finish(Sum::ZERO.add(header).add_copy(payload, room))
                        }
                        ((_, room), Checksum::Partial) => _ = payload.copy_to(room),
                    }
                })?;
            }
            if !run.advance() {
                return Ok(());
            }
        }
    }

    /// How many datagrams from the front of `run` the card can cut from one frame, if several.
    #[inline]
    pub(super) fn segments<const N: usize>(&self, run: &impl Run<N>) -> Option<usize> {
        let piece = Some(run.payload().len()).filter(|&len| 0 < len && len < run.left())?;
        let room = self.max_segmented.checked_sub(Layout::PLAIN.datagram_start())?;
        Some(run.left().div_ceil(piece).min(room / (N + piece)).min(MAX_SEGMENTS))
            .filter(|&count| count > 1)
    }

    /// Sends `count` datagrams as one frame.
    #[inline]
    pub(super) fn send_segmented<const N: usize>(
        &mut self,
        template: &Template,
        run: &mut impl Run<N>,
        count: usize,
    ) -> Result<(), Full> {
        let piece = run.payload().len();
        let len = count * N + run.left().min(count * piece);
        let mut outcome = Err(Full);
        self.frames.send_segmented(Layout::PLAIN.datagram_start() + len, N + piece, |frame| {
            for datagram in template.datagram(Layout::PLAIN, frame, len).1.chunks_mut(N + piece) {
                let (header, room) = datagram.split_first_chunk_mut().expect(ROOM);
                *header = *run.header();
                run.payload().copy_to(room);
                run.advance();
            }
            outcome = Ok(());
        })?;
        // A driver may drop a frame without having it filled.
        outcome
    }
}

const ROOM: &str = "the frame is as long as was asked for";

/// All that comes before the payload of a datagram of `len` bytes.
struct Front<'a, const N: usize> {
    template: &'a Template,
    layout: Layout,
    header: &'a [u8; N],
    len: usize,
    /// How far above the interface's own its source port is.
    spread: u8,
}

impl<const N: usize> Front<'_, N> {
    /// Returns the UDP header, and the room for the payload.
    #[inline]
    fn write<'a>(&self, frame: &'a mut [u8]) -> (&'a mut UdpHeader, &'a mut [u8]) {
        let (udp, rest) = self.template.datagram(self.layout, frame, self.len);
        if self.spread != 0 {
            udp.from += u16::from(self.spread);
        }
        let (header, room) = rest.split_first_chunk_mut().expect(ROOM);
        *header = *self.header;
        (udp, room)
    }
}

/// The sum of a datagram whose payload is not copied.
fn sum_of(header: &[u8], mut payload: View<'_>) -> Sum {
    let (mut sum, mut copy) = (Sum::ZERO.add(header), [0; 256]);
    while let len @ 1.. = payload.len().min(copy.len()) {
        sum = sum.add_copy(payload, &mut copy[..len]);
        payload = payload.skip(len);
    }
    sum
}
