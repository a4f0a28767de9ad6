//! Ways to touch a buffer that is in flight, none of which compiles.
//!
//! Each is tried twice: as it stands, when it must be refused, and without its last statement, when
//! it must compile. So a mistake in a test cannot pass for the compiler's refusal.

macro_rules! misuses {
    ($($name:ident { $($lawful:tt)* } then { $($misuse:tt)* })*) => {$(
        #[doc = misuses!(@program "no_run" $($lawful)*)]
        #[doc = misuses!(@program "compile_fail" $($lawful)* $($misuse)*)]
        mod $name {}
    )*};
    (@program $kind:literal $($body:tt)*) => {
        concat!(
            "```", $kind, "\n",
            "use cambric_core::*;\n",
            "fn attempt(mut domain: cambric_tests::Domain, own: ReadyEndpoint, peer: Peer, far: &RemoteRegion) {\n",
            "let (endpoint, plain) = (own.endpoint, Options::new());\n",
            stringify!($($body)*),
            "\n}\n```\n"
        )
    };
}

misuses! {
    changing_what_is_being_sent {
        let mut bytes = vec![0_u8; 8];
        domain.send(endpoint, peer, 1, bytes, plain);
    } then {
        bytes[0] = 1;
    }

    looking_at_what_is_being_received {
        let buffer = Buffer::from(vec![0_u8; 8]);
        domain.receive(endpoint, Match::tag(1), buffer, plain);
    } then {
        let first = buffer[0];
    }

    keeping_a_slice_from_before_the_post {
        let mut buffer = Buffer::from(vec![0_u8; 8]);
        let slice = buffer.as_mut_slice().unwrap();
        domain.write(endpoint, peer, (far, 0), buffer, plain);
    } then {
        slice[0] = 1;
    }

    using_a_static_slice_after_forgetting_the_domain {
        let bytes: &'static mut [u8] = vec![0; 8].leak();
        domain.read(endpoint, peer, (far, 0), bytes, plain);
        std::mem::forget(domain);
    } then {
        bytes[0] = 1;
    }

    lending_the_stack {
        let mut local = [0_u8; 8];
        let mut bytes: &mut [u8] = vec![0; 8].leak();
        let mut post = |bytes| domain.read(endpoint, peer, (far, 0), bytes, plain);
        post(bytes);
    } then {
        post(&mut local[..]);
    }

    cloning_a_buffer {
        let buffer = Buffer::from(vec![0_u8; 8]);
    } then {
        let twin: Buffer = Clone::clone(&buffer);
    }

    using_what_is_open_to_peers {
        let bytes = vec![0_u8; 8];
        domain.register(bytes, RegionOptions::new(Access::WRITE));
    } then {
        let first = bytes[0];
    }

    keeping_a_view_past_a_revoke {
        let region = domain.register(vec![0_u8; 8], RegionOptions::new(Access::WRITE)).unwrap();
        let view = domain.view(region).unwrap();
        domain.revoke(region);
    } then {
        view.copy_to(&mut [0; 8]);
    }

    swapping_out_a_link_that_holds_buffers {
        let swap = |udp: &cambric::device::udp::Udp| ();
    } then {
        let swap = |udp: &cambric::device::udp::Udp| udp.with(|link| ());
    }

    taking_the_device_away {
        let device = domain.device(endpoint);
    } then {
        let device = domain.device_mut(endpoint);
    }
}
