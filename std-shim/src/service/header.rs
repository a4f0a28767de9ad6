//! What marks an untagged message as a request or as its answer: its 64 bits of immediate data.
//!
//! | Bits | 63 to 60 | 59 to 44 | 43 to 0 |
//! |---|---|---|---|
//! | Field | kind | the request's tag | the call's number, which its client chose |

const ID_BITS: u32 = 44;
pub(super) const MAX_ID: u64 = (1 << ID_BITS) - 1;

/// The last four are refusals, whose body is the server's limit on requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 0xa,
    Reply = 0xb,
    Refused = 0xc,
    TooLong = 0xd,
    NotAdmitting = 0xe,
    Unanswered = 0xf,
}

const KINDS: [Kind; 6] = [
    Kind::Request,
    Kind::Reply,
    Kind::Refused,
    Kind::TooLong,
    Kind::NotAdmitting,
    Kind::Unanswered,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) tag: u16,
    pub(super) id: u64,
}

impl Header {
    pub(super) fn parse(data: u64) -> Option<Self> {
        let kind = KINDS.into_iter().find(|&kind| kind as u64 == data >> 60)?;
        Some(Self { kind, tag: (data >> ID_BITS) as u16, id: data & MAX_ID })
    }

    pub(super) fn emit(self) -> u64 {
        (self.kind as u64) << 60 | u64::from(self.tag) << ID_BITS | self.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_keep_their_bits_and_other_data_is_no_header() {
        let request = Header { kind: Kind::Request, tag: 0x1234, id: MAX_ID - 1 };
        assert_eq!(request.emit(), 0xa123_4fff_ffff_fffe);
        for kind in KINDS {
            let header = Header { kind, ..request };
            assert_eq!(Header::parse(header.emit()), Some(header));
        }
        assert_eq!([0, 99, u64::MAX / 2].map(Header::parse), [None; 3]);
    }
}
