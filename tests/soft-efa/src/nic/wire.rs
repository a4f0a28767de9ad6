//! The network between cards: Unix sockets with abstract names, which vanish with their process.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Gid;
use crate::entries::{Buffer, SendEntry};
use crate::settings::{MAX_PAIRS, SETTINGS};

/// A request or its reply. `payload_len` bytes follow it.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Frame {
    pub(super) serial: u64,
    pub(super) source: Gid,
    pub(super) source_qpn: u16,
    pub(super) unsolicited: u8,
    pub(super) status: u8,
    pub(super) payload_len: u32,
    pub(super) work: SendEntry,
}

impl Frame {
    pub(super) fn remote(&self) -> Buffer {
        self.work.body[0]
    }
}

fn name(gid: &Gid, qpn: u16) -> io::Result<SocketAddr> {
    let [.., host, card] = gid;
    SocketAddr::from_abstract_name(format!("soft-efa/{}/{host}/{card}/{qpn}", SETTINGS.fabric))
}

/// Claims the lowest free queue-pair number of a card.
pub(super) fn listen(gid: &Gid) -> io::Result<(UnixListener, u16)> {
    for qpn in 0..MAX_PAIRS {
        match UnixListener::bind_addr(&name(gid, qpn)?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => {
                let listener = bound?;
                listener.set_nonblocking(true)?;
                super::watch(&listener)?;
                return Ok((listener, qpn));
            }
        }
    }
    Err(io::Error::from_raw_os_error(libc::ENOMEM))
}

/// A connection that carries requests to one queue pair, and replies back.
pub(super) struct Stream {
    socket: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    written: usize,
    pub(super) has_ended: bool,
}

impl Stream {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        super::watch(&socket)?;
        Ok(Self { socket, input: vec![], output: vec![], written: 0, has_ended: false })
    }

    pub(super) fn connect(gid: &Gid, qpn: u16) -> io::Result<Self> {
        Self::new(UnixStream::connect_addr(&name(gid, qpn)?)?)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The bytes that are queued.
    pub(super) fn backlog(&self) -> usize {
        self.output.len()
    }

    pub(super) fn queue(&mut self, frame: Frame, payload: &[u8]) {
        self.output.extend(Frame { payload_len: payload.len() as u32, ..frame }.as_bytes());
        self.output.extend(payload);
    }

    pub(super) fn flush(&mut self) {
        while self.written < self.output.len() {
            match self.socket.write(&self.output[self.written..]) {
                Ok(count) => self.written += count,
                // A broken connection shows when it is read, after the frames that it still has.
                Err(_) => return,
            }
        }
        self.output.clear();
        self.written = 0;
    }

    /// Every whole frame that has arrived, with its payload.
    pub(super) fn receive(&mut self) -> Vec<(Frame, Vec<u8>)> {
        let end = self.socket.read_to_end(&mut self.input);
        self.has_ended = !end.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let (mut frames, mut unread) = (Vec::new(), &self.input[..]);
        while let Ok((frame, rest)) = Frame::read_from_prefix(unread)
            && let Some((payload, rest)) = rest.split_at_checked(frame.payload_len as usize)
        {
            frames.push((frame, payload.to_vec()));
            unread = rest;
        }
        self.input.drain(..self.input.len() - unread.len());
        frames
    }
}
