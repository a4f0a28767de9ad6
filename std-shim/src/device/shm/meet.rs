//! How two endpoints meet: one dials and greets, and the other greets back or refuses.
//!
//! The dialler's ring is in its own memory, so it can send before it is answered. When both dial
//! at once, the one with the lower name withdraws its dial and answers the other's with the same
//! ring, so that a pair needs one socket and one mailbox each.

use std::mem;

use cambric_core::link::handshake::{Answer, Dialler, Progress, Record};
use cambric_core::storage::bell::Duty;
use cambric_hal::{Address, Error, Path, PeerFault, Sink};
use rustix::io::Errno;

use super::Shm;
use super::channel::Channel;
use super::connection::{BATCH, Role, Stage};
use super::layout::{Inbox, Outbox};
use super::message::{Greeting, Message};
use super::socket::Socket;
use crate::memory::file::{MemoryFile, os_error};

const TOO_MANY: Error = Error::Limit("shared-memory connections that are opening or closing");

impl Shm {
    pub(super) fn dial(&mut self, slot: u32, address: &Address) -> Result<(), Error> {
        let here = |path| match path {
            Path::Shm { host, name } if host == 0 || host == self.identity.host => Some(name),
            _ => None,
        };
        let name = address.paths().find_map(here).ok_or(PeerFault::Unreachable)?;
        let socket = Socket::new().map_err(|errno| os_error("cannot open a Unix socket", errno))?;
        let linked =
            self.connections.iter().any(|(_, other)| other.name == name && other.slot.is_some());
        let id = self.connections.add(socket, Stage::Connecting, name).map_err(|_| TOO_MANY)?;
        self.connections[id].mergeable = !linked && name != self.identity.name;
        // The same user needs no secret.
        let process = Address::new(address.identity()).with_incarnation(address.incarnation());
        self.connections[id].role = Role::Dialler {
            dialler: Dialler::new(&process, &self.identity.listener.job_key, name),
            has_fallback: address.paths().any(|path| !matches!(path, Path::Shm { .. })),
        };
        let outbox = self.connect(id).and_then(|()| self.add_mailbox(id));
        let bound = outbox.and_then(|outbox| self.bind(id, slot, outbox));
        match bound {
            Ok(()) => _ = self.greet(id),
            Err(_) => self.release(id),
        }
        bound
    }

    pub(super) fn connect(&mut self, id: u32) -> Result<(), Error> {
        let connection = &mut self.connections[id];
        let connected = connection.socket.connect(connection.name);
        match connected.and_then(|()| self.switchboard.watch(&connection.socket, id)) {
            Ok(()) => connection.stage = Stage::Dialling,
            Err(Errno::AGAIN) => self.chores.pending = true,
            // Nobody listens, or somebody who is not this user's endpoint.
            Err(Errno::CONNREFUSED | Errno::ACCESS | Errno::PERM | Errno::PROTOTYPE) => {
                return Err(PeerFault::Unreachable.into());
            }
            Err(errno) => return Err(os_error("cannot connect to a peer on this host", errno)),
        }
        Ok(())
    }

    fn add_mailbox(&mut self, id: u32) -> Result<Outbox, Error> {
        let (place, outbox) = self.segment.allocate()?;
        self.connections[id].mailbox = Some(place);
        Ok(outbox)
    }

    fn bind(&mut self, id: u32, slot: u32, outbox: Outbox) -> Result<(), Error> {
        // What has been read may still occupy the vacant homes.
        self.reclaim_all();
        let place = self.channels.0.reach(slot as usize).filter(|place| place.is_none());
        let place =
            place.ok_or(Error::Invalid("the slot is open already, or not below `max_peers`"))?;
        *place = Some(Channel::new(outbox, self.chunks.admit(), id));
        self.connections[id].slot = Some(slot);
        Ok(())
    }

    /// Sends our greeting if it is owed. False if the kernel cannot take one now.
    pub(super) fn greet(&mut self, id: u32) -> bool {
        let Some(connection) = self.connections.get(id) else { return true };
        let (Stage::Dialling | Stage::Open, false, Some(slot), Some(mailbox)) =
            (&connection.stage, connection.greeted, connection.slot, &connection.mailbox)
        else {
            return true;
        };
        let greeting = Greeting {
            name: self.identity.name,
            mailbox: mailbox.offset() as u64,
            number: slot,
            mergeable: connection.mergeable,
        };
        let record = match &connection.role {
            Role::Dialler { dialler, .. } => dialler.hello(0, greeting.emit()),
            Role::Listener(Some(caller)) => caller.welcome(greeting.emit()),
            Role::Listener(None) => return true,
        };
        match connection.socket.send_with(Message::Handshake(record), Some(self.segment.file())) {
            // A user may have only as many descriptors in flight as one process may have open.
            Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => {
                self.chores.pending = true;
                return false;
            }
            // The socket will say why the peer has gone.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(errno) => self.end(id, os_error("cannot pass shared memory to a peer", errno)),
        }
        self.connections[id].greeted = true;
        // Until now the peer could not ring the bell.
        self.watch(slot);
        self.schedule.stir();
        true
    }

    pub(super) fn take_calls(&mut self) {
        self.schedule.stir();
        for _ in 0..BATCH {
            let socket = match self.switchboard.accept() {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return,
                Err(errno) => {
                    return log::warn!("{}", os_error("cannot accept a peer on this host", errno));
                }
            };
            if !socket.is_our_user() {
                self.chores.strangers += 1;
                refuse(&socket, PeerFault::WrongKey.into());
                continue;
            }
            match self.connections.add(socket, Stage::Called, 0) {
                Err(socket) => refuse(&socket, TOO_MANY),
                Ok(id) => match self.switchboard.watch(&self.connections[id].socket, id) {
                    Ok(()) => self.listen_to(id),
                    Err(errno) => self.end(id, os_error("cannot watch a peer's socket", errno)),
                },
            }
        }
    }

    /// What the peer says of itself in its hello or its welcome, if that is proven.
    fn prove(&mut self, id: u32, record: &Record) -> Result<Greeting, PeerFault> {
        match &mut self.connections[id].role {
            Role::Dialler { dialler, has_fallback } => match dialler.hear(record) {
                Progress::Welcomed(parameters) => Ok(Greeting::parse(parameters)),
                // The peer may have this name on another host that looks like this one.
                Progress::Refused(PeerFault::Restarted) if *has_fallback => {
                    Err(PeerFault::Unreachable)
                }
                Progress::Refused(fault) => Err(fault),
                _ => Err(PeerFault::Misbehaved),
            },
            Role::Listener(known) => match self.identity.listener.hear(record, |_| true) {
                Answer::Refuse(fault) => Err(fault),
                Answer::Admit(caller) | Answer::Challenge(caller) => {
                    Ok(Greeting::parse(known.insert(caller).parameters()))
                }
            },
        }
    }

    pub(super) fn greeted_by(
        &mut self,
        id: u32,
        record: &Record,
        file: Option<MemoryFile>,
    ) -> Result<(), Error> {
        let greeting = self.prove(id, record)?;
        let file = file.ok_or(PeerFault::Misbehaved)?;
        let inbox =
            Inbox::map(&file, greeting.mailbox, greeting.number).map_err(|errno| match errno {
                Errno::INVAL | Errno::PERM | Errno::ACCESS => PeerFault::Misbehaved.into(),
                _ => os_error("cannot map a peer's memory", errno),
            })?;
        let connection = &mut self.connections[id];
        if let Some(slot) = connection.slot {
            self.establish(id, slot, inbox);
        } else {
            (connection.name, connection.mergeable) = (greeting.name, greeting.mergeable);
            connection.stage = Stage::Offered(inbox);
            self.add_urgent_chore();
        }
        Ok(())
    }

    fn establish(&mut self, id: u32, slot: u32, inbox: Inbox) {
        let connection = &mut self.connections[id];
        (connection.stage, connection.mergeable) = (Stage::Open, false);
        if let Some(channel) = self.channels.get_mut(slot) {
            (channel.inbox, channel.connection, channel.duty) = (inbox, id, Duty::default());
            // It may already be waiting for what we sent before its answer.
            if channel.owes_ring() {
                self.ring(slot);
            }
        }
        self.watch(slot);
    }

    /// Gives a peer that has greeted us a slot: a new one, or that of our own dial to it.
    pub(super) fn consider_offer(&mut self, id: u32, sink: &mut impl Sink) {
        // An answer to our dial, and a withdrawal of this one, would both be here by now.
        let name = self.connections[id].name;
        if let Some(dial) = self.mergeable_dial(name) {
            self.listen_to(dial);
        }
        self.listen_to(id);
        let Some(offer) = self.connections.get(id) else { return };
        let slot = match self.mergeable_dial(name).filter(|_| offer.mergeable) {
            // The peer will withdraw.
            Some(dial) if self.connections[dial].greeted && self.identity.name > name => {
                return self.chores.pending = true;
            }
            Some(dial)
                if matches!(self.connections[dial].stage, Stage::Connecting | Stage::Dialling) =>
            {
                Ok(self.withdraw(dial, id))
            }
            _ => self.admit(id, sink),
        };
        match slot {
            Ok(slot) => {
                if let Stage::Offered(inbox) =
                    mem::replace(&mut self.connections[id].stage, Stage::Open)
                {
                    self.establish(id, slot, inbox);
                }
            }
            Err(cause) => self.end(id, cause),
        }
    }

    /// Our unanswered dial to `name`, preferring one that still has its slot.
    fn mergeable_dial(&self, name: u64) -> Option<u32> {
        let dials = self.connections.iter().filter(|(_, connection)| {
            connection.name == name && connection.mergeable && connection.mailbox.is_some()
        });
        dials.max_by_key(|(_, connection)| connection.slot).map(|(id, _)| id)
    }

    /// Moves the slot and mailbox of our dial to the peer's.
    fn withdraw(&mut self, dial: u32, offer: u32) -> u32 {
        let ours = &mut self.connections[dial];
        ours.socket.tell(Message::Withdrawal);
        let (slot, mailbox) = (ours.slot.take(), ours.mailbox.take());
        self.release(dial);
        let theirs = &mut self.connections[offer];
        (theirs.slot, theirs.mailbox) = (slot, mailbox);
        slot.expect("a dial has a slot")
    }

    fn admit(&mut self, id: u32, sink: &mut impl Sink) -> Result<u32, Error> {
        let outbox = self.add_mailbox(id)?;
        let path = Path::Shm { host: self.identity.host, name: self.connections[id].name };
        let slot = sink.accept(&path).ok_or(PeerFault::Full)?;
        self.bind(id, slot.0, outbox).inspect_err(|&cause| sink.down(slot, cause))?;
        Ok(slot.0)
    }
}

/// Tells a caller why it is turned away. To the caller, any shortage here means that we are full.
pub(super) fn refuse(socket: &Socket, cause: Error) {
    let fault = match cause {
        Error::Peer(fault) => fault,
        _ => {
            log::warn!("turned away a peer on this host: {cause}");
            PeerFault::Full
        }
    };
    socket.tell(Message::refusal(fault));
}
