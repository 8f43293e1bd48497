//! Elects the best replica that is left, when an operator says that the majority is gone for good.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::replicas::METADATA_LOG;
use super::wire::{Request, WireCandidacy};
use super::{Change, Cluster, ElectionError, Metadata, Topic, UpdateError};
use crate::model::{ApiError, FormatLevel, NodeId, Offset, PartitionKey};
use crate::partition::{Partitions, Unavailable};
use crate::replication::Candidacy;
use crate::runtime::within;

/// A node that takes longer to answer is gone.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// For a node that is up to open its replica, and for the winner to be known.
const PATIENCE: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(250);
/// More changes than the lost end of a metadata log is likely to have held.
const SKIPPED_VERSIONS: usize = 10_000;
/// More producer ids than those changes could have given out.
const SKIPPED_PRODUCER_IDS: i64 = 1 << 32;

/// The outcome of an unclean election.
pub struct Elected {
    pub node: NodeId,
    /// Records from here on, if there were any, are lost.
    pub end_offset: Offset,
}

impl Cluster {
    pub async fn elect_unclean(
        self: &Rc<Self>,
        topic: &Topic,
        index: i32,
    ) -> Result<Elected, ElectionError> {
        let placement = topic.placement(index)?;
        let replicas = (placement.slot, placement.holders());
        self.elect_survivor(topic.key(index), replicas).await
    }

    /// As [`Self::elect_unclean`], for the metadata log. [`Self::skip_lost_metadata`] must follow.
    pub async fn elect_unclean_controller(self: &Rc<Self>) -> Result<Elected, ElectionError> {
        self.elect_survivor(METADATA_LOG, (0, &self.nodes())).await
    }

    /// Moves the metadata past the versions and producer ids that its lost end may have used. A node
    /// that returns with that end would take no metadata of a lower version.
    pub async fn skip_lost_metadata(self: &Rc<Self>) -> Result<(), UpdateError> {
        let skip = |metadata: &Metadata| {
            let next = Change::NextProducerId(metadata.next_producer_id + SKIPPED_PRODUCER_IDS);
            Ok((vec![next; SKIPPED_VERSIONS], ()))
        };
        self.store(skip).await.map(drop)
    }

    async fn elect_survivor(
        self: &Rc<Self>,
        key: PartitionKey,
        (slot, holders): (u64, &[NodeId]),
    ) -> Result<Elected, ElectionError> {
        let not_needed = || ElectionError::NotNeeded("The partition has a leader");
        if self.leader_of(key).is_some() {
            return Err(not_needed());
        }
        self.require_format_level(FormatLevel::SECOND, "An unclean election")?;
        let scheduler = self.shard.scheduler();
        let deadline = scheduler.uptime() + PATIENCE;
        let (node, best, term) = loop {
            let chosen = self.canvass(key, slot, holders).await.and_then(choose);
            if self.leader_of(key).is_some() {
                return Err(not_needed());
            }
            match chosen {
                Ok(Some(chosen)) => break chosen,
                Ok(None) => return Err(ElectionError::NoSurvivor),
                Err(error) if scheduler.uptime() >= deadline => return Err(error),
                Err(_) => scheduler.sleep(RETRY).await,
            }
        };
        let seized = self.ask::<bool>(node, slot, Request::Seize(key, term));
        if within(scheduler, ANSWER_TIMEOUT, seized).await == Some(Ok(false)) {
            return Err(ElectionError::Declined(node));
        }
        let leads = || self.leader_of(key).map(drop);
        if (within(scheduler, PATIENCE, self.changed().until(leads)).await).is_none() {
            return Err(ElectionError::Undecided(node));
        }
        let end_offset = best.end_offset;
        Ok(Elected { node, end_offset })
    }

    /// The replicas that are left. Fails while one that is up has yet to open.
    async fn canvass(
        self: &Rc<Self>,
        key: PartitionKey,
        slot: u64,
        holders: &[NodeId],
    ) -> Result<Vec<(NodeId, Candidacy)>, ElectionError> {
        let ask = async |&node: &NodeId| {
            let asked = self.ask::<Option<WireCandidacy>>(node, slot, Request::Canvass(key));
            match within(self.shard.scheduler(), ANSWER_TIMEOUT, asked).await {
                Some(Ok(candidacy)) => Ok(candidacy.map(|it| (node, it.into()))),
                _ if !self.is_live(node) => Ok(None),
                _ => Err(ElectionError::StillOpening(node)),
            }
        };
        let answers = join_all(holders.iter().map(ask)).await.into_iter();
        answers.filter_map(Result::transpose).collect()
    }

    /// `None` if this shard's replica cannot be opened.
    pub(super) fn candidacy(&self, key: PartitionKey) -> Result<Option<Candidacy>, ApiError> {
        let partition = self.shard.service::<Partitions>().get(key);
        match partition.and_then(|it| it.check_alive().map(|()| it.candidacy())) {
            Err(Unavailable::Storage(_)) => Ok(None),
            candidacy => Ok(candidacy?),
        }
    }
}

/// The best replica, and the highest term. Fails if these can do without an unclean election.
fn choose(
    left: Vec<(NodeId, Candidacy)>,
) -> Result<Option<(NodeId, Candidacy, u64)>, ElectionError> {
    let best = left
        .iter()
        .max_by_key(|(_, it)| (it.last_entry, it.has_vote));
    let Some(&(node, best)) = best else {
        return Ok(None);
    };
    let votes = left.iter().filter(|(_, it)| it.has_vote).count();
    let has_majority = votes >= best.quorum && left.len() > best.voters / 2;
    if has_majority || left.iter().any(|(_, it)| it.has_leader) {
        return Err(ElectionError::MajorityIsUp);
    }
    let term = left.iter().map(|(_, it)| it.term).max();
    Ok(Some((node, best, term.unwrap_or(best.term))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_log_wins_and_only_where_no_ordinary_election_can() {
        let replica = |last_entry, has_vote| Candidacy {
            last_entry,
            end_offset: Offset(0),
            term: last_entry.0 + 1,
            has_leader: false,
            has_vote,
            voters: 5,
            quorum: 3,
        };
        let chosen = |left: &[Candidacy]| {
            let left = (1..).map(NodeId).zip(left.iter().copied()).collect();
            choose(left).map(|chosen| chosen.map(|(node, _, term)| (node.0, term)))
        };
        let (long, new) = (replica((2, 90), true), replica((3, 40), true));
        let blank = replica((0, 0), false);
        assert_eq!(chosen(&[long, new, blank]), Ok(Some((2, 4))));
        assert_eq!(chosen(&[long, replica((2, 91), false)]), Ok(Some((2, 3))));
        assert_eq!(chosen(&[]), Ok(None));
        assert!(chosen(&[long, new, long]).is_err());
        let led = Candidacy {
            has_leader: true,
            ..long
        };
        assert!(chosen(&[led, new]).is_err());
    }
}
