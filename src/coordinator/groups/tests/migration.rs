//! Groups whose members change protocol.

use std::collections::BTreeMap;

use ErrorCode::{GroupIdNotFound, RebalanceInProgress};
use fastrand::Rng;
use kafka_protocol::messages::consumer_protocol_subscription::TopicPartition;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
    consumer_protocol_assignment,
};
use kafka_protocol::protocol::{Decodable, Encodable};

use super::consumers::Consumer;
use super::*;

fn embed(message: &impl Encodable, version: i16) -> Bytes {
    let mut bytes = version.to_be_bytes().to_vec();
    message.encode(&mut bytes, version).unwrap();
    bytes.into()
}

fn assignment(partitions: Vec<i32>) -> ConsumerProtocolAssignment {
    let topic = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(TopicName("orders".into()));
    ConsumerProtocolAssignment::default()
        .with_assigned_partitions(vec![topic.with_partitions(partitions)])
}

fn subscribing(id: &str, owned: &[i32], is_known: bool) -> Join {
    let owned = TopicPartition::default()
        .with_topic(TopicName("orders".into()))
        .with_partitions(owned.into());
    let subscription = ConsumerProtocolSubscription::default().with_topics(vec!["orders".into()]);
    let mut join = if is_known {
        returning(id)
    } else {
        newcomer(id)
    };
    join.profile.protocols[0].metadata = embed(&subscription.with_owned_partitions(vec![owned]), 3);
    join
}

/// A classic consumer with a cooperative assignor: it goes on consuming while it joins.
#[derive(Default)]
struct Veteran {
    id: String,
    /// `None` until it has been in the group.
    generation: Option<i32>,
    owned: Vec<i32>,
    must_join: bool,
    joining: Option<Pending<Joined>>,
    syncing: Option<Pending<Synced>>,
}

impl Veteran {
    /// Takes one step of the protocol. No error but a call to rebalance is expected.
    fn step(&mut self, world: &mut World) {
        let outcome = if let Some(joining) = &mut self.joining {
            let Some(joined) = joining.0.try_recv().unwrap() else {
                return;
            };
            self.joining = None;
            joined.map(|joined| self.sync(world, joined))
        } else if let Some(syncing) = &mut self.syncing {
            let Some(synced) = syncing.0.try_recv().unwrap() else {
                return;
            };
            self.syncing = None;
            synced.map(|synced| {
                let assigned =
                    ConsumerProtocolAssignment::decode(&mut synced.assignment.slice(2..), 0);
                let assigned = assigned.unwrap().assigned_partitions.into_iter();
                let before = std::mem::replace(
                    &mut self.owned,
                    assigned.flat_map(|it| it.partitions).collect(),
                );
                self.must_join = before.iter().any(|it| !self.owned.contains(it));
            })
        } else if let Some(generation) = self.generation.filter(|_| !self.must_join) {
            world.heartbeat(dynamic(&self.id), generation)
        } else {
            let is_known = world.has_member(&self.id);
            assert!(
                is_known || self.generation.is_none(),
                "{} was dropped",
                self.id
            );
            self.joining = Some(world.join(subscribing(&self.id, &self.owned, is_known)));
            Ok(())
        };
        if let Err(code) = outcome {
            assert!(
                [RebalanceInProgress, ErrorCode::IllegalGeneration].contains(&code),
                "{code:?}"
            );
            self.must_join = true;
        }
    }

    /// A leader deals the partitions round, but holds back those that another member still owns.
    fn sync(&mut self, world: &mut World, joined: Joined) {
        let owned = joined.members.iter().map(|member| {
            let subscription =
                ConsumerProtocolSubscription::decode(&mut member.metadata.slice(2..), 3);
            subscription.unwrap().owned_partitions.remove(0).partitions
        });
        let owned = Vec::from_iter(owned);
        let assignments = joined.members.iter().enumerate().map(|(rank, member)| {
            let is_free =
                |index: &i32| owned[rank].contains(index) || !owned.concat().contains(index);
            let own = (0..PARTITIONS)
                .skip(rank)
                .step_by(owned.len())
                .filter(is_free);
            (member.id.clone(), embed(&assignment(own.collect()), 0))
        });
        self.generation = Some(joined.generation);
        self.syncing = Some(world.send_sync(Sync {
            identity: dynamic(&self.id),
            generation: joined.generation,
            protocol_type: None,
            protocol: None,
            assignments: assignments.collect(),
        }));
    }

    fn is_at_rest(&self) -> bool {
        self.joining.is_none() && self.syncing.is_none()
    }
}

#[derive(Default)]
struct Clients {
    veterans: Vec<Veteran>,
    consumers: Vec<Consumer>,
}

impl Clients {
    /// Panics if two consume one partition.
    fn owners(&self) -> BTreeMap<i32, &str> {
        let veterans = self
            .veterans
            .iter()
            .flat_map(|it| it.owned.iter().map(|index| (*index, &*it.id)));
        let consumers = self
            .consumers
            .iter()
            .flat_map(|it| it.owned.iter().map(|key| (key.index, &*it.beat.member)));
        let mut owners = BTreeMap::new();
        for (index, id) in veterans.chain(consumers) {
            assert_eq!(owners.insert(index, id), None, "{id} has {index} too");
        }
        owners
    }

    fn settle(&mut self, world: &mut World) {
        for _ in 0..30 {
            self.veterans.iter_mut().for_each(|it| it.step(world));
            self.consumers
                .iter_mut()
                .for_each(|it| _ = it.step(world).unwrap());
            self.owners();
            world.pass(30);
        }
    }

    fn add_veteran(&mut self, id: &str) {
        let id = id.to_owned();
        self.veterans.push(Veteran {
            id,
            ..Veteran::default()
        });
    }
}

impl World {
    fn group_type(&self) -> &'static str {
        self.table.get(GROUP).unwrap().0.types().0
    }

    fn has_member(&self, id: &str) -> bool {
        match self.table.modern(GROUP) {
            Some(group) => group.member(id).is_some(),
            None => self.members().iter().any(|it| it == id),
        }
    }
}

#[test]
fn a_group_changes_protocol_and_changes_back_with_its_offsets() {
    let (mut world, mut clients) = (World::modern(), Clients::default());
    clients.add_veteran("old");
    clients.settle(&mut world);
    world.commit(("old", 1), (ORDERS, 7), None).unwrap();
    clients.consumers.push(Consumer::new("new"));
    clients.settle(&mut world);
    assert_eq!(
        Vec::from_iter(clients.owners().into_values()),
        ["old", "old", "new", "new"]
    );
    world.restart();
    assert_eq!((world.group_type(), world.state()), ("consumer", "Stable"));

    clients.consumers.remove(0).leave(&mut world, -1).unwrap();
    world.restart();
    assert_eq!(
        (world.group_type(), world.state()),
        ("classic", "PreparingRebalance")
    );
    clients.settle(&mut world);
    assert_eq!(
        (clients.owners().len(), world.committed(ORDERS)),
        (4, Some(7))
    );
}

#[test]
fn a_group_whose_assignor_sends_data_of_its_own_stays_classic() {
    let mut world = World::stable_of(vec![subscribing("a", &[], false)]);
    world.table.use_kafka_format();
    world.join(subscribing("a", &[], true));
    world.send_sync(Sync {
        identity: dynamic("a"),
        generation: 2,
        protocol_type: None,
        protocol: None,
        assignments: vec![(
            "a".into(),
            embed(&assignment(vec![0]).with_user_data(Some("tasks".into())), 0),
        )],
    });
    assert_eq!(Consumer::new("new").step(&mut world), Err(GroupIdNotFound));
    assert_eq!((world.group_type(), world.state()), ("classic", "Stable"));
}

#[test]
fn whoever_comes_and_goes_no_partition_has_two_consumers_and_all_get_one() {
    for seed in 0..300 {
        let (mut rng, mut world, mut clients) =
            (Rng::with_seed(seed), World::modern(), Clients::default());
        for step in 0..150 {
            let Clients {
                veterans,
                consumers,
            } = &mut clients;
            let (veteran, consumer) = (
                rng.choice(0..veterans.len()),
                rng.choice(0..consumers.len()),
            );
            match (rng.u8(..40), veteran, consumer) {
                (0..2, ..) => clients.add_veteran(&format!("old-{step}")),
                (2..4, ..) => consumers.push(Consumer::new(&format!("new-{step}"))),
                (4, Some(n), _) => _ = world.leave(dynamic(&veterans.remove(n).id)),
                (5..8, _, Some(n)) => _ = consumers.remove(n).leave(&mut world, -1),
                // The answer is lost.
                (8..10, _, Some(n)) => _ = consumers[n].clone().step(&mut world).unwrap(),
                // A classic group is not stored in the middle of a rebalance.
                (10, ..)
                    if world.table.modern(GROUP).is_some()
                        && veterans.iter().all(Veteran::is_at_rest) =>
                {
                    world.restart()
                }
                (11..20, _, Some(n)) => _ = consumers[n].step(&mut world).unwrap(),
                (20.., Some(n), _) => veterans[n].step(&mut world),
                _ => world.pass(100),
            }
            clients.owners();
        }
        clients.settle(&mut world);
        let has_members = clients.veterans.len() + clients.consumers.len() > 0;
        assert_eq!(
            clients.owners().len(),
            4 * usize::from(has_members),
            "seed {seed}"
        );
        assert_eq!(world.state() == "Stable", has_members, "seed {seed}");
    }
}
