//! Reset, faults, sleep and the stack.

use core::arch::{asm, naked_asm};
use core::mem::MaybeUninit;

use crate::Memory;
use crate::peripherals::{Register, print};

/// Fills the stack at reset, to show how deep it has been.
const PAINT: u32 = 0x5a5a_5a5a;
const INTERRUPT_ENABLE: Register = Register(0xe000_e100);
const INTERRUPT_CLEAR: Register = Register(0xe000_e280);
const APPLICATION_CONTROL: Register = Register(0xe000_ed0c);
const REQUEST_RESET: u32 = 0x05fa_0004;

unsafe extern "C" {
    static stack_bottom: u32;
    static stack_top: u32;
}

/// Reset, the non-maskable interrupt and the hard fault. Interrupts stay masked: they only end a
/// sleep.
#[unsafe(link_section = ".vectors")]
#[used]
static VECTORS: [unsafe extern "C" fn() -> !; 3] = [reset, fault, fault];

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn reset() -> ! {
    naked_asm!(
        "cpsid i",
        // Turn the floating-point unit on.
        "ldr r0, =0xe000ed88; mov r1, #0xf00000; str r1, [r0]; dsb; isb",
        "ldr r0, =stack_bottom; ldr r1, =stack_top; ldr r2, ={paint}",
        "2: str r2, [r0], #4; cmp r0, r1; blo 2b",
        "ldr r0, =bss_start; ldr r1, =bss_end; movs r2, #0",
        "2: str r2, [r0], #4; cmp r0, r1; blo 2b",
        "b {start}",
        paint = const PAINT,
        start = sym start,
    )
}

unsafe extern "C" fn start() -> ! {
    static mut MEMORY: MaybeUninit<Memory> = MaybeUninit::zeroed();
    // SAFETY: this runs once, and zeros are a valid `Memory`.
    let Err(_) = crate::run(unsafe { &mut *(&raw mut MEMORY).cast() });
    print("the service failed\n");
    halt()
}

extern "C" fn fault() -> ! {
    print("the processor faulted\n");
    halt()
}

/// Resets the board, which ends an emulator that was told not to reboot.
pub fn halt() -> ! {
    loop {
        APPLICATION_CONTROL.write(REQUEST_RESET);
    }
}

/// Sleeps until one of these interrupt lines is raised, or not at all if one still is.
pub fn sleep(lines: u32) {
    INTERRUPT_ENABLE.write(lines);
    INTERRUPT_CLEAR.write(lines);
    // SAFETY: the instructions only wait.
    unsafe { asm!("dsb", "wfi") };
}

/// The most bytes that the stack has held.
pub fn stack_used() -> usize {
    let (bottom, top) = ((&raw const stack_bottom).addr(), (&raw const stack_top).addr());
    let deepest = (bottom..top).step_by(4).find(|&address| Register(address).read() != PAINT);
    top - deepest.unwrap_or(top)
}
