//! Memory that only the card can reach. A file stands for the dmabuf.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::LazyLock;

use cambric::{Buffer, BufferClass, BufferTraits, Error, Match, MemoryKind, Options, PeerToPeer};
use cambric_hal::Dmabuf;
use cambric_tests::{Rig, assert_pattern, linux, pattern};

/// The address of the file's first byte. It is in no process's space, so any access faults.
const BASE: usize = 1 << 54;
const LEN: usize = 300_000;

static FILE: LazyLock<File> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the descriptor is new.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"dmabuf".as_ptr(), 0)) };
    file.set_len(4 * LEN as u64).unwrap();
    file
});

struct Card;

impl MemoryKind for Card {
    unsafe fn copy_to_host(&self, _: NonNull<u8>, _: &mut [u8]) -> Result<(), Error> {
        panic!("bytes were copied out")
    }

    unsafe fn copy_from_host(&self, _: NonNull<u8>, _: &[u8]) -> Result<(), Error> {
        panic!("bytes were copied in")
    }

    fn dmabuf(&self, start: NonNull<u8>, _: usize) -> Option<Dmabuf> {
        Some(Dmabuf { descriptor: FILE.as_raw_fd(), offset: (start.addr().get() - BASE) as u64 })
    }
}

/// The first `len` bytes of one of the file's quarters.
fn buffer(quarter: usize, len: usize) -> Buffer {
    static CLASS: BufferClass = BufferClass::of_kind(&Card, BufferTraits::WRITABLE, None);
    let start = NonNull::without_provenance((BASE + quarter * LEN).try_into().unwrap());
    // SAFETY: the class reaches the range, and the test uses one buffer of a quarter at a time.
    unsafe { Buffer::from_raw(start, len, 0, &CLASS) }
}

fn contents(quarter: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    FILE.read_exact_at(&mut bytes, (quarter * LEN) as u64).unwrap();
    bytes
}

#[test]
fn writes_reads_and_messages_go_from_dmabuf_to_dmabuf_without_a_copy() {
    let nodes = Rig::new(linux(crate::efa(true))).nodes();
    let [a, b] = &nodes;
    nodes.iter().for_each(|node| node.configure(|it| it.peer_to_peer = PeerToPeer::Required));
    let (_, remote) =
        b.expose_with(buffer(1, LEN), cambric::RegionOptions::new(cambric::Access::all()));
    for len in [8, LEN] {
        FILE.write_all_at(&pattern(len as u64, len), 0).unwrap();
        a.outcome(a.write(b, (&remote, 0), buffer(0, len), Options::new())).unwrap();
        a.outcome(a.read(b, (&remote, 0), buffer(2, len), Options::new())).unwrap();
        b.receive_with(Match::tag(1), buffer(3, len), Options::new());
        a.send(b, 1, buffer(2, len));
        _ = (b.success(), a.success());
        (1..4).for_each(|quarter| assert_pattern(&contents(quarter, len), len as u64, len));
    }
}
