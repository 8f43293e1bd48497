//! Replicas that are damaged or lost, up to a majority of them.

use super::stage::{Stage, secs};

const VALUES: &[&str] = &["first-value", "second-value", "third-value"];
const DAMAGED: &str = "whittle_partitions_damaged";
const OFFLINE: &str = "whittle_partitions_offline";

fn filled(nodes: usize) -> Stage {
    let stage = Stage::with(nodes, &[]);
    // One by one, since the cache keeps the last write.
    for value in VALUES {
        stage.write(&[value]);
        stage.wait(secs(1));
    }
    stage
}

fn damage(stage: &Stage, node: usize, text: &str) {
    let (path, at) = &stage.find(node, text)[0];
    stage.nodes[node].drive.flip_bit(path, *at);
}

/// Has the node lead alone, as an operator's unclean election would.
fn seize(stage: &Stage, node: usize) {
    assert!(stage.replica(node, 0).unwrap().seize_lead(0));
    stage.within(secs(1), "it leads", |stage| stage.leader() == Some(node));
}

#[track_caller]
fn expect_mended(stage: &Stage, node: usize) {
    let is_sound = |stage: &Stage| stage.metric(node, DAMAGED) == 0;
    stage.within(secs(40), "it is copied again", is_sound);
    stage.settle();
    stage.expect_everywhere(VALUES);
    assert_eq!(stage.find(node, VALUES[0]).len(), 1, "old files linger");
}

#[test]
fn a_leader_that_reads_damage_hands_over_and_copies_the_log_again() {
    for nodes in [2, 3] {
        let stage = filled(nodes);
        damage(&stage, 0, VALUES[1]);
        assert!(stage.values_on(0).is_err());
        stage.within(secs(3), "another leads", |stage| stage.leader() > Some(0));
        expect_mended(&stage, 0);
    }
}

#[test]
fn a_replica_that_cannot_be_opened_is_offline_until_it_has_a_leader_to_copy_from() {
    for nodes in [2, 3] {
        let mut stage = filled(nodes);
        (0..nodes).for_each(|node| stage.cut_power(node));
        damage(&stage, 0, VALUES[1]);
        stage.start(0);
        stage.wait(secs(10));
        assert_eq!([DAMAGED, OFFLINE].map(|it| stage.metric(0, it)), [1, 1]);
        (1..nodes).for_each(|node| stage.start(node));
        expect_mended(&stage, 0);
    }
}

#[test]
fn a_replica_whose_directory_is_gone_is_copied_again() {
    let mut stage = filled(3);
    stage.stop(2);
    let (segment, _) = &stage.find(2, VALUES[0])[0];
    let disk = stage.nodes[2].drive.mount();
    let removed = disk.remove(segment.parent().unwrap());
    stage.world.block_on(removed).unwrap();
    stage.start(2);
    stage.wait(secs(1));
    expect_mended(&stage, 2);
}

#[test]
fn a_power_cut_while_files_are_set_aside_only_delays_the_copy() {
    for calls in 1..20 {
        let mut stage = filled(3);
        stage.cut_power(2);
        damage(&stage, 2, VALUES[1]);
        stage.filter(|_, to, _| to != 2);
        stage.start(2);
        stage.wait(secs(1));
        stage.heal();
        let drive = stage.nodes[2].drive.clone();
        let doom = drive.calls() + calls;
        stage.world.run_until(secs(10), || drive.calls() >= doom);
        stage.cut_power(2);
        stage.start(2);
        stage.wait(secs(1));
        expect_mended(&stage, 2);
    }
}

#[test]
fn two_damaged_followers_start_again_one_after_the_other() {
    let stage = filled(3);
    for node in [1, 2] {
        damage(&stage, node, VALUES[1]);
        assert!(stage.values_on(node).is_err());
    }
    stage.throughout(secs(40), "it leads", |stage| stage.leader() == Some(0));
    [1, 2]
        .into_iter()
        .for_each(|node| expect_mended(&stage, node));
}

#[test]
fn no_record_is_destroyed_that_the_others_turn_out_to_lack() {
    let mut stage = filled(3);
    // The next write would repeat the last block from memory, and so undo the damage.
    for node in [1, 2] {
        stage.stop(node);
        stage.start(node);
        stage.settle();
    }
    damage(&stage, 0, VALUES[0]);
    [1, 2]
        .into_iter()
        .for_each(|node| damage(&stage, node, VALUES[1]));
    assert!(stage.values_on(0).is_err());
    stage.wait(secs(120));
    assert_eq!(stage.find(0, VALUES[1]).len(), 1);
    assert_eq!([0, 1, 2].map(|node| stage.metric(node, DAMAGED)), [1; 3]);
    assert!(stage.leader().is_some());

    let key = stage.placed[0].0.key;
    stage.world.block_on(stage.on(0).partitions.remove(key));
    assert_eq!(stage.find(0, VALUES[1]), []);
}

#[test]
fn a_replica_counts_as_offline_while_it_is_closed_for_its_catch_up() {
    let mut stage = Stage::with(3, &[("max.compaction.lag.ms", "500")]);
    stage.cut_power(2);
    stage.write(VALUES);
    stage.delete_all(0);
    stage.wait(secs(3));
    stage.start(2);
    let mut was_open = false;
    let was_replaced = stage.world.run_until(secs(10), || {
        let is_open = stage.replica(2, 0).is_ok_and(|it| it.check_alive().is_ok());
        std::mem::replace(&mut was_open, is_open) && !is_open
    });
    assert!(was_replaced);
    assert_eq!(stage.metric(2, OFFLINE), 1);
    stage.settle();
    stage.world.block_on(stage.on(2).partitions.close());
    assert_eq!(stage.metric(2, OFFLINE), 0, "a shutdown is no fault");
}

#[test]
fn half_of_an_even_number_of_replicas_may_lose_their_disks() {
    for (nodes, lost) in [(2, &[1][..]), (2, &[0]), (4, &[0, 1]), (4, &[2, 3])] {
        let mut stage = filled(nodes);
        lost.iter().for_each(|&node| stage.wipe(node));
        stage.settle();
        stage.write(&["later"]);
        stage.expect_everywhere(&[VALUES, &["later"]].concat());
    }
}

#[test]
fn blank_replicas_elect_none_that_may_lack_a_record() {
    for (nodes, blank, down) in [(3, &[0][..], 1), (4, &[0, 1], 2)] {
        let mut stage = Stage::with(nodes, &[]);
        stage.filter(move |_, to, _| to != nodes - 1);
        stage.write(VALUES);
        stage.cut_power(down);
        blank.iter().for_each(|&node| stage.wipe(node));
        stage.heal();
        stage.throughout(secs(30), "none leads", |stage| stage.leader().is_none());
        stage.start(down);
        stage.settle();
        stage.expect_everywhere(VALUES);
    }
}

#[test]
fn after_an_unclean_election_blank_replicas_copy_the_survivor() {
    let mut stage = filled(3);
    [0, 1].into_iter().for_each(|node| stage.wipe(node));
    stage.wait(secs(10));
    assert_eq!(stage.leader(), None);
    seize(&stage, 2);
    stage.write(&["later"]);
    stage.wait(secs(1));
    stage.cut_power(2);
    stage.start(2);
    stage.settle();
    stage.expect_everywhere(&[VALUES, &["later"]].concat());
}

#[test]
fn an_old_majority_that_returns_gives_up_what_the_survivor_lacks() {
    // With more or fewer entries than the survivor, and with its sweep ahead of them or not.
    for (lost, sweeps) in [(1, false), (30, false), (1, true), (30, true)] {
        let mut stage = Stage::with(3, &[("max.compaction.lag.ms", "500")]);
        stage.write(&["shared"]);
        stage.wait(secs(1));
        stage.filter(|from, to, _| (from == 2) == (to == 2));
        stage.write(&vec!["given-up"; lost]);
        stage.wait(secs(3));
        [0, 1].into_iter().for_each(|node| stage.stop(node));
        seize(&stage, 2);
        if sweeps {
            stage.delete_all(0);
        }
        stage.write(&["new"; 3]);
        [0, 1].into_iter().for_each(|node| stage.start(node));
        stage.wait(secs(10));
        assert!(stage.leader() < Some(2), "they lead beside it");

        stage.heal();
        stage.settle();
        stage.expect_everywhere(&["shared", "new", "new", "new"][usize::from(sweeps)..]);
        assert_eq!([0, 1].map(|node| stage.find(node, "given-up")), [[], []]);
    }
}

#[test]
fn replicas_that_have_heard_of_an_unclean_election_elect_nobody_under_the_old_voters() {
    let mut stage = filled(3);
    [0, 1].into_iter().for_each(|node| stage.stop(node));
    stage.wait(secs(3));
    seize(&stage, 2);
    stage.write(&["new"]);
    stage.filter(|_, _, envelope| envelope.frames.is_empty());
    [0, 1].into_iter().for_each(|node| stage.start(node));
    stage.wait(secs(1));
    stage.cut_power(2);
    stage.heal();
    stage.throughout(secs(20), "none leads", |stage| stage.leader().is_none());
    stage.start(2);
    stage.settle();
    stage.expect_everywhere(&[VALUES, &["new"]].concat());
}

#[test]
fn min_insync_replicas_holds_after_an_unclean_election() {
    let mut stage = Stage::with(3, &[("min.insync.replicas", "2")]);
    [0, 1].into_iter().for_each(|node| stage.cut_power(node));
    stage.wait(secs(3));
    seize(&stage, 2);
    let refusal = stage.world.block_on(stage.send(0, "k", "v")).unwrap_err();
    assert_eq!(refusal.code, crate::model::ErrorCode::NotEnoughReplicas);
    stage.wipe(0);
    stage.within(secs(20), "two are in sync", |stage| stage.in_sync(0) == 2);
    stage.write(&["v"]);
}
