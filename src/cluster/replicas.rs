//! Makes a shard's partitions what a snapshot says they are.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::{Cluster, Member, Metadata, Topic};
use crate::model::{
    LogConfig, METADATA_TOPIC, NodeId, Offset, PartitionKey, PartitionName, TopicId,
};
use crate::partition::{PartitionSpec, Partitions};
use crate::replication::Assignment;

/// The id that Kafka reserves for its own metadata log.
pub const METADATA_LOG: PartitionKey = PartitionKey {
    topic: TopicId(uuid::Uuid::from_u128(1)),
    index: 0,
};
const OPENED_AT_ONCE: usize = 32;

pub fn log_spec() -> PartitionSpec {
    PartitionSpec {
        key: METADATA_LOG,
        name: PartitionName {
            topic: METADATA_TOPIC.into(),
            index: 0,
        },
        config: Arc::new(LogConfig {
            delete: false,
            compact: true,
            segment_bytes: 8 << 20,
            max_message_bytes: i32::MAX as usize,
            ..LogConfig::default()
        }),
        internal: true,
    }
}

impl Cluster {
    /// Whether this node should have a replica.
    pub(super) fn holds(&self, metadata: &Metadata, key: PartitionKey) -> bool {
        let topic = metadata.topic_by_id(key.topic);
        key == METADATA_LOG || topic.is_ok_and(|topic| self.route(topic, key.index).is_ok())
    }
}

/// As [`open`], on a node of a cluster.
pub async fn open_replicas(
    cluster: Rc<Cluster>,
    next: Arc<Metadata>,
    opened_through: Offset,
) -> bool {
    let (shard, me) = (&cluster.shard, cluster.config.node_id);
    let (partitions, member) = (shard.service::<Partitions>(), shard.service::<Member>());
    // What was placed on this node before its disk was, another disk may have held.
    let since = next.nodes.get(&me).map(|record| record.since);
    let maybe_held_through = opened_through.max(since.unwrap_or_default());
    let open_replica = async |spec: PartitionSpec, topic: &Topic| {
        let assignment = assignment(topic, spec.key.index, me, maybe_held_through);
        let opened = partitions.open_replica(spec, &member.replication, assignment);
        opened.await;
    };
    open(&cluster, &next, open_replica).await
}

/// Opens or configures this shard's partitions of each topic that is new or changed, and says
/// whether any was new.
pub async fn open(
    cluster: &Cluster,
    next: &Metadata,
    open_one: impl AsyncFn(PartitionSpec, &Topic),
) -> bool {
    let (current, partitions) = (cluster.metadata(), cluster.shard.service::<Partitions>());
    partitions.raise_format_level(next.format_level);
    let count = partitions.keys().len();
    let is_changed = |topic: &&Arc<Topic>| {
        let known = current.topic_by_id(topic.id);
        !known.is_ok_and(|known| Arc::ptr_eq(known, topic))
    };
    let changed = next.topics().filter(is_changed);
    let local = changed.flat_map(|topic| cluster.local_indexes(topic).map(move |i| (topic, i)));
    let open = async |(topic, index): (&Arc<Topic>, i32)| {
        let spec = PartitionSpec {
            key: topic.key(index),
            name: topic.partition_name(index),
            config: topic.log_config.clone(),
            internal: topic.is_internal(),
        };
        open_one(spec, topic).await;
    };
    stream::iter(local)
        .for_each_concurrent(OPENED_AT_ONCE, open)
        .await;
    partitions.keys().len() > count
}

fn assignment(topic: &Topic, index: i32, me: NodeId, maybe_held_through: Offset) -> Assignment {
    let placement = &topic.partitions[index as usize];
    // With no other replica there is nobody to catch up from, and nobody to contradict.
    let is_alone = placement.holders() == [me];
    let is_new = placement.founders.contains(&me) && placement.founded_at > maybe_held_through;
    Assignment {
        slot: placement.slot,
        replicas: placement.replicas.clone(),
        founders: match is_alone {
            true => vec![me],
            false => placement.founders.clone(),
        },
        version: topic.version.0 as u64,
        may_found: is_alone || is_new,
    }
}

/// Shows the snapshot to this shard's clients, and removes the replicas that it takes away.
pub async fn adopt(cluster: Rc<Cluster>, next: Arc<Metadata>) {
    let partitions = cluster.shard.service::<Partitions>();
    cluster.set_metadata(next.clone());
    let rate = next.configs.catch_up_rate(cluster.config.node_id);
    cluster.mode.set_catch_up_rate(rate, cluster.shard.count());
    let keys = partitions.keys().into_iter();
    let remove = async |key| partitions.remove(key).await;
    stream::iter(keys.filter(|key| !cluster.holds(&next, *key)))
        .for_each_concurrent(OPENED_AT_ONCE, remove)
        .await;
}
