//! Describes the configs of topics, groups, this broker and its loggers.

use super::{Caller, Service, invalid, loggers};
use crate::cluster::{Metadata, TopicRecord};
use crate::model::{
    ApiError, ConfigScope, ConfigSource, GROUP_SETTINGS, Kind, SETTINGS, Setting, TopicConfig,
    is_internal_topic, validate_topic_name,
};
use crate::security::{Operation, Resource};

/// What Kafka keeps configs for. There are no subscriptions to clients' metrics.
#[derive(Clone, Copy, PartialEq)]
pub enum ConfigResourceType {
    Topic,
    Broker,
    BrokerLogger,
    ClientMetrics,
    Group,
}

#[derive(Clone, Copy)]
pub struct ConfigResource<'a> {
    pub kind: ConfigResourceType,
    pub name: &'a str,
}

pub struct ConfigEntry {
    pub name: &'static str,
    /// Empty if there is none. Tools take a null for a secret, and cannot write it back.
    pub value: String,
    pub source: ConfigSource,
    pub kind: Kind,
    pub is_read_only: bool,
    pub documentation: Option<&'static str>,
    /// The value in force, and those that it overrides.
    pub synonyms: Vec<ConfigSynonym>,
}

pub struct ConfigSynonym {
    pub name: &'static str,
    pub value: String,
    pub source: ConfigSource,
}

impl ConfigEntry {
    /// Each layer is a name, its value if it has one, and its source. The first with a value counts.
    pub(super) fn layered<'a>(
        name: &'static str,
        setting: &Setting,
        layers: impl IntoIterator<Item = (&'static str, Option<&'a str>, ConfigSource)>,
    ) -> Self {
        let synonyms = layers.into_iter().filter_map(|(name, value, source)| {
            let value = value?.to_owned();
            Some(ConfigSynonym {
                name,
                value,
                source,
            })
        });
        let synonyms = Vec::from_iter(synonyms);
        let first = synonyms.first();
        Self {
            name,
            value: first.map(|it| it.value.clone()).unwrap_or_default(),
            source: first.map_or(ConfigSource::Default, |it| it.source),
            kind: setting.kind,
            is_read_only: false,
            documentation: Some(setting.doc),
            synonyms,
        }
    }

    /// An entry that no request can alter.
    pub(super) fn read_only(
        name: &'static str,
        kind: Kind,
        value: String,
        source: ConfigSource,
    ) -> Self {
        Self {
            name,
            value: value.clone(),
            source,
            kind,
            is_read_only: true,
            documentation: None,
            synonyms: vec![ConfigSynonym {
                name,
                value,
                source,
            }],
        }
    }
}

impl Service {
    pub fn describe_configs(
        &self,
        caller: &Caller,
        resource: ConfigResource,
    ) -> Result<Vec<ConfigEntry>, ApiError> {
        self.admit_config_resource(caller, Operation::DescribeConfigs, resource)?;
        let (metadata, name) = (self.cluster.metadata(), resource.name);
        Ok(match resource.kind {
            ConfigResourceType::Topic => {
                self.entries_of_topic(&metadata, name, &metadata.topic(name)?.config)
            }
            ConfigResourceType::Broker if name.is_empty() => self.entries_of_all_brokers(&metadata),
            ConfigResourceType::Broker => self.entries_of_broker(&metadata),
            ConfigResourceType::BrokerLogger => loggers::entries(),
            ConfigResourceType::Group => entries_of_group(&metadata, name),
            ConfigResourceType::ClientMetrics => Vec::new(),
        })
    }

    /// The names of all resources of these types that have configs. A type that is an error is
    /// reported only to who may list.
    pub async fn list_config_resources(
        &self,
        caller: &Caller,
        kinds: Result<Vec<ConfigResourceType>, ApiError>,
    ) -> Result<Vec<(ConfigResourceType, String)>, ApiError> {
        use ConfigResourceType::*;
        self.authorize(caller, Operation::DescribeConfigs, Resource::Cluster)?;
        let (kinds, metadata, nodes) = (kinds?, self.cluster.metadata(), self.cluster.nodes());
        let groups = metadata.configs.scopes().filter_map(|scope| match scope {
            ConfigScope::Group(name) => Some((Group, name.clone())),
            _ => None,
        });
        let brokers = [BrokerLogger, Broker].into_iter();
        let brokers = brokers.flat_map(|kind| nodes.iter().map(move |id| (kind, id.to_string())));
        let topics = metadata.topics().map(|it| (Topic, it.name.to_string()));
        let mut all = caller.collect(groups.chain(brokers).chain(topics)).await;
        all.retain(|(kind, _)| kinds.contains(kind));
        Ok(all)
    }

    /// The configs of a topic that the caller has just created, or only validated. `None` if it
    /// may not see them.
    pub fn configs_of_new_topic(
        &self,
        caller: &Caller,
        topic: &TopicRecord,
    ) -> Option<Vec<ConfigEntry>> {
        let resource = Resource::Topic(&topic.name);
        self.may(caller, Operation::DescribeConfigs, resource)
            .then(|| self.entries_of_topic(&self.cluster.metadata(), &topic.name, &topic.config))
    }

    fn entries_of_topic(
        &self,
        metadata: &Metadata,
        topic: &str,
        config: &TopicConfig,
    ) -> Vec<ConfigEntry> {
        let started_with = TopicRecord::defaults(topic, &self.config.topic_defaults);
        let entry = |setting: &Setting| {
            let (name, shared) = (setting.name, setting.broker_name.unwrap_or(setting.name));
            let for_all = metadata.configs.get(&ConfigScope::AllBrokers, shared);
            let layers = [
                (name, config.get(name), ConfigSource::Topic),
                (
                    shared,
                    for_all.filter(|_| !is_internal_topic(topic)),
                    ConfigSource::AllBrokers,
                ),
                (shared, started_with.get(name), ConfigSource::Broker),
                (shared, setting.default, ConfigSource::Default),
            ];
            ConfigEntry::layered(name, setting, layers)
        };
        SETTINGS.iter().map(entry).collect()
    }

    /// Checks that the caller may do `operation` to the resource, and then the resource's name.
    pub(super) fn admit_config_resource(
        &self,
        caller: &Caller,
        operation: Operation,
        ConfigResource { kind, name }: ConfigResource,
    ) -> Result<(), ApiError> {
        use ConfigResourceType::*;
        let guarded_by = match kind {
            Topic => Resource::Topic(name),
            Group => Resource::Group(name),
            Broker | BrokerLogger | ClientMetrics => Resource::Cluster,
        };
        self.authorize(caller, operation, guarded_by)?;
        match kind {
            Topic => validate_topic_name(name),
            // It stands for the defaults of all brokers.
            Broker if name.is_empty() => Ok(()),
            _ if name.is_empty() => Err(invalid("The resource has no name")),
            Broker | BrokerLogger if name.parse() != Ok(self.config.node_id.0) => {
                Err(invalid("A broker answers only for its own configs"))
            }
            _ => Ok(()),
        }
    }
}

fn entries_of_group(metadata: &Metadata, group: &str) -> Vec<ConfigEntry> {
    let (configs, scope) = (&metadata.configs, ConfigScope::Group(group.to_owned()));
    let entry = |setting: &Setting| {
        let (name, shared) = (setting.name, setting.broker_name.unwrap_or(setting.name));
        let layers = [
            (name, configs.get(&scope, name), ConfigSource::Group),
            (
                shared,
                configs.get(&ConfigScope::AllBrokers, shared),
                ConfigSource::AllBrokers,
            ),
            (shared, setting.default, ConfigSource::Default),
        ];
        ConfigEntry::layered(name, setting, layers)
    };
    GROUP_SETTINGS.iter().map(entry).collect()
}
