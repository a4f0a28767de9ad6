//! The board's serial port, timers and seed.

use core::ptr;

use cambric_core::Instant;

use crate::{cpu, lan9118};

/// A word that exists on this board and that no Rust object occupies.
#[derive(Clone, Copy)]
pub struct Register(pub usize);

impl Register {
    pub fn read(self) -> u32 {
        // SAFETY: as the type says.
        unsafe { ptr::with_exposed_provenance::<u32>(self.0).read_volatile() }
    }

    pub fn write(self, value: u32) {
        // SAFETY: as the type says.
        unsafe { ptr::with_exposed_provenance_mut::<u32>(self.0).write_volatile(value) }
    }
}

const UART_DATA: Register = Register(0x4000_4000);
const UART_STATE: Register = Register(0x4000_4004);
const UART_CONTROL: Register = Register(0x4000_4008);
const UART_DIVIDER: Register = Register(0x4000_4010);

pub fn print(text: &str) {
    text.bytes().for_each(print_byte);
}

fn print_byte(byte: u8) {
    UART_DIVIDER.write(16);
    UART_CONTROL.write(1);
    while UART_STATE.read() & 1 != 0 {}
    UART_DATA.write(byte.into());
}

pub fn print_number(label: &str, number: usize) {
    print(label);
    print_digits(number);
    print("\n");
}

fn print_digits(number: usize) {
    if number >= 10 {
        print_digits(number / 10);
    }
    print_byte(b'0' + (number % 10) as u8);
}

/// This board has no random number generator, so whatever loads it leaves 8 fresh bytes here.
pub fn seed() -> u128 {
    u128::from(Register(0x2100_0000).read()) << 32 | u128::from(Register(0x2100_0004).read())
}

/// Two timers that count down at 25 MHz: one runs free, and one ends a sleep.
pub struct Clock {
    ticks: u64,
    last_reading: u32,
}

const NANOS_PER_TICK: u32 = 40;
const FREE_CONTROL: Register = Register(0x4000_0000);
const FREE_VALUE: Register = Register(0x4000_0004);
const FREE_RELOAD: Register = Register(0x4000_0008);
const ALARM_CONTROL: Register = Register(0x4000_1000);
const ALARM_RELOAD: Register = Register(0x4000_1008);
const ALARM_CLEAR: Register = Register(0x4000_100c);
const ALARM_LINE: u32 = 1 << 9;
const RUN: u32 = 1;
const INTERRUPT: u32 = 8;

impl Clock {
    pub fn start() -> Self {
        FREE_RELOAD.write(u32::MAX);
        FREE_CONTROL.write(RUN);
        Self { ticks: 0, last_reading: FREE_VALUE.read() }
    }

    pub fn now(&mut self) -> Instant {
        let reading = FREE_VALUE.read();
        self.ticks += u64::from(self.last_reading.wrapping_sub(reading));
        self.last_reading = reading;
        Instant::from_nanos(self.ticks * u64::from(NANOS_PER_TICK))
    }

    /// Sleeps until a frame comes or `deadline`, and never for so long that the free timer wraps.
    pub fn sleep(&mut self, deadline: Instant) {
        let left = deadline.as_nanos().saturating_sub(self.now().as_nanos());
        ALARM_RELOAD.write(u32::try_from(left).unwrap_or(u32::MAX) / NANOS_PER_TICK + 1);
        ALARM_CONTROL.write(RUN | INTERRUPT);
        cpu::sleep(ALARM_LINE | lan9118::LINE);
        ALARM_CONTROL.write(0);
        ALARM_CLEAR.write(1);
    }
}
