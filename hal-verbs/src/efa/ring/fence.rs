//! Fences between the processor and the card.
//!
//! Those of `core::sync::atomic` order memory only among processors, and on x86-64 they do not
//! drain the write-combining buffers through which the send ring is written.

macro_rules! fences {
    ($($(#[$note:meta])* $name:ident: $x86:literal, $arm:literal;)*) => {$(
        $(#[$note])*
        #[inline]
        pub(super) fn $name() {
            core::cfg_select! {
                target_arch = "x86_64" => {
                    // SAFETY: a fence changes no state.
                    unsafe { core::arch::asm!($x86, options(nostack, preserves_flags)) }
                }
                target_arch = "aarch64" => {
                    // SAFETY: a fence changes no state.
                    unsafe { core::arch::asm!($arm, options(nostack, preserves_flags)) }
                }
                _ => { core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst) }
            }
        }
    )*};
}

fences! {
    /// Earlier stores, write-combined ones included, reach the card before later ones.
    drain_stores: "sfence", "dsb st";
    /// Earlier use of ordinary memory is over before the card sees a later doorbell.
    hand_over: "", "dmb osh";
    /// Later loads see all that the card wrote before what was just loaded.
    /// Completions lie in ordinary memory, whose loads x86-64 keeps in order.
    take_over: "", "dmb oshld";
}
