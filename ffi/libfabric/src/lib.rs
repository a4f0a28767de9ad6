//! Cambric as the libfabric provider `cambric`: a translation of libfabric's calls onto
//! [`cambric::Domain`]. `make provider` leaves it in `target/provider/libcambric-fi.so`.
//!
//! Each of libfabric's objects has a module, with the object, its table and the calls in it.

// What every object is built on.
mod abi;
mod buffers;
mod gate;
mod library;
mod name;
mod object;
mod settings;
mod status;
mod wait;

mod completions;
mod counter;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod info;
mod region;
mod vector;

use abi::{Call, Field, Layout, Ptr, fi_provider, version};

/// The provider's own version.
const VERSION: u32 = version(0, 1);
/// The newest interface that it knows. libfabric passes it over for a caller of a newer one.
const INTERFACE: u32 = version(2, 6);

/// What libfabric calls when it loads the library. It returns null if it cannot find libfabric.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let start = || {
        let library = library::attach(fi_provider {
            version: VERSION,
            fi_version: INTERFACE,
            name: Ptr::to_text(c"cambric"),
            getinfo: Call(info::getinfo as *const ()),
            fabric: Call(fabric::open as *const ()),
            ..fi_provider::default()
        })?;
        settings::define(library);
        Some(library.provider())
    };
    std::panic::catch_unwind(start).ok().flatten().unwrap_or_default()
}
