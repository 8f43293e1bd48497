//! Times to live and windows, through changes of leader and of the clock.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::stage::{Stage, secs};
use crate::model::Codec;
use crate::testing::simulation::model::Sent;
use crate::testing::simulation::seeds::chosen_seeds;
use crate::testing::simulation::wire;

/// Gives the record's offset.
fn send(stage: &Stage, kind: usize, ttl_ms: Option<i64>) -> usize {
    let sent = Sent {
        key: Some(0),
        padding: Some(0),
        kind: Some(kind),
        ttl_ms,
        ..Sent::default()
    };
    let batch = wire::encode(&[Rc::new(sent)], 0, Codec::None, None);
    let produced = stage.led(0).produce(stage.prepare(batch).unwrap(), None);
    stage.world.block_on(produced).unwrap().base_offset.0 as usize
}

fn fail_over(stage: &mut Stage) {
    let leader = stage.leader().unwrap();
    stage.cut_power(leader);
    stage.within(secs(10), "one leads", |stage| stage.leader().is_some());
    stage.start(leader);
}

#[test]
fn a_record_is_served_until_its_time_and_not_a_second_longer() {
    const BY_TYPE_MS: [Option<i64>; 3] = [Some(3000), None, Some(9000)];
    let config = [
        ("whittle.ttl", "n0:3s,n1:never,*:9s"),
        ("whittle.keep.by", "header:type"),
        ("max.compaction.lag.ms", "2000"),
    ];
    for seed in chosen_seeds().unwrap_or(0..6) {
        println!("seed {seed}");
        let (mut stage, mut rng) = (Stage::seeded(seed, 3, &config), Rng::with_seed(seed));
        let now_ms = |stage: &Stage| stage.world.now().as_millis() as i64;
        // A record's time comes within this stretch. It is taken out once it has been missed.
        let (mut due_ms, mut expired) = (BTreeMap::<usize, RangeInclusive<i64>>::new(), 0);
        for _ in 0..120 {
            stage.within(secs(30), "one leads", |stage| stage.leader().is_some());
            match rng.u8(..20) {
                0 if stage.in_sync(0) == 3 => fail_over(&mut stage),
                1 if stage.is_settled() => {
                    stage.wipe(rng.usize(1..3));
                    stage.settle();
                }
                2..=11 => {
                    let (kind, own_ms) = (rng.usize(..3), rng.bool().then(|| rng.i64(1..6000)));
                    let ttl_ms = own_ms.into_iter().chain(BY_TYPE_MS[kind]).min();
                    let (ttl_ms, before_ms) = (ttl_ms.unwrap_or(1 << 40), now_ms(&stage));
                    let offset = send(&stage, kind, own_ms);
                    due_ms.insert(offset, before_ms + ttl_ms..=now_ms(&stage) + 1 + ttl_ms);
                }
                _ => stage.wait(Duration::from_millis(rng.u64(..900))),
            }
            let asked_ms = now_ms(&stage);
            let Some(served) = stage.fetch_offsets() else {
                continue;
            };
            for offset in &served {
                let due_ms = due_ms.get(offset).expect("what has ended stays so");
                assert!(asked_ms <= due_ms.end() + 1000, "{offset} is served late");
            }
            for (offset, due_ms) in due_ms.extract_if(.., |offset, _| !served.contains(offset)) {
                let early_ms = due_ms.start() - now_ms(&stage);
                assert!(early_ms <= 0, "{offset} ends {early_ms} ms early");
                expired += 1;
            }
        }
        assert!(expired > 10 && !due_ms.is_empty());
    }
}

#[test]
fn a_leader_with_a_slower_clock_revives_nothing() {
    let mut stage = Stage::seeded(0, 3, &[]);
    let offsets = [Some(1000), None].map(|ttl_ms| send(&stage, 0, ttl_ms));
    (1..3).for_each(|node| stage.on(node).process.skew_ms.set(-3_600_000));
    stage.wait(secs(2));
    assert_eq!(stage.fetch_offsets().unwrap(), offsets[1..]);
    fail_over(&mut stage);
    assert_eq!(stage.fetch_offsets().unwrap(), offsets[1..]);
}

#[test]
fn one_record_gets_through_in_each_window_whoever_leads() {
    let mut stage = Stage::seeded(0, 3, &[("whittle.keep", "first/30s")]);
    let mut kept = Vec::new();
    for _ in 0..3 {
        let opened = stage.world.now();
        kept.push(send(&stage, 0, None));
        fail_over(&mut stage);
        send(&stage, 0, None);
        stage.settle();
        stage.wait(opened + secs(29) - stage.world.now());
        send(&stage, 0, None);
        stage.wait(secs(2));
    }
    assert_eq!(stage.fetch_offsets(), Some(kept));
}
