//! The handshake that opens a connection, without I/O.
//!
//! Each side offers a random token, and believes the other only when it sees that token echoed. A
//! hello that merely claims a new start is answered with a fresh token, so a delayed one from a
//! dead incarnation changes nothing. A link that is connected and ordered has no delayed hellos,
//! so there an offer may be believed at once.

use cambric_hal::Incarnation;

use crate::wire::{Hello, HelloKind};

/// A hello that is yet to be sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) kind: HelloKind,
    pub(super) token: u32,
    pub(super) echo: u32,
    /// Whom it answers, which need not be the connection's peer.
    pub(super) to: Option<Incarnation>,
    /// Whether we have no other connection with the peer.
    pub(super) is_sole: bool,
    /// Whether this dial is final, so that the peer may open without hearing more.
    pub(super) is_final: bool,
}

/// What a hello calls for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Ignore,
    /// Send this, and wait for its echo.
    Offer(Reply),
    /// The hello is from the present.
    Believe,
    /// The peer has proved that it has begun anew. Start again with this token, and believe it.
    Replace {
        token: u32,
    },
    /// The peer has no such connection.
    Forgotten,
    /// We have no such connection. Send this.
    Disown(Reply),
}

#[derive(Debug, Default)]
pub(super) struct Handshake {
    token: u32,
    /// The token on offer to a peer that says it has started again.
    candidate: u32,
    /// Known once the hellos agree.
    peer_token: Option<u32>,
}

impl Handshake {
    pub(super) fn new(random: u64) -> Self {
        let (token, candidate) = ((random as u32).max(1), ((random >> 32) as u32).max(1));
        Self { token, candidate, peer_token: None }
    }

    pub(super) fn set_token(&mut self, token: u32) {
        self.token = token;
    }

    /// It is 0 on a connection that has ended.
    #[inline]
    pub(super) fn token(&self) -> u32 {
        self.token
    }

    pub(super) fn agree(&mut self, hello: &Hello) {
        self.peer_token = Some(hello.token);
    }

    pub(super) fn is_agreed_with(&self, hello: &Hello) -> bool {
        self.peer_token == Some(hello.token)
    }

    /// A hello of our own.
    pub(super) fn hello(&self, kind: HelloKind) -> Reply {
        let (token, echo) = (self.token, self.peer_token.unwrap_or(0));
        Reply { kind, token, echo, to: None, is_sole: false, is_final: false }
    }

    pub(super) fn on_hello(&self, hello: &Hello) -> Step {
        let (is_agreed, to) = (self.peer_token.is_some(), hello.address.incarnation());
        let answer = |kind, token| Reply { token, echo: hello.token, to, ..self.hello(kind) };
        match hello.kind {
            HelloKind::Unknown if is_agreed && hello.echo == self.token => Step::Forgotten,
            HelloKind::Unknown => Step::Ignore,
            _ if hello.echo == self.token => Step::Believe,
            // The peer that we have agreed with answered a stale offer, and has not begun anew.
            HelloKind::Offer if self.is_agreed_with(hello) => Step::Ignore,
            _ if is_agreed && hello.echo == self.candidate => {
                Step::Replace { token: self.candidate }
            }
            HelloKind::Offer if !is_agreed && hello.is_final => Step::Believe,
            HelloKind::Offer if !is_agreed => Step::Offer(answer(HelloKind::Offer, self.token)),
            HelloKind::Offer if hello.echo == 0 => {
                Step::Offer(answer(HelloKind::Offer, self.candidate))
            }
            HelloKind::Offer => Step::Ignore,
            HelloKind::Agreed | HelloKind::Ping => Step::Disown(answer(HelloKind::Unknown, 0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use cambric_hal::{Address, Path};

    use super::*;
    use crate::wire::Parameters;

    fn sent(Reply { kind, token, echo, is_sole, is_final, .. }: Reply) -> Hello {
        let (parameters, address) = (Parameters::default(), Address::new(Path::Node(1)));
        Hello { kind, is_sole, is_final, token, echo, parameters, address }
    }

    /// Runs a handshake in which `dialler` speaks first, and gives the step that it ends with.
    fn shake(dialler: &mut Handshake, acceptor: &Handshake) -> (Step, Hello) {
        let Step::Offer(offer) = acceptor.on_hello(&sent(dialler.hello(HelloKind::Offer))) else {
            panic!("a bare offer was believed");
        };
        assert!(matches!(dialler.on_hello(&sent(offer)), Step::Believe));
        dialler.agree(&sent(offer));
        let agreed = sent(dialler.hello(HelloKind::Agreed));
        (acceptor.on_hello(&agreed), agreed)
    }

    #[test]
    fn only_an_echo_replaces_a_connection() {
        let (mut first, mut acceptor) = (Handshake::new(1), Handshake::new(2 | 3 << 32));
        let (step, agreed) = shake(&mut first, &acceptor);
        assert!(matches!(step, Step::Believe));
        acceptor.agree(&agreed);
        assert!(matches!(shake(&mut Handshake::new(4), &acceptor).0, Step::Replace { token: 3 }));
    }

    #[test]
    fn a_final_offer_is_believed_at_once() {
        let offer = Reply { is_final: true, ..Handshake::new(1).hello(HelloKind::Offer) };
        assert!(matches!(Handshake::new(2).on_hello(&sent(offer)), Step::Believe));
    }

    #[test]
    fn a_ping_finds_out_that_the_peer_has_forgotten() {
        let mut dialler = Handshake::new(1);
        shake(&mut dialler, &Handshake::new(2));
        let ping = sent(dialler.hello(HelloKind::Ping));
        let Step::Disown(unknown) = Handshake::new(5).on_hello(&ping) else { panic!() };
        assert!(matches!(dialler.on_hello(&sent(unknown)), Step::Forgotten));
    }
}
