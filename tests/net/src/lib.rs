//! The two ends of the network tests: a client, and the echo server that it starts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cambric::{
    Address, Completion, Config, Domain, EndpointOptions, Error, Match, OperationKind, Options,
    Peer, PeerFault, ReadyEndpoint, Stats,
};

/// How long anything may take before it counts as a hang.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The longest request.
pub const LONGEST: usize = 8 << 20;

/// One endpoint in a domain of its own.
pub struct Station {
    /// The domain.
    pub domain: Domain,
    /// The endpoint.
    pub own: ReadyEndpoint,
    requests: u8,
}

impl Station {
    /// Opens the endpoint.
    pub fn open(config: &Config) -> Self {
        let mut domain = Domain::new().unwrap();
        Self { own: domain.open(config).unwrap(), domain, requests: 0 }
    }

    /// Changes the endpoint's settings.
    pub fn configure(&mut self, change: impl FnOnce(&mut EndpointOptions)) {
        let mut options = self.domain.options(self.own.endpoint).unwrap();
        change(&mut options);
        self.domain.set_options(self.own.endpoint, options).unwrap();
    }

    /// Sets the silence timeout, and lets a peer that has failed be dialled again at once.
    pub fn set_silence_timeout(&mut self, timeout: Option<Duration>) {
        self.configure(|it| {
            (it.policy.silence_timeout, it.retry_after) = (timeout, Duration::ZERO)
        });
    }

    /// Inserts an address.
    pub fn insert(&mut self, address: Address) -> Peer {
        self.domain.insert(self.own.addresses, &address).unwrap()
    }

    /// The name of the route to a peer that it has talked to.
    pub fn route(&mut self, peer: Peer) -> &'static str {
        self.domain.reach(self.own.endpoint, peer).unwrap().expect("a route").name
    }

    /// The endpoint's statistics.
    pub fn stats(&self) -> Stats {
        self.domain.stats(self.own.endpoint).unwrap()
    }

    /// Has a server send `len` bytes back, and checks them.
    pub fn echo(&mut self, server: Peer, len: usize) -> Result<(), Error> {
        self.request(server, len, Duration::ZERO)?;
        self.reply()
    }

    /// Asks a server to send `len` bytes back, after `delay` without polling.
    pub fn request(&mut self, server: Peer, len: usize, delay: Duration) -> Result<(), Error> {
        self.requests = self.requests.wrapping_add(1);
        let (endpoint, tag) = (self.own.endpoint, delay.as_millis() as u64);
        let bytes = self.pattern(len);
        self.domain.send(endpoint, server, tag, bytes, Options::new())?;
        self.domain.receive(
            endpoint,
            Match::tag(tag).from(server),
            vec![0; len],
            Options::new(),
        )?;
        Ok(())
    }

    /// Waits for both halves of a request to end, and checks what came back.
    pub fn reply(&mut self) -> Result<(), Error> {
        let first = self.next();
        if first.result.is_err() {
            // No answer will come to a request that was lost, and a send fails with its peer.
            let pending: Vec<_> = self.domain.pending(self.own.endpoint).unwrap().collect();
            pending.iter().for_each(|it| _ = self.domain.cancel(it.operation));
        }
        [first, self.next()].into_iter().try_for_each(|done| {
            let is_right = done.kind != OperationKind::Receive
                || done.bytes() == self.pattern(done.buffer.len());
            done.result.map(|()| assert!(is_right, "the reply differs from the request"))
        })
    }

    /// Polls for this long, and checks that no receive completes.
    pub fn assert_no_reply_for(&mut self, time: Duration) {
        let endpoint = self.own.endpoint;
        let ended = self.domain.wait_for(time, |domain| {
            Ok(domain.pending(endpoint)?.all(|it| it.kind != OperationKind::Receive).then_some(()))
        });
        assert_eq!(ended, Err(Error::TimedOut));
    }

    fn next(&mut self) -> Completion {
        self.domain.wait_completion(self.own.completions, PATIENCE).expect("no hang")
    }

    fn pattern(&self, len: usize) -> Vec<u8> {
        (0..len).map(|at| (at % 251) as u8 ^ self.requests).collect()
    }

    /// Sends every message back. Its tag is the milliseconds to let pass first, without polling.
    pub fn serve(&mut self) -> ! {
        let ReadyEndpoint { endpoint, completions, .. } = self.own;
        let mut room = vec![0; LONGEST].into();
        loop {
            self.domain.receive(endpoint, Match::any_tag(), room, Options::new()).unwrap();
            let request = loop {
                match self.domain.wait_completion(completions, PATIENCE) {
                    Ok(done) if done.kind == OperationKind::Receive => break done,
                    _ => {}
                }
            };
            if let (Ok(()), Some(client), Some(tag)) = (request.result, request.peer, request.tag) {
                std::thread::sleep(Duration::from_millis(tag));
                let mut answer = || {
                    self.domain.send(
                        endpoint,
                        client,
                        tag,
                        request.bytes().to_vec(),
                        Options::new(),
                    )
                };
                // The client may have left, or have missed an earlier answer.
                if answer().is_err_and(|refused| refused.error == PeerFault::Lost.into()) {
                    let _ = answer();
                }
            }
            room = request.buffer;
        }
    }
}

/// A server in a process of its own, which is killed when this is dropped.
pub struct Server {
    /// Its address.
    pub address: Address,
    /// Its process.
    pub process: Child,
}

impl Server {
    /// Runs `cambric-net-peer`, which is at `program`, with only these `CAMBRIC_*` variables.
    pub fn start(program: &str, settings: &[(&str, &str)]) -> Self {
        Self::start_by(Command::new(program), settings)
    }

    /// The same, by a command that runs it.
    pub fn start_by(mut command: Command, settings: &[(&str, &str)]) -> Self {
        let variables = settings.iter().map(|(name, value)| (format!("CAMBRIC_{name}"), value));
        command.env_clear().envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().expect("the server starts");
        let mut line = String::new();
        let read = BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line);
        let address = read.ok().and_then(|_| line.parse().ok());
        Self { address: address.expect("the server prints its address"), process }
    }

    /// What a client knows that was told only `IP:PORT`.
    pub fn well_known(&self) -> Address {
        Address::new(self.address.identity())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
