//! Finds a cluster's nodes and leaders, and tries again while they move.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{InitProducerIdRequest, MetadataRequest, ProducerId, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};

use super::connection::Connection;
use super::{ClientError, Credentials, Result, check};
use crate::model::{ErrorCode, NodeId, PartitionName, Producer};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);
const CREATION_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Settings {
    /// `host:port` of at least one node.
    pub bootstrap: Vec<String>,
    pub tls: Option<Arc<rustls::ClientConfig>>,
    pub credentials: Option<Credentials>,
    /// How long one operation may take, with its retries.
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct TopicLayout {
    pub name: String,
    /// Nil on a broker whose topics have none.
    pub id: uuid::Uuid,
    pub internal: bool,
    /// By index.
    pub partitions: Vec<PartitionLayout>,
}

#[derive(Clone, Debug)]
pub struct PartitionLayout {
    pub leader: Option<NodeId>,
    pub replicas: Vec<NodeId>,
    pub in_sync: Vec<NodeId>,
}

/// A broker that is up, as far as the cluster knows.
#[derive(Clone, Debug)]
pub struct Node {
    pub id: NodeId,
    pub address: String,
    pub rack: Option<String>,
}

/// A blocking client of one cluster.
pub struct Client {
    pub(super) settings: Settings,
    nodes: BTreeMap<NodeId, String>,
    /// Those of the last answer.
    listed: Vec<Node>,
    cluster_id: Option<String>,
    controller: Option<NodeId>,
    connections: HashMap<String, Connection>,
    /// The address that answered last, which is asked first.
    favourite: Option<String>,
}

impl Client {
    /// Fails at once if no bootstrap address answers, since that is usually a typing mistake.
    pub fn connect(settings: Settings) -> Result<Self> {
        let mut client = Self {
            settings,
            nodes: BTreeMap::new(),
            listed: Vec::new(),
            cluster_id: None,
            controller: None,
            connections: HashMap::new(),
            favourite: None,
        };
        client.layouts_once(Some(&[]))?;
        Ok(client)
    }

    /// Another client of the same cluster, for another thread.
    pub fn sibling(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            nodes: self.nodes.clone(),
            listed: self.listed.clone(),
            cluster_id: self.cluster_id.clone(),
            controller: self.controller,
            connections: HashMap::new(),
            favourite: self.favourite.clone(),
        }
    }

    pub fn cluster_id(&self) -> Option<&str> {
        self.cluster_id.as_deref()
    }

    /// By id.
    pub fn nodes(&mut self) -> Result<Vec<Node>> {
        self.retry(|client| client.layouts_once(Some(&[])))?;
        self.listed.sort_by_key(|node| node.id);
        Ok(self.listed.clone())
    }

    /// Like [`topic`](Self::topic), but has the broker create it if that is its habit.
    pub fn topic_to_write(&mut self, name: &str) -> Result<TopicLayout> {
        let wanted = MetadataRequestTopic::default().with_name(Some(topic(name)));
        let request = MetadataRequest::default().with_topics(Some(vec![wanted]));
        self.retry(|client| client.call_any(&request))?;
        // Kafka says that the topic is unknown until it has created it.
        let deadline = Instant::now() + CREATION_WAIT;
        loop {
            match self.topic(name) {
                Err(error) if error.is_retriable() && Instant::now() < deadline => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// Sorts partitions by the node that leads them now. One without a leader is left out.
    pub(super) fn by_leader<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a PartitionName> + Clone,
    ) -> Result<BTreeMap<NodeId, Vec<PartitionName>>> {
        let names = partitions.clone().into_iter().map(|it| &*it.topic);
        let names = Vec::from_iter(BTreeSet::from_iter(names).into_iter().map(str::to_owned));
        let layouts = self.layouts_once(Some(&names))?;
        let layouts = HashMap::<_, _>::from_iter(layouts.iter().map(|it| (&*it.name, it)));
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for name in partitions {
            let layout = layouts[&*name.topic].partitions.get(name.index as usize);
            if let Some(leader) = layout.and_then(|it| it.leader) {
                led.entry(leader).or_default().push(name.clone());
            }
        }
        Ok(led)
    }

    /// Every topic, by name.
    pub fn topics(&mut self) -> Result<Vec<TopicLayout>> {
        let mut topics = self.retry(|client| client.layouts_once(None))?;
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    /// One topic, which is not created by asking.
    pub fn topic(&mut self, name: &str) -> Result<TopicLayout> {
        let found = self.retry(|client| match client.layouts_once(Some(&[name.into()])) {
            Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Ok(None),
            other => Ok(other?.pop()),
        })?;
        found.ok_or_else(|| unknown_topic(name))
    }

    /// Waits until all of these topics exist and have leaders. The answer is in their order.
    pub fn await_leaders(&mut self, names: &[String]) -> Result<Vec<TopicLayout>> {
        self.retry(|client| {
            let topics = client.layouts_once(Some(names))?;
            for topic in &topics {
                let partitions = &topic.partitions;
                if partitions.is_empty() || partitions.iter().any(|p| p.leader.is_none()) {
                    return Err(no_leader(&topic.name));
                }
            }
            Ok(topics)
        })
    }

    pub(super) fn new_producer(&mut self) -> Result<Producer> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(None)
            .with_producer_id(ProducerId(-1))
            .with_transaction_timeout_ms(60_000);
        self.retry(|client| {
            let reply = client.call_any(&request)?;
            check(reply.error_code, None, || "no producer id was given".into())?;
            let (id, epoch) = (reply.producer_id.0, reply.producer_epoch);
            Ok(Producer { id, epoch })
        })
    }

    /// Asks any node about these topics, or all, and notes where the nodes are.
    pub(super) fn layouts_once(&mut self, names: Option<&[String]>) -> Result<Vec<TopicLayout>> {
        let wanted = |name: &String| MetadataRequestTopic::default().with_name(Some(topic(name)));
        let request = MetadataRequest::default()
            .with_topics(names.map(|names| names.iter().map(wanted).collect()))
            .with_allow_auto_topic_creation(false);
        let reply = self.call_any(&request)?;
        self.cluster_id = reply.cluster_id.map(|id| id.to_string());
        self.listed.clear();
        for node in reply.brokers {
            let address = match node.host.contains(':') {
                true => format!("[{}]:{}", node.host, node.port),
                false => format!("{}:{}", node.host, node.port),
            };
            let (id, rack) = (NodeId(node.node_id.0), node.rack.map(|it| it.to_string()));
            self.nodes.insert(id, address.clone());
            self.listed.push(Node { id, address, rack });
        }
        self.controller = Some(NodeId(reply.controller_id.0)).filter(|id| id.0 >= 0);
        let mut found = HashMap::new();
        for mut topic in reply.topics {
            let name = topic.name.map_or(String::new(), |name| name.to_string());
            check(topic.error_code, None, || format!("topic {name:?}"))?;
            topic.partitions.sort_by_key(|p| p.partition_index);
            let partitions = topic.partitions.iter().map(|p| PartitionLayout {
                leader: Some(NodeId(p.leader_id.0)).filter(|id| id.0 >= 0),
                replicas: p.replica_nodes.iter().map(|id| NodeId(id.0)).collect(),
                in_sync: p.isr_nodes.iter().map(|id| NodeId(id.0)).collect(),
            });
            let layout = TopicLayout {
                name: name.clone(),
                id: topic.topic_id,
                internal: topic.is_internal,
                partitions: partitions.collect(),
            };
            found.insert(name, layout);
        }
        let Some(names) = names else {
            return Ok(found.into_values().collect());
        };
        let take = |name: &String| found.remove(name).ok_or_else(|| unknown_topic(name));
        names.iter().map(take).collect()
    }

    /// Runs `attempt` until it succeeds, fails for good, or the timeout passes.
    pub(super) fn retry<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + self.settings.timeout;
        loop {
            match attempt(self) {
                Err(error) if error.is_retriable() && Instant::now() < deadline => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// A connection of the caller's own.
    pub(super) fn dial(&self, node: NodeId) -> Result<Connection> {
        Connection::open(self.address(node)?, &self.settings)
    }

    pub(super) fn call_node<R: Request>(
        &mut self,
        node: NodeId,
        request: &R,
    ) -> Result<R::Response> {
        self.with_node(node, |connection| connection.call(request))
    }

    /// Works with the connection to a node, and keeps it if that succeeds.
    pub(super) fn with_node<T>(
        &mut self,
        node: NodeId,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let address = self.address(node)?.to_owned();
        self.with_address(address, work)
    }

    /// Whether the node serves a request, which may be one of whittle's own.
    pub fn offers<R: Request>(&mut self, node: NodeId) -> Result<bool> {
        self.with_node(node, |connection| Ok(connection.version::<R>().is_ok()))
    }

    /// Any node takes admin requests, except where the last one asked said that it does not.
    pub(super) fn prefer_controller(&mut self) -> Result<()> {
        self.layouts_once(Some(&[]))?;
        self.favourite = self.controller.and_then(|id| self.nodes.get(&id).cloned());
        Ok(())
    }

    pub(super) fn call_any<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.with_any(|connection| connection.call(request))
    }

    pub(super) fn with_any<T>(&mut self, work: impl Fn(&mut Connection) -> Result<T>) -> Result<T> {
        let mut addresses: Vec<String> = self.favourite.take().into_iter().collect();
        for address in self.settings.bootstrap.iter().chain(self.nodes.values()) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        let mut outcome = Err(ClientError::Failed("no broker address was given".into()));
        for address in addresses {
            outcome = self.with_address(address.clone(), &work);
            if !matches!(outcome, Err(ClientError::Unreachable { .. })) {
                self.favourite = Some(address);
                break;
            }
        }
        outcome
    }

    fn with_address<T>(
        &mut self,
        address: String,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let mut connection = match self.connections.remove(&address) {
            Some(connection) => connection,
            None => Connection::open(&address, &self.settings)?,
        };
        let response = work(&mut connection)?;
        self.connections.insert(address, connection);
        Ok(response)
    }

    pub(super) fn address(&self, node: NodeId) -> Result<&str> {
        let address = self.nodes.get(&node).map(String::as_str);
        address.ok_or_else(|| ClientError::Refused {
            code: ErrorCode::LeaderNotAvailable,
            message: format!("node {node} has no known address"),
        })
    }
}

pub(super) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(super) fn topic(name: &str) -> TopicName {
    TopicName(text(name))
}

pub(super) fn no_leader(topic: &str) -> ClientError {
    ClientError::Refused {
        code: ErrorCode::LeaderNotAvailable,
        message: format!("a partition of {topic:?} has no leader"),
    }
}

fn unknown_topic(name: &str) -> ClientError {
    ClientError::Refused {
        code: ErrorCode::UnknownTopicOrPartition,
        message: format!("there is no topic {name:?}"),
    }
}
