//! A device behind a pointer.
//!
//! A poll is generic in its sink, so every program would compile every device's receive path
//! again. Here each is compiled once, for a sink behind a pointer. That costs a few instructions
//! a packet, which only shared memory would notice.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use cambric_hal::{
    Access, Address, Device, Error, Full, Incident, Instant, Landed, Lent, Memory, Path, PeerSlot,
    Policy, Registration, Route, Sink, Token, Transfer, Verdict, View, ViewMut, Wait, ZeroCopy,
};

/// Declares `$object`, which has these methods of `$trait` and can be a trait object, and
/// implements `$trait` for `$pointer` with it. The blocks hold the methods that must differ.
macro_rules! by_pointer {
    (
        $object:ident for $trait:ident, $(<$parameter:ident>)? as $pointer:ty, $field:tt;
        shared { $(fn $get:ident($($key:ident: $key_type:ty),*) -> $got:ty;)* }
        safe { $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)* }
        unsafe { $(fn $risky:ident($($input:ident: $input_type:ty),*) -> $output:ty;)* }
        declared { $($declared:tt)* }
        inward { $($inward:tt)* }
        outward { $($outward:tt)* }
    ) => {
        pub trait $object {
            $(fn $get(&self, $($key: $key_type),*) -> $got;)*
            $(fn $name(&mut self, $($argument: $type),*) $(-> $result)?;)*
            $(unsafe fn $risky(&mut self, $($input: $input_type),*) -> $output;)*
            $($declared)*
        }

        impl<T: $trait> $object for T {
            $(fn $get(&self, $($key: $key_type),*) -> $got {
                $trait::$get(self, $($key),*)
            })*
            $(fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
                $trait::$name(self, $($argument),*)
            })*
            $(unsafe fn $risky(&mut self, $($input: $input_type),*) -> $output {
                // SAFETY: the caller's promise is passed on.
                unsafe { $trait::$risky(self, $($input),*) }
            })*
            $($inward)*
        }

        // A method that is added to the trait with a default must be forwarded too.
#[warn(clippy::missing_trait_methods)]
impl$(<$parameter: $object + ?Sized>)? $trait for $pointer {
            $(#[inline] fn $get(&self, $($key: $key_type),*) -> $got {
                self.$field.$get($($key),*)
            })*
            $(#[inline] fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
                self.$field.$name($($argument),*)
            })*
            $(#[inline] unsafe fn $risky(&mut self, $($input: $input_type),*) -> $output {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.$field.$risky($($input),*) }
            })*
            $($outward)*
        }
    };
}

/// A device of any type. The test suites use it too, so that they compile the engine only once.
pub struct Erased<O: ?Sized = dyn DeviceObject> {
    device: Box<O>,
    reads_clock: bool,
}

/// Any network device.
pub(super) type Boxed = Erased<dyn DeviceObject + Send>;

impl Erased {
    /// Wraps a device.
    pub fn new(device: impl Device + 'static) -> Self {
        Self { device: Box::new(device), reads_clock: false }
    }
}

pub(super) fn boxed(device: impl Device + Send + 'static) -> Boxed {
    Erased { device: Box::new(device), reads_clock: false }
}

impl<O: DeviceObject + ?Sized> Erased<O> {
    /// A domain's time may be milliseconds old, and a network's timers are in microseconds.
    pub(super) fn with_precise_clock(self) -> Self {
        Self { reads_clock: true, ..self }
    }

    #[inline(never)]
    fn poll_into(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject) {
        let now = if self.reads_clock { crate::clock::precise() } else { now };
        self.device.poll(now, budget, sink);
    }
}

by_pointer! {
    DeviceObject for Device, <O> as Erased<O>, device;
    shared {
        fn address() -> Address;
        fn route(peer: PeerSlot) -> Route;
        fn wait_descriptor() -> Option<i32>;
    }
    safe {
        fn set_policy(policy: Policy);
        fn open(peer: PeerSlot, address: &Address) -> Result<(), Error>;
        fn close(peer: PeerSlot);
        fn send(peer: PeerSlot, header: &[u8], payload: View<'_>, more: bool) -> Result<(), Full>;
        fn recall(peer: PeerSlot, token: Token);
        fn flush();
        fn probe(peer: PeerSlot);
        fn is_settled(peer: PeerSlot) -> bool;
        fn prepare_wait() -> Wait;
        fn deregister(local_key: u64);
        fn zero_copy() -> Option<&mut dyn ZeroCopy>;
        fn mapped(peer: PeerSlot, remote_key: u64, access: Access) -> Option<ViewMut<'_>>;
    }
    unsafe {
        fn lend(peer: PeerSlot, header: &[u8], payload: View<'_>, key: Option<u64>, token: Token)
            -> Result<Lent, Full>;
        fn register(memory: Memory) -> Result<Registration, Error>;
        fn transfer(peer: PeerSlot, transfer: Transfer, token: Token) -> Result<(), Error>;
    }
    declared {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject);
        fn poll_in_place(&mut self, now: Instant, budget: usize, take: Take<'_>) -> bool;
        fn send_in_place(&mut self, peer: PeerSlot, len: usize, fill: Fill<'_, ()>) -> bool;
    }
    inward {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject) {
            Device::poll(self, now, budget, &mut AnySink(sink));
        }

        fn poll_in_place(&mut self, now: Instant, budget: usize, take: Take<'_>) -> bool {
            Device::poll_in_place(self, now, budget, take)
        }

        fn send_in_place(&mut self, peer: PeerSlot, len: usize, fill: Fill<'_, ()>) -> bool {
            Device::send_in_place(self, peer, len, fill)
        }
    }
    outward {
        #[inline]
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
            self.poll_into(now, budget, sink);
        }

        fn poll_in_place(
            &mut self,
            now: Instant,
            budget: usize,
            mut take: impl FnMut(PeerSlot, View<'_>) -> bool,
        ) -> bool {
            self.device.poll_in_place(now, budget, &mut take)
        }

        fn send_in_place(
            &mut self,
            peer: PeerSlot,
            len: usize,
            fill: impl FnOnce(ViewMut<'_>),
        ) -> bool {
            self.device.send_in_place(peer, len, &mut once(fill))
        }
    }
}

struct AnySink<'a>(&'a mut dyn SinkObject);

type Fill<'a, T = usize> = &'a mut dyn FnMut(ViewMut<'_>) -> T;
type Take<'a> = &'a mut dyn FnMut(PeerSlot, View<'_>) -> bool;

/// An `FnOnce` cannot be called through a reference.
fn once<T: Default>(fill: impl FnOnce(ViewMut<'_>) -> T) -> impl FnMut(ViewMut<'_>) -> T {
    let mut fill = Some(fill);
    move |room| fill.take().map(|fill| fill(room)).unwrap_or_default()
}

by_pointer! {
    SinkObject for Sink, as AnySink<'_>, 0;
    shared {}
    safe {
        fn accept(path: &Path) -> Option<PeerSlot>;
        fn packet(from: PeerSlot, packet: View<'_>) -> Verdict;
        fn unidentified(packet: View<'_>) -> Verdict;
        fn immediate(from: PeerSlot, data: u32, len: usize) -> Verdict;
        fn done(token: Token, result: Result<(), Error>);
        fn landed(token: Token, outcome: Result<Landed, Error>);
        fn down(peer: PeerSlot, cause: Error);
        fn count(incident: Incident);
    }
    unsafe {}
    declared {
        fn place(&mut self, from: PeerSlot, header: &[u8], offset: usize, len: usize, fill: Fill<'_>);
    }
    inward {
        fn place(&mut self, from: PeerSlot, header: &[u8], offset: usize, len: usize, fill: Fill<'_>) {
            Sink::place(self, from, header, offset, len, fill);
        }
    }
    outward {
        #[inline]
        fn place(
            &mut self,
            from: PeerSlot,
            header: &[u8],
            offset: usize,
            len: usize,
            fill: impl FnOnce(ViewMut<'_>) -> usize,
        ) {
            self.0.place(from, header, offset, len, &mut once(fill));
        }
    }
}
