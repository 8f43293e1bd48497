//! One member of a group, and what it sends and is told while the group rebalances.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_channel::oneshot;

use crate::model::ErrorCode;

/// Who a request says it comes from.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Empty until the coordinator has given one out.
    pub member: String,
    /// The `group.instance.id` of a static member.
    pub instance: Option<String>,
}

/// An assignor that a member supports, with the member's input to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

/// What a member says of itself each time it joins.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
}

pub struct Join {
    pub identity: Identity,
    /// The id that the member gets if it has none.
    pub fresh_id: String,
    pub protocol_type: String,
    pub profile: Profile,
    /// Whether the client can take its id first and join with it second, so that one that gives up
    /// waiting and tries again is not counted twice.
    pub takes_id_first: bool,
    /// Whether the client can be told that it leads and yet must not assign.
    pub can_skip_assignment: bool,
}

#[derive(Debug, PartialEq)]
pub struct Joined {
    pub member: String,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    /// Empty for all but the leader.
    pub members: Vec<MemberSummary>,
    pub skip_assignment: bool,
}

pub struct Sync {
    pub identity: Identity,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// By member id. Only the leader's count.
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Debug, PartialEq)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

#[derive(Debug, PartialEq)]
pub struct MemberSummary {
    pub id: String,
    pub instance: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

/// Where the answer to a request that may have to wait is sent.
pub type Waiter<T> = oneshot::Sender<Result<T, ErrorCode>>;

/// The client may have gone, which only its session timeout decides.
pub fn answer<T>(waiter: Waiter<T>, reply: Result<T, ErrorCode>) {
    waiter.send(reply).ok();
}

pub struct Member {
    pub instance: Option<String>,
    pub profile: Profile,
    pub assignment: Bytes,
    pub joining: Option<Waiter<Joined>>,
    pub syncing: Option<Waiter<Synced>>,
    /// It has not been part of a generation yet.
    pub is_new: bool,
    /// It has not asked for its assignment in this generation.
    pub owes_sync: bool,
    pub session_end: Duration,
}

impl Join {
    /// About how much memory its member takes, less the assignment.
    pub fn size_bytes(&self) -> usize {
        self.profile.size_bytes() + name_bytes(&self.identity.instance, &self.protocol_type)
    }
}

/// The instance's id is also part of the member's, and each member's answers repeat the type.
fn name_bytes(instance: &Option<String>, protocol_type: &str) -> usize {
    2 * instance.as_ref().map_or(0, String::len) + protocol_type.len()
}

impl Protocol {
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.metadata.len()
    }
}

impl Profile {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        let found = self.protocols.iter().find(|known| known.name == protocol);
        found.map(|known| &known.metadata)
    }

    /// About how much memory a member with this profile takes, less its assignment.
    pub fn size_bytes(&self) -> usize {
        // The client's id is also part of the member's.
        let names = 2 * self.client_id.len() + self.client_host.len();
        2 * size_of::<Member>()
            + names
            + self
                .protocols
                .iter()
                .map(Protocol::size_bytes)
                .sum::<usize>()
    }
}

impl Member {
    pub fn new(instance: Option<String>, profile: Profile, now: Duration) -> Self {
        Self {
            instance,
            session_end: now + profile.session_timeout,
            profile,
            assignment: Bytes::new(),
            joining: None,
            syncing: None,
            is_new: false,
            owes_sync: false,
        }
    }

    /// About how much memory it takes, less its assignment.
    pub fn size_bytes(&self, protocol_type: &str) -> usize {
        self.profile.size_bytes() + name_bytes(&self.instance, protocol_type)
    }

    pub fn renew_session(&mut self, now: Duration) {
        self.session_end = now + self.profile.session_timeout;
    }

    /// A member that waits for the coordinator can't send heartbeats, so it needs none.
    pub fn deadline(&self) -> Option<Duration> {
        let waits = self.joining.is_some() || self.syncing.is_some();
        (self.is_new || !waits).then_some(self.session_end)
    }

    pub fn refuse_waiters(&mut self, code: ErrorCode) {
        if let Some(waiter) = self.joining.take() {
            answer(waiter, Err(code));
        }
        if let Some(waiter) = self.syncing.take() {
            answer(waiter, Err(code));
        }
    }

    /// The metadata and the assignment mean something only under a protocol.
    pub fn summary(&self, id: &str, protocol: Option<&str>) -> MemberSummary {
        let metadata = protocol.and_then(|name| self.profile.metadata(name));
        MemberSummary {
            id: id.to_owned(),
            instance: self.instance.clone(),
            client_id: self.profile.client_id.clone(),
            client_host: self.profile.client_host.clone(),
            metadata: metadata.cloned().unwrap_or_default(),
            assignment: protocol.map_or_else(Bytes::new, |_| self.assignment.clone()),
        }
    }
}

/// The topics in a consumer's metadata, if they are at most `limit`. Every version of it starts with them.
pub fn subscribed_topics(mut metadata: &[u8], limit: usize) -> Option<Vec<&str>> {
    let _version = metadata.try_get_i16().ok()?;
    let count = usize::try_from(metadata.try_get_i32().ok()?).ok();
    let count = count.filter(|count| *count <= limit)?;
    let mut topics = Vec::new();
    for _ in 0..count {
        let length = usize::try_from(metadata.try_get_i16().ok()?).ok()?;
        topics.push(str::from_utf8(metadata.split_off(..length)?).ok()?);
    }
    Some(topics)
}
