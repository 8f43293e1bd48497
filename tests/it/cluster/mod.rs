//! Three nodes and more. `tests/clients/test_network.py` cuts the network between them.

mod configs;
mod failures;
mod membership;
mod peers;
mod racks;
mod unclean;
mod upgrade;

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest,
    MetadataRequest,
};

use crate::harness::{Broker, eventually, name};

const ALL: &[i32] = &[1, 2, 3];

/// For partition 0. Gives the error code.
fn reassign(broker: &Broker, topic: &str, nodes: Option<&[i32]>) -> i16 {
    let replicas = nodes.map(|nodes| nodes.iter().copied().map(BrokerId).collect());
    let topic = ReassignableTopic::default()
        .with_name(name(topic))
        .with_partitions(vec![
            ReassignablePartition::default().with_replicas(replicas),
        ]);
    let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
    broker.connect().call(0, &request).responses[0].partitions[0].error_code
}

/// The replicas that each move adds and removes.
fn moves(broker: &Broker) -> Vec<[Vec<i32>; 2]> {
    let request = ListPartitionReassignmentsRequest::default().with_topics(None);
    let topics = broker.connect().call(0, &request).topics.into_iter();
    let ids = |nodes: Vec<BrokerId>| nodes.into_iter().map(|id| id.0).collect();
    let partitions = topics.flat_map(|topic| topic.partitions);
    partitions
        .map(|it| [it.adding_replicas, it.removing_replicas].map(ids))
        .collect()
}

fn move_to(broker: &Broker, topic: &str, nodes: &[i32]) {
    assert_eq!(reassign(broker, topic, Some(nodes)), 0);
    eventually("the move is over", || moves(broker).is_empty());
}

fn cluster_id(broker: &Broker) -> String {
    let response = broker.connect().call(12, &MetadataRequest::default());
    response.cluster_id.unwrap().to_string()
}
