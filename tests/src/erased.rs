//! Any device behind a pointer, so that the engine and the suite are compiled once for all.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use cambric_hal::{
    Access, Address, Device, Error, Full, Incident, Instant, Landed, Lent, Memory, Path, PeerSlot,
    Policy, Registration, Route, Sink, Token, Transfer, Verdict, View, ViewMut, Wait, ZeroCopy,
};

/// A device of any type.
pub struct Erased(Box<dyn DynDevice>);

impl Erased {
    /// Wraps a device.
    pub fn new(device: impl Device + 'static) -> Self {
        Self(Box::new(device))
    }
}

/// Declares the object-safe twin of a trait, and forwards in both directions. The last three
/// blocks hold what differs: the twin's declarations, its methods, and the wrapper's methods.
macro_rules! twin {
    (
        $twin:ident of $trait:ident for $wrapper:ty;
        $(shared $shared:ident($($s:ident: $s_type:ty),*) -> $shared_result:ty;)*
        $(fn $safe:ident($($a:ident: $a_type:ty),*) $(-> $safe_result:ty)?;)*
        $(unsafe fn $unsafe:ident($($u:ident: $u_type:ty),*) -> $unsafe_result:ty;)*
        { $($declared:tt)* } { $($erasing:tt)* } { $($restoring:tt)* }
    ) => {
        trait $twin {
            $(fn $shared(&self, $($s: $s_type),*) -> $shared_result;)*
            $(fn $safe(&mut self, $($a: $a_type),*) $(-> $safe_result)?;)*
            $(unsafe fn $unsafe(&mut self, $($u: $u_type),*) -> $unsafe_result;)*
            $($declared)*
        }

        impl<T: $trait> $twin for T {
            $(fn $shared(&self, $($s: $s_type),*) -> $shared_result {
                $trait::$shared(self, $($s),*)
            })*
            $(fn $safe(&mut self, $($a: $a_type),*) $(-> $safe_result)? {
                $trait::$safe(self, $($a),*)
            })*
            $(unsafe fn $unsafe(&mut self, $($u: $u_type),*) -> $unsafe_result {
                // SAFETY: the caller's promise is passed on.
                unsafe { $trait::$unsafe(self, $($u),*) }
            })*
            $($erasing)*
        }

        // A method that is added to the trait with a default must be forwarded too.
        #[warn(clippy::missing_trait_methods)]
        impl $trait for $wrapper {
            $(fn $shared(&self, $($s: $s_type),*) -> $shared_result {
                self.0.$shared($($s),*)
            })*
            $(fn $safe(&mut self, $($a: $a_type),*) $(-> $safe_result)? {
                self.0.$safe($($a),*)
            })*
            $(unsafe fn $unsafe(&mut self, $($u: $u_type),*) -> $unsafe_result {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.0.$unsafe($($u),*) }
            })*
            $($restoring)*
        }
    };
}

twin! {
    DynDevice of Device for Erased;
    shared address() -> Address;
    shared route(peer: PeerSlot) -> Route;
    shared wait_descriptor() -> Option<i32>;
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
    unsafe fn lend(
        peer: PeerSlot, header: &[u8], payload: View<'_>, local_key: Option<u64>, token: Token
    ) -> Result<Lent, Full>;
    unsafe fn register(memory: Memory) -> Result<Registration, Error>;
    unsafe fn transfer(peer: PeerSlot, transfer: Transfer, token: Token) -> Result<(), Error>;
    {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn DynSink);
        fn poll_in_place(&mut self, now: Instant, budget: usize, take: Take<'_>) -> bool;
        fn send_in_place(&mut self, peer: PeerSlot, len: usize, fill: Fill<'_, ()>) -> bool;
    } {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut dyn DynSink) {
            Device::poll(self, now, budget, &mut ErasedSink(sink));
        }

        fn poll_in_place(&mut self, now: Instant, budget: usize, take: Take<'_>) -> bool {
            Device::poll_in_place(self, now, budget, take)
        }

        fn send_in_place(&mut self, peer: PeerSlot, len: usize, fill: Fill<'_, ()>) -> bool {
            Device::send_in_place(self, peer, len, fill)
        }
    } {
        fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
            self.0.poll(now, budget, sink);
        }

        fn poll_in_place(
            &mut self,
            now: Instant,
            budget: usize,
            mut take: impl FnMut(PeerSlot, View<'_>) -> bool,
        ) -> bool {
            self.0.poll_in_place(now, budget, &mut take)
        }

        fn send_in_place(
            &mut self,
            peer: PeerSlot,
            len: usize,
            fill: impl FnOnce(ViewMut<'_>),
        ) -> bool {
            self.0.send_in_place(peer, len, &mut once(fill))
        }
    }
}

struct ErasedSink<'a>(&'a mut dyn DynSink);

type Fill<'a, T = usize> = &'a mut dyn FnMut(ViewMut<'_>) -> T;
type Take<'a> = &'a mut dyn FnMut(PeerSlot, View<'_>) -> bool;

/// An `FnOnce` cannot be called through a reference.
fn once<T>(fill: impl FnOnce(ViewMut<'_>) -> T) -> impl FnMut(ViewMut<'_>) -> T {
    let mut fill = Some(fill);
    move |room| fill.take().expect("`fill` is called once")(room)
}

twin! {
    DynSink of Sink for ErasedSink<'_>;
    fn accept(path: &Path) -> Option<PeerSlot>;
    fn packet(from: PeerSlot, packet: View<'_>) -> Verdict;
    fn unidentified(packet: View<'_>) -> Verdict;
    fn immediate(from: PeerSlot, data: u32, len: usize) -> Verdict;
    fn done(token: Token, result: Result<(), Error>);
    fn landed(token: Token, outcome: Result<Landed, Error>);
    fn down(peer: PeerSlot, cause: Error);
    fn count(incident: Incident);
    {
        fn place(&mut self, from: PeerSlot, header: &[u8], at: usize, len: usize, fill: Fill<'_>);
    } {
        fn place(&mut self, from: PeerSlot, header: &[u8], at: usize, len: usize, fill: Fill<'_>) {
            Sink::place(self, from, header, at, len, fill);
        }
    } {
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
