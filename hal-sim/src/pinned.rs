//! Memory that a device reaches by itself: lent payloads and registrations.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use cambric_hal::{Access, AccessFault, Memory, Registration, View, ViewMut};

const PAGE: usize = 4096;

/// Bytes that a device may touch until it says that it has let go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: NonNull<u8>,
    pub(crate) len: usize,
}

// SAFETY: the promise made to `Span::new` holds on any thread.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    /// The range is valid whenever the span, or a part of it, is read or written.
    pub(crate) unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len }
    }

    fn addresses(self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.len
    }

    /// The part that lies within `range`, which may be empty.
    fn within(self, range: Range<usize>) -> Self {
        let Range { start, end } = self.addresses();
        let first = range.start.clamp(start, end);
        let len = range.end.clamp(first, end) - first;
        Self { start: self.start.map_addr(|addr| addr.saturating_add(first - start)), len }
    }

    fn read_into(self, target: &mut [u8]) {
        // SAFETY: `new` promised that the range is valid now.
        unsafe { View::from_raw(self.start, self.len) }.copy_to(target);
    }

    fn write_from(self, source: &[u8]) {
        // SAFETY: `new` promised that the range is valid now, and `Pins` checked for write rights.
        unsafe { ViewMut::from_raw(self.start, self.len) }.copy_from(source.into());
    }

    /// Its share of each page, with the page's number.
    fn pages(self) -> impl Iterator<Item = (usize, Self)> {
        let Range { start, end } = self.addresses();
        let share = move |page| (page, self.within(page * PAGE..(page + 1) * PAGE));
        (start / PAGE..end.div_ceil(PAGE)).map(share)
    }

    /// The bytes of the pages that it touches.
    pub(crate) fn locked(self) -> u64 {
        self.page_offsets().end.next_multiple_of(PAGE) as u64
    }

    fn page_offsets(self) -> Range<usize> {
        let first = self.addresses().start % PAGE;
        first..first + self.len
    }
}

/// A span, and the registration through which it is reached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reach {
    pub(crate) span: Span,
    pub(crate) key: Option<u64>,
}

struct Pin {
    span: Span,
    writable: bool,
    remote: Access,
    remote_key: u64,
    /// How many held tokens use it.
    holders: usize,
    /// Pages that the process has unmapped, and that the device therefore has to itself.
    orphans: BTreeMap<usize, Box<[u8; PAGE]>>,
}

/// The registrations of one device, by local key.
#[derive(Default)]
pub(crate) struct Pins {
    pins: BTreeMap<u64, Pin>,
    last_key: u64,
}

impl Pins {
    pub(crate) fn count(&self) -> usize {
        self.pins.len()
    }

    /// Like a NIC's, the remote key has 32 bits: the low half finds the registration.
    pub(crate) fn insert(&mut self, span: Span, memory: Memory, salt: u16) -> Registration {
        self.last_key += 1;
        while self.by_remote_key(self.last_key).is_some() {
            self.last_key += 1;
        }
        let remote_key = u64::from(salt) << 16 | self.last_key & 0xffff;
        let local_key = self.last_key & 0xffff;
        let Memory { writable, remote, .. } = memory;
        let pin = Pin { span, writable, remote, remote_key, holders: 0, orphans: BTreeMap::new() };
        self.pins.insert(local_key, pin);
        Registration::new(local_key, (remote_key, Self::base(remote_key)))
    }

    /// Remote addresses owe nothing to virtual ones, so that runs repeat and mix-ups show.
    fn base(remote_key: u64) -> u64 {
        remote_key << 24
    }

    fn by_remote_key(&self, remote_key: u64) -> Option<&Pin> {
        self.pins.get(&(remote_key & 0xffff))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.pins.len() >= 0xffff
    }

    pub(crate) fn locked(&self) -> u64 {
        self.pins.values().map(|pin| pin.span.locked()).sum()
    }

    /// Returns the bytes that it had locked.
    pub(crate) fn remove(&mut self, key: u64) -> u64 {
        let pin = self.pins.remove(&key).expect("deregistered a key that is not registered");
        assert_eq!(pin.holders, 0, "deregistered memory that a held token uses");
        pin.span.locked()
    }

    /// Checks and counts a use of local memory by work that is being posted.
    pub(crate) fn hold(&mut self, reach: Reach, writes: bool) {
        let Some(key) = reach.key else { return };
        let pin = self.pins.get_mut(&key).expect("used a local key that is not registered");
        let covered = pin.span.within(reach.span.addresses()).len == reach.span.len;
        assert!(covered, "used memory outside the registration of its local key");
        assert!(pin.writable || !writes, "read into memory that is not registered as writable");
        pin.holders += 1;
    }

    pub(crate) fn let_go(&mut self, reach: Reach) {
        if let Some(pin) = reach.key.and_then(|key| self.pins.get_mut(&key)) {
            pin.holders -= 1;
        }
    }

    /// Checks a peer's access.
    pub(crate) fn admit(
        &self,
        key: u64,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Reach, AccessFault> {
        let pin = self.by_remote_key(key).filter(|pin| pin.remote_key == key);
        let pin = pin.ok_or(AccessFault::Key)?;
        let room = pin.span.len.checked_sub(len).ok_or(AccessFault::Range)?;
        let offset = address.checked_sub(Self::base(key)).filter(|&offset| offset <= room as u64);
        let start = pin.span.addresses().start + offset.ok_or(AccessFault::Range)? as usize;
        if !pin.remote.contains(access) {
            return Err(AccessFault::Rights);
        }
        Ok(Reach { span: pin.span.within(start..start + len), key: Some(key & 0xffff) })
    }

    fn orphans(&mut self, reach: Reach) -> Option<&mut BTreeMap<usize, Box<[u8; PAGE]>>> {
        Some(&mut self.pins.get_mut(&reach.key?)?.orphans).filter(|pages| !pages.is_empty())
    }

    /// Appends the bytes that the device sees at `reach`.
    pub(crate) fn read(&mut self, reach: Reach, bytes: &mut Vec<u8>) {
        let mut at = bytes.len();
        bytes.resize(at + reach.span.len, 0);
        let Some(orphans) = self.orphans(reach) else {
            return reach.span.read_into(&mut bytes[at..]);
        };
        for (page, part) in reach.span.pages() {
            let target = &mut bytes[at..at + part.len];
            match orphans.get(&page) {
                Some(orphan) => target.copy_from_slice(&orphan[part.page_offsets()]),
                None => part.read_into(target),
            }
            at += part.len;
        }
    }

    pub(crate) fn write(&mut self, reach: Reach, mut bytes: &[u8]) {
        let Some(orphans) = self.orphans(reach) else { return reach.span.write_from(bytes) };
        for (page, part) in reach.span.pages() {
            let source = bytes.split_off(..part.len).expect("as long as the span");
            match orphans.get_mut(&page) {
                Some(orphan) => orphan[part.page_offsets()].copy_from_slice(source),
                None => part.write_from(source),
            }
        }
    }

    /// Keeps, for each registration, the pages that are about to leave `range`.
    pub(crate) fn orphan(&mut self, range: Range<usize>) {
        let whole_pages = range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
        for pin in self.pins.values_mut() {
            let leaving = pin.span.within(whole_pages.clone());
            for (page, part) in leaving.pages().filter(|(_, part)| part.len > 0) {
                pin.orphans.entry(page).or_insert_with(|| {
                    let mut orphan = Box::new([0; PAGE]);
                    part.read_into(&mut orphan[part.page_offsets()]);
                    orphan
                });
            }
        }
    }
}
