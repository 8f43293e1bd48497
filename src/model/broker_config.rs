//! The settings of one broker, as plain data. The command line fills them in.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::{ClusterConfig, NodeId, SecurityConfig, TopicConfig};

/// [`Default`] is what a bare `whittle serve` runs with.
#[derive(Clone, Debug, PartialEq)]
pub struct BrokerConfig {
    pub node_id: NodeId,
    /// `None` for a single node.
    pub cluster: Option<ClusterConfig>,
    pub data_dir: PathBuf,
    /// At least one.
    pub listeners: Vec<Listener>,
    /// Where `/ready` and `/metrics` are served, if anywhere.
    pub admin_listen: Option<SocketAddr>,
    pub http: Option<HttpListener>,
    pub rack: Option<String>,
    /// The cores to pin shards to, or `None` for all that the process may use.
    pub cpus: Option<Vec<usize>>,
    /// `None` for one on each core.
    pub shards: Option<usize>,
    /// Bounds the whole process.
    pub memory_bytes: u64,
    /// Stands in for Kafka's default wherever a topic does not set a config.
    pub topic_defaults: TopicConfig,
    pub auto_create_topics: bool,
    /// For a topic that is created without saying how many.
    pub default_partitions: i32,
    pub limits: Limits,
    pub security: SecurityConfig,
}

/// A socket on which Kafka's protocol is served.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    /// A client is told the addresses of the listeners with the name of the one it came in by.
    pub name: String,
    pub bind: SocketAddr,
    /// What clients are told to connect to. Without it, they are told the address that they reached.
    pub advertised: Option<Endpoint>,
    pub tls: bool,
    pub sasl: bool,
}

/// The socket on which the HTTP API is served.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpListener {
    pub bind: SocketAddr,
    /// As the operator wrote it.
    pub host: String,
    pub tls: bool,
    pub needs_login: bool,
}

/// An address as Kafka's protocol carries it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

/// What one process takes on. Crossing a limit gets a refusal. The start lowers those that memory cannot hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub max_request_bytes: usize,
    /// What one compressed batch may inflate to.
    pub max_inflated_bytes: usize,
    /// What one batch may take as it is stored, and one record once it is inflated. No setting names it.
    pub max_batch_bytes: usize,
    /// The records in one fetch response, whatever the consumer asks for.
    pub max_fetch_bytes: usize,
    pub max_partitions: usize,
    pub max_connections: usize,
    /// Idempotent producers remembered, counted once for each partition that they write to.
    pub max_producers: usize,
    /// The longest timeout that a producer may ask for its transactions.
    pub max_transaction_timeout: Duration,
    /// How long committed offsets outlive their group's use of them.
    pub offset_retention: Duration,
    /// Produce is refused when the disk has less room than this.
    pub min_free_bytes: u64,
    /// A connection with nothing under way is closed after this long.
    pub idle_timeout: Duration,
    /// A connection that stops in the middle of a request or a response is closed after this long.
    pub stall_timeout: Duration,
}

impl Default for BrokerConfig {
    fn default() -> Self {
        Self {
            node_id: NodeId(1),
            cluster: None,
            data_dir: "whittle-data".into(),
            listeners: vec![Listener::new(([127, 0, 0, 1], 9092).into())],
            http: None,
            rack: None,
            admin_listen: Some(([127, 0, 0, 1], 9644).into()),
            cpus: None,
            shards: None,
            memory_bytes: 1 << 30,
            topic_defaults: TopicConfig::default(),
            auto_create_topics: true,
            default_partitions: 1,
            limits: Limits::default(),
            security: SecurityConfig::default(),
        }
    }
}

impl Listener {
    pub fn new(bind: SocketAddr) -> Self {
        Self {
            name: "default".into(),
            bind,
            advertised: None,
            tls: false,
            sasl: false,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_request_bytes: 100 << 20,
            max_inflated_bytes: 64 << 20,
            max_batch_bytes: 100 << 20,
            max_fetch_bytes: 55 << 20,
            max_partitions: 20_000,
            max_connections: 10_000,
            max_producers: 200_000,
            max_transaction_timeout: Duration::from_secs(15 * 60),
            offset_retention: Duration::from_secs(7 * 24 * 60 * 60),
            min_free_bytes: 256 << 20,
            idle_timeout: Duration::from_secs(600),
            stall_timeout: Duration::from_secs(30),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self {
            host: address.ip().to_canonical().to_string(),
            port: address.port(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}
