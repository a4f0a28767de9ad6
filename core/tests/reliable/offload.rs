//! A simulated device that hands datagrams over as a kernel can: merged, or before they are read.

use cambric_hal::{Datagram, DatagramLimits, DatagramSink, Full, Instant, Path, View, Wait};
use cambric_hal_sim::Lossy;

pub(crate) struct Offloading {
    device: Lossy,
    is_prompt: bool,
    polls: u64,
    /// How many datagrams its sink has read by itself.
    pub(crate) read_in_place: usize,
    pub(crate) is_held_back: bool,
    /// The next poll says that nothing listens here.
    pub(crate) late_report: Option<Path>,
}

impl Offloading {
    pub(crate) fn new(device: Lossy, is_prompt: bool) -> Self {
        Self {
            device,
            is_prompt,
            polls: 0,
            read_in_place: 0,
            is_held_back: false,
            late_report: None,
        }
    }
}

/// Joins datagrams of one sender and one length, and a shorter last.
struct Merger<'a, S> {
    sink: &'a mut S,
    offers_unread: bool,
    read_in_place: &'a mut usize,
    /// Their sender and length.
    shape: Option<(Path, usize)>,
    bytes: Vec<u8>,
}

impl<S: DatagramSink> Merger<'_, S> {
    fn hand_over(&mut self) {
        if let Some((from, len)) = self.shape.take() {
            self.sink.datagrams(&from, &self.bytes, len);
            self.bytes.clear();
        }
    }

    fn is_read_in_place(&mut self, from: &Path, datagram: &[u8]) -> bool {
        let (mut front, before) = (datagram.to_vec(), *self.read_in_place);
        front.iter_mut().skip(64).for_each(|byte| *byte = 0);
        self.sink.unread(from, &front, |skipped, mut room| {
            assert_eq!(room.copy_from(datagram[skipped..].into()), datagram.len() - skipped);
            *self.read_in_place += 1;
            true
        });
        *self.read_in_place > before
    }
}

impl<S: DatagramSink> DatagramSink for Merger<'_, S> {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        let joins = self.shape.is_some_and(|(sender, len)| {
            sender == *from && datagram.len() <= len && self.bytes.len().is_multiple_of(len)
        });
        if self.offers_unread || !joins {
            self.hand_over();
        }
        if !(self.offers_unread && self.is_read_in_place(from, datagram)) {
            self.shape.get_or_insert((*from, datagram.len()));
            self.bytes.extend(datagram);
        }
    }

    fn marked(&mut self, datagram: &[u8]) {
        self.sink.marked(datagram);
    }

    fn unreachable(&mut self, to: &Path) {
        self.hand_over();
        self.sink.unreachable(to);
    }

    fn too_big(&mut self, to: &Path, max_datagram: usize) {
        self.hand_over();
        self.sink.too_big(to, max_datagram);
    }
}

impl Datagram for Offloading {
    fn path(&self) -> Path {
        self.device.path()
    }

    fn limits(&self) -> DatagramLimits {
        let mut limits = self.device.limits();
        limits.is_prompt = self.is_prompt;
        limits
    }

    fn reaches(&self, path: &Path) -> bool {
        self.device.reaches(path)
    }

    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        self.device.send(to, parts)
    }

    fn held_back(&mut self, _: &Path, _: usize) {
        self.is_held_back = true;
    }

    fn flush(&mut self) {
        self.device.flush();
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        self.polls += 1;
        self.late_report.take().inspect(|to| sink.unreachable(to));
        let (offers_unread, read_in_place) =
            (self.polls.count_ones() % 2 == 1, &mut self.read_in_place);
        let mut merger = Merger { sink, offers_unread, read_in_place, shape: None, bytes: vec![] };
        self.device.poll(now, budget, &mut merger);
        merger.hand_over();
    }

    fn prepare_wait(&mut self) -> Wait {
        self.device.prepare_wait()
    }
}
