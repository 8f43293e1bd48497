//! What an administrator is shown of a modern group.

use std::sync::Arc;

use super::{Group, Kind, Member, Profile, Reconciliation};
use crate::model::PartitionKey;

pub struct Description {
    pub state: &'static str,
    pub epoch: i32,
    pub target_epoch: i32,
    pub assignor: &'static str,
    pub members: Vec<MemberDescription>,
}

pub struct MemberDescription {
    pub id: Arc<str>,
    pub epoch: i32,
    pub profile: Profile,
    pub assigned: Vec<PartitionKey>,
    pub target: Vec<PartitionKey>,
}

impl Group {
    pub fn state(&self) -> &'static str {
        let has_arrived = |member: &Member| {
            member.current.state == Reconciliation::Stable
                && member.current.epoch == self.target_epoch
        };
        match self.kind {
            _ if self.is_empty() => "Empty",
            Kind::Share => "Stable",
            Kind::Consumer if self.epoch != self.target_epoch => "Assigning",
            Kind::Consumer if self.members.values().all(|it| has_arrived(it)) => "Stable",
            Kind::Consumer => "Reconciling",
        }
    }

    pub fn describe(&self) -> Description {
        let members = self.members.iter().map(|(id, member)| MemberDescription {
            id: id.clone(),
            epoch: member.current.epoch,
            profile: member.profile.clone(),
            assigned: member.current.assigned.keys().copied().collect(),
            target: member.target.iter().copied().collect(),
        });
        Description {
            state: self.state(),
            epoch: self.epoch,
            target_epoch: self.target_epoch,
            assignor: self.assignor().name(),
            members: members.collect(),
        }
    }
}
