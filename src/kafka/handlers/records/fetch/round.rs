//! Splits a fetch over the shards, within the memory that the connection's shard has for it.
//!
//! Room is reserved before anything is read, and kept until the response has been written.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;

use super::read::{self, Ask, Order};
use super::session::{Entry, TopicRef};
use super::share::{Grant, ORDINARY_BATCH_BYTES};
use super::{Outcome, Terms};
use crate::cluster::{Metadata, Topic};
use crate::kafka::{Context, Server};
use crate::model::{ApiError, ShardId};
use crate::partition::Partitions;
use crate::runtime::{Reservation, within};
use crate::security::Operation;

/// What a fetch that was woken reads at once. If there is more, the next fetch gets it.
const WOKEN_BYTES: usize = 256 << 10;
/// A slow consumer that has queued this long is answered without records, before it gives up.
const QUEUE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Plan {
    /// For each entry, the group that asks for it.
    places: Vec<Result<usize, ApiError>>,
    groups: Vec<Group>,
    terms: Terms,
    wanted_bytes: usize,
    /// What the shards' first batches may come to, whatever the limits.
    batch_bytes: usize,
    /// Where to start, if our limit cuts the response short of the client's.
    turn: usize,
}

struct Group {
    shard: ShardId,
    asks: Arc<[Ask]>,
    /// What the limits of its partitions add up to.
    wanted_bytes: usize,
}

/// What the shards have answered, by group.
pub struct Round {
    outcomes: Vec<Vec<Outcome>>,
    memory: Reservation,
    /// What the shards could read between them.
    max_bytes: usize,
}

/// A first batch that one shard had, and the fetch had no room for.
#[derive(Clone, Copy)]
struct Withheld {
    group: usize,
    bytes: usize,
}

/// What one shard read when it was woken.
pub struct News {
    group: usize,
    outcomes: Vec<Outcome>,
    memory: Reservation,
}

impl Plan {
    pub async fn new(context: &Context, entries: &[Entry], terms: Terms) -> Self {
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
        let places = context.collect(entries.iter().map(&mut place)).await;

        let groups = by_shard.into_iter().map(|(shard, asks)| Group {
            shard,
            wanted_bytes: asks.iter().map(|ask| ask.max_bytes).sum(),
            asks: asks.into(),
        });
        let groups: Vec<_> = groups.collect();
        context
            .affinity
            .note(groups.iter().map(|group| group.shard));
        let fetches = &context.fetch.fetches;
        fetches.set(fetches.get().wrapping_add(1));
        Self {
            wanted_bytes: groups.iter().map(|group| group.wanted_bytes).sum(),
            batch_bytes: largest_batch * groups.len(),
            turn: fetches.get(),
            places,
            groups,
            terms,
        }
    }

    /// Reads what there is now.
    pub async fn read(&self, context: &Context) -> Round {
        let (lanes, appetite) = (&context.server.memory.fetched, &context.fetch.appetite);
        let Grant {
            memory,
            max_bytes,
            tolerated_bytes,
        } = lanes
            .grant(appetite, self.max_bytes(), self.batch_bytes)
            .await;
        let mut round = self.read_into(context, memory, max_bytes, None).await;
        let (size, withheld) = (round.memory.bytes(), round.withheld(self.turn));
        let lane = lanes.for_risk(appetite);
        if withheld.is_none() {
            if size <= tolerated_bytes {
                return round;
            }
            if let Some(memory) = lane.try_reserve(size) {
                return Round { memory, ..round };
            }
        }
        round.drop_records();
        let size = size + withheld.map_or(0, |it| it.bytes);
        let patience = QUEUE_PATIENCE.max(self.terms.max_wait);
        match within(context.server.scheduler(), patience, lane.reserve(size)).await {
            Some(memory) => self.read_into(context, memory, max_bytes, withheld).await,
            None => round,
        }
    }

    async fn read_into(
        &self,
        context: &Context,
        mut memory: Reservation,
        max_bytes: usize,
        paid_for: Option<Withheld>,
    ) -> Round {
        let calls = self.groups.iter().enumerate().map(|(n, group)| {
            let mut order = self.order(group, max_bytes);
            if let Some(batch) = paid_for.filter(|it| it.group == n) {
                order.max_batch_bytes = batch.bytes;
            }
            let read = move |server| read::read(server, order);
            context.shard().call(group.shard, read)
        });
        let mut outcomes = Vec::with_capacity(self.groups.len());
        for call in calls.collect::<Vec<_>>() {
            outcomes.push(call.await);
        }
        if max_bytes < self.max_bytes() {
            let first = paid_for.map_or(self.turn, |it| it.group);
            shed(&mut outcomes, first, max_bytes);
        }
        memory.resize(outcomes.iter().map(|group| size_of(group)).sum());
        Round {
            outcomes,
            memory,
            max_bytes,
        }
    }

    /// Waits until a partition has changed since `round`. While memory is plentiful, some is held
    /// during the wait, so that the shard that wakes can send its records at once.
    pub async fn await_change(&self, context: &Context, round: &Round) -> Option<News> {
        let memory = context.server.memory.fetched.spare(WOKEN_BYTES);
        let memory = memory.filter(|_| self.terms.min_bytes <= 1);
        let reads = memory.is_some();
        let calls = self.groups.iter().zip(&round.outcomes);
        let calls = calls.map(|(group, outcomes)| {
            let mut order = self.order(group, self.max_bytes());
            order.max_bytes = order.max_bytes.min(WOKEN_BYTES);
            order.max_batch_bytes = ORDINARY_BATCH_BYTES;
            let seen = outcomes.iter().flatten().map(|fetched| fetched.marks);
            let seen = seen.map(|marks| marks.limit(order.committed_only));
            let seen = seen.collect();
            let wait = async move |server: Rc<Server>| {
                read::await_change(&server.shard.service::<Partitions>(), &order, seen).await;
                match reads {
                    true => read::read(server, order).await,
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

    /// What the client's limits allow.
    fn max_bytes(&self) -> usize {
        self.wanted_bytes.min(self.terms.max_bytes)
    }

    /// One shard's part of a response of `max_bytes`.
    fn part(&self, group: &Group, max_bytes: usize) -> usize {
        scale(group.wanted_bytes, max_bytes, self.wanted_bytes)
    }

    fn order(&self, group: &Group, max_bytes: usize) -> Order {
        let is_cut = max_bytes < self.max_bytes();
        Order {
            asks: group.asks.clone(),
            max_bytes: self.part(group, max_bytes),
            max_batch_bytes: self.part(group, max_bytes).max(ORDINARY_BATCH_BYTES),
            // It moves on once each shard has been first, or some partitions would never be.
            first: if is_cut {
                self.turn / self.groups.len()
            } else {
                0
            },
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
            let part = plan.part(group, self.max_bytes);
            part < plan.terms.min_bytes.saturating_mul(2)
                && self.max_bytes < plan.wanted_bytes
                && size_of(outcomes) > part / 2
        };
        has_error
            || self.memory.bytes() >= plan.terms.min_bytes
            || plan.groups.iter().zip(&self.outcomes).any(is_filled)
    }

    /// Each `turn` looks at another group first.
    fn withheld(&self, turn: usize) -> Option<Withheld> {
        let count = self.outcomes.len();
        (0..count).find_map(|n| {
            let group = (turn % count + n) % count;
            let sizes = self.outcomes[group].iter().flatten();
            let bytes = sizes.map(|it| it.withheld_bytes).find(|&it| it > 0)?;
            Some(Withheld { group, bytes })
        })
    }

    /// Says whether there were any.
    pub fn drop_records(&mut self) -> bool {
        let had_records = self.memory.bytes() > 0;
        self.outcomes
            .iter_mut()
            .for_each(|group| drop_records(group));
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
            context
                .service()
                .topic_by_id(&context.caller, metadata, Operation::Read, *id)
        }
    }
}

/// Each shard may pass its part by a batch. Once they have filled the response, the rest wait
/// for their turn.
fn shed(outcomes: &mut [Vec<Outcome>], first: usize, max_bytes: usize) {
    let (before, after) = outcomes.split_at_mut(first % outcomes.len().max(1));
    let mut total = 0;
    for group in after.iter_mut().chain(before) {
        if total > max_bytes {
            drop_records(group);
        }
        total += size_of(group);
    }
}

fn drop_records(outcomes: &mut [Outcome]) {
    for fetched in outcomes.iter_mut().flatten() {
        *fetched = read::nothing(fetched.marks);
    }
}

fn size_of(outcomes: &[Outcome]) -> usize {
    outcomes.iter().flatten().map(|f| f.size_bytes).sum()
}

fn scale(value: usize, numerator: usize, denominator: usize) -> usize {
    (value as u128 * numerator as u128 / denominator.max(1) as u128) as usize
}
