//! Peers that are killed, and children that are forked.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use cambric_hal::{Access, Device, Direction, Error, PeerFault, Policy, Registration, Transfer};
use cambric_tests_verbs::processes::this_test_again;

use super::node::{ACCEPTED, DIALLED, Node, WRITE, config, noise, run, until};

/// Makes 4 transfers, kills their target and starts 16 more. The target itself gets `None`.
fn outlive_target(direction: Direction) -> Option<(Node, Transfer)> {
    const LEN: usize = 1 << 16;
    let mut node = Node::new(&config());
    let region = node.register(noise(1, LEN), Access::all());
    let Some(mut command) = this_test_again() else {
        let Registration { remote_key, remote_address, .. } = region.keys;
        eprintln!("{} {remote_key} {remote_address}", node.device.address());
        until(|| !node.poll().heard.down.is_empty());
        return None;
    };
    let mut peer = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(peer.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let words: Vec<_> = line.split(' ').collect();
    let [remote_key, remote_address] = [1, 2].map(|at| words[at].parse().expect(&line));
    let target = Registration::new(0, (remote_key, remote_address));

    // With no silence timeout, only the connection can tell of the death.
    let mut policy = Policy::DEFAULT;
    policy.silence_timeout = None;
    let mut impatient = config();
    impatient.connections.ack_timeout = Some(Duration::from_millis(300));
    impatient.connections.retries = 3;
    node = Node::new(&impatient);
    node.device.set_policy(policy);
    let transfer =
        node.register(noise(1, LEN), Access::empty()).transfer(direction, target, 0, LEN);
    node.device.open(DIALLED, &words[0].parse().unwrap()).unwrap();
    (0..4).for_each(|token| until(|| node.poll().start(DIALLED, transfer, token).is_ok()));
    until(|| node.poll().heard.done.len() == 4);

    peer.kill().unwrap();
    peer.wait().unwrap();
    (4..20).for_each(|token| node.start(DIALLED, transfer, token).unwrap());
    Some((node, transfer))
}

/// A read can be made again, so the link alone judges the peer.
#[test]
fn reads_that_the_card_gives_up_are_left_to_packets() {
    let Some((mut node, read)) = outlive_target(Direction::Read) else { return };
    until(|| node.poll().heard.done.len() == 20);
    let declined: Vec<_> = (4..20).map(|token| (token, Err(Transfer::DECLINED))).collect();
    assert_eq!(node.heard.done[4..], declined);
    assert!(matches!(node.start(DIALLED, read, 20), Err(Error::Unsupported(_))));
    assert_eq!((node.device.pairs(), node.heard.down), (0, vec![]));
}

#[test]
fn every_write_to_a_killed_peer_ends_once() {
    let Some((mut node, _)) = outlive_target(WRITE) else { return };
    until(|| !node.poll().heard.down.is_empty());
    let dead = Error::Peer(PeerFault::Dead);
    assert_eq!(node.heard.down, [(DIALLED, dead)]);
    let expected = (0..20).map(|token| (token, if token < 4 { Ok(()) } else { Err(dead) }));
    assert_eq!(node.poll().heard.done, expected.collect::<Vec<_>>());
}

#[test]
fn a_forked_child_that_uses_and_drops_the_devices_harms_nothing() {
    let (mut a, mut b) = Node::pair(|_| {});
    let (source, target) =
        (b.register(noise(4, 9000), Access::READ), a.register(vec![0; 9000], Access::empty()));
    let read = |at| target.transfer(Direction::Read, source.keys, at, 4500);
    a.start(DIALLED, read(0), 0).unwrap();
    run(&mut a, &mut b, |a, _| a.done.len() == 1);

    let mut status = -1;
    // SAFETY: the child uses only the nodes, and leaves without returning.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = a.start(DIALLED, read(4500), 7).is_err();
            let _ = a.device.send(DIALLED, b"child", b""[..].into(), false);
            let is_down = a.poll().heard.down.len() == 1;
            b.device.close(ACCEPTED);
            b.poll().device.prepare_wait();
            drop((a, b));
            libc::_exit(i32::from(!(refused && is_down)));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);

    a.start(DIALLED, read(4500), 1).unwrap();
    a.device.send(DIALLED, b"after", b""[..].into(), false).unwrap();
    run(&mut a, &mut b, |a, b| a.done.len() == 2 && b.packets.len() == 2);
    assert_eq!(b.heard.packets[1], b"after");
    assert_eq!((a.heard.done[1], target.contents()), ((1, Ok(())), noise(4, 9000)));
}
