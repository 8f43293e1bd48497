//! Creating, describing, changing and deleting topics.

use std::collections::BTreeMap;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
    DescribeConfigsRequest, DescribeConfigsResponse, IncrementalAlterConfigsRequest,
    ListOffsetsRequest,
};
use kafka_protocol::protocol::{Request, StrBytes};

use super::cluster::{no_leader, text, topic};
use super::{Client, ClientError, Result, TopicLayout, check};
use crate::model::{ErrorCode, NodeId, Offset};
use crate::protocol::{DescribePartitionsRequest, PartitionReport};

const TOPIC_RESOURCE: i8 = 2;
const SET_ON_TOPIC: i8 = 1;

pub struct NewTopic<'a> {
    pub name: &'a str,
    /// The broker's default where unset, as is the replication factor.
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub configs: &'a [(String, String)],
}

#[derive(Clone, Debug, Default)]
pub struct ConfigEntry {
    pub value: Option<String>,
    pub set_on_topic: bool,
    /// The value that would hold if the topic set none, where the broker tells.
    pub fallback: Option<String>,
}

/// A config's name and its new value, or `None` for its default.
pub type ConfigChange = (String, Option<String>);

#[derive(Clone, Copy)]
pub enum Edge {
    LogStart,
    HighWatermark,
    LastStable,
    /// The first record whose timestamp is this or later, and -1 if there is none.
    Time(i64),
}

impl Client {
    pub fn create_topic(&mut self, new: &NewTopic) -> Result<()> {
        let configs = new.configs.iter().map(|(name, value)| {
            let config = CreatableTopicConfig::default().with_name(text(name));
            config.with_value(Some(text(value)))
        });
        let creatable = CreatableTopic::default()
            .with_name(topic(new.name))
            .with_num_partitions(new.partitions.unwrap_or(-1))
            .with_replication_factor(new.replication_factor.unwrap_or(-1))
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![creatable])
            .with_timeout_ms(self.timeout_ms());
        self.administer(new.name, &request, |reply| {
            let result = reply.topics.into_iter().next()?;
            Some((result.error_code, result.error_message))
        })
    }

    pub fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic(name)])
            .with_timeout_ms(self.timeout_ms());
        self.administer(name, &request, |reply| {
            let result = reply.responses.into_iter().next()?;
            Some((result.error_code, result.error_message))
        })
    }

    pub fn grow_topic(&mut self, name: &str, partitions: i32, validate_only: bool) -> Result<()> {
        let growth = CreatePartitionsTopic::default()
            .with_name(topic(name))
            .with_count(partitions)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![growth])
            .with_validate_only(validate_only)
            .with_timeout_ms(self.timeout_ms());
        self.administer(name, &request, |reply| {
            let result = reply.results.into_iter().next()?;
            Some((result.error_code, result.error_message))
        })
    }

    /// Makes all of the changes as one.
    pub fn alter_configs(
        &mut self,
        name: &str,
        changes: &[ConfigChange],
        validate_only: bool,
    ) -> Result<()> {
        const SET: i8 = 0;
        const DELETE: i8 = 1;
        let configs = changes.iter().map(|(name, value)| {
            AlterableConfig::default()
                .with_name(text(name))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_deref().map(text))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource])
            .with_validate_only(validate_only);
        self.administer(name, &request, |reply| {
            let result = reply.responses.into_iter().next()?;
            Some((result.error_code, result.error_message))
        })
    }

    pub fn configs(&mut self, name: &str) -> Result<BTreeMap<String, ConfigEntry>> {
        let request = describe(name, None);
        self.retry(|client| entries(name, client.call_any(&request)?))
    }

    /// The partitions of a topic that `node` leads, or `None` if that broker lacks the request.
    pub fn describe_partitions_on(
        &mut self,
        node: NodeId,
        name: &str,
    ) -> Result<Option<Vec<PartitionReport>>> {
        if !self.offers::<DescribePartitionsRequest>(node)? {
            return Ok(None);
        }
        let reply = self.call_node(node, &DescribePartitionsRequest { topic: name.into() })?;
        check(reply.error_code, reply.error_message.as_deref(), || {
            format!("cannot describe the partitions of {name:?}")
        })?;
        Ok(Some(reply.partitions))
    }

    /// What one node answers when asked for one config by name.
    pub fn config_on(
        &mut self,
        node: NodeId,
        name: &str,
        config: &str,
    ) -> Result<BTreeMap<String, ConfigEntry>> {
        let request = describe(name, Some(vec![text(config)]));
        entries(name, self.call_node(node, &request)?)
    }

    /// That edge of each of a topic's partitions, waiting for leaders where there is none.
    pub fn offsets(&mut self, name: &str, edge: Edge) -> Result<Vec<Offset>> {
        self.retry(|client| {
            let mut offsets = BTreeMap::new();
            let layout = client.topic(name)?;
            for node in layout.leaders() {
                offsets.extend(client.offsets_on(node, &layout, edge)?);
            }
            if offsets.len() != layout.partitions.len() {
                return Err(no_leader(name));
            }
            Ok(offsets.into_values().collect())
        })
    }

    /// That edge of the partitions that `node` leads, by index.
    pub fn offsets_on(
        &mut self,
        node: NodeId,
        layout: &TopicLayout,
        edge: Edge,
    ) -> Result<BTreeMap<i32, Offset>> {
        let timestamp = match edge {
            Edge::LogStart => -2,
            Edge::HighWatermark | Edge::LastStable => -1,
            Edge::Time(timestamp) => timestamp.max(0),
        };
        let led = (0..).zip(&layout.partitions);
        let led = led.filter(|(_, partition)| partition.leader == Some(node));
        let partitions = led.map(|(index, _)| {
            let partition = ListOffsetsPartition::default().with_partition_index(index);
            partition.with_timestamp(timestamp)
        });
        let wanted = ListOffsetsTopic::default()
            .with_name(topic(&layout.name))
            .with_partitions(partitions.collect());
        let request = ListOffsetsRequest::default()
            .with_replica_id(BrokerId(-1))
            .with_isolation_level(matches!(edge, Edge::LastStable).into())
            .with_topics(vec![wanted]);
        let mut offsets = BTreeMap::new();
        for topic in self.call_node(node, &request)?.topics {
            for found in topic.partitions {
                let index = found.partition_index;
                check(found.error_code, None, || {
                    format!("cannot list the offsets of {}-{index}", layout.name)
                })?;
                offsets.insert(index, Offset(found.offset));
            }
        }
        Ok(offsets)
    }

    /// Sends a request that changes one topic, and reads its error code and message with `verdict`.
    fn administer<R: Request>(
        &mut self,
        name: &str,
        request: &R,
        verdict: impl Fn(R::Response) -> Option<(i16, Option<StrBytes>)>,
    ) -> Result<()> {
        // The outer result is tried again. A missing topic is retriable to Kafka, but final here.
        self.retry(|client| {
            let (code, message) = verdict(client.call_any(request)?).ok_or_else(|| silent(name))?;
            let outcome = check(code, message.as_deref(), || format!("topic {name:?}"));
            match ErrorCode::try_from_code(code) {
                Some(ErrorCode::UnknownTopicOrPartition) => return Ok(outcome),
                Some(ErrorCode::NotController) => client.prefer_controller()?,
                _ => {}
            }
            outcome.map(Ok)
        })?
    }

    pub(super) fn timeout_ms(&self) -> i32 {
        i32::try_from(self.settings.timeout.as_millis()).unwrap_or(i32::MAX)
    }
}

impl TopicLayout {
    /// The nodes that lead at least one partition.
    pub fn leaders(&self) -> std::collections::BTreeSet<NodeId> {
        self.partitions.iter().filter_map(|p| p.leader).collect()
    }
}

fn describe(name: &str, configs: Option<Vec<StrBytes>>) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(name))
        .with_configuration_keys(configs);
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    request.with_include_synonyms(true)
}

fn entries(name: &str, reply: DescribeConfigsResponse) -> Result<BTreeMap<String, ConfigEntry>> {
    let result = reply.results.first().ok_or_else(|| silent(name))?;
    check(result.error_code, result.error_message.as_deref(), || {
        format!("cannot read the configs of {name:?}")
    })?;
    let entries = result.configs.iter().map(|config| {
        let fallback = config.synonyms.iter().find(|s| s.source != SET_ON_TOPIC);
        // Kafka's fallback for a time may be in other units, such as log.retention.hours.
        let fallback = fallback.filter(|s| s.name.ends_with(config.name.as_str()));
        let entry = ConfigEntry {
            value: config.value.as_deref().map(str::to_owned),
            set_on_topic: config.config_source == SET_ON_TOPIC,
            fallback: fallback.and_then(|s| s.value.as_deref().map(str::to_owned)),
        };
        (config.name.to_string(), entry)
    });
    Ok(entries.collect())
}

pub(super) fn silent(name: &str) -> ClientError {
    ClientError::Failed(format!("the broker's answer says nothing of {name:?}"))
}
