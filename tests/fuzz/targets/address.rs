//! Addresses and region descriptors, as text and as bytes. What parses must print and parse back.
#![no_main]

use cambric_core::{Address, RemoteRegion};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let from_efa = input.first_chunk().map(Address::from_efa_bytes);
    for address in [Address::parse_numeric(&text).ok(), Address::from_bytes(input).ok(), from_efa]
        .iter()
        .flatten()
    {
        assert_eq!(address.to_string().parse().as_ref(), Ok(address));
        assert_eq!(Address::from_bytes(address.as_bytes()).as_ref(), Ok(address));
        assert!(Address::from_bytes(&address.public().to_short_bytes()).is_ok());
        assert_eq!(address.paths().next(), Some(address.identity()));
    }
    for region in [text.parse(), RemoteRegion::from_bytes(input)].into_iter().flatten() {
        assert_eq!(region.to_string().parse(), Ok(region));
    }
});
