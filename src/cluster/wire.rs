//! The calls between nodes and their replies, as postcard. Nothing here may change: a new request
//! goes last, and is sent only from the format level that knows it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::NodeRecord;
use crate::model::{
    LeaderEpoch, LogIndex, NodeId, Offset, PartitionKey, Producer, TopicConfig, TopicId, mirror,
};
use crate::partition::KeyQuery;
use crate::peer::WireEndpoint;
use crate::replication::{Candidacy, Leadership, StoredMembers};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Request {
    /// Gives an `Option<WireBulletin>`.
    Watch {
        seen: Option<u64>,
    },
    /// Gives an `Offset`, a version of the metadata that has the record.
    Register {
        node: NodeId,
        record: WireNode,
        is_forwarded: bool,
    },
    /// Gives [`Submitted`].
    Submit {
        version: Offset,
        records: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    },
    Sync(Offset),
    /// The epoch fences a request that was held up while the partition was led elsewhere.
    Transact(PartitionKey, LeaderEpoch, TransactionStep),
    /// Gives whether the handover has begun.
    Elect(PartitionKey, NodeId),
    /// Gives an `Option<u64>` for each.
    Survivors(Vec<(PartitionKey, Offset)>),
    /// Gives an `Option<WireCandidacy>`. This and all below are of the second format level.
    Canvass(PartitionKey),
    /// With the highest term that any replica knows. Gives whether it has taken the lead.
    Seize(PartitionKey, u64),
    /// For a group's coordinator, which alone knows what the bytes mean. Gives bytes.
    Group(Vec<u8>),
    Partition(PartitionKey, PartitionCall),
    /// Gives whether a repair has left files of the topic.
    HasOriginals(TopicId),
    Join(Joining),
}

/// Partitions that a transaction's coordinator is to add to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joining {
    pub id: String,
    pub producer: Producer,
    pub partitions: Vec<PartitionKey>,
    /// A version of the metadata that has their topics.
    pub seen_in: Offset,
}

/// For a partition's leader, unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum PartitionCall {
    Ping,
    /// Gives `KeyRecords`.
    ReadKey(KeyQuery),
    /// Gives `Forgotten`.
    ForgetKey {
        key: Vec<u8>,
        timeout_ms: u64,
    },
    /// Gives the `LogIndex` for the next.
    Erase {
        below: Offset,
    },
    /// For any replica. Gives a `bool`.
    HasErased(LogIndex),
    /// Gives the first `Offset`, or the words for a conflict.
    Append {
        batch: Vec<u8>,
        timeout_ms: u64,
    },
    /// Gives a `DryRun`.
    DryRun(TopicConfig),
    /// Gives a `String`.
    Explain(Offset),
    /// For any replica. Gives an `Offset`.
    LogEnd,
}

/// A refusal is Kafka's error code, and its cause.
pub(super) type Reply<T> = Result<T, (i16, String)>;

/// What became of some changes, and the version that the metadata log had reached then.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Submitted {
    Stored(Offset),
    /// Another change came first.
    Stale(Offset),
}

/// What a coordinator tells a partition of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct TransactionStep {
    pub producer: Producer,
    pub coordinator_epoch: i32,
    /// `None` begins it.
    pub commit: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WireNode {
    address: WireEndpoint,
    listeners: BTreeMap<String, WireEndpoint>,
    disk: Uuid,
    since: Offset,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WireBulletin {
    pub version: u64,
    pub by_shard: Vec<Vec<(PartitionKey, WireLeadership)>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WireLeadership {
    epoch: LeaderEpoch,
    in_sync: Vec<NodeId>,
    members: StoredMembers,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WireCandidacy {
    last_entry: (u64, u64),
    end_offset: Offset,
    term: u64,
    has_leader: bool,
    has_vote: bool,
    voters: usize,
    quorum: usize,
}

mirror!(NodeRecord <=> WireNode { address, disk, since; each listeners });
mirror!(Leadership <=> WireLeadership { epoch, in_sync, members });
mirror!(Candidacy <=> WireCandidacy {
    last_entry, end_offset, term, has_leader, has_vote, voters, quorum
});

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Endpoint;
    use crate::replication::Members;
    use crate::testing::golden::{KEY, UUID, assert_golden};

    #[test]
    fn requests_keep_their_bytes() {
        let endpoint = |host: &str, port| Endpoint {
            host: host.into(),
            port,
        };
        let record = NodeRecord {
            address: endpoint("a", 1),
            listeners: [("l".into(), endpoint("b", 2))].into(),
            disk: UUID,
            since: Offset(4),
        };
        let register = Request::Register {
            node: NodeId(3),
            record: record.into(),
            is_forwarded: true,
        };
        let submit = Request::Submit {
            version: Offset(5),
            records: vec![(b"k".into(), Some(b"v".into())), (b"t".into(), None)],
        };
        let step = TransactionStep {
            producer: Producer { id: 7, epoch: 1 },
            coordinator_epoch: 2,
            commit: Some(false),
        };
        for (request, hex) in [
            (Request::Watch { seen: Some(300) }, "00 01ac02"),
            (register, "01 06 016101 01016c016202 UUID 08 01"),
            (submit, "02 0a 02 016b010176 017400"),
            (Request::Sync(Offset(6)), "03 0c"),
            (
                Request::Transact(KEY, LeaderEpoch(4), step),
                "04 KEY 08 0e02 04 0100",
            ),
            (Request::Elect(KEY, NodeId(2)), "05 KEY 04"),
            (Request::Survivors(vec![(KEY, Offset(9))]), "06 01 KEY 12"),
            (Request::Canvass(KEY), "07 KEY"),
            (Request::Seize(KEY, 9), "08 KEY 09"),
        ] {
            assert_golden(&request, hex);
        }
    }

    #[test]
    fn calls_of_the_second_format_keep_their_bytes() {
        let query = KeyQuery {
            key: b"k".into(),
            from: Offset(1),
            last: Some(3),
            max_records: 4,
            max_bytes: 5,
        };
        let (key, batch, timeout_ms) = (b"k".into(), b"b".into(), 9);
        for (call, hex) in [
            (PartitionCall::Ping, "00"),
            (PartitionCall::ReadKey(query), "01 016b 02 0103 04 05"),
            (PartitionCall::ForgetKey { key, timeout_ms }, "02 016b 09"),
            (PartitionCall::Erase { below: Offset(2) }, "03 04"),
            (PartitionCall::HasErased(LogIndex(2)), "04 02"),
            (PartitionCall::Append { batch, timeout_ms }, "05 0162 09"),
            (PartitionCall::DryRun(TopicConfig::new()), "06 00"),
            (PartitionCall::Explain(Offset(2)), "07 04"),
            (PartitionCall::LogEnd, "08"),
        ] {
            assert_golden(&Request::Partition(KEY, call), &format!("0a KEY {hex}"));
        }
        let joining = Joining {
            id: "t".into(),
            producer: Producer { id: 7, epoch: 1 },
            partitions: vec![KEY],
            seen_in: Offset(3),
        };
        assert_golden(&Request::Group(vec![1]), "09 0101");
        assert_golden(&Request::HasOriginals(KEY.topic), "0b UUID");
        assert_golden(&Request::Join(joining), "0c 0174 0e02 01 KEY 06");
    }

    #[test]
    fn replies_keep_their_bytes() {
        let lead = Leadership {
            epoch: LeaderEpoch(4),
            in_sync: vec![NodeId(1)],
            members: Members {
                voters: vec![NodeId(1), NodeId(2)],
                learners: vec![NodeId(3)],
                version: 9,
                is_final: false,
            },
        };
        let bulletin = WireBulletin {
            version: 5,
            by_shard: vec![vec![], vec![(KEY, lead.into())]],
        };
        assert_golden(
            &Reply::Ok(Some(bulletin)),
            "00 01 05 02 00 01 KEY 08 0102 020204 0106 09 00",
        );
        let candidacy = WireCandidacy::from(Candidacy {
            last_entry: (2, 90),
            end_offset: Offset(8),
            term: 4,
            has_leader: false,
            has_vote: true,
            voters: 5,
            quorum: 3,
        });
        assert_golden(&Reply::Ok(Some(candidacy)), "00 01 025a 10 04 00 01 05 03");
        assert_golden(&Reply::Ok(Submitted::Stored(Offset(1))), "00 00 02");
        assert_golden(&Reply::Ok(Submitted::Stale(Offset(1))), "00 01 02");
        assert_golden(&Reply::<()>::Err((6, "no".into())), "01 0c 026e6f");
    }
}
