//! Runs the workloads over many seeds.
//!
//! `WHITTLE_SEEDS=7` replays one seed and prints its story. `WHITTLE_SEEDS=0..10000` runs a range.

use std::collections::BTreeMap;
use std::ops::Range;

use super::workload::{self, Hazards, Lapse};
use super::{Lie, brokers, journal, replicated};

type Workload = fn(u64, Hazards);
/// What the runs must come to do, and the words by which their journals show it.
type Events = &'static [(&'static str, &'static str)];

const UPKEEP: Events = &[
    ("sweeps", "DEBUG swept"),
    ("files reused", "DEBUG reused a file"),
    ("key spills", "DEBUG spilled keys"),
    ("key merges", "DEBUG merged keys"),
    ("compaction passes", "DEBUG compacted"),
    (
        "rises of the format level",
        "follows the format level midway",
    ),
    ("clean restarts", " restarting"),
    ("searches for erased records", "searched the files"),
];
const CRASHES: Events = &[
    ("kills", "crash: Kill"),
    ("power cuts", "crash: PowerCut"),
    ("stalls", "a disk stalls"),
    ("jumps of a clock", "a clock jumps"),
    ("calls failed with EIO", "(os error 5)"),
    ("calls failed with ENOSPC", "(os error 28)"),
];
const SCARCITY: Events = &[("passes cut short by memory", "is_partial=true")];
const DAMAGE: Events = &[
    ("indexes rebuilt", "rebuilt a missing or damaged index"),
    ("key indexes rebuilt", "rebuilding the key index"),
    ("damaged partitions refused", "refused to serve damage"),
];
const CLUSTER: Events = &[
    ("network partitions", "links broken"),
    ("disks lost", "has lost its disk"),
    ("replicas moved", "has moved to"),
    ("catch-ups past a sweep", "INFO caught up"),
    ("uncommitted tails cut off", "DEBUG cutting off"),
    (
        "unwell leaders replaced",
        "an unwell leader has handed over",
    ),
    (
        "preferred replicas held back",
        "a preferred replica is behind",
    ),
];
const CLIENTS: Events = &[
    ("kills", "crash: Kill"),
    ("power cuts", "crash: PowerCut"),
    ("changes of topics", "changed topic"),
    ("transactions committed", "is_committed: Some(true)"),
    ("transactions timed out", "INFO aborting the transaction"),
];
const ALONE: Events = &[
    (
        "batches refused by the disk",
        "Some(Err(KafkaStorageError))",
    ),
    ("lost partitions refused", "refused to serve a lost"),
];
const UPGRADES: Events = &[
    ("network partitions", "links broken"),
    ("disks lost", "has lost its disk"),
    ("upgrades", "is upgraded"),
    ("downgrades", "is downgraded"),
];

const FAULTS: Hazards = Hazards {
    faults: true,
    lapse: None,
};

pub fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("WHITTLE_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("WHITTLE_SEEDS is N or FROM..TO");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}

/// Gives the seed's journal, and how it failed if it did.
fn try_seed(run: Workload, seed: u64, hazards: Hazards) -> (Vec<String>, Option<String>) {
    journal::start();
    let failure = std::panic::catch_unwind(|| run(seed, hazards)).err();
    let message = failure.map(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast::<&str>().map_or("", |m| *m).to_owned(),
    });
    (journal::take(), message)
}

fn run_seeds(run: Workload, usual: Range<u64>, hazards: Hazards, events: &[Events]) {
    let seeds = chosen_seeds().unwrap_or(usual.clone());
    let (mut counts, mut failures) = (BTreeMap::new(), Vec::new());
    for seed in seeds.clone() {
        let (lines, failure) = try_seed(run, seed, hazards);
        if seeds.end == seeds.start + 1 {
            println!("{}", lines.join("\n"));
        }
        for (event, words) in events.concat() {
            let count = lines.iter().filter(|line| line.contains(words)).count();
            *counts.entry(event).or_insert(0) += count;
        }
        if let Some(message) = failure {
            // At once, since a long run may be cut short.
            eprintln!("WHITTLE_SEEDS={seed}: {message}");
            failures.push(seed);
        }
    }
    println!("seeds {seeds:?}: {counts:#?}");
    assert!(failures.is_empty(), "these seeds failed: {failures:?}");
    if seeds == usual {
        assert!(
            !counts.values().any(|&count| count == 0),
            "something never happened"
        );
    }
}

#[test]
fn the_fold_matches_a_plain_list_through_rules_key_markers_spills_sweeps_and_restarts() {
    run_seeds(
        workload::run,
        0..100,
        Hazards::default(),
        &[UPKEEP, SCARCITY],
    );
}

#[test]
fn recovery_loses_nothing_and_revives_nothing_through_crashes_and_disk_faults() {
    run_seeds(workload::run, 0..200, FAULTS, &[UPKEEP, CRASHES, DAMAGE]);
}

#[test]
fn a_cluster_loses_nothing_and_revives_nothing_through_partitions_crashes_and_moves() {
    run_seeds(replicated::run, 0..90, FAULTS, &[UPKEEP, CRASHES, CLUSTER]);
}

#[test]
fn one_broker_keeps_its_word_on_topics_producers_offsets_and_transactions() {
    run_seeds(brokers::run_one, 0..30, FAULTS, &[CLIENTS, ALONE]);
}

#[test]
fn three_brokers_keep_their_word_through_partitions_lost_disks_and_an_upgrade() {
    run_seeds(brokers::run_three, 0..12, FAULTS, &[CLIENTS, UPGRADES]);
}

#[test]
fn a_seed_replays_exactly() {
    for run in [
        workload::run,
        replicated::run,
        brokers::run_one,
        brokers::run_three,
    ] {
        assert_eq!(try_seed(run, 1, FAULTS), try_seed(run, 1, FAULTS));
    }
}

/// Some seed that passes without the lapse must fail with it, in these words.
fn assert_caught(run: Workload, lapse: Lapse, words: &str) {
    let failure = |seed, lapse| try_seed(run, seed, Hazards { lapse, ..FAULTS }).1;
    let is_caught = |&seed: &u64| failure(seed, Some(lapse)).is_some_and(|m| m.contains(words));
    let seed = (0..1_000).find(is_caught).expect("no seed caught it");
    println!(
        "seed {seed} caught {lapse:?}: {:?}",
        failure(seed, Some(lapse))
    );
    assert_eq!(failure(seed, None), None);
}

const LOST: &str = "an acknowledged write is lost";

#[test]
fn a_write_without_its_sync_is_caught() {
    for run in [workload::run, replicated::run] {
        assert_caught(run, Lapse::Disk(Lie::WritesAreNotDurable), LOST);
    }
}

#[test]
fn a_directory_without_its_sync_is_caught() {
    assert_caught(
        workload::run,
        Lapse::Disk(Lie::DirectoriesAreNotSynced),
        LOST,
    );
}

#[test]
fn a_recovery_without_its_sync_is_caught() {
    assert_caught(workload::run, Lapse::Disk(Lie::FilesAreNotSynced), LOST);
}

#[test]
fn a_skipped_checkpoint_is_caught() {
    let lapse = Lapse::Disk(Lie::CheckpointsAreSkipped);
    assert_caught(workload::run, lapse, "it stays down");
}

#[test]
fn a_node_that_votes_with_an_empty_disk_is_caught() {
    assert_caught(replicated::run, Lapse::EmptyNodesVote, LOST);
}

#[test]
fn a_batch_that_overtakes_a_refused_one_is_caught() {
    let lapse = Lapse::ConnectionsForgetRefusals;
    assert_caught(brokers::run_one, lapse, "a delivered record is missing");
}

#[test]
fn a_reopening_that_goes_by_the_time_of_day_is_caught() {
    let lapse = Lapse::DeadlinesGoByTheTimeOfDay;
    assert_caught(workload::run, lapse, "it stays down");
}

#[test]
fn an_aborted_record_that_outlives_its_key_is_caught() {
    assert_caught(
        workload::run,
        Lapse::AbortedRecordsStay,
        "is back, in a fetch",
    );
}
