//! The conformance suite, on the devices that need no network.

mod sim_ordered {
    use cambric_tests::{Link, Simulated};
    cambric_tests::conformance_tests!(Simulated::rough(Link::ORDERED));
}

mod sim_efa {
    use cambric_tests::{Link, Simulated};
    cambric_tests::conformance_tests!(Simulated::rough(Link::EFA));
}

mod sim_lossy {
    use cambric_tests::{Link, Simulated};
    cambric_tests::conformance_tests!(Simulated::rough(Link::LOSSY));
}

mod shm {
    use cambric::{Config, Transport};
    cambric_tests::conformance_tests!(cambric_tests::linux(Config::new(Transport::Shm)));
}

macro_rules! on_loopback {
    ($($name:ident: $transport:ident),*) => {$(
        mod $name {
            use cambric::{Config, Transport};
            use cambric_tests::{conformance_tests, linux};
            conformance_tests!(linux(Config::loopback(Transport::$transport)));
        }
    )*};
}

on_loopback!(udp: Udp, tcp: Tcp, auto: Auto);
