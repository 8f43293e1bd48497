//! Moves replicas and leaders, and retires nodes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use super::{Caller, Service, WAVE};
use crate::cluster::{Elected, ElectionError, Metadata, Topic};
use crate::model::{ApiError, METADATA_TOPIC, NodeId};
use crate::security::{Operation, Resource};

/// By topic, the indexes of some partitions.
pub type PartitionSet<'a> = BTreeMap<&'a str, BTreeSet<i32>>;

pub struct Reassignment<'a> {
    pub topic: &'a str,
    pub index: i32,
    /// `None` cancels the move that is under way.
    pub replicas: Option<Vec<NodeId>>,
}

/// A reassignment that is under way.
pub struct Move {
    pub index: i32,
    pub replicas: Vec<NodeId>,
    pub adding: Vec<NodeId>,
    pub removing: Vec<NodeId>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Election {
    Preferred,
    Unclean,
}

impl Caller {
    /// The partitions that a request names, each once. With no list, all there are.
    pub async fn partition_set<'a>(
        &self,
        metadata: &'a Metadata,
        asked: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
    ) -> PartitionSet<'a> {
        let mut set = PartitionSet::new();
        for topic in metadata.topics().take_while(|_| asked.is_none()) {
            set.insert(&topic.name, topic.indexes().collect());
            self.pace().await;
        }
        for (name, indexes) in asked.into_iter().flatten() {
            let known = set.entry(name).or_default();
            for wave in indexes.chunks(WAVE) {
                known.extend(wave);
                self.pace().await;
            }
            self.pace().await;
        }
        set
    }
}

impl Service {
    /// Starts or cancels each move, and gives the outcomes in order.
    pub async fn reassign(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = Reassignment<'_>>,
        may_resize: bool,
    ) -> Result<Vec<Result<(), ApiError>>, ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let mut outcomes = Vec::new();
        for wave in caller.collect(asked).await.chunks(WAVE) {
            let planned = self.plan_audited(caller, false, |metadata, planner| {
                let plan = |it: &Reassignment| {
                    let topic = metadata.topic(it.topic)?;
                    planner.reassign(topic, it.index, it.replicas.clone(), may_resize)
                };
                Vec::from_iter(wave.iter().map(plan))
            });
            outcomes.extend(planned.await?);
            caller.pace().await;
        }
        Ok(outcomes)
    }

    /// By topic, those of the partitions that are being moved.
    pub async fn list_reassignments<'a>(
        &self,
        caller: &Caller,
        partitions: PartitionSet<'a>,
    ) -> Result<Vec<(&'a str, Vec<Move>)>, ApiError> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let (metadata, mut topics) = (self.cluster.metadata(), Vec::new());
        for (name, indexes) in partitions {
            let topic = metadata.topic(name).ok();
            let moves = indexes.into_iter().map(|index| move_of(topic?, index));
            let moves = Vec::from_iter(caller.collect(moves).await.into_iter().flatten());
            topics.extend((!moves.is_empty()).then_some((name, moves)));
        }
        Ok(topics)
    }

    /// Gives each partition's outcome, in the set's order. An election that is an error is
    /// reported only to who may hold one.
    pub async fn elect_leaders(
        &self,
        caller: &Caller,
        election: Result<Election, ApiError>,
        partitions: &PartitionSet<'_>,
        is_for_all: bool,
    ) -> Result<Vec<Result<(), ApiError>>, ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let (election, metadata) = (election?, self.cluster.metadata());
        let named = partitions.iter();
        let named = named.flat_map(|(name, indexes)| indexes.iter().map(|index| (*name, *index)));
        let mut is_any_known = is_for_all;
        let named = named.inspect(|(name, index)| {
            is_any_known |= (metadata.topic(name)).is_ok_and(|it| it.placement(*index).is_ok());
        });
        let named = caller.collect(named).await;
        let restored = match election == Election::Unclean && is_any_known {
            true => self.restore_metadata(caller).await,
            false => Ok(()),
        };
        let elect = async |&(name, index): &(&str, i32)| {
            let topic = metadata.topic(name)?;
            restored.clone()?;
            if election == Election::Preferred {
                return Ok(self.cluster.elect_preferred(topic, index).await?);
            }
            let elected = self.cluster.elect_unclean(topic, index).await;
            Ok(self.audit_election(caller, topic.partition_name(index), elected)?)
        };
        let mut outcomes = Vec::new();
        for wave in named.chunks(WAVE) {
            outcomes.extend(join_all(wave.iter().map(&elect)).await);
            caller.pace().await;
        }
        Ok(outcomes)
    }

    /// Without a leader of the metadata no node can open a replica, and no producer can get an id.
    async fn restore_metadata(&self, caller: &Caller) -> Result<(), ApiError> {
        let elected = self.cluster.elect_unclean_controller().await;
        match self.audit_election(caller, format!("{METADATA_TOPIC}-0"), elected) {
            Ok(()) => Ok(self.cluster.skip_lost_metadata().await?),
            Err(ElectionError::NotNeeded(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// An election that timed out may yet take effect, so it is noted too.
    fn audit_election(
        &self,
        caller: &Caller,
        partition: impl ToString,
        outcome: Result<Elected, ElectionError>,
    ) -> Result<(), ElectionError> {
        let detail = match &outcome {
            Ok(Elected { node, end_offset }) => format!("leader={node} end_offset={end_offset}"),
            Err(error @ ElectionError::Undecided(_)) => error.to_string(),
            Err(_) => return outcome.map(drop),
        };
        self.audit_change(caller, "unclean_election", partition, detail);
        outcome.map(drop)
    }

    /// Forgets a node that is stopped and holds nothing.
    pub async fn retire_node(&self, caller: &Caller, node: NodeId) -> Result<(), ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let planned = self
            .cluster
            .plan_topics(false, |metadata, planner| planner.retire(metadata, node));
        planned.await??;
        self.audit_change(caller, "retire_node", node, String::new());
        Ok(())
    }
}

fn move_of(topic: &Topic, index: i32) -> Option<Move> {
    let placement = topic.placement(index).ok()?;
    let moving = placement.moving.as_ref()?;
    let without = |nodes: &[NodeId], left_out: &[NodeId]| {
        let kept = nodes.iter().filter(|node| !left_out.contains(node));
        kept.copied().collect()
    };
    Some(Move {
        index,
        replicas: moving.holders.clone(),
        adding: without(&placement.replicas, &moving.from),
        removing: without(&moving.holders, &placement.replicas),
    })
}
