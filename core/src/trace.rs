//! One line for each change of state: to `log` on Linux, and to `defmt` on bare metal.

/// The format must suit both, so it has only `{}` and `{:?}`.
macro_rules! trace {
    ($format:literal $(, $value:expr)*) => {{
        #[cfg(feature = "log")]
        log::trace!($format $(, $value)*);
        #[cfg(all(feature = "defmt", not(feature = "log")))]
        defmt::trace!($format $(, $value)*);
        $(let _ = &$value;)*
    }};
}
pub(crate) use trace;
