//! The engine's matching, against two plain lists that are searched from the front.

use cambric_core::{Error, Match, Operation, Options};
use cambric_tests::{Link, Node, Rig, Simulated};

#[derive(Clone, Copy, Debug)]
struct Message {
    id: u64,
    tag: Option<u64>,
    sender: usize,
}

#[derive(Clone, Copy, Debug)]
struct Wish {
    tag: Option<u64>,
    ignore: u64,
    sender: Option<usize>,
}

impl Wish {
    fn accepts(&self, message: &Message) -> bool {
        let significant = |tag: Option<u64>| tag.map(|tag| tag & !self.ignore);
        significant(self.tag) == significant(message.tag)
            && self.sender.is_none_or(|sender| sender == message.sender)
    }
}

struct Trial {
    rig: Rig,
    receiver: Node,
    senders: [Node; 3],
    random: fastrand::Rng,
    /// Few masks use the index. Many overflow it.
    masks: Vec<u64>,
    tags: u64,
    posted: Vec<(Wish, Operation)>,
    unexpected: Vec<Message>,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let (rig, mut random) =
            (Rig::new(Simulated::seeded(Link::ORDERED, seed)), fastrand::Rng::with_seed(seed));
        let masks =
            (0..[0, 2, 20][seed as usize % 3]).map(|_| random.u64(..) & random.u64(..)).collect();
        let ([receiver], senders, tags) = (rig.nodes(), rig.nodes(), 1 << random.u32(2..9));
        Self { rig, receiver, senders, random, masks, tags, posted: vec![], unexpected: vec![] }
    }

    fn tag(&mut self) -> Option<u64> {
        (self.random.u8(..10) > 0).then(|| self.random.u64(..self.tags))
    }

    fn wish(&mut self) -> (Wish, Match) {
        let mask = self.random.choice(&self.masks).filter(|_| self.random.bool());
        let (ignore, sender) = (mask.map_or(0, |&mask| mask), self.random.usize(..9));
        let wish = Wish { tag: self.tag(), ignore, sender: (sender < 3).then_some(sender) };
        let any = wish.tag.map_or(Match::untagged(), |tag| Match::tag(tag).ignoring(ignore));
        (
            wish,
            wish.sender.map_or(any, |sender| any.from(self.receiver.peer(&self.senders[sender]))),
        )
    }

    fn take_unexpected(&mut self, wish: &Wish) -> Option<Message> {
        let oldest = self.unexpected.iter().position(|message| wish.accepts(message))?;
        Some(self.unexpected.remove(oldest))
    }

    fn expect(&self, expected: Option<(Operation, Message)>) {
        let found = self.receiver.try_next().map(|got| (got.operation, got.data, got.tag));
        assert_eq!(
            found,
            expected.map(|(receive, message)| (receive, Some(message.id), message.tag))
        );
    }

    fn send(&mut self, id: u64) {
        let message = Message { id, tag: self.tag(), sender: self.random.usize(..3) };
        let sender = &self.senders[message.sender];
        sender
            .try_inject(sender.peer(&self.receiver), message.tag, &[], Options::new().data(id))
            .unwrap();
        self.rig.run_for(std::time::Duration::from_micros(200));
        let oldest = self.posted.iter().position(|(wish, _)| wish.accepts(&message));
        let receive = oldest.map(|oldest| self.posted.remove(oldest).1);
        self.unexpected.extend(receive.is_none().then_some(message));
        self.expect(receive.map(|receive| (receive, message)));
    }

    fn receive(&mut self) {
        let (wish, wanted) = self.wish();
        let (receive, message) = (self.receiver.receive(wanted, 0), self.take_unexpected(&wish));
        self.posted.extend(message.is_none().then_some((wish, receive)));
        self.expect(message.map(|message| (receive, message)));
    }

    fn claim_and_discard(&mut self) {
        let (wish, wanted) = self.wish();
        let claimed = self.receiver.domain().claim(self.receiver.endpoint, wanted).unwrap();
        let expected = self.take_unexpected(&wish).map(|message| message.id);
        assert_eq!(claimed.and_then(|(_, message)| message.data), expected);
        claimed.into_iter().for_each(|(claim, _)| self.receiver.domain().discard(claim).unwrap());
    }

    fn cancel(&mut self) {
        if let Some(any) = self.random.choice(0..self.posted.len()) {
            assert!(self.receiver.domain().cancel(self.posted.remove(any).1));
            assert_eq!(self.receiver.failure(), Error::Cancelled);
        }
    }
}

#[test]
fn matching_agrees_with_plain_lists() {
    for seed in 0..60 {
        let mut trial = Trial::new(seed);
        for step in 0..1500 {
            // Each side leads in turn, so that both queues grow long and empty again.
            let share_of_sends = if step / 250 % 2 == 0 { 20 } else { 70 };
            match trial.random.u8(..100) {
                chance if chance < share_of_sends => trial.send(step),
                ..90 => trial.receive(),
                90..95 => trial.claim_and_discard(),
                _ => trial.cancel(),
            }
        }
    }
}
