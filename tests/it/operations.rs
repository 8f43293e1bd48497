//! What an operator relies on: the docs' lists, the files of `tuning/`, and systemd's protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, DescribeConfigsRequest, GroupId, InitProducerIdRequest,
    OffsetCommitRequest, TransactionalId,
};

use crate::harness::{
    BINARY, Broker, PATIENCE, RawBatch, eventually, free_port, name, scratch_dir, text,
};

fn source(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// What stands under a second-level heading.
fn section(path: &str, heading: &str) -> String {
    let page = source(path);
    let mut sections = page.split("\n## ");
    sections.find(|it| it.starts_with(heading)).unwrap().into()
}

/// The cells of each table row that starts with a name in backticks.
fn rows(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `"));
    rows.map(|row| {
        row.split('|')
            .map(|cell| cell.trim().trim_matches('`'))
            .collect()
    })
}

fn is_metric(word: &str) -> bool {
    word.starts_with("whittle_") || word.starts_with("process_")
}

/// `/metrics` of a broker that has done enough for every family to appear.
fn every_metric() -> String {
    let home = scratch_dir();
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let pem = home.path().join("broker.pem");
    fs::write(&pem, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    let mut broker = Broker::new(&[]);
    let listeners = format!("{},ssl://127.0.0.1:{}", broker.address(), free_port());
    let pem = pem.to_str().unwrap();
    let flags = ["--listen", &listeners, "--tls-cert", pem, "--tls-key", pem];
    broker.flags = flags.map(String::from).into();
    broker
        .flags
        .push(format!("--peers=1@127.0.0.1:{}", free_port()));
    broker.restart();

    broker.topic("t", 1, &[]);
    let mut wire = broker.connect();
    wire.produce("t", RawBatch::of(&["v"]).seal());
    wire.fetch("missing", 0);
    let topic = OffsetCommitRequestTopic::default().with_name(name("t"));
    let commit = OffsetCommitRequest::default()
        .with_group_id(GroupId(text("g")))
        .with_topics(vec![topic.with_partitions(vec![Default::default()])]);
    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(TransactionalId(text("x"))))
        .with_transaction_timeout_ms(60_000);
    eventually(
        "there is a group, a transactional id and a closed connection",
        || {
            wire.call(8, &commit).topics[0].partitions[0].error_code == 0
                && wire.call(4, &init).error_code == 0
                && broker.metric("whittle_connections_closed_total", "") > 0.0
        },
    );
    broker.http("/metrics").1
}

#[test]
fn the_docs_list_every_metric_and_the_alerts_and_dashboard_name_only_real_ones() {
    let metrics = every_metric();
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    let labels_by_series: BTreeMap<&str, String> = samples
        .map(|line| {
            let mut pieces = line.split(' ').next().unwrap().split(['{', ',']);
            let series = pieces.next().unwrap();
            let labels: Vec<_> = pieces.map(|it| it.split('=').next().unwrap()).collect();
            (series, labels.join(", "))
        })
        .collect();
    let families = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "));
    let served: BTreeSet<_> = families
        .map(|line| {
            let (name, kind) = line.split_once(' ').unwrap();
            let suffix = if kind == "histogram" { "_count" } else { "" };
            format!(
                "{name} | {kind} | {}",
                labels_by_series[&*format!("{name}{suffix}")]
            )
        })
        .collect();
    let page = source("docs/metrics.md");
    let listed = rows(&page).filter(|row| is_metric(row[0]));
    let listed: BTreeSet<_> = listed.map(|row| row[..3].join(" | ")).collect();
    let (unlisted, unserved) = (&served - &listed, &listed - &served);
    assert!(
        unlisted.is_empty() && unserved.is_empty(),
        "docs/metrics.md lacks {unlisted:#?} and /metrics lacks {unserved:#?}"
    );

    for file in ["tuning/alerts.yml", "tuning/dashboard.json"] {
        let text = source(file);
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: Vec<_> = words.filter(|word| is_metric(word)).collect();
        assert!(named.contains(&"whittle_produce_latency_seconds_bucket"));
        for series in named {
            assert!(
                labels_by_series.contains_key(series),
                "{file} names {series}"
            );
        }
    }
}

#[test]
fn the_docs_list_every_alert() {
    let (page, rules) = (source("docs/metrics.md"), source("tuning/alerts.yml"));
    let listed = rows(&page)
        .map(|row| row[0])
        .filter(|it| it.starts_with("Whittle"));
    let defined = rules
        .lines()
        .filter_map(|it| it.trim().strip_prefix("- alert: "));
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(defined));
}

fn whittle(arguments: &[&str]) -> String {
    let output = Command::new(BINARY).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_docs_list_every_setting() {
    let help = whittle(&["serve", "-h"]);
    let flags = help
        .lines()
        .filter(|line| line.trim_start().starts_with('-'));
    let flags = flags.filter_map(|line| line.split_once("--")?.1.split(' ').next());
    let settings = flags.filter(|flag| !["help", "dry-run"].contains(flag));
    let table = section("docs/configuration.md", "Settings");
    let listed = rows(&table).map(|row| row[0]);
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(settings));
}

#[test]
fn the_docs_list_every_topic_config_with_its_default_and_whether_it_has_an_effect() {
    let broker = Broker::start();
    broker.topic("t", 1, &[]);
    let topic = DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text("t"));
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![topic])
        .with_include_documentation(true);
    let described = broker.connect().call(4, &request).results.remove(0);
    let served = described.configs.iter().map(|config| {
        let default = config.value.as_deref();
        let default = default.filter(|it| !["", "9223372036854775807"].contains(it));
        let documentation = config.documentation.as_deref().unwrap();
        let acts = !documentation.starts_with("No effect");
        (config.name.as_str(), default.unwrap_or("none"), acts)
    });
    let tables = section("docs/configuration.md", "Topic configs");
    let (acting, idle) = tables.split_once("### Configs without effect").unwrap();
    let listed = [(acting, true), (idle, false)]
        .into_iter()
        .flat_map(|(table, acts)| rows(table).map(move |row| (row[0], row[1], acts)));
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(served));
}

#[test]
fn the_docs_list_every_api_with_its_versions() {
    let broker = Broker::start();
    let advertised = broker.connect().call(0, &ApiVersionsRequest::default());
    let served = advertised.api_keys.iter().map(|api| {
        let key = ApiKey::try_from(api.api_key).unwrap();
        format!("{key:?} {}-{}", api.min_version, api.max_version)
    });
    let table = section("docs/compatibility.md", "APIs");
    let listed = rows(&table).map(|row| format!("{} {}", row[0], row[1]));
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(served));
}

#[test]
fn the_example_settings_are_valid_and_completions_know_the_flags() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/tuning/whittle.toml");
    let resolved = whittle(&["serve", "--config", example, "--dry-run"]);
    assert!(resolved.contains(r#""retention.ms": "604800000""#));
    assert!(whittle(&["completions", "bash"]).contains("--data-dir"));
}

#[test]
fn tune_only_shows_until_it_is_told_to_apply() {
    let root = scratch_dir();
    let swappiness = root.path().join("proc/sys/vm/swappiness");
    fs::create_dir_all(swappiness.parent().unwrap()).unwrap();
    fs::write(&swappiness, "60\n").unwrap();
    let sysroot = format!("--sysroot={}", root.path().display());
    let value = || fs::read_to_string(&swappiness).unwrap();
    // Were --sysroot ignored, this would fail before anything is applied to the real machine.
    assert_eq!(
        whittle(&["tune", &sysroot]),
        "/proc/sys/vm/swappiness: 60 -> 1\nNothing was changed. Run again with --apply.\n"
    );
    assert_eq!(value(), "60\n");
    whittle(&["tune", &sysroot, "--apply"]);
    assert_eq!(value(), "1\n");
    whittle(&["tune", &sysroot, "--revert"]);
    assert_eq!(value(), "60\n");
}

#[test]
fn check_finds_direct_io_and_leaves_nothing_behind() {
    let home = scratch_dir();
    let table = whittle(&["check", "--data-dir", home.path().to_str().unwrap()]);
    let row = table.lines().find(|line| line.contains("direct I/O"));
    assert!(row.unwrap().starts_with("ok"), "{table}");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn systemd_hears_of_readiness_and_of_stopping() {
    // Not under target/, whose path may be too long for a socket's.
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut broker = Broker::new(&[]);
    let mut command = broker.command();
    command.env("NOTIFY_SOCKET", path);
    broker.launch(command);
    broker.stop();
    for state in ["READY=1", "STOPPING=1"] {
        let mut message = [0; 64];
        let size = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..size], state.as_bytes());
    }
}
