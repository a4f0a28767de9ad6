//! Leased pages that are open to peers.

use std::borrow::Borrow;
use std::sync::Arc;
use std::{fmt, mem};

use cambric_core::{Access, Error, Region, RegionOptions};

use super::{Lease, RemotePages};

/// A lease whose pages peers can reach, and no others of its arena. Closing or dropping it ends
/// their access, also one that is under way, before the pages can be used again.
pub struct Window<L: Borrow<Lease> = Lease> {
    lease: Option<L>,
    /// One for each run of pages that follow one another.
    regions: Vec<Region>,
    remote: RemotePages,
}

impl Lease {
    /// Lets peers write the pages, which nobody can look at until the window is closed.
    pub fn open_for_writes(self) -> Result<Window, Error> {
        Window::open(self, Access::WRITE)
    }

    /// Lets peers read the pages, which nobody can change until the window is closed.
    pub fn open_for_reads(self: Arc<Self>) -> Result<Window<Arc<Self>>, Error> {
        Window::open(self, Access::READ)
    }
}

impl<L: Borrow<Lease>> Window<L> {
    fn open(lease: L, access: Access) -> Result<Self, Error> {
        let remote = RemotePages::empty(lease.borrow().page_len());
        let mut window = Self { lease: Some(lease), regions: Vec::new(), remote };
        window.add_regions(access).map(|()| window)
    }

    fn add_regions(&mut self, access: Access) -> Result<(), Error> {
        let lease = self.lease.as_ref().expect("it is held until the window closes").borrow();
        let (hub, arena) = lease.home();
        let hub = hub.ok_or(Error::ShutDown)?;
        let mut state = hub.lock()?;
        let (domain, endpoint) = state.driver.posting()?;
        for run in lease.places().chunk_by(|page, next| page + 1 == *next) {
            let start = run[0] as usize * lease.page_len();
            let bytes = start..start + run.len() * lease.page_len();
            let region = domain.window(arena, bytes, RegionOptions::new(access))?;
            self.regions.push(region);
            self.remote.add_run(domain.describe(region, endpoint)?, run.len() as u32);
        }
        Ok(())
    }

    /// What a peer needs to reach the pages.
    pub fn remote(&self) -> &RemotePages {
        &self.remote
    }

    /// Ends all access, and returns the lease. If a device will not let go of the pages, that is an
    /// error, and they are never leased again.
    pub fn close(mut self) -> Result<L, Error> {
        self.revoke().map(|lease| lease.expect("it is held until the window closes"))
    }

    fn revoke(&mut self) -> Result<Option<L>, Error> {
        let Some(lease) = self.lease.take() else { return Ok(None) };
        // If the node is gone, so is all access.
        let revoked = lease.borrow().home().0.map_or(Ok(()), |hub| {
            let mut state = hub.lock()?;
            let (domain, _) = state.driver.engine();
            self.regions.drain(..).try_for_each(|region| domain.revoke(region).map(drop))
        });
        if revoked.is_err() {
            mem::forget(lease);
            return revoked.map(|()| None);
        }
        Ok(Some(lease))
    }
}

impl<L: Borrow<Lease>> Drop for Window<L> {
    fn drop(&mut self) {
        if let Err(error) = self.revoke() {
            log::warn!("a window's pages are lost to their arena: {error}");
        }
    }
}

impl<L: Borrow<Lease>> fmt::Debug for Window<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.lease.as_ref().map(L::borrow)).finish()
    }
}
