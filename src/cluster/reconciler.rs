//! The changes of metadata that nobody asks for. The leader of the metadata log makes them.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::liveness::View;
use super::member::Member;
use super::replicas::METADATA_LOG;
use super::{Change, Cluster, Metadata, Placement, Topic, UpdateError};
use crate::model::NodeId;

const PERIOD: Duration = Duration::from_millis(200);

pub(super) async fn run(cluster: Rc<Cluster>) {
    let member = &cluster.shard.service::<Member>();
    let me = Some(cluster.config.node_id);
    loop {
        if cluster.leader_of(METADATA_LOG).map(|(node, _)| node) == me {
            let stored = cluster.store(|metadata| Ok((due(member, metadata), ())));
            match stored.await {
                Ok(_) | Err(UpdateError::NoMajority) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        cluster.shard.scheduler().sleep(PERIOD).await;
    }
}

fn due(member: &Member, metadata: &Metadata) -> Vec<Change> {
    let view = member.view();
    let moved = metadata
        .topics()
        .filter_map(|topic| finish_moves(&view, metadata, topic));
    // Until every listed node votes, the loss of one could take the metadata with it.
    let all_vote = view.leads.get(&METADATA_LOG).is_some_and(|(_, lead)| {
        let mut listed = member.config.peers.keys();
        listed.all(|node| lead.members.voters.contains(node))
    });
    // A new cluster serves only at the level that its nodes have taken.
    let is_level = metadata.format_level >= member.peers.formats().lowest;
    let formed = (all_vote && is_level && !metadata.is_formed).then_some(Change::Formed);
    moved.chain(formed).collect()
}

/// Lets the old replicas go, of each partition whose group has become what was asked for.
fn finish_moves(view: &View, metadata: &Metadata, topic: &Topic) -> Option<Change> {
    let set = |nodes: &[NodeId]| BTreeSet::from_iter(nodes.iter().copied());
    let has_arrived = |index, placement: &Placement| {
        let moving = placement.moving.as_ref()?;
        let members = &view.leads.get(&topic.key(index))?.1.members;
        let is_current = members.version >= moving.version.0 as u64 && members.is_final;
        (is_current && set(&members.voters) == set(&placement.replicas)).then_some(index)
    };
    let placed = topic.indexes().zip(&topic.partitions);
    let arrived: Vec<_> = placed.filter_map(|(i, it)| has_arrived(i, it)).collect();
    (!arrived.is_empty()).then(|| {
        let mut record = topic.record(metadata.next_version());
        for index in arrived {
            record.partitions[index as usize].moving = None;
        }
        Change::Topic(record)
    })
}
