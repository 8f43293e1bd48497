//! Alters the configs of topics, groups, brokers and loggers.

use std::collections::HashSet;
use std::sync::Arc;

use self::ConfigOperation::*;
use super::broker_configs::dynamic_settings;
use super::{Caller, ConfigResource, ConfigResourceType, Service, invalid};
use crate::cluster::{Metadata, Topic, TopicRecord};
use crate::model::{
    ApiError, ConfigScope, ConfigValues, ErrorCode, Excerpt, GROUP_SETTINGS, Setting,
    THROTTLE_SETTINGS, TopicConfig,
};
use crate::security::Operation;

/// The longest string of the protocol's older versions.
const MAX_GROUP_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Copy, PartialEq)]
pub enum ConfigOperation {
    Set,
    Delete,
    Append,
    Subtract,
    /// One that the front end could not name. It is refused.
    Unknown,
}

pub struct ConfigEdit<'a> {
    pub operation: ConfigOperation,
    pub name: &'a str,
    pub value: Option<&'a str>,
}

/// The edits of one resource, which succeed or fail together.
pub struct ConfigAlteration<'a> {
    pub resource: ConfigResource<'a>,
    pub edits: Vec<ConfigEdit<'a>>,
    /// Whether the configs that no edit names are unset.
    pub replaces_all: bool,
}

/// What is left to do about an alteration that has been checked.
enum Checked {
    /// The topic as it was seen, and the configs that it is then to have.
    Topic(Arc<Topic>, TopicConfig),
    Scope(ConfigScope),
    Done,
}

impl Service {
    /// Takes each resource once, and gives the outcomes in order. An item that is an error keeps it.
    pub async fn alter_configs<'a>(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = Result<ConfigAlteration<'a>, ApiError>>,
        validate_only: bool,
    ) -> Vec<Result<(), ApiError>> {
        let checked = asked.map(|asked| {
            let asked = asked?;
            Ok::<_, ApiError>((self.check_alteration(caller, &asked, validate_only)?, asked))
        });
        let checked = caller.collect(checked).await;
        let of_topics = checked
            .iter()
            .flatten()
            .filter_map(|(checked, asked)| match checked {
                Checked::Topic(seen, config) => Some(Ok((asked, seen, config))),
                _ => None,
            });
        let of_topics = self.plan_each(
            caller,
            validate_only,
            of_topics.collect(),
            |metadata, planner, it| {
                let (asked, seen, config) = *it;
                let topic = metadata.topic(asked.resource.name)?;
                match Arc::ptr_eq(topic, seen) {
                    true => planner.configure(topic, config.clone()),
                    false => planner.configure(topic, self.edited_config(metadata, topic, asked)?),
                }
            },
        );
        let mut of_topics = of_topics.await.into_iter();
        let of_others = checked
            .iter()
            .flatten()
            .filter_map(|(checked, asked)| match checked {
                Checked::Scope(scope) => Some(Ok((scope.clone(), asked))),
                _ => None,
            });
        let of_others = caller.collect(of_others).await;
        let of_others = self.store_configs(
            caller,
            validate_only,
            of_others,
            |metadata, values, asked| self.edit_values(metadata, values, asked),
        );
        let mut of_others = of_others.await.into_iter();
        let outcomes = checked.into_iter().map(|checked| match checked?.0 {
            Checked::Topic(..) => of_topics.next().expect("its outcome"),
            Checked::Scope(_) => of_others.next().expect("its outcome"),
            Checked::Done => Ok(()),
        });
        caller.collect(outcomes).await
    }

    fn check_alteration(
        &self,
        caller: &Caller,
        asked: &ConfigAlteration,
        validate_only: bool,
    ) -> Result<Checked, ApiError> {
        self.admit_config_resource(caller, Operation::AlterConfigs, asked.resource)?;
        let mut seen = HashSet::new();
        for edit in &asked.edits {
            let fault = match edit.operation {
                _ if !seen.insert(edit.name) => "is listed twice",
                Set | Append | Subtract if edit.value.is_none() => "has a null value",
                Set | Append | Subtract | Delete => continue,
                Unknown => "has an unknown operation",
            };
            let message = format!("The config {} {fault}", Excerpt(edit.name));
            return Err(ApiError::new(ErrorCode::InvalidRequest, message));
        }
        let (metadata, name) = (self.cluster.metadata(), asked.resource.name);
        Ok(match asked.resource.kind {
            ConfigResourceType::Topic => {
                let topic = metadata.topic(name)?;
                Checked::Topic(topic.clone(), self.edited_config(&metadata, topic, asked)?)
            }
            ConfigResourceType::Broker if name.is_empty() => {
                Checked::Scope(ConfigScope::AllBrokers)
            }
            ConfigResourceType::Broker => Checked::Scope(ConfigScope::Broker(self.config.node_id)),
            ConfigResourceType::Group if name.len() > MAX_GROUP_BYTES => {
                return Err(invalid("The group's name is too long"));
            }
            ConfigResourceType::Group => Checked::Scope(ConfigScope::Group(name.to_owned())),
            ConfigResourceType::BrokerLogger => {
                self.alter_loggers(caller, asked, validate_only)?;
                Checked::Done
            }
            ConfigResourceType::ClientMetrics => {
                if asked.edits.iter().any(|edit| edit.operation != Delete) {
                    return Err(invalid("This broker takes no metrics from clients"));
                }
                Checked::Done
            }
        })
    }

    /// Edits what is set on a group, on this broker or for all brokers.
    fn edit_values(
        &self,
        metadata: &Metadata,
        values: &mut ConfigValues,
        asked: &ConfigAlteration,
    ) -> Result<(), ApiError> {
        if asked.replaces_all {
            values.clear();
        }
        let is_for_all = asked.resource.name.is_empty();
        let mut in_force = None;
        for edit in &asked.edits {
            let (name, value) = (edit.name, edit.value.unwrap_or_default());
            if edit.operation == Delete {
                values.remove(name);
                continue;
            }
            let shared = || dynamic_settings().find(|it| it.0 == name).map(|it| it.1);
            let setting = match asked.resource.kind {
                ConfigResourceType::Group => Some(Setting::among(GROUP_SETTINGS, "group", name)?),
                _ if is_for_all => shared(),
                _ => Setting::find(THROTTLE_SETTINGS, name),
            };
            let mut value_in_force = || {
                let entries = in_force.get_or_insert_with(|| self.entries_of_broker(metadata));
                let entry = entries.iter().find(|it| it.name == name);
                entry.map(|it| it.value.clone())
            };
            let value = match (setting, edit.operation) {
                (Some(setting), Set) => setting.normalize(value)?,
                (Some(setting), other) => {
                    let current = value_in_force().unwrap_or_default();
                    setting.normalize(&setting.edit_list(&current, value, other == Append)?)?
                }
                // Tools write back what they have read.
                (None, Set) if !is_for_all && value_in_force().as_deref() == Some(value) => {
                    continue;
                }
                (None, _) => {
                    let cause = match shared() {
                        Some(_) => "is the same on all brokers; set it with --entity-default",
                        None => "cannot change while a broker runs",
                    };
                    let message = format!("The config {} {cause}", Excerpt(name));
                    return Err(ApiError::new(ErrorCode::InvalidRequest, message));
                }
            };
            values.insert(name.to_owned(), value);
        }
        Ok(())
    }

    pub(super) fn edited_config(
        &self,
        metadata: &Metadata,
        topic: &Topic,
        asked: &ConfigAlteration,
    ) -> Result<TopicConfig, ApiError> {
        let defaults = metadata.configs.topic_defaults(&self.config.topic_defaults);
        let defaults = TopicRecord::defaults(&topic.name, &defaults);
        let mut config = match asked.replaces_all {
            true => TopicConfig::new(),
            false => topic.config.clone(),
        };
        for edit in &asked.edits {
            let value = edit.value.unwrap_or_default();
            match edit.operation {
                Set => config.set_over(edit.name, value, defaults)?,
                Delete => config.unset(edit.name)?,
                other => config.edit_list(edit.name, value, other == Append, defaults)?,
            }
        }
        Ok(config)
    }
}
