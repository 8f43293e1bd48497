//! How a replica's vote and a group's members are stored, as postcard. Nothing here may change.

use serde::{Deserialize, Serialize};

use super::Members;
use super::vote::Vote;
use crate::model::{NodeId, mirror};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StoredVote {
    term: u64,
    voted_for: u64,
    is_blank: bool,
}

/// In a log's entries, in its checkpoint, and in what a leader tells other nodes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredMembers {
    voters: Vec<NodeId>,
    learners: Vec<NodeId>,
    version: u64,
    is_final: bool,
}

mirror!(Vote <=> StoredVote { term, voted_for, is_blank });
mirror!(Members <=> StoredMembers { voters, learners, version, is_final });

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::golden::bytes_of;

    #[test]
    fn a_vote_keeps_its_bytes() {
        let vote = Vote {
            term: 300,
            voted_for: 2,
            is_blank: true,
        };
        let file = bytes_of("776869742d766f74 01000000 3e8f8007 0400000000000000 ac02 02 01");
        assert_eq!(vote.encode(), file);
        assert_eq!(Vote::decode(&file, "vote".as_ref()).unwrap(), vote);
    }

    #[test]
    fn an_entry_of_members_keeps_its_bytes() {
        let members = Members {
            voters: vec![NodeId(1), NodeId(2)],
            learners: vec![NodeId(3)],
            version: 9,
            is_final: true,
        };
        let head = bytes_of("02 020204 0106 09 01");
        assert_eq!(members.encode(), head);
        assert_eq!(Members::decode(&head), Some(members));
    }
}
