use ErrorCode::{
    GroupIdNotFound, GroupSubscribedToTopic, IllegalGeneration, InvalidCommitOffsetSize,
    NonEmptyGroup, RebalanceInProgress, UnknownMemberId,
};

use super::*;
use crate::coordinator::groups::member::subscribed_topics;

const ANONYMOUS: (&str, i32) = ("", -1);

impl World {
    pub fn sweep(&mut self) {
        self.store();
        let commits = self.table.commits();
        self.table
            .expire_offsets(GROUP, commits, &self.topics, self.now);
        self.store();
    }

    fn end_transaction(&mut self, producer: i64, commit: bool) {
        self.log.push(Logged::Outcome(producer, commit));
    }

    fn is_pending(&mut self, key: PartitionKey) -> bool {
        self.store();
        self.table.get(GROUP).unwrap().1.is_pending(key)
    }
}

#[test]
fn a_commit_needs_the_current_member_and_generation() {
    let mut world = World::new();
    assert_eq!(
        world.commit(("a", 1), (ORDERS, 1), None),
        Err(GroupIdNotFound)
    );
    let mut world = World::stable(&["a"]);
    assert_eq!(
        world.commit(("x", 1), (ORDERS, 1), None),
        Err(UnknownMemberId)
    );
    assert_eq!(
        world.commit(("a", 0), (ORDERS, 1), None),
        Err(IllegalGeneration)
    );
    assert_eq!(
        world.commit(ANONYMOUS, (ORDERS, 1), None),
        Err(UnknownMemberId)
    );
    assert_eq!(world.committed(ORDERS), None);
    assert_eq!(world.commit(("a", 1), (ORDERS, 1), None), Ok(()));
    assert_eq!(world.committed(ORDERS), Some(1));
}

#[test]
fn a_member_may_commit_before_it_joins_again_but_not_before_it_syncs() {
    let mut world = World::stable(&["a"]);
    world.join(newcomer("b"));
    assert_eq!(world.commit(("a", 1), (ORDERS, 1), None), Ok(()));
    world.join(returning("a"));
    let refusal = world.commit(("a", 2), (ORDERS, 2), None);
    assert_eq!(refusal, Err(RebalanceInProgress));
    assert_eq!(world.commit(("a", 2), (ORDERS, 2), Some(7)), Ok(()));
    assert_eq!(world.commit(ANONYMOUS, (ORDERS, 2), Some(7)), Ok(()));
    let zombie = world.commit(("a", 1), (ORDERS, 2), Some(7));
    assert_eq!(zombie, Err(IllegalGeneration));
}

#[test]
fn a_commit_counts_as_a_heartbeat() {
    let mut world = World::stable(&["a"]);
    world.pass(SESSION_MS - 1);
    world.commit(("a", 1), (ORDERS, 1), None).unwrap();
    world.pass(SESSION_MS - 1);
    assert_eq!(world.state(), "Stable");
}

#[test]
fn offsets_in_a_transaction_count_once_it_commits_even_after_a_restart() {
    let mut world = World::new();
    world.commit(ANONYMOUS, (ORDERS, 3), Some(7)).unwrap();
    world.commit(ANONYMOUS, (ORDERS, 9), Some(8)).unwrap();
    world.restart();
    assert_eq!(world.committed(ORDERS), None);
    world.end_transaction(7, true);
    assert!(world.is_pending(ORDERS));
    world.end_transaction(8, false);
    assert!(!world.is_pending(ORDERS));
    assert_eq!(world.committed(ORDERS), Some(3));
}

#[test]
fn the_later_record_wins_whenever_its_transaction_ends() {
    let mut world = World::new();
    world.commit(ANONYMOUS, (ORDERS, 3), Some(7)).unwrap();
    world.commit(ANONYMOUS, (ORDERS, 5), None).unwrap();
    world.end_transaction(7, true);
    assert_eq!(world.committed(ORDERS), Some(5));
}

#[test]
fn only_an_empty_group_is_deleted_and_its_open_offsets_go_too() {
    let mut world = World::stable(&["a"]);
    world.commit(("a", 1), (ORDERS, 3), None).unwrap();
    world.commit(("a", 1), (USERS, 4), Some(7)).unwrap();
    assert_eq!(world.table.delete(GROUP), Err(NonEmptyGroup));
    world.leave(dynamic("a")).unwrap();
    assert_eq!(world.table.delete(GROUP), Ok(()));
    assert_eq!(world.table.delete(GROUP), Err(GroupIdNotFound));
    world.store();
    world.end_transaction(7, true);
    world.restart();
    assert_eq!((world.state(), world.quota.used_bytes()), ("Dead", 0));
}

#[test]
fn offsets_of_a_subscribed_topic_can_not_be_deleted() {
    let mut world = World::stable(&["a"]);
    world.commit(("a", 1), (ORDERS, 3), None).unwrap();
    world.commit(("a", 1), (USERS, 4), None).unwrap();
    world.store();
    let results = world
        .table
        .delete_offsets(GROUP, &[ORDERS, USERS], &world.topics);
    assert_eq!(results, Ok(vec![Err(GroupSubscribedToTopic), Ok(())]));
    assert_eq!(world.committed(ORDERS), Some(3));
    assert_eq!(world.committed(USERS), None);
}

#[test]
fn offsets_expire_when_the_group_has_been_empty_for_the_retention() {
    let mut world = World::stable(&["a"]);
    world.commit(("a", 1), (ORDERS, 3), None).unwrap();
    world.pass(SESSION_MS);
    world.restart();
    world.pass(RETENTION_MS - 1);
    world.sweep();
    assert_eq!(world.committed(ORDERS), Some(3));
    world.pass(1);
    world.sweep();
    assert_eq!(world.committed(ORDERS), None);
    world.sweep();
    world.restart();
    assert_eq!(world.state(), "Dead");
}

#[test]
fn a_live_group_loses_only_old_offsets_of_topics_that_it_left() {
    let mut world = World::stable(&["a"]);
    world.commit(("a", 1), (ORDERS, 3), None).unwrap();
    world.commit(("a", 1), (USERS, 4), None).unwrap();
    world.now.wall_ms += RETENTION_MS as i64;
    world.sweep();
    assert_eq!(world.committed(ORDERS), Some(3));
    assert_eq!(world.committed(USERS), None);
}

#[test]
fn expiry_spares_a_commit_that_is_on_its_way() {
    let mut world = World::new();
    world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
    world.store();
    world.pass(RETENTION_MS);
    let replayed = world.table.commits();
    world.commit(ANONYMOUS, (ORDERS, 4), None).unwrap();
    let table = &mut world.table;
    table.expire_offsets(GROUP, replayed, &world.topics, world.now);
    assert_eq!(world.committed(ORDERS), Some(4));
}

#[test]
fn offsets_go_with_their_topic_but_not_because_metadata_lags() {
    let mut world = World::new();
    world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
    world.topics = Catalog(0, Vec::new());
    world.sweep();
    assert_eq!(world.committed(ORDERS), Some(3));
    world.topics = Catalog(2, Vec::new());
    world.sweep();
    assert_eq!(world.committed(ORDERS), None);
}

#[test]
fn a_full_quota_refuses_new_offsets_and_lets_known_ones_move() {
    let mut world = World::with_quota(2_300);
    world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
    world.store();
    let refusal = world.commit(ANONYMOUS, (USERS, 1), None);
    assert_eq!(refusal, Err(InvalidCommitOffsetSize));
    assert_eq!(world.commit(ANONYMOUS, (ORDERS, 4), None), Ok(()));
}

#[test]
fn a_full_quota_lets_one_transaction_move_an_offset_but_not_many() {
    let mut world = World::with_quota(2_300);
    world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
    world.store();
    assert_eq!(world.commit(ANONYMOUS, (ORDERS, 4), Some(7)), Ok(()));
    world.store();
    let refusal = world.commit(ANONYMOUS, (ORDERS, 5), Some(8));
    assert_eq!(refusal, Err(InvalidCommitOffsetSize));
}

#[test]
fn a_commit_on_its_way_to_the_log_holds_its_room() {
    let mut world = World::with_quota(2_300);
    let request = world.commit_request(ANONYMOUS, (ORDERS, 3));
    let _on_its_way = world
        .table
        .commit(GROUP, request, false, world.now)
        .unwrap();
    let refusal = world.commit(ANONYMOUS, (USERS, 1), None);
    assert_eq!(refusal, Err(InvalidCommitOffsetSize));
}

#[test]
fn a_load_drops_a_deleted_group_as_soon_as_it_has_read_of_that() {
    for has_members in [false, true] {
        let mut world = World::new();
        if has_members {
            world = World::stable(&["a"]);
            world.leave(dynamic("a")).unwrap();
        }
        world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
        world.store();
        world.table.delete(GROUP).unwrap();
        world.store();
        world.replayed = 0;
        world.replay(Some(world.now.uptime));
        assert_eq!(world.quota.used_bytes(), 0);
    }
}

#[test]
fn cut_off_or_boastful_subscriptions_are_unreadable() {
    let whole = protocols(&["range"], "orders").remove(0).metadata;
    assert_eq!(subscribed_topics(&whole, 1), Some(vec!["orders"]));
    assert_eq!(subscribed_topics(&whole, 0), None);
    for length in 0..whole.len() {
        assert_eq!(subscribed_topics(&whole[..length], 1), None);
    }
    assert_eq!(subscribed_topics(b"\0\0\x7f\xff\xff\xff", usize::MAX), None);
}
