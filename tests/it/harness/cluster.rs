//! Several broker processes that make up one cluster.

use std::collections::BTreeMap;

use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use rdkafka::ClientConfig;

use super::{Broker, Topic, eventually, free_port};

pub struct Cluster {
    pub nodes: BTreeMap<i32, Broker>,
    pub peers: String,
}

impl Cluster {
    /// Three nodes, with 1, 2 and 3 shards.
    pub fn start() -> Self {
        let mut cluster = Self::of((1..=3).map(|_| Broker::new(&[])));
        cluster.restart();
        cluster
    }

    /// Numbers these from 1, and gives each as many shards. It starts none.
    pub fn of(brokers: impl IntoIterator<Item = Broker>) -> Self {
        let mut nodes: BTreeMap<_, _> = (1..).zip(brokers).collect();
        let peers = nodes
            .keys()
            .map(|id| format!("{id}@127.0.0.1:{}", free_port()));
        let peers = Vec::from_iter(peers).join(",");
        for (id, node) in &mut nodes {
            let id = id.to_string();
            let flags = ["--node-id", &id, "--shards", &id, "--peers", &peers];
            node.flags.extend(flags.map(String::from));
        }
        Self { nodes, peers }
    }

    pub fn restart(&mut self) {
        self.nodes.values_mut().for_each(Broker::kill);
        self.nodes
            .values_mut()
            .for_each(|node| node.spawn(node.command()));
        self.nodes.values_mut().for_each(Broker::await_ready);
    }

    pub fn node(&mut self, id: i32) -> &mut Broker {
        self.nodes.get_mut(&id).unwrap()
    }

    pub fn any(&self) -> &Broker {
        self.nodes.values().find(|node| node.is_running()).unwrap()
    }

    pub fn client_config(&self) -> ClientConfig {
        let addresses: Vec<_> = self.nodes.values().map(Broker::address).collect();
        let settings = [
            ("bootstrap.servers", &*addresses.join(",")),
            ("enable.idempotence", "true"),
            ("reconnect.backoff.max.ms", "200"),
        ];
        self.any().client_config(&settings)
    }

    pub fn topic(&self, name: &str, partitions: i32, config: &[(&str, &str)]) -> Topic {
        self.any().topic(name, partitions, config);
        Topic::on(self.client_config(), name)
    }

    /// Waits until each partition has a leader, and just these replicas in sync.
    pub fn in_sync(&self, topic: &str, nodes: &[i32]) -> Vec<MetadataResponsePartition> {
        let mut partitions = Vec::new();
        eventually(&format!("{topic} is in sync on {nodes:?}"), || {
            partitions = self.any().connect().describe(topic).partitions;
            partitions.iter().all(|partition| {
                let mut in_sync: Vec<_> = partition.isr_nodes.iter().map(|id| id.0).collect();
                in_sync.sort();
                in_sync == nodes
            })
        });
        assert!(!partitions.is_empty());
        partitions
    }
}
