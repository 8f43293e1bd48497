//! One seed's run on whole brokers, less their sockets: the metadata layer and both coordinators,
//! on one node or on three.
//!
//! Clients work all the time, and retry until they have an answer. Meanwhile rounds of faults come
//! and go. At the end everything heals, and what the clients were told is held against every node.

mod admin;
mod audit;
mod broker;
mod client;
mod line;
mod members;
mod offsets;
mod pipeline;
mod transactor;

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use self::broker::Broker;
use self::client::{Client, Site};
use super::journal::note;
use super::machine::{Crash, RESERVE_BYTES};
use super::script::pick;
use super::workload::Hazards;
use super::{Stall, World};
use crate::model::{FormatLevel, NodeId};

const ROUNDS: usize = 12;
const GLANCE: Duration = Duration::from_millis(100);
/// With no fault left, whatever is not back after this long is taken to stay down.
const RECOVERY: Duration = Duration::from_secs(90);
/// Leaders go on reporting a node as in sync until they have missed it, and late messages are in.
const MISSED: Duration = Duration::from_secs(9);

struct Run {
    brokers: Vec<Broker>,
    site: Rc<Site>,
    rng: Rng,
    has_wild_clocks: bool,
    /// One is lost at most, so that no majority's copies go.
    may_lose_disk: bool,
    /// Dropped last.
    world: World,
}

pub fn run_one(seed: u64, hazards: Hazards) {
    run(seed, hazards, 1);
}

pub fn run_three(seed: u64, hazards: Hazards) {
    run(seed, hazards, 3);
}

/// Panics as soon as a promise is broken.
fn run(seed: u64, hazards: Hazards, nodes: i32) {
    let world = World::new(seed);
    let (site, mut rng) = (Site::new(&world, hazards), world.fork_rng());
    let is_old = rng.bool();
    let broker = |id| Broker::new(NodeId(id), nodes, is_old, (&world, &site));
    let mut run = Run {
        brokers: (0..nodes).map(broker).collect(),
        has_wild_clocks: rng.u8(..3) == 0,
        may_lose_disk: nodes > 1,
        site,
        rng,
        world,
    };
    run.brokers.iter_mut().for_each(Broker::start);
    Client::start_all(&run.site, &run.world, nodes > 1);
    (0..ROUNDS).for_each(|_| run.round());
    run.finish();
}

impl Run {
    fn round(&mut self) {
        for _ in 0..self.rng.usize(1..=2) {
            self.disturb();
            let time = Duration::from_millis(pick(&mut self.rng, [50, 700, 2_500, 5_000]));
            self.run_until(time, |_| false);
        }
        if self.rng.u8(..4) > 0 {
            self.heal();
            let time = Duration::from_millis(pick(&mut self.rng, [300, 2_000, 4_000]));
            self.run_until(time, |_| false);
        }
    }

    fn disturb(&mut self) {
        let (n, rng) = (self.rng.usize(..self.brokers.len()), &mut self.rng);
        let is_cluster = self.brokers.len() > 1;
        let (broker, network) = (&mut self.brokers[n], &self.site.network);
        let (id, drive) = (broker.id, broker.machine.drive.clone());
        match rng.u8(..18) {
            0..4 => {
                // In the middle of some work of its disk.
                let call = drive.calls() + rng.u64(1..=12);
                (self.world).run_until(Duration::from_secs(1), || drive.calls() >= call);
                broker.stop(pick(rng, [Crash::Kill, Crash::PowerCut]));
                if rng.bool() {
                    broker.start();
                }
            }
            4 => (self.brokers.iter_mut()).for_each(|broker| broker.stop(Crash::PowerCut)),
            5 => drive.error_rate.set(pick(rng, [0.02, 0.1, 0.5])),
            6..8 => {
                note(format!("node {id} is inside its reserve"));
                drive.free_limit_bytes.set(RESERVE_BYTES / 4 * 3);
            }
            8 => drive.stall(Stall::random(rng), Duration::from_secs(rng.u64(1..20))),
            9..11 if self.has_wild_clocks => broker.machine.process.jump_clock(rng),
            11..13 => broker.restart(),
            13..15 if is_cluster => network.break_links(3, |(a, b)| a == id || b == id),
            15 if is_cluster => network.break_links(3, |_| rng.u8(..3) == 0),
            16 if is_cluster => network.change_weather(rng),
            17 if self.may_lose_disk && self.site.is_set_up.get() => {
                self.may_lose_disk = false;
                self.heal();
                self.await_whole();
                self.brokers[n].lose_disk();
            }
            _ => {}
        }
        // An upgrade goes on through it all, and is sometimes taken back.
        if let Some(broker) = self.brokers.iter_mut().find(|it| it.is_old())
            && self.rng.u8(..3) == 0
        {
            broker.upgrade();
        } else if self.brokers.iter().any(Broker::is_old) && self.rng.u8(..4) == 0 {
            self.brokers[n].downgrade();
        }
    }

    /// Clocks stay as they are.
    fn heal(&mut self) {
        note(format!("{:?} healing", self.world.now()));
        self.site.network.broken.take();
        self.site.network.weather.take();
        for broker in &mut self.brokers {
            broker.machine.drive.heal();
            broker.start();
        }
    }

    fn run_until(&mut self, at_most: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.world.now() + at_most;
        while !is_done(self) {
            if self.world.now() >= end {
                return false;
            }
            self.world.run_for(GLANCE.min(end - self.world.now()));
            self.brokers.iter_mut().for_each(Broker::restart_if_failed);
            audit::check_format_level(&self.brokers);
        }
        true
    }

    /// An old node that the others have left behind is upgraded.
    fn await_whole(&mut self) {
        self.run_until(MISSED, |run| run.brokers.len() == 1);
        let has_moved_on = |broker: &Broker| broker.format() > Some(FormatLevel::FIRST);
        let is_left_behind = |run: &Self| {
            run.brokers.iter().any(has_moved_on) && run.brokers.iter().any(Broker::is_old)
        };
        self.run_until(RECOVERY, |run| is_left_behind(run) || run.is_whole());
        if is_left_behind(self) {
            self.brokers.iter_mut().for_each(Broker::upgrade);
            return self.await_whole();
        }
        assert!(self.is_whole(), "a node or a replica never comes back");
    }

    fn is_whole(&self) -> bool {
        let nodes = self.site.ready_nodes();
        nodes.len() == self.brokers.len() && nodes.iter().all(|node| node.sees_all_in_sync())
    }

    fn finish(mut self) {
        self.heal();
        self.brokers.iter_mut().for_each(Broker::upgrade);
        self.site.is_closing.set(true);
        let is_answered = self.run_until(RECOVERY, |run| run.site.clients.get() == 0);
        assert!(is_answered, "a client never gets its answer");
        // The last transactions are still open.
        for broker in self.brokers.iter().filter(|_| self.has_wild_clocks) {
            broker.machine.process.jump_clock(&mut self.rng);
        }
        self.await_whole();
        let all = |run: &Self, test: fn(&broker::Node) -> bool| {
            run.site.ready_nodes().iter().all(|node| test(node))
        };
        let has_risen = self.run_until(RECOVERY, |run| all(run, audit::is_at_latest_level));
        assert!(has_risen, "the format level never rises");
        let is_stable = self.run_until(RECOVERY, |run| all(run, audit::has_no_open_transaction));
        assert!(is_stable, "a transaction never ends");
        audit::check_all(&self.site, &self.world);
        if let [broker] = &mut self.brokers[..] {
            audit::check_lost_directory(broker, &self.site, &self.world);
        }
    }
}
