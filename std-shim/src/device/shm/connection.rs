//! The socket to a peer, through its life: hearing from it, ending it and letting it go.

use std::ops::{Index, IndexMut};
use std::sync::atomic::Ordering;

use cambric_core::link::handshake::{Caller, Dialler};
use cambric_core::storage::Slab;
use cambric_hal::{Error, Incident, PeerFault, PeerSlot, Sink};
use rustix::io::Errno;

use super::Shm;
use super::channel::Channel;
use super::chunks::Held;
use super::layout::{Inbox, Place};
use super::meet::refuse;
use super::message::Message;
use super::socket::{Heard, Socket, Switchboard};
use crate::memory::file::{MemoryFile, os_error};

/// The most sockets, callers or messages that are dealt with in one go.
pub(super) const BATCH: usize = 256;

#[derive(Debug)]
pub(super) enum Stage {
    /// We dial, and the peer's backlog is full.
    Connecting,
    /// We dial, and the peer has not answered.
    Dialling,
    /// The peer dials, and has not greeted us.
    Called,
    /// The peer dials and has greeted us. It has no slot yet.
    Offered(Inbox),
    Open,
    /// To be reported down once its ring has been read.
    Ending(Error),
    /// Closed here. The peer may still be reading its mailbox and these chunks.
    Lingering(Held),
}

/// Our end of the handshake.
#[derive(Debug)]
pub(super) enum Role {
    Dialler {
        dialler: Dialler,
        /// Whether the address has a path of another kind.
        has_fallback: bool,
    },
    /// The caller is known once its hello is proven.
    Listener(Option<Caller>),
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) stage: Stage,
    pub(super) role: Role,
    pub(super) name: u64,
    pub(super) slot: Option<u32>,
    pub(super) mailbox: Option<Place>,
    /// Whether the peer has been sent our greeting.
    pub(super) greeted: bool,
    /// An unanswered dial, ours or the peer's, that may be merged with one the other way.
    pub(super) mergeable: bool,
    /// Whether the peer may have mapped a region of ours.
    pub(super) granted: bool,
}

#[derive(Debug)]
pub(super) struct Connections(pub(super) Slab<Option<Connection>>);

impl Connections {
    pub(super) fn add(&mut self, socket: Socket, stage: Stage, name: u64) -> Result<u32, Socket> {
        let Some((handle, place)) = self.0.acquire() else { return Err(socket) };
        let (slot, mailbox, greeted, mergeable, granted) = (None, None, false, false, false);
        let role = Role::Listener(None);
        *place = Some(Connection {
            socket,
            stage,
            role,
            name,
            slot,
            mailbox,
            greeted,
            mergeable,
            granted,
        });
        Ok(handle.index())
    }

    pub(super) fn get(&self, id: u32) -> Option<&Connection> {
        self.0.get(self.0.handle(id)?)?.as_ref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Connection)> {
        self.0.iter().filter_map(|(id, connection)| Some((id, connection.as_ref()?)))
    }
}

impl Index<u32> for Connections {
    type Output = Connection;

    fn index(&self, id: u32) -> &Connection {
        self.0[id].as_ref().expect("the connection exists")
    }
}

impl IndexMut<u32> for Connections {
    fn index_mut(&mut self, id: u32) -> &mut Connection {
        self.0[id].as_mut().expect("the connection exists")
    }
}

/// What the next tick must do without a socket's prompting.
#[derive(Debug, Default)]
pub(super) struct Chores {
    /// Some connection has a step to take or to retry.
    pub(super) pending: bool,
    /// And the caller must not sleep first.
    pub(super) urgent: bool,
    /// Callers without our key or user that have yet to be counted.
    pub(super) strangers: u32,
}

impl Shm {
    /// Takes each connection's next step.
    pub(super) fn attend(&mut self, sink: &mut impl Sink) {
        if self.chores.pending {
            (self.chores.pending, self.chores.urgent) = (false, false);
            let mut may_greet = true;
            for id in 0..self.connections.0.high_water() {
                self.step(id, &mut may_greet, sink);
            }
        }
        for _ in 0..std::mem::take(&mut self.chores.strangers) {
            sink.count(Incident::Stranger);
        }
    }

    pub(super) fn hear_all(&mut self) {
        let mut ready = [0; BATCH];
        let count = self.switchboard.ready(&mut ready).unwrap_or_else(|errno| {
            if errno != Errno::INTR {
                let cause = os_error("a forked child cannot use its parent's endpoint", errno);
                (0..self.connections.0.high_water()).for_each(|id| self.end(id, cause));
            }
            0
        });
        if count == BATCH {
            self.schedule.hurry();
        }
        for &id in &ready[..count] {
            if id == Switchboard::LISTENER { self.take_calls() } else { self.listen_to(id) }
        }
    }

    fn step(&mut self, id: u32, may_greet: &mut bool, sink: &mut impl Sink) {
        match self.connections.get(id).map(|connection| (&connection.stage, connection.slot)) {
            Some((Stage::Connecting, _)) => {
                self.connect(id).unwrap_or_else(|cause| self.end(id, cause))
            }
            Some((Stage::Offered(_), _)) => self.consider_offer(id, sink),
            Some((&Stage::Ending(cause), Some(slot))) => {
                if self.channels.get(slot).is_some_and(Channel::has_records) {
                    self.watch(slot);
                    return self.add_urgent_chore();
                }
                self.close_slot(slot);
                sink.down(PeerSlot(slot), cause);
            }
            _ => {}
        }
        // What stopped one greeting will stop the rest.
        *may_greet = *may_greet && self.greet(id);
    }

    pub(super) fn add_urgent_chore(&mut self) {
        (self.chores.pending, self.chores.urgent) = (true, true);
        self.schedule.hurry();
    }

    /// Deals with what a socket has to say. It may release the connection, if that has no slot.
    pub(super) fn listen_to(&mut self, id: u32) {
        for _ in 0..BATCH {
            let Some(connection) = self.connections.get(id) else { return };
            if matches!(connection.stage, Stage::Connecting) {
                return;
            }
            match connection.socket.hear() {
                Heard::Nothing => return,
                Heard::HangUp => return self.hung_up(id),
                Heard::Message(message, file) => self.heard(id, message, file),
                Heard::Fault(cause) => self.end(id, cause),
            }
        }
    }

    fn heard(&mut self, id: u32, message: Message, file: Option<MemoryFile>) {
        let connection = &self.connections[id];
        match (&connection.stage, connection.slot, message) {
            (Stage::Ending(_) | Stage::Lingering(_), ..) | (.., Message::Wake) => {}
            (Stage::Dialling | Stage::Called, _, Message::Handshake(record)) => {
                self.greeted_by(id, &record, file).unwrap_or_else(|cause| self.end(id, cause));
            }
            (Stage::Offered(_), _, Message::Withdrawal) => self.release(id),
            (Stage::Open, _, Message::Fetch { key }) => self.grant(id, key),
            (Stage::Open, Some(slot), Message::Grant { .. } | Message::Revocation { .. }) => {
                if let Some(channel) = self.channels.get_mut(slot) {
                    channel.imports.update(message, file);
                }
            }
            (Stage::Open, Some(slot), Message::Buffer { address, len }) => {
                if let Some(channel) = self.channels.get_mut(slot) {
                    channel.offers.map(address, len, file);
                }
            }
            _ => self.end(id, PeerFault::Misbehaved.into()),
        }
    }

    fn hung_up(&mut self, id: u32) {
        let connection = &mut self.connections[id];
        match connection.stage {
            Stage::Called | Stage::Lingering(_) => self.release(id),
            // It still gets a slot, for the packets that it left.
            Stage::Offered(_) => {
                connection.mergeable = false;
                self.add_urgent_chore();
            }
            _ => {
                let channel = connection.slot.and_then(|slot| self.channels.get(slot));
                let fault = match channel
                    .map(|channel| &channel.inbox)
                    .filter(|inbox| inbox.is_mapped())
                {
                    None => PeerFault::Unreachable,
                    Some(inbox) => match inbox.post.control().closed.0.load(Ordering::Relaxed) {
                        0 => PeerFault::Dead,
                        _ => PeerFault::Closed,
                    },
                };
                self.end(id, fault.into());
            }
        }
    }

    /// Has a poll report a connection down for the first cause given, or turns a caller away.
    pub(super) fn end(&mut self, id: u32, cause: Error) {
        match self.connections.get(id).map(|connection| &connection.stage) {
            None | Some(Stage::Ending(_) | Stage::Lingering(_)) => {}
            Some(Stage::Called | Stage::Offered(_)) => {
                refuse(&self.connections[id].socket, cause);
                self.chores.strangers += u32::from(cause == PeerFault::WrongKey.into());
                self.release(id);
            }
            Some(_) => {
                self.connections[id].stage = Stage::Ending(cause);
                self.add_urgent_chore();
            }
        }
    }

    /// Frees a slot. Its connection lingers until the peer has read what was sent.
    pub(super) fn close_slot(&mut self, slot: u32) {
        let Some(channel) = self.channels.0.get_mut(slot as usize).and_then(Option::take) else {
            return;
        };
        self.watched.retain(|&other| other != slot);
        channel.close();
        let connection = &mut self.connections[channel.connection];
        (connection.slot, connection.stage) = (None, Stage::Lingering(channel.held));
        if connection.greeted {
            connection.socket.hang_up();
            self.listen_to(channel.connection);
        } else {
            self.release(channel.connection);
        }
    }

    /// Forgets a connection that has no slot, and whose peer does not read our memory through it.
    pub(super) fn release(&mut self, id: u32) {
        let Some(connection) = self.connections.0.remove(id) else { return };
        if let Stage::Lingering(held) = connection.stage {
            self.chunks.release(held);
        }
        if let Some(mailbox) = connection.mailbox {
            self.segment.free(mailbox);
        }
    }
}
