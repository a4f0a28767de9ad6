//! Opening, binding and closing, and the statistics.

use std::time::Duration;

use cambric_core::{
    AddressVectorKind, Binding, Buffer, EndpointKind, EndpointOptions, Error, Instant, Match,
    OperationKind, Options,
};

use super::CLASSES;
use crate::{LIMITS, Rig, assert_pattern, pattern};

pub(super) fn enabling_names_the_binding_that_is_missing(rig: &Rig) {
    let [a] = rig.nodes();
    let mut domain = a.domain();
    let endpoint = domain.open_endpoint(rig.device(), EndpointKind::Reliable).unwrap();
    for (binding, complaint) in [
        (Binding::Addresses(a.addresses), "the endpoint has no address vector"),
        (Binding::Sends(a.completions), "the endpoint has no completion queue for sends"),
        (Binding::Receives(a.completions), "the endpoint has no completion queue for receives"),
    ] {
        assert_eq!(domain.enable(endpoint), Err(Error::Invalid(complaint)));
        domain.bind(endpoint, binding).unwrap();
        assert!(domain.bind(endpoint, binding).is_err());
    }
    let early = domain.receive(endpoint, Match::untagged(), Buffer::empty(), Options::new());
    assert_eq!(early.unwrap_err().error, Error::Invalid("the endpoint is not enabled"));
    domain.enable(endpoint).unwrap();
    assert!(domain.bind(endpoint, Binding::Events(a.events)).is_err());
}

pub(super) fn endpoints_share_an_address_vector_and_keep_queues_apart(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (peer, mut domain) = (a.peer(&b), a.domain());
    let second = domain.open_endpoint(rig.device(), EndpointKind::Reliable).unwrap();
    let receives = domain.open_completion_queue().unwrap();
    use Binding::{Addresses, Receives, Sends};
    for binding in [Addresses(a.addresses), Sends(a.completions), Receives(receives)] {
        domain.bind(second, binding).unwrap();
    }
    domain.enable(second).unwrap();
    domain.receive(second, Match::tag(9).from(peer), vec![0; 8], Options::new()).unwrap();
    for (tag, endpoint) in [(1, a.endpoint), (2, second)] {
        domain.send(endpoint, peer, tag, vec![0; 8], Options::new()).unwrap();
    }
    drop(domain);
    assert!(a.successes(2).iter().all(|done| done.kind == OperationKind::Send));

    let senders = [1, 2].map(|tag| b.await_unexpected(Match::tag(tag)).peer);
    assert_ne!(senders[0], senders[1]);
    b.try_inject(senders[1], Some(9), b"second", Options::new()).unwrap();
    let got = rig.until("the reply", || a.domain().next_completion(receives).unwrap());
    assert_eq!((got.bytes(), got.peer), (&b"second"[..], Some(peer)));
}

pub(super) fn what_is_in_use_cannot_be_closed_and_what_is_closed_is_stale(rig: &Rig) {
    let [a] = rig.nodes();
    let mut domain = a.domain();
    let mut options = EndpointOptions::DEFAULT;
    options.retry_after = Duration::from_secs(7);
    domain.set_options(a.endpoint, options).unwrap();
    assert_eq!(domain.options(a.endpoint), Ok(options));
    let close_all = |domain: &mut crate::Domain| {
        let vector = domain.close_address_vector(a.addresses);
        [vector, domain.close_completion_queue(a.completions), domain.close_event_queue(a.events)]
    };
    let names = ["address vector", "completion queue", "event queue"];
    assert_eq!(close_all(&mut domain), names.map(|name| Err(Error::InUse(name))));
    domain.close_endpoint(a.endpoint).unwrap();
    assert_eq!(close_all(&mut domain), [Ok(()); 3]);

    domain.open_address_vector(AddressVectorKind::Map).unwrap();
    domain.open_ready(rig.device()).unwrap();
    assert_eq!(close_all(&mut domain), names.map(|name| Err(Error::Stale(name))));
    assert_eq!(domain.options(a.endpoint), Err(Error::Stale("endpoint")));
}

pub(super) fn a_close_drains_its_sends(rig: &Rig) {
    let [a, b] = rig.nodes();
    b.receive(Match::tag(3), CLASSES[3]);
    for (tag, len) in (0..).zip(CLASSES) {
        a.send(&b, tag, pattern(tag, len));
    }
    a.inject(&b, 4, b"last");
    a.close();
    a.successes(4);
    drop(a);

    assert_pattern(b.success().bytes(), 3, CLASSES[3]);
    b.await_unexpected(Match::tag(4));
    for (tag, &len) in (0..).zip(&CLASSES[..3]) {
        b.receive(Match::tag(tag), len);
        assert_pattern(b.success().bytes(), tag, len);
    }
}

pub(super) fn a_drain_ends_at_its_deadline(rig: &Rig) {
    let [a, b] = rig.nodes();
    a.receive(Match::tag(1), 8);
    a.send(&b, 1, pattern(1, 300_000));
    let deadline = rig.now() + Duration::from_millis(20);
    a.domain().shut_down(a.endpoint, deadline).unwrap();
    let late = a.try_inject(a.peer(&b), None, &[], Options::new());
    assert_eq!(late, Err(Error::ShutDown));
    assert_eq!([a.failure(), a.failure()], [Error::Cancelled, Error::TimedOut]);
    assert!(rig.now() >= deadline);
    let loss = rig.until("the drain", || a.domain().is_drained(a.endpoint).err());
    assert_eq!(loss, Error::TimedOut);
}

pub(super) fn closing_at_once_returns_every_buffer(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let [b] = rig.nodes();
    let (_, remote) = b.expose(vec![0; LEN]);
    for steps in 0..4 {
        let [a] = rig.nodes();
        a.reach(&b);
        let never = a.domain().open_counter().unwrap();
        b.receive_with(Match::tag(steps), vec![0; LEN].into(), Options::new().quiet());
        a.send(&b, steps, vec![0; LEN]);
        a.receive(Match::tag(1), LEN);
        a.write(&b, (&remote, 0), vec![0; LEN].into(), Options::new()).unwrap();
        a.read(&b, (&remote, 0), vec![0; LEN].into(), Options::new()).unwrap();
        a.send_with(&b, 9, vec![0; LEN], Options::new().after(never, 1).deadline(Instant::NEVER));
        (0..steps).for_each(|_| rig.step());
        a.domain().close_endpoint(a.endpoint).unwrap();
        let returned: Vec<_> = std::iter::from_fn(|| a.try_next()).collect();
        assert!(returned.iter().map(|done| done.buffer.len()).eq([LEN; 5]), "{returned:?}");
        assert!(returned.iter().all(|done| matches!(done.result, Ok(()) | Err(Error::Cancelled))));
    }
    b.kill();
}

pub(super) fn statistics_count_traffic_errors_and_depths(rig: &Rig) {
    let [a, b] = rig.nodes();
    for _ in 0..3 {
        a.inject(&b, 1, &[0; 1000]);
    }
    a.inject(&b, 2, &[]);
    b.await_unexpected(Match::tag(2));
    b.receive(Match::tag(1), 999);
    b.failure();
    let (cancelled, _) = (b.receive(Match::tag(3), 0), b.receive(Match::tag(3), 0));
    b.domain().cancel(cancelled);
    b.failure();

    let (sender, stats) = (a.stats(), b.stats());
    assert!(sender.bytes_sent == 3000 && stats.bytes_received >= 3000);
    assert!(sender.packets_sent >= stats.packets_received && stats.packets_received >= 4);
    assert_eq!((stats.errors.truncated, stats.errors.cancelled, stats.errors.peer), (1, 1, 0));
    let (held, receives) = (stats.unexpected_messages, stats.receives);
    assert_eq!((held.in_use, held.high_water, held.limit), (3, 4, LIMITS.unexpected_messages));
    assert_eq!((receives.in_use, receives.high_water, stats.peers.in_use), (1, 2, 1));
}
