//! A service that needs no operating system: it sends each tagged message back, and opens a region
//! to its peers' reads, writes and atomics.
#![no_std]

use cambric_core::{
    Access, Buffer, Completion, Domain, Error, Event, Match, OperationKind, Options, ReadyEndpoint,
    RegionOptions, RemoteRegion,
};
use cambric_hal::Device;

/// A message with this tag is answered with the region's descriptor, then the length of the longest
/// message as 8 little-endian bytes.
pub const DESCRIBE: u64 = 0;
/// The length of that answer.
pub const DESCRIPTION_LEN: usize = RemoteRegion::LEN + 8;
/// How many messages are served at once.
pub const CLIENTS: usize = 4;

/// What the program around the service may want to log.
#[derive(Debug)]
pub enum News {
    /// A client has asked for the region.
    Greeted,
    /// A message could not be received or sent back.
    Failed(Error),
    /// A client has left or died.
    Left(Error),
}

/// The service. Each of its buffers takes a message, carries it back, and takes the next.
#[derive(Debug)]
pub struct Echo {
    own: ReadyEndpoint,
    region: RemoteRegion,
}

impl Echo {
    /// Opens `region` to peers, and makes a buffer for each client out of `buffers`.
    pub fn start(
        domain: &mut Domain<impl Device>,
        own: ReadyEndpoint,
        region: &'static mut [u8],
        buffers: &'static mut [u8],
    ) -> Result<Self, Error> {
        let size = buffers.len() / CLIENTS;
        if size < DESCRIPTION_LEN {
            return Err(Error::NoMemory { needed: CLIENTS * DESCRIPTION_LEN });
        }
        let region = domain.register(region, RegionOptions::new(Access::READ | Access::WRITE))?;
        let echo = Self { own, region: domain.describe(region, own.endpoint)? };
        buffers.chunks_exact_mut(size).try_for_each(|bytes| echo.listen(domain, bytes.into()))?;
        Ok(echo)
    }

    /// Answers whatever has finished, and says whether anything had.
    pub fn serve(
        &self,
        domain: &mut Domain<impl Device>,
        mut report: impl FnMut(News),
    ) -> Result<bool, Error> {
        let mut has_served = false;
        while let Some(done) = domain.next_completion(self.own.completions)? {
            has_served = true;
            if let Some(buffer) = self.answer(domain, done, &mut report) {
                self.listen(domain, buffer)?;
            }
        }
        while let Some(event) = domain.next_event(self.own.events)? {
            if let Event::PeerDown { cause, .. } = event {
                report(News::Left(cause));
            }
        }
        Ok(has_served)
    }

    fn listen(&self, domain: &mut Domain<impl Device>, buffer: Buffer) -> Result<(), Error> {
        let whole = buffer.with_len(usize::MAX);
        domain.receive(self.own.endpoint, Match::any_tag(), whole, Options::new())?;
        Ok(())
    }

    /// Returns the buffer, unless it has gone out with an answer.
    fn answer(
        &self,
        domain: &mut Domain<impl Device>,
        done: Completion,
        report: &mut impl FnMut(News),
    ) -> Option<Buffer> {
        let Completion { result, kind, peer, tag, mut len, mut buffer, .. } = done;
        let (Ok(()), OperationKind::Receive, Some(peer)) = (result, kind, peer) else {
            result.unwrap_or_else(|error| report(News::Failed(error)));
            // A peer's write with immediate data completes here too, and brings no buffer.
            return (buffer.capacity() > 0).then_some(buffer);
        };
        if let (Some(DESCRIBE), Some(bytes)) = (tag, buffer.as_mut_slice()) {
            let longest = bytes.len() as u64;
            bytes[..RemoteRegion::LEN].copy_from_slice(&self.region.to_bytes());
            bytes[RemoteRegion::LEN..DESCRIPTION_LEN].copy_from_slice(&longest.to_le_bytes());
            len = DESCRIPTION_LEN;
            report(News::Greeted);
        }
        let sent = domain.send(self.own.endpoint, peer, tag, buffer.with_len(len), Options::new());
        sent.inspect_err(|refused| report(News::Failed(refused.error))).err().map(|it| it.buffer)
    }
}
