//! A protection domain, and the regions and address handles in it.

use core::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use cambric_hal::{Access, Dmabuf, Error, Memory, Registration};
use rdma_core_sys::{
    IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_READ,
    IBV_ACCESS_REMOTE_WRITE, ibv_ah, ibv_ah_attr, ibv_mr, ibv_pd,
};

use super::failure::errno;
use super::iova;
use super::owned::Owned;
use super::{Context, created, page_size};

/// Which memory a NIC may write over PCIe in any order. A completion never overtakes its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RelaxedOrdering {
    /// On AMD processors, which are slow without it, all that peers cannot write. So a program
    /// that watches its region for a peer's last write still finds the earlier ones there.
    #[default]
    Auto,
    /// All memory.
    On,
    /// None.
    Off,
}

impl RelaxedOrdering {
    fn covers(self, memory: Memory) -> bool {
        match self {
            Self::Auto => !memory.remote.contains(Access::WRITE) && is_amd(),
            Self::On => true,
            Self::Off => false,
        }
    }
}

fn is_amd() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        core::cfg_select! {
            target_arch = "x86_64" => core::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth",
            _ => false,
        }
    });
    *IS_AMD
}

/// The set of queue pairs and regions that may be used together. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct ProtectionDomain {
    domain: Arc<Owned<ibv_pd>>,
    context: Context,
    ordering: RelaxedOrdering,
}

impl ProtectionDomain {
    /// A new domain on an open device.
    pub(crate) fn new(context: &Context, ordering: RelaxedOrdering) -> Result<Self, Error> {
        let verbs = context.verbs();
        // SAFETY: the context is open, and the new object is ours alone.
        let domain = unsafe {
            let domain = (verbs.ibv_alloc_pd)(context.raw());
            let domain = created(domain, "the RDMA device has no protection domain to spare")?;
            Owned::new(domain, verbs.ibv_dealloc_pd)
        };
        Ok(Self { domain: Arc::new(domain), context: context.clone(), ordering })
    }

    /// Its device.
    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The C object, valid while this lives.
    pub(crate) fn raw(&self) -> *mut ibv_pd {
        self.domain.raw()
    }
}

/// The keys of memory that peers reach by its virtual address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keys {
    /// The card's own, which any peer can use.
    Narrow,
    /// [Wide](iova) ones, which never come again. Only Cambric's peers can use them.
    Wide,
}

/// Pinned memory that the device can reach. Dropping it ends all access by the device.
#[derive(Debug)]
pub struct MemoryRegion {
    _region: Owned<ibv_mr>,
    _domain: ProtectionDomain,
    local_key: u32,
    remote_key: u32,
    /// Of both keys, if they are wide.
    high_half: u64,
    address: u64,
    is_opaque: bool,
}

impl MemoryRegion {
    /// Set in the [`Registration::local_key`] of memory that the CPU must not touch, as it would
    /// for an inline send. The device's own key is the low 32 bits.
    const OPAQUE: u64 = 1 << 63;

    /// Registers a range.
    ///
    /// # Safety
    /// The range stays valid, and allows the access described, until the region is dropped.
    pub(crate) unsafe fn new(
        domain: &ProtectionDomain,
        memory: Memory,
        keys: Keys,
    ) -> Result<Self, Error> {
        let verbs = domain.context.verbs();
        let start = memory.start.expose_provenance().get() as u64;
        let fresh = || iova::fresh(start as usize, memory.len);
        let (address, high_half) = if verbs.ibv_reg_mr_iova2.is_none() {
            (start, 0)
        } else if memory.is_for_peers_only {
            (fresh(), 0)
        } else if keys == Keys::Wide && !memory.remote.is_empty() {
            (start, iova::high_half(start, fresh()).unwrap_or(0))
        } else {
            (start, 0)
        };
        let (_, on_card) = iova::narrow(high_half, address);
        // SAFETY: the caller vouches for the range, and the new object is ours alone.
        unsafe {
            let region = match memory.dmabuf {
                Some(dmabuf) => register_dmabuf(domain, memory, on_card, dmabuf)?,
                None => register_pages(domain, memory, on_card)?,
            };
            Ok(Self {
                local_key: region.as_ref().lkey,
                remote_key: region.as_ref().rkey,
                high_half,
                address,
                is_opaque: memory.dmabuf.is_some(),
                _region: Owned::new(region, verbs.ibv_dereg_mr),
                _domain: domain.clone(),
            })
        }
    }

    /// The key for our own work requests.
    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }

    /// Both keys, and the address that peers give.
    pub fn registration(&self) -> Registration {
        let [local, remote] =
            [self.local_key, self.remote_key].map(|it| self.high_half | it as u64);
        let opaque = if self.is_opaque { Self::OPAQUE } else { 0 };
        Registration::new(local | opaque, (remote, self.address))
    }
}

/// # Safety
/// As for [`MemoryRegion::new`].
unsafe fn register_pages(
    domain: &ProtectionDomain,
    memory: Memory,
    address: u64,
) -> Result<NonNull<ibv_mr>, Error> {
    let (verbs, start, len) = (domain.context.verbs(), memory.start.as_ptr().cast(), memory.len);
    let rights = access(domain, memory);
    // SAFETY: the domain is live, and the caller vouches for the range.
    let region = unsafe {
        match verbs.ibv_reg_mr_iova2 {
            // Only this call passes over a flag that the kernel or the device does not know.
            Some(register) => register(domain.raw(), start, len, address, rights),
            None => {
                (verbs.ibv_reg_mr)(domain.raw(), start, len, rights & !IBV_ACCESS_RELAXED_ORDERING)
            }
        }
    };
    created(region, "the RDMA device could not register the memory")
}

/// # Safety
/// As for [`MemoryRegion::new`].
unsafe fn register_dmabuf(
    domain: &ProtectionDomain,
    memory: Memory,
    address: u64,
    Dmabuf { descriptor, offset }: Dmabuf,
) -> Result<NonNull<ibv_mr>, Error> {
    let register = domain.context.verbs().ibv_reg_dmabuf_mr;
    let register = register.ok_or(Error::Unsupported("a dmabuf before rdma-core 34"))?;
    let rights = access(domain, memory) as i32;
    if !(address ^ offset).is_multiple_of(page_size() as u64) {
        return Err(Error::Invalid("a range must lie in its page as it does in its dmabuf's"));
    }
    // SAFETY: the domain is live, and the caller vouches for the range.
    let region = unsafe { register(domain.raw(), offset, memory.len, address, descriptor, rights) };
    NonNull::new(region).ok_or_else(|| {
        let (code, what) = (errno(), "the RDMA device could not register the dmabuf");
        let unable = "this RDMA device or kernel cannot register a dmabuf";
        let is_unable = matches!(code, libc::EOPNOTSUPP | libc::EPROTONOSUPPORT);
        Error::Device { what: if is_unable { unable } else { what }, code }
    })
}

fn access(domain: &ProtectionDomain, memory: Memory) -> u32 {
    let flag = |wanted, flag| if wanted { flag } else { 0 };
    // Verbs allows remote writes only together with local ones.
    let remote_write = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
    flag(memory.writable, IBV_ACCESS_LOCAL_WRITE)
        | flag(memory.remote.contains(Access::READ), IBV_ACCESS_REMOTE_READ)
        | flag(memory.remote.contains(Access::WRITE), remote_write)
        | flag(domain.ordering.covers(memory), IBV_ACCESS_RELAXED_ORDERING)
}

/// A route to another port. It must outlive the sends that name it.
#[derive(Debug)]
pub(crate) struct AddressHandle {
    handle: Owned<ibv_ah>,
    _domain: ProtectionDomain,
}

impl AddressHandle {
    /// Makes a handle. The error is an [`Error::Device`] with the `errno`.
    pub(crate) fn new(domain: &ProtectionDomain, mut route: ibv_ah_attr) -> Result<Self, Error> {
        let verbs = domain.context.verbs();
        // SAFETY: the domain is live.
        let handle = NonNull::new(unsafe { (verbs.ibv_create_ah)(domain.raw(), &mut route) });
        let what = "the RDMA device could not make an address handle for the peer";
        let handle = handle.ok_or_else(|| Error::Device { what, code: errno() })?;
        // SAFETY: the new object is ours alone.
        let handle = unsafe { Owned::new(handle, verbs.ibv_destroy_ah) };
        Ok(Self { handle, _domain: domain.clone() })
    }

    /// The C object, valid while this lives.
    #[inline]
    pub(crate) fn raw(&self) -> *mut ibv_ah {
        self.handle.raw()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_peers_write_keeps_its_order_unless_that_is_waived() {
        let covered = |ordering: RelaxedOrdering| {
            [Access::READ, Access::WRITE]
                .map(|remote| ordering.covers(Memory::new(NonNull::dangling(), 1, true, remote)))
        };
        let has_amd = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD");
        assert_eq!(covered(RelaxedOrdering::Auto), [has_amd, false]);
        assert_eq!(covered(RelaxedOrdering::On), [true; 2]);
        assert_eq!(covered(RelaxedOrdering::Off), [false; 2]);
    }
}
