//! `cambric decode`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use cambric::capture;

/// Prints a capture. The path `-` stands for standard input.
pub(crate) fn run(path: &Path) -> Result<(), String> {
    let printed = match path.to_str() {
        Some("-") => capture::decode(io::stdin().lock(), io::stdout().lock()),
        _ => File::open(path).and_then(|file| capture::decode(file, io::stdout().lock())),
    };
    match printed {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("{}: {error}", path.display()))
        }
        _ => Ok(()),
    }
}
