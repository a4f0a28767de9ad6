//! A test's other processes, which are this program running the same test in another role.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, thread};

const MARK: &str = "says: ";

/// The words that this process was started with, if it is not the test itself.
pub(crate) fn role() -> Option<Vec<String>> {
    Some(env::var("SERVICE_TEST_ROLE").ok()?.split(' ').map(String::from).collect())
}

/// Tells the test a line.
pub(crate) fn say(line: impl std::fmt::Display) {
    println!("\n{MARK}{line}");
}

/// It is killed when dropped.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub(crate) fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
        command.env("SERVICE_TEST_ROLE", role).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// The next line that it [says](say).
    pub(crate) fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.strip_prefix(MARK)?.into())).expect("it has ended")
    }

    /// Gives it a line to read.
    pub(crate) fn prompt(&mut self) {
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
    }

    #[allow(unsafe_code)]
    pub(crate) fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
