//! The Unix sockets over which endpoints meet, wake each other and learn of death.
//!
//! Their names are abstract, so they vanish with their process and leave no file.

use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use cambric_hal::{Error, PeerFault};
use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::geteuid;

use super::message::Message;
use crate::memory::file::{MemoryFile, os_error};
use crate::memory::fork::Descriptor;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Each user has names of their own.
fn address(name: u64) -> Result<SocketAddrUnix> {
    let mut text = [0; 33];
    write!(&mut text[..], "cambric/{:08x}/{name:016x}", geteuid().as_raw())
        .expect("the name has a fixed length");
    SocketAddrUnix::new_abstract_name(&text)
}

/// What a socket had to say.
#[derive(Debug)]
pub(super) enum Heard {
    Nothing,
    Message(Message, Option<MemoryFile>),
    Fault(Error),
    HangUp,
}

#[derive(Debug)]
pub(super) struct Socket(Descriptor);

impl Socket {
    pub(super) fn new() -> Result<Self> {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        Descriptor::open(open).map(Self)
    }

    /// Fails with `AGAIN` while the listener's backlog is full, and `ACCESS` if it is another user's.
    pub(super) fn connect(&self, name: u64) -> Result<()> {
        net::connect(&self.0, &address(name)?)?;
        if self.is_our_user() { Ok(()) } else { Err(Errno::ACCESS) }
    }

    /// Abstract names have no permissions, so both ends ask the kernel who the other is.
    pub(super) fn is_our_user(&self) -> bool {
        self.peer().is_some_and(|peer| peer.uid == geteuid().as_raw())
    }

    /// A peer in another PID namespace has the pid 0, which rustix's type for this cannot hold.
    #[allow(unsafe_code)]
    pub(super) fn peer(&self) -> Option<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (room, mut len) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
        let socket = self.0.as_fd().as_raw_fd();
        // SAFETY: the kernel writes at most `len` bytes, and any make a `ucred`.
        let status = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len)
        };
        (status == 0).then_some(peer)
    }

    pub(super) fn send_with(&self, message: Message, file: Option<&MemoryFile>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let files = file.map(|file| [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        if let Some(files) = &files {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let bytes = message.to_bytes();
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Sends a message that need not arrive if the peer is gone or has hundreds unread.
    pub(super) fn tell(&self, message: Message) {
        let _ = self.send_with(message, None);
    }

    pub(super) fn hear(&self) -> Heard {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut bytes, mut result) = ([0; Message::LEN + 1], Err(Errno::AGAIN));
        let descriptor = Descriptor::open(|| {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let (buffers, flags) = (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::CMSG_CLOEXEC);
            result = net::recvmsg(&self.0, buffers, &mut control, flags);
            // A reset only says that the peer left ours unread. Its own messages are still there.
            if matches!(result, Err(Errno::CONNRESET)) {
                result = net::recvmsg(&self.0, buffers, &mut control, flags);
            }
            match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(()),
                _ => Err(()),
            }
        });
        let received = match result {
            Err(Errno::AGAIN | Errno::INTR) => return Heard::Nothing,
            Ok(received) if received.bytes > 0 => received,
            _ => return Heard::HangUp,
        };
        let file = descriptor.ok().and_then(|file| MemoryFile::from_peer(file).ok());
        match Message::from_bytes(&bytes[..received.bytes]) {
            Ok(Message::Handshake(_)) if received.flags.contains(ReturnFlags::CTRUNC) => {
                Heard::Fault(os_error("", Errno::MFILE))
            }
            Ok(message) => Heard::Message(message, file),
            Err(fault) => Heard::Fault(fault.into()),
        }
    }

    /// The peer hears a hang-up, and we still hear when it has gone too.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Write);
    }
}

/// The listening socket, and the epoll set of it and every connection.
#[derive(Debug)]
pub(super) struct Switchboard {
    listener: Socket,
    epoll: Descriptor,
    /// Given up for a moment to turn a caller away when there is no descriptor left.
    spare: Option<Socket>,
}

impl Switchboard {
    /// The number under which the listener is reported.
    pub(super) const LISTENER: u32 = u32::MAX;

    pub(super) fn listen(name: u64) -> Result<Self> {
        let listener = Socket::new()?;
        net::bind(&listener.0, &address(name)?)?;
        net::listen(&listener.0, i32::MAX)?;
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let board = Self { listener, epoll, spare: Some(Socket::new()?) };
        board.watch(&board.listener, Self::LISTENER)?;
        Ok(board)
    }

    pub(super) fn watch(&self, socket: &Socket, number: u32) -> Result<()> {
        let data = epoll::EventData::new_u64(number.into());
        epoll::add(&self.epoll, &socket.0, data, epoll::EventFlags::IN)
    }

    /// Fills `numbers` with sockets that have something to say, and returns how many.
    pub(super) fn ready<const N: usize>(&self, numbers: &mut [u32; N]) -> Result<usize> {
        let mut events = [MaybeUninit::uninit(); N];
        let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        for (number, event) in numbers.iter_mut().zip(events.iter()) {
            *number = { event.data }.u64() as u32;
        }
        Ok(events.len())
    }

    /// The next caller. One that there is no descriptor for is turned away, as full.
    pub(super) fn accept(&mut self) -> Result<Socket> {
        let accept = || Descriptor::open(|| net::accept_with(&self.listener.0, FLAGS)).map(Socket);
        let result = accept();
        if matches!(result, Err(Errno::MFILE | Errno::NFILE)) {
            self.spare = None;
            let refused = accept().map(|caller| caller.tell(Message::refusal(PeerFault::Full)));
            self.spare = Socket::new().ok();
            refused?;
        }
        result
    }

    pub(super) fn descriptor(&self) -> i32 {
        self.epoll.as_fd().as_raw_fd()
    }
}
