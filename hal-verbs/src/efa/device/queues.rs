//! One queue pair, driven through its rings or through verbs calls.
#![allow(unsafe_code)]

use std::os::fd::RawFd;

use cambric_hal::Error;

use super::EfaConfig;
use super::calls::Calls;
use super::card::{Card, Handle};
use super::setup::{Objects, Rings, Shape};
use crate::efa::ring::{Completion, Destination, Span, Work};
use crate::object::CompletionChannel;

pub(super) struct Queues {
    driver: Driver,
    objects: Objects,
}

enum Driver {
    Rings(Rings),
    Calls(Calls),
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
                Some(Ok(rings)) => Driver::Rings(rings),
                _ => Driver::Calls(Calls::new(card, &objects)?),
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
        matches!(self.driver, Driver::Rings(_))
    }

    pub(super) fn descriptor(&self) -> Option<RawFd> {
        self.objects.channel.as_ref().map(CompletionChannel::descriptor)
    }

    /// # Safety
    /// Fewer sends are unfinished than the depth. The handle, which is that of `to`, and the
    /// work's local memory last until its completion or until `self` is dropped.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, id: u16, handle: &Handle, to: Destination, work: Work) {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.driver {
                Driver::Rings(rings) => rings.sends.post(id, to, &work),
                Driver::Calls(calls) => calls.post(id, handle.object.raw(), to, &{ work }),
            }
        }
    }

    /// # Safety
    /// Fewer receives are unfinished than the depth. The buffer is the card's until its completion
    /// or until `self` is dropped.
    #[inline]
    pub(super) unsafe fn post_receive(&mut self, id: u16, buffer: Span) {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.driver {
                Driver::Rings(rings) => rings.receives.post(id, buffer),
                Driver::Calls(calls) => calls.post_receive(id, buffer),
            }
        }
    }

    /// Posts a receive to the second queue pair, at once.
    ///
    /// # Safety
    /// As for [`post_receive`](Self::post_receive).
    pub(super) unsafe fn post_landing(&mut self, id: u16, buffer: Span) -> Result<(), Error> {
        match (&mut self.driver, &self.objects.landing) {
            (Driver::Rings(Rings { landing: Some(ring), .. }), _) => {
                // SAFETY: the caller's promise.
                unsafe { ring.post(id, buffer) };
                ring.flush();
                Ok(())
            }
            // SAFETY: the caller's promise.
            (Driver::Calls(calls), Some(pair)) => unsafe { calls.post_to(pair, id, buffer) },
            _ => Err(Error::Invalid("the EFA endpoint was opened without zero-copy receive")),
        }
    }

    #[inline]
    pub(super) fn flush_sends(&mut self) {
        match &mut self.driver {
            Driver::Rings(rings) => rings.sends.flush(),
            Driver::Calls(calls) => calls.flush_sends(),
        }
    }

    /// Gives the card the completion entries that were taken and then the receives that were posted.
    #[inline]
    pub(super) fn replenish(&mut self) {
        match &mut self.driver {
            Driver::Rings(rings) => {
                rings.completions.flush();
                rings.receives.flush();
            }
            Driver::Calls(calls) => calls.flush_receives(),
        }
    }

    /// The next completion of the rings, if it drives them.
    #[inline(always)]
    pub(super) fn pop_from_ring(&mut self) -> Option<Completion> {
        let Driver::Rings(rings) = &mut self.driver else { return None };
        rings.completions.pop()
    }

    /// The next completion by verbs calls, if it makes them.
    pub(super) fn pop_by_call(&mut self) -> Option<Completion> {
        let Driver::Calls(calls) = &mut self.driver else { return None };
        calls.pop()
    }

    #[inline]
    pub(super) fn is_empty(&mut self) -> bool {
        match &mut self.driver {
            Driver::Rings(rings) => rings.completions.is_empty(),
            Driver::Calls(calls) => calls.is_empty(),
        }
    }

    /// Makes the next completion turn the descriptor readable, and says whether the card can.
    pub(super) fn arm(&mut self) -> bool {
        let Some(channel) = &self.objects.channel else { return false };
        // One arming gives at most one event.
        let was_interrupted = channel.drain();
        let Driver::Rings(rings) = &mut self.driver else {
            return self.objects.queue.arm().is_ok();
        };
        if was_interrupted {
            rings.completions.count_interrupt();
        }
        rings.completions.arm();
        true
    }
}
