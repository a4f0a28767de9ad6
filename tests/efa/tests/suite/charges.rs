//! What Cambric costs a card, by the software card's own counts, and what it does when refused.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use cambric::{Config, Transport};
use cambric_hal::{Access, Device, Error, Pages, PeerSlot, View};
use cambric_hal_verbs::efa::EfaConfig;
use cambric_tests_efa::meter::meter;
use cambric_tests_verbs::cache::{Ends, an_address_that_is_mapped_again_gives_its_new_bytes};

use crate::device::bench::{End, PEER, on_card, open, until};
use crate::device::{flood, somewhere};

const MIB: u64 = 1 << 20;

/// By how much `work` raises a count.
fn cost(name: &'static CStr, work: impl FnOnce()) -> u64 {
    let before = meter(name)();
    work();
    meter(name)() - before
}

/// Deep enough for three regions of send buffers.
fn deep(config: &EfaConfig) -> EfaConfig {
    let mut config = config.clone();
    config.send_depth = 512;
    config
}

/// Queues all the packets that the device takes, for many peers, and says how many that was.
fn fill(end: &mut End) -> usize {
    (0..40).for_each(|slot| end.device.open(PeerSlot(slot), &somewhere(7, slot as u16)).unwrap());
    let mut send = |slot| end.device.send(PeerSlot(slot), b"x", View::EMPTY, true).is_ok();
    (0..40 * 20).filter(|turn| send(turn % 40)).count()
}

#[test]
fn the_send_pool_grows_by_registered_regions_and_all_is_given_back() {
    on_card(&[], |config| {
        let mut end = None;
        assert_eq!(cost(c"registrations", || end = Some(End::new(&deep(config)))), 2);
        assert!((MIB..3 * MIB).contains(&meter(c"locked")()));
        assert_eq!(cost(c"registrations", || assert!(fill(end.as_mut().unwrap()) > 400)), 2);
        assert!((4 * MIB..7 * MIB).contains(&meter(c"locked")()));
        drop(end);
        assert_eq!(meter(c"locked")(), 0);
    });
}

#[test]
fn a_pool_that_cannot_grow_makes_do_and_an_endpoint_that_cannot_start_says_so() {
    on_card(&[("LOCKED_LIMIT", 5 << 19)], |config| {
        let mut end = End::new(&deep(config));
        assert!((100..=171).contains(&fill(&mut end)));
        let refusal = open(&deep(config)).err();
        assert!(matches!(refusal, Some(Error::Device { code: libc::ENOMEM, .. })), "{refusal:?}");
        until(|| end.poll().down.len() == 40);
    });
}

#[test]
fn without_huge_pages_the_buffers_are_on_base_pages() {
    on_card(&[], |config| {
        let pages = End::new(&deep(config)).device.pages();
        let reserved = std::fs::read_to_string("/proc/sys/vm/nr_hugepages").unwrap_or_default();
        assert!(pages[0] == Pages::Base || reserved.trim().parse().unwrap_or(0) > 0);
        assert_eq!(pages[1], Pages::Base, "so few receives are not worth a huge page");
    });
}

#[test]
fn packets_cost_no_registration_and_a_host_costs_one_handle() {
    on_card(&[], |config| {
        let handles = cost(c"handles", || {
            assert_eq!(cost(c"registrations", || drop(flood(config))), 4);
        });
        assert_eq!(handles, 1);
    });
}

#[test]
fn a_batch_rings_the_doorbell_once() {
    on_card(&[], |config| {
        let [mut a, _b] = End::pair(config);
        let doorbells = cost(c"doorbells", || {
            (0..8).for_each(|_| a.device.send(PEER, b"x", View::EMPTY, true).unwrap());
            a.settle();
        });
        assert_eq!(doorbells, 1);
    });
}

#[test]
fn a_refused_doorbell_takes_its_peer_down_with_the_cause() {
    on_card(&[("DOORBELLS_LIMIT", 0)], |config| {
        let [mut a, _b] = End::pair(config);
        assert!(a.send(b"x"));
        until(|| !a.poll().down.is_empty());
        assert!(a.seen.down[0].1.to_string().contains("internal fault"));
    });
}

#[test]
fn a_registration_takes_its_time_and_a_refused_handle_is_named() {
    on_card(&[("REGISTRATIONS_DELAY", 20_000), ("HANDLES_LIMIT", 0)], |config| {
        let (mut end, start) = (End::new(config), Instant::now());
        end.register(vec![0; 8], Access::empty());
        assert!(start.elapsed() >= Duration::from_millis(20));
        assert!(matches!(end.device.open(PEER, &somewhere(7, 0)), Err(Error::Limit(_))));
    });
}

#[test]
fn locked_memory_a_handle_and_a_doorbell_each_take_their_time() {
    const DELAY: u32 = 20_000;
    fn assert_slow(work: impl FnOnce()) {
        let start = Instant::now();
        work();
        assert!(start.elapsed() >= Duration::from_micros(DELAY.into()));
    }
    let delays = ["LOCKED_DELAY", "HANDLES_DELAY", "DOORBELLS_DELAY"].map(|name| (name, DELAY));
    on_card(&delays, |config| {
        let [mut a, mut b] = End::pair(config);
        assert_slow(|| _ = a.register(vec![0; 8], Access::empty()));
        assert_slow(|| a.device.open(PeerSlot(0), &somewhere(7, 0)).unwrap());
        assert_slow(|| {
            assert!(a.send(b"x"));
            until(|| !b.poll().packets.is_empty());
        });
    });
}

#[test]
fn an_address_that_is_mapped_again_is_registered_again() {
    on_card(&[], |_| {
        let config = Config::new(Transport::Efa);
        let opening = cost(c"registrations", || drop(Ends::new(&config, 8)));
        let all = cost(c"registrations", || {
            an_address_that_is_mapped_again_gives_its_new_bytes(&config);
        });
        assert!(all >= opening + 6, "{all} after {opening}");
    });
}
