//! How a node finds its cluster, or founds it, and makes itself known there.
//!
//! A cluster is founded by one node, once every listed node has said that it belongs to none. The
//! others join as any later node does. So a node that has lost its disk can never found a second one.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;

use super::controller::Controller;
use super::identity::new_cluster_id;
use super::liveness::Liveness;
use super::member::Member;
use super::mode::Mode;
use super::replicas::METADATA_LOG;
use super::saved_identity::{IdentityFile, SavedIdentity};
use super::seat::Seat;
use super::wire::Request;
use super::{Change, Cluster, Identity, Membership, Metadata, NodeRecord, format, reconciler};
use crate::model::{ApiError, Endpoint, ErrorCode, Listener, NodeId, Offset};
use crate::peer::{Origin, Standing};
use crate::runtime::{LogLimiter, within};

const RETRY: Duration = Duration::from_millis(100);
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
/// A wait shorter than this is part of any start.
const QUIET: Duration = Duration::from_secs(3);

/// Returns once the cluster is formed, and this node has opened its replicas. Runs on shard 0.
pub(super) async fn join(
    cluster: &Rc<Cluster>,
    member: &Member,
    file: Rc<dyn IdentityFile>,
    found: Option<Identity>,
) -> Result<()> {
    if let Some(identity) = &found {
        member.announce_format(cluster, identity.format).await;
    }
    let identity = match found {
        Some(identity) if identity.member.is_some() => identity,
        single => {
            let identity = find_origin(cluster, member, single).await?;
            file.write(identity.clone()).await?;
            member.announce_format(cluster, identity.format).await;
            identity
        }
    };
    cluster
        .shard
        .provide(SavedIdentity::new(file, identity.clone()));
    let (origin, membership) = (identity.origin().zip(identity.member)).context("no cluster")?;
    cluster.set_id(origin.cluster_id.clone()).await;
    let (record, opened_through) = (
        own_record(cluster, member, &membership),
        membership.opened_through,
    );
    let liveness = Liveness::start(cluster, member).await;
    let seat = Rc::new(Seat {
        cluster: cluster.clone(),
        replication: member.replication.clone(),
        liveness: liveness.clone(),
        membership: RefCell::new(membership),
    });
    cluster.shard.provide(seat.clone());
    seat.open_log(&Metadata::default()).await;
    let controller = Controller::open(cluster.clone()).await?;
    announce(cluster, Standing::Member(origin)).await;

    let version = register(cluster, &liveness, record).await;
    // An older snapshot would take for strays the replicas that a newer one placed here.
    let version = version.max(opened_through.unwrap_or_default());
    controller.start_publishing(version).await?;
    cluster.shard.spawn(reconciler::run(cluster.clone()));
    cluster.shard.spawn(format::keep_raising(cluster.clone()));
    let is_formed = || cluster.metadata().is_formed.then_some(());
    cluster.changed().until(is_formed).await;
    Ok(())
}

async fn announce(cluster: &Cluster, standing: Standing) {
    let set = move |member: &Member| member.peers.set_standing(standing);
    cluster.tell_members(set).await;
}

/// Gives a directory that is blank, or a single node's, its place in a cluster.
async fn find_origin(
    cluster: &Cluster,
    member: &Member,
    single: Option<Identity>,
) -> Result<Identity> {
    let (me, disk) = (cluster.config.node_id, cluster.new_uuid());
    let standing = match (&single, &member.config.join) {
        (Some(single), _) => Standing::Single(single.cluster_id.clone()),
        (None, Some(id)) => Standing::Joining(id.clone()),
        (None, None) => Standing::Blank,
    };
    announce(cluster, standing.clone()).await;
    let waiting = Waiting::new(cluster);
    let (origin, format) = loop {
        let probe = async |&id| (id, member.peers.probe(id).await);
        let answers = join_all(member.config.peers.keys().map(probe)).await;
        let formats = answers.iter().map(|(_, it)| Some(it.as_ref().ok()?.1));
        let mut formats: Vec<_> = formats.collect();
        let standings = answers.into_iter().map(|(id, it)| (id, it.map(|it| it.0)));
        let own = member.peers.formats();
        match decide((me, &standing), standings.collect()) {
            Step::Adopt(origin) => {
                ensure!(
                    single.is_none(),
                    "the cluster was made from a copy of this single node's directory; \
                     give --data-dir an empty one"
                );
                // The cluster may have nodes that are not listed.
                formats.push(None);
                break (origin, format::safe_format(own, formats));
            }
            Step::Found => {
                let new_id = || new_cluster_id(|| cluster.new_uuid());
                let origin = Origin {
                    cluster_id: single.map_or_else(new_id, |single| single.cluster_id),
                    founder: me,
                    founder_disk: disk,
                };
                break (origin, format::safe_format(own, formats));
            }
            Step::Wait(cause) => waiting.rest(&cause).await,
        }
    };
    tracing::info!(cluster_id = ?origin.cluster_id, founder = %origin.founder, "joining a cluster");
    Ok(Identity {
        format,
        cluster_id: origin.cluster_id,
        node: me,
        member: Some(Membership {
            founder: origin.founder,
            founder_disk: origin.founder_disk,
            disk,
            opened_through: None,
        }),
    })
}

#[derive(Debug, PartialEq)]
enum Step {
    Adopt(Origin),
    Found,
    Wait(String),
}

fn decide(own: (NodeId, &Standing), answers: Vec<(NodeId, io::Result<Standing>)>) -> Step {
    // A single node's data comes first, and then the lowest id.
    let rank = |id, standing: &Standing| (!matches!(standing, Standing::Single(_)), id);
    let (mut first, mut obstacle) = (rank(own.0, own.1), None);
    for (id, answer) in answers {
        match answer {
            Ok(Standing::Member(origin)) => return Step::Adopt(origin),
            Ok(Standing::Joining(_)) => obstacle = Some(format!("node {id} has --join")),
            Ok(standing) => first = first.min(rank(id, &standing)),
            Err(error) => obstacle = Some(format!("node {id} cannot be used: {error}")),
        }
    }
    match (obstacle, own.1, first.1) {
        (Some(cause), ..) => Step::Wait(cause),
        (_, Standing::Joining(_), _) => Step::Wait("no listed node is a member yet".into()),
        (_, _, founder) if founder == own.0 => Step::Found,
        (_, _, founder) => Step::Wait(format!("node {founder} has yet to found it")),
    }
}

fn own_record(cluster: &Cluster, member: &Member, membership: &Membership) -> NodeRecord {
    let address = member.config.address.clone();
    let endpoint = |listener: &Listener| match &listener.advertised {
        Some(advertised) => advertised.clone(),
        None if listener.bind.ip().is_unspecified() => Endpoint {
            host: address.host.clone(),
            port: listener.bind.port(),
        },
        None => listener.bind.into(),
    };
    let listeners = cluster.config.listeners.iter();
    NodeRecord {
        listeners: listeners.map(|l| (l.name.clone(), endpoint(l))).collect(),
        address,
        disk: membership.disk,
        since: Offset(0),
    }
}

/// Gives a version of the metadata that has the record, and was the newest at some moment.
async fn register(cluster: &Rc<Cluster>, liveness: &Liveness, record: NodeRecord) -> Offset {
    let (node, waiting) = (cluster.config.node_id, Waiting::new(cluster));
    let request = Request::Register {
        node,
        record: record.into(),
        is_forwarded: false,
    };
    loop {
        let mut cause = "a majority of its nodes is not up".to_owned();
        for to in liveness.live() {
            let asked = cluster.ask(to, 0, request.clone());
            match within(cluster.shard.scheduler(), REGISTRATION_TIMEOUT, asked).await {
                Some(Ok(version)) => return version,
                Some(Err(error)) if !error.is_passing() => cause = error.to_string(),
                _ => {}
            }
        }
        waiting.rest(&cause).await;
    }
}

impl Controller {
    /// On the leader of the metadata log.
    pub(super) async fn register(
        &self,
        node: NodeId,
        mut record: NodeRecord,
    ) -> Result<Offset, ApiError> {
        let _turn = self.writing.lock().await;
        let log = self.partitions.get(METADATA_LOG)?;
        let end = log.append(&[], None).await?;
        log.leader_epoch()?;
        self.read_through(end).await?;
        let metadata = self.latest();
        let known = metadata.nodes.get(&node);
        record.since = match known {
            Some(known) if known.disk == record.disk => known.since,
            Some(known) if known.address != record.address && self.cluster.is_live(node) => {
                let message = format!("another node {node} is running, at {}", known.address);
                return Err(ApiError::new(
                    ErrorCode::DuplicateBrokerRegistration,
                    message,
                ));
            }
            // The founder may have been a single node, whose partitions were never anywhere else.
            None if node == self.cluster.config.node_id => Offset(0),
            _ => end,
        };
        if known == Some(&record) {
            return Ok(end);
        }
        let change = Change::Node(node, Some(record)).encode();
        Ok(log.append(&[change], None).await? + 1)
    }
}

/// Paces a wait for other nodes, and says now and then what it is for.
struct Waiting<'a> {
    cluster: &'a Cluster,
    quiet_until: Duration,
    log: LogLimiter,
}

impl<'a> Waiting<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        Self {
            quiet_until: cluster.shard.scheduler().uptime() + QUIET,
            cluster,
            log: LogLimiter::default(),
        }
    }

    async fn rest(&self, cause: &str) {
        let scheduler = self.cluster.shard.scheduler();
        let now = scheduler.uptime();
        if now >= self.quiet_until && self.log.admit(now).is_some() {
            tracing::warn!("waiting for the cluster: {}", cause.escape_debug());
        }
        scheduler.sleep(RETRY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_node_founds_and_only_when_no_other_can_be_a_member() {
        use Standing::*;
        let origin = Origin {
            cluster_id: "a".into(),
            founder: NodeId(3),
            founder_disk: uuid::Uuid::nil(),
        };
        let (member, single) = (Member(origin.clone()), Single("a".into()));
        let step = |own, first: Option<&Standing>, third: Option<&Standing>| {
            let answer = |it: Option<&Standing>| it.cloned().ok_or(io::ErrorKind::TimedOut.into());
            let answers = vec![
                (NodeId(first.map_or(1, |_| 4)), answer(first)),
                (NodeId(3), answer(third)),
            ];
            decide((NodeId(2), own), answers)
        };
        assert_eq!(step(&Blank, Some(&Blank), Some(&Blank)), Step::Found);
        assert_eq!(step(&Blank, None, Some(&member)), Step::Adopt(origin));
        let joining = Joining("a".into());
        for waits in [
            step(&Blank, None, Some(&Blank)),
            step(&Blank, Some(&Blank), Some(&single)),
            step(&joining, Some(&Blank), Some(&Blank)),
            decide((NodeId(2), &Blank), vec![(NodeId(1), Ok(Blank))]),
        ] {
            assert!(matches!(waits, Step::Wait(_)), "{waits:?}");
        }
        let lower = vec![(NodeId(1), Ok(Blank))];
        assert_eq!(decide((NodeId(2), &single), lower), Step::Found);
    }
}
