//! A user's driver of Ethernet frames under a `Node`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use cambric::{Config, Driver, Match, Node, Transport};
use cambric_core::link::EthernetConfig;
use cambric_hal::{Card, Checksum, Frames, Full, Owner, Wait};
use cambric_tests_net::PATIENCE;

/// One end of a cable that is a pair of sockets.
struct Cable(UnixDatagram, u8);

impl Frames for Cable {
    fn card(&self) -> Card {
        Card::new([2, 0, 0, 0, 0, self.1], 64)
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        let mut frame = vec![0; len];
        fill(&mut frame);
        self.0.send(&frame).map(drop).map_err(|_| Full)
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        let mut frame = [0; 1514];
        for _ in 0..budget {
            let Ok(len) = self.0.recv(&mut frame) else { break };
            take(&frame[..len], false);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        Wait::FOREVER
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.0.as_raw_fd())
    }
}

fn config(transport: Transport, end: UnixDatagram, host: u8) -> Config {
    end.set_nonblocking(true).unwrap();
    let place = EthernetConfig::new(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), 7000), 24);
    let mut config = Config::new(transport);
    config.driver = Some(Driver::new(move || Ok((Cable(end.try_clone().unwrap(), host), place))));
    config
}

#[test]
fn nodes_talk_and_wait_on_a_users_driver_and_still_share_memory_with_neighbours() {
    for (transport, route) in [(Transport::Udp, "ethernet"), (Transport::Auto, "shm")] {
        let (near, far) = UnixDatagram::pair().unwrap();
        let [a, b] = [(near, 1), (far, 2)]
            .map(|(end, host)| Node::open(&config(transport, end, host)).unwrap());
        let (peer, message) = (a.peer(&b.address()).unwrap(), vec![7; 300_000]);
        std::thread::scope(|scope| {
            scope.spawn(|| a.send_blocking(peer, 1, &message, PATIENCE).unwrap());
            let mut room = vec![0; message.len()];
            b.receive_blocking(Match::tag(1), &mut room, PATIENCE).unwrap();
            assert!(room == message);
        });
        let reach = a.with_domain(|domain, endpoint| domain.reach(endpoint, peer));
        assert_eq!(reach.unwrap().unwrap().name, route);
    }
}

#[test]
fn a_driver_is_refused_on_a_transport_that_would_not_use_it() {
    let (end, _) = UnixDatagram::pair().unwrap();
    let refusal = Node::open(&config(Transport::Tcp, end, 1)).unwrap_err();
    assert!(refusal.to_string().contains("driver"), "{refusal}");
}

#[test]
fn a_driver_takes_the_traffic_class_and_refuses_another_place() {
    let (near, far) = UnixDatagram::pair().unwrap();
    let mut config = config(Transport::Udp, near, 1);
    config.set("traffic-class", "184").unwrap();
    let node = Node::open(&config).unwrap();
    let peer = node.peer(&"192.0.2.2:7000".parse().unwrap()).unwrap();
    node.with_domain(|domain, endpoint| domain.reach(endpoint, peer)).unwrap();
    node.progress_in_thread().unwrap();
    // The request for the neighbour is turned into its answer.
    let mut frame = [0; 1514];
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    while far.recv(&mut frame).map(|_| frame[12..14] != [8, 0]).unwrap() {
        frame.copy_within(22..32, 32);
        frame[21..32].copy_from_slice(&[2, 2, 0, 0, 0, 0, 2, 192, 0, 2, 2]);
        far.send(&frame[..60]).unwrap();
    }
    assert_eq!(frame[15], 184);

    config.set("port", "7001").unwrap();
    assert!(Node::open(&config).unwrap_err().to_string().contains("its own address"));
}
