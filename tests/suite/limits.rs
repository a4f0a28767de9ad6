//! Past each limit comes a refusal, at once and by name, and the domain goes on working.

use std::fmt::Debug;

use cambric_core::{
    Access, Address, AddressVectorKind, Buffer, EndpointKind, Error, Limits, Match, Options,
    RegionOptions,
};
use cambric_hal::Path;
use cambric_hal_sim::Heap;
use cambric_tests::{Domain, Link, Rig, Simulated};

use crate::limits;

/// Checks that exactly `room` calls succeed, and that the next one's error mentions `name`.
#[track_caller]
fn fills<T: Debug>(room: u64, name: &str, mut call: impl FnMut(u64) -> Result<T, Error>) {
    (0..room).for_each(|number| _ = call(number).unwrap());
    let refusal = call(room).unwrap_err();
    let is_named = refusal.to_string().contains(name);
    assert!(matches!(refusal, Error::Limit(_) | Error::Busy(_)) && is_named, "{refusal}");
}

#[test]
fn each_kind_of_object_is_refused_past_its_limit() {
    let rig = Rig::new(Simulated::clean(Link::ORDERED));
    let few =
        limits(|l| (l.endpoints, l.queues, l.addresses, l.regions, l.events) = (2, 3, 4, 5, 6));
    let (a, [b]) = (rig.node(&few), rig.nodes());
    a.peer(&b);
    let mut domain = a.domain();
    fills(1, "endpoints", |_| domain.open_endpoint(rig.device(), EndpointKind::Reliable));
    fills(1, "address vectors", |_| domain.open_address_vector(AddressVectorKind::Map));
    fills(1, "event queues", |_| domain.open_event_queue());
    fills(2, "completion queues", |_| domain.open_completion_queue());
    fills(3, "counters", |_| domain.open_counter());
    fills(3, "addresses", |n| domain.insert(a.addresses, &Address::new(Path::Node(100 + n))));
    fills(5, "regions", |_| Ok(domain.register(vec![0], RegionOptions::new(Access::READ))?));
    fills(6, "events", |code| domain.post_event(a.events, code, &[]));
    drop(domain);
    a.deliver(&b, 8);
}

#[test]
fn each_kind_of_post_is_busy_past_its_limit() {
    let rig = Rig::new(Simulated::clean(Link::ORDERED));
    let few = limits(|l| (l.peers, l.injects, l.sends, l.receives) = (2, 3, 8, 5));
    let (a, others) = (rig.node(&few), rig.nodes::<3>());
    let peers = others.each_ref().map(|other| a.peer(other));
    let inject = |peer, len| a.try_inject(peer, Some(1), &vec![0; len], Options::new());
    // Until the first has answered, a second dial would leave no slot for a caller.
    a.reach(&others[1]);
    inject(peers[1], 0).unwrap();
    fills(1, "peers", |n| inject(peers[2 * n as usize], 0));
    fills(3, "injects", |_| inject(peers[0], 100));
    fills(4, "sends", |_| inject(peers[0], 0));
    fills(5, "receives", |_| a.try_receive(Match::tag(1), Buffer::empty(), Options::new()));
    a.insist(|| inject(peers[2], 100));
    others[2].await_unexpected(Match::tag(1));
}

#[test]
fn limits_that_cannot_work_are_refused_by_name() {
    let refusal = |limits: Limits| Domain::new(Heap::leak(), &limits, 1).err().unwrap().to_string();
    assert_eq!(refusal(limits(|l| l.sends = 0)), "the limit on sends must be at least 1");
    assert!(refusal(limits(|l| l.peers = u32::MAX)).contains("2^30 records"));
}
