//! Learns which process is at the other end of a connection, and which names stand for it.
//!
//! A process's handle is that process for ever. A name moves on to a successor only once something
//! that was posted with it has failed, so its user is told first.

use cambric_hal::{Address, Error, Path, PeerFault};

use super::Engine;
use crate::address::ContactFlags;
use crate::event::Event;
use crate::features::MULTIPATH;
use crate::handles::{ConnectionId, ContactId, Peer};
use crate::operation::Op;
use crate::protocol::options::EndpointKind;

const RESTARTED: Error = Error::Peer(PeerFault::Restarted);

/// Whether a peer that was seen at one path may be believed to have another. Behind NAT, two peers
/// may advertise one address.
fn vouches_for(seen: Path, claimed: Path) -> bool {
    match (seen, claimed) {
        (Path::Ip(seen), Path::Ip(claimed)) => seen.ip() == claimed.ip(),
        _ => true,
    }
}

impl Engine {
    /// Inserts an address. A name stands at once for a peer that is connected from there.
    pub(crate) fn insert_address(&mut self, vector: u16, address: &Address) -> Result<Peer, Error> {
        let book = &mut self.pools.book;
        let peer = book.insert(vector, address)?;
        let process = book[peer.id()].process;
        let resident = book[process].is_name().then(|| book.resident(vector, address.identity()));
        match resident.flatten().filter(|&it| book[it].is_present()) {
            Some(resident) => self.resolve_name(process, resident),
            None => self.refresh_sender(process),
        }
        Ok(peer)
    }

    /// Joins a connection to the process that has proved to be at its other end. Without room for
    /// a contact it is turned away, and this says so.
    pub(super) fn identify(&mut self, id: ConnectionId, advertised: &Address) -> bool {
        let connection = &self.connections[id];
        let (endpoint, expected, seen) =
            (connection.endpoint, connection.contact.some(), connection.path.address.identity());
        let (vector, book) = (self.endpoints[endpoint].vector.unwrap_or(0), &mut self.pools.book);
        let as_expected =
            expected.filter(|&it| book[it].address.incarnation() == advertised.incarnation());
        let Some(process) = as_expected.or_else(|| book.meet(vector, advertised)) else {
            self.give_up(id, Error::Limit("addresses, and senders that are remembered"));
            return false;
        };
        book.hold(process);
        book.learn_address(process, advertised);
        match expected {
            Some(expected) if expected == process => {}
            Some(name) if book[name].is_name() => self.resolve_name(name, process),
            Some(former) => self.on_successor(id, former, process),
            None => self.bind(id, process),
        }
        if vouches_for(seen, advertised.identity()) {
            self.settle(process);
        }
        self.claim_names(process, seen, advertised);
        self.pools.book.let_go(process);

        // The process was taken for gone, so what has been posted since would follow a gap.
        let (connection, mut cx) = self.connection(id);
        let contact = &mut cx.pools.book[process];
        connection.liveness.follows_failure = contact.fault.is_some();
        contact.revive();
        if contact.untold.contains(cx.endpoint.seat) {
            connection.fail_transfers(&mut cx, PeerFault::Lost.into(), true);
        }
        true
    }

    /// Another process has answered where `former` was expected.
    fn on_successor(&mut self, id: ConnectionId, former: ContactId, process: ContactId) {
        let (connection, mut cx) = self.connection(id);
        let (endpoint, book) = (connection.endpoint, &cx.pools.book);
        let name = connection
            .dial
            .map(|dial| dial.contact)
            .filter(|&it| it != former && book[it].process == former);
        let spared =
            name.filter(|_| book[former].has(ContactFlags::TOLD)).map(|name| book.handle(name));
        connection.abandon_where(&mut cx, RESTARTED, |op| Some(op.peer) != spared);
        cx.pools.book.hold(former);
        self.rebind(id, process);
        self.suspect(former);
        match name {
            Some(name) => self.resolve_name(name, process),
            None if self.endpoints[endpoint].is_open() => {
                self.report_peer_down(endpoint, former, RESTARTED)
            }
            None => {}
        }
        if name.is_none() {
            self.forget_dial(id);
        }
        self.pools.book.let_go(former);
    }

    /// Moves a connection that has started nothing to a process, which may have an older one.
    fn rebind(&mut self, id: ConnectionId, process: ContactId) {
        self.bind(id, process);
        if let Some(first) =
            self.find(self.connections[id].endpoint, process).filter(|&first| first != id)
        {
            self.hand_over(id, first);
        }
    }

    /// Makes a name stand for a process, with its connections and its receives.
    fn resolve_name(&mut self, name: ContactId, process: ContactId) {
        let book = &mut self.pools.book;
        let (former, peer, vector) = (book[name].process, book.handle(name), book[name].vector);
        let is_told = former == name || book[former].has(ContactFlags::TOLD);
        book.hold(former);
        book.hold(name);
        while let Some(id) = self.pools.book[name].connection.some() {
            self.rebind(id, process);
        }
        if self.pools.book[name].has(ContactFlags::INSERTED) {
            self.pools.book.resolve(name, process);
            self.pools.book[name].revive();
        }
        self.refresh_sender(former);
        self.refresh_sender(process);
        self.for_each_endpoint(|engine, endpoint| {
            let mut cx = engine.context(endpoint);
            if cx.endpoint.vector != Some(vector) {
                return;
            }
            if former != name && cx.endpoint.kind != EndpointKind::Listener {
                cx.announce(|endpoint| Event::PeerRestarted { endpoint, peer });
            }
            let by_name = |op: &Op| op.peer == peer;
            if !is_told && cx.endpoint.options.fail_directed_receives {
                cx.fail_directed(former, RESTARTED, by_name);
            }
            let (matcher, pools) = (&mut cx.endpoint.matcher, cx.pools);
            if matcher
                .find_directed(&mut pools.ops.records, &mut pools.index, former, by_name)
                .is_some()
            {
                matcher.redirect(
                    &mut pools.ops.records,
                    &mut pools.index,
                    [former, process],
                    by_name,
                );
                if matcher.fronts().next().is_some() {
                    engine.for_each_posted(endpoint, Self::match_posted);
                }
            }
        });
        self.pools.book.let_go(name);
        self.pools.book.let_go(former);
    }

    /// Moves a name on to a successor that came to us before the name's user had been told. A
    /// device without connections could not dial it, having one slot for its place.
    pub(super) fn follow_restart(&mut self, peer: Peer) {
        let book = &self.pools.book;
        let Ok(name) = book.get(peer) else { return };
        let former = &book[name.process];
        if name.is_name()
            && former.has(ContactFlags::TOLD)
            && former.connection.some().is_none()
            && let Some(resident) = book.resident(name.vector, name.address.identity())
            && resident != name.process
            && book[resident].is_present()
        {
            self.resolve_name(peer.id(), resident);
        }
    }

    /// Notes that a process is at its first path, and so that the last one there is not.
    fn settle(&mut self, process: ContactId) {
        let Some(former) = self.pools.book.settle(process) else { return };
        self.suspect(former);
        self.for_each_endpoint(|engine, endpoint| engine.fail_tallies(endpoint, former, RESTARTED));
    }

    /// Resolves the inserted names that a process turns out to have.
    fn claim_names(&mut self, process: ContactId, seen: Path, advertised: &Address) {
        self.claim_name(process, seen);
        if !MULTIPATH {
            return;
        }
        if let Path::Shm { name, .. } = seen {
            self.claim_name(process, Path::Shm { host: 0, name });
        }
        for path in advertised.paths().filter(|&path| vouches_for(seen, path)) {
            self.claim_name(process, path);
        }
    }

    fn claim_name(&mut self, process: ContactId, path: Path) {
        let book = &self.pools.book;
        let name = book.find(book[process].vector, &Address::new(path));
        let Some(name) = name.filter(|&it| it != process && book[it].has(ContactFlags::INSERTED))
        else {
            return;
        };
        let former = book[name].process;
        let is_free = former == name
            || (book[former].has(ContactFlags::TOLD) && book[former].connection.some().is_none());
        if former != process && is_free {
            self.resolve_name(name, process);
        }
    }
}
