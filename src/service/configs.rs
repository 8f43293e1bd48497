//! Describes the configs of topics and of this broker.

use super::{Caller, Service, broker_configs, invalid};
use crate::cluster::TopicRecord;
use crate::model::{
    ApiError, ConfigSource, Kind, SETTINGS, Setting, TopicConfig, validate_topic_name,
};
use crate::security::{Operation, Resource};

/// What Kafka keeps configs for. Here only topics, and a broker by its id, have any.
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
    pub(super) fn of_setting(
        setting: &Setting,
        config: &TopicConfig,
        defaults: &TopicConfig,
    ) -> Self {
        let broker_name = setting.broker_name.unwrap_or(setting.name);
        let layers = [
            (setting.name, config.get(setting.name), ConfigSource::Topic),
            (
                broker_name,
                defaults.get(setting.name),
                ConfigSource::Broker,
            ),
            (broker_name, setting.default, ConfigSource::Default),
        ];
        let synonyms = layers.into_iter().filter_map(|(name, value, source)| {
            let value = value?.to_owned();
            Some(ConfigSynonym {
                name,
                value,
                source,
            })
        });
        let (value, source) = config.effective(setting, defaults);
        Self {
            name: setting.name,
            value: value.unwrap_or_default().to_owned(),
            source,
            kind: setting.kind,
            is_read_only: false,
            documentation: Some(setting.doc),
            synonyms: synonyms.collect(),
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
        if resource.kind != ConfigResourceType::Topic {
            return Ok(self.fixed_configs(resource));
        }
        let metadata = self.cluster.metadata();
        let topic = metadata.topic(resource.name)?;
        let defaults = TopicRecord::defaults(resource.name, &self.config.topic_defaults);
        let entry = |setting| ConfigEntry::of_setting(setting, &topic.config, defaults);
        Ok(SETTINGS.iter().map(entry).collect())
    }

    /// The name, value and source of each config of a topic that the caller has just created, or
    /// only validated. `None` if it may not see them.
    pub fn configs_of_new_topic<'a>(
        &'a self,
        caller: &Caller,
        topic: &'a TopicRecord,
    ) -> Option<impl Iterator<Item = (&'static str, &'a str, ConfigSource)>> {
        let configs = SETTINGS.iter().map(|setting| {
            let (value, source) = topic.config.effective(setting, &self.config.topic_defaults);
            (setting.name, value.unwrap_or_default(), source)
        });
        self.may(
            caller,
            Operation::DescribeConfigs,
            Resource::Topic(&topic.name),
        )
        .then_some(configs)
    }

    /// The configs of a resource that is no topic.
    pub(super) fn fixed_configs(&self, resource: ConfigResource) -> Vec<ConfigEntry> {
        match resource.kind == ConfigResourceType::Broker && !resource.name.is_empty() {
            true => broker_configs::entries(&self.config),
            false => Vec::new(),
        }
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
