//! An echo server, set up by `CAMBRIC_*` variables. It prints its address, and ends with its input.

use std::{io, process, thread};

use cambric::{Config, Error};
use cambric_tests_net::Station;

fn main() -> Result<(), Error> {
    let mut station = Station::open(&Config::from_env()?);
    println!("{}", station.domain.address(station.own.endpoint)?);
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
    station.serve()
}
