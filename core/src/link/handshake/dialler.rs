//! The end that calls.

use cambric_hal::{Address, Incarnation, PeerFault};

use super::record::{Parameters, ProofKey, Record, kind};

/// One dial, from its first hello to the welcome.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialler {
    key: ProofKey,
    nonce: u64,
    incarnation: Option<Incarnation>,
    uses_secret: bool,
    /// From the last challenge.
    cookie: Option<u64>,
}

/// What a listener's answer means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The listener has proved itself. Send the hello again.
    Challenged,
    /// The same challenge again: the listener lives, and is not ready.
    Waiting,
    /// The connection is open, and these are the listener's.
    Welcomed(Parameters),
    /// The dial has failed.
    Refused(PeerFault),
    /// It is not from the listener, or not for this dial.
    Unproven,
}

impl Dialler {
    /// Starts a dial to `address`, with the job's key or zeros. Nobody must be able to guess the
    /// nonce, or an old answer would pass for a new one.
    pub fn new(address: &Address, job_key: &[u8; 16], nonce: u64) -> Self {
        Self {
            key: ProofKey::new(job_key, address.secret()),
            nonce,
            incarnation: address.incarnation(),
            uses_secret: address.secret().is_some(),
            cookie: None,
        }
    }

    /// Whether the listener has proved itself, so that packets may go with the hello.
    pub(crate) fn is_challenged(&self) -> bool {
        self.cookie.is_some()
    }

    /// What to send now, and again if it may be lost.
    pub fn hello(&self, label: u32, parameters: Parameters) -> Record {
        let mut hello = Record::new(kind::HELLO, self.nonce, label);
        hello.cookie = self.cookie.unwrap_or(0).into();
        hello.incarnation = self.incarnation.map_or(0, Incarnation::get).into();
        hello.uses_secret = self.uses_secret.into();
        hello.parameters = parameters;
        self.key.sign(hello)
    }

    /// Takes an answer. A refusal has no proof, so the transport must know that it is for this dial.
    pub fn hear(&mut self, answer: &Record) -> Progress {
        if let Some(fault) = answer.fault() {
            return Progress::Refused(fault);
        } else if answer.is_hello() || answer.nonce() != self.nonce || !self.key.has_signed(answer)
        {
            return Progress::Unproven;
        } else if !answer.speaks_our_version() || answer.ciphers != 0 {
            return Progress::Refused(PeerFault::WrongVersion);
        }
        let cookie = answer.cookie.get();
        match answer.kind {
            kind::WELCOME => Progress::Welcomed(answer.parameters),
            _ if self.cookie.replace(cookie) == Some(cookie) => Progress::Waiting,
            _ => Progress::Challenged,
        }
    }
}
