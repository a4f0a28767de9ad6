//! Peers that are processes of their own.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use cambric::{Atomic, AtomicOp, Buffer, Config, Error, Match, Options, Policy, RemoteRegion};
use cambric_tests::{Rig, linux, pattern};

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
