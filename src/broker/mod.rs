//! Assembles the shards, starts them, and stops them.

mod certificates;
mod data_dir;
mod memory;
mod notify;
mod process_metrics;

use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_lite::FutureExt as _;
use futures_util::future::{OptionFuture, join, join_all};

use self::certificates::Certificates;
use self::data_dir::DataDir;
pub use self::data_dir::partitions_in;
use self::memory::Shares;
use self::notify::notify;
use crate::cluster::{Cluster, Identity, Member};
use crate::coordinator::{groups, transactions};
use crate::http::{Admin, Api};
use crate::kafka::{self, Server};
use crate::model::{BrokerConfig, ClusterConfig, Limits};
use crate::partition::{Partitions, Resources};
use crate::peer::{self, PeerTls};
use crate::runtime::IoPool;
use crate::runtime::{self, Acceptor, Report, Shard};
use crate::security::Keyring;
use crate::service::Service;
use crate::storage::{DirectDisk, JournalConfig};

/// Lets the last acknowledgements reach their sockets.
const FAREWELL: Duration = Duration::from_millis(20);

/// What every shard is built from.
#[derive(Clone)]
struct ShardConfig {
    config: Arc<BrokerConfig>,
    shares: Shares,
    keyring: Keyring,
    peer_tls: Option<PeerTls>,
}

struct Sockets {
    /// In the order of the config's listeners.
    kafka: Vec<TcpListener>,
    admin: Option<TcpListener>,
    http: Option<TcpListener>,
    peers: Option<TcpListener>,
}

/// Serves until SIGTERM or SIGINT. An error is one line that says what to do, and the caller must
/// then end the process. No thread may have been started before.
pub fn run(mut config: BrokerConfig) -> Result<()> {
    runtime::hold_stop_signals().context("cannot block signals")?;
    let cores = config.cpus.clone().unwrap_or_else(runtime::allowed_cores);
    let shards = config.shards.unwrap_or(cores.len());
    ensure!(
        shards > 0 && !cores.is_empty(),
        "there is no core to run on; check --cpus and --shards"
    );
    let asked = config.limits.clone();
    let in_cluster = config.cluster.is_some();
    let shares = Shares::split(config.memory_bytes, shards, in_cluster, &mut config.limits)?;
    if let Err(error) = IoPool::reserve(shards, shares.storage_bytes + shares.key_bytes) {
        tracing::warn!(
            "cannot reserve addresses for buffers, so reads and writes are slower: {error}"
        );
    }
    let lowered = (asked, config.limits.clone());
    let open_files = runtime::raise_open_file_limit();
    // The other half is for segments, so that clients cannot keep the logs from being written.
    if config.limits.max_connections > open_files as usize / 2 {
        config.limits.max_connections = open_files as usize / 2;
        tracing::warn!(
            max_connections = config.limits.max_connections,
            "connections are limited to half of the open files allowed; raise `ulimit -n`"
        );
    }

    let certificates = Certificates::watch(&config);
    let keyring = Keyring::load(&config)?;
    let peer_tls = config.cluster.as_ref().map(load_peer_tls).transpose()?;
    let mut data_dir = DataDir::open(&config)?;
    let identity = data_dir.identity.take();
    config.data_dir.clone_from(&data_dir.path);
    let sockets = Sockets::bind(&mut config)?;
    let shard_config = ShardConfig {
        config: Arc::new(config),
        peer_tls: peer_tls.flatten(),
        shares,
        keyring,
    };
    // The lock must outlast every shard, and after a failure some run until the process ends.
    std::mem::forget(data_dir);
    runtime::run_shards(&cores, shards, async |shard| {
        serve(
            shard,
            shard_config,
            sockets,
            certificates,
            identity,
            lowered,
        )
        .await
    })?
}

fn load_peer_tls(cluster: &ClusterConfig) -> Result<Option<PeerTls>> {
    let Some(files) = &cluster.tls else {
        if !cluster.listen.ip().is_loopback() {
            tracing::warn!(
                "whoever can reach {} can act as a node, and read or change all data; \
                 set --rpc-tls-cert, or keep that network closed",
                cluster.listen
            );
        }
        return Ok(None);
    };
    certificates::load_peer_tls(files).map(Some)
}

fn note_lowered_limits(asked: &Limits, limits: &Limits) {
    let sizes = |limits: &Limits| (limits.max_request_bytes, limits.max_inflated_bytes);
    if sizes(limits) != sizes(asked) {
        let (max_request_bytes, max_inflated_bytes) = sizes(limits);
        tracing::info!(
            max_request_bytes,
            max_inflated_bytes,
            "a request and a batch are limited to a fifth of --memory"
        );
    }
    let lowered = |count: fn(&Limits) -> usize| Some(count(limits)).filter(|&it| it < count(asked));
    let (max_batch_bytes, max_partitions, max_connections, max_producers) = (
        lowered(|it| it.max_batch_bytes),
        lowered(|it| it.max_partitions),
        lowered(|it| it.max_connections),
        lowered(|it| it.max_producers),
    );
    if max_batch_bytes
        .or(max_partitions)
        .or(max_connections)
        .or(max_producers)
        .is_some()
    {
        tracing::info!(
            max_batch_bytes,
            max_partitions,
            max_connections,
            max_producers,
            "these limits are lowered to what --memory holds"
        );
    }
}

impl Sockets {
    /// Writes the ports that the kernel chose into the config.
    fn bind(config: &mut BrokerConfig) -> Result<Self> {
        let bind = |address: &mut SocketAddr, flag: &str| {
            let listener = runtime::bind(*address).map_err(|error| {
                anyhow!(
                    "cannot listen on {address}: {error}; \
                     stop what holds the port, or give {flag} another address"
                )
            })?;
            *address = listener.local_addr()?;
            anyhow::Ok(listener)
        };
        let kafka = config.listeners.iter_mut();
        let admin = config.admin_listen.as_mut();
        let http = config.http.as_mut().map(|it| &mut it.bind);
        let peers = config.cluster.as_mut().map(|it| &mut it.listen);
        Ok(Self {
            peers: peers.map(|at| bind(at, "--rpc-listen")).transpose()?,
            kafka: kafka
                .map(|l| bind(&mut l.bind, "--listen"))
                .collect::<Result<_>>()?,
            http: http.map(|at| bind(at, "--http-listen")).transpose()?,
            admin: admin.map(|at| bind(at, "--admin-listen")).transpose()?,
        })
    }
}

/// Runs on shard 0. `lowered` has the limits as they were asked for, and as memory holds them.
async fn serve(
    shard: Rc<Shard>,
    shard_config: ShardConfig,
    sockets: Sockets,
    certificates: Certificates,
    identity: Option<Identity>,
    lowered: (Limits, Limits),
) -> Result<()> {
    let (config, admin) = (shard_config.config.clone(), Admin::new(shard.clone()));
    process_metrics::register(&shard, config.memory_bytes);
    if let Some(listener) = sockets.admin {
        shard.spawn(admin.clone().serve(Acceptor::new(listener)?));
    }
    let shares = shard_config.shares;
    shard
        .call_all(async move |shard| assemble(&shard, shard_config))
        .await;
    let partitions = shard.service::<Partitions>();
    let replayed = partitions.store().replay_journals_once().await;
    replayed.context("cannot replay the journals, which hold acknowledged records")?;
    shard.spawn(memory::lend_to_connections(shard.clone(), shares));
    shard.spawn(certificates.follow(shard.clone()));
    shard.spawn(shard.service::<Service>().follow_token_keys());
    if let Some(listener) = sockets.peers {
        shard.spawn(peer::accept(shard.service(), Acceptor::new(listener)?));
    }
    let work = async {
        shard.service::<Cluster>().load(identity).await?;
        let service = shard.service::<Service>();
        service.bootstrap_user().await.context("--bootstrap-user")?;
        let mut accepting = Vec::new();
        for (index, listener) in sockets.kafka.into_iter().enumerate() {
            accepting.push(kafka::accept(
                shard.service(),
                Acceptor::new(listener)?,
                index,
            ));
        }
        let http = sockets.http.map(Acceptor::new).transpose()?;
        let http = OptionFuture::from(http.map(|it| shard.service::<Api>().serve(it)));
        note_lowered_limits(&lowered.0, &lowered.1);
        admin.set_ready(true);
        note_ready(&shard, &config);
        notify("READY=1");
        join(join_all(accepting), http).await;
        anyhow::Ok(())
    };
    let stop = async {
        runtime::stop_requested()
            .await
            .context("cannot wait for signals")
    };
    work.or(stop).await?;

    tracing::info!("stopping");
    notify("STOPPING=1");
    admin.set_ready(false);
    shard.service::<Cluster>().leave().await;
    shard
        .call_all(async |server: Rc<Server>| server.stop())
        .await;
    let close = async |partitions: Rc<Partitions>| partitions.close().await;
    shard.call_all(close).await;
    shard.scheduler().sleep(FAREWELL).await;
    shard
        .call_all(async |service: Rc<Service>| service.close_audit())
        .await;
    tracing::info!("stopped");
    Ok(())
}

/// Gives a shard its services.
fn assemble(shard: &Rc<Shard>, shard_config: ShardConfig) {
    let ShardConfig {
        config,
        peer_tls,
        shares,
        keyring,
    } = shard_config;
    let partitions = Partitions::start(Resources {
        scheduler: shard.scheduler().clone(),
        disk: Rc::new(DirectDisk),
        root: partitions_in(&config.data_dir),
        cache_bytes: shares.storage_bytes,
        key_bytes: shares.key_bytes,
        min_free_bytes: config.limits.min_free_bytes,
        max_producers: config.limits.max_producers.div_ceil(shard.count()),
    });
    let journal = JournalConfig::new(shard.id().0, shares.storage_bytes);
    partitions.store().keep_journal(journal);
    let (label, reported) = (shard.id().to_string(), partitions.clone());
    shard.report_with(move || {
        let mut report = Report::default();
        reported.report(&label, &mut report);
        std::future::ready(report)
    });
    shard.provide(partitions);
    shard.spawn(memory::fill_pool(shard.clone()));
    shard.provide(match config.cluster.clone() {
        None => Cluster::single(shard.clone(), config.clone()),
        Some(cluster) => {
            let budgets = (shares.peer_bytes, shares.backlog_bytes);
            let member = Member::new(shard, (config.node_id, cluster), peer_tls, budgets);
            Cluster::of_member(shard.clone(), config.clone(), member)
        }
    });
    groups::start(shard, shares.group_bytes);
    transactions::start(shard, shares.transaction_bytes);
    shard.provide(Service::start(shard.clone(), config.clone(), keyring));
    let mut network = shares.network;
    if let Some(listener) = config.http.clone() {
        let http_bytes = network.bytes / 4;
        network.bytes -= http_bytes;
        shard.provide(Api::new(
            shard.clone(),
            config.clone(),
            listener,
            http_bytes,
        ));
    }
    shard.provide(Server::new(shard.clone(), config, network));
}

fn note_ready(shard: &Shard, config: &BrokerConfig) {
    let listeners = config.listeners.iter().map(|l| l.bind.to_string());
    tracing::info!(
        listen = %Vec::from_iter(listeners).join(","),
        admin = config.admin_listen.map(tracing::field::display),
        http = config.http.as_ref().map(|it| tracing::field::display(it.bind)),
        data_dir = ?config.data_dir,
        shards = shard.count(),
        memory_mib = config.memory_bytes >> 20,
        topics = shard.service::<Cluster>().metadata().topics().count(),
        "whittle {} is ready",
        env!("CARGO_PKG_VERSION")
    );
}
