use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser};

use super::*;
use crate::model::Limits;
use crate::tools::host::fake::FakeHost;

#[derive(Parser)]
#[command(args_override_self = true)]
enum Cli {
    Serve(Settings),
}

fn resolve(
    file: impl AsRef<[u8]>,
    variables: &[(&str, &str)],
    flags: &str,
) -> Result<BrokerConfig> {
    resolve_flags(file, variables, &Vec::from_iter(flags.split_whitespace()))
}

/// Resolves settings on a machine with 8 CPUs and 8 GiB, in a cgroup with 3 CPUs and 2 GiB.
fn resolve_flags(
    file: impl AsRef<[u8]>,
    variables: &[(&str, &str)],
    flags: &[&str],
) -> Result<BrokerConfig> {
    let fake = FakeHost::with(&[
        ("/proc/meminfo", "MemTotal: 8388608 kB"),
        ("/proc/self/cgroup", "0::/"),
        ("/sys/fs/cgroup/memory.max", "2147483648"),
        ("/sys/fs/cgroup/cpu.max", "300000 100000"),
        ("/etc/password", "\u{feff}s3cret \r"),
    ]);
    let path = fake.host.locate("/etc/whittle.toml");
    std::fs::write(&path, file)?;
    let start = ["whittle", "serve", "--config", path.to_str().unwrap()].into_iter();
    let flags = start.chain(flags.iter().copied()).map(Into::into);
    let variables = variables.iter().map(|(k, v)| (k.into(), v.into()));
    let arguments = layered(Cli::command(), flags.collect(), &variables.collect())?;
    let matches = crate::cli::paths::located(Cli::command()).try_get_matches_from(arguments)?;
    let Cli::Serve(settings) = Cli::from_arg_matches(&matches)?;
    settings.resolve(&fake.host, &"0-7".parse().unwrap())
}

fn refusal(file: &str, flags: &str) -> String {
    format!("{:#}", resolve(file, &[], flags).unwrap_err())
}

#[test]
fn the_whole_command_line_is_consistent() {
    crate::cli::Cli::command().debug_assert();
}

#[test]
fn the_defaults_are_loopback_and_fit_the_cgroup() {
    let config = resolve("", &[], "").unwrap();
    assert_eq!((config.shards, config.memory_bytes), (Some(3), 1 << 30));
    assert_eq!(config.listeners[0].bind.to_string(), "127.0.0.1:9092");
    assert_eq!(config.admin_listen, BrokerConfig::default().admin_listen);
    assert_eq!(config.limits, Limits::default());
    let config = resolve("", &[], "--cpus 6-7 --memory 75%").unwrap();
    assert_eq!((config.cpus, config.shards), (Some(vec![6, 7]), Some(2)));
    assert_eq!(config.memory_bytes, 3 << 29);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = "shards = 1\ndefault_partitions = 1\nidle-timeout = '1m'\nlisten = ['[::1]:1']\n\
                [topic-defaults]\nretention.ms = '1h'\n'segment.bytes' = '1MiB'\nsegment.ms = 9";
    let variables = [
        ("WHITTLE_SHARDS", "2"),
        ("WHITTLE_DEFAULT_PARTITIONS", "2"),
        ("WHITTLE_IDLE_TIMEOUT", ""),
        ("WHITTLE_LISTEN", "[::1]:2,[::1]:3"),
        ("WHITTLE_TOPIC_DEFAULTS", "segment.ms=2s;retention.ms=2h"),
        ("WHITTLE_SERVICE_HOST", "set by Kubernetes"),
    ];
    let flags = "--shards 3 --topic-defaults retention.ms=-1";
    let config = resolve(file, &variables, flags).unwrap();
    assert_eq!((config.shards, config.default_partitions), (Some(3), 2));
    assert_eq!(config.limits.idle_timeout, Duration::from_secs(60));
    let ports: Vec<_> = config.listeners.iter().map(|it| it.bind.port()).collect();
    assert_eq!(ports, [2, 3]);
    let names = ["retention.ms", "segment.ms", "segment.bytes"];
    let values = names.map(|name| config.topic_defaults.get(name).unwrap());
    assert_eq!(values, ["-1", "2000", "1048576"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "# Zürich\ndata-dir = '/données'\nauto-create-topics = false\n";
    let expected = resolve(text, &[], "").unwrap();
    assert_eq!(expected.data_dir, std::path::Path::new("/données"));
    assert!(!expected.auto_create_topics);
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [marked.into_bytes(), wide, text.replace('\n', "\r").into()] {
        assert_eq!(resolve(saved, &[], "").unwrap(), expected);
    }
}

#[test]
fn a_mistake_in_the_file_is_given_its_line_and_a_remedy() {
    for (file, expected) in [
        (
            "\r\nmemroy = 1",
            "line 2: there is no setting \"memroy\"; the nearest is \"memory\"",
        ),
        (
            "[tls]\n\ncrt = 'a'",
            "line 3: there is no setting \"tls-crt\"; the nearest is \"tls-cert\"",
        ),
        (
            "[tls]\nshards = 2",
            "line 2: shards belongs above the first [heading]",
        ),
        (
            "[topic-defaults]\nshards = 2",
            "line 2: shards belongs above",
        ),
        ("\n\nmemory = 1GiB", "line 3: string values must be quoted"),
        (
            "idle-timeout = 30",
            "line 1: idle-timeout: \"30\" is not valid: write a duration with",
        ),
        ("shards =\u{a0}2", "U+00A0, which is not a plain space"),
        (
            "data-dir = ['/a', '/b']",
            "line 1: data-dir: it takes one value, not a list",
        ),
        (
            "data-dir = '/no/a,/no/b'",
            "this is a list, but the setting takes one path",
        ),
        ("tls-ca = ['a', 'b']", "one value, not a list"),
        ("bootstrap-user = ['a', 'b']", "one value, not a list"),
        ("super-users = 'admin,bob'", "part users with a semicolon"),
        (
            "topic-defaults = 'segment.ms=1h,flush.ms=1'",
            "part configs with a semicolon",
        ),
        ("log-format = 'xml'", "write one of text, json"),
        (
            "data-dir = 'a'\ndata_dir = 'b'",
            "line 2: data-dir: it is set twice",
        ),
        (
            "[topic-defaults]\nretension.ms = 1",
            "did you mean retention.ms?",
        ),
        (
            "memory = 512",
            "--memory comes to 512 B, and a broker needs at least",
        ),
    ] {
        let message = refusal(file, "");
        assert!(message.contains(expected), "{message}");
    }
    let error = resolve("", &[("WHITTLE_MEMORY", "lots")], "").unwrap_err();
    assert!(format!("{error:#}").starts_with("WHITTLE_MEMORY: \"lots\" is not valid"));
}

#[test]
fn each_listener_has_a_name_a_protocol_and_an_advertised_address() {
    let file = "listen = ['127.0.0.1:1', 'SASL_SSL://0.0.0.0:2', 'edge=ssl://[::]:3']\n\
                advertise = ['one.test', 'edge=[2001:db8::1]:443']\n\
                tls = { cert = '/c', key = '/k' }";
    let listeners = resolve(file, &[], "").unwrap().listeners.into_iter();
    let found = listeners.map(|it| {
        format!(
            "{} {} {} {}",
            it.name,
            it.tls,
            it.sasl,
            it.advertised.unwrap()
        )
    });
    assert_eq!(
        found.collect::<Vec<_>>(),
        [
            "plaintext false false one.test:1",
            "sasl_ssl true true one.test:2",
            "edge true false [2001:db8::1]:443"
        ]
    );
}

#[test]
fn settings_that_contradict_each_other_or_the_machine_are_refused() {
    for (flags, expected) in [
        (
            "--cpus 6-9",
            "includes 8-9, but this process may only run on 0-7",
        ),
        ("--listen 9092", "0.0.0.0:9092 for every interface"),
        ("--advertise PLAINTEXT://:1", "needs a host"),
        ("--peers ,", "may not be empty"),
        ("--listen ssl://[::1]:1", "needs --tls-cert and --tls-key"),
        ("--tls-cert c --tls-key k", "TLS is set up but unused"),
        ("--tls-client-auth required", "needs --tls-ca"),
        ("--advertise 0.0.0.0:1", "that others can reach"),
        ("--advertise edge=a:1", "the listeners are: plaintext"),
        (
            "--listen [::1]:1,[::1]:2 --advertise a:1",
            "are: plaintext, plaintext-2",
        ),
        ("--bootstrap-user admin", "go together"),
        ("--topic-defaults whittle.keep=A:1", "need whittle.keep.by"),
    ] {
        let message = refusal("", flags);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_password_file_is_found_beside_the_settings_and_never_printed() {
    let file = "[bootstrap]\nuser = 'admin'\npassword-file = 'password'";
    let config = resolve(file, &[], "").unwrap();
    assert!(!format!("{config:?}").contains("s3cret"));
    assert_eq!(config.security.bootstrap_user.unwrap().1.0, "s3cret ");
}

/// The outcome of one setting as a key of the file, as a variable and as a flag.
fn in_each_layer(name: &str, value: &str) -> [Result<BrokerConfig>; 3] {
    let variable = format!("WHITTLE_{}", name.to_uppercase().replace('-', "_"));
    [
        resolve(format!("{name} = {value:?}"), &[], ""),
        resolve("", &[(&variable, value)], ""),
        resolve_flags("", &[], &[&format!("--{name}={value}")]),
    ]
}

#[test]
fn a_list_may_have_spaces_and_a_last_separator() {
    for (name, typed, clean) in [
        (
            "sasl-mechanisms",
            "PLAIN, scram-sha-256,",
            "PLAIN,SCRAM-SHA-256",
        ),
        ("super-users", "User:admin; bob;", "admin;bob"),
        (
            "listen",
            "PLAINTEXT://:9092,\n [::1]:2,",
            "0.0.0.0:9092,[::1]:2",
        ),
        ("advertise", " a.test, ", "a.test"),
        ("peers", "1@127.0.0.1:1, 2@b:1,", "1@127.0.0.1:1,2@b:1"),
        ("cpus", "1, 3,", "1,3"),
        (
            "topic-defaults",
            "segment.ms=1m; retention.ms=1month;",
            "segment.ms=60000;retention.ms=2630016000",
        ),
        ("admin-listen", ":1", "0.0.0.0:1"),
        ("idle-timeout", "5M", "300s"),
    ] {
        let expected = resolve("", &[], &format!("--{name}={clean}")).unwrap();
        assert_ne!(expected, resolve("", &[], "").unwrap());
        for config in in_each_layer(name, typed) {
            assert_eq!(config.unwrap(), expected, "{name}");
        }
    }
    let kafkas = resolve("advertise = 'PLAINTEXT://:9092'", &[], "").unwrap();
    assert_eq!(kafkas.listeners[0].advertised, None);
}

#[test]
fn a_value_that_could_mean_two_things_is_refused_in_each_layer() {
    for (name, value, expected) in [
        ("topic-defaults", "retention.ms=1M", "minutes or months"),
        ("topic-defaults", "segment.ms=1y 6 M", "minutes or months"),
        ("super-users", "admin,bob", "semicolon"),
        ("data-dir", "/no/a, /no/b", "takes one path"),
        ("data-dir", "$HOME/whittle", "not expanded"),
        ("tls-ca", "/no/a:/no/b", "takes one path"),
    ] {
        for outcome in in_each_layer(name, value) {
            let message = format!("{:#}", outcome.unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
