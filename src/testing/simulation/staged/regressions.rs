//! Faults that the seeded simulation once found.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::stage::{Stage, secs};
use crate::model::{Codec, FormatLevel, NodeId, Offset, Producer};
use crate::partition::FetchQuery;
use crate::record::BatchBuilder;
use crate::replication::Members;
use crate::storage::JournalConfig;
use crate::testing::simulation::World;
use crate::testing::simulation::machine::{Budgets, Machine};

#[test]
fn a_follower_acknowledges_an_entry_that_differs_from_a_cut_one_only_in_its_term() {
    let stage = Stage::with(3, &[]);
    stage.write(&["v"]);
    stage.wait(secs(1));
    // Node 1 opens a term, and the entry for that reaches nobody.
    stage.filter(|from, _, envelope| from != 1 || envelope.frames.is_empty());
    assert!(stage.elect(1));
    stage.wait(secs(1));
    assert_eq!(stage.leader(), None);
    stage.filter(|from, to, _| from != 1 && to != 1);
    stage.within(secs(5), "another leads", |stage| stage.leader().is_some());
    stage.heal();
    // Any later entry would hide the fault, and so would a handover to the preferred replica.
    stage.within(secs(2), "it is in sync", |stage| stage.in_sync(0) == 3);
}

#[test]
fn a_follower_that_has_the_last_swept_entry_learns_that_it_is_committed() {
    let mut stage = Stage::with(3, &[("max.compaction.lag.ms", "5000")]);
    // The first segment is sealed as soon as it has a record.
    stage.write(&["first"]);
    stage.wait(secs(1));
    stage.delete_all(0);
    stage.write(&["swept", "kept", "also kept"]);
    stage.reassign(&[1, 0, 2]);
    stage.settle();
    assert!(stage.elect(0));
    stage.within(secs(1), "it leads", |stage| stage.leader() == Some(0));
    stage.wait(secs(1));
    // So little ends that only the deadline brings a sweep.
    let deleted = stage.replica(0, 0).unwrap().delete_records(Some(Offset(2)));
    stage.world.block_on(deleted).unwrap();
    stage.wait(secs(1));
    // Node 2 gets the entry that opens the next term, and its leader never hears of that.
    stage.filter(|from, to, _| (from, to) != (2, 1));
    assert!(stage.elect(1));
    stage.within(secs(1), "it leads", |stage| stage.leader() == Some(1));
    assert_eq!(stage.find(1, "swept").len(), 1);
    stage.within(secs(9), "it sweeps", |stage| {
        stage.find(1, "swept").is_empty()
    });
    stage.heal();
    stage.within(secs(5), "it is in sync", |stage| stage.in_sync(0) == 3);
}

#[test]
fn a_leader_that_commits_its_own_removal_steps_down() {
    let mut stage = Stage::with(4, &[]);
    let has_it = Rc::new(Cell::new(false));
    let note = has_it.clone();
    // Only node 3 gets the entry that removes it, so nobody else can win the next election.
    stage.filter(move |from, to, envelope| {
        let mut members = envelope
            .frames
            .iter()
            .filter_map(|it| Members::decode(&it.head));
        let removes = from == 0 && members.any(|it| it.voters.len() == 3);
        note.update(|has_it| has_it || removes && to == 3);
        !removes || to == 3
    });
    stage.reassign(&[0, 1, 2]);
    stage.within(secs(2), "it has the entry", |_| has_it.get());
    stage.wait(secs(1));
    stage.cut_power(0);
    stage.within(secs(15), "a voter leads", |stage| {
        assert_ne!(stage.leader(), Some(3));
        stage.leader().is_some()
    });
    stage.write(&["v"]);
    let voters = stage.leadership(0).unwrap().members.voters;
    assert_eq!(voters, [0, 1, 2].map(NodeId));
}

#[test]
fn a_move_is_final_only_once_a_restart_cannot_bring_the_old_voters_back() {
    let mut stage = Stage::with(2, &[]);
    stage.reassign(&[0]);
    stage.within(secs(5), "the move is final", |stage| {
        let members = stage.leadership(0).map(|lead| lead.members);
        members.is_some_and(|it| it.is_final && it.voters.len() == 1)
    });
    [1, 0].into_iter().for_each(|node| stage.cut_power(node));
    stage.start(0);
    stage.within(secs(5), "it leads", |stage| stage.leader().is_some());
}

#[test]
fn a_deletion_that_fails_is_tried_again_unless_the_replica_has_moved_back() {
    for moves_back in [false, true] {
        let stage = Stage::with(3, &[]);
        stage.write(&["stored"]);
        stage.wait(secs(1));
        let (drive, key) = (&stage.nodes[2].drive, stage.placed[0].0.key);
        drive.error_rate.set(1.0);
        stage.world.block_on(stage.on(2).partitions.remove(key));
        drive.error_rate.set(0.0);
        assert_eq!(stage.find(2, "stored").len(), 1);
        if moves_back {
            stage.open(2, 0, false);
        }
        stage.wait(secs(4));
        assert_eq!(stage.find(2, "stored").len(), usize::from(moves_back));
    }
}

#[test]
fn no_fetch_names_an_aborted_transaction_whose_abort_record_has_been_purged() {
    let world = World::new(0);
    let budgets = Budgets {
        cache_bytes: 16 << 20,
        key_bytes: 1 << 20,
        min_free_bytes: 0,
        journal: JournalConfig::new(0, 16 << 20),
    };
    let mut stage = Stage::empty(0, 1);
    stage.create(&[], &[("whittle.keep", "1000")]);
    let (machine, spec) = (Machine::new(&world, budgets), stage.placed[0].0.clone());
    world.block_on(machine.open(vec![spec.clone()]));
    let partition = machine.partitions.get(spec.key).unwrap();
    let [slow, aborting] = [1, 2].map(|id| Producer { id, epoch: 0 });
    let batch = |producer: Option<Producer>, headers: &[(&[u8], Option<&[u8]>)]| {
        let mut batch = BatchBuilder::new(Codec::None);
        if let Some(producer) = producer {
            batch.producer(producer, 0);
            batch.transactional();
        }
        batch.push(machine.now_ms(), Some(b"k"), Some(b"v"), headers);
        let batch: Bytes = batch.finish().unwrap();
        machine.produce(&partition, &spec, batch)
    };
    world.block_on(async {
        for producer in [slow, aborting] {
            partition.begin_transaction(producer, 0).await.unwrap();
            batch(Some(producer), &[]).await.unwrap();
        }
        partition.end_transaction(aborting, false, 0).await.unwrap();
        let purge = (&b"whittle.purge.before"[..], Some(&b"self"[..]));
        assert_eq!(batch(None, &[purge]).await, Ok(Offset(3)));
        for _ in 0..500 {
            batch(None, &[]).await.unwrap();
        }
    });

    // All that is settled in one go, with pauses in which a consumer may fetch.
    drop(partition.end_transaction(slow, true, 0));
    let query = FetchQuery {
        offset: Offset(0),
        max_bytes: 1,
        at_least_one: true,
        max_batch_bytes: usize::MAX,
        committed_only: true,
    };
    let mut fetches_meanwhile = 0;
    world.run_until(secs(5), || {
        let marks = partition.marks();
        if marks.log_start == Offset(3)
            && marks.last_stable < marks.high_watermark
            && let Some(fetched) = partition.fetch(query).now_or_never()
        {
            assert_eq!(fetched.unwrap().aborted, []);
            fetches_meanwhile += 1;
        }
        false
    });
    assert!(fetches_meanwhile > 0);
}

#[test]
fn a_replica_that_is_moved_straight_back_gets_no_vote_for_what_it_once_had() {
    let mut stage = Stage::with(3, &[]);
    let has_two_voters = |stage: &Stage| stage.leadership(0).unwrap().members.voters.len() == 2;
    stage.reassign(&[0, 1]);
    stage.within(secs(5), "it has left", has_two_voters);
    stage.cut_power(2);
    stage.reassign(&[0, 1, 2]);
    stage.throughout(secs(3), "it stays a learner", has_two_voters);
    assert_eq!(stage.leadership(0).unwrap().members.learners, [NodeId(2)]);
}

#[test]
fn conditions_do_not_read_the_disk_for_keys_whose_whole_lists_no_longer_fit() {
    const KEYS: i64 = 500;
    const ROUNDS: i64 = 100;
    let world = World::new(0);
    let budgets = Budgets {
        cache_bytes: 16 << 20,
        key_bytes: 384 << 10,
        min_free_bytes: 0,
        journal: JournalConfig::new(0, 16 << 20),
    };
    let mut stage = Stage::empty(0, 1);
    stage.create(&[], &[]);
    let (mut machine, spec) = (Machine::new(&world, budgets), stage.placed[0].0.clone());
    machine.raise_format(FormatLevel::LATEST);
    world.block_on(machine.open(vec![spec.clone()]));
    let partition = machine.partitions.get(spec.key).unwrap();
    let write_all_after = |round: i64| {
        let mut batch = BatchBuilder::new(Codec::None);
        for key in 0..KEYS {
            let last = (round * KEYS + key).max(-1).to_string();
            let condition = (&b"whittle.expect.key.last"[..], Some(last.as_bytes()));
            let key = key.to_be_bytes();
            batch.push(machine.now_ms(), Some(&key), Some(b"v"), &[condition]);
        }
        world.block_on(machine.produce(&partition, &spec, batch.finish().unwrap()))
    };
    (-1..ROUNDS).for_each(|round| _ = write_all_after(round).unwrap());
    let has_spilled = |file: &(PathBuf, _)| file.0.extension().is_some_and(|it| it == "keys");
    assert!(machine.drive.files().iter().any(has_spilled));
    let calls = machine.drive.calls();
    assert!(calls < 4 * KEYS as u64, "{calls}");
    assert!(write_all_after(ROUNDS - 1).is_err());
}
