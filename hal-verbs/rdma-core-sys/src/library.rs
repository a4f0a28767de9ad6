//! Finds the libraries' exported functions.

use core::ffi::{CStr, c_int, c_uint, c_void};
use core::{fmt, mem};
use std::sync::OnceLock;

use crate::*;

/// Why a library cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadError {
    /// The library with this name is not installed, or does not load.
    Library(&'static CStr),
    /// It lacks this function.
    Symbol(&'static CStr),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(name) => write!(f, "{} cannot be loaded", name.to_string_lossy()),
            Self::Symbol(name) => write!(f, "rdma-core lacks {}", name.to_string_lossy()),
        }
    }
}

impl core::error::Error for LoadError {}

/// Where symbols are looked up. A library is never unloaded.
struct Scope(*mut c_void);

impl Scope {
    /// The process itself if it already has `witness`, or else `library`.
    fn open(library: &'static CStr, witness: &'static CStr) -> Result<Self, LoadError> {
        let process = Self(libc::RTLD_DEFAULT);
        if process.find(witness).is_ok() {
            return Ok(process);
        }
        // SAFETY: the name is a C string, and rdma-core's initialisers ask nothing of us.
        let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() { Err(LoadError::Library(library)) } else { Ok(Self(handle)) }
    }

    fn find(&self, name: &'static CStr) -> Result<*mut c_void, LoadError> {
        // SAFETY: the handle is open and the name is a C string.
        let symbol = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if symbol.is_null() { Err(LoadError::Symbol(name)) } else { Ok(symbol) }
    }
}

macro_rules! symbol {
    ($name:ident) => {
        const {
            match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}

macro_rules! library {
    (
        $(#[$note:meta])*
        $table:ident in $file:literal by $witness:ident;
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        $(#[$note])*
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $table {
            $(
                #[doc = concat!("See `", stringify!($name), "(3)`.")]
                pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,
            )*
            $(
                #[doc = concat!("`", stringify!($newer), "`, which older releases lack.")]
                pub $newer: call!(($($newer_argument),*) -> $newer_result),
            )*
        }

        impl $table {
            /// The library's functions. The first call loads it.
            pub fn get() -> Result<&'static Self, LoadError> {
                static TABLE: OnceLock<Result<$table, LoadError>> = OnceLock::new();
                TABLE.get_or_init(Self::load).as_ref().map_err(|error| *error)
            }

            #[allow(clippy::missing_transmute_annotations, reason = "each field has its type")]
            fn load() -> Result<Self, LoadError> {
                let scope = Scope::open($file, symbol!($witness))?;
                // SAFETY: each symbol is a function with the signature that its header gives.
                unsafe {
                    Ok(Self {
                        $($name: mem::transmute(scope.find(symbol!($name))?),)*
                        $($newer: scope.find(symbol!($newer)).ok().map(|at| mem::transmute(at)),)*
                    })
                }
            }
        }
    };
}

library! {
    /// The functions that libibverbs exports.
    Ibverbs in c"libibverbs.so.1" by ibv_get_device_list;
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, c_uint);
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
            -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_fork_init() -> c_int;
    }
    optional {
        ibv_is_fork_initialized() -> u32;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_query_qp_data_in_order(*mut ibv_qp, u32, u32) -> c_int;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    }
}

library! {
    /// The functions that libefa exports.
    Efadv in c"libefa.so.1" by efadv_query_device;
    required {
        efadv_query_device(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int;
        efadv_query_ah(*mut ibv_ah, *mut efadv_ah_attr, u32) -> c_int;
        efadv_create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32)
            -> *mut ibv_qp;
    }
    optional {
        efadv_create_cq(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut efadv_cq_init_attr, u32)
            -> *mut ibv_cq_ex;
        efadv_cq_from_ibv_cq_ex(*mut ibv_cq_ex) -> *mut efadv_cq;
        efadv_query_qp_wqs(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int;
        efadv_query_cq(*mut ibv_cq, *mut efadv_cq_attr, u32) -> c_int;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_missing_is_named() {
        let absent = Scope::open(c"libcambric-absent.so", c"cambric_absent").err().unwrap();
        assert_eq!(absent.to_string(), "libcambric-absent.so cannot be loaded");
    }

    #[test]
    fn a_library_already_in_the_process_needs_no_file() {
        let scope = Scope::open(c"libcambric-absent.so", c"getpid").unwrap();
        assert!(scope.find(c"getppid").is_ok());
        assert_eq!(scope.find(c"cambric_absent"), Err(LoadError::Symbol(c"cambric_absent")));
    }
}
