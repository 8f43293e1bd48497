use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use futures_lite::future::block_on;

use super::*;
use crate::coordinator::groups::modern::{Applicant, Assignor, Partitions, Problem};

/// The numbers of partitions of the topics `0`, `1` and so on.
struct Sizes(Vec<i32>);

fn topic(n: usize) -> TopicId {
    first_partition_of(n as u128).topic
}

impl Topics for Sizes {
    fn version(&self) -> i64 {
        0
    }

    fn name(&self, _: TopicId) -> Option<&str> {
        None
    }

    fn find(&self, name: &str) -> Option<(TopicId, i32)> {
        let n: usize = name.parse().ok()?;
        Some((topic(n), *self.0.get(n)?))
    }
}

/// Each member's topics, and its last target.
fn assign(
    assignor: Assignor,
    sizes: &Sizes,
    members: &[(Vec<usize>, Partitions)],
) -> Vec<Partitions> {
    let applicants = members
        .iter()
        .enumerate()
        .map(|(n, (topics, target))| Applicant {
            id: format!("{n:05}").into(),
            instance: None,
            named: Arc::new(topics.iter().map(usize::to_string).collect()),
            matched: None,
            target: Rc::new(target.clone()),
        });
    let problem = Problem {
        assignor,
        members: applicants.collect(),
        solved_for: None,
    };
    let solution = block_on(problem.solve(sizes, &mut async || {}));
    solution
        .targets
        .unwrap()
        .into_iter()
        .map(|it| it.2)
        .collect()
}

fn indexes(target: &Partitions) -> Vec<i32> {
    target.iter().map(|key| key.index).collect()
}

#[test]
fn range_splits_topics_of_one_size_alike() {
    let members = vec![(vec![0, 1], Partitions::new()); 3];
    let targets = assign(Assignor::Range, &Sizes(vec![5, 5]), &members);
    let expected = [vec![0, 1, 0, 1], vec![2, 3, 2, 3], vec![4, 4]];
    assert_eq!(Vec::from_iter(targets.iter().map(indexes)), expected);
}

#[test]
fn uniform_moves_only_what_a_newcomer_needs() {
    for (sizes, count) in [(vec![1000], 100), (vec![7; 30], 9), (vec![1; 50], 4)] {
        let (all, sizes) = (Vec::from_iter(0..sizes.len()), Sizes(sizes));
        let mut members = vec![(all.clone(), Partitions::new()); count];
        let before = assign(Assignor::Uniform, &sizes, &members);
        members = before.iter().map(|it| (all.clone(), it.clone())).collect();
        members.push((all, Partitions::new()));
        let after = assign(Assignor::Uniform, &sizes, &members);
        assert!(
            after
                .iter()
                .zip(&before)
                .all(|(after, before)| after.is_subset(before))
        );
        assert_eq!(
            after[count].len(),
            sizes.0.iter().sum::<i32>() as usize / (count + 1)
        );
    }
}

#[test]
fn every_assignor_covers_what_is_asked_for_and_nothing_else() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let sizes = Sizes((0..rng.usize(1..5)).map(|_| rng.i32(1..12)).collect());
        // Some topics don't exist, and the last targets overlap and are out of date.
        let member = |_| {
            let topics = (0..6).filter(|_| rng.bool()).collect();
            let key = |_| PartitionKey {
                topic: topic(rng.usize(..6)),
                index: rng.i32(0..12),
            };
            (topics, (0..8).map(key).collect())
        };
        let members: Vec<(Vec<usize>, Partitions)> = (0..=seed % 7).map(member).collect();
        let wants =
            |n: usize, key: &PartitionKey| members[n].0.iter().any(|it| topic(*it) == key.topic);
        let keys = sizes.0.iter().enumerate().flat_map(|(n, size)| {
            (0..*size).map(move |index| PartitionKey {
                topic: topic(n),
                index,
            })
        });
        let wanted =
            BTreeSet::from_iter(keys.filter(|key| (0..members.len()).any(|n| wants(n, key))));
        for assignor in [Assignor::Uniform, Assignor::Range, Assignor::Simple] {
            let targets = assign(assignor, &sizes, &members);
            let given = Vec::from_iter(targets.iter().flatten().copied());
            assert_eq!(BTreeSet::from_iter(given.clone()), wanted, "seed {seed}");
            assert!(
                assignor == Assignor::Simple || given.len() == wanted.len(),
                "seed {seed}"
            );
            for (n, target) in targets.iter().enumerate() {
                assert!(target.iter().all(|key| wants(n, key)), "seed {seed}");
                let could_relieve = |other: &Partitions| {
                    other.len() > target.len() + 1 && other.iter().any(|key| wants(n, key))
                };
                let lacks = |key: &PartitionKey| {
                    wants(n, key) && target.iter().all(|it| it.topic != key.topic)
                };
                match assignor {
                    Assignor::Uniform => assert!(!targets.iter().any(could_relieve), "seed {seed}"),
                    Assignor::Simple => assert!(!wanted.iter().any(lacks), "seed {seed}"),
                    Assignor::Range => {}
                }
            }
        }
    }
}
