//! Changes the metadata, from any shard of any node.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::liveness::View;
use super::replicas::METADATA_LOG;
use super::wire::{Request, Submitted};
use super::{Change, Cluster, Metadata, UpdateError};
use crate::model::{ApiError, NodeId, Offset};
use crate::runtime::within;

/// Long enough for an election or two.
const PATIENCE: Duration = Duration::from_secs(10);
/// For a node that is up, and out of sync with the metadata log.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(50);
/// A client that finds no leader for its new topic asks again, so this only saves it a pause.
const FIRST_ELECTION: Duration = Duration::from_secs(2);

impl Cluster {
    /// Stores the changes that `plan` makes of the newest snapshot, all or none. `plan` runs again
    /// if another change comes first. Returns once they are durable, and every shard of every
    /// node that is up has acted on them.
    pub async fn update<T>(
        self: &Rc<Self>,
        plan: impl FnMut(&Metadata) -> Result<(Vec<Change>, T), ApiError>,
    ) -> Result<T, UpdateError> {
        let (changes, value) = self.store(plan).await?;
        if !changes.is_empty() {
            self.mode.spread(self, &changes).await;
        }
        Ok(value)
    }

    /// As [`Self::update`], but only this node is sure to have acted on the changes.
    pub(super) async fn store<T>(
        self: &Rc<Self>,
        mut plan: impl FnMut(&Metadata) -> Result<(Vec<Change>, T), ApiError>,
    ) -> Result<(Vec<Change>, T), UpdateError> {
        let deadline = self.shard.scheduler().uptime() + PATIENCE;
        let _turn = self.updating.lock().await;
        loop {
            let metadata = self.metadata();
            let (changes, value) = plan(&metadata).map_err(UpdateError::Refused)?;
            if changes.is_empty() {
                return Ok((changes, value));
            }
            let records = changes.iter().map(Change::encode);
            let submit = Request::Submit {
                version: metadata.version,
                records: records.map(|(k, v)| (k.into(), v.map(Vec::from))).collect(),
            };
            let (outcome, was_repeated) = self.mode.commit(self, submit, deadline).await?;
            let (Submitted::Stored(version) | Submitted::Stale(version)) = outcome;
            self.mode.catch_up(self, version).await?;
            // The change that came first may be this one, whose answer was lost.
            let is_held = || changes.iter().all(|change| self.metadata().has(change));
            if matches!(outcome, Submitted::Stored(_)) || was_repeated && is_held() {
                return Ok((changes, value));
            }
        }
    }
}

/// The steps of an update on a node of a cluster, as [`Mode`](super::mode::Mode) describes them.
impl Cluster {
    pub(super) async fn submit_to_leader(
        self: &Rc<Self>,
        submit: Request,
        deadline: Duration,
    ) -> Result<(Submitted, bool), UpdateError> {
        let (scheduler, mut was_repeated) = (self.shard.scheduler(), false);
        loop {
            if let Some((leader, _)) = self.leader_of(METADATA_LOG) {
                match self.ask(leader, 0, submit.clone()).await {
                    Ok(outcome) => return Ok((outcome, was_repeated)),
                    Err(error) if error.is_passing() => was_repeated = true,
                    Err(error) => return Err(error.into()),
                }
            }
            if scheduler.uptime() >= deadline {
                return Err(UpdateError::NoMajority);
            }
            scheduler.sleep(RETRY).await;
        }
    }

    pub(super) async fn catch_up_with_leader(
        self: &Rc<Self>,
        version: Offset,
    ) -> Result<(), UpdateError> {
        let synced = self.ask(self.config.node_id, 0, Request::Sync(version));
        let synced = within(self.shard.scheduler(), 3 * PATIENCE, synced).await;
        Ok(synced.ok_or(UpdateError::NoMajority)??)
    }

    pub(super) async fn await_nodes(self: &Rc<Self>, view: Arc<View>, changes: &[Change]) {
        let (scheduler, version) = (self.shard.scheduler(), self.metadata().version);
        let synced = join_all(view.live.iter().map(|node| self.sync(*node, version)));
        within(scheduler, PATIENCE, synced).await;
        let elected = || self.has_leaders(changes).then_some(());
        within(scheduler, FIRST_ELECTION, self.changed().until(elected)).await;
    }

    async fn sync(self: &Rc<Self>, node: NodeId, version: Offset) {
        let is_down = || (!self.is_live(node)).then_some(());
        let synced = self.ask::<()>(node, 0, Request::Sync(version));
        // One whose disk hangs stays up, and cannot act on anything.
        let is_out_of_sync = || {
            let (_, lead) = self.leader_of(METADATA_LOG)?;
            (!lead.in_sync.contains(&node)).then_some(())
        };
        let is_stuck = async {
            self.shard.scheduler().sleep(STRAGGLER_WAIT).await;
            self.changed().until(is_out_of_sync).await;
        };
        let is_lost = or(self.changed().until(is_down), is_stuck);
        or(synced.map(drop), is_lost).await;
    }

    /// Whether each partition that these changes create has a leader.
    fn has_leaders(&self, changes: &[Change]) -> bool {
        changes.iter().all(|change| {
            let Change::Topic(topic) = change else {
                return true;
            };
            let mut new = (0..)
                .zip(&topic.partitions)
                .filter(|(_, it)| it.founded_at == topic.version);
            new.all(|(index, _)| self.leader_of(topic.key(index)).is_some())
        })
    }
}
