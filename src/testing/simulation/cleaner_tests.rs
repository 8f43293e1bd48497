//! Deadlines of the cleaner, in cases that a seed comes upon too seldom.

use std::rc::Rc;
use std::time::Duration;

use super::World;
use super::machine::{Budgets, Machine, spec};
use super::model::Sent;
use super::wire;
use crate::model::{Codec, LogConfig, Producer};

/// How many of a key's two records are live after 30 s, in which the log gains only commands.
fn live_after_commands(config: LogConfig) -> u64 {
    let world = World::new(1);
    let machine = Machine::new(&world, Budgets::random(&mut world.fork_rng()));
    let spec = spec(1, config);
    world.block_on(machine.open(vec![spec.clone()]));
    let partition = machine.partitions.get(spec.key).unwrap();
    let record = Rc::new(Sent {
        // It counts as the time of its arrival.
        timestamp: machine.now_ms() + 3_000_000,
        key: Some(0),
        padding: Some(0),
        ..Sent::default()
    });
    let batch = wire::encode(&[record.clone(), record], 0, Codec::None, None);
    (world.block_on(machine.produce(&partition, &spec, batch))).unwrap();
    for id in 0..30 {
        let begun = partition.begin_transaction(Producer { id, epoch: 0 }, 0);
        world.block_on(begun).unwrap();
        world.run_for(Duration::from_secs(1));
    }
    partition.status().live_records
}

#[test]
fn commands_in_a_segment_do_not_put_off_its_retention() {
    let config = LogConfig {
        retention_ms: Some(10_000),
        ..LogConfig::default()
    };
    assert_eq!(live_after_commands(config), 0);
}

#[test]
fn commands_in_a_segment_do_not_put_off_its_compaction() {
    let config = LogConfig {
        delete: false,
        compact: true,
        min_compaction_lag_ms: 20_000,
        max_compaction_lag_ms: 20_000,
        ..LogConfig::default()
    };
    assert_eq!(live_after_commands(config), 1);
}
