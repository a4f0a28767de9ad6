//! Arguments that several of an endpoint's calls take: a connection's data, and an option's value.

use cambric::PrivateData;

use crate::abi::*;
use crate::status::{Errno, Required, Result};

/// fi_cm(3) has what does not fit cut off.
pub(super) fn private_data<'a>(data: Void, len: usize) -> Result<&'a [u8]> {
    if len > PrivateData::MAX_LEN {
        log::warn!("connection data is cut to FI_OPT_CM_DATA_SIZE");
    }
    data.slice(len.min(PrivateData::MAX_LEN)).required()
}

/// The value of an `fi_setopt`.
pub(super) fn given<T: Copy>(value: Void, len: usize) -> Result<T> {
    value.cast().get().filter(|_| len == size_of::<T>()).copied().ok_or(Errno::INVALID)
}

/// Answers an `fi_getopt`.
pub(super) fn answer<T>(found: Option<T>, value: Void, len: Ptr<usize>) -> Result {
    let found = found.ok_or(Errno(libc::ENOPROTOOPT))?;
    if std::mem::replace(len.get_mut().required()?, size_of::<T>()) < size_of::<T>() {
        return Err(Errno(FI_ETOOSMALL));
    }
    value.cast().put(found);
    Ok(())
}
