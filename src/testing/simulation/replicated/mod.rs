//! One seed's run on a cluster: rounds of writes and waits, with faults in the middle of them.
//!
//! After each round the leader is held against the model. At the end every replica leads in turn,
//! so each is held against it too.

mod ailments;

use std::time::Duration;

use fastrand::Rng;

use super::World;
use super::cluster::Cluster;
use super::journal::note;
use super::script::pick;
use super::topic::{Topic, is_storage_fault};
use super::workload::{Hazards, round_of_rise};
use crate::model::{FormatLevel, NodeId};

const ROUNDS: usize = 25;
/// How often the leaders are looked at.
const GLANCE: Duration = Duration::from_millis(50);
/// With no fault left, whatever is not back after this long is taken to stay down.
const RECOVERY: Duration = Duration::from_secs(60);

struct Replicated {
    cluster: Cluster,
    topics: Vec<Topic>,
    topics_made: u64,
    rng: Rng,
    /// Dropped last.
    world: World,
}

/// Panics as soon as the cluster breaks the contract.
pub fn run(seed: u64, hazards: Hazards) {
    let world = World::new(seed);
    let mut run = Replicated {
        cluster: Cluster::start(&world, hazards),
        topics: Vec::new(),
        topics_made: 0,
        rng: world.fork_rng(),
        world,
    };
    run.cluster.has_wild_clocks = run.rng.u8(..3) == 0;
    run.cluster.replica_count = pick(&mut run.rng, [3, 3, 3, 3, 2]);
    for _ in 0..pick(&mut run.rng, [1, 1, 2]) {
        run.create_topic();
    }
    run.check_all();
    let rise = round_of_rise(&mut run.rng, ROUNDS);
    for round in 0..ROUNDS {
        if round == rise {
            run.raise_format();
        }
        run.round();
    }
    match run.rng.u8(..5) {
        0 if run.cluster.replica_count == 3 => run.sicken_leader(0),
        1 if run.cluster.replica_count == 3 => run.damage_leader(0),
        2 if run.cluster.replica_count == 3 => run.lose_second_copy(0),
        3 => run.hold_back_preferred(0),
        4 => run.black_out_after_writes(0),
        _ => {}
    }
    run.check_every_replica();
}

impl Replicated {
    fn round(&mut self) {
        let n = self.rng.usize(..self.topics.len());
        for node in &self.cluster.nodes {
            self.topics[n].start_reader(&node.machine, self.rng.fork(), true);
        }
        match self.rng.u8(..100) {
            0..65 => self.write(n),
            65..88 => {
                self.disturb(n, 2);
                let time = Duration::from_millis(pick(&mut self.rng, [600, 2_000, 7_000, 15_000]));
                self.run_until(time, |_| false);
            }
            88..98 => {
                self.topics[n].reconfigure(self.cluster.now_ms());
                self.cluster.configure(&self.topics[n].spec);
                self.disturb(n, 2);
            }
            _ => {
                let old = self.topics.remove(n).spec;
                note(format!("deleting {}", old.name));
                self.cluster.delete(old.key);
                self.create_topic();
            }
        }
        // Faults come in the middle of elections and of catching up, too.
        while self.rng.u8(..4) == 0 {
            let time = Duration::from_millis(self.rng.u64(..2_500));
            self.run_until(time, |_| false);
            self.disturb(n, 1);
        }
        self.check_all();
        self.cluster.heal(false);
        self.cluster.is_whole();
    }

    fn raise_format(&mut self) {
        self.cluster.raise_format();
        let now_ms = self.cluster.now_ms();
        (self.topics.iter_mut()).for_each(|topic| topic.raise_format(now_ms));
        self.check_all();
    }

    fn create_topic(&mut self) {
        self.topics_made += 1;
        let mut topic = Topic::new(self.topics_made, self.rng.fork(), self.cluster.now_ms());
        if self.cluster.format_level > FormatLevel::FIRST {
            topic.raise_format(self.cluster.now_ms());
        }
        self.cluster.configure(&topic.spec);
        self.topics.push(topic);
    }

    fn disturb(&mut self, n: usize, odds: u8) {
        if self.rng.u8(..odds) == 0 {
            self.cluster.disturb(self.topics[n].spec.key);
        }
    }

    /// A client's writes are in order only on one connection, to one leader.
    fn write(&mut self, n: usize) {
        let key = self.topics[n].spec.key;
        let leader = self.cluster.leader(key);
        let Some((id, partition)) = leader.and_then(|node| Some((node.id, node.serving(key)?)))
        else {
            return;
        };
        let (epoch, gap_us) = (
            partition.leader_epoch(),
            pick(&mut self.rng, [0, 500, 5_000]),
        );
        for _ in 0..self.rng.usize(1..=16) {
            self.disturb(n, 14);
            let node = &self.cluster.nodes[id.0 as usize];
            let serving = node.serving(key);
            let is_same = serving.is_some_and(|now| std::rc::Rc::ptr_eq(&now, &partition));
            if !is_same || partition.leader_epoch() != epoch {
                return;
            }
            self.topics[n].write(&node.machine, &partition, true);
            let gap = Duration::from_micros(self.rng.u64(..=gap_us));
            if !gap.is_zero() {
                self.run_until(gap, |_| false);
            }
        }
    }

    /// Lets crashes happen as they fall due, and watches for a deposed leader that still serves.
    fn run_until(&mut self, at_most: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.world.now() + at_most;
        while !is_done(self) {
            let left = end.saturating_sub(self.world.now());
            if left.is_zero() {
                return false;
            }
            (self.world).run_until(left.min(GLANCE), || self.cluster.is_crash_due());
            self.cluster.crash_if_due();
            for topic in &self.topics {
                let (key, name) = (topic.spec.key, &topic.spec.name);
                if let Some(leader) = self.cluster.leader(key).and_then(|node| node.serving(key)) {
                    assert!(
                        leader.marks().log_end.0 as usize >= topic.acknowledged_end(),
                        "{name}: an acknowledged write is lost, or a deposed leader serves"
                    );
                }
            }
        }
        true
    }

    /// Faults are left in force for as long as the partitions can be served in spite of them.
    fn check_all(&mut self) {
        for n in 0..self.topics.len() {
            if self.check(n, Duration::from_secs(6), None).is_err() {
                self.cluster.heal(true);
                self.check(n, RECOVERY, None).expect("it stays down");
            }
        }
    }

    fn check(&mut self, n: usize, patience: Duration, on: Option<NodeId>) -> Result<(), String> {
        let (key, end) = (self.topics[n].spec.key, self.world.now() + patience);
        let is_ready = |run: &Self| {
            let leader = run.cluster.leader(key);
            run.topics[n].is_answered() && leader.is_some_and(|l| on.is_none_or(|on| on == l.id))
        };
        let mut cause = "it has no leader, or a write is never answered".to_owned();
        while self.world.now() < end && self.run_until(end - self.world.now(), is_ready) {
            if let Some(node) = self.cluster.leader(key) {
                let checked = self.topics[n].check(&node.machine, || node.follow(), &mut self.rng);
                // A change of rule waits for as long as the disk has no room for its key index.
                let is_overdue = || self.world.now() > end + RECOVERY;
                match self.world.block_on_unless(checked, is_overdue) {
                    Some(Ok(())) => return Ok(()),
                    Some(Err(error)) if is_storage_fault(&error) => cause = error.to_string(),
                    Some(Err(error)) => panic!("a check got {error}"),
                    None => cause = "a call hangs".to_owned(),
                }
            }
            self.run_until(4 * GLANCE, |_| false);
        }
        Err(cause)
    }

    fn await_whole(&mut self) {
        self.cluster.heal(true);
        let is_whole = |Self {
                            cluster, topics, ..
                        }: &Self| {
            cluster.is_whole() && topics.iter().all(|it| cluster.has_applied(it.spec.key))
        };
        let is_whole = self.run_until(RECOVERY, is_whole);
        assert!(is_whole, "a replica never catches up");
        // One that has copied the log makes its key index before it sweeps.
        let is_indexed = (0..RECOVERY.as_secs()).any(|_| {
            let has_spilled = super::journal::watch("spilled keys");
            !self.run_until(Duration::from_secs(1), |_| false) && !has_spilled()
        });
        assert!(is_indexed, "a replica never ends its key index");
    }

    fn check_every_replica(&mut self) {
        self.await_whole();
        let calm_since_ms = self.cluster.now_ms() + 2_500;
        self.run_until(Duration::from_secs(16), |_| false);
        self.check_all();
        // Retention may have just ended something, and followers hear of that with a heartbeat.
        self.run_until(Duration::from_millis(500), |_| false);
        let drives = self.cluster.nodes.iter().map(|node| &node.machine.drive);
        let files: Vec<_> = drives.flat_map(|drive| drive.files()).collect();
        for topic in &self.topics {
            topic.check_deadlines(&files, calm_since_ms);
        }
        for n in 0..self.topics.len() {
            let key = self.topics[n].spec.key;
            for node in self.cluster.replicas(key) {
                self.cluster.prefer(key, node);
                let checked = self.check(n, RECOVERY, Some(node));
                checked.expect("the preferred replica never leads");
            }
        }
    }
}
