//! The values of the metadata log's records, as JSON. A field may be added only with a default, and
//! may be written only from the format level that knows it: an older node would drop it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::placement::Move;
use super::{NodeRecord, Placement, TopicRecord};
use crate::model::{
    ConfigScope, Endpoint, NodeId, Offset, QuotaEntity, QuotaName, TopicConfig, TopicId, mirror,
};

#[derive(Serialize, Deserialize)]
pub(super) struct StoredTopic {
    id: TopicId,
    name: String,
    version: Offset,
    partitions: Vec<StoredPlacement>,
    config: TopicConfig,
}

#[derive(Serialize, Deserialize)]
struct StoredPlacement {
    slot: u64,
    replicas: Vec<NodeId>,
    founders: Vec<NodeId>,
    founded_at: Offset,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    moving: Option<StoredMove>,
}

#[derive(Serialize, Deserialize)]
struct StoredMove {
    from: Vec<NodeId>,
    holders: Vec<NodeId>,
    version: Offset,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredNode {
    address: StoredEndpoint,
    listeners: BTreeMap<String, StoredEndpoint>,
    disk: Uuid,
    since: Offset,
}

#[derive(Serialize, Deserialize)]
struct StoredEndpoint {
    host: String,
    port: u16,
}

/// Its JSON is a key of the log, so the order of the fields counts too.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredScope {
    Features,
    AllBrokers,
    Broker(NodeId),
    Group(String),
    Quota(StoredEntity),
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredEntity {
    user: Option<StoredName>,
    client_id: Option<StoredName>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredName {
    Default,
    Named(String),
}

mirror!(enum ConfigScope <=> StoredScope {
    Features, AllBrokers, Broker(node), Group(id), Quota(entity)
});
mirror!(QuotaEntity <=> StoredEntity { ; each user, client_id });
mirror!(enum QuotaName <=> StoredName { Default, Named(name) });
mirror!(TopicRecord <=> StoredTopic { id, name, version, config; each partitions });
mirror!(Placement <=> StoredPlacement { slot, replicas, founders, founded_at; each moving });
mirror!(Move <=> StoredMove { from, holders, version });
mirror!(NodeRecord <=> StoredNode { address, disk, since; each listeners });
mirror!(Endpoint <=> StoredEndpoint { host, port });
