//! Reads the fuzzer's input as a list of steps.

use cambric_hal_sim::{Fate, Network};

/// The input that is left. Past its end it reads as zeros.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    /// The next step's number, unless the input has ended.
    pub fn step(&mut self, kinds: u8) -> Option<u8> {
        self.0.split_off_first().map(|step| step % kinds)
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn word(&mut self) -> u16 {
        u16::from_le_bytes([self.byte(), self.byte()])
    }

    /// A size below 2¹⁸, more often small than large.
    pub fn size(&mut self) -> usize {
        usize::from(self.byte()) << (self.byte() % 11)
    }

    /// Up to 255 bytes.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// A changed copy of a packet that `from` sent lately. Starting from a real one keeps the
    /// session's secrets right, which a fuzzer would not guess.
    pub fn altered_packet(&mut self, network: &Network, from: u64) -> Vec<u8> {
        let newest_first = network.trace().into_iter().rev();
        let mut sent =
            newest_first.filter(|record| (record.from, record.fate) == (from, Fate::Sent));
        let Some(record) = sent.nth(usize::from(self.byte() % 16)) else { return Vec::new() };
        let mut packet = record.head().to_vec();
        packet.resize(record.len, 0);
        self.alter(&mut packet);
        packet
    }

    /// Makes a few changes to a packet.
    pub fn alter(&mut self, packet: &mut Vec<u8>) {
        for _ in 0..self.byte() % 8 {
            let (change, at) = (self.byte() % 4, usize::from(self.byte()).min(packet.len()));
            match (change, packet.get_mut(at)) {
                (0, Some(byte)) => *byte = byte.wrapping_add(self.byte()),
                (1, _) => {
                    packet[at..].iter_mut().zip(self.bytes()).for_each(|(to, new)| *to = *new)
                }
                (2, _) => drop(packet.splice(at..at, self.bytes().iter().copied())),
                _ => packet.resize(self.size() % 9000, 0),
            }
        }
    }
}
