//! A second socket on the same port, connected to a peer that has all our attention.
//!
//! The kernel looks up no route for a connected socket, which takes a tenth off a ping-pong. This
//! one is only a short cut: anything else that happens, be it another peer, a long datagram, an
//! error or a wait, hands the peer back to the main socket.

use std::net::SocketAddr;
use std::time::Duration;

use cambric_hal::{DatagramSink, Instant};
use rustix::io::Errno;

use super::socket::{Burst, Socket};

/// This many short messages in a row make a peer the favourite.
pub(super) const STREAK: u32 = 256;
/// Longer ones gain more from being read in batches, or straight into their place.
const SHORT: usize = 16 << 10;
/// How long, and for how many polls, the main socket goes unread meanwhile. The time that a poll is
/// given may stand still for milliseconds.
const NEGLECT: Duration = Duration::from_micros(25);
const NEGLECT_POLLS: u32 = 128;

#[derive(Debug, Default)]
pub(super) struct Favourite {
    peer: Option<SocketAddr>,
    streak: u32,
    /// Whether the streak has had datagrams that the kernel merged. Allowing that makes each
    /// receive dearer.
    has_merged: bool,
    socket: Option<Socket>,
    /// The socket gets nothing new, and is closed once it has been read.
    is_retired: bool,
    /// The socket has run dry, so nothing is left that came from others before it was connected.
    is_purged: bool,
    /// Whether the last poll found a message, so that more are likely.
    is_busy: bool,
    main_due: Instant,
    polls: u32,
}

impl Favourite {
    /// Takes note of what came to the main socket.
    #[inline]
    pub(super) fn observe(&mut self, burst: &Burst<'_>) {
        let goes_on = self.peer.replace(burst.peer) == Some(burst.peer);
        self.streak = if goes_on && burst.bytes.len() <= SHORT { self.streak + 1 } else { 0 };
        self.has_merged = self.streak > 0 && self.has_merged || burst.bytes.len() > burst.segment;
        // The answer that came while the socket was being made is no reason to give that up.
        if self.socket.is_some() && self.streak == 0 {
            self.retire();
        }
    }

    /// Connects a socket if a peer has earned one. `main` must have nothing left to read.
    #[inline]
    pub(super) fn promote(&mut self, main: &Socket) {
        if self.streak >= STREAK && self.socket.is_none() {
            self.socket =
                self.peer.and_then(|peer| main.connected_twin(peer, self.has_merged).ok());
            (self.streak, self.is_retired, self.is_purged) = (0, false, false);
        }
    }

    /// Returns whether there is a socket that polls have yet to empty.
    #[cold]
    pub(super) fn retire(&mut self) -> bool {
        self.streak = 0;
        if !std::mem::replace(&mut self.is_retired, true) {
            self.socket.take_if(|socket| socket.turn_away().is_err());
        }
        self.socket.is_some()
    }

    /// Lets `send` use the socket if `to` is the favourite, and returns whether that worked.
    #[inline]
    pub(super) fn send<T>(
        &mut self,
        to: SocketAddr,
        send: impl FnOnce(&Socket) -> Result<T, Errno>,
    ) -> bool {
        let socket = self.socket.as_ref().filter(|_| !self.is_retired && self.peer == Some(to));
        let Some(socket) = socket else { return false };
        send(socket).inspect_err(|_| _ = self.retire()).is_ok()
    }

    /// Reports what has arrived, and returns whether the main socket is to be read too. A datagram of
    /// `whole` bytes is probably one of several, which the main socket learns to merge.
    #[inline]
    pub(super) fn poll(
        &mut self,
        now: Instant,
        budget: usize,
        whole: usize,
        room: &mut [u8],
        sink: &mut impl DatagramSink,
    ) -> bool {
        // A caller that does not spin is given all that there is.
        let is_main_due = now >= self.main_due || self.polls.is_multiple_of(NEGLECT_POLLS);
        let was_busy = std::mem::take(&mut self.is_busy);
        self.polls = self.polls.wrapping_add(1);
        for _ in 0..budget.max(1) {
            let Some(socket) = &self.socket else { return true };
            let received = match self.peer.filter(|_| self.is_purged && !self.is_retired) {
                Some(peer) => socket.receive_from(peer, room),
                None => socket.receive(room),
            };
            match received {
                Ok(burst @ Burst { bytes, .. }) => {
                    burst.report(sink);
                    self.is_busy = true;
                    if bytes.len() > SHORT || bytes.len() >= whole && !socket.may_merge {
                        self.retire();
                    } else if !is_main_due && !was_busy && !self.is_retired {
                        return false;
                    }
                }
                Err(Errno::AGAIN | Errno::NOTSOCK) if self.is_retired => self.socket = None,
                Err(Errno::AGAIN) => {
                    self.is_purged = true;
                    break;
                }
                Err(_) => _ = self.retire(),
            }
        }
        if is_main_due {
            self.main_due = now + NEGLECT;
        }
        is_main_due && !self.is_retired
    }

    #[cfg(test)]
    pub(super) fn is_chosen(&self) -> bool {
        self.socket.is_some()
    }
}
