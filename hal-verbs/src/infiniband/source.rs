//! Reads a datagram's sender from the header that the device puts before it.

use core::net::{Ipv4Addr, Ipv6Addr};

/// The room for a global route header at the front of every receive buffer.
pub(super) const HEADER_LEN: usize = 40;

/// The sender's GID, if the datagram was addressed to `own` rather than another of the port's.
///
/// The header is laid out as IPv6's, except on RoCE v2 over IPv4: there its second half is the
/// IPv4 header, and its first half is undefined.
#[inline]
pub(super) fn sender_gid(header: &[u8; HEADER_LEN], own: Ipv6Addr) -> Option<[u8; 16]> {
    const PLAIN_IPV4: u8 = 0x45;
    if header[24..] == own.octets() {
        return header[8..24].try_into().ok();
    }
    let is_ours = header[20] == PLAIN_IPV4 && header[36..] == own.to_ipv4_mapped()?.octets();
    let sender = Ipv4Addr::new(header[32], header[33], header[34], header[35]);
    is_ours.then(|| sender.to_ipv6_mapped().octets())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(text: &str) -> Ipv6Addr {
        text.parse().unwrap()
    }

    #[test]
    fn an_ipv4_header_is_read_whatever_precedes_it() {
        let mut header = [0x60; HEADER_LEN];
        header[20..32].copy_from_slice(&[0x45, 0, 0, 80, 0, 0, 0x40, 0, 64, 17, 0xb6, 0x99]);
        header[32..].copy_from_slice(&[192, 0, 2, 2, 192, 0, 2, 1]);
        let sender = sender_gid(&header, gid("::ffff:192.0.2.1"));
        assert_eq!(sender, Some(gid("::ffff:192.0.2.2").octets()));
        assert_eq!(sender_gid(&header, gid("::ffff:192.0.2.3")), None);
        assert_eq!(sender_gid(&header, gid("fe80::1")), None);
    }

    #[test]
    fn a_global_header_is_not_mistaken_for_ipv4() {
        // The sender's 69 is 0x45, in the place where an IPv4 header would start.
        for (from, to) in [("fe80::2", "fe80::1"), ("::ffff:69.0.2.2", "::ffff:192.0.2.1")] {
            let mut header = [0x60; HEADER_LEN];
            header[8..24].copy_from_slice(&gid(from).octets());
            header[24..].copy_from_slice(&gid(to).octets());
            assert_eq!(sender_gid(&header, gid(to)), Some(gid(from).octets()));
        }
    }
}
