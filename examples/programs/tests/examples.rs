//! Runs each example, as its reader would.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const SERVER: &str = env!("CARGO_BIN_EXE_server");

fn on_loopback(program: &str, transport: &str) -> Command {
    let mut command = Command::new(program);
    command.env("CAMBRIC_TRANSPORT", transport).env("CAMBRIC_BIND", "127.0.0.1");
    command
}

fn output(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn hello_is_the_readmes_example_and_runs() {
    let block = format!("```rust\n{}```", include_str!("../src/bin/hello.rs"));
    assert!(include_str!("../../../README.md").contains(&block), "the README's example differs");
    assert_eq!(output(&mut Command::new(env!("CARGO_BIN_EXE_hello"))), "hello, world\n");
}

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(name: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(name)).unwrap()
}

fn pages() -> impl Iterator<Item = String> {
    let files = fs::read_dir(Path::new(ROOT).join("docs")).unwrap();
    let pages = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    pages.filter(|name| name.ends_with(".md")).chain(["README.md".into()])
}

#[test]
fn the_manual_names_only_targets_that_exist() {
    let manual = Vec::from_iter(pages().map(|page| read(&page)));
    let help = output(Command::new("make").args(["--no-print-directory", "-C", ROOT, "help"]));
    let targets = Vec::from_iter(help.lines().filter_map(|line| line.split(' ').next()));
    let code = manual.iter().flat_map(|page| page.split('`').skip(1).step_by(2));
    let commands =
        code.flat_map(str::lines).filter_map(|line| line.strip_prefix("make ")?.split('#').next());
    let named =
        Vec::from_iter(commands.flat_map(str::split_whitespace).filter(|it| !it.contains('=')));
    assert!(named.len() > 30, "{named:?}");
    named.iter().for_each(|target| assert!(targets.contains(target), "make {target}"));
}

#[test]
fn every_example_in_the_manual_is_compiled() {
    // `make test-c` compiles and runs this one.
    let c_example = format!("c\n{}", read("ffi/c/examples/hello.c"));
    for page in pages() {
        let is_doctested = include_str!("../src/lib.rs").contains(&format!("/{page}\")]"));
        for block in read(&page).split("```").skip(1).step_by(2) {
            match block.lines().next().unwrap() {
                "rust" => assert!(is_doctested, "src/lib.rs does not list {page}"),
                "c" => assert_eq!(block, c_example, "{page} has C that nothing compiles"),
                kind => assert!(["sh", "text", "json"].contains(&kind), "{page}: ```{kind}"),
            }
        }
    }
}

#[test]
fn a_message_reaches_device_memory() {
    let printed = output(&mut Command::new(env!("CARGO_BIN_EXE_device-memory")));
    assert_eq!(printed, "the card holds weights\n");
}

#[test]
fn the_store_is_read_and_cannot_be_written() {
    for transport in ["shm", "udp", "tcp"] {
        assert_eq!(
            output(&mut on_loopback(env!("CARGO_BIN_EXE_store"), transport)),
            "colour: Some(\"green\")\ncolour: Some(\"blue\")\nflavour: None\n\
             a write: remote access refused: the region does not allow it\n"
        );
    }
}

#[test]
fn the_cache_survives_its_senders_death() {
    for transport in ["shm", "udp", "tcp"] {
        let printed = output(&mut on_loopback(env!("CARGO_BIN_EXE_cache"), transport));
        assert!(printed.contains("layer 2 is in\nlayer 3 failed: the peer"), "{printed}");
        assert!(printed.ends_with("layer 7 is in\n128 of 128 pages are right\n"), "{printed}");
    }
}

#[test]
fn the_simulated_client_fails_over() {
    let printed = output(&mut Command::new(env!("CARGO_BIN_EXE_simulated")));
    assert_eq!(printed, "200 of 200 runs failed over, and every answer was right\n");
}

fn scrape(metrics: &str) -> String {
    let (mut stream, mut page) = (TcpStream::connect(metrics).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page
}

#[test]
fn the_server_listens_at_an_ip_place_and_a_stranger_is_told_what_it_lacks() {
    let server = |words: &[&str]| {
        let mut command = Command::new(SERVER);
        command.args(words).env_clear().env("CAMBRIC_BIND", "127.0.0.1");
        command
    };
    let mut listen = server(&["listen", "127.0.0.1:0", "127.0.0.1:0"]);
    let mut running = Running(listen.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(running.0.stdout.take().unwrap()).lines();
    let line = lines.next().unwrap().unwrap();
    assert_eq!(output(&mut server(&["ask", line.rsplit(' ').next().unwrap(), "hi"])), "HI\n");

    let place = line.split('/').find_map(|part| part.strip_prefix("ip=")).unwrap();
    let complaint = server(&["ask", place, "hi"]).output().unwrap().stderr;
    let complaint = String::from_utf8(complaint).unwrap();
    assert!(complaint.contains("admit=anyone"), "{complaint}");
}

#[test]
fn the_server_answers_clients_that_come_and_go_and_forgets_them() {
    let name = format!("shm:example-{}", std::process::id());
    for (transport, place) in [("shm", &*name), ("udp", "127.0.0.1:0"), ("tcp", "127.0.0.1:0")] {
        let mut listen = on_loopback(SERVER, transport);
        listen.args(["listen", place, "127.0.0.1:0"]).stdout(Stdio::piped());
        let mut server = Running(listen.spawn().unwrap());
        let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines();
        let mut last_word =
            || lines.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
        let (address, metrics) = (last_word(), last_word());
        let ask = || {
            let mut ask = on_loopback(SERVER, transport);
            ask.args(["ask", &address, "come", "and", "go"]);
            ask
        };
        for _ in 0..5 {
            assert_eq!(output(&mut ask()), "COME\nAND\nGO\n");
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        while !scrape(&metrics).contains("\ncambric_peers 0\n") {
            assert!(Instant::now() < deadline, "{transport}: {}", scrape(&metrics));
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(scrape(&metrics).contains("\ncambric_sent_bytes_total 45\n"));

        // These die at whatever point they have reached.
        for millis in 0..8 {
            let _client = Running(ask().stdout(Stdio::null()).spawn().unwrap());
            std::thread::sleep(Duration::from_millis(millis));
        }
        assert_eq!(output(&mut ask()), "COME\nAND\nGO\n");
    }
}
