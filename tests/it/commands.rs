//! The commands as people type them.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::FromRawFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use crate::harness::{BINARY, Broker, scratch_dir};

/// Whether it succeeded, and all that it printed.
fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.success(), printed.unwrap())
}

fn whittle(line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split(' '));
    command
}

/// The two ends of a terminal, on which `typed` waits to be read.
fn terminal(typed: &str) -> (File, File) {
    let (mut keyboard, mut input) = (0, 0);
    // SAFETY: the two pointers outlive the call, and the rest may be null.
    let status = unsafe { libc::openpty(&mut keyboard, &mut input, null_mut(), null(), null()) };
    assert_eq!(status, 0);
    // SAFETY: the descriptors are new, and nothing else owns them.
    let [mut keyboard, input] = [keyboard, input].map(|it| unsafe { File::from_raw_fd(it) });
    keyboard.write_all(typed.as_bytes()).unwrap();
    (keyboard, input)
}

#[test]
fn adding_partitions_under_a_rule_asks_on_a_terminal_only() {
    let broker = Broker::start();
    broker.topic("ruled", 1, &[("whittle.keep", "first")]);
    broker.topic("compacted", 1, &[("cleanup.policy", "compact")]);
    broker.topic("plain", 1, &[]);
    for (topic, flags, typed, expected) in [
        ("ruled", "-p2", Some("n\n"), (true, 1)),
        ("ruled", "-p2", Some("y\n"), (true, 2)),
        ("ruled", "-p3 --yes", Some("n\n"), (false, 3)),
        ("ruled", "-p4", None, (false, 4)),
        ("compacted", "-p2", Some("n\n"), (true, 1)),
        ("plain", "-p2", Some("n\n"), (false, 2)),
    ] {
        let (_keyboard, input) = typed.map(terminal).unzip();
        let mut alter = whittle(&format!(
            "topic alter {topic} {flags} -b {}",
            broker.address()
        ));
        let (_, printed) = run(alter.stdin(input.map_or(Stdio::null(), Stdio::from)));
        let partitions = broker.connect().describe(topic).partitions.len();
        assert_eq!(
            (printed.contains("[y/N]"), partitions),
            expected,
            "{printed}"
        );
        assert_eq!(printed.contains("their history"), topic != "plain");
    }
}

#[test]
fn a_tilde_is_the_home_unless_a_directory_has_that_name() {
    let (home, here) = (scratch_dir(), scratch_dir());
    fs::write(here.path().join("w.toml"), "data-dir = '~/data'").unwrap();
    let assert_is = |expected: &Path| {
        for (line, variable) in [
            ("serve --dry-run --config=w.toml", ""),
            ("serve --dry-run", "~/data"),
            ("serve --dry-run --data-dir=~/data", ""),
            ("inspect --data-dir=~/data", ""),
        ] {
            let mut command = whittle(line);
            command
                .env("HOME", home.path())
                .env("WHITTLE_DATA_DIR", variable);
            let (_, printed) = run(command.current_dir(&here));
            assert!(
                printed.contains(&format!("{expected:?}")),
                "{line}: {printed}"
            );
        }
    };
    assert_is(&home.path().join("data"));
    fs::create_dir(here.path().join("~")).unwrap();
    assert_is("~/data".as_ref());
    fs::create_dir(here.path().join("~/data")).unwrap();
    fs::create_dir(home.path().join("data")).unwrap();
    assert_is("~/data".as_ref());
}

#[test]
fn bench_reads_a_workload_in_utf_16_and_refuses_a_driver() {
    let home = scratch_dir();
    let bench = |text: &str| {
        let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        fs::write(home.path().join("file.yaml"), wide).unwrap();
        run(whittle("bench --dry-run file.yaml").current_dir(&home))
    };
    let (passed, printed) = bench("\u{feff}name: Café\r\ntopics: 7\r\n");
    assert!(
        passed && printed.contains("Café") && printed.contains("topics 7"),
        "{printed}"
    );
    let (passed, printed) = bench("\u{feff}name: Kafka\r\ndriverClass: KafkaBenchmarkDriver\r\n");
    assert!(!passed && printed.contains("driver file"), "{printed}");
}

/// Each file system is mounted in a namespace of its own.
#[test]
fn check_fails_where_the_broker_could_store_nothing() {
    let home = scratch_dir();
    for (mount, flags, failure) in [
        ("-t tmpfs -o size=1g", "", None),
        ("-t ramfs", "--min-free-space=0", Some("see direct I/O")),
        ("-t tmpfs -o size=1g,ro", "", Some("read-only")),
        ("-t tmpfs -o size=1m", "", Some("see free space")),
        ("-t tmpfs -o size=1m", "--min-free-space=1KiB", None),
    ] {
        let script =
            format!("mount {mount} none \"$1\" && \"$0\" check --data-dir \"$1/data\" {flags}");
        let mut command = Command::new("unshare");
        let (passed, printed) = run(command
            .args(["-rm", "sh", "-c", &script, BINARY])
            .arg(home.path()));
        assert_eq!(passed, failure.is_none(), "{mount}: {printed}");
        assert!(printed.contains(failure.unwrap_or("tmpfs")), "{printed}");
    }
    let (passed, printed) = run(whittle("check --data-dir").arg(format!("{BINARY}/data")));
    assert!(
        !passed && printed.contains("no file can be made"),
        "{printed}"
    );
}

#[test]
fn the_readme_asks_for_the_rust_that_the_dependencies_need() {
    let declared = env!("CARGO_PKG_RUST_VERSION");
    assert!(include_str!("../../README.md").contains(&format!("Rust {declared} or later")));
    let platform = format!(
        "--filter-platform={}-unknown-linux-gnu",
        std::env::consts::ARCH
    );
    let arguments = ["metadata", "--format-version=1", "--locked", &platform];
    let metadata = Command::new(env!("CARGO"))
        .args(arguments)
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let minor = |version: &str| version.split('.').nth(1).unwrap().parse::<u32>().unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let needed = packages.filter_map(|it| it["rust_version"].as_str().map(minor));
    assert_eq!(needed.max(), Some(minor(declared)));
}
