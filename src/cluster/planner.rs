//! Checks changes to topics against a snapshot, and places new partitions. It does no I/O.

use std::collections::HashMap;

use super::{Change, Metadata, Placement, Topic, TopicRecord};
use crate::model::{
    ApiError, BrokerConfig, ErrorCode, NodeId, TopicConfig, TopicId, is_internal_topic,
    validate_topic_name,
};

/// What a client asks of new partitions.
#[derive(Clone, Debug)]
pub enum Layout {
    /// The broker chooses. `None` is its default.
    Spread {
        partitions: Option<i32>,
        replicas: Option<i16>,
    },
    /// The replicas of each.
    Assigned(Vec<Vec<NodeId>>),
}

/// Gathers the changes of one request, so that each is checked against those before it.
pub struct Planner<'a> {
    config: &'a BrokerConfig,
    nodes: Vec<NodeId>,
    /// Each topic's name, by the form in which Kafka's metrics would print it.
    names: HashMap<String, String>,
    partitions_by_shard: Vec<usize>,
    next_slot: u64,
    changes: Vec<Change>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        metadata: &Metadata,
        config: &'a BrokerConfig,
        nodes: Vec<NodeId>,
        shards: usize,
    ) -> Self {
        let mut planner = Self {
            config,
            nodes,
            names: HashMap::new(),
            partitions_by_shard: vec![0; shards],
            next_slot: 0,
            changes: Vec::new(),
        };
        for topic in metadata.topics() {
            let name = topic.name.to_string();
            planner.names.insert(name.replace('.', "_"), name);
            topic.partitions.iter().for_each(|p| planner.count(p.slot));
        }
        planner
    }

    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    pub fn into_changes(self) -> Vec<Change> {
        self.changes
    }

    pub fn create(
        &mut self,
        name: &str,
        layout: Layout,
        config: TopicConfig,
    ) -> Result<TopicRecord, ApiError> {
        validate_topic_name(name)?;
        let printed = name.replace('.', "_");
        match self.names.get(&printed) {
            Some(known) if known == name => {
                let message = format!("Topic '{name}' already exists.");
                return Err(ApiError::new(ErrorCode::TopicAlreadyExists, message));
            }
            Some(known) => {
                let message = format!("Topic '{name}' collides with existing topic: {known}");
                return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
            }
            None if is_internal_topic(&printed) && printed != name => {
                let message = format!("Topic '{name}' collides with internal topic: {printed}");
                return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
            }
            None => {}
        }
        let mut record = TopicRecord {
            id: TopicId(uuid::Uuid::new_v4()),
            name: name.to_owned(),
            partitions: Vec::new(),
            config,
        };
        record.resolve(&self.config.topic_defaults)?;
        self.extend(&mut record, layout)?;
        self.names.insert(printed, name.to_owned());
        self.changes.push(Change::Topic(record.clone()));
        Ok(record)
    }

    /// Gives the topic `count` partitions in all, with the `assigned` replicas for the new ones.
    pub fn grow(
        &mut self,
        topic: &Topic,
        count: i32,
        assigned: Option<Vec<Vec<NodeId>>>,
    ) -> Result<(), ApiError> {
        let (name, present) = (&topic.name, topic.indexes().end);
        if topic.is_internal() {
            let message = format!("The partitions of the internal topic {name} are fixed");
            return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
        }
        if count <= present {
            let message =
                format!("Topic {name} already has {present} partition(s); {count} is no increase");
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        let added = count - present;
        let layout = match assigned {
            Some(assigned) if assigned.len() != added as usize => {
                let given = assigned.len();
                let message = format!("{added} partition(s) are added, but {given} are assigned");
                return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
            }
            Some(assigned) => Layout::Assigned(assigned),
            None => Layout::Spread {
                partitions: Some(added),
                replicas: topic.partitions.first().map(|p| p.replicas.len() as i16),
            },
        };
        let mut record = topic.record();
        self.extend(&mut record, layout)?;
        self.changes.push(Change::Topic(record));
        Ok(())
    }

    /// Replaces all that was set on the topic.
    pub fn configure(&mut self, topic: &Topic, config: TopicConfig) -> Result<(), ApiError> {
        if config == topic.config {
            return Ok(());
        }
        let record = TopicRecord {
            config,
            ..topic.record()
        };
        let log = record.resolve(&self.config.topic_defaults)?;
        if topic.is_internal() && (log.delete || !log.compact || log.keep.is_some()) {
            let message = "An internal topic must keep cleanup.policy=compact and no whittle.keep";
            return Err(ApiError::new(ErrorCode::InvalidConfig, message));
        }
        self.changes.push(Change::Topic(record));
        Ok(())
    }

    fn extend(&mut self, record: &mut TopicRecord, layout: Layout) -> Result<(), ApiError> {
        let internal = is_internal_topic(&record.name);
        let assigned = match layout {
            Layout::Assigned(assigned) => {
                self.check_room(assigned.len(), internal)?;
                self.check_assignment(record, &assigned)?;
                assigned
            }
            Layout::Spread {
                partitions,
                replicas,
            } => {
                let count = partitions.unwrap_or(self.config.default_partitions);
                let count = usize::try_from(count).unwrap_or(0);
                self.check_room(count, internal)?;
                self.spread(count, replicas)?
            }
        };
        // Consecutive slots are even over any number of shards. Deletions leave the shards uneven,
        // so a run starts on one that has least.
        let least = self.partitions_by_shard.iter().min().copied();
        while Some(self.partitions_by_shard[self.shard_of(self.next_slot)]) != least {
            self.next_slot += 1;
        }
        for replicas in assigned {
            let slot = self.next_slot;
            self.count(slot);
            record.partitions.push(Placement { slot, replicas });
        }
        Ok(())
    }

    fn check_room(&self, count: usize, internal: bool) -> Result<(), ApiError> {
        let present: usize = self.partitions_by_shard.iter().sum();
        let limit = self.config.limits.max_partitions;
        if count == 0 {
            let message = "The number of partitions must be at least 1";
            return Err(ApiError::new(ErrorCode::InvalidPartitions, message));
        }
        // Groups and transactions must still work on a broker that is full.
        if present + count > limit && !internal {
            let message = format!(
                "{count} more partition(s) would pass the broker's limit of {limit}; it has {present}"
            );
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        Ok(())
    }

    fn spread(&self, count: usize, replicas: Option<i16>) -> Result<Vec<Vec<NodeId>>, ApiError> {
        let brokers = self.nodes.len();
        let replicas = replicas.unwrap_or(brokers.min(3) as i16);
        if replicas < 1 || replicas as usize > brokers {
            let message = format!(
                "The replication factor {replicas} is not from 1 to {brokers}, the number of brokers"
            );
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        let first = self.next_slot as usize;
        let replicas_of = |partition: usize| {
            let nodes = self.nodes.iter().cycle().skip(partition % brokers);
            nodes.take(replicas as usize).copied().collect()
        };
        Ok((first..first + count).map(replicas_of).collect())
    }

    fn check_assignment(
        &self,
        record: &TopicRecord,
        assigned: &[Vec<NodeId>],
    ) -> Result<(), ApiError> {
        let first = record.partitions.first().map(|p| &p.replicas);
        let factor = first.or(assigned.first()).map(Vec::len);
        for replicas in assigned {
            let known = self.nodes.iter().filter(|node| replicas.contains(node));
            let cause = if replicas.is_empty() {
                "A partition is assigned no replica"
            } else if known.count() != replicas.len() {
                "A partition is assigned an unknown broker, or one broker twice"
            } else if Some(replicas.len()) != factor {
                "All partitions of a topic must have the same number of replicas"
            } else {
                continue;
            };
            return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, cause));
        }
        Ok(())
    }

    fn shard_of(&self, slot: u64) -> usize {
        slot as usize % self.partitions_by_shard.len()
    }

    fn count(&mut self, slot: u64) {
        let shard = self.shard_of(slot);
        self.partitions_by_shard[shard] += 1;
        self.next_slot = self.next_slot.max(slot + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create(metadata: &mut Metadata, name: &str, count: i32) -> Result<Vec<u64>, ErrorCode> {
        let config = BrokerConfig::default();
        let mut planner = Planner::new(metadata, &config, vec![NodeId(1)], 4);
        let layout = Layout::Spread {
            partitions: Some(count),
            replicas: None,
        };
        let record = planner.create(name, layout, TopicConfig::new());
        for change in planner.into_changes() {
            metadata.apply(change, &config.topic_defaults).unwrap();
        }
        let partitions = record.map_err(|error| error.code)?.partitions;
        Ok(partitions.iter().map(|p| p.slot).collect())
    }

    #[test]
    fn slots_are_consecutive_and_refill_a_shard_that_a_deletion_emptied() {
        let mut metadata = Metadata::default();
        assert_eq!(create(&mut metadata, "a", 2), Ok(vec![0, 1]));
        assert_eq!(create(&mut metadata, "b", 1), Ok(vec![2]));
        assert_eq!(create(&mut metadata, "c", 1), Ok(vec![3]));
        let deletion = Change::DeleteTopic("b".into());
        metadata.apply(deletion, &TopicConfig::new()).unwrap();
        assert_eq!(create(&mut metadata, "d", 2), Ok(vec![6, 7]));
    }

    #[test]
    fn what_kafka_refuses_is_refused() {
        let mut metadata = Metadata::default();
        create(&mut metadata, "a.b", 1).unwrap();
        for (name, count, code) in [
            ("a.b", 1, ErrorCode::TopicAlreadyExists),
            ("a_b", 1, ErrorCode::InvalidTopicException),
            ("__consumer.offsets", 1, ErrorCode::InvalidTopicException),
            ("c", 0, ErrorCode::InvalidPartitions),
            ("c", -2, ErrorCode::InvalidPartitions),
            ("c", i32::MAX, ErrorCode::PolicyViolation),
        ] {
            assert_eq!(create(&mut metadata, name, count), Err(code), "{name}");
        }
    }
}
