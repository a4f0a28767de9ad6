//! Cambric as the libfabric provider `cambric`: a translation of libfabric's calls onto
//! [`cambric::Domain`]. `make provider` leaves it in `target/provider/libcambric-fi.so`.
//!
//! The modules are listed in layers, and none imports from a later one.

// C's side of things.
mod abi;

mod status;

mod library;
mod name;
mod object;
mod sync;

mod buffers;
mod resolve;
mod settings;
mod wait;

// A domain's state, and who may touch it.
mod state;

mod lock;

mod progress;

// libfabric's objects, each with its table and the calls in it.
mod fabric;
mod hmem;
mod keys;

mod events;
mod info;

mod domain;

mod completions;
mod counter;
mod vector;

mod endpoint;

mod region;

mod open;

use abi::{Field, Layout, Ptr, fi_provider, version};

/// The newest interface that it knows. libfabric passes it over for a caller of a newer one.
const INTERFACE: u32 = version(2, 6);

/// What libfabric calls when it loads the library. It returns null if it cannot find libfabric.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let start = || {
        let library = library::attach(fi_provider {
            version: info::VERSION,
            fi_version: INTERFACE,
            name: Ptr::to_text(c"cambric"),
            getinfo: Some(info::getinfo),
            fabric: Some(open::fabric),
            ..fi_provider::default()
        })?;
        settings::define(library);
        Some(library.provider())
    };
    std::panic::catch_unwind(start).ok().flatten().unwrap_or_default()
}
