//! An open device.

use core::ptr::{self, NonNull};
use std::os::fd::RawFd;
use std::sync::Arc;

use cambric_hal::Error;
use rdma_core_sys::{
    Ibverbs, ibv_async_event, ibv_context, ibv_context_ops, ibv_device_attr, ibv_gid,
    ibv_gid_entry, ibv_port_attr,
};

use super::failure::{errno, open_failure};
use super::owned::Owned;
use super::{DeviceInfo, check};

/// An open device. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Context {
    verbs: &'static Ibverbs,
    context: Arc<Owned<ibv_context>>,
}

impl Context {
    pub(super) fn open(info: DeviceInfo<'_>) -> Result<Self, Error> {
        let DeviceInfo { verbs, device } = info;
        // SAFETY: the device is in a live list.
        let context = unsafe { (verbs.ibv_open_device)(ptr::from_ref(device).cast_mut()) };
        let context = NonNull::new(context).ok_or_else(|| {
            let code = errno();
            open_failure(info.file_error().unwrap_or(code))
        })?;
        // SAFETY: it was just opened.
        let context = unsafe { Owned::new(context, verbs.ibv_close_device) };
        let opened = Self { verbs, context: Arc::new(context) };
        if let Some(descriptor) = opened.async_descriptor() {
            set_nonblocking(descriptor)?;
        }
        Ok(opened)
    }

    /// The library's functions.
    #[inline]
    pub(crate) fn verbs(&self) -> &'static Ibverbs {
        self.verbs
    }

    /// The C object, valid while this lives.
    #[inline]
    pub(crate) fn raw(&self) -> *mut ibv_context {
        self.context.raw()
    }

    /// The provider's data path.
    #[inline]
    pub(crate) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the table lives as long as the context, and is fixed once that is open.
        unsafe { &(*self.raw()).ops }
    }

    /// The device's name and place.
    pub(crate) fn info(&self) -> DeviceInfo<'_> {
        // SAFETY: an open context keeps its device alive.
        DeviceInfo { verbs: self.verbs, device: unsafe { &*(*self.raw()).device } }
    }

    /// The device's limits.
    pub(crate) fn attributes(&self) -> Result<ibv_device_attr, Error> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open and `attributes` is writable.
        let status = unsafe { (self.verbs.ibv_query_device)(self.raw(), &mut attributes) };
        check(status, "the RDMA device could not be queried").map(|()| attributes)
    }

    /// The state of a port. Ports count from 1.
    pub(crate) fn port(&self, port: u8) -> Result<ibv_port_attr, Error> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open and `attributes` is writable.
        let status = unsafe { (self.verbs.ibv_query_port)(self.raw(), port, &mut attributes) };
        check(status, "the RDMA port could not be queried").map(|()| attributes)
    }

    /// An entry of a port's GID table. An unused one is all zeros.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Result<[u8; 16], Error> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open and `gid` is writable.
        let status =
            unsafe { (self.verbs.ibv_query_gid)(self.raw(), port, index.into(), &mut gid) };
        check(status, "the RDMA port's GID could not be read").map(|()| gid.raw)
    }

    /// An entry of a port's P_Key table, or 0.
    pub(crate) fn partition(&self, port: u8, index: u16) -> u16 {
        let mut key = 0;
        // SAFETY: the context is open and `key` is writable.
        let status =
            unsafe { (self.verbs.ibv_query_pkey)(self.raw(), port, index.into(), &mut key) };
        if status == 0 { u16::from_be(key) } else { 0 }
    }

    /// The type and network interface of a GID, where rdma-core is new enough to tell.
    pub(crate) fn gid_entry(&self, port: u8, index: u8) -> Option<ibv_gid_entry> {
        let (query, mut entry) = (self.verbs._ibv_query_gid_ex?, ibv_gid_entry::default());
        let size = size_of_val(&entry);
        // SAFETY: the context is open and `entry` has `size` writable bytes.
        let status = unsafe { query(self.raw(), port.into(), index.into(), &mut entry, 0, size) };
        (status == 0).then_some(entry)
    }

    /// The descriptor that is readable while an asynchronous event waits.
    pub(crate) fn async_descriptor(&self) -> Option<RawFd> {
        // SAFETY: the context is open.
        Some(unsafe { (*self.raw()).async_fd }).filter(|&descriptor| descriptor >= 0)
    }

    /// Acknowledges the next asynchronous event, and gives its `IBV_EVENT_` kind. It is a system call.
    pub(crate) fn next_event(&self) -> Option<u32> {
        self.async_descriptor()?;
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and the event is acknowledged once.
        unsafe {
            if (self.verbs.ibv_get_async_event)(self.raw(), &mut event) != 0 {
                return None;
            }
            (self.verbs.ibv_ack_async_event)(&mut event);
        }
        Some(event.event_type)
    }
}

pub(super) fn set_nonblocking(descriptor: RawFd) -> Result<(), Error> {
    // SAFETY: these commands take no pointer.
    let status = unsafe {
        let flags = libc::fcntl(descriptor, libc::F_GETFL);
        libc::fcntl(descriptor, libc::F_SETFL, flags | libc::O_NONBLOCK)
    };
    check(status, "the RDMA device's descriptor could not be made non-blocking")
}
