//! Altered and made-up datagrams into a reliable link that is talking to a real peer.
#![no_main]

use std::time::Duration;

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_fuzz::{Auditor, HEAP, Script};
use cambric_hal::{Address, Device, Incarnation, Lent, Path, PeerSlot, Token};
use cambric_hal_sim::{Interface, Lossy, Network};
use siphasher::sip::SipHasher24;

static PAYLOAD: [u8; 1 << 16] = [7; 1 << 16];

struct End {
    link: Reliable<Lossy>,
    sink: Auditor,
    other: Address,
    tokens_held: usize,
}

impl End {
    fn new(network: &Network, node: u64, checksummed: bool) -> Self {
        let device = network.lossy(node, Interface { checksummed, ..Interface::ETHERNET });
        let mut config = ReliableConfig::small(Incarnation::from_seed(node), node.into());
        config.admit_anyone = true;
        let link = Reliable::new(*HEAP, device, &config).unwrap();
        let other = Address::new(Path::Node(1 - node));
        Self { link, sink: Auditor::default(), other, tokens_held: 0 }
    }

    fn dial(&mut self) {
        if let Some(slot) = self.sink.open_slot() {
            self.link.open(slot, &self.other).unwrap();
        }
    }

    fn close(&mut self, slot: PeerSlot) {
        self.sink.open.remove(&slot);
        self.link.close(slot);
    }

    fn act(&mut self, script: &mut Script<'_>) {
        let (action, len) = (script.byte(), script.size());
        let Some(&slot) = self.sink.open.last() else { return self.dial() };
        let route = self.link.route(slot);
        match action % 8 {
            0 => self.dial(),
            1 => self.close(slot),
            2 => self.link.probe(slot),
            3 => self.link.recall(slot, Token(0)),
            4 => {
                let payload = PAYLOAD[..len % (route.max_bulk - 8)].into();
                // SAFETY: the payload is static.
                let lent = unsafe { self.link.lend(slot, &[1; 8], payload, None, Token(0)) };
                self.tokens_held += usize::from(lent == Ok(Lent::Held));
            }
            _ => drop(self.link.send(slot, &[], PAYLOAD[..len % route.max_packet].into(), false)),
        }
    }
}

/// Signs a greeting with the default key, and mends the checksum, as any peer of the job could.
fn sealed(mut datagram: Vec<u8>) -> Vec<u8> {
    if datagram.len() == 48 && datagram[0] < 0xc4 {
        let signature = SipHasher24::new().hash(&datagram[..36]);
        datagram[36..44].copy_from_slice(&signature.to_le_bytes());
    }
    if let Some((body, checksum)) = datagram.split_last_chunk_mut() {
        *checksum = (SipHasher24::new().hash(body) as u32).to_le_bytes();
    }
    datagram
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut script, network) = (Script(input), Network::new(1));
    network.keep_trace(48);
    let checksummed = script.byte() & 1 != 0;
    let mut ends = [0, 1].map(|node| End::new(&network, node, checksummed));
    let pass = |ends: &mut [End], time| {
        network.advance(time);
        for end in ends {
            end.link.poll(network.now(), 64, &mut end.sink);
            end.link.prepare_wait();
        }
    };
    ends[1].dial();
    for _ in 0..script.byte() % 8 {
        pass(&mut ends, Duration::from_micros(10));
    }
    while let Some(step) = script.step(8) {
        match step {
            0 | 1 => ends[usize::from(step)].act(&mut script),
            2 => network.inject(1, 0, &sealed(script.bytes().to_vec())),
            3 | 4 => network.inject(1, 0, &sealed(script.altered_packet(&network, 1))),
            5 => network.hold(1, 0, usize::from(script.byte() % 4)),
            6 => drop(ends[0].link.tend(network.now(), 8)),
            _ => pass(&mut ends, Duration::from_micros(10 << (script.byte() % 20))),
        }
    }
    for end in &mut ends {
        end.link.poll(network.now(), 1024, &mut end.sink);
        end.sink.open.clone().into_iter().for_each(|slot| end.close(slot));
        end.link.poll(network.now(), 1024, &mut end.sink);
        assert_eq!(end.sink.tokens_back, end.tokens_held, "a lent payload never came back");
    }
});
