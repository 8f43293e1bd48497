//! A node with no peers. Its logs have no Raft group, and a write is committed once it is durable.

use std::future::ready;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture as Boxed;

use super::controller::Controller;
use super::mode::Mode;
use super::saved_identity::{IdentityFile, SavedIdentity};
use super::wire::{Request, Submitted};
use super::{Change, Cluster, Identity, Metadata, UpdateError, format, replicas};
use crate::model::{Endpoint, FormatLevel, LeaderEpoch, Listener, NodeId, Offset, PartitionKey};
use crate::partition::Partitions;
use crate::replication::{Leadership, Members};

pub(super) struct SingleNode {
    id: NodeId,
    /// Of every partition.
    leadership: Arc<Leadership>,
}

impl SingleNode {
    pub fn new(id: NodeId) -> Self {
        let leadership = Arc::new(Leadership {
            epoch: LeaderEpoch(0),
            in_sync: vec![id],
            members: Members {
                voters: vec![id],
                ..Members::default()
            },
        });
        Self { id, leadership }
    }
}

impl Mode for SingleNode {
    fn start<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        file: Rc<dyn IdentityFile>,
        identity: Option<Identity>,
    ) -> Boxed<'a, anyhow::Result<()>> {
        Box::pin(async move {
            let (shard, identity) = (&cluster.shard, identity.context("no identity")?);
            cluster.set_id(identity.cluster_id.clone()).await;
            shard.provide(SavedIdentity::new(file, identity));
            let partitions = shard.service::<Partitions>();
            partitions.open(replicas::log_spec()).await;
            let controller = Controller::open(cluster.clone()).await?;
            controller.start_publishing(Offset(0)).await?;
            format::raise_alone(cluster.clone()).await;
            Ok(())
        })
    }

    fn leave<'a>(&'a self, _: &'a Cluster) -> Boxed<'a, ()> {
        Box::pin(ready(()))
    }

    fn commit<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        submit: Request,
        _: Duration,
    ) -> Boxed<'a, Result<(Submitted, bool), UpdateError>> {
        Box::pin(async move { Ok((cluster.ask(self.id, 0, submit).await?, false)) })
    }

    fn catch_up<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        version: Offset,
    ) -> Boxed<'a, Result<(), UpdateError>> {
        Box::pin(async move { Ok(cluster.ask(self.id, 0, Request::Sync(version)).await?) })
    }

    fn spread<'a>(&'a self, _: &'a Rc<Cluster>, _: &'a [Change]) -> Boxed<'a, ()> {
        Box::pin(ready(()))
    }

    fn follow_nodes<'a>(&'a self, _: &'a Cluster, _: Arc<Metadata>) -> Boxed<'a, ()> {
        Box::pin(ready(()))
    }

    fn open_partitions<'a>(&'a self, cluster: &'a Cluster, next: Arc<Metadata>) -> Boxed<'a, ()> {
        let open = async move |cluster: Rc<Cluster>| {
            let partitions = cluster.shard.service::<Partitions>();
            replicas::open(&cluster, &next, async |spec, _| partitions.open(spec).await).await
        };
        Box::pin(async move { drop(cluster.shard.call_all(open).await) })
    }

    fn call<'a>(&'a self, _: NodeId, _: u64, _: &'a [u8]) -> Boxed<'a, Option<Bytes>> {
        Box::pin(ready(None))
    }

    fn hand_over(&self, _: PartitionKey, _: NodeId) -> bool {
        false
    }

    fn set_catch_up_rate(&self, _: Option<u64>, _: usize) {}

    fn nodes(&self, _: &Metadata) -> Vec<NodeId> {
        vec![self.id]
    }

    fn is_in_touch(&self, _: NodeId) -> bool {
        false
    }

    fn leader_of(&self, _: PartitionKey) -> Option<(NodeId, Arc<Leadership>)> {
        Some((self.id, self.leadership.clone()))
    }

    fn brokers(
        &self,
        _: &Cluster,
        listener: &Listener,
        reached: SocketAddr,
    ) -> Vec<(NodeId, Endpoint)> {
        let advertised = listener.advertised.clone();
        vec![(self.id, advertised.unwrap_or(reached.into()))]
    }

    fn ailment(&self, _: &Cluster) -> Option<String> {
        None
    }

    fn announce_format<'a>(&'a self, _: &'a Cluster, _: FormatLevel) -> Boxed<'a, ()> {
        Box::pin(ready(()))
    }

    fn format_obstacle(&self, _: FormatLevel) -> Option<String> {
        None
    }
}
