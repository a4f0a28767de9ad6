//! Devices, written in safe Rust, that report what they should not or fail every call.
#![forbid(unsafe_code)]

use cambric_core::{Address, Error, Instant, Match, Options, PeerFault};
use cambric_hal::{Capabilities, Device, Full, Path, PeerSlot, Route, Sink, Token, View, Wait};
use cambric_tests::{Erased, assert_pattern, pattern};

use crate::on_each_link;

/// It holds nothing, and reports every token and slot at each poll.
struct Confused;

impl Device for Confused {
    fn address(&self) -> Address {
        Address::new(Path::Node(999))
    }

    fn open(&mut self, _: PeerSlot, _: &Address) -> Result<(), Error> {
        Err(PeerFault::Unreachable.into())
    }

    fn close(&mut self, _: PeerSlot) {}

    fn route(&self, _: PeerSlot) -> Route {
        Route::new("confused", Capabilities::empty(), Route::MIN_PACKET)
    }

    fn send(&mut self, _: PeerSlot, _: &[u8], _: View<'_>, _: bool) -> Result<(), Full> {
        Err(Full)
    }

    fn poll(&mut self, _: Instant, _: usize, sink: &mut impl Sink) {
        for number in (0..8).chain([u32::MAX]) {
            sink.done(Token(number), Ok(()));
            sink.landed(Token(number), Err(Error::Cancelled));
            sink.immediate(PeerSlot(number), 1, 8);
            sink.packet(PeerSlot(number), [0x21; 20][..].into());
            sink.down(PeerSlot(number), PeerFault::Dead.into());
        }
    }

    fn is_settled(&mut self, _: PeerSlot) -> bool {
        true
    }

    fn prepare_wait(&mut self) -> Wait {
        Wait::FOREVER
    }
}

#[test]
fn another_devices_tokens_and_slots_are_ignored() {
    const LEN: usize = 1 << 20;
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let confused = a.domain().open_ready(Erased::new(Confused)).unwrap();
        let (region, remote) = b.expose(pattern(1, 2 * LEN));
        a.deliver(&b, 8);

        // The real device holds these buffers for as long as the way is cut.
        network.partition(a.number, b.number);
        a.read(&b, (&remote, 0), vec![0; LEN].into(), Options::new()).unwrap();
        a.write(&b, (&remote, LEN as u64), pattern(2, LEN).into(), Options::new()).unwrap();
        a.assert_quiet();
        network.heal(a.number, b.number);
        a.successes(2);
        assert_pattern(&b.contents(region)[LEN..], 2, LEN);

        let mut domain = a.domain();
        assert_eq!(domain.has_completion(confused.completions), Ok(false));
        assert_eq!(domain.has_event(a.events), Ok(false));
        assert_eq!(domain.peek(confused.endpoint, Match::any_tag()), Ok(None));
        assert_eq!(domain.peek(a.endpoint, Match::any_tag()), Ok(None));
    });
}

/// Its peers hang up on every call, as a crowded one may.
#[derive(Default)]
struct Unwelcome(Vec<PeerSlot>);

impl Device for Unwelcome {
    fn address(&self) -> Address {
        Confused.address()
    }

    fn open(&mut self, peer: PeerSlot, _: &Address) -> Result<(), Error> {
        self.0.push(peer);
        Ok(())
    }

    fn close(&mut self, _: PeerSlot) {}

    fn route(&self, peer: PeerSlot) -> Route {
        Confused.route(peer)
    }

    fn send(&mut self, _: PeerSlot, _: &[u8], _: View<'_>, _: bool) -> Result<(), Full> {
        Ok(())
    }

    fn poll(&mut self, _: Instant, _: usize, sink: &mut impl Sink) {
        self.0.drain(..).for_each(|peer| sink.down(peer, PeerFault::Closed.into()));
    }

    fn is_settled(&mut self, _: PeerSlot) -> bool {
        true
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.0.is_empty() { Wait::FOREVER } else { Wait::Ready }
    }
}

#[test]
fn a_peer_that_keeps_hanging_up_is_full_and_not_gone() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let own = a.domain().open_ready(Erased::new(Unwelcome::default())).unwrap();
        let peer = a.domain().insert(own.addresses, &b.address).unwrap();
        a.domain().send(own.endpoint, peer, 1, "hello", Options::new()).unwrap();
        let done = rig.until("a failure", || a.domain().next_completion(own.completions).unwrap());
        assert_eq!(done.result, Err(PeerFault::Full.into()));
    });
}
