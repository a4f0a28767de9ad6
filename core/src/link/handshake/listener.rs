//! The end that is called. It remembers nothing of a dialler.

use cambric_hal::{Incarnation, PeerFault, Secret};

use super::record::{Parameters, ProofKey, Record, kind};

/// Who is admitted to an endpoint.
#[derive(Clone, Copy)]
pub struct Listener {
    /// A dialler that names another is told that the endpoint has restarted.
    pub incarnation: Incarnation,
    /// The secret in its full address, if diallers are to prove that.
    pub secret: Option<Secret>,
    /// The job's key, or zeros. Every dialler needs it, and it admits one that has no secret.
    pub job_key: [u8; 16],
    /// Whether a dialler with no secret is admitted although there is no key.
    pub admit_anyone: bool,
}

/// Leaves out the key.
impl core::fmt::Debug for Listener {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Listener").field("admit_anyone", &self.admit_anyone).finish_non_exhaustive()
    }
}

/// What to do about a hello.
#[derive(Clone, Copy, Debug)]
pub enum Answer {
    /// Send a [refusal](Record::refusal) for this reason.
    Refuse(PeerFault),
    /// It is proven, but may be a replay. Send a [challenge](Caller::challenge).
    Challenge(Caller),
    /// Send a [welcome](Caller::welcome), if there is room for it.
    Admit(Caller),
}

impl Answer {
    /// Whether it turns away somebody who had no right to call.
    pub fn is_for_stranger(&self) -> bool {
        matches!(self, Self::Refuse(PeerFault::WrongKey | PeerFault::Uninvited))
    }
}

impl Listener {
    /// Judges a hello. `is_fresh` says whether its cookie, which is zero at first, is a recent one
    /// for this dialler.
    pub fn hear(&self, hello: &Record, is_fresh: impl FnOnce(u64) -> bool) -> Answer {
        match self.check(hello) {
            Err(fault) => Answer::Refuse(fault),
            Ok(key) if is_fresh(hello.cookie.get()) => Answer::Admit(Caller { hello: *hello, key }),
            Ok(key) => Answer::Challenge(Caller { hello: *hello, key }),
        }
    }

    fn check(&self, hello: &Record) -> Result<ProofKey, PeerFault> {
        if !hello.speaks_our_version() {
            return Err(PeerFault::WrongVersion);
        } else if Incarnation::new(hello.incarnation.get()).is_some_and(|it| it != self.incarnation)
        {
            return Err(PeerFault::Restarted);
        }
        let secret = match hello.uses_secret {
            0 if self.job_key == [0; 16] && !self.admit_anyone => return Err(PeerFault::Uninvited),
            0 => None,
            _ => Some(self.secret.ok_or(PeerFault::WrongKey)?),
        };
        let key = ProofKey::new(&self.job_key, secret);
        (hello.is_hello() && key.has_signed(hello)).then_some(key).ok_or(PeerFault::WrongKey)
    }
}

/// A dialler whose hello is proven.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    hello: Record,
    key: ProofKey,
}

impl Caller {
    /// Its nonce.
    pub fn nonce(&self) -> u64 {
        self.hello.nonce()
    }

    /// The cookie that it came with.
    pub fn cookie(&self) -> u64 {
        self.hello.cookie.get()
    }

    /// What its transport has to tell.
    pub fn parameters(&self) -> Parameters {
        self.hello.parameters
    }

    /// Asks it to come back with this cookie, which is not zero.
    pub fn challenge(&self, cookie: u64) -> Record {
        self.answer(kind::CHALLENGE, cookie, Parameters::default())
    }

    /// Opens the connection.
    pub fn welcome(&self, parameters: Parameters) -> Record {
        self.answer(kind::WELCOME, 0, parameters)
    }

    /// Turns it away after all.
    pub fn refuse(&self, fault: PeerFault) -> Record {
        Record::refusal(self.nonce(), self.hello.label(), fault)
    }

    fn answer(&self, kind: u8, cookie: u64, parameters: Parameters) -> Record {
        let mut answer = Record::new(kind, self.nonce(), self.hello.label());
        answer.cookie = cookie.into();
        answer.parameters = parameters;
        self.key.sign(answer)
    }
}
