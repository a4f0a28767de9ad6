//! One queue pair, driven through its rings or through verbs calls.
#![allow(unsafe_code)]

use std::os::fd::RawFd;

use cambric_hal::Error;

use super::EfaConfig;
use super::calls::Calls;
use super::card::Card;
use super::peers::Peer;
use super::setup::{Objects, Rings, Shape};
use crate::efa::ring::{Completion, Destination, Receive, Span, Work};
use crate::object::CompletionChannel;

/// The data path of a queue pair.
pub(super) trait Driver {
    /// The next completion, which stays until [`advance`](Self::advance).
    fn peek(&mut self) -> Option<&Completion>;

    fn advance(&mut self);

    /// With `more`, the card may not notice the request before a flush.
    ///
    /// # Safety
    /// Fewer sends are unfinished than the depth. The peer's handle, which is that of `to`, and
    /// the work's local memory last until its completion or until the queues are dropped.
    unsafe fn post(&mut self, id: u16, peer: &Peer, to: Destination, work: Work, more: bool);

    fn flush_sends(&mut self);

    /// A few receives may wait for others before the card is told of them.
    ///
    /// # Safety
    /// Fewer receives are unfinished than the depth. The buffer is the card's until its completion
    /// or until the queues are dropped.
    unsafe fn post_receive(&mut self, receive: &Receive);

    fn flush_receives(&mut self);
}

impl Driver for Rings {
    #[inline]
    fn peek(&mut self) -> Option<&Completion> {
        self.completions.peek()
    }

    #[inline]
    fn advance(&mut self) {
        self.completions.advance();
    }

    unsafe fn post(&mut self, id: u16, _: &Peer, to: Destination, work: Work, more: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.sends.post(id, to, &work, more) }
    }

    #[inline]
    fn flush_sends(&mut self) {
        self.sends.flush();
    }

    #[inline]
    unsafe fn post_receive(&mut self, receive: &Receive) {
        // SAFETY: the caller's promise.
        unsafe { self.receives.post(*receive) }
    }

    fn flush_receives(&mut self) {
        self.receives.flush();
    }
}

#[expect(clippy::large_enum_variant, reason = "every packet reaches the rings")]
pub(super) enum AnyDriver {
    Rings(Rings),
    Calls(Box<Calls>),
}

pub(super) struct Queues {
    pub(super) driver: AnyDriver,
    objects: Objects,
}

impl Queues {
    pub(super) fn new(card: &Card, config: &EfaConfig) -> Result<Self, Error> {
        let objects = Objects::new(card, config)?;
        // SAFETY: the objects are new, and live as long as the one driver that uses them.
        let driver = unsafe {
            let rings = config.rings.then(|| objects.rings(card));
            if let Some(Err(why)) = rings {
                log::info!("EFA makes verbs calls: {why}");
            }
            match rings {
                Some(Ok(rings)) => AnyDriver::Rings(rings),
                _ => AnyDriver::Calls(Box::new(Calls::new(card, &objects)?)),
            }
        };
        Ok(Self { driver, objects })
    }

    pub(super) fn qpn(&self) -> u16 {
        self.objects.pair.number() as u16
    }

    pub(super) fn landing_qpn(&self) -> Option<u16> {
        self.objects.landing.as_ref().map(|pair| pair.number() as u16)
    }

    pub(super) fn shape(&self) -> Shape {
        self.objects.shape
    }

    #[inline]
    pub(super) fn has_rings(&self) -> bool {
        matches!(self.driver, AnyDriver::Rings(_))
    }

    pub(super) fn descriptor(&self) -> Option<RawFd> {
        self.objects.channel.as_ref().map(CompletionChannel::descriptor)
    }

    /// Posts a receive to the second queue pair, at once.
    ///
    /// # Safety
    /// As for [`Driver::post_receive`].
    pub(super) unsafe fn post_landing(&mut self, id: u16, buffer: Span) -> Result<(), Error> {
        match (&mut self.driver, &self.objects.landing) {
            (AnyDriver::Rings(Rings { landing: Some(ring), .. }), _) => {
                // SAFETY: the caller's promise.
                unsafe { ring.post(Receive::new(id, buffer)) };
                Ok(())
            }
            // SAFETY: the caller's promise.
            (AnyDriver::Calls(calls), Some(pair)) => unsafe { calls.post_to(pair, id, buffer) },
            _ => Err(Error::Invalid("the EFA endpoint was opened without zero-copy receive")),
        }
    }

    /// The driver, for work that can spare an indirect call.
    #[inline]
    pub(super) fn any(&mut self) -> &mut dyn Driver {
        match &mut self.driver {
            AnyDriver::Rings(rings) => rings,
            AnyDriver::Calls(calls) => &mut **calls,
        }
    }

    /// Makes the next completion turn the descriptor readable, and says whether the card can.
    pub(super) fn arm(&mut self) -> bool {
        let Some(channel) = &self.objects.channel else { return false };
        // One arming gives at most one event.
        let was_interrupted = channel.drain();
        let AnyDriver::Rings(rings) = &mut self.driver else {
            return self.objects.queue.arm().is_ok();
        };
        if was_interrupted {
            rings.completions.count_interrupt();
        }
        rings.completions.arm();
        true
    }
}
