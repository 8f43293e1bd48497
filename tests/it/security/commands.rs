//! The commands that send whittle's own requests need their ACLs.

use std::process::Command;

use super::Operation::{Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Read, Write};
use super::{CLUSTER, PASSWORD, Secured, TOPIC};
use crate::harness::{BINARY, Broker, eventually, scratch_dir};

#[test]
fn each_command_needs_the_last_of_these_acls() {
    let (mut secured, source, dir) = (Secured::start(&[]), Broker::start(), scratch_dir());
    source.cli("produce orders -k k -v v");
    let address = format!("127.0.0.1:{}", secured.sasl_port);
    let succeeds = |line: &str| {
        let mut command = Command::new(BINARY);
        command
            .args(line.split(' '))
            .args(["--user=eve", "-b", &address]);
        let output = command.env("KAFKA_PASSWORD", PASSWORD).output().unwrap();
        eprintln!("{line}: {}", String::from_utf8_lossy(&output.stderr));
        output.status.success()
    };
    let mirror = format!("mirror -t orders --from {}", source.address());
    let backup = format!("backup --to {}", dir.path().display());
    let dry_run = "topic alter orders --config whittle.keep=1 --dry-run";
    for (line, resource, operations, event) in [
        (
            &*mirror,
            TOPIC,
            &[Read, DescribeConfigs, Alter][..],
            "mirror",
        ),
        (&backup, CLUSTER, &[Describe, Alter], "backup"),
        ("get orders k", TOPIC, &[Write, Read], ""),
        (dry_run, TOPIC, &[DescribeConfigs, AlterConfigs], ""),
        ("forget orders k --yes", TOPIC, &[Write, Delete], "forget"),
    ] {
        let mut allowed = Vec::from_iter(operations.iter().map(|it| (*it, resource)));
        allowed.insert(0, (Describe, TOPIC));
        secured.set_acls(&allowed[..allowed.len() - 1], &[]);
        assert!(!succeeds(line), "{line}");
        secured.set_acls(&allowed, &[]);
        assert!(succeeds(line), "{line}");
        eventually("it is audited", || {
            event.is_empty()
                || secured
                    .broker
                    .log()
                    .contains(&format!("action=\"{event}\""))
        });
    }
}
