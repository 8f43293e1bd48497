//! A node's place in its cluster: its replica of the metadata log, and what its identity says of that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::liveness::Liveness;
use super::replicas::log_spec;
use super::saved_identity::SavedIdentity;
use super::{Cluster, Member, Membership, Metadata};
use crate::model::Offset;
use crate::partition::Partitions;
use crate::replication::{Assignment, Replication};

/// A service of shard 0.
pub(super) struct Seat {
    pub cluster: Rc<Cluster>,
    pub replication: Rc<Replication>,
    pub liveness: Rc<Liveness>,
    pub membership: RefCell<Membership>,
}

impl Seat {
    /// Opens the metadata log, or tells it of its voters, which are all the nodes.
    pub async fn open_log(&self, metadata: &Metadata) {
        let me = self.cluster.config.node_id;
        let membership = self.membership.borrow().clone();
        let (founders, is_first) = (
            vec![membership.founder],
            membership.opened_through.is_none(),
        );
        let (replicas, version) = match metadata.nodes.is_empty() {
            true => (founders.clone(), 0),
            false => (metadata.nodes.keys().copied().collect(), metadata.version.0),
        };
        let assignment = Assignment {
            slot: 0,
            replicas,
            founders,
            version: version as u64,
            may_found: is_first
                && (me, membership.disk) == (membership.founder, membership.founder_disk),
        };
        let partitions = self.cluster.shard.service::<Partitions>();
        let opened = partitions.open_replica(log_spec(), &self.replication, assignment);
        opened.await;
        if is_first && partitions.get(log_spec().key).is_ok() {
            self.note_opened(Offset(0)).await;
        }
    }

    /// It cannot wait for a snapshot to be published, since a node starts only once it has a majority.
    pub async fn follow_nodes(&self, metadata: Arc<Metadata>) {
        let addresses = metadata.nodes.iter();
        let addresses: BTreeMap<_, _> = addresses
            .map(|(id, it)| (*id, it.address.clone()))
            .collect();
        let nodes: Vec<_> = addresses.keys().copied().collect();
        let learn = move |member: &Member| {
            addresses
                .iter()
                .for_each(|(id, at)| member.peers.learn(*id, at));
        };
        self.cluster.tell_members(learn).await;
        self.liveness.watch(nodes);
        self.open_log(&metadata).await;
    }

    pub fn opened_through(&self) -> Offset {
        self.membership.borrow().opened_through.unwrap_or_default()
    }

    pub async fn note_opened(&self, version: Offset) {
        self.membership.borrow_mut().opened_through = Some(version);
        let membership = Some(self.membership.borrow().clone());
        let saved_identity = self.cluster.shard.service::<SavedIdentity>();
        if let Err(error) = saved_identity
            .amend(|identity| identity.member = membership)
            .await
        {
            tracing::error!("{error}");
        }
    }
}
