//! A client that creates, configures and deletes topics.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::broker::Node;
use super::client::{Addressee, Client};
use super::pipeline::{DATA, PARTITIONS};
use crate::cluster::{Change, Layout, Metadata, Topic};
use crate::model::{ApiError, ErrorCode, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, TopicConfig, TopicId};
use crate::testing::simulation::journal::note;
use crate::testing::simulation::script::pick;

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Each topic's id, and a config that no other request has set.
pub type Topics = BTreeMap<&'static str, (TopicId, Option<i64>)>;

pub async fn run(client: &mut Client, is_cluster: bool) {
    let config = config_of(&[("message.timestamp.after.max.ms", "86400000")]);
    put(client, DATA, PARTITIONS, config).await;
    // Otherwise they are made on first use, with more partitions, and are never compacted.
    if is_cluster || client.rng.bool() {
        for name in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            let config = config_of(&[("cleanup.policy", "compact"), ("segment.ms", "9000")]);
            put(client, name, 2, config).await;
        }
    }
    client.site.is_set_up.set(true);

    while client.goes_on().await && client.goes_on().await {
        let (name, site) = (pick(&mut client.rng, NAMES), client.site.clone());
        let metadata = if client.rng.u8(..3) == 0 {
            let metadata = delete(client, name).await;
            site.promises.borrow_mut().topics.remove(name);
            metadata
        } else {
            let retention_ms = 1_000_000_000 + site.number() as i64;
            let config = config_of(&[("retention.ms", &retention_ms.to_string())]);
            let metadata = put(client, name, 1, config).await;
            let id = metadata.topic(name).expect("a topic that was made").id;
            let topics = &mut site.promises.borrow_mut().topics;
            topics.entry(name).or_insert((id, None)).1 = Some(retention_ms);
            metadata
        };
        note(format!("changed topic {name}, by {}", metadata.version));
        check(&metadata, &site.promises.borrow().topics);
    }
}

/// `metadata` must be no older than the last change.
pub fn check(metadata: &Metadata, promised: &Topics) {
    let facts = |topic: &Arc<Topic>| (topic.id, topic.log_config.retention_ms);
    let found = NAMES.map(|name| Some((name, facts(metadata.topic(name).ok()?))));
    let found: Topics = found.into_iter().flatten().collect();
    assert_eq!(
        &found, promised,
        "an acknowledged change of a topic is lost"
    );
}

fn config_of(entries: &[(&str, &str)]) -> TopicConfig {
    let mut config = TopicConfig::new();
    for (name, value) in entries {
        config.set(name, value).expect("a valid config");
    }
    config
}

/// Creates the topic or configures it. Gives the metadata of the node that said so.
async fn put(
    client: &mut Client,
    name: &'static str,
    partitions: i32,
    config: TopicConfig,
) -> Arc<Metadata> {
    let layout = Layout::Spread {
        partitions: Some(partitions),
        replicas: None,
    };
    let put = async move |node: Rc<Node>| {
        let cluster = &node.cluster;
        let planned = cluster.plan_topics(false, |metadata, planner| match metadata.topic(name) {
            Ok(topic) => planner.configure(topic, config.clone()),
            Err(_) => (planner.create(name, layout.clone(), config.clone())).map(drop),
        });
        planned
            .await
            .map_err(ApiError::from)
            .flatten()
            .map_err(|error| error.code)?;
        Ok::<_, ErrorCode>(cluster.metadata())
    };
    let metadata = client.ask(Addressee::Any, put).await;
    metadata.expect("a topic can be made and configured")
}

async fn delete(client: &mut Client, name: &'static str) -> Arc<Metadata> {
    let delete = async move |node: Rc<Node>| {
        let plan = |_: &Metadata| Ok((vec![Change::DeleteTopic(name.into())], ()));
        let deleted = node.cluster.update(plan).await;
        deleted.map_err(|error| ApiError::from(error).code)?;
        Ok::<_, ErrorCode>(node.cluster.metadata())
    };
    let metadata = client.ask(Addressee::Any, delete).await;
    metadata.expect("a topic can be deleted")
}
