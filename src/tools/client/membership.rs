//! A member of a consumer group, by the classic protocol and with the `range` assignor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest,
};

use super::cluster::text;
use super::groups::group_id;
use super::{Client, ClientError, Committed, Result, by_topic, check, partition_name};
use crate::model::{ErrorCode, NodeId, PartitionName};

pub(super) const CONSUMER: &str = "consumer";
const ASSIGNOR: &str = "range";
const SESSION: Duration = Duration::from_secs(45);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a rebalance may wait for the other members. It is Java's default.
const REBALANCE: Duration = Duration::from_secs(300);

pub struct Membership {
    client: Client,
    group: String,
    topics: Vec<String>,
    member: String,
    generation: i32,
    beat_at: Instant,
}

impl Membership {
    pub fn new(client: Client, group: &str, topics: &[String]) -> Self {
        Self {
            client,
            group: group.to_owned(),
            topics: topics.to_vec(),
            member: String::new(),
            generation: -1,
            beat_at: Instant::now(),
        }
    }

    /// Takes part in a rebalance, and gives this member's partitions.
    pub fn join(&mut self) -> Result<Vec<PartitionName>> {
        loop {
            let (group, topics) = (&self.group, &self.topics);
            let joined = self.client.with_coordinator(group, |client, node| {
                join_once(client, node, (group, topics), &mut self.member)
            });
            match joined {
                Ok((generation, partitions)) => {
                    (self.generation, self.beat_at) = (generation, Instant::now());
                    return Ok(partitions);
                }
                Err(error) => _ = self.is_still_in(Err(error))?,
            }
        }
    }

    /// Sends a heartbeat if one is due. Says whether the member still has its partitions.
    pub fn keep_alive(&mut self) -> Result<bool> {
        if self.beat_at.elapsed() < HEARTBEAT {
            return Ok(true);
        }
        self.beat_at = Instant::now();
        let request = HeartbeatRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(text(&self.member))
            .with_generation_id(self.generation);
        let outcome = self.client.with_coordinator(&self.group, |client, node| {
            check(client.call_node(node, &request)?.error_code, None, || {
                "a heartbeat was refused".into()
            })
        });
        self.is_still_in(outcome)
    }

    /// Says whether the member still had its partitions, and so could commit.
    pub fn commit(&mut self, offsets: &BTreeMap<PartitionName, Committed>) -> Result<bool> {
        let member = (&*self.member, self.generation);
        let outcome = self.client.commit_as(&self.group, member, offsets);
        self.is_still_in(outcome)
    }

    fn is_still_in(&mut self, outcome: Result<()>) -> Result<bool> {
        use ErrorCode::{
            IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
        };
        match outcome.as_ref().err().and_then(ClientError::code) {
            Some(UnknownMemberId) => self.member.clear(),
            Some(IllegalGeneration | MemberIdRequired | RebalanceInProgress) => {}
            _ => return outcome.map(|()| true),
        }
        Ok(false)
    }
}

/// Spares the group the wait for this member's session. If that fails, the session runs out.
impl Drop for Membership {
    fn drop(&mut self) {
        let request = LeaveGroupRequest::default()
            .with_group_id(group_id(&self.group))
            .with_member_id(text(&self.member));
        self.client.settings.timeout = HEARTBEAT;
        let _ = (self.client)
            .with_coordinator(&self.group, |client, node| client.call_node(node, &request));
    }
}

fn join_once(
    client: &mut Client,
    node: NodeId,
    (group, topics): (&str, &[String]),
    member: &mut String,
) -> Result<(i32, Vec<PartitionName>)> {
    let subject = || format!("cannot join the group {group:?}");
    let subscription = encode(topics, |out, topic| put_string(out, topic));
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text(ASSIGNOR))
        .with_metadata(subscription);
    let request = JoinGroupRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(text(member))
        .with_session_timeout_ms(SESSION.as_millis() as i32)
        .with_rebalance_timeout_ms(REBALANCE.as_millis() as i32)
        .with_protocol_type(text(CONSUMER))
        .with_protocols(vec![protocol]);
    let joined = client.with_node(node, |connection| {
        connection.send(&request)?;
        connection.await_response::<JoinGroupRequest>(REBALANCE)
    })?;
    if !joined.member_id.is_empty() {
        *member = joined.member_id.to_string();
    }
    check(joined.error_code, None, subject)?;
    let request = SyncGroupRequest::default()
        .with_group_id(group_id(group))
        .with_member_id(text(member))
        .with_generation_id(joined.generation_id)
        .with_protocol_type(joined.protocol_type)
        .with_protocol_name(joined.protocol_name)
        .with_assignments(assign_ranges(client, &joined.members)?);
    let synced = client.call_node(node, &request)?;
    check(synced.error_code, None, subject)?;
    Ok((
        joined.generation_id,
        assigned_partitions(&synced.assignment).unwrap_or_default(),
    ))
}

/// Cuts each topic into a run of partitions for each of its subscribers. Only the leader is told of members.
fn assign_ranges(
    client: &mut Client,
    members: &[JoinGroupResponseMember],
) -> Result<Vec<SyncGroupRequestAssignment>> {
    let mut subscribers = BTreeMap::<_, BTreeSet<_>>::new();
    for member in members {
        for topic in decode(&member.metadata, take_string).unwrap_or_default() {
            subscribers
                .entry(topic)
                .or_default()
                .insert(&member.member_id);
        }
    }
    let mut shares = BTreeMap::from_iter(members.iter().map(|it| (&it.member_id, Vec::new())));
    for (topic, subscribers) in subscribers {
        let count = match client.topic(&topic) {
            Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => 0,
            layout => layout?.partitions.len(),
        };
        let subscribers = Vec::from_iter(subscribers);
        for index in 0..count {
            let share = shares
                .entry(subscribers[index * subscribers.len() / count])
                .or_default();
            share.push(partition_name(&topic, index as i32));
        }
    }
    let assignments = shares.into_iter().map(|(member, partitions)| {
        let topics = Vec::from_iter(by_topic(partitions.iter().map(|it| (it, it.index))));
        let assignment = encode(&topics, |out, (topic, indexes)| {
            put_string(out, topic);
            out.put_i32(indexes.len() as i32);
            indexes.iter().for_each(|index| out.put_i32(*index));
        });
        SyncGroupRequestAssignment::default()
            .with_member_id(member.clone())
            .with_assignment(assignment)
    });
    Ok(assignments.collect())
}

pub(super) fn assigned_partitions(assignment: &[u8]) -> Option<Vec<PartitionName>> {
    let topics = decode(assignment, |input| {
        let topic = take_string(input)?;
        take_list(input, |input| {
            Some(partition_name(&topic, input.try_get_i32().ok()?))
        })
    })?;
    Some(topics.concat())
}

/// Version 0 of a subscription or an assignment: a list, and no user data.
fn encode<T>(items: &[T], put: impl Fn(&mut BytesMut, &T)) -> Bytes {
    let mut out = BytesMut::new();
    out.put_i16(0);
    out.put_i32(items.len() as i32);
    items.iter().for_each(|item| put(&mut out, item));
    out.put_i32(-1);
    out.freeze()
}

fn put_string(out: &mut BytesMut, text: &str) {
    out.put_i16(text.len() as i16);
    out.put_slice(text.as_bytes());
}

/// The list that every version starts with. Any member may have written these bytes, and the
/// protocol crate's decoder would allocate whatever length they claim.
fn decode<T>(input: &[u8], take: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    take_list(&mut input.get(2..)?, take)
}

fn take_list<T>(input: &mut &[u8], take: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..input.try_get_i32().ok()?)
        .map(|_| take(input))
        .collect()
}

fn take_string(input: &mut &[u8]) -> Option<String> {
    let length = input.try_get_u16().ok()?;
    String::from_utf8(input.split_off(..length as usize)?.to_vec()).ok()
}
