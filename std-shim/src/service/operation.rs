//! A future as a view of one posted operation. The domain owns the buffer, so dropping or
//! forgetting the future frees nothing that a device may be using.

use std::mem;
use std::sync::Arc;
use std::task::Poll;

use cambric_core::{Buffer, Completion, Endpoint, Error, Operation, Refused};

use super::hub::Hub;
use crate::Domain;

struct Interest<'a>(&'a Hub, Option<Operation>);

impl Drop for Interest<'_> {
    fn drop(&mut self) {
        if let Some(operation) = self.1 {
            self.0.lock().give_up(operation);
        }
    }
}

pub(super) async fn run(
    hub: &Arc<Hub>,
    mut buffer: Buffer,
    mut post: impl FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
) -> Result<Completion, Refused> {
    let posted = hub.wait(|state, waker| {
        match post(&mut state.domain, state.own.endpoint, mem::take(&mut buffer)) {
            Ok(operation) => {
                state.track(operation);
                Poll::Ready(Ok(operation))
            }
            Err(refused) => {
                buffer = refused.buffer;
                match refused.error {
                    Error::Busy(_) => state.retry_later(waker),
                    error => Poll::Ready(Err(error)),
                }
            }
        }
    });
    let operation = posted.await.map_err(|error| Refused { error, buffer })?;
    let mut interest = Interest(hub, Some(operation));
    // Not before the post, which would change the order of messages.
    hub.take_turns().await;
    let finished = hub.wait(|state, waker| state.poll_operation(operation, waker).map(Ok)).await;
    let completion = finished.map_err(|error| Refused { error, buffer: Buffer::empty() })?;
    interest.1 = None;
    match completion.result {
        Ok(()) => Ok(completion),
        Err(error) => Err(Refused { error, buffer: completion.buffer }),
    }
}
