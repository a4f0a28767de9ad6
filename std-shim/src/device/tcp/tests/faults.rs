use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{self, AssertUnwindSafe};

use rustix::process::{Resource, Rlimit, setrlimit};

use super::*;

fn fault_on_calling(b: &mut Node) -> Error {
    let mut a = Node::new();
    a.call(&b.tcp.address());
    run([&mut a, b], |[a, _]| !a.seen.down.is_empty());
    assert!(b.seen.packets.is_empty());
    a.seen.down[0].1
}

fn impatient() -> Policy {
    let mut policy = Policy::DEFAULT;
    policy.silence_timeout = Some(Duration::from_millis(300));
    policy
}

/// Makes the kernel drop everything that arrives for a socket, as a cut cable would.
fn deafen(socket: &Socket) {
    let mut drop_all = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &mut drop_all };
    let (socket, len) = (socket.as_fd().as_raw_fd(), size_of_val(&program) as u32);
    let program = (&raw const program).cast();
    // SAFETY: the option is a `sock_fprog`, and the kernel copies it.
    let status =
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program, len) };
    assert_eq!(status, 0);
}

/// Runs `body` in a forked child. The returned function waits for it to pass.
fn fork(body: impl FnOnce()) -> impl FnOnce() {
    // SAFETY: the child has one thread, and glibc's allocator works after a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let has_failed = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(has_failed.into()) }
    }
    move || {
        let mut status = -1;
        // SAFETY: it writes one `int`.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0, "the child failed");
    }
}

#[test]
fn each_refusal_has_its_name() {
    let mut locked = Node::with(|config| config.key = [1; 16]);
    assert_eq!(fault_on_calling(&mut locked), PeerFault::WrongKey.into());
    assert_eq!((locked.seen.strangers, locked.seen.accepted.len()), (1, 0));

    let mut full = Node::new();
    full.seen.is_full = true;
    assert_eq!(fault_on_calling(&mut full), PeerFault::Full.into());

    // The port is bound at another IP address, so that no other test can take it meanwhile.
    let mut absent = Node::with(|config| config.advertise = Some("127.0.0.9:0".parse().unwrap()));
    assert_eq!(fault_on_calling(&mut absent), PeerFault::Unreachable.into());
}

#[test]
fn bad_settings_are_named() {
    let taken = Node::new();
    let error_on = |bind| Tcp::new(TcpConfig { bind, ..taken.tcp.config }).unwrap_err().to_string();
    assert!(error_on(taken.place()).contains("port is in use"));
    assert!(error_on("0.0.0.0:0".parse().unwrap()).contains("advertise"));
    let mut a = Node::with(|config| config.max_peers = 1);
    assert_eq!(a.tcp.open(PeerSlot(1), &taken.tcp.address()), Err(Error::Limit("max_peers")));
    assert!(matches!(a.tcp.open(FIRST, &Address::new(Path::Node(1))), Err(Error::Invalid(_))));
}

#[test]
fn a_restarted_peer_is_reached_on_the_same_port() {
    let (mut a, b) = pair();
    let place = b.place();
    drop(b);
    let mut b = Node::with(|config| (config.bind, config.admit_anyone) = (place, true));
    run([&mut a], |[a]| !a.seen.down.is_empty());
    a.call(&place.into());
    run([&mut a, &mut b], |[_, b]| !b.seen.packets.is_empty());
}

#[test]
fn nonsense_gets_no_reply() {
    let mut b = Node::new();
    let mut stranger = TcpStream::connect(b.place()).unwrap();
    stranger.write_all(b"GET /").unwrap();
    run([&mut b], |[b]| b.seen.strangers == 1);
    assert!(!matches!(stranger.read(&mut [0]), Ok(1)));
    assert!(!b.tcp.doorway.has_timers());
}

#[test]
fn mute_strangers_are_few_at_a_time_and_do_not_keep_a_peer_out() {
    let (mut a, mut b) = (Node::new(), Node::with(|config| config.max_strangers = 4));
    let _mute: Vec<_> = (0..20).map(|_| TcpStream::connect(b.place()).unwrap()).collect();
    b.poll();
    b.poll();
    assert!(!b.is_signalled(Duration::ZERO), "a full doorway must not make the poller spin");
    a.call(&b.tcp.address());
    run([&mut a, &mut b], |[_, b]| {
        b.ahead += Duration::from_millis(20);
        !b.seen.packets.is_empty()
    });
    assert_eq!((b.seen.strangers, b.seen.accepted.len()), (20, 1));
}

#[test]
fn a_caller_that_computes_in_the_midst_of_its_greeting_calls_again() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.call(&b.tcp.address());
    run([&mut b], |[b]| b.tcp.doorway.has_timers());
    b.ahead += Duration::from_secs(60);
    run([&mut b], |[b]| b.seen.strangers == 1);
    run([&mut a, &mut b], |[_, b]| !b.seen.packets.is_empty());
    assert_eq!(a.seen.down, []);
}

#[test]
fn a_peer_that_is_not_polling_is_not_dead_even_with_its_window_shut() {
    let ((mut a, mut b), mut unanswered) = (pair(), Node::new());
    let count = lend_until_stuck(&mut a, mebibyte());
    unanswered.call(&b.tcp.address());
    a.tcp.set_policy(impatient());
    unanswered.tcp.set_policy(impatient());
    let start = std::time::Instant::now();
    run([&mut a, &mut unanswered], |nodes| {
        nodes.iter_mut().for_each(|node| node.tcp.probe(FIRST));
        thread::sleep(Duration::from_millis(10));
        start.elapsed() > Duration::from_secs(2)
    });
    assert_eq!((a.seen.down.len(), unanswered.seen.down.len()), (0, 0));
    run([&mut a, &mut b], |[_, b]| b.seen.bulk.len() == count);
}

#[test]
fn a_silent_peer_is_down_once_it_is_probed_unless_the_timeout_is_off() {
    let (mut a, b) = pair();
    run([&mut a], |[a]| a.tcp.prepare_wait() == Wait::FOREVER);
    let Some(Peer { stage: Stage::Established(socket), .. }) = &b.tcp.peers[ACCEPTED.0 as usize]
    else {
        panic!("it is connected")
    };
    deafen(socket);
    a.tcp.probe(FIRST);
    let (mut patient, start) = (Policy::DEFAULT, std::time::Instant::now());
    patient.silence_timeout = None;
    a.tcp.set_policy(patient);
    run([&mut a], |_| start.elapsed() > Duration::from_millis(600));
    assert_eq!(a.seen.down, []);
    a.tcp.set_policy(impatient());
    run([&mut a], |[a]| !a.seen.down.is_empty());
    assert_eq!(a.seen.down, [(FIRST.0, PeerFault::Silent.into())]);
}

#[test]
fn a_call_that_no_kernel_answers_is_unreachable() {
    let (listener, place) = Socket::listen((Ipv4Addr::LOCALHOST, 0).into(), 0).unwrap();
    deafen(&listener);
    let mut a = Node::new();
    a.tcp.set_policy(impatient());
    a.call(&place.into());
    run([&mut a], |[a]| !a.seen.down.is_empty());
    assert_eq!(a.seen.down, [(FIRST.0, PeerFault::Unreachable.into())]);
}

#[test]
fn a_host_that_fails_while_its_process_owes_a_greeting_is_unreachable() {
    let (listener, place) = Socket::listen((Ipv4Addr::LOCALHOST, 0).into(), 0).unwrap();
    let mut a = Node::new();
    a.tcp.set_policy(impatient());
    a.call(&place.into());
    run([&mut a], |[a]| {
        let stage = &open_peer(&mut a.tcp.peers, FIRST.0).unwrap().stage;
        matches!(stage, Stage::Greeting(socket, _) if socket.debt() == Debt::None)
    });
    let (accepted, _) = listener.accept().unwrap();
    deafen(&accepted);
    run([&mut a], |[a]| !a.seen.down.is_empty());
    assert_eq!(a.seen.down, [(FIRST.0, PeerFault::Unreachable.into())]);
}

#[test]
fn a_call_gets_through_although_its_first_socket_hears_nothing() {
    let (listener, place) = Socket::listen((Ipv4Addr::LOCALHOST, 0).into(), 0).unwrap();
    deafen(&listener);
    let mut a = Node::new();
    a.call(&place.into());
    deafen(open_peer(&mut a.tcp.peers, FIRST.0).unwrap().stage.socket().unwrap());

    // SAFETY: the option takes an `int`, which it ignores.
    unsafe {
        let unused = (&0_i32 as *const i32).cast();
        libc::setsockopt(
            listener.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_DETACH_FILTER,
            unused,
            4,
        )
    };
    run([&mut a], |_| listener.accept().is_ok());
}

#[test]
fn a_forked_child_cannot_speak_on_or_close_its_parents_connection() {
    let (a, mut b) = pair();
    let mut owned = Some(a);
    fork(|| {
        let mut a = owned.take().unwrap();
        a.say(FIRST, b"child");
        a.poll();
    })();
    let mut a = owned.unwrap();
    a.say(FIRST, b"parent");
    run([&mut a, &mut b], |[_, b]| !b.seen.packets.is_empty());
    assert_eq!((b.seen.packets, b.seen.down), (vec![(ACCEPTED.0, b"parent".into())], vec![]));
}

#[test]
fn a_death_is_seen_although_the_dead_process_has_a_child() {
    let mut b = Node::new();
    let (address, (mut hold, release)) = (b.tcp.address(), std::io::pipe().unwrap());
    let wait = fork(|| {
        let mut a = Node::new();
        a.call(&address);
        run([&mut a], |[a]| a.tcp.is_settled(FIRST));
        let _ = fork(|| _ = hold.read(&mut [0]));
        std::mem::forget(a);
    });
    run([&mut b], |[b]| !b.seen.down.is_empty());
    (&release).write_all(b"!").unwrap();
    wait();
    assert_eq!((b.seen.packets.len(), b.seen.down[0].1), (1, PeerFault::Dead.into()));
}

#[test]
fn running_out_of_descriptors_is_reported_at_both_ends_and_passes() {
    fork(|| {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.call(&b.tcp.address());
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
        let refused = a.tcp.open(PeerSlot(1), &b.tcp.address());
        assert_eq!(refused, Err(Error::Limit("open files; raise ulimit -n")));
        run([&mut a, &mut b], |[a, _]| !a.seen.down.is_empty());
        assert_eq!(a.seen.down, [(FIRST.0, PeerFault::Full.into())]);
        drop(hoard);
        a.call(&b.tcp.address());
        run([&mut a, &mut b], |[_, b]| !b.seen.packets.is_empty());
    })();
}

#[test]
fn two_ends_that_each_give_up_their_call_for_the_others_are_not_dead() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.call(&b.tcp.address());
    b.call(&a.tcp.address());
    let insist = |node: &mut Node| open_peer(&mut node.tcp.peers, FIRST.0).unwrap().redials = 1;
    let speak = |node: &mut Node| node.tcp.continue_call(FIRST.0);
    let challenge = |node: &mut Node| node.tcp.answer_door(&mut node.seen);
    let welcome = |node: &mut Node| node.tcp.hear_stranger(0, &mut node.seen);
    let steps: [fn(&mut Node); 5] = [insist, speak, challenge, speak, welcome];
    for step in steps {
        [&mut a, &mut b].into_iter().for_each(step);
        thread::sleep(Duration::from_millis(20));
    }
    let has_news = |node: &&mut Node| node.seen.down.len() + node.seen.packets.len() > 0;
    run([&mut a, &mut b], |nodes| nodes.iter().all(has_news));
    for (_, cause) in [a.seen.down, b.seen.down].concat() {
        assert_eq!(cause, PeerFault::Closed.into());
    }
}
