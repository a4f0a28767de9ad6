//! Peers that stall, die or send too much, and processes that exit or fork.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{fs, mem, thread};

use cambric::{
    Access, Atomic, AtomicOp, Buffer, Config, Domain, Endpoint, Error, Level, Match, Node,
    Operation, Options, Pause, Peer, PeerFault, Refused, RemoteRegion, Transport, Waiter,
};

use crate::process::{Process, role, say};
use crate::{
    LONG, TRANSPORTS, acquainted, greet, open, pattern, poll_once, post_and_stall, reopen, run,
    until, well_known,
};

#[test]
fn completed_sends_arrive_though_their_process_exits_with_the_node_open() {
    if let Some([transport, address, way]) = role().as_deref() {
        let node = open(transport.parse().unwrap());
        let peer = node.peer(&address.parse().unwrap()).unwrap();
        for tag in 0..200 {
            node.send_blocking(peer, tag, &pattern(1000, tag), LONG).unwrap();
        }
        if way == "exit" {
            std::process::exit(0);
        }
        return drop(thread::spawn(move || node.receive_blocking(Match::tag(0), &mut [], LONG)));
    }
    for (transport, way) in TRANSPORTS.into_iter().flat_map(|it| [(it, "exit"), (it, "return")]) {
        let node = open(transport);
        node.progress_in_thread().unwrap();
        let mut sender = Process::start(&format!("{transport} {} {way}", node.address()));
        assert!(sender.child.wait().unwrap().success());
        for tag in 0..200 {
            let message = node.block_on(node.receive(Match::any_tag()), LONG).unwrap();
            assert!(message.tag == tag && message.bytes == pattern(1000, tag), "{transport} {way}");
        }
    }
}

#[test]
fn operations_that_end_at_once_still_notice_a_dead_peer() {
    if role().is_some() {
        let node = open(Transport::Shm);
        let memory = cambric::memory::Shared::new(4096).unwrap();
        let (_, region) = node.share(memory, Access::all()).unwrap();
        say(format_args!("{} {region}", node.address()));
        return assert!(node.receive_blocking(Match::tag(0), &mut [], LONG).is_err());
    }
    let mut target = Process::start("target");
    let place = target.hear();
    let (address, region) = place.split_once(' ').unwrap();
    let (address, region) = (address.parse().unwrap(), region.parse().unwrap());
    // Each way has a domain of its own, so that none learns of the death from another.
    type Post = fn(&mut Domain, Endpoint, Peer, &RemoteRegion) -> Result<Operation, Refused>;
    let posts: [Post; 3] = [
        |domain, own, peer, region| domain.write(own, peer, (region, 0), "bytes", Options::new()),
        |domain, own, peer, region| {
            let add = Atomic::fetch(AtomicOp::Sum, &[1_u64]);
            domain.atomic(own, peer, (region, 8), add, Buffer::empty(), Options::new())
        },
        |domain, own, peer, _| domain.send(own, peer, 1, "", Options::new().level(Level::Transmit)),
    ];
    let mut by_domain = posts.map(|post| {
        let (mut domain, region) = (Domain::new().unwrap(), &region);
        let own = domain.open(&Config::new(Transport::Shm)).unwrap();
        let peer = domain.insert(own.addresses, &address).unwrap();
        move || {
            post(&mut domain, own.endpoint, peer, region)?;
            domain.wait_completion(own.completions, LONG)?.result
        }
    });
    let node = open(Transport::Shm);
    let peer = node.peer(&address).unwrap();
    let mut call_all = || {
        let [write, atomic, send] = by_domain.each_mut().map(|call| call());
        [write, atomic, send, node.write_blocking(peer, (&region, 0), b"bytes", LONG)]
    };
    for _ in 0..200 {
        assert_eq!(call_all(), [Ok(()); 4]);
        thread::sleep(Duration::from_micros(200));
    }
    drop(target);
    // The time of two calls, with more than a tick of the clock before each.
    let [_, results] = [(); 2].map(|()| {
        thread::sleep(Duration::from_millis(40));
        call_all()
    });
    assert!(results.iter().all(|it| matches!(it, Err(Error::Peer(_)))), "{results:?}");
}

#[test]
fn another_nodes_peer_and_region_are_stale() {
    let [a, b, c] = [Transport::Shm; 3].map(open);
    // Both make the same calls, so their records have the same places.
    let [(peer, (region, _)), _] = [&a, &b].map(|node| {
        (node.peer(&c.address()).unwrap(), node.share(vec![0; 8], Access::all()).unwrap())
    });
    let results = [
        b.send_blocking(peer, 1, &[], LONG),
        b.receive_blocking(Match::tag(1).from(peer), &mut [], LONG).map(drop),
        run(b.send(peer, 1, "")).map(drop).map_err(Error::from),
        run(b.receive(Match::tag(1).from(peer))).map(drop),
        b.revoke(region).map(drop),
    ];
    assert!(results.iter().all(|it| matches!(it, Err(Error::Stale(_)))), "{results:?}");
}

fn peak_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_gibibyte_into_a_short_buffer_is_cut_in_constant_memory_and_names_its_sender() {
    const LEN: usize = 1 << 30;
    // In a process of its own, so that the peak is its own.
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "done");
    }
    let (a, b, peer) = acquainted(Transport::Shm);
    let mut huge = vec![0; LEN];
    huge[..64].fill(7);
    let (before, mut start) = (peak_kib(), [0; 64]);
    thread::scope(|scope| {
        scope.spawn(|| a.send_blocking(peer, 1, &huge, LONG).unwrap());
        let got = b.receive_truncating(Match::any_tag(), &mut start, LONG).unwrap();
        assert_eq!((got.len, got.message_len, start), (64, LEN as u64, [7; 64]));
        assert_eq!(b.address_of(got.from).unwrap().incarnation(), a.address().incarnation());
    });
    assert!(peak_kib() - before < 64 << 10, "{} KiB more", peak_kib() - before);
    say("done");
}

#[test]
fn completed_sends_arrive_though_their_receiver_computes_until_the_sender_has_gone() {
    if let Some([transport, address]) = role().as_deref() {
        let node = open(transport.parse().unwrap());
        let peer = node.peer(&address.parse().unwrap()).unwrap();
        node.send_blocking(peer, 0, &[], LONG).unwrap();
        node.receive_blocking(Match::tag(0), &mut [], LONG).unwrap();
        // It sends as many as complete without the receiver's help.
        let send =
            |&tag: &u64| node.send_blocking(peer, tag, &pattern(4000, tag), LONG / 100).is_ok();
        say((1..=200).take_while(send).count().to_string());
        std::process::exit(0);
    }
    for transport in TRANSPORTS {
        let node = open(transport);
        let mut sender = Process::start(&format!("{transport} {}", node.address()));
        let peer = node.receive_blocking(Match::tag(0), &mut [], LONG).unwrap().from;
        node.send_blocking(peer, 0, &[], LONG).unwrap();
        let count: u64 = sender.hear().parse().unwrap();
        assert!(sender.child.wait().unwrap().success() && count > 50, "{transport}: {count}");
        for tag in 1..=count {
            let message = node.block_on(node.receive(Match::tag(tag)), LONG).unwrap();
            assert!(message.bytes == pattern(4000, tag), "{transport}");
        }
    }
}

#[test]
fn a_receive_that_names_its_sender_does_not_cross_a_gap_unawares() {
    if let Some([way]) = role().as_deref() {
        let node = open(Transport::Udp);
        say(node.address().to_string());
        let sender = node.receive_blocking(Match::tag(0), &mut [], LONG).unwrap().from;
        let receive =
            || node.receive_blocking(Match::tag(1).from(sender), &mut [0], LONG).map(drop);
        if way == "later" {
            // While the loss is reported, no receive names the sender.
            node.receive_blocking(Match::tag(2), &mut [], LONG).unwrap();
            assert_eq!([receive(), receive()], [Err(PeerFault::Lost.into()), Ok(())]);
        } else {
            let errors = Vec::from_iter(std::iter::from_fn(|| receive().err()));
            assert_eq!(errors.last(), Some(&PeerFault::Lost.into()), "{errors:?}");
            node.receive_blocking(Match::tag(2), &mut [], LONG).unwrap();
        }
        return say("told");
    }
    ["later", "waiting"].into_iter().for_each(lose_a_message);
}

fn lose_a_message(way: &str) {
    let (mut receiver, node) = (Process::start(way), open(Transport::Udp));
    node.configure(|options| options.policy.silence_timeout = Some(Duration::from_secs(1)))
        .unwrap();
    let peer = node.peer(&receiver.hear().parse().unwrap()).unwrap();
    let deliver =
        |tag| node.block_on(node.send_to_level(peer, tag, "", Level::Arrival), LONG).map(drop);
    deliver(0).unwrap();
    receiver.signal(libc::SIGSTOP);
    until(|| deliver(3).is_err());
    receiver.signal(libc::SIGCONT);
    until(|| deliver(1).is_ok());
    node.send_blocking(peer, 2, &[], LONG).unwrap();
    node.progress_in_thread().unwrap();
    assert_eq!(receiver.hear(), "told");
}

#[test]
fn a_stalled_sender_holds_up_only_its_own_later_messages() {
    for transport in TRANSPORTS {
        let (stalled, server, peer) = acquainted(transport);
        // It is long enough to use up the bytes that may be on their way.
        post_and_stall(&stalled, peer, 1, vec![0; 300 << 20]);
        post_and_stall(&stalled, peer, 2, b"behind".to_vec());
        until(|| server.stats().unexpected_messages.in_use == 2);
        let early = server.block_on(server.receive(Match::any_tag()), Duration::from_millis(5));
        assert_eq!(early.err(), Some(Error::TimedOut));

        assert_eq!(Vec::from_iter(server.unexpected().iter().map(|it| it.tag)), [Some(2)]);

        let healthy = open(transport);
        let peer = healthy.peer(&server.address()).unwrap();
        let giant = if transport == Transport::Shm { 160 << 20 } else { 0 };
        for len in [5, 2 << 20, giant] {
            thread::scope(|scope| {
                scope.spawn(|| healthy.send_blocking(peer, 3, &vec![0; len], LONG).unwrap());
                let message = run(server.receive(Match::any_tag())).unwrap();
                assert_eq!((message.tag, message.bytes.len()), (3, len));
            });
        }
        if transport == Transport::Shm {
            stalled.progress_in_thread().unwrap();
            assert_eq!(
                [(); 2].map(|()| run(server.receive(Match::any_tag())).unwrap().tag),
                [1, 2]
            );
        } else {
            // A message that will never be whole is passed over.
            stalled.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
            assert_eq!(run(server.receive(Match::any_tag())).unwrap().bytes, b"behind");
        }
    }
}

#[test]
fn a_closed_port_fails_at_once_and_a_blocking_client_is_back_as_soon_as_its_server() {
    for transport in TRANSPORTS {
        let ((config, name), client) = (well_known(transport, 1), open(transport));
        // Dialling again and again, or refusing to for a while, would outlast the test.
        client.configure(|options| options.connect_timeout = LONG * 10).unwrap();
        let peer = client.peer(&name).unwrap();
        let send = || client.send_blocking(peer, 1, b"hello", LONG);
        for _ in 0..3 {
            until(|| send().is_err());
            assert!(matches!(send(), Err(Error::Peer(_))), "{transport}");
            let server = reopen(&config);
            server.progress_in_thread().unwrap();
            // One operation may fail to tell of the restart.
            send().or_else(|_| send()).unwrap();
            assert_eq!(run(server.receive(Match::tag(1))).unwrap().bytes, b"hello");
            run(server.shut_down(LONG)).unwrap();
        }
    }
}

#[test]
fn the_receive_for_an_answer_fails_if_the_server_has_restarted_since_the_question() {
    for (transport, has_noticed) in TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let ((config, name), client) = (well_known(transport, 5), open(transport));
        let (server, peer) = (reopen(&config), client.peer(&name).unwrap());
        server.progress_in_thread().unwrap();
        client.send_blocking(peer, 1, b"question", LONG).unwrap();
        run(server.receive(Match::tag(1))).unwrap();
        server.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
        let successor = reopen(&config);
        successor.progress_in_thread().unwrap();
        if has_noticed {
            client.progress_in_thread().unwrap();
            client.with_domain(|domain, _| domain.watch(peer, true)).unwrap();
            run(client.next_event()).unwrap();
        }
        let answer = client.receive_blocking(Match::tag(1).from(peer), &mut [], LONG);
        assert!(matches!(answer, Err(Error::Peer(_))), "{transport}: {answer:?}");
    }
}

#[test]
fn a_send_fails_if_its_server_was_killed_while_the_client_was_away() {
    if let Some([transport]) = role().as_deref() {
        let node = open(transport.parse().unwrap());
        say(node.address().to_string());
        let client = node.receive_blocking(Match::tag(1), &mut [], LONG).unwrap().from;
        node.send_blocking(client, 2, b"unread", LONG).unwrap();
        say("answered");
        return thread::sleep(LONG);
    }
    // On UDP, only a packet draws the news.
    for transport in [Transport::Shm, Transport::Tcp] {
        let (mut server, client) = (Process::start(&transport.to_string()), open(transport));
        let peer = client.peer(&server.hear().parse().unwrap()).unwrap();
        client.send_blocking(peer, 1, &[], LONG).unwrap();
        server.hear();
        server.child.kill().and_then(|()| server.child.wait()).unwrap();
        // Longer than the kernel's tick.
        thread::sleep(Duration::from_millis(20));
        let sent = client.send_blocking(peer, 1, &[], LONG);
        assert!(matches!(sent, Err(Error::Peer(_))), "{transport}: {sent:?}");
    }
}

#[test]
fn a_full_address_works_beside_a_name_that_is_not_invited() {
    for transport in [Transport::Udp, Transport::Tcp] {
        for (name_is_first, is_dialled_again) in
            [(true, false), (false, false), (true, true), (false, true)]
        {
            let (mut config, name) = well_known(transport, 7);
            config.admit_anyone = false;
            let mut limits = cambric::Limits::DEFAULT;
            limits.peers = if is_dialled_again { 1 } else { 8 };
            let client =
                Node::open_in(Domain::with_limits(&limits).unwrap(), &Config::loopback(transport));
            let (client, server) = (client.unwrap(), reopen(&config));
            let [by_name, full] = [name, server.address()].map(|it| client.peer(&it).unwrap());
            server.progress_in_thread().unwrap();
            let other = open(transport);
            if is_dialled_again {
                // The name stands for the server from now on, and the only slot goes to another.
                other.progress_in_thread().unwrap();
                greet(&client, &server);
                greet(&client, &other);
            }
            let mut sends = [by_name, full].map(|to| Box::pin(client.send(to, 1, "")));
            let order = if name_is_first { [0, 1] } else { [1, 0] };
            // The server stands still, so that neither handshake is over before the other begins.
            let poll = |at: usize| poll_once(sends[at].as_mut()).is_ready();
            let early = server.with_domain(|_, _| order.map(poll));
            assert_eq!(early, [false; 2]);
            let [by_name, by_full] = sends.map(|send| run(send).map(drop).map_err(Error::from));
            let case = format!("{transport} {name_is_first} {is_dialled_again}");
            assert!(matches!(by_name, Ok(()) | Err(Error::Peer(PeerFault::Uninvited))), "{case}");
            assert_eq!(by_full, Ok(()), "{case}");
            assert_eq!(client.send_blocking(full, 1, &[], LONG), Ok(()), "{case}");
        }
    }
}

#[test]
fn a_node_that_is_asked_to_waits_for_a_late_starter() {
    for transport in TRANSPORTS {
        let ((config, name), client) = (well_known(transport, 2), open(transport));
        client.configure(|options| options.await_listener = true).unwrap();
        let mut send = pin!(client.send(client.peer(&name).unwrap(), 1, "early"));
        assert!(poll_once(send.as_mut()).is_pending());
        thread::sleep(Duration::from_millis(50));
        let server = reopen(&config);
        assert_eq!(run(server.receive(Match::tag(1))).unwrap().bytes, b"early");
        run(send).unwrap();
    }
}

#[test]
fn a_buffers_destructor_may_use_the_node() {
    struct Noisy(Node, Vec<u8>, mpsc::Sender<usize>);

    impl AsRef<[u8]> for Noisy {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }

    impl Drop for Noisy {
        fn drop(&mut self) {
            self.2.send(self.0.pending().len()).unwrap();
        }
    }

    let ((a, _b, peer), (tell, told)) = (acquainted(Transport::Shm), mpsc::channel());
    thread::spawn(move || {
        let noisy = || Buffer::from_owner(Noisy(a.clone(), vec![0; 2 << 20], tell.clone()));
        let soon = Duration::from_millis(5);
        assert_eq!(a.block_on(a.send(peer, 1, noisy()), soon).err(), Some(Error::TimedOut));
        assert_eq!(a.block_on(a.call(peer, 1, noisy()), soon).err(), Some(Error::TimedOut));
        assert!(a.share(noisy(), Access::WRITE).is_err());
        a.progress_in_thread().unwrap();
    });
    for _ in 0..3 {
        told.recv_timeout(LONG).expect("it has deadlocked");
    }
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_is_refused_and_drops_a_node_whose_lock_was_held() {
    // In a process of its own, so that the child inherits nothing of other tests.
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "done");
    }
    let (a, b, peer) = acquainted(Transport::Shm);
    let (turns, mut status) = (Barrier::new(2), -1);
    thread::scope(|scope| {
        scope.spawn(|| a.with_domain(|_, _| (turns.wait(), turns.wait())));
        turns.wait();
        // SAFETY: the child never returns, so its copy of the node is dropped only once.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(LONG.as_secs() as u32);
                let sent = a.send_blocking(peer, 1, b"child", LONG);
                drop(std::ptr::read(&a));
                libc::_exit(i32::from(!matches!(sent, Err(Error::Unsupported(_)))));
            }
            libc::waitpid(child, &mut status, 0);
        }
        turns.wait();
    });
    assert_eq!(status, 0);
    a.send_blocking(peer, 1, b"parent", LONG).unwrap();
    assert_eq!(run(b.receive(Match::tag(1))).unwrap().bytes, b"parent");
    say("done");
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

#[test]
fn a_message_wakes_one_of_a_thousand_receives() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let tags = |index: u64| if index < 500 { 1 } else { index };
    let mut tasks: Vec<_> = (0..1000)
        .map(|index| (Box::pin(b.receive(Match::tag(tags(index)))), Arc::new(Wakes::default())))
        .collect();
    let mut poll_those = |is_due: fn(usize) -> bool| {
        let before = tasks.len();
        let mut polls = 0;
        tasks.retain_mut(|(receive, wakes)| {
            let waker = Waker::from(wakes.clone());
            !is_due(wakes.0.swap(0, Ordering::SeqCst)) || {
                polls += 1;
                receive.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
            }
        });
        (polls, before - tasks.len())
    };
    // The second round is for those that yielded in the first.
    assert_eq!([poll_those(|_| true).1, poll_those(|_| true).1], [0, 0]);
    let mut all_polls = 0;
    for tag in (500..550).flat_map(|tag| [1, tag]) {
        a.send_blocking(peer, tag, &[], LONG).unwrap();
        until(|| {
            let (polls, finished) = poll_those(|wakes| wakes > 0);
            all_polls += polls;
            finished == 1
        });
    }
    // One that is slow to run has another woken in its place, every 10 ms.
    assert!(all_polls < 1000, "100 messages took {all_polls} polls");
}

#[test]
fn a_receive_that_is_woken_and_never_polled_takes_nothing_and_holds_up_nobody() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let mut forgotten = Box::pin(b.receive(Match::tag(1)));
    assert!(poll_once(forgotten.as_mut()).is_pending());
    mem::forget(forgotten);
    thread::scope(|scope| {
        let second = scope.spawn(|| run(b.receive(Match::tag(1))).unwrap());
        until(|| b.pending().len() == 2);
        a.send_blocking(peer, 1, b"for the second", LONG).unwrap();
        assert_eq!(second.join().unwrap().bytes, b"for the second");
    });
}

#[test]
fn a_blocking_receive_sees_its_peer_die_while_others_keep_the_node_busy() {
    let (doomed, node, _) = acquainted(Transport::Shm);
    let (chatty, from) = (open(Transport::Shm), node.peer(&doomed.address()).unwrap());
    let peer = greet(&chatty, &node);
    let (_, region) = node.share(vec![0; 8], Access::WRITE).unwrap();
    drop(doomed);
    thread::scope(|scope| {
        let waiting =
            scope.spawn(|| node.receive_blocking(Match::tag(1).from(from), &mut [], LONG));
        while !waiting.is_finished() {
            chatty.write_blocking(peer, (&region, 0), b"noise", LONG).unwrap();
        }
        assert!(matches!(waiting.join().unwrap(), Err(Error::Peer(_))));
    });
}

#[test]
fn a_borrowed_slice_comes_back_at_its_timeout_whatever_the_peer_does() {
    for transport in TRANSPORTS {
        // The target has met the initiator, and then stops working.
        let (target, initiator, _) = acquainted(transport);
        let (_, region) = target.share(vec![0xff; 8 << 20], Access::all()).unwrap();
        let peer = initiator.peer(&target.address()).unwrap();
        let (mut bytes, soon) = (vec![1; 8 << 20], Duration::from_millis(20));
        assert_eq!(initiator.send_blocking(peer, 1, &bytes, soon), Err(Error::TimedOut));
        assert_eq!(
            initiator.read_blocking(peer, (&region, 0), &mut bytes, soon),
            Err(Error::TimedOut)
        );
        assert_eq!(
            initiator.write_blocking(peer, (&region, 0), &bytes, soon),
            Err(Error::TimedOut)
        );

        bytes.fill(2);
        target.progress_in_thread().unwrap();
        let mut after = vec![0; 8 << 20];
        initiator.read_blocking(peer, (&region, 0), &mut after, LONG).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 2) && !after.contains(&2), "{transport}");
        run(initiator.send_to_level(peer, 2, "next", Level::Transmit)).unwrap();
        assert_eq!(run(target.receive(Match::any_tag())).unwrap().tag, 2);
    }
}

#[test]
fn shutting_down_reports_sends_that_a_stopped_peer_never_had() {
    if role().is_some() {
        let node = open(Transport::Udp);
        say(node.address());
        return assert!(node.receive_blocking(Match::tag(0), &mut [], LONG).is_err());
    }
    // The time runs out first in one case, and the patience with a silent peer in the other.
    let soon = Duration::from_millis(300);
    for (timeout, silence) in [(soon, LONG), (LONG, soon)] {
        let (node, mut receiver) = (open(Transport::Udp), Process::start("receiver"));
        let peer = node.peer(&receiver.hear().parse().unwrap()).unwrap();
        run(node.send_to_level(peer, 1, "heard", Level::Transmit)).unwrap();
        receiver.signal(libc::SIGSTOP);
        let tasks = format!("/proc/{}/task", receiver.child.id());
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("status")).unwrap().contains("State:\tT")
        };
        until(|| fs::read_dir(&tasks).unwrap().map(Result::unwrap).all(is_stopped));
        node.send_blocking(peer, 1, b"unheard", LONG).unwrap();
        node.configure(|options| options.policy.silence_timeout = Some(silence)).unwrap();
        let error = run(node.shut_down(timeout)).unwrap_err();
        assert_eq!(error == Error::TimedOut, timeout == soon, "{error}");
        assert_eq!(run(node.shut_down(LONG)), Err(error));
    }
}

#[test]
#[allow(unsafe_code)]
fn a_waiter_tells_of_a_signal() {
    extern "C" fn ignore(_: i32) {}
    let (mut domain, mut waiter) = (Domain::new().unwrap(), Waiter::new());
    // SAFETY: the handler does nothing.
    let waiting = unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as usize);
        libc::pthread_self()
    };
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            until(|| {
                // SAFETY: the thread outlives the scope.
                unsafe { libc::pthread_kill(waiting, libc::SIGUSR1) };
                is_over.load(Ordering::SeqCst)
            });
        });
        waiter.begin(LONG);
        while waiter.pause(None).unwrap() != Pause::Signalled {
            waiter.poll(&mut domain);
            waiter.prepare(&mut domain);
        }
        is_over.store(true, Ordering::SeqCst);
    });
}
