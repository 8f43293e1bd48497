//! Golden bytes of the stored records. A test that fails here means that stored data would not open.

use super::*;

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

#[test]
fn a_record_of_a_later_version_is_not_passed_over() {
    let from_the_future = (&b"\x09"[..], None);
    let replayed = (World::new().table).replay(Offset(0), from_the_future, None, None);
    assert!(replayed.is_err());
}
