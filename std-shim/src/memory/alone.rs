//! Keeps apart the tests that affect, or look at, the whole process.

use std::process::Command;
use std::{env, thread};

/// Repeats the calling test in a process of its own, unless this is that one.
pub(super) fn has_run_alone() -> bool {
    env::var_os("TEST_IS_ALONE").is_none() && {
        let mut alone = Command::new(env::current_exe().unwrap());
        alone.args(["--exact", thread::current().name().unwrap()]);
        let output = alone.env("TEST_IS_ALONE", "1").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        true
    }
}
