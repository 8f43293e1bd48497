//! Membership of consumer groups (KIP-848) and share groups (KIP-932).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use regex_lite::Regex;

use super::{MAX_NAME_BYTES, client_host};
use crate::coordinator::groups::modern::{
    AWAY, Assigned, Assignor, Description, Heartbeat, Kind, Matches, Names, Partitions,
};
use crate::coordinator::groups::{Beat, GroupCoordinator, Groups};
use crate::model::{ApiError, ErrorCode, Excerpt, FormatLevel, TopicId, whole_name_pattern};
use crate::security::{Operation, Resource};
use crate::service::{Caller, GROUP_VERSION, SHARE_VERSION, Service, invalid};

/// A member that waits for others to give partitions up asks this many times as often.
const HURRY: u32 = 10;
/// Room for about 2,000 characters. A topic's name is short, so a match stays quick.
const MAX_PATTERN_BYTES: usize = 64 << 10;

/// What a member sends. [`Heartbeat`] explains the fields.
#[derive(Default)]
pub struct HeartbeatRequest<'a> {
    /// `None` has the coordinator choose an id for a member that joins.
    pub member: Option<&'a str>,
    pub epoch: i32,
    pub instance: Option<&'a str>,
    pub rack: Option<&'a str>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<Vec<&'a str>>,
    pub pattern: Option<&'a str>,
    pub assignor: Option<&'a str>,
    pub owned: Option<Partitions>,
}

pub struct HeartbeatReply {
    pub member: Arc<str>,
    pub assigned: Assigned,
    pub interval: Duration,
}

/// A group, and the names of the topics in its assignments that still exist.
pub struct Described {
    pub group: Description,
    pub topics: BTreeMap<TopicId, Arc<str>>,
}

impl HeartbeatRequest<'_> {
    fn is_only_a_subscription(&self) -> bool {
        let subscribes = self.topics.is_some() || self.pattern.is_some();
        let says_more = self.rebalance_timeout.is_some() || self.owned.is_some();
        self.member.is_some() && subscribes && !says_more
    }

    fn check(&self, kind: Kind) -> Result<(), ApiError> {
        let names = [self.member, self.instance, self.rack]
            .into_iter()
            .flatten();
        let is_consumer = kind == Kind::Consumer;
        let cause = match self.epoch {
            _ if names.clone().any(|it| it.trim().is_empty()) => {
                "A member id, instance id or rack can't be empty"
            }
            _ if names.clone().any(|it| it.len() > MAX_NAME_BYTES) => {
                "A member id, instance id or rack is too long"
            }
            // librdkafka sends this if it subscribes again while it leaves. It would not outlive Kafka's error.
            0 if is_consumer && self.is_only_a_subscription() => {
                let message = "The member has left, and must join with all its fields";
                return Err(ApiError::new(ErrorCode::FencedMemberEpoch, message));
            }
            0 if is_consumer && self.rebalance_timeout.is_none() => {
                "A member that joins must give its rebalance timeout"
            }
            0 if is_consumer && self.owned.as_ref().is_none_or(|it| !it.is_empty()) => {
                "A member that joins must give an empty list of partitions"
            }
            0 if is_consumer && self.topics.is_none() && self.pattern.is_none() => {
                "A member that joins must give topics or a pattern"
            }
            0 if !is_consumer && self.topics.as_ref().is_none_or(Vec::is_empty) => {
                "A member that joins must give topics"
            }
            AWAY if self.instance.is_none() => "Only a static member can leave for a while",
            ..AWAY => "The member's epoch is invalid",
            ..0 | 1.. if self.member.is_none() => "The member id can't be empty",
            _ => return Ok(()),
        };
        Err(invalid(cause))
    }
}

fn compile(pattern: &str) -> Result<Regex, ApiError> {
    whole_name_pattern(pattern, MAX_PATTERN_BYTES)
}

fn assignor(name: &str) -> Result<Assignor, ApiError> {
    Assignor::named(name).ok_or_else(|| {
        let message = format!(
            "There is no assignor {}; use uniform or range",
            Excerpt(name)
        );
        ApiError::new(ErrorCode::UnsupportedAssignor, message)
    })
}

impl Service {
    pub async fn modern_heartbeat(
        &self,
        caller: &Caller,
        (kind, group): (Kind, &str),
        request: HeartbeatRequest<'_>,
    ) -> Result<HeartbeatReply, ApiError> {
        self.admit_modern(caller, Operation::Read, (kind, group))?;
        let metadata = self.cluster.metadata();
        let config = metadata.configs.group(group);
        let (session_timeout, interval) = match kind {
            Kind::Consumer => (
                config.consumer_session_timeout,
                config.consumer_heartbeat_interval,
            ),
            Kind::Share => (
                config.share_session_timeout,
                config.share_heartbeat_interval,
            ),
        };
        let beat = self.read_heartbeat(caller, (kind, session_timeout), request);
        let (beat, version) = (Arc::new(beat.await?), metadata.version.0);
        if group.trim().is_empty() {
            return Err(invalid("The group id can't be empty"));
        }
        let sent = beat.clone();
        let first = self.ask_about(group, async move |at, id| {
            at.modern_heartbeat(id, &sent, version).await
        });
        let assigned = match first.await? {
            Beat::Answered(assigned) => assigned,
            Beat::Unresolved(pattern) => {
                let matches = self.match_topics(caller, compile(&pattern)?).await;
                let sent = beat.clone();
                let second = self.ask_about(group, async move |at, id| {
                    at.resume_heartbeat(id, &sent, (pattern, matches)).await
                });
                second.await?
            }
        };
        Ok(HeartbeatReply {
            member: beat.member.clone(),
            interval: if assigned.is_waiting {
                interval / HURRY
            } else {
                interval
            },
            assigned,
        })
    }

    /// Refused whole if the caller may not know of a topic that is assigned.
    pub async fn describe_modern_group(
        &self,
        caller: &Caller,
        (kind, group): (Kind, &str),
    ) -> Result<Described, ApiError> {
        self.admit_modern(caller, Operation::Describe, (kind, group))?;
        if group.is_empty() {
            return Err(ApiError::new(
                ErrorCode::InvalidGroupId,
                "The group id can't be empty",
            ));
        }
        let group = self.ask_about(group, async move |at, id| {
            at.describe_modern(id, kind).await
        });
        let (group, metadata, mut topics) =
            (group.await?, self.cluster.metadata(), BTreeMap::new());
        for key in group
            .members
            .iter()
            .flat_map(|it| it.assigned.iter().chain(&it.target))
        {
            if !topics.contains_key(&key.topic)
                && let Ok(topic) = metadata.topic_by_id(key.topic)
            {
                let allowed =
                    self.authorize(caller, Operation::Describe, Resource::Topic(&topic.name));
                let message = "The group has topics that the client may not describe";
                allowed.map_err(|error| ApiError::new(error.code, message))?;
                topics.insert(topic.id, topic.name.clone());
            }
            caller.pace().await;
        }
        Ok(Described { group, topics })
    }

    /// Refuses a kind of group that is not turned on, and authorises the use of this one.
    pub(super) fn admit_modern(
        &self,
        caller: &Caller,
        operation: Operation,
        (kind, group): (Kind, &str),
    ) -> Result<(), ApiError> {
        let (feature, name) = match kind {
            Kind::Consumer => (GROUP_VERSION, "The consumer group protocol"),
            Kind::Share => (SHARE_VERSION, "A share group"),
        };
        self.cluster
            .require_format_level(FormatLevel::SECOND, name)?;
        if feature.level(&self.cluster.metadata()) == 0 {
            let message = format!(
                "{name} needs the feature {}, which is turned off",
                feature.name
            );
            return Err(ApiError::new(ErrorCode::UnsupportedVersion, message));
        }
        self.authorize(caller, operation, Resource::Group(group))?;
        match group.len() <= MAX_NAME_BYTES {
            true => Ok(()),
            false => Err(ApiError::new(
                ErrorCode::InvalidGroupId,
                "The group id is too long",
            )),
        }
    }

    /// [`Groups::ask`], for work whose errors have messages.
    pub(super) async fn ask_about<T: Send + 'static>(
        &self,
        group: &str,
        work: impl AsyncFnOnce(&GroupCoordinator, &str) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let asked = Groups::ask(&self.shard, group, async move |at, id| {
            Ok(work(at, id).await)
        });
        let absent =
            |code| ApiError::new(code, "This broker can't coordinate the group at present");
        asked.await.map_err(absent)?
    }

    async fn read_heartbeat(
        &self,
        caller: &Caller,
        (kind, session_timeout): (Kind, Duration),
        request: HeartbeatRequest<'_>,
    ) -> Result<Heartbeat, ApiError> {
        let mut names = Names::new();
        for &name in request.topics.iter().flatten() {
            self.authorize(caller, Operation::Describe, Resource::Topic(name))?;
            if name.len() > MAX_NAME_BYTES {
                return Err(invalid("A topic's name is too long"));
            }
            names.insert(name.to_owned());
            caller.pace().await;
        }
        request.check(kind)?;
        request.pattern.map(compile).transpose()?;
        let fresh_id = || uuid::Uuid::new_v4().to_string().into();
        Ok(Heartbeat {
            kind,
            member: request.member.map_or_else(fresh_id, Arc::from),
            epoch: request.epoch,
            instance: request.instance.map(Arc::from),
            rack: request.rack.map(str::to_owned),
            client_id: caller.client_id.clone(),
            client_host: client_host(caller),
            session_timeout,
            rebalance_timeout: request.rebalance_timeout,
            topics: request.topics.map(|_| Arc::new(names)),
            pattern: request.pattern.map(Arc::from),
            assignor: request.assignor.map(assignor).transpose()?,
            owned: request.owned,
        })
    }

    /// Leaves out the topics that the caller may not know of.
    async fn match_topics(&self, caller: &Caller, pattern: Regex) -> Matches {
        let (metadata, mut topics) = (self.cluster.metadata(), Names::new());
        for name in metadata.topics().map(|topic| &*topic.name) {
            if pattern.is_match(name)
                && self.may(caller, Operation::Describe, Resource::Topic(name))
            {
                topics.insert(name.to_owned());
            }
            caller.pace().await;
        }
        Matches {
            topics: Arc::new(topics),
            version: metadata.version.0,
        }
    }
}
