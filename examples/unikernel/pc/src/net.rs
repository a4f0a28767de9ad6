//! virtio-net as a driver of frames.

use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cambric_hal::{Card, Checksum, Error, Frames, Full, Owner, Wait};
use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceType, Transport};
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

use crate::machine;

const DEPTH: usize = 256;
const FIRST_SLOT: usize = 0xfeb0_0000;
const SLOT_SIZE: usize = 512;
const SLOTS: u32 = 24;

type Driver = VirtIONetRaw<Identity, MmioTransport<'static>, DEPTH>;
/// virtio's header, then a frame.
type Buffer = [u8; 1536];

/// Each buffer is either the device's, under a token, or ours.
pub struct Buffers {
    receive: [Buffer; DEPTH],
    send: [Buffer; DEPTH],
    /// The index of the buffer that each token stands for.
    receiving: [u16; DEPTH],
    sending: [u16; DEPTH],
    /// The first `idle_count` are the indices of the send buffers that are ours.
    idle: [u16; DEPTH],
}

pub struct VirtioNet {
    driver: Driver,
    buffers: &'static mut Buffers,
    idle_count: usize,
    header_len: usize,
}

fn failed(what: &'static str) -> Error {
    Error::Device { what, code: 0 }
}

fn network_card_in(slot: u32) -> Option<(u32, MmioTransport<'static>)> {
    let header = ptr::with_exposed_provenance_mut(FIRST_SLOT + slot as usize * SLOT_SIZE);
    // SAFETY: microvm has a virtio slot here, which nothing else uses.
    let transport = unsafe { MmioTransport::new(NonNull::new(header)?, SLOT_SIZE) }.ok()?;
    (transport.device_type() == DeviceType::Network).then_some((slot, transport))
}

impl VirtioNet {
    pub fn start(buffers: &'static mut Buffers) -> Result<Self, Error> {
        let (slot, transport) =
            (0..SLOTS).find_map(network_card_in).ok_or(failed("there is no virtio-net device"))?;
        machine::wake_on_slot(slot);
        let driver = Driver::new(transport).map_err(|_| failed("virtio-net did not start"))?;
        // The header is all zeros, as it already is in every buffer.
        let header_len = driver.fill_buffer_header(&mut buffers.send[0]).expect("a header fits");
        buffers.idle = core::array::from_fn(|index| index as u16);
        let mut net = Self { driver, buffers, idle_count: DEPTH, header_len };
        (0..DEPTH as u16).for_each(|index| net.post_receive(index));
        Ok(net)
    }

    fn post_receive(&mut self, index: u16) {
        // SAFETY: the buffer is not touched again until its token is completed.
        let token = unsafe { self.driver.receive_begin(&mut self.buffers.receive[index as usize]) };
        self.buffers.receiving[token.expect("each buffer has a descriptor") as usize] = index;
    }

    fn reclaim_sends(&mut self) {
        while let Some(token) = self.driver.poll_transmit() {
            let index = self.buffers.sending[token as usize];
            // SAFETY: this is the buffer that was sent under the token.
            unsafe { self.driver.transmit_complete(token, &self.buffers.send[index as usize]) }
                .expect("the token is the next one");
            self.buffers.idle[self.idle_count] = index;
            self.idle_count += 1;
        }
    }
}

impl Frames for VirtioNet {
    fn card(&self) -> Card {
        Card::new(self.driver.mac_address(), DEPTH)
    }

    fn send(&mut self, len: usize, _: Checksum, fill: impl FnOnce(&mut [u8])) -> Result<(), Full> {
        // Reclaiming asks for another interrupt, so it waits until it is needed.
        if self.idle_count == 0 {
            self.reclaim_sends();
        }
        self.idle_count = self.idle_count.checked_sub(1).ok_or(Full)?;
        let index = self.buffers.idle[self.idle_count];
        let buffer = &mut self.buffers.send[index as usize][..self.header_len + len];
        fill(&mut buffer[self.header_len..]);
        // SAFETY: the buffer is not touched again until its token is completed.
        let token = unsafe { self.driver.transmit_begin(buffer) };
        self.buffers.sending[token.expect("each buffer has a descriptor") as usize] = index;
        Ok(())
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        for _ in 0..budget {
            let Some(token) = self.driver.poll_receive() else { break };
            let index = self.buffers.receiving[token as usize];
            let buffer = &mut self.buffers.receive[index as usize];
            // SAFETY: this is the buffer that was posted under the token.
            if let Ok((start, len)) = unsafe { self.driver.receive_complete(token, buffer) } {
                // This program has no other use for the network, whoever the frame is for.
                take(&buffer[start..][..len], false);
            }
            self.post_receive(index);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        // Lowers the line, so that the next frame raises it.
        self.driver.ack_interrupt();
        if self.driver.poll_receive().is_some() { Wait::Ready } else { Wait::FOREVER }
    }
}

/// Virtual addresses are physical ones here, and the caches are coherent.
struct Identity;

#[repr(C, align(4096))]
struct Page([u8; PAGE_SIZE]);

// SAFETY: each page is handed out once, zeroed, and every address is its own physical address.
unsafe impl Hal for Identity {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        const COUNT: usize = 8;
        static mut PAGES: [Page; COUNT] = [const { Page([0; PAGE_SIZE]) }; COUNT];
        static USED: AtomicUsize = AtomicUsize::new(0);
        let first = USED.fetch_add(pages, Relaxed);
        assert!(first + pages <= COUNT, "the queues need more pages");
        let start = (&raw mut PAGES).cast::<Page>().wrapping_add(first).cast::<u8>();
        (start.expose_provenance() as PhysAddr, NonNull::new(start).expect("a static is not null"))
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(ptr::with_exposed_provenance_mut(address as usize)).expect("not address 0")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.as_ptr().expose_provenance() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
