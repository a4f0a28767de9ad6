//! An EFA endpoint that the process's exit waits for.
// Forwarding the traits' unsafe methods.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use cambric_hal::{
    Address, Device, Error, Full, Incident, Instant, LandingQueue, Lent, Memory, OwnRdma, Path,
    PeerSlot, Policy, Rdma, Registration, Route, Sink, Token, Transfer, Verdict, View, ViewMut,
    Wait, ZeroCopy,
};
use spin::mutex::SpinMutex;

use super::Efa;
use super::exit::{Drain, drain_at_exit};
use crate::clock;

/// A send completes once the card has it, and an exit would destroy the card's queues. So the
/// device is shared with the exit handler, which alone contends for the lock.
pub(crate) struct Lingering(ManuallyDrop<Arc<SpinMutex<Efa>>>);

impl Lingering {
    pub(crate) fn new(efa: Efa) -> Self {
        let shared = Arc::new(SpinMutex::new(efa));
        drain_at_exit(Arc::<SpinMutex<_>>::downgrade(&shared));
        Self(ManuallyDrop::new(shared))
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut Efa) -> T) -> T {
        loop {
            match self.0.try_lock() {
                Some(mut efa) => return work(&mut efa),
                None => std::hint::cold_path(),
            }
        }
    }
}

impl Drop for Lingering {
    /// The exit handler may hold a share for a moment, and the card must let go of all memory now.
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let mut shared = unsafe { ManuallyDrop::take(&mut self.0) };
        while let Err(again) = Arc::try_unwrap(shared) {
            shared = again;
            std::thread::yield_now();
        }
    }
}

impl Drain for SpinMutex<Efa> {
    fn drain(&self) -> bool {
        let Some(mut efa) = self.try_lock() else { return false };
        if !efa.is_drained() {
            efa.poll(clock::precise(), usize::MAX, &mut Leaving);
        }
        efa.is_drained()
    }
}

/// Takes what arrives while the process exits, so that two that exit together do not wait.
struct Leaving;

impl Sink for Leaving {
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

    fn down(&mut self, _: PeerSlot, _: Error) {}

    fn count(&mut self, _: Incident) {}
}

/// Implements methods by calling the device's own.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.with(|efa| efa.$name($($argument),*))
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        unsafe fn $name(&mut self, $($argument: $type),*) -> $result {
            // SAFETY: the caller's promise is passed on.
            self.with(|efa| unsafe { efa.$name($($argument),*) })
        }
    )*};
}

#[warn(clippy::missing_trait_methods)]
impl Device for Lingering {
    forward! {
        fn set_policy(policy: Policy);
        fn open(peer: PeerSlot, address: &Address) -> Result<(), Error>;
        fn close(peer: PeerSlot);
        fn send(peer: PeerSlot, header: &[u8], payload: View<'_>, more: bool) -> Result<(), Full>;
        fn recall(peer: PeerSlot, token: Token);
        fn flush();
        fn poll(now: Instant, budget: usize, sink: &mut impl Sink);
        fn probe(peer: PeerSlot);
        fn is_settled(peer: PeerSlot) -> bool;
        fn prepare_wait() -> Wait;
    }

    forward! {
        unsafe fn lend(peer: PeerSlot, header: &[u8], payload: View<'_>, key: Option<u64>, token: Token)
            -> Result<Lent, Full>;
        unsafe fn send_parts(peer: PeerSlot, header: &[u8], parts: &[View<'_>], token: Option<Token>)
            -> Option<Result<Lent, Full>>;
    }

    fn address(&self) -> Address {
        self.with(|efa| efa.address())
    }

    fn route(&self, peer: PeerSlot) -> Route {
        self.with(|efa| efa.route(peer))
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.with(|efa| efa.wait_descriptor())
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it passes on only what the device reports, and drops it with itself.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Lingering {
    forward! {
        unsafe fn register(memory: Memory) -> Result<Registration, Error>;
        unsafe fn transfer(peer: PeerSlot, transfer: Transfer, token: Token) -> Result<(), Error>;
    }

    forward! {
        fn deregister(local_key: u64);
    }

    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        Some(self)
    }
}

impl ZeroCopy for Lingering {
    forward! {
        unsafe fn post(start: NonNull<u8>, len: usize, key: u64, token: Token) -> Result<(), Error>;
    }

    forward! {
        fn send_to(to: (PeerSlot, LandingQueue), message: View<'_>, data: Option<u32>, token: Token)
            -> Result<(), Full>;
    }

    fn queue(&self) -> Option<LandingQueue> {
        self.with(|efa| efa.queue())
    }
}
