//! The assignors. They work on a copy of the group, and pause as they go.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hasher;
use std::rc::Rc;
use std::sync::Arc;

use siphasher::sip::SipHasher13;

use super::{Names, Partitions, Solution, uniform};
use crate::coordinator::groups::table::Topics;
use crate::model::{PartitionKey, TopicId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Assignor {
    /// Gives members equal numbers of partitions, and moves as few as it can.
    Uniform,
    /// Cuts each topic into ranges, so that topics of one size are split alike.
    Range,
    /// For share groups: every member has a partition of each of its topics, and every partition a member.
    Simple,
}

pub struct Applicant {
    pub id: Arc<str>,
    pub instance: Option<Arc<str>>,
    pub named: Arc<Names>,
    pub matched: Option<Arc<Names>>,
    /// What it was given last.
    pub target: Rc<Partitions>,
}

pub struct Problem {
    pub assignor: Assignor,
    pub members: Vec<Applicant>,
    /// The hash of topics for which the members' targets are right as they are.
    pub solved_for: Option<i64>,
}

/// Who asks for what. Members mostly ask alike, so each list of names is gone through once.
#[derive(Default)]
pub(super) struct Demand {
    pub topics: Vec<Topic>,
    /// For each list of names, the members that have it.
    pub lists: Vec<Vec<usize>>,
}

pub(super) struct Topic {
    pub id: TopicId,
    pub partitions: i32,
    /// The lists that name it, in order.
    pub lists: Vec<usize>,
}

impl Assignor {
    /// One that a consumer may ask for.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range]
            .into_iter()
            .find(|it| it.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
            Self::Simple => "simple",
        }
    }
}

impl Topic {
    pub fn key(&self, index: i32) -> PartitionKey {
        let topic = self.id;
        PartitionKey { topic, index }
    }
}

impl Problem {
    pub async fn solve(mut self, topics: &impl Topics, pace: &mut impl AsyncFnMut()) -> Solution {
        // A static member keeps its place in the order, and so its ranges, under a new id.
        (self.members).sort_by(|a, b| (&a.instance, &a.id).cmp(&(&b.instance, &b.id)));
        let demand = Demand::of(&self.members, topics, pace).await;
        let topics_hash = demand.hash();
        if self.solved_for == Some(topics_hash) {
            return Solution {
                topics_hash,
                targets: None,
            };
        }
        let targets = match self.assignor {
            Assignor::Uniform => uniform::assign(&self.members, &demand, pace).await,
            Assignor::Range => demand.deal(self.members.len(), ranges, pace).await,
            Assignor::Simple => demand.deal(self.members.len(), shares, pace).await,
        };
        let targets = self.members.into_iter().zip(targets);
        let targets = targets.map(|(member, target)| (member.id, member.instance, target));
        Solution {
            topics_hash,
            targets: Some(targets.collect()),
        }
    }
}

impl Demand {
    async fn of(
        members: &[Applicant],
        catalog: &impl Topics,
        pace: &mut impl AsyncFnMut(),
    ) -> Self {
        let (mut places, mut lists) = (HashMap::new(), Vec::<Vec<usize>>::new());
        let mut topics = BTreeMap::new();
        for (place, member) in members.iter().enumerate() {
            for names in [&member.named].into_iter().chain(&member.matched) {
                let list = *places.entry(names).or_insert(lists.len());
                if list == lists.len() {
                    lists.push(Vec::new());
                    for name in names.iter() {
                        if let Some((id, partitions)) = catalog.find(name) {
                            let new = || Topic {
                                id,
                                partitions,
                                lists: Vec::new(),
                            };
                            topics.entry(name).or_insert_with(new).lists.push(list);
                        }
                        pace().await;
                    }
                }
                lists[list].push(place);
            }
            pace().await;
        }
        let topics = topics.into_values().collect();
        Self { topics, lists }
    }

    /// It is stored, so it must be the same in every build.
    fn hash(&self) -> i64 {
        let mut hasher = SipHasher13::new();
        for topic in &self.topics {
            hasher.write(topic.id.0.as_bytes());
            hasher.write(&topic.partitions.to_be_bytes());
        }
        hasher.finish() as i64
    }

    /// Assigns each topic by itself. `pairs` takes the numbers of its partitions, of its members
    /// and of the partitions before it, and pairs each partition with the rank of a member.
    async fn deal(
        &self,
        members: usize,
        pairs: fn(usize, usize, usize) -> Vec<(usize, usize)>,
        pace: &mut impl AsyncFnMut(),
    ) -> Vec<Partitions> {
        let (mut targets, mut dealt) = (vec![Partitions::new(); members], 0);
        for topic in &self.topics {
            let takers = topic.lists.iter().flat_map(|list| &self.lists[*list]);
            let takers = Vec::from_iter(BTreeSet::from_iter(takers));
            for (index, rank) in pairs(topic.partitions as usize, takers.len(), dealt) {
                targets[*takers[rank]].insert(topic.key(index as i32));
                pace().await;
            }
            dealt += topic.partitions as usize;
        }
        targets
    }
}

/// The first members get one more, if the partitions don't divide evenly.
fn ranges(partitions: usize, members: usize, _: usize) -> Vec<(usize, usize)> {
    let share = |rank| partitions / members + usize::from(rank < partitions % members);
    let ranks = (0..members).flat_map(|rank| std::iter::repeat_n(rank, share(rank)));
    ranks.enumerate().collect()
}

/// Each topic goes on round the members where the last one stopped.
fn shares(partitions: usize, members: usize, dealt: usize) -> Vec<(usize, usize)> {
    let turns = 0..partitions.max(members);
    let pair = |turn: usize| Some((turn.checked_rem(partitions)?, (dealt + turn) % members));
    turns.filter_map(pair).collect()
}
