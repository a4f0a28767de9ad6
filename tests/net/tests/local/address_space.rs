//! What an endpoint maps before it needs it.

use std::process::Command;

use cambric::Transport;
use cambric_tests_net::{LONGEST, Server};

#[test]
fn a_udp_server_works_in_100_mb_of_address_space() {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "ulimit -v 100000 && exec \"$0\"", env!("CARGO_BIN_EXE_cambric-net-peer")]);
    let server = Server::start_by(command, &[("TRANSPORT", "udp"), ("BIND", "127.0.0.1")]);
    let mut client = crate::client(Transport::Udp);
    let peer = client.insert(server.address);
    [8, 5000, LONGEST].into_iter().for_each(|len| client.echo(peer, len).unwrap());
}
