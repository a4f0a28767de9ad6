//! The far end, when it is a child of this process.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{self, Child, Command, Stdio};
use std::{env, thread};

use cambric::{Address, Transport};

/// It runs until this is dropped, or this process dies.
pub(super) struct FarEnd(Child);

impl FarEnd {
    pub(super) fn start(
        transport: Transport,
        cpus: Option<[usize; 2]>,
    ) -> Result<(Self, Address), String> {
        let cannot_start = |error| format!("cannot start the far end: {error}");
        let mut command = Command::new(env::current_exe().map_err(cannot_start)?);
        command.args(["bench", "--child", "--transport", transport.name()]);
        command.args(cpus.map(|[near, far]| format!("--cpus={near},{far}")));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut far_end = Self(command.spawn().map_err(cannot_start)?);
        let Ok(address) = lines(far_end.0.stdout.as_mut()).next().unwrap_or_default().parse()
        else {
            // Warnings may come before the cause.
            let why = lines(far_end.0.stderr.as_mut()).last().unwrap_or_default();
            return Err(why.strip_prefix("cambric: ").unwrap_or("the far end died").into());
        };
        Ok((far_end, address))
    }
}

fn lines(pipe: Option<impl Read>) -> impl Iterator<Item = String> {
    pipe.into_iter().flat_map(|pipe| BufReader::new(pipe).lines()).map_while(Result::ok)
}

impl Drop for FarEnd {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// In the child: exit when the parent's end of standard input closes.
pub(super) fn end_with_parent() {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });
}
