//! Bindings to libibverbs and libefa, opened at run time.
