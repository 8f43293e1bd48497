//! Consumer groups and their committed offsets, seen from outside.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest,
    FindCoordinatorRequest, GroupId, ListGroupsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use serde::Serialize;

use super::admin::silent;
use super::cluster::text;
use super::membership::{CONSUMER, assigned_partitions};
use super::{Client, Result, by_topic, check, partition_name};
use crate::model::{ErrorCode, NodeId, Offset, PartitionName};

#[derive(Serialize)]
pub struct ListedGroup {
    pub name: String,
    pub state: String,
    /// `classic`, `consumer`, `share` or `streams`.
    #[serde(rename = "type")]
    pub kind: String,
    pub protocol_type: String,
    pub coordinator: NodeId,
}

pub struct GroupDescription {
    pub state: String,
    pub assignor: String,
    pub coordinator: NodeId,
    pub members: Vec<GroupMember>,
}

pub struct GroupMember {
    pub id: String,
    pub client_id: String,
    pub host: String,
    pub partitions: Vec<PartitionName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Committed {
    pub offset: Offset,
    pub metadata: String,
}

impl Committed {
    pub fn at(offset: Offset) -> Self {
        let metadata = String::new();
        Self { offset, metadata }
    }
}

impl Client {
    /// By name.
    pub fn groups(&mut self) -> Result<Vec<ListedGroup>> {
        let mut groups = self.retry(|client| {
            let mut groups = Vec::new();
            for node in client.nodes()? {
                let answer = client.call_node(node.id, &ListGroupsRequest::default())?;
                check(answer.error_code, None, || {
                    format!("node {} does not list its groups", node.id)
                })?;
                groups.extend(answer.groups.iter().map(|it| ListedGroup {
                    name: it.group_id.to_string(),
                    state: it.group_state.to_string(),
                    kind: if it.group_type.is_empty() {
                        "classic".into()
                    } else {
                        it.group_type.to_lowercase()
                    },
                    protocol_type: it.protocol_type.to_string(),
                    coordinator: node.id,
                }));
            }
            Ok(groups)
        })?;
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        groups.dedup_by(|a, b| a.name == b.name);
        Ok(groups)
    }

    /// `None` if there is no such group.
    pub fn describe_group(&mut self, group: &str) -> Result<Option<GroupDescription>> {
        self.with_coordinator(group, |client, node| {
            match client.describe_classic(node, group)? {
                None if client.offers::<ConsumerGroupDescribeRequest>(node)? => {
                    client.describe_by_new_protocol(node, group)
                }
                found => Ok(found),
            }
        })
    }

    fn describe_classic(
        &mut self,
        coordinator: NodeId,
        group: &str,
    ) -> Result<Option<GroupDescription>> {
        let request = DescribeGroupsRequest::default().with_groups(vec![group_id(group)]);
        let found = self.call_node(coordinator, &request)?.groups.pop();
        let found = found.ok_or_else(|| silent(group))?;
        if !exists(group, found.error_code, found.error_message.as_deref())?
            || &*found.group_state == "Dead"
        {
            return Ok(None);
        }
        let members = found.members.iter().map(|member| GroupMember {
            id: member.member_id.to_string(),
            client_id: member.client_id.to_string(),
            host: member.client_host.to_string(),
            partitions: match &*found.protocol_type {
                CONSUMER => assigned_partitions(&member.member_assignment).unwrap_or_default(),
                _ => Vec::new(),
            },
        });
        Ok(Some(GroupDescription {
            state: found.group_state.to_string(),
            assignor: found.protocol_data.to_string(),
            coordinator,
            members: members.collect(),
        }))
    }

    fn describe_by_new_protocol(
        &mut self,
        coordinator: NodeId,
        group: &str,
    ) -> Result<Option<GroupDescription>> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group_id(group)]);
        let found = self.call_node(coordinator, &request)?.groups.pop();
        let found = found.ok_or_else(|| silent(group))?;
        let is_disabled = found.error_code == ErrorCode::UnsupportedVersion.code();
        if is_disabled || !exists(group, found.error_code, found.error_message.as_deref())? {
            return Ok(None);
        }
        let members = found.members.iter().map(|member| {
            let topics = member.assignment.topic_partitions.iter();
            let partitions = topics.flat_map(|it| {
                it.partitions
                    .iter()
                    .map(|index| partition_name(&it.topic_name, *index))
            });
            GroupMember {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                partitions: partitions.collect(),
            }
        });
        Ok(Some(GroupDescription {
            state: found.group_state.to_string(),
            assignor: found.assignor_name.to_string(),
            coordinator,
            members: members.collect(),
        }))
    }

    pub fn committed(&mut self, group: &str) -> Result<BTreeMap<PartitionName, Committed>> {
        let request = OffsetFetchRequest::default()
            .with_group_id(group_id(group))
            .with_topics(None);
        let subject = || format!("cannot read the offsets of the group {group:?}");
        self.with_coordinator(group, |client, node| {
            let (answer, mut offsets) = (client.call_node(node, &request)?, BTreeMap::new());
            if answer.error_code != ErrorCode::GroupIdNotFound.code() {
                check(answer.error_code, None, subject)?;
            }
            for topic in answer.topics {
                for it in topic.partitions {
                    check(it.error_code, None, subject)?;
                    let committed = Committed {
                        offset: Offset(it.committed_offset),
                        metadata: it.metadata.unwrap_or_default().to_string(),
                    };
                    if it.committed_offset >= 0 {
                        offsets.insert(partition_name(&topic.name, it.partition_index), committed);
                    }
                }
            }
            Ok(offsets)
        })
    }

    /// Commits for a group that has no members.
    pub fn commit(
        &mut self,
        group: &str,
        offsets: &BTreeMap<PartitionName, Committed>,
    ) -> Result<()> {
        self.commit_as(group, ("", -1), offsets)
    }

    pub(super) fn commit_as(
        &mut self,
        group: &str,
        (member, generation): (&str, i32),
        offsets: &BTreeMap<PartitionName, Committed>,
    ) -> Result<()> {
        let partitions = offsets.iter().map(|(name, it)| {
            let partition = OffsetCommitRequestPartition::default()
                .with_partition_index(name.index)
                .with_committed_offset(it.offset.0)
                .with_committed_metadata(Some(text(&it.metadata)));
            (name, partition)
        });
        let topics = by_topic(partitions).map(|(name, all)| {
            OffsetCommitRequestTopic::default()
                .with_name(name)
                .with_partitions(all)
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(group_id(group))
            .with_member_id(text(member))
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        self.with_coordinator(group, |client, node| {
            for topic in client.call_node(node, &request)?.topics {
                for it in topic.partitions {
                    let name = partition_name(&topic.name, it.partition_index);
                    check(it.error_code, None, || {
                        format!("the group {group:?} cannot commit on {name}")
                    })?;
                }
            }
            Ok(())
        })
    }

    pub fn delete_group(&mut self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![group_id(group)]);
        self.with_coordinator(group, |client, node| {
            let result = client.call_node(node, &request)?.results.pop();
            let code = result.ok_or_else(|| silent(group))?.error_code;
            check(code, None, || format!("cannot delete the group {group:?}"))
        })
    }

    /// Runs `attempt` on the group's coordinator, and again while that moves or loads.
    pub(super) fn with_coordinator<T>(
        &mut self,
        group: &str,
        mut attempt: impl FnMut(&mut Self, NodeId) -> Result<T>,
    ) -> Result<T> {
        let request = FindCoordinatorRequest::default().with_key(text(group));
        self.retry(|client| {
            let found = client.call_any(&request)?;
            check(found.error_code, None, || {
                format!("cannot find the coordinator of the group {group:?}")
            })?;
            let node = NodeId(found.node_id.0);
            if client.address(node).is_err() {
                client.layouts_once(Some(&[]))?;
            }
            attempt(client, node)
        })
    }
}

pub(super) fn group_id(name: &str) -> GroupId {
    GroupId(text(name))
}

fn exists(group: &str, code: i16, message: Option<&str>) -> Result<bool> {
    if code == ErrorCode::GroupIdNotFound.code() {
        return Ok(false);
    }
    check(code, message, || {
        format!("cannot describe the group {group:?}")
    })
    .map(|()| true)
}
