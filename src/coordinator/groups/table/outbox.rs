//! The records that a table has yet to write, in the format that the cluster can read.

use crate::coordinator::Write;
use crate::coordinator::groups::classic::Roster;
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::modern::Part;
use crate::coordinator::groups::offsets::Commit;
use crate::coordinator::groups::records::{self, ShareState, first_format};
use crate::model::{Excerpt, PartitionKey};

#[derive(Default)]
pub struct Outbox {
    writes: Vec<Write>,
    is_kafka_format: bool,
    /// Whether the log has records of the first format, or some are on their way there.
    pub has_first_format: bool,
}

impl Outbox {
    pub fn take(&mut self) -> Vec<Write> {
        std::mem::take(&mut self.writes)
    }

    pub fn use_kafka_format(&mut self) {
        self.is_kafka_format = true;
    }

    pub fn is_kafka_format(&self) -> bool {
        self.is_kafka_format
    }

    /// The record of an offset, for the caller to write.
    pub fn offset(&mut self, id: &str, key: PartitionKey, commit: &Commit) -> Write {
        if !self.is_kafka_format {
            self.has_first_format = true;
            return first_format::offset(id, key, Some(commit));
        }
        let topic = commit.topic.as_ref().expect("a new commit names its topic");
        records::offset(id, topic, key, commit)
    }

    pub fn store_offset(&mut self, id: &str, key: PartitionKey, commit: &Commit) {
        let record = self.offset(id, key, commit);
        self.writes.push(record);
    }

    pub fn delete_offset(&mut self, id: &str, key: PartitionKey, commit: &Commit) {
        if !self.is_kafka_format {
            return self.store_old(first_format::offset(id, key, None));
        }
        if let Some(topic) = &commit.topic {
            self.writes
                .push(records::offset_tombstone(id, topic, key.index));
        }
        // A record of the first format may lie behind it, and a name does not reach that.
        if self.has_first_format {
            self.writes.push(records::offset_tombstone_by_id(id, key));
        }
    }

    pub fn store_share(&mut self, id: &str, key: PartitionKey, state: Option<&ShareState>) {
        self.writes.push(records::share_state(id, key, state));
    }

    pub fn store_roster(&mut self, id: &str, roster: Option<&Roster>) {
        match self.is_kafka_format {
            true => self.writes.push(records::roster(id, roster)),
            false => self.store_old(first_format::roster(id, roster)),
        }
    }

    /// Says whether there were any.
    pub fn store_changes(&mut self, id: &str, membership: &mut Membership) -> bool {
        let note = |members: usize, unit: &str, number: i32| {
            tracing::info!(
                "group {} has {members} members in {unit} {number}",
                Excerpt(id)
            );
        };
        let before = self.writes.len();
        match membership {
            Membership::Classic(group) => {
                if group.take_unstored() {
                    let roster = group.roster();
                    note(roster.members.len(), "generation", roster.generation);
                    self.store_roster(id, Some(roster));
                }
            }
            Membership::Modern(group) => {
                for part in group.take_unstored() {
                    debug_assert!(self.is_kafka_format, "the first format has no such group");
                    if part == Part::TargetEpoch {
                        note(group.member_count(), "epoch", group.target_epoch());
                    }
                    self.writes
                        .push(records::part(id, group.kind(), &part, Some(group)));
                }
            }
        }
        self.writes.len() > before
    }

    pub fn delete_group(&mut self, id: &str, membership: Membership) {
        match membership {
            _ if membership.is_blank() => {}
            Membership::Classic(group) => {
                group.dissolve();
                self.store_roster(id, None);
            }
            Membership::Modern(group) => {
                let (kind, parts) = (group.kind(), group.into_parts().into_iter().rev());
                self.writes
                    .extend(parts.map(|part| records::part(id, kind, &part, None)));
            }
        }
    }

    fn store_old(&mut self, record: Write) {
        self.has_first_format = true;
        self.writes.push(record);
    }
}
