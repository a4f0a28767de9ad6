//! The echo service on a Cortex-M4, in the small configuration: no `std`, no allocator, no OS.
#![no_std]
#![no_main]

mod bytes;
mod cpu;
mod lan9118;
mod peripherals;

use core::convert::Infallible;
use core::mem::MaybeUninit;
use core::net::{Ipv4Addr, SocketAddrV4};

use cambric_core::{BareConfig, BareDomain, Error, ReadyEndpoint, Wait};
use cambric_echo::{CLIENTS, Echo, News};

use lan9118::Lan9118;
use peripherals::{Clock, print, print_number};

const CONFIG: BareConfig = {
    let mut config = BareConfig::small(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 7000), 24);
    // The machine has no way to hand out its address, and serves only its own cable.
    config.link.admit_anyone = true;
    config
};

/// All the RAM that the program has, apart from its stack.
#[repr(C, align(8))]
struct Memory {
    region: [u8; 64 + CLIENTS * 512],
    buffers: [u8; CLIENTS * 1280],
    frame: lan9118::Frame,
    block: [MaybeUninit<u8>; CONFIG.footprint::<Lan9118>()],
}

fn run(memory: &'static mut Memory) -> Result<Infallible, Error> {
    let card = Lan9118::start(&mut memory.frame);
    let (domain, own) = CONFIG.open(&mut memory.block, card, peripherals::seed())?;
    serve(domain, own, &mut memory.region, &mut memory.buffers)
}

fn serve(
    domain: &mut BareDomain<Lan9118>,
    own: ReadyEndpoint,
    region: &'static mut [u8],
    buffers: &'static mut [u8],
) -> Result<Infallible, Error> {
    let echo = Echo::start(domain, own, region, buffers)?;
    let mut clock = Clock::start();
    print_number("serving; bytes in Cambric's block: ", CONFIG.footprint::<Lan9118>());
    loop {
        domain.poll(clock.now(), 8);
        let wait = domain.prepare_wait();
        if let (false, Wait::Until(deadline)) = (echo.serve(domain, report)?, wait) {
            clock.sleep(deadline);
        }
    }
}

fn report(news: News) {
    match news {
        News::Greeted => print("a client came\n"),
        News::Failed(_) => print("a message failed\n"),
        News::Left(_) => print_number("a client left; bytes of stack used: ", cpu::stack_used()),
    }
}

/// Formatting the message would cost more code than a board can spare.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    print("panicked\n");
    cpu::halt()
}
