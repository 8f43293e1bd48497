//! The uniform assignor.
//!
//! Members keep what they had, and what nobody has goes to whoever has least. Then the members with
//! most give way, one partition at a time, to any that could take it and has two fewer.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Partitions;
use super::assignor::{Applicant, Demand};

/// How many of a member's topics are compared, to find the one of which it can best spare a partition.
const TOPICS_COMPARED: usize = 16;

#[derive(Clone, Default)]
struct Holder {
    load: usize,
    lists: Vec<usize>,
    /// Indexes of partitions, by the topic's place in the demand.
    partitions: BTreeMap<usize, Vec<i32>>,
}

struct Balance<'a> {
    demand: &'a Demand,
    holders: Vec<Holder>,
    /// For each list of names, the loads and places of the members that have it.
    by_load: Vec<BTreeSet<(usize, usize)>>,
}

pub(super) async fn assign(
    members: &[Applicant],
    demand: &Demand,
    pace: &mut impl AsyncFnMut(),
) -> Vec<Partitions> {
    let mut balance = Balance::new(members.len(), demand);
    balance.fill(members, pace).await;
    while balance.level(pace).await {}
    let mut targets = Vec::new();
    for holder in balance.holders {
        let mut target = Partitions::new();
        for (topic, indexes) in holder.partitions {
            target.extend(indexes.into_iter().map(|it| demand.topics[topic].key(it)));
            pace().await;
        }
        targets.push(target);
    }
    targets
}

impl<'a> Balance<'a> {
    fn new(members: usize, demand: &'a Demand) -> Self {
        let mut holders = vec![Holder::default(); members];
        for (list, places) in demand.lists.iter().enumerate() {
            places.iter().for_each(|it| holders[*it].lists.push(list));
        }
        let unloaded = |places: &Vec<usize>| places.iter().map(|place| (0, *place)).collect();
        let by_load = demand.lists.iter().map(unloaded).collect();
        Self {
            demand,
            holders,
            by_load,
        }
    }

    async fn fill(&mut self, members: &[Applicant], pace: &mut impl AsyncFnMut()) {
        let topics = &self.demand.topics;
        let places: HashMap<_, _> = topics.iter().map(|it| it.id).zip(0..).collect();
        let mut taken = HashSet::new();
        for (member, applicant) in members.iter().enumerate() {
            for key in applicant.target.iter() {
                let lists = &self.holders[member].lists;
                if let Some(&topic) = places.get(&key.topic)
                    && (0..topics[topic].partitions).contains(&key.index)
                    && lists
                        .iter()
                        .any(|it| topics[topic].lists.binary_search(it).is_ok())
                    && taken.insert(*key)
                {
                    self.give(member, topic, key.index);
                }
                pace().await;
            }
        }
        // A topic that few can take goes first, while they have room for it.
        let takers = |list: &usize| self.demand.lists[*list].len();
        let mut order = Vec::from_iter(0..topics.len());
        order.sort_by_cached_key(|it| topics[*it].lists.iter().map(takers).sum::<usize>());
        for topic in order {
            for index in 0..topics[topic].partitions {
                if !taken.contains(&topics[topic].key(index))
                    && let Some((_, member)) = self.lightest(topic)
                {
                    self.give(member, topic, index);
                }
                pace().await;
            }
        }
    }

    /// Goes through the members from the heaviest down, and says whether anything moved. Each move
    /// lowers the sum of the loads' squares, so it comes to an end.
    async fn level(&mut self, pace: &mut impl AsyncFnMut()) -> bool {
        let mut donors = BTreeSet::from_iter(self.holders.iter().map(|it| it.load).zip(0..));
        let mut has_moved = false;
        while let Some((_, donor)) = donors.pop_last() {
            if let Some((topic, (load, taker))) = self.best_move(donor, pace).await {
                let index = self.take(donor, topic);
                self.give(taker, topic, index);
                donors.remove(&(load, taker));
                donors.extend([donor, taker].map(|it| (self.holders[it].load, it)));
                has_moved = true;
            }
        }
        has_moved
    }

    /// A topic of the donor's, with the load and place of the member that should have more of it.
    async fn best_move(
        &self,
        donor: usize,
        pace: &mut impl AsyncFnMut(),
    ) -> Option<(usize, (usize, usize))> {
        let (holder, mut moves) = (&self.holders[donor], Vec::new());
        for (&topic, indexes) in &holder.partitions {
            let taker = self.lightest(topic).filter(|it| it.0 + 1 < holder.load);
            moves.extend(taker.map(|taker| (taker, std::cmp::Reverse(indexes.len()), topic)));
            pace().await;
            if moves.len() == TOPICS_COMPARED {
                break;
            }
        }
        moves
            .into_iter()
            .min()
            .map(|(taker, _, topic)| (topic, taker))
    }

    fn lightest(&self, topic: usize) -> Option<(usize, usize)> {
        let lists = self.demand.topics[topic].lists.iter();
        lists
            .filter_map(|list| self.by_load[*list].first())
            .min()
            .copied()
    }

    fn give(&mut self, member: usize, topic: usize, index: i32) {
        self.holders[member]
            .partitions
            .entry(topic)
            .or_default()
            .push(index);
        self.set_load(member, self.holders[member].load + 1);
    }

    /// The last that it was given, which it is least likely to be consuming yet.
    fn take(&mut self, member: usize, topic: usize) -> i32 {
        self.set_load(member, self.holders[member].load - 1);
        let partitions = &mut self.holders[member].partitions;
        let indexes = partitions.entry(topic).or_default();
        let index = indexes
            .pop()
            .expect("a topic is listed only with a partition");
        if indexes.is_empty() {
            partitions.remove(&topic);
        }
        index
    }

    fn set_load(&mut self, member: usize, load: usize) {
        let holder = &mut self.holders[member];
        for list in &holder.lists {
            self.by_load[*list].remove(&(holder.load, member));
            self.by_load[*list].insert((load, member));
        }
        holder.load = load;
    }
}
