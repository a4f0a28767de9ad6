//! Altered and made-up frames into an Ethernet link. Whatever they say, a neighbour whose address
//! was supplied is still reached, and only frames for the link's port become datagrams.
#![no_main]

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use cambric_core::link::{Ethernet, EthernetConfig};
use cambric_fuzz::{HEAP, Script};
use cambric_hal::{Card, Checksum, Datagram, DatagramSink, Frames, Full, Instant, Owner, Path};

const PORT: u16 = 7000;
const IP_START: usize = 14;
const OURS: u8 = 1;
const THEIRS: u8 = 2;

/// A driver whose frames the target moves by hand.
struct Cable {
    host: u8,
    is_full: bool,
    sent: Vec<Vec<u8>>,
    /// A frame, and whether the card has verified it.
    arriving: Option<(Vec<u8>, bool)>,
}

impl Frames for Cable {
    fn card(&self) -> Card {
        Card::new(mac(self.host), 8)
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        assert!((60..=1514).contains(&len), "a frame of {len} bytes was sent");
        if self.is_full {
            return Err(Full);
        }
        fill(self.sent.push_mut(vec![0; len]));
        Ok(())
    }

    fn receive(&mut self, _: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        self.arriving.take().map(|(frame, is_verified)| take(&frame, is_verified));
    }
}

#[derive(Default)]
struct Heard(Vec<Vec<u8>>);

impl DatagramSink for Heard {
    fn datagram(&mut self, _: &Path, datagram: &[u8]) {
        self.0.push(datagram.to_vec());
    }

    fn unreachable(&mut self, _: &Path) {}

    fn too_big(&mut self, _: &Path, _: usize) {}
}

fn mac(host: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, host]
}

fn address(host: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, host), PORT)
}

/// A link on half of the last byte's range, so that the other half is behind its gateway.
fn link(host: u8, neighbour: u8) -> Ethernet<Cable> {
    let mut config = EthernetConfig::small(address(host), 25);
    config.gateway = Some(*address(100).ip());
    let cable = Cable { host, is_full: false, sent: Vec::new(), arriving: None };
    let mut link = Ethernet::new(*HEAP, cable, &config).unwrap();
    link.set_neighbour(*address(neighbour).ip(), Some(mac(neighbour))).unwrap();
    link.flush();
    link
}

fn send(link: &mut Ethernet<Cable>, host: u8, datagram: &[u8]) -> Vec<u8> {
    let _ = link.send(&Path::Ip(address(host).into()), &[datagram.into()]);
    link.frames().sent.last().expect("a link announces itself").clone()
}

fn hear(link: &mut Ethernet<Cable>, now: Instant, frame: &[u8], is_verified: bool) -> Vec<Vec<u8>> {
    let mut heard = Heard::default();
    link.poll(now, 8, &mut Heard::default());
    link.frames_mut().arriving = Some((frame.to_vec(), is_verified));
    link.poll(now, 8, &mut heard);
    link.prepare_wait();
    heard.0
}

/// Stores the Internet checksum of `bytes` in them, at `field`.
fn mend_checksum(bytes: &mut [u8], field: usize) -> Option<()> {
    bytes.get_mut(field..field + 2)?.fill(0);
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum = bytes.chunks(2).map(word).sum::<u32>() % 0xffff;
    bytes[field..field + 2].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    Some(())
}

/// Mends the checksums of IP and ICMP, which a fuzzer would not guess.
fn seal(frame: &mut [u8]) -> Option<()> {
    let packet = frame.get_mut(IP_START..)?;
    let [first, _, high, low, _, _, _, _, _, protocol] = *packet.first_chunk()?;
    let (header_len, len) = (usize::from(first & 0xf) * 4, u16::from_be_bytes([high, low]));
    mend_checksum(packet.get_mut(..header_len)?, 10)?;
    mend_checksum(packet.get_mut(header_len..len.into()).filter(|_| protocol == 1)?, 2)
}

/// An ICMP error about a frame that was sent, under the headers of one that arrived.
fn icmp_error(arrived: &[u8], sent: &[u8], code: u8) -> Vec<u8> {
    let (icmp, quoted) = ([3, code, 0, 0, 0, 0, 2, 0], &sent[IP_START..][..28]);
    let mut frame = [&arrived[..IP_START + 20], &icmp, quoted].concat();
    frame[IP_START + 2..][..2].copy_from_slice(&56u16.to_be_bytes());
    frame[IP_START + 9] = 1;
    frame
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut script, mut now) = (Script(input), Instant::ZERO);
    let (mut ours, mut theirs) = (link(OURS, THEIRS), link(THEIRS, OURS));
    let announcement = theirs.frames().sent[0].clone();
    let mut ours_last = send(&mut ours, THEIRS, b"first");
    while let Some(step) = script.step(8) {
        let mut frame = match step {
            0 => script.bytes().to_vec(),
            1 => announcement.clone(),
            2 => icmp_error(&send(&mut theirs, OURS, &[]), &ours_last, script.byte() % 5),
            3 | 4 => send(&mut theirs, OURS, &vec![1; script.size() % 1473]),
            5 => {
                ours_last = send(&mut ours, script.byte(), &vec![2; script.size() % 2000]);
                continue;
            }
            6 => {
                ours.frames_mut().is_full ^= true;
                continue;
            }
            _ => {
                now += Duration::from_millis(script.size() as u64);
                continue;
            }
        };
        script.alter(&mut frame);
        if step != 1 && script.byte() != 1 {
            seal(&mut frame);
        }
        for datagram in hear(&mut ours, now, &frame, step == 4) {
            let udp = &frame[IP_START + usize::from(frame[IP_START] & 0xf) * 4..];
            assert!(udp[2..4] == PORT.to_be_bytes() && udp[8..].starts_with(&datagram));
        }
    }
    ours.frames_mut().is_full = false;
    let last = send(&mut ours, THEIRS, b"last");
    assert_eq!(hear(&mut theirs, now, &last, false), [b"last"]);
});
