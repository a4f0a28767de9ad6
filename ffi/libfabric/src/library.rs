//! The libfabric that loaded the provider: its allocator, settings and log.
//!
//! Its functions are looked up, not linked, so that building needs no libfabric and one file
//! serves every release.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::abi::*;
use crate::status::{Errno, Result};

type Provider = *mut fi_provider;
type CText = *const c_char;

pub(crate) struct Library {
    /// libfabric keeps its notes on the provider in it.
    provider: Box<UnsafeCell<fi_provider>>,
    dupinfo: unsafe extern "C" fn(Ptr<fi_info>) -> Ptr<fi_info>,
    freeinfo: unsafe extern "C" fn(Ptr<fi_info>),
    strerror: unsafe extern "C" fn(c_int) -> Text,
    param_define: unsafe extern "C" fn(Provider, CText, c_int, CText, ...) -> c_int,
    param_get: unsafe extern "C" fn(Provider, CText, *mut Text) -> c_int,
    log_enabled: unsafe extern "C" fn(Provider, c_int, c_int) -> c_int,
    log: unsafe extern "C" fn(Provider, c_int, c_int, CText, c_int, CText, ...),
}

// SAFETY: only libfabric touches the provider once it is made, and its functions are thread-safe.
unsafe impl Sync for Library {}

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// # Safety
/// `T` is the type of the function.
unsafe fn find<T: Copy>(library: *mut c_void, name: &CStr) -> Option<T> {
    // SAFETY: the handle is open or the default one, and the caller vouches for the type.
    unsafe {
        let symbol = libc::dlsym(library, name.as_ptr());
        (!symbol.is_null()).then(|| std::mem::transmute_copy(&symbol))
    }
}

/// Finds libfabric, and sends the log there.
pub(crate) fn attach(provider: fi_provider) -> Option<&'static Library> {
    // SAFETY: nothing is loaded, and the types are those of libfabric's headers. A null handle,
    // as where libfabric is linked statically, searches the whole program.
    let found = unsafe {
        let handle = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        Library {
            provider: Box::new(provider.into()),
            dupinfo: find(handle, c"fi_dupinfo")?,
            freeinfo: find(handle, c"fi_freeinfo")?,
            strerror: find(handle, c"fi_strerror")?,
            param_define: find(handle, c"fi_param_define")?,
            param_get: find(handle, c"fi_param_get")?,
            log_enabled: find(handle, c"fi_log_enabled")?,
            log: find(handle, c"fi_log")?,
        }
    };
    let library = LIBRARY.get_or_init(|| found);
    if log::set_logger(library).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
    Some(library)
}

pub(crate) fn library() -> &'static Library {
    LIBRARY.get().expect("libfabric starts a provider before it calls it")
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

impl Library {
    pub(crate) fn provider(&self) -> Provider {
        self.provider.get()
    }

    /// Has `fi_info -e` list a setting.
    pub(crate) fn define(&self, name: &str, help: &str) {
        let (name, help) = (c_string(name), c_string(help));
        // SAFETY: the format takes one string, and libfabric copies the texts.
        unsafe {
            let format = c"%s".as_ptr();
            (self.param_define)(
                self.provider(),
                name.as_ptr(),
                FI_PARAM_STRING,
                format,
                help.as_ptr(),
            )
        };
    }

    pub(crate) fn setting(&self, name: &str) -> Option<String> {
        let mut value = Ptr::NULL;
        // SAFETY: every setting is defined as a string.
        unsafe { (self.param_get)(self.provider(), c_string(name).as_ptr(), &mut value) };
        value.text()
    }

    pub(crate) fn error_text(&self, errno: c_int) -> Text {
        // SAFETY: it takes any number.
        unsafe { (self.strerror)(errno) }
    }
}

fn level_of(level: Level) -> c_int {
    match level {
        Level::Error | Level::Warn => FI_LOG_WARN,
        Level::Info => FI_LOG_INFO,
        Level::Debug | Level::Trace => FI_LOG_DEBUG,
    }
}

impl Log for Library {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: the provider lasts for ever.
        unsafe { (self.log_enabled)(self.provider(), level_of(metadata.level()), FI_LOG_CORE) != 0 }
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let (place, text) = (c_string(record.target()), c_string(&record.args().to_string()));
            let (level, line) = (level_of(record.level()), record.line().unwrap_or(0) as c_int);
            let (place, format) = (place.as_ptr(), c"%s\n".as_ptr());
            // SAFETY: the format takes one string.
            unsafe {
                (self.log)(self.provider(), level, FI_LOG_CORE, place, line, format, text.as_ptr())
            }
        }
    }

    fn flush(&self) {}
}

/// A list of `fi_info`s. libfabric allocates them, since their size depends on its release.
pub(crate) struct Info(pub(crate) Ptr<fi_info>);

impl Info {
    /// A deep copy of the first entry, or from null a blank one with all of its attributes.
    pub(crate) fn copy(info: Ptr<fi_info>) -> Result<Self> {
        // SAFETY: it takes null or an entry.
        let copy = unsafe { (library().dupinfo)(info) };
        if copy.is_null() { Err(Errno(libc::ENOMEM)) } else { Ok(Self(copy)) }
    }

    pub(crate) fn first(&mut self) -> &mut fi_info {
        self.0.get_mut().expect("the list is not empty")
    }

    /// Makes it the caller's to free.
    pub(crate) fn give_away(self) -> Ptr<fi_info> {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and all that it points to came from `malloc`.
        unsafe { (library().freeinfo)(self.0) }
    }
}

/// Replaces a field of an [`Info`] with a copy of `bytes` and a zero, which libfabric can free.
pub(crate) fn store<T>(field: &mut Ptr<T>, bytes: &[u8]) -> Result {
    // SAFETY: the field is null or from `malloc`, and the new block is checked before use.
    *field = unsafe {
        libc::free(field.raw().cast());
        Ptr::new(libc::calloc(bytes.len() + 1, 1).cast())
    };
    field.cast().fill(bytes.len(), bytes);
    if field.is_null() { Err(Errno(libc::ENOMEM)) } else { Ok(()) }
}
