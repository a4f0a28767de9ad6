//! What was posted leaves, whether its sender computes or exits.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, process};

use cambric::{Address, Match, Options, Peer, Transport};
use cambric_tests_net::{PATIENCE, Station};

use crate::{IP_TRANSPORTS, client};

const SMALL: &[u8] = b"12345678";

/// Polls `station`, and `other` if there is one, until a message comes.
fn receive(station: &mut Station, mut other: Option<&mut Station>) {
    let (own, start) = (station.own, Instant::now());
    station.domain.receive(own.endpoint, Match::any_tag(), vec![0; 1000], Options::new()).unwrap();
    loop {
        other.iter_mut().for_each(|other| other.domain.poll());
        match station.domain.wait_completion(own.completions, Duration::from_millis(1)) {
            Ok(done) => return done.result.unwrap(),
            Err(_) => assert!(start.elapsed() < PATIENCE, "a message never left"),
        }
    }
}

fn send(station: &mut Station, to: Peer, bytes: &'static [u8]) {
    station.domain.send(station.own.endpoint, to, 0, bytes, Options::new()).unwrap();
}

fn send_and_wait(station: &mut Station, to: Peer, bytes: &'static [u8]) {
    send(station, to, bytes);
    let done = station.domain.wait_completion(station.own.completions, PATIENCE);
    done.unwrap().result.unwrap();
}

#[test]
fn a_burst_arrives_although_its_sender_never_polls_again() {
    for transport in IP_TRANSPORTS {
        let (mut sender, mut receiver) = (client(transport), client(transport));
        let peer = sender.insert(receiver.domain.address(receiver.own.endpoint).unwrap());
        for _ in 0..3 {
            send(&mut sender, peer, SMALL);
            receive(&mut receiver, Some(&mut sender));
        }
        for count in [3, 12] {
            let mut times = [(); 9].map(|()| {
                sender.domain.poll();
                let start = Instant::now();
                (0..count).for_each(|_| send(&mut sender, peer, SMALL));
                (0..count).for_each(|_| receive(&mut receiver, None));
                start.elapsed()
            });
            times.sort();
            println!("{transport}: {count} messages, median {:?}", times[4]);
        }
    }
}

/// The test starts itself again as the sender, with the transport and address in this variable.
const SEND_TO: &str = "LEAVING_SEND_TO";

#[test]
fn an_exit_that_loses_an_inject_fails() {
    const NAME: &str = "an_exit_that_loses_an_inject_fails";
    if let Ok(way) = std::env::var(NAME) {
        let config = cambric::Config::loopback(cambric::Transport::Shm);
        let mut domain = cambric::Domain::new().unwrap();
        let own = domain.open(&config).unwrap();
        let address = domain.address(own.endpoint).unwrap();
        let peer = domain.insert(own.addresses, &address).unwrap();
        domain.inject(own.endpoint, peer, 1, b"held", cambric::Options::new()).unwrap();
        if way == "poll" {
            let wanted = cambric::Match::tag(1);
            domain.wait_for(cambric::Domain::LINGER, |it| it.peek(own.endpoint, wanted)).unwrap();
        }
        process::exit(0);
    }
    for (way, is_lost) in [("poll", false), ("leave", true)] {
        let mut command = process::Command::new(std::env::current_exe().unwrap());
        let output = command.arg(NAME).env(NAME, way).output().unwrap();
        let is_told = String::from_utf8_lossy(&output.stderr).contains("messages are lost");
        assert_eq!((output.status.success(), is_told), (!is_lost, is_lost), "{output:?}");
    }
}

#[test]
fn completed_sends_arrive_after_their_process_has_exited() {
    const COUNT: usize = 200;
    if let Some((transport, address)) = env::var(SEND_TO).unwrap_or_default().split_once(' ') {
        let mut sender = client(transport.parse::<Transport>().unwrap());
        let peer = sender.insert(address.parse::<Address>().unwrap());
        (0..COUNT).for_each(|_| send_and_wait(&mut sender, peer, &[7; 1000]));
        process::exit(0);
    }
    for transport in IP_TRANSPORTS {
        let mut receiver = client(transport);
        let address = receiver.domain.address(receiver.own.endpoint).unwrap();
        let mut sender = Command::new(env::current_exe().unwrap())
            .arg("completed_sends_arrive_after_their_process_has_exited")
            .env(SEND_TO, format!("{transport} {address}"))
            .spawn()
            .unwrap();
        (0..COUNT).for_each(|_| receive(&mut receiver, None));
        assert!(sender.wait().unwrap().success());
    }
}

#[test]
fn a_close_reports_no_loss_to_a_peer_that_took_everything_and_closed_first() {
    for transport in IP_TRANSPORTS {
        let (mut sender, mut receiver) = (client(transport), client(transport));
        let peer = sender.insert(receiver.domain.address(receiver.own.endpoint).unwrap());
        send(&mut sender, peer, SMALL);
        receive(&mut receiver, Some(&mut sender));
        // So one poll finds both its disconnect and its hang-up.
        receiver.domain.close(receiver.own.endpoint, PATIENCE).unwrap();
        sender.domain.poll();
        assert_eq!(sender.domain.close(sender.own.endpoint, PATIENCE), Ok(()), "{transport}");
    }
}

#[test]
fn no_post_reports_a_loss_to_a_peer_that_took_everything_and_closed() {
    let (mut sender, mut receiver) = (client(Transport::Tcp), client(Transport::Tcp));
    let (own, address) = (sender.own, receiver.domain.address(receiver.own.endpoint).unwrap());
    let mut options = sender.domain.options(own.endpoint).unwrap();
    options.retry_after = Duration::ZERO;
    sender.domain.set_options(own.endpoint, options).unwrap();
    let peer = sender.insert(address);
    send(&mut sender, peer, SMALL);
    receive(&mut receiver, Some(&mut sender));
    sender.domain.wait_completion(own.completions, PATIENCE).unwrap().result.unwrap();
    drop(receiver);
    sender.domain.wait_event(own.events, PATIENCE).unwrap();
    for _ in 0..3 {
        send(&mut sender, peer, SMALL);
        let done = sender.domain.wait_completion(own.completions, PATIENCE).unwrap();
        assert!(done.result.is_err_and(|error| error != cambric::PeerFault::Lost.into()));
    }
}

#[test]
fn refusals_end_for_a_sender_that_only_sleeps_between_its_tries() {
    let (mut sender, mut receiver) = (client(Transport::Tcp), client(Transport::Tcp));
    let (own, start) = (sender.own, Instant::now());
    let peer = sender.insert(receiver.domain.address(receiver.own.endpoint).unwrap());
    sender.domain.watch(peer, true).unwrap();
    send(&mut sender, peer, SMALL);
    receive(&mut receiver, Some(&mut sender));
    drop(receiver);
    sender.domain.wait_event(own.events, PATIENCE).unwrap();
    let tries = std::iter::repeat_with(|| {
        assert!(start.elapsed() < PATIENCE, "posts are still refused");
        std::thread::sleep(Duration::from_millis(20));
        sender.domain.send(own.endpoint, peer, 0, SMALL, Options::new())
    });
    tries.flatten().next().unwrap();
}
