//! Long messages that their receiver copies from where they lie: from its mapping of a
//! [`SendBuffer`](crate::memory::SendBuffer), or else through the kernel.
//!
//! A sender may take its bytes back at any time. So it posts each offer's key in its mailbox, and
//! a copy counts only if the key is still there afterwards. The receiver posts the key in its own
//! mailbox before it copies, so a sender that withdraws can tell whether it was in time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use cambric_hal::{Effort, View, ViewMut};

use super::Shm;
use super::channel::Channel;
use super::layout::OFFERS;
use super::message::Message;
use super::process::read_from_process;
use super::socket::Socket;
use super::trial::Trial;
use crate::memory::file::MemoryFile;
use crate::memory::send_buffer::{Lendable, Lent};

/// Set in the key of bytes that the receiver has been given to map.
const MAPPED: u32 = 1 << 31;
/// Set if their sender wishes them to be read through the kernel. The rest is a serial number.
const BY_KERNEL: u32 = 1 << 30;

/// One channel's offers, both ways.
#[derive(Debug, Default)]
pub(super) struct Offers {
    serial: u32,
    /// Our buffers that the peer has been given, by address.
    given: BTreeMap<usize, Weak<Lendable>>,
    /// The peer's buffers, by their address there.
    mapped: BTreeMap<u64, Lent>,
    /// The kernel will not let us read the peer's memory.
    is_denied: bool,
    /// The lengths of our offers that are not mapped, by key.
    lengths: VecDeque<(u32, usize)>,
    exchange: Exchange,
}

/// Whether two ends that both send do better to read through the kernel. Its one copy is slower
/// than either of our two, and wins only when no core is spare for the second.
///
/// Either end's wish for it binds both, since one that reads so alone has more to do than before.
#[derive(Debug)]
struct Exchange {
    by_kernel: Trial,
    lap_messages: usize,
    /// How many of ours were on offer when this lap began, and so go the last one's way.
    inherited: usize,
    /// In this lap, one of the peer's messages has crossed one of ours.
    is_mutual: bool,
}

/// A trial can cost a third of its laps, so an exchange must have lasted this many to earn one.
const LAPS_TO_TRIAL: u32 = 8;

impl Default for Exchange {
    fn default() -> Self {
        let by_kernel = Trial::after(LAPS_TO_TRIAL);
        Self { by_kernel, lap_messages: 0, inherited: 0, is_mutual: false }
    }
}

impl Exchange {
    /// One of our messages is over, and `on_offer` are left.
    fn count(&mut self, len: usize, on_offer: usize) {
        self.lap_messages += 1;
        let is_long = self.by_kernel.count(len) >= 64 << 20 || self.lap_messages >= 32;
        if is_long && self.lap_messages > self.inherited {
            (self.lap_messages, self.inherited) = (0, on_offer);
            match std::mem::take(&mut self.is_mutual) {
                true => self.by_kernel.end_lap(),
                false => self.by_kernel = Trial::after(LAPS_TO_TRIAL),
            }
        }
    }
}

impl Offers {
    /// Makes sure that the peer has been given the buffer that `bytes` lie in, if there is one.
    fn give(&mut self, bytes: View<'_>, socket: &Socket) -> Option<()> {
        let buffer = Lendable::holding(bytes)?;
        let address = buffer.address();
        if self.given.get(&address).is_none_or(|it| it.as_ptr() != Arc::as_ptr(&buffer)) {
            let message = Message::Buffer {
                address: address as u64,
                len: buffer.memory.bytes().len() as u64,
            };
            socket.send_with(message, Some(&buffer.file)).ok()?;
            self.given.retain(|_, it| it.strong_count() > 0);
            self.given.insert(address, Arc::downgrade(&buffer));
        }
        Some(())
    }

    pub(super) fn map(&mut self, address: u64, len: u64, file: Option<MemoryFile>) {
        self.unmap_gone();
        self.mapped.extend(file.and_then(|file| Some((address, Lent::map(&file, len)?))));
    }

    /// Frees the memory of buffers that the peer has dropped.
    pub(super) fn unmap_gone(&mut self) {
        self.mapped.retain(|_, lent| !lent.is_gone());
    }

    fn find(&self, address: u64, len: usize) -> Option<View<'_>> {
        let (start, lent) = self.mapped.range(..=address).next_back()?;
        let bytes = lent.bytes().skip((address - start).try_into().ok()?).take(len);
        (bytes.len() == len && !lent.is_gone()).then_some(bytes)
    }
}

fn place_of(key: u32) -> usize {
    key as usize % OFFERS
}

impl Channel {
    fn is_on_offer(&self, key: u32) -> bool {
        fence(SeqCst);
        let control = self.inbox.post.control();
        control.offered[place_of(key)].load(Relaxed) == key && control.closed.0.load(Relaxed) == 0
    }
}

impl Shm {
    pub(super) fn make_offer(&mut self, slot: u32, bytes: View<'_>, effort: Effort) -> Option<u32> {
        let channel = self.channels.get_mut(slot)?;
        let is_mapped =
            channel.offers.give(bytes, &self.connections[channel.connection].socket).is_some();
        if !is_mapped && effort == Effort::Cheap {
            return None;
        }
        let offers = &mut channel.offers;
        offers.serial = offers.serial % (BY_KERNEL - 1) + 1;
        let way = if offers.exchange.by_kernel.takes_other { BY_KERNEL } else { 0 };
        let key = offers.serial | if is_mapped { MAPPED } else { way };
        let place = &channel.outbox.post.control().offered[place_of(key)];
        (place.load(Relaxed) == 0).then(|| place.store(key, Relaxed))?;
        if !is_mapped {
            offers.lengths.push_back((key, bytes.len()));
        }
        Some(key)
    }

    /// Says whether the peer had not begun to fetch.
    pub(super) fn withdraw_offer(&mut self, slot: u32, key: u32) -> bool {
        let Some(channel) = self.channels.get_mut(slot) else { return true };
        let Offers { lengths, exchange, .. } = &mut *channel.offers;
        let found = lengths.iter().position(|it| it.0 == key).and_then(|at| lengths.remove(at));
        found.inspect(|&(_, len)| exchange.count(len, lengths.len()));
        _ = channel.outbox.post.control().offered[place_of(key)]
            .compare_exchange(key, 0, Relaxed, Relaxed);
        fence(SeqCst);
        channel.inbox.post.control().fetching[place_of(key)].load(Relaxed) != key
    }

    pub(super) fn fetch_offered(
        &mut self,
        slot: u32,
        key: u32,
        address: u64,
        mut room: ViewMut<'_>,
        effort: Effort,
    ) -> Option<()> {
        let channel = self.channels.get_mut(slot)?;
        let (is_mapped, Offers { exchange, lengths, .. }) =
            (key & MAPPED != 0, &mut *channel.offers);
        exchange.is_mutual |= !is_mapped && !lengths.is_empty();
        let by_kernel =
            effort == Effort::Any || exchange.by_kernel.takes_other || key & BY_KERNEL != 0;
        if is_mapped && channel.offers.find(address, room.len()).is_none() {
            // The buffer was sent before the offer was.
            let connection = channel.connection;
            self.listen_to(connection);
        }
        let channel = self.channels.get(slot)?;
        let mapped = is_mapped.then(|| channel.offers.find(address, room.len())).flatten();
        if mapped.is_none() && (!by_kernel || channel.offers.is_denied) {
            return None;
        }
        channel.outbox.post.control().fetching[place_of(key)].store(key, Relaxed);
        channel.is_on_offer(key).then_some(())?;
        match mapped {
            Some(bytes) => _ = room.copy_from(bytes),
            None => self.read_through_kernel(slot, key, address, room)?,
        }
        self.channels.get(slot)?.is_on_offer(key).then_some(())
    }

    /// The key is read too, where the peer has it, in case its pid has become another program's.
    fn read_through_kernel(
        &mut self,
        slot: u32,
        key: u32,
        address: u64,
        room: ViewMut<'_>,
    ) -> Option<()> {
        let channel = self.channels.get_mut(slot)?;
        let pid = self.connections[channel.connection].socket.peer()?.pid;
        let keys = channel.inbox.post.control().offered_at.load(Relaxed);
        let (mut found, key_at) = ([0; 4], keys.wrapping_add(4 * place_of(key) as u64));
        let read = read_from_process(pid, [(address, room), (key_at, found.as_mut_slice().into())]);
        // A peer in another PID namespace has no pid here.
        channel.offers.is_denied =
            read.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT));
        (read.is_ok() && found == key.to_ne_bytes()).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::Exchange;
    use std::time::Duration;

    use crate::memory::SendBuffer;
    use crate::{
        Buffer, Completion, Config, Domain, Error, Level, Match, Operation, Options, Peer,
    };
    use crate::{ReadyEndpoint, Transport};

    const LEN: usize = 700_001;

    struct End(Domain, ReadyEndpoint);

    impl End {
        fn send(&mut self, to: Peer, buffer: Buffer, options: Options) -> Operation {
            self.0.send(self.1.endpoint, to, 1, buffer, options).unwrap()
        }

        fn receive(&mut self, buffer: impl Into<Buffer>) {
            self.0.receive(self.1.endpoint, Match::tag(1), buffer, Options::new()).unwrap();
        }

        /// Polls only this end.
        fn next(&mut self) -> Completion {
            self.0.wait_completion(self.1.completions, Duration::from_secs(60)).unwrap()
        }

        fn try_next(&mut self) -> Option<Completion> {
            self.0.poll();
            self.0.next_completion(self.1.completions).unwrap()
        }

        fn packets_sent(&self) -> u64 {
            self.0.stats(self.1.endpoint).unwrap().packets_sent
        }
    }

    fn pair() -> (End, Peer, End) {
        let [mut a, mut b] = [(); 2].map(|()| {
            let mut domain = Domain::new().unwrap();
            let own = domain.open(&Config::loopback(Transport::Auto)).unwrap();
            End(domain, own)
        });
        let peer = a.0.insert(a.1.addresses, &b.0.address(b.1.endpoint).unwrap()).unwrap();
        b.receive(vec![0; 1]);
        a.0.inject(a.1.endpoint, peer, 1, &[1], Options::new()).unwrap();
        while b.try_next().is_none() {
            a.0.poll();
        }
        (a, peer, b)
    }

    fn close(ends: [End; 2]) {
        for End(mut domain, own) in ends {
            domain.close_endpoint(own.endpoint).unwrap();
        }
    }

    fn pattern(seed: u8) -> Vec<u8> {
        (0..LEN).map(|at| (at % 251) as u8 ^ seed).collect()
    }

    fn mapped(seed: u8) -> Buffer {
        let mut bytes = SendBuffer::new(LEN).unwrap();
        bytes.copy_from_slice(&pattern(seed));
        bytes.into()
    }

    const SOURCES: [fn(u8) -> Buffer; 2] = [mapped, |seed| pattern(seed).into()];

    #[test]
    fn a_receive_finishes_while_its_sender_computes_and_is_then_past_cancelling() {
        let (mut a, peer, mut b) = pair();
        for (source, seed) in SOURCES.into_iter().cycle().zip(0..6) {
            let level = [Level::Inject, Level::Arrival, Level::Delivery][usize::from(seed / 2)];
            let send = a.send(peer, source(seed), Options::new().level(level));
            b.receive(Vec::from([1, 300_000, LEN].map(|len| Buffer::from(vec![0; len]))));
            let got = b.next();
            assert_eq!((got.result, got.len), (Ok(()), LEN));
            assert!(got.buffer.into_vec().starts_with(&pattern(seed)));
            assert!(!a.0.cancel(send));
            assert_eq!(a.next().result, Ok(()));
        }
        close([a, b]);
    }

    #[test]
    fn a_message_that_was_cut_to_nothing_is_past_cancelling_too() {
        let (mut a, peer, mut b) = pair();
        for source in SOURCES {
            let send = a.send(peer, source(1), Options::new());
            b.receive(Buffer::empty());
            assert!(matches!(b.next().result, Err(Error::Truncated { .. })));
            assert!(!a.0.cancel(send));
            assert_eq!(a.next().result, Ok(()));
        }
        close([a, b]);
    }

    #[test]
    fn a_mapped_message_is_one_packet_even_if_it_is_short_or_cut_off() {
        let (mut a, peer, mut b) = pair();
        for (len, room) in [(LEN, LEN), (40_000, LEN), (LEN, 5), (LEN, 0)] {
            let before = a.packets_sent();
            a.send(peer, mapped(3).with_len(len), Options::new());
            b.receive(vec![0; room]);
            let got = b.next();
            assert_eq!(
                (got.result.is_ok(), got.bytes()),
                (len <= room, &pattern(3)[..len.min(room)])
            );
            assert_eq!((a.next().result, a.packets_sent()), (Ok(()), before + 1));
        }
        close([a, b]);
    }

    #[test]
    fn bytes_that_were_taken_back_are_never_received() {
        for source in SOURCES {
            let (mut a, peer, mut b) = pair();
            let send = a.send(peer, source(1), Options::new());
            let (endpoint, wanted) = (b.1.endpoint, Match::tag(1));
            let claim = b.0.wait_for(Duration::from_secs(60), |it| it.claim(endpoint, wanted));
            // The ring is full, so the news that the send is over cannot reach its receiver.
            while a.0.inject_now(a.1.endpoint, peer, 2, &[], Options::new()).is_ok() {}
            assert!(a.0.cancel(send));
            let mut done = a.next();
            done.buffer.as_mut_slice().unwrap().fill(9);
            b.0.receive_claimed(claim.unwrap().0, vec![0; LEN], Options::new()).unwrap();
            assert!((0..10_000).all(|_| b.try_next().is_none_or(|it| it.result.is_err())));
            assert_eq!(done.result, Err(Error::Cancelled));
            close([a, b]);
        }
    }

    #[test]
    fn ends_that_exchange_long_messages_try_the_kernel_and_lose_nothing() {
        let (a, to_b, mut b) = pair();
        let to_a = b.0.insert(b.1.addresses, &a.0.address(a.1.endpoint).unwrap()).unwrap();
        let (mut ends, mut fewest_packets) = ([a, b], u64::MAX);
        let messages = [1, 2, 3].map(|seed| pattern(seed)[..70_000].to_vec());
        for message in messages.iter().cycle().take(400) {
            let before = ends[0].packets_sent();
            for (end, peer) in ends.iter_mut().zip([to_b, to_a]) {
                end.receive(vec![0; message.len()]);
                end.send(peer, message.clone().into(), Options::new());
            }
            let turns = (0..2).cycle().take(1 << 30);
            let done = Vec::from_iter(turns.filter_map(|at| ends[at].try_next()).take(4));
            assert!(done.iter().all(|it| it.result.is_ok() && it.bytes() == message));
            fewest_packets = fewest_packets.min(ends[0].packets_sent() - before);
        }
        // Its request, and its word that it has read the other's.
        assert_eq!(fewest_packets, 2);
        close(ends);
    }

    #[test]
    fn more_messages_than_there_are_offers_all_arrive() {
        let (mut a, peer, mut b) = pair();
        let bytes: std::sync::Arc<[u8]> = pattern(5)[..70_000].into();
        (0..300).for_each(|_| _ = a.send(peer, bytes.clone().into(), Options::new()));
        let mut sent = 0;
        for _ in 0..300 {
            b.receive(vec![0; 70_000]);
            let got = std::iter::repeat_with(|| {
                sent += usize::from(a.try_next().is_some_and(|it| it.result.is_ok()));
                b.try_next()
            });
            assert!(got.flatten().next().unwrap().bytes() == &bytes[..]);
        }
        (sent..300).for_each(|_| assert_eq!(a.next().result, Ok(())));
        close([a, b]);
    }

    #[test]
    fn a_trial_waits_for_as_many_windows_as_laps_however_long_the_messages() {
        let mut exchange = Exchange::default();
        let first = (0..16).rev().cycle().position(|on_offer| {
            exchange.is_mutual = true;
            exchange.count(60 << 20, on_offer);
            exchange.by_kernel.takes_other
        });
        assert_eq!(first.map(|messages| messages / 16), Some(super::LAPS_TO_TRIAL as usize - 1));
    }

    #[test]
    fn the_kernel_is_tried_only_while_messages_cross() {
        for is_mutual in [false, true] {
            let mut exchange = Exchange::default();
            let is_tried = (0..1000).any(|_| {
                exchange.is_mutual = is_mutual;
                exchange.count(1 << 20, 0);
                exchange.by_kernel.takes_other
            });
            assert_eq!(is_tried, is_mutual);
        }
    }
}
