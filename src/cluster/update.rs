//! Changes the metadata, from any shard of any node.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::replicas::METADATA_LOG;
use super::wire::{Request, Submitted};
use super::{Change, Cluster, Metadata};
use crate::model::{ApiError, ErrorCode, NodeId, Offset};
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
    ) -> Result<T, ApiError> {
        let (changes, value) = self.store(plan).await?;
        if let Some(member) = self.member.as_ref().filter(|_| !changes.is_empty()) {
            let (version, view) = (self.metadata().version, member.view());
            let synced = join_all(view.live.iter().map(|node| self.sync(*node, version)));
            within(self.shard.scheduler(), PATIENCE, synced).await;
            let elected = || self.has_leaders(&changes).then_some(());
            within(
                self.shard.scheduler(),
                FIRST_ELECTION,
                self.changed().until(elected),
            )
            .await;
        }
        Ok(value)
    }

    /// As [`Self::update`], but only this node is sure to have acted on the changes.
    pub(super) async fn store<T>(
        self: &Rc<Self>,
        mut plan: impl FnMut(&Metadata) -> Result<(Vec<Change>, T), ApiError>,
    ) -> Result<(Vec<Change>, T), ApiError> {
        let deadline = self.shard.scheduler().uptime() + PATIENCE;
        let _turn = self.updating.lock().await;
        loop {
            let metadata = self.metadata();
            let (changes, value) = plan(&metadata)?;
            if changes.is_empty() {
                return Ok((changes, value));
            }
            let (outcome, was_repeated) = self.submit(metadata.version, &changes, deadline).await?;
            let (Submitted::Stored(version) | Submitted::Stale(version)) = outcome;
            self.catch_up(version).await?;
            // The change that came first may be this one, whose answer was lost.
            let is_held = || changes.iter().all(|change| self.metadata().has(change));
            if matches!(outcome, Submitted::Stored(_)) || was_repeated && is_held() {
                return Ok((changes, value));
            }
        }
    }

    /// Also says whether it took more than one attempt.
    async fn submit(
        self: &Rc<Self>,
        version: Offset,
        changes: &[Change],
        deadline: Duration,
    ) -> Result<(Submitted, bool), ApiError> {
        let records = changes.iter().map(Change::encode);
        let records = records.map(|(k, v)| (k.into(), v.map(Vec::from))).collect();
        let (request, scheduler) = (Request::Submit { version, records }, self.shard.scheduler());
        if self.member.is_none() {
            return Ok((self.ask(self.config.node_id, 0, request).await?, false));
        }
        let mut was_repeated = false;
        loop {
            if let Some((leader, _)) = self.leader_of(METADATA_LOG) {
                match self.ask(leader, 0, request.clone()).await {
                    Ok(outcome) => return Ok((outcome, was_repeated)),
                    Err(error) if error.code.is_retriable() => was_repeated = true,
                    Err(error) => return Err(error),
                }
            }
            if scheduler.uptime() >= deadline {
                return Err(no_majority());
            }
            scheduler.sleep(RETRY).await;
        }
    }

    async fn catch_up(self: &Rc<Self>, version: Offset) -> Result<(), ApiError> {
        let synced = self.ask(self.config.node_id, 0, Request::Sync(version));
        if self.member.is_none() {
            return synced.await;
        }
        let synced = within(self.shard.scheduler(), 3 * PATIENCE, synced).await;
        synced.unwrap_or_else(|| Err(no_majority()))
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

fn no_majority() -> ApiError {
    let message = "This node cannot reach a majority of the cluster; the change may yet be made";
    ApiError::new(ErrorCode::RequestTimedOut, message)
}
