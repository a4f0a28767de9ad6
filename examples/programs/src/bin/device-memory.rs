//! Receives into memory that the CPU cannot touch, such as a GPU's.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Mutex;

use cambric::{Buffer, BufferClass, BufferTraits, Error, Match, MemoryKind, Options};
use cambric_examples::{WAIT, talk_to_myself};

/// Stands in for a card, whose memory starts at an address that the CPU cannot use.
struct Card(Mutex<[u8; 4096]>);
const BASE: NonNull<u8> = NonNull::dangling();

impl MemoryKind for Card {
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error> {
        let offset = from.addr().get() - BASE.addr().get();
        to.copy_from_slice(&self.0.lock().unwrap()[offset..][..to.len()]);
        Ok(())
    }

    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error> {
        let offset = to.addr().get() - BASE.addr().get();
        self.0.lock().unwrap()[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}

static CARD: Card = Card(Mutex::new([0; 4096]));
static ON_CARD: BufferClass = BufferClass::of_kind(&CARD, BufferTraits::WRITABLE, None);

fn main() -> Result<(), Error> {
    // SAFETY: the card has these bytes, and nothing else uses them meanwhile.
    let buffer = unsafe { Buffer::from_raw(BASE, 4096, 0, &ON_CARD) };

    let (mut domain, own, peer) = talk_to_myself()?;
    domain.receive(own.endpoint, Match::tag(1), buffer, Options::new())?;
    domain.inject(own.endpoint, peer, 1, b"weights", Options::new())?;
    let done = domain.wait_completion(own.completions, WAIT)?;
    done.result?;
    println!("the card holds {}", String::from_utf8_lossy(&CARD.0.lock().unwrap()[..done.len]));
    Ok(())
}
