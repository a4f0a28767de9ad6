//! The reliable link on UD queue pairs, with no thread to poll it and a clock that stands still.

use cambric::memory::System;
use cambric_core::link::Reliable;
use cambric_hal::{
    Datagram, DatagramLimits, DatagramSink, Device, Full, Instant, Path, PeerSlot, View, Wait,
};
use cambric_hal_verbs::infiniband::{Connections, Port, Ud};

use super::datagrams::Inbox;
use super::node::{DIALLED, Heard, config, until};

/// A queue pair that counts its datagrams, since Soft-RoCE does not count those that it drops.
struct Counted {
    pair: Ud,
    sent: u32,
    received: u32,
}

impl Datagram for Counted {
    fn path(&self) -> Path {
        self.pair.path()
    }

    fn limits(&self) -> DatagramLimits {
        self.pair.limits()
    }

    fn reaches(&self, path: &Path) -> bool {
        self.pair.reaches(path)
    }

    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        self.pair.send(to, parts).map(|()| self.sent += 1)
    }

    fn flush(&mut self) {
        self.pair.flush();
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        let mut inbox = Inbox::default();
        self.pair.poll(now, budget, &mut inbox);
        self.received += inbox.datagrams.len() as u32;
        inbox.datagrams.iter().for_each(|(from, datagram)| sink.datagram(from, datagram));
    }

    fn prepare_wait(&mut self) -> Wait {
        self.pair.prepare_wait()
    }
}

struct End {
    link: Reliable<Counted>,
    heard: Heard,
}

impl End {
    fn new(port: &Port) -> Self {
        let mut config = config();
        config.datagrams.receives_per_peer = 8;
        let pair = Ud::new(port, &config.datagrams, &System).unwrap();
        let link = Reliable::new(&System, Counted { pair, sent: 0, received: 0 }, &config.link);
        Self { link: link.unwrap(), heard: Heard::default() }
    }

    fn poll(&mut self) -> &mut Self {
        self.link.poll(Instant::from_nanos(1), 64, &mut self.heard);
        self
    }

    fn send(&mut self) -> bool {
        self.poll().link.send(DIALLED, &[7; 100], View::EMPTY, false).is_ok()
    }
}

#[test]
fn senders_that_flood_a_receiver_that_does_not_poll_lose_no_datagram() {
    const SENDERS: u32 = 10;
    let port = Port::open(&config().port).unwrap();
    let mut receiver = End::new(&port);
    let mut connections = Connections::new(&port, &config().connections).unwrap();
    receiver.link.datagram_mut().pair.serve(&connections);
    let first_receives = receiver.link.datagram().pair.receives();
    let mut senders: Vec<_> = (0..SENDERS).map(|_| End::new(&port)).collect();
    for (slot, sender) in (1..).zip(&mut senders) {
        connections.open(PeerSlot(slot), &sender.link.datagram().path());
        sender.link.open(DIALLED, &receiver.link.address()).unwrap();
        until(|| {
            receiver.poll();
            sender.send()
        });
        until(|| {
            sender.poll();
            receiver.poll().heard.packets.len() as u32 == slot
        });
    }

    for sender in &mut senders {
        (0..100).for_each(|_| _ = sender.send());
        sender.poll();
    }
    let sent: u32 = senders.iter().map(|sender| sender.link.datagram().sent).sum();
    let waiting = sent - receiver.link.datagram().received;
    assert!(waiting > first_receives, "only {waiting} datagrams left");
    until(|| receiver.poll().link.datagram().received == sent);
}
