//! Many writes as one operation, and counting them at their target.

use core::ffi::c_void;

use cambric_core::PageMap;

use crate::peers::cambric_peer;
use crate::pointers::{Growable, numbers, read};
use crate::post::{cambric_operation, cambric_options, post};
use crate::regions::{cambric_remote_region, parse};
use crate::registry::cambric_domain;
use crate::status::cambric_status;

/// Which pages of a buffer go to which pages of a region. Both lists are copied.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_pages {
    /// The size of this structure.
    pub size: u32,
    /// How many numbers each list has.
    pub count: u32,
    /// The bytes in a page.
    pub page_size: usize,
    /// The pages of the buffer.
    pub from: *const u32,
    /// The page of the region that each goes to.
    pub to: *const u32,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for cambric_pages {}

/// Writes pages of `source` to pages of a peer's region, counted from `offset`, in any order and
/// with one completion. With `CAMBRIC_WITH_DATA`, each page carries the data. It takes one of the
/// limit on sends, and up to one more for each page.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_write_pages(
    domain: cambric_domain,
    peer: cambric_peer,
    remote: *const cambric_remote_region,
    offset: u64,
    pages: *const cambric_pages,
    source: *const c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, memory| {
            let cambric_pages { count, page_size, from, to, .. } = read(pages)?;
            let (from, to) = (numbers(from, count as usize)?, numbers(to, count as usize)?);
            let pages = PageMap::new(page_size, from, to);
            let (place, source) = ((&parse(remote)?, offset), memory.source(source, len)?);
            Ok(Some(backend.write_pages(endpoint, peer.get(), place, pages, source, options)?))
        })
    }
}

/// Completes, as `CAMBRIC_KIND_TALLY` with the bytes written, once `count` writes that carry `data`
/// have landed here, however early. A zero `from` stands for anyone. The domain's policy must have
/// `CAMBRIC_TALLY_IMMEDIATES` before the first one comes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_expect_immediates(
    domain: cambric_domain,
    from: cambric_peer,
    data: u32,
    count: u32,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, _| {
            let from = from.matching(data.into(), 0)?.source();
            backend.expect_immediates(endpoint, data, count, from, options).map(Some)
        })
    }
}
