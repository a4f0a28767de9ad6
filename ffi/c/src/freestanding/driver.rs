//! The caller's clock and frames.

use core::ffi::{c_char, c_void};
use core::mem::{MaybeUninit, offset_of};
use core::{ptr, slice};

use cambric_hal::{Card, Checksum, Error, Frame, Frames, Full, Instant, Owner, View, Wait};

use crate::pointers::Growable;

/// In a received frame: the card has verified its UDP checksum.
pub const CAMBRIC_FRAME_VERIFIED: u32 = 1;
/// In a released frame: it is for the application, as it is ARP or another port's or protocol's.
pub const CAMBRIC_FRAME_FOREIGN: u32 = 2;
/// In a frame to send: it is UDP from byte 34 on, and bytes 40 and 41 hold the sum of the
/// pseudo-header, which the card must finish.
pub const CAMBRIC_FRAME_PARTIAL: u32 = 4;

const BURST: usize = 32;

/// A received Ethernet frame, which the driver lends. This structure never grows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_frame {
    /// Its first byte, which is that of the destination address.
    pub bytes: *const u8,
    /// The driver's own name for it, such as an mbuf.
    pub handle: *mut c_void,
    /// Its length, without the CRC.
    pub len: u32,
    /// The driver may set `CAMBRIC_FRAME_VERIFIED`, and the library `CAMBRIC_FRAME_FOREIGN`.
    pub flags: u32,
}

/// What a freestanding domain calls. No callback may call the library on the same domain.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_driver {
    /// The size of this structure.
    pub size: u32,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// Nanoseconds on a clock that never goes back.
    pub now: Option<unsafe extern "C" fn(context: *mut c_void) -> u64>,
    /// Queues a frame of `len` bytes and returns where to write it, or null if there is no room.
    /// The bytes are written by the time of the next callback.
    pub reserve:
        Option<unsafe extern "C" fn(context: *mut c_void, len: u32, flags: u32) -> *mut u8>,
    /// Starts sending what is queued. Every poll calls it, so that it can retry what the card left.
    pub flush: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Lends up to `most` received frames, and returns how many.
    pub receive: Option<
        unsafe extern "C" fn(context: *mut c_void, frames: *mut cambric_frame, most: u32) -> u32,
    >,
    /// Takes back all that the last `receive` lent. It may be null.
    pub release: Option<
        unsafe extern "C" fn(context: *mut c_void, frames: *const cambric_frame, count: u32),
    >,
    /// Hears of a bug in the library, which cannot unwind here. If it is null or returns, the
    /// thread spins. The one that was given last serves all domains.
    pub fatal: Option<unsafe extern "C" fn(text: *const c_char)>,
    /// Optional, for a card that can gather: as `reserve`, for a frame that goes on with
    /// `payload_len` bytes of a posted buffer or of the domain's block. They stay there while
    /// `gathering` counts the frame.
    pub gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            len: u32,
            flags: u32,
            payload: *const u8,
            payload_len: u32,
        ) -> *mut u8,
    >,
    /// Needed with `gather`: how many of the last frames given to it the card may still read.
    pub gathering: Option<unsafe extern "C" fn(context: *mut c_void) -> u32>,
    /// Optional, with `CAMBRIC_OFFLOAD_CHECKSUMS`: as `reserve`, for a `CAMBRIC_FRAME_PARTIAL` frame
    /// of up to `max_segmented` bytes. The card cuts what follows its 42 bytes of headers into at most
    /// 64 UDP datagrams of `segment` bytes, but for a shorter last.
    pub reserve_segmented:
        Option<unsafe extern "C" fn(context: *mut c_void, len: u32, segment: u32) -> *mut u8>,
    /// Needed with `reserve_segmented`.
    pub max_segmented: usize,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers and pointers, which may be null.
unsafe impl Growable for cambric_driver {
    const FIRST_SIZE: usize = offset_of!(Self, gather);
}

#[derive(Clone, Copy)]
pub(super) struct Clock {
    context: *mut c_void,
    now: unsafe extern "C" fn(*mut c_void) -> u64,
}

impl Clock {
    #[inline]
    pub(super) fn read(self) -> Instant {
        // SAFETY: `split` was promised that it can be called.
        Instant::from_nanos(unsafe { (self.now)(self.context) })
    }
}

/// A driver, with the callbacks that it must have.
pub(crate) struct Callbacks {
    reserve: unsafe extern "C" fn(*mut c_void, u32, u32) -> *mut u8,
    flush: unsafe extern "C" fn(*mut c_void),
    receive: unsafe extern "C" fn(*mut c_void, *mut cambric_frame, u32) -> u32,
    driver: cambric_driver,
    card: Card,
}

impl cambric_driver {
    /// # Safety
    /// The callbacks do what the header says, for as long as the domain is open.
    pub(super) unsafe fn split(self, mut card: Card) -> Result<(Clock, Callbacks), Error> {
        let Self {
            now: Some(now),
            reserve: Some(reserve),
            flush: Some(flush),
            receive: Some(receive),
            ..
        } = self
        else {
            return Err(Error::Invalid("the driver lacks now, reserve, flush or receive"));
        };
        card.gathers = self.gather.is_some();
        if card.gathers != self.gathering.is_some() {
            return Err(Error::Invalid("the driver has only one of gather and gathering"));
        }
        card.max_segmented = self.max_segmented;
        if self.reserve_segmented.is_some() != (card.max_segmented > 0 && card.finishes_checksums) {
            return Err(Error::Invalid(
                "reserve_segmented goes with max_segmented and offloaded checksums",
            ));
        }
        let clock = Clock { context: self.context, now };
        Ok((clock, Callbacks { reserve, flush, receive, driver: self, card }))
    }
}

#[inline]
fn flags_for(checksum: Checksum) -> u32 {
    if checksum == Checksum::Partial { CAMBRIC_FRAME_PARTIAL } else { 0 }
}

impl Frames for Callbacks {
    fn card(&self) -> Card {
        self.card
    }

    #[inline]
    fn send(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let flags = flags_for(checksum);
        // SAFETY: the driver returns null, or `len` bytes that are ours until its next callback.
        unsafe {
            let start = (self.reserve)(self.driver.context, len as u32, flags);
            fill(ptr::slice_from_raw_parts_mut(start, len).as_mut().ok_or(Full)?);
        }
        Ok(())
    }

    unsafe fn gather(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
        payload: View<'_>,
    ) -> Result<(), Full> {
        let (gather, flags) = (self.driver.gather.ok_or(Full)?, flags_for(checksum));
        // SAFETY: as in `send`, and no call takes the driver out of its link.
        unsafe {
            let start = gather(
                self.driver.context,
                len as u32,
                flags,
                payload.start().as_ptr(),
                payload.len() as u32,
            );
            fill(ptr::slice_from_raw_parts_mut(start, len).as_mut().ok_or(Full)?);
        }
        Ok(())
    }

    fn send_segmented(
        &mut self,
        len: usize,
        segment: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        let reserve = self.driver.reserve_segmented.ok_or(Full)?;
        // SAFETY: as in `send`.
        unsafe {
            let start = reserve(self.driver.context, len as u32, segment as u32);
            fill(ptr::slice_from_raw_parts_mut(start, len).as_mut().ok_or(Full)?);
        }
        Ok(())
    }

    fn gathering(&mut self) -> usize {
        // SAFETY: `split` was promised that it can be called.
        self.driver.gathering.map_or(0, |count| unsafe { count(self.driver.context) } as usize)
    }

    #[inline]
    fn flush(&mut self) {
        // SAFETY: `split` was promised that it can be called.
        unsafe { (self.flush)(self.driver.context) }
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        self.receive_burst(budget, |burst| Frame::hand_over(burst, &mut take));
    }

    #[inline]
    fn receive_burst(&mut self, budget: usize, mut take: impl FnMut(&mut [Frame<'_>])) {
        let context = self.driver.context;
        let mut room = [const { MaybeUninit::<cambric_frame>::uninit() }; BURST];
        let (most, start) = (budget.min(BURST) as u32, room.as_mut_ptr().cast::<cambric_frame>());
        // SAFETY: the driver fills in as many frames as it says, and lends them until the release.
        unsafe {
            let count = (self.receive)(context, start, most).min(most);
            if count == 0 {
                return;
            }
            let lent = slice::from_raw_parts_mut(start, count as usize);
            let mut burst = [const { MaybeUninit::uninit() }; BURST];
            for (place, frame) in burst.iter_mut().zip(&*lent) {
                let bytes = ptr::slice_from_raw_parts(frame.bytes, frame.len as usize);
                let is_verified = frame.flags & CAMBRIC_FRAME_VERIFIED != 0;
                place.write(Frame::new(bytes.as_ref().unwrap_or_default(), is_verified));
            }
            let burst = burst[..lent.len()].assume_init_mut();
            take(burst);
            let Some(release) = self.driver.release else { return };
            for (frame, taken) in lent.iter_mut().zip(burst) {
                frame.flags |= CAMBRIC_FRAME_FOREIGN * u32::from(taken.owner == Owner::Application);
            }
            release(context, start, count);
        }
    }

    /// Whether a frame is waiting is for the application to see, as it owns the card.
    fn prepare_wait(&mut self) -> Wait {
        Wait::FOREVER
    }
}
