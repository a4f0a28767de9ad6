//! Turns what libibverbs returns into errors that say what to do.

use core::ffi::c_int;
use core::ptr::NonNull;

use cambric_hal::Error;
use rdma_core_sys::LoadError;

use super::PerProcess;

pub(super) const NO_DEVICE: &str = "no RDMA device was found: check `ibv_devices`, that the \
    driver and ibverbs-providers are installed, and that a container is given /dev/infiniband";
const NO_KERNEL_SUPPORT: &str =
    "the kernel offers no RDMA devices: load the NIC's driver and the ib_uverbs module";
const NO_PERMISSION: &str = "permission to use the RDMA device was denied: this user needs to \
    read and write /dev/infiniband/uverbs*";
const NO_DEVICE_FILE: &str =
    "the RDMA device has no file in /dev/infiniband: start udev, or give it to the container";
const NO_LOCKED_MEMORY: &str = "the RDMA device could not lock memory: raise the limit with \
    `ulimit -l unlimited`, LimitMEMLOCK= in systemd or --ulimit memlock=-1 in Docker";

pub(super) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// The result of a call that returns 0, or else an `errno` or -1. `what` says what failed.
pub(crate) fn check(status: c_int, what: &'static str) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::Device { what, code: errno() }),
        code => Err(Error::Device { what, code: code.saturating_abs() }),
    }
}

/// The result of a call that makes an object in locked memory, or returns null and sets `errno`.
pub(crate) fn created<T>(object: *mut T, what: &'static str) -> Result<NonNull<T>, Error> {
    NonNull::new(object).ok_or_else(|| {
        let code = errno();
        creation_failure(code, locked_memory_is_limited(), what)
    })
}

fn creation_failure(code: i32, limited: bool, what: &'static str) -> Error {
    // The kernel answers EPERM when the limit is zero.
    let over_limit = limited && matches!(code, libc::ENOMEM | libc::EPERM | libc::EAGAIN);
    Error::Device { what: if over_limit { NO_LOCKED_MEMORY } else { what }, code }
}

fn locked_memory_is_limited() -> bool {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    let status = unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    status == 0 && limit.rlim_cur != libc::RLIM_INFINITY
}

pub(crate) fn load_failure(error: LoadError) -> Error {
    // An error's text lives for ever, and a process meets at most one for each library.
    static TEXTS: PerProcess<Vec<(LoadError, &str)>> = PerProcess::new();
    let mut texts = TEXTS.lock();
    let known = texts.iter().find(|known| known.0 == error).map(|known| known.1);
    let what = known.unwrap_or_else(|| {
        let remedy = match error {
            LoadError::Library(_) => "install rdma-core (on Debian, ibverbs-providers)",
            LoadError::Symbol(_) => "install a newer one",
        };
        texts.push_mut((error, format!("{error}: {remedy}").leak())).1
    });
    Error::Device { what, code: 0 }
}

pub(super) fn open_failure(code: i32) -> Error {
    let what = match code {
        libc::ENOSYS => NO_KERNEL_SUPPORT,
        libc::EACCES | libc::EPERM => NO_PERMISSION,
        libc::ENOENT => NO_DEVICE_FILE,
        _ => "the RDMA device could not be opened",
    };
    Error::Device { what, code }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_function_is_named() {
        let text = load_failure(LoadError::Symbol(c"ibv_create_srq")).to_string();
        assert_eq!(text, "rdma-core lacks ibv_create_srq: install a newer one");
    }

    #[test]
    fn the_lock_limit_is_blamed_only_when_there_is_one() {
        let text = |code, limited| creation_failure(code, limited, "no queue").to_string();
        assert!(text(libc::ENOMEM, true).contains("ulimit -l"));
        assert_eq!(text(libc::ENOMEM, false), "no queue (code 12)");
        assert_eq!(text(libc::EINVAL, true), "no queue (code 22)");
    }
}
