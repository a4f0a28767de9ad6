//! The orders that a peer process reads, and the replies that it prints.
//!
//! An order is a line of 256 bytes: a verb, then every field of [`Order`] in hexadecimal. A reply is
//! the order's id and then `ok` with four numbers, or `failed` with the reason.
//!
//! | Verb | Does | Replies with |
//! |---|---|---|
//! | `address` | | its 32-byte address |
//! | `insert` | takes the address in `len`, `seed`, `tag` and `data` as its peer | its version |
//! | `expose` | opens a region with the pattern of `seed` to the peer | address, key |
//! | `peek` | looks at its own region | length, digest |
//! | `unsolicited` | | how many immediates its card has taken without a receive |
//! | `send`, `write`, `read` | posts the operation | length, digest |
//! | `receive` | posts a receive | length, digest, tag, data |
//! | `atomic` | applies `operand` and `compare` to each 8 bytes | length, digest of what it fetched |
//!
//! A remote write with data is reported under the id 0, with its length and, last, the data.

use std::fmt;

/// A flag: the message has a tag.
pub const TAGGED: u64 = 1;
/// A flag: the message or write carries `data` for the peer's completion.
pub const WITH_DATA: u64 = 2;
/// A flag: the operation completes only once it is delivered.
pub const DELIVERED: u64 = 4;
/// A flag: the atomic returns the old values.
pub const FETCH: u64 = 8;

/// The numbers in a reply.
pub type Reply = [u64; 4];

/// What a peer is to do. Each verb reads the fields that it needs.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the module's table says how each verb reads them")]
pub struct Order<'a> {
    pub verb: &'a str,
    pub id: u64,
    pub len: u64,
    pub seed: u64,
    pub tag: u64,
    pub data: u64,
    pub flags: u64,
    pub address: u64,
    pub key: u64,
    pub datatype: u64,
    pub op: u64,
    pub operand: u64,
    pub compare: u64,
}

impl<'a> Order<'a> {
    /// The length of an order's line.
    pub const LINE: usize = 256;

    /// An order with every other field zero.
    pub fn new(verb: &'a str, len: u64) -> Self {
        Self { verb, len, ..Self::default() }
    }

    /// Reads a line.
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let mut order = Self::new(words.next()?, 0);
        for field in order.fields() {
            *field = u64::from_str_radix(words.next()?, 16).ok()?;
        }
        Some(order)
    }

    fn fields(&mut self) -> [&mut u64; 12] {
        let Self { id, len, seed, tag, data, flags, address, key, .. } = self;
        let (datatype, op) = (&mut self.datatype, &mut self.op);
        let (operand, compare) = (&mut self.operand, &mut self.compare);
        [id, len, seed, tag, data, flags, address, key, datatype, op, operand, compare]
    }
}

impl fmt::Display for Order<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = { *self }.fields().map(|field| format!("{field:x}")).join(" ");
        writeln!(f, "{:1$}", format!("{} {numbers}", self.verb), Self::LINE - 1)
    }
}

/// The first `len` bytes of the pattern that `seed` stands for.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let word = |at: u64| seed.wrapping_add(at * 8).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let words = (0..len.div_ceil(8)).map(word).map(|word| (word ^ word >> 29).to_le_bytes());
    let mut bytes = words.collect::<Vec<_>>().into_flattened();
    bytes.truncate(len as usize);
    bytes
}

/// A checksum that depends on every byte's place. Up to 8 bytes are their own digest.
pub fn digest(bytes: &[u8]) -> u64 {
    bytes.chunks(8).fold(0, |sum: u64, chunk| {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        sum.wrapping_mul(0x100_0000_01b3).wrapping_add(u64::from_le_bytes(word))
    })
}
