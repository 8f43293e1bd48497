//! A consumer that commits offsets, and reads them back.

use std::rc::Rc;

use super::broker::Node;
use super::client::{Addressee, Client};
use super::pipeline::{DATA, data_key};
use crate::coordinator::groups::{Commit, CommitRequest, Groups, Identity, Position};
use crate::model::{ErrorCode, OFFSETS_TOPIC, Offset, Producer};

const GROUP: &str = "readers";

pub async fn run(client: &mut Client) {
    let mut committed = None;
    loop {
        let goes_on = client.goes_on().await;
        let found = position(client, GROUP).await;
        assert_eq!(found, committed, "a committed offset is lost");
        if !goes_on {
            return;
        }
        let offset = client.site.number();
        let stored = commit(client, GROUP, offset, None).await;
        stored.expect("an offset can be committed");
        committed = Some(offset);
    }
}

pub async fn commit(
    client: &mut Client,
    group: &'static str,
    offset: u64,
    transaction: Option<Producer>,
) -> Result<(), ErrorCode> {
    let commit = async move |node: Rc<Node>| {
        let commit = Commit {
            topic: Some(DATA.into()),
            offset: Offset(offset as i64),
            leader_epoch: -1,
            metadata: String::new(),
            committed_ms: node.shard.scheduler().now_ms(),
            expires_ms: None,
            topic_seen_in: node.cluster.metadata().version.0,
        };
        let request = CommitRequest {
            identity: Identity::default(),
            generation: -1,
            offsets: vec![(data_key(&node, 0)?, commit)],
        };
        let asked = Groups::ask(&node.shard, group, async move |at, id| {
            at.commit(id, request, transaction).await
        });
        asked.await
    };
    let coordinator = Addressee::Coordinator(OFFSETS_TOPIC, group);
    client.ask(coordinator, commit).await
}

/// Waits for any transaction that may yet move it.
pub async fn position(client: &mut Client, group: &'static str) -> Option<u64> {
    let fetch = async move |node: Rc<Node>| {
        let wanted = Some(vec![data_key(&node, 0)?]);
        let asked = Groups::ask(&node.shard, group, async move |at, id| {
            at.positions(id, wanted, true).await
        });
        match asked.await?.pop() {
            Some((_, Position::Committed(commit))) => Ok(Some(commit.offset.0 as u64)),
            Some((_, Position::Unstable)) => Err(ErrorCode::UnstableOffsetCommit),
            Some((_, Position::None)) | None => Ok(None),
        }
    };
    let coordinator = Addressee::Coordinator(OFFSETS_TOPIC, group);
    let position = client.ask(coordinator, fetch).await;
    position.expect("an offset can be fetched")
}
