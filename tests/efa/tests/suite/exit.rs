//! A process that exits with its endpoint open.

use std::io::{BufRead, BufReader};
use std::process::{self, Stdio};
use std::time::Duration;
use std::{env, thread};

use cambric::{Config, Match, Node, Transport};
use cambric_tests_verbs::processes::this_test_again;

const PATIENCE: Duration = Duration::from_secs(10);
/// More than the receiver has buffers for, so the card refuses some until it polls.
const COUNT: u64 = 24;

#[test]
fn completed_sends_arrive_though_the_receiver_was_not_ready() {
    exit_with_sends_under_way(crate::efa(true), 4);
}

#[test]
fn so_do_messages_of_several_packets_by_verbs_calls() {
    exit_with_sends_under_way(crate::efa(false), 20_000);
}

#[test]
fn so_do_those_under_auto() {
    let mut config = Config::loopback(Transport::Auto);
    config.shared_memory = false;
    exit_with_sends_under_way(config, 20_000);
}

fn exit_with_sends_under_way(mut config: Config, len: usize) {
    config.efa.send_depth = 512;
    config.efa.receive_depth = 8;
    let node = Node::open(&config).unwrap();
    let Some(mut command) = this_test_again() else {
        let peer = node.peer(&env::var("RECEIVER").unwrap().parse().unwrap()).unwrap();
        node.send_blocking(peer, 0, b"hello", PATIENCE).unwrap();
        node.receive_blocking(Match::tag(0), &mut [], PATIENCE).unwrap();
        for tag in 1..=COUNT {
            node.send_blocking(peer, tag, &vec![tag as u8; len], PATIENCE).unwrap();
        }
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
    for tag in 1..=COUNT {
        let message = receive();
        assert!(message.tag == tag && message.bytes == vec![tag as u8; len], "message {tag}");
    }
    assert!(sender.wait().unwrap().success());
}
