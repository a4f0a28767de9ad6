//! A device behind a pointer.
//!
//! A poll is generic in its sink, so every program would compile every device's receive path
//! again. Here each is compiled once, for a sink behind a pointer. That costs a few instructions
//! a packet, which only shared memory would notice.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use cambric_hal::{
    Address, Device, Error, Full, Incident, Instant, Landed, Lent, OwnRdma, Path, PeerSlot, Policy,
    Rdma, Route, Sink, Token, Verdict, View, ViewMut, Wait,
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
    }
    unsafe {
        fn lend(peer: PeerSlot, header: &[u8], payload: View<'_>, key: Option<u64>, token: Token)
            -> Result<Lent, Full>;
        fn send_parts(peer: PeerSlot, header: &[u8], parts: &[View<'_>], token: Option<Token>)
            -> Option<Result<Lent, Full>>;
    }
    declared {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject);
        fn rdma(&mut self) -> Option<&mut dyn Rdma>;
    }
    inward {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject) {
            Device::poll(self, now, budget, &mut AnySink(sink));
        }

        fn rdma(&mut self) -> Option<&mut dyn Rdma> {
            cambric_hal::WithRdma::rdma(self)
        }
    }
    outward {
        #[inline]
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
            let now = if self.reads_clock { crate::clock::precise() } else { now };
            self.device.poll(now, budget, sink);
        }

        #[inline]
        fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
            // SAFETY: it owns the device, and passes on only what that reports.
            self.device.rdma().map(|rdma| unsafe { OwnRdma::new(rdma) })
        }
    }
}

pub(super) struct AnySink<'a>(pub(super) &'a mut dyn SinkObject);

type Burst<'b, 'a> = &'b mut dyn Iterator<Item = View<'a>>;
type Fill<'a> = &'a mut dyn FnMut(ViewMut<'_>) -> usize;

/// An `FnOnce` cannot be called through a reference.
fn once(fill: impl FnOnce(ViewMut<'_>) -> usize) -> impl FnMut(ViewMut<'_>) -> usize {
    let mut fill = Some(fill);
    move |room| fill.take().map(|fill| fill(room)).unwrap_or_default()
}

by_pointer! {
    SinkObject for Sink, as AnySink<'_>, 0;
    shared {}
    safe {
        fn accept(path: &Path) -> Option<PeerSlot>;
        fn packet(from: PeerSlot, packet: View<'_>) -> Verdict;
        fn packet_in_parts(from: PeerSlot, parts: &[View<'_>]) -> bool;
        fn unidentified(packet: View<'_>) -> Verdict;
        fn immediate(from: PeerSlot, data: u32, len: usize) -> Verdict;
        fn done(token: Token, result: Result<(), Error>);
        fn landed(token: Token, outcome: Result<Landed, Error>);
        fn down(peer: PeerSlot, cause: Error);
        fn count(incident: Incident);
    }
    unsafe {}
    declared {
        fn packets(&mut self, from: PeerSlot, packets: Burst<'_, '_>) -> Verdict;
        fn place(&mut self, from: PeerSlot, header: &[u8], offset: usize, len: usize, fill: Fill<'_>);
    }
    inward {
        fn packets(&mut self, from: PeerSlot, packets: Burst<'_, '_>) -> Verdict {
            Sink::packets(self, from, packets)
        }

        fn place(&mut self, from: PeerSlot, header: &[u8], offset: usize, len: usize, fill: Fill<'_>) {
            Sink::place(self, from, header, offset, len, fill);
        }
    }
    outward {
        #[inline]
        fn packets<'a>(
            &mut self,
            from: PeerSlot,
            mut packets: impl Iterator<Item = View<'a>>,
        ) -> Verdict {
            self.0.packets(from, &mut packets)
        }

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
