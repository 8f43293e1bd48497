//! The partitions that a consumer fetches, and what it has been told of them (KIP-227).
//!
//! A session stays on its connection. A client that reconnects is told that it is gone, and starts
//! another. A fetch without a session is one that lasts for one request and has the id 0.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::messages::{FetchRequest, TopicName};
use uuid::Uuid;

use super::Outcome;
use crate::kafka::Context;
use crate::model::{ApiError, ErrorCode, Offset, TopicId};
use crate::runtime::{Budget, Reservation};

/// What an entry costs, with its part in a fetch that waits.
const ENTRY_BYTES: usize = 448;
const STARTS_SESSION: i32 = 0;
const WANTS_NO_SESSION: i32 = -1;

/// Versions up to 12 name a topic, and later ones give its id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(TopicId),
}

#[derive(Clone)]
pub struct Entry {
    pub topic: TopicRef,
    pub index: i32,
    pub offset: Offset,
    pub max_bytes: usize,
    pub leader_epoch: i32,
    /// The log start, last stable offset and high watermark that the client has.
    told: Option<[Offset; 3]>,
}

#[derive(Default)]
pub struct Session<M = Option<Reservation>> {
    id: i32,
    next_epoch: i32,
    uses_ids: bool,
    entries: Vec<Entry>,
    memory: M,
}

impl<M> Session<M> {
    fn with_memory<N>(self, memory: N) -> Session<N> {
        Session {
            id: self.id,
            next_epoch: self.next_epoch,
            uses_ids: self.uses_ids,
            entries: self.entries,
            memory,
        }
    }
}

impl Session<()> {
    /// `None` if this shard has no room for it.
    pub fn unpack(self, budget: &Rc<Budget>) -> Option<Session> {
        let mut session = self.with_memory(None);
        session.reserve(budget);
        session.is_budgeted().then_some(session)
    }
}

impl Session {
    pub fn pack(self) -> Session<()> {
        self.with_memory(())
    }

    /// The session that `request` continues or starts, with the request's changes.
    pub async fn resume(
        previous: Option<Self>,
        request: FetchRequest,
        context: &Context,
    ) -> Result<Self, ApiError> {
        let (epoch, uses_ids) = (request.session_epoch, context.version >= 13);
        let is_full = matches!(epoch, STARTS_SESSION | WANTS_NO_SESSION);
        let not_found = || ApiError::new(ErrorCode::FetchSessionIdNotFound, "No such session");
        let mut session = match previous.filter(|previous| previous.id == request.session_id) {
            _ if is_full => Self::default(),
            None => return Err(not_found()),
            Some(previous) => previous.check(epoch, uses_ids)?,
        };
        session.uses_ids = uses_ids;
        session.next_epoch = epoch.checked_add(1).unwrap_or(1);
        session.apply(&request, context).await;
        session.reserve(&context.server.memory.sessions);
        if !is_full && !session.is_budgeted() {
            return Err(not_found());
        }
        if epoch == STARTS_SESSION && session.is_budgeted() && !session.entries.is_empty() {
            session.id = fastrand::i32(1..);
        }
        Ok(session)
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn is_budgeted(&self) -> bool {
        self.memory.is_some()
    }

    /// Takes an outcome for each entry, and keeps those that are news to the client.
    /// Partitions that had records go to the back, so that the next fetch favours the others.
    pub fn tell(&mut self, outcomes: Vec<Outcome>) -> Vec<(Entry, Outcome)> {
        let (mut news, mut served) = (Vec::new(), Vec::new());
        let mut outcomes = outcomes.into_iter();
        self.entries.retain_mut(|entry| {
            let Some(outcome) = outcomes.next() else {
                return true;
            };
            let fetched = outcome.as_ref().ok();
            let has_records = fetched.is_some_and(|fetched| fetched.size_bytes > 0);
            let marks = fetched.map(|fetched| fetched.marks);
            let marks = marks.map(|m| [m.log_start, m.last_stable, m.high_watermark]);
            let told = std::mem::replace(&mut entry.told, marks);
            if has_records || marks.is_none() || marks != told {
                news.push((entry.clone(), outcome));
            }
            served.extend(has_records.then(|| entry.clone()));
            !has_records
        });
        self.entries.append(&mut served);
        news
    }

    fn check(self, epoch: i32, uses_ids: bool) -> Result<Self, ApiError> {
        if epoch != self.next_epoch {
            let message = "The session's epoch is another";
            return Err(ApiError::new(ErrorCode::InvalidFetchSessionEpoch, message));
        }
        if uses_ids != self.uses_ids {
            let message = "A session has topic names or topic ids, not both";
            return Err(ApiError::new(ErrorCode::FetchSessionTopicIdError, message));
        }
        Ok(self)
    }

    async fn apply(&mut self, request: &FetchRequest, context: &Context) {
        let uses_ids = self.uses_ids;
        let topic_ref = |name: &TopicName, id: Uuid| match uses_ids {
            true => TopicRef::Id(TopicId(id)),
            false => TopicRef::Name(name.as_str().into()),
        };
        let key = |entry: &Entry| (entry.topic.clone(), entry.index);
        let mut places = HashMap::new();
        if !request.topics.is_empty() {
            places.extend(self.entries.iter().map(key).zip(0..));
        }
        for topic in &request.topics {
            let topic_ref = topic_ref(&topic.topic, topic.topic_id);
            for partition in &topic.partitions {
                let entry = Entry {
                    topic: topic_ref.clone(),
                    index: partition.partition,
                    offset: Offset(partition.fetch_offset),
                    max_bytes: partition.partition_max_bytes.max(0) as usize,
                    leader_epoch: partition.current_leader_epoch,
                    told: None,
                };
                let place = *places.entry(key(&entry)).or_insert(self.entries.len());
                match self.entries.get_mut(place) {
                    Some(known) => {
                        *known = Entry {
                            told: known.told,
                            ..entry
                        }
                    }
                    None => self.entries.push(entry),
                }
                context.pace().await;
            }
        }
        let mut forgotten = HashSet::new();
        for topic in &request.forgotten_topics_data {
            let topic_ref = topic_ref(&topic.topic, topic.topic_id);
            for index in &topic.partitions {
                forgotten.insert((topic_ref.clone(), *index));
                context.pace().await;
            }
        }
        if !forgotten.is_empty() {
            self.entries
                .retain(|entry| !forgotten.contains(&key(entry)));
        }
    }

    fn reserve(&mut self, budget: &Rc<Budget>) {
        let cost = |entry: &Entry| match &entry.topic {
            TopicRef::Name(name) => ENTRY_BYTES + name.len(),
            TopicRef::Id(_) => ENTRY_BYTES,
        };
        let bytes = self.entries.iter().map(cost).sum();
        self.memory = None;
        self.memory = budget
            .try_reserve(bytes)
            .filter(|_| bytes <= budget.capacity());
    }
}
