//! Golden bytes of the stored records. A test that fails here means that stored data would not open.

use super::consumers::{Consumer, names};
use super::*;
use crate::coordinator::groups::modern::{Assignor, Kind, Matches};
use crate::coordinator::groups::records::{Progress, Unfinished};

const FIRST_GROUP_KEY: &[u8] = b"\0\x01g";
const FIRST_STABLE_GROUP: &[u8] = b"\0\x08consumer\x02\x05range\x01a\0\x01\x01a\x01\x01i\x06client\
    \x0a/127.0.0.1\x90\x4e\xe0\xd4\x03\x01\x05range\x0e\0\x03\0\0\0\x01\0\x06orders\x01a";
const FIRST_EMPTY_GROUP: &[u8] = b"\0\x08consumer\x04\0\0\x01\xd8\x04\0";
const FIRST_OFFSET_KEY: &[u8] = b"\x01\x01g\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0";
const FIRST_OFFSET: &[u8] = b"\0\x06\x08\x04note\xd8\x04\x01\x0a\x02";

impl World {
    fn records(&self) -> Vec<(&[u8], Option<&[u8]>)> {
        let records = self.log.iter().filter_map(|logged| match logged {
            Logged::Record((key, value), _) => Some((&**key, value.as_deref())),
            Logged::Outcome(..) => None,
        });
        records.collect()
    }

    /// A static member joins, commits and leaves, and then its group is deleted.
    fn live_a_classic_life(&mut self) {
        self.join(Join {
            identity: instance("", "i"),
            ..newcomer("a")
        });
        self.pass(300);
        self.sync("a", 1).answer().unwrap();
        let mut request = self.commit_request(("a", 1), (ORDERS, 3));
        let commit = &mut request.offsets[0].1;
        (commit.leader_epoch, commit.expires_ms) = (4, Some(5));
        commit.metadata = "note".into();
        self.send_commit(request, None).unwrap();
        self.leave(dynamic("a")).unwrap();
        self.table.delete(GROUP).unwrap();
        self.store();
    }
}

#[test]
fn the_first_format_does_not_change() {
    let mut world = World::new();
    world.live_a_classic_life();
    let expected = [
        (FIRST_GROUP_KEY, Some(FIRST_STABLE_GROUP)),
        (FIRST_OFFSET_KEY, Some(FIRST_OFFSET)),
        (FIRST_GROUP_KEY, Some(FIRST_EMPTY_GROUP)),
        (FIRST_OFFSET_KEY, None),
        (FIRST_GROUP_KEY, None),
    ];
    assert_eq!(world.records(), expected);
}

/// Each record as its key and its value, in hexadecimal. `T` stands for the id of `orders`.
fn spelt(records: &[(&[u8], Option<&[u8]>)]) -> Vec<String> {
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let spell = |(key, value): &(&[u8], _)| {
        format!("{} {}", hex(key), Option::map_or(*value, "-".into(), hex))
    };
    records
        .iter()
        .map(|it| spell(it).replace(&ORDERS.topic.to_string(), "T"))
        .collect()
}

#[test]
fn the_records_of_a_classic_group_are_kafkas() {
    let mut world = World::modern();
    world.live_a_classic_life();
    assert_eq!(
        spelt(&world.records()),
        [
            "0002000167 00030008636f6e73756d657200000001000572616e6765000161ffffffffffffffff000000010001610001690006636c69656e74000a2f3132372e302e302e310000ea60000027100000000e00030000000100066f72646572730000000161",
            "000100016700066f726465727300000000 0004000000000000000300000004056e6f7465000000000000012c030010T904e080000000000000001914e080000000000000005",
            "0002000167 00030008636f6e73756d657200000002ffffffff000000000000012c00000000",
            "000100016700066f726465727300000000 -",
            "0002000167 -"
        ]
    );
}

#[test]
fn the_records_of_a_consumer_group_are_kafkas() {
    let mut world = World::modern();
    let mut member = Consumer::with("a", |it| {
        (it.instance, it.rack) = (Some("i".into()), Some("r".into()));
        (it.pattern, it.assignor) = (Some("p".into()), Some(Assignor::Range));
    });
    member.step(&mut world).unwrap();
    let matches = Matches {
        topics: names(&["orders"]),
        version: 1,
    };
    (world
        .table
        .resolve(GROUP, ("a", "p".into()), matches, world.now))
    .unwrap();
    let mut classic = newcomer("b");
    classic.profile.protocols[0].metadata = Bytes::from_static(&[0; 10]);
    world.join(classic).answer().unwrap();
    member.beat.topics = Some(names(&[]));
    member.beat.pattern = Some("".into());
    member.step(&mut world).unwrap();
    world.keep_latest();
    let before = spelt(&world.records());
    world.reload();
    let parts = world.table.modern(GROUP).unwrap();
    assert_eq!(parts.member("a").unwrap().current.revoking.len(), 4);
    assert_eq!(
        before,
        [
            "0005000167000162 0000000007636c69656e740b2f3132372e302e302e3101000000ea60000100190100002710020672616e67650b000000000000000000000000",
            "0007000167000162 00000100",
            "0008000167000162 0000000000030000000000010100",
            "0005000167000161 00000269027207636c69656e740b2f3132372e302e302e3101000000ea600672616e676500",
            "0010000167000170 -",
            "0003000167 000000000004010008d1fba762150c532c",
            "0007000167000161 00000100",
            "0006000167 00000000000400",
            "0008000167000161 00000000000100000001010102T0500000000000000010000000200000003010011050000000100000001000000010000000100"
        ]
    );
}

#[test]
fn the_records_of_a_share_group_are_kafkas_but_for_its_progress() {
    let mut world = World::modern();
    Consumer::with("a", |it| it.kind = Kind::Share)
        .step(&mut world)
        .unwrap();
    let unfinished = vec![Unfinished {
        offsets: Offset(3)..Offset(5),
        deliveries: 1,
    }];
    let progress = Progress {
        next: Offset(9),
        unfinished,
    };
    world
        .table
        .claim_share(GROUP, ORDERS, (7, 1), world.now)
        .unwrap();
    for (sequence, progress) in [(2, progress.clone()), (1, Progress::at(Offset(0)))] {
        world
            .table
            .store_share(GROUP, ORDERS, (7, sequence), progress)
            .unwrap();
    }
    world.restart();
    assert_eq!(
        spelt(&world.records()),
        [
            "000a000167000161 00000007636c69656e740b2f3132372e302e302e3102076f726465727300",
            "000b000167 000000000001ce6dcf861956fba800",
            "000d000167000161 000002T05000000000000000100000002000000030000",
            "000c000167 00000000000100",
            "000e000167000161 000000000001000000000002T05000000000000000100000002000000030000",
            "7702000167T00000000 0001070202011201060a01"
        ]
    );
    assert_eq!(
        world.table.claim_share(GROUP, ORDERS, (8, 1), world.now),
        Ok(Some(progress.clone()))
    );
    assert_eq!(
        world.table.store_share(GROUP, ORDERS, (7, 3), progress),
        Err(ErrorCode::FencedStateEpoch)
    );
}

#[test]
fn a_record_of_a_later_version_is_not_passed_over() {
    let from_the_future = (&b"\x09"[..], None);
    let replayed = (World::new().table).replay(Offset(0), from_the_future, None, None);
    assert!(replayed.is_err());
}
