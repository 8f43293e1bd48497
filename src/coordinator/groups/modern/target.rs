//! Hands an assignor its input, and takes its result. The group may change while it works.

use std::rc::Rc;
use std::sync::Arc;

use super::assignor::Applicant;
use super::heartbeat::no_memory;
use super::member::PARTITION_BYTES;
use super::{Assignor, Group, Kind, Part, Partitions, Problem};
use crate::model::ApiError;

/// Says what a [`Problem`] was posed for.
pub struct Ticket {
    identity: Rc<()>,
    epoch: i32,
    version: i64,
}

/// A member's id, instance id and partitions.
type Target = (Arc<str>, Option<Arc<str>>, Partitions);

pub struct Solution {
    pub topics_hash: i64,
    /// `None` if the old targets stand.
    pub targets: Option<Vec<Target>>,
}

impl Group {
    /// Whether the targets may be out of date, for this version of the metadata.
    pub fn needs_targets(&self, version: i64) -> bool {
        self.epoch != self.target_epoch || self.checked_version != Some(version)
    }

    /// The one that most members prefer.
    pub fn assignor(&self) -> Assignor {
        let votes = |assignor| {
            let members = self.members.values();
            members
                .filter(|it| it.profile.assignor == Some(assignor))
                .count()
        };
        match self.kind {
            Kind::Share => Assignor::Simple,
            Kind::Consumer if votes(Assignor::Range) > votes(Assignor::Uniform) => Assignor::Range,
            Kind::Consumer => Assignor::Uniform,
        }
    }

    pub fn pose(&self, version: i64) -> (Ticket, Problem) {
        let members = self.members.iter().map(|(id, member)| {
            let pattern = member.profile.pattern.as_ref();
            Applicant {
                id: id.clone(),
                instance: member.profile.instance.clone(),
                named: member.profile.topics.clone(),
                matched: pattern.and_then(|it| Some(self.matches(it)?.topics.clone())),
                target: member.target.clone(),
            }
        });
        let problem = Problem {
            assignor: self.assignor(),
            members: members.collect(),
            solved_for: (self.epoch == self.target_epoch).then_some(self.topics_hash),
        };
        let (identity, epoch) = (self.identity.clone(), self.epoch);
        (
            Ticket {
                identity,
                epoch,
                version,
            },
            problem,
        )
    }

    /// One problem must be open at a time. `admits` is asked before the group grows by so many bytes.
    pub fn install(
        &mut self,
        mut ticket: Ticket,
        solution: Solution,
        admits: impl FnOnce(usize) -> bool,
    ) -> Result<(), ApiError> {
        let is_for_topics = ticket.epoch == self.target_epoch;
        if !Rc::ptr_eq(&ticket.identity, &self.identity)
            || (is_for_topics && ticket.epoch != self.epoch)
        {
            return Ok(());
        }
        if let Some(targets) = solution.targets {
            let before: usize = self.members.values().map(|it| it.target.len()).sum();
            let after: usize = targets.iter().map(|it| it.2.len()).sum();
            if !admits(after.saturating_sub(before) * PARTITION_BYTES) {
                return Err(no_memory());
            }
            if is_for_topics {
                self.raise_epoch();
                ticket.epoch = self.epoch;
            }
            for (id, instance, target) in targets {
                // A static member may have a successor by now.
                let holder = instance.and_then(|it| self.instances.get(&it));
                let id = holder.cloned().unwrap_or(id);
                if self.member(&id).is_some_and(|it| *it.target != target) {
                    self.edit(&id, |member| member.target = Rc::new(target));
                    self.unstored.insert(Part::Target(id));
                }
            }
            (self.target_epoch, self.topics_hash) = (ticket.epoch, solution.topics_hash);
            self.unstored.extend([Part::Epoch, Part::TargetEpoch]);
        }
        self.checked_version = Some(ticket.version);
        Ok(())
    }
}
