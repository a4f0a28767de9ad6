//! A protocol of one's own, tested on the simulator: a client that fails over between replicas.
//!
//! The protocol is written for any device. Each seed kills a replica at another moment, on a network
//! that delays and reorders, and a seed that fails does so in the same way every time.

use std::time::Duration;

use cambric_core::{
    Domain, Error, Instant, Limits, Match, OperationKind, Options, Peer, ReadyEndpoint, Wait,
};
use cambric_hal::Device;
use cambric_hal_sim::{Conditions, Heap, Network, Profile};

const REQUESTS: u64 = 20;
const PATIENCE: Duration = Duration::from_millis(50);

struct Member<D> {
    domain: Domain<D>,
    own: ReadyEndpoint,
}

impl<D: Device> Member<D> {
    fn new(device: D, seed: u64) -> Result<Self, Error> {
        let mut domain = Domain::new(Heap::leak(), &Limits::SMALL, seed.into())?;
        Ok(Self { own: domain.open_ready(device)?, domain })
    }

    /// Answers each request with the square of its tag.
    fn serve(&mut self, now: Instant) -> Result<(), Error> {
        let Self { domain, own } = self;
        domain.poll(now, 64);
        while let Some((claim, request)) = domain.claim(own.endpoint, Match::any_tag())? {
            domain.discard(claim)?;
            let square = request.tag.unwrap_or(0).pow(2).to_le_bytes();
            domain.inject(own.endpoint, request.peer, request.tag, &square, Options::new())?;
        }
        Ok(())
    }
}

struct Client<D> {
    member: Member<D>,
    /// The one in use is first.
    replicas: Vec<Peer>,
    answers: Vec<u64>,
    failovers: u32,
}

impl<D: Device> Client<D> {
    fn ask(&mut self, now: Instant) -> Result<(), Error> {
        let Member { domain, own } = &mut self.member;
        let (tag, replica) = (self.answers.len() as u64, self.replicas[0]);
        let options = Options::new().deadline(now + PATIENCE);
        domain.receive(own.endpoint, Match::tag(tag).from(replica), vec![0; 8], options)?;
        match domain.inject(own.endpoint, replica, tag, &[], options) {
            // The receive fails too, and that is where failure is dealt with.
            Err(Error::Peer(_)) => Ok(()),
            sent => sent,
        }
    }

    fn advance(&mut self, now: Instant) -> Result<(), Error> {
        self.member.domain.poll(now, 64);
        while let Some(done) = self.member.domain.next_completion(self.member.own.completions)? {
            match (done.kind, done.result, done.bytes().try_into()) {
                (OperationKind::Receive, Ok(()), Ok(bytes)) => {
                    self.answers.push(u64::from_le_bytes(bytes))
                }
                (OperationKind::Receive, ..) => {
                    self.replicas.rotate_left(1);
                    self.failovers += 1;
                }
                _ => continue,
            }
            self.ask(now)?;
        }
        Ok(())
    }
}

/// Returns how often the client failed over.
fn run(seed: u64) -> Result<u32, Error> {
    let network = Network::new(seed);
    network.set_conditions(Conditions::ROUGH);
    let start = |node| Member::new(network.reliable(node, Profile::EFA), seed * 3 + node);
    let (mut member, mut replicas) = (start(0)?, vec![start(1)?, start(2)?]);
    let addresses = replicas.iter().map(|it| it.domain.address(it.own.endpoint));
    let peers = addresses.map(|address| member.domain.insert(member.own.addresses, &address?));
    let peers = peers.collect::<Result<_, _>>()?;
    let mut client = Client { member, replicas: peers, answers: Vec::new(), failovers: 0 };

    client.ask(network.now())?;
    while (client.answers.len() as u64) < REQUESTS {
        if replicas.len() == 2 && client.answers.len() as u64 >= seed % (REQUESTS - 1) {
            if seed.is_multiple_of(2) {
                network.kill(1)
            } else {
                network.power_off(1)
            }
            replicas.remove(0);
        }
        client.advance(network.now())?;
        replicas.iter_mut().try_for_each(|replica| replica.serve(network.now()))?;
        let members = replicas.iter_mut().chain([&mut client.member]);
        if let Some(Wait::Until(time)) = members.map(|it| it.domain.prepare_wait()).min() {
            assert!(network.step(time), "seed {seed} hangs");
        }
    }
    let squares = (0..REQUESTS).map(|number| number * number);
    assert!(client.answers.iter().copied().eq(squares), "seed {seed}: {:?}", client.answers);
    Ok(client.failovers)
}

fn main() -> Result<(), Error> {
    let failovers: Vec<u32> = (0..200).map(run).collect::<Result<_, _>>()?;
    let survivors = failovers.iter().filter(|&&count| count > 0).count();
    println!("{survivors} of {} runs failed over, and every answer was right", failovers.len());
    Ok(())
}
