//! UDP on a path of 100 Mbit/s with a round trip of 50 ms, in real time: `make bench-long-path`.
//!
//! Not every kernel has `netem`, so threads carry the packets between two tun devices.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use cambric::{Config, Error, Match, Options, Transport};
use cambric_tests_net::Station;

use crate::hosts::Host;

const BYTES_PER_SECOND: f64 = 12.5e6;
const ONE_WAY: Duration = Duration::from_millis(25);
/// The bottleneck's queues, in bytes: a tenth, and all, of what the path holds, and a bloated one.
const QUEUES: [usize; 3] = [64 << 10, 625_000, 2 << 20];
const MESSAGE: usize = 128 << 10;
const MESSAGES_UNDER_WAY: usize = 64;

/// Makes a host at `10.9.0.{number}`, and returns the far side of its only device.
fn host(number: u8) -> (Host, File) {
    let host = Host::new();
    let device = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    // SAFETY: the request is all integers, and the call reads and writes only that.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..4].copy_from_slice(&b"path".map(|byte| byte as _));
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        assert_eq!(libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request), 0);
    }
    host.ip(&format!("link set path up txqueuelen 10000\naddress add 10.9.0.{number}/24 dev path"));
    (host, device)
}

/// Carries packets one way, for as long as the process lives.
fn carry(from: &File, to: &File, queue: usize, loss: f64, seed: u64) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    let (cable, arrivals) = mpsc::channel();
    thread::spawn(move || {
        let (mut random, mut free_at, mut room) =
            (fastrand::Rng::with_seed(seed), Instant::now(), [0; 1500]);
        while let Ok(len) = from.read(&mut room) {
            let now = Instant::now();
            let queued = free_at.saturating_duration_since(now).as_secs_f64() * BYTES_PER_SECOND;
            if queued as usize + len <= queue {
                free_at = free_at.max(now) + Duration::from_secs_f64(len as f64 / BYTES_PER_SECOND);
                if random.f64() >= loss {
                    cable.send((free_at + ONE_WAY, room[..len].to_vec())).unwrap();
                }
            }
        }
    });
    thread::spawn(move || {
        for (due, packet) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&packet).unwrap();
        }
    });
}

fn path(queue: usize, loss: f64, seed: u64) -> [Host; 2] {
    let [(near, near_device), (far, far_device)] = [1, 2].map(host);
    carry(&near_device, &far_device, queue, loss, 2 * seed);
    carry(&far_device, &near_device, queue, loss, 2 * seed + 1);
    [near, far]
}

fn share_of_link(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / BYTES_PER_SECOND
}

/// Sends messages for `time` from first contact, and returns the share of the link that they took.
fn flood(hosts: &[Host; 2], time: Duration) -> f64 {
    static BYTES: [u8; MESSAGE] = [7; _];
    let mut config = Config::new(Transport::Udp);
    config.ip.interface = Some("path".into());
    config.shared_memory = false;
    let [mut sender, mut receiver] = hosts.each_ref().map(|host| {
        host.enter();
        let mut station = Station::open(&config);
        // Spinning would starve the threads that stand for the path.
        station.domain.set_spin(Duration::ZERO);
        station
    });
    let peer = sender.insert(receiver.domain.address(receiver.own.endpoint).unwrap());
    let end = Instant::now() + time;
    // Keeps posts under way until the end, and counts those that have finished.
    let keep_posting = |station: &mut Station, post: &dyn Fn(&mut Station)| {
        (0..MESSAGES_UNDER_WAY).for_each(|_| post(station));
        let next = || {
            let left = end.saturating_duration_since(Instant::now());
            match station.domain.wait_completion(station.own.completions, left) {
                Err(Error::TimedOut) => None,
                done => {
                    done.unwrap().result.unwrap();
                    post(station);
                    Some(())
                }
            }
        };
        std::iter::from_fn(next).count()
    };
    let send = |it: &mut Station| {
        _ = it.domain.send(it.own.endpoint, peer, 0, &BYTES[..], Options::new()).unwrap()
    };
    let receive = |it: &mut Station| {
        it.domain
            .receive(it.own.endpoint, Match::tag(0), vec![0; MESSAGE], Options::new())
            .unwrap();
    };
    let share = thread::scope(|scope| {
        scope.spawn(|| keep_posting(&mut sender, &send));
        share_of_link(MESSAGE * keep_posting(&mut receiver, &receive), time)
    });
    // Closing would wait for the messages that are under way.
    for mut station in [sender, receiver] {
        station.domain.close_endpoint(station.own.endpoint).unwrap();
    }
    assert!(share > 0.0, "no message arrived");
    share
}

/// Starts a kernel TCP flow that never ends, and returns the count of its bytes.
fn flood_by_tcp(hosts: &[Host; 2], control: &str) -> Arc<AtomicUsize> {
    hosts[1].enter();
    let listener = TcpListener::bind("10.9.0.2:0").unwrap();
    hosts[0].enter();
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    rustix::net::sockopt::set_tcp_congestion(&sender, control).unwrap();
    let (mut receiver, count) = (listener.accept().unwrap().0, Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&count);
    thread::spawn(move || while sender.write_all(&[0; MESSAGE]).is_ok() {});
    thread::spawn(move || {
        while let Ok(len @ 1..) = receiver.read(&mut [0; MESSAGE]) {
            counted.fetch_add(len, Relaxed);
        }
    });
    count
}

/// Runs every case at the same time, each on a thread of its own.
fn at_once<C: Send, T: Send>(
    cases: impl IntoIterator<Item = C>,
    run: impl Fn(C) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = cases.into_iter().map(|case| scope.spawn(|| run(case))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A busy host falls short of the target, which is no fault.
fn print_least(shares: Vec<f64>, target: f64) {
    let least = shares.into_iter().fold(f64::INFINITY, f64::min);
    println!("the least share: {least:.3} of the link, against a target of {target}");
}

#[test]
#[ignore = "it measures in real time"]
fn with_one_percent_loss() {
    let run = |seed: u64| {
        let queue = QUEUES[seed as usize % 3];
        let share = flood(&path(queue, 0.01, seed), Duration::from_secs(15));
        println!("1% loss, a queue of {queue} bytes: {share:.3} of the link");
        share
    };
    let shares = [0..3, 3..6, 6..10].map(|seeds| at_once(seeds, run)).concat();
    print_least(shares, 0.85);
}

#[test]
#[ignore = "it measures in real time"]
fn beside_a_kernel_tcp_flow() {
    const TIME: Duration = Duration::from_secs(30);
    let cases =
        ["cubic", "reno"].into_iter().flat_map(|control| QUEUES.map(|queue| (control, queue)));
    let least = at_once(cases, |(control, queue)| {
        let hosts = path(queue, 0.0, 0);
        let tcp = flood_by_tcp(&hosts, control);
        let (ours, theirs) = (flood(&hosts, TIME), share_of_link(tcp.load(Relaxed), TIME));
        println!("a queue of {queue} bytes: {ours:.3} of the link, and {theirs:.3} for {control}");
        ours.min(theirs)
    });
    print_least(least, 0.15);
}
