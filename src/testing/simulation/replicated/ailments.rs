//! Faults that chance would too seldom line up. Each starts from a cluster that is sound.

use std::time::Duration;

use super::{RECOVERY, Replicated};
use crate::model::NodeId;
use crate::testing::simulation::Stall;
use crate::testing::simulation::journal::{note, watch};
use crate::testing::simulation::machine::RESERVE_BYTES;
use crate::testing::simulation::script::pick;

const HANDOVER: Duration = Duration::from_secs(10);
/// Long enough for a preferred replica to be given the lead.
const WATCH: Duration = Duration::from_secs(8);
/// A handover to a replica that is ready takes far less.
const LONGEST_GAP: Duration = Duration::from_millis(1_500);
const UNTIL_HEALED: Duration = Duration::from_secs(600);

impl Replicated {
    /// A leader whose disk hangs or is full gives up the lead, and does not take it back.
    pub(super) fn sicken_leader(&mut self, n: usize) {
        let (key, sick) = (self.topics[n].spec.key, self.await_calm(n));
        let drive = self.cluster.nodes[sick.0 as usize].machine.drive.clone();
        match pick(&mut self.rng, [Some(Stall::Writes), Some(Stall::All), None]) {
            Some(stall) => drive.stall(stall, UNTIL_HEALED),
            None => drive.free_limit_bytes.set(RESERVE_BYTES / 4 * 3),
        }
        note(format!("{} node {sick} is unwell", self.cluster.now_ms()));
        let leader = |run: &Self| run.cluster.leader(key).map(|node| node.id);
        let has_handed_over = |run: &Self| leader(run).is_some_and(|leader| leader != sick);
        let (end, has_spilled) = (self.world.now() + HANDOVER, watch("spilled keys"));
        while !self.run_until(HANDOVER / 100, has_handed_over) {
            // A successor with room for a few keys is slow to apply what it must before it serves.
            let is_applying = leader(self).is_none() && has_spilled();
            let end = end + RECOVERY * u32::from(is_applying);
            assert!(self.world.now() < end, "an unwell leader keeps the lead");
            self.write_on(n, sick);
        }
        let is_back = self.run_until(WATCH, |run| leader(run) == Some(sick));
        assert!(!is_back, "an unwell replica takes the lead back");
        note("an unwell leader has handed over".into());
        self.cluster.heal(true);
    }

    /// A damaged replica copies itself again from the others, and can then lead.
    pub(super) fn damage_leader(&mut self, n: usize) {
        let (topic, leader) = (self.topics[n].spec.key.topic, self.await_calm(n));
        let is_segment = |path: &str| path.contains(&topic.to_string()) && path.ends_with("seg");
        let machine = &self.cluster.nodes[leader.0 as usize].machine;
        machine.flip_bit(&mut self.rng, is_segment);
        // Its cache would hide it.
        self.cluster.restart(leader.0 as usize);
        let checked = self.check(n, RECOVERY, Some(leader));
        checked.expect("a damaged replica is never mended");
    }

    /// A replica that stores entries and cannot read them back falls behind with applying them.
    pub(super) fn hold_back_preferred(&mut self, n: usize) {
        let (key, leader) = (self.topics[n].spec.key, self.await_calm(n));
        let mut replicas = self.cluster.replicas(key).into_iter();
        let slow = replicas.find(|node| *node != leader).expect("a follower");
        note(format!("node {slow} is slow to apply"));
        // That empties its cache.
        self.cluster.restart(slow.0 as usize);
        self.run_until(2 * LONGEST_GAP, |_| false);
        let drive = &self.cluster.nodes[slow.0 as usize].machine.drive;
        drive.stall(Stall::Reads, UNTIL_HEALED);
        self.topics[n].change_rule(self.cluster.now_ms());
        self.cluster.configure(&self.topics[n].spec);
        self.run_until(LONGEST_GAP / 3, |_| false);
        (0..8).for_each(|_| self.write_on(n, leader));
        self.run_until(LONGEST_GAP, |_| false);
        // It may have had all that it needed in memory.
        if !self.cluster.has_applied(key) {
            note("a preferred replica is behind".into());
            self.cluster.prefer(key, slow);
            self.run_until(WATCH, |run| run.cluster.leader(key).is_none());
            let is_served = self.run_until(LONGEST_GAP, |run| run.cluster.leader(key).is_some());
            assert!(is_served, "the lead goes to a replica that cannot serve");
        }
        self.cluster.heal(true);
    }

    /// Only the leader has the last writes, and the two replicas that lack them must elect nobody.
    pub(super) fn lose_second_copy(&mut self, n: usize) {
        let (key, leader) = (self.topics[n].spec.key, self.await_calm(n));
        let mut followers = self.cluster.replicas(key);
        followers.retain(|node| *node != leader);
        self.cluster.isolate(followers[0]);
        (0..8).for_each(|_| self.write_on(n, leader));
        self.run_until(LONGEST_GAP, |_| false);
        self.cluster.isolate(leader);
        self.cluster.lose_disk(followers[1].0 as usize);
        self.run_until(HANDOVER, |_| false);
    }

    /// No replica is left to make up for what another had not made durable.
    pub(super) fn black_out_after_writes(&mut self, n: usize) {
        let leader = self.await_calm(n);
        (0..8).for_each(|_| self.write_on(n, leader));
        self.run_until(LONGEST_GAP, |run| run.topics[n].is_answered());
        self.cluster.cut_all_power();
    }

    /// Ends all faults and moves. Gives the leader, which is the preferred one by then.
    fn await_calm(&mut self, n: usize) -> NodeId {
        let key = self.topics[n].spec.key;
        self.await_whole();
        // Messages that were held up arrive meanwhile.
        self.run_until(WATCH, |_| false);
        let preferred = self.cluster.replicas(key)[0];
        let checked = self.check(n, RECOVERY, Some(preferred));
        checked.expect("the preferred replica never leads");
        preferred
    }

    fn write_on(&mut self, n: usize, id: NodeId) {
        let (node, topic) = (&self.cluster.nodes[id.0 as usize], &mut self.topics[n]);
        if let Some(partition) = node.serving(topic.spec.key) {
            topic.write(&node.machine, &partition, true);
        }
    }
}
