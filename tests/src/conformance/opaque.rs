//! Memory that faults when the CPU touches it.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use cambric_core::{
    Access, Atomic, AtomicOp, Buffer, BufferClass, BufferTraits, Error, Level, Match, MemoryKind,
    Options, PageMap, PeerToPeer, RegionOptions,
};

use super::CLASSES;
use crate::{LIMITS, Rig, assert_pattern, pattern};

/// An address with this bit flipped is in no process's space, so any access to it faults.
const UNREACHABLE: usize = 1 << 54;
const BROKEN: Error = Error::Device { what: "the copy engine is broken", code: 0 };

/// Heap memory that hides behind unreachable addresses.
struct Hidden {
    result: Result<(), Error>,
}

fn reveal(address: NonNull<u8>) -> *mut u8 {
    address.as_ptr().map_addr(|address| address ^ UNREACHABLE)
}

impl MemoryKind for Hidden {
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the range lies in a buffer that `hide` made.
        unsafe { ptr::copy(reveal(from), to.as_mut_ptr(), to.len()) };
        self.result
    }

    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error> {
        // SAFETY: the range lies in a buffer that `hide` made.
        unsafe { ptr::copy(from.as_ptr(), reveal(to), from.len()) };
        self.result
    }
}

unsafe fn release(start: NonNull<u8>, len: usize, _: usize) {
    // SAFETY: this is the box that `hide` leaked.
    drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(reveal(start), len)) });
}

const fn class(kind: &'static Hidden) -> BufferClass {
    BufferClass::of_kind(kind, BufferTraits::WRITABLE, Some(release))
}

static WORKING: BufferClass = class(&Hidden { result: Ok(()) });
static FAILING: BufferClass = class(&Hidden { result: Err(BROKEN) });

fn hide(bytes: Vec<u8>, class: &'static BufferClass) -> Buffer {
    let bytes = NonNull::from(Box::leak(bytes.into_boxed_slice()));
    let start = NonNull::new(reveal(bytes.cast())).expect("it has a high bit set");
    // SAFETY: the class reaches the bytes, which are the buffer's alone, and frees them.
    unsafe { Buffer::from_raw(start, bytes.len(), 0, class) }
}

fn opaque(bytes: Vec<u8>) -> Buffer {
    hide(bytes, &WORKING)
}

fn is_unsupported<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Unsupported(_)))
}

pub(super) fn messages_pass_through_the_bounce_pool(rig: &Rig) {
    let mut limits = LIMITS;
    limits.bounce_bytes = 8 * 3000;
    let (a, b) = (rig.node(&limits), rig.node(&LIMITS));
    for (from, to) in [(&a, &b), (&b, &a)] {
        for (len, is_expected) in CLASSES.into_iter().flat_map(|len| [(len, true), (len, false)]) {
            from.send(to, 1, opaque(pattern(1, len)));
            if !is_expected {
                to.await_unexpected(Match::tag(1));
            }
            to.receive_with(Match::tag(1), opaque(vec![0; len]), Options::new());
            let done = to.success();
            assert_eq!(done.len, len);
            assert_pattern(&done.buffer.into_vec(), 1, len);
            from.success();
        }
    }
    a.send(&b, 1, opaque(pattern(2, 300_000)));
    b.receive_with(Match::tag(1), opaque(vec![0; 1000]), Options::new());
    let done = b.next();
    assert_eq!(done.result, Err(Error::Truncated { message_len: 300_000, buffer_len: 1000 }));
    assert_pattern(&done.buffer.into_vec(), 2, 1000);
    a.success();
}

pub(super) fn regions_are_written_and_read(rig: &Rig) {
    let [a, b] = rig.nodes();
    let everything = RegionOptions::new(Access::all());
    let (region, remote) = b.expose_with(opaque(vec![0; 300_008]), everything);
    for len in CLASSES {
        let source = opaque(pattern(len as u64, len));
        a.outcome(a.write(&b, (&remote, 8), source, Options::new())).unwrap();
        let read = a.outcome(a.read(&b, (&remote, 8), opaque(vec![0; len]), Options::new()));
        assert_pattern(&read.unwrap().buffer.into_vec(), len as u64, len);
    }
    let (peer, pages) = (a.peer(&b), PageMap::new(100_000, &[2, 0, 1], &[2, 0, 1]));
    let source = opaque(pattern(3, 300_000));
    a.domain().write_pages(a.endpoint, peer, (&remote, 0), pages, source, Options::new()).unwrap();
    a.success();

    let add = Atomic::fetch(AtomicOp::Sum, &[1u64]);
    assert!(is_unsupported(a.outcome(a.atomic(&b, (&remote, 0), add, 8, Options::new()))));
    assert!(is_unsupported(b.domain().view(region)));
    let list = Buffer::from(vec![opaque(vec![1])]);
    assert!(matches!(a.try_send(peer, None, list, Options::new()), Err(Error::Invalid(_))));
    assert_pattern(&b.domain().revoke(region).unwrap().into_vec()[..300_000], 3, 300_000);
}

pub(super) fn requiring_peer_to_peer_refuses_what_no_device_reaches(rig: &Rig) {
    let [a, b] = rig.nodes();
    a.configure(|options| options.peer_to_peer = PeerToPeer::Required);
    let (_, remote) = b.expose(vec![0; 8]);
    let bytes = || opaque(vec![1; 8]);
    assert!(is_unsupported(a.outcome(a.try_send(a.peer(&b), None, bytes(), Options::new()))));
    assert!(is_unsupported(a.outcome(a.write(&b, (&remote, 0), bytes(), Options::new()))));
    assert!(is_unsupported(a.outcome(a.read(&b, (&remote, 0), bytes(), Options::new()))));
    let region = a.domain().register(bytes(), RegionOptions::new(Access::all())).unwrap();
    assert!(is_unsupported(a.domain().describe(region, a.endpoint)));
    a.deliver(&b, 8);
}

pub(super) fn a_failed_copy_fails_only_its_operation(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in CLASSES {
        a.send(&b, 1, hide(vec![0; len], &FAILING));
        assert_eq!(a.failure(), BROKEN);
        b.receive_with(Match::tag(2), hide(vec![0; len], &FAILING), Options::new());
        a.send(&b, 2, vec![0; len]);
        assert_eq!(b.failure(), BROKEN);
        assert!(matches!(a.next().result, Ok(()) | Err(Error::Abandoned)));
    }
    b.receive_with(Match::tag(3), hide(vec![0; 8], &FAILING), Options::new());
    a.send_with(&b, 3, vec![0; 8], Options::new().level(Level::Delivery));
    assert_eq!((b.failure(), a.failure()), (BROKEN, Error::Abandoned));
    for len in CLASSES {
        a.send_with(&b, 4, vec![0; len], Options::new().level(Level::Delivery));
        b.await_unexpected(Match::tag(4));
        b.receive_with(Match::tag(4), hide(vec![0; len], &FAILING), Options::new());
        assert_eq!((b.failure(), a.failure()), (BROKEN, Error::Abandoned), "{len} bytes");
    }
    a.deliver(&b, 8);
    b.await_empty_pools();
}
