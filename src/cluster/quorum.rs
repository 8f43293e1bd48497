//! The state of the metadata log's Raft group, as Kafka's tools ask for it.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::leaders::no_leader;
use super::wire::{PartitionCall, Request};
use super::{Cluster, METADATA_LOG};
use crate::model::{ApiError, LeaderEpoch, NodeId, Offset};
use crate::runtime::within;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Quorum {
    pub leader: NodeId,
    pub epoch: LeaderEpoch,
    pub replicas: Vec<QuorumReplica>,
}

pub struct QuorumReplica {
    pub node: NodeId,
    pub is_voter: bool,
    /// What it has applied, or `None` if it does not answer.
    pub log_end: Option<Offset>,
}

impl Cluster {
    pub async fn quorum(self: &Rc<Self>) -> Result<Quorum, ApiError> {
        let (leader, lead) = self.leader_of(METADATA_LOG).ok_or_else(no_leader)?;
        let survey = async |&node: &NodeId| {
            let asked = self.ask(
                node,
                0,
                Request::Partition(METADATA_LOG, PartitionCall::LogEnd),
            );
            let answer = within(self.shard.scheduler(), SURVEY_TIMEOUT, asked).await;
            QuorumReplica {
                node,
                is_voter: lead.members.voters.contains(&node),
                log_end: answer.and_then(Result::ok),
            }
        };
        let members = lead.members.voters.iter().chain(&lead.members.learners);
        let replicas = join_all(members.map(survey)).await;
        Ok(Quorum {
            leader,
            epoch: lead.epoch,
            replicas,
        })
    }
}
