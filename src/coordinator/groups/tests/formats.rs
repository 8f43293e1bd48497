//! A log that goes from the first format to Kafka's, whose keys name a topic and not its id.

use super::*;

const ANONYMOUS: (&str, i32) = ("", -1);
const NEW_ORDERS: PartitionKey = first_partition_of(3);

impl World {
    /// As the coordinator does it. Says whether the first format is gone.
    fn rewrite(&mut self) -> bool {
        self.store();
        self.table.use_kafka_format();
        let end = self.table.first_format_end().unwrap();
        self.table.rewrite(GROUP, &self.topics);
        self.store();
        let is_done = !self.table.needs_first_format(GROUP);
        if is_done {
            self.log.drain(..end.0 as usize);
            self.restart();
            assert_eq!(self.table.first_format_end(), None);
        }
        is_done
    }
}

#[test]
fn members_and_offsets_carry_over_but_for_those_of_deleted_topics() {
    let mut world = World::stable(&["a"]);
    world.commit(("a", 1), (ORDERS, 3), None).unwrap();
    world.commit(("a", 1), (USERS, 4), None).unwrap();
    world.topics = Catalog(0, vec![(ORDERS, "orders")]);
    assert!(!world.rewrite(), "the metadata may only be behind");
    world.restart();
    world.topics.0 = 2;
    assert!(world.rewrite());
    assert_eq!(
        [ORDERS, USERS].map(|key| world.committed(key)),
        [Some(3), None]
    );
    assert_eq!(world.sync("a", 1).answer().unwrap().assignment, "a");
}

#[test]
fn a_transaction_that_is_open_across_the_change_ends_as_it_would_have() {
    for (commits, expected) in [(true, 9), (false, 3)] {
        let mut world = World::new();
        world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
        world.commit(ANONYMOUS, (ORDERS, 9), Some(7)).unwrap();
        assert!(!world.rewrite());
        world.log.push(Logged::Outcome(7, commits));
        assert!(world.rewrite());
        assert_eq!(world.committed(ORDERS), Some(expected));
    }
}

#[test]
fn an_offset_that_is_deleted_during_the_change_stays_deleted() {
    for is_committed_again in [false, true] {
        let mut world = World::new();
        world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
        world.table.use_kafka_format();
        if is_committed_again {
            world.commit(ANONYMOUS, (ORDERS, 4), None).unwrap();
        }
        world.store();
        (world.table.delete_offsets(GROUP, &[ORDERS], &world.topics)).unwrap();
        world.store();
        world.keep_latest();
        world.reload();
        assert_eq!(world.committed(ORDERS), None);
    }
}

#[test]
fn the_offset_of_a_deleted_topic_never_takes_its_successors_with_it() {
    for transaction in [None, Some(7)] {
        let mut world = World::modern();
        world.commit(ANONYMOUS, (ORDERS, 3), None).unwrap();
        world.topics = Catalog(2, vec![(NEW_ORDERS, "orders")]);
        assert_eq!(world.committed(NEW_ORDERS), None);
        world
            .commit(ANONYMOUS, (NEW_ORDERS, 1), transaction)
            .unwrap();
        world.sweep();
        world.log.push(Logged::Outcome(7, true));
        world.sweep();
        world.restart();
        assert_eq!(
            [ORDERS, NEW_ORDERS].map(|key| world.committed(key)),
            [None, Some(1)]
        );
    }
}

#[test]
fn a_group_whose_name_looks_like_a_key_of_kafkas_is_read_in_its_own_format() {
    let (mut world, id) = (World::new(), "\0\x01x");
    let (waiter, _) = oneshot::channel();
    world.table.join(id, newcomer("a"), waiter, world.now);
    world.pass(SESSION_MS + 300);
    assert!(matches!(&world.log[0], Logged::Record((key, _), _) if key == "\0\x03\0\x01x"));
    world.restart();
    let groups = world.table.iter().map(|(id, group)| (id, group.types().0));
    assert_eq!(Vec::from_iter(groups), [(id, "classic")]);
}
