//! How a connection begins, and who is let in. It does no I/O.
//!
//! The dialler sends a [`Preamble`] in the clear, so that the socket can move to its shard before
//! TLS has any state, and is sent one back. Then come TLS, a [`Hello`], an [`Answer`], and frames.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::model::{Endpoint, Excerpt, FormatLevel, NodeId};

const MAGIC: &[u8; 8] = b"whittle\0";
pub const MAX_HELLO_BYTES: usize = 4 << 10;

/// The format levels that a node works with. They are also the versions of this protocol.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Formats {
    /// The format of its data directory.
    pub lowest: FormatLevel,
    pub highest: FormatLevel,
}

impl Default for Formats {
    fn default() -> Self {
        Self {
            lowest: FormatLevel::FIRST,
            highest: FormatLevel::LATEST,
        }
    }
}

impl Formats {
    pub fn at_least(self, format: FormatLevel) -> Self {
        let lowest = self.lowest.max(format);
        Self { lowest, ..self }
    }

    /// Two nodes need a level in common.
    pub fn check(self, theirs: Self) -> Result<(), String> {
        if theirs.highest < self.lowest {
            return Err(format!(
                "it knows format level {}, and the cluster needs level {}; upgrade it",
                theirs.highest, self.lowest
            ));
        }
        if self.highest < theirs.lowest {
            return Err(format!(
                "it needs format level {}, and this whittle knows level {}; upgrade this node",
                theirs.lowest, self.highest
            ));
        }
        Ok(())
    }
}

/// Its layout is the same in every version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preamble {
    pub formats: Formats,
    tls: bool,
    /// From the dialler, the shard that it wants. In the reply, how many shards there are.
    pub shard: u16,
}

impl Preamble {
    pub const BYTES: usize = 13;

    pub fn new(formats: Formats, tls: bool, shard: usize) -> Self {
        Self {
            formats,
            tls,
            shard: shard as u16,
        }
    }

    pub fn encode(self) -> Vec<u8> {
        let Formats { lowest, highest } = self.formats;
        let fields = [lowest.0 as u8, highest.0 as u8, self.tls.into()];
        [&MAGIC[..], &fields, &self.shard.to_be_bytes()].concat()
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, String> {
        let [magic @ .., lowest, highest, tls, high, low] = *bytes;
        if magic != *MAGIC {
            return Err("it does not speak whittle's peer protocol".into());
        }
        Ok(Self {
            formats: Formats {
                lowest: FormatLevel(lowest.into()),
                highest: FormatLevel(highest.into()),
            },
            tls: tls != 0,
            shard: u16::from_be_bytes([high, low]),
        })
    }

    pub fn check(self, theirs: Self) -> Result<(), String> {
        self.formats.check(theirs.formats)?;
        match (self.tls, theirs.tls) {
            (true, false) => Err("it does not use TLS, and this node has --rpc-tls-cert".into()),
            (false, true) => Err("it uses TLS, and this node has no --rpc-tls-cert".into()),
            _ => Ok(()),
        }
    }
}

/// What a connection is for. It is sent as its place in this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    /// Only asks for the [`Standing`].
    Probe,
    /// Votes, heartbeats and acknowledgements.
    Control,
    /// Entries of logs.
    Bulk,
    /// Requests, whose replies come back on the same connection.
    Calls,
}

/// How a cluster began. Every member holds the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub cluster_id: String,
    /// The node that began the metadata log, and the data directory in which it did.
    pub founder: NodeId,
    pub founder_disk: Uuid,
}

/// What a node's data directory is.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Blank,
    /// Blank, and told to join the cluster with this id.
    Joining(String),
    /// It has a single node's data, under this cluster id.
    Single(String),
    Member(Origin),
}

impl Standing {
    pub fn cluster_id(&self) -> Option<&str> {
        match self {
            Self::Blank => None,
            Self::Joining(id) | Self::Single(id) => Some(id),
            Self::Member(origin) => Some(&origin.cluster_id),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Hello {
    pub from: NodeId,
    /// The dialler's own.
    pub shard: u16,
    /// Where the dialler can be dialled.
    pub address: Endpoint,
    pub standing: Standing,
    pub to: NodeId,
    pub lane: Purpose,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Welcome(Standing),
    /// The node that was dialled is starting, or has yet to find its cluster.
    NotYet,
    Refused(String),
}

impl Hello {
    /// The answer of node `me`. `is_known` says whether it has been told of the dialler's id.
    pub fn answer(&self, me: NodeId, standing: &Standing, is_known: bool) -> Answer {
        let Self { from, to, .. } = self;
        let cause = match (standing.cluster_id(), self.standing.cluster_id()) {
            _ if *to != me => format!("node {from} dialled node {to}, and reached node {me}"),
            _ if *from == me => format!("two nodes have the id {me}"),
            (Some(ours), Some(theirs)) if ours != theirs => format!(
                "node {from} belongs to another cluster, {}, than node {me}",
                Excerpt(theirs)
            ),
            (None, _) | (_, None) if !is_known => format!(
                "node {from} is a stranger to node {me}; \
                 to add it to a cluster, start it with --join and the cluster's id"
            ),
            _ => match (self.lane, standing, &self.standing) {
                (Purpose::Probe, ..) => return Answer::Welcome(standing.clone()),
                (_, Standing::Member(ours), Standing::Member(theirs)) if ours == theirs => {
                    return Answer::Welcome(standing.clone());
                }
                (_, Standing::Member(_), Standing::Member(_)) => format!(
                    "node {from} belongs to another cluster, made from a copy of the same directory"
                ),
                _ => return Answer::NotYet,
            },
        };
        Answer::Refused(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(cluster_id: &str, founder_disk: u128) -> Standing {
        Standing::Member(Origin {
            cluster_id: cluster_id.into(),
            founder: NodeId(1),
            founder_disk: Uuid::from_u128(founder_disk),
        })
    }

    fn hello(from: i32, to: i32, standing: Standing, lane: Purpose) -> Hello {
        Hello {
            from: NodeId(from),
            shard: 0,
            address: std::net::SocketAddr::from(([127, 0, 0, 1], 1)).into(),
            standing,
            to: NodeId(to),
            lane,
        }
    }

    #[test]
    fn only_a_member_of_the_same_cluster_may_do_more_than_probe() {
        use {Purpose::*, Standing::*};
        let ours = member("a", 1);
        for (hello, is_known, expected) in [
            (hello(2, 1, ours.clone(), Bulk), false, "Welcome"),
            (hello(2, 1, Blank, Probe), true, "Welcome"),
            (hello(9, 1, Joining("a".into()), Probe), false, "Welcome"),
            (hello(2, 1, Blank, Calls), true, "NotYet"),
            (hello(2, 1, Single("a".into()), Control), true, "NotYet"),
            (hello(9, 1, Blank, Probe), false, "a stranger"),
            (hello(2, 1, member("b", 1), Probe), true, "another cluster"),
            (hello(2, 1, member("a", 2), Bulk), true, "from a copy"),
            (hello(2, 3, ours.clone(), Bulk), true, "reached node 1"),
            (hello(1, 1, ours.clone(), Bulk), true, "two nodes"),
        ] {
            let answer = format!("{:?}", hello.answer(NodeId(1), &ours, is_known));
            assert!(answer.contains(expected), "{hello:?} got {answer}");
        }
    }

    #[test]
    fn a_preamble_keeps_its_layout_and_needs_a_level_in_common() {
        let ours = Preamble::new(
            Formats {
                lowest: FormatLevel(2),
                highest: FormatLevel(3),
            },
            true,
            258,
        );
        assert_eq!(ours.encode(), b"whittle\0\x02\x03\x01\x01\x02");
        let check = |bytes| Preamble::decode(bytes).and_then(|theirs| ours.check(theirs));
        assert_eq!(check(b"whittle\0\x01\x07\x01\0\0"), Ok(()));
        for (bytes, expected) in [
            (b"whittle\0\x04\x07\x01\0\0", "upgrade this node"),
            (b"whittle\0\x01\x01\x01\0\0", "needs level 2; upgrade it"),
            (b"whittle\0\x01\x02\x00\0\0", "does not use TLS"),
            (b"GET / HTTP/1.", "does not speak"),
        ] {
            assert!(check(bytes).unwrap_err().contains(expected));
        }
    }
}
