//! `backup` and `restore`.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{fail, succeed};
use crate::harness::{Broker, Cluster, Record, eventually, files_in, scratch_dir};

fn restore_line(backup: &Path, broker: &Broker) -> String {
    let (from, to) = (backup.display(), broker.data_dir());
    format!("restore --from {from} --data-dir {}", to.display())
}

fn restored(backup: &Path) -> Broker {
    let mut broker = Broker::new(&[]);
    succeed(&restore_line(backup, &broker), "");
    broker.restart();
    broker
}

#[test]
fn a_backup_of_a_cluster_under_load_and_through_a_failover_restores() {
    let (mut cluster, dir) = (Cluster::start(), scratch_dir());
    let config = [("whittle.keep", "2"), ("max.compaction.lag.ms", "1000")];
    let (busy, log) = (
        cluster.topic("busy", 1, &config),
        cluster.topic("log", 1, &[]),
    );
    let leader = cluster.in_sync("busy", &[1, 2, 3])[0].leader_id.0;
    let other = cluster.nodes[&(leader % 3 + 1)].address();
    let line = format!("backup --yes --to {} -b {other}", dir.path().display());
    let round = |n: usize| {
        let value = format!("{n:01000}");
        let records = Vec::from_iter((0..200).map(|key| Record::new(&key.to_string(), &value)));
        busy.send(&records).unwrap();
        log.send(&[Record::new("k", &n.to_string())]).unwrap();
    };
    (0..3).for_each(round);
    cluster.any().cli("consume log -g readers -n 2");

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let rounds = (3..2000).take_while(|_| !is_done.load(Ordering::Relaxed));
        scope.spawn(|| rounds.for_each(round));
        let backups = scope.spawn(|| (0..3).for_each(|_| drop(succeed(&line, ""))));
        cluster.node(leader).kill();
        let outcome = backups.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });

    let copy = restored(dir.path());
    let logged = copy.cli("consume log");
    let expected = (0..logged.lines().count().max(3)).map(|n| format!("{n}\n"));
    assert_eq!(logged, String::from_iter(expected));
    assert_eq!(copy.cli("consume log -g readers -n 1"), "2\n");
    copy.feed("produce busy -K:", "7:new\n");
    assert_eq!(copy.cli("consume busy").lines().count(), 400);
}

#[test]
fn a_restore_keeps_deadlines_and_refuses_any_damaged_file_by_name() {
    let (broker, dir) = (Broker::start(), scratch_dir());
    broker.cli("produce t -v stays");
    broker.cli("produce t -v goes --ttl 3s");
    broker.cli(&format!("backup --to {}", dir.path().display()));
    let files = files_in(dir.path());
    assert!(files.len() >= 3);
    for file in files {
        let (sound, spare) = (fs::read(&file).unwrap(), Broker::new(&[]));
        let (mut flipped, name) = (sound.clone(), file.file_name().unwrap().to_str().unwrap());
        flipped[sound.len() / 2] ^= 1;
        for damaged in [&flipped[..], &sound[..sound.len() / 2], &[]] {
            fs::write(&file, damaged).unwrap();
            fail(&restore_line(dir.path(), &spare), "", name);
            assert!(!spare.data_dir().exists());
        }
        fs::write(&file, sound).unwrap();
    }
    let copy = restored(dir.path());
    eventually("it expires", || copy.cli("consume t") == "stays\n");
    fail(&restore_line(dir.path(), &copy), "", "is not empty");
}

#[test]
fn a_backup_is_not_overwritten_by_an_accident() {
    let (broker, dir) = (Broker::start(), scratch_dir());
    let line = format!("backup --to {}", dir.path().display());
    broker.feed("produce purged", "a\nb\nc\n");
    broker.feed("produce deleted", "d\n");
    broker.cli(&line);
    assert!(broker.json(&line)["copied_bytes"].as_u64().unwrap() < 100);

    Broker::start().refuses(&line, "has a backup of the cluster");
    broker.cli("produce purged -v e --purge-before self");
    broker.refuses(&line, "--yes");
    broker.cli("topic delete deleted --yes");
    broker.refuses(&line, "--yes");
    let copy = restored(dir.path());
    assert_eq!(
        copy.cli("consume purged") + &copy.cli("consume deleted"),
        "a\nb\nc\nd\n"
    );

    broker.cli(&format!("{line} --yes"));
    let copy = restored(dir.path());
    assert_eq!(copy.cli("consume purged"), "e\n");
    assert_ne!(copy.connect().describe("deleted").error_code, 0);
}
