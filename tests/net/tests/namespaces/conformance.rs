//! The conformance suite, with even nodes on one host and odd ones on the other.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use cambric::{AnyDevice, Config, Domain, Transport};
use cambric_hal::{
    Address, Device, Error, Full, Instant, Lent, PeerSlot, Policy, Route, Sink, Token, View, Wait,
};
use cambric_tests::{Erased, Fabric, LIMITS};

use crate::hosts::{Host, Site};

/// A device that does its work on its own host, since one thread runs every node.
pub(crate) struct Hosted(pub(crate) AnyDevice, pub(crate) Host);

impl Hosted {
    fn there(&mut self) -> &mut AnyDevice {
        self.1.enter();
        &mut self.0
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.there().$name($($argument),*)
        }
    )*};
}

impl Device for Hosted {
    forward! {
        set_policy(policy: Policy);
        open(peer: PeerSlot, address: &Address) -> Result<(), Error>;
        close(peer: PeerSlot);
        send(peer: PeerSlot, header: &[u8], payload: View<'_>, more: bool) -> Result<(), Full>;
        recall(peer: PeerSlot, token: Token);
        flush();
        poll(now: Instant, budget: usize, sink: &mut impl Sink);
        probe(peer: PeerSlot);
        is_settled(peer: PeerSlot) -> bool;
        prepare_wait() -> Wait;
    }

    fn address(&self) -> Address {
        self.0.address()
    }

    fn route(&self, peer: PeerSlot) -> Route {
        self.0.route(peer)
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.0.wait_descriptor()
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        _: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.there().lend(peer, header, payload, None, token) }
    }
}

fn across(site: &'static Site, transport: Transport) -> impl Fabric {
    let mut opener = Domain::with_limits(&LIMITS).unwrap();
    move |node| {
        let host = site.hosts[node as usize % 2].enter().clone();
        Erased::new(Hosted(opener.open_device(&Config::new(transport)).unwrap(), host))
    }
}

static CLEAN: LazyLock<Site> = LazyLock::new(Site::new);
static LOSING_1: LazyLock<Site> = LazyLock::new(|| Site::losing(1));
static LOSING_10: LazyLock<Site> = LazyLock::new(|| Site::losing(10));
/// Partitioned and healed every few milliseconds, so that even a short case meets both.
static FLAPPING: LazyLock<Site> = LazyLock::new(|| flapping(&FLAPPING, 1));
/// A kernel tries only a dozen times within the silence timeout. If half of all tries failed, one
/// loss in a few thousand would rightly end in `Silent`.
static FLAPPING_RARELY: LazyLock<Site> = LazyLock::new(|| flapping(&FLAPPING_RARELY, 8));

/// The site is whole for `whole_per_cut` times as long as it is partitioned.
fn flapping(site: &'static LazyLock<Site>, whole_per_cut: u64) -> Site {
    thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        for (is_partitioned, scale) in [(true, 1), (false, whole_per_cut)].into_iter().cycle() {
            site.set_partitioned(is_partitioned);
            thread::sleep(Duration::from_millis(scale * random.u64(1..10)));
        }
    });
    Site::new()
}

macro_rules! suites {
    ($($name:ident: $transport:ident on $site:ident;)*) => {$(
        mod $name {
            use super::*;
            cambric_tests::conformance_tests!(across(&$site, Transport::$transport));
        }
    )*};
}

suites! {
    auto: Auto on CLEAN;
    udp_1_percent: Udp on LOSING_1;
    udp_10_percent: Udp on LOSING_10;
    udp_partitions: Udp on FLAPPING;
    tcp: Tcp on CLEAN;
    tcp_1_percent: Tcp on LOSING_1;
    tcp_partitions: Tcp on FLAPPING_RARELY;
}
