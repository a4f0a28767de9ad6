//! defmt's entries, written to QEMU's debug console.

use defmt::Encoder;

use crate::{clock, machine};

const CONSOLE_PORT: u16 = 0xe9;

defmt::timestamp!("{=u64:us}", clock::now().as_nanos() / 1000);

#[defmt::global_logger]
struct Console;

fn encode(step: impl FnOnce(&mut Encoder)) {
    static mut ENCODER: Encoder = Encoder::new();
    let encoder = &raw mut ENCODER;
    // SAFETY: there is one processor, and no step logs.
    step(unsafe { &mut *encoder });
}

fn write(bytes: &[u8]) {
    bytes.iter().for_each(|&byte| machine::write_port(CONSOLE_PORT, byte));
}

// SAFETY: entries never overlap, since there is one processor and no interrupt handler logs.
unsafe impl defmt::Logger for Console {
    fn acquire() {
        encode(|encoder| encoder.start_frame(write));
    }

    unsafe fn write(bytes: &[u8]) {
        encode(|encoder| encoder.write(bytes, write));
    }

    unsafe fn release() {
        encode(|encoder| encoder.end_frame(write));
    }

    unsafe fn flush() {}
}
