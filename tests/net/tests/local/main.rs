//! The network tests that need no privileges: on loopback, and on the simulator.

mod address_space;
mod idle_addresses;
mod leaving;
mod liveness;
mod own_driver;
mod rails;
mod reaching;

use cambric::{Config, Transport};
use cambric_tests_net::{Server, Station};

const IP_TRANSPORTS: [Transport; 2] = [Transport::Udp, Transport::Tcp];

fn server(transport: Transport, settings: &[(&str, &str)]) -> Server {
    let usual = [("TRANSPORT", transport.name()), ("BIND", "127.0.0.1")];
    Server::start(env!("CARGO_BIN_EXE_cambric-net-peer"), &[&usual, settings].concat())
}

fn client(transport: Transport) -> Station {
    Station::open(&Config::loopback(transport))
}
