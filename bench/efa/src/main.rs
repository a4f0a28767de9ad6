//! Cambric's side of the race's instruction count on the software EFA.
//!
//! It is `cambric bench overhead`, except that the card catches up after each send, outside the
//! count. Otherwise the count would be of polls that wait for the card's thread.
#![allow(unsafe_code)]

use std::error::Error;
use std::time::Instant;

use cambric::{Buffer, Config, Domain, Match, Options, Peer, ReadyEndpoint, Transport};

const WARM_UP_MESSAGES: usize = 1000;

struct Pair {
    sender: (Domain, ReadyEndpoint),
    receiver: (Domain, ReadyEndpoint),
    peer: Peer,
    settle: extern "C" fn(),
}

impl Pair {
    #[inline(never)]
    fn messages(&mut self, source: &[u8], mut target: Buffer, count: usize) -> Buffer {
        let Self { sender: (sender, from), receiver: (receiver, to), peer, settle } = self;
        for _ in 0..count {
            let options = Options::new();
            receiver.receive(to.endpoint, Match::tag(1), target, options).expect("a receive posts");
            sender.inject(from.endpoint, *peer, 1, source, options).expect("a message leaves");
            target = loop {
                settle();
                receiver.poll();
                match receiver.next_completion(to.completions).expect("the queue is open") {
                    Some(done) => break done.result.map(|()| done.buffer).expect("it arrives"),
                    None => sender.poll(),
                }
            };
        }
        target
    }
}

/// Callgrind counts the instructions inside this function, which it knows by name.
#[inline(never)]
fn counted_messages(pair: &mut Pair, source: &[u8], target: Buffer, count: usize) -> Buffer {
    std::hint::black_box(pair.messages(source, target, count))
}

fn number_after(flag: &str) -> Result<usize, Box<dyn Error>> {
    let word = std::env::args().skip_while(|word| word != flag).nth(1);
    Ok(word.ok_or(format!("{flag} needs a number"))?.parse()?)
}

fn open() -> Result<(Domain, ReadyEndpoint), cambric::Error> {
    let mut domain = Domain::new()?;
    let own = domain.open(&Config::new(Transport::Efa))?;
    Ok((domain, own))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (size, count) = (number_after("--size")?, number_after("--count")?);
    // SAFETY: the name is a C string, and the software EFA exports it with this signature.
    let settle: Option<extern "C" fn()> = unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"soft_efa_settle".as_ptr()))
    };
    let settle = settle.ok_or("run this under with-soft-efa")?;
    let (mut sender, receiver) = (open()?, open()?);
    let peer = sender.0.insert(sender.1.addresses, &receiver.0.address(receiver.1.endpoint)?)?;
    let mut pair = Pair { sender, receiver, peer, settle };
    let target = pair.messages(&vec![1; size], vec![0; size].into(), WARM_UP_MESSAGES);

    let (source, start) = (Vec::from_iter((2..=u8::MAX).cycle().take(size)), Instant::now());
    let target = counted_messages(&mut pair, &source, target, count);
    let nanoseconds = start.elapsed().as_nanos() as f64 / count as f64;
    assert_eq!(target[..], source[..], "the data is damaged");
    println!(r#"{{"version":1,"results":[{{"value":{nanoseconds}}}]}}"#);
    // Neither domain could drain while the other is not polled.
    std::process::exit(0)
}
