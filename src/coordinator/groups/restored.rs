//! Makes the committed offsets of a backup fit the partitions that were restored with them.

use std::collections::BTreeMap;

use super::Commit;
use super::records::{self, Stored, first_format};
use crate::coordinator::Write;
use crate::model::{Offset, PartitionKey, PartitionName};

/// Of one partition of `__consumer_offsets`.
pub struct RestoredOffsets<'a> {
    /// The name and the end of each partition.
    ends: &'a BTreeMap<PartitionKey, (PartitionName, Offset)>,
    latest: BTreeMap<(String, PartitionName), (PartitionKey, Commit)>,
    has_read_kafka_format: bool,
}

impl<'a> RestoredOffsets<'a> {
    pub fn new(ends: &'a BTreeMap<PartitionKey, (PartitionName, Offset)>) -> Self {
        Self {
            ends,
            latest: BTreeMap::new(),
            has_read_kafka_format: false,
        }
    }

    /// Takes the committed records in order. One that cannot be read is the broker's to report.
    pub fn replay(&mut self, record: (&[u8], Option<&[u8]>)) {
        self.has_read_kafka_format |= !first_format::has(record);
        let read = match self.has_read_kafka_format {
            true => records::read(record, None),
            false => first_format::read(record, None),
        };
        match read {
            Ok((group, Stored::Offset(key, commit))) => {
                if let Some((name, _)) = self.ends.get(&key) {
                    let place = (group.to_owned(), name.clone());
                    match commit {
                        Some(commit) => drop(self.latest.insert(place, (key, commit))),
                        None => drop(self.latest.remove(&place)),
                    }
                }
            }
            Ok((group, Stored::OffsetDeleted { topic, index })) => {
                let topic = topic.into();
                self.latest
                    .remove(&(group.to_owned(), PartitionName { topic, index }));
            }
            _ => {}
        }
    }

    /// The records that bring each offset within its partition, and take away the leader epochs,
    /// which start again.
    pub fn corrections(self) -> Vec<Write> {
        let correct = |((group, name), (key, mut commit)): (
            (String, PartitionName),
            (PartitionKey, Commit),
        )| {
            let end = self.ends[&key].1;
            (commit.offset > end || commit.leader_epoch > 0).then(|| {
                (commit.offset, commit.leader_epoch) = (commit.offset.min(end), -1);
                records::offset(&group, &name.topic, key, &commit)
            })
        };
        self.latest.into_iter().filter_map(correct).collect()
    }
}
