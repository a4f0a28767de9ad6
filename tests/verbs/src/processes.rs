//! Peers that are processes of their own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cambric::{
    Atomic, AtomicOp, Buffer, Config, Error, Match, Options, Peer, Policy, RemoteRegion,
};
use cambric_tests::{Node, Rig, assert_pattern, linux, pattern};

use crate::choice::remote_auto;

/// Runs the current test again in a child process, in which this returns `None`.
pub fn this_test_again() -> Option<Command> {
    const ROLE: &str = "CAMBRIC_TEST_IS_CHILD";
    std::env::var_os(ROLE).is_none().then(|| {
        let mut command = Command::new(std::env::current_exe().expect("the test has a path"));
        let thread = std::thread::current();
        command.args(["--exact", thread.name().expect("a test's thread has its name")]);
        command.arg("--nocapture").env(ROLE, "1");
        command
    })
}

/// Operations of every kind wait on a peer when it is killed. A healthy peer is not disturbed.
pub fn every_operation_on_a_killed_process_ends_once(rdma: &Config) {
    const LEN: usize = 200_000;
    let rig = Rig::new(linux(rdma.clone()));
    let [node, healthy] = rig.nodes();
    let Some(mut command) = this_test_again() else {
        eprintln!("{} {}", node.address, node.expose(vec![0; LEN]).1);
        return rig.run_for(Duration::from_secs(60));
    };
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let (address, region) = line.split_once(' ').expect(&line);
    let (address, region) =
        (address.parse().expect(&line), region.parse::<RemoteRegion>().unwrap());

    let (endpoint, peer) = (node.endpoint, node.domain().insert(node.addresses, &address).unwrap());
    let (place, plain) = ((&region, 0), Options::new());
    let write = || node.domain().write(endpoint, peer, place, pattern(1, LEN), plain);
    write().unwrap();
    node.success();
    // Nothing receives this, so it is under way at the kill.
    let mut posted = vec![node.try_send(peer, Some(1), pattern(1, LEN).into(), plain).unwrap()];
    posted.push(node.receive(Match::tag(2).from(peer), 8));
    node.assert_quiet();

    child.kill().unwrap();
    child.wait().unwrap();
    node.configure(|options| options.policy.silence_timeout = Some(Duration::from_secs(2)));
    let add = Atomic::fetch(AtomicOp::Sum, &[1u64]);
    posted.push(write().unwrap());
    posted.push(node.domain().read(endpoint, peer, place, vec![0; LEN], plain).unwrap());
    posted.push(node.domain().atomic(endpoint, peer, place, add, Buffer::empty(), plain).unwrap());
    while !posted.is_empty() {
        let done = node.next();
        assert!(matches!(done.result, Err(Error::Peer(_))), "{done:?}");
        posted.swap_remove(posted.iter().position(|&it| it == done.operation).expect("only once"));
    }
    assert!(matches!(write().map_err(Error::from), Err(Error::Peer(_))));
    node.configure(|options| options.policy = Policy::DEFAULT);
    node.deliver(&healthy, LEN);
    node.await_empty_pools();
}

/// The peer is stopped for longer than a dial over RDMA may take. Numbered messages flow both ways
/// from first contact until both ends are on RDMA, and none may overtake another.
pub fn a_peer_that_is_stopped_at_first_contact_ends_up_on_rdma(rdma: &Config) {
    const STOP: Duration = Duration::from_secs(3);
    /// How many messages are under way at once.
    const WINDOW: u64 = 8;
    let rig = Rig::new(linux(remote_auto(rdma)));
    let [node] = rig.nodes();
    let is_on_rdma = |peer| {
        let route = node.domain().reach(node.endpoint, peer).unwrap();
        route.is_some_and(|route| route.name == rdma.transport.name())
    };
    // Its tag is its number, and its data says whether its sender was on RDMA.
    let send = |peer, number: u64| {
        let options = Options::new().quiet().data(is_on_rdma(peer).into());
        node.try_send(peer, Some(number), pattern(number, len_of(number)).into(), options).unwrap();
    };
    let Some(mut command) = this_test_again() else {
        eprintln!("{}", node.address);
        return (0..u64::MAX).for_each(|number| send(expect(&node, number).0, number));
    };
    let mut child = Killed(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let mut said = BufReader::new(child.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = said.next().unwrap().parse().unwrap();
    std::thread::spawn(move || said.for_each(|line| eprintln!("the peer: {line}")));
    child.signal(libc::SIGSTOP);
    let peer = node.domain().insert(node.addresses, &address).unwrap();
    (0..WINDOW).for_each(|number| send(peer, number));
    rig.run_for(STOP);
    child.signal(libc::SIGCONT);

    let (deadline, mut on_rdma) = (rig.now() + Duration::from_secs(30), 0);
    for number in 0.. {
        let is_peer_on_rdma = expect(&node, number).1;
        on_rdma = if is_peer_on_rdma && is_on_rdma(peer) { on_rdma + 1 } else { 0 };
        if on_rdma == 4 * WINDOW {
            break;
        }
        assert!(rig.now() < deadline, "it is still on UDP after {number} messages");
        send(peer, number + WINDOW);
    }
    assert_eq!(node.try_event(), None);
}

const LONGEST: usize = 200_000;

fn len_of(number: u64) -> usize {
    if number % 16 == 5 { LONGEST } else { [8, 20_000, 100][number as usize % 3] }
}

/// Checks that the next message has this number. Returns its sender, and whether that was on RDMA.
fn expect(node: &Node, number: u64) -> (Peer, bool) {
    node.receive(Match::any_tag(), LONGEST);
    let done = node.success();
    assert_eq!(done.tag, Some(number));
    assert_pattern(done.bytes(), number, len_of(number));
    (done.peer.expect("a message has a sender"), done.data == Some(1))
}

/// A child that does not outlive its test, even if it is stopped.
struct Killed(Child);

impl Killed {
    /// Stops or continues it, and waits until that has happened.
    #[allow(unsafe_code)]
    fn signal(&mut self, signal: i32) {
        // SAFETY: the id is the child's, which has not been waited for.
        unsafe {
            let id = self.0.id() as i32;
            assert_eq!(libc::kill(id, signal), 0);
            assert_eq!(libc::waitpid(id, &mut 0, libc::WUNTRACED | libc::WCONTINUED), id);
        }
    }
}

impl Drop for Killed {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
