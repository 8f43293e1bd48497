//! A snapshot of the metadata log. Shards share it, and nobody changes it once it is published.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{Change, NodeRecord, Placement, TopicRecord};
use crate::model::{
    ApiError, DynamicConfigs, ErrorCode, Excerpt, FormatLevel, LogConfig, NodeId, Offset,
    PartitionKey, PartitionName, TopicConfig, TopicId, is_internal_topic, validate_topic_name,
};
use crate::security::{Acls, Users};

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// The offset in the metadata log that this snapshot has read up to.
    pub version: Offset,
    pub next_producer_id: i64,
    pub users: Arc<Users>,
    pub acls: Arc<Acls>,
    pub configs: Arc<DynamicConfigs>,
    /// Empty on a single node.
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    pub racks: BTreeMap<NodeId, String>,
    pub is_formed: bool,
    pub format_level: FormatLevel,
    topics: BTreeMap<Arc<str>, Arc<Topic>>,
    by_id: HashMap<TopicId, Arc<Topic>>,
}

#[derive(Debug)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub version: Offset,
    pub partitions: Vec<Placement>,
    /// What was set on the topic.
    pub config: TopicConfig,
    /// What is in force, with the broker's defaults.
    pub log_config: Arc<LogConfig>,
}

impl Metadata {
    /// In order of name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.values()
    }

    pub fn topic(&self, name: &str) -> Result<&Arc<Topic>, ApiError> {
        self.topics.get(name).ok_or_else(|| unknown_topic(name))
    }

    pub fn topic_by_id(&self, id: TopicId) -> Result<&Arc<Topic>, ApiError> {
        let unknown = || ApiError::new(ErrorCode::UnknownTopicId, "No topic has this id");
        self.by_id.get(&id).ok_or_else(unknown)
    }

    /// Whether the log may hold no more than what a start writes: a record for each rise of the level.
    pub(super) fn is_blank(&self) -> bool {
        self.version <= Offset(i64::from(self.format_level.0) - 1)
    }

    /// The version for a topic that is changed from this snapshot.
    pub(super) fn next_version(&self) -> Offset {
        self.version + 1
    }

    /// Whether a change that must not be planned twice is in force. The others may be.
    pub(super) fn has(&self, change: &Change) -> bool {
        match change {
            Change::Topic(record) => {
                let topic = self.topic_by_id(record.id);
                topic.is_ok_and(|topic| topic.record(topic.version) == *record)
            }
            Change::DeleteTopic(name) => !self.topics.contains_key(name.as_str()),
            Change::Node(id, record) => self.nodes.get(id) == record.as_ref(),
            _ => false,
        }
    }

    pub(super) fn apply(&mut self, change: Change, defaults: &TopicConfig) -> Result<(), ApiError> {
        match change {
            Change::Topic(record) => {
                let topic = Arc::new(Topic::new(record, defaults)?);
                self.remove(&topic.name);
                self.by_id.insert(topic.id, topic.clone());
                self.topics.insert(topic.name.clone(), topic);
            }
            Change::DeleteTopic(name) => self.remove(&name),
            Change::NextProducerId(id) => self.next_producer_id = id,
            Change::User(name, credentials) => {
                Arc::make_mut(&mut self.users).set(name, credentials)
            }
            Change::Acl(acl) => Arc::make_mut(&mut self.acls).insert(acl),
            Change::DeleteAcl(acl) => Arc::make_mut(&mut self.acls).remove(&acl),
            Change::Config(scope, values) => Arc::make_mut(&mut self.configs).set(scope, values),
            Change::Node(id, Some(record)) => _ = self.nodes.insert(id, record),
            Change::Node(id, None) => _ = self.nodes.remove(&id),
            Change::Rack(id, Some(rack)) => _ = self.racks.insert(id, rack),
            Change::Rack(id, None) => _ = self.racks.remove(&id),
            Change::Formed => self.is_formed = true,
            Change::FormatLevel(level) if level > FormatLevel::LATEST => {
                let message = format!(
                    "the cluster is at format level {level}, and this whittle knows level {}; run a newer one",
                    FormatLevel::LATEST
                );
                return Err(ApiError::new(ErrorCode::UnsupportedVersion, message));
            }
            Change::FormatLevel(level) => self.format_level = level,
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        if let Some(topic) = self.topics.remove(name) {
            self.by_id.remove(&topic.id);
        }
    }
}

fn unknown_topic(name: &str) -> ApiError {
    let message = format!("Topic {} does not exist", Excerpt(name));
    ApiError::new(ErrorCode::UnknownTopicOrPartition, message)
}

fn conflict(topic: &str, error: ApiError) -> ApiError {
    let message = format!("topic {topic} conflicts with the topic defaults: {error}");
    ApiError::new(error.code, message)
}

impl TopicRecord {
    /// The broker's defaults for this topic. None apply to its own logs, whose records they could end.
    pub fn defaults<'a>(name: &str, defaults: &'a TopicConfig) -> &'a TopicConfig {
        static NONE: TopicConfig = TopicConfig::new();
        if is_internal_topic(name) {
            &NONE
        } else {
            defaults
        }
    }

    pub(super) fn resolve(&self, defaults: &TopicConfig) -> Result<LogConfig, ApiError> {
        self.config.resolve(Self::defaults(&self.name, defaults))
    }
}

impl Topic {
    fn new(record: TopicRecord, defaults: &TopicConfig) -> Result<Self, ApiError> {
        validate_topic_name(&record.name)?;
        let log_config = record
            .resolve(defaults)
            .map_err(|error| conflict(&record.name, error))?;
        Ok(Self {
            id: record.id,
            name: record.name.into(),
            version: record.version,
            partitions: record.partitions,
            config: record.config,
            log_config: Arc::new(log_config),
        })
    }

    /// What would be in force under other defaults.
    pub fn resolve(&self, defaults: &TopicConfig) -> Result<LogConfig, ApiError> {
        let resolved = self
            .config
            .resolve(TopicRecord::defaults(&self.name, defaults));
        resolved.map_err(|error| conflict(&self.name, error))
    }

    pub fn is_internal(&self) -> bool {
        is_internal_topic(&self.name)
    }

    pub fn indexes(&self) -> std::ops::Range<i32> {
        0..self.partitions.len() as i32
    }

    pub fn placement(&self, index: i32) -> Result<&Placement, ApiError> {
        let placement = usize::try_from(index).ok();
        let placement = placement.and_then(|index| self.partitions.get(index));
        placement.ok_or_else(|| {
            let message = format!("Topic {} has no partition {index}", self.name);
            ApiError::new(ErrorCode::UnknownTopicOrPartition, message)
        })
    }

    pub fn key(&self, index: i32) -> PartitionKey {
        let topic = self.id;
        PartitionKey { topic, index }
    }

    pub fn partition_name(&self, index: i32) -> PartitionName {
        let topic = self.name.clone();
        PartitionName { topic, index }
    }

    /// The partition of an internal topic that holds a group or a transactional id.
    /// It is the one that Kafka would pick.
    pub fn index_for(&self, key: &str) -> i32 {
        let step = |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit));
        let hash = key.encode_utf16().fold(0, step);
        hash.checked_abs().unwrap_or(0) % self.indexes().end.max(1)
    }

    /// The topic as it is stored, to be changed and stored again at `version`.
    pub(super) fn record(&self, version: Offset) -> TopicRecord {
        TopicRecord {
            version,
            id: self.id,
            name: self.name.to_string(),
            partitions: self.partitions.clone(),
            config: self.config.clone(),
        }
    }
}
