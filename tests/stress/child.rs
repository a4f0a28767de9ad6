//! This program, started again in a role.

use std::io::{BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use cambric::{Address, Transport};

use crate::station::PATIENCE;
use crate::system::{self, Footprint};

/// A process that is killed when this is dropped, or when its parent dies.
pub(crate) struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub(crate) fn start(role: &str, transport: Transport, arguments: &[&str]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--as", role, &transport.to_string()]).args(arguments);
        system::end_with_parent(&mut command);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    /// Starts an echo server, and returns its address too.
    pub(crate) fn echo(transport: Transport, flags: &[&str]) -> (Self, Address) {
        let mut child = Self::start("echo", transport, flags);
        let address = child.line().parse().unwrap();
        (child, address)
    }

    /// The next line that it prints.
    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.output.read_line(&mut line).unwrap(), 0, "a child ended early");
        line.trim_end().into()
    }

    pub(crate) fn tell(&mut self, text: &str) {
        self.process.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Closes its input, which asks it to finish.
    pub(crate) fn dismiss(&mut self) {
        self.process.stdin = None;
    }

    pub(crate) fn signal(&self, signal: i32) {
        system::signal(self.process.id(), signal);
    }

    pub(crate) fn footprint(&self) -> Footprint {
        Footprint::of(self.process.id())
    }

    /// How it ended, unless it outlasts `patience`.
    pub(crate) fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.process.try_wait().unwrap() {
                None if start.elapsed() < patience => {}
                status => return status,
            }
            let pause =
                (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20));
            std::thread::sleep(pause);
        }
    }

    /// Dismisses it, and checks that it ends well.
    #[track_caller]
    pub(crate) fn finish(mut self) {
        self.dismiss();
        let status = self.wait(PATIENCE);
        assert!(status.is_some_and(|status| status.success()), "a child ended with {status:?}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
