//! Hands each packet of an established connection to its exchange.

use cambric_hal::View;

use super::receive::Piece;
use super::{Connection, Handled, Reject};
use crate::features::{ACCESSES, RDMA};
use crate::protocol::context::Context;
use crate::wire::{Body, Control, Packet};

impl Connection {
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn on_packet(
        &mut self,
        cx: &mut Context<'_>,
        packet: &Packet<'_>,
    ) -> Handled {
        let payload = packet.payload;
        match packet.body {
            Body::Message { envelope, offset, sources } => {
                self.on_message(cx, Piece { envelope, sources, offset, payload })
            }
            Body::Write { request, targets, sources } => {
                self.on_write(cx, request, targets, sources, payload)
            }
            Body::Read { request, targets } => self.on_read(cx, request, targets),
            Body::Atomic { request, targets } => self.on_atomic(cx, request, targets, payload),
            Body::Control(control) => self.on_control(cx, control, payload),
            Body::Handshake(_) | Body::Trigger => Err(Reject::Drop),
        }
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn on_control(&mut self, cx: &mut Context<'_>, control: Control, payload: View<'_>) -> Handled {
        let carried = payload.len() as u64;
        match control {
            Control::Cts { send_id, recv_id, window, .. } => {
                self.on_cts(cx, send_id, recv_id, window)?
            }
            Control::Data { recv_id, len, offset } if len == carried => {
                self.on_data(cx, recv_id, offset, payload)?
            }
            Control::ReadResponse { recv_id, send_id, len } if ACCESSES && len == carried => {
                self.on_read_response(cx, recv_id, send_id, payload)?
            }
            Control::AtomicResponse { recv_id, len } if ACCESSES && len == carried => {
                self.on_atomic_response(cx, recv_id, payload)?
            }
            Control::EndOfRead { send_id, .. } if RDMA => self.on_end_of_read(cx, send_id)?,
            Control::ReadDeclined { send_id, .. } if RDMA => self.on_read_declined(cx, send_id)?,
            Control::Receipt { send_id, .. } => self.on_receipt(cx, send_id)?,
            Control::Echo { send_id } => {
                self.queue_control(cx, Control::Receipt { send_id, message_id: 0 })
            }
            Control::Credit { messages, chunks, scarce } => {
                self.on_credit(cx, messages, chunks, scarce)
            }
            Control::CreditWanted { chunks } => self.grant_chunks(cx, chunks),
            Control::CreditRecall => self.on_credit_recall(cx),
            Control::CreditReturn { messages, chunks } => {
                self.on_credit_return(cx, messages, chunks)
            }
            Control::Tombstone { message_id, chunks } => {
                self.on_tombstone(cx, message_id, chunks)?
            }
            Control::Refused { id, refusal } => self.on_refused(cx, id, refusal)?,
            _ => return Err(Reject::Drop),
        }
        Ok(())
    }
}
