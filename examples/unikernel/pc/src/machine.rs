//! The processor and interrupt controllers of QEMU's microvm. Interrupts are let in only during a
//! halt, and do nothing but end it.

use core::arch::x86_64::_rdrand64_step;
use core::arch::{asm, naked_asm};
use core::ptr;

use cambric_core::Error;

/// The vector of the timer and of the network card.
pub const WAKE: u32 = 32;
const SPURIOUS: u32 = 47;

pub const TIMER_VECTOR: Register = Register(0xfee0_0320);
pub const TIMER_START: Register = Register(0xfee0_0380);
pub const TIMER_COUNT: Register = Register(0xfee0_0390);
pub const TIMER_DIVIDER: Register = Register(0xfee0_03e0);
const END_OF_INTERRUPT: Register = Register(0xfee0_00b0);
const APIC_CONTROL: Register = Register(0xfee0_00f0);
const APIC_ENABLED: u32 = 0x100;
/// The second I/O APIC, which has a pin for each virtio slot.
const PIN_SELECT: Register = Register(0xfec1_0000);
const PIN_DATA: Register = Register(0xfec1_0010);
const LEGACY_MASK_PORTS: [u16; 2] = [0x21, 0xa1];
const EXIT_PORT: u16 = 0x501;

/// A register of an interrupt controller.
#[derive(Clone, Copy)]
pub struct Register(usize);

impl Register {
    pub fn read(self) -> u32 {
        // SAFETY: the register is mapped, and is no Rust object.
        unsafe { ptr::with_exposed_provenance::<u32>(self.0).read_volatile() }
    }

    pub fn write(self, value: u32) {
        // SAFETY: likewise.
        unsafe { ptr::with_exposed_provenance_mut::<u32>(self.0).write_volatile(value) }
    }
}

pub fn write_port(port: u16, byte: u8) {
    // SAFETY: no port of this machine reaches memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") byte, options(nomem, nostack)) }
}

#[unsafe(naked)]
extern "C" fn on_interrupt() {
    naked_asm!("iretq")
}

#[unsafe(naked)]
extern "C" fn on_exception() {
    extern "C" fn report() -> ! {
        panic!("the processor raised an exception")
    }
    naked_asm!("and rsp, -16", "call {}", sym report)
}

pub fn set_up_interrupts() {
    #[repr(C, packed)]
    struct TablePointer(u16, *const Gates);
    type Gates = [[u64; 2]; SPURIOUS as usize + 1];
    static mut GATES: Gates = [[0; 2]; _];

    let gates = core::array::from_fn(|vector| {
        let handler = if vector < WAKE as usize { on_exception } else { on_interrupt };
        let address = (handler as *const ()).addr() as u64;
        // A present interrupt gate, into the code segment.
        [address & 0xffff | 8 << 16 | 0x8e << 40 | (address >> 16) << 48, address >> 32]
    });
    let pointer = TablePointer(size_of::<Gates>() as u16 - 1, &raw const GATES);
    // SAFETY: interrupts are off, and the table lives for ever.
    unsafe {
        GATES = gates;
        asm!("lidt [{}]", in(reg) &pointer, options(readonly, nostack));
    }
    LEGACY_MASK_PORTS.into_iter().for_each(|port| write_port(port, 0xff));
    APIC_CONTROL.write(APIC_ENABLED | SPURIOUS);
}

/// Lets the rising edge of a virtio slot's line end a halt.
pub fn wake_on_slot(slot: u32) {
    PIN_SELECT.write(0x10 + 2 * slot);
    PIN_DATA.write(WAKE);
}

/// Halts until an interrupt, or not at all if one has come since the last halt.
pub fn halt() {
    // SAFETY: the handler changes nothing, and this target keeps no data below the stack pointer.
    unsafe { asm!("sti", "hlt", "cli") };
    END_OF_INTERRUPT.write(0);
}

/// Random bits from the processor.
pub fn seed() -> Result<u128, Error> {
    let draw = || {
        let mut bits = 0;
        // SAFETY: a processor without the instruction raises an exception, which is reported.
        (0..10).any(|_| unsafe { _rdrand64_step(&mut bits) } == 1).then_some(u128::from(bits))
    };
    let seed = draw().zip(draw()).map(|(high, low)| high << 64 | low);
    seed.ok_or(Error::Device { what: "the processor gave no random bits", code: 0 })
}

/// Ends QEMU with a failure.
pub fn exit() -> ! {
    loop {
        write_port(EXIT_PORT, 1);
    }
}
