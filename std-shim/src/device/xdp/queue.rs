//! An AF_XDP socket on one of a card's queues, with its rings and its memory.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::{error, io, iter};

use cambric_hal::{Frame, Full};
use heapless::Vec;
use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags};
use xdp::nic::NicIndex;
use xdp::slab::{HeapSlab, Slab};
use xdp::socket::{XdpSocket, XdpSocketBuilder};
use xdp::umem::{FrameSize, UmemCfgBuilder};
use xdp::{CompletionRing, FillRing, RingConfigBuilder, RxRing, TxRing, Umem};

pub(super) const RECEIVES: usize = 1024;
const SENDS: usize = 512;
/// What fits a buffer of 2 KiB, and every driver without multi-buffer frames.
pub(super) const MTU: usize = 1500;
/// The most frames that are taken from the ring at once.
const BURST: usize = 64;
/// Buffers go back to the kernel this many at a time, since each write to the fill ring takes its
/// cache lines from the CPU that delivers frames.
pub(super) const REFILL: usize = 64;

pub(super) struct Queue {
    socket: XdpSocket,
    fill: FillRing,
    receive: RxRing,
    send: TxRing,
    completions: CompletionRing,
    received: HeapSlab,
    /// Frames that the next flush sends.
    batch: HeapSlab,
    /// How many buffers the fill ring lacks.
    unfilled: usize,
    /// Whether the kernel has yet to take all of the send ring.
    pub(super) owes_kick: bool,
    /// Declared last, so that it outlives the socket and the packets.
    memory: Umem,
}

// SAFETY: the rings and the packets point only into mappings that the queue owns.
unsafe impl Send for Queue {}

fn errno(error: &(dyn error::Error + 'static)) -> Errno {
    let own = error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
    own.or_else(|| error.source().map(errno)).unwrap_or(Errno::INVAL)
}

impl Queue {
    /// Only the first queue has buffers to send from.
    pub(super) fn open(interface: u32, number: u32) -> Result<Self> {
        let frame_count = (RECEIVES + if number == 0 { SENDS } else { 0 }) as u32;
        let layout =
            UmemCfgBuilder { frame_size: FrameSize::TwoK, frame_count, ..Default::default() };
        let memory =
            Umem::map(layout.build().map_err(|it| errno(&it))?).map_err(|it| errno(&it))?;
        let (rx_count, tx_count) = (RECEIVES as u32, SENDS as u32);
        // The kernel is slow to say what it has taken from the fill ring.
        let sizes = RingConfigBuilder {
            rx_count,
            tx_count,
            fill_count: 2 * rx_count,
            completion_count: tx_count,
        };
        let sizes = sizes.build().map_err(|it| errno(&it))?;
        let mut builder = XdpSocketBuilder::new().map_err(|it| errno(&it))?;
        let (rings, flags) = builder.build_rings(&memory, sizes).map_err(|it| errno(&it))?;
        let socket =
            builder.bind(NicIndex::new(interface), number, flags).map_err(|it| errno(&it))?;
        let mut queue = Self {
            socket,
            fill: rings.fill_ring,
            receive: rings.rx_ring.ok_or(Errno::INVAL)?,
            send: rings.tx_ring.ok_or(Errno::INVAL)?,
            completions: rings.completion_ring,
            received: HeapSlab::with_capacity(BURST),
            batch: HeapSlab::with_capacity(SENDS),
            unfilled: RECEIVES,
            owes_kick: false,
            memory,
        };
        queue.refill();
        Ok(queue)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.raw_fd()
    }

    fn refill(&mut self) {
        // SAFETY: the memory outlives the ring.
        self.unfilled -= unsafe { self.fill.enqueue(&mut self.memory, self.unfilled) };
    }

    pub(super) fn push(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> std::result::Result<(), Full> {
        if self.memory.allocatable() <= self.unfilled {
            self.flush();
            self.completions.dequeue(&mut self.memory, SENDS);
        }
        let has_buffer = self.memory.allocatable() > self.unfilled;
        // SAFETY: the packet is dropped before the memory.
        let mut packet =
            has_buffer.then(|| unsafe { self.memory.alloc() }).flatten().ok_or(Full)?;
        packet.adjust_tail(len as i32).expect("a frame is no longer than the MTU allows");
        fill(&mut packet);
        self.batch.push_front(packet);
        Ok(())
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if self.batch.is_empty() && !self.owes_kick {
            return;
        }
        // SAFETY: the packets are of this socket's memory.
        self.owes_kick |= unsafe { self.send.send(&mut self.batch) } > 0;
        // SAFETY: the socket is open for as long as the queue lives.
        let socket = unsafe { BorrowedFd::borrow_raw(self.descriptor()) };
        // Where the kernel copies, it takes 32 frames in a call, or fewer if one is dropped.
        for _ in 0..SENDS / 16 {
            if !self.owes_kick {
                return;
            }
            let kicked = net::send(socket, &[], SendFlags::DONTWAIT);
            self.owes_kick = matches!(kicked, Err(Errno::AGAIN | Errno::BUSY | Errno::INTR));
            self.completions.dequeue(&mut self.memory, SENDS);
        }
    }

    /// Lends `take` a burst of frames, and returns how many they were.
    #[inline]
    pub(super) fn receive(
        &mut self,
        is_verified: impl Fn(&[u8]) -> bool,
        mut take: impl FnMut(&mut [Frame<'_>]),
    ) -> usize {
        // SAFETY: the packets go back to the memory before this returns.
        let count = unsafe { self.receive.recv(&self.memory, &mut self.received) };
        if count > 0 {
            let packets: Vec<_, BURST> = iter::from_fn(|| self.received.pop_back()).collect();
            let frames = packets.iter().map(|packet| Frame::new(packet, is_verified(packet)));
            take(&mut frames.collect::<Vec<_, BURST>>());
            packets.into_iter().for_each(|packet| self.memory.free_packet(packet));
            self.unfilled += count;
        }
        if self.unfilled >= REFILL {
            self.refill();
        }
        count
    }
}
