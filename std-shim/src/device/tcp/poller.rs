//! The set of sockets that the device waits on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};

use super::socket::Socket;
use crate::memory::fork::Descriptor;

/// Whose socket an event is for. An event may outlive the socket, so it is only ever a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Listener,
    Stranger(u32),
    Peer(u32),
}

impl Source {
    fn pack(self) -> EventData {
        EventData::new_u64(match self {
            Self::Listener => 0,
            Self::Stranger(index) => 1 << 32 | u64::from(index),
            Self::Peer(slot) => 2 << 32 | u64::from(slot),
        })
    }

    fn unpack(data: EventData) -> Self {
        match data.u64() >> 32 {
            0 => Self::Listener,
            1 => Self::Stranger(data.u64() as u32),
            _ => Self::Peer(data.u64() as u32),
        }
    }
}

/// What a socket is waited on for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interest {
    Input,
    InputAndRoom,
}

pub(super) const EVENTS_PER_LOOK: usize = 64;
/// Room for the events of one look.
pub(super) type Events = [MaybeUninit<epoll::Event>; EVENTS_PER_LOOK];

#[derive(Debug)]
pub(super) struct Poller(Descriptor);

impl Poller {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC))?))
    }

    pub(super) fn descriptor(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }

    /// Adds a socket, or changes how it is waited on.
    pub(super) fn set(&self, socket: &Socket, source: Source, interest: Interest) -> Result<()> {
        let flags = match interest {
            Interest::Input => EventFlags::IN,
            Interest::InputAndRoom => EventFlags::IN | EventFlags::OUT,
        };
        match epoll::modify(&self.0, socket, source.pack(), flags) {
            Err(Errno::NOENT) => epoll::add(&self.0, socket, source.pack(), flags),
            outcome => outcome,
        }
    }

    pub(super) fn remove(&self, socket: &Socket) {
        let _ = epoll::delete(&self.0, socket);
    }

    /// The sockets that are ready now, and whether each has room for writing.
    pub(super) fn look<'a>(
        &self,
        events: &'a mut Events,
    ) -> impl Iterator<Item = (Source, bool)> + use<'a> {
        let ready = epoll::wait(&self.0, events, Some(&Timespec::default()));
        ready
            .into_iter()
            .flat_map(|(ready, _)| ready.iter().copied())
            .map(|event| (Source::unpack(event.data), { event.flags }.contains(EventFlags::OUT)))
    }
}
