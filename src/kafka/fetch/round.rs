//! Splits a fetch over the shards, within the memory that the connection's shard has for it.
//!
//! Room is reserved before anything is read, and kept until the response has been written.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::select_all;

use super::read::{self, Ask, Order};
use super::session::{Entry, TopicRef};
use super::{Outcome, Terms};
use crate::cluster::{Metadata, Topic};
use crate::kafka::Context;
use crate::model::{ApiError, ShardId};
use crate::partition::Partitions;
use crate::runtime::Reservation;
use crate::security::{Operation, Resource};

/// What a fetch that was woken reads at once. If there is more, the next fetch gets it.
const WOKEN_BYTES: usize = 256 << 10;

pub struct Plan {
    /// For each entry, the group that asks for it.
    places: Vec<Result<usize, ApiError>>,
    groups: Vec<Group>,
    terms: Terms,
    /// Whether the shards may read less than the partitions' limits add up to.
    is_rationed: bool,
    reserved_bytes: usize,
    /// Where each shard starts. It moves only if our limit cuts the response short of the client's.
    first: usize,
}

struct Group {
    shard: ShardId,
    asks: Arc<[Ask]>,
    /// This shard's part of the response.
    max_bytes: usize,
}

/// What the shards have answered, by group.
pub struct Round {
    outcomes: Vec<Vec<Outcome>>,
    memory: Reservation,
}

/// What one shard read when it was woken.
pub struct News {
    group: usize,
    outcomes: Vec<Outcome>,
    memory: Reservation,
}

impl Plan {
    pub fn new(context: &Context, entries: &[Entry], terms: Terms) -> Self {
        let metadata = context.cluster().metadata();
        let mut by_shard: Vec<(ShardId, Vec<Ask>)> = Vec::new();
        let mut largest_batch = 0;
        let mut place = |entry: &Entry| {
            let topic = find_topic(context, &metadata, &entry.topic)?;
            let (shard, key) = context.cluster().route(topic, entry.index)?;
            largest_batch = largest_batch.max(topic.log_config.max_message_bytes);
            let known = by_shard.iter().position(|(known, _)| *known == shard);
            let group = known.unwrap_or_else(|| {
                by_shard.push((shard, Vec::new()));
                by_shard.len() - 1
            });
            by_shard[group].1.push(Ask {
                key,
                offset: entry.offset,
                max_bytes: entry.max_bytes,
                leader_epoch: entry.leader_epoch,
            });
            Ok(group)
        };
        let places: Vec<_> = entries.iter().map(&mut place).collect();

        let wanted_of = |asks: &[Ask]| asks.iter().map(|ask| ask.max_bytes).sum::<usize>();
        let wanted: usize = by_shard.iter().map(|(_, asks)| wanted_of(asks)).sum();
        let ceiling = context.front.memory.fetched.capacity() / 3;
        let max_bytes = wanted.min(terms.max_bytes).min(ceiling);
        let groups = by_shard.into_iter().map(|(shard, asks)| Group {
            shard,
            max_bytes: scale(wanted_of(&asks), max_bytes, wanted),
            asks: asks.into(),
        });
        let groups: Vec<_> = groups.collect();
        let fetches = &context.fetch.fetches;
        fetches.set(fetches.get().wrapping_add(1));
        Self {
            reserved_bytes: max_bytes.max(largest_batch * groups.len()).min(ceiling),
            first: if max_bytes == ceiling {
                fetches.get()
            } else {
                0
            },
            places,
            groups,
            terms,
            is_rationed: max_bytes < wanted,
        }
    }

    /// Reads what there is now.
    pub async fn read(&self, context: &Context) -> Round {
        let mut memory = context
            .front
            .memory
            .fetched
            .reserve(self.reserved_bytes)
            .await;
        let calls = self.groups.iter().map(|group| {
            let order = self.order(group, group.max_bytes);
            let read = move |partitions| read::read(partitions, order);
            context.shard().call(group.shard, read)
        });
        let mut outcomes = Vec::with_capacity(self.groups.len());
        for call in calls.collect::<Vec<_>>() {
            outcomes.push(call.await);
        }
        memory.resize(outcomes.iter().map(|group| size_of(group)).sum());
        Round { outcomes, memory }
    }

    /// Waits until a partition has changed since `round`. While memory is plentiful, some is held
    /// during the wait, so that the shard that wakes can send its records at once.
    pub async fn await_change(&self, context: &Context, round: &Round) -> Option<News> {
        let budget = &context.front.memory.fetched;
        let is_plentiful = budget.used() + WOKEN_BYTES <= budget.capacity() / 2;
        let memory = is_plentiful.then(|| budget.try_reserve(WOKEN_BYTES));
        let memory = memory.flatten().filter(|_| self.terms.min_bytes <= 1);
        let reads = memory.is_some();
        let calls = self.groups.iter().zip(&round.outcomes);
        let calls = calls.map(|(group, outcomes)| {
            let order = self.order(group, group.max_bytes.min(WOKEN_BYTES));
            let seen = outcomes.iter().flatten().map(|fetched| fetched.marks);
            let seen = seen.map(|marks| marks.limit(order.committed_only));
            let seen = seen.collect();
            let wait = async move |partitions: Rc<Partitions>| {
                read::await_change(&partitions, &order, seen).await;
                match reads {
                    true => read::read(partitions, order).await,
                    false => Vec::new(),
                }
            };
            context.shard().call(group.shard, wait)
        });
        if self.groups.is_empty() {
            return pending().await;
        }
        let (outcomes, group, _) = select_all(calls).await;
        memory.map(|memory| News {
            group,
            outcomes,
            memory,
        })
    }

    fn order(&self, group: &Group, max_bytes: usize) -> Order {
        Order {
            asks: group.asks.clone(),
            max_bytes,
            first: self.first,
            committed_only: self.terms.committed_only,
        }
    }
}

impl Round {
    /// Whether to answer now: there is an error, or `min_bytes`, or as much as will ever fit.
    pub fn is_enough(&self, plan: &Plan) -> bool {
        let has_error = plan.places.iter().any(Result::is_err)
            || self.outcomes.iter().flatten().any(Result::is_err);
        // A shard that was given less than its asks add up to may be unable to reach `min_bytes`.
        let is_filled = |(group, outcomes): (&Group, &Vec<Outcome>)| {
            group.max_bytes < plan.terms.min_bytes.saturating_mul(2)
                && plan.is_rationed
                && size_of(outcomes) > group.max_bytes / 2
        };
        has_error
            || self.memory.bytes() >= plan.terms.min_bytes
            || plan.groups.iter().zip(&self.outcomes).any(is_filled)
    }

    /// Says whether there were any.
    pub fn drop_records(&mut self) -> bool {
        let had_records = self.memory.bytes() > 0;
        for fetched in self.outcomes.iter_mut().flatten().flatten() {
            *fetched = read::nothing(fetched.marks);
        }
        self.memory.resize(0);
        had_records
    }

    /// For a round that has no records.
    pub fn update(&mut self, mut news: News) {
        news.memory.resize(size_of(&news.outcomes));
        self.memory = news.memory;
        self.outcomes[news.group] = news.outcomes;
    }

    /// The outcomes in the order of the entries, and the room that their records take.
    pub fn into_outcomes(self, plan: Plan) -> (Vec<Outcome>, Reservation) {
        let mut groups: Vec<_> = self.outcomes.into_iter().map(Vec::into_iter).collect();
        let outcome = |place: Result<usize, ApiError>| {
            let outcome = groups[place?].next();
            outcome.expect("a shard answers each of its asks")
        };
        (plan.places.into_iter().map(outcome).collect(), self.memory)
    }
}

fn find_topic<'a>(
    context: &Context,
    metadata: &'a Metadata,
    topic: &TopicRef,
) -> Result<&'a Arc<Topic>, ApiError> {
    match topic {
        TopicRef::Name(name) => context.topic(metadata, Operation::Read, name),
        TopicRef::Id(id) => {
            let topic = metadata.topic_by_id(*id)?;
            context.authorize(Operation::Read, Resource::Topic(&topic.name))?;
            Ok(topic)
        }
    }
}

fn size_of(outcomes: &[Outcome]) -> usize {
    outcomes.iter().flatten().map(|f| f.size_bytes).sum()
}

fn scale(value: usize, numerator: usize, denominator: usize) -> usize {
    (value as u128 * numerator as u128 / denominator.max(1) as u128) as usize
}
