//! Raises the format level, once no node can be surprised by it.
//!
//! It takes two steps. A node that finds that every node knows a higher level, or that another has
//! found so, takes that level as its own format: it says so in its identity file, which keeps an
//! older whittle out of its directory, and it refuses older peers. Once every node has done that,
//! the leader of the metadata log stores the level. Until then nothing new is written or sent.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::replicas::METADATA_LOG;
use super::saved_identity::SavedIdentity;
use super::{Change, Cluster, Member, Metadata, UpdateError};
use crate::model::{ApiError, ErrorCode, FormatLevel, NodeId};
use crate::peer::Formats;
use crate::runtime::LogLimiter;

const PERIOD: Duration = Duration::from_millis(500);
/// A new cluster does not serve until its level is stored.
const PERIOD_WHILE_FORMING: Duration = Duration::from_millis(50);
const WARNING_PERIOD: Duration = Duration::from_secs(600);
const RETRY_ALONE: Duration = Duration::from_secs(10);

/// What each other node said when it was last asked. `None` for one that did not answer.
pub(super) type Survey = BTreeMap<NodeId, Option<Formats>>;

impl Cluster {
    /// Refuses `feature`, which starts the message, until the cluster has reached `level`.
    pub fn require_format_level(&self, level: FormatLevel, feature: &str) -> Result<(), ApiError> {
        let current = self.metadata().format_level;
        if current >= level {
            return Ok(());
        }
        let obstacle = self.mode.format_obstacle(level);
        let message = format!(
            "{feature} needs format level {level}, and the cluster is at level {current}: {}",
            obstacle.as_deref().unwrap_or("it is about to rise")
        );
        Err(ApiError::new(ErrorCode::UnsupportedVersion, message))
    }

    /// From now on, no whittle that knows less than `format` may use this node's directory, or be
    /// its peer. Runs on shard 0.
    pub(super) async fn take_format(&self, format: FormatLevel) -> io::Result<()> {
        let saved_identity = self.shard.service::<SavedIdentity>();
        if format > saved_identity.format() {
            saved_identity
                .amend(|it| it.format = it.format.max(format))
                .await?;
            self.mode.announce_format(self, format).await;
        }
        Ok(())
    }

    async fn store_format_level(self: &Rc<Self>, level: FormatLevel) -> Result<(), UpdateError> {
        let raise = |metadata: &Metadata| {
            let change = (metadata.format_level < level).then_some(Change::FormatLevel(level));
            Ok((Vec::from_iter(change), ()))
        };
        self.store(raise).await.map(drop)
    }
}

/// A single node whose disk is full starts at the level that it has, and goes on trying.
pub(super) async fn raise_alone(cluster: Rc<Cluster>) {
    let raise = async |cluster: &Rc<Cluster>| {
        cluster.take_format(FormatLevel::LATEST).await?;
        anyhow::Ok(cluster.store_format_level(FormatLevel::LATEST).await?)
    };
    let Err(error) = raise(&cluster).await else {
        return;
    };
    tracing::warn!("cannot raise the format level yet: {error}");
    cluster.shard.clone().spawn(async move {
        while raise(&cluster).await.is_err() {
            cluster.shard.scheduler().sleep(RETRY_ALONE).await;
        }
    });
}

/// Runs on shard 0 of every node, until the cluster is at the highest level that the node knows.
pub(super) async fn keep_raising(cluster: Rc<Cluster>) {
    let member = &cluster.shard.service::<Member>();
    let warnings = LogLimiter::once_in(WARNING_PERIOD);
    while cluster.metadata().format_level < member.peers.formats().highest {
        if let Err(error) = raise(&cluster, member).await
            && warnings.admit(cluster.shard.scheduler().uptime()).is_some()
        {
            tracing::warn!("cannot raise the format level yet: {error}");
        }
        let period = match cluster.metadata().is_formed {
            true => PERIOD,
            false => PERIOD_WHILE_FORMING,
        };
        cluster.shard.scheduler().sleep(period).await;
    }
}

async fn raise(cluster: &Rc<Cluster>, member: &Member) -> anyhow::Result<()> {
    let (me, metadata) = (cluster.config.node_id, cluster.metadata());
    let mut others: BTreeSet<_> = metadata.nodes.keys().copied().collect();
    // Later, a node that is listed and is not in the metadata is one that was retired.
    if !metadata.is_formed {
        others.extend(member.config.peers.keys());
    }
    others.remove(&me);
    // An answer is not remembered, since a node may come back with an older whittle.
    let ask = async |node| (node, member.peers.probe(node).await.ok().map(|it| it.1));
    let survey = Survey::from_iter(join_all(others.into_iter().map(ask)).await);
    let told = survey.clone();
    cluster
        .tell_members(move |member| drop(member.survey.replace(told)))
        .await;

    let format = safe_format(member.peers.formats(), survey.values().copied());
    cluster.take_format(format).await?;
    let taken = survey.values().map(|it| it.map(|it| it.lowest));
    let level = taken.fold(Some(format), Option::min);
    let leads = cluster.leader_of(METADATA_LOG).map(|(node, _)| node) == Some(me);
    if let Some(level) = level.filter(|level| leads && *level > metadata.format_level) {
        cluster.store_format_level(level).await?;
    }
    Ok(())
}

/// The format that a node may take, given the answers of all the others.
pub(super) fn safe_format(
    own: Formats,
    others: impl IntoIterator<Item = Option<Formats>>,
) -> FormatLevel {
    let (mut taken, mut known) = (own.lowest, own.highest);
    for answer in others {
        taken = taken.max(answer.map_or(FormatLevel::FIRST, |it| it.lowest));
        known = known.min(answer.map_or(FormatLevel::FIRST, |it| it.highest));
    }
    taken.max(known)
}

pub(super) fn obstacle(survey: &Survey, level: FormatLevel) -> Option<String> {
    let causes = survey.iter().filter_map(|(node, answer)| match answer {
        None => Some(format!("node {node} cannot be reached")),
        Some(formats) if formats.highest < level => Some(format!("node {node} must be upgraded")),
        Some(_) => None,
    });
    Some(Vec::from_iter(causes).join(", ")).filter(|causes| !causes.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn formats(lowest: u32, highest: u32) -> Formats {
        Formats {
            lowest: FormatLevel(lowest),
            highest: FormatLevel(highest),
        }
    }

    #[test]
    fn a_format_is_taken_once_all_know_it_or_one_has_taken_it() {
        let (old, new, taken) = (formats(1, 1), formats(1, 3), formats(2, 3));
        for (others, expected) in [
            ([Some(new), Some(old)], 1),
            ([Some(new), None], 1),
            ([Some(new), Some(formats(1, 2))], 2),
            ([Some(taken), None], 2),
            ([Some(taken), Some(new)], 3),
        ] {
            assert_eq!(safe_format(new, others).0, expected, "{others:?}");
        }
    }

    #[test]
    fn the_nodes_that_are_behind_are_named() {
        let answers = [Some(formats(1, 1)), Some(formats(1, 2)), None];
        let mut survey = Survey::from_iter((1..).map(NodeId).zip(answers));
        assert_eq!(
            obstacle(&survey, FormatLevel::SECOND).unwrap(),
            "node 1 must be upgraded, node 3 cannot be reached"
        );
        survey.retain(|node, _| node.0 == 2);
        assert_eq!(obstacle(&survey, FormatLevel::SECOND), None);
    }
}
