//! Starting, stopping and watching the process.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use kafka_protocol::messages::{DescribeClusterRequest, FetchRequest};

use crate::harness::{
    BINARY, Broker, RawBatch, Wire, eventually, fetch_request, free_port, numbered,
};

/// The one line that a start which must fail prints.
fn refusal(mut command: Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(
        (output.status.code(), message.lines().count()),
        (Some(1), 1),
        "{message}"
    );
    message
}

#[test]
fn sigterm_stops_cleanly_while_a_consumer_waits() {
    let mut broker = Broker::start();
    let (topic, mut waiting) = (broker.topic("t", 1, &[]), broker.connect());
    topic.send(&numbered(3)).unwrap();
    let cluster_id = waiting
        .call(0, &DescribeClusterRequest::default())
        .cluster_id;
    let endless: FetchRequest = fetch_request("t", &[(0, 3)]).with_max_wait_ms(i32::MAX);
    waiting.send(12, &endless.with_min_bytes(1));
    assert!(broker.stop().success());
    broker.restart();
    assert_eq!(topic.offsets(), [0, 1, 2]);
    let described = broker.connect().call(0, &DescribeClusterRequest::default());
    assert_eq!(described.cluster_id, cluster_id);
}

#[test]
fn a_start_that_cannot_work_says_what_to_do_in_one_line() {
    let running = Broker::start();
    let data_dir = running.data_dir().display().to_string();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let under_a_file = format!("{BINARY}/data");
    for (flags, expected) in [
        (["--data-dir", &data_dir], "in use by another process"),
        (["--data-dir", &under_a_file], "give --data-dir a directory"),
        (["--listen", &running.address()], "give --listen another"),
        (["--admin-listen", &taken], "give --admin-listen another"),
        (["--shards", "64"], "--memory"),
    ] {
        let message = refusal(Broker::new(&flags).command());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn without_io_uring_the_start_fails_in_one_line() {
    let statement = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    // What a container's default seccomp profile does.
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(
            libc::BPF_JMP | libc::BPF_JEQ,
            1,
            libc::SYS_io_uring_setup as u32,
        ),
        statement(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let forbid = move || {
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        // SAFETY: `program` points to `filter`, and both outlive the calls.
        let failed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) != 0
        };
        match failed {
            true => Err(std::io::Error::last_os_error()),
            false => Ok(()),
        }
    };
    let broker = Broker::new(&[]);
    let mut command = broker.command();
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.pre_exec(forbid) };
    assert!(refusal(command).contains("cannot start io_uring"));
}

#[test]
fn a_directory_that_has_lost_its_identity_is_left_alone() {
    let mut broker = Broker::start();
    broker.topic("t", 1, &[]);
    broker.kill();
    std::fs::remove_file(broker.data_dir().join("identity")).unwrap();
    assert!(refusal(broker.command()).contains("restore that file"));
}

#[test]
fn each_listener_tells_clients_its_own_address() {
    let (mut broker, second) = (Broker::new(&[]), free_port());
    let listen = format!("inside={},outside=127.0.0.1:{second}", broker.address());
    let flags = [
        "--listen",
        &listen,
        "--advertise",
        "outside=broker.test:19092",
    ];
    broker.flags = flags.map(String::from).into();
    broker.restart();
    for (port, expected) in [
        (broker.port, broker.address()),
        (second, "broker.test:19092".into()),
    ] {
        let mut wire = Wire::connect(port);
        let told = &wire.call(0, &DescribeClusterRequest::default()).brokers[0];
        assert_eq!(format!("{}:{}", told.host, told.port), expected);
    }
}

#[test]
fn the_admin_port_counts_requests_on_all_shards_and_knows_its_routes() {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    for _ in 0..3 {
        broker
            .connect()
            .produce(&topic.name, RawBatch::of(&["v"]).seal());
    }
    assert_eq!(
        broker.metric("whittle_produce_latency_seconds_count", ""),
        3.0
    );
    let statuses = ["/ready?verbose", "/metrics", "/"].map(|path| broker.http(path).0);
    assert_eq!(statuses, [200, 200, 404]);
}

#[test]
fn an_idle_broker_takes_little_of_a_large_memory() {
    let broker = Broker::start_with(&["--memory", "8GiB"]);
    let pool = || broker.metric("whittle_io_pool_bytes", "") as usize;
    eventually("the pools are filled", || pool() >= 128 << 20);
    broker.cli("produce t -v v");
    assert_eq!(pool(), 128 << 20);
    assert!(broker.peak_memory() < 256 << 20);
}

#[test]
fn buffers_for_the_disk_are_faulted_in_at_the_start_and_may_have_huge_pages() {
    let broker = Broker::start();
    eventually("the pools are filled", || {
        broker.metric("whittle_io_pool_bytes", "") > 100e6
    });
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let setting = read("/sys/kernel/mm/transparent_hugepage/enabled");
    if setting.contains("[madvise]") {
        let mappings = read(&format!("/proc/{}/smaps", broker.pid()));
        let is_eligible = |line: &str| line.starts_with("THPeligible") && line.ends_with('1');
        assert!(mappings.lines().any(is_eligible));
    }
}
