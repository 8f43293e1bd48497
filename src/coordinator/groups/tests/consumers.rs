//! Consumer groups of KIP-848, and the membership of share groups.

use std::sync::Arc;

use ErrorCode::{
    FencedInstanceId, FencedMemberEpoch, GroupIdNotFound, GroupMaxSizeReached, IllegalGeneration,
    InconsistentGroupProtocol, StaleMemberEpoch, UnknownMemberId, UnreleasedInstanceId,
};
use futures_lite::future::block_on;

use super::*;
use crate::coordinator::groups::modern::{
    AWAY, Assigned, Heartbeat, Kind, Matches, Names, Partitions,
};

/// A member as its client knows itself.
#[derive(Clone)]
pub struct Consumer {
    pub beat: Heartbeat,
    pub owned: Partitions,
}

pub fn names(topics: &[&str]) -> Arc<Names> {
    Arc::new(topics.iter().map(|it| it.to_string()).collect())
}

impl Consumer {
    /// Of `orders`.
    pub fn new(id: &str) -> Self {
        let beat = Heartbeat {
            kind: Kind::Consumer,
            member: id.into(),
            epoch: 0,
            instance: None,
            rack: None,
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
            session_timeout: Duration::from_millis(SESSION_MS),
            rebalance_timeout: Some(Duration::from_millis(REBALANCE_MS)),
            topics: Some(names(&["orders"])),
            pattern: None,
            assignor: None,
            owned: None,
        };
        let owned = Partitions::new();
        Self { beat, owned }
    }

    pub fn with(id: &str, change: impl FnOnce(&mut Heartbeat)) -> Self {
        let mut consumer = Self::new(id);
        change(&mut consumer.beat);
        consumer
    }

    /// Sends a heartbeat that says everything, and acts on the answer. Gives what it then owns.
    pub fn step(&mut self, world: &mut World) -> Result<Vec<i32>, ErrorCode> {
        self.beat.owned = Some(self.owned.clone());
        let assigned = world.beat(&self.beat)?;
        self.beat.epoch = assigned.epoch;
        self.owned = Partitions::from_iter(assigned.partitions.unwrap());
        Ok(self.owned.iter().map(|key| key.index).collect())
    }

    pub fn leave(&self, world: &mut World, epoch: i32) -> Result<(), ErrorCode> {
        let beat = Heartbeat {
            epoch,
            ..self.beat.clone()
        };
        let left = world.table.depart(GROUP, &beat, &world.topics, world.now);
        world.store();
        left.map_err(|error| error.code)
    }
}

impl World {
    pub fn modern() -> Self {
        let mut world = Self::new();
        world.table.use_kafka_format();
        world
    }

    /// As the coordinator does it.
    pub fn beat(&mut self, beat: &Heartbeat) -> Result<Assigned, ErrorCode> {
        let admitted = self.table.admit(GROUP, beat, &self.topics, self.now);
        let answer = admitted.map_err(|error| error.code).and_then(|()| {
            self.update_targets()?;
            (self.table.answer(GROUP, beat, self.now)).map_err(|error| error.code)
        });
        self.store();
        answer
    }

    pub fn update_targets(&mut self) -> Result<(), ErrorCode> {
        let group = self.table.modern(GROUP);
        let Some(group) = group.filter(|it| it.needs_targets(self.topics.0)) else {
            return Ok(());
        };
        let (ticket, problem) = group.pose(self.topics.0);
        let solution = block_on(problem.solve(&self.topics, &mut async || {}));
        (self.table.install(GROUP, ticket, solution, self.now)).map_err(|error| error.code)
    }

    /// Both have settled, with half of `orders` each.
    fn shared_by(mut a: Consumer, mut b: Consumer) -> (Self, Consumer, Consumer) {
        let mut world = Self::modern();
        for _ in 0..3 {
            a.step(&mut world).unwrap();
            b.step(&mut world).unwrap();
        }
        assert_eq!(
            (world.state(), a.owned.len(), b.owned.len()),
            ("Stable", 2, 2)
        );
        (world, a, b)
    }
}

#[test]
fn a_partition_moves_only_once_its_holder_has_given_it_up() {
    let (mut world, mut a, mut b) = (World::modern(), Consumer::new("a"), Consumer::new("b"));
    assert_eq!(a.step(&mut world), Ok(vec![0, 1, 2, 3]));
    assert_eq!(b.step(&mut world), Ok(vec![]));
    assert_eq!((a.step(&mut world), a.beat.epoch), (Ok(vec![0, 1]), 1));
    world.restart();
    assert_eq!(
        (b.step(&mut world), world.state()),
        (Ok(vec![]), "Reconciling")
    );
    assert_eq!((a.step(&mut world), a.beat.epoch), (Ok(vec![0, 1]), 2));
    assert_eq!(
        (b.step(&mut world), world.state()),
        (Ok(vec![2, 3]), "Stable")
    );
}

#[test]
fn a_heartbeat_that_changes_nothing_writes_nothing_and_is_told_nothing() {
    let (mut world, a, _) = World::shared_by(Consumer::new("a"), Consumer::new("b"));
    world.restart();
    let (written, (topics, owned, rebalance_timeout)) = (world.log.len(), Default::default());
    let assigned = world.beat(&Heartbeat {
        topics,
        owned,
        rebalance_timeout,
        ..a.beat
    });
    assert_eq!(
        (assigned.unwrap().partitions, world.log.len()),
        (None, written)
    );
}

#[test]
fn a_member_may_miss_an_answer_but_not_invent_an_epoch() {
    let (mut world, mut a, b) = World::shared_by(Consumer::new("a"), Consumer::new("b"));
    b.leave(&mut world, -1).unwrap();
    a.clone().step(&mut world).unwrap();
    assert_eq!(a.step(&mut world), Ok(vec![0, 1, 2, 3]));
    for epoch in [1, a.beat.epoch + 1] {
        let mut zombie = Consumer::with("a", |it| it.epoch = epoch);
        assert_eq!(zombie.step(&mut world), Err(FencedMemberEpoch));
    }
    assert_eq!(b.clone().step(&mut world), Err(UnknownMemberId));
}

#[test]
fn a_member_that_falls_silent_or_does_not_revoke_is_removed() {
    let (mut world, mut a, mut b) = World::shared_by(Consumer::new("a"), Consumer::new("b"));
    world.pass(SESSION_MS - 1);
    a.step(&mut world).unwrap();
    world.pass(1);
    assert_eq!(
        (b.step(&mut world), a.step(&mut world)),
        (Err(UnknownMemberId), Ok(vec![0, 1, 2, 3]))
    );
    let mut c = Consumer::new("c");
    for _ in 0..REBALANCE_MS / 5000 {
        assert_eq!(c.step(&mut world), Ok(vec![]));
        a.clone().step(&mut world).unwrap();
        world.pass(5000);
    }
    assert_eq!(c.step(&mut world), Ok(vec![0, 1, 2, 3]));
}

#[test]
fn a_static_member_gets_its_partitions_back_and_disturbs_nobody() {
    let fixed = |id| Consumer::with(id, |it| it.instance = Some("i".into()));
    let (mut world, mut a, mut b) = World::shared_by(fixed("a"), Consumer::new("b"));
    assert_eq!(fixed("a2").step(&mut world), Err(UnreleasedInstanceId));
    let epoch = b.beat.epoch;
    a.leave(&mut world, AWAY).unwrap();
    world.restart();
    assert_eq!(b.step(&mut world), Ok(vec![2, 3]));
    assert_eq!(fixed("a2").step(&mut world), Ok(vec![0, 1]));
    world.restart();
    assert_eq!(a.step(&mut world), Err(FencedInstanceId));
    assert_eq!((b.step(&mut world), b.beat.epoch), (Ok(vec![2, 3]), epoch));
    assert_eq!(world.leave(instance("", "i")), Ok(()));
    assert_eq!(b.step(&mut world), Ok(vec![0, 1, 2, 3]));
}

#[test]
fn targets_follow_topics_and_patterns() {
    let mut world = World::modern();
    let mut a = Consumer::with("a", |it| it.pattern = Some("u.*".into()));
    assert_eq!(a.step(&mut world).unwrap().len(), 4);
    let matches = Matches {
        topics: names(&["users"]),
        version: 1,
    };
    (world
        .table
        .resolve(GROUP, ("a", "u.*".into()), matches, world.now))
    .unwrap();
    assert_eq!(a.step(&mut world).unwrap().len(), 8);
    world.restart();
    let stale = |version| {
        world
            .table
            .modern(GROUP)
            .unwrap()
            .stale_pattern("a", version)
    };
    assert_eq!([stale(1), stale(2)], [None, Some("u.*".into())]);
    world.topics = Catalog(2, vec![(USERS, "users")]);
    a.step(&mut world).unwrap();
    assert!(a.owned.len() == 4 && a.owned.contains(&USERS));
    a.beat.pattern = Some("".into());
    assert_eq!(a.step(&mut world), Ok(vec![]));
    world.restart();
    assert!(world.table.modern(GROUP).unwrap().matches("u.*").is_none());
}

#[test]
fn a_commit_that_crosses_a_heartbeat_stands_for_the_partitions_held_all_along() {
    let (mut world, mut a, b) = World::shared_by(Consumer::new("a"), Consumer::new("b"));
    let (epoch, gained) = (a.beat.epoch, PartitionKey { index: 3, ..ORDERS });
    b.leave(&mut world, -1).unwrap();
    a.step(&mut world).unwrap();
    world.restart();
    assert_eq!(world.commit(("a", epoch), (ORDERS, 1), None), Ok(()));
    assert_eq!(
        world.commit(("a", epoch), (gained, 1), None),
        Err(StaleMemberEpoch)
    );
    assert_eq!(
        world.commit(("a", epoch), (gained, 1), Some(7)),
        Err(IllegalGeneration)
    );
    assert_eq!(world.commit(("a", epoch + 1), (gained, 1), None), Ok(()));
    assert_eq!(
        world.commit(("a", epoch + 2), (ORDERS, 1), None),
        Err(StaleMemberEpoch)
    );
    assert_eq!(
        world.commit(("b", epoch), (ORDERS, 1), None),
        Err(UnknownMemberId)
    );
    assert_eq!(
        world.commit(("", -1), (ORDERS, 1), None),
        Err(UnknownMemberId)
    );
}

#[test]
fn the_workers_of_a_share_group_wait_for_nobody_and_keep_their_name_to_themselves() {
    let mut world = World::modern();
    let worker = |n: i32| Consumer::with(&n.to_string(), |it| it.kind = Kind::Share);
    let mut workers = Vec::from_iter((0..6).map(worker));
    for worker in &mut workers {
        assert_ne!(worker.step(&mut world), Ok(vec![]));
    }
    world.restart();
    let shares = workers
        .iter_mut()
        .flat_map(|it| it.step(&mut world).unwrap());
    assert_eq!(Vec::from_iter(shares), [0, 1, 2, 3, 0, 1]);
    assert_eq!(Consumer::new("c").step(&mut world), Err(GroupIdNotFound));
    assert_eq!(
        world.join(newcomer("c")).error(),
        Some(InconsistentGroupProtocol)
    );
    assert_eq!(
        world.commit(("", -1), (ORDERS, 1), None),
        Err(GroupIdNotFound)
    );
}

#[test]
fn a_full_quota_refuses_newcomers_and_a_deleted_group_gives_all_back() {
    let mut world = World::with_quota(5_000);
    world.table.use_kafka_format();
    let mut a = Consumer::new("a");
    a.step(&mut world).unwrap();
    assert_eq!(
        Consumer::new("b").step(&mut world),
        Err(GroupMaxSizeReached)
    );
    assert_eq!(a.step(&mut world), Ok(vec![0, 1, 2, 3]));
    assert_eq!(world.table.delete(GROUP), Err(ErrorCode::NonEmptyGroup));
    a.leave(&mut world, -1).unwrap();
    world.table.delete(GROUP).unwrap();
    world.store();
    world.compact();
    assert_eq!((world.log.len(), world.quota.used_bytes()), (0, 0));
}
