//! Alters the configs of topics.

use std::collections::HashSet;
use std::sync::Arc;

use self::ConfigOperation::*;
use super::{Caller, ConfigResource, ConfigResourceType, Service, invalid};
use crate::cluster::{Topic, TopicRecord};
use crate::model::{ApiError, ErrorCode, Excerpt, TopicConfig};
use crate::security::Operation;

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
            Ok(self
                .check_alteration(caller, &asked)?
                .map(|planned| (asked, planned)))
        });
        let checked = caller.collect(checked).await;
        let outcomes = self.plan_each(caller, validate_only, checked, |metadata, planner, it| {
            let Some((asked, (seen, config))) = it else {
                return Ok(());
            };
            let topic = metadata.topic(asked.resource.name)?;
            match Arc::ptr_eq(topic, seen) {
                true => planner.configure(topic, config.clone()),
                false => planner.configure(topic, self.edited_config(topic, asked)?),
            }
        });
        outcomes.await
    }

    /// Gives the topic as it is and the configs that it is to have, unless nothing is to be done.
    fn check_alteration(
        &self,
        caller: &Caller,
        asked: &ConfigAlteration,
    ) -> Result<Option<(Arc<Topic>, TopicConfig)>, ApiError> {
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
        if asked.resource.kind != ConfigResourceType::Topic {
            return self.check_unchanged(asked).map(|()| None);
        }
        let topic = self.cluster.metadata().topic(asked.resource.name)?.clone();
        let config = self.edited_config(&topic, asked)?;
        Ok(Some((topic, config)))
    }

    /// Only topics have configs that can change. But tools write back what they have read, and
    /// Kafka's reassignment tool deletes its throttles when it is done, whether or not it set any.
    fn check_unchanged(&self, asked: &ConfigAlteration) -> Result<(), ApiError> {
        let in_force = self.fixed_configs(asked.resource);
        let is_in_force = |edit: &ConfigEdit| {
            let mut entries = in_force.iter();
            entries.any(|it| it.name == edit.name && Some(&*it.value) == edit.value)
        };
        let changes_nothing = |edit: &ConfigEdit| {
            edit.operation == Delete || (edit.operation == Set && is_in_force(edit))
        };
        if asked.edits.iter().all(changes_nothing) {
            return Ok(());
        }
        Err(invalid(match asked.resource.kind {
            ConfigResourceType::Broker => {
                "A broker's configs are set when it starts, in its file or flags"
            }
            _ => "Only the configs of topics can be altered",
        }))
    }

    fn edited_config(
        &self,
        topic: &Topic,
        asked: &ConfigAlteration,
    ) -> Result<TopicConfig, ApiError> {
        let defaults = TopicRecord::defaults(&topic.name, &self.config.topic_defaults);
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
