use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::replay::{Entry, MAGIC};
use super::*;
use crate::model::LogIndex;
use crate::storage::segment::SegmentId;
use crate::storage::{Log, ReadOnly, Rewrite, Seek, blob};
use crate::testing::simulation::World;
use crate::testing::simulation::one_log::{DIR, OneLog};

const LOGS: usize = 6;

fn open_all(rig: &OneLog) -> Vec<Rc<Log>> {
    rig.store.format_level.set(FormatLevel::LATEST);
    rig.store.keep_journal(JournalConfig {
        shard: 0,
        lap_bytes: 128 << 10,
        crowd: 2,
    });
    Vec::from_iter((0..LOGS).map(|n| rig.open_in(&format!("{DIR}{n}")).unwrap()))
}

fn write_to_all(rig: &OneLog, logs: &[Rc<Log>], size_bytes: usize) {
    logs.iter().for_each(|log| rig.append(log, size_bytes));
    logs.iter().for_each(|log| rig.flush(log));
}

/// The last frame of each is only in the journal.
fn with_backlogs(world: &World) -> (OneLog, Vec<Rc<Log>>) {
    let rig = OneLog::new(world);
    let logs = open_all(&rig);
    while !logs.iter().all(|log| has_backlog(log)) {
        write_to_all(&rig, &logs, 300);
    }
    (rig, logs)
}

fn has_backlog(log: &Log) -> bool {
    (log.open_segment()).is_some_and(|it| it.backlog.size_bytes().is_some())
}

fn journal_of(rig: &OneLog) -> Option<Vec<u8>> {
    let mut files = rig.drive.files().into_iter();
    let journal = files.find(|(path, _)| path.ends_with("journals/0"))?;
    Some(journal.1)
}

fn is_blank(rig: &OneLog) -> bool {
    journal_of(rig).unwrap().iter().all(|&byte| byte == 0)
}

fn last_body_bytes(world: &World, log: &Log) -> usize {
    let frames = world.block_on(log.read(Seek::Index(log.durable().index), 0));
    frames.unwrap().next().unwrap().payload.len()
}

#[test]
fn every_durable_frame_outlasts_a_power_cut_and_one_during_the_replay() {
    let mut journaled = 0;
    for seed in 0..150 {
        let (world, mut random) = (World::new(seed), fastrand::Rng::with_seed(seed));
        let (mut rig, logs) = with_backlogs(&world);
        logs[0].set_segment_bytes(20_000);
        for _ in 0..random.usize(..300) {
            let largest = if random.u8(..20) == 0 { 70_000 } else { 3000 };
            rig.append(&logs[random.usize(..LOGS)], random.usize(..largest));
            world.run_until(Duration::from_micros(random.u64(..400)), || false);
        }
        let durable = Vec::from_iter(logs.iter().map(|log| log.durable().index));
        journaled += rig.store.stats.journaled_writes.get();
        rig.cut_power();
        let store = rig.store.clone();
        (rig.store.scheduler).spawn(Box::pin(async move { _ = replay_journals(&store).await }));
        world.run_until(Duration::from_micros(random.u64(..9000)), || false);
        rig.cut_power();
        for (log, durable) in open_all(&rig).iter().zip(durable) {
            assert!(log.durable().index >= durable, "seed {seed}");
        }
        assert_eq!(journal_of(&rig), None);
    }
    assert!(journaled > 5000, "{journaled}");
}

#[test]
fn many_logs_share_a_write_and_one_alone_does_not() {
    let world = World::new(1);
    let (rig, logs) = with_backlogs(&world);
    let calls = rig.drive.calls();
    write_to_all(&rig, &logs, 300);
    assert_eq!(rig.drive.calls() - calls, 1);
    world.run_until(Duration::from_secs(1), || false);
    assert!(is_blank(&rig) && !logs.iter().any(|log| has_backlog(log)));
    rig.write(&logs[0], 300);
    assert!(is_blank(&rig));
}

#[test]
fn a_frame_that_the_cache_has_dropped_is_read_before_its_lap_ends() {
    let world = World::new(1);
    let (rig, logs) = with_backlogs(&world);
    write_to_all(&rig, &logs, 777);
    rig.store.cache.set_limit(0);
    rig.store.trim_memory();
    assert!(
        logs[0]
            .cached(Seek::Index(logs[0].durable().index))
            .is_none()
    );
    assert_eq!(last_body_bytes(&world, &logs[0]), 777);
}

#[test]
fn a_replay_does_not_bring_back_what_was_cut_off() {
    for seed in 0..20 {
        let world = World::new(seed);
        let (mut rig, logs) = with_backlogs(&world);
        let last = logs[0].durable().index;
        world.block_on(logs[0].cut_after(last.previous())).unwrap();
        rig.write(&logs[0], 40_000);
        rig.cut_power();
        let log = &open_all(&rig)[0];
        assert_eq!(log.durable().index, last);
        assert_eq!(last_body_bytes(&world, log), 40_000);
    }
}

#[test]
fn a_swept_segment_leaves_nothing_in_the_journal() {
    let world = World::new(1);
    let (rig, logs) = with_backlogs(&world);
    let log = &logs[0];
    assert!(!is_blank(&rig));
    world.block_on(async {
        log.seal().await;
        let all = log.segments().to_vec();
        Rewrite::new(log, &all).finish().await.unwrap();
        let draft = log.draft(log.durable().index);
        log.checkpoint(draft, b"state").await.unwrap();
    });
    assert!(is_blank(&rig));
}

#[test]
fn a_failing_write_back_keeps_the_frames_until_it_works() {
    for seed in 0..20 {
        let world = World::new(seed);
        let (mut rig, logs) = with_backlogs(&world);
        let durable = logs[0].durable();
        rig.drive.error_rate.set(1.0);
        world.block_on(logs[0].close());
        world.run_until(Duration::from_secs(3), || false);
        rig.drive.heal();
        if seed % 2 == 0 {
            assert!(rig.open_in(&format!("{DIR}0")).is_err());
            world.run_until(Duration::from_secs(2), || false);
        } else {
            rig.cut_power();
        }
        assert_eq!(open_all(&rig)[0].durable(), durable);
    }
}

#[test]
fn an_inspection_sees_the_journals_frames_and_changes_nothing() {
    let world = World::new(1);
    let (mut rig, logs) = with_backlogs(&world);
    rig.cut_power();
    let files = rig.drive.files();
    let over = |disk| Store::new(rig.store.scheduler.clone(), disk, rig.store.root.clone(), 0);
    let bare = over(Rc::new(ReadOnly(rig.drive.mount())));
    let patched = over(Rc::new(world.block_on(WithJournals::of(&bare)).unwrap()));
    let last_in = |store| {
        let opened = world.block_on(Log::open(store, logs[0].dir().into()));
        opened.unwrap().0.durable().index
    };
    assert!(last_in(bare) < logs[0].durable().index);
    assert_eq!(last_in(patched), logs[0].durable().index);
    assert!(rig.drive.files() == files);
}

#[test]
fn a_damaged_write_with_later_frames_after_it_is_damage_to_its_logs() {
    let world = World::new(1);
    let (mut rig, logs) = with_backlogs(&world);
    let last_written = |rig: &OneLog| journal_of(rig).unwrap().iter().rposition(|&it| it != 0);
    write_to_all(&rig, &logs, 300);
    let position = last_written(&rig).unwrap();
    write_to_all(&rig, &logs, 300);
    rig.cut_power();
    rig.drive.flip_bit("/data/journals/0".as_ref(), position);
    world.block_on(replay_journals(&rig.store)).unwrap();
    assert!(
        rig.open_in(&format!("{DIR}0"))
            .is_err_and(|it| it.is_damage())
    );
}

#[test]
fn there_is_none_below_the_second_format_level_nor_after_a_stop() {
    let world = World::new(1);
    let (mut rig, logs) = with_backlogs(&world);
    logs.iter().for_each(|log| world.block_on(log.close()));
    world.block_on(rig.store.remove_journal()).unwrap();
    assert_eq!(journal_of(&rig), None);
    rig.cut_power();
    let reopened = open_all(&rig);
    assert_eq!(reopened[0].durable(), logs[0].durable());
    rig.store.format_level.set(FormatLevel::FIRST);
    (0..50).for_each(|_| write_to_all(&rig, &reopened, 300));
    assert_eq!(journal_of(&rig), None);
}

#[test]
fn the_layout_is_pinned() {
    let entry = Entry {
        log: "a-0".into(),
        segment: SegmentId {
            first_index: LogIndex(1),
            generation: 0,
        },
        salt: 7,
        position: 300,
        frames: Bytes::from_static(b"xy"),
    };
    let bytes = blob::encode(MAGIC, &vec![entry]);
    assert_eq!(bytes[..12], *b"whit-jnl\x01\0\0\0");
    assert_eq!(bytes[24..], *b"\x01\x03a-0\x01\0\x07\xac\x02\x02xy");
}
