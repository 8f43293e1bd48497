//! Who leads when a replica cannot serve yet, or its disk hangs, fills or fails.

use super::stage::{RESERVE_BYTES, Stage, secs};
use crate::model::{ErrorCode, Producer};

fn leave_free(stage: &Stage, node: usize, bytes: u64) {
    let drive = &stage.nodes[node].drive;
    drive.capacity_bytes.set(drive.used_bytes() + bytes);
}

#[track_caller]
fn expect_handover_until_well(stage: &Stage, cure: impl FnOnce()) {
    let is_led_elsewhere = |stage: &Stage| stage.leader().is_some_and(|node| node != 0);
    stage.within(secs(10), "another leads", is_led_elsewhere);
    stage.write(&["meanwhile"]);
    assert!(!stage.elect(0));
    stage.throughout(secs(40), "the lead stays away", is_led_elsewhere);
    cure();
    stage.settle();
    assert_eq!(stage.values_on(0).unwrap().last().unwrap(), "meanwhile");
}

#[test]
fn a_leader_whose_write_hangs_hands_over_and_tells_the_writer_to_try_elsewhere() {
    let stage = Stage::with(3, &[]);
    stage.nodes[0].gates.writes.shut(true);
    let (started, stuck) = (stage.world.now(), stage.send(0, "k", "stuck"));
    let refusal = stage.world.block_on(stuck).unwrap_err();
    assert_eq!(refusal.code, ErrorCode::NotLeaderOrFollower);
    assert!(stage.world.now() < started + secs(8));
    expect_handover_until_well(&stage, || stage.nodes[0].gates.writes.shut(false));
}

#[test]
fn an_idle_leader_whose_disk_hangs_hands_over() {
    let stage = Stage::with(3, &[]);
    stage.nodes[0].gates.writes.shut(true);
    expect_handover_until_well(&stage, || stage.nodes[0].gates.writes.shut(false));
}

#[test]
fn a_leader_whose_disk_hangs_goes_on_serving_reads_while_nobody_could_follow_it() {
    let mut stage = Stage::with(3, &[]);
    stage.cut_power(2);
    stage.nodes[0].gates.writes.shut(true);
    stage.throughout(secs(30), "it leads", |stage| stage.leader() == Some(0));
}

#[test]
fn a_leader_without_room_for_a_batch_above_its_reserve_hands_over() {
    let stage = Stage::with(3, &[]);
    leave_free(&stage, 0, RESERVE_BYTES + (200 << 10));
    expect_handover_until_well(&stage, || leave_free(&stage, 0, 1 << 30));
}

#[test]
fn an_idle_leader_whose_disk_fails_hands_over() {
    let stage = Stage::with(3, &[]);
    stage.nodes[0].drive.error_rate.set(1.0);
    expect_handover_until_well(&stage, || stage.nodes[0].drive.error_rate.set(0.0));
}

#[test]
fn a_full_replica_leaves_an_election_to_one_that_is_well() {
    let mut stage = Stage::with(3, &[]);
    for _ in 0..5 {
        leave_free(&stage, 1, RESERVE_BYTES);
        stage.wait(secs(1));
        stage.cut_power(0);
        stage.within(secs(5), "one leads", |stage| stage.leader().is_some());
        assert_eq!(stage.leader(), Some(2));
        stage.start(0);
        stage.settle();
    }
}

#[test]
fn when_every_disk_is_full_one_replica_leads_for_good_and_takes_deletions() {
    let mut stage = Stage::with(3, &[]);
    stage.write(&["old"]);
    (0..3).for_each(|node| leave_free(&stage, node, RESERVE_BYTES));
    stage.wait(secs(3));
    stage.cut_power(stage.leader().unwrap());
    stage.within(secs(10), "one leads", |stage| stage.leader().is_some());
    let epoch = |stage: &Stage| stage.leadership(0).map(|lead| lead.epoch);
    stage.wait(secs(1));
    let first = epoch(&stage).unwrap();
    stage.throughout(secs(60), "it leads", |stage| epoch(stage) == Some(first));
    stage.delete_all(0);
    assert_eq!(stage.values_on(stage.leader().unwrap()), Ok(Vec::new()));
}

#[test]
fn a_replica_is_not_given_the_lead_while_it_makes_its_key_index() {
    let config = [("whittle.keep", "first"), ("max.compaction.lag.ms", "500")];
    let mut stage = Stage::with(3, &config);
    stage.write(&["a", "a", "b"]);
    stage.wait(secs(3));
    stage.cut_power(0);
    stage.within(secs(5), "one leads", |stage| stage.leader().is_some());
    stage.write(&["b"]);
    stage.wait(secs(3));
    stage.wipe(0);
    stage.nodes[0].gates.reads.shut(true);
    stage.within(secs(20), "it is in sync", |stage| stage.in_sync(0) == 3);

    let leader = stage.leader();
    stage.throughout(secs(30), "the lead stays", |stage| {
        stage.leader() == leader && !stage.elect(0)
    });
    stage.world.block_on(stage.on(leader.unwrap()).host.leave());
    stage.within(secs(1), "the third leads", |stage| {
        stage.leader() == leader.map(|node| 3 - node)
    });
    stage.nodes[0].gates.reads.shut(false);
    stage.settle();
    stage.write(&["a", "c"]);
    stage.expect_everywhere(&["a", "b", "c"]);
}

#[test]
fn a_replica_is_not_given_the_lead_before_it_has_applied_its_log() {
    let mut stage = Stage::with(3, &[]);
    stage.create(&[0, 1, 2], &[]);
    stage.settle();
    stage.nodes[1].gates.reads.shut(true);
    stage.write(&["unread"]);
    // This takes its place in the cache, before the follower hears that it is committed.
    stage.world.block_on(stage.send(1, "k", "v")).unwrap();
    stage.wait(secs(2));
    assert_eq!(stage.in_sync(0), 3);
    assert!(!stage.elect(1));
    stage.nodes[1].gates.reads.shut(false);
    stage.within(secs(2), "it is given the lead", |stage| stage.elect(1));
}

#[test]
fn a_new_leader_waits_for_the_batch_that_the_old_one_refused() {
    let stage = Stage::with(3, &[("retention.ms", "-1")]);
    assert!(stage.elect(1));
    stage.within(secs(2), "it leads", |stage| stage.leader() == Some(1));
    let producer = |id| Producer { id, epoch: 0 };
    let refusal = stage.produce(producer(7), 1).unwrap_err();
    assert_eq!(refusal.code, ErrorCode::NotLeaderOrFollower);
    stage.produce(producer(7), 0).unwrap();
    stage.produce(producer(7), 1).unwrap();
    assert_eq!(stage.values_on(1).unwrap(), ["0", "1"]);

    // Later, an unknown producer is one that has expired.
    stage.wait(secs(20));
    stage.produce(producer(8), 40).unwrap();
}

#[test]
fn a_leader_whose_disk_hangs_hands_over_though_the_others_are_behind_with_applying() {
    let mut stage = Stage::with(3, &[]);
    stage.create(&[0, 1, 2], &[]);
    stage.settle();
    let shut_reads = |is_shut| (1..3).for_each(|node| stage.nodes[node].gates.reads.shut(is_shut));
    shut_reads(true);
    stage.write(&["unread"]);
    stage.world.block_on(stage.send(1, "k", "v")).unwrap();
    stage.wait(secs(2));
    assert!(!stage.elect(1) && !stage.elect(2));
    stage.nodes[0].gates.writes.shut(true);
    stage.within(secs(10), "it lets go", |stage| stage.leader() != Some(0));
    shut_reads(false);
    stage.within(secs(2), "another leads", |stage| stage.leader().is_some());
    stage.write(&["meanwhile"]);
}
