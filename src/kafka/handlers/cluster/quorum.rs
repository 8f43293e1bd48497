//! DescribeQuorum, behind `kafka-metadata-quorum.sh`.

use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::{BrokerId, DescribeQuorumRequest, DescribeQuorumResponse};

use crate::cluster::{Quorum, QuorumReplica};
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, METADATA_TOPIC};

pub async fn describe_quorum(
    context: &Context,
    request: DescribeQuorumRequest,
) -> DescribeQuorumResponse {
    let mut response = DescribeQuorumResponse::default();
    let [topic] = &request.topics[..] else {
        return response.with_error_code(context.code(&Err::<(), _>(ErrorCode::InvalidRequest)));
    };
    let quorum = context.service().describe_quorum(&context.caller).await;
    if let Err(
        error @ ApiError {
            code: ErrorCode::ClusterAuthorizationFailed,
            ..
        },
    ) = &quorum
    {
        return response.with_error_code(context.refuse(error));
    }
    let describe = |index| {
        let data = PartitionData::default()
            .with_partition_index(index)
            .with_error_message(None);
        match &quorum {
            _ if (topic.topic_name.as_str(), index) != (METADATA_TOPIC, 0) => data
                .with_error_code(context.code(&Err::<(), _>(ErrorCode::UnknownTopicOrPartition))),
            Ok(quorum) => with_quorum(context, data, quorum),
            Err(error) => data.with_error_code(context.refuse(error)),
        }
    };
    let partitions = topic
        .partitions
        .iter()
        .take(1)
        .map(|it| describe(it.partition_index));
    let topic = TopicData::default()
        .with_topic_name(topic.topic_name.clone())
        .with_partitions(partitions.collect());
    if context.version >= 2 {
        response.nodes = Vec::from_iter(context.brokers().into_iter().map(|(node, endpoint)| {
            let name = text(&context.listener().name.to_ascii_uppercase());
            let listener = Listener::default()
                .with_name(name)
                .with_host(endpoint.host.into())
                .with_port(endpoint.port);
            Node::default()
                .with_node_id(BrokerId(node.0))
                .with_listeners(vec![listener])
        }));
    }
    response.with_error_message(None).with_topics(vec![topic])
}

fn with_quorum(context: &Context, data: PartitionData, quorum: &Quorum) -> PartitionData {
    let end_of = |replica: &QuorumReplica| replica.log_end.map_or(-1, |end| end.0);
    // A replica applies only what is committed.
    let high_watermark = quorum.replicas.iter().map(end_of).max().unwrap_or(-1);
    let now_if = |holds: bool| {
        if holds {
            context.server.scheduler().now_ms()
        } else {
            -1
        }
    };
    let states = |is_voter| {
        let replicas = quorum
            .replicas
            .iter()
            .filter(move |it| it.is_voter == is_voter);
        Vec::from_iter(replicas.map(|it| {
            ReplicaState::default()
                .with_replica_id(BrokerId(it.node.0))
                .with_log_end_offset(end_of(it))
                .with_last_fetch_timestamp(now_if(it.log_end.is_some()))
                .with_last_caught_up_timestamp(now_if(
                    it.log_end.is_some() && end_of(it) == high_watermark,
                ))
        }))
    };
    data.with_leader_id(BrokerId(quorum.leader.0))
        .with_leader_epoch(quorum.epoch.0)
        .with_high_watermark(high_watermark)
        .with_current_voters(states(true))
        .with_observers(states(false))
}
