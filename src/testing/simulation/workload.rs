//! One seed's run: rounds of writes, waits and changes, each with its faults, and then a check.

use std::time::Duration;

use fastrand::Rng;

use super::journal::note;
use super::machine::{Budgets, Crash, Machine};
use super::script::pick;
use super::topic::{Topic, is_storage_fault};
use super::{Lie, Stall, World};
use crate::model::{ApiError, ErrorCode, FormatLevel};

const ROUNDS: usize = 30;

#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    /// Crashes, failing and hanging calls, a full disk, flipped bits and wrong clocks.
    pub faults: bool,
    pub lapse: Option<Lapse>,
}

/// A step that is left out on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lapse {
    Disk(Lie),
    /// A node that has lost its disk takes part as if it were new.
    EmptyNodesVote,
    /// The uptime jumps with the clock.
    DeadlinesGoByTheTimeOfDay,
    /// Each batch comes as if on a connection of its own.
    ConnectionsForgetRefusals,
    /// The partitions are not told that the format level has risen.
    AbortedRecordsStay,
}

impl Hazards {
    /// Gives a machine the lapse, if that is one of its own.
    pub fn afflict(self, machine: &Machine) {
        match self.lapse {
            Some(Lapse::Disk(lie)) => machine.drive.lie.set(Some(lie)),
            Some(Lapse::DeadlinesGoByTheTimeOfDay) => machine.process.has_skewed_uptime.set(true),
            _ => {}
        }
    }
}

pub struct Workload {
    machine: Machine,
    topics: Vec<Topic>,
    topics_made: u64,
    rng: Rng,
    hazards: Hazards,
    has_wild_clocks: bool,
    is_format_raised: bool,
    /// The call of the disk at which this round's crash comes.
    crash_at: Option<u64>,
    /// When the last fault or restart was over.
    calm_since_ms: i64,
    /// Dropped last.
    world: World,
}

/// Panics as soon as the engine breaks the contract.
pub fn run(seed: u64, hazards: Hazards) {
    let world = World::new(seed);
    let mut rng = world.fork_rng();
    let machine = Machine::new(&world, Budgets::random(&mut rng));
    let latency = Duration::from_micros(pick(&mut rng, [200, 1_000, 4_000]));
    machine.drive.latency.set(latency);
    hazards.afflict(&machine);
    let mut workload = Workload {
        machine,
        topics: Vec::new(),
        topics_made: 0,
        is_format_raised: false,
        has_wild_clocks: hazards.faults && rng.u8(..3) == 0,
        rng,
        hazards,
        crash_at: None,
        calm_since_ms: 0,
        world,
    };
    for _ in 0..pick(&mut workload.rng, [1, 1, 2, 3]) {
        let topic = workload.new_topic();
        workload.topics.push(topic);
    }
    workload.open();
    let rise = round_of_rise(&mut workload.rng, ROUNDS);
    for round in 0..ROUNDS {
        if round == rise {
            workload.raise_format();
        }
        workload.round();
    }
    if hazards.faults {
        workload.damage();
    }
    workload.close();
}

/// Before which round the format level rises: in half of the seeds the first, and in a few none.
pub fn round_of_rise(rng: &mut Rng, rounds: usize) -> usize {
    let later = rng.usize(..rounds * 5 / 4);
    pick(rng, [0, later])
}

impl Workload {
    fn raise_format(&mut self) {
        self.is_format_raised = true;
        if self.hazards.lapse != Some(Lapse::AbortedRecordsStay) {
            self.machine.raise_format(FormatLevel::LATEST);
        }
        let now_ms = self.machine.now_ms();
        (self.topics.iter_mut()).for_each(|topic| topic.raise_format(now_ms));
        self.check();
    }

    fn round(&mut self) {
        let roll = self.rng.u8(..100);
        let is_hindered = self.hazards.faults && self.arrange_faults();
        // With room for a few keys, each pass covers a few records and reads the whole log.
        let is_starved = super::journal::watch("is_partial=true");
        for topic in &self.topics {
            topic.start_reader(&self.machine, self.rng.fork(), self.hazards.faults);
        }
        match roll {
            0..58 => self.write(),
            58..84 => self.wait(),
            84..93 => self.reconfigure(),
            93..95 => self.recreate_topic(),
            _ => self.restart(),
        }
        while self.crash_at.is_some() {
            self.crash();
        }
        self.machine.drive.heal();
        self.check();
        if is_hindered || is_starved() {
            // The cleaner takes this long to try again.
            self.calm_since_ms = self.machine.now_ms() + 2_500;
        }
        if (58..84).contains(&roll) {
            self.check_deadlines();
        }
    }

    /// Says whether there are any.
    fn arrange_faults(&mut self) -> bool {
        let drive = self.machine.drive.clone();
        let roll = self.rng.u8(..20);
        match roll {
            0..3 => drive.error_rate.set(pick(&mut self.rng, [0.02, 0.1, 0.5])),
            3 => (drive.capacity_bytes).set(drive.used_bytes() + self.rng.u64(..256 << 10)),
            4 => _ = self.flip_bit(&["idx", "keys"]),
            5 => drive.stall(
                Stall::random(&mut self.rng),
                Duration::from_millis(self.rng.u64(..6_000)),
            ),
            // That is no hindrance: every deadline holds in true time.
            6..10 if self.has_wild_clocks => self.machine.process.jump_clock(&mut self.rng),
            _ => {}
        }
        self.aim_crash(2);
        note(format!("faults {roll}, a crash at {:?}", self.crash_at));
        roll < 6 || self.crash_at.is_some()
    }

    fn aim_crash(&mut self, odds: u8) {
        let reach = pick(&mut self.rng, [4, 15, 60]);
        let call = self.machine.drive.calls() + self.rng.u64(1..=reach);
        self.crash_at = (self.rng.u8(..odds) == 0).then_some(call);
    }

    fn has_crashed(&self) -> bool {
        self.crash_at
            .is_some_and(|at| self.machine.drive.calls() >= at)
    }

    fn run_for(&self, time: Duration) {
        self.world.run_until(time, || self.has_crashed());
    }

    fn finish(&self, work: impl Future) {
        self.world.block_on_unless(work, || self.has_crashed());
    }

    /// Recovery may be cut short in turn.
    fn crash(&mut self) {
        let patience = Duration::from_millis(pick(&mut self.rng, [0, 700, 7_000]));
        self.run_for(patience);
        let crash = pick(
            &mut self.rng,
            [Crash::Kill, Crash::PowerCut, Crash::PowerCut],
        );
        note(format!("{} crash: {crash:?}", self.machine.now_ms()));
        self.machine.crash(crash);
        self.aim_crash(3);
        self.open();
    }

    fn open(&self) {
        let specs = self.topics.iter().map(|topic| topic.spec.clone());
        self.finish(self.machine.open(specs.collect()));
    }

    fn write(&mut self) {
        // A client's writes are in order only on one connection, which ends when a partition fails.
        let open = |topic: &Topic| self.machine.partitions.get(topic.spec.key).ok();
        let partitions: Vec<_> = self.topics.iter().map(open).collect();
        let gap_us = self.machine.drive.latency.get().as_micros() as u64;
        let gap_us = gap_us * pick(&mut self.rng, [0, 1, 4]);
        for _ in 0..self.rng.usize(1..=12) {
            let n = self.rng.usize(..self.topics.len());
            if let Some(partition) = partitions[n].as_ref().filter(|_| !self.has_crashed()) {
                self.topics[n].write(&self.machine, partition, self.hazards.faults);
            }
            let gap = Duration::from_micros(self.rng.u64(..=gap_us));
            if !gap.is_zero() {
                self.run_for(gap);
            }
        }
        let is_over = || self.has_crashed() || self.topics.iter().all(Topic::is_answered);
        let ended = self.world.run_until(Duration::from_secs(60), is_over);
        assert!(ended, "a write is never answered");
    }

    /// It ends just as the cleaner starts on something, as often as not.
    fn wait(&mut self) {
        let ms = pick(&mut self.rng, [600, 2_000, 7_000, 20_000]);
        note(format!("{} waiting {ms} ms", self.machine.now_ms()));
        self.run_for(Duration::from_millis(ms));
        if self.rng.bool() {
            let calls = self.machine.drive.calls();
            let is_busy = || self.has_crashed() || self.machine.drive.calls() > calls;
            self.world.run_until(Duration::from_secs(6), is_busy);
        }
    }

    fn reconfigure(&mut self) {
        let n = self.rng.usize(..self.topics.len());
        self.topics[n].reconfigure(self.machine.now_ms());
        self.finish(self.machine.partitions.open(self.topics[n].spec.clone()));
    }

    fn new_topic(&mut self) -> Topic {
        self.topics_made += 1;
        let mut topic = Topic::new(self.topics_made, self.rng.fork(), self.machine.now_ms());
        if self.is_format_raised {
            topic.raise_format(self.machine.now_ms());
        }
        topic
    }

    fn recreate_topic(&mut self) {
        let (n, new) = (self.rng.usize(..self.topics.len()), self.new_topic());
        let old = std::mem::replace(&mut self.topics[n], new).spec;
        note(format!("deleting {}", old.name));
        self.finish(self.machine.partitions.remove(old.key));
        self.finish(self.machine.partitions.open(self.topics[n].spec.clone()));
        if self.crash_at.is_none() && self.machine.drive.error_rate.get() == 0.0 {
            let (files, id) = (self.machine.drive.files(), old.key.topic.to_string());
            let mut left = files.iter().map(|(path, _)| path.to_string_lossy());
            assert_eq!(
                left.find(|path| path.contains(&id)),
                None,
                "a deleted topic's file"
            );
        }
    }

    fn restart(&mut self) {
        note(format!("{} restarting", self.machine.now_ms()));
        self.finish(self.machine.partitions.close());
        if self.crash_at.is_none() {
            self.machine.crash(Crash::Kill);
            self.open();
            self.calm_since_ms = self.calm_since_ms.max(self.machine.now_ms());
        }
    }

    /// A partition that has failed must come back by itself.
    fn check(&mut self) {
        for topic in &mut self.topics {
            let mut retries = if self.hazards.faults { 100 } else { 0 };
            while let Err(error) = self
                .world
                .block_on(check(topic, &self.machine, &mut self.rng))
            {
                assert!(
                    retries > 0 && is_storage_fault(&error),
                    "it stays down: {error}"
                );
                retries -= 1;
                self.world.run_for(Duration::from_millis(300));
            }
        }
    }

    fn check_deadlines(&self) {
        let files = self.machine.drive.files();
        for topic in &self.topics {
            topic.check_deadlines(&files, self.calm_since_ms);
        }
    }

    /// Gives the path of the file, if there is one of these kinds.
    fn flip_bit(&mut self, kinds: &[&str]) -> Option<String> {
        let is_of_kind = |path: &str| kinds.iter().any(|kind| path.ends_with(kind));
        self.machine.flip_bit(&mut self.rng, is_of_kind)
    }

    /// After damage to a segment or a checkpoint, its partition may refuse, but never misleads.
    fn damage(&mut self) {
        self.finish(self.machine.partitions.close());
        self.machine.crash(Crash::PowerCut);
        let path = self.flip_bit(&["seg", "checkpoint"]).unwrap_or_default();
        self.open();
        self.world.run_for(Duration::from_secs(10));
        for topic in &mut self.topics {
            if let Err(error) = self
                .world
                .block_on(check(topic, &self.machine, &mut self.rng))
            {
                assert_eq!(error.code, ErrorCode::KafkaStorageError);
                let is_own = path.contains(&topic.spec.key.topic.to_string());
                assert!(is_own, "damage has spread to {}", topic.spec.name);
                note("refused to serve damage".into());
            }
        }
    }

    fn close(self) {
        self.finish(self.machine.partitions.close());
        self.world.run_for(Duration::from_secs(8));
        let drive = self.machine.drive.clone();
        drop(self);
        assert_eq!(drive.open_files(), 0, "files stay open");
    }
}

async fn check(topic: &mut Topic, machine: &Machine, rng: &mut Rng) -> Result<(), ApiError> {
    let spec = topic.spec.clone();
    let configure = async || machine.partitions.open(spec.clone()).await;
    topic.check(machine, configure, rng).await
}
