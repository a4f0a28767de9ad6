//! What the optional features add.

use std::fmt;

use cambric::{Access, Address, Match, RemoteRegion, Transport};
use serde_core::de::value::{Error, StrDeserializer};
use serde_core::{Deserialize, Serialize};

use crate::{open, pair, pattern, run};

fn through_serde<T: Serialize + for<'a> Deserialize<'a>>(value: &T) -> (String, T) {
    let text = fmt::from_fn(|f| value.serialize(f)).to_string();
    let back = T::deserialize(StrDeserializer::<Error>::new(&text)).unwrap();
    (text, back)
}

#[test]
fn addresses_and_regions_serialise_as_they_print() {
    let node = open(Transport::Shm);
    let (address, (_, region)) = (node.address(), node.share(vec![0; 8], Access::READ).unwrap());
    assert_eq!(through_serde(&address), (address.to_string(), address));
    assert_eq!(through_serde(&region), (region.to_string(), region));
    let wrong = || StrDeserializer::<Error>::new("pigeon");
    assert!(Address::deserialize(wrong()).unwrap_err().to_string().contains("IP:PORT"));
    assert!(RemoteRegion::deserialize(wrong()).is_err());
}

#[test]
fn bytes_are_sent_in_place_and_released() {
    let (a, b, peer) = pair(Transport::Shm);
    b.progress_in_thread().unwrap();
    let bytes = bytes::Bytes::from(pattern(1000, 1));
    let sent = run(a.send(peer, 1, bytes.slice(10..))).unwrap();
    assert!(sent.as_ptr() == bytes[10..].as_ptr() && !bytes.is_unique());
    drop(sent);
    assert!(bytes.is_unique());
    assert_eq!(run(b.receive(Match::tag(1))).unwrap().bytes, bytes[10..]);
}
