//! Folds the log's records into the table, and moves what the first format holds into Kafka's.

use std::time::Duration;

use super::{Table, Topics};
use crate::coordinator::Unreadable;
use crate::coordinator::groups::classic::Group;
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::modern::{self, Kind, Restored};
use crate::coordinator::groups::offsets::Commit;
use crate::coordinator::groups::records::{self, Stored, first_format};
use crate::model::Offset;

impl Table {
    /// Folds in one record. `loading` is the time while the table is first read, and `None` after.
    pub fn replay(
        &mut self,
        at: Offset,
        record: (&[u8], Option<&[u8]>),
        transaction: Option<i64>,
        loading: Option<Duration>,
    ) -> Result<(), Unreadable> {
        let is_old = !self.has_read_kafka_format && first_format::has(record);
        let (id, stored) = if is_old {
            (self.outbox.has_first_format, self.first_format_end) = (true, at + 1);
            first_format::read(record, loading)?
        } else {
            // This node may not have heard yet that the level has risen.
            self.has_read_kafka_format = true;
            self.use_kafka_format();
            records::read(record, loading)?
        };
        match stored {
            Stored::Skipped => return Ok(()),
            Stored::Offset(key, Some(commit)) => {
                if let Some(producer) = transaction {
                    let groups = self.open_transactions.entry(producer).or_default();
                    groups.insert(id.to_owned());
                }
                (self.entry(id)).change_offsets(id, |it| it.put(key, commit, at, transaction));
            }
            Stored::Offset(key, None) => {
                if let Some(entry) = self.entries.get_mut(id) {
                    entry.change_offsets(id, |it| it.remove(key));
                }
            }
            Stored::OffsetDeleted { topic, index } => {
                if let Some(entry) = self.entries.get_mut(id) {
                    entry.change_offsets(id, |it| it.remove_named(topic, index));
                }
            }
            Stored::Roster(roster) => {
                let entry = self.entry(id);
                if roster.is_some() || matches!(entry.membership, Membership::Classic(_)) {
                    entry.has_old_roster = is_old && roster.is_some();
                    let group =
                        Group::restore(roster.unwrap_or_default(), loading.unwrap_or_default());
                    entry.membership = Membership::Classic(group);
                    entry.charge_membership(id);
                }
            }
            Stored::Modern(kind, restored) => self.restore(id, kind, restored),
            Stored::Share(key, state) => self.entry(id).shares.set(id, key, state),
        }
        // The log may hold far more groups that are gone than would fit in memory.
        if loading.is_some() {
            self.forget_if_blank(id);
        }
        Ok(())
    }

    /// A tombstone counts only for a group of its own kind.
    fn restore(&mut self, id: &str, kind: Kind, restored: Restored) {
        let entry = self.entry(id);
        match (&mut entry.membership, restored) {
            (Membership::Modern(group), Restored::Deleted) if group.kind() == kind => {
                entry.membership = Membership::default();
            }
            (Membership::Modern(group), restored) if group.kind() == kind => {
                group.restore(restored)
            }
            (_, Restored::Deleted | Restored::Left(_) | Restored::Pattern(_, None)) => {}
            (_, restored) => {
                let mut group = modern::Group::new(kind);
                group.restore(restored);
                (entry.membership, entry.has_old_roster) = (Membership::Modern(group), false);
            }
        }
        entry.charge_membership(id);
    }

    /// Folds in a transaction's commit or abort record.
    pub fn replay_outcome(&mut self, producer: i64, commit: bool) {
        for id in self.open_transactions.remove(&producer).unwrap_or_default() {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.change_offsets(&id, |offsets| offsets.end_transaction(producer, commit));
            }
        }
    }

    /// Drops the groups of which the log holds only tombstones, and starts the others' timeouts.
    pub fn finish_loading(&mut self, now: Duration) {
        self.entries.retain(|_, entry| !entry.is_blank());
        for entry in self.entries.values_mut() {
            if let Membership::Modern(group) = &mut entry.membership {
                group.resume(now);
            }
            entry.deadline = entry.membership.deadline();
        }
        self.deadline = self.entries.values().filter_map(|e| e.deadline).min();
    }

    /// Where the records of the first format end, if the log has any and has been read to its end.
    pub fn first_format_end(&self) -> Option<Offset> {
        self.outbox
            .has_first_format
            .then_some(self.first_format_end)
    }

    /// The log starts after them now.
    pub fn forget_first_format(&mut self) {
        self.outbox.has_first_format = false;
    }

    /// Whether the group would lose anything with the records of the first format.
    pub fn needs_first_format(&self, id: &str) -> bool {
        let entry = self.entries.get(id);
        entry.is_some_and(|it| it.has_old_roster || it.offsets.all().any(|it| it.1.topic.is_none()))
    }

    /// Writes again in Kafka's format what can be written now. The log must have been read to its
    /// end, with nothing of the group's on its way there.
    pub fn rewrite(&mut self, id: &str, topics: &impl Topics) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        // A group that is rebalancing stores itself when it is done.
        if let Membership::Classic(group) = &entry.membership
            && entry.has_old_roster
            && group.is_at_rest()
        {
            self.outbox.store_roster(id, Some(group.roster()));
            entry.has_old_roster = false;
        }
        for (key, commit) in entry.offsets.committed() {
            // A copy would be the later record, and would beat the transaction's.
            if commit.topic.is_some() || entry.offsets.is_pending(key) {
                continue;
            }
            match topics.name(key.topic) {
                Some(name) => {
                    let topic = Some(name.into());
                    self.outbox.store_offset(
                        id,
                        key,
                        &Commit {
                            topic,
                            ..commit.clone()
                        },
                    );
                }
                None if topics.version() > commit.topic_seen_in => {
                    self.outbox.delete_offset(id, key, commit);
                }
                None => {}
            }
        }
    }
}
