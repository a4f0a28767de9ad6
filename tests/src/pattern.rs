//! Bytes in which any misplaced piece shows.

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.rotate_left(32) ^ index as u64 ^ 0x5bd1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).to_le_bytes()
}

/// `len` bytes that depend on `seed` and on their place. A shorter pattern is a prefix.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let words: Vec<_> = (0..len.div_ceil(8)).map(|index| word(seed, index)).collect();
    let mut bytes = words.into_flattened();
    bytes.truncate(len);
    bytes
}

/// Checks that `bytes` are [`pattern`]`(seed, len)`, and names the first that is not.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64, len: usize) {
    assert_eq!(bytes.len(), len, "the length of pattern {seed}");
    let expected = pattern(seed, len);
    if bytes != expected {
        let first = bytes.iter().zip(&expected).position(|(found, expected)| found != expected);
        panic!("pattern {seed} of {len} bytes is wrong from byte {first:?}");
    }
}
