//! Runs the real binary. No test here judges a speed.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};

fn cambric(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cambric"));
    command.env("CAMBRIC_BIND", "127.0.0.1");
    command.args(line.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn printed(line: &str) -> String {
    let output = cambric(line).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The named fields of each result of a short benchmark.
#[track_caller]
fn measured(line: &str, fields: &[&str]) -> Value {
    let json: Value =
        serde_json::from_str(&printed(&format!("{line} --json --seconds 5ms"))).unwrap();
    assert_eq!(json["version"], 1);
    let results = json["results"].as_array().unwrap().iter();
    let pick = |result: &Value| {
        assert!(result["value"].as_f64().unwrap() > 0.0, "{result}");
        fields.iter().map(|field| result[field].clone()).collect::<Value>()
    };
    results.map(pick).collect()
}

#[track_caller]
fn assert_complains(output: Output, status: i32, words: &str) {
    let complaint = String::from_utf8_lossy(&output.stderr);
    let is_one_line = complaint.starts_with("cambric: ") && complaint.lines().count() == 1;
    assert!(is_one_line && complaint.contains(words), "expected `{words}`: {output:?}");
    assert_eq!(output.status.code(), Some(status), "{complaint}");
}

#[test]
fn a_misspelt_variable_is_named() {
    let output = cambric("info").env("CAMBRIC_TRANSPROT", "tcp").output().unwrap();
    assert_complains(output, 0, "CAMBRIC_TRANSPROT is no setting");
    let output = cambric("bench --cpus 0,99999").env("CAMBRIC_TRANSPROT", "tcp").output().unwrap();
    let complaints = String::from_utf8(output.stderr).unwrap();
    assert!(complaints.ends_with("CPU 99999\n"), "the warning hides the cause: {complaints}");
}

#[test]
fn selftest_checks_measures_and_names_the_route() {
    let (_far_end, address) = Running::start("selftest --listen 127.0.0.1:0 --transport udp");
    let report = printed(&format!("selftest --connect {address} --transport udp --seconds 5ms"));
    let line = |start| report.lines().find(|line| line.starts_with(start)).expect(&report);
    assert!(line("write and read 4 MiB").contains(" ok     udp "), "{report}");
    assert!(line("a target that does not poll").ends_with("the target's CPU"), "{report}");
    assert!(line("bandwidth").contains("GB/s") && line("All ").ends_with("checks passed."));
    assert_eq!(report.matches("memory watcher").count(), 2, "each host describes itself");
    assert!(!report.contains(&address), "an address may hold a secret");
    assert_complains(
        cambric("selftest --json").output().unwrap(),
        2,
        "selftest has no flag --json",
    );
}

/// A process that is killed when this is dropped.
struct Running(Option<Child>);

impl Running {
    fn start(line: &str) -> (Self, String) {
        Self::spawn(cambric(line))
    }

    /// Starts a command, and waits for its first line.
    fn spawn(mut command: Command) -> (Self, String) {
        let mut child = command.spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
        (Self(Some(child)), line.expect("it printed nothing").unwrap())
    }

    fn far_end(&self) -> i32 {
        let parent = format!("PPid:\t{}\n", self.0.as_ref().unwrap().id());
        let ids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_child = |id: &i32| {
            fs::read_to_string(format!("/proc/{id}/status"))
                .is_ok_and(|status| status.contains(&parent))
        };
        { ids }.find(is_child).expect("it has a child")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.take().map(|mut child| child.kill().and_then(|()| child.wait()));
    }
}

#[test]
fn every_test_gives_its_unit_on_every_transport() {
    let units = [("latency", "us"), ("rate", "Mmsg/s"), ("bandwidth", "GB/s"), ("put", "us")];
    let units = units.into_iter().chain([("get", "us"), ("atomic", "us"), ("match", "ns")]);
    let units = units.chain([("quiet", "us"), ("burst", "us")]);
    let units = units.chain([("unexpected", "Mmsg/s"), ("fan-in", "Mmsg/s")]);
    let names = units.clone().map(|(test, _)| test).collect::<Vec<_>>().join(" ");
    for (transport, route) in [("shm", "shm"), ("udp", "udp"), ("tcp", "tcp"), ("auto", "shm")] {
        let line = format!("bench {names} --size 8 --transport {transport}");
        let expected = units.clone().map(|(test, unit)| json!([test, unit, transport, route]));
        assert_eq!(
            measured(&line, &["test", "unit", "transport", "route"]),
            expected.collect::<Value>()
        );
    }
}

#[test]
fn the_variants_run() {
    assert_eq!(
        measured("bench put get atomic --mapped", &["mapped"]),
        json!([[true], [true], [true]])
    );
    assert_eq!(measured("bench bandwidth --mapped --size 1M", &["mapped"]), json!([[true]]));
    for shape in ["send", "Unexpected", "six_peers"] {
        assert_eq!(
            measured(&format!("bench overhead --count 99 --shape {shape}"), &["size"]),
            json!([[8]])
        );
    }
    assert_eq!(measured("bench match --masked --idle-peers 3", &["masked"]), json!([[true]]));
    let line = "bench bandwidth --size 4M --both-ways --cold";
    assert_eq!(measured(line, &["both_ways", "cold"]), json!([[true, true]]));
    assert_eq!(measured("bench overhead --count 500", &["operations"]), json!([[500]]));
}

#[test]
fn sizes_and_names_are_read_as_people_type_them() {
    let sizes = measured("BENCH Latency, GET --Transport TCP --size=1,4097,64 KiB,1.5m", &["size"]);
    assert_eq!(sizes, json!([[1], [4097], [65_536], [1_572_864]].repeat(2)));
}

#[test]
fn a_sweep_prints_a_table_and_draws_a_plot() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("drawn.svg");
    let output =
        cambric("bench latency --size 0..4 --seconds 2 ms --plot").arg(&file).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let sizes: Vec<_> = table.lines().filter_map(|line| line.split_whitespace().nth(2)).collect();
    assert_eq!(sizes, ["size", "0", "1", "2", "4"]);
    // A busy host may time too few rounds for percentiles.
    let tails = table.lines().filter(|line| line.split_whitespace().count() == 9).count();
    assert_eq!(fs::read_to_string(file).unwrap().matches("<circle").count(), 4 + tails);
}

#[test]
fn a_few_slow_rounds_give_no_percentiles() {
    assert_eq!(measured("bench quiet --transport shm", &["p50", "p99"]), json!([[null, null]]));
}

#[test]
fn rails_serve_one_host_and_a_listener_at_a_rails_address() {
    let on_rails = |line: &str| {
        let mut command = cambric(&format!("{line} --transport udp"));
        command.env_remove("CAMBRIC_BIND").env("CAMBRIC_RAILS", "lo,127.0.0.2");
        command
    };
    let measure = |flags: &str| {
        let output = on_rails(&format!("bench latency --seconds 5ms {flags}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    measure("");
    let (_listener, address) = Running::spawn(on_rails("bench --listen 127.0.0.1:0"));
    measure(&format!("--connect {address}"));
    let elsewhere = on_rails("bench --listen 127.0.0.3:0").output().unwrap();
    assert_complains(elsewhere, 1, "0.0.0.0:PORT");
}

#[test]
fn the_manuals_benchmarks_run() {
    let manual = fs::read_to_string("../../docs/debugging.md").unwrap();
    let lines = Vec::from_iter(manual.lines().filter(|line| line.starts_with("cambric bench ")));
    assert!(lines.len() >= 3, "{lines:?}");
    for line in lines {
        let words = line["cambric ".len()..].split('#').next().unwrap();
        let mut bench = cambric(&format!("{words} --seconds 1ms"));
        let output = bench.current_dir(env!("CARGO_TARGET_TMPDIR")).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn a_wrong_command_line_gets_one_line_that_names_the_fault() {
    for (line, words) in [
        ("bnech", "`bnech`"),
        ("bench speed", "`speed`"),
        ("bench --sise 8", "--sise"),
        ("bench --size", "--size needs a value"),
        ("bench --size --json", "--size needs a value"),
        ("bench --size 1,024", "`024`"),
        ("bench --size 5G", "1 GiB"),
        ("bench atomic --size 4", "size 8"),
        ("bench unexpected --size 5k", "4 KiB"),
        ("bench --seconds -1", "--seconds"),
        ("bench --transport pigeon", "`pigeon`"),
        ("bench --json=yes", "--json"),
        ("bench latency --mapped", "--mapped"),
        ("bench overhead --shape round", "`round`"),
        ("bench --listen a:1 --connect b:1", "exclude"),
        ("selftest --listen localhost", "HOST:PORT"),
        ("bench --listen 127.0.0.1:70000", "PORT"),
        ("ping", "address"),
        ("ping a:1 --count 0", "--count"),
        ("decode", "needs a file"),
        ("info all", "`all`"),
    ] {
        assert_complains(cambric(line).output().unwrap(), 2, words);
    }
}

#[test]
fn what_cannot_be_done_is_said_before_anything_is_measured() {
    for (line, words) in [
        ("bench --plot /no/such/folder/x.svg", "/no/such/folder/x.svg"),
        ("bench --cpus 0,99999", "CPU 99999"),
        ("bench --connect localhost", "HOST:PORT"),
        ("ping 127.0.0.1:70000", "`127.0.0.1:70000`"),
        // A host whose name starts with a unit does not continue the number before it.
        ("ping --count 3 us.example:70000", "`us.example:70000`"),
        ("ping shm:nobody-is-here --transport shm", "shm:nobody-is-here"),
        ("selftest --transport xdp", "two hosts"),
        ("bench --transport xdp", "two hosts"),
        ("decode /no/such.pcap", "/no/such.pcap"),
        ("decode Cargo.toml", "Cargo.toml"),
        ("ping cambric9/ip=127.0.0.1:1", "version"),
    ] {
        let output = cambric(line).output().unwrap();
        assert_eq!(output.stdout, b"", "{line}");
        assert_complains(output, 1, words);
    }
}

#[test]
fn a_wrong_variable_is_named() {
    let output = cambric("bench").env("CAMBRIC_PORT", "many").output().unwrap();
    assert_complains(output, 1, "CAMBRIC_PORT");
}

#[test]
fn a_capture_of_a_ping_is_decoded() {
    let name = format!("shm:decoded-{} --transport shm", std::process::id());
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ping.pcap");
    let _ = fs::remove_file(&file);
    let _listener = Running::start(&format!("bench --listen {name}"));
    let mut ping = cambric(&format!("ping {name} --count 2 --timeout 20s"));
    // As a file of variables with Windows's line ends would set it.
    ping.env("CAMBRIC_PCAP", format!("{}\r", file.display()));
    assert!(ping.output().unwrap().status.success());
    let text = String::from_utf8(cambric("decode").arg(file).output().unwrap().stdout).unwrap();
    assert_eq!(text.matches("Refused").count(), 2, "{text}");
}

#[test]
fn a_listener_serves_clients_in_turn_and_outlives_one_that_is_killed() {
    for transport in ["udp", "tcp"] {
        let flag = format!("--transport {transport}");
        let (_listener, address) = Running::start(&format!("bench --listen localhost:0 {flag}"));
        let port = address.split('/').find_map(|part| part.strip_prefix("ip=127.0.0.1:")).unwrap();
        let doomed = Running::start(&format!("bench rate --seconds 60 --connect {address} {flag}"));
        thread::sleep(Duration::from_millis(50));
        drop(doomed);
        let routes = measured(&format!("bench rate put --connect {address} {flag}"), &["route"]);
        assert_eq!(routes, json!([[transport], [transport]]));

        let replies = printed(&format!("ping {address} --count 2 --timeout 20s {flag}"));
        assert_eq!(replies.matches(&format!("by {transport}")).count(), 2, "{replies}");
        assert!(address.contains("secret") && !replies.contains("secret"), "{replies}");
        let mut uninvited = cambric(&format!("ping localhost:{port} --timeout 20s {flag}"));
        assert_complains(uninvited.output().unwrap(), 1, "admit=anyone");
        let mut stranger = cambric(&format!("ping {address} --timeout 300ms {flag}"));
        assert_complains(stranger.env("CAMBRIC_KEY", "another").output().unwrap(), 1, port);
    }
}

#[test]
fn a_listener_outlives_a_client_that_is_killed_in_the_middle_of_a_fan_in() {
    let (_listener, address) = Running::start("bench --listen localhost:0 --transport tcp");
    let flags = format!("--connect {address} --transport tcp");
    let doomed = Running::start(&format!("bench fan-in --seconds 60 {flags}"));
    thread::sleep(Duration::from_millis(300));
    drop(doomed);
    assert_eq!(measured(&format!("bench rate {flags}"), &["test"]), json!([["rate"]]));
}

#[test]
fn a_client_that_a_listener_cannot_serve_is_told_and_the_next_is_served() {
    let (listener, address) = Running::start("bench --listen localhost:0 --transport udp");
    let flags = format!("--connect {address} --transport udp");
    // Mapped memory takes a descriptor.
    let (id, three) = (Pid::from_child(listener.0.as_ref().unwrap()), Some(3));
    prlimit(Some(id), Resource::Nofile, Rlimit { current: three, maximum: three }).unwrap();
    let refused = cambric(&format!("bench put --mapped {flags}")).output().unwrap();
    assert_complains(refused, 1, "the far end gave up");
    assert_eq!(measured(&format!("bench put {flags}"), &["test"]), json!([["put"]]));
}

#[test]
fn the_death_of_either_end_ends_the_other() {
    let (mut bench, _) = Running::start("bench latency --seconds 60 --transport shm");
    kill_process(Pid::from_raw(bench.far_end()).unwrap(), Signal::KILL).unwrap();
    assert_complains(bench.0.take().unwrap().wait_with_output().unwrap(), 1, "the peer");

    let (bench, _) = Running::start("bench latency --seconds 60 --transport shm");
    let (status, start) = (format!("/proc/{}/status", bench.far_end()), Instant::now());
    drop(bench);
    while fs::read_to_string(&status).is_ok_and(|status| !status.contains("zombie")) {
        assert!(start.elapsed() < Duration::from_secs(20), "the far end lives on");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[allow(unsafe_code)]
fn info_says_when_memory_cannot_be_watched() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_userfaultfd as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let denied = move || {
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // SAFETY: the kernel copies the filter, which binds only this thread and its children.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
        }
        printed("info")
    };
    let info = thread::spawn(denied).join().unwrap();
    let line = info.lines().find(|line| line.contains("memory watcher")).expect(&info);
    assert!(line.contains(" no ") && line.contains("copy up to 64 KiB"), "{line}");
}

#[test]
fn info_says_what_is_there_and_help_names_every_command() {
    let info = printed("info");
    let words = |name| {
        info.lines().map(str::split_whitespace).find(|line| line.clone().next() == Some(name))
    };
    for transport in ["shm", "udp", "tcp"] {
        assert_eq!(words(transport).unwrap().nth(1), Some("yes"), "{info}");
    }
    assert!(["verbs", "efa", "locked memory", "huge pages"].iter().all(|name| info.contains(name)));
    assert!(
        ["bench", "ping", "decode", "info"]
            .iter()
            .all(|name| printed("bench --help").contains(name))
    );
}
