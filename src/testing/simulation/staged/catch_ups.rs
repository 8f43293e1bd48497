//! Copies that are slow, interrupted, many at once, or racing the producers and the sweep.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use super::stage::{Stage, secs};
use crate::replication::{CatchUp, Note};

const KIB: usize = 1 << 10;
const SHORT_DEADLINE: &[(&str, &str)] = &[("max.compaction.lag.ms", "200")];
const MEMORY: &str = "whittle_replication_memory_bytes";

/// Three nodes, whose partitions each hold this many records of 128 KiB.
fn filled(partitions: usize, records: usize, rate: usize, is_swept: bool) -> Stage {
    let mut stage = Stage::empty(3, rate as u64);
    (0..partitions).for_each(|_| stage.create(&[0, 1, 2], SHORT_DEADLINE));
    stage.settle();
    for number in (0..partitions).filter(|_| is_swept) {
        stage.world.block_on(stage.send(number, "k", "v")).unwrap();
        stage.delete_all(number);
    }
    stage.wait(secs(2));
    for number in (0..partitions).flat_map(|number| vec![number; records]) {
        let sent = stage.send(number, "k", vec![b'x'; 128 * KIB]);
        stage.world.block_on(sent).unwrap();
    }
    stage
}

#[test]
fn a_catch_up_goes_on_where_it_stopped_after_a_silence_and_under_another_leader() {
    let mut stage = filled(1, 24, 512 * KIB, true);
    stage.wipe(2);
    let (copied, is_cut) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
    let (count, cut) = (copied.clone(), is_cut.clone());
    stage.filter(move |from, to, envelope| {
        let arrives = !(cut.get() && (from == 2 || to == 2));
        let is_part = arrives && matches!(envelope.note, Note::CatchUp(_));
        count.update(|count| count + envelope.frames.len() * usize::from(is_part));
        arrives
    });
    stage.within(secs(20), "half is copied", |_| copied.get() >= 12);
    is_cut.set(true);
    stage.wait(secs(40));
    stage.reassign(&[1, 0, 2]);
    stage.within(secs(10), "another leads", |stage| stage.leader() == Some(1));
    is_cut.set(false);
    stage.settle();
    assert_eq!(stage.values_on(2).unwrap().len(), 24);
    assert!(copied.get() <= 24 + 4, "{} were sent", copied.get());
}

#[test]
fn many_catch_ups_at_a_low_rate_run_a_few_at_a_time_and_all_end() {
    let mut stage = filled(12, 8, 64 * KIB, true);
    stage.wipe(2);
    let (running, most) = (RefCell::new(BTreeSet::new()), Rc::new(Cell::new(0)));
    let peak = most.clone();
    stage.filter(move |_, _, envelope| {
        let mut running = running.borrow_mut();
        match &envelope.note {
            Note::CatchUp(CatchUp::Pull(_)) => running.insert(envelope.key),
            Note::CatchUp(CatchUp::Part { end: Some(_), .. }) => running.remove(&envelope.key),
            _ => false,
        };
        peak.update(|most| most.max(running.len()));
        true
    });
    // The rate lets 12 MiB through in 192 s.
    let is_whole = |stage: &Stage| (0..12).all(|number| stage.in_sync(number) == 3);
    stage.wait(secs(150));
    assert!(!is_whole(&stage), "the rate is not kept");
    stage.within(secs(70), "all are in sync", is_whole);
    assert_eq!(most.get(), 2);
    stage.wait(secs(1));
    assert_eq!([0, 2].map(|node| stage.metric(node, MEMORY)), [0, 0]);
}

#[test]
fn catch_ups_from_two_leaders_use_the_rate_of_each() {
    let mut stage = filled(8, 8, 256 * KIB, true);
    for (_, assignment) in &mut stage.placed[4..] {
        assignment.replicas.swap(0, 1);
    }
    (4..8).for_each(|number| (0..3).for_each(|node| stage.open(node, number, false)));
    stage.settle();
    stage.wipe(2);
    stage.wait(secs(4));
    // Each has 4 MiB to send, which takes 16 s.
    stage.within(secs(20), "all are in sync", Stage::is_settled);
}

#[test]
fn reads_for_lagging_followers_wait_for_memory() {
    let mut stage = filled(16, 4, 1 << 30, false);
    stage.wipe(2);
    stage.nodes[0].gates.reads.shut(true);
    let read = stage.metric(0, "whittle_disk_read_bytes_total");
    stage.wait(secs(8));
    let reserved = stage.metric(0, MEMORY);
    assert!((1 << 20..=5 << 20).contains(&reserved), "{reserved}");
    assert_eq!(stage.metric(0, "whittle_disk_read_bytes_total"), read);
    stage.nodes[0].gates.reads.shut(false);
    stage.settle();
}

#[test]
fn a_follower_takes_no_more_entries_while_those_of_all_its_logs_wait_for_the_disk() {
    let stage = filled(8, 0, 1 << 30, false);
    stage.nodes[2].gates.writes.shut(true);
    for number in 0..8 {
        assert!(stage.on(2).partitions.has_room_for_frames());
        let sent = stage.send(number, "k", vec![b'x'; 800 * KIB]);
        stage.world.block_on(sent).unwrap();
    }
    assert!(!stage.on(2).partitions.has_room_for_frames());
    stage.nodes[2].gates.writes.shut(false);
    stage.wait(secs(1));
    assert!(stage.on(2).partitions.has_room_for_frames());
}

#[test]
fn a_copy_ends_though_producers_write_faster_than_the_rate() {
    for is_swept in [true, false] {
        let mut stage = filled(1, 8, 64 * KIB, is_swept);
        stage.wipe(2);
        stage.wait(secs(3));
        stage.within(secs(40), "it is in sync", |stage| {
            drop(stage.send(0, "k", vec![b'x'; 4 * KIB]));
            stage.in_sync(0) == 3
        });
    }
}

#[test]
fn a_follower_that_is_slow_to_open_is_not_left_behind_by_one_sweep_after_another() {
    let config = [("whittle.keep", "1"), SHORT_DEADLINE[0]];
    let mut stage = Stage::with(3, &config);
    let write = |stage: &Stage| drop(stage.send(0, "k", "v"));
    stage.stop(2);
    let go_on_writing = |stage: &Stage| {
        for _ in 0..3 {
            write(stage);
            stage.wait(secs(1));
        }
    };
    go_on_writing(&stage);
    stage.start(2);
    let ends = Rc::new(Cell::new(0));
    let count = ends.clone();
    stage.filter(move |_, _, envelope| {
        let is_last = matches!(
            envelope.note,
            Note::CatchUp(CatchUp::Part { end: Some(_), .. })
        );
        count.update(|count| count + usize::from(is_last));
        true
    });
    assert!(stage.world.run_until(secs(5), || ends.get() == 1));
    stage.nodes[2].gates.writes.shut(true);
    go_on_writing(&stage);
    stage.nodes[2].gates.writes.shut(false);
    stage.within(secs(5), "it is in sync", |stage| {
        write(stage);
        stage.in_sync(0) == 3
    });
    assert_eq!(ends.get(), 1);

    stage.world.block_on(stage.send(0, "k", "erased")).unwrap();
    write(&stage);
    stage.within(secs(2), "sweeps go on", |stage| {
        stage.find(0, "erased").is_empty()
    });
}
