//! The whole port to a new card: a LAN9118, whose frames pass through FIFOs a word at a time.

use cambric_hal::{Card, Checksum, Frames, Full, Owner, Wait};

use crate::peripherals::Register;

/// The card's interrupt line.
pub const LINE: u32 = 1 << 13;

const fn register(offset: usize) -> Register {
    Register(0x4020_0000 + offset)
}

const RECEIVE_DATA: Register = register(0x00);
const SEND_DATA: Register = register(0x20);
const RECEIVE_STATUS: Register = register(0x40);
const INTERRUPT_CONFIG: Register = register(0x54);
const INTERRUPT_STATUS: Register = register(0x58);
const INTERRUPT_ENABLE: Register = register(0x5c);
const SEND_CONFIG: Register = register(0x70);
const RECEIVE_LEVELS: Register = register(0x7c);
const SEND_LEVELS: Register = register(0x80);
const MAC_COMMAND: Register = register(0xa4);
const MAC_DATA: Register = register(0xa8);

const ACTIVE_HIGH: u32 = 0x111;
const FRAME_ARRIVED: u32 = 1 << 3;
const SEND_AND_IGNORE_STATUS: u32 = 0b110;
const FIRST_AND_LAST_SEGMENT: u32 = 0b11 << 12;
const FRAME_ERROR: u32 = 1 << 15;
const MAC_BUSY: u32 = 1 << 31;
const MAC_READ: u32 = 1 << 30;
const MAC_CONTROL: u32 = 1;
const MAC_ADDRESS_HIGH: u32 = 2;
const MAC_ADDRESS_LOW: u32 = 3;
const MAC_SEND_AND_RECEIVE: u32 = 0b1100;
const CRC_LEN: usize = 4;
/// The receive FIFO has 10,560 bytes.
const RECEIVE_DEPTH: usize = 6;

/// Room for the frame that is being sent or received.
pub type Frame = [[u8; 4]; 380];

pub struct Lan9118 {
    frame: &'static mut Frame,
}

fn command_mac(command: u32) -> u32 {
    MAC_COMMAND.write(MAC_BUSY | command);
    while MAC_COMMAND.read() & MAC_BUSY != 0 {}
    MAC_DATA.read()
}

fn has_frame() -> bool {
    RECEIVE_LEVELS.read() >> 16 & 0xff != 0
}

impl Lan9118 {
    pub fn start(frame: &'static mut Frame) -> Self {
        MAC_DATA.write(MAC_SEND_AND_RECEIVE);
        command_mac(MAC_CONTROL);
        SEND_CONFIG.write(SEND_AND_IGNORE_STATUS);
        INTERRUPT_CONFIG.write(ACTIVE_HIGH);
        INTERRUPT_ENABLE.write(FRAME_ARRIVED);
        Self { frame }
    }
}

impl Frames for Lan9118 {
    fn card(&self) -> Card {
        let [a, b, c, d] = command_mac(MAC_READ | MAC_ADDRESS_LOW).to_le_bytes();
        let [e, f, ..] = command_mac(MAC_READ | MAC_ADDRESS_HIGH).to_le_bytes();
        Card::new([a, b, c, d, e, f], RECEIVE_DEPTH)
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        let words = len.div_ceil(4);
        if (SEND_LEVELS.read() & 0xffff) < 4 * (2 + words as u32) {
            return Err(Full);
        }
        fill(&mut self.frame.as_flattened_mut()[..len]);
        SEND_DATA.write(FIRST_AND_LAST_SEGMENT | len as u32);
        SEND_DATA.write(len as u32);
        self.frame.iter().take(words).for_each(|&word| SEND_DATA.write(u32::from_le_bytes(word)));
        Ok(())
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        for _ in (0..budget).take_while(|_| has_frame()) {
            let status = RECEIVE_STATUS.read();
            let len = (status >> 16 & 0x3fff) as usize;
            for index in 0..len.div_ceil(4) {
                let word = RECEIVE_DATA.read().to_le_bytes();
                if let Some(place) = self.frame.get_mut(index) {
                    *place = word;
                }
            }
            let frame = self.frame.as_flattened().get(..len.saturating_sub(CRC_LEN));
            if let Some(frame) = frame.filter(|_| status & FRAME_ERROR == 0) {
                // This program has no other use for the network, whoever the frame is for.
                take(frame, false);
            }
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        INTERRUPT_STATUS.write(FRAME_ARRIVED);
        if has_frame() { Wait::Ready } else { Wait::FOREVER }
    }
}
