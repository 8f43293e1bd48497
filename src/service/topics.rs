//! Creates, grows and deletes topics.
//!
//! A request is checked item by item, and what passes is stored in waves of one change each.
//! Each item gets an outcome, in order. One that comes as an error keeps that error.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::bulk::in_waves;
use super::{Caller, Service, invalid, listed_twice};
use crate::cluster::{Change, Layout, Metadata, Topic, TopicRecord};
use crate::model::{
    ApiError, ErrorCode, Excerpt, METADATA_TOPIC, NodeId, TopicConfig, TopicId, is_internal_topic,
    validate_topic_name,
};
use crate::security::{Operation, Resource};

/// Kafka's response repeats every config of every topic, so this bounds its size.
const MAX_TOPICS_PER_REQUEST: usize = 5_000;

pub struct NewTopic<'a> {
    pub name: &'a str,
    /// Of a config that is listed twice, the last value counts. `None` is refused.
    pub configs: Vec<(&'a str, Option<&'a str>)>,
    /// An error here is reported only if nothing else is wrong.
    pub layout: Result<Layout, ApiError>,
}

pub struct NewPartitions<'a> {
    pub topic: &'a str,
    /// How many the topic is to have, with those that it has.
    pub total: i32,
    /// The replicas of each new one. With `None` the broker chooses.
    pub assigned: Option<Vec<Vec<NodeId>>>,
}

#[derive(Clone, Copy)]
pub enum TopicSelector<'a> {
    Name(&'a str),
    Id(TopicId),
}

impl Service {
    pub async fn create_topics<'a>(
        &self,
        caller: &Caller,
        topics: impl ExactSizeIterator<Item = Result<NewTopic<'a>, ApiError>>,
        validate_only: bool,
    ) -> Vec<Result<TopicRecord, ApiError>> {
        let count = topics.len();
        let checked = topics.map(|topic| {
            let topic = topic?;
            if topic.name == METADATA_TOPIC {
                return Err(invalid("The name of the metadata log is reserved"));
            }
            self.authorize_creation(caller, topic.name)?;
            if count > MAX_TOPICS_PER_REQUEST {
                let message =
                    format!("One request may create at most {MAX_TOPICS_PER_REQUEST} topics");
                return Err(ApiError::new(ErrorCode::PolicyViolation, message));
            }
            self.check_new_name(topic.name)?;
            Ok((topic.name, self.first_config(&topic)?, topic.layout?))
        });
        let checked = caller.collect(checked).await;
        let created = self.plan_each(caller, validate_only, checked, |_, planner, it| {
            let (name, config, layout) = it;
            planner.create(name, layout.clone(), config.clone())
        });
        created.await
    }

    /// Creates, with the broker's defaults, those of the named topics that do not exist. Gives for
    /// each name why it could not, or `None` if nothing was done.
    pub(super) async fn create_missing_topics(
        &self,
        caller: &Caller,
        names: &[Option<&str>],
    ) -> Option<Vec<Option<ErrorCode>>> {
        let is_missing = |metadata: &Metadata, name: &str| {
            metadata.topic(name).is_err()
                && self.may(caller, Operation::Describe, Resource::Topic(name))
        };
        let metadata = self.cluster.metadata();
        let missing = Vec::from_iter(
            names
                .iter()
                .flatten()
                .filter(|it| is_missing(&metadata, it)),
        );
        if missing.is_empty() {
            return None;
        }
        for name in missing.into_iter().filter(|name| is_internal_topic(name)) {
            if self.authorize_creation(caller, name).is_ok() {
                // If this fails, the topic is reported as unknown, and the client asks again.
                drop(self.cluster.internal_topic(name).await);
            }
        }
        let layout = Layout::Spread {
            partitions: None,
            replicas: None,
        };
        let planned = self.plan_audited(caller, false, |metadata, planner| {
            let create = |name: &Option<&str>| {
                let name = name.filter(|it| is_missing(metadata, it) && !is_internal_topic(it))?;
                let allowed = self.authorize_creation(caller, name);
                let created =
                    allowed.and_then(|()| planner.create(name, layout.clone(), TopicConfig::new()));
                created.err().map(|error| error.code)
            };
            names.iter().map(create).collect()
        });
        planned.await.ok()
    }

    fn authorize_creation(&self, caller: &Caller, name: &str) -> Result<(), ApiError> {
        match self.may(caller, Operation::Create, Resource::Cluster) {
            true => Ok(()),
            false => self.authorize(caller, Operation::Create, Resource::Topic(name)),
        }
    }

    /// It comes first, since a program that makes sure of a topic goes on if that exists already.
    fn check_new_name(&self, name: &str) -> Result<(), ApiError> {
        if self.cluster.metadata().topic(name).is_ok() {
            let message = format!("Topic '{name}' already exists.");
            return Err(ApiError::new(ErrorCode::TopicAlreadyExists, message));
        }
        if is_internal_topic(name) {
            return Err(invalid("The broker creates its internal topics itself"));
        }
        validate_topic_name(name)
    }

    fn first_config(&self, topic: &NewTopic) -> Result<TopicConfig, ApiError> {
        let (mut values, mut config) = (BTreeMap::new(), TopicConfig::new());
        for &(name, value) in &topic.configs {
            let value = value.ok_or_else(|| {
                let message = format!("The config {} has a null value", Excerpt(name));
                ApiError::new(ErrorCode::InvalidConfig, message)
            })?;
            values.insert(name, value);
        }
        for (name, value) in values {
            config.set_over(name, value, &self.config.topic_defaults)?;
        }
        Ok(config)
    }

    pub async fn create_partitions<'a>(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = Result<NewPartitions<'a>, ApiError>>,
        validate_only: bool,
    ) -> Vec<Result<(), ApiError>> {
        let checked = asked.map(|asked| {
            let asked = asked?;
            self.topic(
                caller,
                &self.cluster.metadata(),
                Operation::Alter,
                asked.topic,
            )?;
            Ok(asked)
        });
        let checked = caller.collect(checked).await;
        let grown = self.plan_each(caller, validate_only, checked, |metadata, planner, it| {
            planner.grow(metadata.topic(it.topic)?, it.total, it.assigned.clone())
        });
        grown.await
    }

    /// Gives each topic as it last was.
    pub async fn delete_topics(
        &self,
        caller: &Caller,
        asked: &[Result<TopicSelector<'_>, ApiError>],
    ) -> Vec<Result<Arc<Topic>, ApiError>> {
        let metadata = self.cluster.metadata();
        let found = asked
            .iter()
            .map(|it| self.deletable(caller, &metadata, it.clone()?));
        let found = caller.collect(found).await;
        // One may be named both by its name and by its id.
        let mentions = caller
            .count_mentions(found.iter().flatten().map(|topic| topic.id))
            .await;
        let once = |topic: Arc<Topic>| match mentions[&topic.id] {
            1 => Ok(topic),
            _ => Err(listed_twice()),
        };
        let found = found.into_iter().map(|it| it.and_then(once)).collect();
        let delete = async |wave: &[&Arc<Topic>]| {
            let deleted = self.cluster.update(|metadata| {
                let present = wave.iter().map(|it| metadata.topic_by_id(it.id).cloned());
                let present: Vec<_> = present.collect();
                let names = present.iter().flatten().map(|it| it.name.to_string());
                Ok((names.map(Change::DeleteTopic).collect(), present))
            });
            Ok(deleted.await?)
        };
        let outcomes = asked.iter().zip(in_waves(caller, found, delete).await);
        let outcomes = outcomes.map(|(asked, outcome)| {
            // Another request was first. A caller that gave the name knows nothing of ids.
            let topic = outcome.map_err(|error| match (error.code, asked) {
                (ErrorCode::UnknownTopicId, Ok(TopicSelector::Name(_))) => {
                    ApiError::new(ErrorCode::UnknownTopicOrPartition, "The topic is gone")
                }
                _ => error,
            })?;
            self.audit_change(
                caller,
                "delete_topic",
                &topic.name,
                format!("id={}", topic.id),
            );
            Ok(topic)
        });
        caller.collect(outcomes).await
    }

    fn deletable(
        &self,
        caller: &Caller,
        metadata: &Metadata,
        asked: TopicSelector,
    ) -> Result<Arc<Topic>, ApiError> {
        let authorize =
            |operation, name| match self.may(caller, Operation::Delete, Resource::Cluster) {
                true => Ok(()),
                false => self.authorize(caller, operation, Resource::Topic(name)),
            };
        let topic = match asked {
            TopicSelector::Name(name) => {
                authorize(Operation::Describe, name)?;
                metadata.topic(name)?
            }
            TopicSelector::Id(id) => metadata.topic_by_id(id)?,
        };
        authorize(Operation::Delete, &topic.name)?;
        match topic.is_internal() {
            true => Err(invalid("An internal topic cannot be deleted")),
            false => Ok(topic.clone()),
        }
    }

    /// The name that goes with an id, if the caller may know it.
    pub fn topic_name<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        id: TopicId,
    ) -> Option<&'a str> {
        let name = &*metadata.topic_by_id(id).ok()?.name;
        self.may(caller, Operation::Describe, Resource::Topic(name))
            .then_some(name)
    }
}
