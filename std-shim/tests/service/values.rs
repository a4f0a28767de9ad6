//! Values that convert: to text, to buffers and to the standard library's errors.

use std::{fmt, io};

use cambric::{Access, Address, Buffer, Match, PeerFault, RemoteRegion, Transport};
use serde_core::de::value::{Error, StrDeserializer};
use serde_core::{Deserialize, Serialize};

use crate::{TRANSPORTS, open, pair, pattern, reopen, run, well_known};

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
    assert!(Address::deserialize(wrong()).unwrap_err().to_string().contains(":PORT"));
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

#[test]
fn any_owner_is_read_into_in_place_and_comes_back() {
    let (a, b, peer) = pair(Transport::Shm);
    b.progress_in_thread().unwrap();
    let (_, remote) = b.share(Buffer::from_owner(*b"shared"), Access::READ).unwrap();
    let room = bytes::BytesMut::zeroed(6);
    let start = room.as_ptr();
    let filled: bytes::BytesMut =
        run(a.read(peer, (&remote, 0), room)).unwrap().into_owner().unwrap();
    assert_eq!((filled.as_ptr(), &filled[..]), (start, &b"shared"[..]));
}

#[test]
fn errors_become_io_errors_that_keep_their_cause() {
    let (a, _, peer) = pair(Transport::Shm);
    let send = || -> io::Result<Buffer> { Ok(run(a.send(peer, 1, String::from("nobody")))?) };
    let error = send().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    assert_eq!(error.downcast().ok(), Some(cambric::Error::Peer(PeerFault::Unreachable)));
    assert_eq!(io::Error::from(cambric::Error::TimedOut).kind(), io::ErrorKind::TimedOut);
}

#[test]
fn a_place_that_is_taken_is_an_address_in_use() {
    for transport in TRANSPORTS {
        let (config, _) = well_known(transport, 22);
        let _holder = reopen(&config);
        let error = io::Error::from(cambric::Node::open(&config).unwrap_err());
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse, "{transport}");
    }
}
