//! `show-log ELF`: prints the defmt log on standard input, as it comes.

use std::error::Error;
use std::io::Read;

use defmt_decoder::{DecodeError, Table};

fn main() -> Result<(), Box<dyn Error>> {
    let elf = std::fs::read(std::env::args().nth(1).ok_or("usage: show-log ELF")?)?;
    let table = Table::parse(&elf)?.ok_or("the ELF file has no defmt table")?;
    let (mut decoder, mut bytes) = (table.new_stream_decoder(), [0; 256]);
    while let len @ 1.. = std::io::stdin().read(&mut bytes)? {
        decoder.received(&bytes[..len]);
        loop {
            match decoder.decode() {
                Ok(entry) => println!("{}", entry.display(false)),
                Err(DecodeError::UnexpectedEof) => break,
                Err(DecodeError::Malformed) => println!("(a damaged entry)"),
            }
        }
    }
    Ok(())
}
