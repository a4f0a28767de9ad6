//! Two domains that keep their registrations, as a program's do.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use cambric::{
    Access, Buffer, BufferClass, BufferTraits, Completion, Config, Domain, Match, OperationKind,
    Options, Peer, ReadyEndpoint, Region, RegionOptions, RemoteRegion,
};
use cambric_tests::{assert_pattern, pattern};

/// Every kind of operation that has a buffer.
pub const KINDS: [OperationKind; 3] =
    [OperationKind::Send, OperationKind::Write, OperationKind::Read];
/// One for each way to send: in the entry, one packet, a few, on request, by a read, and in stripes.
pub const SIZES: [usize; 6] = [8, 4000, 40_000, 100_000, 1 << 20, 64 << 20];

/// Makes a buffer of this length for a domain.
pub type Source = fn(&mut Domain, usize) -> Buffer;

/// A [`Source`] of vectors. It starts a thread, which makes them harder to watch.
pub fn heap(_: &mut Domain, len: usize) -> Buffer {
    std::thread::spawn(std::thread::park);
    vec![7; len].into()
}

/// A [`Source`] of parts of regions. It starts a thread too.
pub fn region(domain: &mut Domain, len: usize) -> Buffer {
    static SHARED: BufferClass =
        BufferClass::new(BufferTraits::WRITABLE.union(BufferTraits::ALIASED), None);
    std::thread::spawn(std::thread::park);
    let start = NonNull::from(vec![0_u8; len + 1].leak()).cast();
    // SAFETY: the bytes are never freed, and only these aliased buffers reach them.
    let [whole, part] =
        [len + 1, len].map(|len| unsafe { Buffer::from_raw(start, len, 0, &SHARED) });
    domain.register(whole, RegionOptions::new(Access::empty())).unwrap();
    part
}

/// An initiator, and a target with one region.
pub struct Ends {
    near: (Domain, ReadyEndpoint),
    far: (Domain, ReadyEndpoint),
    peer: Peer,
    region: (Region, RemoteRegion),
    /// Where messages go.
    inbox: Buffer,
}

impl Ends {
    /// Opens both, for operations of up to `len` bytes.
    pub fn new(config: &Config, len: usize) -> Self {
        let [mut near, mut far] = [(); 2].map(|()| {
            let mut domain = Domain::new().unwrap();
            let own = domain.open(config).unwrap();
            (domain, own)
        });
        let peer = near.0.insert(near.1.addresses, &far.0.address(far.1.endpoint).unwrap());
        let region = far.0.register(vec![0; len], RegionOptions::new(Access::all())).unwrap();
        let region = (region, far.0.describe(region, far.1.endpoint).unwrap());
        Self { near, far, peer: peer.unwrap(), region, inbox: vec![0; len].into() }
    }

    /// Takes the target's inbox from `source`, and returns a buffer of each size that fits it.
    pub fn supply(&mut self, source: Source) -> Vec<Buffer> {
        self.inbox = source(&mut self.far.0, self.inbox.len());
        let sizes = SIZES.into_iter().filter(|&len| len <= self.inbox.len());
        sizes.map(|len| source(&mut self.near.0, len)).collect()
    }

    /// Carries out a send, a write or a read, and hands the buffer back. It never sleeps.
    pub fn run(&mut self, kind: OperationKind, buffer: Buffer) -> Buffer {
        let ((near, own), plain) = (&mut self.near, Options::new());
        let place = (&self.region.1, 0);
        match kind {
            OperationKind::Write => near.write(own.endpoint, self.peer, place, buffer, plain),
            OperationKind::Read => near.read(own.endpoint, self.peer, place, buffer, plain),
            _ => near.send(own.endpoint, self.peer, 1, buffer, plain),
        }
        .unwrap();
        if kind == OperationKind::Send {
            let inbox = std::mem::take(&mut self.inbox);
            self.far.0.receive(self.far.1.endpoint, Match::tag(1), inbox, plain).unwrap();
            self.inbox = self.finish(|ends| &mut ends.far).buffer;
        }
        self.finish(|ends| &mut ends.near).buffer
    }

    fn finish(&mut self, end: fn(&mut Self) -> &mut (Domain, ReadyEndpoint)) -> Completion {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            self.near.0.poll();
            self.far.0.poll();
            let (domain, own) = end(self);
            if let Some(done) = domain.next_completion(own.completions).unwrap() {
                done.result.unwrap();
                return done;
            }
            assert!(Instant::now() < deadline, "timed out");
        }
    }

    /// What the last send or write brought.
    fn arrived(&mut self, kind: OperationKind) -> Vec<u8> {
        let mut bytes = self.inbox.to_vec();
        if kind == OperationKind::Write {
            self.far.0.view(self.region.0).unwrap().copy_to(&mut bytes);
        }
        bytes
    }
}

impl Drop for Ends {
    /// Neither could drain while the other is not polled.
    fn drop(&mut self) {
        for (domain, own) in [&mut self.near, &mut self.far] {
            _ = domain.close_endpoint(own.endpoint);
        }
    }
}

const MAPPED_LEN: usize = 256 << 10;

/// Maps pages for [`Ends::carries`], in place of any at `start`.
///
/// # Safety
/// Nothing uses the pages that are replaced.
unsafe fn map(start: *mut libc::c_void, flags: i32, file: i32) -> *mut libc::c_void {
    let flags = flags | if start.is_null() { 0 } else { libc::MAP_FIXED };
    // SAFETY: the caller's promise.
    let start = unsafe {
        libc::mmap(start, MAPPED_LEN, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0)
    };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

impl Ends {
    /// Fills a mapping, and checks that a write, or from seed 4 on a send, brings those bytes.
    ///
    /// # Safety
    /// It is from [`map`], and nothing else uses it.
    unsafe fn carries(&mut self, start: *mut libc::c_void, seed: u64) {
        static LENT: BufferClass = BufferClass::new(BufferTraits::WRITABLE, None);
        let kind = if seed < 4 { OperationKind::Write } else { OperationKind::Send };
        // SAFETY: the caller's promise.
        let mut buffer =
            unsafe { Buffer::from_raw(NonNull::new(start.cast()).unwrap(), MAPPED_LEN, 0, &LENT) };
        buffer.as_mut_slice().unwrap().copy_from_slice(&pattern(seed, MAPPED_LEN));
        self.run(kind, buffer);
        assert_pattern(&self.arrived(kind), seed, MAPPED_LEN);
    }
}

/// A device that pins pages would go on reading the old ones, if the cache kept them.
pub fn an_address_that_is_mapped_again_gives_its_new_bytes(rdma: &Config) {
    cambric::memory::check_watcher().unwrap();
    let (mut ends, mut start) = (Ends::new(rdma, MAPPED_LEN), ptr::null_mut());
    for seed in 1..=6 {
        // SAFETY: the mapping replaces only the last round's, whose buffer is gone.
        unsafe {
            start = map(start, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
            ends.carries(start, seed);
        }
    }
}

/// The kernel reports none of these ways to replace the pages under a mapping.
pub fn a_file_that_loses_its_pages_gives_its_new_bytes(rdma: &Config) {
    const LEN: libc::off_t = MAPPED_LEN as _;
    const PUNCH: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    let mut ends = Ends::new(rdma, MAPPED_LEN);
    // SAFETY: the file and its mappings are this test's, and no buffer lies in one as it changes.
    unsafe {
        let file = libc::memfd_create(c"test".as_ptr(), 0);
        let truncate = || libc::ftruncate(file, 0) | libc::ftruncate(file, LEN);
        let punch = || libc::fallocate(file, PUNCH, 0, LEN);
        let other = map(ptr::null_mut(), libc::MAP_SHARED, file);
        let remove = || libc::madvise(other, MAPPED_LEN, libc::MADV_REMOVE);
        let ways: [(_, &dyn Fn() -> i32); 4] = [
            (libc::MAP_SHARED, &truncate),
            (libc::MAP_SHARED, &punch),
            (libc::MAP_SHARED, &remove),
            (libc::MAP_PRIVATE, &truncate),
        ];
        for (flags, replace_pages) in ways {
            let start = map(ptr::null_mut(), flags, file);
            for seed in 2..=5 {
                assert_eq!(replace_pages(), 0);
                ends.carries(start, seed);
            }
        }
    }
}
