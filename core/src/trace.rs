//! Log lines: to `log` on Linux, and to `defmt` on bare metal.

/// A line at this level. The format must suit both, so it has only `{}`, `{:?}` and `{:016x}`.
macro_rules! log {
    ($level:ident, $format:literal $(, $value:expr)*) => {{
        #[cfg(feature = "log")]
        ::log::$level!($format $(, $value)*);
        #[cfg(all(feature = "defmt", not(feature = "log")))]
        defmt::$level!($format $(, $value)*);
        $(let _ = &$value;)*
    }};
}
pub(crate) use log;
