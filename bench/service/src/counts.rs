//! Messages of 16 bytes between two nodes of one thread, for callgrind to count.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use cambric::{Config, Error, Match, Node, Peer, Transport};

use crate::{PATIENCE, Result};

const MESSAGE: &[u8; 16] = b"sixteen bytes...";
const WARM_UP: usize = 2000;

pub(crate) fn run(way: &str, messages: usize) -> Result {
    let config = Config::new(Transport::Shm);
    let (sender, receiver) = (Node::open(&config)?, Node::open(&config)?);
    let peer = sender.peer(&receiver.address())?;
    std::thread::scope(|scope| {
        let greeted = scope.spawn(|| receiver.receive_blocking(Match::tag(0), &mut [], PATIENCE));
        sender.send_blocking(peer, 0, &[], PATIENCE).and(greeted.join().expect("it ends"))
    })?;
    let pair = Pair { sender, receiver, peer };
    let mut pass: Box<dyn FnMut(usize) -> Result> = match way {
        "blocking" => Box::new(|messages| pair.by_blocking_calls(messages, 1)),
        "queued" => Box::new(|messages| pair.by_blocking_calls(messages, 20)),
        "futures" => pair.by_futures(1, |_| 0),
        "crowd" => pair.by_futures(1000, |_| 0),
        "tags" => pair.by_futures(1000, |task| task as u64),
        _ => return Err("count one of blocking, queued, futures, crowd and tags".into()),
    };
    pass(WARM_UP)?;
    counted_messages(&mut pass, messages)
}

#[inline(never)]
fn counted_messages(pass: &mut dyn FnMut(usize) -> Result, messages: usize) -> Result {
    std::hint::black_box(pass(messages))
}

struct Pair {
    sender: Node,
    receiver: Node,
    peer: Peer,
}

/// The least that an executor can be: a list of the tasks that were woken.
#[derive(Default)]
struct Executor {
    due: Mutex<VecDeque<usize>>,
    waker: OnceLock<Waker>,
}

struct Task(Arc<Executor>, usize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.schedule(self.1);
    }
}

/// What is in a function of this name is left out of the count.
#[inline(never)]
fn uncounted_executor<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(work())
}

impl Executor {
    fn schedule(&self, task: usize) {
        uncounted_executor(|| {
            self.due.lock().expect("nothing panics").push_back(task);
            self.waker.get().inspect(|waker| waker.wake_by_ref());
        });
    }

    fn next_due(&self) -> Option<usize> {
        uncounted_executor(|| self.due.lock().expect("nothing panics").pop_front())
    }
}

impl Pair {
    /// All but the first message of a burst have come before their receives.
    fn by_blocking_calls(&self, messages: usize, burst: usize) -> Result {
        let mut buffer = [0; 16];
        for _ in 0..messages / burst {
            for _ in 0..burst {
                self.sender.send_blocking(self.peer, 0, MESSAGE, PATIENCE)?;
            }
            for _ in 0..burst {
                self.receiver.receive_blocking(Match::tag(0), &mut buffer, PATIENCE)?;
                assert_eq!(&buffer, MESSAGE);
            }
        }
        Ok(())
    }

    /// Each task is asleep in its receive when a message comes, and the receiver's poller wakes it.
    fn by_futures(
        &self,
        tasks: usize,
        tag_of: fn(usize) -> u64,
    ) -> Box<dyn FnMut(usize) -> Result + '_> {
        let (executor, received) = (Arc::new(Executor::default()), Arc::new(AtomicUsize::new(0)));
        let task = |index| {
            let received = received.clone();
            let work: Pin<Box<dyn Future<Output = Error>>> = Box::pin(async move {
                let mut spare = Vec::new();
                loop {
                    match self.receiver.receive_into(Match::tag(tag_of(index)), spare).await {
                        Ok(message) => spare = message.bytes,
                        Err(error) => return error,
                    }
                    assert_eq!(spare, MESSAGE);
                    received.fetch_add(1, Ordering::Relaxed);
                }
            });
            (work, Waker::from(Arc::new(Task(executor.clone(), index))))
        };
        let mut tasks: Vec<_> = (0..tasks).map(task).collect();
        let mut sent = 0;
        (0..tasks.len()).for_each(|task| executor.schedule(task));
        Box::new(move |messages| {
            let goal = sent + messages;
            let run = poll_fn(|context| {
                executor.waker.get_or_init(|| context.waker().clone());
                while let Some(index) = executor.next_due() {
                    let (work, waker) = &mut tasks[index];
                    if let Poll::Ready(error) = work.as_mut().poll(&mut Context::from_waker(waker))
                    {
                        return Poll::Ready(Err(error));
                    }
                }
                if received.load(Ordering::Relaxed) == goal {
                    return Poll::Ready(Ok(()));
                } else if received.load(Ordering::Relaxed) == sent {
                    self.send(tag_of(sent % tasks.len()))?;
                    sent += 1;
                }
                Poll::Pending
            });
            Ok(self.receiver.block_on(run, PATIENCE)?)
        })
    }

    fn send(&self, tag: u64) -> std::result::Result<(), Error> {
        let mut send = std::pin::pin!(self.sender.send(self.peer, tag, MESSAGE));
        loop {
            if let Poll::Ready(sent) = send.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                return Ok(sent.map(drop)?);
            }
        }
    }
}
