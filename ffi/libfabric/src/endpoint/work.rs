//! A domain's deferred work queue.

use cambric::Count;

use super::atomics::Lists;
use super::handle::Endpoint;
use super::port::Side;
use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::object::Held;
use crate::state::{Post, ROUTED, SHARED, State, Ticket, Trigger, Work};
use crate::status::{Errno, Required, Result};

/// What every kind of deferred transfer has.
struct Head {
    endpoint: Ptr<fid>,
    flags: u64,
    context: Void,
    data: u64,
}

pub(crate) fn queue(domain: &Domain, work: Ptr<fi_deferred_work>) -> Result {
    let fi_deferred_work { op_type, op, .. } = *work.get().required()?;
    let side = if let FI_OP_RECV | FI_OP_TRECV = op_type { Side::Receive } else { Side::Send };
    macro_rules! submit {
        (|$endpoint:ident, $it:ident: $kind:ty, $post:ident| $submit:expr) => {{
            let $it = op.cast::<$kind>().get().required()?;
            let (context, data) = ($it.msg.context, $it.msg.data);
            let head = Head { endpoint: $it.ep, flags: $it.flags, context, data };
            let ($endpoint, $post) = prepare(domain, work, side, head)?;
            $submit
        }};
    }
    match op_type {
        FI_OP_RECV => {
            submit!(|to, it: fi_op_msg, post| to.receive_message(&(&it.msg).into(), post))
        }
        FI_OP_SEND => submit!(|to, it: fi_op_msg, post| to.send_message(&(&it.msg).into(), post)),
        FI_OP_TRECV => {
            submit!(|to, it: fi_op_tagged, post| to.receive_message(&(&it.msg).into(), post))
        }
        FI_OP_TSEND => {
            submit!(|to, it: fi_op_tagged, post| to.send_message(&(&it.msg).into(), post))
        }
        FI_OP_READ | FI_OP_WRITE => {
            submit!(|to, it: fi_op_rma, post| to.access_message(
                op_type == FI_OP_WRITE,
                &it.msg,
                post
            ))
        }
        FI_OP_ATOMIC => {
            submit!(|to, it: fi_op_atomic, post| to.atomic_message(&it.msg, Lists::plain, post))
        }
        FI_OP_FETCH_ATOMIC => submit!(|to, it: fi_op_fetch_atomic, post| {
            let results = (it.fetch.msg_iov, it.fetch.iov_count);
            to.atomic_message(&it.msg, |operands| Lists::fetching(operands, results), post)
        }),
        FI_OP_COMPARE_ATOMIC => submit!(|to, it: fi_op_compare_atomic, post| {
            let compares = (it.compare.msg_iov, it.compare.iov_count);
            let results = (it.fetch.msg_iov, it.fetch.iov_count);
            to.atomic_message(&it.msg, |it| Lists::comparing(it, compares, results), post)
        }),
        FI_OP_CNTR_SET | FI_OP_CNTR_ADD => queue_count(domain, work),
        _ => Err(Errno::NOT_OFFERED.because("the kind of deferred work is unknown")),
    }
}

fn prepare<'a>(
    domain: &Domain,
    work: Ptr<fi_deferred_work>,
    side: Side,
    head: Head,
) -> Result<(&'a Held<Endpoint>, Post)> {
    let endpoint = Held::<Endpoint>::recognise(head.endpoint).ok_or(Errno::INVALID)?;
    endpoint.enabled_in(domain)?;
    let post = endpoint.post(side, head.flags, head.context, head.data)?;
    if !post.has(ROUTED) {
        return Err(Errno::NOT_OFFERED.because("deferred work needs an endpoint with FI_TRIGGER"));
    } else if post.has(SHARED) {
        return Err(Errno::NOT_OFFERED.because("a shared context takes no deferred work"));
    }
    let flags = post.flags & !FI_COMPLETION | head.flags | FI_TRIGGER;
    Ok((endpoint, Post { flags, work, ..post }))
}

fn queue_count(domain: &Domain, pointer: Ptr<fi_deferred_work>) -> Result {
    let work = pointer.get().required()?;
    if !work.completion_cntr.is_null() {
        return Err(Errno::INVALID.because("work on a counter has no completion_cntr"));
    }
    let &fi_op_cntr { cntr, value } = work.op.cast().get().required()?;
    let (counter, sets) = (Counter::handle_in(domain, cntr)?, work.op_type == FI_OP_CNTR_SET);
    let start = Box::new(move |state: &mut State| {
        // One that has been closed has nobody to tell.
        let _ = state.core.count(counter).and_then(|count| {
            let successes = if sets { value } else { count.successes.wrapping_add(value) };
            state.core.set_count(counter, Count { successes, ..count })
        });
        Ok(())
    });
    let counter = Counter::handle_in(domain, work.triggering_cntr)?;
    let trigger = Trigger { counter, threshold: work.threshold };
    let (name, ticket) = (pointer.address(), Ticket::default());
    let work = Work { name, is_deferred_work: true, start, ticket };
    domain.lock.enter(|state| {
        state.defer(trigger, work);
        Ok(())
    })
}

/// Says whether there was any.
fn remove(domain: &Domain, doomed: impl Fn(Trigger, usize) -> bool) -> Result<bool> {
    let doomed = |trigger, work: &Work<_>| work.is_deferred_work && doomed(trigger, work.name);
    domain.lock.enter(|state| Ok(state.work().and_then(|work| work.remove(doomed)).is_some()))
}

/// Work that has started is past cancelling.
pub(crate) fn cancel(domain: &Domain, work: Ptr<fi_deferred_work>) -> Result {
    remove(domain, |_, name| name == work.address())?.then_some(()).ok_or(Errno(libc::ENOENT))
}

/// Cancels all work, or that which waits on the same counter as `like`.
pub(crate) fn flush(domain: &Domain, like: Ptr<fi_deferred_work>) -> Result {
    let counter =
        like.get().map(|it| Counter::handle_in(domain, it.triggering_cntr)).transpose()?;
    remove(domain, |trigger, _| counter.is_none_or(|counter| counter == trigger.counter)).map(drop)
}
