//! The other guest, in a test that runs in two.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::device::node::until;

/// A TCP connection to the other guest, for what tests must agree on.
pub(crate) struct Partner {
    pub(crate) is_first: bool,
    stream: BufReader<TcpStream>,
}

impl Partner {
    /// Each test has its own `port`.
    pub(crate) fn meet(port: u16) -> Self {
        let guest = std::env::var("GUEST_NUMBER").expect("this runs under guest/run-two");
        let (is_first, place, mut stream) = (guest == "1", ("192.0.2.1", port), None);
        let listener = is_first.then(|| TcpListener::bind(place).unwrap());
        listener.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        until(|| {
            std::thread::sleep(Duration::from_millis(50));
            stream = match &listener {
                Some(listener) => listener.accept().ok().map(|(stream, _)| stream),
                None => TcpStream::connect(place).ok(),
            };
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { is_first, stream: BufReader::new(stream) }
    }

    /// Trades a line with the other guest.
    pub(crate) fn trade(&mut self, ours: impl std::fmt::Display) -> String {
        self.stream.get_mut().write_all(format!("{ours}\n").as_bytes()).unwrap();
        (&mut self.stream).lines().next().expect("the other guest failed").unwrap()
    }
}
