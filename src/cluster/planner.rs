//! Checks changes to topics against a snapshot, and places new partitions. It does no I/O.

use super::racks::alternate;
use std::collections::BTreeMap;
use std::collections::HashMap;

use uuid::Uuid;

use super::{Change, Metadata, Placement, Topic, TopicRecord};
use crate::model::{
    ApiError, BrokerConfig, ErrorCode, LogConfig, NodeId, Offset, TopicConfig, TopicId,
    is_internal_topic, validate_topic_name,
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
    topic_defaults: TopicConfig,
    /// Those that are up come first, and there are `live` of them.
    nodes: Vec<NodeId>,
    live: usize,
    racks: BTreeMap<NodeId, String>,
    version: Offset,
    /// Why a config of the second format is refused, if it is.
    second_format: Result<(), ApiError>,
    /// Each topic's name, by the form in which Kafka's metrics would print it.
    names: HashMap<String, String>,
    partitions_by_shard: Vec<usize>,
    next_slot: u64,
    changes: Vec<Change>,
    new_id: &'a dyn Fn() -> Uuid,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        metadata: &Metadata,
        config: &'a BrokerConfig,
        (mut live, down): (Vec<NodeId>, Vec<NodeId>),
        shards: usize,
        second_format: Result<(), ApiError>,
        new_id: &'a dyn Fn() -> Uuid,
    ) -> Self {
        alternate(&mut live, &metadata.racks);
        let mut planner = Self {
            racks: metadata.racks.clone(),
            config,
            topic_defaults: metadata.configs.topic_defaults(&config.topic_defaults),
            live: live.len().max(1),
            nodes: [live, down].concat(),
            version: metadata.next_version(),
            second_format,
            names: HashMap::new(),
            partitions_by_shard: vec![0; shards],
            next_slot: 0,
            changes: Vec::new(),
            new_id,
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
            id: TopicId((self.new_id)()),
            name: name.to_owned(),
            version: self.version,
            partitions: Vec::new(),
            config,
        };
        self.resolve(&record)?;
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
        let mut record = topic.record(self.version);
        self.extend(&mut record, layout)?;
        self.changes.push(Change::Topic(record));
        Ok(())
    }

    fn resolve(&self, record: &TopicRecord) -> Result<LogConfig, ApiError> {
        let log = record.resolve(&self.topic_defaults)?;
        if record.config.needs_second_format(&log) {
            self.second_format.clone()?;
        }
        Ok(log)
    }

    /// Replaces all that was set on the topic.
    pub fn configure(&mut self, topic: &Topic, config: TopicConfig) -> Result<(), ApiError> {
        if config == topic.config {
            return Ok(());
        }
        let record = TopicRecord {
            config,
            ..topic.record(self.version)
        };
        let log = self.resolve(&record)?;
        let has_rule = log.keep.is_some() || log.ttl.is_some();
        if topic.is_internal() && (log.delete || !log.compact || has_rule) {
            let message = "An internal topic must keep cleanup.policy=compact and no whittle.keep or whittle.ttl";
            return Err(ApiError::new(ErrorCode::InvalidConfig, message));
        }
        self.changes.push(Change::Topic(record));
        Ok(())
    }

    /// Moves a partition to `replicas`, or with `None` back to where its move began.
    pub fn reassign(
        &mut self,
        topic: &Topic,
        index: i32,
        replicas: Option<Vec<NodeId>>,
        may_resize: bool,
    ) -> Result<(), ApiError> {
        let placement = topic.placement(index)?;
        let from = placement.moving.as_ref().map(|moving| &moving.from);
        let replicas = replicas.or(from.cloned()).ok_or_else(|| {
            let message = "The partition is not being reassigned";
            ApiError::new(ErrorCode::NoReassignmentInProgress, message)
        })?;
        self.check_replicas(&replicas)?;
        if !may_resize && replicas.len() != from.unwrap_or(&placement.replicas).len() {
            let message = "The request does not allow a change of the replication factor";
            return Err(ApiError::new(ErrorCode::InvalidReplicationFactor, message));
        }
        if replicas == placement.replicas {
            return Ok(());
        }
        let is_ours = |change: &Change| matches!(change, Change::Topic(it) if it.id == topic.id);
        let mut record = match self
            .changes
            .iter()
            .rposition(is_ours)
            .map(|at| self.changes.remove(at))
        {
            Some(Change::Topic(record)) => record,
            _ => topic.record(self.version),
        };
        record.partitions[index as usize].move_to(replicas, self.version);
        self.changes.push(Change::Topic(record));
        Ok(())
    }

    /// Forgets a node that is stopped and holds nothing.
    pub fn retire(&mut self, metadata: &Metadata, node: NodeId) -> Result<(), ApiError> {
        let Some(place) = self.nodes.iter().position(|it| *it == node) else {
            let message = format!("The cluster has no node {node}");
            return Err(ApiError::new(ErrorCode::BrokerIdNotRegistered, message));
        };
        let is_held = |topic: &&std::sync::Arc<Topic>| {
            topic
                .partitions
                .iter()
                .any(|it| it.holders().contains(&node))
        };
        let cause = match metadata.topics().find(is_held) {
            Some(topic) => format!(
                "Node {node} has replicas of {}; reassign them first",
                topic.name
            ),
            None if place < self.live => format!("Node {node} is running; stop it first"),
            None => {
                self.changes.push(Change::Node(node, None));
                (self.changes).extend(self.racks.remove(&node).map(|_| Change::Rack(node, None)));
                return Ok(());
            }
        };
        Err(ApiError::new(ErrorCode::InvalidRequest, cause))
    }

    fn extend(&mut self, record: &mut TopicRecord, layout: Layout) -> Result<(), ApiError> {
        // Consecutive slots are even over any number of shards. Deletions leave the shards uneven,
        // so a run starts on one that has least.
        let least = self.partitions_by_shard.iter().min().copied();
        while Some(self.partitions_by_shard[self.shard_of(self.next_slot)]) != least {
            self.next_slot += 1;
        }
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
        for replicas in assigned {
            let slot = self.next_slot;
            self.count(slot);
            record
                .partitions
                .push(Placement::new(slot, replicas, self.version));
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
        let (live, down) = self.nodes.split_at(self.live);
        // Where nodes and shards repeat together, a node would lead on some of its shards only.
        let shards = self.partitions_by_shard.len();
        let period = (1..shards)
            .map(|n| n * live.len())
            .find(|n| n % shards == 0);
        let turn = |n: usize| n + period.map_or(0, |period| n / period);
        let replicas_of = |partition: usize| {
            let first = (turn(self.next_slot as usize) + turn(partition)) % live.len();
            let mut nodes = [&live[first..], &live[..first], down].concat();
            alternate(&mut nodes, &self.racks);
            nodes.truncate(replicas as usize);
            nodes
        };
        Ok((0..count).map(replicas_of).collect())
    }

    fn check_assignment(
        &self,
        record: &TopicRecord,
        assigned: &[Vec<NodeId>],
    ) -> Result<(), ApiError> {
        let first = record.partitions.first().map(|p| &p.replicas);
        let factor = first.or(assigned.first()).map(Vec::len);
        for replicas in assigned {
            self.check_replicas(replicas)?;
            if Some(replicas.len()) != factor {
                let cause = "All partitions of a topic must have the same number of replicas";
                return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, cause));
            }
        }
        Ok(())
    }

    fn check_replicas(&self, replicas: &[NodeId]) -> Result<(), ApiError> {
        let known = self.nodes.iter().filter(|node| replicas.contains(node));
        let cause = match known.count() {
            _ if replicas.is_empty() => "A partition is assigned no replica",
            known if known == replicas.len() => return Ok(()),
            _ => "A partition is assigned an unknown broker, or one broker twice",
        };
        Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, cause))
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
        let mut planner = Planner::new(
            metadata,
            &config,
            (vec![NodeId(1)], vec![]),
            4,
            Ok(()),
            &Uuid::new_v4,
        );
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
    fn leaders_spread_over_the_nodes_that_are_up_and_over_their_shards() {
        let config = BrokerConfig::default();
        for shards in 1..=6 {
            let nodes = (Vec::from_iter((1..=3).map(NodeId)), vec![NodeId(4)]);
            let planner = Planner::new(
                &Metadata::default(),
                &config,
                nodes,
                shards,
                Ok(()),
                &Uuid::new_v4,
            );
            let assigned = planner.spread(3 * shards, Some(3)).unwrap();
            assert!(
                assigned
                    .iter()
                    .all(|replicas| !replicas.contains(&NodeId(4)))
            );
            let leaders = assigned.iter().enumerate();
            let places = leaders.map(|(slot, replicas)| (replicas[0], slot % shards));
            assert_eq!(
                std::collections::BTreeSet::from_iter(places).len(),
                3 * shards
            );
        }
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
