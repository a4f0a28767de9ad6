//! A peer process, seen from the test that gives it orders.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use crate::order::{Order, Reply};

const PATIENCE: Duration = Duration::from_secs(30);

/// What a peer process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Software {
    /// Cambric, working the rings.
    CambricRings,
    /// Cambric, making verbs calls.
    CambricVerbs,
    /// libfabric 2.6, from conda-forge.
    Libfabric2,
    /// libfabric 1.17, from Debian.
    Libfabric1,
}

/// Which of RDMA read and write the software EFA offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rdma {
    /// Neither, so everything travels in packets.
    Off,
    /// Read alone, like the second generation of EFA.
    Read,
    /// Both.
    On,
}

fn setting(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("{name} is not set: run `make test-efa`"))
}

impl Software {
    /// Whether it is one of the two kinds of Cambric.
    pub fn is_cambric(self) -> bool {
        matches!(self, Self::CambricRings | Self::CambricVerbs)
    }

    /// The command that starts it on host number `host` of this thread's own fabric.
    pub fn command(self, host: u8, rdma: Rdma) -> Command {
        let program = if self.is_cambric() { "CAMBRIC_PEER" } else { "LIBFABRIC_PEER" };
        let mut command = Command::new(setting(program));
        command.env("SOFT_EFA_FABRIC", format!("{}-{:?}", process::id(), thread::current().id()));
        let switch = |on: bool| if on { "1" } else { "0" };
        command.env("SOFT_EFA_HOST", host.to_string()).envs([
            ("SOFT_EFA_READ", switch(rdma != Rdma::Off)),
            ("SOFT_EFA_WRITE", switch(rdma == Rdma::On)),
            ("FI_EFA_USE_DEVICE_RDMA", switch(rdma != Rdma::Off)),
            ("FI_PROVIDER", "efa"),
        ]);
        match self {
            Self::Libfabric2 => command.env("LD_LIBRARY_PATH", setting("LIBFABRIC_2_DIR")),
            Self::CambricRings => command.env("SOFT_EFA_CALLS", "0"),
            Self::CambricVerbs => command.env("SOFT_EFA_RINGS", "0"),
            Self::Libfabric1 => &mut command,
        };
        command
    }

    /// What it answers to `insert`: libfabric's version, or 0.
    fn version(self) -> u64 {
        match self {
            Self::CambricRings | Self::CambricVerbs => 0,
            Self::Libfabric2 => 2 << 16 | 6,
            Self::Libfabric1 => 1 << 16 | 17,
        }
    }
}

/// A running peer. Dropping it ends the process.
pub struct Peer {
    /// What it is.
    pub software: Software,
    process: Child,
    lines: Receiver<String>,
    replies: HashMap<u64, Result<Reply, String>>,
    last_id: u64,
}

impl Peer {
    /// Starts two peers on different hosts, each knowing the other's address.
    pub fn pair(first: Software, second: Software, rdma: Rdma) -> [Self; 2] {
        Self::pair_with(first, second, rdma, |_, _| ())
    }

    /// As [`pair`](Self::pair), after `adjust` has seen each one's command.
    pub fn pair_with(
        first: Software,
        second: Software,
        rdma: Rdma,
        adjust: impl Fn(Software, &mut Command),
    ) -> [Self; 2] {
        let [mut a, mut b] = [(first, 1), (second, 2)].map(|(software, host)| {
            let mut command = software.command(host, rdma);
            adjust(software, &mut command);
            Self::start(software, command)
        });
        a.meet(&mut b);
        b.meet(&mut a);
        [a, b]
    }

    /// Runs `command`, which starts `software`.
    pub fn start(software: Software, mut command: Command) -> Self {
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Self { software, process, lines, replies: HashMap::new(), last_id: 0 }
    }

    /// Makes `other` the peer of every later order.
    pub fn meet(&mut self, other: &mut Self) {
        let [len, seed, tag, data] = other.run(Order::new("address", 0));
        let [version, ..] = self.run(Order { seed, tag, data, ..Order::new("insert", len) });
        assert_eq!(version, self.software.version(), "this is not {:?}", self.software);
    }

    /// Gives an order, and returns it with its id.
    pub fn post<'a>(&mut self, order: Order<'a>) -> Order<'a> {
        self.last_id += 1;
        let order = Order { id: self.last_id, ..order };
        let input = self.process.stdin.as_mut().expect("it is piped");
        let written = input.write_all(order.to_string().as_bytes());
        written.unwrap_or_else(|_| panic!("{:?} has ended", self.software));
        order
    }

    /// Waits for an order to end, well or not.
    pub fn outcome(&mut self, order: Order<'_>) -> Result<Reply, String> {
        loop {
            if let Some(outcome) = self.replies.remove(&order.id) {
                return outcome;
            }
            let line = self.lines.recv_timeout(PATIENCE);
            let line = line.unwrap_or_else(|why| panic!("{:?}: {why}: {order:x?}", self.software));
            let (id, outcome) = parse(&line).unwrap_or_else(|| panic!("odd reply: {line}"));
            assert!(self.replies.insert(id, outcome).is_none(), "a second reply: {line}");
        }
    }

    /// Waits for an order to end well.
    pub fn finish(&mut self, order: Order<'_>) -> Reply {
        self.outcome(order).unwrap_or_else(|why| panic!("{:?}: {why}: {order:x?}", self.software))
    }

    /// Gives an order and waits for it to end well.
    pub fn run(&mut self, order: Order<'_>) -> Reply {
        let order = self.post(order);
        self.finish(order)
    }

    /// How many orders have ended by now, without their outcome being asked for.
    pub fn unclaimed_replies(&mut self) -> usize {
        self.replies.extend(self.lines.try_iter().filter_map(|line| parse(&line)));
        self.replies.len()
    }

    /// Repeats an order until its reply is `expected`, for effects that follow a completion.
    pub fn await_reply(&mut self, order: Order<'_>, expected: Reply) {
        let deadline = Instant::now() + PATIENCE;
        while self.run(order) != expected {
            assert!(Instant::now() < deadline, "{:?} never agreed: {order:x?}", self.software);
        }
    }

    /// Lets the process close its endpoint and exit, and says whether it did so cleanly.
    pub fn stop(&mut self) -> bool {
        drop(self.process.stdin.take());
        while self.lines.recv_timeout(PATIENCE).is_ok() {}
        let deadline = Instant::now() + Duration::from_secs(5);
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.kill()
    }

    /// Kills the process, and says whether it had already exited cleanly.
    pub fn kill(&mut self) -> bool {
        _ = self.process.kill();
        self.process.wait().is_ok_and(|status| status.success())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.stop();
    }
}

fn parse(line: &str) -> Option<(u64, Result<Reply, String>)> {
    let number = |word| u64::from_str_radix(word, 16).ok();
    let (id, rest) = line.split_once(' ')?;
    let outcome = match rest.split_once(' ')? {
        ("ok", rest) => {
            Ok(rest.split(' ').map(number).collect::<Option<Vec<_>>>()?.try_into().ok()?)
        }
        (_, reason) => Err(reason.to_owned()),
    };
    Some((number(id)?, outcome))
}
