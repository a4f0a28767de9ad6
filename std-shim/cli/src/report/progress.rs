//! A progress bar on standard error, shown only on a terminal.

use std::io::{self, IsTerminal, Write};

const WIDTH: usize = 24;
const ERASE_LINE: &str = "\r\x1b[K";

/// The bar lasts until this is dropped.
pub(crate) struct Bar(());

impl Bar {
    pub(crate) fn show(done: usize, total: usize, label: &str) -> Option<Self> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        (io::stderr().is_terminal() && !is_dumb).then(|| {
            let bar = "#".repeat(done * WIDTH / total);
            let _ = write!(io::stderr(), "[{bar:<WIDTH$}] {}/{total} {label}", done + 1);
            Self(())
        })
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
    }
}
