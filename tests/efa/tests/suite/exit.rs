//! A process that exits with its endpoint open.

use std::io::{BufRead, BufReader};
use std::process::{self, Stdio};
use std::time::Duration;
use std::{env, thread};

use cambric::{Match, Node};
use cambric_tests_verbs::processes::this_test_again;

const PATIENCE: Duration = Duration::from_secs(10);
/// More than the receiver has buffers for, so the card refuses some until it polls.
const COUNT: u64 = 24;

#[test]
fn completed_sends_arrive_though_the_receiver_was_not_ready() {
    let mut config = crate::efa(true);
    config.efa.receive_depth = 8;
    let node = Node::open(&config).unwrap();
    let Some(mut command) = this_test_again() else {
        let peer = node.peer(&env::var("RECEIVER").unwrap().parse().unwrap()).unwrap();
        node.send_blocking(peer, 0, b"hello", PATIENCE).unwrap();
        node.receive_blocking(Match::tag(0), &mut [], PATIENCE).unwrap();
        (1..=COUNT).for_each(|tag| node.send_blocking(peer, tag, b"sent", PATIENCE).unwrap());
        eprintln!("exiting");
        process::exit(0);
    };
    command.env("RECEIVER", node.address().to_string()).stderr(Stdio::piped());
    let mut sender = command.spawn().unwrap();
    let receive = || node.block_on(node.receive(Match::any_tag()), PATIENCE).unwrap();
    node.send_blocking(receive().from, 0, &[], PATIENCE).unwrap();

    let mut lines = BufReader::new(sender.stderr.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "exiting");
    // Time for an exit that does not wait to finish.
    thread::sleep(Duration::from_millis(200));
    (1..=COUNT).for_each(|tag| assert_eq!(receive().tag, tag));
    assert!(sender.wait().unwrap().success());
}
