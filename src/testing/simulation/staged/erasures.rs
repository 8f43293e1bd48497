//! Forgetting a key, and erasing it from every replica's disk.

use super::stage::{Stage, secs};
use crate::model::LogIndex;

const KEY: &str = "someone@example.org";

/// Three records of the key, among others.
fn with_secrets() -> Stage {
    let stage = Stage::seeded(0, 3, &[]);
    for other in ["a", "b", "c"] {
        (stage.world.block_on(stage.send(0, KEY, "a secret"))).unwrap();
        stage.write(&[other]);
    }
    stage.wait(secs(1));
    assert!((0..3).all(|node| holds_secrets(&stage, node)));
    stage
}

fn holds_secrets(stage: &Stage, node: usize) -> bool {
    [KEY, "a secret"].map(|text| stage.find(node, text).len()) != [0; 2]
}

/// Gives the entry that tells the replicas to erase.
fn forget(stage: &Stage) -> LogIndex {
    let leader = stage.led(0);
    let forgotten = stage.world.block_on(leader.forget_key(KEY.into(), secs(5)));
    let forgotten = forgotten.unwrap();
    assert_eq!(forgotten.ended_records, 3);
    stage.world.block_on(leader.erase(forgotten.below)).unwrap()
}

fn has_erased(stage: &Stage, node: usize, index: LogIndex) -> bool {
    (stage.replica(node, 0)).is_ok_and(|it| it.has_erased_through(index) == Ok(true))
}

#[test]
fn a_replica_that_says_it_has_erased_holds_nothing_after_a_power_cut() {
    let mut stage = with_secrets();
    let index = forget(&stage);
    for node in [1, 2, 0] {
        stage.within(secs(30), "it erases", |it| has_erased(it, node, index));
        assert!(!holds_secrets(&stage, node), "on node {node}");
        stage.cut_power(node);
        assert_eq!(stage.find(node, KEY), [], "on node {node}");
        stage.start(node);
    }
    stage.settle();
    stage.expect_everywhere(&["a", "b", "c"]);
}

#[test]
fn an_erasure_that_a_power_cut_interrupts_is_finished() {
    for delay_ms in 0..12 {
        let mut stage = with_secrets();
        let index = forget(&stage);
        stage.wait(secs(delay_ms * delay_ms * 5) / 1000);
        (0..3).for_each(|node| stage.cut_power(node));
        (0..3).for_each(|node| stage.start(node));
        for node in 0..3 {
            stage.within(secs(30), "it erases", |it| has_erased(it, node, index));
            assert!(!holds_secrets(&stage, node), "on node {node}");
        }
    }
}

#[test]
fn a_replica_that_returns_erases_before_it_counts_as_in_sync() {
    for away in [secs(0), secs(20)] {
        let mut stage = with_secrets();
        stage.cut_power(2);
        stage.within(secs(30), "it is missed", |stage| stage.in_sync(0) == 2);
        forget(&stage);
        stage.wait(away);
        stage.start(2);
        stage.within(secs(30), "it is in sync", |stage| stage.in_sync(0) == 3);
        assert!(!holds_secrets(&stage, 2));
        stage.expect_everywhere(&["a", "b", "c"]);
    }
}
