//! The table of APIs. Nothing else is served. Kafka's are advertised to all, and whittle's own to its commands.

use std::fmt;
use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::{Decodable, Encodable, Request as _};

use super::Context;
use super::handlers::cluster::{
    cluster_info, features, quorum, replicas, topic_partitions, topics,
};
use super::handlers::configs::{alter_configs, describe_configs, quotas};
use super::handlers::groups::{
    group_admin, group_membership, modern_groups, offset_commit, offset_fetch, share_fetch,
    share_offsets,
};
use super::handlers::own;
use super::handlers::records::{fetch, log_dirs, log_offsets};
use super::handlers::security::{acls, users};
use super::handlers::transactions::{transaction_admin, transaction_steps};
use super::handlers::turned_off;
use super::server::session;
use super::server::transport::Close;
use super::wire::decode::Head;
use super::wire::draft::Draft;
use super::wire::reply::Reply;
use crate::model::{ApiError, ErrorCode, Limits};
use crate::protocol;

/// The limit on every request but Produce, unless that on Produce is lower.
const MAX_OTHER_REQUEST_BYTES: usize = 16 << 20;
/// The answer to a step of a client that is this small waits for no room.
const SMALL_STEP_BYTES: usize = 1 << 10;

/// One of Kafka's APIs, or one of [whittle's own](crate::protocol).
#[derive(Clone, Copy, PartialEq)]
pub enum ApiId {
    Kafka(ApiKey),
    Own(i16, &'static str),
}

impl ApiId {
    pub fn code(self) -> i16 {
        match self {
            Self::Kafka(key) => key as i16,
            Self::Own(key, _) => key,
        }
    }

    pub fn request_header_version(self, version: i16) -> i16 {
        match self {
            // Of a version that is too new, only the fields that every header starts with are known.
            Self::Kafka(key) if version > key.valid_versions().max => 1,
            Self::Kafka(key) => key.request_header_version(version),
            _ => protocol::REQUEST_HEADER_VERSION,
        }
    }

    pub fn response_header_version(self, version: i16) -> i16 {
        match self {
            Self::Kafka(key) => key.response_header_version(version),
            _ => protocol::RESPONSE_HEADER_VERSION,
        }
    }
}

impl PartialEq<ApiKey> for ApiId {
    fn eq(&self, key: &ApiKey) -> bool {
        *self == Self::Kafka(*key)
    }
}

/// The bare name, as logs and metrics have it.
impl fmt::Debug for ApiId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kafka(key) => key.fmt(f),
            Self::Own(_, name) => f.write_str(name),
        }
    }
}

pub struct Api {
    pub key: ApiId,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
    pub handler: Handler,
}

type Handle = fn(&Context, Bytes) -> LocalBoxFuture<'_, Result<Reply, Close>>;

pub enum Handler {
    /// Overlaps with the Produce requests around it.
    Produce,
    /// Runs to its end, even if the client hangs up.
    Prompt(Handle),
    /// Like `Prompt`, but gathers an answer of any size from the shards, so few run at once.
    Survey(Handle),
    /// May wait for long, and is dropped if the client hangs up.
    Patient(Handle),
}

/// A row whose handler is an `async fn(&Context, Request) -> Response`. With `drafted` it writes its
/// response to a [`Draft`] instead, and with `raw` it is a [`Handle`].
macro_rules! api {
    ($key:ident, $versions:expr, $kind:ident, raw $handle:expr) => {
        Api {
            key: ApiId::Kafka(ApiKey::$key),
            name: stringify!($key),
            versions: $versions,
            handler: Handler::$kind(|context, body| Box::pin($handle(context, body))),
        }
    };
    ($key:ident, $versions:expr, $kind:ident, drafted $handler:expr) => {
        api!(
            $key,
            $versions,
            $kind,
            raw | context,
            body | respond_drafted(context, body, $handler)
        )
    };
    ($key:ident, $versions:expr, $kind:ident, $handler:expr) => {
        api!(
            $key,
            $versions,
            $kind,
            raw | context,
            body | respond(context, body, $handler)
        )
    };
}

/// A row for one of whittle's own requests.
macro_rules! own {
    ($name:ident, $request:ident, $kind:ident, $handler:expr) => {
        Api {
            key: ApiId::Own(protocol::$request::KEY, stringify!($name)),
            name: stringify!($name),
            versions: 0..=0,
            handler: Handler::$kind(|context, body| Box::pin(respond(context, body, $handler))),
        }
    };
}

#[rustfmt::skip]
pub static APIS: &[Api] = &[
    // Versions 0 to 2 are refused, but librdkafka compresses only if they are advertised.
    Api { key: ApiId::Kafka(ApiKey::Produce), name: "Produce", versions: 0..=13, handler: Handler::Produce },
    api!(Fetch, 4..=18, Patient, raw fetch::fetch),
    api!(ListOffsets, 1..=10, Prompt, log_offsets::list_offsets),
    api!(Metadata, 0..=13, Prompt, drafted cluster_info::metadata),
    api!(OffsetCommit, 2..=9, Prompt, offset_commit::offset_commit),
    api!(OffsetFetch, 1..=9, Survey, drafted offset_fetch::offset_fetch),
    api!(FindCoordinator, 0..=6, Prompt, drafted cluster_info::find_coordinator),
    api!(JoinGroup, 0..=9, Patient, group_membership::join_group),
    api!(Heartbeat, 0..=4, Prompt, group_membership::heartbeat),
    api!(LeaveGroup, 0..=5, Prompt, group_membership::leave_group),
    api!(SyncGroup, 0..=5, Patient, group_membership::sync_group),
    api!(DescribeGroups, 0..=6, Survey, drafted group_admin::describe_groups),
    api!(ListGroups, 0..=5, Survey, drafted group_admin::list_groups),
    api!(SaslHandshake, 0..=1, Prompt, session::sasl_handshake),
    api!(ApiVersions, 0..=4, Prompt, raw api_versions),
    api!(CreateTopics, 2..=7, Prompt, drafted topics::create_topics),
    api!(DeleteTopics, 1..=6, Prompt, topics::delete_topics),
    api!(DeleteRecords, 0..=2, Prompt, log_offsets::delete_records),
    api!(InitProducerId, 0..=5, Prompt, transaction_steps::init_producer_id),
    api!(OffsetForLeaderEpoch, 2..=4, Prompt, log_offsets::offset_for_leader_epoch),
    // Its later versions are for brokers.
    api!(AddPartitionsToTxn, 0..=3, Prompt, transaction_steps::add_partitions_to_txn),
    api!(AddOffsetsToTxn, 0..=4, Prompt, transaction_steps::add_offsets_to_txn),
    api!(EndTxn, 0..=5, Prompt, transaction_steps::end_txn),
    api!(WriteTxnMarkers, 1..=1, Prompt, transaction_admin::write_txn_markers),
    api!(TxnOffsetCommit, 0..=5, Prompt, offset_commit::txn_offset_commit),
    api!(DescribeAcls, 1..=3, Survey, drafted acls::describe_acls),
    api!(CreateAcls, 1..=3, Prompt, acls::create_acls),
    api!(DeleteAcls, 1..=3, Survey, drafted acls::delete_acls),
    api!(DescribeConfigs, 1..=4, Survey, drafted describe_configs::describe_configs),
    api!(AlterConfigs, 0..=2, Prompt, alter_configs::alter_configs),
    api!(AlterReplicaLogDirs, 1..=2, Prompt, log_dirs::alter_replica_log_dirs),
    api!(DescribeLogDirs, 1..=4, Survey, log_dirs::describe_log_dirs),
    api!(SaslAuthenticate, 0..=2, Prompt, session::sasl_authenticate),
    api!(CreatePartitions, 0..=3, Prompt, topics::create_partitions),
    api!(DeleteGroups, 0..=2, Prompt, group_admin::delete_groups),
    api!(ElectLeaders, 0..=2, Prompt, replicas::elect_leaders),
    api!(IncrementalAlterConfigs, 0..=1, Prompt, alter_configs::incremental_alter_configs),
    api!(AlterPartitionReassignments, 0..=1, Prompt, replicas::alter_partition_reassignments),
    api!(ListPartitionReassignments, 0..=0, Survey, replicas::list_partition_reassignments),
    api!(OffsetDelete, 0..=0, Prompt, offset_commit::offset_delete),
    api!(DescribeClientQuotas, 0..=1, Survey, drafted quotas::describe_client_quotas),
    api!(AlterClientQuotas, 0..=1, Prompt, quotas::alter_client_quotas),
    api!(DescribeUserScramCredentials, 0..=0, Survey, drafted users::describe_user_scram_credentials),
    api!(AlterUserScramCredentials, 0..=0, Prompt, users::alter_user_scram_credentials),
    api!(UpdateFeatures, 0..=2, Prompt, features::update_features),
    api!(ListConfigResources, 0..=1, Survey, drafted describe_configs::list_config_resources),
    api!(DescribeTopicPartitions, 0..=0, Survey, topic_partitions::describe_topic_partitions),
    api!(CreateDelegationToken, 1..=3, Prompt, turned_off::create_token),
    api!(RenewDelegationToken, 1..=2, Prompt, turned_off::renew_token),
    api!(ExpireDelegationToken, 1..=2, Prompt, turned_off::expire_token),
    api!(DescribeDelegationToken, 1..=3, Prompt, turned_off::describe_tokens),
    api!(AddRaftVoter, 0..=0, Prompt, turned_off::add_voter),
    api!(RemoveRaftVoter, 0..=0, Prompt, turned_off::remove_voter),
    api!(DescribeCluster, 0..=2, Prompt, cluster_info::describe_cluster),
    api!(DescribeQuorum, 0..=2, Prompt, quorum::describe_quorum),
    api!(DescribeProducers, 0..=0, Survey, drafted transaction_admin::describe_producers),
    api!(UnregisterBroker, 0..=0, Prompt, replicas::unregister_broker),
    api!(DescribeTransactions, 0..=0, Survey, drafted transaction_admin::describe_transactions),
    api!(ListTransactions, 0..=2, Survey, drafted transaction_admin::list_transactions),
    api!(ConsumerGroupHeartbeat, 0..=1, Prompt, modern_groups::consumer_group_heartbeat),
    api!(ConsumerGroupDescribe, 0..=1, Survey, drafted modern_groups::consumer_group_describe),
    api!(ShareGroupHeartbeat, 1..=1, Prompt, modern_groups::share_group_heartbeat),
    api!(ShareGroupDescribe, 1..=1, Survey, drafted modern_groups::share_group_describe),
    api!(ShareFetch, 1..=1, Patient, raw share_fetch::share_fetch),
    api!(ShareAcknowledge, 1..=1, Prompt, share_fetch::share_acknowledge),
    api!(DescribeShareGroupOffsets, 0..=0, Survey, drafted share_offsets::describe),
    api!(AlterShareGroupOffsets, 0..=0, Prompt, share_offsets::alter),
    api!(DeleteShareGroupOffsets, 0..=0, Prompt, share_offsets::delete),
    own!(DescribePartitions, DescribePartitionsRequest, Survey, log_dirs::describe_partitions),
    own!(CountLive, CountLiveRequest, Prompt, own::count_live),
    own!(GetKey, GetKeyRequest, Patient, own::get_key),
    own!(ForgetKey, ForgetKeyRequest, Prompt, own::forget_key),
    own!(DryRun, DryRunRequest, Patient, own::dry_run),
    own!(Explain, ExplainRequest, Patient, own::explain),
    own!(Place, PlaceRequest, Prompt, own::place),
    own!(BackupMetadata, BackupMetadataRequest, Survey, own::backup_metadata),
    own!(BackupPull, BackupPullRequest, Patient, own::backup_pull),
];

/// The API of a request, before its body is read.
pub fn find(head: &Head, limits: &Limits) -> Result<&'static Api, Close> {
    let Head { size, version, .. } = *head;
    let Some(api) = APIS.iter().find(|api| api.key.code() == head.api) else {
        let name = ApiKey::try_from(head.api).map_or(head.api.to_string(), |k| format!("{k:?}"));
        return Err(Close::Malformed(format!("the API {name} is not supported")));
    };
    let key = api.key;
    let is_answered = key == ApiKey::ApiVersions && version >= 0;
    if !api.versions.contains(&version) && !is_answered {
        let versions = &api.versions;
        let cause = format!("{key:?} v{version} is not supported, only {versions:?}");
        return Err(Close::Malformed(cause));
    }
    let limit = MAX_OTHER_REQUEST_BYTES.min(limits.max_request_bytes);
    if key != ApiKey::Produce && size > limit {
        let cause = format!("a {key:?} request of {size} bytes is over the limit of {limit}");
        return Err(Close::Refused(cause));
    }
    Ok(api)
}

async fn respond<Request: Decodable, Response: Encodable>(
    context: &Context,
    body: Bytes,
    handler: impl AsyncFnOnce(&Context, Request) -> Response,
) -> Result<Reply, Close> {
    // A response's size is known only once it is built, so none is begun while the budget is spent.
    // Whoever has spent it may be waiting for the oversize turn, though.
    let is_small_step = body.len() <= SMALL_STEP_BYTES && is_step(context.api);
    if !is_small_step && !context.holds_oversize_permit() {
        drop(context.server.memory.answers.reserve(1).await);
    }
    let response = handler(context, context.decode_bulk(body).await?).await;
    context.pace().await;
    context.reply(&response)
}

async fn respond_drafted<Request: Decodable>(
    context: &Context,
    body: Bytes,
    handler: impl AsyncFnOnce(&Context, Request, &mut Draft) -> Result<(), Close>,
) -> Result<Reply, Close> {
    let mut draft = Draft::new(context);
    handler(context, context.decode_bulk(body).await?, &mut draft).await?;
    draft.finish()
}

/// What running clients ask all the time, and whose answer is about as large as the request.
/// A client that is slow to read a large answer must not cost the others their sessions.
fn is_step(api: ApiId) -> bool {
    use ApiKey::*;
    let ApiId::Kafka(api) = api else { return false };
    matches!(api, Heartbeat | OffsetCommit | LeaveGroup | ListOffsets)
        || matches!(
            api,
            ConsumerGroupHeartbeat | ShareGroupHeartbeat | ShareAcknowledge
        )
        || matches!(api, InitProducerId | AddPartitionsToTxn | AddOffsetsToTxn)
        || matches!(
            api,
            TxnOffsetCommit | EndTxn | SaslHandshake | SaslAuthenticate
        )
}

async fn api_versions(context: &Context, body: Bytes) -> Result<Reply, Close> {
    let is_own_client = context.caller.client_id == protocol::OWN_CLIENT_ID;
    let is_listed = |api: &&Api| is_own_client || matches!(api.key, ApiId::Kafka(_));
    let rows = APIS.iter().filter(is_listed).map(|api| {
        ApiVersion::default()
            .with_api_key(api.key.code())
            .with_min_version(*api.versions.start())
            .with_max_version(*api.versions.end())
    });
    let response = ApiVersionsResponse::default().with_api_keys(rows.collect());
    let refusal = |code, message| context.refuse(&ApiError::new(code, message));
    if context.version > ApiKey::ApiVersions.valid_versions().max {
        // Version 0 is the one that a client can read whichever it sent.
        let code = refusal(ErrorCode::UnsupportedVersion, "The version is too new");
        return context.reply_as(&response.with_error_code(code), 0);
    }
    let request: ApiVersionsRequest = context.decode(body, context.version).await?;
    let software = [
        request.client_software_name,
        request.client_software_version,
    ];
    if context.version >= 3 && !software.iter().all(|text| is_software_name(text)) {
        let code = refusal(ErrorCode::InvalidRequest, "The software's name is invalid");
        return context.reply(&ApiVersionsResponse::default().with_error_code(code));
    }
    context.reply(&features::with_features(context, response))
}

fn is_software_name(name: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
    let is_outer = |c: char| c.is_ascii_alphanumeric();
    name.starts_with(is_outer) && name.ends_with(is_outer) && name.chars().all(is_inner)
}
