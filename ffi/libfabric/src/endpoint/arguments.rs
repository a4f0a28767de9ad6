//! What active and passive endpoints share: a connection's data, and the answer to `fi_getopt`.

use cambric::PrivateData;

use crate::abi::*;
use crate::status::{Errno, Required, Result};

pub(super) fn private_data<'a>(data: Void, len: usize) -> Result<&'a [u8]> {
    if len > PrivateData::MAX_LEN {
        return Err(Errno::INVALID.because("connection data is longer than FI_OPT_CM_DATA_SIZE"));
    }
    data.slice(len).required()
}

pub(super) fn answer<T>(found: Option<T>, value: Void, len: Ptr<usize>) -> Result {
    let found = found.ok_or(Errno(libc::ENOPROTOOPT))?;
    if std::mem::replace(len.get_mut().required()?, size_of::<T>()) < size_of::<T>() {
        return Err(Errno(FI_ETOOSMALL));
    }
    value.cast().put(found);
    Ok(())
}
