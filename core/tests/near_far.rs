//! How two devices share peers, polls and registrations.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;

use cambric_core::link::{NearFar, NearFarConfig};
use cambric_hal::{
    Access, Address, Capabilities, Device, Error, Full, Incident, Instant, Memory, OwnRdma, Path,
    PeerFault, PeerSlot, Rdma, Registration, Route, Sink, Token, Verdict, View, ViewMut, Wait,
};
use cambric_hal_sim::Heap;

const NEAR: Path = Path::Shm { host: 1, name: 1 };
const FAR: Path = Path::Node(1);
const SLOT: PeerSlot = PeerSlot(3);

#[derive(Default)]
struct Script {
    refusal: Option<Error>,
    down: Option<Error>,
    registration: Option<Result<Registration, Error>>,
    deregistered: Vec<u64>,
    polls: u32,
}

#[derive(Clone)]
struct Scripted(&'static str, Path, Rc<RefCell<Script>>);

impl Device for Scripted {
    fn address(&self) -> Address {
        Address::new(self.1)
    }

    fn open(&mut self, _: PeerSlot, _: &Address) -> Result<(), Error> {
        self.2.borrow().refusal.map_or(Ok(()), Err)
    }

    fn close(&mut self, _: PeerSlot) {}

    fn route(&self, _: PeerSlot) -> Route {
        Route::new(self.0, Capabilities::empty(), Route::MIN_PACKET)
    }

    fn send(&mut self, _: PeerSlot, _: &[u8], _: View<'_>, _: bool) -> Result<(), Full> {
        Ok(())
    }

    fn poll(&mut self, _: Instant, _: usize, sink: &mut impl Sink) {
        self.2.borrow_mut().polls += 1;
        self.2.borrow_mut().down.take().inspect(|&cause| sink.down(SLOT, cause));
    }

    fn is_settled(&mut self, _: PeerSlot) -> bool {
        true
    }

    fn prepare_wait(&mut self) -> Wait {
        Wait::FOREVER
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it touches no memory.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Scripted {
    unsafe fn register(&mut self, _: Memory) -> Result<Registration, Error> {
        self.2.borrow().registration.unwrap_or(Err(Error::Unsupported("registration")))
    }

    fn deregister(&mut self, local_key: u64) {
        self.2.borrow_mut().deregistered.push(local_key);
    }
}

/// Keeps only the last fault.
#[derive(Default)]
struct Deaf(Option<Error>);

impl Sink for Deaf {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        None
    }

    fn packet(&mut self, _: PeerSlot, _: View<'_>) -> Verdict {
        Verdict::Taken
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        Verdict::Taken
    }

    fn place(
        &mut self,
        _: PeerSlot,
        _: &[u8],
        _: usize,
        _: usize,
        _: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
    }

    fn immediate(&mut self, _: PeerSlot, _: u32, _: usize) -> Verdict {
        Verdict::Taken
    }

    fn done(&mut self, _: Token, _: Result<(), Error>) {}

    fn down(&mut self, _: PeerSlot, cause: Error) {
        self.0 = Some(cause);
    }

    fn count(&mut self, _: Incident) {}
}

thread_local! {
    static FALLBACKS: RefCell<Vec<Error>> = RefCell::default();
}

type Both = NearFar<Scripted, Scripted>;

fn both() -> (Both, [Rc<RefCell<Script>>; 2]) {
    let (near, far) = (Scripted("near", NEAR, Rc::default()), Scripted("far", FAR, Rc::default()));
    let mut config = NearFarConfig::new(4);
    config.on_fallback = |_, why| FALLBACKS.with_borrow_mut(|all| all.push(why));
    // SAFETY: neither device touches memory.
    let both = unsafe { NearFar::new(Heap::leak(), near.clone(), far.clone(), config) };
    (both.unwrap(), [near.2, far.2])
}

fn route_to(both: &mut Both, address: Address) -> Result<&'static str, Error> {
    both.close(SLOT);
    both.open(SLOT, &address).map(|()| both.route(SLOT).name)
}

#[test]
fn near_is_preferred_and_each_fallback_is_told() {
    let (mut both, [near, _]) = both();
    let (address, apart) = (both.address(), Error::Unsupported("another container"));
    assert_eq!(address.paths().collect::<Vec<_>>(), [FAR, NEAR]);
    assert_eq!(route_to(&mut both, address), Ok("near"));
    assert_eq!(route_to(&mut both, Address::new(FAR)), Ok("far"));
    near.borrow_mut().refusal = Some(Error::Busy("slots"));
    assert_eq!(route_to(&mut both, address), Err(Error::Busy("slots")));
    near.borrow_mut().refusal = Some(apart);
    assert_eq!(route_to(&mut both, address), Ok("far"));
    assert_eq!(FALLBACKS.take(), [apart]);
}

#[test]
fn a_peer_that_near_takes_and_cannot_reach_is_next_dialled_far() {
    let (mut both, [near, _]) = both();
    let address = both.address();
    for (cause, next) in [(PeerFault::Dead, "near"), (PeerFault::Unreachable, "far")] {
        assert_eq!(route_to(&mut both, address), Ok("near"));
        near.borrow_mut().down = Some(cause.into());
        let mut sink = Deaf::default();
        both.poll(Instant::ZERO, 1, &mut sink);
        assert_eq!(
            matches!(sink.0, Some(Error::Busy(_))),
            next == "far",
            "only Busy is dialled again"
        );
        assert_eq!(route_to(&mut both, address), Ok(next));
    }
}

#[test]
fn an_idle_far_device_is_polled_rarely_but_always_after_a_send_or_a_wait() {
    let (mut both, [near, far]) = both();
    let mut micros = 0..;
    let mut far_polls_in = |both: &mut Both, polls| {
        for now in micros.by_ref().take(polls) {
            both.poll(Instant::from_nanos(now * 1000), 1, &mut Deaf::default());
        }
        far.take().polls
    };
    assert_eq!((far_polls_in(&mut both, 1001), near.take().polls), (2, 1001));
    both.prepare_wait();
    assert_eq!(far_polls_in(&mut both, 10), 1);
    route_to(&mut both, Address::new(FAR)).unwrap();
    assert_eq!(far_polls_in(&mut both, 1000), 1000);
    assert!((4500..5000).contains(&far_polls_in(&mut both, 10_000)));
    // The clock that a poll is given may stand still for milliseconds.
    (0..2000).for_each(|_| both.poll(Instant::from_nanos(12_010_000), 1, &mut Deaf::default()));
    assert!((3..=4).contains(&far.take().polls));
}

#[test]
fn a_rare_poller_reaches_a_far_device_every_time_only_while_that_has_a_peer() {
    let (mut both, [_, far]) = both();
    let mut times = (0..).map(|step| Instant::from_nanos(step * 10_000_000));
    let mut far_polls_in_a_second = |both: &mut Both| {
        times.by_ref().take(100).for_each(|now| both.poll(now, 1, &mut Deaf::default()));
        far.take().polls
    };
    assert_eq!(far_polls_in_a_second(&mut both), 10);
    both.open(PeerSlot(0), &Address::new(FAR)).unwrap();
    assert_eq!(far_polls_in_a_second(&mut both), 100);
    both.close(PeerSlot(0));
    assert_eq!(far_polls_in_a_second(&mut both), 11);
}

#[test]
fn memory_is_registered_with_every_device_that_can_or_with_none() {
    let (mut both, [near, far]) = both();
    let memory = Memory::new(NonNull::dangling(), 1, true, Access::READ);
    // SAFETY: neither device touches the memory.
    let register = |both: &mut Both| unsafe { both.register(memory) };
    let receipt = |local_key, remote_key| Registration::new(local_key, (remote_key, 0));
    assert!(matches!(register(&mut both), Err(Error::Unsupported(_))));

    near.borrow_mut().registration = Some(Ok(receipt(1, Registration::MAPPED | 7 << 32)));
    far.borrow_mut().registration = Some(Err(Error::Limit("locked memory")));
    assert_eq!(register(&mut both), Err(Error::Limit("locked memory")));
    assert_eq!(near.borrow().deregistered, [1]);

    far.borrow_mut().registration = Some(Ok(receipt(2, 9)));
    let registration = register(&mut both).unwrap();
    assert_eq!(registration.remote_key, Registration::MAPPED | 7 << 32 | 9);
    (0..2).for_each(|_| both.deregister(registration.local_key));
    assert_eq!((&near.borrow().deregistered, &far.borrow().deregistered), (&vec![1, 1], &vec![2]));

    far.borrow_mut().registration = Some(Ok(receipt(3, 5 << 32 | 9)));
    let unmapped = register(&mut both).unwrap();
    assert_eq!(unmapped.remote_key, 5 << 32 | 9);
    both.deregister(unmapped.local_key);
    assert_eq!((near.take().deregistered, far.take().deregistered), (vec![1; 3], vec![2, 3]));
}
